import json

import pytest

from wsqueue.cli import fields, publish
from wsqueue.messaging import codec

LINES = ['{"id": 1, "who": {"name": "Zoë\u2028"}, "price": 1.10}', '{"id": 2, "who": {"name": "Al"}}']


def test_one_message_gets_its_options(cli, broker):
    options = "-q", "q", "--key", "k", "--priority", "-3", "--schema-version", 2, "--metadata", '{"a": 1}'
    assert cli("publish", "T", "[1.10]", *options, "--dedupe-id", "d", "--delay", 60) == "Published 1 message to q.\n"
    [m] = broker.peek()
    assert (m.raw, m.key, m.priority, m.schema_version, m.metadata) == ("[1.10]", "k", -3, 2, {"a": 1})
    assert m.state == "delayed"
    assert "skipped 1 duplicate" in cli("publish", "T", "2", "-q", "q", "--dedupe-id", "d")


@pytest.mark.parametrize(
    "content",
    ["{0}\n{1}\n", "{0}\n{1}", "{0}\r\n{1}\r\n", "{0}\r{1}\r", "\ufeff{0}\n\ufeff{1}\n", "\n {0}\t\n\n \r\n{1}\n\n"],
)
def test_a_file_is_read_however_it_was_saved(content, cli, broker, tmp_path):
    (tmp_path / "f").write_bytes(content.format(*LINES).encode())
    cli("publish", "T", "-f", tmp_path / "f", "--key-field", "who.name", "--dedupe-field", "id")
    assert [(m.raw, m.key, m.dedupe_id) for m in broker.peek()] == [(LINES[0], "Zoë\u2028", "1"), (LINES[1], "Al", "2")]


def test_another_encoding_is_read_only_when_it_is_named(cli, broker):
    data = "\n".join(LINES).encode("utf-16")
    assert "line 1: it is not utf-8 text" in cli("publish", "T", "-f", "-", input=data, status=1)
    cli("publish", "T", "-f", "-", "--encoding", "utf-16", input=data)
    assert [m.raw for m in broker.peek()] == LINES


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"id": "secret', "not valid JSON"),
        (b'{"id": NaN}', "NaN is not JSON"),
        (b'{"id": "\xe9"}', "not utf-8"),
        (b'{"secret": 1}', "'id' is missing"),
        (b"[", "one whole value"),
        (b'{"id": 1.5}', "a string or a whole number"),
        (b'{"id": "\\u0000"}', "NUL"),
        pytest.param(b"[" * 5000, "nested", id="deep"),
        pytest.param(b'{"id": 1}' + b" " * 20_000 + b'{"id": 2}', "longer than", id="long"),
    ],
)
def test_a_bad_line_is_named_and_nothing_of_its_file_is_published(line, cause, cli, broker, monkeypatch):
    monkeypatch.setattr(codec, "MAX_BYTES", 10_000)
    data = b'{"id": 1}\n' * 4500 + b"\n" + line + b'\n{"id": 2}\n'  # past the chunks that are sent first
    printed = cli("publish", "T", "-f", "-", "--key-field", "id", input=data, status=1)
    assert "line 4502: " in printed and cause in printed and "secret" not in printed
    assert broker.queues() == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "either PAYLOAD or --file"),
        (["hello"], "not valid JSON"),
        (["-f", "/no/such/file"], "No such file"),
        (["-f", "-", "--dedupe-id", "x"], "--dedupe-field"),
        (["-f", "-", "--encoding", "klingon"], "klingon"),
        (["1", "--metadata", "[]"], "JSON object"),
        (["1", "--delay", "nan"], "delay must be"),
        (["1", "--key", "a", "--key-field", "b"], "not both"),
    ],
)
def test_a_wrong_argument_is_named(arguments, cause, cli, broker):
    assert cause in cli("publish", "T", *arguments, status=None)
    assert broker.queues() == []


def test_a_long_file_reports_its_progress(cli, broker, monkeypatch):
    monkeypatch.setattr(publish, "_PROGRESS_LINES", 2000)
    printed = cli("publish", "T", "-f", "-", input="".join(f"{n}\n" for n in range(4500)))
    assert printed.splitlines() == ["2,000 lines read", "4,000 lines read", "Published 4,500 messages to default."]
    assert [m.payload for m in broker.peek(limit=5000)] == list(range(4500))


def test_a_publisher_killed_halfway_leaves_nothing(launch, broker, server, schema):
    child = launch("publish", "T", "-f", "-", "--schema", schema)
    child.tell("\n".join([json.dumps("x")] * 100_000))
    assert child.line() == "100,000 lines read"
    child.end()
    assert server.sql(f"SELECT last_value FROM {schema}.message_seq")[0][0] > 90_000
    assert broker.queues() == []


@pytest.mark.parametrize(
    ("path", "value"),
    [("a.b", 1), ("c.1.d", 2), ("e.f", 3), ("a.b.c", None), ("c.2", None), ("c.x", None), ("z", None)],
)
def test_a_path_leads_through_objects_and_lists(path, value):
    assert fields.pick({"a": {"b": 1}, "c": [0, {"d": 2}], "e.f": 3}, path) == value
