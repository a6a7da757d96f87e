"""Subscriptions and send_interval."""

import itertools
import json
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.exchange import Exchange
from tests.support.feeds import PATIENCE
from tests.websocket.watching import Watched, until
from wsqueue import ConnectError
from wsqueue.testing import Feed
from wsqueue.websocket.send_queue import Outgoing, SendQueue
from wsqueue.websocket.subscriptions import Subscription, Subscriptions, SubscriptionSync
from wsqueue.websocket.transport import Transport

NAMES = st.sampled_from("abc")
STEPS = st.tuples(st.sampled_from(["subscribe", "unsubscribe", "send", "send", "pause", "resume"]), NAMES, NAMES)


@given(st.lists(STEPS, max_size=40))
def test_any_changes_end_up_right_and_no_frame_is_sent_out_of_turn(steps):
    subscriptions, server = Subscriptions(), set()
    sync = SubscriptionSync(subscriptions.wanted)
    subscriptions.listeners.add(sync.note_change)

    def send():
        if (frame := sync.next_frame()) is not None:
            assert (frame[1:] in server) == (frame[0] == "-") and not (sync.paused and frame[0] == "+")
            server.symmetric_difference_update([frame[1:]])
        return frame

    for step, name, variant in steps:
        if step == "send":
            send()
        elif step == "pause":
            sync.paused = True
        elif step == "resume":
            sync.resume()
        else:
            wanted = Subscription(f"+{name}{variant}", f"-{name}{variant}")
            subscriptions.change(name, wanted if step == "subscribe" else None)
    sync.resume()
    assert len(list(iter(send, None))) <= 6
    assert server == {each.frame[1:] for each in subscriptions.wanted.values()}


def test_later_changes_do_not_put_off_being_subscribed():
    wanted, queue = {name: Subscription(name, None) for name in "ab"}, SendQueue(1)
    queue.start_subscribing(sync := SubscriptionSync(wanted))
    for now, subscribed in enumerate([False, True, True]):
        for name in (f"x{now}", f"y{now}"):
            wanted[name] = Subscription(name, None)
            sync.note_change(name)
        assert queue.pop(now) and queue.subscribed == subscribed and queue.waiting


def test_on_connect_goes_first_and_then_sends_and_subscriptions_take_turns():
    queue = SendQueue(1)
    queue.push(Outgoing(b"login")), queue.push(Outgoing(b"options"))
    queue.start_subscribing(SubscriptionSync({name: Subscription(name, None) for name in "abc"}))
    queue.push(Outgoing(b"one")), queue.push(Outgoing(b"two"))
    sent = {now / 2: outgoing.frame for now in range(20) if (outgoing := queue.pop(now / 2))}
    assert list(sent) == list(range(7)) and queue.subscribed and not queue.waiting
    kinds = [frame if frame.isalpha() else None for frame in sent.values()]
    assert kinds == [b"login", b"options", None, b"one", None, b"two", None]


def received(connection, count):
    return [connection.recv() for _ in range(count)]


def test_subscriptions_follow_on_connect_in_order_on_every_connection():
    with Feed() as feed:
        source = Watched(feed.url, on_connect=lambda ws: ws.send("login"))
        frame = {"to": "b"}
        source.subscribe("b", frame, unsubscribe="-b")
        source.subscribe("a", b"a")
        frame["to"] = "changed later"
        with source:
            source.event("success")
            source.subscribe("b", {"to": "b"}, unsubscribe="-b")
            source.subscribe("c", "c", unsubscribe="-c")
            source.send("after c")
            assert received(feed.connections[0], 5) == ["login", '{"to":"b"}', b"a", "c", "after c"]
            source.subscribe("c", "c2")
            source.unsubscribe("b"), source.unsubscribe("unknown")
            assert received(feed.connections[0], 3) == ["-c", "c2", "-b"]
            feed.cut()
            source.event("success")
            source.send("end")
            assert received(feed.connections[1], 4) == ["login", b"a", "c2", "end"]


def test_a_call_that_sends_nothing_is_no_change_that_could_excuse_a_rotations_gap():
    subscriptions = Subscriptions()
    steps = [("a", "+a"), ("a", "+a"), ("b", None), ("a", "+A"), ("a", None), ("a", None)]
    counts = []
    for name, frame in steps:
        subscriptions.change(name, frame and Subscription(frame, None))
        counts.append(subscriptions.changes)
    assert counts == [1, 1, 1, 2, 3, 3]


def test_a_send_after_one_that_ctrl_c_interrupted_goes_out(monkeypatch):
    def interrupted(waker):
        monkeypatch.undo()
        raise KeyboardInterrupt

    with Feed() as feed, Watched(feed.url, ping_interval=None) as source:
        source.event("success")
        time.sleep(0.1)  # only an idle connection depends on the wake-up
        monkeypatch.setattr("wsqueue.core.selector.Waker.wake", interrupted)
        with pytest.raises(KeyboardInterrupt):
            source.send("first")
        source.send("second")
        assert received(feed.connections[0], 2) == ["first", "second"]


def test_changes_during_reconnects_end_up_right():
    with Exchange(symbols=20) as exchange, Watched(exchange.url, send_interval=0.001) as source:

        def change(symbols):
            for step, symbol in itertools.product(range(20), symbols):
                exchange.subscribe(source, symbol) if (step + symbol) % 2 else source.unsubscribe(str(symbol))
                time.sleep(0.001)

        threads = [threading.Thread(target=change, args=[range(start, start + 10)]) for start in (0, 10)]
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            source.event("success")
            source.reconnect()
        source.event("success")
        until(lambda: [set(client.next) for client in exchange.open] == [set(range(0, 20, 2))])


def test_300_subscriptions_keep_the_limit_while_data_flows(soak, monkeypatch):
    interval, writes, write = 0.2 if soak else 0.008, [], Transport.write

    def timed(transport, data):
        if data[0] == 0x81:  # text, and not the answer to a ping
            writes.append(time.monotonic())
        return write(transport, data)

    with Exchange(symbols=300, rate=3000) as exchange:
        source = Watched(exchange.url, send_interval=interval, on_connect=lambda ws: writes.clear())
        monkeypatch.setattr(Transport, "write", timed)
        with exchange.subscribe(source):
            trades = [json.loads(source.get(PATIENCE))]
            assert len(exchange.clients[0].next) < 300
            while trades[-1]["symbol"] != 299:
                trades.append(json.loads(source.get(PATIENCE)))
            assert len(writes) == 300
            assert min(later - earlier for earlier, later in itertools.pairwise(writes)) >= interval
        assert not exchange.missing(trades)


def test_heartbeats_pass_the_sends_that_wait_and_a_stop_does_not_wait_for_those():
    with Feed() as feed, Watched(feed.url, send_interval=3600, heartbeat="beat", heartbeat_interval=0.01) as source:
        source.event("success")
        source.send("first"), source.send("x" * 2**20)
        until(lambda: feed.connections[0].recv() == "first")
        assert received(feed.connections[0], 20) == ["beat"] * 20
        with pytest.raises(ConnectError, match="waiting for send_interval"):
            source.send("no room", timeout=0)
        assert source.stop(PATIENCE)


def test_a_stop_gives_the_last_sends_their_turns(monkeypatch):
    monkeypatch.setattr("wsqueue.websocket.driver._LAST_SENDS_TIME", PATIENCE)
    with Feed() as feed:
        with Watched(feed.url, send_interval=0.01) as source:
            source.event("success")
            for text in "abc":
                source.send(text)
        assert received(feed.connections[0], 3) == list("abc")


def test_bad_arguments():
    source = Watched("ws://localhost")
    with pytest.raises(TypeError, match="unsubscribe must be text, bytes or a JSON value"):
        source.subscribe("a", "a", unsubscribe=print)
    with pytest.raises(TypeError, match="name must be a str"):
        source.subscribe({"subscribe": "a"}, "a")
    with pytest.raises(ValueError, match="send_interval must be 0 or more"):
        Watched("ws://localhost", send_interval=-1)
