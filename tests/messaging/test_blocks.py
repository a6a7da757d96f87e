"""Packed messages keep every promise that single ones do."""

import subprocess
import threading
from collections import defaultdict
from contextlib import ExitStack, closing

import psycopg2
import pytest

from tests.messaging.conftest import drain, empties, payloads, reaches
from tests.support import eventually
from wsqueue import Broker, Consumer, Message, Reject, Retry
from wsqueue.postgres.local import binaries

FIELDS = ("type", "payload", "key", "priority", "schema_version", "metadata", "dedupe_id")
ODD = ["", "it's", 'a "b" \\ c', "%s %(x)s", "wsqueue.x", "\x1e\x1f\n", "é😀", "null"]


def varied(count):
    return [
        Message(
            f"t.{n % 3}",
            [text.encode(), text + "\0\ud800", {"n": n}, None][n % 4],
            key=text or None,
            schema_version=n % 2,
            metadata={text: n} if n % 5 else None,
            dedupe_id=f"{text}{n}" if n % 7 else None,
        )
        for n in range(count)
        for text in [ODD[n // 4 % len(ODD)]]
    ]


def fields(messages):
    return [[getattr(message, name) for name in FIELDS] for message in messages]


def numbered(count, **options):
    return [Message("t", n, **options) for n in range(count)]


@pytest.fixture
def rows(server, schema):
    return lambda table: server.sql(f"SELECT count(*) FROM {schema}.{table}")[0][0]


def test_every_field_comes_back_by_every_way(broker, storage, rows):
    messages, got = varied(100), []
    for queue in ("whole", "unpacked"):
        assert broker.publish_many(messages, queue=queue) == 100
    assert rows("message") == {"rows": 200, "blocks": 2, "tiny blocks": 40}[storage]
    peeked = broker.peek("whole", 1000)
    with Consumer(broker, "whole", got.extend, batch_size=1000, ordered=True):
        empties(broker, "whole")
    assert fields(peeked) == fields(got) == fields(drain(broker, "unpacked")) == fields(messages)
    assert [message.id for message in peeked] == [message.id for message in got]
    assert [rows(table) for table in ("message", "block", "receipt")] == [0, 0, 0]


def test_long_and_empty_payloads_come_back_from_one_block(broker, rows):
    wanted = [b"", *(bytes([n]) * 900 for n in range(30)), b"", b""]
    broker.publish_many(Message("t", payload) for payload in wanted)
    got = []
    assert rows("block") == 1
    with Consumer(broker, "default", got.extend, batch_size=1000):
        empties(broker)
    assert payloads(got) == wanted


def test_publishers_at_the_same_time_get_distinct_ids_in_their_own_order(broker):
    def publish(name):
        broker.publish_many(Message(name, n, key=name) for n in range(20_000))

    got = []
    threads = [threading.Thread(target=publish, args=[name]) for name in "abc"]
    with Consumer(broker, "default", got.append):
        for thread in threads:
            thread.start()
        reaches(broker, handled=60_000, timeout=60)
    assert len({message.id for message in got}) == 60_000
    for name in "abc":
        line = [message for message in got if message.key == name]
        assert payloads(line) == list(range(20_000)) and line == sorted(line, key=lambda message: message.id)


def test_one_packed_message_is_discarded_and_the_rest_keep_their_order(broker, storage, rows):
    broker.publish_many(numbered(40, key="k"))
    ids = [message.id for message in broker.peek("default", 40)]
    assert broker.discard("other", ids) == 0
    assert broker.discard("default", [ids[0], ids[17], ids[39], ids[39] + 1]) == 3
    assert broker.stats()["ready"] == 37
    assert payloads(drain(broker)) == [n for n in range(40) if n not in (0, 17, 39)]
    broker.publish_many(numbered(40))
    assert (broker.purge("default"), rows("block")) == (40, 0)


def test_peek_shows_the_same_start_with_any_limit_when_a_block_is_partly_unpacked(broker):
    broker.publish_many(Message("t", n, key="a" if n < 40 else "b") for n in range(50))
    broker.publish("t", "urgent", key="a", priority=-1)
    assert broker.process("default", lambda message: None) == 1
    for limit in (1, 2, 5, 40, 41):
        assert payloads(broker.peek("default", limit)) == ["urgent", *range(1, 50)][:limit]


@pytest.mark.parametrize("finished", [15, 20])
def test_peek_fills_its_limit_past_messages_that_have_a_receipt(broker, server, schema, finished):
    for start in (0, 20, 40):
        broker.publish_many(Message("t", n) for n in range(start, start + 20))
    ids = [message.id for message in broker.peek("default", 60)]
    server.sql(f"INSERT INTO {schema}.receipt VALUES ('default', %s, %s, %s)", [-ids[0], ids[0], ids[:finished]])
    for limit in (1, 10):
        assert payloads(broker.peek("default", limit)) == list(range(finished, finished + limit))


def test_a_deferred_batch_of_many_blocks_comes_again_whole(broker):
    def handle(batch):
        sizes.append(len(batch))
        raise Retry(3600)

    sizes = []
    for start in range(0, 1200, 20):
        broker.publish_many(Message("t", n) for n in range(start, start + 20))
    with Consumer(broker, "default", handle, batch_size=1200, concurrency=1):
        reaches(broker, delayed=1200, running=0)
    waiting = broker.peek("default", 2000)
    assert sizes == [1200] and sorted(payloads(waiting)) == list(range(1200))
    assert len({message.error.partition("\n")[0] for message in waiting}) == 1
    assert sum("Traceback" in message.error for message in waiting) == 1000


def test_a_dead_letter_further_back_lets_no_row_pass_the_packed_messages_of_its_key(broker, server, schema):
    """An ingest stores such letters. The claim is as large as that of a consumer that has shown its speed."""
    numbers = iter(range(10**6))
    for size in [40, 2] * 3:
        broker.publish_many([Message("t", n := next(numbers), key="ab"[n % 2]) for _ in range(size)])
    last = broker.publish("t", "dead", key="a")
    server.sql(f"UPDATE {schema}.message SET state = 'dead', due = now(), error = 'x' WHERE id = %s", [last])
    handled = []
    with Consumer(broker, "default", handled.extend, batch_size=1000, concurrency=1):
        eventually(lambda: len(handled) == 126)
    assert [message.payload for message in handled if message.key == "a"] == list(range(0, 126, 2))


def test_an_urgent_message_pulls_its_key_out_of_earlier_blocks(broker, storage):
    broker.publish_many(Message("t", n, key=n % 50) for n in range(1200))
    broker.publish("t", "urgent", key=7, priority=-1)
    got = []
    broker.process("default", got.append, limit=26)
    assert payloads(got) == [*range(7, 1200, 50), "urgent", 0]


@pytest.mark.parametrize("key", [None, "slow"])
def test_one_slow_message_holds_up_only_its_own_line(broker, key):
    release, got = threading.Event(), []

    def handler(message):
        if message.payload == 5000:
            release.wait(60)
        got.append(message)

    broker.publish_many(Message("t", n, key=key if n % 100 == 0 else n % 7) for n in range(10_000))
    behind = list(range(5000, 10_000, 100)) if key else [5000]
    with Consumer(broker, "default", handler):
        reaches(broker, handled=10_000 - len(behind))
        release.set()
        reaches(broker, handled=10_000)
    assert payloads(got[-len(behind) :]) == behind


def test_slow_handlers_of_several_consumers_share_one_block(broker):
    all_at_work = threading.Barrier(8, timeout=20)
    broker.publish_many(numbered(16))
    with ExitStack() as consumers:
        for _ in range(2):
            consumers.enter_context(Consumer(broker, "default", lambda message: all_at_work.wait(), max_attempts=1))
        reaches(broker, handled=16, dead=0)


def test_only_what_fails_becomes_rows(broker, rows, server, schema):
    def handler(message):
        if message.payload % 1000 == 999:
            raise Reject

    broker.publish_many(numbered(20_000))
    with Consumer(broker, "default", handler):
        reaches(broker, handled=19_980, dead=20)
    assert sorted(payloads(broker.dead_letters("default"))) == list(range(999, 20_000, 1000))
    assert (rows("message"), rows("block")) == (20, 0)


DIES_HALFWAY = """
    import os, sys, wsqueue.messaging
    dsn, schema = sys.argv[1:]
    def handler(messages):
        if messages[0].payload >= 2000:
            os._exit(1)
        cursor = messages[0].conn.cursor()
        cursor.execute(f"INSERT INTO {schema}.effect (value) SELECT unnest(%s)", [[m.payload for m in messages]])
    wsqueue.messaging.consumer.reports.TICK = 600  # so that no entry is settled before it is finished
    broker = wsqueue.Broker(dsn, schema=schema)
    wsqueue.Consumer(broker, "default", handler, batch_size=70, concurrency=1).start().wait()
"""


def test_a_death_inside_a_block_repeats_only_what_had_not_committed(broker, dsn, schema, effects, spawn):
    broker.publish_many(numbered(3000))
    assert spawn(DIES_HALFWAY, dsn, schema).wait(30) == 1
    committed, stats = len(effects.read()), broker.stats()
    assert committed >= 2000 and stats["ready"] + stats["running"] == 3000 - committed
    reaches(broker, ready=3000 - committed, running=0)  # once the consumer looks dead
    assert sorted(payloads(broker.peek("default", 3000))) == list(range(committed, 3000))
    with Consumer(broker, "default", lambda message: effects.write(message.conn, message.payload)):
        reaches(broker, handled=3000, ready=0, running=0, timeout=60)
    assert sorted(effects.read()) == list(range(3000))


@pytest.mark.parametrize("isolation", ["read committed", "repeatable read", "serializable"])
def test_effects_are_exactly_once_when_a_quick_handler_begins_to_write(server, schema, effects, isolation):
    def handler(message):
        if message.payload > 3000 and message.payload % 20 == 0:
            effects.write(message.conn, message.payload)

    option = "-c default_transaction_isolation=" + isolation.replace(" ", "\\ ")
    with Broker(psycopg2.extensions.make_dsn(server.dsn, options=option), schema=schema) as broker:
        broker.publish_many(Message("t", n, key=n % 9) for n in range(6000))
        with Consumer(broker, "default", handler, backoff=0, max_attempts=1):
            reaches(broker, handled=6000, dead=0, timeout=60)
    assert sorted(effects.read()) == list(range(3020, 6000, 20))


def test_keys_keep_their_order_over_blocks_rows_failures_and_consumers(broker, storage):
    got, wanted, failed = defaultdict(list), defaultdict(list), set()

    def handler(message):
        if message.payload % 211 == 0 and message.id not in failed:
            failed.add(message.id)
            raise RuntimeError
        got[message.key].append(message.payload)

    count = 0
    with ExitStack() as consumers:
        for _ in range(3):
            consumers.enter_context(Consumer(broker, "default", handler, backoff=0.01))
        for turn, size in enumerate([700, 3, 40, 1, 1200, 15] * 3):
            keys, priority = [3, 40, 2000][turn % 3], [0, 0, 0, -1, 1][turn % 5]
            messages = [Message("t", n, key=n * n % keys, priority=priority) for n in range(count, count + size)]
            count += broker.publish_many(messages)
            for message in messages:
                wanted[message.key].append(message.payload)
        reaches(broker, handled=count, timeout=90)
    assert got == wanted


def test_a_dump_restores_whole_also_with_a_publisher_open(broker, server, schema, cluster, dsn):
    messages = varied(100)
    with closing(psycopg2.connect(dsn)) as slow:
        broker.publish("t", "never committed", conn=slow)
        broker.publish_many(numbered(3000))
        assert len(drain(broker)) == 3000
        broker.publish_many(messages)
        broker.discard("default", [broker.peek("default", 1)[0].id])
        dump = subprocess.run([binaries.find().folder / "pg_dump", "-n", schema, dsn], check=True, capture_output=True)
    subprocess.run(
        [binaries.find().folder / "psql", "-qv", "ON_ERROR_STOP=1", cluster.dsn], input=dump.stdout, check=True
    )
    with Broker(cluster.dsn, schema=schema) as restored:
        restored.publish("t", "new")
        got = drain(restored)
    assert fields(got[:-1]) == fields(messages[1:]) and got[-1].payload == "new"


def test_upkeep_forgets_expired_dedupe_ids_while_any_service_runs(dsn, schema, rows):
    with Broker(dsn, schema=schema, dedupe_window=0.01) as broker:
        broker.publish_many(Message("t", n, dedupe_id=n) for n in range(45_000))
        with Consumer(broker, "another", print):
            eventually(lambda: rows("dedupe") == 0)
        assert broker.stats()["ready"] == 45_000


@pytest.mark.parametrize("text", ["$$; SELECT 1/0; --", "$", "' \\' %s é😀", "plain"])
def test_a_long_text_stays_text(broker, text):
    messages = [Message("t", text * 100, key=text, metadata={"m": text * 100}) for _ in range(100)]
    broker.publish_many(messages)
    assert fields(broker.peek("default", 100)) == fields(messages)
