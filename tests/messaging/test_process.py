"""``broker.process`` fetches ahead for a quick handler, and keeps the order and the promises of single claims."""

import itertools
import math
import secrets
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import psycopg2
import pytest
from psycopg2.extensions import make_dsn

from tests.messaging.conftest import drain, payloads, reaches
from tests.support import eventually
from wsqueue import Broker, Consumer, Message
from wsqueue.messaging.consumer import dispatcher, inline, prefetch, reports
from wsqueue.messaging.consumer.claims import Claims
from wsqueue.messaging.consumer.lease import Lease


@pytest.fixture(autouse=True)
def every_handler_counts_as_quick(monkeypatch):
    monkeypatch.setattr(prefetch, "LOOKAHEAD", 1e6)


def test_it_claims_many_at_once_but_no_more_than_its_limit(broker, storage, monkeypatch):
    monkeypatch.setattr(dispatcher, "FRESH_FOR", math.inf)
    got, running = [], []

    def handler(message):
        got.append(message.payload)
        if message.payload == 1:
            running.append(broker.stats()["running"])

    broker.publish_many(Message("t", n, key=n % 7) for n in range(100))
    assert broker.process("default", handler, limit=63) == 63
    assert (got, payloads(drain(broker))) == (list(range(63)), list(range(63, 100)))
    assert 1 < running[0] < 63


def test_a_limit_may_be_as_large_as_python_allows(broker):
    broker.publish_many(Message("t", n) for n in range(20))
    assert broker.process("default", id, limit=sys.maxsize) == 20


@pytest.mark.parametrize("later", [{"tenant": "t"}, {}])
def test_lines_stay_interleaved_when_the_queue_has_several_priorities(broker, storage, later):
    broker.publish_many(Message("t", n, key=n % 3) for n in range(30))
    broker.publish("t", 30, priority=1, **later)
    assert payloads(drain(broker)) == list(range(31))


def test_a_handler_that_turns_slow_holds_up_only_its_own_line(broker, storage):
    release = threading.Event()
    broker.publish_many(Message("t", n, key="k" if n in (20, 30) else None) for n in range(40))
    with ThreadPoolExecutor(1) as pool:
        try:
            handled = pool.submit(broker.process, "default", lambda m: m.payload == 20 and release.wait(60), limit=40)
            reaches(broker, handled=20, running=1, ready=19)
            assert payloads(drain(broker)) == [n for n in range(21, 40) if n != 30]
        finally:
            release.set()
        assert handled.result() == 22


@pytest.mark.parametrize("ordered", [False, True])
def test_a_failure_holds_its_line_among_the_messages_that_were_fetched_ahead(broker, storage, ordered, monkeypatch):
    got = []

    def handler(message):
        assert message.payload != 10
        got.append(message.payload)

    monkeypatch.setattr("wsqueue.messaging.consumer.settings.retry_delay", lambda *_: lambda attempt: 3600)
    Consumer(broker, "default", print, ordered=ordered).start().stop()
    broker.publish_many(Message("t", n, key=n % 2) for n in range(20))
    broker.process("default", handler, limit=16)
    assert got == [*range(10), *([] if ordered else range(11, 20, 2))]
    assert [message.payload for message in broker.peek("default", 20) if message.attempts] == [10]


def test_a_commit_also_removes_what_was_handled_before_it(broker, effects, storage):
    def handler(message):
        if message.payload == 15:
            effects.write(message.conn, 15)
        elif message.payload == 16:
            left.extend(payloads(broker.peek("default", 20)))

    left = []
    broker.publish_many(Message("t", n, key="k") for n in range(20))
    assert broker.process("default", handler, limit=20) == 20
    assert left == [16, 17, 18, 19]


def test_an_interrupt_keeps_what_was_handled_and_releases_the_rest(broker, storage):
    def handler(message):
        if message.payload == 10:
            raise KeyboardInterrupt

    broker.publish_many(Message("t", n) for n in range(20))
    with pytest.raises(KeyboardInterrupt):
        broker.process("default", handler, limit=20)
    assert [(message.payload, message.attempt) for message in drain(broker)] == [(n, 1) for n in range(10, 20)]


@pytest.mark.parametrize("writes", [False, True])
def test_an_interrupt_at_any_line_of_the_reporting_repeats_no_effect(broker, effects, tiny_blocks, monkeypatch, writes):
    def trace(frame, event, _):
        if frame.f_code is not reports.OpenClaim.collect.__code__ or not frame.f_locals["self"].entries:
            return None
        if event == "line" and next(lines) == nth:
            raise KeyboardInterrupt
        return trace

    def handler(message):
        got.add(message.payload)
        if writes:
            effects.write(message.conn, message.payload)

    monkeypatch.setattr(dispatcher, "FRESH_FOR", math.inf)
    monkeypatch.setattr(inline, "TICK", 3600)  # so that the caller does all the reporting
    got, tracer = set(), sys.gettrace()
    for nth in itertools.count():
        lines = itertools.count()
        broker.publish_many(Message("t", 10 * nth + n) for n in range(10))
        with suppress(KeyboardInterrupt):
            sys.settrace(trace)
            try:
                broker.process("default", handler, limit=10)
            finally:
                sys.settrace(tracer)
        assert broker.stats()["consumers"] == 0
        broker.process("default", handler, limit=10)
        if next(lines) <= nth:
            break
    assert nth > 5 and got == set(range(10 * nth + 10))
    assert effects.read() == (sorted(got) if writes else [])


def test_an_interrupt_while_the_reporting_thread_starts_ends_that_thread(broker, monkeypatch):
    def interrupted(*arguments):
        threads.append(start(*arguments))
        raise KeyboardInterrupt

    threads, start = [], inline.start_thread
    monkeypatch.setattr(inline, "start_thread", interrupted)
    broker.publish_many(Message("t", n) for n in range(20))
    with pytest.raises(KeyboardInterrupt):
        drain(broker)
    eventually(lambda: not threads[0].is_alive())


def test_an_interrupt_during_the_wait_for_the_reporting_thread_still_waits_for_it(broker, monkeypatch):
    def start_thread(*arguments):
        thread = start(*arguments)

        def join():
            del thread.join
            raise KeyboardInterrupt

        thread.join = join
        threads.append(thread)
        return thread

    def report_slowly(self, batch):
        leaving.wait(0.2)

    def ack_and_claim(self, *arguments, **options):
        if options.get("phase") == "leaving":
            overlaps.append(threads[0].is_alive())
            leaving.set()
        return call(self, *arguments, **options)

    threads, overlaps, leaving, start, call = [], [], threading.Event(), inline.start_thread, Claims.ack_and_claim
    monkeypatch.setattr(inline, "start_thread", start_thread)
    monkeypatch.setattr(inline.InlineDispatcher, "_report", report_slowly)
    monkeypatch.setattr(Claims, "ack_and_claim", ack_and_claim)
    broker.publish_many(Message("t", n) for n in range(20))
    with pytest.raises(KeyboardInterrupt):
        drain(broker)
    assert overlaps == [False]


def test_a_claim_is_read_under_our_own_statement_timeout(broker, server, dsn, schema):
    broker.publish("t", 1)
    server.sql(f"""
        ALTER FUNCTION {schema}.read_claim RENAME TO real_read_claim;
        CREATE FUNCTION {schema}.read_claim(queue text) RETURNS SETOF {schema}.client_row LANGUAGE sql
        AS $$ SELECT * FROM {schema}.real_read_claim(queue) WHERE current_setting('statement_timeout') <> '7s' $$
    """)
    with Broker(make_dsn(dsn, options="-c statement_timeout=7s"), schema=schema) as impatient:
        assert impatient.process("default", id) == 1


def test_a_queue_may_have_any_name(broker, effects, storage):
    queue = "wsqueue.q %s %(me)s 100% {0} '\" \\ $$ é"
    broker.publish_many((Message("t", n) for n in range(20)), queue=queue)
    assert broker.process(queue, lambda message: effects.write(message.conn, message.payload), limit=30) == 20
    assert effects.read() == list(range(20))


def test_a_renewal_that_overtakes_the_registration_loses_no_lease(broker, server, schema, caplog, monkeypatch):
    assert drain(broker) == []
    broker.publish("t", 1)
    renewals = []
    monkeypatch.setattr("wsqueue.postgres.heartbeat.Renewal.succeeded", lambda self: renewals.append(self))
    with ThreadPoolExecutor(1) as pool, closing(psycopg2.connect(server.dsn)) as conn:
        conn.cursor().execute(f"SELECT {schema}.lock_queue('default')")
        got = pool.submit(drain, broker)
        eventually(lambda: renewals)
        conn.rollback()
        assert payloads(got.result()) == [1]
    assert "lost its lease" not in caplog.text


def test_a_client_that_stops_reading_its_payloads_leaves_the_queue_unlocked(broker, server, schema, monkeypatch):
    start, locked, payload = Lease.start_renewing, [], secrets.token_hex(12 * 2**20)
    writing = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'ClientWrite' AND strpos(query, %s) > 0"

    def stall(lease):  # it is called once the claim has been sent
        if not lease.registered:
            eventually(lambda: server.sql(writing, [schema]))
            locked.extend(server.sql(f"SELECT NOT pg_try_advisory_xact_lock({schema}.queue_lock('default'))"))
        start(lease)

    assert drain(broker) == []
    broker.publish("t", payload)
    monkeypatch.setattr(Lease, "start_renewing", stall)
    assert payloads(drain(broker)) == [payload] and locked == [(False,)]
