"""A feed that cannot resume is stored exactly once by a leader and a connected standby."""

import json
import signal
import threading
import time
import tracemalloc
from contextlib import ExitStack

import pytest

from tests.ingest.support import events_of, ingest_of, stored
from tests.ingest.test_faults import leader_of
from tests.support import eventually
from tests.support.exchange import Exchange, trade_id
from tests.support.proxy import Proxy
from wsqueue import Broker, Ingest, Message, WebSocketSource
from wsqueue.testing import Feed
from wsqueue.websocket.overlap import HoldLimits


def connected_ingest(broker, url, source=None, **options):
    ingest = ingest_of(broker, url, {"item_id": trade_id, **(source or {})}, standby="connected", **options)
    ingest.gaps = events_of(ingest, "gap")
    return ingest


def member(broker, exchange, source=None, **options):
    ingest = connected_ingest(broker, exchange.url, source, **options)
    exchange.subscribe(ingest.source)
    return ingest


def progress(ingest):
    enough = ingest.stats()["stored"] + 200
    eventually(lambda: ingest.stats()["stored"] >= enough)


def until_it_reads(exchange, ingest, figure):
    eventually(lambda: ingest.stats()[figure] and all(len(c.next) == exchange.symbols for c in exchange.open))


def until_it_leads(exchange, ingest):
    until_it_reads(exchange, ingest, "stored")


def until_every_symbol_is_stored(exchange, broker, seconds_from_now):
    """This asks the id log. Reading all messages again and again would stall the exchange, which shares the process."""

    def symbols():
        latest = "SELECT ids FROM wsqueue.ingest_id_log WHERE name = 'feed' ORDER BY through DESC LIMIT 200"
        ids = [int(id.partition(":")[0]) for [batch] in broker.database.query(latest) for id in json.loads(batch)]
        return {id % exchange.symbols for id in ids if id > number}

    number = exchange.now() + seconds_from_now * exchange.rate
    eventually(lambda: exchange.now() > number)
    eventually(lambda: len(symbols()) == exchange.symbols, timeout=60)


def until_it_overlaps(exchange, standby):
    """Wait until the leader has stored more of what the standby holds than a stall could put out of order."""
    until_it_reads(exchange, standby, "held")
    until_every_symbol_is_stored(exchange, standby.broker, 1.25)


def missing(exchange, broker):
    return exchange.missing(message.payload for message in stored(broker))


AHEAD_OR_BEHIND = pytest.mark.parametrize("delays", [(0.3, 0), (0, 0.3)], ids=["ahead", "behind"])


@AHEAD_OR_BEHIND
def test_a_deploy_leaves_no_gap(broker, delays):
    with Exchange(delay=lambda number: delays[number - 1]) as exchange, member(broker, exchange) as old:
        until_it_leads(exchange, old)
        with member(broker, exchange) as new:
            until_it_overlaps(exchange, new)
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
        until_it_leads(exchange, old)
        with ingest() as new:
            until_it_overlaps(exchange, new)
            old.stop()
            progress(new)
    for half in ("half0", "half1"):
        assert not exchange.missing(m.payload for m in stored(broker) if m.type == half)


@AHEAD_OR_BEHIND
def test_when_only_the_leaders_connection_breaks_the_standby_fills_the_hole(broker, delays):
    with Exchange(delay=lambda number: delays[(number - 1) % 2]) as exchange, member(broker, exchange) as first:
        until_it_leads(exchange, first)
        with member(broker, exchange) as second:
            for standby in (second, first):
                until_it_overlaps(exchange, standby)
                exchange.open[0].cut()
                progress(standby)
        assert not missing(exchange, broker) and not first.gaps and not second.gaps


def test_a_leader_that_cannot_connect_again_hands_over(broker):
    with Exchange() as exchange, member(broker, exchange) as leader:
        until_it_leads(exchange, leader)
        with member(broker, exchange) as standby:
            until_it_overlaps(exchange, standby)
            exchange.second = "refused"
            exchange.clients[0].cut()
            progress(standby)
            eventually(lambda: leader.running and not leader.stats()["leader"])
        assert not missing(exchange, broker) and not standby.gaps


def test_a_standby_that_had_too_little_room_reports_the_gap(broker):
    with Exchange(delay=lambda number: 1.5 * (number % 2)) as exchange, member(broker, exchange) as leader:
        until_it_leads(exchange, leader)
        with member(broker, exchange, {"buffer_size": 5}) as standby:
            until_it_reads(exchange, standby, "held")
            progress(leader)
            leader.stop()
            progress(standby)
        lost = missing(exchange, broker)
        assert lost and len(standby.gaps) == 1 and exchange.covered(lost, standby.gaps, margin=3)


def test_when_both_connections_break_the_gap_is_reported_once(broker):
    with Exchange() as exchange, member(broker, exchange) as first:
        until_it_leads(exchange, first)
        with member(broker, exchange) as second:
            until_it_overlaps(exchange, second)
            exchange.down = True
            for ingest, client in zip((second, first), reversed(exchange.open), strict=True):
                client.cut()
                eventually(lambda: not ingest.source.connected)  # noqa: B023
            exchange.down = False
            eventually(lambda: first.gaps + second.gaps)
            progress(first if first.gaps else second)
            eventually(lambda: len(exchange.open) == 2)
            gaps = first.gaps + second.gaps
        assert len(gaps) == 1 and exchange.covered(missing(exchange, broker), gaps)


def test_a_feed_that_refuses_the_standby_is_as_with_an_idle_one(broker):
    def headers():
        if stopping.is_set():
            eventually(lambda: not exchange.open)  # or the exchange would refuse the new leader too

    stopping = threading.Event()
    with Exchange(second="refused") as exchange, member(broker, exchange) as leader:
        until_it_leads(exchange, leader)
        with member(broker, exchange, {"max_retries": 0, "headers": headers}) as standby:
            eventually(lambda: exchange.refused)
            progress(leader)
            assert standby.running and exchange.refused <= 2 and not leader.gaps
            stopping.set()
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
        until_it_leads(exchange, first)
        with ingest() as second:
            eventually(lambda: away and any(client.sent > 400 for client in exchange.open))
            connections = len(exchange.clients)
            with ingest():  # as after a deploy
                eventually(lambda: len(away) >= 2 and exchange.clients[-1].sent > 1200)
            assert len(exchange.clients) == connections <= 10
            assert first.running and second.running
        assert exchange.covered(missing(exchange, broker), gaps)


@pytest.mark.parametrize(("lateness", "cuts"), [(0.1, 2), (2, 4), (20, 4), (60, None)])
def test_standbys_stay_away_also_if_the_feed_takes_its_time_to_close_the_old_connection(broker, lateness, cuts):
    def is_told_to_stay_away():
        with broker.transaction() as conn, conn.cursor() as cursor:
            cursor.execute(broker.database.sql(handover), {"age": lateness})
            return cursor.fetchone()[0] > 0

    # The standby polls before the cut and after it. Its login took 5 s, which leaves room for a stall.
    handover = """
        UPDATE wsqueue.ingest SET leader = 1, offer = NULL, cut_blamed = true;
        SELECT wsqueue.stand_by('feed', %(age)s, %(age)s, %(age)s), wsqueue.offer_lead('feed', 1, 'cut', 0);
        SELECT alone_for FROM wsqueue.stand_by('feed', %(age)s + 5, %(age)s, %(age)s)
    """
    broker.set_checkpoint("feed", 0)
    assert next((cut for cut in range(1, 10) if is_told_to_stay_away()), None) == cuts


def depose(server, schema):
    """The leader can write nothing more, as if it had been killed."""
    server.sql(f"UPDATE {schema}.ingest SET leader = 1, lease = 600, presence = NULL")


def end_the_lease(server, schema):
    server.sql(f"UPDATE {schema}.ingest SET leader = NULL")


@pytest.mark.parametrize("leader_is", ["well", "stuck", "silently cut off"])
def test_on_a_sparse_feed_only_a_leader_that_has_kept_up_leaves_no_gap(broker, server, schema, leader_is, monkeypatch):
    def transform(text):
        if trade_id(text) == 2:
            released.wait(60)
        return Message("t", text)

    if leader_is == "well":  # the answer to its close is its sign of life
        monkeypatch.setattr("wsqueue.websocket.driver.CLOSE_TIMEOUT", 5)
    released = threading.Event()
    with Feed() as feed, Proxy(feed.port) as proxy, ExitStack() as stack:
        leader = stack.enter_context(connected_ingest(broker, f"ws://127.0.0.1:{proxy.port}", transform=transform))
        stack.callback(released.set)
        eventually(lambda: feed.connections)[0].send({"id": 1})
        eventually(lambda: leader.stats()["stored"])
        if leader_is == "silently cut off":
            proxy.freeze()
        if leader_is != "well":
            feed.connections[0].send({"id": 2})
        standby = stack.enter_context(connected_ingest(broker, feed.url))
        eventually(lambda: len(feed.connections) == 2)
        feed.connections[1].send({})
        eventually(lambda: standby.stats()["held"])
        time.sleep(2.2)  # the quiet second that two connections must share, and one for a stall
        if leader_is == "stuck":
            end_the_lease(server, schema)
        else:
            leader.stop()
        eventually(lambda: standby.stats()["leader"])
        feed.connections[1].send({"id": 3})
        eventually(lambda: standby.stats()["stored"])
        standby.stop()
        assert len(standby.gaps) == (leader_is != "well")


@pytest.mark.parametrize("standby", ["idle", "connected"])
def test_the_gap_of_a_leader_that_dies_while_it_subscribes_is_reported_by_the_next(broker, server, schema, standby):
    with Feed([{"id": 1}]) as feed, connected_ingest(broker, feed.url) as first:
        eventually(lambda: first.stats()["stored"])
    with Feed([{"id": 2}]) as feed:
        leader = ingest_of(broker, feed.url, {"item_id": trade_id, "send_interval": 3600})
        for name in "ab":
            leader.source.subscribe(name, name)
        successor = ingest_of(broker, feed.url, {"item_id": trade_id}, standby=standby)
        gaps = events_of(successor, "gap")
        with leader:
            eventually(lambda: leader.stats()["stored"])
            successor.start()
            eventually(lambda: standby == "idle" or successor.stats()["held"])
            died = time.time()
            depose(server, schema)
        with successor:
            end_the_lease(server, schema)
            [gap] = eventually(lambda: gaps)
    assert -1e-5 < stored(broker)[0].metadata["received_at"] - gap["since"].timestamp() < 5
    assert gap["until"].timestamp() > died and not leader.stats()["gaps"]
    assert server.sql(f"SELECT gap_since FROM {schema}.ingest") == [(None,)]


def test_memory_is_flat_at_ten_times_the_run(broker, monkeypatch):
    """Both ingests rotate throughout, so this covers the overlap, the backlog and the remembered ids."""

    def server(connection):
        frame = max(0, len(tape) - 1)  # the last one may be what the test waits for
        while True:
            connection.send(*(frames := tape[frame:]))
            frame += len(frames)
            connection.sleep(0.002)

    def memory_after(count):
        while (first := len(tape) * 500) < count:
            tape.append(list(range(first, first + 500)))
            eventually(lambda: leader.stats()["stored"] + standby.stats()["stored"] >= first + 500)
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
        assert eventually(lambda: max(each.stats()["held"] for each in (leader, standby))) <= 1000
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

    def is_subscribed(child, since):
        own = [client for client in exchange.clients if client.path == child.path and client.opened > since]
        return any(client.sent and len(client.next) == exchange.symbols for client in own)

    def another_leads(leader):
        return leader_of(cluster) not in (leader.pid, None)

    def replace(leader, number):
        leader.send_signal(number)
        leader.wait(30)
        eventually(lambda: another_leads(leader), timeout=60)  # or the newcomer, which holds nothing, might
        members[members.index(leader)] = start()

    def freeze(leader):
        leader.send_signal(signal.SIGSTOP)
        eventually(lambda: another_leads(leader), timeout=60)
        progress()
        leader.send_signal(signal.SIGCONT)

    def outage(leader):
        cluster.crash()
        cluster.start()

    def stall(leader):
        exchange.stall = 1.9  # longer than the overlap
        eventually(lambda: not exchange.stall)

    def cut(leader):
        def excuse_the_feed():
            """Several cuts in a row would otherwise make the standbys stay away."""
            cluster.sql("UPDATE wsqueue.ingest SET blamed_cuts = 0, cut_blamed = true, alone_until = NULL")

        def has_handed_over():
            excuse_the_feed()
            own = [client for client in exchange.open if client.path == leader.path]
            if another_leads(leader):
                return True
            for client in own:  # again and again, because a rotation may bridge one cut
                client.cut()
            return False

        eventually(has_handed_over, timeout=60)
        excuse_the_feed()

    faults = [lambda leader: replace(leader, signal.SIGKILL), freeze, outage, cut, stall]
    faults.append(lambda leader: replace(leader, signal.SIGTERM))
    everyone = []
    with ExitStack() as stack:
        broker = stack.enter_context(Broker(cluster.dsn))
        broker.migrate()
        exchange = stack.enter_context(Exchange(20, 300, delay=lambda number: 0.2 * (number % 3), skew=0.15))
        members, since = [start()], 0
        eventually(lambda: is_subscribed(members[0], since), timeout=60)
        members.append(start())
        for fault in faults * (17 if soak else 1):
            progress()
            leader = eventually(lambda: {child.pid: child for child in members}.get(leader_of(cluster)))
            [standby] = [child for child in members if child is not leader]
            eventually(lambda: is_subscribed(standby, since), timeout=60)  # noqa: B023
            until_every_symbol_is_stored(exchange, broker, 2)
            since = time.time()
            fault(leader)
            since = time.time() if fault in (freeze, cut) else since
        exchange.end()
        eventually(lambda: not missing(exchange, broker), timeout=60)
        for child in members:
            assert child.poll() is None
            child.end()
    assert [line for child in everyone for line in child.finish(status=child.returncode)] == []
