import json
import sys
from urllib.request import urlopen

from wsqueue import WebSocketSource

feed_url, token_url = sys.argv[1:]


def authorization():
    with urlopen(token_url, timeout=10) as response:
        return {"Authorization": f"Bearer {json.load(response)['token']}"}


def notices(text, ws):
    notice = json.loads(text)
    if notice["type"] == "token_expiring":
        ws.reconnect()
        return None
    return [notice]


with WebSocketSource(feed_url, headers=authorization, on_frame=notices) as source:
    for notice in source:
        print(notice["text"])
