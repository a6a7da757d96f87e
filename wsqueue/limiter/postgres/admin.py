"""Inspecting shared pools and changing them, without a limiter."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from wsqueue.core import checks
from wsqueue.limiter.clock import nanoseconds
from wsqueue.limiter.keys import Key, digest
from wsqueue.limiter.postgres.limits import MICROSECOND, dumps, encode_window, loads
from wsqueue.limiter.rules import PLAIN, common, windows
from wsqueue.limiter.settings import Limit, check_replacement, units_of
from wsqueue.postgres.connections import TIMEOUT
from wsqueue.postgres.database import Database

_ALL_KEYS = "*"
# Whatever the database's default is, a crash must not undo what an operator has seen succeed.
_DURABLY = "SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'; "


class PoolRow(NamedTuple):
    """A row of ``wsqueue.limiter_describe``. Times are in microseconds, and limits are JSON."""

    name: str
    now: int
    clock_offset: int
    idle: int
    declared: str
    of_pool: str | None
    of_key: str | None
    paused: int

    def in_force(self) -> list[tuple[Limit, str]]:
        """Each limit, and where it comes from."""
        limits, source = loads(self.of_pool or self.declared), "pool" if self.of_pool else "code"
        if self.of_key is None:
            return [(limit, source) for limit in limits]
        return [*((limit, "key") for limit in loads(self.of_key)), *((limit, source) for limit in common(limits))]


def pools(
    database: Database, name: str | None = None, key: Key = None, timeout: float | None = TIMEOUT
) -> list[PoolRow]:
    rows = database.query("SELECT * FROM wsqueue.limiter_describe(%s, %s)", (name, digest(key)), timeout=timeout)
    return [PoolRow(*row) for row in rows]


def quotas(
    database: Database, *, pool: str | None = None, key: Key = None, timeout: checks.Duration | None = TIMEOUT
) -> list[dict[str, Any]]:
    """What is left of each limit that is in force, in every shared pool or in one. Takes no lock.

    The counts are those of the ``key``, or else of the calls without one. :doc:`limiter-shared` lists the fields.
    """
    timeout = checks.optional_seconds("timeout", timeout)
    found: list[dict[str, Any]] = []
    lookups = []
    for row in pools(database, None if pool is None else checks.name("pool", pool), key, timeout):
        for limit, source in row.in_force():
            window = encode_window(windows([limit])[0], row.now, row.clock_offset)
            owner = _ALL_KEYS if limit.all_keys else digest(key)
            lookups.append((row.name, owner, limit.unit or PLAIN, window, row.now))
            times = {"per": window[1] / 1e6, "paused": row.paused / 1e6, "idle": row.idle / 1e6}
            found.append({"pool": row.name, **vars(limit), "source": source, **times})
    if lookups:
        params = [json.dumps(lookups, ensure_ascii=False)]
        usage = database.query("SELECT * FROM wsqueue.limiter_usage(%s)", params, timeout=timeout)
        for quota, (used, observed) in zip(found, usage, strict=True):
            observed = None if observed is None else max(0, observed)
            left = quota["count"] - used if observed is None else min(quota["count"] - used, observed)
            quota.update(used=used, left=max(0, left), observed=observed)
    return sorted(found, key=lambda quota: (quota["pool"], quota["per"], quota["count"]))


def store_limits(
    database: Database, pool: str, hashed: str, limits: Sequence[Limit] | None, declared: str | None
) -> None:
    params = pool, hashed, None if limits is None else dumps(limits), declared
    database.query(_DURABLY + "SELECT wsqueue.limiter_set_limits(%s, %s, %s, %s)", params)


def set_limits(database: Database, pool: PoolRow, key: Key, limits: Sequence[Limit] | None) -> None:
    """``RateLimiter.set_limits``, or with ``None`` its ``reset_limits``."""
    if limits is not None:
        check_replacement(pool.name, units_of(loads(pool.declared)), limits, keyed=key is not None)
    store_limits(database, pool.name, digest(key), limits, None)


def pause(database: Database, pool: PoolRow, key: Key, seconds: float | None) -> None:
    """``RateLimiter.pause``, or with ``None`` its ``resume``."""
    duration = None if seconds is None else nanoseconds(seconds) // MICROSECOND
    sql = "SELECT wsqueue.limiter_set_pause(wsqueue.limiter_lock(%s), %s, %s)"
    database.query(_DURABLY + sql, (pool.name, digest(key), duration))
