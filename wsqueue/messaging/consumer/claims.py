"""The messages that one lease holds, and the one call that reports on them and claims more."""

from __future__ import annotations

import itertools
import math
import time
from collections import deque
from collections.abc import Callable
from typing import Literal, NamedTuple

from wsqueue.messaging import codec
from wsqueue.messaging.consumer.fetch import fetch
from wsqueue.messaging.consumer.history import kept_argument
from wsqueue.messaging.consumer.lease import Lease, array
from wsqueue.messaging.consumer.prefetch import NOTHING, TICK, Demand
from wsqueue.messaging.consumer.reports import OpenClaim, Unsent
from wsqueue.messaging.consumer.settings import ConsumerSettings
from wsqueue.postgres.connections import TIMEOUT, Params, Row
from wsqueue.postgres.database import Database

#: A consumer fetches ahead only while its payloads come to less than this.
MAX_BYTES = 32 * 2**20

Phase = Literal["running", "stopping", "leaving"]

_ACK_AND_CLAIM = """
SELECT status, taken, crashes, next_due, stored_turn FROM wsqueue.ack_and_claim(
    %(me)s, %(queue)s, %(turn)s, %(stored_turn)s, %(phase)s, %(quick)s,
    %(keep)s, %(done)s, %(committed)s, %(failures)s, %(settled)s, %(kept)s, %(demand)s, %(lookahead)s, %(suspects)s,
    %(multiple_of)s
)
"""


class ClaimResult(NamedTuple):
    claim: OpenClaim | None
    status: str | None  # see wsqueue.ack_and_claim
    crashes: int  # of the one message, if the status is 'suspect'
    next_due: float | None


class Claims:
    """Only the claim loop calls the methods."""

    def __init__(self, database: Database, lease: Lease, settings: ConsumerSettings):
        self.lease = lease
        self.queue = settings.queue
        self.keep = settings.keep
        #: The tenants that have just been throttled, each with a time until which none of its messages starts.
        self.resting: dict[str, float] = {}
        #: How many messages have no outcome that has been collected.
        self.held = 0
        #: The tags of handlers' transactions that the server has to end before it hears of their failure.
        self.abandoned_tags: deque[int] = deque()
        #: Whether the database may list other rows for this consumer than it should.
        self.out_of_sync = False
        #: When :meth:`collect_reports` will next settle a claim that is only partly finished.
        self.settle_at = math.inf
        #: False once a handler has used repeatable read or serializable. Such a transaction cannot see rows that are
        #: unpacked after its start, so from then on entries are unpacked before they are claimed.
        self.takes_entries = True
        self._database = database
        self._settings = settings
        self._turns = itertools.count(1)
        self._stored_turn = 0
        self._open: list[OpenClaim] = []  # the oldest first
        self._unsent = Unsent()

    @property
    def unsent(self) -> bool:
        """Whether there are outcomes that the database may not have."""
        unsent = self._unsent
        return bool(unsent.done or unsent.committed or unsent.failures or unsent.settled)

    def collect_reports(self, *, settle_all: bool = False) -> None:
        now = time.monotonic()
        for tenant, until in self.resting.copy().items():
            if until <= now:
                del self.resting[tenant]
        for claim in self._open:
            self.out_of_sync |= claim.collect(self._unsent, now, settle=settle_all)
        self._open = [claim for claim in self._open if claim.count]
        self.held = sum(claim.count for claim in self._open)
        self.settle_at = min((claim.settle_at for claim in self._open), default=math.inf)

    def ack_and_claim(
        self,
        demand: Demand = NOTHING,
        *,
        phase: Phase = "running",
        timeout: float = TIMEOUT,
        sent: Callable[[], None] | None = None,
    ) -> ClaimResult:
        """Send the reports, and claim more. After an error it is safe to call again.

        ``sent`` is called before any wait, for a connection or for the server.
        """
        self.collect_reports(settle_all=phase == "leaving")
        self.out_of_sync = True
        while self.abandoned_tags:
            self._query("SELECT wsqueue.end_transactions(%(tag)s, %(tag)s)", {"tag": self.abandoned_tags[0]})
            self.abandoned_tags.popleft()
        unsent = self._unsent
        keep = () if phase == "leaving" else itertools.chain.from_iterable(claim.row_ids() for claim in self._open)
        free_bytes = MAX_BYTES - sum(claim.size for claim in self._open)
        block_limit = demand.block_limit if self.takes_entries else 0
        tenant_cap = self._settings.tenant_concurrency or ""
        arguments = {
            "me": self.lease.id,
            "queue": self.queue,
            "turn": next(self._turns),
            "stored_turn": self._stored_turn,
            "phase": phase,
            "quick": demand.quick and not (self._open and time.monotonic() > self._open[0].claimed_at + 2 * TICK),
            "keep": array(keep),
            "done": array(unsent.done),
            "committed": array(unsent.committed),
            "failures": codec.dumps_plain([each._asdict() for each in unsent.failures]) if unsent.failures else None,
            "settled": codec.dumps_plain(unsent.settled) if unsent.settled else None,
            "kept": kept_argument(self.keep, unsent.results),
            "demand": f"({demand.want},{demand.idle},{block_limit},{demand.room},{free_bytes},{tenant_cap})",
            "multiple_of": demand.multiple_of,
            "lookahead": self._settings.poll_interval,
            "suspects": self.lease.suspects(),
        }
        [(status, taken, crashes, next_due, stored_turn)] = self._database.query(
            _ACK_AND_CLAIM, arguments, via=self._database.services, timeout=timeout, sent=sent
        )
        if status == "lost":
            self.lease.mark_lost()
            return ClaimResult(None, status, 0, None)
        self._stored_turn, self._unsent = stored_turn, Unsent()
        turn = {"me": self.lease.id, "queue": self.queue, "turn": stored_turn}
        claim = fetch(lambda sql, ids: self._query(sql, {**turn, "ids": array(ids)}), taken) if taken else None
        if claim is not None:
            self._open.append(claim)
            self.held += claim.count
        self.out_of_sync = bool(taken) and claim is None
        return ClaimResult(claim, status, crashes or 0, next_due)

    def clear_blame(self) -> None:
        """After an eviction that this process has survived, take back the crash that it counted for each message."""
        unsent = self._unsent
        ids = {*unsent.done, *unsent.released, *(failure.id for failure in unsent.failures)}
        ids.update(*unsent.settled_ids, *(claim.message_ids() for claim in self._open))
        self._query("SELECT wsqueue.clear_blame(%s, %s)", (self.queue, array(ids)))

    def _query(self, sql: str, params: Params) -> list[Row]:
        return self._database.query(sql, params, via=self._database.services)
