import functools
import math
import threading
from datetime import timedelta

import pytest

from wsqueue import Backoff, CallQueue, Limit, Retry, Throttled
from wsqueue.core import checks
from wsqueue.core.deadline import Deadline
from wsqueue.messaging.consumer.settings import ConsumerSettings
from wsqueue.messaging.settings import BrokerSettings


async def coroutine(message):
    pass


async def stream(message):
    yield message


class AsyncHandler:
    async def __call__(self, message):
        pass


@pytest.mark.parametrize(
    ("check", "kind", "values"),
    [
        (checks.seconds, TypeError, ["1", None, True]),
        (checks.seconds, ValueError, [0, -1, math.nan, math.inf, 10**400, timedelta(0), timedelta(-1), timedelta.max]),
        (checks.integer, TypeError, [1.0, True, "1"]),
        (functools.partial(checks.integer, most=3), ValueError, [0, 4]),
        (checks.name, TypeError, [b"a", None]),
        (checks.name, ValueError, ["", "x" * 129, "a\0", "a\n", "\x1b[2J", "\x9b", "\ud800"]),
        (checks.function, TypeError, [None, "f", coroutine, functools.partial(coroutine), stream, AsyncHandler()]),
        (functools.partial(checks.choice, valid=("a", "b")), ValueError, ["c", []]),
        (functools.partial(checks.instance, kind=dict), TypeError, [[]]),
    ],
)
def test_a_bad_value_is_refused_with_the_arguments_name(check, kind, values):
    for value in values:
        with pytest.raises(kind, match=r"^the_argument must"):
            check("the_argument", value)


def test_values_at_the_edge_are_accepted():
    assert checks.seconds("t", 0, zero=True) == 0
    assert checks.integer("n", 3, most=3) == 3
    assert checks.name("name", "é" * 128) == "é" * 128
    assert checks.function("f", dict) is dict
    for optional in (checks.optional_seconds, checks.optional_integer, checks.optional_function):
        assert optional("x", None) is None


@pytest.mark.parametrize("timeout", [None, 0, checks.MAX_SECONDS])
def test_what_is_left_of_a_deadline_is_a_timeout_that_locks_accept(timeout):
    deadline = Deadline(timeout)
    assert threading.Lock().acquire(timeout=deadline.left())
    assert deadline.passed is (timeout == 0)
    assert deadline.left(2) == (0 if deadline.passed else 2)


@pytest.mark.parametrize(
    "build",
    [
        lambda time: checks.seconds("time", time),
        lambda time: Backoff(time, maximum=time),
        lambda time: BrokerSettings(dedupe_window=time),
        lambda time: ConsumerSettings("q", print, handler_timeout=time, poll_interval=time, lease=time),
        lambda time: Limit(1, per=time),
        lambda time: Retry(time).after,
        lambda time: Throttled("full", time).retry_after,
        lambda time: CallQueue("api", timeout=time, total_timeout=time),
    ],
)
def test_a_timedelta_is_its_seconds(build):
    assert build(timedelta(minutes=1.5)) == build(90)
