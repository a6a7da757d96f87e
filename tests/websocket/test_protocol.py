"""The protocol by itself: bytes and seconds go in, messages and bytes come out."""

import pytest

from tests.support.feeds import CLOSE, PING, PONG, TEXT, frame
from wsqueue.websocket.encoding import encode_message
from wsqueue.websocket.keepalive import Keepalive
from wsqueue.websocket.parser import Parser
from wsqueue.websocket.protocol import OUTBOX_LIMIT, ConnectionState, Protocol


def protocol(received=b"", *, ping_interval=None, ping_timeout=None, idle_timeout=None):
    made = Protocol(Parser(1000), Keepalive(ping_interval, ping_timeout, idle_timeout))
    made.receive_data(received)
    return made


def messages(ws):
    return [message for batch in iter(lambda: ws.next_messages(100, 10**6), None) for message in batch.messages]


def written(ws):
    """Take all that is queued, as the opcodes and payloads of short frames."""
    data, found = ws.data_to_send(10**6), []
    ws.data_sent(len(data))
    while data:
        end = 6 + (data[1] & 0x7F)
        found.append((data[0] & 0x0F, bytes(byte ^ data[2 + n % 4] for n, byte in enumerate(data[6:end]))))
        del data[:end]
    return found


def test_each_ping_is_answered_with_its_payload():
    ws = protocol(frame("a") + frame(b"1", PING) + frame(b"", PONG) + frame(b"2", PING) + frame("b"))
    assert (messages(ws), written(ws)) == (["a", "b"], [(PONG, b"1"), (PONG, b"2")])


def test_during_congestion_only_the_latest_ping_is_answered_and_none_is_sent():
    ws = protocol(frame(b"1", PING) + frame(b"2", PING))
    ws.send_frame(bytes(OUTBOX_LIMIT))
    ws.send_ping()
    assert (messages(ws), ws.congested, len(ws.outbox)) == ([], True, OUTBOX_LIMIT)
    ws.data_sent(OUTBOX_LIMIT)
    assert written(ws) == [(PONG, b"2")]


def test_bytes_stay_queued_until_they_are_counted_as_sent():
    ws = protocol()
    ws.send_frame(b"abcdef")
    assert ws.data_to_send(4) == ws.data_to_send(4) == b"abcd"
    ws.data_sent(3)
    assert ws.data_to_send(4) == b"def"


@pytest.mark.parametrize(("end", "code"), [(frame(b"\x03\xe9bye", CLOSE), 1001), (b"\xa1\x00", 1002)])
def test_the_messages_before_the_end_come_first_and_can_still_be_answered(end, code):
    ws = protocol(frame("last") + end + frame("too late"))
    assert (ws.next_messages(100, 10**6).messages, ws.ending) == (["last"], None)
    assert (messages(ws), ws.ending.code, ws.state) == ([], code, ConnectionState.OPEN)
    ws.receive_eof("reset")
    assert ws.ending.code == code


@pytest.mark.parametrize(("code", "payload"), [(1000, b"\x03\xe8"), (1005, b""), (1006, b"\x0f\xa0")])
def test_the_close_frame_is_the_last_frame(code, payload):
    ws = protocol(frame(b"", PING))
    assert ws.send_frame(encode_message("first"))
    ws.send_close(code)
    ws.send_close(1011)
    assert not ws.send_frame(encode_message("late"))
    assert (messages(ws), written(ws)) == ([], [(TEXT, b"first"), (CLOSE, payload)])
    assert ws.state is ConnectionState.CLOSING


def test_after_a_failed_write_nothing_is_sent_and_messages_still_arrive():
    ws = protocol(frame("a"), ping_timeout=1)
    ws.send_frame(b"stuck")
    ws.data_sent(0)
    ws.abort()
    ws.send_close(1000)
    ws.advance(5)
    ws.check_timers()
    assert (ws.state, len(ws.outbox), messages(ws), ws.ending) == (ConnectionState.CLOSED, 0, ["a"], None)
    ws.receive_eof("reset")
    assert (ws.ending.code, str(ws.ending)) == (1006, "the connection was lost: reset")


def test_silence_brings_a_ping_and_only_an_unanswered_one_ends_the_connection():
    ws = protocol(ping_interval=20, ping_timeout=5)
    for answer in (frame(b"", PONG), None):
        ws.advance(ws.next_timer())
        assert (ws.check_timers(), written(ws), ws.next_timer(), ws.ending) == (True, [(PING, b"")], 5, None)
        if answer:
            ws.receive_data(answer)
        ws.advance(5)
        assert not ws.check_timers()
    assert ws.ending.timeout == "ping_timeout"


@pytest.mark.parametrize(("received", "timeout"), [(frame(b"", PING), "idle_timeout"), (frame("abc")[:3], None)])
def test_part_of_a_message_puts_off_the_idle_timeout_and_a_ping_does_not(received, timeout):
    ws = protocol(idle_timeout=10)
    ws.advance(9)
    ws.receive_data(received)
    assert messages(ws) == []
    ws.advance(9)
    ws.check_timers()
    assert (ws.ending and ws.ending.timeout) == timeout
