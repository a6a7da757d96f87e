"""Tracing with OpenTelemetry, by its semantic conventions for messaging."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from opentelemetry import context, propagate, trace
from opentelemetry.propagators.textmap import TextMapPropagator
from opentelemetry.trace import Link, SpanKind, StatusCode

from wsqueue.errors import Retry, Throttled
from wsqueue.messaging import Delivery, Middleware, OutgoingMessage
from wsqueue.version import VERSION

__all__ = ["Tracing"]


class Tracing(Middleware):
    """A middleware that carries the publisher's trace and baggage, in the metadata, to each call of a handler.

    :param tracer_provider: the global one by default.
    :param propagator: the global one by default, which writes W3C's ``traceparent``, ``tracestate`` and ``baggage``.
    """

    def __init__(
        self, tracer_provider: trace.TracerProvider | None = None, *, propagator: TextMapPropagator | None = None
    ):
        self._tracer = trace.get_tracer("wsqueue", VERSION, tracer_provider)
        self._propagator = propagator

    def publishing(self, message: OutgoingMessage) -> None:
        if _span_in(self._extract(message.metadata)).is_valid:
            return  # the conventions leave a message the context that its publisher gave it
        attributes = {**_attributes("create", message.queue), "messaging.wsqueue.message.type": message.type}
        with self._tracer.start_as_current_span(
            f"create {message.queue}", kind=SpanKind.PRODUCER, attributes=attributes
        ):
            (self._propagator or propagate.get_global_textmap()).inject(message.metadata)

    @contextmanager
    def handling(self, messages: list[Delivery]) -> Iterator[None]:
        first, origins = messages[0], [self._extract(message.metadata) for message in messages]
        attributes = _attributes("process", first.queue)
        links = [
            Link(span, _message_attributes(message))
            for message, span in zip(messages, map(_span_in, origins), strict=True)
            if span.is_valid
        ]
        if len(messages) == 1:
            attributes |= _message_attributes(first)
        else:
            attributes["messaging.batch.message_count"] = len(messages)
        # A span has one parent, so that of a batch is only linked to its messages.
        token = context.attach(origins[0] if len(messages) == 1 and links else context.get_current())
        try:
            with self._tracer.start_as_current_span(
                f"process {first.queue}",
                kind=SpanKind.CONSUMER,
                attributes=attributes,
                links=links,
                record_exception=False,
                set_status_on_exception=False,
            ) as span:
                try:
                    yield
                except BaseException as error:
                    _record(span, error)
                    raise
        finally:
            context.detach(token)

    def _extract(self, metadata: Mapping[str, Any]) -> context.Context:
        carrier = {name: value for name, value in metadata.items() if isinstance(value, str)}
        if not carrier:
            return context.Context()
        return (self._propagator or propagate.get_global_textmap()).extract(carrier, context.Context())


def _span_in(origin: context.Context) -> trace.SpanContext:
    return trace.get_current_span(origin).get_span_context()


def _attributes(operation: str, queue: str) -> dict[str, str | int]:
    return {
        "messaging.system": "wsqueue",
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": queue,
    }


def _message_attributes(message: Delivery) -> dict[str, str | int]:
    return {
        "messaging.message.id": str(message.id),
        "messaging.wsqueue.message.type": message.type,
        "messaging.wsqueue.message.attempt": message.attempt,
    }


def _record(span: trace.Span, error: BaseException) -> None:
    kind = type(error)
    if isinstance(error, (Retry, Throttled)):
        span.set_attribute("messaging.wsqueue.postponed", kind.__name__)
        return
    span.set_attribute("error.type", f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins."))
    span.set_status(StatusCode.ERROR, f"{kind.__name__}: {error}")
    span.record_exception(error)
