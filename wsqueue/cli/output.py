"""What commands print. Names, keys, errors and payloads are untrusted, so control characters are escaped."""

from __future__ import annotations

import base64
import io
import json
import re
import sys
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from wsqueue.messaging import StoredMessage, codec


def printable(text: str) -> str:
    """One line, with every character that a terminal would obey or hide written as its escape."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def console(*, stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")  # for what the locale cannot show
    width = None if stream.isatty() else 100_000  # rows are wrapped only for a terminal
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def say(text: str, style: str = "") -> None:
    console().print(Text(printable_lines(text), style), soft_wrap=True)


def table(headings: str, rows: Iterable[Iterable[object]]) -> Table:
    """``headings`` are separated by commas, and one that begins with ``>`` aligns its column to the right."""
    columns = [
        Column(heading.lstrip(">"), justify="right" if heading.startswith(">") else "left", overflow="fold")
        for heading in headings.split(", ")
    ]
    made = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        made.add_row(*map(_cell, row))
    return made


def _cell(value: object) -> Text:
    return Text("-" if value is None else f"{value:,}" if isinstance(value, int) else printable(str(value)))


def shortened(text: str, most: int = 60) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


def message_json(message: StoredMessage, names: str, **more: Any) -> str:
    """One line of ASCII with the attributes in ``names``, ``more``, and the payload."""
    fields = {}
    for name in names.split():
        value = getattr(message, name)
        fields[name] = value.isoformat() if type(value) is datetime else value
    fields |= more
    raw = message.raw
    if isinstance(raw, bytes):
        line = codec.dumps_plain(fields | {"payload_base64": base64.b64encode(raw).decode()})
    else:  # spliced in unparsed, because parsing would round its numbers
        line = f'{codec.dumps_plain(fields)[:-1]},"payload":{raw}}}'
    if line.isascii() and line.isprintable():
        return line
    # Other characters can occur only as white space, which becomes a blank, or inside strings, where they are escaped.
    return re.sub(r"[^ -~]+", lambda found: json.dumps(found[0])[1:-1], re.sub(r"[\t\r\n]", " ", line))
