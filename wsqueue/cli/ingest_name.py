"""The name that ``wsqueue ingest`` gives a feed when there is no ``--name``.

Two feeds into one queue must not share a name, or the second would only stand by. But the name finds the checkpoint, so
for a feed that resumes it must not change with the credentials.
"""

from __future__ import annotations

import hashlib
import json
import re
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import click

from wsqueue import Broker

_CREDENTIAL = re.compile(
    r"token|secret|passw|passphrase|signature|credential|jwt|ticket|session|expires|nonce|^x-amz-|^sig$|^sign$"
    r"|^auth(?!or(?!i[sz]))|(api|access|app|listen|client)[-_]?key",
    re.IGNORECASE,
)


def default_name(broker: Broker, queue: str, url: str, frames: list[str], *, resumes: bool) -> str:
    """Raises a usage error if the feed may be one whose checkpoint is saved under another default name."""
    exact = f"{queue[:100]}-{_digest([url, frames])}"
    if not resumes:
        return exact
    parts = urlsplit(url.strip())
    query = [pair for pair in parse_qsl(parts.query, keep_blank_values=True) if not _CREDENTIAL.search(pair[0])]
    host = f"{queue[:100]}-{_digest(parts.hostname)}"
    name = f"{host}-{_digest([parts.port, parts.path, query, [_without_credentials(frame) for frame in frames]])}"
    saved = broker.admin.checkpoint_names()
    for known in (name, exact):  # version 0.1.0 saved checkpoints under the exact name
        if known in saved:
            return known
    similar = re.compile(rf"({re.escape(host)}|{re.escape(queue[:100])})-[0-9a-f]{{8}}")
    if others := sorted(filter(similar.fullmatch, saved)):
        raise click.UsageError(
            f"The queue has a checkpoint of a feed with another URL or other frames. To resume that feed, give --name"
            f" {' or '.join(others)}. For a new feed, give any other --name."
        )
    return name


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:8]


def _without_credentials(frame: str) -> Any:
    try:
        return json.loads(
            frame.replace("{checkpoint}", "0"),
            object_pairs_hook=lambda pairs: [pair for pair in pairs if not _CREDENTIAL.search(pair[0])],
        )
    except (ValueError, RecursionError):
        return frame
