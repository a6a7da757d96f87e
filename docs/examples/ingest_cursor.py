import json
import sys

import wsqueue
from wsqueue import Broker, Ingest, Message, WebSocketSource

broker = Broker()
REWIND = 5_000_000  # microseconds: this feed's cursor can step back


def url():
    cursor = broker.checkpoint("posts")
    return f"{sys.argv[1]}/subscribe" + (f"?cursor={max(0, cursor - REWIND)}" if cursor else "")


def to_message(event):
    if event["kind"] != "commit":
        return None
    commit = event["commit"]
    identity = f"{event['did']}/{commit['rev']}/{commit['collection']}/{commit['rkey']}"
    return Message(commit["collection"], event, key=event["did"], dedupe_id=identity)


source = WebSocketSource(url, on_frame=lambda text, ws: [json.loads(text)])
wsqueue.run(Ingest(broker, source, "posts", name="posts", transform=to_message, position=lambda e: e["time_us"]))
