"""Keeping handled messages, and finding messages in any state."""

import threading

import psycopg2.extensions
import pytest

from tests.messaging.conftest import fail, payloads, reaches, rows_read
from tests.messaging.test_blocks import fields, varied
from tests.streams.conftest import now
from tests.support import eventually
from wsqueue import Broker, Consumer, Message, Reject, Retry, testing


def everything(broker, page, **conditions):
    found = []
    while more := broker.find("default", after=found[-1].id if found else None, limit=page, **conditions):
        found += more
    return found


@pytest.mark.parametrize("isolation", [None, "read committed", "serializable"])
@pytest.mark.parametrize("batch_size", [None, 30])
def test_every_handled_message_is_kept_once_with_its_result(server, schema, storage, batch_size, isolation):
    def handler(given):
        first = given[0] if batch_size else given
        if isolation and first.id % 4 == 1:
            first.conn.cursor().execute("SELECT 1")
        result = {"by": first.id, "odd": "%s 'wsqueue.x' \\ \0 \ud800"}
        returned.update({message.id: result for message in (given if batch_size else [given])})
        return result

    messages, returned = varied(200), {}
    option = "-c default_transaction_isolation=" + (isolation or "read committed").replace(" ", "\\ ")
    with Broker(psycopg2.extensions.make_dsn(server.dsn, options=option), schema=schema) as broker:
        broker.publish_many(messages)
        before = everything(broker, 33)
        with Consumer(broker, "default", handler, keep=600, batch_size=batch_size, backoff=0):
            reaches(broker, handled=200)
        kept = everything(broker, 33, state="handled")
    assert fields(kept) == fields(before) == fields(messages)
    assert [(m.id, m.published_at) for m in kept] == [(m.id, m.published_at) for m in before]
    assert {m.id: m.result for m in kept} == returned and all(m.finished_at >= m.published_at for m in kept)
    assert server.sql(f"SELECT sum({schema}.count_of(positions)) FROM {schema}.history") == [(200,)]


def test_the_record_has_each_earlier_error_and_commits_with_the_handler(broker):
    outcomes = iter([KeyError("one\nmore"), Retry(0), Reject("two"), None])

    def handler(message):
        message.conn.cursor().execute("SELECT 1")
        if error := next(outcomes):
            raise error
        assert broker.get("default", message.id).state == "running"
        return [1]

    message_id = broker.publish("t", 0)
    with Consumer(broker, "default", handler, keep=600, backoff=0):
        reaches(broker, dead=1)
        dead = broker.get("default", message_id)
        broker.redrive("default")
        reaches(broker, handled=1)
    kept = broker.get("default", message_id)
    assert (dead.state, dead.attempts, dead.result, dead.finished_at) == ("dead", 2, None, None)
    assert kept.errors == dead.errors == ["KeyError: 'one\\nmore'", "wsqueue.errors.Reject: two"]
    assert (kept.state, kept.result, kept.error) == ("handled", [1], kept.errors[-1])


@pytest.mark.parametrize("result", [object(), float("nan"), "x" * 2**21], ids=["object", "nan", "large"])
def test_a_result_that_cannot_be_kept_does_not_fail_the_handler(broker, caplog, result):
    message_id = broker.publish("t", 0)
    assert testing.drain(broker, "default", lambda message: result, keep=600) == 1
    kept = broker.get("default", message_id)
    assert (kept.state, kept.attempts, kept.result) == ("handled", 0, None) and "without its result" in caplog.text


def test_find_sees_every_state_and_selects(broker, storage):
    started, release = threading.Event(), threading.Event()

    def handler(message):
        if message.payload == "running":
            started.set()
            release.wait(60)
        elif message.payload == "dead":
            raise Reject
        elif message.payload == "retry":
            fail(message)

    states = ["handled", "dead", "retry", "running", "delayed", "ready"]
    ids = {name: broker.publish("one", name, key=name, delay=600 * (name == "delayed")) for name in states[:5]}
    with Consumer(broker, "default", handler, keep=600, max_attempts=2, backoff=600):
        reaches(broker, handled=1, dead=1, delayed=2, running=1)
        assert started.wait(20)
        broker.pause("default")
        ids["ready"] = broker.publish("one", "ready", key="ready")
        moment = now(broker)
        broker.publish_many(Message(f"t{n % 2}", n, key=["a", 'b"é', "aa"][n % 3]) for n in range(100))
        broker.publish("one", "elsewhere", key="dead", queue="other")
        for name in states:
            assert (broker.get("default", ids[name]).state, broker.get("other", ids[name])) == (name, None)
            assert payloads(broker.find("default", key=name)) == [name]
            assert payloads(broker.find("default", state=name, type="one")) == [name]
        release.set()
    assert payloads(everything(broker, 7)) == [*states, *range(100)]
    assert payloads(everything(broker, 4, key='b"é', type="t0")) == list(range(4, 100, 6))
    assert payloads(broker.find("default", key="a", since=moment, limit=3)) == [0, 3, 6]
    assert broker.get("default", ids["ready"] + 58).payload == 57
    assert [broker.get("default", each) for each in (0, 10**6, 2**63 - 1)] == [None] * 3
    with pytest.raises(ValueError, match="state must be one of"):
        broker.find("default", state="done")


def test_a_rewound_message_shows_as_it_is_now(broker):
    stream, results = broker.stream("s", retain=600), iter("ab")
    stream.subscribe("default")
    message_id = stream.publish("t", 0)
    for expected in "ab":
        stream.rewind("default", "earliest")
        assert [message.state for message in broker.find("default")] == ["ready"]
        testing.drain(broker, "default", lambda message: next(results), keep=600)
        assert broker.get("default", message_id).result == expected


def test_history_expires_and_without_keep_there_is_none(broker, server, schema):
    ids = [broker.publish("t", 0, queue=queue) for queue in ("brief", "none")]
    with Consumer(broker, "brief", print, keep=0.01), Consumer(broker, "none", print):
        reaches(broker, "brief", handled=1)
        reaches(broker, "none", handled=1)
        eventually(lambda: not server.sql(f"SELECT FROM {schema}.history"))
    assert [broker.get("brief", ids[0]), broker.get("none", ids[1])] == [None, None]


def test_finding_an_id_does_not_read_the_history_of_tenants_whose_ids_lie_around_it(broker, server, schema):
    def publish(tenant):
        broker.publish_many(Message("t", n, tenant=tenant) for n in range(100))
        server.sql(f"SELECT setval('{schema}.message_seq', nextval('{schema}.message_seq') + 50000)")

    publish("a")
    wanted = broker.publish("t", "wanted", tenant="b")
    publish("b")
    publish("c")
    with Consumer(broker, "default", len, keep=600, batch_size=3, tenant_concurrency=1, concurrency=1):
        reaches(broker, handled=301)
    assert broker.get("default", wanted).payload == "wanted"
    for after, through in (wanted - 1, wanted), (wanted + 1000, 10**9):
        search = f"('default',{after},{through},NULL,NULL,NULL,NULL,1,NULL,NULL,NULL,NULL,NULL)"
        assert rows_read(server, f"{schema}.history", f"SELECT * FROM {schema}.find({search})") < 20
