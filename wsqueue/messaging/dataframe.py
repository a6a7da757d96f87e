"""Messages as a table for pandas."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from wsqueue.messaging.message import StoredMessage

_OWN_COLUMNS = ("id", "published_at", "type", "key")


def to_pandas(messages: Iterable[StoredMessage]) -> Any:
    """A payload that is no JSON object goes in the column ``payload``."""
    try:
        import pandas  # type: ignore[import-untyped]
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("to_pandas needs pandas: install wsqueue with the extra [pandas]") from error

    own, fields = [], []
    for message in messages:
        payload = message.payload
        own.append((message.id, message.published_at, message.type, message.key))
        fields.append(payload if isinstance(payload, dict) else {"payload": payload})
    table = pandas.DataFrame(own, columns=_OWN_COLUMNS).astype({"id": "int64"})
    table["published_at"] = pandas.to_datetime(table["published_at"], utc=True)
    payloads = pandas.DataFrame(fields, index=table.index)
    for name in payloads.select_dtypes("float").columns:  # with gaps, pandas makes floats of integers, and rounds them
        values = [each.get(name) for each in fields] if payloads[name].hasnans else [0.0]
        if all(value is None or type(value) is int for value in values):
            fits = all(value is None or -(2**63) <= value < 2**63 for value in values)
            payloads[name] = pandas.Series(values, dtype="Int64" if fits else object)
    taken = {*_OWN_COLUMNS, *payloads.columns}
    for name in _OWN_COLUMNS:
        renamed = name
        while renamed in taken:
            renamed = f"payload.{renamed}"
        payloads = payloads.rename(columns={name: renamed})
    return pandas.concat([table, payloads], axis=1)
