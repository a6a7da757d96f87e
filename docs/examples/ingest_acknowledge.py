import json
import sys

import wsqueue
from wsqueue import Broker, Ingest, Message, WebSocketSource


def on_frame(text, ws):
    frame = json.loads(text)
    if frame["type"] == "disconnect":
        ws.reconnect()
    return [frame] if "envelope_id" in frame else None


def to_message(envelope):
    # A resent event comes in a new envelope, so it is known by its own id.
    event = envelope["payload"]
    return Message(f"Slack.{event['event']['type']}", event, dedupe_id=event["event_id"])


def acknowledge(envelope):
    source.send({"envelope_id": envelope["envelope_id"]})


source = WebSocketSource(lambda: sys.argv[1], on_frame=on_frame)  # Slack hands out a new URL for each connection
wsqueue.run(Ingest(Broker(), source, "slack", name="slack", transform=to_message, on_stored=acknowledge))
