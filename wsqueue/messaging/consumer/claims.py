"""The messages that one lease holds, and the one call that reports on them and claims more."""

from __future__ import annotations

import itertools
import math
import time
from collections import deque
from typing import Literal, NamedTuple

from wsqueue.messaging import codec
from wsqueue.messaging.consumer.fetch import ClaimAnswer, read_claim
from wsqueue.messaging.consumer.history import kept_argument
from wsqueue.messaging.consumer.lease import Lease
from wsqueue.messaging.consumer.prefetch import NOTHING, TICK, Demand
from wsqueue.messaging.consumer.reports import OpenClaim, Unsent
from wsqueue.messaging.consumer.settings import ConsumerSettings
from wsqueue.postgres.connections import TIMEOUT, Hook, Params, Row, id_array, literal, next_transaction
from wsqueue.postgres.database import Database

#: A consumer fetches ahead only while its payloads come to less than this.
MAX_BYTES = 32 * 2**20

Phase = Literal["running", "waking", "flushing", "stopping", "leaving"]  # see wsqueue.ack_and_claim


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
        #: The consumer and its queue as SQL arguments, and the start of the call that ends a handler's transaction.
        self.consumer_sql = f"{lease.id}, {literal(self.queue)}"
        self.ack_sql = database.sql("SELECT wsqueue.ack_in_transaction(") + f"{self.consumer_sql}, "
        #: The tenants that have just been throttled, each with a time until which none of its messages starts.
        self.resting: dict[str, float] = {}
        #: How many messages have no outcome that has been collected.
        self.held = 0
        #: The tags of handlers' transactions that the server has to end before it hears of their failure.
        self.abandoned_tags: deque[int] = deque()
        #: Whether the database may list other rows for this consumer than it should.
        self.out_of_sync = False
        #: Whether the latest claim may not have reached the server's disk.
        self.unflushed = False
        #: When :meth:`collect_reports` will next settle a claim that is only partly finished.
        self.settle_at = math.inf
        #: False once a handler has used repeatable read or serializable. Such a transaction cannot see rows that are
        #: unpacked after its start, so from then on entries are unpacked before they are claimed.
        self.takes_entries = True
        self._database = database
        self._settings = settings
        self._read_sql = f"{next_transaction(database.dsn)}; SELECT * FROM wsqueue.read_claim({literal(self.queue)})"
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
        sent: Hook = None,
        sending: Hook = None,
    ) -> ClaimResult:
        """Send the reports, and claim more. After an error it is safe to call again.

        ``sent`` and ``sending`` are called before any wait, as by ``Database.query``.
        """
        self.collect_reports(settle_all=phase == "leaving")
        self.out_of_sync = True
        while self.abandoned_tags:
            self._query("SELECT wsqueue.end_transactions(%(tag)s, %(tag)s)", {"tag": self.abandoned_tags[0]})
            self.abandoned_tags.popleft()
        call, values = self._statement(demand, phase)
        if phase == "leaving":  # which claims nothing
            [row] = self._query(f"SELECT * FROM {call}", values, timeout, sent)
            answer, claim = ClaimAnswer(*row), None
        elif self.lease.registered:
            sql = f"SELECT set_config('wsqueue_claim.answer', {call}::text, false); {self._read_sql}"
            answer, claim = read_claim(self._query(sql, values, timeout, sent, sending))
        else:
            answer, claim = self._register_and_claim(call, values, timeout)
        if answer.status == "lost":
            self.lease.mark_lost()
            return ClaimResult(None, "lost", 0, None)
        self.unflushed = phase == "waking" and answer.stored_turn > self._stored_turn
        self._stored_turn, self._unsent = answer.stored_turn, Unsent()
        if claim is not None:
            self._open.append(claim)
            self.held += claim.count
        self.out_of_sync = bool(answer.taken) and claim is None
        return ClaimResult(claim, answer.status, answer.crashes or 0, answer.next_due)

    def _statement(self, demand: Demand, phase: Phase) -> tuple[str, Params]:
        """The call of the SQL function, and its texts. Numbers are written into it, which is much quicker."""
        unsent, settings = self._unsent, self._settings
        keep = () if phase == "leaving" else itertools.chain.from_iterable(claim.row_ids() for claim in self._open)
        quick = demand.quick and not (self._open and time.monotonic() > self._open[0].claimed_at + 2 * TICK)
        free_bytes = MAX_BYTES - sum(claim.size for claim in self._open)
        limits = (
            f"({demand.want},{demand.idle},{demand.block_limit if self.takes_entries else 0},{demand.room},"
            f"{free_bytes},{settings.tenant_concurrency or ''},{demand.strict_priority})"
        )
        call = (
            f"wsqueue.ack_and_claim({self.consumer_sql}, '{next(self._turns)}', '{self._stored_turn}', '{phase}',"
            f" {quick}, '{id_array(keep)}', '{id_array(unsent.done)}', '{id_array(unsent.committed)}', %s, %s, %s,"
            f" '{limits}', '{settings.poll_interval}', %s, {demand.multiple_of})"
        )
        return call, (
            codec.dumps_plain([each._asdict() for each in unsent.failures]) if unsent.failures else None,
            codec.dumps_plain(unsent.settled) if unsent.settled else None,
            kept_argument(self.keep, unsent.results),
            self.lease.suspects(),
        )

    def _register_and_claim(self, call: str, values: Params, timeout: float) -> tuple[ClaimAnswer, OpenClaim | None]:
        """If another consumer is in the way, this claims nothing and registers in the usual way."""
        lease, began = self.lease, time.monotonic()
        sql = f"""SELECT set_config('wsqueue_claim.answer', CASE
            WHEN registered AND NOT peers_lapsed THEN {call}::text ELSE '(unregistered,,,,)'
        END, false) FROM {lease.registration()}; {self._read_sql}"""
        meanwhile = None if self._database.services.empty else lease.start_renewing  # connecting may take long
        answer, claim = read_claim(self._query(sql, values, timeout, meanwhile))
        if answer.status == "unregistered":
            lease.register(long_lived=False)
            return ClaimAnswer("again", None, None, None, 0), None
        lease.confirm(began)
        return answer, claim

    def clear_blame(self) -> None:
        """After an eviction that this process has survived, take back the crash that it counted for each message."""
        unsent = self._unsent
        ids = {*unsent.done, *unsent.released, *(failure.id for failure in unsent.failures)}
        ids.update(*unsent.settled_ids, *(claim.message_ids() for claim in self._open))
        self._query("SELECT wsqueue.clear_blame(%s, %s)", (self.queue, id_array(ids)))

    def _query(
        self, sql: str, params: Params, timeout: float = TIMEOUT, sent: Hook = None, sending: Hook = None
    ) -> list[Row]:
        database = self._database
        return database.query(sql, params, via=database.services, timeout=timeout, sent=sent, sending=sending)
