"""Streams and subscriptions that an application declares at import, before it knows its database."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from wsqueue.core.checks import Duration
from wsqueue.messaging import Broker, Stream


@dataclass(frozen=True)
class StreamDeclaration:
    """It is replaced at each change, so its identity says whether a database has had the latest."""

    retain: Duration | None = None
    max_bytes: float | None = None
    patterns: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # of each subscribing queue


class ApplicationBroker(Broker):
    """A broker that hands out no stream before the application's subscriptions to it exist."""

    declarations: Mapping[str, StreamDeclaration]

    def follow(self, declarations: Mapping[str, StreamDeclaration]) -> None:
        self.declarations = declarations
        self._applied: dict[str, tuple[StreamDeclaration, Stream]] = {}

    def stream(self, name: str, *, retain: Duration | None = None, max_bytes: float | None = None) -> Stream:
        stream = super().stream(name, retain=retain, max_bytes=max_bytes)
        if (declaration := self.declarations.get(name)) is None:
            return stream
        applied, declared = self._applied.get(name, (None, stream))
        if applied is not declaration:  # threads that get here together need no lock: each step is safe to repeat
            declared = super().stream(
                name,
                retain=retain if declaration.retain is None else declaration.retain,
                max_bytes=declaration.max_bytes,
            )
            declared.declare()
            for queue, patterns in declaration.patterns.items():
                declared.subscribe(queue, *patterns)
            self._applied[name] = declaration, declared
        return declared if retain is None and max_bytes is None else stream


class DeclaredStream(Stream):
    """Stands for the stream of its name in whichever database the calling code has."""

    def __init__(self, name: str, get_broker: Callable[[], Broker]):
        self.name = name
        self._get_broker = get_broker

    def __getattribute__(self, attribute: str) -> Any:
        if attribute == "name" or attribute.startswith("_"):
            return super().__getattribute__(attribute)
        return getattr(self._get_broker().stream(self.name), attribute)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DeclaredStream) and other.name == self.name

    def __hash__(self) -> int:
        return hash(self.name)
