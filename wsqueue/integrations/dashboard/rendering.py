"""Filling the templates. All text is escaped."""

from __future__ import annotations

import functools
import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urlencode

import jinja2
import msgspec
from werkzeug.wrappers import Request, Response

from wsqueue.messaging import Broker
from wsqueue.messaging.admin.search import KEPT, STATES
from wsqueue.monitoring import formatting, health

_LONGEST_INDENTED = 20_000  # indenting deeply nested JSON multiplies its size


@dataclass(frozen=True)
class View:
    """What every page of one request has in common."""

    broker: Broker
    request: Request
    actions: bool

    def render(self, template: str, status: int | None = None, **values: Any) -> Response:
        where = f"{self.broker.database.dsn}, schema {self.broker.database.schema}"
        values |= {"url": self.url, "args": self.request.args, "actions": self.actions, "where": where}
        return Response(_environment().get_template(f"{template}.html").render(values), status, mimetype="text/html")

    def url(self, path: str = "", **arguments: object) -> str:
        query = urlencode({name: value for name, value in arguments.items() if value not in (None, "")})
        return f"{quote(self.request.script_root)}/{path}{'?' * bool(query)}{query}"


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(duration=formatting.duration, counted=formatting.counted, moment=formatting.moment)
    environment.filters.update(
        size=formatting.size, retention=formatting.retention, number="{:,}".format, indented=_indented
    )
    environment.filters.update(limit=lambda quota: formatting.limit_text(vars(quota)), json=_json)
    environment.filters.update(feed_state=health.feed_state, standbys=health.standbys)
    environment.globals.update(dom_id=_dom_id, states=(*STATES, KEPT))
    return environment


def _dom_id(*parts: object) -> str:
    """An element's id, by which a refresh knows it again, so that focus never passes to another message's button."""
    return "e" + hashlib.blake2s(ascii(parts).encode(), digest_size=8).hexdigest()


def _json(value: object) -> str:
    return _indented(json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode())


def _indented(raw: str | bytes) -> str:
    """A payload for reading. Only white space changes, so numbers stay as they were written."""
    if isinstance(raw, bytes):
        return repr(raw)
    with suppress(msgspec.DecodeError, RecursionError):
        if len(raw) <= _LONGEST_INDENTED:
            return msgspec.json.format(raw)
    return raw
