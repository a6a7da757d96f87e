"""Kills and database crashes during fan-out, rewinding, merging and expiry."""

import time
from collections import defaultdict
from contextlib import ExitStack

from tests.messaging.conftest import payloads, reaches
from tests.streams.conftest import count, upkeep
from tests.support import eventually
from tests.support.chaos import Chaos
from tests.support.proxy import Proxy
from wsqueue import Broker, Consumer

# Each process does everything. Publishers take turns at a counter, which commits with what they publish.
PROCESS = """
    import itertools, logging, random, sys, time, psycopg2, wsqueue.messaging
    logging.disable()
    wsqueue.messaging.maintenance.INTERVAL = 0.05
    broker = wsqueue.Broker(sys.argv[1])
    kept, brief = broker.stream("kept"), broker.stream("brief")

    def record(batch):
        rows = [(message.queue, message.key, message.payload) for message in batch]
        insert = "INSERT INTO effect (queue, key, value) VALUES " + ",".join(["%s"] * len(rows))
        batch[0].conn.cursor().execute(insert, rows)

    def publish():
        size = random.choice([1, 2, 5, 80])
        with broker.transaction() as conn, conn.cursor() as cursor:
            cursor.execute("SET LOCAL idle_in_transaction_session_timeout = '2s'")
            cursor.execute("UPDATE counter SET n = n + %s RETURNING n", [size])
            [(end,)] = cursor.fetchall()
            for stream in (kept, brief):
                stream.publish_many(wsqueue.Message("t", n, key=n % 3) for n in range(end - size, end))

    def rebuild():
        broker.pause("rebuilt")
        with broker.transaction() as conn, conn.cursor() as cursor:
            cursor.execute("SET LOCAL idle_in_transaction_session_timeout = '2s'")
            kept.rewind("rebuilt", "earliest")
            cursor.execute("DELETE FROM effect WHERE queue = 'rebuilt'")
        broker.resume("rebuilt")

    options = dict(batch_size=200, concurrency=2, backoff=0.01, lease=2, poll_interval=0.2, max_attempts=None)
    consumers = [wsqueue.Consumer(broker, queue, record, **options) for queue in ("steady", "rebuilt", "of brief")]
    for turn in itertools.count(1):
        try:
            for consumer in consumers:
                consumer.running or consumer.start()
            publish() if turn % 15 else rebuild()
        except (wsqueue.WSQueueError, psycopg2.Error):
            pass
        time.sleep(0.03)
"""


def test_nothing_is_lost_or_doubled_whatever_fails(cluster, spawn, soak):
    cluster.sql(
        "CREATE TABLE effect (n serial, queue text, key text, value int); CREATE TABLE counter AS SELECT 0 AS n"
    )
    subscribers = {"steady": "kept", "rebuilt": "kept", "of brief": "brief", "absent": "brief"}

    def published():
        return cluster.sql("TABLE counter")[0][0]

    def progress():
        before = published()
        eventually(lambda: published() > before + 100, timeout=60)

    def record(batch):
        for message in batch:
            values = (message.queue, message.key, message.payload)
            message.conn.cursor().execute("INSERT INTO effect (queue, key, value) VALUES %s", [values])

    with ExitStack() as stack:
        broker = stack.enter_context(Broker(cluster.dsn))
        streams = {"kept": broker.stream("kept", retain=86_400), "brief": broker.stream("brief", retain=0.5)}
        for queue, name in subscribers.items():
            streams[name].subscribe(queue)
        proxy = stack.enter_context(Proxy(cluster.port))
        chaos = Chaos(
            *(14, lambda: spawn(PROCESS, cluster.dsn_at(proxy.port)), 2, cluster, proxy),
            commits=[b".append(", b".rewind(", b".keep_streams("],
            freeze_for=lambda victim: time.sleep(3),
        )
        chaos.rage(15 if soak else 1, progress)
        progress()
        for process in chaos.processes:
            assert process.poll() is None
            process.end()
        broker.resume("rebuilt")
        for queue in subscribers:
            stack.enter_context(Consumer(broker, queue, record, batch_size=500))
        for queue in subscribers:
            reaches(broker, queue, ready=0, running=0, delayed=0, dead=0, timeout=60)

        total, written = published(), defaultdict(list)
        for queue, key, value in cluster.sql("SELECT queue, key, value FROM effect ORDER BY n"):
            written[queue, int(key)].append(value)
        assert written == {(queue, key): list(range(key, total, 3)) for queue in subscribers for key in range(3)}
        assert payloads(streams["kept"].read()) == list(range(total)) and streams["kept"].stats()["messages"] == total
        eventually(lambda: upkeep(broker) or count(broker, "block WHERE stream IS DISTINCT FROM 'kept'") == 0)
