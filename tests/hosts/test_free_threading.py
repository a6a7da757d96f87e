"""Threads that iterate one source. With the GIL this runs both kinds of iterator, and without it the real race."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from wsqueue import WebSocketSource
from wsqueue.testing import Feed
from wsqueue.websocket import sharing

FRAMES = 20 if sharing.HAS_GIL else 200  # the race is rare


@pytest.mark.parametrize("one_iterator", [False, True])
@pytest.mark.parametrize("has_gil", sorted({False, sharing.HAS_GIL}))
def test_each_item_comes_once(monkeypatch, has_gil, one_iterator):
    def read(_):
        got = []
        for item in shared if one_iterator else source:
            if item is None:
                return got
            got.append(item)
        return got

    def on_frame(text, ws):
        return [None] * 4 if text == "end" else list(range(int(text) * 5000, int(text) * 5000 + 5000))

    monkeypatch.setattr(sharing, "HAS_GIL", has_gil)
    with Feed([*range(FRAMES), "end"]) as feed, ThreadPoolExecutor(4) as threads:
        source = WebSocketSource(feed.url, on_frame=on_frame)
        with source:
            shared = iter(source)
            parts = list(threads.map(read, range(4), timeout=30))
    assert all(part == sorted(part) for part in parts)
    assert sorted(item for part in parts for item in part) == list(range(FRAMES * 5000))
