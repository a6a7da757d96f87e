"""The options of ``wsqueue ingest`` that say how to connect, and the source's arguments that they become."""

from __future__ import annotations

import ssl
from collections.abc import Callable
from typing import Any, TypeVar

import click

from wsqueue.cli import files, units

F = TypeVar("F", bound=Callable[..., Any])

_FILE = click.Path(exists=True, dir_okay=False)
_OPTIONS = [
    click.option("--binary", is_flag=True, help="Send --subscribe and --heartbeat as binary frames."),
    click.option("--send-interval", default=0.0, metavar="SECONDS", help="The least time between two --subscribe."),
    click.option("--subprotocol", "subprotocols", multiple=True, metavar="NAME", help="A subprotocol to offer."),
    click.option("--ca-file", type=_FILE, help="Trust the authorities in this PEM file, instead of the system's."),
    click.option("--cert", type=_FILE, help="A client certificate in PEM, which may hold its key too."),
    click.option("--cert-key", type=_FILE, help="The key of --cert."),
    click.option("--proxy", metavar="URL", help="An http:// proxy, or @FILE.  [default: the environment's]"),
    click.option("--no-proxy", is_flag=True, help="Ignore the environment's proxy."),
    click.option("--compression/--no-compression", default=True, help="Offer permessage-deflate."),
    click.option("--ping-interval", default=20.0, metavar="SECONDS", help="Ping after so long a silence. 0 is never."),
    click.option("--ping-timeout", default=20.0, metavar="SECONDS", help="The wait for an answer. 0 is for ever."),
    click.option("--connect-timeout", default=10.0, metavar="SECONDS"),
    click.option("--backoff", type=float, metavar="SECONDS", help="A fixed wait between attempts to connect."),
    click.option("--max-retries", type=int, metavar="N", help="Fail after so many retries in a row."),
    click.option("--overlap", default=5.0, metavar="SECONDS", help="How long a rotation keeps both connections."),
    click.option("--max-message-size", default="32MiB", metavar="SIZE", help="A larger frame is a dead letter."),
]


def declare(command: F) -> F:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def arguments(
    *,
    binary: bool,
    heartbeat: str | None,
    ca_file: str | None,
    cert: str | None,
    cert_key: str | None,
    proxy: str | None,
    no_proxy: bool,
    ping_interval: float,
    ping_timeout: float,
    backoff: float | None,
    max_message_size: str,
    **same: Any,
) -> dict[str, Any]:
    """The keyword arguments of ``WebSocketSource``."""
    if proxy is not None and no_proxy:
        raise click.UsageError("Give either --proxy or --no-proxy, not both.")
    return {
        **same,
        **({} if backoff is None else {"backoff": backoff}),
        "heartbeat": None if heartbeat is None else (files.content if binary else files.text)(heartbeat),
        "ssl_context": _tls(ca_file, cert, cert_key),
        "proxy": not no_proxy if proxy is None else files.url(proxy, "--proxy"),
        "ping_interval": ping_interval or None,
        "ping_timeout": ping_timeout or None,
        "max_message_size": units.size(max_message_size),
    }


def _tls(ca_file: str | None, cert: str | None, key: str | None) -> ssl.SSLContext | None:
    if key is not None and cert is None:
        raise click.UsageError("--cert-key needs --cert.")
    if ca_file is None and cert is None:
        return None
    try:
        context = ssl.create_default_context(cafile=ca_file)
    except ssl.SSLError:
        raise click.UsageError(f"{ca_file} holds no certificate in PEM.") from None
    if cert is not None:
        try:
            context.load_cert_chain(cert, key)
        except ssl.SSLError:
            both = cert if key is None else f"{cert} and {key}"
            raise click.UsageError(f"Found no certificate with its key, in PEM, in {both}.") from None
    return context
