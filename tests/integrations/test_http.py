"""The adapters, with the real requests and httpx against scripted responses, and their reading of headers."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from email.utils import formatdate

import httpx
import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st

from tests.support.apis import Scripted
from wsqueue import CallQueue, Limit, RateLimiter, RateLimitTimeout, RatePool
from wsqueue.integrations.http.headers import MAX_WAIT, LimitHeaders
from wsqueue.integrations.httpx import LimitedTransport
from wsqueue.integrations.requests import LimitedAdapter
from wsqueue.testing import FakeClock

NOW = 1_800_000_000
AGAIN = 429, {"Retry-After": "0"}
SPENT = {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "30"}


class Client:
    """A client of either library, whose limiter has a fake clock and, unless told otherwise, lets no call wait."""

    def __init__(self, library, api, *limits, timeout=0, max_concurrency=None, **options):
        self.api, self.clock, self.library = api, FakeClock(), library
        pool = RatePool(Limit(100, per=10**5), *limits, max_concurrency=max_concurrency)
        self.limiter = RateLimiter({"api": pool}, {"q": CallQueue("api", timeout=timeout)}, clock=self.clock)
        if library == "httpx":
            self.client = httpx.Client(transport=LimitedTransport(self.limiter, "q", **options), trust_env=False)
        else:
            self.client = requests.Session()
            self.client.trust_env = False
            self.client.mount(api.url, LimitedAdapter(self.limiter, "q", **options))

    def send(self, method="GET", body=None, **options):
        options["content" if self.library == "httpx" else "data"] = body
        return self.client.request(method, self.api.url, **options).status_code

    def held_for(self, **options):
        try:
            return self.limiter.run(int, "q", timeout=0, **options)
        except RateLimitTimeout as error:
            return error.retry_after


@pytest.fixture(params=["requests", "httpx"])
def connect(request):
    with ExitStack() as stack:

        def connect(*responses, limits=(), **options):
            client = Client(request.param, stack.enter_context(Scripted(*responses)), *limits, **options)
            stack.enter_context(client.client)
            stack.enter_context(client.limiter)
            return client

        yield connect


def test_a_refused_request_waits_as_it_is_told_and_is_sent_again(connect):
    client = connect((429, {"Retry-After": "2.5"}), (403, SPENT), timeout=None)
    with ThreadPoolExecutor() as threads, client.limiter:
        status = threads.submit(client.send, "POST", b"order")
        for sent, wait in (1, 2.5), (2, 30):
            client.clock.wait_for_calls(1)
            assert (len(client.api.log), client.held_for()) == (sent, wait)
            client.clock.advance(wait)
        assert status.result(20) == 200
    assert [each.request.body for each in client.api.log] == [b"order"] * 3


@pytest.mark.parametrize(
    ("status", "headers", "least", "most"),
    [
        (429, {}, 0.9, 1.1),
        (429, {"Retry-After": "soon"}, 0.9, 1.1),
        (429, {"Retry-After": "9" * 17}, 0.9, 1.1),
        (429, {"Retry-After": "86400"}, MAX_WAIT, MAX_WAIT),
        (503, {"Retry-After": "7"}, 7, 7),
        (403, {"RateLimit": '"a";r=0;t=9'}, 9, 9),
        (403, {"X-RateLimit-Remaining": "0"}, 0.9, 1.1),
        (403, {"X-RateLimit-Remaining": "5", "X-RateLimit-Reset": "30"}, 0, 0),
        (503, {}, 0, 0),
        (500, {"Retry-After": "7"}, 0, 0),
        (200, {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "9" * 17}, 0, 0),
        (200, SPENT, 30, 30),
    ],
)
def test_a_response_holds_back_its_own_key_for_a_bounded_time(connect, status, headers, least, most):
    client = connect((status, headers), key=lambda request: request.headers["Shop"], retries=0)
    assert client.send(headers={"Shop": "a"}) == status
    assert least <= client.held_for(key="a") <= most
    assert client.held_for(key="b") == client.held_for() == 0


def test_a_refusal_of_a_request_without_a_key_holds_up_no_request_that_has_one(connect):
    client = connect((429, {"Retry-After": "5"}), key=lambda request: None, retries=0)
    assert (client.send(), client.held_for(), client.held_for(key="a")) == (429, 5, 0)


def test_out_of_retries_the_caller_gets_the_last_response_and_each_attempt_was_charged(connect):
    client = connect(*[AGAIN] * 9, limits=[Limit(4, per=60)])
    assert (client.send(), len(client.api.log), client.held_for()) == (429, 4, 60)


def test_a_wait_beyond_the_queues_timeout_raises(connect):
    with pytest.raises(RateLimitTimeout) as caught:
        connect((429, {"Retry-After": "5"})).send()
    assert caught.value.retry_after == 5


@pytest.mark.parametrize(("method", "status"), [("GET", 200), ("PUT", 200), ("POST", 503)])
def test_a_503_is_repeated_only_for_an_idempotent_method(connect, method, status):
    assert connect((503, {"Retry-After": "0"})).send(method) == status


def test_a_body_is_sent_again_whole_or_not_at_all(connect):
    client = connect(AGAIN)
    assert client.send("POST", iter([b"a", b"b"])) == 429
    client.api.responses.append(AGAIN)
    assert client.send("POST", files={"f": io.BytesIO(b"a file")}) == 200
    client.api.responses.append(AGAIN)
    file = io.BytesIO(b"a file")
    assert client.send("POST", file) == {"requests": 200, "httpx": 429}[client.library]
    bodies = [each.request.body for each in client.api.log]
    assert bodies[0] == b"ab" and bodies[1] == bodies[2] and all(b"a file" in body for body in bodies[1:])


def test_cost_and_headers_count_in_units(connect):
    headers = {"x-ratelimit-remaining-tokens": "50", "x-ratelimit-reset-tokens": "1m30s"}
    limits = [Limit(1000, per=600, unit="tokens")]
    client = connect((200, headers), limits=limits, cost=lambda request: {"tokens": int(request.headers["N"])})
    client.send(headers={"N": "900"})
    assert [client.held_for(cost={"tokens": n}) for n in (101, 51, 50)] == [600, 90, 0]
    with pytest.raises(ValueError, match="needs a cost in 'tokens'"):
        connect(limits=limits)


def test_a_slot_lasts_until_the_body_is_read_and_ends_on_every_path(connect):
    client = connect(AGAIN, max_concurrency=1)
    assert client.send() == 200
    if client.library == "httpx":
        with client.client.stream("GET", client.api.url):
            assert client.limiter.stats()["running"] == 1
    arrived, timed_out = threading.Event(), threading.Event()
    client.api.answer = lambda *_: (arrived.set(), timed_out.wait(20), (200, {}))[-1]
    with pytest.raises((httpx.TimeoutException, requests.Timeout)):
        client.send(timeout=0.05)
    timed_out.set()
    assert client.limiter.stats()["running"] == 0


def read(headers, now=NOW):
    return LimitHeaders({name.lower(): value for name, value in headers.items()}, now)


def pair(remaining, reset):
    return {"X-RateLimit-Remaining": remaining, "X-RateLimit-Reset": reset}


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        (pair("5", "30"), [(5, 30, None)]),
        (pair("5.0, 5.0", f"{NOW + 30}"), [(5, 30, None)]),
        (pair("5", f"{NOW + 30}500"), [(5, 30.5, None)]),
        (pair("5", f"{NOW - 30}"), [(5, 0, None)]),
        (pair("5", "86400"), [(5, MAX_WAIT, None)]),
        (pair("5", "nan"), [(5, 0, None)]),
        *((pair(bad, "30"), []) for bad in ("-1", "inf", "1e3", "", "\u0663", "9" * 15, "9" * 5000)),
        ({**pair("5", f"{NOW + 630}"), "Date": formatdate(NOW + 600, usegmt=True)}, [(5, 30, None)]),
        ({**pair("5", f"{NOW - 570}"), "Date": formatdate(NOW - 600, usegmt=True)}, [(5, 30, None)]),
        ({**pair("5", f"{NOW + 30}"), "Date": formatdate(NOW - 1, usegmt=True)}, [(5, 30, None)]),
        ({"RateLimit-Remaining": "5", "RateLimit-Reset": "30"}, [(5, 30, None)]),
        ({"RateLimit": '"a,;r=0";r=5;t=30;pk=:cj0w:, daily;t=900;r=70'}, [(5, 30, None), (70, 900, None)]),
        ({"RateLimit": "limit=100, remaining=5, reset=30"}, [(5, 30, None)]),
        ({"x-ratelimit-remaining-requests": "5", "x-ratelimit-reset-requests": "250ms"}, [(5, 0.25, None)]),
        ({"x-ratelimit-remaining-tokens": "5", "x-ratelimit-reset-tokens": "6m0.5s"}, [(5, 360.5, "tokens")]),
        ({"x-ratelimit-remaining-images": "0", "x-ratelimit-reset-images": "1s"}, []),
        ({"X-Shopify-Shop-Api-Call-Limit": "30/40"}, [(10, 5, None)]),
        ({"X-Shopify-Shop-Api-Call-Limit": "3/40"}, [(37, 0, None)]),
        ({"X-Shopify-Shop-Api-Call-Limit": "3/0"}, []),
    ],
)
def test_what_headers_allow(headers, expected):
    assert read(headers).allowances(["tokens"]) == expected


def test_retry_after_may_be_a_date():
    waits = [read({"Retry-After": formatdate(NOW + by, usegmt=True)}).retry_after() for by in (90, -90, 10**9)]
    assert waits == [90, None, None]


NAMES = [*pair("", ""), "RateLimit", "Retry-After", "Date", "X-Shopify-Shop-Api-Call-Limit"]
PIECES = [*'0159.,;=/"\\:-+ smh', "r=", "t=", "9" * 12, "Mon, 1 Jan ", "0001 ", "99999 ", "00:00:00 ", "GMT", "+9999"]


@given(st.dictionaries(st.sampled_from(NAMES), st.text() | st.lists(st.sampled_from(PIECES)).map("".join)))
def test_no_header_raises_or_holds_a_pool_for_long(headers):
    clock, found = FakeClock(), read(headers)
    limiter = RateLimiter({"api": RatePool(Limit(9))}, {"q": CallQueue("api", timeout=0)}, clock=clock)
    with limiter.slot("q") as grant:
        grant.observe_all(found.allowances([]))
    limiter.pause("api", found.retry_after() or 0)
    with suppress(RateLimitTimeout):
        limiter.run(int, "q")
    clock.advance(MAX_WAIT)
    assert limiter.run(lambda: "free", "q") == "free"


def test_a_tenants_handler_does_not_wait_out_a_long_refusal_of_its_first_request(connect, broker):
    client = connect((429, {"Retry-After": "3000"}), timeout=None)
    broker.publish("t", 0, tenant="spent")
    with ThreadPoolExecutor() as threads, client.limiter:
        assert threads.submit(broker.process, "default", lambda message: client.send()).result(10) == 0
    [message] = broker.peek()
    assert (message.state, message.attempts, len(client.api.log)) == ("retry", 0, 1)
