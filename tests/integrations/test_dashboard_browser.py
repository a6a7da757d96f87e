"""The dashboard in headless Chromium."""

import os
import shutil
import threading
from contextlib import contextmanager
from wsgiref.simple_server import make_server

import pytest
from selenium import webdriver
from selenium.common import WebDriverException

from tests.cli.support import bury
from tests.support import eventually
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
            browser.find_element("css selector", selector).click()
        except WebDriverException:  # the page has just replaced it
            return False
        return True

    eventually(clicked)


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
    assert MARKUP in text(browser, "#dead details[open] pre"), "a refresh closed the traceback"
    assert MARKUP in text(browser, "#blocked")

    click(browser, "#queues a")
    eventually(lambda: MARKUP in text(browser, "h1"))
    assert "orders" not in text(browser, "#queues")
    assert not browser.find_elements("css selector", "img, form, body script")
    loaded = browser.execute_script("return performance.getEntriesByType('resource').map(each => each.name)")
    assert loaded and all(url.startswith(server.url.partition("?")[0]) for url in loaded)
    assert browser.get_log("browser") == []


def test_the_buttons_work_and_the_same_form_on_another_site_does_not(broker, browser, serve):
    bury(broker, [Message("T", 1), Message("T", 2)], "first")
    bury(broker, [Message("T", 3)], "second")
    server = serve(DashboardServer(broker, 0, actions=True))
    browser.get(server.url)
    click(browser, "#dead summary")
    click(browser, "button.redrive")
    eventually(lambda: broker.stats()["ready"] == 2 and "first" not in text(browser, "#dead"))
    click(browser, "#dead summary")
    assert not browser.find_element("css selector", "button.discard").is_displayed()
    click(browser, ".actions summary")
    click(browser, "button.discard")
    eventually(lambda: broker.stats()["dead"] == 0)
    click(browser, "button.pause")
    eventually(lambda: "paused" in text(browser, "#queues"))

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


def test_old_figures_are_marked_while_the_database_is_away(cluster, browser, serve):
    with Broker(cluster.dsn) as broker:
        broker.publish("T", 1)
        browser.get(serve(DashboardServer(broker, 0)).url)
        cluster.stop()
        eventually(lambda: "PostgreSQL" in text(browser, "#stale:not([hidden])"))
        cluster.start()
        eventually(lambda: not text(browser, "#stale:not([hidden])"))
