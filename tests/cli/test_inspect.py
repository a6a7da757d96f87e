import json
import re

import pytest
from click.testing import CliRunner

from tests.cli.support import bury, fail
from wsqueue import Message, Reject, testing
from wsqueue.cli import main

HOSTILE = "[bold]x[/nothing] :smile: \x1b]0;title\x07\x9b2J\u202e\r"


def test_peek_shows_messages_and_takes_none(cli, broker):
    broker.publish_many([Message("Orders.Placed", {"n": n}, key="ada") for n in range(3)], queue="orders")
    assert cli("peek", "-n", 2).splitlines()[2].split() == [
        "2",
        "orders",
        "Orders.Placed",
        "ada",
        "ready",
        "-",
        '{"n":1}',
    ]
    assert broker.stats("orders")["ready"] == 3


def test_json_keeps_each_payload_exact_and_on_one_line(cli, broker):
    broker.publish_many([Message.from_json("T", '[1e400,\n0.10, "é😀\u009b"]'), Message("T", b"\xff")])
    text, binary = cli("peek", "--json").splitlines()
    assert text.isascii() and json.loads(text, parse_float=str)["payload"] == ["1e400", "0.10", "é😀\u009b"]
    assert json.loads(binary)["payload_base64"] == "/w=="


def test_dead_letters_are_grouped_by_type_and_place_with_their_texts(cli, broker):
    def handler(message):
        if "@" in message.payload:
            raise Reject(f"cannot mail {message.payload}")
        raise Reject(f"code {message.payload}")

    payloads = [f"user{n}@example.com" for n in range(30)] + ["4001", "5003", "5003"]
    broker.process("default", handler, limit=broker.publish_many(Message("T", each) for each in payloads))
    mail, *texts, rest, codes, first, second = cli("dead", "default").splitlines()
    group = re.fullmatch(
        r"30 x \S*Reject at test_inspect.py:\d+ in handler \(group (\w+), the latest at .* UTC\)", mail
    )[1]
    assert len(texts) == 5 and "and 25 dead letters with other texts" in rest and codes.startswith("3 x ")
    assert re.fullmatch(r"  2 x \S+ code 5003 \(latest id 33\)", first) and "code 4001" in second
    assert cli("dead", "default", "--group", group, "-n", 99).count("cannot mail") == 30
    assert len(cli("dead", "default", "--group", group, "-n", 99, "--json").splitlines()) == 30
    verbose = cli("dead", "default", "-v", "-n", 1)
    assert "Traceback" in verbose and '@example.com"' in verbose and "1 more groups" in verbose
    assert len(cli("dead", "default", "--json", "-n", 99).splitlines()) == 33


def test_find_searches_errors_streams_and_everywhere_and_says_how_to_go_on(cli, broker):
    bury(broker, [Message("T", n) for n in range(3)], "no account")
    stream = broker.stream("s", retain=60)
    stream.subscribe("q")
    id = stream.publish("U", 1, key="k")
    assert cli("find", "default", "--error", "account", "-n", 2).endswith("go on with --after 2.\n")
    assert len(cli("find", "default", "--error", "account", "--after", 2).splitlines()) == 2
    assert json.loads(cli("find", "--stream", "s", "--key", "k", "--json"))["state"] == "kept"
    assert [line.split()[1] for line in cli("find", "--id", id).splitlines()[1:]] == ["q", "s"]
    assert "no stream" in cli("find", "--stream", "z", status=1) and "no queue" in cli("find", "z", status=1)
    stream.publish("U", 2)
    assert "There are more" in cli("peek", "q", "-n", 1) and "There are more" not in cli("peek", "q", "-n", 2)


def test_blocked_says_what_holds_each_key(cli, broker):
    bury(broker, [Message("T", 0, key="ada")], "for good")
    fail(broker, [Message("T", 0, key="bob")], KeyError("for now"))
    broker.publish_many([Message("T", n, key="ada") for n in range(4)])
    _, ada, bob = cli("blocked", "default").splitlines()
    assert ada.split()[:5] == ["ada", "4", "1", "dead", "letter"] and "for good" in ada
    assert "retry at" in bob and "KeyError: 'for now'" in bob
    assert json.loads(cli("blocked", "default", "--json", "-n", 1))["waiting"] == 4


@pytest.mark.parametrize(
    "command", ["peek", "find", "blocked", "dead", "dead -v", "peek --json", "dead --json", "status"]
)
def test_users_text_cannot_steer_the_terminal(command, cli, broker):
    queue = "[bold]x[/nothing] :smile: \u202e"
    bury(broker, [Message(queue, HOSTILE, key=HOSTILE)], HOSTILE, queue)
    broker.publish(queue, HOSTILE, key=HOSTILE, queue=queue)
    printed = cli(*command.split(), queue)
    assert "[bold]x[/nothing] :smile: \\" in printed
    assert printed.replace("\n", "").isprintable()


def test_what_the_locale_cannot_show_is_escaped(broker, schema):
    broker.publish("T", 1, key="Zoë")
    assert "Zo\\xeb" in CliRunner(charset="ascii").invoke(main, ["peek", "--schema", schema]).output


def test_get_and_find_see_handled_messages(cli, broker):
    cli("publish", "T", "1", "--key", "ada", "--tenant", "acme")
    testing.drain(broker, "default", lambda message: {"sent": True}, keep=600)
    broker.publish_many(Message("T", n, key="ada" if n % 2 else "bob") for n in range(20))
    got = json.loads(cli("get", "default", 1))
    assert [got[name] for name in ("state", "tenant", "result", "payload")] == ["handled", "acme", {"sent": True}, 1]
    found = cli("find", "default", "--key", "ada", "--since", "1h", "-n", 3, "--json").splitlines()
    assert [json.loads(line)["id"] for line in found] == [1, 3, 5]
    assert cli("find", "default", "--state", "handled", "--after", 1).strip() == "No message matches."
    assert "has no message 99" in cli("get", "default", 99, status=1)
