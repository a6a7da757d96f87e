"""The dashboard's pages: what is read for each. Every list is bounded, and its template says when it is cut."""

from __future__ import annotations

from datetime import datetime, timezone
from typing import Any, NamedTuple

from werkzeug.exceptions import BadRequest, NotFound
from werkzeug.wrappers import Response

from wsqueue.integrations.dashboard.arguments import Fields, existing, optional, required
from wsqueue.integrations.dashboard.rendering import View
from wsqueue.messaging import Broker, StoredMessage
from wsqueue.messaging.admin import DeadGroup, DeadText, Search
from wsqueue.messaging.admin.search import KEPT
from wsqueue.monitoring import health, snapshot

ROWS = 10
PAGE = 50  # of a search, of a queue's groups, and of a group's texts
PREVIEW = 120  # characters or bytes of a payload in a list
WHOLE = 1_000_000  # and on the message's own page
SEARCH_SECONDS = 0.4
TROUBLED_QUEUES = 10
# Ranking blocked keys counts the messages behind each.
RANKED_KEYS = 2000
RANKED_MESSAGES = 100_000
#: An overview counts the texts of this many dead letters. A group's own page counts all of that group's.
TEXTS_AMONG = 100_000


class ShownGroup(NamedTuple):
    group: DeadGroup
    texts: list[DeadText]


class Pages:
    """The answers to one request."""

    def __init__(self, broker: Broker, args: Fields, view: View, at: float):
        self._broker, self._args, self._view, self._at = broker, args, view, at
        self._admin = broker.admin
        self._queues, self._streams = broker.queues(), broker.streams()
        self._texts_left = TEXTS_AMONG

    def _render(self, template: str, status: int | None = None, **values: Any) -> Response:
        common = {"queues": self._queues, "streams": self._streams, "preview": PREVIEW}
        return self._view.render(
            template, status, at=datetime.fromtimestamp(self._at, timezone.utc), **common, **values
        )

    def overview(self) -> Response:
        """Of one queue, or of all."""
        queue = existing("queue", required(self._args, "queue"), self._queues) if "queue" in self._args else None
        now = snapshot.read(self._broker, [] if queue is None else [queue])
        troubled = sorted((q for q in now.queues if q.dead or q.blocked), key=lambda q: -q.dead - q.blocked)
        listed = troubled[:TROUBLED_QUEUES]
        problems = health.problems(now, health.Thresholds())
        holdback = now.old_transaction and health.holdback(now.old_transaction)
        return self._render(
            "overview",
            now=now,
            queue=queue,
            problems=problems,
            holdback=None if holdback in problems else holdback,
            oldest=max((q.oldest_age for q in now.queues if q.oldest_age is not None), default=None),
            blocked=[(q, self._blocked(q)) for q in listed if q.blocked],
            dead=[(q, self._groups(q.name, ROWS if queue is None else PAGE)) for q in listed if q.dead],
            unlisted=len(troubled) - len(listed),
            upcoming=[] if queue is None else self._broker.peek(queue, ROWS, preview=2 * PREVIEW),
        )

    def _blocked(self, queue: snapshot.QueueSnapshot) -> list[tuple[StoredMessage, int | None]]:
        """Messages that hold a line, each with the number behind it if that can be counted quickly."""
        if queue.ordered or (queue.blocked <= RANKED_KEYS and queue.ready + queue.dead <= RANKED_MESSAGES):
            return [(line.message, line.waiting) for line in self._admin.blocked(queue.name, ROWS, 2 * PREVIEW)]
        return [(message, None) for message in self._admin.holders(queue.name, ROWS, 2 * PREVIEW)]

    def _groups(self, queue: str, limit: int) -> list[ShownGroup]:
        shown = []
        for group in self._admin.dead_groups(queue, limit):
            affordable = group.count <= self._texts_left
            self._texts_left -= group.count * affordable
            shown.append(ShownGroup(group, self._admin.dead_texts(queue, group.group, ROWS) if affordable else []))
        return shown

    def search(self) -> Response:
        queues, streams = self._places()
        conditions = {name: optional(self._args, name) for name in ("key", "type", "state", "error", "group", "line")}
        shown = []
        if (group := conditions["group"]) is not None:
            if len(queues) != 1:
                raise BadRequest("A group belongs to one queue.")
            conditions["state"] = "dead"
            shown = [
                ShownGroup(each, self._admin.dead_texts(queues[0], group, PAGE))
                for each in self._admin.dead_groups(queues[0], 1, group)
            ]
        elif conditions["line"] is not None:
            raise BadRequest("line needs a group.")
        search = Search(after=optional(self._args, "after") or 0, **conditions)
        if (id := optional(self._args, "id")) is not None:
            search = search.only(id)
        seconds = SEARCH_SECONDS / 4 if shown else SEARCH_SECONDS
        page = self._admin.search(queues, streams, search, PAGE, 2 * PREVIEW, seconds)
        return self._render("search", page=page, groups=shown, queue=queues[0] if shown else None)

    def _places(self) -> tuple[list[str], list[str]]:
        """The queues and the streams to search."""
        kind, _, name = self._args.get("place", "").partition(":")
        if kind == "queue":
            return [existing(kind, name, self._queues)], []
        if kind == "stream":
            return [], [existing(kind, name, self._streams)]
        if kind:
            raise BadRequest("place must be queue:NAME or stream:NAME.")
        return self._queues, self._streams

    def message(self) -> Response:
        """One message has one id in its stream and in every queue, so this shows all of them."""
        id = required(self._args, "id")
        copies = self._copies(id)
        message = next((each for copy in copies for each in self._fetch(copy, 2 * WHOLE)), None)
        if message is None:
            return self._render("refusal", NotFound.code, text=_gone(id))
        in_queues = {copy.queue for copy in copies if copy.state != KEPT}
        elsewhere = [
            (queue, takes_type, had_subscribed)
            for copy in copies
            if copy.state == KEPT
            for queue, takes_type, had_subscribed in self._admin.subscribers_for(copy.queue, id, copy.type)
            if queue not in in_queues
        ]
        return self._render("message", message=message, copies=copies, elsewhere=elsewhere, whole=WHOLE)

    def payload(self) -> Response:
        """The payload exactly as it is stored, as a file that no browser interprets."""
        id = required(self._args, "id")
        for copy in self._copies(id):
            for message in self._fetch(copy, None):
                name = f"{id}.{'bin' if isinstance(message.raw, bytes) else 'json'}"
                headers = {"Content-Disposition": f"attachment; filename={name}"}
                return Response(message.raw, headers=headers, mimetype="application/octet-stream")
        raise NotFound(_gone(id))

    def _copies(self, id: int) -> list[StoredMessage]:
        return self._admin.search(self._queues, self._streams, Search().only(id), 1, PREVIEW).messages

    def _fetch(self, copy: StoredMessage, preview: int | None) -> list[StoredMessage]:
        """The message again, with more of its payload, unless it has gone meanwhile."""
        search = Search(state=KEPT if copy.state == KEPT else None).only(copy.id)
        return self._admin.find(copy.queue, search, 1, preview)


def _gone(id: int) -> str:
    return f"There is no message {id}. It was discarded, or handled and not kept, or never published."
