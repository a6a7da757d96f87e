"""Changing a queue. Each action is one statement under the queue's lock, and leaves running messages alone."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from wsqueue.errors import TransactionError
from wsqueue.messaging import lock_guard
from wsqueue.messaging.admin.base import SET_ASIDE, AdminBase
from wsqueue.messaging.admin.dead_letters import SELECTION, DeadSelection
from wsqueue.messaging.consumer.lease import evict_lapsed
from wsqueue.messaging.publisher import Publisher
from wsqueue.postgres.connections import id_array

_SKIP_AHEAD = f"""
DELETE FROM wsqueue.tenant_rest WHERE queue = %(queue)s;
SELECT wsqueue.drop_shortlists(%(queue)s);
WITH waiting AS (
    SELECT id, due FROM wsqueue.message WHERE {SET_ASIDE} AND state IN ('delayed', 'retry') AND NOT EXISTS (
        SELECT FROM unnest(%(types)s::text[], %(after)s::int8[], %(up_to)s::int8[]) spared (of_type, after, up_to)
        WHERE state = 'delayed' AND type = of_type AND id > after AND id <= up_to
    )
)
UPDATE wsqueue.message m SET due = m.due - greatest((SELECT max(due) FROM waiting) - now(), '0')
WHERE id IN (SELECT id FROM waiting) AND queue = %(queue)s AND state IN ('delayed', 'retry')
"""
_ABANDONED = "SELECT 1 FROM wsqueue.consumers(%s) WHERE ids <> '{}' AND wsqueue.lapsed(beat, lease, presence)"
_ACT = "SELECT *, pg_current_xact_id()::text FROM wsqueue.act(%(action)s, %(queue)s, %(ids)s)"
_SET_PAUSED = """
SELECT wsqueue.lock_queue(%(queue)s);
SELECT EXISTS (SELECT FROM wsqueue.queue WHERE name = %(queue)s AND paused), wsqueue.set_paused(%(queue)s, %(paused)s)
"""


class Actions(AdminBase):
    """Each action returns the number of messages that it changed."""

    _publisher: Publisher

    def act(self, action: str, queue: str, ids: Iterable[int] | None, conn: Any) -> int:
        """``redrive``, ``retry_now`` or ``discard`` these messages or all, in the transaction of a publish."""
        self._evict_dead_consumers(queue)
        values = {"action": action, "queue": queue, "ids": id_array(ids)}
        changed, refusal, transaction = self._publisher.execute(conn, _ACT, values)
        if refusal is not None:
            raise TransactionError(refusal)
        lock_guard.note(self._database, transaction, queue)
        return int(changed)

    def retry_all_now(self, queue: str) -> int:
        """End the wait of every failed message, but not of the delayed ones."""
        return self._commit("wsqueue.retry_now(%(queue)s, wsqueue.select_idle(%(queue)s, NULL, '{retry}'))", queue)

    def purge(self, queue: str) -> int:
        return self._commit("wsqueue.discard(%(queue)s, NULL)", queue)

    def redrive_dead(self, selection: DeadSelection) -> int:
        return self._commit(f"wsqueue.redrive(%(queue)s, wsqueue.select_dead({SELECTION}))", **selection.values())

    def discard_dead(self, selection: DeadSelection) -> int:
        return self._commit(f"wsqueue.discard(%(queue)s, wsqueue.select_dead({SELECTION}))", **selection.values())

    def set_paused(self, queue: str, paused: bool) -> bool:
        """Returns whether the queue was paused before."""
        return bool(lock_guard.query(self._database, _SET_PAUSED, {"queue": queue, "paused": paused})[0][0])

    def skip_ahead(self, queue: str, spared: Sequence[tuple[str, int, int]] = ()) -> None:
        """For tests: make every waiting message due. All waits shrink by the same amount, which keeps their order.

        Each of ``spared`` is a type and two values of :meth:`latest_id`. Such delayed messages go on waiting.
        """
        types, after, up_to = ([each[n] for each in spared] for n in range(3))
        self._database.query(_SKIP_AHEAD, {"queue": queue, "types": types, "after": after, "up_to": up_to})

    def latest_id(self) -> int:
        """The highest id that has been given to a message, committed or not."""
        return int(self._database.query("SELECT last_value FROM wsqueue.message_seq")[0][0])

    def _commit(self, call: str, queue: str, **values: Any) -> int:
        """Run an action in a transaction of its own."""
        self._evict_dead_consumers(queue)
        return int(lock_guard.query(self._database, f"SELECT {call}", {"queue": queue, **values})[0][0])

    def _evict_dead_consumers(self, queue: str) -> None:
        """``stats`` shows a dead consumer's messages as ready, so an action must reach them. It takes a few seconds."""
        if self._database.query(_ABANDONED, (queue,)) and queue not in lock_guard.locked_queues(self._database):
            evict_lapsed(self._database, queue)
