"""Reading what a stream keeps, and its upkeep."""

import math
import queue
import secrets
import threading
import tracemalloc
from contextlib import closing
from datetime import timedelta

import psycopg2
import pytest

from tests.messaging.conftest import drain, payloads
from tests.messaging.test_blocks import fields, varied
from tests.streams.conftest import age, count, now, numbered, upkeep
from tests.support import eventually
from wsqueue import Consumer, Message, StreamError, testing


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr("wsqueue.messaging.stream_reader.PAGE_MESSAGES", 7)


@pytest.mark.parametrize("merged", [False, True])
def test_read_selects_by_time_type_key_and_limit(broker, stream, storage, small_pages, merged):
    moments = []
    for start, stop in [(0, 1), (1, 4), (4, 90), (90, 91), (91, 100)]:
        moments.append(now(broker))
        stream.publish_many(Message(f"t.{n % 2}", n, key=n % 3 if start != 1 else 1) for n in range(start, stop))
    if merged:
        upkeep(broker)
    assert payloads(stream.read()) == payloads(stream.read(since="earliest")) == list(range(100))
    assert payloads(stream.read(since=moments[1], until=moments[4])) == list(range(1, 91))
    assert payloads(stream.read(until=moments[0])) == payloads(stream.read(since=now(broker))) == []
    assert payloads(stream.read("*.1", key=1, limit=4)) == [1, 3, 7, 13]
    assert payloads(stream.read(limit=0)) == payloads(stream.read("other")) == payloads(stream.read(key="x")) == []
    [last] = stream.read(since=moments[3], limit=1)
    assert (last.payload, last.state, last.queue, last.queued_at) == (90, "kept", "trades", last.published_at)
    assert payloads(stream.read(since=last.published_at, until=last.published_at + timedelta(microseconds=1))) == [90]
    assert payloads(stream.read(until=last.published_at)) == list(range(90))


def test_overlapping_publishers_are_read_in_the_order_of_ids(broker, stream, dsn, small_pages):
    with closing(psycopg2.connect(dsn)) as conn:
        for n in range(30):
            stream.publish("t", n, conn=None if n % 3 else conn)
        upkeep(broker)  # merges around the open ones
        conn.commit()
    assert payloads(stream.read()) == list(range(30))
    upkeep(broker)
    assert payloads(stream.read()) == list(range(30))


def test_merging_under_a_reader_changes_nothing_that_it_sees(broker, stream, small_pages):
    messages = [Message("t", n, priority=n % 2, tenant=n % 3) for n in range(5)] + varied(60)
    for message in messages:
        stream.publish_many([message])
    before = [(m.id, m.published_at, m.tenant) for m in stream.read()]
    reading = stream.read()
    got = [next(reading) for _ in range(10)]
    upkeep(broker)
    got += reading
    assert count(broker, "block") == 1
    assert fields(got) == fields(stream.read()) == fields(messages)
    assert [(m.id, m.published_at, m.tenant) for m in got] == before


def test_a_step_back_of_the_clock_reorders_nothing(broker, stream):
    stream.publish("t", 0)
    age(broker, -30)
    stream.publish("t", 1)
    since = now(broker) - timedelta(seconds=60)
    assert payloads(stream.read(since=since)) == [0, 1]
    stream.subscribe("q", since=since)
    assert payloads(drain(broker, "q")) == [0, 1]


def test_read_needs_little_memory_and_holds_no_transaction(broker, stream, server):
    stream.publish_many(Message("t", [n, "x" * 10_000]) for n in range(8000))
    tracemalloc.start()
    try:
        for n, message in enumerate(stream.read()):
            assert message.payload[0] == n
            if n == 4000:
                assert server.sql("SELECT FROM pg_stat_activity WHERE state = 'idle in transaction'") == []
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert n == 7999 and peak < 8000 * 10_000 / 3


def test_what_was_read_can_be_published_and_delivered(broker, stream):
    messages, got = varied(40), []
    stream.publish_many(messages)
    assert broker.publish_many(stream.read(), queue="copy") == 40
    testing.deliver(got.append, *stream.read())
    assert fields(broker.peek("copy", 40)) == fields(got) == fields(messages)
    with pytest.raises(ValueError, match="preview"):
        broker.publish_many(broker.peek("copy", preview=4))


def test_follow_misses_nothing_that_commits_late(broker, stream, dsn):
    got = queue.Queue()
    stream.publish("t", "before")
    following = stream.follow("t")
    reader = threading.Thread(target=lambda: [got.put(next(following).payload) for _ in range(3)])
    reader.start()
    stream.publish("t", "first")
    assert got.get(timeout=20) == "first"
    with closing(psycopg2.connect(dsn)) as conn:
        stream.publish("t", "slow", conn=conn)
        stream.publish_many([Message("other", 0), Message("t", "quick")])
        with pytest.raises(queue.Empty):
            got.get(timeout=0.5)
        conn.commit()
    assert [got.get(timeout=20), got.get(timeout=20)] == ["slow", "quick"]
    assert next(stream.follow(since="earliest")).payload == "before"


def test_to_pandas_has_the_messages_columns_and_then_the_payloads(stream):
    assert list(stream.to_pandas().columns) == ["id", "published_at", "type", "key"]
    first = stream.publish("t", {"price": 1.5, "id": 2**60 + 1, "payload.id": "x", "deep": {"a": 1}}, key="k")
    stream.publish("u", [1])
    table = stream.to_pandas()
    assert list(table.columns) == [
        *("id", "published_at", "type", "key"),
        *("price", "payload.payload.id", "payload.id", "deep", "payload"),
    ]
    assert [table.at[0, name] for name in ("id", "key", "payload.payload.id", "deep")] == [
        first, "k", 2**60 + 1, {"a": 1}
    ]  # fmt: skip
    assert table.at[1, "payload"] == [1] and table.at[0, "published_at"] == next(stream.read()).published_at
    assert len(stream.to_pandas("u")) == 1


def test_what_expires_cannot_be_read_but_stays_in_the_queues(broker, stream, storage):
    stream.subscribe("slow")
    stream.publish_many(numbered(0, 100))
    age(broker, 3590)
    stream.publish("t", 100)
    stream.publish_many(numbered(101, 200))
    upkeep(broker)
    assert stream.stats()["messages"] == 200
    age(broker, 11)
    for _ in range(2):  # before the upkeep and after it
        kept, stats = list(stream.read()), stream.stats()
        assert payloads(kept) == list(range(100, 200)) and stats["messages"] == 100
        assert (stats["oldest"], stats["newest"]) == (kept[0].published_at, kept[-1].published_at)
        upkeep(broker)
    age(broker, 3600)
    upkeep(broker)
    assert [stream.stats()[name] for name in ("messages", "bytes", "oldest", "subscribers")] == [0, 0, None, ["slow"]]
    assert payloads(drain(broker, "slow")) == list(range(200))
    upkeep(broker)
    assert count(broker, "block") == count(broker, "released_block") == 0


def test_max_bytes_keeps_the_newest(broker):
    stream = broker.stream("s", retain=3600, max_bytes=20_000)
    stream.publish_many(numbered(0, 20_000))
    upkeep(broker)
    kept, stats = payloads(stream.read()), stream.stats()
    assert 10_000 < stats["bytes"] <= 20_000 and kept == list(range(20_000 - stats["messages"], 20_000))
    assert broker.stream("s", retain=60).stats()["max_bytes"] == 20_000
    assert [broker.stream("s", max_bytes=math.inf).stats()[name] for name in ("retain", "max_bytes")] == [60, None]


def test_a_quiet_feed_ends_up_in_few_blocks_that_are_seldom_rewritten(broker, stream):
    for n in range(0, 1200, 4):
        stream.publish_many(numbered(n, n + 4))
        upkeep(broker)
    assert count(broker, "block") <= 12 and stream.stats()["messages"] == 1200
    assert payloads(stream.read()) == list(range(1200))


def test_any_running_service_does_the_upkeep(broker):
    stream = broker.stream("s", retain=0.01)
    stream.publish_many(numbered(0, 100))
    with Consumer(broker, "unrelated", print):
        eventually(lambda: count(broker, "block") == 0)
    assert stream.stats()["upkeep_age"] < 20


@pytest.mark.parametrize("since", [None, "earliest"])
def test_follow_begins_with_a_message_whose_publish_is_still_open(stream, dsn, since):
    following = stream.follow() if since is None else None
    with closing(psycopg2.connect(dsn)) as conn:
        stream.publish("t", "slow", conn=conn)
        stream.publish("t", "quick")
        following = following or stream.follow(since=since)
        committing = threading.Timer(0.2, conn.commit)
        committing.start()
        assert next(following).payload == "slow" and next(following).payload == "quick"
        committing.join()


def test_follow_says_when_it_could_not_get_every_message(broker, stream):
    with pytest.raises(StreamError, match="keeps nothing to follow"):
        broker.stream("none", retain=0).follow()
    following = stream.follow()
    broker.stream("trades").delete()
    with pytest.raises(StreamError, match="no stream 'trades'"):
        next(following)


def test_a_step_of_upkeep_is_bounded_after_any_neglect(broker, stream):
    for n in range(0, 30_000, 200):
        stream.publish_many(numbered(n, n + 200))
    assert broker.database.query("SELECT wsqueue.keep_streams()") == [(True,)]
    assert count(broker, "block WHERE version IS NOT NULL") == 50
    upkeep(broker)
    assert count(broker, "block") == 75 and payloads(stream.read()) == list(range(30_000))


def test_merged_blocks_do_not_each_keep_a_page_of_the_indexes(broker, stream, server, schema):
    stream.declare()
    pages = "SELECT (pg_relation_size('wsqueue.block_stream') + pg_relation_size('wsqueue.block_time')) / 8192"
    sizes = []
    for _ in range(7):
        broker.database.query(
            "SELECT wsqueue.publish_to_stream('trades', 't', '1'::json) FROM generate_series(1, 1000)"
        )
        upkeep(broker)
        server.sql(f"VACUUM {schema}.block")
        sizes += broker.database.query(pages)[0]
    assert sizes[-1] - sizes[3] <= 2  # with six more merged blocks


@pytest.mark.parametrize("sealed", [False, True])
def test_finding_a_moment_reads_few_blocks(broker, stream, server, schema, sealed):
    stream.declare()
    server.sql(f"SELECT {schema}.publish_to_stream('trades', 't', '1'::json) FROM generate_series(1, 3000)")
    if sealed:
        server.sql(f"UPDATE {schema}.block SET version = NULL, sent_to = NULL, disk_bytes = 1")
    server.sql(f"VACUUM ANALYZE {schema}.block")
    since, until = (message.published_at for message in list(stream.read())[1500:1511:10])
    with broker.transaction() as conn, conn.cursor() as cursor:
        cursor.execute(
            f"SELECT count(*) FROM {schema}.stream_window('trades', %(since)s, %(until)s) w,"
            f" {schema}.stream_page('trades', after, {schema}.stream_end('trades'), start, NULL, NULL, NULL, 10)",
            {"since": since, "until": until},
        )
        assert cursor.fetchone() == (11,)
        cursor.execute(
            "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_all_tables WHERE relid = %s::regclass",
            [f"{schema}.block"],
        )
        assert 20 <= cursor.fetchone()[0] < 200


def test_the_tables_stop_growing_once_messages_expire(broker, stream, server, schema, soak):
    stream.subscribe("q")
    tables = [
        name for (name,) in server.sql(f"SELECT '{schema}.' || tablename FROM pg_tables WHERE schemaname = '{schema}'")
    ]
    for table in tables:
        server.sql(f"ALTER TABLE {table} SET (autovacuum_enabled = false, toast.autovacuum_enabled = false)")
    messages, sizes = [Message("t", secrets.token_hex(80), key=n % 7) for n in range(100)], []
    for _ in range(60 if soak else 12):
        for size in [100, 3] * 20:
            stream.publish_many(messages[:size])
        broker.purge("q")
        upkeep(broker)
        age(broker, 1900)
        server.sql(f"VACUUM {', '.join(tables)}")
        sizes += server.sql("SELECT sum(pg_total_relation_size(name)) FROM unnest(%s::regclass[]) name", [tables])[0]
    assert sizes[-1] - sizes[len(sizes) // 2] < stream.stats()["bytes"] / 3  # it keeps two rounds' messages
