"""Live rates in a Jupyter notebook, from the stats that the parts keep anyway."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from wsqueue.core import checks
from wsqueue.core.checks import Duration
from wsqueue.core.service import Run, Service
from wsqueue.errors import WSQueueError
from wsqueue.ingest import Ingest
from wsqueue.integrations.notebook import cells, display
from wsqueue.limiter import RateLimiter
from wsqueue.messaging import Broker, Consumer
from wsqueue.websocket import Processor, WebSocketSource

Watched = WebSocketSource | Processor | Ingest | Consumer | Broker | RateLimiter

# For each class, the names in its stats() of the running total and of the backlog.
_STAT_NAMES = {
    WebSocketSource: ("items", "buffered"),
    Processor: ("handled", "waiting"),
    Ingest: ("stored", "pending"),
    Consumer: ("handled", "held"),
    RateLimiter: ("granted", "waiting"),
}
_POINTS = 60
_WIDTH, _HEIGHT = 180, 28


def watch(*things: Watched, interval: Duration = 1) -> Watch:
    """Show the things' rates under this cell, and keep them current while other cells run. It consumes nothing."""
    return Watch(things, interval).start()


class Watch(Service):
    """A live table. It ends with :meth:`stop`, or when its cell is run again."""

    def __init__(self, things: Sequence[Watched], interval: Duration):
        super().__init__()
        if not things:
            raise TypeError("watch() needs something to watch")
        for thing in things:
            if not isinstance(thing, (*_STAT_NAMES, Broker)):
                raise TypeError(
                    "watch() takes sources, processors, ingests, consumers, brokers and limiters,"
                    f" not {type(thing).__name__}"
                )
        self._things = things
        self._interval = checks.seconds("interval", interval)
        self._series: dict[tuple[int, str], _Series] = {}

    def _new_run(self) -> Run:
        if (cell := cells.current()) is None:
            raise WSQueueError("watch() works in a cell of a Jupyter notebook; elsewhere, read stats()")
        return _Refresher(self._sample, repr(self), cells.Output(cell.shell), self._interval)

    def stats(self) -> dict[str, Any]:
        """The latest rate of each row, by its number from 0."""
        return {f"rate.{n}": series.rate for n, series in enumerate(list(self._series.values()))}

    def __repr__(self) -> str:
        return f"<Watch of {len(self._things)}>"

    def _ipython_display_(self) -> None:
        """As a cell's last expression it shows nothing, because the table is there already."""

    def _sample(self) -> str:
        rows, problems = [], []
        for place, thing in enumerate(self._things):
            try:
                for reading in _read(thing):
                    series = self._series.setdefault((place, reading.queue), _Series())
                    series.add(reading.total, time.monotonic())
                    plot = _plot(series.rates)
                    rows.append([reading.label, series.rate, plot, reading.total, reading.backlog])
            except WSQueueError as error:
                problems.append(str(error))
        return display.table("", ("", "per second", "", "total", "backlog"), rows, " ".join(problems))


class _Reading(NamedTuple):
    label: str
    total: int
    backlog: int
    queue: str = ""


def _read(thing: Watched) -> Iterator[_Reading]:
    if isinstance(thing, Broker):
        for queue, stats in thing.admin.all_stats(display.DATABASE_TIMEOUT).items():
            yield _Reading(f"Queue {queue!r}", stats["handled"], stats["ready"] + stats["running"], queue)
    else:
        total, backlog = next(names for kind, names in _STAT_NAMES.items() if isinstance(thing, kind))
        stats = thing.stats()
        yield _Reading(display.title(thing), stats[total], stats[backlog])


class _Series:
    """The recent rates of one counter."""

    def __init__(self) -> None:
        self.rates: deque[float] = deque(maxlen=_POINTS)
        self._last: tuple[int, float] | None = None

    def add(self, total: int, now: float) -> None:
        if self._last is not None:
            before, then = self._last
            gained = total - before if total >= before else total  # a restarted service counts from 0 again
            self.rates.append(gained / (now - then))
        self._last = total, now

    @property
    def rate(self) -> float | None:
        return self.rates[-1] if self.rates else None


def _plot(rates: Sequence[float]) -> display.Markup:
    peak = max(rates, default=0)
    points = " ".join(
        f"{_WIDTH * n / (_POINTS - 1):.1f},{_HEIGHT - 1 - (_HEIGHT - 2) * rate / (peak or 1):.1f}"
        for n, rate in enumerate(rates, _POINTS - len(rates))
    )
    return display.Markup(
        f'<svg width="{_WIDTH}" height="{_HEIGHT}" role="img"><title>from 0 to {peak:,.1f} a second</title>'
        f'<polyline points="{points}" fill="none" stroke="#2a7de1" stroke-width="1.5"/></svg>'
    )


class _Refresher(Run):
    def __init__(self, sample: Callable[[], str], text: str, output: cells.Output, interval: float):
        super().__init__("watch")
        self._sample, self._text, self._output, self._interval = sample, text, output, interval
        self._show()  # from the cell's own thread, so that the table has its place before the cell ends

    def _show(self) -> None:
        self._output.show(self._sample(), self._text)

    def work(self) -> None:
        while not self.stopping.wait(self._interval):
            self._show()

    def wake(self) -> None:
        """``stopping`` is all that it waits for."""

    def left(self) -> str:
        return "it is waiting for the database"
