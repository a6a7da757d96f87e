"""Each queue behind the same few names, so that one measurement serves them all.

``install(dsn)``
``publisher(dsn, **options)``, a context manager, yields the function that stores a list of payloads
``one_by_one(dsn, **options)``, where a queue has it, is the same with a commit for each payload
``consume(dsn, handle, **options)`` calls ``handle`` with each decoded payload, and never returns
``stored(dsn)`` gives the numbers of the stored messages, and may consume them
``watcher(dsn)``, a context manager, yields the function that tells whether all that is due has been acknowledged
``ingest(dsn, feed, **options)``, where a queue has it, stores a feed
``server()``, where a queue is not in PostgreSQL, is a context manager that yields the ``dsn`` for the others
"""

import importlib
import threading
from contextlib import ExitStack, contextmanager, nullcontext

import msgspec

from benchmarks.feed import SMALL, message
from benchmarks.harness import Child, apart, connected, peak_memory, processes


def load(name):
    """Only a trial's own process imports its queue."""
    return importlib.import_module(f"{__name__}.{name}")


@contextmanager
def installed(name, trial):
    """Yields the queue's module, and the ``dsn`` at which the queue is ready."""
    queue = load(name)
    with queue.server() if hasattr(queue, "server") else nullcontext(trial.dsn) as dsn:
        apart(queue.install, dsn)  # it may start threads, and this process has yet to fork
        yield queue, dsn


@contextmanager
def watching(unfinished, dsn):
    """The ``watcher`` of a queue for which this query has a row until all is acknowledged."""
    with connected(dsn) as sql:
        sql("SET jit = off")
        yield lambda: not sql(unfinished)


def payloads(count, size=SMALL, binary=False):
    """The feed's messages: decoded, or with ``binary`` their text as ``bytes``."""
    return map(str.encode if binary else msgspec.json.decode, (message(seq, size) for seq in range(count)))


def batches(items, size):
    return (items[start : start + size] for start in range(0, len(items), size))


def fill(queue, dsn, trial, binary=False, **options):
    """Publish a trial's messages from another process, which keeps them out of the consumer's memory."""

    def publish():
        with queue.publisher(dsn, **options) as store:
            store(list(payloads(trial.count, trial.size, binary)))

    apart(publish)


@contextmanager
def running(work, copies=1):
    """Run the endless ``work()`` in processes. Yields the function that ends them and gives their peak memory."""
    enough = processes.Event()

    def serve():
        threading.Thread(target=work, daemon=True).start()
        while not enough.wait(1) and processes.parent_process().is_alive():
            pass
        return peak_memory()

    def finish():
        enough.set()
        return max(child.result() for child in children)

    with ExitStack() as stack:
        children = [stack.enter_context(Child(serve)) for _ in range(copies)]
        yield finish
