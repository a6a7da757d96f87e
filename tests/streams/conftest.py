import pytest

from tests.messaging.conftest import effects, inbox  # noqa: F401
from wsqueue import Message


@pytest.fixture
def stream(broker):
    return broker.stream("trades", retain=3600)


def numbered(start, stop, type="t", **options):
    return [Message(type, n, **options) for n in range(start, stop)]


def upkeep(broker):
    """Do all the upkeep that is due."""
    while broker.database.query("SELECT wsqueue.keep_streams()")[0][0]:
        pass


def now(broker):
    return broker.database.query("SELECT clock_timestamp()")[0][0]


def age(broker, seconds):
    """Make all that streams keep this much older."""
    broker.database.query(
        "UPDATE wsqueue.block SET published_at = published_at - shift, last_at = last_at - shift,"
        " times = nullif(ARRAY(SELECT unnest(times) - shift), '{}') FROM make_interval(secs => %(by)s) shift;"
        " UPDATE wsqueue.stream SET expired_to = expired_to - make_interval(secs => %(by)s)",
        {"by": seconds},
    )


def count(broker, table):
    return broker.database.query(f"SELECT count(*) FROM wsqueue.{table}")[0][0]
