"""The scripted feed, as an independent client sees it."""

import socket

import pytest
from websockets.exceptions import ConnectionClosedError, ConnectionClosedOK
from websockets.sync.client import connect

from tests.support import eventually
from wsqueue import WSQueueError
from wsqueue.testing import Disconnected, Feed


def test_every_connection_gets_the_frames_and_stays_open():
    with Feed(iter(["é", b"\x00", {"n": 1}, "x" * 70_000])) as feed:
        for _ in range(2):
            with connect(feed.url, proxy=None) as client:
                assert [client.recv(10) for _ in range(4)] == ["é", b"\x00", '{"n": 1}', "x" * 70_000]
                assert client.ping().wait(10)
    assert feed.stats() == {"connections": 2, "sent": 8}


def test_a_script_sees_the_request_and_what_the_client_sends():
    def echo(ws):
        ws.send([ws.number, ws.path, ws.query, ws.headers["x-token"]])
        while True:
            ws.send(ws.recv())

    options = {"additional_headers": {"X-Token": "t"}, "subprotocols": ["v2", "v1"], "proxy": None}
    with Feed(echo) as feed, connect(feed.url + "/a?after=7", **options) as client:
        assert client.subprotocol == "v2"
        assert client.recv(10) == '[1, "/a?after=7", {"after": "7"}, "t"]'
        for message, whole in [(["in ", "pärts"], "in pärts"), (b"\xff", b"\xff"), ("", "")]:
            client.send(message)
            assert client.recv(10) == whole


@pytest.mark.parametrize(("ending", "seen"), [("cut", ConnectionClosedError), ("close", ConnectionClosedOK)])
def test_what_was_sent_before_the_end_arrives(ending, seen):
    with Feed() as feed, connect(feed.url, proxy=None) as client:
        [ws] = feed.connections
        ws.send("last")
        getattr(ws, ending)()
        assert client.recv(10) == "last"
        with pytest.raises(seen):
            client.recv(10)
        with pytest.raises(Disconnected):
            ws.send("too late")


def test_a_scripts_failure_is_raised_at_the_end_of_with():
    feed = Feed(lambda ws: ws.recv(0))
    with pytest.raises(TimeoutError, match="sent nothing"), feed, connect(feed.url, proxy=None):
        eventually(lambda: not feed.running)


def test_stop_ends_sleeping_scripts_and_silent_clients_and_a_restart_keeps_the_url():
    feed = Feed(lambda ws: ws.sleep(1000)).start()
    url = feed.url
    with connect(url, proxy=None), socket.create_connection(("127.0.0.1", feed.port)):
        assert feed.stop(10)
    with feed, connect(url, proxy=None):
        assert len(feed.connections) == 2


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="list of frames"):
        Feed("one frame")
    with pytest.raises(WSQueueError, match="until it is started"):
        _ = Feed().url
