"""An imitation of an exchange, which cannot resume: it broadcasts trades to whoever is subscribed at that moment."""

import ctypes
import json
import math
import random
import socket
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from http import HTTPStatus
from itertools import pairwise

from tests.support.feeds import feed


class Exchange:
    """Trade ``n`` happens ``n / rate`` seconds after the start, in the symbol ``n % symbols``.

    Each connection gets a trade after ``delay(its number)``, and up to ``skew`` later by a delay of its own for each
    symbol. ``second`` says what a second connection meets: "welcome", "refused", or "closes the old".
    """

    def __init__(self, symbols=8, rate=400, delay=None, skew=0.1, second="welcome"):
        self.symbols = symbols
        self.rate = rate
        self.delay = delay or (lambda number: random.Random(number).uniform(0, 0.1))
        self.skew = skew
        self.second = second
        self.clients = []
        self.down = False  # whether it refuses every connection
        self.refused = 0
        self.stall = 0  # for how many seconds it freezes after the next connection's first trade
        self.last = math.inf  # the last trade

    def __enter__(self):
        self.began = time.time()
        self._stack = ExitStack()
        self.url = self._stack.enter_context(feed(self._serve, compression=None, process_request=self._admit))
        return self

    def __exit__(self, *_):
        self._stack.close()

    @property
    def open(self):
        return [client for client in self.clients if not client.ended]

    def now(self):
        """The number of the latest trade."""
        return int((time.time() - self.began) * self.rate)

    def end(self):
        """Stop trading, and return the last trade's number."""
        self.last = self.now() + 1
        return self.last

    def trade(self, n):
        return {"id": n, "symbol": n % self.symbols, "time": self.began + n / self.rate, "price": f"{n}.10"}

    def subscribe(self, source, *symbols):
        for symbol in symbols or range(self.symbols):
            source.subscribe(str(symbol), {"subscribe": symbol}, unsubscribe={"unsubscribe": symbol})
        return source

    def missing(self, trades):
        """Check that no trade is doubled or out of its symbol's order. Returns the numbers that are left out."""
        by_symbol = defaultdict(list)
        for trade in trades:
            by_symbol[trade["symbol"]].append(trade["id"])
        missing = set()
        for numbers in by_symbol.values():
            assert not [pair for pair in pairwise(numbers) if pair[0] >= pair[1]]
            end = numbers[-1] if self.last == math.inf else self.last
            missing |= set(range(numbers[0], end + 1, self.symbols)) - set(numbers)
        return sorted(missing)

    def covered(self, numbers, gaps, margin=1.5):
        """Whether each of these trades happened in one of the gaps, give or take the delays and a stall."""
        spans = [(gap["since"].timestamp() - margin, gap["until"].timestamp() + margin) for gap in gaps]
        return all(any(since <= self.trade(n)["time"] <= until for since, until in spans) for n in numbers)

    def _admit(self, connection, request):
        if self.down or (self.second == "refused" and self.open):
            self.refused += 1
            return connection.respond(HTTPStatus.CONFLICT, "")
        if self.second == "closes the old":
            for old in self.open:
                old.cut()
        connection.client = ExchangeClient(self, connection, request.path, len(self.clients) + 1)
        self.clients.append(connection.client)
        return None

    def _serve(self, connection):
        client = connection.client
        try:
            client.serve()
        finally:
            client.served = True


class ExchangeClient:
    def __init__(self, exchange, connection, path, number):
        self.path = path
        self.next = {}  # the next trade of each symbol that it is subscribed to
        self.sent = 0
        self.served = False  # whether it gets nothing more
        self.opened = time.time()
        self._exchange = exchange
        self._connection = connection
        self._delay = exchange.delay(number)
        self._chance = random.Random(number)
        self._delays = {}

    @property
    def ended(self):
        return self.served or self._connection.socket.fileno() < 0  # a client may leave during the handshake

    def cut(self):
        self.served = True
        with suppress(OSError):
            self._connection.socket.shutdown(socket.SHUT_RDWR)

    def serve(self):
        exchange = self._exchange
        while True:
            with suppress(TimeoutError):
                while True:
                    self._obey(json.loads(self._connection.recv(timeout=0.005)))
            for symbol, n in self.next.items():
                while n <= exchange.last and (trade := exchange.trade(n))["time"] + self._delays[symbol] <= time.time():
                    self._connection.send(json.dumps(trade))
                    self.sent += 1
                    if self.sent == 1 and exchange.stall:
                        ctypes.PyDLL(None).usleep(int(exchange.stall * 1e6))  # keeps the GIL, so no ping is answered
                        exchange.stall = 0
                    self.next[symbol] = n = n + exchange.symbols

    def _obey(self, command):
        if (symbol := command.get("subscribe")) is not None:
            assert symbol not in self.next
            first = self._exchange.now() + 1
            self.next[symbol] = first + (symbol - first) % self._exchange.symbols
            self._delays[symbol] = self._delay + self._chance.uniform(0, self._exchange.skew)
        elif "unsubscribe" in command:
            del self.next[command["unsubscribe"]]
        else:
            self._connection.send(json.dumps({"answer": command["ask"]}))


def trade_id(text):
    return json.loads(text).get("id")
