"""A progress bar for a ``take`` that keeps a notebook's cell waiting."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from wsqueue.core.service import start_thread
from wsqueue.integrations.notebook import cells

_TICK = 0.25


@contextmanager
def progress(count: Callable[[], int], total: int) -> Iterator[None]:
    """Show ``count()`` while the block runs.

    Another thread draws and clears the bar: an interrupt while the caller cleared it would lose the items taken.
    """
    if (cell := cells.current()) is None:
        yield
        return
    over = threading.Event()
    try:
        start_thread("progress", lambda: _follow(_output(cell), count, total, over))
        yield
    finally:
        over.set()


@functools.lru_cache(maxsize=1)
def _output(cell: cells.Cell) -> cells.Output:
    """Cached, so that all the calls of ``take`` in one cell share a bar."""
    return cells.Output(cell.shell)


def _follow(output: cells.Output, count: Callable[[], int], total: int, over: threading.Event) -> None:
    if over.wait(_TICK):
        return
    while not over.is_set():
        done = min(count(), total)
        text = f"{done:,} of {total:,} items"
        output.show(f'<progress value="{done}" max="{total}"></progress> {text}', text)
        over.wait(_TICK)
    output.show("", "")
