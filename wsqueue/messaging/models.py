"""Typed payloads: dataclasses, ``msgspec.Struct`` and pydantic models, here all called models.

pydantic encodes and validates its own classes, also inside others, and msgspec does the rest.
"""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any

import msgspec

from wsqueue.errors import SerializationError

_QUOTED_VALUE = re.compile(r"^(Invalid (?:enum )?value) .*?( - at `[^`]*`)?$", re.DOTALL)


def is_model(value: object) -> bool:
    kind = type(value)
    return issubclass(kind, msgspec.Struct) or dataclasses.is_dataclass(kind) or _is_pydantic(kind)


def dumps(model: object) -> str:
    """JSON text from which :func:`parse` makes an equal model. A consumer would find a fault much later."""
    try:
        return _checked_dumps(model, by_alias=True)
    except SerializationError as error:
        try:  # pydantic may write an alias that it does not read
            return _checked_dumps(model, by_alias=False)
        except SerializationError:
            raise error from None


def parse(kind: Any, text: str | bytes) -> Any:
    """An instance of ``kind``, from JSON."""
    if _is_pydantic(kind):
        return _validated(kind, _adapter(kind).validate_json, text)
    return _validated(kind, _decoder(kind), text)


def convert(kind: Any, value: object) -> Any:
    """An instance of ``kind``, from what a broker's own ``loads`` has returned."""
    if type(value) is kind:
        return value
    if _is_pydantic(kind):
        return _validated(kind, _adapter(kind).validate_python, value)
    return _validated(
        kind, functools.partial(msgspec.convert, type=kind, str_keys=True, dec_hook=_from_pydantic), value
    )


def _checked_dumps(model: object, *, by_alias: bool) -> str:
    kind = type(model)
    try:
        text = str(_pydantic_json(by_alias, model) if _is_pydantic(kind) else _ENCODE[by_alias](model), "utf-8")
        restored = parse(kind, text)
        # Some classes compare by identity, and a datetime in a repeated hour equals none of another zone.
        equal = restored == model or _fields(restored) == _fields(model)
    except (TypeError, ValueError, NameError, ArithmeticError, RecursionError, msgspec.MsgspecError) as error:
        raise SerializationError(f"this {kind.__name__} cannot be stored and parsed again: {error}") from None
    if not equal:
        raise SerializationError(
            f"this {kind.__name__} would not come back equal: a field holds NaN, an infinity, a secret,"
            " or a value of another type than it declares"
        )
    return text


def _validated(kind: Any, validate: Callable[[Any], Any], given: object) -> Any:
    """The libraries' errors quote the payload, which wsqueue's must not."""
    try:
        return validate(given)
    except (ValueError, msgspec.DecodeError) as error:
        problem = _describe(error)
    raise SerializationError(f"the payload is no valid {_name(kind)}: {problem}")


def _name(kind: Any) -> str:
    return kind.__name__ if isinstance(kind, type) else str(kind)


def _describe(error: Exception) -> str:
    if not hasattr(error, "errors"):
        return _QUOTED_VALUE.sub(r"\1\2", str(error))
    return "; ".join(f"{each['msg']} - at `{'.'.join(map(str, ['$', *each['loc']]))}`" for each in error.errors()[:5])


def _fields(model: object) -> Any:
    return msgspec.to_builtins(_unwrap(model) if _is_pydantic(type(model)) else model, enc_hook=_unwrap, str_keys=True)


def _unwrap(value: Any) -> Any:
    kind: Any = type(value)
    if _is_pydantic(kind):
        return _adapter(kind).dump_python(value, round_trip=True, warnings=False)
    return value.get_secret_value() if hasattr(value, "get_secret_value") else str(value)


def _is_pydantic(kind: Any) -> bool:
    return hasattr(kind, "__pydantic_validator__")


@functools.lru_cache(maxsize=1024)
def _adapter(kind: Any) -> Any:
    import pydantic

    return pydantic.TypeAdapter(kind)


@functools.lru_cache(maxsize=1024)
def _decoder(kind: Any) -> Callable[[str | bytes], Any]:
    return msgspec.json.Decoder(kind, dec_hook=_from_pydantic).decode


def _pydantic_json(by_alias: bool, value: Any) -> msgspec.Raw:
    kind: Any = type(value)
    if not _is_pydantic(kind):
        raise TypeError(f"a {kind.__name__} has no JSON form")
    return msgspec.Raw(_adapter(kind).dump_json(value, by_alias=by_alias, round_trip=True, warnings=False))


def _from_pydantic(kind: Any, value: Any) -> Any:
    if not _is_pydantic(kind):
        raise TypeError(f"a {_name(kind)} has no JSON form")
    return parse(kind, msgspec.json.encode(value))


_ENCODE = [msgspec.json.Encoder(enc_hook=functools.partial(_pydantic_json, flag)).encode for flag in (False, True)]
