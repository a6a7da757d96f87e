"""The manual's page on streams, and its recipe."""

import itertools
import runpy
import threading
from collections import defaultdict
from datetime import datetime, timedelta, timezone

from tests.messaging.conftest import reaches
from tests.streams.conftest import age
from tests.support import eventually
from tests.support.docs import EXAMPLES, blocks
from wsqueue import Broker, Consumer, Ingest, Message, WebSocketSource
from wsqueue.testing import Feed


def test_the_pages_code_runs(cluster, monkeypatch, capsys):
    monkeypatch.setenv("WSQUEUE_DSN", cluster.dsn)
    names = {}
    exec("\n".join(blocks("streams.rst")), names)
    with names["broker"] as broker:
        assert capsys.readouterr().out == "Trade.Large {'price': 101.5, 'size': 900}\n"
        assert list(names["table"]["size"]) == [900, 1, 2]
        assert sorted(cluster.sql(*blocks("streams.rst", "sql"))) == [("BTC", 1600), ("ETH", 3)]
        assert [broker.stats(queue)["ready"] for queue in ("candles", "alerts")] == [4, 2]
        page = (EXAMPLES.parent / "streams.rst").read_text()
        assert all(f"``{name}``" in page for name in names["trades"].stats())


def trade(n):
    return {"n": n, "symbol": "ABC"[n % 3], "price": n * 37 % 101, "size": 1 + n % 7}


def candles_of(messages):
    groups = defaultdict(list)
    for message in messages:
        groups[message.key, message.published_at.replace(second=0, microsecond=0)].append(message.payload)
    prices = {group: [each["price"] for each in trades] for group, trades in groups.items()}
    return {g: [p[0], max(p), min(p), p[-1], sum(each["size"] for each in groups[g])] for g, p in prices.items()}


def test_the_last_hour_of_candles_is_rebuilt_while_all_else_goes_on(cluster):
    recipe = runpy.run_path(EXAMPLES / "streams_candles.py")
    cluster.sql(recipe["TABLE"])
    numbers, audited, fixed, enough = itertools.count(), [], threading.Event(), threading.Event()

    def handler(batch):
        if not fixed.is_set():
            for message in batch:
                message.payload["size"] *= 1000
        recipe["add_to_candles"](batch)

    def exchange(ws):
        while not enough.is_set():
            ws.send(trade(next(numbers)))
            ws.sleep(0.002)
        ws.send(trade(next(numbers)) | {"last": True})

    def more_trades():
        before = len(audited)
        eventually(lambda: len(audited) > before + 50)

    def candles():
        return {(symbol, minute): rest for symbol, minute, *rest in cluster.sql("SELECT * FROM candle")}

    with Broker(cluster.dsn) as broker, Feed(exchange) as feed:
        trades = broker.stream("trades", retain=timedelta(days=1))
        for size in (100, 3, 3, 100, 3, 100):  # from 150 minutes ago to 25
            trades.publish_many(
                Message("Trade", t, key=t["symbol"]) for t in map(trade, itertools.islice(numbers, size))
            )
            age(broker, 25 * 60)
        trades.subscribe("candles", since="earliest")
        trades.subscribe("audit", since="earliest")

        def to_message(text):
            message = Message.from_json("Trade", text)
            message.key = message.payload["symbol"]
            return message

        with (
            Ingest(broker, WebSocketSource(feed.url, proxy=None), trades, name="exchange", transform=to_message),
            Consumer(broker, "audit", lambda message: audited.append(message.payload)),
            Consumer(broker, "candles", handler, batch_size=1000) as consumer,
        ):
            eventually(lambda: consumer.stats()["handled"] > 400)
            fixed.set()
            more_trades()
            recipe["rebuild_last_hour"](broker)
            more_trades()
            enough.set()
            eventually(lambda: any("last" in each for each in audited))
            for queue in ("candles", "audit"):
                reaches(broker, queue, ready=0, running=0)
            assert consumer.stats()["leases_lost"] == consumer.stats()["retried"] == 0
        right = candles_of(trades.read())

    assert sorted(each["n"] for each in audited) == list(range(next(numbers)))
    an_hour_ago = datetime.now(timezone.utc) - timedelta(hours=1)
    untouched = {group: [*candle[:4], candle[4] * 1000] for group, candle in right.items() if group[1] < an_hour_ago}
    assert len(untouched) == 12 and len(right) >= 21 and candles() == right | untouched
