"""gevent and eventlet, which turn threads into greenlets, before or after wsqueue has made its locks."""

import textwrap

import pytest

from tests.support.feeds import feed, server_context

PATCHES = {
    "gevent": "from gevent import monkey; monkey.patch_all()",
    "eventlet": "import warnings; warnings.simplefilter('ignore'); import eventlet; eventlet.monkey_patch()",
}
MAKE = """
import sys
from wsqueue import Broker, CallQueue, Consumer, DatabaseUnavailable, Limit, RateLimiter, RatePool
broker = Broker(sys.argv[1], schema=sys.argv[2], pool_size=2)
broker.migrate()
broker.queues()
pools, queues = {"p": RatePool(Limit(1000), max_concurrency=2)}, {"q": CallQueue("p")}
limiters = [RateLimiter(pools, queues), RateLimiter(pools, queues, broker=broker)]
"""
USE = """
    import contextlib, io, socket, threading, time

    def together(count, work):
        threads = [threading.Thread(target=work, args=[n]) for n in range(count)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]

    def publish(n):
        with contextlib.suppress(ZeroDivisionError), broker.transaction():
            broker.publish("t", n, queue="a", dedupe_id=n // 2)  # waits for another greenlet's transaction
            time.sleep(0.01)
            1 / (n % 2)
        broker.publish("t", n, queue="b")

    together(12, publish)
    print(sorted(message.payload for message in broker.peek("a")), broker.stats("b")["ready"])

    def call():
        running.append(1), seen.append(len(running)), time.sleep(0.01), running.pop()

    for limiter in limiters:
        running, seen = [], []
        together(8, lambda n: limiter.run(call, "q"))
        print(len(seen), max(seen))

    def handle(message):
        with message.conn.cursor() as cursor:
            cursor.copy_expert("COPY (SELECT 1) TO STDOUT", io.StringIO())
            # This statement ends only once the lease has been renewed twice while it runs.
            cursor.execute(f'''SET LOCAL statement_timeout = '10s'; DO $$
                DECLARE beats timestamptz[] := '{{}}';
                BEGIN WHILE cardinality(beats) < 3 LOOP
                    PERFORM pg_sleep(0.02);
                    beats := ARRAY(SELECT unnest(beats) UNION SELECT beat FROM {sys.argv[2]}.consumer);
                END LOOP; END $$''')

    broker.publish("t", 0)
    with Consumer(broker, "default", handle, lease=1) as consumer:
        while not ((stats := consumer.stats())["handled"] or stats["retried"]):
            time.sleep(0.01)
    print(stats["handled"], stats["leases_lost"])
"""


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("library", PATCHES)
def test_publishing_limiters_and_a_slow_handler(spawn, dsn, schema, library, when):
    start = [PATCHES[library], MAKE] if when == "before" else [MAKE, PATCHES[library]]
    child = spawn("\n".join([*start, textwrap.dedent(USE)]), dsn, schema)
    assert child.finish() == ["[1, 3, 5, 7, 9, 11] 12", "8 2", "8 2", "1 0"]


@pytest.mark.parametrize("library", PATCHES)
def test_a_transactions_connection_keeps_its_timeout(spawn, library):
    code = f"""
        {PATCHES[library]}
        import socket
        from wsqueue import DatabaseUnavailable
        from wsqueue.postgres import connector
        from wsqueue.postgres.dsn import Dsn
        connector._HEAD_START = 0.1
        silent = socket.socket()
        silent.bind(("127.0.0.1", 0)), silent.listen()
        dsn = Dsn(f"host=127.0.0.1 port={{silent.getsockname()[1]}} connect_timeout=1")
        try:
            connector.Connector(dsn).blocking(None)
        except DatabaseUnavailable as error:
            print("timeout expired" in str(error))
    """
    assert spawn(code).finish() == ["True"]


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize("library", PATCHES)
def test_a_source_sends_and_a_processor_handles(spawn, library, secure):
    code = f"""
        {PATCHES[library]}
        import queue, ssl, sys
        from wsqueue import Processor, WebSocketSource
        context = ssl.create_default_context()
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        source, got = WebSocketSource(sys.argv[1], ssl_context=context), queue.Queue()
        source.subscribe("first", "hello")
        sent = ["x" * size for size in (5, 20_000, 2_000_000, 5)]
        with Processor(source, got.put, concurrency=2, key=type):
            print(got.get(timeout=30), source.request("ask", "ask".__eq__))
            for text in sent:
                source.send(text)
            print([got.get(timeout=30) for _ in sent] == sent)
    """

    def echo(connection):
        for message in connection:
            connection.send(message)

    with feed(echo, ssl=server_context() if secure else None, compression=None, max_size=None) as url:
        assert spawn(code, url).finish() == ["hello ask", "True"]
