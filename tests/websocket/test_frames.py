import sys
import tracemalloc
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.feeds import BINARY, CLOSE, CONTINUATION, PING, PONG, TEXT, frame, header
from tests.websocket.streams import check_any_bytes, cut, feed, parse
from wsqueue.websocket.frames import Close, MessageBatch, Ping
from wsqueue.websocket.parser import Parser
from wsqueue.websocket.read_buffer import ReadBuffer

MIB = 1 << 20


def deflate(payload, deflater=None):
    deflater = deflater or zlib.compressobj(wbits=-15)
    return (deflater.compress(payload) + deflater.flush(zlib.Z_SYNC_FLUSH))[:-4] or b"\0"


def points(stream):
    return st.lists(st.integers(0, len(stream)), max_size=6)


messages = st.one_of(
    st.text(),
    st.binary(),
    st.builds(
        lambda unit, count: unit * count, st.sampled_from(["x", "é", b"\x81"]), st.sampled_from([125, 126, 65536])
    ),
)


@st.composite
def valid_streams(draw):
    """A stream of whole, fragmented and compressed messages with pings and pongs among them, and what it says."""
    deflater = zlib.compressobj(wbits=-15)
    stream, said = b"", []
    for message in draw(st.lists(messages, max_size=8)):
        opcode, payload = (TEXT, message.encode()) if isinstance(message, str) else (BINARY, message)
        if compressed := draw(st.booleans()):
            payload = deflate(payload, deflater)
        fragments = cut(payload, draw(st.just([]) | points(payload)))
        for number, fragment in enumerate(fragments, 1):
            if control := draw(st.sampled_from([None, None, None, PING, PONG])):
                stream += frame(data := draw(st.binary(max_size=125)), control)
                said += [Ping(data)] * (control == PING)
            stream += frame(fragment, opcode, final=number == len(fragments), compressed=compressed)
            opcode, compressed = CONTINUATION, False
        said.append(message)
    return stream, said


@settings(max_examples=150)
@given(valid_streams(), st.integers(1, 10), st.sampled_from([1, 200, MIB]), st.data())
def test_a_valid_stream_cut_anywhere_gives_the_same_messages(valid, most, budget, data):
    stream, said = valid
    assert parse(cut(stream, data.draw(points(stream))), most=most, budget=budget) == (said, None)


@given(st.binary(max_size=200), st.integers(1, 300), st.data())
def test_any_bytes_give_messages_or_one_protocol_error(stream, limit, data):
    check_any_bytes(stream, data.draw(points(stream)), limit)


@given(valid_streams(), st.integers(0, 255), st.data())
def test_a_damaged_stream_gives_messages_or_one_protocol_error(valid, byte, data):
    stream = valid[0]
    at = data.draw(st.integers(0, min(len(stream), 300)))
    check_any_bytes(stream[:at] + bytes([byte]) + stream[at + 1 :], data.draw(points(stream)), MIB)


def test_a_stream_may_come_one_byte_at_a_time():
    stream = frame("€" * 50) + frame(b"p", PING) + frame(deflate("😀".encode()), TEXT, compressed=True) + frame(b"")
    assert parse(cut(stream, range(len(stream)))) == (["€" * 50, Ping(b"p"), "😀", b""], None)


@pytest.mark.parametrize(
    ("bad", "code"),
    [
        (b"\xa1\x00", 1002),
        (b"\x81\x80abcd", 1002),
        (frame(b"", 3), 1002),
        (frame(b"", 11), 1002),
        (frame(b"", CONTINUATION), 1002),
        (frame("a", final=False) + frame("b"), 1002),
        (frame("a", final=False) + frame(b"", CONTINUATION, compressed=True), 1002),
        (frame(b"", PING, final=False), 1002),
        (frame(b"", PING, compressed=True), 1002),
        (header(126, PING), 1002),
        (frame(b"\x03", CLOSE), 1002),
        (frame(b"\x03\xed", CLOSE), 1002),
        (frame(b"\x03\xe8\xff", CLOSE), 1007),
        (frame(b"ab\xff", TEXT), 1007),
        (frame(b"\xed\xa0\x80", TEXT), 1007),
        (frame(b"\xe2\x82", TEXT), 1007),
        (frame(b"\xe2", TEXT, final=False) + frame(b"\x82", CONTINUATION), 1007),
        (header(1000) + b"\xff", 1007),
        (frame(b"\xff\xff", BINARY, compressed=True), 1007),
        (header(2**64 - 1), 1009),
        (header(2**40, compressed=True), 1009),
    ],
)
def test_a_fault_gets_its_close_code_after_the_messages_before_it(bad, code):
    found, error = parse([frame("good") + bad])
    assert (found, error.code) == (["good"], code)


def test_compression_that_was_not_agreed_is_a_fault():
    assert parse([frame(deflate(b"a"), TEXT, compressed=True)], deflate=False)[1].code == 1002


def test_a_close_gives_its_code_and_reason():
    assert parse([frame(b"\x0f\xa1bye", CLOSE)]) == ([Close(4001, "bye")], None)
    assert parse([frame(b"", CLOSE)]) == ([Close(1005, "")], None)


@pytest.mark.parametrize("padding", [b"", b"\0"])
def test_a_sender_may_end_the_deflate_stream_with_each_message(padding):
    stream = b"".join(frame(zlib.compress(text)[2:-4] + padding, TEXT, compressed=True) for text in (b"one", b"two"))
    assert parse([stream]) == parse(cut(stream, range(len(stream)))) == (["one", "two"], None)


SHAPES = {
    "declared": lambda payload: frame(payload),
    "fragmented": lambda payload: frame(payload[:9], final=False) + frame(payload[9:], CONTINUATION),
    "inflated": lambda payload: frame(deflate(payload), compressed=True),
}


@pytest.mark.parametrize("limit", [10, 1000, 256 * 1024, MIB])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_size_limit_is_exact(shape, limit):
    found, error = parse([SHAPES[shape](bytes(limit)) + SHAPES[shape](bytes(limit + 1))], limit=limit)
    assert (found, error.code) == ([bytes(limit)], 1009)
    assert "max_message_size" in str(error)


def peak_memory(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_bomb_is_refused_without_being_inflated():
    bomb = frame(deflate(bytes(50 * MIB)), compressed=True)
    (_, error), peak = peak_memory(lambda: parse([bomb], limit=MIB))
    assert error.code == 1009
    assert peak < 3 * MIB


def test_one_message_of_the_large_batches_is_kept_until_the_buffer_shrinks():
    buffer, messages = ReadBuffer(), [bytearray(2**14) for _ in range(20)]

    def references():
        return sum(map(sys.getrefcount, messages))

    def pin_all(size):
        for message in messages:
            buffer.pin(MessageBatch([message], size))

    before = references()
    pin_all(2**14), pin_all(16 * MIB)
    assert references() == before and not buffer.can_shrink
    pin_all(MIB)
    assert references() == before + 1 and buffer.can_shrink
    buffer.shrink()
    assert references() == before


def test_tiny_fragments_take_no_more_memory_than_their_bytes():
    blocks = [frame(b"", final=False), *[frame(b"ab", CONTINUATION, final=False) * 100] * 100, frame(b"", CONTINUATION)]
    (found, _), peak = peak_memory(lambda: parse(blocks))
    assert found == [b"ab" * 10_000]
    assert peak < 60_000


def test_a_batch_stops_inflating_at_its_budget():
    parser = Parser(MIB, deflate=True)
    feed(parser, frame(deflate(bytes(100_000)), compressed=True) * 100)
    assert len(parser.parse(1000, 250_000).messages) == 3


def test_a_compressed_run_goes_on_after_unusual_messages():
    deflater = zlib.compressobj(wbits=-15)
    payloads = [b"a", b"\xff", b"b", b"c" * 300_000, b"d", b"e" * (MIB + 1), b"f"]
    stream = b"".join(frame(deflate(payload, deflater), TEXT, compressed=True) for payload in payloads)
    found, error = parse([stream], tolerant=True)
    said = [each if isinstance(each, str) else each.error.code for each in found]
    assert (said, error) == (["a", 1007, "b", "c" * 300_000, "d", 1009, "f"], None)
    found, error = parse([stream])
    assert (found, error.code) == (["a"], 1007)


@pytest.mark.parametrize("tolerant", [False, True])
def test_a_large_message_shows_progress_as_it_arrives_and_its_memory_is_given_back(tolerant):
    parser, text = Parser(4 * MIB, tolerant=tolerant), "é" * MIB
    *pieces, last = cut(frame(text) + frame("next"), range(100, 2 * MIB, 300_000))
    for piece in pieces:
        before = parser.progress
        feed(parser, piece)
        assert parser.parse(10, MIB) is None and parser.progress > before
        parser.buffer.shrink()
    feed(parser, last)
    assert parser.parse(10, MIB).messages == [text] and parser.buffer.enlarged
    parser.buffer.shrink()
    assert not parser.buffer.enlarged and parser.parse(10, MIB).messages == ["next"]


def test_what_an_earlier_read_left_in_the_buffer_is_not_parsed_again():
    assert parse([frame("a") * 10, frame("b"), frame("cd")[:1], frame("cd")[1:]]) == ([*"a" * 10, "b", "cd"], None)
