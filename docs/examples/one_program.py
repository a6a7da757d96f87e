"""Keep a shop's orders from its WebSocket feed, and pass each to a CRM within the CRM's rate limits."""

import json
import os
from urllib.request import Request, urlopen

import wsqueue
from wsqueue import Broker, CallQueue, Consumer, Ingest, Limit, Message, RateLimiter, RatePool, Router, WebSocketSource

FEED_URL, CRM_URL = os.environ["FEED_URL"], os.environ["CRM_URL"]

broker = Broker()  # from WSQUEUE_DSN; or Broker("postgresql:///shop"), or Broker.local(".wsqueue")
limiter = RateLimiter(
    pools={"crm": RatePool(Limit(50, per=1), Limit(100_000, per=86_400))},
    queues={
        "web": CallQueue("crm", order=1, timeout=10),
        "background": CallQueue("crm", order=2, timeout=30, share=0.8),
    },
    broker=broker,  # optional: the limits then hold across processes
)
router = Router()


def push_to_crm(order):
    urlopen(Request(CRM_URL, json.dumps(order).encode(), {"Content-Type": "application/json"}), timeout=10).close()


@router.on("Orders.*")
def sync_order(message):
    limiter.run(lambda: push_to_crm(message.payload), "background")
    with message.conn.cursor() as cur:  # commits together with the message's removal
        cur.execute("insert into synced values (%s)", [message.payload["id"]])


source = WebSocketSource(
    lambda: f"{FEED_URL}?after={broker.checkpoint('shop') or 0}",
    on_frame=lambda text, ws: [json.loads(text)],
)
ingest = Ingest(
    broker,
    source,
    "orders",
    name="shop",
    position=lambda order: order["seq"],
    transform=lambda order: Message("Orders.Placed", order, key=order["customer"]),
)

wsqueue.run(ingest, Consumer(broker, "orders", router, concurrency=8))
