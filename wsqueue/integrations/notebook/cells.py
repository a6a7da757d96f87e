"""Notebook cells: which one is running, and what each has started, so that running it again replaces that.

Outside a Jupyter kernel there are no cells, and nothing here does anything. A dropped reference is no sign that a
service is unwanted: programs start consumers and forget them, and a notebook's history keeps everything it has shown.
"""

from __future__ import annotations

import contextvars
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Cell(NamedTuple):
    """One execution of a cell."""

    shell: Any  # IPython's
    id: str | None  # which some front ends do not send
    code: str
    execution: str


def current() -> Cell | None:
    """The cell that this thread is executing."""
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
    if get_shell is None or threading.current_thread() is not threading.main_thread():
        return None
    shell = get_shell()
    request = getattr(shell, "parent_header", None) or {}
    if request.get("msg_type") != "execute_request":
        return None
    return Cell(shell, request["metadata"].get("cellId"), request["content"]["code"], request["msg_id"])


def with_output_cell(target: Callable[[], object]) -> Callable[[], object]:
    """Tell a new thread which cell gets its output, if the kernel is ipykernel 6.

    That kernel otherwise follows the ids of the thread's ancestors. Ids are reused, so they can form a cycle, and the
    thread then hangs for ever at its first ``print`` or log message.
    """
    if getattr(sys.modules.get("ipykernel"), "version_info", [None])[0] != 6:
        return target
    headers = {each: value for each, value in contextvars.copy_context().items() if each.name == "parent_header"}

    def run() -> object:
        for variable, header in headers.items():
            variable.set(header)
        return target()

    return run


class Output:
    """A place under a cell whose content any thread can replace. It appears when it is first shown."""

    def __init__(self, shell: Any):
        self._shell = shell
        self._id = os.urandom(16).hex()
        self._shown = False

    def show(self, html: str, text: str) -> None:
        data = {"text/html": html, "text/plain": text}
        self._shell.display_pub.publish(data, transient={"display_id": self._id}, update=self._shown)
        self._shown = True


class Origin(NamedTuple):
    place: object  # equal for the things that replace each other
    execution: str


def origin(thing: object) -> Origin | None:
    """Where the thing is being made or started, if that is in a cell."""
    if (cell := current()) is None:
        return None
    # Two cells can have the same text, so without an id only a thing that looks the same is a replacement.
    return Origin((type(thing), cell.id or (cell.code, repr(thing))), cell.execution)


class Registry(Generic[T]):
    """The objects that cells have made or started, by origin. It does not keep them alive."""

    def __init__(self) -> None:
        self._origins: weakref.WeakKeyDictionary[T, Origin] = weakref.WeakKeyDictionary()

    def all(self) -> list[T]:
        return list(self._origins)

    def add(self, thing: T, origin: Origin | None) -> None:
        """Record that this execution uses the object. It goes on belonging to the first cell that added it."""
        if origin is not None:
            self._origins[thing] = Origin(self._origins.get(thing, origin).place, origin.execution)

    def replaced_at(self, origin: Origin | None) -> list[T]:
        """The things of the same kind from the same cell's earlier executions."""
        if origin is None:
            return []
        noted = list(self._origins.items())
        return [thing for thing, old in noted if old.place == origin.place and old.execution != origin.execution]
