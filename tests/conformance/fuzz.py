"""Fuzz the frame parser with atheris: ``python -m tests.conformance.fuzz [-max_total_time=SECONDS] [CORPUS]``."""

import sys
import zlib

import atheris

with atheris.instrument_imports(include=["wsqueue"]):
    from tests.support.feeds import TEXT, frame
    from tests.websocket.streams import check_any_bytes


def check(data):
    if len(data) < 5:
        return
    mode, limit, *points = data[:5]
    stream = data[5:]
    if mode % 4 == 0:  # random bytes seldom inflate, so start some streams with a message that does
        deflater = zlib.compressobj(wbits=-15)
        packed = deflater.compress(stream[:limit] * mode) + deflater.flush(zlib.Z_SYNC_FLUSH)
        stream = frame(packed[:-4], TEXT, compressed=True) + stream[limit:]
    check_any_bytes(stream, [point % (len(stream) + 1) for point in points], limit * limit + 1)


atheris.Setup([sys.argv[0], "-max_total_time=180", "-max_len=1024", *sys.argv[1:]], check)
atheris.Fuzz()
