"""Payloads as they are stored: JSON text, or bytes in base64. Whatever passes here is safe to send to PostgreSQL.

The standard ``json`` module defines what is accepted and what it means. msgspec is several times faster, and does the
work wherever the two agree. They differ in both directions: msgspec writes tuples, sets, dates and NaN as something
else, and refuses lone surrogates, ``1e999`` and subclasses of ``str``, ``int`` and ``float``. ``json`` handles those.
"""

from __future__ import annotations

import json
import re
from array import array
from collections.abc import Callable, Iterable
from functools import partial
from itertools import accumulate
from typing import Any, NoReturn

import msgspec

from wsqueue.core import checks
from wsqueue.errors import SerializationError
from wsqueue.messaging import models

MAX_BYTES = 64 * 2**20
MAX_DEPTH = 256
_PAYLOAD = "the payload"
_USE_A_MODEL = "a payload with other types can be a dataclass, a msgspec.Struct or a pydantic model"
_PLAIN_DEPTH = 32  # a walk takes more of the caller's stack than the parser does

_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))

# Python can be set to refuse integers of over 640 digits. Every 20th character of such an integer makes 32 digits.
_DIGIT_STRIDE = 20
_SAMPLED_DIGITS = re.compile("[0-9]{32}")


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def _refuse_object(value: object) -> NoReturn:
    raise TypeError(f"a {type(value).__name__} is not a JSON value")


_standard_encode = json.JSONEncoder(
    ensure_ascii=False, separators=(",", ":"), allow_nan=False, check_circular=False, default=_refuse_object
).encode
_standard_decode = json.JSONDecoder(parse_constant=_refuse_constant).decode

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder().decode
_check_syntax = msgspec.json.Decoder(msgspec.Raw).decode  # builds no values
_DECLINED = (msgspec.DecodeError, ValueError, TypeError, RecursionError)  # by msgspec, so ``json`` decides


def loads(text: str) -> Any:
    """``json.loads``, without NaN and Infinity."""
    try:
        return _decode(text)
    except _DECLINED:
        pass
    return _standard_decode(text)


def size(text: str) -> int | None:
    """The text's length in UTF-8, or None if it has a lone surrogate."""
    try:
        return len(text) if text.isascii() else len(text.encode())
    except UnicodeEncodeError:
        return None


def _depth(text: str) -> int:
    """How deeply JSON text nests, found without the recursion that a parser would overflow."""
    outside_strings = text.replace("\\\\", "").replace('\\"', "").split('"')[::2]
    steps = "".join(outside_strings).encode().translate(_STEPS, _NOT_BRACKETS)
    return max(accumulate(array("b", steps)), default=0)


def _too_deep(text: str) -> bool:
    return text.count("[") + text.count("{") > MAX_DEPTH and _depth(text) > MAX_DEPTH


def _check_size(what: str, length: int) -> None:
    if length > MAX_BYTES:
        raise SerializationError(f"{what} is larger than {MAX_BYTES >> 20} MiB")


def parse(text: str, what: str = _PAYLOAD) -> Any:
    """The value of JSON text that can be stored as it is."""
    length = len(text) if text.isascii() or len(text) > MAX_BYTES else size(text)
    if length is None:
        raise SerializationError(f"{what} holds a lone surrogate, which JSON text has to escape")
    if length > MAX_DEPTH:
        _check_size(what, length)
        if _too_deep(text):
            raise SerializationError(f"{what} is nested more than {MAX_DEPTH} levels deep")
    try:
        return loads(text)
    except ValueError as error:
        problem = str(error)  # the error itself carries the whole text
    raise SerializationError(f"{what} is not valid JSON: {problem}")


def _surely_parses(text: str) -> bool:
    """True if ``parse`` accepts the text. False also for the rare text of which only ``parse`` can tell."""
    if len(text) > 2 * MAX_DEPTH:  # valid JSON any shorter is within every limit
        length = size(text)
        if length is None or length > MAX_BYTES or _too_deep(text) or _SAMPLED_DIGITS.search(text[::_DIGIT_STRIDE]):
            return False
    try:
        _check_syntax(text)
    except _DECLINED:
        return False
    return True


def check_json(text: str, what: str = _PAYLOAD) -> None:
    """Raise what ``parse`` would, without building the value."""
    if not _surely_parses(text):
        parse(text, what)


def surely_json(texts: list[str]) -> bool:
    """True if ``parse`` accepts all the texts. False also for the rare text of which only ``parse`` can tell."""
    if max(map(len, texts), default=0) > 2 * MAX_DEPTH:
        return all(map(_surely_parses, texts))
    try:
        return all(map(_check_syntax, texts))  # no Raw is empty, so this reads them all
    except _DECLINED:
        return False


def is_json(text: str) -> bool:
    """Whether ``parse`` would accept the text."""
    try:
        check_json(text)
    except SerializationError:
        return False
    return True


def is_value_of(text: str, value: object) -> bool:
    """Whether the value is just what ``loads`` makes of the text, down to the order of keys, and 1 against True."""
    original = loads(text)
    try:
        return bool(original == value) and _encode(original) == _encode(value)
    except UnicodeEncodeError:  # a lone surrogate
        return repr(original) == repr(value)
    except Exception:  # raised by a type that is not JSON's
        return False


def _is_plain(value: Any, levels: int) -> bool:
    """Whether the value has exactly JSON's own types, no NaN or infinity, and at most ``levels`` of nesting.

    This is the largest cost of a bulk publish, so the most common types are tested first.
    """
    try:
        if type(value) is dict:
            for key in value:
                if type(key) is not str:
                    return False
            items: Iterable[Any] = value.values()
        else:
            items = value if type(value) is list else (value,)
        for item in items:
            if type(item) is str or type(item) is int:
                continue
            if type(item) is float:
                if item - item:  # NaN, unless the item is finite
                    return False
            elif type(item) is dict or type(item) is list:
                if levels == 1 or not _is_plain(item, levels - 1):
                    return False
            elif item is not None and type(item) is not bool:
                return False
    except RecursionError:
        raise
    except RuntimeError:  # another thread has changed the dict
        return _is_plain(value.copy(), levels)
    return True


def dumps(value: object, what: str = _PAYLOAD) -> str:
    """JSON text from which an equal value comes back. Only a payload may be a model."""
    try:
        if _is_plain(value, _PLAIN_DEPTH) and len(data := _encode(value)) <= MAX_BYTES:
            return data.decode()
    except _DECLINED:
        pass
    return _standard_dumps(value, what)


def _standard_dumps(value: object, what: str) -> str:
    if what == _PAYLOAD and models.is_model(value):
        check_json(text := models.dumps(value))
        return text
    advice = f"; {_USE_A_MODEL}" if what == _PAYLOAD else ""
    if isinstance(value, str):
        _check_size(what, len(value))
    try:
        text = _standard_encode(value)
    except RecursionError:
        raise SerializationError(f"{what} is nested more than {MAX_DEPTH} levels deep") from None
    except (TypeError, ValueError) as error:
        raise SerializationError(f"{what} cannot be stored: {error}{advice}") from None
    if size(text) is None:
        text = text.encode(errors="backslashreplace").decode()  # Python escapes a surrogate as JSON does
    if parse(text, what) != value:
        raise SerializationError(
            f"{what} would not come back equal: JSON has no tuples, only str keys, and joins surrogate pairs{advice}"
        )
    return text


def dumps_plain(value: object) -> str:
    """JSON for the server to read, of a value that wsqueue has put together from checked parts."""
    try:
        return _encode(value).decode()
    except _DECLINED:
        return _standard_encode(value)


def from_bytes(data: bytes | bytearray) -> str:
    _check_size("the payload", len(data))
    text: str = msgspec.to_builtins(data if type(data) is bytes else memoryview(data))
    return text


def to_bytes(text: str) -> bytes:
    return msgspec.convert(text, bytes)  # three times as fast as the base64 module


def encode(payload: object, dumps: Callable[[Any], str]) -> tuple[str, bool]:
    """The payload as it is stored, and whether it is bytes."""
    return (from_bytes(payload), True) if isinstance(payload, (bytes, bytearray)) else (dumps(payload), False)


class Codec:
    """A broker's ``dumps`` and ``loads``."""

    def __init__(self, custom_dumps: Callable[[Any], str | bytes] | None, custom_loads: Callable[[str], Any] | None):
        checks.optional_function("dumps", custom_dumps)
        self.dumps: Callable[[Any], str] = dumps if custom_dumps is None else partial(_custom_dumps, custom_dumps)
        self.loads = checks.optional_function("loads", custom_loads) or loads


def _custom_dumps(function: Callable[[Any], str | bytes], value: object) -> str:
    try:
        made = function(value)
        text = made if isinstance(made, str) else str(made, "utf-8")
    except Exception as error:
        raise SerializationError(f"the broker's dumps failed with {type(error).__name__}") from error
    check_json(text, "the result of dumps")
    return text
