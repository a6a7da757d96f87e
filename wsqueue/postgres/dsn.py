"""From a DSN as users write it to libpq's connection options."""

from __future__ import annotations

import re

import psycopg2
from psycopg2.extensions import make_dsn, parse_dsn

from wsqueue.core import checks

# A peer that vanished is noticed within half a minute, also in the middle of a statement.
_DEFAULTS = {
    "connect_timeout": "10",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "30000",
    "fallback_application_name": "wsqueue",
}


class Dsn:
    """A checked DSN. ``str()`` names the server and the database, and is safe to log."""

    def __init__(self, dsn: object, argument: str = "dsn"):
        if hasattr(dsn, "render_as_string"):  # SQLAlchemy's URL
            dsn = dsn.render_as_string(hide_password=False)
        if not isinstance(dsn, str):
            raise TypeError(f"{argument} must be a str or a SQLAlchemy URL, not {type(dsn).__name__}")
        self.text = re.sub(r"^(postgres(?:ql)?)\+\w+://", r"\1://", dsn)
        try:
            given: dict[str, str] | None = parse_dsn(self.text)
        except (psycopg2.Error, ValueError):
            given = None  # libpq's error may quote the password, so it must not become the context of ours
        # A raw @ or / in a password spills the rest of it into the host, the port or the database's name.
        if given is None or "\0" in self.text or re.match(r"postgres(ql)?://[^?]*[@/][^?]*@", self.text):
            raise ValueError(
                f"{argument} is not a PostgreSQL connection string; write it as"
                " 'postgresql://user:password@host:5432/database' (special characters percent-encoded)"
                " or as 'host=... dbname=...'"
            )
        options = {**_DEFAULTS, **given, "client_encoding": "UTF8"}
        self.host_count = options.get("host", "").count(",") + 1
        if self.host_count > 1:
            options.setdefault("target_session_attrs", "read-write")
        self._options = options
        self.conninfo: str = make_dsn(None, **options)
        self.connect_timeout = self._connect_timeout(argument)

    def pass_over(self, tried: str) -> None:
        """Try the next host first from now on. libpq itself moves on from a silent one only in a blocking call."""
        if tried == self.conninfo:
            for part in {"host", "hostaddr", "port"} & self._options.keys():
                first, *others = self._options[part].split(",")
                self._options[part] = ",".join([*others, first])
            self.conninfo = make_dsn(None, **self._options)

    def _connect_timeout(self, argument: str) -> float:
        try:
            return max(0, int(self._options["connect_timeout"])) or checks.MAX_SECONDS
        except ValueError:
            raise ValueError(f"connect_timeout in {argument} must be a whole number of seconds") from None

    def __str__(self) -> str:
        where = " ".join(
            f"{part}={self._options[part]}" for part in ("host", "port", "dbname") if part in self._options
        )
        return f"PostgreSQL ({where})" if where else "PostgreSQL"
