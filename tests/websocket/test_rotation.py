"""Replacing a connection without a gap, against an exchange that cannot resume."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.exchange import Exchange, trade_id
from tests.support.feeds import PATIENCE, Scripted, frame
from tests.support.proxy import Proxy
from tests.websocket.watching import Watched, until
from wsqueue import Fatal, WSQueueError
from wsqueue.testing import Feed
from wsqueue.websocket.overlap import Overlap


def source_of(exchange, *symbols, **options):
    return exchange.subscribe(Watched(exchange.url, **{"item_id": trade_id, "overlap": 0.4, **options}), *symbols)


def read_on(source, exchange):
    """The trades so far, and on until one from half a second from now."""
    trades, until_trade = [], exchange.now() + exchange.rate // 2
    while not trades or trades[-1]["id"] < until_trade:
        trades.append(json.loads(source.get(PATIENCE)))
    return trades


def noting(numbers):
    """An ``on_frame`` that adds its connection's number to a set."""
    return lambda text, ws: numbers.add(ws.number) or [text]


def test_every_event_comes_once_and_in_order_through_rotations(soak):
    with Exchange(delay=lambda number: 0.15 * (number % 2)) as exchange:
        with source_of(exchange, rotate_after=0.1, buffer_size=10**6) as source:
            for _ in range(200 if soak else 4):
                source.event("rotated")
            trades = read_on(source, exchange)
            assert source.kinds().count("status") == 1 and not source.stats()["gaps"]
        assert not exchange.missing(trades)
        until(lambda: not exchange.open)


def test_a_rotation_waits_for_a_reader_that_has_fallen_behind():
    with Exchange() as exchange, source_of(exchange, buffer_size=5) as source:
        until(lambda: exchange.clients and exchange.clients[0].sent > 100)
        source.rotate()
        until(lambda: len(exchange.clients) == 2 and exchange.clients[1].sent > 400)
        assert not source.stats()["rotations"]
        trades = read_on(source, exchange)
        while not source.stats()["rotations"]:
            trades += read_on(source, exchange)
        assert not exchange.missing(trades + read_on(source, exchange)) and not source.stats()["gaps"]


def test_subscriptions_that_change_during_a_rotation_end_up_right(monkeypatch):
    connecting, go_on, changed = threading.Event(), threading.Event(), threading.Event()
    reading, verdict = set(), Overlap.verdict
    monkeypatch.setattr(Overlap, "verdict", lambda *a, **k: verdict(*a, **k) if changed.is_set() else None)

    def on_connect(ws):
        if ws.number == 2:
            connecting.set()
            go_on.wait(PATIENCE)

    with (
        Exchange() as exchange,
        source_of(exchange, 0, 1, 2, on_connect=on_connect, on_frame=noting(reading)) as source,
    ):
        source.event("success")
        source.rotate()
        assert connecting.wait(PATIENCE)
        source.unsubscribe("0"), exchange.subscribe(source, 3)
        until(lambda: set(exchange.clients[0].next) == {1, 2})
        go_on.set()
        until(lambda: 2 in reading)
        source.unsubscribe("1"), exchange.subscribe(source, 4)
        until(lambda: 1 not in exchange.clients[0].next and 4 in exchange.clients[1].next)
        changed.set()
        source.event("rotated")
        trades = read_on(source, exchange)
        assert [set(client.next) for client in exchange.clients] == [{2}, {2, 3, 4}]
        assert not exchange.missing(trades) and not source.stats()["gaps"]


def test_what_the_old_connection_has_yet_to_subscribe_to_is_left_to_the_new_one():
    with Exchange(symbols=4, delay=lambda number: 0) as exchange, source_of(exchange, 0, send_interval=0.5) as source:
        until(lambda: exchange.clients and exchange.clients[0].sent)
        exchange.subscribe(source, 1, 2, 3).rotate()
        source.event("rotated")
        assert 3 not in exchange.clients[0].next
        assert not exchange.missing(read_on(source, exchange)) and not source.stats()["gaps"]


def test_the_gap_of_a_source_that_lags_reaches_back_to_what_it_had_not_read():
    with Feed() as feed, Watched(feed.url, item_id=str, buffer_size=1) as source:
        source.event("success")
        feed.connections[0].send("fills the buffer")
        until(lambda: source.stats()["messages"])
        feed.connections[0].send("waits")
        sent_by = time.time()
        time.sleep(0.1)
        assert source.take(2, PATIENCE) == ["fills the buffer", "waits"]
        feed.cut()
        assert source.event("gap")["since"].timestamp() < sent_by


def test_if_the_new_connection_fails_the_old_stays_and_gets_what_was_subscribed_meanwhile():
    with Exchange() as exchange, source_of(exchange, 0, overlap=3600) as source:
        source.event("success")
        source.rotate()
        until(lambda: len(exchange.clients) == 2 and exchange.clients[1].sent)
        exchange.subscribe(source, 1)
        until(lambda: 1 in exchange.clients[1].next)
        exchange.clients[1].cut()
        source.event("rotation_failed")
        trades = read_on(source, exchange)
        until(lambda: trades.append(json.loads(source.get(PATIENCE))) or trades[-1]["symbol"] == 1)
        assert not exchange.missing(trades)
        assert source.kinds() == ["success", "status", "rotation_failed"] and len(exchange.clients) == 2


def test_a_new_connection_that_gets_no_events_does_not_replace_one_that_does(monkeypatch):
    monkeypatch.setattr("wsqueue.websocket.overlap.CATCH_UP_TIME", 2)
    with Exchange(delay=lambda number: 3600 * (number - 1)) as exchange, source_of(exchange) as source:
        trades = read_on(source, exchange)
        source.rotate()
        assert "no events" in source.event("rotation_failed")["reason"]
        assert not exchange.missing(trades + read_on(source, exchange)) and not source.stats()["rotations"]


def test_if_the_old_connection_ends_during_the_overlap_the_new_one_fills_in():
    reading = set()
    with (
        Exchange(delay=lambda number: 0.15 * (number % 2)) as exchange,
        source_of(exchange, overlap=3600, on_frame=noting(reading)) as source,
    ):
        source.event("success")
        source.rotate()
        until(lambda: 2 in reading)
        trades = [trade for _ in range(4) for trade in read_on(source, exchange)]
        exchange.clients[0].cut()
        until(lambda: source.kinds() == ["success", "status", "disconnected", "status", "success", "status"])
        assert not exchange.missing(trades + read_on(source, exchange)) and not source.stats()["gaps"]


@pytest.mark.parametrize("dead", [False, True])
def test_a_quiet_old_connection_is_trusted_only_if_it_answers_a_ping(dead, monkeypatch):
    if dead:
        monkeypatch.setattr("wsqueue.websocket.overlap.CATCH_UP_TIME", 0.1)
    with Feed() as feed, Proxy(feed.port) as proxy:
        urls = iter([f"ws://127.0.0.1:{proxy.port}", feed.url])
        with Watched(urls.__next__, item_id=str, overlap=0.1, ping_interval=3600) as source:
            source.event("success")
            if dead:
                proxy.freeze()
            source.rotate()
            source.event("rotated")
            feed.connections[1].send("new")
            assert source.get(PATIENCE) == "new"
            until(lambda: source.stats()["gaps"] == dead)
        assert source.stats()["gaps"] == dead


def test_a_rotation_waits_for_a_message_that_is_still_arriving():
    def script(peer):
        peer.upgrade()
        if peer.number == 1:
            for byte in frame("slow text"):
                peer.sock.sendall(bytes([byte]))
                began.set(), peer.hang(0.1)
        peer.stay()

    began = threading.Event()
    with Scripted(script) as server, Watched(server.url, item_id=str, overlap=0.2, ping_interval=3600) as source:
        assert began.wait(PATIENCE)
        source.event("success"), source.rotate()
        assert source.get(PATIENCE) == "slow text"
        until(lambda: len(server.peers) == 2)
        for peer in server.peers:
            peer.send("next")
        source.event("rotated")
        assert source.get(PATIENCE) == "next" and not source.stats()["gaps"]


def test_a_feed_that_refuses_a_second_connection_is_not_hammered():
    with Exchange(second="refused") as exchange, source_of(exchange, rotate_after=0.1) as source:
        assert "409" in source.event("rotation_failed")["reason"]
        assert not exchange.missing(read_on(source, exchange))
        assert exchange.refused <= 2 and len(exchange.clients) == 1


def test_a_feed_that_closes_the_old_connection_is_a_reconnect_with_its_gap(caplog):
    with Exchange(second="closes the old") as exchange, source_of(exchange) as source:
        trades = read_on(source, exchange)
        source.rotate()
        gap = source.event("gap")
        missing = exchange.missing(trades + read_on(source, exchange))
        assert missing and exchange.covered(missing, [gap]) and f"from {gap['since']} to {gap['until']}" in caplog.text
        assert len(exchange.clients) == 2 and source.stats()["gaps"] == 1


def test_a_request_on_the_old_connection_still_gets_its_reply():
    with (
        Feed() as feed,
        Watched(feed.url, item_id=str, overlap=0, ping_interval=3600) as source,
        ThreadPoolExecutor(1) as pool,
    ):
        source.event("success")
        asking = pool.submit(source.request, "ask", "answer".__eq__, PATIENCE)
        feed.connections[0].recv()
        source.rotate()
        source.event("rotated")
        source.send("on the new one")
        feed.connections[0].send("answer")
        assert (asking.result(), feed.connections[1].recv()) == ("answer", "on the new one")


def test_no_request_fails_through_rotations():
    with Exchange() as exchange, source_of(exchange, 0, rotate_after=0.01, overlap=0) as source:
        source.event("success")
        while source.stats()["rotations"] < 5:
            assert source.request({"ask": 1}, lambda text: "answer" in text) == '{"answer": 1}'


def test_a_callback_answers_on_its_own_connection_and_items_without_an_id_come_from_both():
    def on_frame(text, ws):
        source.send(f"pong {ws.number}")
        return [text]

    with Feed(["ping"]) as feed:
        source = Watched(feed.url, on_frame=on_frame, item_id=lambda text: None, overlap=0.5, ping_interval=3600)
        with source:
            assert source.get(PATIENCE) == "ping"
            source.rotate()
            assert source.get(PATIENCE) == "ping"
            assert [connection.recv() for connection in feed.connections] == ["pong 1", "pong 2"]


def test_what_a_feed_repeats_after_a_reconnect_is_dropped():
    def server(connection):
        connection.send(*range(connection.number + 2))

    with Feed(server) as feed, Watched(feed.url, item_id=int) as source:
        assert source.take(3, PATIENCE) == ["0", "1", "2"]
        feed.cut()
        assert source.get(PATIENCE) == "3"


def test_a_stop_during_a_rotation_ends_both_connections_and_a_restart_works():
    with Exchange() as exchange, source_of(exchange, overlap=3600) as source:
        source.event("success")
        source.rotate()
        until(lambda: len(exchange.clients) == 2)
        assert source.stop(PATIENCE)
        until(lambda: not exchange.open)
        assert not exchange.missing(map(json.loads, source))
        assert source.start().get(PATIENCE)


def test_fatal_in_item_id_ends_the_source_after_the_earlier_items():
    def item_id(text):
        if text == "2":
            raise Fatal("no")

    with Feed([1, 2, 3]) as feed, Watched(feed.url, item_id=item_id) as source:
        assert source.get(PATIENCE) == "1"
        with pytest.raises(Fatal):
            source.get(PATIENCE)


def test_a_rotation_needs_item_id():
    with pytest.raises(ValueError, match="rotate_after needs item_id"):
        Watched("ws://localhost", rotate_after=60)
    with pytest.raises(WSQueueError, match="needs item_id"):
        Watched("ws://localhost").rotate()
