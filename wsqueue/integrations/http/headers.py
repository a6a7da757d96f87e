"""What a response's headers say about rate limits. Pure: handed the time.

The headers come from outside, so nothing here raises. A value that makes no sense is ignored.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from datetime import timezone
from email.utils import parsedate_to_datetime
from typing import NamedTuple

from wsqueue.limiter.settings import MAX_COUNT

#: The longest that one response holds calls back. If the service meant longer, it will say so again.
MAX_WAIT = 3600.0
#: A time further away than the longest of quotas, a month's, is taken for a mistake.
ABSURD_WAIT = 32 * 86_400
#: A full bucket of Shopify's takes this long to drain: 40 requests at 2 a second, or 400 at 20.
SHOPIFY_DRAIN = 20

_PREFIXES = "x-ratelimit-", "x-rate-limit-", "ratelimit-"
_READ = (*_PREFIXES, "ratelimit", "retry-after", "date", "x-shopify-shop-api-call-limit")
_MAX_LENGTH = 1000
_MAX_POLICIES = 8
_NUMBER = r"[0-9]{1,18}(?:\.[0-9]{1,18})?"
_DURATION_PART = rf"({_NUMBER})(ms|s|m|h|d)"
_SECONDS_IN = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400}


class Allowance(NamedTuple):
    """The arguments of ``observe``. ``reset_in`` is 0 if the response does not say."""

    remaining: int
    reset_in: float
    unit: str | None


class LimitHeaders:
    """``now`` is this machine's Unix time."""

    def __init__(self, headers: Mapping[str, str], now: float):
        # One pass, because requests and httpx take microseconds to find that a header is missing.
        self._headers = {
            lower: text.strip()
            for name, text in headers.items()
            if (lower := name.lower()).startswith(_READ) and len(text) <= _MAX_LENGTH
        }
        self._own_now = now

    @property
    def _now(self) -> float:
        """Date has whole seconds, and is a little old. So it only corrects a clock that is plainly off."""
        now, date = self._own_now, _date(self._text("date"))
        return now if date is None else max(now, date) if now < date + 2 else date

    def retry_after(self) -> float | None:
        text = self._text("retry-after")
        date = _date(text) if text else None
        return _bounded(_number(text) if date is None else date - self._now)

    def allowances(self, units: Collection[str]) -> list[Allowance]:
        """Those for calls, and for any of the units."""
        if not self._headers.keys() - {"date"}:
            return []
        return [
            Allowance(int(remaining), _bounded(reset_in) or 0, unit)
            for remaining, reset_in, unit in (*self._pairs(units), *self._ietf(), *self._shopify())
            if remaining is not None and remaining <= MAX_COUNT
        ]

    def _text(self, name: str) -> str:
        return self._headers.get(name, "")

    def _pairs(self, units: Collection[str]) -> Iterator[tuple[float | None, float | None, str | None]]:
        """``X-RateLimit-Remaining`` and ``-Reset``. OpenAI has a pair for each unit, with its name at the end."""
        suffixes = {"": None, "-requests": None, **{f"-{unit.lower()}": unit for unit in units if unit.isascii()}}
        for prefix in _PREFIXES:
            for suffix, unit in suffixes.items():
                if remaining := self._text(f"{prefix}remaining{suffix}"):
                    yield _number(remaining), self._reset_in(self._text(f"{prefix}reset{suffix}")), unit

    def _reset_in(self, text: str) -> float | None:
        """From seconds, a Unix time in seconds or milliseconds, or a duration such as ``6m0s``."""
        if re.fullmatch(f"(?:{_DURATION_PART})+", text):
            return sum(float(number) * _SECONDS_IN[unit] for number, unit in re.findall(_DURATION_PART, text))
        number = _number(text)
        if number is None or number < 1e9:
            return number
        return (number if number < 1e12 else number / 1000) - self._now

    def _ietf(self) -> Iterator[tuple[float | None, float | None, None]]:
        """``RateLimit: "burst";r=50;t=30, "daily";r=900;t=7200``, or the earlier ``remaining=50, reset=30``."""
        if "ratelimit" not in self._headers:
            return
        text = re.sub(r'"(?:\\.|[^"\\])*"|:[\w+/=]*:', "", self._text("ratelimit"))  # strings and bytes hold anything
        for policy in text.split(",")[:_MAX_POLICIES]:
            parameters = dict(re.findall(r";\s*(\w+)=([^;\s]*)", policy))
            yield _number(parameters.get("r", "")), _number(parameters.get("t", "")), None
        members = dict(re.findall(r"(?:^|,)\s*(\w+)=([^,;\s]*)", text))
        yield _number(members.get("remaining", "")), _number(members.get("reset", "")), None

    def _shopify(self) -> Iterator[tuple[float, float, None]]:
        """``32/40`` is how full the bucket is. What is left has to last until it is half empty again."""
        found = re.fullmatch(r"([0-9]{1,9})/([1-9][0-9]{0,8})", self._text("x-shopify-shop-api-call-limit"))
        if found:
            used, size = min(int(found[1]), int(found[2])), int(found[2])
            yield size - used, (used / size - 0.5) * SHOPIFY_DRAIN, None


def _number(text: str) -> float | None:
    """The first, if a proxy has repeated the header."""
    first = text.partition(",")[0].strip()
    return float(first) if re.fullmatch(_NUMBER, first) else None


def _date(text: str) -> float | None:
    try:
        moment = parsedate_to_datetime(text)
        return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()
    except (ValueError, OverflowError, IndexError, TypeError):
        return None


def _bounded(seconds: float | None) -> float | None:
    return None if seconds is None or not 0 <= seconds <= ABSURD_WAIT else min(seconds, MAX_WAIT)
