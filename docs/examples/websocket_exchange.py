import json
import sys
from urllib.request import urlopen

import wsqueue
from wsqueue import Broker, Consumer, Fatal, Ingest, Message, WebSocketSource

FEED, REST = sys.argv[1:]
broker = Broker()


def log_in(ws):
    answer = ws.request({"op": "login"}, lambda text: json.loads(text)["event"] == "login")
    if not json.loads(answer)["ok"]:
        raise Fatal("the exchange refuses the login")


def trades(text, ws):
    if text == "pong":
        return None
    return json.loads(text, parse_float=str).get("trades")  # as text, a price keeps every digit


def trade_id(trade):
    return f"{trade['symbol']}:{trade['id']}"


def to_message(trade):
    return Message("Trade", trade, key=trade["symbol"])


def plan_repair(event):
    span = {"since": event.data["since"].timestamp() - 5, "until": event.data["until"].timestamp() + 5}
    broker.publish("Repair", span, queue="repairs", delay=5)


def repair(message):
    with urlopen("{}?since={since}&until={until}".format(REST, **message.payload), timeout=30) as response:
        for trade in json.load(response, parse_float=str):
            broker.publish("Trade", trade, queue="trades", key=trade["symbol"], dedupe_id=trade_id(trade))


source = WebSocketSource(
    FEED,
    on_connect=log_in,
    on_frame=trades,
    item_id=trade_id,
    rotate_after=23 * 3600,
    send_interval=0.25,
    heartbeat="ping",
    idle_timeout=60,
)
for symbol in ("BTC-USD", "ETH-USD"):
    source.subscribe(symbol, {"op": "subscribe", "symbol": symbol}, unsubscribe={"op": "unsubscribe", "symbol": symbol})

ingest = Ingest(
    broker,
    source,
    "trades",
    name="exchange",
    transform=to_message,
    standby="connected",
    event_time=lambda trade: trade["time"] / 1000,
)
ingest.events.subscribe(plan_repair, "ingest.gap")
wsqueue.run(ingest, Consumer(broker, "repairs", repair))
