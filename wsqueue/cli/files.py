"""Arguments of the form ``@FILE``, which keep secrets off a command line that other users can read."""

from __future__ import annotations

import codecs
import re
from pathlib import Path

import click

from wsqueue.websocket import address


def text(argument: str) -> str:
    """The argument, or exactly the text of the file that it names, less a byte order mark and the last line end."""
    if not argument.startswith("@"):
        return argument
    data = content(argument)
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as Windows PowerShell writes files
    try:
        return re.sub(r"\r?\n\Z", "", data.decode("utf-16" if wide else "utf-8-sig"))
    except UnicodeDecodeError as error:
        raise click.UsageError(f"{argument[1:]} is not {'UTF-16' if wide else 'UTF-8'} text: {error.reason}.") from None


def content(argument: str) -> bytes:
    """The argument in UTF-8, or every byte of the file that it names."""
    if not argument.startswith("@"):
        return argument.encode()
    try:
        return Path(argument[1:]).read_bytes()
    except OSError as error:
        raise click.UsageError(f"Cannot read {argument[1:]!r}: {error.strerror}.") from None


def place(argument: str, line: int | None = None) -> str:
    """What an error in the argument begins with. It must not quote the argument itself."""
    if not argument.startswith("@"):
        return ""
    return f"{argument[1:]}: " if line is None else f"{argument[1:]}, line {line}: "


def url(argument: str, name: str = "url") -> str:
    value = text(argument)
    try:
        (address.parse_url if name == "url" else address.parse_proxy)(value, name)
    except ValueError as error:
        raise ValueError(f"{place(argument)}{error}") from None
    return value


def headers(arguments: tuple[str, ...]) -> list[tuple[str, str]]:
    pairs = []
    for argument in arguments:
        for number, line in enumerate(re.split(r"\r?\n", text(argument)), 1):
            if not line.strip():
                continue
            name, colon, value = line.partition(":")
            if not colon or len(name.split()) != 1:
                raise click.UsageError(f"{place(argument, number)}Write each header as 'Name: value'.")
            try:
                pairs += address.parse_headers([(name.strip(), value.strip(" \t"))])
            except ValueError as error:
                raise ValueError(f"{place(argument, number)}{error}") from None
    return pairs
