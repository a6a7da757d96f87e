"""``wsqueue ingest``: a feed into a queue or a stream, without writing a program."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Callable
from typing import Any, Literal
from urllib.parse import quote

import click

from wsqueue import Broker, Connection, Fatal, Ingest, Message, SerializationError, WebSocketSource
from wsqueue.cli import connect, fields, files, services, source_options
from wsqueue.cli.ingest_name import default_name
from wsqueue.core import checks
from wsqueue.ingest.converter import DEFAULT_TYPE
from wsqueue.messaging import codec
from wsqueue.messaging.message import check_key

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
@click.option("--heartbeat", metavar="TEXT", help="A frame to send at every --heartbeat-interval, or @FILE.")
@click.option("--heartbeat-interval", default=20.0, metavar="SECONDS")
@click.option("--idle-timeout", type=float, metavar="SECONDS", help="Reconnect after so long without a message.")
@source_options.declare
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
    URL may be @FILE.
    """
    connect.refuse_queue_with(stream)
    url, binary, options = files.url(url), options["binary"], source_options.arguments(**options)
    frames = [
        files.content(each).decode(errors="surrogateescape") if binary else files.text(each) for each in subscribe
    ]
    if position_field is None and any(_MARK in each for each in (url, *frames)):
        raise click.UsageError(f"{_MARK} needs --position-field.")
    if not id_fields and (options["rotate_after"] is not None or standby == "connected"):
        raise click.UsageError("--rotate-after and --standby connected need --id-field.")
    first = codec.parse(start, "the value of --start")

    def filled(template: str, spell: Callable[[Any], str]) -> str:
        if _MARK not in template:
            return template
        saved = broker.checkpoint(feed)
        return template.replace(_MARK, spell(first if saved is None else saved))

    def on_connect(ws: Connection) -> None:
        for frame in frames:
            text = filled(frame, _as_json)
            ws.send(text.encode(errors="surrogateescape") if binary else text)

    options["item_id"] = item_id = _IdFields(id_fields) if id_fields else None
    source = WebSocketSource(
        lambda: filled(url, _in_url), headers=files.headers(headers), on_connect=on_connect, **options
    )
    plain = checks.name("--type", type) == DEFAULT_TYPE and key_field is None and dedupe_field is None
    broker = connect.broker()
    target = queue if stream is None else connect.stream(broker, stream)
    prefix = queue if stream is None else f"stream:{stream}"
    # White space around a file's text, and its kind of line end, are no part of the feed's name.
    named = [
        re.sub(r"\r\n?", "\n", frame).strip() if given.startswith("@") else frame
        for given, frame in zip(subscribe, frames, strict=True)
    ]
    feed = name or default_name(broker, prefix, url, named, resumes=position_field is not None)
    transform = _Transform(type, key_field, dedupe_field)
    position = None if position_field is None else _PositionField(broker, feed, position_field)
    service = Ingest(
        broker,
        source,
        target,
        name=feed,
        transform=None if plain else transform,
        position=position,
        standby=standby,
    )
    services.serve(service, level=log_level)
    for watched in (transform, position, item_id):
        if watched is not None:
            watched.report()


class _Expectation:
    """Warns once if no frame has the field that an option names. Some frames, such as greetings and pongs, lack it."""

    def __init__(self, what: str):
        self._what = what
        self._settled = False  # it was found or reported
        self._misses = 0

    def note(self, found: bool) -> None:
        self._settled |= found
        self._misses += not found
        if self._misses == _FIELD_EXPECTED_WITHIN:
            self.report()

    def report(self) -> None:
        if self._misses and not self._settled:
            self._settled = True
            log.warning("none of the first %d frames has the %s", self._misses, self._what)


class _IdFields(_Expectation):
    """If no frame had them, every rotation would store its overlap twice."""

    def __init__(self, paths: tuple[str, ...]):
        super().__init__(f"--id-field {' and '.join(paths)}")
        self._paths = paths

    def __call__(self, frame: str | bytes) -> list[Any] | None:
        payload = _payload(frame)
        parts = [fields.pick(payload, path) for path in self._paths]
        self.note(None not in parts)
        if None in parts:
            return None
        if float in map(type, parts):  # its text, because a float would round it
            payload = json.loads(frame, parse_float=str)
            return [fields.pick(payload, path) for path in self._paths]
        return parts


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
            # The field has worked before, so the feed may only be idle.
            log.warning("%s, so the checkpoint has not moved", problem)
        return position

    def report(self) -> None:
        if not self._found and 0 < self._frames < _FIELD_EXPECTED_WITHIN:
            log.warning("none of the first %d frames has the --position-field %r", self._frames, self._field)


def _position(frame: str | bytes, field: str) -> Any:
    """A number with a fraction is kept as its text, because a float would round it."""
    position = fields.pick(_payload(frame), field)
    if isinstance(position, float):
        return {_DECIMAL: fields.pick(json.loads(frame, parse_float=str), field)}
    return position


def _as_json(position: Any) -> str:
    return str(position[_DECIMAL]) if isinstance(position, dict) and _DECIMAL in position else json.dumps(position)


def _in_url(position: Any) -> str:
    return quote(position if isinstance(position, str) else _as_json(position), safe="")


def _payload(frame: str | bytes) -> Any:
    """The JSON value in a text or binary frame, or None."""
    try:
        return codec.parse(frame if isinstance(frame, str) else frame.decode())
    except (SerializationError, UnicodeDecodeError):
        return None


class _Transform:
    """Feeds also send confirmations and pongs, so a frame without the fields is stored without them."""

    def __init__(self, type: str, key_field: str | None, dedupe_field: str | None):
        self._type = type
        self._key = _Field("--key-field", key_field)
        self._dedupe_id = _Field("--dedupe-field", dedupe_field)
        self._has_fields = key_field is not None or dedupe_field is not None

    def __call__(self, frame: str | bytes) -> Message:
        try:
            message = Message.from_json(self._type, frame) if isinstance(frame, str) else Message(self._type, frame)
        except SerializationError:
            message = Message(self._type, frame)
        if self._has_fields:
            payload = message.payload if isinstance(frame, str) else _payload(frame)
            message.key, message.dedupe_id = self._key.pick(payload), self._dedupe_id.pick(payload)
        return message

    def report(self) -> None:
        self._key.report()
        self._dedupe_id.report()


class _Field(_Expectation):
    """``--key-field`` or ``--dedupe-field``."""

    def __init__(self, option: str, path: str | None):
        super().__init__(f"{option} {path!r}")
        self._option = option
        self._path = path

    def pick(self, payload: Any) -> str | None:
        if self._path is None:
            return None
        self.note((value := fields.pick(payload, self._path)) is not None)
        return None if value is None else check_key(self._option, value)
