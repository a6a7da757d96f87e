"""Streams: what fan-out costs, what a kept message takes on disk, and how fast it is read, found and replayed."""

import statistics
import time
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from itertools import cycle, islice

from benchmarks import queues
from benchmarks.consume import backlog
from benchmarks.harness import Benchmark, Failed, Tally, Trial, check_stored, connected, stop_autovacuum, until
from benchmarks.rows import BYTES, LEVEL, MEBIBYTES, MILLISECONDS, Row, Unit
from benchmarks.steady import BATCH, RATE, SIZE
from wsqueue import Broker, Consumer, Message

DAY = 86_400
#: A minute of a feed of 100 messages a second.
MINUTE = 6000
#: A quiet feed's publishes between two vacuums, which is a minute's worth at 25 a second.
BETWEEN_VACUUMS = 1500


@contextmanager
def _stream(trial, subscribers, retain=DAY):
    """Yields a broker, a new stream, and the names of its subscribers."""
    names = [f"team-{n}" for n in range(subscribers)]
    with Broker(trial.dsn) as broker:
        stream = broker.stream("trades", retain=retain)
        stream.stats()  # creates it
        for name in names:
            stream.subscribe(name)
        yield broker, stream, names


def _trades(payloads):
    return (Message("trade", payload, key=payload["symbol"]) for payload in payloads)


def _check_ready(broker, names, count):
    for name in names:
        if (ready := broker.stats(name)["ready"]) != count:
            raise Failed(f"the queue {name} has {ready} of {count} messages")


def _check_kept(stream, count):
    check_stored([message.payload["seq"] for message in stream.read()], count)


def _work_off(broker, names, count):
    """Consumers handle what the queues have. The first also does the stream's upkeep."""
    with ExitStack() as stack:
        consumers = [stack.enter_context(Consumer(broker, name, len, batch_size=1000)) for name in names]
        until(lambda: all(each.stats()["handled"] == count for each in consumers), "the consumers")


def _upkeep(trial):
    """A new broker's first ``process`` does a step of the upkeep."""
    with Broker(trial.dsn) as broker:
        broker.process("nothing", print)


def in_bulk(trial, subscribers):
    payloads = list(queues.payloads(trial.count))
    with _stream(trial, subscribers) as (broker, stream, names):
        began = time.perf_counter()
        stream.publish_many(_trades(payloads))
        rate = trial.count / (time.perf_counter() - began)
        _check_ready(broker, names, trial.count)
        _check_kept(stream, trial.count)
    return {"rate": rate}


def singly(trial, subscribers):
    """Each publish commits by itself. Without subscribers, it goes to a queue."""
    payloads = list(queues.payloads(trial.count))
    with _stream(trial, subscribers) as (broker, stream, names):
        publish = stream.publish if names else broker.publish
        began = time.perf_counter()
        for payload in payloads:
            publish("trade", payload, key=payload["symbol"])
        rate = trial.count / (time.perf_counter() - began)
        _check_ready(broker, names or ["default"], trial.count)
    return {"rate": rate}


def on_disk(trial, at_a_time):
    """How much the files of all tables and indexes grow for each message, in the second half of the run.

    In the first half, the queues take the room that they then use again and again.
    """
    step = min(at_a_time * BETWEEN_VACUUMS, trial.count // 2)
    trades, sizes = _trades(queues.payloads(trial.count)), {}
    with _stream(trial, 5) as (broker, stream, names), connected(trial.dsn) as sql:
        stop_autovacuum(sql)
        tables = sql("SELECT 'wsqueue.' || tablename FROM pg_tables WHERE schemaname = 'wsqueue'")
        sent = 0
        while chunk := list(islice(trades, step)):
            for batch in queues.batches(chunk, at_a_time):
                stream.publish_many(batch)
            _upkeep(trial)
            _work_off(broker, names, len(chunk))
            sql(f"VACUUM {', '.join(name for (name,) in tables)}")
            sent += len(chunk)
            [(sizes[sent],)] = sql(SIZE)
        _check_kept(stream, trial.count)
    half = max(each for each in sizes if each <= trial.count // 2)
    return {"bytes": (sizes[sent] - sizes[half]) / (sent - half)}


def read(trial):
    tally = Tally(trial.count)
    with _stream(trial, 0) as (_, stream, _), connected(trial.dsn) as sql:
        stream.publish_many(Message("trade", payload) for payload in queues.payloads(trial.count))
        sql("VACUUM ANALYZE")
        began = time.perf_counter()
        for message in stream.read():
            tally.handle(message.payload)
        rate = trial.count / (time.perf_counter() - began)
        tally.wait()
    return {"rate": rate}


def _repeater(stream):
    """The function that publishes so many more messages, by repeating some. Making new ones would take minutes."""
    stream.publish_many(_trades(queues.payloads(MINUTE)))
    again = cycle(list(stream.read()))
    return lambda count: stream.publish_many(islice(again, count))


def seek(trial):
    """The median time to read a minute's messages from the middle, with a tenth of the messages and with all."""
    with _stream(trial, 0) as (_, stream, _):
        add = _repeater(stream)

        def grow(by):
            add(by // 2)
            since = stream.stats()["newest"] + timedelta(microseconds=1)
            add(MINUTE)
            end = stream.stats()["newest"] + timedelta(microseconds=1)
            add(by // 2)
            times = []
            for _ in range(25):
                began = time.perf_counter()
                found = [message.payload for message in stream.read(since=since, until=end)]
                times.append(time.perf_counter() - began)
                if len(found) != MINUTE:
                    raise Failed(f"{len(found)} of {MINUTE} messages were found")
            return statistics.median(times)

        few, many = grow(trial.count // 10), grow(trial.count * 9 // 10)
    return {"seconds": many, "growth": many / few}


def rewind(trial):
    with _stream(trial, 1) as (broker, stream, [name]):
        count = MINUTE + _repeater(stream)(max(1, trial.count - MINUTE))
        _work_off(broker, [name], count)
        since = stream.stats()["oldest"]
        began = time.perf_counter()
        stream.rewind(name, since)
        seconds = time.perf_counter() - began
        _check_ready(broker, [name], count)
    return {"seconds": seconds}


def flow(trial, retentions):
    """Steady traffic for so many retentions. Autovacuum comes round once in each, as it does by default in a minute."""
    retain = trial.count / RATE / retentions
    tally, trades, sizes = Tally(trial.count), _trades(queues.payloads(trial.count)), []

    def consume():
        Consumer(Broker(trial.dsn), "team-0", lambda message: tally.handle(message.payload)).start().wait()

    with (
        queues.running(consume),
        _stream(trial, 1, retain) as (_, stream, _),
        connected(trial.dsn) as sql,
        _naptime(sql, retain),
    ):
        began = time.monotonic()
        for sent in range(0, trial.count, BATCH):
            time.sleep(max(0, began + sent / RATE - time.monotonic()))
            stream.publish_many(islice(trades, BATCH))
            if sent % RATE == 0:
                sizes += sql(SIZE)[0]
        tally.wait()
        time.sleep(retain)
        expired = time.perf_counter()
        lingered = until(lambda: time.sleep(0.05) or stream.stats()["bytes"] == 0, "the deletion") - expired
    first, second = max(sizes[: len(sizes) // 2 + 1]), max(sizes[len(sizes) // 2 :])
    return {"size": second, "growth": second / first, "lingered": lingered}


@contextmanager
def _naptime(sql, seconds):
    sql("ALTER SYSTEM SET autovacuum_naptime = %s", [max(1, round(seconds))])
    sql("SELECT pg_reload_conf()")
    try:
        yield
    finally:
        sql("ALTER SYSTEM RESET autovacuum_naptime")
        sql("SELECT pg_reload_conf()")


def _expiry(name, retain, retentions):
    title = f"A stream that keeps {retain} s, for {retain * retentions} s"
    rows = [
        Row(f"{title}: size of the tables", figure="size", unit=MEBIBYTES),
        Row(f"{title}: that size against the first half", figure="growth", unit=Unit("x"), floor=1.1),
        Row(f"{title}: from expiry to deletion", figure="lingered", unit=Unit(" s"), floor=60),
    ]
    trial = Trial(flow, retentions * retain * RATE, {"retentions": retentions})
    return Benchmark(name, {"wsqueue": trial}, rows, rounds=1, default=False)


_DISK = {"figure": "bytes", "unit": BYTES, "floor": 100, "goal": 50}
BENCHMARKS = [
    Benchmark(
        "stream-publish",
        {
            "wsqueue": Trial(in_bulk, 100_000, {"subscribers": 5}),
            "one subscriber": Trial(in_bulk, 100_000, {"subscribers": 1}),
        },
        [Row("publish_many to five subscribers", against=("one subscriber",), floor=LEVEL, goal=1)],
    ),
    Benchmark(
        "stream-single",
        {"wsqueue": Trial(singly, 1500, {"subscribers": 3}), "a queue": Trial(singly, 1500, {"subscribers": 0})},
        [Row("Single publishes to three subscribers", against=("a queue",), floor=0.5)],
    ),
    Benchmark(
        "stream-disk",
        {
            "wsqueue": Trial(on_disk, 100_000, {"at_a_time": 10_000}),
            "quiet": Trial(on_disk, 6 * 3 * BETWEEN_VACUUMS, {"at_a_time": 3}),
        },
        [
            Row("Disk for a kept message, five subscribers", **_DISK),
            Row("Disk for a kept message, published three at a time", "quiet", **_DISK),
        ],
        rounds=1,
    ),
    Benchmark(
        "stream-read",
        {"wsqueue": Trial(read, 200_000), "our consumer": backlog("wsqueue", 200_000)},
        [Row("Read and decode a stream", against=("our consumer",), floor=1)],
    ),
    Benchmark(
        "stream-seek",
        {"wsqueue": Trial(seek, 10_000_000)},
        [
            Row("Read one minute out of ten million messages", figure="seconds", unit=MILLISECONDS),
            Row("That time against one million's", figure="growth", unit=Unit("x"), floor=2),
        ],
        rounds=1,
    ),
    Benchmark(
        "stream-rewind",
        {"wsqueue": Trial(rewind, 1_000_000)},
        [Row("Rewind a million messages", figure="seconds", unit=MILLISECONDS, floor=1.5, goal=1)],
        rounds=1,
    ),
    # The peak depends on how upkeep and vacuum fall together, which takes many short retentions to vary.
    _expiry("stream-expiry", 6, 25),
    _expiry("stream-steady", 60, 10),
]
