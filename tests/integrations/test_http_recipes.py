"""The manual's three recipes, from four processes, against imitations of their services with shorter windows."""

import statistics
from itertools import accumulate

import pytest

from tests.support.apis import GitHub, OpenAI, Shopify
from tests.support.docs import EXAMPLES
from wsqueue import Limit
from wsqueue.limiter.postgres.admin import store_limits

WINDOW, SECONDS = 2, 7

# Two processes use the recipe's own client, and two the other library. Each has four threads.
WORKER = """
import functools, itertools, logging, runpy, sys, threading, time, httpx, requests, wsqueue
from wsqueue.integrations.httpx import LimitedTransport
from wsqueue.integrations.requests import LimitedAdapter
from wsqueue.limiter.postgres import backend
path, service, url, schema, number, seconds = sys.argv[1:]
logging.basicConfig(level="DEBUG", stream=sys.stdout)
logging.root.handlers[0].addFilter(lambda record: record.name.startswith("wsqueue"))
backend.ANSWER_TIME *= 20  # as slow_database does
wsqueue.Broker = functools.partial(wsqueue.Broker, schema=schema)
recipe = runpy.run_path(path)
limiter = recipe["limiter"]

def client():
    if int(number) % 2:
        return recipe[service](*["secret-token", url] * (service == "github"))
    if service == "github":
        transport = LimitedTransport(limiter, service, key=recipe["allowance_of"])
        return httpx.Client(transport=transport, headers={"Authorization": "Bearer secret-token"})
    options = {"key": recipe["shop_of"]} if service == "shopify" else {"cost": lambda r: recipe["estimate"](r.body)}
    session = requests.Session()
    session.mount(url, LimitedAdapter(limiter, service, **options))
    return session

def work(index):
    for count in itertools.count(index):
        body = {"max_tokens": 40 + count % 5 * 20}
        headers = {"X-Shopify-Access-Token": f"secret-shop-{index % 2}"}
        try:
            shared.post(url, json=body, headers=headers).raise_for_status()
        except wsqueue.Throttled:
            return

shared = client()
limiter.pause(service, 0)  # connects
input("ready\\n")
threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
for thread in threads:
    thread.start()
time.sleep(float(seconds))
limiter.close()
for thread in threads:
    thread.join()
"""


def services(name, factor):
    """The imitation, and its limits times the factor."""
    if name == "github":
        return GitHub(60, WINDOW), [Limit(60 * factor, per=WINDOW)]
    if name == "shopify":
        return Shopify(), [Limit(2 * factor)]
    tokens = Limit(5000 * factor, per=WINDOW, unit="tokens")
    return OpenAI(100, 5000, WINDOW), [Limit(100 * factor, per=WINDOW), tokens]


@pytest.fixture
def run(spawn, broker, dsn, schema):
    def run(name, factor):
        api, limits = services(name, factor)
        store_limits(broker.database, name, "", limits, None)
        with api:
            arguments = EXAMPLES / f"limiter_{name}.py", name, api.url, schema
            env = {"WSQUEUE_DSN": dsn, "no_proxy": "*"}
            children = [spawn(WORKER, *arguments, number, SECONDS, env=env) for number in range(4)]
            assert [child.line(60) for child in children] == ["ready"] * 4
            for child in children:
                child.tell()
            printed = [child.finish(60) for child in children]
        tables = "SELECT tablename FROM pg_tables WHERE schemaname = %s AND tablename LIKE 'limiter%%'"
        stored = [
            broker.database.query(f"TABLE wsqueue.{table}") for (table,) in broker.database.query(tables, [schema])
        ]
        assert any(stored) and "secret" not in f"{printed} {stored}"
        return api.log

    return run


def pace(log, allowance, per, cost=lambda request: 1):
    """The part of the allowance that is used: how long it usually takes until as much again has been served."""
    totals = list(accumulate(cost(each.request) for each in log))
    later = (
        next((log[j] for j in range(i, len(log)) if totals[j] - totals[i] >= allowance), None) for i in range(len(log))
    )
    windows = [(each.time - first.time) for first, each in zip(log, later, strict=True) if each]
    return per / statistics.median(windows)


@pytest.mark.parametrize("name", ["github", "shopify", "openai"])
def test_with_the_true_limits_nothing_is_refused_and_the_allowance_is_used(run, name):
    log = run(name, 1)
    assert {each.status for each in log} == {200}
    if name == "github":
        used = [pace(log, 60, WINDOW)]
    elif name == "shopify":
        shops = ([each for each in log if each.request.headers["X-Shopify-Access-Token"][-1] == n] for n in "01")
        used = [pace(shop, 2, 1) for shop in shops]
    else:
        used = [pace(log, 5000, WINDOW, OpenAI.tokens)]
    print("used", used, "of", len(log))
    assert min(used) >= 0.9


@pytest.mark.parametrize(("name", "least"), [("github", 150), ("shopify", 70), ("openai", 130)])
def test_with_limits_ten_times_too_high_the_headers_alone_prevent_refusals(run, name, least):
    log = run(name, 10)
    refused = sum(each.status != 200 for each in log)
    print("refused", refused, "of", len(log))
    assert refused < 0.02 * len(log) and len(log) >= least
