"""What a notebook shows of each part."""

import socket
import sys
import time
from contextvars import ContextVar, copy_context
from html.parser import HTMLParser
from types import SimpleNamespace

import pytest

from tests.support import eventually, free_port
from wsqueue import (
    Broker,
    CallQueue,
    Consumer,
    Fatal,
    Ingest,
    Limit,
    Processor,
    RateLimiter,
    RatePool,
    WebSocketSource,
    WSQueueError,
)
from wsqueue.core.service import start_thread
from wsqueue.integrations import notebook
from wsqueue.integrations.notebook import display, live
from wsqueue.testing import Feed, drain

MARKUP = "<script>alert(1)</script>"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self._rows, self._in_cell = set(), "", [], False
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "tr":
            self._rows.append([])
        elif tag in ("td", "th"):
            self._rows[-1].append("")
            self._in_cell = True

    def handle_endtag(self, tag):
        self._in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        self.text += data
        if self._in_cell:
            self._rows[-1][-1] += data

    @property
    def rows(self):
        return [dict(zip(self._rows[0], row, strict=True)) for row in self._rows[1:]]


def shown(thing):
    return Page(thing._repr_html_())


def limiter_with(queue):
    return RateLimiter({"api": RatePool(Limit(100))}, {queue: CallQueue("api")})


def test_a_source_shows_its_figures_and_no_secret_or_item():
    with Feed(["private item"] * 1200) as feed:
        url = feed.url.replace("//", "//me:hunter2@") + "/hunter3?token=hunter4"
        with WebSocketSource(url, headers={"X-Key": "hunter5"}) as source:
            eventually(lambda: source.stats()["items"] == 1200)
            page = shown(source)
    assert page.rows[0].items() >= {"started": "yes", "connected": "yes", "buffered": "1,200"}.items()
    assert feed.url in page.text
    assert "hunter" not in page.text
    assert "private" not in page.text


def test_a_failed_service_shows_the_kind_of_its_error_but_not_the_text():
    def url():
        raise Fatal("the token hunter2 has expired")

    source = WebSocketSource(url).start()
    with pytest.raises(Fatal):
        source.wait(10)
    assert "failed with Fatal" in shown(source).text
    assert "hunter2" not in shown(source).text


def test_a_broker_shows_a_row_for_each_queue(broker):
    assert "no queues" in shown(broker).text
    broker.publish("t", 1, queue="a")
    broker.publish("t", 2, queue="b", delay=60)
    assert [(row["queue"], row["ready"], row["delayed"]) for row in shown(broker).rows] == [
        ("a", "1", "0"),
        ("b", "0", "1"),
    ]


def test_a_consumer_and_a_limiter_show_what_they_have_done(broker):
    limiter = limiter_with("web")
    broker.publish("t", 1)
    with Consumer(broker, "default", lambda message: limiter.run(int, "web")) as consumer:
        eventually(lambda: shown(consumer).rows[0]["handled"] == "1")
    assert shown(consumer).rows[0]["started"] == "no"
    assert shown(limiter).rows[0].items() >= {"queue": "web", "granted": "1", "waiting": "0"}.items()


def test_names_stay_text(broker):
    broker.publish("t", 1, queue=MARKUP)
    source = WebSocketSource("ws://127.0.0.1:1", name=MARKUP)
    things = [
        *(broker, source, Processor(source, print), Consumer(broker, MARKUP, print)),
        *(Ingest(broker, source, MARKUP, name=MARKUP), limiter_with(MARKUP)),
    ]
    for thing in things:
        for page in (shown(thing), Page(notebook.Watch([thing], 1)._sample())):
            assert MARKUP in page.text
            assert "script" not in page.tags


def test_dollar_signs_are_not_typeset():
    assert "$1 to $2" not in (html := display.table("$1 to $2", (), ()))
    assert Page(html).text == "$1 to $2"


def test_a_broker_without_its_database_says_so():
    broker = Broker(f"postgresql://me:hunter2@127.0.0.1:{free_port()}/shop")
    for page in (shown(broker), Page(notebook.Watch([broker], 1)._sample())):
        assert "refused" in page.text
        assert "hunter2" not in page.text


def test_a_silent_database_does_not_hang_the_cell(monkeypatch):
    monkeypatch.setattr(display, "DATABASE_TIMEOUT", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        broker = Broker(f"host=127.0.0.1 port={silent.getsockname()[1]} connect_timeout=60")
        began = time.monotonic()
        assert "in time" in shown(broker).text
        assert time.monotonic() - began < 10


def test_watch_has_a_row_for_each_queue_with_its_total_and_backlog(broker):
    for queue in "aab":
        broker.publish("t", 1, queue=queue)
    watch = notebook.Watch([broker], 1)
    watch._sample()
    drain(broker, "a", print)
    a, b = Page(watch._sample()).rows
    assert (a["total"], a["backlog"], b["total"], b["backlog"]) == ("2", "0", "0", "1")
    assert watch.stats()["rate.0"] > watch.stats()["rate.1"] == 0


def test_a_rate_is_the_gain_over_the_time_also_after_a_restart():
    series = live._Series()
    for total, now in [(1000, 10), (1100, 12), (1100, 13), (30, 14)]:
        series.add(total, now)
    assert list(series.rates) == [50, 0, 30]


@pytest.mark.parametrize(
    ("things", "interval", "error", "text"),
    [
        ((), 1, TypeError, "something to watch"),
        (("orders",), 1, TypeError, "not str"),
        ((Broker(""),), 0, ValueError, "interval"),
        ((Broker(""),), 1, WSQueueError, "Jupyter"),
    ],
)
def test_a_wrong_watch_is_refused(things, interval, error, text):
    with pytest.raises(error, match=text):
        notebook.watch(*things, interval=interval)


def test_a_stream_shows_what_it_keeps_and_is_not_created_by_a_look(broker, server):
    stream = broker.stream("trades", retain=7200)
    assert "does not exist yet" in shown(stream).text and broker.streams() == []
    stream.subscribe(MARKUP)
    stream.publish("T", "private")
    page = shown(stream)
    assert [page.rows[0][name] for name in ("messages", "keeps", "subscribers")] == ["1", "2 h", MARKUP]
    assert "script" not in page.tags and "private" not in page.text and "upkeep" not in page.text
    broker.database.query("UPDATE wsqueue.stream SET upkeep_at = now() - '5 min'::interval")
    assert "No process has done the upkeep" in shown(stream).text
    assert "cannot connect" in shown(Broker(server.dsn_at(free_port())).stream("trades")).text


@pytest.mark.parametrize(("version", "inherited"), [(6, "cell"), (7, None)])
def test_under_ipykernel_6_a_thread_inherits_its_output_cell_and_nothing_else(monkeypatch, version, inherited):
    monkeypatch.setitem(sys.modules, "ipykernel", SimpleNamespace(version_info=(version, 0, 0)))
    header, other, seen = ContextVar("parent_header", default=None), ContextVar("other", default=None), []

    def cell():
        header.set("cell")
        other.set("the user's")
        start_thread("test", lambda: seen.append((header.get(), other.get()))).join()

    copy_context().run(cell)
    assert seen == [(inherited, None)]
