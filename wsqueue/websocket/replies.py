"""Taking the replies to requests out of a connection's messages."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from wsqueue.websocket.frames import BadMessage, Data, MessageBatch


class Request:
    def __init__(self, match: Callable[[Any], object]):
        self.sent = False  # no message that comes before that is its reply
        self.done = threading.Event()  # set with the reply, or without one when the connection ends
        self.reply: Data | None = None
        self.match_error: Exception | None = None  # the latest
        self._match = match

    def matches(self, message: Data) -> bool:
        """A ``match`` that raises, as one that looks up a field which notifications lack, has said no."""
        try:
            return bool(self._match(message))
        except Exception as error:
            self.match_error = error
            return False


class PendingRequests:
    """One connection's requests, the oldest first. Whoever removes one from :attr:`waiting` decides how it ends."""

    def __init__(self, lock: threading.RLock):
        self.waiting: dict[Request, None] = {}
        self._lock = lock  # guards changes to waiting. It is not held while ``match`` runs.

    def take_replies(self, batch: MessageBatch) -> MessageBatch | None:
        """Answer the requests, and return the other messages."""
        with self._lock:
            requests = [request for request in self.waiting if request.sent]
        others, size = [], batch.size
        for message in batch.messages:
            for request in () if type(message) is BadMessage else requests:
                if request.matches(message) and self._answer(request, message):
                    requests.remove(request)
                    size -= message.__sizeof__()
                    break
            else:
                others.append(message)
        return MessageBatch(others, max(size, 0), batch.bad) if others else None

    def _answer(self, request: Request, message: Data) -> bool:
        with self._lock:
            if request not in self.waiting:  # it has timed out meanwhile
                return False
            del self.waiting[request]
            request.reply = message
            request.done.set()
            return True

    def fail_all(self) -> None:
        with self._lock:
            for request in self.waiting:
                request.done.set()
            self.waiting.clear()
