"""Tracing with OpenTelemetry's SDK, and the manual's recipe with Sentry's. Both report to memory."""

import json
import re

import pytest
from opentelemetry import baggage, context
from opentelemetry.instrumentation.flask import FlaskInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

from tests.integrations.test_flask import make, uri  # noqa: F401
from tests.support import eventually
from tests.support.docs import EXAMPLES
from wsqueue import Message, Retry
from wsqueue.integrations.opentelemetry import Tracing
from wsqueue.testing import deliver


class Traces:
    def __init__(self):
        self.provider, self._exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
        self.provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.middleware = [Tracing(self.provider)]
        self.span = self.provider.get_tracer("test").start_as_current_span

    def named(self, name):
        return [span for span in self._exporter.get_finished_spans() if span.name == name]


@pytest.fixture
def traces():
    return Traces()


def test_one_trace_leads_from_a_flask_request_through_a_retry(make, uri, traces):  # noqa: F811
    shop = make(uri, WSQUEUE_MIDDLEWARE=traces.middleware)
    FlaskInstrumentor().instrument_app(shop.app, tracer_provider=traces.provider)

    @shop.app.post("/orders")
    def order():
        number = shop.queues.publish("Order.Placed", 1, queue="orders")
        shop.db.session.commit()
        return str(number)

    @shop.queues.handler("orders", backoff=0)
    def handle(message):
        with traces.span("work"):
            shop.db.session.add(shop.Note(text=None if message.attempt == 1 else "done"))  # fails at the flush
        if message.attempt == 2:
            shop.queues.publish("Mail", 1, queue="mail")

    number = shop.app.test_client().post("/orders").text
    shop.queues.services(shop.app)[0].start()
    eventually(shop.notes)
    [request], [create], [mail] = map(traces.named, ("POST /orders", "create orders", "create mail"))
    failed, succeeded = attempts = traces.named("process orders")
    assert (create.kind, create.parent.span_id) == (SpanKind.PRODUCER, request.context.span_id)
    for attempt, (span, work) in enumerate(zip(attempts, traces.named("work"), strict=True), 1):
        assert (span.kind, span.context.trace_id) == (SpanKind.CONSUMER, request.context.trace_id)
        assert span.parent.span_id == span.links[0].context.span_id == create.context.span_id
        assert work.parent.span_id == span.context.span_id
        assert {name: value for name, value in span.attributes.items() if name != "error.type"} == {
            "messaging.system": "wsqueue",
            "messaging.operation.name": "process",
            "messaging.operation.type": "process",
            "messaging.destination.name": "orders",
            "messaging.message.id": number,
            "messaging.wsqueue.message.type": "Order.Placed",
            "messaging.wsqueue.message.attempt": attempt,
        }
    assert (failed.status.status_code, succeeded.status.status_code) == (StatusCode.ERROR, StatusCode.UNSET)
    assert failed.attributes["error.type"] == "sqlalchemy.exc.IntegrityError"
    assert [event.name for event in failed.events] == ["exception"]
    assert mail.parent.span_id == succeeded.context.span_id


def test_a_batch_is_linked_to_each_of_its_messages(traces):
    deliver(len, Message("t", 1), Message("t", 2), batch=True, middleware=traces.middleware)
    [span] = traces.named("process default")
    assert (span.parent, span.attributes["messaging.batch.message_count"]) == (None, 2)
    assert [(link.context.span_id, link.attributes["messaging.message.id"]) for link in span.links] == [
        (create.context.span_id, str(number)) for number, create in enumerate(traces.named("create default"), 1)
    ]


def test_baggage_travels_and_a_retry_is_no_error(traces):
    def handle(message):
        raise Retry(int(baggage.get_baggage("wait")))

    token, sent = context.attach(baggage.set_baggage("wait", "7")), []
    deliver(sent.append, Message("t", 1), middleware=traces.middleware)
    context.detach(token)
    with pytest.raises(Retry, match="7"):
        deliver(handle, Message("t", 1, metadata=sent[0].metadata), middleware=traces.middleware)
    [create], [_, span] = traces.named("create default"), traces.named("process default")
    assert span.parent.span_id == create.context.span_id
    assert (span.status.status_code, span.attributes["messaging.wsqueue.postponed"]) == (StatusCode.UNSET, "Retry")


@pytest.mark.parametrize("metadata", [{}, {"traceparent": 7, "baggage": [{}]}, {"traceparent": "nonsense"}])
def test_a_message_without_a_usable_context_starts_a_trace(traces, metadata):
    got = []
    deliver(got.append, Message("t", 1, metadata=metadata))
    with traces.middleware[0].handling(got):
        pass
    [span] = traces.named("process default")
    assert (span.parent, span.links) == (None, ())


SENTRY = """
import json, logging, sys, time
from sentry_sdk.integrations.logging import ignore_logger
from sentry_sdk.transport import Transport
from wsqueue import Broker, Consumer

class Printing(Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            for value in event["exception"]["values"]:
                del value["stacktrace"]  # it quotes this program
            sys.stdout.write(json.dumps(event, default=str) + "\\n")

sentry_sdk.init(transport=Printing())
ignore_logger("wsqueue.messaging.consumer.outcomes")

def handle(message):
    tenant = message.payload
    sentry_sdk.set_user({"id": tenant})
    sentry_sdk.set_tag(f"only-{tenant}", 1)
    sentry_sdk.get_current_scope().set_extra(f"only-{tenant}", 1)
    sentry_sdk.add_breadcrumb(message=f"working for {tenant}")
    time.sleep(0.001)
    if tenant == "tenant-0":
        raise Retry(3600)
    raise ValueError(tenant)

broker = Broker(sys.argv[1], schema=sys.argv[2], middleware=[Sentry()])
for n in range(20):
    broker.publish("t", f"tenant-{n}", tenant=f"tenant-{n}")
with Consumer(broker, "default", handle, concurrency=3, max_attempts=2, backoff=0) as consumer:
    while consumer.stats()["dead"] < 19:
        time.sleep(0.01)
"""


def test_in_the_sentry_recipe_one_tenants_scope_never_reaches_anothers_error(spawn, dsn, schema):
    program = (EXAMPLES / "middleware_sentry.py").read_text() + SENTRY
    reported = []
    for line in spawn(program, dsn, schema, env={"SENTRY_DSN": ""}).finish(60):
        event = json.loads(line)
        reported.append(tenant := event["tags"]["tenant"])
        assert event["user"]["id"] == event["exception"]["values"][-1]["value"] == tenant
        assert f"working for {tenant}" in line
        assert set(re.findall(r"tenant-\d+", line)) == {tenant}
    assert sorted(reported) == sorted([f"tenant-{n}" for n in range(1, 20)] * 2)
