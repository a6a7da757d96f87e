"""A message on its way in, in a handler, and at rest."""

from __future__ import annotations

import builtins
import functools
import traceback
from collections.abc import Callable
from datetime import datetime, timezone
from operator import attrgetter
from typing import Any, ClassVar, TypeVar
from uuid import UUID

import msgspec

from wsqueue.core import checks
from wsqueue.errors import SerializationError
from wsqueue.messaging import codec, models
from wsqueue.messaging.row import (
    ATTEMPTS,
    DEDUPE_ID,
    DUE,
    ERROR,
    ERRORS,
    FINISHED_AT,
    ID,
    IS_BYTES,
    KEY,
    METADATA,
    PAYLOAD,
    PRIORITY,
    PUBLISHED_AT,
    QUEUED_AT,
    RESULT,
    SCHEMA_VERSION,
    STATE,
    TENANT,
    TYPE,
    Record,
)
from wsqueue.postgres.connections import Row

MAX_KEY = 512
MAX_ERROR = 16_000
_INT32, _INT64 = 2**31, 2**63

T = TypeVar("T")
Key = str | int | UUID

_UNDECODED: Any = object()
_COMPARED = ("type", "payload", "schema_version", "metadata", "key", "priority", "dedupe_id", "tenant")
_FIRST_VERSION, _NORMAL_PRIORITY = 1, 0
_check_type = functools.lru_cache(maxsize=256)(functools.partial(checks.name, "type"))


def check_key(argument: str, value: object) -> str:
    if type(value) is str and value.isascii() and 0 < len(value) <= MAX_KEY and "\0" not in value:
        return value
    if type(value) is int and -_INT64 <= value < _INT64:
        return str(value)
    if isinstance(value, bool) or not isinstance(value, (str, int, UUID)):
        raise TypeError(f"{argument} must be a str, an int or a UUID, not {type(value).__name__}")
    text = checks.plain(value) if isinstance(value, str) else str(int(value) if isinstance(value, int) else value)
    if not 0 < len(text) <= MAX_KEY:
        raise ValueError(f"{argument} must have 1 to {MAX_KEY} characters, not {len(text)}")
    if "\0" in text or codec.size(text) is None:
        raise SerializationError(f"{argument} holds a NUL or a lone surrogate, which PostgreSQL cannot store")
    return text


def describe(error: BaseException) -> str:
    """What is kept of an error: its type and text on the first line, then the traceback, all of it storable."""
    report = traceback.TracebackException.from_exception(error)
    summary = next((line for line in report.format_exception_only() if not line.startswith(" ")), "")
    text = summary.partition("\n")[0][:300] + "\n\n" + "".join(report.format())
    if len(text) > MAX_ERROR:
        text = f"{text[: MAX_ERROR // 2]}\n[...]\n{text[-MAX_ERROR // 2 :]}"
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")


class _Unparsed:
    """Stands for a payload that is still only JSON text. Unlike an instance, a class survives copying and pickling."""


def _checked_field(name: str, check: Callable[[str, Any], object]) -> Any:
    """A field that is checked whenever it is set. The paths that every message takes use its slot directly."""

    def store(message: Message, value: object) -> None:
        setattr(message, "_" + name, check(name, value))

    return property(attrgetter("_" + name), store, doc="")


def _optional_key(name: str, value: object) -> str | None:
    return None if value is None else check_key(name, value)


def _metadata(name: str, value: object) -> object:
    return {} if value is None else checks.instance(name, value, dict)


class Message:
    """Something to publish.

    :param type: a dot-separated name, which routers match.
    :param payload: any JSON value, ``bytes``, or a dataclass, ``msgspec.Struct`` or pydantic model.
    :param schema_version: the version of the payload's shape, for handlers to tell old from new.
    :param metadata: a dict of JSON values that travels beside the payload.
    :param key: messages with the same key are handled one at a time, in order. It is stored as text.
    :param priority: a lower number goes first.
    :param dedupe_id: a message is not stored if its queue has lately seen this id. It is stored as text.
    :param tenant: within a priority, the tenants of a queue take turns. It is stored as text.
    """

    __slots__ = (
        "_dedupe_id",
        "_key",
        "_metadata",
        "_payload",
        "_priority",
        "_schema_version",
        "_tenant",
        "_type",
        "json_text",
    )

    type = _checked_field("type", checks.name)
    schema_version = _checked_field("schema_version", functools.partial(checks.integer, least=0, most=_INT32 - 1))
    metadata = _checked_field("metadata", _metadata)
    key = _checked_field("key", _optional_key)
    priority = _checked_field("priority", functools.partial(checks.integer, least=-_INT32, most=_INT32 - 1))
    dedupe_id = _checked_field("dedupe_id", _optional_key)
    tenant = _checked_field("tenant", _optional_key)

    def __init__(
        self,
        type: str,
        payload: Any,
        *,
        schema_version: int = 1,
        metadata: dict[str, Any] | None = None,
        key: Key | None = None,
        priority: int = 0,
        dedupe_id: Key | None = None,
        tenant: Key | None = None,
    ):
        # A million of these are made at a time, so what is known to pass is not checked again.
        self._type = _check_type(type) if isinstance(type, str) else checks.name("type", type)
        self._payload = payload
        self._schema_version = schema_version
        self._metadata = {} if metadata is None else checks.instance("metadata", metadata, dict)
        self._key = None if key is None else check_key("key", key)
        self._priority = priority
        self._dedupe_id = None if dedupe_id is None else check_key("dedupe_id", dedupe_id)
        self._tenant = None if tenant is None else check_key("tenant", tenant)
        self.json_text: str | None = None
        if schema_version is not _FIRST_VERSION:
            self.schema_version = schema_version
        if priority is not _NORMAL_PRIORITY:
            self.priority = priority

    @classmethod
    def from_json(
        cls,
        type: str,
        text: str,
        *,
        schema_version: int = 1,
        metadata: dict[str, Any] | None = None,
        key: Key | None = None,
        priority: int = 0,
        dedupe_id: Key | None = None,
        tenant: Key | None = None,
    ) -> Message:
        """A message whose payload is stored as exactly this JSON text. If you edit the payload, the edit is stored."""
        codec.check_json(checks.instance("text", text, str))
        message = cls(
            type,
            _Unparsed,
            schema_version=schema_version,
            metadata=metadata,
            key=key,
            priority=priority,
            dedupe_id=dedupe_id,
            tenant=tenant,
        )
        message.json_text = text
        return message

    @property
    def payload(self) -> Any:
        """Any JSON value, or ``bytes``."""
        if self._payload is _Unparsed and self.json_text is not None:
            self._payload = codec.loads(self.json_text)
        return self._payload

    @payload.setter
    def payload(self, value: Any) -> None:
        self._payload = value

    def as_record(self, dumps: Callable[[Any], str], key: str | None = None, metadata: str | None = None) -> Record:
        """Raises ``SerializationError`` if it cannot be stored. ``key`` and ``metadata`` replace its own.

        :meta private:
        """
        if metadata is None and self._metadata:
            metadata = codec.dumps(self._metadata, "the metadata")
        payload, text, is_bytes = self._payload, self.json_text, False
        if text is None or not (payload is _Unparsed or codec.is_value_of(text, payload)):
            if type(payload) is dict:
                text = dumps(payload)
            else:
                text, is_bytes = codec.encode(payload, dumps)
        return (
            text, is_bytes, self._type, key or self._key, metadata,
            self._dedupe_id, self._priority, self._schema_version, None, self._tenant,
        )  # fmt: skip

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Message):
            return NotImplemented
        return all(getattr(self, name) == getattr(other, name) for name in _COMPARED)

    def __repr__(self) -> str:
        return f"<Message {self.type}>"


def _column(index: int, doc: str) -> Any:
    return property(lambda self: self._row[index], doc=doc)


class BaseMessage(msgspec.Struct, eq=False):  # a Struct is made several times faster than a plain object
    """A message that was read from the database. Its payload is decoded when it is first asked for."""

    _row: Row
    queue: str
    _loads: Callable[[str], Any]
    _source: Any = None  # of a Delivery: its ``conn_of(call)`` gives the connection
    _call: object = None
    _payload: Any = _UNDECODED

    id: ClassVar[int] = _column(ID, "The id that ``publish`` returned.")
    type: ClassVar[str] = _column(TYPE, "The dot-separated type.")
    key: ClassVar[str | None] = _column(KEY, "The key, as text.")
    priority: ClassVar[int] = _column(PRIORITY, "A lower number goes first.")
    schema_version: ClassVar[int] = _column(SCHEMA_VERSION, "The version of the payload's shape.")
    dedupe_id: ClassVar[str | None] = _column(DEDUPE_ID, "The dedupe id, as text.")
    tenant: ClassVar[str | None] = _column(TENANT, "The tenant, as text.")

    @property
    def published_at(self) -> datetime:
        """When it was published, by the database's clock. A retry or a rewind does not change that."""
        return datetime.fromtimestamp(self._row[PUBLISHED_AT], timezone.utc)

    @property
    def raw(self) -> str | bytes:
        """The JSON text as it was stored, or the payload's bytes."""
        text: str = self._row[PAYLOAD]
        return codec.to_bytes(text) if self._row[IS_BYTES] else text

    @property
    def payload(self) -> Any:
        """The value that was published."""
        if (payload := self._payload) is _UNDECODED:
            row = self._row
            payload = self._payload = self.raw if row[IS_BYTES] else self._loads(row[PAYLOAD])
        return payload

    def parse(self, kind: builtins.type[T]) -> T:
        """The payload as a dataclass, ``msgspec.Struct`` or pydantic model, or a type such as ``list[Order]``.

        Raises :class:`SerializationError` if it does not fit.
        """
        stored_as_json = self._loads is codec.loads or self._row[IS_BYTES]
        parsed: T = models.parse(kind, self.raw) if stored_as_json else models.convert(kind, self.payload)
        return parsed

    @property
    def metadata(self) -> dict[str, Any]:
        """The metadata, or an empty dict."""
        metadata: dict[str, Any] = codec.loads(self._row[METADATA] or "{}")
        return metadata

    def as_record(self) -> Record:
        """For publishing it again.

        :meta private:
        """
        row = self._row
        return (*row[:METADATA], row[METADATA] or None, *row[DEDUPE_ID:ERROR], None, row[TENANT])

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id} {self.type} in {self.queue}>"


class Delivery(BaseMessage):
    """A message as its handler gets it."""

    @property
    def attempt(self) -> int:
        """1 at first, and one more after each failure."""
        failed: int = self._row[ATTEMPTS]
        return failed + 1

    @property
    def conn(self) -> Any:
        """A connection whose writes commit together with the message's removal. Asking for it opens a transaction."""
        return self._source.conn_of(self._call)


class StoredMessage(BaseMessage):
    """A message at rest, in a queue or a stream. For one of a stream, ``queue`` is the stream's name."""

    attempts: ClassVar[int] = _column(ATTEMPTS, "How many attempts have failed.")
    state: ClassVar[str] = _column(
        STATE, "``ready``, ``running``, ``delayed``, ``retry``, ``dead``, ``handled``, or in a stream ``kept``."
    )
    error: ClassVar[str | None] = _column(ERROR, "The latest failure: a one-line summary, and then the traceback.")
    due: ClassVar[datetime | None] = _column(DUE, "When it is due if it is delayed or to be retried, or when it died.")

    finished_at: ClassVar[datetime | None] = _column(FINISHED_AT, "When it was acknowledged, if it is ``handled``.")

    @property
    def errors(self) -> list[str]:
        """The first line of the error of each failed attempt, oldest first. At most the latest 100 are kept."""
        return list(self._row[ERRORS] or ())

    @property
    def result(self) -> Any:
        """The JSON value that the handler returned, if it is ``handled``."""
        return codec.loads(self._row[RESULT] or "null")

    @property
    def queued_at(self) -> datetime:
        """When it joined its line."""
        queued_at: datetime | None = self._row[QUEUED_AT]
        return queued_at or self.published_at


class Preview(StoredMessage):
    """A stored message whose payload may be cut short."""

    def as_record(self) -> Record:
        raise ValueError("a message that was read with preview= cannot be published: its payload may be cut short")


Publishable = Message | BaseMessage
