import os
import pty
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cli.support import bury, fail
from tests.support import eventually
from wsqueue import Ingest, Message, Reject, Retry, WebSocketSource
from wsqueue.testing import Feed


@pytest.fixture
def letters(broker):
    """The dead letters 1, 2 and 3, and the ready message 4."""
    for reason in ("no order 10001", "no order 10002", "timeout"):
        bury(broker, [Message("T", reason)], reason)
    broker.publish("T", "alive")
    return lambda: [m.id for m in broker.dead_letters("default")]


@pytest.mark.parametrize(
    ("which", "left"),
    [(["1", "3"], [2]), (["--error", "no order"], [3]), (["--error", "order 10002"], [1, 3]), (None, [])],
)
@pytest.mark.parametrize("command", ["redrive", "discard"])
def test_only_the_chosen_dead_letters_are_touched(command, which, left, cli, broker, letters):
    if command == "redrive":
        cli("redrive", "default", *which or ["--all"])
    else:
        cli("discard", "default", "--yes", *which or ["--dead"])
    assert letters() == left
    assert broker.stats()["ready"] == (4 - len(left) if command == "redrive" else 1)


def test_discard_dead_deletes_only_what_is_dead_and_has_the_error(broker):
    bury(broker, [Message("T", n) for n in range(2)], "100% wrong")
    bury(broker, [Message("T", 3)], "other")
    broker.redrive("default", [1])
    with pytest.raises(ValueError, match="error must have 1 to"):  # it would match all
        broker.discard_dead("default", error="")
    assert broker.discard_dead("default", error="0% w") == 1
    assert [m.id for m in broker.dead_letters("default")] == [3]
    assert broker.discard_dead("default") == 1 and [m.id for m in broker.peek()] == [1]


@pytest.mark.parametrize("which", [["--dead"], ["--error", "no"]])
def test_discard_spares_what_was_redriven_or_died_while_it_asked(which, cli, broker, monkeypatch):
    def meanwhile(question, yes):
        assert "3 dead letters" in question
        broker.redrive("default", [2])
        bury(broker, [Message("T", 4)], "no")  # 2 dies again
        bury(broker, [Message("T", 5)], "no")  # 4 dies
        broker.discard("default", [5])
        broker.redrive("default", [1])

    bury(broker, [Message("T", n) for n in range(3)], "no")
    monkeypatch.setattr("wsqueue.cli.confirm.ask", meanwhile)
    assert cli("discard", "default", *which) == "Deleted 1 message.\n"
    assert [m.id for m in broker.peek()] == [1] and [m.id for m in broker.dead_letters("default")] == [2, 4]


@pytest.mark.parametrize(
    ("command", "failure", "change"),
    [
        ("discard default --dead -y", Reject("no"), "state = 'ready', due = NULL"),
        ("redrive default --error no", Reject("no"), "error = 'timeout'"),
        ("retry-now default --all", Retry(3600), "state = 'delayed'"),
    ],
)
def test_messages_are_selected_under_the_lock_that_changes_them(command, failure, change, cli, broker, server, schema):
    fail(broker, [Message("T", 1), Message("T", 2)], failure)
    with ThreadPoolExecutor(1) as pool:
        with broker.transaction() as conn:
            conn.cursor().execute(f"SELECT {schema}.lock_queue('default')")
            output = pool.submit(cli, *command.split())
            eventually(lambda: server.sql("SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"))
            conn.cursor().execute(f"UPDATE {schema}.message SET {change} WHERE id = 1")
        assert " 1 " in output.result()


def test_an_unclear_choice_touches_nothing_and_a_missed_id_fails(cli, letters):
    for arguments in (["redrive"], ["redrive", "1", "--all"], ["discard", "-y"], ["discard", "-y", "--error", ""]):
        assert "exactly one of" in cli(arguments[0], "default", *arguments[1:], status=2)
    assert "no dead letter" in cli("discard", "default", "-y", "--error", "%", status=1)
    assert letters() == [1, 2, 3]
    assert "Redrove 1 dead letter, but missed 2" in cli("redrive", "default", 1, 4, 99, status=1)


@pytest.mark.parametrize(
    "command", ["purge default", "discard default 1", "checkpoint f --set 2", "checkpoint f --forget"]
)
def test_without_a_terminal_nothing_is_destroyed_unless_told_so(command, cli, broker, letters):
    broker.set_checkpoint("f", 1)
    assert "--yes" in cli(*command.split(), input="y\n", status=1)
    assert (letters(), broker.checkpoint("f")) == ([1, 2, 3], 1)
    cli(*command.split(), "--yes")
    assert (letters(), broker.checkpoint("f")) != ([1, 2, 3], 1)


@pytest.mark.parametrize(("answer", "status", "left"), [(b"\n", 1, 4), (b"y\n", 0, 0)])
def test_a_terminal_is_asked_and_the_default_is_no(answer, status, left, broker, schema, letters):
    keyboard, terminal = pty.openpty()
    try:
        os.write(keyboard, answer)
        command = [sys.executable, "-m", "wsqueue", "purge", "default", "--schema", schema]
        done = subprocess.run(command, stdin=terminal, capture_output=True, text=True)
    finally:
        os.close(keyboard)
        os.close(terminal)
    assert "1 ready, 0 delayed, 3 dead?" in done.stderr
    assert (done.returncode, len(letters()) + broker.stats()["ready"]) == (status, left)


def test_retry_now_for_all_leaves_scheduled_messages_alone(cli, broker):
    fail(broker, [Message("T", 1), Message("T", 2)], Retry(3600))
    scheduled = broker.publish("T", 3, delay=3600)
    assert "2 messages" in cli("retry-now", "default", "--all")
    assert broker.stats()["delayed"] == 1
    cli("retry-now", "default", scheduled)
    assert broker.stats()["ready"] == 3


def test_pause_and_resume(cli, broker):
    broker.publish("T", 1)
    assert cli("pause", "default") == "Paused default, with 1 message ready.\n"
    assert cli("pause", "default") == "default was paused already.\n"
    assert broker.process("default", lambda message: None) == 0
    cli("resume", "default")
    assert broker.process("default", lambda message: None) == 1


def test_pause_works_when_counting_times_out(cli, broker, schema, monkeypatch):
    monkeypatch.setattr("wsqueue.monitoring.reports.COUNT_TIMEOUT", 0.05)
    broker.publish("T", 1)
    with broker.transaction() as conn:
        conn.cursor().execute(f"LOCK {schema}.receipt")
        assert cli("pause", "default") == "Paused default.\n"
    assert broker.stats()["paused"]


def test_a_checkpoint_is_shown_and_moved_and_forgotten_only_after_its_ingest(cli, broker):
    broker.migrate()
    assert "no ingest" in cli("checkpoint", "shop", status=1)
    assert "not valid JSON" in cli("checkpoint", "shop", "--set", "abc", "-y", status=1)
    cli("checkpoint", "shop", "--set", '{"seq": 7}', "-y")
    assert cli("checkpoint", "shop") == '{"seq": 7}\n'
    with Feed() as feed, Ingest(broker, WebSocketSource(feed.url, proxy=None), "q", name="shop") as ingest:
        eventually(lambda: ingest.stats()["leader"])
        assert "is running" in cli("checkpoint", "shop", "--forget", "-y", status=1)
    assert cli("status", "--check", status=1) == "The ingest shop is not running.\n"
    cli("checkpoint", "shop", "--forget", "-y")
    assert cli("status", "--check") == "OK\n"


@pytest.mark.parametrize("command", ["redrive", "discard -y"])
def test_a_group_or_one_of_its_texts_can_be_chosen(command, cli, broker, letters, caplog):
    broker.process("default", reject_elsewhere)
    group = broker.admin.dead_groups("default", 1)[0].code
    assert "twelve hexadecimal" in cli(*command.split(), "default", "--group", "x", status=1)
    assert "is in the group 000" in cli(*command.split(), "default", "--group", "0" * 12, status=1)
    assert "is empty" in cli(*command.split(), "default", "--group", group, "--error", "", status=2)
    assert " 1 " in cli(*command.split(), "default", "--group", group, "--error", "timeout")
    with caplog.at_level("INFO", "wsqueue"):
        said = cli(*command.split(), "default", "--group", group)
    assert " 2 " in said and said.rstrip(".\n") in caplog.text and letters() == [4]


def reject_elsewhere(message):
    raise Reject("timeout")
