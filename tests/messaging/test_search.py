"""Searching in steps, and grouping dead letters."""

import itertools
from dataclasses import replace

import pytest

from tests.messaging.conftest import reaches
from wsqueue import Consumer, Message, Reject
from wsqueue.messaging.admin import DeadSelection, Search


def test_pages_of_any_search_add_up_to_what_matches(broker, storage, monkeypatch):
    def handler(message):
        if message.payload % 7 == 0:
            raise Reject(f"code {message.payload % 2}")
        if message.payload % 7 == 1 and message.attempt == 1:
            raise KeyError("once")

    def publish(numbers):
        stream.publish_many(Message("AAB"[n % 3], n, key=n % 4) for n in numbers)

    stream = broker.stream("s", retain=600)
    stream.subscribe("all")
    stream.subscribe("some", "B")
    publish(range(40))
    with Consumer(broker, "all", handler, keep=600, backoff=0, skip_dead=True):
        reaches(broker, "all", ready=0, running=0, delayed=0)
    publish(range(40, 80))
    everything = [*broker.find("all", limit=999), *broker.find("some", limit=999), *stream.read()]
    assert len(everything) == 80 + 26 + 80
    assert [m.payload for m in broker.find("all", error="once")] == list(range(1, 40, 7))

    monkeypatch.setattr("wsqueue.messaging.admin.search.STEP", 12)
    for key, type, state, error in [
        (None, None, None, None),
        ("1", "A", None, None),
        (None, "B", "kept", None),
        (None, "B", "ready", None),
        (None, None, "handled", "once"),
        (None, None, "dead", None),
        (None, None, None, "code 1"),
        (None, "C", None, None),
    ]:
        expected = [
            (m.id, m.queue)
            for m in everything
            if key in (None, m.key)
            and type in (None, m.type)
            and state in (None, m.state)
            and (error is None or any(error in line for line in m.errors))
        ]
        for seconds in (None, 0):
            found, search = [], Search(key=key, type=type, state=state, error=error)
            for pages in itertools.count(1):
                page = broker.admin.search(["all", "some"], ["s"], search, 20, seconds=seconds)
                found += [(m.id, m.queue) for m in page.messages]
                if page.after is None:
                    break
                assert pages < 100 and (page.timed_out or len(page.messages) >= 20)
                search = replace(search, after=page.after)
            assert sorted(found) == sorted(expected) and found == sorted(found, key=lambda each: each[0])
        assert expected or type == "C"
    assert pages > 1, "a search that ran out of time went on"


def test_a_stream_is_searched_only_as_far_back_as_it_keeps(broker, server, schema):
    id = broker.stream("s", retain=600).publish("T", 1)
    assert len(broker.admin.search([], ["s"], Search().only(id), 1).messages) == 1
    server.sql(f"UPDATE {schema}.block SET published_at = now() - interval '1h', last_at = now() - interval '1h'")
    assert not broker.admin.search([], ["s"], Search().only(id), 1).messages


def test_a_group_covers_the_whole_queue(broker, caplog):
    def handler(message):
        if message.payload % 5 < 3:
            raise Reject(f"code {4001 if message.payload % 5 else 5003}")
        raise Reject(f"cannot mail user{message.payload}@example.com")

    caplog.set_level("CRITICAL", "wsqueue")
    broker.process("default", handler, limit=broker.publish_many(Message("T", n) for n in range(3000)))
    codes, mail = broker.admin.dead_groups("default", 10)
    assert (codes.count, mail.count, mail.among) == (1800, 1200, 2)
    common, rare = broker.admin.dead_texts("default", codes.group, 10)
    assert (common.count, common.text[-4:], rare.count, rare.text[-4:]) == (1200, "4001", 600, "5003")
    assert broker.admin.discard_dead(DeadSelection("default", group=codes.group, line=rare.line)) == 600
    assert broker.admin.redrive_dead(DeadSelection("default", group=codes.group, died_by=codes.died)) == 1200
    assert [group.count for group in broker.admin.dead_groups("default", 10)] == [broker.stats()["dead"]] == [1200]


@pytest.mark.parametrize(
    ("error", "origin"),
    [
        ("Crashed: its consumer died", "Crashed"),
        (
            'a.E: x: y\n\n  File "/v1/a.py", line 1, in f\n    g()\n  File "/v1/b.py", line 22, in g\n',
            "a.E at b.py:22 in g",
        ),
        ('E\n\n  File "C:\\app\\b.py", line 3, in <module>\n', "E at b.py:3 in <module>"),
    ],
)
def test_an_origin_is_the_type_and_the_last_frame(error, origin, broker):
    assert broker.database.query("SELECT wsqueue.error_origin(%s)", (error,)) == [(origin,)]
