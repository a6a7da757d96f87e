"""What a notebook adds to every program. Importing wsqueue installs it, and outside a kernel it stays idle."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING

from wsqueue.core import checks, frontend
from wsqueue.core.checks import Duration
from wsqueue.core.deadline import Deadline
from wsqueue.core.service import STOP_TIMEOUT, Run, Service, stop_runs
from wsqueue.integrations.notebook import cells
from wsqueue.integrations.notebook.progress import progress

if TYPE_CHECKING:
    from wsqueue.messaging import Broker
    from wsqueue.postgres.database import Database

log = logging.getLogger(__name__)

_runs: cells.Registry[Run] = cells.Registry()
_databases: cells.Registry[Database] = cells.Registry()


class NotebookFrontend(frontend.Frontend):
    @contextmanager
    def starting(self, service: Service) -> Iterator[None]:
        """A cell that is run again first stops the services of this class that it started before."""
        origin = cells.origin(service)
        if not service.running:
            replaced = [run for run in _runs.replaced_at(origin) if run.live]
            for run in replaced:
                log.info("stopping %s, which this cell started when it last ran", run.name)
            stop_runs(replaced, Deadline(STOP_TIMEOUT))
        yield
        if service.latest_run is not None:
            _runs.add(service.latest_run, origin)

    def for_thread(self, target: Callable[[], object]) -> Callable[[], object]:
        return cells.with_output_cell(target)

    def broker_created(self, broker: Broker) -> None:
        origin = cells.origin(broker)
        for earlier in _databases.replaced_at(origin):
            earlier.close()  # only its idle connections go, so whatever still uses it carries on
        _databases.add(broker.database, origin)

    def waiting_for_items(self, count: Callable[[], int], total: int) -> AbstractContextManager[object]:
        return progress(count, total)

    def html(self, shown: object) -> str | None:
        from wsqueue.integrations.notebook import display  # here, because every program imports this module
        from wsqueue.limiter import RateLimiter
        from wsqueue.messaging import Broker, Stream

        match shown:
            case Service():
                return display.service(shown)
            case Broker():
                return display.broker(shown)
            case Stream():
                return display.stream(shown)
            case RateLimiter():
                return display.limiter(shown)
        return None


def install() -> None:
    frontend.current = NotebookFrontend()


def stop_all(timeout: Duration | None = STOP_TIMEOUT) -> bool:
    """Stop every service that a cell has started, also those that no name refers to any more."""
    return stop_runs(_runs.all(), Deadline(checks.optional_seconds("timeout", timeout, zero=True)))
