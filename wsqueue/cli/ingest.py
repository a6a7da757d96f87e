"""``wsqueue ingest``: a feed into a queue or a stream, without writing a program."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

import click

from wsqueue import Broker, Connection, Fatal, Ingest, Message, SerializationError, WebSocketSource
from wsqueue.cli import connect, fields, services
from wsqueue.cli.ingest_name import default_name
from wsqueue.core import checks
from wsqueue.ingest.converter import DEFAULT_TYPE
from wsqueue.messaging import codec
from wsqueue.messaging.message import check_key
from wsqueue.websocket import address

log = logging.getLogger(__name__)

_DECIMAL = "decimal"
_MARK = "{checkpoint}"
# If none of this many frames has --position-field, it is probably misspelt.
_FIELD_EXPECTED_WITHIN = 1000


@click.command(context_settings={"show_default": True})
@click.argument("url")
@click.option("-q", "--queue", default="default", metavar="NAME", help="The queue.")
@click.option("--stream", metavar="NAME", help="A stream, instead of a queue.")
@click.option("--name", metavar="NAME", help="Of all ingests with one name, one writes.  [default: from the feed]")
@click.option(
    "-H", "--header", "headers", multiple=True, metavar="'NAME: VALUE'", help="Or @FILE, with one on each line."
)
@click.option("-s", "--subscribe", multiple=True, metavar="TEXT", help="A frame to send after connecting, or @FILE.")
@click.option("--heartbeat", metavar="TEXT", help="A frame to send at every --heartbeat-interval.")
@click.option("--heartbeat-interval", default=20.0, metavar="SECONDS")
@click.option("--idle-timeout", type=float, metavar="SECONDS", help="Reconnect after so long without a message.")
@click.option("--type", default=DEFAULT_TYPE, metavar="TYPE", help="The messages' type.")
@click.option("--key-field", metavar="PATH", help="The field of a frame that is its key, as in data.symbol.")
@click.option("--dedupe-field", metavar="PATH", help="The field by which a repeated frame is recognised.")
@click.option("--position-field", metavar="PATH", help="The field that is the feed's cursor.")
@click.option("--start", default="0", metavar="JSON", help="The checkpoint until there is one.")
@click.option(
    "--id-field",
    "id_fields",
    multiple=True,
    metavar="PATH",
    help="The field that names an event. Repeat it for several.",
)
@click.option("--rotate-after", type=float, metavar="SECONDS", help="Replace a connection of this age, without a gap.")
@click.option(
    "--standby", type=click.Choice(["idle", "connected"]), default="idle", help="Whether a standby reads the feed too."
)
@services.log_level
def ingest(
    url: str,
    queue: str,
    stream: str | None,
    name: str | None,
    headers: tuple[str, ...],
    subscribe: tuple[str, ...],
    type: str,
    key_field: str | None,
    dedupe_field: str | None,
    position_field: str | None,
    start: str,
    id_fields: tuple[str, ...],
    standby: Literal["idle", "connected"],
    log_level: str,
    **options: Any,
) -> None:
    """Store a WebSocket feed in a queue or a stream until SIGINT or SIGTERM.

    With --position-field, {checkpoint} in URL and in the frames of --subscribe stands for the last position stored.
    """
    connect.refuse_queue_with(stream)
    frames = [_text(each) for each in subscribe]
    if position_field is None and any(_MARK in each for each in (url, *frames)):
        raise click.UsageError(f"{_MARK} needs --position-field.")
    if not id_fields and (options["rotate_after"] is not None or standby == "connected"):
        raise click.UsageError("--rotate-after and --standby connected need --id-field.")
    address.parse_url(url)
    first = codec.parse(start, "the value of --start")

    def filled(template: str, spell: Callable[[Any], str]) -> str:
        if _MARK not in template:
            return template
        saved = broker.checkpoint(feed)
        return template.replace(_MARK, spell(first if saved is None else saved))

    def on_connect(ws: Connection) -> None:
        for frame in frames:
            ws.send(filled(frame, _as_json))

    options["item_id"] = _IdFields(id_fields) if id_fields else None
    source = WebSocketSource(lambda: filled(url, _in_url), headers=_headers(headers), on_connect=on_connect, **options)
    plain = checks.name("--type", type) == DEFAULT_TYPE and key_field is None and dedupe_field is None
    broker = connect.broker()
    target = queue if stream is None else connect.stream(broker, stream)
    prefix = queue if stream is None else f"stream:{stream}"
    feed = name or default_name(broker, prefix, url, frames, resumes=position_field is not None)
    service = Ingest(
        broker,
        source,
        target,
        name=feed,
        transform=None if plain else lambda frame: _message(type, frame, key_field, dedupe_field),
        position=None if position_field is None else _PositionField(broker, feed, position_field),
        standby=standby,
    )
    services.serve(service, level=log_level)


def _text(argument: str) -> str:
    """The argument, or the text of the file that it names. Other users can read a process's arguments."""
    return Path(argument[1:]).read_text(encoding="utf-8-sig").strip() if argument.startswith("@") else argument


def _headers(arguments: tuple[str, ...]) -> list[tuple[str, str]]:
    lines = [line.partition(":") for argument in arguments for line in _text(argument).splitlines() if line.strip()]
    if not all(colon and len(name.split()) == 1 for name, colon, _ in lines):
        raise click.UsageError("Write each header as 'Name: value'.")  # without quoting it, for it may be a secret
    return [(name.strip(), value.strip()) for name, _, value in lines]


class _IdFields:
    """Greetings and pongs lack the fields. But if no frame has them, every rotation would store its overlap twice."""

    def __init__(self, paths: tuple[str, ...]):
        self._paths = paths
        self._found = False
        self._frames = 0

    def __call__(self, frame: str | bytes) -> list[Any] | None:
        payload = _message(DEFAULT_TYPE, frame).payload
        parts = [fields.pick(payload, path) for path in self._paths]
        if None not in parts:
            self._found = True
            if float in map(type, parts):  # its text, because a float would round it
                payload = json.loads(frame, parse_float=str)
                return [fields.pick(payload, path) for path in self._paths]
            return parts
        self._frames += 1
        if not self._found and self._frames == _FIELD_EXPECTED_WITHIN:
            log.warning("none of the first %d frames has the --id-field %s", self._frames, " and ".join(self._paths))
        return None


class _PositionField:
    """Greetings and pongs lack the field. But if no frame has it, every reconnect would store the whole feed again."""

    def __init__(self, broker: Broker, feed: str, field: str):
        self._broker = broker
        self._feed = feed
        self._field = field
        self._found = False
        self._frames = 0

    def __call__(self, frame: str | bytes) -> Any:
        position = _position(frame, self._field)
        self._found = self._found or position is not None
        self._frames += 1
        if not self._found and self._frames == _FIELD_EXPECTED_WITHIN:
            problem = f"none of the first {self._frames} frames has the --position-field {self._field!r}"
            if self._broker.checkpoint(self._feed) is None:
                raise Fatal(problem)
            log.warning(
                "%s, so the checkpoint has not moved", problem
            )  # the field has worked, and the feed may be idle
        return position


def _position(frame: str | bytes, field: str) -> Any:
    """A number with a fraction is kept as its text, because a float would round it."""
    position = fields.pick(_message(DEFAULT_TYPE, frame).payload, field)
    if isinstance(position, float):
        return {_DECIMAL: fields.pick(json.loads(frame, parse_float=str), field)}
    return position


def _as_json(position: Any) -> str:
    return str(position[_DECIMAL]) if isinstance(position, dict) and _DECIMAL in position else json.dumps(position)


def _in_url(position: Any) -> str:
    return quote(position if isinstance(position, str) else _as_json(position), safe="")


def _message(type: str, frame: str | bytes, key_field: str | None = None, dedupe_field: str | None = None) -> Message:
    """Feeds also send confirmations and pongs, so a frame without the fields is stored without them."""
    try:
        message = Message.from_json(type, frame) if isinstance(frame, str) else Message(type, frame)
    except SerializationError:
        return Message(type, frame)
    if (key := fields.pick(message.payload, key_field)) is not None:
        message.key = check_key("--key-field", key)
    if (dedupe_id := fields.pick(message.payload, dedupe_field)) is not None:
        message.dedupe_id = check_key("--dedupe-field", dedupe_id)
    return message
