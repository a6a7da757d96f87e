"""What we send, read back by another library."""

import json
import os
import random

import pytest
from websockets.frames import Frame
from websockets.streams import StreamReader

from tests.support.feeds import BINARY, TEXT
from wsqueue.websocket.encoding import encode_message


def decoded(data):
    stream = StreamReader()
    stream.feed_data(data)
    with pytest.raises(StopIteration) as end:
        next(Frame.parse(stream.read_exact, mask=True))
    assert end.value.value.fin and not stream.buffer
    return end.value.value.opcode, end.value.value.data


@pytest.mark.parametrize("edge", [0, 126, 1536, 65536])
def test_every_length_and_alignment_survives_the_mask(edge):
    for length in range(max(0, edge - 5), edge + 6):
        for payload in (random.Random(length).randbytes(length), bytes(length), b"\xff" * length):
            assert decoded(encode_message(payload)) == (BINARY, payload)


def test_text_buffers_and_json_values():
    value = {"é": [1.5, None, 2**70]}
    assert decoded(encode_message("é😀")) == (TEXT, "é😀".encode())
    assert decoded(encode_message(memoryview(bytearray(b"abcd"))[::2])) == (BINARY, b"ac")
    assert decoded(encode_message(value)) == (TEXT, json.dumps(value, separators=(",", ":")).encode())


def keys(count):
    return [encode_message(b"")[2:] for _ in range(count)]


def test_each_frame_has_a_key_of_its_own():
    assert len(set(keys(1000))) > 995


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_use_its_parents_keys():
    keys(1)
    reader, writer = os.pipe()
    if not (child := os.fork()):
        os.write(writer, b"".join(keys(2)))
        os._exit(0)
    os.waitpid(child, 0)
    assert os.read(reader, 4) != keys(1)[0]
    os.close(reader), os.close(writer)
