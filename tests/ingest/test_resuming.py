"""The checkpoint and the dedupe ids through cuts, stops, errors and failovers."""

import json
import signal
import threading
import time
from contextlib import ExitStack, closing, suppress

import psycopg2
import pytest

from tests.ingest.support import events_of, ingest_of, resuming, seq, stored
from tests.messaging.conftest import payloads, reaches
from tests.support import eventually
from tests.support.proxy import Proxy
from wsqueue import Broker, DatabaseError, Fatal, Message, WSQueueError
from wsqueue.ingest.batcher import MAX_POSITION_FAILURES
from wsqueue.postgres import heartbeat
from wsqueue.testing import Disconnected, Feed


def numbers_after(last):
    return lambda ws: ws.send(*range(int(ws.query["after"]) + 1, last + 1))


def once(text):
    return Message("t", int(text), dedupe_id=text)


@pytest.mark.parametrize("position", [int, None])
def test_a_start_after_a_fatal_database_error_leaves_no_gap(broker, server, schema, position, caplog):
    def script(ws):
        if position or ws.number == 1:
            numbers_after(20_000)(ws)

    broker.migrate()
    server.sql(f"ALTER TABLE {schema}.message ADD CONSTRAINT refuses CHECK (payload <> '500')")
    server.sql(f"ALTER TABLE {schema}.block ADD CONSTRAINT refuses CHECK (payloads !~ '\\m500\\M')")
    with Feed(script) as feed:
        ingest = ingest_of(broker, resuming(broker, feed.url), {"buffer_size": 100}, position=position)
        with pytest.raises(DatabaseError, match="refuses"):
            ingest.start().wait(20)
        read = ingest.source.stats()["items"]
        assert ("items unstored" in caplog.text) == (position is None)
        for table in ("message", "block"):
            server.sql(f"ALTER TABLE {schema}.{table} DROP CONSTRAINT refuses")
        last = 20_000 if position else read
        with ingest:
            reaches(broker, ready=last)
    assert read >= 500 and payloads(stored(broker)) == list(range(1, last + 1))


def test_a_cut_or_a_restart_between_frames_with_one_position_loses_and_doubles_nothing(broker):
    events = [{"seq": n // 3 + 1, "n": n} for n in range(12)]
    limits = iter([2, 4, 5, 8, 10])

    def script(ws):
        limit = next(limits, 12)
        ws.send(*(event for event in events[:limit] if event["seq"] > int(ws.query["after"])))
        if limit not in (8, 12):
            ws.cut()

    with Feed(script) as feed:
        for count in (8, 12):
            with ingest_of(broker, resuming(broker, feed.url), position=seq):
                reaches(broker, ready=count)
    assert (payloads(stored(broker)), broker.checkpoint("feed")) == (events, 3)


@pytest.mark.parametrize(
    "options", [{"position": int}, {"on_stored": len}, {}], ids=["replays", "resends", "no cursor"]
)
def test_a_stop_longer_than_the_dedupe_window_doubles_nothing(broker, server, schema, options):
    with Feed(lambda ws: ws.send(*range(3 * ws.number))) as feed:
        with ingest_of(broker, feed.url, transform=once, **options):
            reaches(broker, ready=3)
        server.sql(f"""
            UPDATE {schema}.dedupe SET expires = expires - interval '1 day';
            UPDATE {schema}.ingest_dedupe SET expires = expires - interval '1 day';
            UPDATE {schema}.ingest SET dedupe_clock_at = dedupe_clock_at - interval '1 day';
            SELECT {schema}.expire_dedupe_ids(NULL)
        """)
        with ingest_of(broker, feed.url, transform=once, **options) as ingest:
            eventually(lambda: ingest.stats()["stored"] + ingest.stats()["duplicates"] == 6)
    assert payloads(stored(broker)) == list(range(6))


def test_the_ids_of_a_replaying_feed_expire_while_it_runs_and_when_it_is_forgotten(dsn, server, schema):
    def ids():
        return {each for (each,) in server.sql(f"SELECT dedupe_id FROM {schema}.dedupe")}

    def script(ws):
        for n in range(10**6):
            ws.send(n)
            ws.sleep(0.01)

    with Broker(dsn, schema=schema, dedupe_window=0.3) as broker, Feed(script) as feed:
        with ingest_of(broker, feed.url, transform=once, position=int) as ingest:
            eventually(lambda: ingest.stats()["stored"])
            eventually(lambda: not ids() & {"0", "1", "2"})
        assert str(broker.checkpoint("feed")) in ids()
        assert broker.admin.forget_ingest("feed")
    assert (ids(), server.sql(f"SELECT * FROM {schema}.ingest_dedupe")) == (set(), [])


def test_expired_batches_are_not_read_again_beside_an_old_snapshot(dsn, server, schema):
    def one_batch_each(ws):
        for n in range(100):
            ws.send(n)
            ws.recv()

    with closing(psycopg2.connect(dsn)) as old, Broker(dsn, schema=schema, dedupe_window=0.001) as broker:
        broker.migrate()
        old.set_session("repeatable read")
        old.cursor().execute("SELECT 1")
        with Feed(one_batch_each) as feed:
            ingest = ingest_of(broker, feed.url, transform=once, on_stored=lambda text: ingest.source.send(text))
            with ingest:
                eventually(lambda: ingest.stats()["stored"] == 100)
    reads = f"SELECT idx_tup_read FROM pg_stat_user_indexes WHERE indexrelid = '{schema}.ingest_dedupe_clock'::regclass"
    assert eventually(lambda: server.sql(f"{reads} AND idx_scan >= 100"))[0][0] < 500
    assert server.sql(f"SELECT count(*) <= 11 FROM {schema}.ingest_dedupe") == [(True,)]


def test_the_checkpoint_of_a_running_ingest_cannot_be_set(broker):
    with Feed([1]) as feed, ingest_of(broker, feed.url, position=int):
        reaches(broker, ready=1)
        with pytest.raises(WSQueueError, match="'feed' is running"):
            broker.set_checkpoint("feed", 0)
    assert broker.checkpoint("feed") == 1


def test_setting_the_checkpoint_deposes_a_leader_that_is_frozen(broker, server, schema):
    broker.set_checkpoint("feed", 5)
    server.sql(f"UPDATE {schema}.ingest SET leader = 1, lease = 0.001, beat = now() - interval '1 min'")
    broker.set_checkpoint("feed", 0)
    assert (broker.checkpoint("feed"), server.sql(f"SELECT leader FROM {schema}.ingest")) == (0, [(None,)])


def test_while_a_feed_without_a_cursor_runs_its_ids_expire_as_any_others(dsn, schema):
    with (
        Broker(dsn, schema=schema, dedupe_window=0.1) as broker,
        Feed([1]) as feed,
        ingest_of(broker, feed.url, transform=once),
    ):
        reaches(broker, ready=1)
        time.sleep(0.15)
        feed.connections[0].send(1)
        reaches(broker, ready=2)


@pytest.mark.parametrize("position", [int, str])
def test_duplicates_neither_move_the_checkpoint_back_nor_count_as_fresh(broker, server, schema, position):
    def last_item():
        return server.sql(f"SELECT last_item_at FROM {schema}.ingest"), ingest.latest_run.report.last_item_at

    with Feed([1, 2, 3]) as feed, ingest_of(broker, feed.url, transform=once, position=position) as ingest:
        eventually(lambda: ingest.stats()["stored"] == 3)
        before = last_item()
        feed.connections[0].send(1, 2)
        eventually(lambda: ingest.stats()["duplicates"] == 2)
        assert (broker.checkpoint("feed"), last_item()) == (position(3), before)


@pytest.mark.parametrize(("position", "text"), [(lambda _: {}["sq"], "sq"), (lambda _: object(), "the position")])
def test_a_position_that_keeps_failing_ends_the_ingest_and_its_repair_doubles_nothing(broker, position, text):
    with Feed(numbers_after(300)) as feed:
        with pytest.raises((KeyError, ValueError), match=text):
            ingest_of(broker, resuming(broker, feed.url), position=position).start().wait(20)
        assert len(stored(broker)) == MAX_POSITION_FAILURES - 1
        with ingest_of(broker, resuming(broker, feed.url), position=int):
            eventually(lambda: broker.checkpoint("feed") == 300)
    assert payloads(stored(broker)) == list(range(1, 301))


def test_a_position_that_fails_now_and_then_ends_nothing(broker):
    frames = [each for n in range(2 * MAX_POSITION_FAILURES) for each in ("heartbeat", n)]
    with Feed(frames) as feed, ingest_of(broker, feed.url, position=int):
        reaches(broker, ready=len(frames))


@pytest.mark.parametrize(("items_per_frame", "apart"), [(1, False), (1, True), (2, False)])
def test_fatal_stores_what_came_before_and_the_checkpoint_stays_before_its_position(broker, items_per_frame, apart):
    events = [{"seq": place, "n": n} for n, place in enumerate([1, 1, 2, 2, 3, 3][2 - items_per_frame :])]
    broken = [events[-3]]

    def script(ws):
        coming = [event for event in events if event["seq"] > int(ws.query["after"])]
        frames = [coming[n : n + items_per_frame] for n in range(0, len(coming), items_per_frame)]
        if apart and broken:  # the frame that fails is then the first of its batch
            ws.send(*frames[:2])
            reaches(broker, ready=2)
            del frames[:2]
        ws.send(*frames)

    def transform(event):
        if event in broken:
            raise Fatal("unknown format")
        return Message("t", event)

    with Feed(script) as feed:
        source = {"on_frame": lambda text, ws: json.loads(text)}
        ingest = ingest_of(broker, resuming(broker, feed.url), source, transform=transform, position=lambda e: e["seq"])
        with pytest.raises(Fatal):
            ingest.start().wait(20)
        assert (broker.checkpoint("feed"), payloads(stored(broker))) == (1, events[:2])
        broken.clear()
        with ingest:
            reaches(broker, ready=len(events), dead=0)
    assert payloads(stored(broker)) == events


@pytest.fixture
def failover(cluster):
    """A broker for a primary and its replica, and the functions that stop the replication and fail over."""
    with Broker(cluster.dsn) as first:
        first.migrate()
    with cluster.replica() as replica:

        def lag():
            replica.catch_up(cluster)
            replica.stop()

        def fail_over():
            cluster.crash()
            replica.promote()

        hosts = f"host=127.0.0.1,127.0.0.1 port={cluster.port},{replica.port} user=postgres dbname=postgres"
        with Broker(hosts) as broker:
            yield broker, lag, fail_over


@pytest.mark.parametrize("last", [20, 30], ids=["quiet", "busy"])
def test_after_a_failover_that_lost_batches_the_feed_is_read_again_from_the_checkpoint(failover, last):
    broker, lag, fail_over = failover
    with (
        Feed(lambda ws: numbers_after(10 if ws.number == 1 else last)(ws)) as feed,
        ingest_of(broker, resuming(broker, feed.url), position=int) as ingest,
    ):
        lost = events_of(ingest, "rolled_back")
        reaches(broker, ready=10)
        lag()
        feed.connections[0].send(*range(11, 21))
        eventually(lambda: ingest.stats()["stored"] == 20)  # an unconfirmed batch would just be sent again
        fail_over()
        with suppress(Disconnected):  # the heartbeat may have noticed already
            feed.connections[0].send(*range(21, last + 1))
        eventually(lambda: lost and broker.checkpoint("feed") == last)
    assert payloads(stored(broker)) == list(range(1, last + 1))
    assert feed.connections[1].query == {"after": "10"}


@pytest.mark.parametrize("election_replicated", [True, False])
def test_a_failover_costs_a_feed_that_cannot_resume_only_the_unreplicated_batches(failover, election_replicated):
    broker, lag, fail_over = failover
    if not election_replicated:
        lag()
    with Feed() as feed, ingest_of(broker, feed.url) as ingest:
        lost = events_of(ingest, "rolled_back")
        eventually(lambda: ingest.source.connected)
        if election_replicated:
            lag()
        feed.connections[0].send(1)
        eventually(lambda: ingest.stats()["stored"] == 1)
        fail_over()
        feed.connections[0].send(2, 3)
        eventually(lambda: ingest.stats()["stored"] == 3)
    assert (payloads(stored(broker)), [each["batches"] for each in lost], len(feed.connections)) == ([2, 3], [1], 1)


def test_a_standby_that_starts_as_a_shared_outage_ends_deposes_nobody(broker, server, schema):
    with ExitStack() as stack:
        proxy = stack.enter_context(Proxy(server.port))
        feed = stack.enter_context(Feed())
        proxied = stack.enter_context(Broker(server.dsn_at(proxy.port), schema=schema))
        leader = stack.enter_context(ingest_of(proxied, feed.url))
        eventually(lambda: leader.source.connected)
        proxy.refuse()
        proxy.cut()
        feed.connections[0].send(*range(100))
        time.sleep(2.5)  # longer than a killed leader keeps the lead
        standby = ingest_of(broker, feed.url)
        standing_by = events_of(standby, "standby")
        stack.enter_context(standby)
        eventually(lambda: standing_by or standby.stats()["leader"])
        proxy.accept()
        reaches(broker, ready=100)
        assert (leader.stats()["leader"], standby.stats()["leader"]) == (True, False)


@pytest.mark.parametrize("fault", ["crash restart", "promotion"])
def test_a_standby_that_is_first_at_a_restarted_or_promoted_server_deposes_nobody(cluster, fault, monkeypatch):
    monkeypatch.setattr(heartbeat, "RECOVERY", heartbeat.RECOVERY + 2)  # so that a stall cannot use it up
    with ExitStack() as stack:
        proxy = stack.enter_context(Proxy(cluster.port))
        feed = stack.enter_context(Feed())
        leader = stack.enter_context(ingest_of(stack.enter_context(Broker(cluster.dsn_at(proxy.port))), feed.url))
        eventually(lambda: leader.source.connected)
        survivor = stack.enter_context(cluster.replica()) if fault == "promotion" else cluster
        if survivor is not cluster:
            survivor.catch_up(cluster)
        # The leader's last beat looks old, and its presence lock is gone.
        proxy.refuse()
        proxy.cut()
        cluster.crash()
        feed.connections[0].send(*range(100))
        survivor.start() if survivor is cluster else survivor.promote()
        survivor.sql("UPDATE wsqueue.ingest SET beat = beat - interval '1 minute'")
        broker = stack.enter_context(Broker(survivor.dsn))
        standby = stack.enter_context(ingest_of(broker, feed.url))
        assert not standby.wait(2.5)  # longer than a killed leader keeps the lead
        proxy.redirect(survivor.port)
        proxy.accept()
        reaches(broker, ready=100)
        assert (leader.stats()["leader"], standby.stats()["leader"], len(feed.connections)) == (True, False, 1)
        assert leader.stop()


def test_a_step_of_the_clock_spares_no_dead_leader(broker, server, schema):
    broker.set_checkpoint("feed", 0)
    server.sql(f"UPDATE {schema}.ingest SET leader = 1, lease = 8, presence = 1, beat = now() + interval '1 hour'")
    with Feed([1]) as feed, ingest_of(broker, feed.url):
        reaches(broker, ready=1)


def test_a_step_of_the_clock_deposes_no_living_leader(broker, server, schema):
    done = threading.Event()

    def beat_an_hour_behind():
        while not done.wait(0.2):
            server.sql(f"UPDATE {schema}.ingest SET beat = now() - interval '1 hour'")

    broker.set_checkpoint("feed", 0)
    server.sql(f"UPDATE {schema}.ingest SET leader = 1, lease = 8, presence = 1, beat = now() - interval '1 hour'")
    renewing = threading.Thread(target=beat_an_hour_behind)
    renewing.start()
    try:
        with Feed() as feed, ingest_of(broker, feed.url) as standby:
            assert not standby.wait(5)  # longer than a newcomer watches before it may depose
            assert not feed.connections
    finally:
        done.set()
        renewing.join()


STUCK = """
    import sys, time, wsqueue
    wsqueue.core.service.STOP_TIMEOUT, wsqueue.core.service.EXIT_TIMEOUT = 0.3, 0
    def stuck(text):
        print("stuck", flush=True)
        time.sleep(60)
    source = wsqueue.WebSocketSource(sys.argv[3])
    broker = wsqueue.Broker(sys.argv[1], schema=sys.argv[2])
    services = {
        "ingest": wsqueue.Ingest(broker, source, "q", name="feed", transform=stuck),
        "processor": wsqueue.Processor(source, stuck),
    }
    try:
        wsqueue.run(services[sys.argv[4]])
    except wsqueue.UnfinishedWork as error:
        print("raised", error)
"""


@pytest.mark.parametrize(("kind", "left"), [("ingest", "1 items are not stored"), ("processor", "1 items are being")])
def test_run_raises_when_a_stop_leaves_items(broker, dsn, schema, spawn, kind, left):
    with Feed([1]) as feed:
        child = spawn(STUCK, dsn, schema, feed.url, kind)
        assert child.line() == "stuck"
        child.send_signal(signal.SIGTERM)
        [raised] = [line for line in child.finish() if line.startswith("raised")]
    assert left in raised
