"""What the demo runs: a trade feed, through a stream, to two queues.

One handler calls a rate-limited API. The other keeps totals, which are deleted and rebuilt by a rewind.
"""

from __future__ import annotations

import json
import queue
import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import wsqueue
from wsqueue.testing import Feed, FeedConnection

SYMBOLS = ("ACME", "BOLT", "COGS", "DYNE", "EMBR", "FLUX", "GRID", "HALO")


class DemoCounts(NamedTuple):
    """What was counted at each stage."""

    trades: int
    sent: int
    stored: int
    handled: int
    lost: int
    doubled: int
    reconnects: int
    fullest_second: int
    limit: int
    replayed: int
    totalled: int

    def faults(self) -> list[str]:
        promises = {
            "not every trade went through each stage": self.trades == self.sent == self.stored == self.handled,
            "trades were lost": not self.lost,
            "trades were doubled": not self.doubled,
            "the source did not reconnect": self.reconnects > 0,
            "the rate limit was exceeded": self.fullest_second <= self.limit,
            "the rewind did not rebuild the totals": self.trades == self.replayed == self.totalled,
        }
        return [fault for fault, kept in promises.items() if not kept]


class Pipeline:
    """The feed sends ``trades`` at three times ``limit`` a second, and cuts its first connection halfway."""

    def __init__(self, broker: wsqueue.Broker, trades: int, limit: int):
        self._broker, self._trades, self._limit = broker, trades, limit
        self._sent: set[int] = set()
        self._calls: list[tuple[float, float]] = []
        with broker.transaction() as conn, conn.cursor() as cursor:
            cursor.execute("CREATE TABLE booked (seq integer)")
            cursor.execute("CREATE TABLE total (symbol text PRIMARY KEY, trades integer)")
        self._stream = broker.stream("trades", retain=3600)
        self._stream.subscribe("booking")
        self._stream.subscribe("totals")

        self._limiter = wsqueue.RateLimiter(
            pools={"api": wsqueue.RatePool(wsqueue.Limit(limit, per=1))}, queues={"booking": wsqueue.CallQueue("api")}
        )
        self._feed = Feed(self._serve)
        source = wsqueue.WebSocketSource(
            lambda: f"{self._feed.url}/trades?after={broker.checkpoint('exchange') or 0}",
            on_frame=lambda text, ws: [json.loads(text)],
            proxy=None,
        )
        #: The source's events, for the main thread to show.
        self.events: queue.Queue[wsqueue.Event] = queue.Queue()
        source.events.subscribe(self.events.put)
        self._ingest = wsqueue.Ingest(
            broker,
            source,
            self._stream,
            name="exchange",
            position=lambda trade: trade["seq"],
            transform=lambda trade: wsqueue.Message("Trades.Made", trade, key=trade["symbol"]),
        )
        self._consumer = wsqueue.Consumer(broker, "booking", self._book)
        self._totals = wsqueue.Consumer(broker, "totals", _add_to_totals, batch_size=100, concurrency=1)
        #: In the order in which to start them.
        self.services = (self._feed, self._ingest, self._consumer, self._totals)

    def _serve(self, ws: FeedConnection) -> None:
        for seq in range(int(ws.query["after"]) + 1, self._trades + 1):
            ws.send({"seq": seq, "symbol": SYMBOLS[seq % len(SYMBOLS)], "price": 100 + seq * 37 % 500 / 100})
            self._sent.add(seq)
            if ws.number == 1 and seq == self._trades // 2:
                ws.cut()
            ws.sleep(1 / (3 * self._limit))

    def _book(self, message: wsqueue.Delivery) -> None:
        asked = time.monotonic()
        self._limiter.run(lambda: self._calls.append((asked, time.monotonic())), "booking")
        with message.conn.cursor() as cursor:
            cursor.execute("INSERT INTO booked VALUES (%s)", [message.payload["seq"]])

    def rebuild_totals(self) -> None:
        """Delete the totals and replay the trades, while the booking goes on."""
        self._broker.pause("totals")
        with self._broker.transaction() as conn, conn.cursor() as cursor:
            self._stream.rewind("totals", "earliest")
            cursor.execute("DELETE FROM total")
        self._broker.resume("totals")

    def progress(self) -> dict[str, int]:
        stored, handled = self._ingest.stats()["stored"], self._consumer.stats()["handled"]
        seen = self._totals.stats()["handled"]
        totals = {"totalled": min(seen, self._trades), "replayed": max(0, seen - self._trades)}
        return {"sent": len(self._sent), "stored": stored, "handled": handled, **totals}

    def final_counts(self) -> DemoCounts:
        """Compare what the feed sent with what the handler committed."""
        with self._broker.transaction() as conn, conn.cursor() as cursor:
            cursor.execute("SELECT seq FROM booked")
            booked = [seq for (seq,) in cursor]
            cursor.execute("SELECT coalesce(sum(trades), 0) FROM total")
            [(totalled,)] = cursor
        return DemoCounts(
            trades=self._trades,
            sent=len(self._sent),
            stored=self._ingest.stats()["stored"],
            handled=len(booked),
            lost=len(self._sent.difference(booked)),
            doubled=len(booked) - len(set(booked)),
            reconnects=len(self._feed.connections[1:]),
            fullest_second=fullest_second(self._calls),
            limit=self._limit,
            replayed=self.progress()["replayed"],
            totalled=totalled,
        )


def _add_to_totals(batch: list[wsqueue.Delivery]) -> None:
    with batch[0].conn.cursor() as cursor:
        cursor.executemany(
            "INSERT INTO total VALUES (%s, %s)"
            " ON CONFLICT (symbol) DO UPDATE SET trades = total.trades + excluded.trades",
            list(Counter(message.key for message in batch).items()),
        )


def fullest_second(calls: Sequence[tuple[float, float]]) -> int:
    """The most calls that were both asked for and made within one second.

    The limiter granted each call between those two times. Counting only by when it was made would put a call whose
    thread was slow to wake into the next second.
    """
    return max((sum(start <= asked and made < start + 1 for asked, made in calls) for start, _ in calls), default=0)
