"""Publishing to a stream, and subscribing to it."""

import re
import threading
from contextlib import closing
from datetime import timedelta

import psycopg2
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.messaging.conftest import drain, payloads, reaches
from tests.messaging.test_blocks import fields, varied
from tests.streams.conftest import age, count, now, numbered, upkeep
from wsqueue import Broker, Consumer, Message, Reject, StreamError, TransactionError
from wsqueue.core.patterns import Pattern, to_regex

LEVELS = ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"]


def test_every_subscriber_gets_every_message_under_one_id(broker, stream, storage):
    messages, got = varied(100), []
    for queue in "ab":
        stream.subscribe(queue)
    assert stream.publish_many(messages) == 100
    last = stream.publish("one", 1, key="k", tenant="t", priority=1)
    with Consumer(broker, "a", got.extend, batch_size=1000, ordered=True):
        reaches(broker, "a", handled=101)
    copies = [got, broker.peek("b", 1000), drain(broker, "b"), list(stream.read())]
    assert all(fields(copy[:100]) == fields(messages) for copy in copies)
    assert len({tuple((m.id, m.published_at, m.tenant) for m in copy) for copy in copies}) == 1
    assert (got[-1].id, got[-1].tenant) == (last, "t")


def test_patterns_choose_the_types_and_later_ones_replace_them(broker, stream, storage):
    types = ["Trade.Large", "Trade.Small", "Quote", "Trade", "Trade.Large.Odd"]
    stream.subscribe("q", "Trade.*", "Quote")
    stream.publish_many(Message(types[n % 5], n) for n in range(100))
    stream.subscribe("q", "Trade.Large.#", since="earliest")
    for name in types:
        stream.publish_many(Message(name, name) for _ in range(70))
    wanted = [n for n in range(100) if n % 5 < 3] + [types[0]] * 70 + [types[4]] * 70
    assert broker.stats("q")["ready"] == len(wanted)
    assert payloads(drain(broker, "q")) == wanted
    assert stream.subscriptions() == {"q": ["Trade.Large.#"]}


WORDS = st.lists(st.sampled_from(["a", "b", "", "a b", "é", "(", "\\d", "$"]), min_size=1, max_size=4)


def test_the_database_matches_a_pattern_as_the_router_does(server):
    @given(st.lists(st.one_of(WORDS.map(".".join), st.sampled_from("*#")), min_size=1, max_size=3), WORDS)
    def check(parts, words):
        if text := ".".join(parts):
            name, regex = ".".join(words), to_regex([Pattern(text)])
            [(matched,)] = server.sql("SELECT '.' || %s ~ %s", (name, regex))
            assert matched == Pattern(text).matches(name) == bool(re.match(regex, f".{name}"))

    check()


def test_a_publish_joins_the_transaction_and_a_duplicate_reaches_nobody(broker, stream, storage):
    stream.subscribe("q")
    with pytest.raises(KeyError), broker.transaction():
        stream.publish_many(Message("t", -1, dedupe_id=n) for n in range(100))
        raise KeyError
    assert stream.publish("t", 7, dedupe_id=7) and stream.publish("t", 7, dedupe_id=7) is None
    assert stream.publish_many(Message("t", n, dedupe_id=n) for n in range(100)) == 99
    assert stream.publish_many(Message("t", n, dedupe_id=n) for n in range(100)) == 0
    wanted = [7, *range(7), *range(8, 100)]
    assert payloads(drain(broker, "q")) == payloads(stream.read()) == wanted
    assert broker.publish("t", 7, queue="trades", dedupe_id=7)  # a queue of the same name has its own ids


def test_a_subscriber_that_fails_or_discards_affects_no_other(broker, stream, storage):
    def reject(message):
        raise Reject

    for queue in ("failing", "purged", "healthy"):
        stream.subscribe(queue)
    stream.publish_many(numbered(0, 80, key="k"))
    broker.process("failing", reject)
    assert broker.discard("purged", [next(stream.read()).id]) == 1 and broker.purge("purged") == 79
    assert [line.waiting for line in broker.blocked("failing")] == [79] and broker.blocked("healthy") == []
    assert payloads(drain(broker, "healthy")) == list(range(80))
    assert broker.redrive("failing") == 1
    assert payloads(drain(broker, "failing")) == payloads(stream.read()) == list(range(80))


def test_handlers_of_two_queues_commit_the_same_messages_each_once(broker, stream, effects, storage):
    def writing(offset):
        return lambda batch: [effects.write(message.conn, message.payload + offset) for message in batch]

    for queue in "ab":
        stream.subscribe(queue)
    stream.publish_many(numbered(0, 300))
    with Consumer(broker, "a", writing(0), batch_size=150), Consumer(broker, "b", writing(300), batch_size=150):
        reaches(broker, "a", handled=300)
        reaches(broker, "b", handled=300)
    assert sorted(effects.read()) == list(range(600))


def test_since_counts_only_the_first_time(broker, stream, storage):
    stream.publish_many(numbered(0, 70))
    moment = now(broker)
    stream.publish_many(numbered(70, 140))
    for _ in range(2):
        stream.subscribe("all", since="earliest")
        stream.subscribe("some", since=moment)
        stream.subscribe("live")
    stream.subscribe("live", "#", since="earliest")
    stream.publish("t", 140)
    assert [payloads(drain(broker, queue)) for queue in ("all", "some", "live")] == [
        list(range(start, 141)) for start in (0, 70, 140)
    ]


def test_subscribing_again_doubles_nothing_that_the_queue_still_has(broker, stream, storage):
    release, got = threading.Event(), []

    def handler(batch):
        release.wait(60)
        got.extend(batch)

    stream.subscribe("q")
    stream.publish_many(numbered(0, 1500, key="k"))
    with Consumer(broker, "q", handler, batch_size=700, concurrency=1):
        while not broker.stats("q")["running"]:
            pass
        assert [stream.unsubscribe("q"), stream.unsubscribe("q")] == [True, False]
        stream.publish("t", 1500, key="k")
        stream.subscribe("q", since="earliest")
        release.set()
        reaches(broker, "q", ready=0, running=0)
    assert payloads(got) == list(range(1501))


@pytest.mark.parametrize("since", [None, "earliest"])
@pytest.mark.parametrize("level", LEVELS)
def test_a_subscriber_that_joins_during_a_publish_misses_nothing(broker, stream, dsn, level, since):
    stream.subscribe("old")
    with closing(psycopg2.connect(dsn)) as conn:
        conn.cursor().execute(f"SET TRANSACTION ISOLATION LEVEL {level}")
        stream.publish("t", 0, key="k", conn=conn)
        for queue in ("claims", "sleeps"):
            stream.subscribe(queue, since=since)  # does not wait for the transaction
        stream.publish_many(numbered(1, 100, key="k"), conn=conn)
        assert drain(broker, "claims") == []
        conn.commit()
    stream.publish("t", 100, key="k")
    assert broker.stats("claims")["ready"] == 101 and payloads(broker.peek("claims", 200)) == list(range(101))
    assert payloads(drain(broker, "claims")) == list(range(101))
    upkeep(broker)
    assert count(broker, "block WHERE version IS NOT NULL") == 0 and drain(broker, "claims") == []
    assert payloads(drain(broker, "sleeps")) == payloads(drain(broker, "old")) == list(range(101))


def test_a_queue_that_catches_up_holds_no_lock_that_another_needs(broker, stream, dsn, storage):
    stream.subscribe("first")
    with closing(psycopg2.connect(dsn)) as conn:
        stream.publish_many(numbered(0, 70), conn=conn)
        for queue in ("slow", "other"):
            stream.subscribe(queue)
        conn.commit()
        broker.discard("slow", [], conn=conn)  # which catches up, and stays open
        stream.subscribe("new", since="earliest")
        assert payloads(drain(broker, "other")) == payloads(drain(broker, "new")) == list(range(70))
        upkeep(broker)
        conn.commit()
    upkeep(broker)
    assert payloads(drain(broker, "slow")) == list(range(70)) and count(broker, "block WHERE version IS NOT NULL") == 0


def test_a_transaction_that_is_older_than_the_stream_can_publish(broker, dsn):
    broker.migrate()
    with closing(psycopg2.connect(dsn)) as conn:
        conn.cursor().execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        stream = broker.stream("new", retain=60)
        stream.subscribe("q")
        stream.publish("t", 1, conn=conn)
        conn.commit()
    assert payloads(drain(broker, "q")) == payloads(stream.read()) == [1]


def test_publishers_do_not_wait_for_each_other_and_a_queue_follows_several_streams(broker, stream, dsn):
    other = broker.stream("quotes", retain=0)
    stream.subscribe("q")
    other.subscribe("q")
    with closing(psycopg2.connect(dsn)) as conn:
        stream.publish("t", "open", conn=conn)
        stream.publish("t", "trade")
        other.publish("t", "quote")
        upkeep(broker)
        assert payloads(drain(broker, "q")) == ["trade", "quote"]
        conn.commit()
    assert payloads(drain(broker, "q")) == ["open"]
    assert list(other.read()) == [] and other.stats()["messages"] == other.stats()["bytes"] == 0


def test_sql_publishes_and_reads(broker, stream, server, schema):
    stream.subscribe("q")
    publish = f"SELECT {schema}.publish_to_stream(%s, 't', %s, key => 'k', dedupe_id => %s)"
    [(first,)] = server.sql(publish, ("trades", '{"a": 1}', "x"))
    assert server.sql(publish, ("trades", "2", "x")) == [(None,)]
    moment = now(broker)
    server.sql(publish, ("trades", b"\0", None))
    assert [(m.id, m.payload) for m in drain(broker, "q")] == [(first, {"a": 1}), (first + 1, b"\0")]
    read = f"SELECT id, key, payload, bytes::text FROM {schema}.read(%s, %s, %s)"
    assert server.sql(read, ("trades", None, moment)) == [(first, "k", {"a": 1}, None)]
    assert server.sql(read, ("trades", moment, None)) == [(first + 1, "k", None, "\\x00")]
    for statement, values in [(publish, ("typo", "1", None)), (read, ("typo", None, None))]:
        with pytest.raises(psycopg2.Error, match="there is no stream 'typo'"):
            server.sql(statement, values)


def test_bad_input_names_its_cause_and_changes_nothing(broker, stream, dsn, schema):
    unknown, naive = broker.stream("typo"), now(broker).replace(tzinfo=None)
    for use in (unknown.stats, unknown.read, unknown.delete, lambda: unknown.subscribe("q")):
        with pytest.raises(StreamError, match=r"^there is no stream 'typo'"):
            use()
    with broker.transaction(), pytest.raises(StreamError, match="no stream"):
        unknown.publish("t", 1)
    for use in (stream.read, stream.follow, lambda since: stream.subscribe("q", since=since)):
        with pytest.raises(ValueError, match="naive"):
            use(since=naive)
    with pytest.raises(ValueError, match="earliest"):
        stream.subscribe("q", since="yesterday")
    with pytest.raises(ValueError, match="stand alone"):
        stream.subscribe("q", "a*")
    with pytest.raises(ValueError, match="retain"):
        broker.stream("s", retain=-1)
    stream.publish("t", 1)
    age(broker, 4000)
    with pytest.raises(StreamError, match="does not reach back"):
        stream.subscribe("q", since=now(broker) - timedelta(days=1))
    with Broker(dsn, schema=schema, require_transaction=True) as strict, pytest.raises(TransactionError):
        strict.stream("trades").publish("t", 1)
    assert (broker.streams(), broker.queues(), stream.subscriptions()) == (["trades"], [], {})


def test_a_stream_is_deleted_only_without_subscribers_whose_messages_stay(broker, stream, dsn):
    stream.subscribe("q")
    stream.publish_many(numbered(0, 100, dedupe_id=None))
    stream.publish("t", 100, dedupe_id="x")
    with pytest.raises(StreamError, match="has subscribers; first unsubscribe 'q'"):
        stream.delete()
    stream.unsubscribe("q")
    with closing(psycopg2.connect(dsn)) as conn:
        stream.publish("t", "late", conn=conn)
        broker.stream("trades").delete()
        conn.commit()
        with pytest.raises(StreamError, match="no stream"):
            stream.publish("t", "too late", conn=conn)
    assert broker.streams() == [] and payloads(drain(broker, "q")) == list(range(101))
    upkeep(broker)
    assert [count(broker, table) for table in ("block", "released_block", "dedupe")] == [0, 0, 0]


def test_the_event_of_a_publish_names_the_stream(broker, stream):
    events = []
    broker.events.subscribe(events.append)
    stream.publish("t", 1)
    assert events == [("message.published", {"stream": "trades", "count": 1})]
