import itertools
import queue
import random
import threading
import time
from collections import defaultdict
from contextlib import contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.feeds import PATIENCE, Scripted, feed, frame
from tests.websocket.watching import Watched, until
from wsqueue import Fatal, Processor, RetriesExhausted
from wsqueue.websocket.keyed_queue import KeyedQueue


@contextmanager
def numbers(count, *, hang_up=False, **options):
    """A source of the integers below ``count``."""

    def script(peer):
        peer.upgrade(then=b"".join(frame(str(number)) for number in range(count)))
        return hang_up or peer.stay()

    with Scripted(script) as server:
        yield Watched(server.url, on_frame=lambda text, ws: [int(text)], **options)


def finished(processor, count):
    until(lambda: processor.stats()["handled"] + processor.stats()["failed"] == count)


@pytest.mark.parametrize(
    ("argument", "value"),
    [("source", []), ("handler", 1), ("concurrency", 0), ("batch_size", 0), ("batch_timeout", -1), ("key", "id")],
)
def test_a_bad_argument_is_named_at_once(argument, value):
    with pytest.raises((TypeError, ValueError), match=argument):
        Processor(**{"source": Watched("ws://127.0.0.1"), "handler": print, argument: value})


def test_one_worker_keeps_the_order_and_the_source_starts_and_stops_with_it():
    handled = []
    with numbers(3000, buffer_size=100) as source:
        with Processor(source, handled.append, key=lambda number: number % 3) as processor:
            finished(processor, 3000)
        assert not source.running
    assert handled == list(range(3000))
    assert processor.stats() == {"handled": 3000, "failed": 0, "running": 0, "waiting": 0}


def test_workers_run_side_by_side():
    together = threading.Barrier(4)
    with numbers(8) as source, Processor(source, lambda _: together.wait(PATIENCE), concurrency=4) as processor:
        finished(processor, 8)
    assert processor.stats()["failed"] == 0


@pytest.mark.parametrize("batch_size", [None, 7])
def test_a_key_keeps_its_order_among_many_workers(batch_size):
    handled, chance = defaultdict(list), random.Random(1)

    def handler(work):
        time.sleep(chance.choice([0, 0, 0, 0.001]))
        for number in work if batch_size else [work]:
            handled[number % 10].append(number)

    options = {"concurrency": 4, "key": lambda number: number % 10, "batch_size": batch_size, "batch_timeout": 0.01}
    with numbers(1500) as source, Processor(source, handler, **options) as processor:
        finished(processor, 1500)
    assert handled == {key: list(range(key, 1500, 10)) for key in range(10)}


def test_a_slow_key_holds_up_no_other():
    release = threading.Event()
    handler = lambda number: number % 10 or release.wait(PATIENCE)  # noqa: E731
    with numbers(200) as source, Processor(source, handler, concurrency=2, key=lambda n: n % 10) as processor:
        finished(processor, 180)
        release.set()


ADDITIONS = st.tuples(st.sampled_from([None, "a", "b", "c"]), st.integers(1, 4))


@given(st.lists(ADDITIONS | st.integers(-2, 4), max_size=60))
def test_a_key_goes_to_one_batch_at_a_time_and_in_order(steps):
    queued, running, added, taken = KeyedQueue(), [], defaultdict(list), defaultdict(list)
    for number, step in enumerate(steps + [0, 999] * len(steps)):
        if isinstance(step, tuple):
            items = [(step[0], number, index) for index in range(step[1])]
            queued.add(step[0], items, 3, 0)
            added[step[0]] += items
        elif step > 0:
            expected, turn = min(step, queued.available), queued.take_batch(step)
            [batch] = turn.arguments if turn else [[]]
            assert len(batch) == expected
            assert not {item[0] for item in batch if item[0]} & {key for other in running for key in other.keys}
            running += [turn] * bool(turn)
            for item in batch:
                taken[item[0]].append(item)
        elif running:
            queued.finish(running.pop(step % len(running)))
    assert (taken, queued.count, queued.size, queued.available) == (added, 0, 0, 0)


@given(st.lists(ADDITIONS | st.sampled_from(["begin", "call", "call", "recount", "finish"]), max_size=80), st.randoms())
def test_turns_that_stop_anywhere_keep_each_keys_order_and_the_totals(steps, chance):
    def call(turn):
        for item in itertools.islice(turn.arguments, 1):
            taken[item[0]].append(item)

    queued, running, added, taken = KeyedQueue(), [], defaultdict(list), defaultdict(list)
    for number, step in enumerate(steps + ["finish"] * len(steps) + ["begin", "finish"] * 4 * len(steps)):
        waiting = {key: len(items) - len(taken[key]) for key, items in added.items()}
        busy = [key for turn in running for key in turn.keys if key]
        if isinstance(step, tuple):
            items = [(step[0], number, index) for index in range(step[1])]
            queued.add(step[0], items, 3, 0)
            added[step[0]] += items
        elif step == "begin":
            turn = queued.take_singly()
            assert bool(turn) == any(count for key, count in waiting.items() if key not in busy)
            if turn:
                assert not set(turn.keys) & set(busy)
                running.append(turn)
                call(turn)
        elif step == "recount":
            for turn in running:
                queued.recount(turn)
            assert queued.count == queued.size / 3 == sum(waiting.values())
            assert queued.available == sum(count for key, count in waiting.items() if key not in busy)
        elif running and step == "call":
            call(chance.choice(running))
        elif running:
            queued.finish(running.pop(chance.randrange(len(running))))
    assert (taken, queued.count, queued.size, queued.available) == (added, 0, 0, 0)


def test_a_key_that_blocks_after_many_quick_calls_holds_up_no_other(monkeypatch):
    monkeypatch.setattr("wsqueue.websocket.processor_run._TURN_TIME", 3600)
    release = threading.Event()
    handler = lambda number: number != 990 or release.wait(2 * PATIENCE)  # noqa: E731
    with numbers(3000) as source:
        source.start()
        until(lambda: source.stats()["buffered"] == 3000)
        with Processor(source, handler, concurrency=2, key=lambda number: number < 1000) as processor:
            try:
                until(lambda: processor.stats() == {"handled": 2990, "failed": 0, "running": 1, "waiting": 9})
            finally:
                release.set()


def test_no_call_begins_after_a_stops_timeout_even_within_a_turn(monkeypatch):
    monkeypatch.setattr("wsqueue.websocket.processor_run._TURN_TIME", 3600)
    with numbers(10) as source:
        processor = Processor(source, lambda number: number == 3 and processor.stop(0))
        assert processor.start().wait(PATIENCE)
    assert processor.stats() == {"handled": 4, "failed": 0, "running": 0, "waiting": 6}


def test_with_drop_oldest_a_slow_processor_keeps_few_old_items():
    release, handled = threading.Event(), []
    handler = lambda number: release.wait(PATIENCE) and handled.append(number)  # noqa: E731
    with numbers(30_000, overflow="drop_oldest") as source, Processor(source, handler):
        until(lambda: source.stats()["items"] == 30_000)
        release.set()
    assert handled[-10_000:] == list(range(20_000, 30_000))
    assert len(handled) <= 10_002  # the buffer, the call that was running, and the next


def test_a_batch_goes_when_it_is_full_or_has_waited():
    batches = queue.SimpleQueue()
    with numbers(10) as source, Processor(source, batches.put, batch_size=4, batch_timeout=0.2):
        assert [batches.get(timeout=PATIENCE) for _ in range(3)] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


def test_a_batch_may_be_larger_than_the_buffer_and_a_stop_sends_the_last():
    batches = []
    with numbers(2500, buffer_size=50) as source:
        with Processor(source, batches.append, batch_size=2000, batch_timeout=100) as processor:
            finished(processor, 2000)
            until(lambda: source.stats()["items"] == 2500)
        # A stop waits for no batch to fill, so what was still in the source's buffer may come as one more.
        assert (batches[0], [number for rest in batches[1:] for number in rest]) == (
            list(range(2000)),
            list(range(2000, 2500)),
        )


def test_busy_workers_slow_the_source_and_a_stop_drains_it():
    release, handled = threading.Event(), []

    def handler(number):
        release.wait(PATIENCE)
        handled.append(number)

    with numbers(5000, buffer_size=10) as source, Processor(source, handler) as processor:
        until(lambda: processor.stats()["waiting"] > 500 and source.stats()["buffered"] >= 9)
        assert not processor.wait(0.05)
        assert source.stats()["items"] <= 1011
        threading.Timer(0.05, release.set).start()
        assert processor.stop()
    assert handled == list(range(5000))


def test_a_handler_can_acknowledge_while_a_stop_drains():
    acknowledged = queue.SimpleQueue()

    def serve(connection):
        for text in "abc":
            connection.send(text)
        acknowledged.put(list(connection))

    def handler(text):
        until(lambda: not source.running)
        source.send(text)

    with feed(serve) as url:
        source = Watched(url)
        with Processor(source, handler):
            until(lambda: source.stats()["items"] == 3)
        assert acknowledged.get(timeout=PATIENCE) == ["a", "b", "c"]


def test_what_a_late_stop_leaves_is_handled_after_the_next_start(caplog):
    release, handled = threading.Event(), []

    def handler(number):
        release.wait(PATIENCE)
        handled.append(number)

    with numbers(5) as source, Processor(source, handler, concurrency=2, key=lambda _: "one") as processor:
        until(lambda: processor.stats().items() >= {"running": 1, "waiting": 4}.items())
        assert not processor.stop(0.02)
        assert "1 items are being handled and 4 are waiting" in caplog.text
        processor.start()
        release.set()
        finished(processor, 10)
    assert handled == [*range(5), *range(5)]


def test_a_restart_waits_for_the_call_that_outlasted_the_stop():
    release, begun = threading.Event(), []

    def handler(number):
        begun.append(number)
        release.wait(PATIENCE)

    with numbers(3) as source, Processor(source, handler) as processor:
        until(lambda: begun)
        assert not processor.stop(0.02)
        processor.start()
        until(lambda: source.stats()["items"] == 6 and not source.stats()["buffered"])
        begun_meanwhile = begun.copy()
        release.set()
        finished(processor, 6)
    assert (begun_meanwhile, begun) == ([0], [0, 1, 2, 0, 1, 2])


def test_a_restart_waits_for_the_key_that_outlasted_the_stop():
    entered, release, handled = threading.Event(), threading.Event(), []

    def key(number):
        if not entered.is_set():
            entered.set()
            release.wait(PATIENCE)
        return "one"

    with numbers(3) as source, Processor(source, handled.append, concurrency=2, key=key) as processor:
        assert entered.wait(PATIENCE)
        assert not processor.stop(0.02)
        processor.start()
        until(lambda: source.stats()["items"] == 6)
        time.sleep(0.1)  # for the new items to overtake, if they can
        handled_meanwhile = handled.copy()
        release.set()
        finished(processor, 6)
    assert (handled_meanwhile, handled) == ([], [0, 1, 2, 0, 1, 2])


def test_a_second_stop_does_not_wait_for_workers_that_the_first_sent_away():
    entered, release = threading.Event(), threading.Event()

    def key(number):
        entered.set()
        release.wait(PATIENCE)

    with numbers(3) as source, Processor(source, print, concurrency=2, key=key) as processor:
        assert entered.wait(PATIENCE)
        processor.stop(0)
        until(lambda: len(processor.latest_run._threads) == 1)
        threading.Timer(0.05, release.set).start()
        began = time.monotonic()
        assert not processor.stop(PATIENCE)
        assert time.monotonic() - began < PATIENCE / 2
        assert processor.stats()["waiting"] == 3


@pytest.mark.parametrize("culprit", ["on_error", "key"])
def test_an_exit_in_a_callback_ends_the_processor_and_costs_no_other_item(culprit):
    def leave(*_):
        raise SystemExit

    options = {"on_error": leave, "key": lambda number: leave() if culprit == "key" and not number else "one"}
    with numbers(4) as source:
        processor = Processor(source, lambda number: 1 / number, concurrency=2, **options).start()
        with pytest.raises(SystemExit):
            processor.wait(PATIENCE)
        assert processor.stats() == {"handled": 0, "failed": 1, "running": 0, "waiting": 3}


def test_a_handler_that_only_returns_its_work_has_failed():
    with numbers(2) as source, Processor(source, lambda number: (each for each in [number])) as processor:
        finished(processor, 2)
    assert processor.stats()["failed"] == 2


def test_errors_go_to_on_error_or_the_log_and_the_work_goes_on(caplog):
    errors = []

    def on_error(error, number):
        errors.append((type(error), number))
        raise RuntimeError

    options = {"concurrency": 2, "key": lambda number: [] if number == 1 else 0}
    for hook in (on_error, None):
        with numbers(4) as source, Processor(source, lambda n: 1 / (n - 2), on_error=hook, **options) as processor:
            finished(processor, 4)
        assert processor.stats()["failed"] == 2
    assert sorted(errors, key=lambda error: error[1]) == [(TypeError, 1), (ZeroDivisionError, 2)]
    assert "on_error failed" in caplog.text
    assert "the handler raised ZeroDivisionError" in caplog.text


def test_fatal_in_a_handler_ends_both_services_at_once():
    def handler(number):
        if number == 2:
            raise Fatal("enough")

    with numbers(10) as source, Processor(source, handler) as processor:
        with pytest.raises(Fatal, match="enough"):
            processor.wait(PATIENCE)
        assert not source.running
    assert processor.stats() == {"handled": 2, "failed": 1, "running": 0, "waiting": 7}


def test_a_fatal_error_that_is_slow_to_log_still_ends_the_source_first(monkeypatch):
    def handler(number):
        raise Fatal("enough")

    monkeypatch.setattr("wsqueue.core.service.log.error", lambda *_: time.sleep(0.2))
    with numbers(3000) as source:
        source.start()
        until(lambda: source.stats()["buffered"] == 3000)
        with Processor(source, handler) as processor:
            with pytest.raises(Fatal, match="enough"):
                processor.wait(PATIENCE)
            assert source.wait(0)


def test_the_sources_fatal_error_comes_after_its_items():
    handled = []
    with numbers(2000, hang_up=True, max_retries=0) as source, pytest.raises(RetriesExhausted):
        Processor(source, handled.append).start().wait(PATIENCE)
    assert handled == list(range(2000))


@pytest.mark.parametrize("which", ["source", "processor"])
def test_a_handler_may_stop_either_service(which):
    with numbers(3) as source:
        services = {"source": source, "processor": Processor(source, lambda _: services[which].stop())}
        assert services["processor"].start().wait(PATIENCE)
    assert services["processor"].stats()["handled"] == 3
