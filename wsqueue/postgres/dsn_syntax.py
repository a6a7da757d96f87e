"""Reading a DSN as libpq or SQLAlchemy does. No error here quotes a password, or has a cause that does."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl, unquote

import psycopg2
from psycopg2.extensions import make_dsn, parse_dsn

from wsqueue.core import checks

Options = dict[str, str]
_Pairs = list[tuple[str, str]]

_SCHEME = re.compile(r"postgres(?:ql)?(\+\w+)?(?=://|\Z)")
_SQLALCHEMY_URL = re.compile(
    r"[\w+]+://(?:(?P<user>[^:/?]*)(?::(?P<password>[^@]*))?@)?"
    r"(?:\[(?P<ipv6>[^/?@]+)\]|(?P<host>[^/:?@]*))(?::(?P<port>\d*))?(?:/(?P<dbname>[^?@]*))?(?:\?(?P<query>.*))?",
    re.DOTALL,
)
# libpq misreads these: a raw @ or / in a password, which spills the rest of it into the host or the database's name,
# and SQLAlchemy's ways to write several hosts and a space.
_NOT_FOR_LIBPQ = re.compile(
    r"\w+://[^?]*[@/][^?]*@|.*[?&](host=[\w.-]+(:|%3A)\d+(&|$)|host=.*&host=|options=(-c|--[^&+]*)\+)", re.IGNORECASE
)
_KEYWORD = re.compile(r"\s*(\w+)\s*=\s*('(?:\\.|[^'\\])*'|(?:\\.|[^\s\\])*)")
_NOT_SENT_TO_LIBPQ = ("plugin", "autocommit", "prepare_threshold")  # SQLAlchemy and psycopg take these themselves


def read(dsn: Any, argument: str) -> tuple[str, Options]:
    """The DSN as a string that libpq takes, and its options."""
    if hasattr(dsn, "render_as_string"):
        text = dsn.render_as_string(hide_password=False)
        parts = {"user": dsn.username, "password": dsn.password, "host": dsn.host, "port": dsn.port}
        query = [(name, value) for name, values in dsn.normalized_query.items() for value in values]
        if not _SCHEME.match(dsn.drivername):
            raise _malformed(argument)
        options = _merged({**parts, "dbname": dsn.database}, query)
        _check_names(options, argument)
    elif isinstance(dsn, str):
        text = checks.plain(dsn)
        options = _read_text(text, argument)
    else:
        raise TypeError(
            f"{argument} must be a str, a SQLAlchemy URL or a function that returns one, not {type(dsn).__name__}"
        )
    if any("\0" in value for value in options.values()):
        raise _malformed(argument)
    text = _without_driver(text)
    return text if _as_libpq(text) == options else make_dsn(None, **options), options


def _read_text(text: str, argument: str) -> Options:
    if "\0" in text:
        raise _malformed(argument)
    if not (scheme := _SCHEME.match(text)) or "://" not in text:
        if (options := _as_libpq(text)) is not None:
            return options
        _check_typed_names(_keywords(text), argument)
        raise _malformed(argument)
    plain = _without_driver(text)
    libpq = None if _NOT_FOR_LIBPQ.match(plain) else _as_libpq(plain)
    if libpq is not None and not scheme[1]:
        return libpq
    url = _SQLALCHEMY_URL.fullmatch(text)
    query = "" if url is None else url["query"] or ""
    if url is None or any("@" in piece and not _known(piece.partition("=")[0]) for piece in query.split("&")):
        if libpq is None:
            raise _malformed(argument)
        return libpq
    pairs = parse_qsl(query)
    if "@" in query and not all(_known(name) for name, _ in pairs):  # the name may be the rest of a password
        raise _malformed(argument)
    _check_typed_names([pair for pair in pairs if pair[0] not in _NOT_SENT_TO_LIBPQ], argument)
    parts = {name: unquote(url[name] or "") for name in ("user", "password", "host", "port", "dbname")}
    return _merged({**parts, "host": url["ipv6"] or parts["host"]}, pairs)


def _merged(parts: dict[str, Any], query: _Pairs) -> Options:
    options = {name: str(value) for name, value in parts.items() if value not in (None, "")}
    options.update(pair for pair in query if pair[0] not in _NOT_SENT_TO_LIBPQ)
    if "database" in options:  # psycopg2's other name for it
        options["dbname"] = options.pop("database")
    hosts = [value for name, value in query if name == "host"]
    if len(hosts) > 1 or (hosts and re.fullmatch(r"[\w.-]*:\d*", hosts[0])):
        split = [re.fullmatch(r"(.*?)(?::(\d*))?", host, re.DOTALL) for host in hosts]
        options["host"] = ",".join(each[1] for each in split if each)
        if any(each and each[2] for each in split) or (len(hosts) > 1 and "port" not in options):
            options["port"] = ",".join(each[2] or "" for each in split if each)
    return options


def _keywords(text: str) -> _Pairs:
    """The pairs at the start of a string of keywords."""
    pairs, at = [], 0
    while found := _KEYWORD.match(text, at):
        pairs.append((found[1], found[2]))
        at = found.end()
    return pairs


def _check_typed_names(pairs: _Pairs, argument: str) -> None:
    """Never quotes the name after a password: with a space or & unescaped, that is the rest of the password."""
    for (name, _), (previous, value) in zip(pairs, [("", ""), *pairs], strict=False):
        if previous.endswith("password") and not value.startswith("'") and not _known(name):
            raise ValueError(f"libpq does not know the parameter that follows {previous} in {argument}")
        _check_names([name], argument)


def _check_names(names: Iterable[str], argument: str) -> None:
    for name in names:
        if not _known(name):
            raise ValueError(f"{argument} has the parameter {name!r}, which libpq does not know; leave it out")


def _known(name: str) -> bool:
    return name == "database" or (name.isidentifier() and _as_libpq(f"{name}=1") is not None)


def _as_libpq(text: str) -> Options | None:
    with suppress(psycopg2.Error, ValueError):  # its error may quote the password
        return dict(parse_dsn(text))
    return None


def _without_driver(text: str) -> str:
    return re.sub(r"^(postgres(?:ql)?)\+\w+://", r"\1://", text)


def _malformed(argument: str) -> ValueError:
    return ValueError(
        f"{argument} is not a PostgreSQL connection string; write it as"
        " 'postgresql://user:password@host:5432/database' (special characters percent-encoded)"
        " or as 'host=... dbname=...'"
    )
