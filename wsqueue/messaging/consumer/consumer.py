"""The service that consumes a queue."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any, overload

from wsqueue.backoff import BackoffArgument
from wsqueue.core import checks
from wsqueue.core.checks import Duration
from wsqueue.core.service import Service
from wsqueue.messaging.broker import Broker
from wsqueue.messaging.consumer.executor import Executor
from wsqueue.messaging.consumer.settings import (
    DEFAULT_BACKOFF,
    LEASE,
    MAX_ATTEMPTS,
    MAX_CRASHES,
    BatchHandler,
    ConsumerOptions,
    ConsumerSettings,
    Handler,
    MessageHandler,
)
from wsqueue.messaging.consumer.workers import ConsumerRun
from wsqueue.messaging.transactions import Begin

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Consumer(Service):
    """Calls ``handler`` with each message of a queue, on a pool of threads.

    :param handler: gets a :class:`Delivery`, or with ``batch_size`` a list of them. Returning acknowledges.
    :param concurrency: the most handler threads. They start when there is work for them.
    :param ordered: handle the whole queue one message at a time, in publish order, over all its consumers.
    :param batch_size: the most messages to give to one call.
    :param batch_timeout: for how long to wait until ``batch_size`` messages are ready, before taking fewer.
    :param backoff: the wait after a failure: seconds, or a function of the attempt.
    :param max_attempts: the failures after which a message is a dead letter, or None for no limit.
    :param max_crashes: the deaths of its process after which a message is a dead letter.
    :param skip_dead: go on with a line whose first message is a dead letter.
    :param handler_timeout: the seconds after which a call counts as failed, and its transaction is ended.
    :param transaction: returns a context manager that yields the connection for a handler's writes.
    :param poll_interval: how often to look for messages that no NOTIFY announced.
    :param lease: for how many seconds a frozen consumer keeps its messages.
    :param keep: for how long a handled message stays findable, with what the handler returned.
    :param tenant_concurrency: the most messages of one tenant that this consumer has at a time.
    """

    latest_run: ConsumerRun | None

    @overload
    def __init__(
        self,
        broker: Broker,
        queue: str,
        handler: MessageHandler,
        *,
        batch_size: None = None,
        **options: Unpack[ConsumerOptions],
    ): ...

    @overload
    def __init__(
        self, broker: Broker, queue: str, handler: BatchHandler, *, batch_size: int, **options: Unpack[ConsumerOptions]
    ): ...

    def __init__(
        self,
        broker: Broker,
        queue: str,
        handler: Handler,
        *,
        concurrency: int = 4,
        ordered: bool = False,
        batch_size: int | None = None,
        batch_timeout: Duration = 0,
        backoff: BackoffArgument = DEFAULT_BACKOFF,
        max_attempts: int | None = MAX_ATTEMPTS,
        max_crashes: int = MAX_CRASHES,
        skip_dead: bool = False,
        handler_timeout: Duration | None = None,
        transaction: Begin | None = None,
        poll_interval: Duration = 1,
        lease: Duration = LEASE,
        keep: Duration | None = None,
        tenant_concurrency: int | None = None,
    ):
        super().__init__()
        self.broker = checks.instance("broker", broker, Broker)
        self.queue = queue
        self._earlier: Counter[str] = Counter()  # what the runs before the latest have done
        self.settings = ConsumerSettings(
            queue,
            handler,
            concurrency=concurrency,
            ordered=bool(ordered),
            batch_size=batch_size,
            batch_timeout=checks.seconds("batch_timeout", batch_timeout, zero=True),
            backoff=backoff,
            max_attempts=max_attempts,
            max_crashes=max_crashes,
            skip_dead=bool(skip_dead),
            handler_timeout=checks.optional_seconds("handler_timeout", handler_timeout),
            transaction=transaction,
            poll_interval=checks.seconds("poll_interval", poll_interval),
            lease=checks.seconds("lease", lease),
            keep=checks.optional_seconds("keep", keep, zero=True),
            tenant_concurrency=tenant_concurrency,
        )

    def _new_run(self) -> ConsumerRun:
        database = self.broker.database
        executor = Executor(database, self.broker.codec.loads, self.settings, self.events, self.broker.middleware)
        run = ConsumerRun(database, executor, self.broker.maintenance, self.broker.idle_poll)
        if self.latest_run is not None:
            self._earlier += self.latest_run.counts()
        return run

    def poll_now(self) -> None:
        """Look for messages without waiting for a NOTIFY or the next poll."""
        if self.latest_run is not None:
            self.latest_run.dispatcher.notify()

    def stats(self) -> dict[str, Any]:
        """What this consumer has done, and what it is doing."""
        run = self.latest_run if self.latest_run and not self.latest_run.ended.is_set() else None
        counts = self._earlier + (self.latest_run.counts() if self.latest_run else Counter())
        return {
            **{
                name: counts[name]
                for name in ("handled", "retried", "dead", "timeouts", "batches_split", "leases_lost")
            },
            "running": max(0, len(run.calls()) - len(run.executor.timed_out)) if run else 0,
            "held": run.dispatcher.claims.held if run else 0,
            "connected": bool(run and not run.dispatcher.outage.active and not run.dispatcher.claims.lease.in_doubt),
        }

    def __repr__(self) -> str:
        return f"<Consumer of {self.queue!r}, {'running' if self.running else 'stopped'}>"
