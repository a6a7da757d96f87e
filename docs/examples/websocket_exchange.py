import json
import sys

from wsqueue import Fatal, WebSocketSource


def subscribe(ws):
    ws.send({"op": "subscribe", "channels": ["trades.BTC-USD"]})
    answer = json.loads(ws.recv(timeout=5))
    if answer["event"] != "subscribed":
        raise Fatal("the exchange does not know the channel")


def trades(text, ws):
    if text == "pong":
        return None
    return json.loads(text)["trades"]


source = WebSocketSource(
    sys.argv[1],
    on_connect=subscribe,
    on_frame=trades,
    heartbeat="ping",
    heartbeat_interval=2,
    idle_timeout=30,
)
with source:
    for trade in source:
        print(trade["price"])
