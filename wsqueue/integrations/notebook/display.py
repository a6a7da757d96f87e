"""Services, brokers, streams and limiters as HTML tables. All text is escaped."""

from __future__ import annotations

import html
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from wsqueue.core.service import Service
from wsqueue.errors import WSQueueError
from wsqueue.limiter import RateLimiter
from wsqueue.messaging import Broker, Stream
from wsqueue.monitoring import formatting, health

#: The longest that showing an object waits for the database.
DATABASE_TIMEOUT = 2.0


class Markup(str):
    """HTML that wsqueue has composed, and that is therefore not escaped again."""


def _text(value: object) -> str:
    match value:
        case Markup():
            return value
        case None:
            return "&ndash;"
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:,.1f}"
    # MathJax typesets the text between two dollar signs, unless they are in separate elements.
    return html.escape(str(value)).replace("$", "<span>$</span>")


def table(caption: str, head: Sequence[str], rows: Iterable[Sequence[object]], note: str = "") -> str:
    lines = ["".join(f"<th>{_text(name.replace('_', ' '))}</th>" for name in head)]
    lines += ["".join(f"<td>{_text(value)}</td>" for value in row) for row in rows]
    body = "".join(f"<tr>{line}</tr>" for line in lines if line)
    return f"<div><b>{_text(caption)}</b><table>{body}</table>{_text(note)}</div>"


def title(thing: object) -> str:
    return repr(thing).removeprefix("<").removesuffix(">")


def service(shown: Service) -> str:
    """One row of stats. The text of a fatal error is left out: it may quote a user's data, and notebooks get shared."""
    stats = {"started": shown.running, **shown.stats()}
    error = shown.latest_run.error if shown.latest_run else None
    note = "" if error is None else f"It has failed with {type(error).__name__}, which wait() raises."
    return table(title(shown), list(stats), [list(stats.values())], note)


def broker(shown: Broker) -> str:
    try:
        stats = shown.admin.all_stats(DATABASE_TIMEOUT)
    except WSQueueError as error:
        return table(title(shown), (), (), str(error))
    return _queues(
        shown, stats, ("ready", "delayed", "running", "dead", "handled", "oldest_age", "consumers", "paused")
    )


def stream(shown: Stream) -> str:
    """Showing it is no use of it, so this neither creates it nor changes its settings."""
    try:
        found = shown.snapshot(DATABASE_TIMEOUT)
    except WSQueueError as error:
        return table(title(shown), (), (), str(error))
    if found is None:
        return table(title(shown), (), (), "It does not exist yet. With a retention, its first use creates it.")
    row = {
        "messages": found.messages,
        "size": formatting.size(found.bytes),
        "oldest": formatting.duration(found.oldest_age),
        "newest": formatting.duration(found.newest_age),
        "keeps": formatting.retention(found.retain, found.max_bytes),
        "subscribers": ", ".join(found.subscribers) or None,
    }
    return table(title(shown), list(row), [list(row.values())], health.neglect(found, health.Thresholds()) or "")


def limiter(shown: RateLimiter) -> str:
    stats, columns = shown.stats(), ("granted", "waiting", "timeouts", "rejected", "wait_time")
    return _queues(shown, {name: {c: stats[f"queues.{name}.{c}"] for c in columns} for name in shown.queues}, columns)


def _queues(shown: object, stats: Mapping[str, Mapping[str, Any]], columns: Sequence[str]) -> str:
    if not stats:
        return table(title(shown), (), (), "It has no queues yet.")
    rows = [[name, *(values[column] for column in columns)] for name, values in stats.items()]
    return table(title(shown), ["queue", *columns], rows)
