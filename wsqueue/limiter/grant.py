"""What ``slot()`` returns, and the grant that its block gets."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable
from typing import Any

from wsqueue.core import checks
from wsqueue.core.service import start_thread
from wsqueue.limiter.backend import Backend, Permit, QueueState, Report
from wsqueue.limiter.clock import SECOND, nanoseconds
from wsqueue.limiter.keys import KeyId
from wsqueue.limiter.rules import PLAIN, Units
from wsqueue.limiter.settings import amount, check_unit

#: Calls that started while one was under way are expected to be answered within twice its duration, plus this.
ANSWER_MARGIN = SECOND // 4


def checked_report(backend: Backend[Any], remaining: int, reset_in: checks.Duration, unit: str | None) -> Report[Any]:
    return Report(
        PLAIN if unit is None else check_unit(backend.name, unit, backend.units),
        amount("remaining", remaining, least=0),
        nanoseconds(checks.seconds("reset_in", reset_in, zero=True)),
    )


class Grant:
    """A call that the limiter has let start. Its methods also work after the ``with`` block."""

    __slots__ = ("_block", "_charges", "_receipt")

    def __init__(self, block: Block, receipt: Any):
        self._block = block
        self._receipt = receipt
        self._charges: list[tuple[Any, dict[str, int]]] = []  # filled by the first settle()

    def settle(self, /, **units: int) -> None:
        """Correct the estimated cost, as in ``grant.settle(tokens=1312)``.

        Less frees room at once. More is charged now, also beyond a limit, so that later calls wait. A unit that is
        not named keeps its amount, and settling again replaces the amount again.
        """
        block, backend = self._block, self._block.queue.backend
        actual = {check_unit(backend.name, unit, backend.units): amount(unit, n, least=0) for unit, n in units.items()}
        backend.settle(block.queue, block.key, (self._receipt, dict(block.units or {})), self._charges, actual)

    def observe(self, remaining: int, reset_in: checks.Duration, *, unit: str | None = None) -> None:
        """Like :meth:`RateLimiter.observe`, for what the answer to this call said.

        The service may not have counted the calls that started after this one. So they are taken off ``remaining``,
        until they have had time to bring their own answers.
        """
        self.observe_all([(remaining, reset_in, unit)])

    def observe_all(self, allowances: Iterable[tuple[int, checks.Duration, str | None]]) -> None:
        """:meth:`observe` for each ``(remaining, reset_in, unit)``. A shared pool needs one round trip for all."""
        backend = self._block.queue.backend
        reports = [checked_report(backend, *allowance) for allowance in allowances]
        hold = 2 * backend.age(self._receipt) + ANSWER_MARGIN
        reports += [Report(each.unit, each.remaining, min(each.duration, hold), self._receipt) for each in reports]
        if reports := [each for each in reports if each.duration]:
            backend.observe(self._block.key, reports)


class Block:
    """The context manager for calls with one set of arguments. Any number of threads may use it, again and again."""

    def __init__(self, queue: QueueState, cost: int, units: Units | None, key: KeyId, max_wait: int | None):
        self.queue = queue
        self.units = units
        self.key = key
        self._cost = cost
        self._max_wait = max_wait

    def __enter__(self) -> Grant:
        queue = self.queue
        return Grant(self, queue.backend.acquire(queue, self._cost, self.units, self.key, self._max_wait, None))

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        pass


class BlockWithSlot(Block):
    """The same under a ``max_concurrency``."""

    def __init__(self, queue: QueueState, cost: int, units: Units | None, key: KeyId, max_wait: int | None):
        self._permits: list[Permit] = []  # all alike, so it does not matter which one a block releases
        super().__init__(queue, cost, units, key, max_wait)

    def __enter__(self) -> Grant:
        queue, permit = self.queue, Permit(self.key)
        try:
            receipt = queue.backend.acquire(queue, self._cost, self.units, self.key, self._max_wait, permit)
            # With a block of its own, so that a grant which is kept does not keep __del__ from running.
            grant = Grant(Block(queue, self._cost, self.units, self.key, self._max_wait), receipt)
        except BaseException:
            queue.backend.release(permit)
            raise
        self._permits += (permit,)  # not append(): Python raises KeyboardInterrupt after calls
        return grant

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        permit = self._permits[-1]  # not pop(), for the same reason
        del self._permits[-1]
        try:
            self.queue.backend.release(permit)
        except BaseException:  # Ctrl-C
            self.queue.backend.release(permit)
            raise

    def __del__(self) -> None:
        """Release what is left if Ctrl-C came as ``__exit__`` began, before any of its code could run."""
        for permit in getattr(self, "_permits", ()):
            if not sys.is_finalizing():  # on another thread, because this one may be holding the backend's lock
                start_thread("limiter-release", functools.partial(self.queue.backend.release, permit))
