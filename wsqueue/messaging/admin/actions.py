"""Changing a queue. Each action is one statement under the queue's lock, and leaves running messages alone."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from wsqueue.messaging import rewind_guard
from wsqueue.messaging.admin.base import SET_ASIDE, AdminBase, id_array
from wsqueue.messaging.consumer.lease import evict_lapsed

_SKIP_AHEAD = f"""
DELETE FROM wsqueue.tenant_rest WHERE queue = %(queue)s;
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


class Actions(AdminBase):
    """``ids=None`` means all to which the action applies. The result is the number of messages changed."""

    def redrive(self, queue: str, ids: Iterable[int] | None) -> int:
        return self._act("wsqueue.redrive(%(queue)s, %(ids)s)", queue, ids)

    def retry_now(self, queue: str, ids: Iterable[int]) -> int:
        return self._act("wsqueue.retry_now(%(queue)s, %(ids)s)", queue, ids)

    def retry_all_now(self, queue: str) -> int:
        """End the wait of every failed message, but not of the delayed ones."""
        return self._act("wsqueue.retry_now(%(queue)s, wsqueue.select_idle(%(queue)s, NULL, '{retry}'))", queue)

    def discard(self, queue: str, ids: Iterable[int] | None) -> int:
        """If a consumer has died with messages, this first takes the few seconds that it needs to evict it."""
        if self._database.query(_ABANDONED, (queue,)):
            evict_lapsed(self._database, queue)
        return self._act("wsqueue.discard(%(queue)s, %(ids)s)", queue, ids)

    def set_paused(self, queue: str, paused: bool) -> None:
        rewind_guard.query(self._database, "SELECT wsqueue.set_paused(%s, %s)", (queue, paused))

    def skip_ahead(self, queue: str, spared: Sequence[tuple[str, int, int]] = ()) -> None:
        """For tests: make every waiting message due. All waits shrink by the same amount, which keeps their order.

        Each of ``spared`` is a type and two values of :meth:`latest_id`. Such delayed messages go on waiting.
        """
        types, after, up_to = ([each[n] for each in spared] for n in range(3))
        self._database.query(_SKIP_AHEAD, {"queue": queue, "types": types, "after": after, "up_to": up_to})

    def latest_id(self) -> int:
        """The highest id that has been given to a message, committed or not."""
        return int(self._database.query("SELECT last_value FROM wsqueue.message_seq")[0][0])

    def _act(self, call: str, queue: str, ids: Iterable[int] | None = None) -> int:
        [(changed,)] = self._database.query(f"SELECT {call}", {"queue": queue, "ids": id_array(ids)}, timeout=None)
        return int(changed)
