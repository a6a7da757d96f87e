"""Payloads as they are stored: JSON text, or bytes in base64. Whatever passes here is safe to send to PostgreSQL."""

from __future__ import annotations

import base64
import json
from array import array
from collections.abc import Callable, Iterable
from itertools import accumulate, repeat
from typing import Any, NoReturn

from wsqueue.core import checks
from wsqueue.errors import SerializationError

MAX_BYTES = 64 * 2**20
MAX_DEPTH = 256
_PLAIN_DEPTH = 32  # a walk takes more of the caller's stack than the parser does

_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))
_SCALARS = frozenset({str, int, float, bool, type(None)})


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def _refuse_object(value: object) -> NoReturn:
    raise TypeError(f"a {type(value).__name__} is not a JSON value; convert it, or give the broker dumps= and loads=")


_decoder = json.JSONDecoder(parse_constant=_refuse_constant)
_scan: Callable[[str, int], tuple[Any, int]] = _decoder.scan_once  # type: ignore[attr-defined]


def _encoder(quote: Callable[[str], str]) -> Callable[[object, int], Iterable[str]]:
    """The standard library's encoder, compact and without NaN. ``json.dumps`` would build it anew for each payload."""
    make: Callable[..., Any] = json.encoder.c_make_encoder  # type: ignore[attr-defined]
    return make(None, _refuse_object, quote, None, ":", ",", False, False, False)  # type: ignore[no-any-return]


_to_unicode = _encoder(json.encoder.encode_basestring)
_to_ascii = _encoder(json.encoder.encode_basestring_ascii)


def loads(text: str) -> Any:
    """Strict ``json.loads``, which looks for white space around the value only if there is some."""
    try:
        value, end = _scan(text, 0)
        if end == len(text):
            return value
    except StopIteration:
        pass
    return _decoder.decode(text)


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


def _check_size(what: str, length: int) -> None:
    if length > MAX_BYTES:
        raise SerializationError(f"{what} is larger than {MAX_BYTES >> 20} MiB")


def parse(text: str, what: str = "the payload") -> Any:
    """The value of JSON text that can be stored as it is."""
    length = len(text) if text.isascii() or len(text) > MAX_BYTES else size(text)
    if length is None:
        raise SerializationError(f"{what} holds a lone surrogate, which JSON text has to escape")
    if length > MAX_DEPTH:
        _check_size(what, length)
        if text.count("[") + text.count("{") > MAX_DEPTH and _depth(text) > MAX_DEPTH:
            raise SerializationError(f"{what} is nested more than {MAX_DEPTH} levels deep")
    try:
        return loads(text)
    except ValueError as error:
        problem = str(error)  # the error itself carries the whole text
    raise SerializationError(f"{what} is not valid JSON: {problem}")


def _is_plain(value: object, levels: int) -> bool:
    """Whether the value has exactly JSON's own types, and no more than ``levels`` of nesting."""
    if type(value) is dict and levels:
        for key, item in value.copy().items():  # another thread may be changing it
            if type(key) is not str or not (type(item) in _SCALARS or _is_plain(item, levels - 1)):
                return False
        return True
    if type(value) is list and levels:
        return _SCALARS.issuperset(map(type, value)) or all(map(_is_plain, value, repeat(levels - 1)))
    return type(value) in _SCALARS


def dumps(value: object, what: str = "the payload") -> str:
    """JSON text from which an equal value comes back. Unless the value is plain, that is shown by parsing it."""
    if isinstance(value, str):
        _check_size(what, len(value))
    try:
        text = "".join(_to_unicode(value, 0))
        length = size(text)
        if length is None:
            text = "".join(_to_ascii(value, 0))
        elif length <= MAX_BYTES and _is_plain(value, _PLAIN_DEPTH):
            return text
    except RecursionError:
        raise SerializationError(f"{what} is nested more than {MAX_DEPTH} levels deep") from None
    except (TypeError, ValueError) as error:
        raise SerializationError(f"{what} cannot be stored: {error}") from None
    if parse(text, what) != value:
        raise SerializationError(
            f"{what} would not come back equal: JSON has no tuples, only str keys, and joins surrogate pairs"
        )
    return text


def from_bytes(data: bytes | bytearray) -> str:
    _check_size("the payload", len(data))
    return base64.b64encode(data).decode()


class Codec:
    """A broker's ``dumps`` and ``loads``."""

    def __init__(self, custom_dumps: Callable[[Any], str | bytes] | None, custom_loads: Callable[[str], Any] | None):
        self._dumps = checks.optional_function("dumps", custom_dumps)
        self.loads = checks.optional_function("loads", custom_loads) or loads

    def dumps(self, value: object) -> str:
        if self._dumps is None:
            return dumps(value)
        try:
            made = self._dumps(value)
            text = made if isinstance(made, str) else str(made, "utf-8")
        except Exception as error:
            raise SerializationError(f"the broker's dumps failed with {type(error).__name__}") from error
        parse(text, "the result of dumps")
        return text
