"""Figures as HTML, which is how a notebook shows wsqueue's objects. Any text stays text."""

from __future__ import annotations

import html
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from wsqueue.errors import WSQueueError

#: The longest that showing an object waits for the database.
PATIENCE = 2.0

Figures = Mapping[str, Any]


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
    # Notebooks typeset what stands between two dollar signs, unless an element parts them.
    return html.escape(str(value)).replace("$", "<span>$</span>")


def table(caption: str, head: Sequence[str], rows: Iterable[Sequence[object]], note: str = "") -> str:
    lines = ["".join(f"<th>{_text(name.replace('_', ' '))}</th>" for name in head)]
    lines += ["".join(f"<td>{_text(value)}</td>" for value in row) for row in rows]
    body = "".join(f"<tr>{line}</tr>" for line in lines if line)
    return f"<div><b>{_text(caption)}</b><table>{body}</table>{_text(note)}</div>"


def title(thing: object) -> str:
    return repr(thing).removeprefix("<").removesuffix(">")


def service(thing: object, figures: Figures, error: BaseException | None) -> str:
    """One row of figures. The text of the error is left out: it may be a user's, and a notebook gets passed on."""
    note = "" if error is None else f"It has failed with {type(error).__name__}, which wait() raises."
    return table(title(thing), list(figures), [list(figures.values())], note)


def queues(thing: object, read: Callable[[], Mapping[str, Figures]], columns: Sequence[str]) -> str:
    """A row for each queue, or the reason why they cannot be read."""
    try:
        found = read()
    except WSQueueError as error:
        return table(title(thing), (), (), str(error))
    if not found:
        return table(title(thing), (), (), "It has no queues yet.")
    rows = [[name, *(figures[column] for column in columns)] for name, figures in found.items()]
    return table(title(thing), ["queue", *columns], rows)


def limiter(thing: object, names: Iterable[str], stats: Figures) -> str:
    columns = ("granted", "waiting", "timeouts", "rejected", "wait_time")
    return queues(thing, lambda: {name: {c: stats[f"queues.{name}.{c}"] for c in columns} for name in names}, columns)
