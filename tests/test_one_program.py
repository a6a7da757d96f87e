"""The manual's first program, against an independent WebSocket server, an HTTP API and PostgreSQL."""

import json
import signal
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

from tests.support import eventually
from tests.support.docs import EXAMPLES

ORDERS = [{"seq": n, "id": n, "customer": f"customer {n % 5}"} for n in range(1, 51)]


@contextmanager
def serving(server):
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.socket.getsockname()[1]
        finally:
            server.shutdown()


def test_every_order_is_synced_once_in_its_customers_order_through_a_lost_feed_and_a_failed_call(cluster, spawn):
    cursors, pushed, failing = [], [], {7}

    def feed(ws):
        cursors.append(after := int(ws.request.path.removeprefix("/orders?after=")))
        for order in ORDERS[after : after + 30]:
            ws.send(json.dumps(order))
        if after:
            with suppress(ConnectionClosed):
                ws.recv()

    class Crm(BaseHTTPRequestHandler):
        def do_POST(self):
            order = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if fails := order["id"] in failing:
                failing.clear()
            else:
                pushed.append(order)
            self.send_response(503 if fails else 204)
            self.end_headers()

    cluster.sql("CREATE TABLE synced (id integer)")
    with (
        serving(serve(feed, "127.0.0.1", 0)) as feed_port,
        serving(ThreadingHTTPServer(("127.0.0.1", 0), Crm)) as crm_port,
    ):
        urls = {"FEED_URL": f"ws://127.0.0.1:{feed_port}/orders", "CRM_URL": f"http://127.0.0.1:{crm_port}/"}
        program = spawn(EXAMPLES / "one_program.py", env={"WSQUEUE_DSN": cluster.dsn, "no_proxy": "*", **urls})
        eventually(lambda: program.poll() is not None or len(pushed) == len(ORDERS), timeout=60)
        program.send_signal(signal.SIGTERM)
        program.finish()

    assert cursors == [0, 30]
    assert cluster.sql("SELECT id FROM synced ORDER BY id") == [(order["id"],) for order in ORDERS]
    assert by_customer(pushed) == by_customer(ORDERS)
    assert not failing


def by_customer(orders):
    return sorted(orders, key=lambda order: order["customer"])
