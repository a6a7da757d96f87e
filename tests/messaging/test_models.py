"""Typed payloads."""

import enum
import json
import math
from dataclasses import dataclass, make_dataclass
from datetime import datetime, timezone
from decimal import Decimal
from functools import partial
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest

from tests.messaging.conftest import drain
from wsqueue import Message, SerializationError, testing
from wsqueue.testing import deliver


class Colour(enum.Enum):
    RED = "red"


MAKERS = {
    "dataclass": lambda **fields: make_dataclass("Order", fields.items()),
    "dataclass without eq": lambda **fields: make_dataclass("Order", fields.items(), eq=False),
    "struct": lambda **fields: msgspec.defstruct("Order", fields.items()),
    "pydantic": lambda **fields: pydantic.create_model("Order", **{name: (t, ...) for name, t in fields.items()}),
    "pydantic dataclass": lambda **fields: pydantic.dataclasses.dataclass(make_dataclass("Order", fields.items())),
}


@pytest.fixture(params=MAKERS)
def model(request):
    return MAKERS[request.param]


def delivered(payload, **codec):
    got = []
    deliver(got.append, Message("t", payload), **codec)
    return got[0]


def test_a_model_is_stored_as_plain_json_and_comes_back(broker, model, storage):
    order = model(at=datetime, price=Decimal, id=UUID, colour=Colour, sizes=tuple[int, ...], note=str | None)
    values = {
        "at": datetime(2026, 1, 2, 3, 4, 5, 6, timezone.utc),
        "price": Decimal("0.10"),
        "id": UUID(int=1),
        "colour": Colour.RED,
        "sizes": (1, 2),
        "note": "é\0\x1e",
    }
    broker.publish("t", order(**values))
    broker.publish_many([Message("t", order(**values))] * 3)
    messages = broker.peek() + drain(broker)
    assert len(messages) == 8
    for message in messages:
        assert message.payload == {
            "at": "2026-01-02T03:04:05.000006Z",
            "price": "0.10",
            "id": str(UUID(int=1)),
            "colour": "red",
            "sizes": [1, 2],
            "note": "é\0\x1e",
        }
        parsed = message.parse(order)
        assert type(parsed) is order and {name: getattr(parsed, name) for name in values} == values


def test_a_time_in_the_repeated_hour_keeps_its_moment(model):
    order, moment = model(at=datetime), datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin"))
    assert delivered(order(at=moment)).parse(order).at.timestamp() == moment.timestamp()


@pytest.mark.parametrize(
    ("kind", "value"), [(float, math.inf), (float | None, math.nan), (Any, math.nan), (Any, object()), (Any, "\ud800")]
)
def test_a_model_that_would_not_come_back_is_refused(model, kind, value):
    with pytest.raises(SerializationError, match="this Order"):
        delivered(model(field=kind)(field=value))


def test_a_wrong_field_a_secret_and_a_deep_model_are_refused():
    with pytest.raises(SerializationError, match=r"Expected `int`, got `str` - at `\$.id`"):
        delivered(MAKERS["dataclass"](id=int)("7"))
    with pytest.raises(SerializationError, match="a secret"):
        delivered(MAKERS["pydantic"](token=pydantic.SecretStr)(token="hunter2"))
    with pytest.raises(SerializationError, match="levels deep"):
        delivered(MAKERS["struct"](field=Any)(json.loads("[" * 300 + "]" * 300)))


@pytest.mark.parametrize(
    ("payload", "path"), [({"colour": "hunter2"}, "$.colour"), ({}, "colour"), (b"hunter2", "JSON")]
)
def test_a_payload_that_does_not_fit_is_named_by_its_path_and_not_quoted(model, payload, path):
    with pytest.raises(SerializationError, match="the payload is no valid Order") as raised:
        delivered(payload).parse(model(colour=Colour))
    assert path in str(raised.value) and "hunter2" not in str(raised.value)
    assert raised.value.__context__ is None


class Line(pydantic.BaseModel, strict=True):
    unit_price: Decimal = pydantic.Field(alias="unitPrice")


@dataclass
class Basket:
    lines: list[Line]


def test_pydantic_works_inside_other_types_and_with_aliases():
    basket = Basket([Line(unitPrice=Decimal(2))])
    message = delivered(basket)
    assert (message.payload, message.parse(Basket)) == ({"lines": [{"unitPrice": "2"}]}, basket)
    assert delivered(b'[{"unitPrice": "2"}]').parse(list[Line]) == basket.lines

    class OneWay(pydantic.BaseModel):
        user_id: int = pydantic.Field(serialization_alias="userId")

    assert delivered(OneWay(user_id=1)).parse(OneWay).user_id == 1


@pytest.mark.parametrize("payload", [{"price": Decimal(1)}, (1, 2), [Basket([])], Basket])
def test_a_plain_value_is_still_refused_and_the_error_points_to_models(payload):
    with pytest.raises(SerializationError, match=r"can be a dataclass, a msgspec\.Struct or a pydantic model"):
        delivered(payload)


def test_only_a_payload_may_be_a_model(broker):
    with pytest.raises(SerializationError, match=r"a Basket is not a JSON value$"):
        broker.set_checkpoint("feed", Basket([]))


def test_parse_goes_through_the_brokers_own_loads(model):
    order = model(price=Decimal)
    codec = {"dumps": lambda value: json.dumps([value]), "loads": lambda text: json.loads(text)[0]}
    assert delivered({"price": "0.10"}, **codec).parse(order).price == Decimal("0.10")
    exact = partial(json.loads, parse_float=Decimal)
    assert delivered({"price": 0.1}, loads=exact).parse(order).price == Decimal("0.1")


def test_a_model_that_a_handler_returns_is_kept_as_its_result(broker, model):
    receipt, message_id = model(total=Decimal)(total=Decimal("0.10")), broker.publish("t", 0)
    testing.drain(broker, "default", lambda message: receipt, keep=600)
    assert broker.get("default", message_id).result == {"total": "0.10"}
