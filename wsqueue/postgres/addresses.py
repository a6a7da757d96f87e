"""From a DSN's hosts to the addresses to try.

libpq could do this, but in a connection that does not block, psycopg2 has it look names up with the GIL held, and it
waits for ever on a silent address. So each attempt is given one address, as ``hostaddr``. The name stays in ``host``,
for the certificate and the password file.
"""

from __future__ import annotations

import configparser
import ipaddress
import os
import random
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from psycopg2.extensions import make_dsn

from wsqueue.core.deadline import Deadline
from wsqueue.core.service import start_thread
from wsqueue.postgres.dsn_syntax import Options

#: The longest that a wait for a connection goes on without asking whether it is still wanted.
CHECK_INTERVAL = 0.05
# An answer that came too late for its caller serves the next one for this long, so a slow resolver is slow only once.
_LATE_ANSWER_LIFE = 10.0


class Endpoint(NamedTuple):
    """The fields are libpq's options. An empty one is left to libpq."""

    host: str = ""
    hostaddr: str = ""
    port: str = ""

    @property
    def needs_lookup(self) -> bool:
        if self.hostaddr or not self.host or self.host.startswith(("@", "/")) or os.path.isabs(self.host):
            return False
        with suppress(ValueError):
            ipaddress.ip_address(self.host)
            return False
        return True


class Target(NamedTuple):
    """One attempt to connect."""

    endpoint: Endpoint
    options: Options

    def conninfo(self, **more: object) -> str:
        return make_dsn(None, **{**self.options, **more})


def endpoints(options: Options) -> list[Endpoint]:
    """The endpoints that the options, their service or the environment name. Empty if only libpq can tell."""
    if (service := _service(options.get("service", os.environ.get("PGSERVICE")))) is None:
        return []
    known = {**service, **options}
    hosts, addresses, ports = (known.get(name, os.environ.get(f"PG{name.upper()}", "")) for name in Endpoint._fields)
    count = (addresses or hosts).count(",") + 1
    columns = [text.split(",") if text else [""] * count for text in (hosts, addresses, ports)]
    if len(columns[2]) == 1:
        columns[2] *= count
    if any(len(column) != count for column in columns):
        return []  # libpq says what is wrong
    return [Endpoint(*(field.strip() for field in row)) for row in zip(*columns, strict=True)]


def _service(name: str | None) -> Options | None:
    """A section of the connection service file. None if only libpq can find or read it."""
    if not name:
        return {}
    windows = os.path.join(os.environ.get("APPDATA", ""), "postgresql")
    own = os.path.join(windows if os.name == "nt" else os.path.expanduser("~"), ".pg_service.conf")
    paths = [os.environ.get("PGSERVICEFILE", own)]
    if folder := os.environ.get("PGSYSCONFDIR"):
        paths.append(os.path.join(folder, "pg_service.conf"))
    for path in paths:
        file = configparser.ConfigParser(delimiters=["="], interpolation=None, default_section="")
        try:
            file.read(path, encoding="utf-8")
        except (configparser.Error, ValueError):
            return None
        if file.has_section(name):
            return None if any(key.startswith("ldap") for key in file[name]) else dict(file[name])
    return None


def targets(
    options: Options, named: list[Endpoint], first: object, deadline: Deadline, check: Callable[[], None]
) -> list[Target]:
    """The attempts to make, in order. Raises an OSError if no host has an address, and what ``check()`` raises."""
    if not named:
        return [Target(Endpoint(), options)]
    found = _resolved(named, deadline, check)
    if options.get("load_balance_hosts") == "random":
        random.shuffle(found)
    else:
        found.sort(key=lambda endpoint: endpoint != first)
    passes: list[Options] = [{}]
    if options.get("target_session_attrs") == "prefer-standby" and len(found) > 1:
        passes = [{"target_session_attrs": "standby"}, {"target_session_attrs": "any"}]
    return [Target(endpoint, {**options, **endpoint._asdict(), **more}) for more in passes for endpoint in found]


def _resolved(named: list[Endpoint], deadline: Deadline, check: Callable[[], None]) -> list[Endpoint]:
    lookups = {each.host: _Lookup.of(each.host) for each in named if each.needs_lookup}
    share = Deadline(deadline.left() / len(named) / 2)  # once one host is known, the others get no longer than this
    while waiting := [lookup for lookup in lookups.values() if not lookup.done.is_set()]:
        some = any(not each.needs_lookup or lookups[each.host].addresses for each in named)
        if deadline.passed or (some and share.passed):
            break
        check()
        waiting[0].done.wait(deadline.left(CHECK_INTERVAL))
    found: list[Endpoint] = []
    for each in named:
        if each.needs_lookup:
            found += [each._replace(hostaddr=address) for address in lookups[each.host].take()]
        else:
            found.append(each)
    if not found:
        raise OSError("; ".join(f"cannot look up {host}: {lookup.failure}" for host, lookup in lookups.items()))
    return found


class _Lookup:
    """A look-up cannot be interrupted, so it has a thread that can be left behind. Those who ask meanwhile share it."""

    def __init__(self, host: str):
        self.addresses: list[str] = []
        self.failure = "no answer in time"
        self.done = threading.Event()
        self._host = host
        self.good_until = float("inf")

    @classmethod
    def of(cls, host: str) -> _Lookup:
        key = os.getpid(), host  # a forked child does not have the thread
        if (lookup := _lookups.get(key)) is None or time.monotonic() >= lookup.good_until:
            lookup = cls(host)
            try:
                start_thread("resolver", lookup.work)
            except RuntimeError:  # no thread starts while the interpreter exits
                lookup.work()
            _lookups[key] = lookup
        return lookup

    def work(self) -> None:
        try:
            answers = socket.getaddrinfo(self._host, None, type=socket.SOCK_STREAM)
            self.addresses = list(dict.fromkeys(_text(address) for *_, address in answers))
        except (OSError, ValueError) as error:
            self.failure = str(error)
        finally:
            self.good_until = time.monotonic() + (_LATE_ANSWER_LIFE if self.addresses else 0)
            self.done.set()

    def take(self) -> list[str]:
        """The addresses so far. Once they have been used, the next connection asks again."""
        if self.done.is_set():
            self.good_until = 0
        return self.addresses


_lookups: dict[tuple[int, str], _Lookup] = {}  # changed in single dict operations


def _text(address: tuple[object, ...]) -> str:
    return f"{address[0]}%{address[3]}" if len(address) == 4 and address[3] else str(address[0])
