import re
import runpy
import tracemalloc
from contextlib import closing

import psycopg2
import pytest
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.test import Client
from werkzeug.utils import redirect

from tests.cli.support import bury
from tests.support import eventually, free_port
from tests.support.docs import EXAMPLES
from wsqueue import (
    Broker,
    CallQueue,
    Consumer,
    Ingest,
    Limit,
    Message,
    RateLimiter,
    RatePool,
    Schedule,
    Scheduler,
    WebSocketSource,
)
from wsqueue.integrations.dashboard import Dashboard, page
from wsqueue.monitoring import snapshot
from wsqueue.postgres.heartbeat import holder_name
from wsqueue.testing import Feed

OURS = {"Sec-Fetch-Site": "same-origin"}
PAUSE = {"action": "pause", "queue": "default"}


def client(broker, **options):
    return Client(Dashboard(broker, **{"authorize": lambda environ: True, **options}))


def section(html, name):
    """The words of one of the page's parts."""
    return " ".join(re.sub("<[^>]*>", " ", re.search(f'<section id="{name}".*?</section>', html, re.S)[0]).split())


@pytest.mark.parametrize("authorize", [None, lambda e: False, lambda e: None, lambda e: redirect("/login")])
def test_nobody_is_served_unless_authorize_says_true(authorize, broker):
    broker.publish("T", 1)
    browser = client(broker, authorize=authorize, actions=True)
    responses = browser.get("/"), browser.get("/dashboard.js"), browser.post("/", data=PAUSE, headers=OURS)
    assert {response.status_code for response in responses} == {403}
    assert not broker.stats()["paused"]


def test_it_shows_schedules(broker, server, schema):
    Scheduler(broker, Schedule("<i>", 3600, Message("T", 0), queue="q")).start().stop()
    server.sql(f"UPDATE {schema}.schedule SET last_tick = now() - interval '2h', next_tick = now() + interval '3h'")
    assert section(client(broker).get("/").text, "schedules").endswith("&lt;i&gt; → q every 3600 s 2 h ago in 3 h")


def test_it_shows_every_part(broker, dsn, monkeypatch):
    monkeypatch.setattr(snapshot, "OLD_SECONDS", 0)
    bury(broker, [Message("T", {"n": 7}, key="ada")], "no account")
    broker.publish("T", b"\xff", key="ada")
    with (
        closing(psycopg2.connect(dsn)) as idler,
        closing(
            RateLimiter({"crm": RatePool(Limit(100, per=3600))}, {"q": CallQueue("crm")}, broker=broker)
        ) as limiter,
        Feed(["1", "2"]) as feed,
        Ingest(broker, WebSocketSource(feed.url, proxy=None), "trades", name="exchange"),
        Consumer(broker, "trades", lambda message: None, concurrency=3),
    ):
        idler.cursor().execute("SELECT txid_current()")
        limiter.run(lambda: None, "q", cost=30)
        eventually(lambda: broker.stats("trades")["handled"] == 2)
        html = client(broker).get("/").text
        assert f"by process {idler.get_backend_pid()} " in html
    assert f"exchange → trades {holder_name()} 2 " in section(html, "ingests")
    assert f"{holder_name()} trades 3 0 " in section(html, "consumers")
    assert section(html, "quotas").endswith("crm 100 per 1 h 70")
    assert "ada default 1 dead letter 1 " in section(html, "blocked")
    assert "Traceback" in section(html, "dead") and "{&#34;n&#34;:7}" in section(html, "dead")
    assert "\\xff" in section(client(broker).get("/?queue=default").text, "upcoming")


def test_long_lists_are_cut_and_say_so(broker, monkeypatch):
    for name in ("LATEST_DEAD", "RANKED_KEYS", "TROUBLED_QUEUES"):
        monkeypatch.setattr(page, name, 2)
    for queue, count in {"a": 5, "b": 1, "c": 1}.items():
        bury(broker, [Message("T", n, key=n) for n in range(count)], "no", queue)
    html = client(broker).get("/").text
    assert "These are 2 of the 5 in a" in html and "a has 5 blocked keys" in html and "1 more queue" in html


def test_it_is_read_only_by_default(broker):
    bury(broker, [Message("T", 1)], "no")
    assert "<form" not in client(broker).get("/").text
    assert client(broker).post("/", data=PAUSE, headers=OURS).status_code == 403
    assert not broker.stats()["paused"]


@pytest.mark.parametrize(
    ("headers", "accepted"),
    [
        (OURS, True),
        ({"Origin": "http://localhost"}, True),
        ({}, False),
        ({"Origin": "null"}, False),
        ({"Origin": "http://localhost:81"}, False),
        ({"Origin": "http://localhost.example"}, False),
        ({"Sec-Fetch-Site": "same-site", "Origin": "http://localhost"}, False),
        ({"Sec-Fetch-Site": "cross-site"}, False),
    ],
)
def test_an_action_must_come_from_the_dashboards_own_page(headers, accepted, broker):
    broker.migrate()
    response = client(broker, actions=True).post("/", data=PAUSE, headers=headers)
    assert (response.status_code, broker.stats()["paused"]) == (303 if accepted else 403, accepted)


@pytest.mark.parametrize(("action", "ready"), [("discard", [1]), ("redrive", [1, 3])])
def test_an_old_page_acts_only_on_what_has_stayed_dead(action, ready, broker):
    bury(broker, [Message("T", n) for n in range(3)], "no")
    browser = client(broker, actions=True)
    html = re.search(f'<input[^>]*value="{action}".*?</form>', browser.get("/").text, re.S)[0]
    form = dict(re.findall('name="(.*?)" value="(.*?)"', html))
    broker.redrive("default", [2])
    bury(broker, [Message("T", 4)], "no")  # 2 dies again
    bury(broker, [Message("T", 5)], "no")  # 4 dies
    broker.discard("default", [5])
    broker.redrive("default", [1])
    browser.post("/", data=form | {"ids": ""}, headers=OURS)
    assert broker.stats()["dead"] == 3
    browser.post("/", data=form, headers=OURS)
    assert [m.id for m in broker.peek()] == ready and [m.id for m in broker.dead_letters("default")] == [2, 4]
    browser.post("/", data={"action": "redrive-all", "queue": "default"}, headers=OURS)
    assert broker.stats()["dead"] == 0


def test_bad_requests_are_refused(broker):
    broker.migrate()
    browser = client(broker, actions=True)
    for change in ({"action": "purge"}, {"queue": ""}, {"action": "redrive"}, {"action": "discard", "ids": "1 x"}):
        assert browser.post("/", data=PAUSE | change, headers=OURS).status_code == 400
    for when in ({}, {"died_by": "soon"}, {"died_by": "0001-01-01T00:00+23:00"}):
        assert browser.post("/", data=PAUSE | {"action": "discard", "ids": "1"} | when, headers=OURS).status_code == 400
    assert browser.post("/", data=PAUSE | {"ids": "1" * 200_000}, headers=OURS).status_code == 413
    assert browser.get("/?queue=%00").status_code == 400
    assert browser.get("/../app.py").status_code == 404
    assert browser.delete("/").status_code == 405
    browser.get("/", query_string=PAUSE, headers=OURS)
    assert not broker.stats()["paused"]


def test_mounted_its_links_stay_under_its_path(broker):
    broker.publish("T", 1, queue="a/b&c")
    dashboard = Dashboard(broker, authorize=lambda environ: True, actions=True)
    browser = Client(DispatcherMiddleware(redirect("/outside"), {"/ops/queues": dashboard}))
    response = browser.get("/ops/queues")
    links = set(re.findall('(?:href|src)="(?!data:)([^"]*)"', response.text))
    assert len(links) == 4 and {browser.get(link).status_code for link in links} == {200}
    assert "default-src 'none'" in response.headers["Content-Security-Policy"]
    assert browser.post("/ops/queues?queue=a", data=PAUSE, headers=OURS).location == "/ops/queues/?queue=a"


def test_it_installs_nothing_and_says_what_is_wrong_with_the_database(broker, server, schema):
    response = client(broker).get("/")
    assert response.status_code == 503 and "wsqueue migrate" in response.text
    assert not server.sql("SELECT 1 FROM pg_namespace WHERE nspname = %s", [schema])
    response = client(Broker(f"postgresql://u:hunter2@127.0.0.1:{free_port()}/db")).get("/")
    assert response.status_code == 503 and "hunter2" not in response.text


def test_the_manuals_example_asks_for_its_password(cluster, monkeypatch):
    monkeypatch.setenv("WSQUEUE_DSN", cluster.dsn)
    monkeypatch.setenv("DASHBOARD_PASSWORD", "hunter2")
    example = runpy.run_path(EXAMPLES / "operations_dashboard.py")
    example["broker"].migrate()
    browser = example["app"].test_client()
    for auth in (None, ("ops", "é")):
        assert browser.get("/queues/", auth=auth).headers["WWW-Authenticate"].startswith("Basic")
    assert "no queues yet" in browser.get("/queues/", auth=("ops", "hunter2")).text


def test_a_large_payload_is_not_fetched_to_show_its_beginning(broker):
    bury(broker, [Message("T", "x" * 2**22, key="k")], "no")
    broker.publish("T", b"x" * 2**22)
    client(broker).get("/")  # compiles the template
    tracemalloc.start()
    try:
        assert "xxxx" in section(client(broker).get("/?queue=default").text, "upcoming")
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


def test_it_shows_streams_and_on_a_queues_page_those_that_feed_it(broker):
    broker.migrate()
    assert '<section id="streams" data-live hidden>' in client(broker).get("/").text
    stream = broker.stream("<b>trades", retain=7200, max_bytes=10**9)
    stream.subscribe("candles")
    stream.publish_many(Message("T", n) for n in range(1200))
    broker.stream("other", retain=0).stats()
    shown = section(client(broker).get("/").text, "streams")
    assert "&lt;b&gt;trades candles 2 h, up to 1 GB 1,200" in shown and "other - nothing 0 0 B - -" in shown
    narrowed = section(client(broker).get("/?queue=candles").text, "streams")
    assert "trades" in narrowed and "other" not in narrowed
