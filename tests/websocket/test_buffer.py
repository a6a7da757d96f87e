"""Reading items, back-pressure, and the reader that Ingest and Processor use."""

import queue
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.feeds import CLOSE, PATIENCE, PING, PONG, TEXT, Scripted, feed, frame, sending
from tests.websocket.watching import Watched, until
from wsqueue import Fatal, RetriesExhausted, SourceClosed, WSQueueError
from wsqueue.core.deadline import Deadline

MIB = 1 << 20


def numbers(count):
    return [str(number) for number in range(count)]


def serving(messages):
    def script(peer):
        peer.upgrade(then=b"".join(map(frame, messages)))
        peer.stay()

    return Scripted(script)


def holds(source, count):
    until(lambda: source.stats()["buffered"] == count)


def test_the_ways_of_reading_share_one_order_and_leaving_a_loop_loses_nothing():
    with serving(numbers(10)) as server, Watched(server.url) as source:
        holds(source, 10)
        assert next(iter(source)) == "0"
        assert source.get() == "1"
        assert source.get_batch(2) == ["2", "3"]
        assert source.take(2) == ["4", "5"]
        assert next(iter(source)) == "6"
        assert source.stats()["buffered"] == 3
        assert source.get_batch(1) == ["7"]
        assert source.take(5, timeout=0.01) == ["8", "9"]
        for read in (source.get, lambda timeout: source.get_batch(5, timeout), lambda timeout: source.take(5, timeout)):
            with pytest.raises(queue.Empty):
                read(0.01)


def test_reading_a_source_that_was_never_started_is_an_error_and_not_a_hang():
    with serving([]) as server, pytest.raises(WSQueueError, match="start"):
        list(Watched(server.url))


def test_several_threads_get_each_item_once():
    with serving(numbers(20_000)) as server, Watched(server.url, buffer_size=100) as source:
        with ThreadPoolExecutor(3) as pool:
            reads = [pool.submit(list, source) for _ in range(3)]
            until(lambda: source.stats()["items"] == 20_000)
            source.stop()
        assert sorted(int(item) for read in reads for item in read.result()) == list(range(20_000))


def test_the_buffer_is_read_to_its_end_before_the_fatal_error():
    def on_frame(text, ws):
        if text == "2":
            raise Fatal("enough")
        return [text]

    with serving(numbers(5)) as server, Watched(server.url, on_frame=on_frame) as source:
        until(lambda: not source.running)
        items = []
        with pytest.raises(Fatal):
            items.extend(source)
        with pytest.raises(Fatal):
            source.get()
    assert items == ["0", "1"]


@pytest.mark.parametrize("on_frame", [None, lambda text, ws: [text]])
def test_a_stop_keeps_all_that_was_read_even_past_a_full_buffer_and_over_a_restart(on_frame):
    with serving(numbers(100)) as server, Watched(server.url, buffer_size=5, on_frame=on_frame) as source:
        holds(source, 5)
        assert source.stop()
        assert source.take(50) == numbers(50)
        assert source.start().take(150, PATIENCE) == numbers(100)[50:] + numbers(100)
        source.stop()
        assert list(source) == []
        with pytest.raises(SourceClosed):
            source.get()


def test_take_outgrows_the_buffer_and_an_interrupt_loses_none():
    def interrupt():
        holds(source, 20)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with serving(numbers(20)) as server, Watched(server.url, buffer_size=3) as source:
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            source.take(21, PATIENCE)
        signal.signal(signal.SIGINT, previous)
        assert source.take(20, 0) == numbers(20)


def test_a_stalled_reader_loses_nothing_meets_no_timeout_and_stays_alive(net):
    heard = []

    def script(peer):
        peer.upgrade(then=b"".join(map(frame, numbers(500))))
        while heard.count(TEXT) < 35:  # 0.7 s of heartbeats, without one pong
            heard.append(peer.read_frame()[0])
        peer.send("more")
        peer.stay()

    clocks = {"ping_interval": 0.05, "ping_timeout": 0.4, "idle_timeout": 0.5, "heartbeat_interval": 0.02}
    with net.scripted(script) as server, net.source(server.url, buffer_size=10, heartbeat="hi", **clocks) as source:
        until(lambda: heard.count(TEXT) == 35)
        assert source.take(501, PATIENCE) == [*numbers(500), "more"]
        assert source.kinds() == ["success", "status"]
    assert heard.count(PING) > 1


def test_a_server_that_hangs_up_on_a_stalled_reader_loses_nothing_that_it_had_sent(net):
    sent = [text.ljust(200) for text in numbers(5000)]  # more than our socket holds, so some wait in the server's

    def script(peer):
        peer.upgrade()
        peer.send(*sent)
        for _ in range(3):  # a server that closes with pings unread resets the connection itself
            peer.read_frame()

    with net.scripted(script) as server:
        source = net.source(server.url, buffer_size=5, ping_interval=0.3, max_retries=0).start()
        until(lambda: not source.running)
        items = []
        with pytest.raises(RetriesExhausted):
            items.extend(source)
    assert items == sent


def test_the_servers_pings_are_answered_during_a_long_stall_and_a_stop_keeps_what_was_read():
    answered = threading.Event()

    def script(peer):
        peer.upgrade(then=b"".join(map(frame, numbers(100))) + frame(b"there?", PING))
        while peer.read_frame() != (PONG, b"there?"):
            pass
        answered.set()
        peer.stay()

    with Scripted(script) as server, Watched(server.url, buffer_size=5, ping_interval=0.05) as source:
        assert answered.wait(PATIENCE)
    assert list(source) == numbers(100)


def pinging(ping, pong, answered):
    """A server whose ping waits behind more messages than a slow reader takes before the test gives up."""

    def script(peer):
        peer.upgrade()
        peer.send(*(text.ljust(100) for text in numbers(10_000)))
        peer.sock.sendall(ping)
        while peer.read_frame() != pong:
            pass
        answered.set()
        peer.stay()

    return Scripted(script)


def answer_pings(text, ws):
    return ws.send("pong") if text == "ping" else [text]


@pytest.mark.parametrize("reader", ["stalled", "slow"])
@pytest.mark.parametrize(
    ("ping", "pong", "on_frame"),
    [(frame(b"?", PING), (PONG, b"?"), None), (frame("ping"), (TEXT, b"pong"), answer_pings)],
    ids=["protocol", "application"],
)
def test_pings_of_both_kinds_are_answered_for_a_reader_that_is_behind(reader, ping, pong, on_frame):
    answered, items = threading.Event(), []
    with (
        pinging(ping, pong, answered) as server,
        Watched(server.url, buffer_size=5, ping_interval=1, on_frame=on_frame) as source,
    ):
        deadline = Deadline(PATIENCE)
        while not answered.wait(0.01):
            assert not deadline.passed
            if reader == "slow":
                items.append(source.get(PATIENCE))
        assert len(items) < 5000
        items += source.take(10_000 - len(items), PATIENCE)
    assert list(map(int, items)) == list(range(10_000))


def test_the_servers_pings_are_answered_ahead_of_a_slow_on_frame():
    def slow(text, ws):
        return [(int(text), answered.wait(0.01))]

    answered = threading.Event()
    with pinging(frame(b"?", PING), (PONG, b"?"), answered) as server:
        with Watched(server.url, ping_interval=1, on_frame=slow) as source:
            items = source.take(10_000, PATIENCE)
        assert [number for number, _ in items] == list(range(10_000))
    assert items[5000] == (5000, True)


@pytest.mark.parametrize(("buffer_bytes", "most"), [(MIB, MIB), (64 * MIB, 8 * MIB)])
def test_a_long_stall_still_slows_a_server_that_floods(buffer_bytes, most):
    beats = []

    def script(peer):
        peer.upgrade()
        for _ in range(400):
            peer.send(bytes(100_000))
        peer.hang()

    options = {"ping_interval": 0.02, "heartbeat": lambda: beats.append(1), "heartbeat_interval": 0.01}
    with Scripted(script) as server, Watched(server.url, buffer_size=1, buffer_bytes=buffer_bytes, **options) as source:
        until(lambda: source.stats()["buffered_bytes"] > most - 200_000)
        beats.clear()
        until(lambda: len(beats) > 20)
    assert sum(map(len, source)) < most + MIB // 2


def test_on_frame_that_multiplies_items_overfills_by_one_frame_at_most():
    with serving(numbers(50)) as server, Watched(server.url, buffer_size=10, on_frame=lambda t, _: [t] * 4) as source:
        holds(source, 12)
        assert source.take(200, PATIENCE) == [text for text in numbers(50) for _ in range(4)]


@pytest.mark.parametrize(
    ("message", "compression"), [("bytes(MIB)", None), ("bytes(MIB)", "deflate"), ("'😀' + 'x' * (MIB // 4)", None)]
)
def test_memory_stays_within_buffer_bytes_and_one_message(spawn, message, compression):
    with feed(sending(*[eval(message)] * 30), compression=compression) as url:
        child = spawn(
            """
            import sys, threading, tracemalloc
            from wsqueue import WebSocketSource

            def heartbeat():  # each is a turn of the source's loop, in which it could have read on
                if source.stats()["buffered_bytes"] >= 4 << 20:
                    turns.release()

            turns = threading.Semaphore(0)
            source = WebSocketSource(sys.argv[1], buffer_bytes=4 << 20, heartbeat=heartbeat, heartbeat_interval=0.01)
            tracemalloc.start()
            with source:
                for _ in range(10):
                    turns.acquire()
                print(*tracemalloc.get_traced_memory(), sum(1 for _ in zip(range(30), source)))
            """,
            url,
        )
        held, peak, count = map(int, child.line().split())
    assert count == 30
    assert 4 * MIB <= held <= 5.5 * MIB
    assert peak <= 7 * MIB  # a message exists twice while it is put together


def test_drop_oldest_keeps_the_newest_and_counts_the_rest():
    with serving(numbers(1000)) as server, Watched(server.url, buffer_size=7, overflow="drop_oldest") as source:
        until(lambda: source.stats()["items"] == 1000)
        assert (source.get_batch(99), source.stats()["dropped"]) == (numbers(1000)[-7:], 993)


def test_drop_oldest_minds_the_bytes_too():
    sent = [text.ljust(1000) for text in numbers(100)]
    with serving(sent) as server, Watched(server.url, buffer_bytes=10_000, overflow="drop_oldest") as source:
        until(lambda: source.stats()["items"] == 100)
        kept = source.get_batch(100)
    assert 0 < len(kept) <= 10
    assert (kept, source.stats()["dropped"]) == (sent[-len(kept) :], 100 - len(kept))


def test_chunks_say_when_and_on_which_connection_their_items_came():
    began = time.time()
    with serving(numbers(3)) as server:
        source = Watched(server.url)
        reader = source.attach_reader(settle_before_connect=False)
        with source:
            holds(source, 3)
            source.reconnect()
            holds(source, 6)
            old, new = reader.get(4, MIB, 0)
            assert (old.items, new.items, reader.discard()) == (numbers(3), ["0"], 2)
            with pytest.raises(WSQueueError, match="another Ingest or Processor"):
                source.attach_reader(settle_before_connect=False)
            reader.close()
    assert old.connection != new.connection
    assert began <= old.arrived <= new.arrived <= time.time()


def test_a_settling_source_asks_for_its_url_only_when_the_reader_is_done():
    asked = queue.SimpleQueue()
    with Scripted(lambda peer: peer.upgrade(then=frame("a") + frame("b"))) as server:
        source = Watched(lambda: asked.put(None) or server.url, backoff=0)
        reader = source.attach_reader(settle_before_connect=True)
        with source:
            asked.get(timeout=PATIENCE)
            source.event("disconnected")
            for _ in "ab":
                reader.get(1, MIB, 0)
                with pytest.raises(queue.Empty):
                    asked.get(timeout=0.05)
                reader.done()
            asked.get(timeout=PATIENCE)
            source.event("disconnected")
            assert source.stop(PATIENCE)


def test_a_stopping_source_still_sends_until_its_reader_is_done():
    acknowledged = queue.SimpleQueue()

    def handler(connection):
        connection.send("a")
        acknowledged.put(list(connection))

    with feed(handler) as url:
        source = Watched(url)
        reader = source.attach_reader(settle_before_connect=True)
        source.start()
        reader.get(1, MIB, PATIENCE)
        reader.stop_source(Deadline(PATIENCE))
        with pytest.raises(SourceClosed):
            reader.get(1, MIB, PATIENCE)
        source.send("stored a")
        reader.done()
        assert source.wait(PATIENCE)
        assert acknowledged.get(timeout=PATIENCE) == ["stored a"]


def test_get_checks_its_timeout_even_when_an_item_is_waiting():
    with serving(numbers(3)) as server, Watched(server.url) as source:
        holds(source, 3)
        assert source.get(1) == "0"
        for timeout in (True, -1, -1, "1"):
            with pytest.raises((TypeError, ValueError), match="timeout"):
                source.get(timeout)
        assert source.get(1) == "1"


def test_get_begins_with_what_was_put_back():
    with serving(numbers(4)) as server, Watched(server.url) as source:
        holds(source, 4)
        assert source.get() == "0"
        reader = source.attach_reader(settle_before_connect=False)
        reader.put_back(reader.get(2, MIB, 0))
        reader.close()
        assert [source.get() for _ in range(3)] == ["1", "2", "3"]


def test_large_messages_among_pings_and_small_ones_keep_their_order_up_to_the_close(net):
    sent = [text.ljust((20_000, 3, 70_000, 20_000, 600_000)[int(text) % 5]) for text in numbers(100)]

    def script(peer):
        peer.upgrade(then=b"".join(frame(text) + frame(b"", PONG) for text in sent) + frame(b"", CLOSE))
        peer.stay()

    with net.scripted(script) as server, net.source(server.url, max_retries=0) as source:
        items = []
        with pytest.raises(RetriesExhausted):
            items.extend(source)
    assert items == sent


@pytest.mark.parametrize("buffer_size", [1, 10], ids=["full", "idle"])
@pytest.mark.parametrize("size", [MIB // 4, 4 * MIB])
def test_a_waiting_source_gives_back_the_memory_that_it_read_a_large_message_into(buffer_size, size):
    drivers = []
    options = {"buffer_size": buffer_size, "on_connect": lambda ws: drivers.append(ws._driver)}
    with serving([bytes(size)]) as server, Watched(server.url, **options) as source:
        holds(source, 1)
        until(lambda: not drivers[0]._read_buffer.can_shrink)


def test_a_connection_that_has_ended_keeps_no_read_buffer(net):
    maps = []

    def on_connect(ws):
        maps.append((ws, weakref.ref(ws._driver._read_buffer.data)))

    with net.scripted(lambda peer: peer.upgrade(then=frame("a"))) as server:
        source = net.source(server.url, on_connect=on_connect, max_retries=0).start()
        with pytest.raises(RetriesExhausted):
            source.wait(PATIENCE)
    assert [memory() for _, memory in maps] == [None]
