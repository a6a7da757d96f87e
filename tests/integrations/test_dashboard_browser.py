"""The dashboard in headless Chromium."""

import os
import shutil
import threading
from contextlib import contextmanager
from wsgiref.simple_server import make_server

import pytest
from selenium import webdriver
from selenium.common import WebDriverException
from selenium.webdriver import ActionChains

from tests.cli.support import bury
from tests.support import eventually
from tests.support.proxy import Proxy
from wsqueue import Broker, Message
from wsqueue.integrations.dashboard.standalone import DashboardServer, _RequestHandler

MARKUP = "<img src=x onerror=\"document.title='run'\"><script>document.title='run'</script>"


@contextmanager
def chromium():
    options = webdriver.ChromeOptions()
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    driver = shutil.which("chromedriver")
    assert program and driver, "Chromium or its driver is not installed; `make test` installs them"
    options.binary_location = program
    quiet = "gpu quic background-networking component-update sync dev-shm-usage"
    for flag in ("headless", "no-first-run", "no-proxy-server", *(f"disable-{each}" for each in quiet.split())):
        options.add_argument(f"--{flag}")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@pytest.fixture(scope="module")
def browser():
    with chromium() as shared:
        yield shared


@pytest.fixture
def serve(browser):
    running = []

    def serve(server):
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        running.append(server)
        return server

    browser.get_log("browser")
    yield serve
    browser.get("about:blank")
    for server in running:
        server.shutdown()
        server.server_close()


@pytest.fixture(autouse=True)
def no_idle_connections(monkeypatch):
    monkeypatch.setattr(_RequestHandler, "timeout", 2)  # each of those that Chromium keeps in reserve has a thread


def text(browser, selector):
    try:
        return browser.execute_script("return document.querySelector(arguments[0])?.innerText ?? ''", selector)
    except WebDriverException:  # between two pages
        return ""


def click(browser, selector):
    def clicked():
        try:
            element = browser.find_element("css selector", selector)
            browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", element)  # clear of the notices
            element.click()
        except WebDriverException:  # the page has just replaced it
            return False
        return True

    eventually(clicked)


def press(browser, selector):
    """Click a button, and return what the page then says."""
    said = text(browser, "#outcome")
    click(browser, selector)
    eventually(lambda: text(browser, "#outcome") != said and not text(browser, "body.busy"))
    return text(browser, "#outcome")


def test_the_page_follows_the_database_and_keeps_users_text_as_text(broker, browser, serve):
    bury(broker, [Message(MARKUP, MARKUP, key=MARKUP)], MARKUP, queue=MARKUP)
    server = serve(DashboardServer(broker, 0))
    browser.get(server.url)
    assert "token" not in browser.current_url
    click(browser, "#dead summary")

    bury(broker, [Message("T", 1)], "a second error", queue=MARKUP)
    broker.publish_many([Message("T", n) for n in range(1234)], queue="orders")
    eventually(lambda: "ready 1,234" in text(browser, "#backlog .legend") and "second" in text(browser, "#dead"))
    assert "arrived" in text(browser, "#rates .legend")
    assert len(browser.find_element("css selector", "polyline.ready").get_attribute("points").split()) >= 2
    assert MARKUP in text(browser, "#dead details[open] table"), "a refresh closed the group"
    assert MARKUP in text(browser, "#blocked")

    click(browser, "#queues a")
    eventually(lambda: MARKUP in text(browser, "h1"))
    assert "orders" not in text(browser, "#queues")
    click(browser, "#blocked a.id")
    eventually(lambda: "onerror" in text(browser, "#payload") and MARKUP in text(browser, "#about"))
    assert not browser.find_elements("css selector", "img, form[method], body script")
    loaded = browser.execute_script("return performance.getEntriesByType('resource').map(each => each.name)")
    assert loaded and all(url.startswith(server.url.partition("?")[0]) for url in loaded)
    assert browser.get_log("browser") == []


def test_the_buttons_work_and_the_same_form_on_another_site_does_not(broker, browser, serve):
    bury(broker, [Message("T", 1), Message("T", 2)], "first")
    bury(broker, [Message("T", 3)], "second")
    server = serve(DashboardServer(broker, 0, actions=True))
    browser.get(server.url)
    click(browser, "#dead summary")
    assert press(browser, "button.redrive") == "Redrove 2 dead letters in default."
    assert "first" not in text(browser, "#dead") and "second" in text(browser, "#dead details[open]")
    assert not browser.find_element("css selector", "button.discard").is_displayed()
    click(browser, ".actions summary")
    assert press(browser, "button.discard") == "Deleted 1 message in default."

    # The second click of a slow double click comes when Resume has taken the place of Pause.
    browser.execute_script("""
        const button = document.querySelector("button.pause");
        new MutationObserver(() => button.click()).observe(button, { attributeFilter: ["class"] });
    """)
    ActionChains(browser).double_click(browser.find_element("css selector", "button.pause")).perform()
    eventually(lambda: "paused" in text(browser, "#queues") and not text(browser, "body.busy"))
    assert text(browser, "#outcome") == "Paused default, with 2 messages ready."

    # Another port of the same host is sent the cookie, so only the check of the origin stands in the way.
    def elsewhere(environ, start_response):
        start_response("200 OK", [("Content-Type", "text/html")])
        fields = "<input name=action value=resume><input name=queue value=default><button>go</button>"
        return [f"<form method=post action=http://127.0.0.1:{server.server_port}/>{fields}</form>".encode()]

    other = serve(make_server("127.0.0.1", 0, elsewhere, handler_class=_RequestHandler))
    browser.get(f"http://127.0.0.1:{other.server_port}/")
    click(browser, "button")
    eventually(lambda: "only from the dashboard's own page" in text(browser, "body"))
    assert broker.stats()["paused"]


def test_an_open_confirmation_spares_what_dies_afterwards(broker, browser, serve):
    bury(broker, [Message("T", n) for n in range(3)], "boom", "a")
    browser.get(serve(DashboardServer(broker, 0, actions=True)).url)
    browser.execute_script("document.querySelector('#dead details.confirm').open = true")
    before = text(browser, "#dead")
    bury(broker, [Message("T", "late")], "boom", "a")
    eventually(lambda: text(browser, "#dead") != before)
    browser.execute_script("document.querySelector('#dead details.confirm[open] button').click()")
    eventually(lambda: broker.stats("a")["dead"] < 4)
    assert [letter.payload for letter in broker.dead_letters("a")] == ["late"]


def test_a_refresh_keeps_the_operators_place(broker, browser, serve):
    for name in ("b", "c"):
        bury(broker, [Message("T", n, key=n) for n in range(10)], "first", name)
    browser.get(serve(DashboardServer(broker, 0, actions=True)).url)
    browser.execute_script("""
        window.table = document.querySelector("#queues .scroll");
        document.adoptedStyleSheets = [new CSSStyleSheet()];
        document.adoptedStyleSheets[0].replaceSync("#queues table { width: 3000px }");
        document.querySelector("input[name=key]").value = "half typed";
        document.querySelector("#dead details").open = true;
        document.querySelector("button.pause").focus();
        getSelection().selectAllChildren(document.querySelector("#blocked code"));
        table.scrollLeft = 70;
        scrollTo(0, 300);
    """)
    place = """return [
        document.activeElement.form.queue.value, table.isConnected && table.scrollLeft, scrollY > 0,
        document.querySelector("input[name=key]").value, document.querySelectorAll("details[open]").length,
        String(getSelection()),
    ]"""
    assert browser.execute_script(place) == ["b", 70, True, "half typed", 1, "0"]
    bury(broker, [Message("T", "new", key="new")], "second", "a")
    eventually(lambda: "in a," in text(browser, "#dead"))
    assert browser.execute_script(place) == ["b", 70, True, "half typed", 1, "0"]
    label = browser.execute_script("return getComputedStyle(document.querySelector('#blocked'), '::after').content")
    assert "Held while text is selected" in label and "second" not in text(browser, "#blocked")
    browser.execute_script("getSelection().removeAllRanges()")
    eventually(lambda: "second" in text(browser, "#blocked:not([data-held])"))


def test_on_a_phone_nothing_is_out_of_reach(broker, browser, serve):
    long = "w" * 120
    broker.stream(long, retain=60).subscribe(long)
    bury(broker, [Message(long, long * 3, key=long, tenant=long)], long, long)
    id = broker.dead_letters(long)[0].id
    server = serve(DashboardServer(broker, 0, actions=True))
    browser.get(server.url)
    metrics = {"width": 390, "height": 844, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    try:
        for path in (f"?queue={long}", "search", f"message?id={id}"):
            browser.get(server.url.partition("?")[0] + path)
            outside, small = browser.execute_script("""
                for (const each of document.querySelectorAll("details")) each.open = true;
                const where = (selector, test) => [...document.querySelectorAll(selector)]
                    .filter((each) => test(each.getBoundingClientRect())).map((each) => each.outerHTML.slice(0, 80));
                return [where("main *", (box) => box.right > 390), where("button, select", (box) => box.height < 40)];
            """)
            assert text(browser, "button.redrive") and not outside and not small, path
    finally:
        browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_old_figures_are_marked_while_the_database_is_silent_or_away(broker, server, schema, browser, serve):
    broker.publish("T", 1)
    with Proxy(server.port) as proxy, Broker(server.dsn_at(proxy.port), schema=schema) as far:
        browser.get(serve(DashboardServer(far, 0)).url)
        proxy.freeze()
        updated = text(browser, "#updated")
        assert updated.endswith(" UTC")
        eventually(lambda: "Not current: this is from 20" in text(browser, "#stale:not([hidden])"))
        proxy.thaw()
        eventually(lambda: not text(browser, "#stale:not([hidden])") and text(browser, "#updated") > updated)

        proxy.refuse()
        browser.refresh()
        eventually(lambda: "PostgreSQL" in text(browser, "#refusal"))
        proxy.accept()
        eventually(lambda: "default" in text(browser, "#queues") and "ready 1" in text(browser, "#backlog .legend"))
        assert not text(browser, "#stale:not([hidden])")
