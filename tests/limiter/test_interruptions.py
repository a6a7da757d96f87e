"""What ends a wait early: a consumer that stops, and Ctrl-C. And what a call on a helper thread may not do."""

import itertools
import os
import sys

import pytest

import wsqueue.limiter
from tests.limiter.test_limiter import HOUR, admitted, make, waiting  # noqa: F401
from tests.support import eventually
from wsqueue import Consumer, Limit, RatePool, Throttled, TransactionError
from wsqueue.core import scope

LIMITER = os.path.dirname(wsqueue.limiter.__file__)


@pytest.mark.parametrize("queue", [{}, {"total_timeout": HOUR}], ids=["plain", "total_timeout"])
def test_a_stop_ends_a_handlers_wait_and_leaves_its_message_as_it_was(broker, make, queue):  # noqa: F811
    limiter = make(RatePool(Limit(2, per=HOUR)), q=queue)
    limiter.run(int, "q")
    broker.publish("Order", 1)
    with Consumer(broker, "default", lambda message: limiter.run(pytest.fail, "q", cost=2), max_attempts=1) as consumer:
        waiting(limiter, 1)
        consumer.stop(timeout=10)
        assert limiter.stats()["waiting"] == 0
    assert (limiter.stats()["timeouts"], admitted(limiter)) == (0, 1)
    attempts = []
    with Consumer(broker, "default", lambda message: attempts.append(message.attempt)):
        assert eventually(lambda: attempts) == [1]


def test_after_a_stop_only_calls_that_would_have_to_wait_are_refused(make):  # noqa: F811
    limiter = make(RatePool(Limit(3, per=HOUR), max_concurrency=1))
    handler = scope.Scope()
    handler.stopping = scope.Cancellation()
    handler.stopping.set()
    with scope.entered(handler):
        assert limiter.run(lambda: "ran", "q", cost=2) == "ran"
        with pytest.raises(Throttled, match="its consumer is stopping") as caught, limiter.slot("q", cost=2):
            pytest.fail("over the limit")
    assert type(caught.value) is Throttled
    assert admitted(limiter) == 1


def test_a_total_timeout_call_cannot_publish_outside_its_callers_transaction(broker, make):  # noqa: F811
    limiter = make(RatePool(Limit(10)), q={"total_timeout": 20})
    with broker.transaction(), pytest.raises(TransactionError, match="total_timeout"):
        limiter.run(lambda: broker.publish("Alone", 1), "q")
    limiter.run(lambda: broker.publish("Without.Transaction", 2), "q")
    assert [message.payload for message in broker.peek()] == [2]


def interrupted(function, point):
    """Call it, with Ctrl-C at one of the points where Python raises that: on entering a function, and after a C call.

    Returns whether the limiter's code had that many points.
    """
    points = itertools.count()

    def profile(frame, event, called):
        if event == "c_return" and called.__name__ == "__enter__":
            return  # since Python 3.14 a profiler sees inside `with lock`, where no code could release the lock
        inside = frame.f_code.co_filename.startswith(LIMITER) and frame.f_code.co_name != "__del__"
        if inside and event in ("call", "c_return") and next(points) == point:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def through_run(limiter, fn):
    limiter.run(fn, "q")


def through_slot(limiter, fn):
    with limiter.slot("q"):
        fn()


@pytest.mark.parametrize("call", [through_run, through_slot])
@pytest.mark.parametrize("queue", [{}, {"total_timeout": HOUR}], ids=["plain", "total_timeout"])
def test_ctrl_c_at_any_point_leaks_no_slot_and_strands_no_waiting_call(make, in_thread, call, queue):  # noqa: F811
    limiter = make(RatePool(Limit(10**6, per=HOUR), max_concurrency=1), q=queue, behind={})
    behind = []

    def fn():
        behind.append(in_thread(limiter.run, int, "behind"))
        in_thread(eventually, lambda: limiter.stats()["waiting"] or behind[-1].done()).result(20)

    for point in itertools.count():
        struck = interrupted(lambda: call(limiter, fn), point)
        assert limiter.run(lambda: "free", "behind", timeout=10) == "free", point
        for each in behind:
            each.result(10)
        if not struck:
            break
    assert point > 10
    eventually(lambda: limiter.stats()["running"] == limiter.stats()["waiting"] == 0)
