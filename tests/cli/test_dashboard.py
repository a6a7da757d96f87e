import http.cookiejar
import signal
import socket
import sys
import urllib.error
import urllib.request

import pytest


def test_it_serves_only_those_who_have_the_token_that_it_prints(launch, broker, schema):
    broker.publish("T", 1, queue="orders")
    child = launch("dashboard", "--port", 0, "--schema", schema)
    url = child.line()
    root = url.partition("?")[0]
    assert root.startswith("http://127.0.0.1:")
    jar = http.cookiejar.CookieJar()
    client = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor(jar))
    for wrong in (root, root + "?token=", root + "?token=%C3%A9", url[:-1], root + "dashboard.js"):
        with pytest.raises(urllib.error.HTTPError, match="403") as refusal:
            client.open(wrong)
        refusal.value.close()
    with client.open(url) as response:
        assert response.url == root and "read-only" in response.read().decode()
    assert [cookie.has_nonstandard_attr("HttpOnly") for cookie in jar] == [True]
    child.send_signal(signal.SIGINT)
    assert child.finish() == []


def test_a_taken_port_and_a_missing_extra_are_explained(cli, broker, monkeypatch):
    broker.migrate()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in cli("dashboard", "--port", taken.getsockname()[1], status=1)
    monkeypatch.setitem(sys.modules, "wsqueue.integrations.dashboard.standalone", None)
    assert "wsqueue[dashboard]" in cli("dashboard", status=1)
