"""Keys may be secrets, and may be long, so only their hashes are kept.

A key's text alone counts: ``7``, ``"7"`` and ``b"7"`` are one tenant.
"""

from __future__ import annotations

import hashlib
import sys
from uuid import UUID

Key = str | bytes | int | UUID | None
KeyId = str | int

#: Stands for the calls that name no key. Pausing it pauses every key.
NO_KEY = ""

_DIGEST = hashlib.blake2b(digest_size=16)  # quicker to copy than to make
_WIDE_HASH = sys.hash_info.width >= 64 and not sys.hash_info.cutoff and sys.hash_info.algorithm.startswith("siphash")


def digest(key: Key) -> str:
    """The same in every process."""
    if key is None:
        return NO_KEY
    hashed = _DIGEST.copy()
    hashed.update(_encoded(key))
    return hashed.hexdigest()


def fingerprint(key: Key) -> KeyId:
    """Good in this process and its forks only, but several times as quick."""
    if key is None or not _WIDE_HASH:
        return digest(key)
    # An ASCII string has the hash of its bytes, and remembers it.
    return hash(key if type(key) is str and key.isascii() else _encoded(key))


def _encoded(key: Key) -> bytes:
    if isinstance(key, str):
        return key.encode("utf-8", "surrogatepass")
    if isinstance(key, (int, UUID)):
        return str(int(key) if isinstance(key, int) else key).encode()  # an enum's member is its value
    if isinstance(key, bytes):
        return key
    raise TypeError(f"key must be a str, bytes, int or UUID, not {type(key).__name__}")
