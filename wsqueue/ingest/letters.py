"""An ingest's dead letter: what it keeps of an item or a message of the feed, and how a redrive gets that back.

Its metadata begins with ``dead_in_ingest``, by which sql/redrive.sql recognises it. That has the ingest's ``name``,
and these fields:

- ``holds`` is ``item``; or ``message``, with an ``index`` if only that item of it failed; or ``excerpt``, which
  cannot be redriven.
- ``encoding`` is ``text`` for JSON text as it came, ``value`` for bytes or a JSON value, and ``utf8`` for text that is
  stored as bytes.
- ``id_logged`` is there if the item's id is in the ingest's log, where its own redrive must not find it.
"""

from __future__ import annotations

import base64
from contextlib import suppress
from typing import Any, NamedTuple

from wsqueue.ingest.converter import DEFAULT_TYPE, Arrival, as_json
from wsqueue.messaging import codec
from wsqueue.messaging.message import describe
from wsqueue.messaging.row import Record, make_record
from wsqueue.websocket.frames import BadMessage

_MARK = "dead_in_ingest"
_PLAIN = (str, bytes, int, float, bool, type(None))


class ItemOrigin(NamedTuple):
    """The message that ``on_frame`` made an item from, and which of its items that was."""

    message: str | bytes
    index_in_message: int


class OpenedLetter(NamedTuple):
    holds: str
    content: Any
    index_in_message: int | None
    arrival: Arrival
    id_logged: bool


def make_letter(
    name: str,
    item: object,
    origin: ItemOrigin | None,
    key: str | None,
    arrival: Arrival,
    error: Exception,
    id_logged: bool = False,
) -> Record:
    """Keep the item if it can be had back exactly, else the message that it came from, else as much as can be kept."""
    mark: dict[str, Any] = {"name": name, "holds": "item"}
    if id_logged:
        mark["id_logged"] = True
    if isinstance(item, BadMessage):
        mark["holds"], item = "excerpt" if item.truncated else "message", item.data
    elif origin is not None and not _is_exact(item):
        mark.update(holds="message", index=origin.index_in_message)
        item = origin.message
    try:
        payload, is_bytes, mark["encoding"] = _encode(item)
    except Exception:
        payload, is_bytes, mark["encoding"], mark["holds"] = codec.from_bytes(_excerpt(item)), True, "value", "excerpt"
    metadata = codec.dumps({_MARK: mark, **arrival.fields})
    return make_record(payload, is_bytes, DEFAULT_TYPE, key, metadata, error=describe(error))


def open_letter(payload: str, is_bytes: bool, metadata: str) -> OpenedLetter:
    fields = codec.loads(metadata)
    mark = fields[_MARK]
    content: Any = base64.b64decode(payload) if is_bytes else payload
    if mark["encoding"] == "utf8":
        content = content.decode(errors="surrogatepass")
    elif mark["encoding"] == "value" and not is_bytes:
        content = codec.loads(payload)
    arrival = Arrival(fields["received_at"], fields["connection"])
    return OpenedLetter(mark["holds"], content, mark.get("index"), arrival, "id_logged" in mark)


def _is_exact(item: object) -> bool:
    """Whether a letter can give back an equal item of the same types."""
    with suppress(Exception):
        _encode(item)
        return _has_plain_types(item)
    return False


def _has_plain_types(value: Any) -> bool:
    if type(value) in (list, dict):
        return all(map(_has_plain_types, value.values() if type(value) is dict else value))
    return type(value) in _PLAIN


def _encode(item: object) -> tuple[str, bool, str]:
    """The payload, whether it is bytes, and its encoding."""
    if isinstance(item, (bytes, bytearray)):
        return codec.from_bytes(item), True, "value"
    if not isinstance(item, str):
        return codec.dumps(item), False, "value"
    try:
        payload = as_json(item)
    except ValueError:
        return codec.from_bytes(item.encode(errors="surrogatepass")), True, "utf8"
    return payload, False, "text" if payload is item else "value"


def _excerpt(item: object) -> bytes:
    if isinstance(item, (bytes, bytearray)):
        return bytes(item[: codec.MAX_BYTES])
    try:
        text = item if isinstance(item, str) else repr(item)
    except Exception:
        text = f"<{type(item).__name__}>"
    return text.encode(errors="backslashreplace")[: codec.MAX_BYTES]
