"""The messages that wait for their turn under ``send_interval``. Pure: it is handed the time.

What ``on_connect`` sent goes first. After that, sends and subscriptions take turns, so that the answer to a ping does
not wait behind 300 subscriptions, and a stream of sends does not starve them.
"""

from __future__ import annotations

import math
from collections import deque
from typing import NamedTuple

from wsqueue.websocket import encoding
from wsqueue.websocket.replies import Request
from wsqueue.websocket.subscriptions import SubscriptionSync


class Outgoing(NamedTuple):
    frame: bytes
    request: Request | None = None


class SendQueue:
    def __init__(self, interval: float):
        self.interval = interval
        self.size = 0  # the bytes of the sends
        self.subscriptions: SubscriptionSync | None = None  # once on_connect has finished
        self._sends: deque[Outgoing] = deque()
        self._from_on_connect = 0  # how many of the first sends go before any subscription
        self._subscriptions_turn = True
        self._next_at = -math.inf

    @property
    def waiting(self) -> bool:
        return self.size > 0 or (self.subscriptions is not None and bool(self.subscriptions.changed))

    @property
    def subscribed(self) -> bool:
        """Whether all that ``on_connect`` sent has had its turn, and the subscriptions that there were at its end."""
        return self.subscriptions is not None and not self.subscriptions.initial and not self._from_on_connect

    def start_subscribing(self, subscriptions: SubscriptionSync) -> None:
        self.subscriptions, self._from_on_connect = subscriptions, len(self._sends)

    def push(self, outgoing: Outgoing) -> None:
        self._sends.append(outgoing)
        self.size += len(outgoing.frame)

    def cancel(self, request: Request) -> None:
        """Take back the frame of a request, unless it has gone."""
        for index, outgoing in enumerate(self._sends):
            if outgoing.request is request:
                self._remove(index)
                return

    def clear(self) -> None:
        self._sends.clear()
        self.size = self._from_on_connect = 0
        self.subscriptions = None

    def due_in(self, now: float) -> float:
        return max(0.0, self._next_at - now) if self.waiting else math.inf

    def pop(self, now: float) -> Outgoing | None:
        """The message to send now, if there is one."""
        if now < self._next_at:
            return None
        outgoing = None
        may_subscribe = not self._from_on_connect and (self._subscriptions_turn or not self._sends or not self.interval)
        if may_subscribe and self.subscriptions and (data := self.subscriptions.next_frame()) is not None:
            outgoing, self._subscriptions_turn = Outgoing(encoding.encode_message(data)), False
        elif self._sends:
            outgoing, self._subscriptions_turn = self._remove(0), True
        if outgoing is not None:
            self.written(now)
        return outgoing

    def written(self, now: float) -> None:
        """Count the interval from now, for the socket may take a message later than :meth:`pop` gave it."""
        if self.interval:
            self._next_at = now + self.interval

    def _remove(self, index: int) -> Outgoing:
        outgoing = self._sends[index]
        del self._sends[index]
        self.size -= len(outgoing.frame)
        self._from_on_connect -= index < self._from_on_connect
        return outgoing
