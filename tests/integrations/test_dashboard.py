import html as entities
import re
import runpy
import tracemalloc
from contextlib import closing

import psycopg2
import pytest
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.test import Client
from werkzeug.utils import redirect

from tests.cli.support import bury, fail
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
    Reject,
    Schedule,
    Scheduler,
    WebSocketSource,
)
from wsqueue.integrations.dashboard import Dashboard, pages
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


def forms(html):
    """The fields of each action, by the label of its button."""
    return {
        re.search(">([^<]*)</button>", form)[1]: dict(re.findall('name="(.*?)" value="(.*?)"', form))
        for form in re.findall('<form method="post".*?</form>', html, re.S)
    }


def words(html):
    return entities.unescape(" ".join(re.sub("<[^>]*>", " ", html).split()))


@pytest.mark.parametrize("authorize", [None, lambda e: False, lambda e: None, lambda e: redirect("/login")])
def test_nobody_is_served_unless_authorize_says_true(authorize, broker):
    broker.publish("T", 1)
    browser = client(broker, authorize=authorize, actions=True)
    responses = [browser.get(f"/{path}?id=1") for path in ("", "dashboard.js", "ping", "search", "message", "payload")]
    responses.append(browser.post("/", data=PAUSE, headers=OURS))
    assert {response.status_code for response in responses} == {403}
    assert not broker.stats()["paused"]


def test_it_shows_schedules(broker, server, schema):
    Scheduler(broker, Schedule("<i>", 3600, Message("T", 0), queue="q")).start().stop()
    server.sql(f"UPDATE {schema}.schedule SET last_tick = '2020-01-01Z', next_tick = '2100-01-01Z'")
    assert section(client(broker).get("/").text, "schedules").endswith(
        "&lt;i&gt; → q every 3600 s 2020-01-01 00:00:00 UTC 2100-01-01 00:00:00 UTC"
    )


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
        eventually(lambda: broker.admin.ingests()[0].connected)
        html = client(broker).get("/").text
        assert f"by process {idler.get_backend_pid()} " in html
    assert f"exchange → trades {holder_name()} connected 2 " in section(html, "ingests")
    assert f"{holder_name()} trades 3 0 " in section(html, "consumers")
    assert section(html, "quotas").endswith("crm 100 per 1 h 70")
    assert "ada default 1 1 dead {&#34;n&#34;:7}" in section(html, "blocked")
    assert "Traceback" in section(html, "dead") and "Reject at support.py:" in section(html, "dead")
    assert "\\xff" in section(client(broker).get("/?queue=default").text, "upcoming")


def test_long_lists_are_cut_and_say_so(broker, monkeypatch):
    for name in ("ROWS", "RANKED_KEYS", "TROUBLED_QUEUES", "TEXTS_AMONG"):
        monkeypatch.setattr(pages, name, 2)
    for queue, count in {"a": 5, "b": 1, "c": 1}.items():
        bury(broker, [Message("T", n, key=n) for n in range(count)], "no", queue)
    html = client(broker).get("/").text
    assert "the 2 first of 5 blocked keys in a" in html and "1 more queue" in html
    assert section(html, "dead").count("Its texts are counted on its own page") == 1


def test_it_is_read_only_by_default(broker):
    bury(broker, [Message("T", 1)], "no")
    assert 'method="post"' not in client(broker).get("/").text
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
    broker.publish("T", 1)
    response = client(broker, actions=True).post("/", data=PAUSE, headers=headers)
    assert (response.status_code, broker.stats()["paused"]) == (200 if accepted else 403, accepted)


@pytest.mark.parametrize(("action", "ready"), [("discard", [1]), ("redrive", [1, 3])])
def test_an_old_page_acts_only_on_what_has_stayed_dead(action, ready, broker):
    bury(broker, [Message("T", n) for n in range(3)], "no")
    browser = client(broker, actions=True)
    form = forms(browser.get("/").text)["Redrive 3" if action == "redrive" else "Delete 3 dead letters for good"]
    broker.redrive("default", [2])
    bury(broker, [Message("T", 4)], "no")  # 2 dies again
    bury(broker, [Message("T", 5)], "no")  # 4 dies
    broker.discard("default", [5])
    broker.redrive("default", [1])
    assert " 1 " in browser.post("/", data=form, headers=OURS).text
    assert "has changed since" in browser.post("/", data=form, headers=OURS).text
    assert [m.id for m in broker.peek()] == ready and [m.id for m in broker.dead_letters("default")] == [2, 4]


def test_bad_requests_are_refused(broker):
    broker.publish("T", 1)
    browser = client(broker, actions=True)
    for change in ({"action": "purge"}, {"queue": ""}, {"action": "redrive"}, {"action": "discard", "message": "1 x"}):
        assert browser.post("/", data=PAUSE | change, headers=OURS).status_code == 400
    for when in ({}, {"died_by": "soon"}, {"died_by": "0001-01-01T00:00+23:00"}):
        assert (
            browser.post("/", data=PAUSE | {"action": "redrive", "message": "1"} | when, headers=OURS).status_code
            == 400
        )
    assert browser.post("/", data=PAUSE | {"ids": "1" * 200_000}, headers=OURS).status_code == 413
    for query in (
        "id=x",
        "id=0",
        f"after={2**63}",
        "state=gone",
        "key=%00",
        "error=%00",
        "group=z",
        "line=1",
        "place=x",
    ):
        assert browser.get(f"/search?{query}").status_code == 400, query
    assert browser.get("/?queue=%00").status_code == browser.get("/message").status_code == 400
    for path in ("/?queue=defualt", "/search?place=queue:defualt", "/search?place=stream:default", "/message?id=9"):
        assert browser.get(path).status_code == 404, path
    assert browser.post("/", data=PAUSE | {"queue": "defualt"}, headers=OURS).status_code == 404
    assert broker.queues() == ["default"]
    assert browser.get("/../app.py").status_code == 404
    assert browser.delete("/").status_code == 405
    browser.get("/", query_string=PAUSE, headers=OURS)
    assert not broker.stats()["paused"]


def test_mounted_its_links_stay_under_its_path(broker):
    broker.publish("T", 1, queue="a/b&c")
    dashboard = Dashboard(broker, authorize=lambda environ: True, actions=True)
    browser = Client(DispatcherMiddleware(redirect("/outside"), {"/ops/queues": dashboard}))
    response = browser.get("/ops/queues")
    links = set(re.findall('(?:href|src|action)="(?!data:)([^"]*)"', entities.unescape(response.text)))
    assert len(links) == 7 and {browser.get(link).status_code for link in links} == {200}
    assert "default-src 'none'" in response.headers["Content-Security-Policy"]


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
    assert '<section id="streams"' not in client(broker).get("/").text
    stream = broker.stream("<b>trades", retain=7200, max_bytes=10**9)
    stream.subscribe("candles")
    stream.publish_many(Message("T", n) for n in range(1200))
    broker.stream("other", retain=0).stats()
    shown = section(client(broker).get("/").text, "streams")
    assert re.search(r"&lt;b&gt;trades candles 1,200 behind, lag \S+ s 2 h, up to 1 GB 1,200", shown)
    assert "other - nothing 0 0 B - -" in shown
    narrowed = section(client(broker).get("/?queue=candles").text, "streams")
    assert "trades" in narrowed and "other" not in narrowed


def test_any_of_200_blocked_keys_is_found_and_fixed_alone(broker, caplog):
    bury(broker, [Message("T", {"n": n}, key=f"k{n}") for n in range(200)], "no account")
    browser, path, ids = client(broker, actions=True), "/search?place=queue:default&error=account", []
    assert "the 10 longest of 200 blocked keys" in browser.get("/").text
    while path:
        html = browser.get(path).text
        ids += map(int, re.findall(r'class="id" href="/message\?id=(\d+)', html))
        path = (more := re.search('id="next" href="(.*?)"', html)) and entities.unescape(more[1])
    assert ids == list(range(1, 201))
    found = browser.get("/search?key=k137").text
    assert '{"n":137}' in words(found)
    with caplog.at_level("INFO", "wsqueue"):
        said = browser.post("/", data=forms(found)["Redrive"], headers=OURS).text
    assert (
        said == "Redrove 1 dead letter in default." and said[:-1] in caplog.text and "'message': '138'" in caplog.text
    )
    assert [m.key for m in broker.peek()] == ["k137"]


def test_each_text_of_a_group_has_its_own_buttons(broker):
    for code, count in ((4001, 2), (5003, 3)):
        bury(broker, [Message("T", code)] * count, f"code {code}")
    browser = client(broker, actions=True)
    html = browser.get("/").text
    path = entities.unescape(re.search(r'href="([^"]*line=[^"]*)">2<', html)[1])
    listed = section(browser.get(path).text, "results")
    assert listed.count("code 4001") == 2 and "code 5003" not in listed
    said = browser.post("/", data=forms(html)["Delete 3 dead letters for good"], headers=OURS).text
    assert (
        said == "Deleted 3 messages in default." and [m.payload for m in broker.dead_letters("default")] == [4001] * 2
    )
    assert "Redrove 2 " in browser.post("/", data=forms(html)["Redrive 5"], headers=OURS).text


def test_a_messages_page_says_what_became_of_it_in_every_subscriber(broker):
    def refuse(message):
        raise Reject("no account")

    stream = broker.stream("s", retain=600)
    for name in ("kept", "forgot", "dead", "retry", "waiting"):
        stream.subscribe(name)
    stream.subscribe("picky", "Other")
    stream.publish_many([Message.from_json("T", '{"price":0.10}', key="ada", metadata={"trace": "é"})])
    stream.subscribe("late")
    [id] = [message.id for message in stream.read()]
    with Consumer(broker, "kept", lambda message: {"total": 3}, keep=600):
        eventually(lambda: broker.stats("kept")["handled"])
    broker.process("forgot", lambda message: None)
    broker.process("dead", refuse)
    broker.process("retry", lambda message: 1 / 0)
    browser = client(broker, actions=True)
    html = browser.get(f"/message?id={id}").text
    for expected in (
        "In stream s kept",
        "In kept handled",
        '"total": 3',
        "In dead dead",
        "Reject: no account Traceback",
        "In retry retry Failed attempts 1",
        "In waiting ready",
        "Not in forgot It was handled there",
        "Not in picky Its subscription does not take this type",
        "Not in late That queue subscribed later",
        '"price": 0.10',
        '"trace": "é"',
    ):
        assert expected in words(html)
    said = [
        browser.post("/", data=forms(html)[label], headers=OURS).text
        for label in ("Redrive", "Retry now", f"Delete message {id} for good")
    ]
    assert said == [
        "Redrove 1 dead letter in dead.",
        "Ended the wait of 1 message in retry.",
        "Deleted 1 message in waiting.",
    ]
    assert [broker.stats(name)["ready"] for name in ("dead", "retry", "waiting")] == [1, 1, 0]


@pytest.mark.parametrize("payload", ["<b>" * 100, b"\xff<b>" * 100])
def test_a_payload_that_is_cut_short_says_so_and_can_be_had_whole(payload, broker, monkeypatch):
    fail(broker, [Message("T", payload)], KeyError())
    browser = client(broker)
    assert "cut short" in browser.get("/search").text and "cut short" not in browser.get("/message?id=1").text
    monkeypatch.setattr(pages, "WHOLE", 200)
    html = browser.get("/message?id=1").text
    assert "cut short after 200" in html and "<b>" not in html
    download = browser.get("/payload?id=1")
    assert download.data == (payload if isinstance(payload, bytes) else f'"{payload}"'.encode())
    assert download.mimetype == "application/octet-stream" and "attachment" in download.headers["Content-Disposition"]


def test_a_search_that_runs_out_of_time_says_how_far_it_got(broker, monkeypatch):
    monkeypatch.setattr(pages, "SEARCH_SECONDS", 0)
    monkeypatch.setattr("wsqueue.messaging.admin.search.STEP", 2)
    for n in range(5):
        broker.publish("T", n)
    shown = section(client(broker).get("/search?type=U").text, "results")
    assert shown == "Messages The search has got only as far as id 3. Search on"


def test_it_shows_the_busiest_tenants(broker):
    broker.publish_many(Message("T", n, tenant=f"t{t}") for t in range(1, 8) for n in range(t))
    shown = section(client(broker).get("/").text, "tenants")
    assert "t7 default 7 0 t6" in shown and shown.endswith("These are 5 of the 7 in default.")


def test_a_queue_is_shown_with_the_ingests_of_the_streams_that_feed_it(broker):
    stream = broker.stream("trades", retain=600)
    stream.subscribe("candles")
    with Feed(["1"]) as feed, Ingest(broker, WebSocketSource(feed.url, proxy=None), stream, name="exchange"):
        eventually(lambda: broker.stats("candles")["ready"])
    assert "The ingest exchange is not running." in client(broker).get("/?queue=candles").text
    assert snapshot.read(broker, ["trades"]).ingests == []  # a queue that only has the stream's name


@pytest.mark.parametrize("gone", [["a"], ["a", "b"]])
def test_a_message_that_goes_while_its_page_is_read_is_not_shown_cut_short(gone, broker, monkeypatch):
    def copies_then_discard(self, id):
        found = copies(self, id)
        for queue in gone:
            broker.discard(queue, [id])
        return found

    stream, copies = broker.stream("s", retain=600), pages.Pages._copies
    for queue in ("a", "b"):
        stream.subscribe(queue)
    stream.publish("T", "x" * 500)
    [id] = [message.id for message in stream.read()]
    monkeypatch.setattr(pages.Pages, "_copies", copies_then_discard)
    assert "x" * 500 in client(broker).get(f"/message?id={id}").text


def test_pings_share_one_connection_that_closes_with_the_broker(server, schema):
    def backends():
        return server.sql("SELECT pid FROM pg_stat_activity WHERE application_name = %s", [schema])

    with Broker(f"{server.dsn}?application_name={schema}", schema=schema) as broker:
        browser = client(broker)
        seen = [(browser.get("/ping").text, *backends()) for _ in range(3)]
        assert len(seen[0]) == 2 and seen == [("OK", seen[0][1])] * 3
    eventually(lambda: not backends())
