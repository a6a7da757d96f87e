"""The errors that the SQL functions of streams raise."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from wsqueue.errors import StreamError
from wsqueue.messaging import drivers

_REFUSED = "WQ002"


@contextmanager
def refusals() -> Iterator[None]:
    """Turns what ``wsqueue.refuse`` raises into a StreamError, whichever connection it came over."""
    try:
        yield
    except Exception as error:
        if _REFUSED not in (getattr(error, "code", None), drivers.sqlstate(error)):
            raise
        raise StreamError(str(error).partition("\n")[0].rpartition("refused a statement: ")[2]) from None
