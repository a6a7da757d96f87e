"""What one process has to tell the database about a shared pool, and what it makes of the answers.

Pure: handed the time, and without threads or connections. One exchange is under way at a time, and carries all that
has come up since the last. So the busier the pool, the more calls share a round trip and a commit.
"""

from __future__ import annotations

import heapq
import itertools
import secrets
from typing import Any, NamedTuple

from wsqueue.limiter.clock import NEVER, SECOND
from wsqueue.limiter.desk import Call
from wsqueue.limiter.gates import Lines
from wsqueue.limiter.store import MICROSECOND

#: The longest silence while calls wait or hold slots. The database takes a longer one for a sign of death.
BEAT = SECOND // 2
#: How soon to ask again when the turn depends on other processes, which may give up theirs.
POLL = SECOND // 10
#: The same for a slot that is held elsewhere, when no notification will say that it is free. It is also how long a
#: call that joins a standing line waits for company before the database is told.
QUICK_POLL = SECOND // 50
#: How many calls of a queue are asked for one by one, and how many keys share an exchange.
DEPTH = 32
WIDTH = 100


class Seat(Lines[Call]):
    """This process's calls for one key."""

    __slots__ = ("due", "key", "openings", "running")

    def __init__(self, key: str):
        super().__init__()
        self.key = key
        self.running = 0  # counted only under a max_concurrency
        self.due = NEVER  # when the database should next hear of it
        self.openings: dict[str, int] = {}  # by queue, when its first call may fit

    @property
    def idle(self) -> bool:
        return not self.lines and not self.running


class Question(NamedTuple):
    """One seat's part of an exchange. Each ask is for one call, or for the whole end of a long line."""

    seat: Seat
    asks: list[tuple[Call, list[Call]]]

    def refused(self, granted: list[int]) -> list[Call]:
        """The end of a line was not asked for, and counts only behind a refused call that stays."""
        refused = [call for place, (call, rest) in enumerate(self.asks) if not rest and place not in granted]
        held = {call.queue for call in refused if not call.leaving}
        return refused + [call for last, rest in self.asks if last.queue in held for call in rest]

    def calls(self) -> list[Call]:
        return [call for last, rest in self.asks for call in rest or (last,)]


class Exchange(NamedTuple):
    request: dict[str, Any]
    questions: list[Question]
    sent: int


class Ledger:
    def __init__(self, max_concurrency: int | None):
        self.seats: dict[str, Seat] = {}
        self.begun = 0  # how many exchanges
        self._max_concurrency = max_concurrency
        self._client = secrets.randbits(63)
        self._pauses: list[tuple[str, int | None]] = []  # each key, and the end of its pause or None to resume
        self._refunds: dict[tuple[str, str, int], dict[str, Any]] = {}  # of unused grants
        self._delays: dict[tuple[str, str, int], dict[str, Any]] = {}  # of grants that were used late
        self._delays_due = NEVER
        self._tidy_at = 0
        self._untidy = False

    def join(self, call: Call, now: int) -> None:
        seat = call.gate = self.seats.get(call.key) or self.seats.setdefault(call.key, Seat(call.key))
        line = seat.lines.get(call.queue)
        seat.due = min(seat.due, now + QUICK_POLL if line and next(iter(line)).heard else now)
        seat.join(call)

    def settle(self, call: Call) -> bool:
        """Give up whatever the call still has: a place, a grant that it did not use, a slot. Returns if it had any."""
        seat: Seat = call.gate
        if self.seats.get(call.key) is not seat:  # long settled, or from before a fork
            return False
        if not seat.leave(call) and call.grant is None and not call.holding:
            return False
        self._refund(call)
        seat.running -= call.holding
        call.holding = False
        seat.due = 0
        return True

    def _refund(self, call: Call) -> None:
        if call.grant:
            _take_back(self._refunds, call, call.grant)
        call.grant = None

    def use(self, call: Call, now: int) -> bool:
        """The call starts. Returns whether that is after its grant's time, which then has to be moved.

        Else its room would come free too early. Nobody can have that room for a whole window, so there is time to tell.
        """
        grant, call.grant = call.grant, None
        if not grant or now <= call.start_by:
            return False
        _take_back(self._delays, call, grant)["late"] = (now - call.start_by) // MICROSECOND + 1
        self._delays_due = min(self._delays_due, now + QUICK_POLL)
        return True

    def pause(self, key: str, until: int | None) -> None:
        self._pauses.append((key, until))

    def hurry(self) -> None:
        """A slot has come free somewhere."""
        for seat in self.seats.values():
            if seat.lines:
                seat.due = 0

    def due(self) -> int:
        """When the next exchange should begin."""
        if self._pauses or self._refunds or self._untidy:
            return 0
        return min([self._delays_due, *(seat.due for seat in self.seats.values())])

    def begin(self, now: int) -> Exchange:
        seats = heapq.nsmallest(WIDTH, (s for s in self.seats.values() if s.due <= now), key=lambda seat: seat.due)
        questions = [self._question(seat) for seat in seats]
        self.begun += 1
        request = {
            "client": self._client,
            "number": self.begun,
            "max_concurrency": self._max_concurrency,
            "tidy": self._untidy or now >= self._tidy_at,
            "pauses": [
                {"key": key, "duration": None if until is None else (until - now) // MICROSECOND}
                for key, until in self._pauses
            ],
            "refunds": [*self._refunds.values(), *self._delays.values()],
            "gates": [
                {"key": seat.key, "running": seat.running, "asks": [_ask(call, rest, now) for call, rest in asks]}
                for seat, asks in questions
            ],
        }
        self._forget_refunds()  # sent once only, because a repeated one would break the limit
        return Exchange(request, questions, now)

    def _question(self, seat: Seat) -> Question:
        seat.due = NEVER  # so that what happens during the exchange shows
        asks: list[tuple[Call, list[Call]]] = []
        for line in seat.lines.values():
            calls = iter(line)
            asks += [(call, []) for call in itertools.islice(calls, DEPTH)]
            if rest := list(calls):
                asks.append((rest[-1], rest))
        return Question(seat, sorted(asks, key=lambda ask: ask[0].rank))

    def answered(self, exchange: Exchange, answer: dict[str, Any], now: int, *, listening: bool) -> list[Call]:
        """Take in the answer. Returns the calls that have news: a grant, or their first refusal."""
        del self._pauses[: len(exchange.request["pauses"])]
        if exchange.request["tidy"]:
            self._tidy_at, self._untidy = now + BEAT, answer["untidy"]
        news = []
        for question, verdict in zip(exchange.questions, answer["gates"], strict=True):
            seat = question.seat
            for place in verdict["granted"]:
                call = question.asks[place][0]
                call.grant = verdict["at"] or 0  # a pool without limits records no time
                call.start_by = exchange.sent + (call.grant - answer["received"]) * MICROSECOND
                if seat.leave(call):
                    call.holding = self._max_concurrency is not None
                    seat.running += call.holding
                    news.append(call)
                else:
                    self._refund(call)
            seat.openings = {q: now + (at - answer["now"]) * MICROSECOND for q, at in verdict["openings"].items()}
            for call in question.refused(verdict["granted"]):
                if not call.heard:
                    call.heard = True
                    news.append(call)
            for call in question.calls():
                if call.since is None:
                    call.since = answer["received"] - (exchange.sent - call.start) // MICROSECOND
                if call.queue not in seat.openings and call in seat.lines.get(call.queue, ()):
                    seat.due = 0  # all that were asked for went, so it may too
            if seat.idle and seat.due == NEVER:
                del self.seats[seat.key]
                continue
            poll = BEAT if not verdict["contended"] else POLL if listening or not self._max_concurrency else QUICK_POLL
            openings = (seat.openings[q] for q, at in verdict["openings"].items() if at > verdict["decided"])
            seat.due = min(seat.due, now + poll, *openings)
        return news

    def failed(self, exchange: Exchange) -> None:
        """It is not known what the database did, so the seats have to be told again."""
        self._untidy = False
        for question in exchange.questions:
            question.seat.due = 0

    def abandon(self, now: int) -> None:
        """Stop trying to report what the database puts right by itself in time: calls that left, and past pauses."""
        self.seats = {key: seat for key, seat in self.seats.items() if not seat.idle}
        self._pauses = [(key, until) for key, until in self._pauses if (until or NEVER - 1) > now]
        self._forget_refunds()

    def _forget_refunds(self) -> None:
        self._refunds, self._delays, self._delays_due = {}, {}, NEVER


def _take_back(entries: dict[tuple[str, str, int], dict[str, Any]], call: Call, at: int) -> dict[str, Any]:
    """Calls that were granted together share an entry, as they share a row."""
    entry = entries.setdefault((call.key, call.queue, at), {"key": call.key, "queue": call.queue, "at": at, "cost": 0})
    entry["cost"] += call.cost
    return entry


def _ask(call: Call, rest: list[Call], now: int) -> tuple[object, ...]:
    calls = rest or [call]
    for each in calls:
        each.leaving = each.must_leave(now)
    cost = sum(each.cost for each in calls)
    stay = max(0 if each.leaving else each.deadline - now for each in calls)
    return call.queue, call.rank[0], call.since, cost, len(rest), (now - call.start) // MICROSECOND, stay // MICROSECOND
