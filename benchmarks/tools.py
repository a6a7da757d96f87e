"""What surrounds the main paths: starting a program, the command line, pandas, repairs, and the integrations."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import queues
from benchmarks.feed import message
from benchmarks.harness import Benchmark, Failed, Trial, connected
from benchmarks.rows import MILLISECONDS, Row
from wsqueue import Broker, Message

LINES = 200_000


def python(*arguments, rounds=1):
    """The median seconds of a whole process, and its output. Its modules are compiled, as pip leaves them."""
    with tempfile.TemporaryDirectory() as cache:
        env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
        warm_up = ["-m", "wsqueue", "--help"] if arguments[0] == "-m" else arguments
        subprocess.run([sys.executable, *warm_up], env=env, capture_output=True, check=True)
        times = []
        for _ in range(rounds):
            began = time.perf_counter()
            output = subprocess.run([sys.executable, *arguments], env=env, capture_output=True, check=True).stdout
            times.append(time.perf_counter() - began)
    return statistics.median(times), output


def _check(what, found, expected):
    if found != expected:
        raise Failed(f"{what} gave {found} messages, of {expected}")


def _rate(what, call, count):
    began = time.perf_counter()
    _check(what, call(), count)
    return count / (time.perf_counter() - began)


def start(trial, code):
    return {"seconds": python("-c", code, rounds=trial.count)[0]}


def commands(trial):
    """A file's way into a stream and out again. The commands' rates include the start of their processes."""
    with tempfile.TemporaryDirectory() as folder, Broker(trial.dsn) as broker:
        file = Path(folder, "trades.jsonl")
        file.write_text("".join(f"{message(seq, trial.size)}\n" for seq in range(trial.count)), encoding="utf-8")
        stream, command = broker.stream("trades", retain=3600), ("-m", "wsqueue", "--dsn", trial.dsn)
        stream.declare()
        publishing, _ = python(*command, "publish", "trade", "--stream", "trades", "--file", file)
        reading, output = python(*command, "stream", "read", "trades")
        _check("stream read", output.count(b"\n"), trial.count)
        stream.to_pandas(limit=1)
        return {
            "publish": trial.count / publishing,
            "read": trial.count / reading,
            "pandas": _rate("to_pandas", lambda: len(stream.to_pandas()), trial.count),
        }


def repairs(trial):
    """Discarding messages that wait in blocks, and redriving and then discarding dead letters."""
    with Broker(trial.dsn) as broker, connected(trial.dsn) as sql:

        def publish(**options):
            broker.publish_many(
                (Message("trade", each, key=each["seq"] % 1000) for each in queues.payloads(trial.count)), **options
            )

        def bury():
            sql("UPDATE wsqueue.message SET state = 'dead', due = now(), error = 'E', error_group = 1, error_line = 1")

        publish()
        ids = range(1, trial.count + 1)
        rates = {"discard": _rate("discard", lambda: broker.discard("default", ids), trial.count)}
        publish(delay=3600)  # which makes rows
        bury()
        rates["redrive"] = _rate("redrive", lambda: broker.redrive("default"), trial.count)
        bury()
        return rates | {"discard_dead": _rate("discard_dead", lambda: broker.discard_dead("default"), trial.count)}


_IMPORTS = {
    name: Trial(start, 7, {"code": f"from wsqueue import {name}"})
    for name in ("WebSocketSource", "Broker", "RateLimiter")
}
BENCHMARKS = [
    Benchmark(
        "import",
        {**_IMPORTS, "websockets.sync": Trial(start, 7, {"code": "import websockets.sync.client"})},
        [
            Row(f"Start Python and import {name}", name, ("websockets.sync",), figure="seconds", unit=MILLISECONDS)
            for name in _IMPORTS
        ],
        rounds=1,
        database=False,
    ),
    Benchmark(
        "commands",
        {"wsqueue": Trial(commands, LINES)},
        [
            Row("wsqueue publish, a file of 200,000 lines", figure="publish"),
            Row("wsqueue stream read, 200,000 messages", figure="read"),
            Row("to_pandas, 200,000 messages", figure="pandas"),
        ],
        rounds=1,
    ),
    Benchmark(
        "repairs",
        {"wsqueue": Trial(repairs, 100_000)},
        [
            Row("Discard 100,000 waiting messages by id", figure="discard"),
            Row("Redrive 100,000 dead letters", figure="redrive"),
            Row("Discard 100,000 dead letters", figure="discard_dead"),
        ],
        rounds=1,
    ),
]
