"""Patterns over dot-separated names: ``*`` is one word and ``#`` is any number of words, none included."""

from __future__ import annotations

import re
from collections.abc import Iterable

from wsqueue.core import checks


class Pattern:
    def __init__(self, text: str):
        self.text = checks.name("pattern", text)
        self._words = text.split(".")
        for word in self._words:
            if len(word) > 1 and ("*" in word or "#" in word):
                raise ValueError(f"in the pattern {text!r}, * and # must each stand alone between dots")

    def matches(self, name: str) -> bool:
        words = name.split(".")
        # How many words the pattern so far can have used. Following all choices at once needs no backtracking.
        used = {0}
        for expected in self._words:
            if expected == "#":
                used = set(range(min(used), len(words) + 1))
            else:
                used = {n + 1 for n in used if n < len(words) and expected in ("*", words[n])}
            if not used:
                return False
        return len(words) in used


def to_regex(patterns: Iterable[Pattern]) -> str:
    """A regular expression that matches a dot and a name, if any of the patterns matches that name.

    It is for PostgreSQL, whose engine does not backtrack.
    """
    wildcards = {"*": r"\.[^.]*", "#": r"(?:\..*)?"}
    choices = (
        "".join(wildcards.get(word) or re.escape(f".{word}") for word in pattern.text.split("."))
        for pattern in patterns
    )
    return f"^(?:{'|'.join(choices)})$"
