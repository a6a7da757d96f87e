"""What a source is to be subscribed to, and which frames bring one connection there. Pure: no socket, lock or clock.

Changes are not queued as frames. A connection only notes which names have changed, and compares each with what it has
sent when that name's turn comes. So any number of changes costs at most two frames for each name.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import NamedTuple

from wsqueue.websocket.frames import Data


class Subscription(NamedTuple):
    frame: Data
    unsubscribe: Data | None


class Subscriptions:
    """A source's subscriptions. They are changed and copied in single operations, so any thread may do that."""

    def __init__(self) -> None:
        self.wanted: dict[str, Subscription] = {}
        self.changes = 0  # how often the wanted frames have changed
        #: One for each connection that is up. It is called with the name that has changed.
        self.listeners: set[Callable[[str], object]] = set()

    def change(self, name: str, subscription: Subscription | None) -> None:
        before = self.wanted.get(name)
        if subscription is None:
            self.wanted.pop(name, None)
        else:
            self.wanted[name] = subscription
        if (before and before.frame) != (subscription and subscription.frame):
            self.changes += 1
        for listener in self.listeners.copy():
            listener(name)


class SubscriptionSync:
    """One connection's progress towards ``wanted``."""

    def __init__(self, wanted: Mapping[str, Subscription]):
        #: While set, new and replaced subscriptions are deferred. Removals still go out.
        self.paused = False
        self._wanted = wanted
        self._sent: dict[str, Subscription] = {}
        #: The names that wait for their turn.
        self.changed: OrderedDict[str, None] = OrderedDict.fromkeys(list(wanted))
        #: Those of them that were wanted from the start. They have their turns first, whatever changes later.
        self.initial = set(self.changed)
        self._deferred: dict[str, None] = {}

    def note_change(self, name: str) -> None:
        self._deferred.pop(name, None)
        self.changed[name] = None

    def resume(self) -> None:
        self.paused = False
        self.changed, self._deferred = OrderedDict(self._deferred | self.changed), {}

    def next_frame(self) -> Data | None:
        """The next frame, which then counts as sent."""
        while self.changed:
            name = next(iter(self.changed))
            wanted, sent = self._wanted.get(name), self._sent.get(name)
            if wanted is not None and sent is not None and wanted.frame == sent.frame:
                self._sent[name] = wanted
            elif wanted is not None and self.paused:
                self._deferred[name] = None
            elif sent is not None:
                del self._sent[name]
                if sent.unsubscribe is not None:
                    return sent.unsubscribe
                continue
            elif wanted is not None:
                self._sent[name] = wanted
                self._end_turn(name)
                return wanted.frame
            self._end_turn(name)
        return None

    def _end_turn(self, name: str) -> None:
        del self.changed[name]
        self.initial.discard(name)
