"""A consumer's standing in the database: which messages it has, and the proof that it is alive to have them."""

from __future__ import annotations

import itertools
import json
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from wsqueue.errors import OrderConflict
from wsqueue.messaging.consumer.settings import Settings
from wsqueue.messaging.row import ATTEMPTS, ID, METADATA, PAYLOAD, select_list
from wsqueue.postgres import heartbeat
from wsqueue.postgres.connections import TIMEOUT, InternalConnection, Params, Row
from wsqueue.postgres.database import Database
from wsqueue.postgres.heartbeat import Heartbeat

T = TypeVar("T")

#: A consumer fetches ahead only while its payloads come to less than this.
MAX_BYTES = 32 * 2**20
_TAGS = 2**20

_EXCHANGE = "SELECT outcome, taken, next_due FROM wsqueue.exchange(%s, %s, %s, %s, %s, %s, %s, %s, %s, %s, %s, %s)"
# The subquery keeps the planner from weighing each id.
_READ = f"""
SET LOCAL enable_seqscan = off;
SELECT {select_list(ATTEMPTS, error="NULL")}
 FROM wsqueue.message WHERE id = ANY ((SELECT %s::int8[])::int8[])
"""


def array(ids: Iterable[int]) -> str:
    return "{" + ",".join(map(str, ids)) + "}"


def _drain(items: deque[T]) -> list[T]:
    return [items.popleft() for _ in range(len(items))]


class Failure(NamedTuple):
    id: int
    attempts: int
    delay: float | None  # None makes it a dead letter
    error: str


class Answer(NamedTuple):
    rows: list[Row]
    outcome: str | None  # see wsqueue.exchange
    next_due: float | None


class Lease:
    """Any thread may report on a message. One thread enrols, exchanges and closes, and another of its own renews.

    ``news`` is called when an exchange is worth making: the lease is lost, or another consumer's has lapsed.
    """

    def __init__(self, database: Database, settings: Settings, news: Callable[[], object]):
        self.id = (secrets.randbits(42) + 1) * _TAGS
        self.lost = False
        self.held: dict[int, int] = {}  # the size of each message that no report has come for
        self.done: deque[int] = deque()
        self.failures: deque[Failure] = deque()
        self._given_back: deque[int] = deque()
        self.abandoned_tags: deque[int] = deque()
        self._database = database
        self._settings = settings
        self._news = news
        self._link = database.connection()
        self._turns = itertools.count(1)
        self._tags = itertools.count()
        self._unsent_done: list[int] = []
        self._unsent_failures: list[Failure] = []
        self.has_reports = False  # the database may think that we have other messages than we do
        self._others_lapsed = True  # or may have, before the first renewal can tell
        self._sure_until = 0.0
        self._renewed = threading.Condition()
        self._renewer = Heartbeat(f"consumer-{settings.queue}", database.connection(), settings.lease, self._renew)

    def enrol(self, *, prove: bool = False) -> None:
        """With ``prove``, first open the connection for renewing, so that a lack of those shows at once."""
        s = self._settings
        try:
            if prove:
                self._database.query("SELECT 1", via=self._renewer.connection)
            sent = time.monotonic()
            [(agreed,)] = self._database.query(
                "SELECT wsqueue.enrol(%s, %s, %s, %s, %s, %s, %s, %s, %s)",
                (
                    *(self.id, s.queue, heartbeat.holder_name(), s.concurrency, s.ordered, s.skip_dead),
                    *(s.max_crashes, s.lease, self._database.listener.presence),
                ),
                via=self._link,
            )
            if not agreed:
                raise OrderConflict(
                    f"a living consumer of the queue {s.queue!r} has ordered={not s.ordered}; stop it, or agree with it"
                )
        except BaseException:
            self.close()
            raise
        self._sure_until = sent + heartbeat.certain_for(s.lease)
        self._renewer.start()

    def new_tag(self) -> int:
        """A number by which one transaction of this consumer can be found and ended."""
        return self.id + next(self._tags) % _TAGS

    def certain(self, now: float) -> bool:
        """Whether nobody can have taken our messages. After a pause in the renewals, waits a moment for the next."""
        if now < self._sure_until:
            return True
        with self._renewed:
            self._renewed.wait_for(lambda: self.lost or time.monotonic() < self._sure_until, timeout=1)
        return time.monotonic() < self._sure_until

    @property
    def unsure(self) -> bool:
        """Whether renewals are failing, so that nothing claimed could be started."""
        return self._renewer.outage.active and not self.lost and time.monotonic() >= self._sure_until

    def give_back(self, rows: Iterable[Row]) -> None:
        self._given_back.extend(row[ID] for row in rows)

    @property
    def alarmed(self) -> bool:
        """Whether a lease has lapsed, ours or another's."""
        return self._others_lapsed or self.lost

    @property
    def unsent(self) -> bool:
        """Whether there are outcomes that the database may not have."""
        return bool(self._unsent_done or self._unsent_failures)

    def exchange(
        self,
        want: int = 0,
        idle: int = 0,
        *,
        alone: bool = False,
        leaving: bool = False,
        timeout: float = TIMEOUT,
        sent: Callable[[], None] | None = None,
    ) -> Answer:
        """Send the reports and claim up to ``want`` messages. After an error it is safe to call again."""
        self.gather_reports()
        self.has_reports = True
        evict, self._others_lapsed = self._others_lapsed, False  # if this call fails, the next renewal says so again
        while self.abandoned_tags:
            self._query("SELECT wsqueue.end_transactions(%(tag)s, %(tag)s)", {"tag": self.abandoned_tags[0]})
            self.abandoned_tags.popleft()
        failures = [failure._asdict() for failure in self._unsent_failures]
        [(outcome, taken, next_due)] = self._database.query(
            _EXCHANGE,
            (
                *(self.id, self._settings.queue, next(self._turns), array(() if leaving else self.held)),
                *(array(self._unsent_done), json.dumps(failures, ensure_ascii=False) if failures else None),
                *(want, idle, MAX_BYTES - sum(self.held.values()), alone),
                *(evict, leaving),
            ),
            via=self._link,
            timeout=timeout,
            sent=sent,
        )
        self._unsent_done, self._unsent_failures = [], []
        if outcome == "lost":
            self._lose()
        rows = self._read(taken) if taken else []
        self.has_reports = False
        return Answer(rows, outcome, next_due)

    def _query(self, sql: str, params: Params) -> list[Row]:
        return self._database.query(sql, params, via=self._link)

    def gather_reports(self) -> None:
        done, failures = _drain(self.done), _drain(self.failures)
        self._unsent_done += done
        self._unsent_failures += failures
        for message_id in (*done, *(failure.id for failure in failures), *_drain(self._given_back)):
            del self.held[message_id]
            self.has_reports = True

    def _read(self, ids: list[int]) -> list[Row]:
        found = {row[ID]: row for row in self._query(_READ, (array(ids),))}
        rows = [found[message_id] for message_id in ids if message_id in found]
        self.held.update({row[ID]: len(row[PAYLOAD]) + len(row[METADATA] or "") for row in rows})
        return rows

    def close(self) -> None:
        """Stop renewing. Unless an exchange with ``leaving`` came first, the lease lapses like a dead consumer's."""
        self._renewer.stop()
        self._link.close()

    def _lose(self) -> None:
        with self._renewed:
            self.lost = True
            self._sure_until = 0
            self._renewed.notify_all()
        self._news()

    def _renew(self, link: InternalConnection) -> None:
        sent = time.monotonic()
        [(others_lapsed,)] = self._database.query(
            "SELECT wsqueue.beat(%s, %s)",
            (self.id, self._database.listener.presence),
            via=link,
            timeout=heartbeat.BEAT_TIMEOUT,
        )
        if others_lapsed is None:
            self._lose()
            return
        was_unsure = self.unsure
        with self._renewed:
            if not self.lost:
                self._sure_until = sent + heartbeat.certain_for(self._settings.lease)
            self._renewed.notify_all()
        if others_lapsed and self._renewer.steady:
            self._others_lapsed = True
        if self._others_lapsed or was_unsure:
            self._news()
