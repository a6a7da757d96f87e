"""The codec against the standard ``json`` module, which defines what is accepted and what it means."""

import base64
import enum
import itertools
import json
import sys
import threading
import uuid
from collections import OrderedDict, defaultdict, namedtuple
from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime, timedelta
from decimal import Decimal
from http import HTTPStatus

import msgspec
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.messaging.conftest import drain, payloads
from tests.messaging.test_payloads import JSON, TEXT, FirstValues
from wsqueue import Message, SerializationError
from wsqueue.messaging import codec
from wsqueue.messaging.encoder import Encoder
from wsqueue.messaging.row import PAYLOAD

REFUSED = object()


class Text(str):
    pass


class Price(float):
    pass


class Blob(bytes):
    pass


class Side(str, enum.Enum):
    BUY = "buy"


class Agreeable:
    def __eq__(self, other):
        return True


def reordered():
    value = OrderedDict(a=1, b=2)
    value.move_to_end("a")
    return value


ODD_VALUES = [
    *[(), (1,), namedtuple("Pair", "a b")(1, 2), {1}, frozenset(), b"a", bytearray(b"a"), msgspec.Raw(b"1")],
    *[{1: 2}, {None: 2}, {True: 2}, {1.5: 2}, {(1,): 2}, {Side.BUY: 1}, {Text("a"): 1}, {1: 2, "1": 2}],
    *[FirstValues(a=[1, 2]), reordered(), defaultdict(list, a=[]), Text("a"), Price(0.1), Price("nan"), Agreeable()],
    *[HTTPStatus.OK, Side.BUY, enum.Enum("Plain", "A").A, Decimal(1), uuid.UUID(int=1), object()],
    *[datetime(2020, 1, 1), date(2020, 1, 1), timedelta(1), float("nan"), float("inf"), [None, float("-inf")]],
    *[-0.0, 1e16, 5e-324, 2**63, 2**64, -(2**63) - 1, 2**200, 1 - 10**4300, "null", "\0\x1e"],
    *["\ud800", "\udc00\ud800", "\ud83d\ude00", "\\\ud800é", {"\ud800": None}],
]
VALUES = st.recursive(
    JSON | st.sampled_from(ODD_VALUES), lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=4
)

ODD_TEXTS = [
    *["", " ", "-0", "-0.0", "1e999", "-1E+400", "1e-999", "01", "1.", ".5", "+1", "1e", "-", "NaN", "-Infinity"],
    *["9" * 4300, "-" + "9" * 4300, "9" * 4301, "9" * 5000 + ".0", f'"{"9" * 5000}"', "19933688932870350000"],
    *['"\\ud800"', '"\\udc00\\ud800"', '"\\ud83d\\ude00"', '"\\ud800\\u0041"', '"\ud800"', '"\\u12G4"', '"\\x"'],
    *['"\0"', '"\x1e"', '"\t"', '"\x7f"', "1\0", "1\x1e", "\x0c1", "\xa01", "\ufeff1", " \t1\r\n", "1 2", "1,2"],
    *['{"a":1,"b":2,"a":3}', '{"a":1,}', "[1,]", "{1:2}", '{"\x1e":1}', "tru", "nulll", Text("[1]"), "[" * 512],
    *["[" * 256 + "]" * 256, "[" * 257 + "]" * 257, f'"{"[" * 600}"', f'["\ud800"{" " * 600}]'],
]
NUMBERS = st.from_regex(r"-?(0|[1-9][0-9]{0,24})(\.[0-9]{1,25})?([eE][-+]?[0-9]{1,3})?", fullmatch=True)
WHOLE = NUMBERS | st.sampled_from(ODD_TEXTS)
WHOLE |= st.builds(json.dumps, JSON, ensure_ascii=st.booleans(), indent=st.sampled_from([None, 1]))


@st.composite
def damaged(draw):
    text = draw(WHOLE)
    at = draw(st.integers(0, len(text)))
    return text[:at] + draw(st.text('"\\,:[]{}0-.eu \0\x1e', max_size=2)) + text[at + draw(st.integers(0, 1)) :]


TEXTS = WHOLE | damaged() | st.lists(WHOLE, max_size=3).map(lambda texts: f"[{','.join(texts)}]")


def examples(values):
    def decorate(test):
        for value in values:
            test = example(value)(test)
        return test

    return decorate


def depth(value):
    level, levels = [value], 0
    while containers := [each for each in level if isinstance(each, (list, dict))]:
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
        levels += 1
    return levels


def standard_value(text):
    try:
        text.encode()
        value = json.loads(text, parse_constant=int)  # which raises
    except (ValueError, RecursionError):
        return REFUSED
    return value if depth(value) <= codec.MAX_DEPTH else REFUSED


def standard_round_trip(value):
    try:
        back = json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        return REFUSED
    return back if back == value else REFUSED


@settings(max_examples=500)
@given(VALUES)
@examples(ODD_VALUES)
def test_a_value_is_stored_exactly_if_the_standard_module_gives_it_back_equal(value):
    if (back := standard_round_trip(value)) is REFUSED:
        with pytest.raises(SerializationError):
            codec.dumps(value)
    else:
        text = codec.dumps(value)
        assert repr(standard_value(text)) == repr(codec.loads(text)) == repr(back)
        assert type(text) is str and "\0" not in text and "\x1e" not in text


@settings(max_examples=500)
@given(TEXTS)
@examples(ODD_TEXTS)
def test_a_text_means_what_it_means_to_the_standard_module(text):
    value = standard_value(text)
    assert codec.is_json(text) == (value is not REFUSED)
    if value is REFUSED:
        assert not codec.surely_json(["0", text, "{}"])
        for refuse in (codec.parse, codec.check_json):
            with pytest.raises(SerializationError):
                refuse(text)
    else:
        assert repr(codec.parse(text)) == repr(codec.loads(text)) == repr(value)
        message = Message.from_json("t", text)
        assert repr(message.payload) == repr(value)
        assert Encoder(codec.Codec(None, None)).record(message)[PAYLOAD] == text


@pytest.mark.skipif(not hasattr(sys, "set_int_max_str_digits"), reason="this Python reads integers of any length")
def test_an_integer_that_python_would_not_read_is_not_json_wherever_it_starts():
    before = sys.get_int_max_str_digits()
    sys.set_int_max_str_digits(640)
    try:
        assert all(codec.is_json(" " * n + "1" * 640) for n in range(40))
        assert not any(codec.surely_json([" " * n + "1" * 641]) for n in range(40))
    finally:
        sys.set_int_max_str_digits(before)


def test_a_text_over_the_size_limit_is_not_json(monkeypatch):
    monkeypatch.setattr(codec, "MAX_BYTES", 2000)
    assert [codec.surely_json([f'"{"é" * length}"']) for length in (999, 1000)] == [True, False]


@given(st.binary(), st.sampled_from([bytes, bytearray, Blob]))
def test_bytes_are_stored_as_standard_base64(data, kind):
    text = codec.from_bytes(kind(data))
    assert text == base64.b64encode(data).decode()
    assert codec.to_bytes(text) == data


def test_what_sql_and_the_standard_module_have_stored_is_read(broker):
    values = ["\ud800é", {"\udc00": "\0"}, 2**200, -(2**63) - 1, 1e22, -0.0]
    texts = [*map(json.dumps, values), "1e999", "[-1e999, 1e-999]", ' {"a": 1, "a": 2}\n', "1" * 4300, "-0"]
    for text in texts:
        broker.database.query("SELECT wsqueue.publish('default', 't', %s::text)", [text])
    broker.database.query("SELECT wsqueue.publish('default', 't', to_json('NaN'::float))")
    broker.database.query("SELECT wsqueue.publish('default', 't', %s::bytea)", [bytes(range(256))])
    assert repr(payloads(drain(broker))) == repr([*map(json.loads, texts), "NaN", bytes(range(256))])


def test_a_dict_that_another_thread_is_changing_is_stored_as_it_was_at_some_moment():
    def change():
        for number in itertools.count():
            value[f"new {number}"] = number
            if done.wait(0.0001):
                return

    value, done = dict.fromkeys(map(str, range(200_000)), 1), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(change)
        try:
            texts = [codec.dumps(value) for _ in range(10)]
        finally:
            done.set()
    assert all(codec.loads(text).items() <= value.items() for text in texts)
