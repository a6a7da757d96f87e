"""``wsqueue stream``, and streams in the other commands."""

import json
import signal
from datetime import timezone

import pytest

from tests.messaging.conftest import drain, payloads, reaches
from tests.streams.conftest import age, numbered
from tests.support import eventually
from wsqueue import Consumer, Message
from wsqueue.monitoring import formatting
from wsqueue.testing import Feed


@pytest.fixture
def stream(broker):
    made = broker.stream("trades", retain=3600)
    made.subscribe("q")
    return made


def printed(text):
    return [json.loads(line)["payload"] for line in text.splitlines()]


def test_create_is_safe_to_repeat_and_only_set_changes_what_is_kept(cli, broker):
    for _ in range(2):
        assert "keeps 7 d, up to 10 GB" in cli("stream", "create", "s", "--retain", "7d", "--max-bytes", "10GB")
    assert "`stream set`" in cli("stream", "create", "s", "--retain", "1h", status=1)
    for less in (("--retain", "0"), ("--max-bytes", "1GiB")):
        assert "add --yes" in cli("stream", "set", "s", *less, status=1)
    assert [broker.stream("s").stats()[name] for name in ("retain", "max_bytes")] == [7 * 86_400, 10**10]
    cli("stream", "set", "s", "--retain", "8d", "--max-bytes", "none")
    assert json.loads(cli("stream", "list", "--json"))["max_bytes"] is None
    cli("stream", "set", "s", "--retain", "90", "--max-bytes", "1.5KiB", "-y")
    assert [broker.stream("s").stats()[name] for name in ("retain", "max_bytes")] == [90, 1536]
    assert cli("stream", "list").splitlines()[1].split()[:4] == ["s", "0", "0", "B"]


def test_publish_and_read(cli, broker, stream):
    cli("publish", "Old", "0.10000000000000000001", "--stream", "trades")
    age(broker, 600)
    lines = '{"n": 1}\n{"n": 2, "note": "\u009b"}\n{"n": 2}'
    options = "--file", "-", "--key-field", "n", "--dedupe-field", "n"
    assert "2 messages to the stream trades" in cli("publish", "New", "--stream", "trades", *options, input=lines)
    stream.publish("Raw", b"\xff")
    assert broker.stats("q")["ready"] == 4 and broker.queues() == ["q"]

    everything = cli("stream", "read", "trades")
    assert everything.isascii() and '"payload":0.10000000000000000001}' in everything
    old, first, second, raw = map(json.loads, everything.splitlines())
    assert (first["type"], first["key"], second["payload"]["note"], raw["payload_base64"]) == (
        "New",
        "1",
        "\x9b",
        "/w==",
    )
    moment = next(stream.read("New")).published_at.astimezone(timezone.utc).isoformat().replace("+00:00", "Z")
    for selection, wanted in [
        (["New", "Old", "--since", "5m"], [first, second]),
        (["--until", "5m"], [old]),
        (["--since", "earliest", "--until", moment], [old]),
        (["--since", first["published_at"], "-n", 1], [first]),
        (["--key", 2], [second]),
    ]:
        assert list(map(json.loads, cli("stream", "read", "trades", *selection).splitlines())) == wanted


def test_follow_prints_each_message_as_it_comes_until_it_is_interrupted(launch, stream, schema):
    stream.publish("t", 1)
    child = launch("stream", "read", "trades", "t", "--follow", "--since", "1h", "--schema", schema)
    assert printed(child.line(60)) == [1]
    stream.publish_many([Message("other", 0), Message("t", 2)])
    assert printed(child.line()) == [2]
    child.send_signal(signal.SIGINT)
    assert child.finish() == []


def test_subscribe_rewind_unsubscribe_and_delete(cli, broker, stream):
    stream.publish_many(numbered(0, 3))
    age(broker, 600)
    stream.publish_many([*numbered(3, 5), Message("other", 0)])
    cli("stream", "subscribe", "trades", "late", "t", "--since", "earliest")
    assert payloads(drain(broker, "late")) == [0, 1, 2, 3, 4]
    assert "--since did nothing" in cli("stream", "subscribe", "trades", "late", "t", "--since", "earliest")

    rewind = "stream", "rewind", "trades", "late", "--since"
    assert "add --yes" in cli(*rewind, "5m", status=1)
    assert "the earliest that it keeps" in cli(*rewind, "2h", "-y", status=1)
    with Consumer(broker, "late", print):
        reaches(broker, "late", consumers=1)
        assert "pause it" in cli(*rewind, "5m", "-y", status=1)
    assert "2 messages" in cli(*rewind, "5m", "-y")
    assert payloads(drain(broker, "late")) == [3, 4]

    assert "first unsubscribe 'late', 'q'" in cli("stream", "delete", "trades", status=1)
    for queue in ("late", "q"):
        cli("stream", "unsubscribe", "trades", queue)
    assert "its 6 messages? There is no terminal" in cli("stream", "delete", "trades", status=1)
    cli("stream", "delete", "trades", "-y")
    assert cli("stream", "list") == "There are no streams yet.\n"


BAD_INPUT = {
    "publish T 1 --stream typo": "no stream 'typo'",
    "publish T 1 --stream trades -q default": "not both",
    "publish T 1 --stream trades --delay 1": "no --delay",
    "ingest ws://127.0.0.1:1 --stream typo": "no stream 'typo'",
    "ingest ws://127.0.0.1:1 --stream trades -q q": "not both",
    "stream set typo --retain 1h": "no stream 'typo'",
    "stream set trades": "--retain or --max-bytes",
    "stream create new --retain soon": "not a time",
    "stream create new --retain 1h --max-bytes lots": "not a size",
    "stream create new --retain 1h --max-bytes 0": "max_bytes",
    "stream read trades --since 2027-01-01T09:30": "no time zone",
    "stream read trades --since 3600": "time ago",
    "stream read trades --until earliest": "--until",
    "stream read trades --follow --until 1m": "not both",
    "stream subscribe trades new a*": "stand alone",
    "stream unsubscribe trades typo": "does not subscribe",
    "stream rewind trades typo --since 1m -y": "does not subscribe",
}


def test_bad_input_names_its_cause_and_changes_nothing(cli, broker, stream):
    for command, cause in BAD_INPUT.items():
        assert cause in cli(*command.split(), status=None), command
    assert (broker.streams(), broker.queues(), stream.stats()["messages"]) == (["trades"], ["q"], 0)


def test_ingest_feeds_a_stream(cli, launch, broker, stream, schema, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Feed(["1", "2"]) as feed:
        child = launch("ingest", feed.url, "--stream", "trades", "--schema", schema)
        reaches(broker, "q", timeout=60, ready=2)
        assert "trades (stream)" in cli("status")
        child.send_signal(signal.SIGTERM)
        child.finish()
    assert payloads(stream.read()) == [1, 2] and broker.queues() == ["q"]


def test_status_shows_streams_and_says_when_nobody_does_their_upkeep(cli, broker, stream):
    stream.publish_many(numbered(0, 1200))
    broker.pause("q")
    broker.pause("unrelated")
    assert ["trades", "1,200"] in [line.split()[:2] for line in cli("status").splitlines()]
    [shown] = json.loads(cli("status", "q", "--json"))["streams"]
    assert (shown["subscribers"], shown["retain"], shown["bytes"]) == (["q"], 3600, stream.stats()["bytes"])
    assert json.loads(cli("status", "unrelated", "--json"))["streams"] == []
    broker.database.query("UPDATE wsqueue.stream SET upkeep_at = now() - '20 min'::interval")
    assert cli("status", "--check", status=1) == "No process has done the upkeep of the stream trades for 20 min.\n"
    with Consumer(broker, "unrelated", print):
        eventually(lambda: stream.stats()["upkeep_age"] < 60)
    assert cli("status", "--check") == "OK\n"


@pytest.mark.parametrize(("count", "text"), [(0, "0 B"), (999, "999 B"), (1540, "1.5 kB"), (25 * 10**15, "25000 TB")])
def test_a_size_has_one_unit(count, text):
    assert formatting.size(count) == text
