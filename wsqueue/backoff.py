"""How long to wait before trying again."""

from __future__ import annotations

import logging
import math
import random
from collections.abc import Callable
from dataclasses import dataclass

from wsqueue.core import checks
from wsqueue.core.checks import Duration

log = logging.getLogger(__name__)

#: From the number of a failed attempt to the seconds to wait.
RetryDelay = Callable[[int], float]
#: What ``backoff=`` takes.
BackoffArgument = Duration | Callable[[int], Duration]

# Jitter must differ between processes, also forked ones, and must not use up the program's seeded numbers.
_random = random.SystemRandom()


@dataclass(frozen=True, init=False)
class Backoff:
    """Waits that grow from ``initial`` by ``factor`` up to ``maximum`` seconds.

    Each is varied at random by up to the fraction ``jitter``, but never past ``maximum``. ``initial`` is 1 by default
    and ``maximum`` 30, but neither default contradicts the other value: ``Backoff(60)`` waits about a minute each time.
    """

    initial: float
    factor: float
    maximum: float
    jitter: float

    def __init__(
        self, initial: Duration | None = None, factor: float = 2, maximum: Duration | None = None, jitter: float = 0.1
    ):
        initial = checks.optional_seconds("initial", initial, zero=True)
        maximum = checks.optional_seconds("maximum", maximum, zero=True)
        if initial is None:
            initial = 1 if maximum is None else min(1, maximum)
        if maximum is None:
            maximum = max(30, initial)
        if maximum < initial:
            raise ValueError(f"maximum must be at least initial, {initial!r}, not {maximum!r}")
        vars(self).update(initial=initial, factor=factor, maximum=maximum, jitter=jitter)  # the class is frozen
        for argument, value in (("factor", self.factor), ("jitter", self.jitter)):
            if not isinstance(value, (int, float)):
                raise TypeError(f"{argument} must be a number, not {type(value).__name__}")
        if not 1 <= self.factor < math.inf:
            raise ValueError(f"factor must be finite and at least 1, not {self.factor!r}")
        if not 0 <= self.jitter <= 1:
            raise ValueError(f"jitter must be from 0 to 1, not {self.jitter!r}")

    def __call__(self, attempt: int) -> float:
        """The seconds to wait after the failure of this attempt (1, 2, ...)."""
        try:
            wait = min(self.initial * math.pow(self.factor, attempt - 1), self.maximum)
        except OverflowError:
            wait = self.maximum if self.initial else 0
        return _random.uniform(wait * (1 - self.jitter), min(wait * (1 + self.jitter), self.maximum))


def retry_delay(backoff: BackoffArgument, default: Backoff) -> RetryDelay:
    """Turn a ``backoff=`` argument into a function that always gives a usable time."""
    if not callable(backoff):
        fixed = checks.seconds("backoff", backoff, zero=True)
        return lambda attempt: fixed
    if isinstance(backoff, type):
        raise TypeError(f"backoff must be an instance such as Backoff(), not the class {backoff.__name__}")
    checks.function("backoff", backoff)

    def guarded(attempt: int) -> float:
        try:
            return checks.seconds("the result of backoff", backoff(attempt), zero=True)
        except Exception:
            log.exception("backoff failed for attempt %d; using the default", attempt)
            return default(attempt)

    return guarded
