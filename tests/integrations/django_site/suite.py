"""Run by Django's own test runner, from test_django.py."""

import gc
import os
import threading
from contextlib import suppress
from unittest import mock

from django.core.cache import caches
from django.core.exceptions import ImproperlyConfigured
from django.db import IntegrityError, connection, transaction
from django.test import TransactionTestCase
from django.utils import translation
from django_shop.models import Invoice, Order

from tests.support import eventually
from wsqueue import DatabaseUnavailable, Message, TransactionError
from wsqueue.integrations.django import WSQueue
from wsqueue.testing import drain


def items():
    return sorted(Order.objects.values_list("item", flat=True))


def backend():
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_backend_pid()")
        return cursor.fetchone()[0]


class Tests(TransactionTestCase):
    def setUp(self):
        self.queues = WSQueue()
        self.broker = self.queues.broker
        self.addCleanup(self.broker.close)
        self.addCleanup(self.broker.purge, "default")

    def payloads(self):
        return [message.payload for message in self.broker.peek("default")]

    def consumer(self, handler, **options):
        self.queues.handler("default", **options)(handler)
        [consumer] = self.queues.services()
        return consumer

    def alive(self, backends):
        return self.broker.database.query("SELECT 1 FROM pg_stat_activity WHERE pid = ANY (%s)", (list(backends),))

    def test_a_declared_stream_and_a_schedule_feed_their_subscriber(self):
        stream = self.queues.stream("orders", retain=60)
        self.queues.handler("default", stream=stream, types="Order.*")(lambda m: Order.objects.create(item=m.payload))
        self.addCleanup(stream.unsubscribe, "default")
        with suppress(KeyError), transaction.atomic():
            stream.publish("Order.Placed", "undone")
            raise KeyError
        with transaction.atomic():
            stream.publish_many([Message("Order.Placed", "tea"), Message("Other", "coffee")])
        self.queues.schedule("clock", 0.05, Message("Order.Repeat", "tick"), queue=stream)
        consumer, scheduler = self.queues.services()
        with scheduler:
            eventually(lambda: scheduler.stats()["published"])
        drain(consumer, scheduler)
        assert set(items()) == {"tea", "tick"}

    def test_a_handler_that_is_not_atomic_owns_its_transactions(self):
        def handle(message):
            Order.objects.create(item=f"alone {message.attempt}")
            with transaction.atomic(durable=True):
                self.queues.publish("t", message.attempt, queue="out")
            with transaction.atomic():
                self.queues.publish("t", -message.attempt, queue="out")
                assert message.attempt > 1

        consumer = self.consumer(handle, atomic=False)
        self.addCleanup(self.broker.purge, "out")
        self.queues.publish("t", 1)
        with self.assertRaises(AssertionError):
            drain(consumer)
        assert drain(consumer) == 1
        assert (items(), self.payloads()) == (["alone 1", "alone 2"], [])
        assert [message.payload for message in self.broker.peek("out")] == [1, 2, -2]

    def test_deliveries_share_their_threads_cache_client_but_not_its_language(self):
        seen = []

        def handle(message):
            seen.append((caches["default"], translation.get_language()))
            translation.activate("de")

        self.queues.publish_many([Message("t", n) for n in range(3)])
        with self.consumer(handle, concurrency=1):
            eventually(lambda: len(seen) == 3)
        assert seen == [(seen[0][0], "en-us")] * 3

    def test_the_driver_is_the_one_asked_for(self):
        assert connection.Database.__name__ == os.environ["DRIVER"]

    def test_a_publish_shares_the_fate_of_its_atomic_block(self):
        with transaction.atomic():
            self.queues.publish("t", "kept")
            with suppress(KeyError), transaction.atomic():
                self.queues.publish_many([Message("t", "undone")])
                raise KeyError
            assert self.payloads() == []
        self.queues.publish("t", "by itself")
        assert self.payloads() == ["kept", "by itself"]

    def test_require_transaction_refuses_a_publish_outside_atomic(self):
        with self.assertRaises(TransactionError):
            WSQueue(require_transaction=True).publish("t", 1)

    def test_writes_and_on_commit_happen_with_the_message_or_not_at_all(self):
        committed = []

        def handle(message):
            Order.objects.create(item=f"attempt {message.attempt}")
            transaction.on_commit(lambda: committed.append(message.attempt))
            with suppress(IntegrityError), transaction.atomic():
                Order.objects.create(item=None)
            assert message.attempt == 2

        self.queues.publish("t", 1)
        with self.consumer(handle, backoff=0) as consumer:
            eventually(lambda: consumer.stats()["handled"])
        assert (items(), committed, self.payloads()) == (["attempt 2"], [2], [])

    def test_a_transaction_that_cannot_commit_keeps_the_message(self):
        def caught_before_any_sql():
            with suppress(ValueError):
                Order.objects.create(id="not a number")

        missteps = {
            "set_rollback.True. was called": lambda: transaction.set_rollback(True),
            "an atomic.. of its own": caught_before_any_sql,
            "foreign key": lambda: Invoice.objects.create(order_id=0),  # is checked only at the commit
            "close.. was called": connection.close,
            "commit.. was called": transaction.commit,
            "sent as SQL": lambda: connection.cursor().execute("COMMIT"),
            "wsqueue ends this transaction": lambda: connection.connection.commit(),
        }

        def handle(message):
            Order.objects.create(item="half done")
            missteps[message.payload]()

        consumer = self.consumer(handle)
        for cause in missteps:
            with self.subTest(cause):
                self.queues.publish("t", cause)
                with self.assertRaisesRegex(TransactionError, cause):
                    drain(consumer)
                assert (items(), self.broker.purge("default")) == ([], 1)

    def test_a_handler_connects_only_when_it_uses_the_database(self):
        seen = []

        def handle(message):
            seen.append(connection.connection)
            if message.payload == "hook":
                transaction.on_commit(lambda: seen.append(self.payloads()))
            elif message.payload != "idle":
                with suppress(KeyError), transaction.atomic():
                    Order.objects.create(item="undone")
                    raise KeyError
                Order.objects.create(item=message.payload)
                assert message.payload == "kept"

        consumer = self.consumer(handle)
        with mock.patch.dict(connection.settings_dict, CONN_MAX_AGE=0):
            for payload in ("idle", "hook", "kept", "failed"):
                connection.close()
                self.broker.database.query(f"SELECT wsqueue.publish('default', 't', '\"{payload}\"')")
                with suppress(AssertionError):
                    drain(consumer)
                assert not connection.in_atomic_block
        assert (seen, items(), self.payloads()) == ([None, None, [], None, None], ["kept"], ["failed"])

    def test_an_open_connection_has_no_transaction_until_it_is_used_and_no_snapshot_until_it_writes(self):
        pid, seen = backend(), []
        state = "SELECT state, backend_xmin IS NOT NULL OR backend_xid IS NOT NULL FROM pg_stat_activity WHERE pid = %s"

        def handle(message):
            seen.extend(self.broker.database.query(state, [pid]))
            items()
            seen.extend(self.broker.database.query(state, [pid]))

        self.queues.publish("t", 1)
        assert drain(self.consumer(handle)) == 1
        assert seen == [("idle", False), ("idle in transaction", False)]

    def test_a_failure_to_connect_costs_no_attempt(self):
        self.queues.publish("t", 1)
        consumer = self.consumer(lambda message: items(), max_attempts=1)
        connection.close()
        with mock.patch.dict(connection.settings_dict, NAME="no such"), self.assertRaises(DatabaseUnavailable):
            drain(consumer)
        assert [message.attempts for message in self.broker.peek("default")] == [0]
        assert drain(consumer) == 1

    def test_a_handlers_settings_are_undone_and_djangos_stay(self):
        def run(sql):
            with connection.cursor() as cursor:
                cursor.execute(sql)
                return cursor.description and cursor.fetchone()

        show = "SELECT current_setting('timezone'), current_setting('search_path'), current_user, pg_backend_pid()"
        before = run(show)
        self.queues.publish("t", 1)
        drain(self.consumer(lambda m: run("SET TIME ZONE 'Asia/Tokyo'; SET search_path = x; SET ROLE pg_monitor")))
        assert run(show) == before

    def test_handling_inside_atomic_is_refused(self):
        self.queues.publish("t", 1)
        with transaction.atomic(), self.assertRaisesRegex(TransactionError, "use TransactionTestCase"):
            drain(self.consumer(print))

    def test_workers_keep_their_connections_and_close_them_when_they_end(self):
        backends, together = [], threading.Barrier(3)
        self.queues.publish_many([Message("t", n) for n in range(3)])
        gc.disable()
        self.addCleanup(gc.enable)
        with self.consumer(lambda m: (backends.append(backend()), m.payload < 3 and together.wait(20)), concurrency=3):
            eventually(lambda: not self.payloads())
            self.queues.publish_many([Message("t", n) for n in range(3, 30)])
            eventually(lambda: not self.payloads())
            assert len(self.alive(backends)) == len(set(backends)) == 3
            if (child := os.fork()) == 0:
                os._exit(0)
            os.waitpid(child, 0)
            self.queues.publish_many([Message("t", n) for n in range(3)])
            eventually(lambda: not self.payloads())
            assert len(set(backends)) == 3, "a forked child closed its parent's connections"
        eventually(lambda: not self.alive(backends), 5)

    def test_without_persistent_connections_an_idle_worker_has_none(self):
        backends = []
        self.queues.publish("t", 1)
        with (
            mock.patch.dict(connection.settings_dict, CONN_MAX_AGE=0),
            self.consumer(lambda message: backends.append(backend())),
        ):
            eventually(lambda: backends and not self.alive(backends), 5)

    def test_a_connection_that_died_between_messages_is_replaced_and_costs_no_attempt(self):
        backends = []
        with self.consumer(lambda m: backends.append(backend()), concurrency=1, max_attempts=1, backoff=0):
            for _ in range(2):
                self.queues.publish("t", 1)
                eventually(lambda: not self.payloads())
                self.broker.database.query("SELECT pg_terminate_backend(%s, 5000)", (backends[-1],))
        assert len(set(backends)) == 2

    def test_the_broker_assumes_djangos_role(self):
        with mock.patch.dict(connection.settings_dict["OPTIONS"], assume_role="pg_read_all_data"):
            self.broker.migrate()
            with WSQueue().broker as broker:
                assert broker.database.query("SELECT current_user::text") == [("pg_read_all_data",)]

    def test_wrong_settings_are_named(self):
        with self.assertRaisesRegex(ImproperlyConfigured, "'files' is SQLite"):
            WSQueue("files").publish("t", 1)
        with self.assertRaisesRegex(ValueError, "pool_size"):
            WSQueue(pool_size=0)
        with self.assertRaisesRegex(TypeError, "using="):
            WSQueue(dsn="host=elsewhere")
