"""One-minute candles from a stream of trades, and rebuilding the last hour of them."""

from datetime import datetime, timedelta, timezone

TABLE = """
CREATE TABLE candle (
    symbol text, minute timestamptz, open numeric, high numeric, low numeric, close numeric, volume numeric,
    PRIMARY KEY (symbol, minute)
)
"""
ADD_TRADE = """
INSERT INTO candle AS c VALUES (%(symbol)s, %(minute)s, %(price)s, %(price)s, %(price)s, %(price)s, %(size)s)
ON CONFLICT (symbol, minute) DO UPDATE
SET high = greatest(c.high, excluded.high), low = least(c.low, excluded.low), close = excluded.close,
    volume = c.volume + excluded.volume
"""


def minute_of(moment):
    return moment.replace(second=0, microsecond=0)


def add_to_candles(batch):
    """For Consumer(broker, "candles", add_to_candles, batch_size=1000). A trade's key is its symbol."""
    with batch[0].conn.cursor() as cursor:
        cursor.executemany(ADD_TRADE, [{**trade.payload, "minute": minute_of(trade.published_at)} for trade in batch])


def rebuild_last_hour(broker):
    since = minute_of(datetime.now(timezone.utc) - timedelta(hours=1))  # where a candle begins
    broker.pause("candles")
    try:
        with broker.transaction() as conn, conn.cursor() as cursor:
            broker.stream("trades").rewind("candles", since)  # first, because it waits for the running handlers
            cursor.execute("DELETE FROM candle WHERE minute >= %s", [since])
    finally:
        broker.resume("candles")
