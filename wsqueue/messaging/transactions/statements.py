"""What a user's SQL does to its transaction and its session, as far as its text shows. Pure."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

_FLAGS = re.IGNORECASE | re.DOTALL | re.VERBOSE


class _Search:
    """A pattern that is tried only on text that has one of its ``words``, which is many times quicker."""

    def __init__(self, words: str, pattern: str):
        self._words = words.split()
        self._pattern = re.compile(pattern, _FLAGS)

    def found_in(self, lowered: str) -> bool:
        return any(word in lowered for word in self._words) and bool(self._pattern.search(lowered))


# SQL up to the next semicolon or comment, passing over whatever is quoted.
_CODE = re.compile(
    r"""(?: [^;'"$/-]+
          | (?<=e)(?<![\w$]e) '(?:[^'\\]+|\\.?|'')*'?
          | '[^']*'?
          | "[^"]*"?
          | (?<![\w$]) \$((?:[^\W\d]\w*)?)\$ .*? (?:\$(?-i:\1)\$|\Z)
          | \$ | /(?!\*) | -(?!-)
        )*""",
    _FLAGS,
)
_LINE_COMMENT = re.compile(r"--[^\r\n]*")
_COMMENT_MARK = re.compile(r"/\*|\*/")

_PLAIN = re.compile(r"(insert|update|delete|merge)\b", _FLAGS)
_TO_SAVEPOINT = re.compile(r"rollback (\s+(work|transaction))? \s+to\b", _FLAGS)
_ENDS = re.compile(r"(commit|end|rollback|abort)\b | prepare\s+transaction\b(?!\s*(\(|as\b))", _FLAGS)
_FUNCTION_BODY = re.compile(r"create\b.*\bbegin\s+atomic\b(?!\s*end$)", _FLAGS)  # its semicolons go on until an END
_READS = re.compile(r"\( | (select|with|values|table|show|set|reset|savepoint|release|declare|fetch|close)\b", _FLAGS)
_WRITES = _Search("into delete update", r"\b(into|delete)\b | \bupdate\b.*\bset\b")
_READ_ONLY = _Search("only", r"read(\s+|_)only")

_SET = re.compile(
    r"""\b(?:re)?set \s+ (?: (local)\s+ | session\s+(?!authorization|characteristics) )?
        (time\s+zone | session\s+\w+ | [\w."]+)""",
    _FLAGS,
)
_SET_CONFIG = re.compile(r"\bset_config \s*\(\s* (?:'([\w.]+)')? ( (?:[^()]|\([^()]*\))*? ,\s*true\s*\) )?", _FLAGS)
_SETTING_NAMES = {
    "time zone": ("timezone",),
    "schema": ("search_path",),
    "names": ("client_encoding",),
    "xml": ("xmloption",),
    "session authorization": ("session_authorization", "role"),
    "session characteristics": tuple(f"default_transaction_{x}" for x in ("isolation", "read_only", "deferrable")),
    "transaction": (),
    "constraints": (),
}
_SESSION_OBJECTS = _Search(
    "temp listen prepare hold advisory",
    r"""\b(create|into) \s+ (or\s+replace\s+)? ((global|local)\s+)? temp(orary)?\b | \bpg_temp\b
        | ^(listen|prepare)\b | \bwith\s+hold\b | \bpg_(try_)?advisory_lock""",
)

#: Stands for the name of a setting that is among the statement's parameters.
IN_PARAMETERS = "?"


class Traits(NamedTuple):
    """What holds for any of the statements in one string."""

    ends: bool = False  # it commits or rolls back the whole transaction
    writes: bool = False  # it is no mere query or setting
    plain: bool = True  # all are INSERT, UPDATE, DELETE or MERGE, which leave the role as it is
    to_savepoint: bool = False  # ROLLBACK TO
    read_only: bool = False  # it may make the transaction read-only
    session_objects: bool = False  # it may make a temporary table, a session lock or the like
    settings: tuple[str, ...] = ()  # what it may set for the session
    local_settings: tuple[str, ...] = ()  # what it sets for the transaction

    @property
    def affects_session(self) -> bool:
        """Whether it does more than read and write."""
        return self.ends or self.read_only or self.session_objects or bool(self.settings or self.local_settings)


def examine(sql: str) -> Traits:
    return _examine_short(sql) if len(sql) < 2000 else _examine(sql)


def _examine(sql: str) -> Traits:
    traits, in_function = Traits(), False
    for statement in _split(sql):
        if in_function:
            in_function = statement.lower() != "end"
        elif _PLAIN.match(statement):
            traits = traits._replace(writes=True)
        elif _TO_SAVEPOINT.match(statement):
            traits = traits._replace(to_savepoint=True)
        elif _ENDS.match(statement):
            traits = traits._replace(ends=True)
        elif statement:
            in_function = bool(_FUNCTION_BODY.match(statement))
            lowered = statement.lower()
            changed = list(_settings(lowered))
            traits = traits._replace(
                plain=False,
                writes=traits.writes or not _READS.match(lowered) or _WRITES.found_in(lowered),
                read_only=traits.read_only or _READ_ONLY.found_in(lowered),
                session_objects=traits.session_objects or _SESSION_OBJECTS.found_in(lowered),
                settings=(*traits.settings, *(name for name, local in changed if not local)),
                local_settings=(*traits.local_settings, *(name for name, local in changed if local)),
            )
    return traits


_examine_short = functools.lru_cache(maxsize=1024)(_examine)


def _split(sql: str) -> Iterator[str]:
    """The statements, without their comments and the white space around them."""
    if ";" not in sql and "--" not in sql and "/*" not in sql:
        yield sql.strip()
        return
    pieces, position = [], 0
    while position <= len(sql):
        code = _CODE.match(sql, position)
        assert code is not None  # the pattern matches the empty string
        pieces.append(code[0])
        position = code.end()
        if comment := _LINE_COMMENT.match(sql, position):
            position = comment.end()
        elif sql.startswith("/*", position):
            position = _end_of_comment(sql, position)
        else:
            yield " ".join(pieces).strip()
            pieces, position = [], position + 1


def _end_of_comment(sql: str, start: int) -> int:
    depth = 0  # PostgreSQL's comments nest
    for mark in _COMMENT_MARK.finditer(sql, start):
        depth += 1 if mark[0] == "/*" else -1
        if not depth:
            return mark.end()
    return len(sql)


def _settings(statement: str) -> Iterator[tuple[str, bool]]:
    """The names that a lower-case statement may set, each with whether that is for the transaction only."""
    if statement.startswith(("set", "reset", "do")):
        for local, spelled in _SET.findall(statement):
            name = " ".join(spelled.replace('"', "").split())
            yield from ((each, bool(local)) for each in _SETTING_NAMES.get(name, (name,)))
    for name, local in _SET_CONFIG.findall(statement) if "set_config" in statement else ():
        yield name or IN_PARAMETERS, bool(local)
