import copy
import json
import pickle
import sys
import uuid
from collections import OrderedDict
from decimal import Decimal
from http import HTTPStatus

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from tests.messaging.conftest import drain, payloads
from wsqueue import Broker, Message, SerializationError
from wsqueue.messaging.codec import MAX_BYTES, MAX_DEPTH, Codec, _depth, dumps
from wsqueue.messaging.encoder import Encoder
from wsqueue.messaging.row import size_of

TEXT = st.text(st.characters(max_codepoint=0xDBFF, exclude_categories=()) | st.sampled_from("\"\\[{\0\x1e%'😀"))
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXT, inner, max_size=4),
    max_leaves=10,
)
KEYS = st.none() | st.text(st.characters(min_codepoint=1, exclude_categories=["Cs"]), min_size=1, max_size=9)
MESSAGES = st.builds(
    Message,
    st.sampled_from(["a", "wsqueue.b", "it's 100%s"]),
    JSON | st.binary(),
    key=KEYS,
    schema_version=st.integers(0, 2),
    metadata=st.none() | st.dictionaries(TEXT, JSON, max_size=2),
)


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(st.lists(MESSAGES, max_size=5))
@example([Message("a", b"")])
@example([Message("a", 1), Message("a", 2, metadata={"\x1e": "\x1e"}), Message("a", 3)])
@example([Message("a", b""), Message("a", b""), Message("a", "")])
@example([Message("a", "\ud800\0"), Message("a", 2**200), Message("a", -0.0)])
def test_whatever_is_published_comes_back_equal(broker, messages):
    assert broker.publish_many(messages) == len(messages)
    fields = ["type", "payload", "key", "schema_version", "metadata"]
    assert [[repr(getattr(m, f)) for f in fields] for m in drain(broker)] == [
        [repr(getattr(m, f)) for f in fields] for m in messages
    ]


@given(JSON)
def test_depth_is_measured_without_parsing(value):
    def depth(value):
        if not isinstance(value, (list, dict)):
            return 0
        return 1 + max(map(depth, value.values() if isinstance(value, dict) else value), default=0)

    assert _depth(json.dumps(value)) == depth(value)


class FirstValues(dict):
    """Like a web framework's form, which shows one value of each key and holds more."""

    def items(self):
        return [(key, values[0]) for key, values in super().items()]


ODDITIES = st.sampled_from([(1,), {1: 2}, {None: 2}, FirstValues(a=[1, 2]), OrderedDict(a=1), HTTPStatus.OK])


@given(st.recursive(JSON | ODDITIES, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=4))
def test_a_value_is_refused_exactly_when_it_would_not_come_back_equal(value):
    if json.loads(json.dumps(value)) == value:
        assert json.loads(dumps(value)) == value
    else:
        with pytest.raises(SerializationError, match="come back equal"):
            dumps(value)


def test_a_dict_that_another_thread_changes_meanwhile_raises_nothing_foreign():
    value = {"a": [], "b": 2}

    def meddle(frame, event, arg):  # a thread may take over at any call
        value[str(len(value))] = 0

    sys.setprofile(meddle)
    try:
        text = dumps(value)
    finally:
        sys.setprofile(None)
    assert json.loads(text).items() <= value.items()


def test_json_text_is_stored_untouched(broker):
    text = ' {"price": 0.00100000,\r\n "b":"\\u0000\\ud800", "a": 1E400, "a": 2} '
    broker.publish_many([Message.from_json("t", text)])
    [delivery] = drain(broker)
    assert delivery.raw == text
    assert delivery.payload["price"] == 0.001


EXACT = '{"n": 1, "list": [0.00, null]}'


@pytest.mark.parametrize(
    "edit",
    [
        lambda message: setattr(message, "payload", None),
        lambda message: setattr(message, "payload", b"bytes"),
        lambda message: message.payload.update(more=2),
        lambda message: message.payload.update(n=True),
        lambda message: message.payload.update(n=1.0),
        lambda message: message.payload.update(n=message.payload.pop("n")),
        lambda message: message.payload.update(list=[-0.0, None]),
        lambda message: message.payload["list"].append("\ud800"),
    ],
)
def test_an_edit_to_the_payload_of_json_text_is_stored(broker, edit):
    message = Message.from_json("t", EXACT)
    edit(message)
    broker.publish_many([message])
    assert repr(payloads(drain(broker))) == repr([message.payload]) != repr([json.loads(EXACT)])


@pytest.mark.parametrize("edit", [{"list": (0.0, None)}, {"list": [0.0, float("nan")]}, {"n": Decimal(1)}])
def test_an_edit_that_cannot_be_stored_is_refused(broker, edit):
    message = Message.from_json("t", EXACT)
    message.payload.update(edit)
    with pytest.raises(SerializationError):
        broker.publish_many([message])


def test_json_text_survives_being_read_copied_and_pickled(broker):
    message = Message.from_json("t", EXACT)
    messages = [message, copy.deepcopy(message), pickle.loads(pickle.dumps(message))]
    assert messages == [Message("t", json.loads(EXACT))] * 3
    broker.publish_many(messages)
    assert [delivery.raw for delivery in drain(broker)] == [EXACT] * 3


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("type", each) for each in (None, "", "a\0")),
        *(("priority", each) for each in (None, 1.5, 2**31)),
        *(("schema_version", each) for each in (None, -1)),
        ("metadata", [1]),
        ("key", ""),
    ],
)
def test_a_field_is_checked_whenever_it_is_set(field, value):
    message = Message("t", 1)
    with pytest.raises((TypeError, ValueError), match=field):
        setattr(message, field, value)
    assert message == Message("t", 1)


def test_fields_that_are_set_later_are_stored(broker):
    message = Message("t", 1)
    message.type, message.priority, message.schema_version, message.metadata = "u", 2, 3, {"a": 4}
    broker.publish_many([message] * 20)
    stored = [(each.type, each.priority, each.schema_version, each.metadata) for each in drain(broker)]
    assert stored == [("u", 2, 3, {"a": 4})] * 20


def test_an_iterator_may_reuse_one_payload(broker):
    def messages():
        message = Message("t", {"inner": {}})
        for n in range(5):
            message.payload["inner"]["n"] = n
            yield message

    broker.publish_many(messages())
    assert payloads(drain(broker)) == [{"inner": {"n": n}} for n in range(5)]


@given(st.lists(MESSAGES, max_size=6), st.integers(1, 4), st.integers(1, 60))
@example([Message("a", {"n": 1}, key="k", dedupe_id="d", priority=2, schema_version=3)] * 4, 3, 14)
def test_records_are_made_up_to_a_count_or_a_size(messages, max_count, max_bytes):
    encoder, remaining = Encoder(Codec(None, None)), iter(messages)
    records = list(encoder.records(remaining, max_count, max_bytes))
    rest = list(remaining)
    assert records + list(map(encoder.record, rest)) == list(map(encoder.record, messages))
    assert len(records) <= max_count and sum(map(size_of, records[:-1])) < max_bytes
    assert not rest or len(records) == max_count or sum(map(size_of, records)) >= max_bytes


def test_the_deepest_and_the_largest_payloads_pass(broker):
    wanted = [nested(MAX_DEPTH), "x" * (MAX_BYTES - 2), bytes(MAX_BYTES)]
    for payload in wanted:
        broker.publish("t", payload)
    assert [a == b for a, b in zip(payloads(drain(broker)), wanted, strict=True)] == [True] * 3


def loop():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: {"secret": object()}, "object is not a JSON value"),
        (lambda: ["secret", float("nan")], "Out of range float"),
        (lambda: {"secret": b""}, "bytes is not a JSON value"),
        (lambda: {1: "secret"}, "only str keys"),
        (lambda: ("secret",), "no tuples"),
        (lambda: "\ud83d\ude00", "come back equal"),
        (lambda: 10**5000, "digits"),
        (loop, "nested more than 256|Circular"),
        (lambda: nested(MAX_DEPTH + 1), "nested more than 256"),
        (lambda: nested(100_000), "nested more than 256"),
        (lambda: "é" * (MAX_BYTES // 2), "larger than 64 MiB"),
        (lambda: bytes(MAX_BYTES + 1), "larger than 64 MiB"),
    ],
)
def test_what_cannot_be_stored_is_refused_and_the_transaction_survives(broker, make, cause):
    with broker.transaction():
        broker.publish("t", 1)
        with pytest.raises(SerializationError, match=cause) as refusal:
            broker.publish("t", make())
        broker.publish("t", 2)
    assert "secret" not in str(refusal.value)
    assert payloads(drain(broker)) == [1, 2]


@pytest.mark.parametrize("text", ["", "NaN", "[Infinity]", "{", "1 2", '"\0"', '"\ud800"', "[" * 100_000, "\ufeff1"])
def test_from_json_refuses_what_is_not_json(text):
    with pytest.raises(SerializationError):
        Message.from_json("t", text)


def test_a_broker_may_have_its_own_json(dsn, schema):
    def loads(text):
        return json.loads(text, parse_float=Decimal)

    with Broker(dsn, schema=schema, dumps=lambda value: str(value).encode(), loads=loads) as broker:
        broker.publish("t", Decimal("0.10"))
        with pytest.raises(SerializationError, match="result of dumps is not valid JSON"):
            broker.publish("t", "\x1e")
        assert repr(payloads(drain(broker))) == "[Decimal('0.10')]"


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"type": ""}, ValueError),
        ({"type": "x" * 129}, ValueError),
        ({"type": "a\nb"}, ValueError),
        ({"type": 1}, TypeError),
        ({"key": ""}, ValueError),
        ({"key": "x" * 513}, ValueError),
        ({"key": "a\0"}, SerializationError),
        ({"key": 1.5}, TypeError),
        ({"dedupe_id": "\ud800"}, SerializationError),
        ({"priority": 2**31}, ValueError),
        ({"priority": "1"}, TypeError),
        ({"schema_version": -1}, ValueError),
        ({"metadata": []}, TypeError),
    ],
)
def test_a_message_checks_its_arguments(options, error):
    with pytest.raises(error, match=next(iter(options))):
        Message(**{"type": "t", "payload": 1, **options})


def test_the_longest_names_fit_the_indexes(broker):
    wide = "".join(chr(0x10000 + n * 257) for n in range(512))
    broker.publish(wide[:128], 1, queue=wide[:128], key=wide, dedupe_id=wide)
    assert [message.key for message in drain(broker, wide[:128])] == [wide]


def test_numbers_and_uuids_serve_as_keys():
    assert Message("t", 1, key=0).key == "0"
    assert Message("t", 1, dedupe_id=uuid.UUID(int=1)).dedupe_id == str(uuid.UUID(int=1))


def test_reprs_hold_no_payload_or_password(broker):
    broker.publish("t", "secret", key="secret")
    shown = [Message("t", "secret"), broker.peek(), drain(broker), Broker("postgresql://u:secret@127.0.0.1/d")]
    assert "secret" not in repr(shown)
