"""A feed that cannot resume is stored exactly once by a leader and a connected standby."""

import json
import signal
import time
import tracemalloc
from contextlib import ExitStack

import pytest

from tests.ingest.support import events_of, ingest_of, stored
from tests.ingest.test_faults import leader_of
from tests.support import eventually
from tests.support.exchange import Exchange, trade_id
from wsqueue import Broker, Ingest, Message, WebSocketSource
from wsqueue.testing import Feed
from wsqueue.websocket.overlap import HoldLimits


def member(broker, exchange, source=None, **options):
    ingest = ingest_of(broker, exchange.url, {"item_id": trade_id, **(source or {})}, standby="connected", **options)
    exchange.subscribe(ingest.source)
    ingest.gaps = events_of(ingest, "gap")
    return ingest


def progress(ingest, count=200):
    enough = ingest.stats()["stored"] + count
    eventually(lambda: ingest.stats()["stored"] >= enough)


def until_it_holds(ingest, count=500):
    eventually(lambda: ingest.stats()["held"] >= count)


def missing(exchange, broker):
    return exchange.missing(message.payload for message in stored(broker))


AHEAD_OR_BEHIND = pytest.mark.parametrize("delays", [(0.3, 0), (0, 0.3)], ids=["ahead", "behind"])


@AHEAD_OR_BEHIND
def test_a_deploy_leaves_no_gap(broker, delays):
    with Exchange(delay=lambda number: delays[number - 1]) as exchange, member(broker, exchange) as old:
        progress(old, 1)
        with member(broker, exchange) as new:
            until_it_holds(new)
            assert old.stop()
            progress(new)
        assert not missing(exchange, broker) and not new.gaps and len(exchange.clients) == 2


def test_messages_with_several_items_go_to_a_stream_once(broker):
    def halves(text, ws):
        return [(json.loads(text), half) for half in (0, 1)]

    def ingest():
        source = WebSocketSource(exchange.url, on_frame=halves, item_id=lambda item: (item[0]["id"], item[1]))
        options = {"standby": "connected", "transform": lambda item: Message(f"half{item[1]}", item[0])}
        return Ingest(broker, exchange.subscribe(source), stream, name="feed", **options)

    stream = broker.stream("trades", retain=60)
    stream.subscribe("default")
    with Exchange() as exchange, ingest() as old:
        progress(old, 1)
        with ingest() as new:
            until_it_holds(new, 800)
            old.stop()
            progress(new)
    for half in ("half0", "half1"):
        assert not exchange.missing(m.payload for m in stored(broker) if m.type == half)


@AHEAD_OR_BEHIND
def test_when_only_the_leaders_connection_breaks_the_standby_fills_the_hole(broker, delays):
    with Exchange(delay=lambda number: delays[(number - 1) % 2]) as exchange, member(broker, exchange) as first:
        progress(first, 1)
        with member(broker, exchange) as second:
            for standby in (second, first):
                until_it_holds(standby)
                exchange.open[0].cut()
                progress(standby)
        assert not missing(exchange, broker) and not first.gaps and not second.gaps


def test_a_leader_that_cannot_connect_again_hands_over(broker):
    with Exchange() as exchange, member(broker, exchange) as leader:
        progress(leader, 1)
        with member(broker, exchange) as standby:
            until_it_holds(standby)
            exchange.second = "refused"
            exchange.clients[0].cut()
            progress(standby)
            eventually(lambda: leader.running and not leader.stats()["leader"])
        assert not missing(exchange, broker) and not standby.gaps


def test_a_standby_that_had_too_little_room_reports_the_gap(broker):
    with Exchange(delay=lambda number: number % 2) as exchange, member(broker, exchange) as leader:
        progress(leader, 1)
        with member(broker, exchange, {"buffer_size": 5}) as standby:
            until_it_holds(standby, 40)
            progress(leader)
            leader.stop()
            progress(standby)
        lost = missing(exchange, broker)
        assert lost and len(standby.gaps) == 1 and exchange.covered(lost, standby.gaps, margin=1.3)


def test_when_both_connections_break_the_gap_is_reported_once(broker):
    with Exchange() as exchange, member(broker, exchange) as first:
        progress(first, 1)
        with member(broker, exchange) as second:
            until_it_holds(second)
            for client in exchange.open:
                client.cut()
            eventually(lambda: first.gaps + second.gaps)
            progress(first if first.gaps else second)
            eventually(lambda: len(exchange.open) == 2)
            gaps = first.gaps + second.gaps
        assert len(gaps) == 1 and exchange.covered(missing(exchange, broker), gaps)


def test_a_feed_that_refuses_the_standby_is_as_with_an_idle_one(broker):
    with Exchange(second="refused") as exchange, member(broker, exchange) as leader:
        progress(leader, 1)
        with member(broker, exchange, {"max_retries": 0}) as standby:
            eventually(lambda: exchange.refused)
            progress(leader)
            assert standby.running and exchange.refused <= 2 and not leader.gaps
            leader.stop()
            progress(standby)
        assert len(standby.gaps) == 1 and exchange.covered(missing(exchange, broker), standby.gaps)


@pytest.mark.parametrize("backoff", [0.01, 1])
def test_on_a_feed_that_closes_the_old_connection_the_standby_stays_away(broker, backoff):
    def ingest():
        source = exchange.subscribe(WebSocketSource(exchange.url, item_id=trade_id, backoff=backoff))
        made = Ingest(broker, source, "default", name="feed", standby="connected")
        made.events.subscribe(away.append, "ingest.standby_unconnected")
        made.events.subscribe(lambda event: gaps.append(event.data), "ingest.gap")
        return made

    away, gaps = [], []
    with Exchange(second="closes the old") as exchange, ingest() as first:
        progress(first, 1)
        with ingest() as second:
            eventually(lambda: away and exchange.open and exchange.open[0].sent > 400)
            connections = len(exchange.clients)
            with ingest():  # as after a deploy
                eventually(lambda: len(away) >= 2 and exchange.clients[-1].sent > 1200)
            assert len(exchange.clients) == connections <= 7
            assert first.running and second.running
        assert exchange.covered(missing(exchange, broker), gaps)


def test_memory_is_flat_at_ten_times_the_run(broker, monkeypatch):
    """Both ingests rotate throughout, so this covers the overlap, the backlog and the remembered ids."""

    def server(connection):
        frame = len(tape)
        while True:
            connection.send(*(frames := tape[frame:]))
            frame += len(frames)
            connection.sleep(0.002)

    def memory_after(count):
        while (first := len(tape) * 500) < count:
            tape.append(list(range(first, first + 500)))
            eventually(lambda: leader.stats()["stored"] == first + 500)
        ours = [tracemalloc.Filter(True, "*/wsqueue/*"), tracemalloc.Filter(False, "*/testing/*")]
        return sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces(ours).traces)

    def ingest():
        options = {"on_frame": lambda text, ws: json.loads(text), "item_id": int, "buffer_size": 100}
        return ingest_of(broker, feed.url, {**options, "rotate_after": 0.3, "overlap": 0.5}, standby="connected")

    monkeypatch.setattr(HoldLimits, "ids", 2000)
    tape = []
    with Feed(server) as feed, ingest() as leader, ExitStack() as stack:
        eventually(lambda: leader.source.connected)
        standby = stack.enter_context(ingest())
        eventually(lambda: standby.source.connected)
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        short, long = memory_after(4000), memory_after(40_000)
        assert 0 < standby.stats()["held"] <= 1000
    assert long < short + 1_000_000  # keeping the other 36,000 ids would take 2 MB in any one place


MEMBER = """
    import json, logging, sys, time, wsqueue
    logging.disable()
    dsn, url, lease, rotate_after = sys.argv[1:]
    import wsqueue.ingest
    wsqueue.ingest.election.LEASE = float(lease)
    source = wsqueue.WebSocketSource(
        url, item_id=lambda text: json.loads(text)["id"], rotate_after=float(rotate_after), overlap=1.5, backoff=0.05
    )
    for symbol in range(20):
        source.subscribe(str(symbol), {"subscribe": symbol})
    ingest = wsqueue.Ingest(wsqueue.Broker(dsn), source, "default", name="feed", standby="connected")
    ingest.events.subscribe(lambda event: print("gap", event.data), "ingest.gap")
    wsqueue.run(ingest)
"""


@pytest.mark.timeout(180)
def test_every_event_is_stored_once_and_in_order_whatever_happens_to_the_leader(cluster, spawn, soak):
    def start():
        path = f"/{len(everyone)}"
        child = spawn(MEMBER, cluster.dsn, exchange.url + path, 8 if soak else 3, 3)
        child.path = path
        everyone.append(child)
        return child

    def count():
        return cluster.sql("SELECT coalesce(max(stored), 0) FROM wsqueue.ingest")[0][0]

    def progress():
        before = count()
        eventually(lambda: count() > before, timeout=60)

    def covers(child, since):
        """Whether it has been reading for long enough to have overlapped with any other connection."""
        own = [client for client in exchange.clients if client.path == child.path and client.opened > since]
        return own and time.time() - own[0].opened > 2 and any(client.sent for client in own)

    def replace(leader, number):
        leader.send_signal(number)
        leader.wait(30)
        members[members.index(leader)] = start()

    def freeze(leader):
        leader.send_signal(signal.SIGSTOP)
        eventually(lambda: leader_of(cluster) not in (leader.pid, None), timeout=60)
        progress()
        leader.send_signal(signal.SIGCONT)

    def outage(leader):
        cluster.crash()
        cluster.start()

    def cut(leader):
        for client in exchange.open:
            if client.path == leader.path:
                client.cut()
        eventually(lambda: leader_of(cluster) not in (leader.pid, None), timeout=60)

    faults = [lambda leader: replace(leader, signal.SIGKILL), freeze, outage, cut]
    faults.append(lambda leader: replace(leader, signal.SIGTERM))
    everyone = []
    with ExitStack() as stack:
        broker = stack.enter_context(Broker(cluster.dsn))
        broker.migrate()
        exchange = stack.enter_context(Exchange(20, 300, delay=lambda number: 0.2 * (number % 3), skew=0.15))
        members, since = [start(), start()], 0
        for fault in faults * (20 if soak else 1):
            progress()
            leader = eventually(lambda: {child.pid: child for child in members}.get(leader_of(cluster)))
            [standby] = [child for child in members if child is not leader]
            eventually(lambda: covers(standby, since), timeout=60)  # noqa: B023
            since = time.time()
            fault(leader)
            since = time.time() if fault in (freeze, cut) else since
        last = exchange.end()
        eventually(lambda: last in [m.payload["id"] for m in stored(broker)[-100:]], timeout=60)
        eventually(lambda: not missing(exchange, broker))
        for child in members:
            assert child.poll() is None
            child.end()
    assert [line for child in everyone for line in child.finish(status=child.returncode)] == []
