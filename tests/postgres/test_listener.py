import logging
import queue
import threading
from contextlib import ExitStack, closing

import psycopg2
import pytest

from tests.support import eventually
from tests.support.pgbouncer import PgBouncer
from wsqueue.postgres import listener as module
from wsqueue.postgres.dsn import Dsn
from wsqueue.postgres.listener import Listener


@pytest.fixture
def listener(server, proxy, schema):
    return Listener(Dsn(server.dsn_at(proxy.port)), schema)


@pytest.fixture
def wakes(listener):
    """The wakes of a subscriber of "orders", from the moment that it is connected."""
    wakes = queue.SimpleQueue()
    unsubscribe = listener.subscribe("orders", lambda: wakes.put("orders"))
    wakes.get(timeout=10)
    yield wakes
    unsubscribe()


def test_subscribers_share_a_connection_and_wake_for_their_own_topic(listener, wakes, server, proxy, schema):
    with ExitStack() as stack:
        stack.callback(listener.subscribe("mail", lambda: wakes.put("mail")))
        for topic in ("mail", "orders", "mail"):
            server.sql(f"NOTIFY {schema}, 'nobody'; NOTIFY {schema}, '{topic}'")
            assert wakes.get(timeout=10) == topic
    assert proxy.connections == 1


def test_after_a_lost_connection_everyone_is_woken_and_hears_again(listener, wakes, server, proxy, schema):
    proxy.refuse()
    proxy.cut()
    eventually(lambda: proxy.connections > 1)
    assert listener.presence is None
    proxy.accept()
    wakes.get(timeout=10)
    server.sql(f"NOTIFY {schema}, 'orders'")
    assert wakes.get(timeout=10) == "orders"


def test_a_connection_that_goes_silent_is_replaced(monkeypatch, listener, wakes, server, proxy, schema):
    monkeypatch.setattr(module, "PING_INTERVAL", 0.05)
    server.sql(f"NOTIFY {schema}, 'orders'")
    wakes.get(timeout=10)
    monkeypatch.setattr(module, "PING_TIMEOUT", 0.2)
    proxy.freeze()
    eventually(lambda: proxy.connections > 1)
    proxy.thaw()
    assert wakes.get(timeout=10) == "orders"


def test_presence_is_a_lock_that_is_held_until_the_last_subscriber_leaves(listener, server):
    unsubscribe = listener.subscribe(None, lambda: None)
    free = f"SELECT 1 WHERE pg_try_advisory_xact_lock({eventually(lambda: listener.presence)})"
    assert not server.sql(free)
    unsubscribe()
    assert listener.presence is None
    eventually(lambda: server.sql(free))


def test_leaving_does_not_wait_for_a_frozen_server(listener, proxy):
    proxy.freeze()
    unsubscribe = listener.subscribe(None, lambda: None)
    eventually(lambda: proxy.connections)
    unsubscribe()
    eventually(lambda: "wsqueue-listener" not in [thread.name for thread in threading.enumerate()], timeout=3)


def test_behind_a_pooler_it_takes_no_lock_that_would_leak(server, schema, caplog):
    caplog.set_level(logging.INFO)
    with PgBouncer(server) as bouncer, ExitStack() as stack:
        listener = Listener(Dsn(bouncer.dsn), schema)
        stack.callback(listener.subscribe(None, lambda: None))
        eventually(lambda: "behind a pooler" in caplog.text)
        assert listener.presence is None
        assert server.sql("SELECT pg_try_advisory_xact_lock(%s)", [listener._token]) == [(True,)]


def test_a_pooler_in_session_mode_has_notifications_and_the_lock(server, schema):
    wakes = queue.SimpleQueue()
    with PgBouncer(server, pool_mode="session") as bouncer:
        listener = Listener(Dsn(bouncer.dsn), schema)
        with ExitStack() as stack:
            stack.callback(listener.subscribe("orders", lambda: wakes.put("orders")))
            wakes.get(timeout=10)
            free = f"SELECT 1 WHERE pg_try_advisory_xact_lock({listener.presence})"
            assert listener.presence and not server.sql(free)
            server.sql(f"NOTIFY {schema}, 'orders'")
            assert wakes.get(timeout=10) == "orders"
        eventually(lambda: server.sql(free))


def test_a_transaction_pooler_that_gives_the_trial_two_sessions_is_found_out_too(server, schema, caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(module, "PING_TIMEOUT", 1)
    with PgBouncer(server, server_round_robin=1) as bouncer, ExitStack() as stack:
        with closing(psycopg2.connect(bouncer.dsn)) as a, closing(psycopg2.connect(bouncer.dsn)) as b, a, b:
            for each in (a, b):
                each.cursor().execute("SELECT 1")
        listener = Listener(Dsn(bouncer.dsn), schema)
        stack.callback(listener.subscribe(None, lambda: None))
        eventually(lambda: "behind a pooler" in caplog.text)
        assert server.sql("SELECT pg_try_advisory_xact_lock(%s)", [listener._token]) == [(True,)]


def test_a_trial_that_was_only_slow_is_made_again(server, schema, monkeypatch):
    hears, late = module._ListenerThread._hears_witness, [True]
    monkeypatch.setattr(module, "FIRST_RETRIAL", 0.01)
    monkeypatch.setattr(
        module._ListenerThread, "_hears_witness", lambda self: hears(self) and not (late and late.pop())
    )
    with PgBouncer(server, pool_mode="session") as bouncer, ExitStack() as stack:
        listener = Listener(Dsn(bouncer.dsn), schema)
        stack.callback(listener.subscribe(None, lambda: None))
        eventually(lambda: listener.presence)
    assert not late
