"""Each queue behind the same few names, so that one measurement serves them all.

``install(dsn)``
``publisher(dsn, **options)``, a context manager, yields the function that stores a list of payloads
``consume(dsn, handle, **options)`` calls ``handle`` with each decoded payload, and never returns
``PAYLOADS`` is the query for what is stored, and ``UNFINISHED`` has a row until all of it is acknowledged
"""

import importlib
import json
import random
import threading
from contextlib import ExitStack, contextmanager

from benchmarks.feed import SMALL, message
from benchmarks.harness import Child, apart, peak_memory, processes


def load(name):
    """Only a trial's own process imports its queue."""
    return importlib.import_module(f"{__name__}.{name}")


def payloads(count, size=SMALL):
    """The feed's messages, decoded, and with random padding that PostgreSQL cannot compress away."""
    trade, noise = json.loads(message(0, size)), random.Random(0)
    for seq in range(count):
        length = len(trade["note"]) - len(str(seq)) + 1
        yield {**trade, "seq": seq, "note": noise.randbytes(length // 2 + 1).hex()[:length]}


def batches(items, size):
    return (items[start : start + size] for start in range(0, len(items), size))


def fill(queue, trial, **options):
    """Publish a trial's messages from another process, which keeps them out of the consumer's memory."""

    def publish():
        with queue.publisher(trial.dsn, **options) as store:
            store(list(payloads(trial.count, trial.size)))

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
