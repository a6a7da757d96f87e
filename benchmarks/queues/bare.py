"""No library, to show the database's limit: COPY into a table with one index, and a loop that leases and deletes."""

import io
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain

import psycopg2

from benchmarks.harness import connected, selected
from benchmarks.queues import watching

stored = partial(selected, "SELECT payload FROM bare")
watcher = partial(watching, "SELECT FROM bare LIMIT 1")
_LEASE = """
UPDATE bare SET leased = true
WHERE id = ANY (ARRAY(SELECT id FROM bare WHERE id > %s AND NOT leased ORDER BY id LIMIT %s FOR UPDATE SKIP LOCKED))
RETURNING id, payload
"""


def install(dsn):
    with connected(dsn) as sql:
        sql("CREATE TABLE bare (id bigserial PRIMARY KEY, leased boolean NOT NULL DEFAULT false, payload text)")


class _Lines(io.TextIOBase):
    """Encodes payloads as COPY asks for them, so that Python and PostgreSQL work at the same time."""

    def __init__(self, payloads):
        self._lines = (json.dumps(payload) + "\n" for payload in payloads)

    def read(self, size):
        block = io.StringIO()
        while block.tell() < size and block.write(next(self._lines, "")):
            pass
        return block.getvalue()


@contextmanager
def publisher(dsn):
    with closing(psycopg2.connect(dsn)) as connection:
        connection.autocommit = True
        yield lambda payloads: connection.cursor().copy_expert(
            "COPY bare (payload) FROM STDIN", _Lines(payloads), 65536
        )


def consume(dsn, handle, insert=False):
    if insert:
        in_threads(partial(_insert_each, dsn, handle))
        return
    with connected(dsn) as sql:
        for rows in leases(sql, 1000):
            for _, payload in rows:
                handle(json.loads(payload))
            sql("DELETE FROM bare WHERE id = ANY (%s::bigint[])", ["{" + ",".join(str(id) for id, _ in rows) + "}"])


def leases(sql, size):
    """Yields lists of ids and payloads, until none is left."""
    rows = [(0, None)]
    while rows := sql(_LEASE, [max(rows)[0], size]):
        yield rows


def in_threads(work):
    """As many as a consumer has by default."""
    with ThreadPoolExecutor(4) as pool:
        for each in [pool.submit(work) for _ in range(4)]:
            each.result()


def _insert_each(dsn, handle):
    """Two round trips a message, the fewest that let a handler see the result of its statement."""
    with connected(dsn) as sql:
        for id, text in chain.from_iterable(leases(sql, 50)):
            payload = json.loads(text)
            sql("BEGIN; INSERT INTO effect VALUES (%s)", [payload["seq"]])
            handle(payload)
            sql("DELETE FROM bare WHERE id = %s; COMMIT", [id])
