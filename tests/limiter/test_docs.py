"""The code that the limiter's pages show."""

import runpy
import threading
import time
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from queue import SimpleQueue
from types import SimpleNamespace

import wsqueue
from tests.support.docs import EXAMPLES, blocks
from wsqueue.limiter import quotas


def test_the_opening_example(capsys):
    exec(blocks("limiter.rst")[0], names := {})
    names["fetch_order"](3)
    assert capsys.readouterr().out == "a customer\na report\norder 3\n"
    assert names["limiter"].stats()["granted"] == 3


def test_the_examples_of_settling_and_of_changing_limits():
    response = SimpleNamespace(usage=SimpleNamespace(total_tokens=50))
    names = {**vars(wsqueue), "ai": SimpleNamespace(complete=lambda prompt: response)}
    settling, changing = blocks("limiter.rst")[1:]
    exec(settling, names)
    names["limiter"].run(int, "chat", cost={"tokens": 199_950}, timeout=0)
    exec(changing, names)
    assert names["limiter"].run(lambda: "room", "chat", cost={"tokens": 1_800_000}, timeout=0) == "room"


def test_the_answer_to_a_429(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    times = []

    class Api(BaseHTTPRequestHandler):
        def do_GET(self):
            times.append(time.monotonic())
            self.send_response(429 if len(times) == 1 else 200)
            self.send_header("Retry-After", "1")
            self.end_headers()
            self.wfile.write(b"served" if len(times) > 1 else b"")

    fetch = runpy.run_path(EXAMPLES / "limiter_429.py")["fetch"]
    with HTTPServer(("127.0.0.1", 0), Api) as api:
        threading.Thread(target=api.serve_forever, args=(0.01,), daemon=True).start()
        try:
            assert fetch(f"http://127.0.0.1:{api.server_port}/", "acme") == b"served"
        finally:
            api.shutdown()
    assert times[1] - times[0] >= 1


def test_the_fake_clock_example():
    runpy.run_path(EXAMPLES / "limiter_clock.py")["test_the_second_report_waits_an_hour"]()


def test_the_shared_example(dsn, schema, monkeypatch):
    monkeypatch.setenv("WSQUEUE_DSN", dsn)
    monkeypatch.setattr(wsqueue, "Broker", partial(wsqueue.Broker, schema=schema))
    example = SimpleNamespace(**runpy.run_path(EXAMPLES / "limiter_shared.py"))
    pushed = SimpleQueue()
    crm = SimpleNamespace(get=str, push=pushed.put)
    with example.broker, example.limiter, example.order_sync(crm):
        example.broker.publish("Orders.Placed", {"id": 1}, queue="orders")
        assert (example.show_customer(crm, 7), pushed.get(timeout=20)) == ("7", {"id": 1})
        assert quotas(example.broker.database)[-1]["left"] == 99_998
