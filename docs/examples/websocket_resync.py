import json
import sys

from wsqueue import WebSocketSource


def in_sequence(text, ws):
    update = json.loads(text)
    if update["type"] != "snapshot" and update["seq"] != ws.state.get("next"):
        ws.reconnect()  # every connection begins with a snapshot
        return None
    ws.state["next"] = update["seq"] + 1
    return [update]


book = {}
with WebSocketSource(sys.argv[1], on_frame=in_sequence) as source:
    for update in source:
        if update["type"] == "snapshot":
            book.clear()
        book.update(update["levels"])
        print(book)
