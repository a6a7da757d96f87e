"""Running the parser over a stream, for the property tests and the fuzzer."""

from itertools import pairwise

from wsqueue.websocket.frames import Close, MessageBatch, ProtocolError
from wsqueue.websocket.parser import Parser


def cut(stream, points):
    return [stream[start:stop] for start, stop in pairwise([0, *sorted(points), len(stream)])]


def feed(parser, block):
    parser.space(len(block))[: len(block)] = block
    parser.filled(len(block))


def parse(blocks, *, limit=1 << 20, deflate=True, tolerant=False, most=1000, budget=1 << 30):
    """The messages, pings and close that the blocks hold, and the ProtocolError that ends them or None."""
    parser = Parser(limit, deflate=deflate, tolerant=tolerant)
    found = []
    try:
        for block in blocks:
            feed(parser, block)
            while (part := parser.parse(most, budget)) is not None:
                if isinstance(part, MessageBatch):
                    assert 0 < len(part.messages) <= most
                    found += part.messages
                else:
                    found.append(part)
                if isinstance(part, Close):
                    return found, None
    except ProtocolError as error:
        return found, error
    return found, None


def check_any_bytes(stream, points, limit):
    """Whatever the bytes, only a ProtocolError is raised, the limit holds, and the cuts make no difference."""
    whole, error = parse([stream], limit=limit)
    pieces, error_in_pieces = parse(cut(stream, points), limit=limit, most=2, budget=100)
    assert pieces == whole
    assert (error is None) == (error_in_pieces is None)
    for message in whole:
        if isinstance(message, (str, bytes)):
            assert len(message.encode() if isinstance(message, str) else message) <= limit
