import json

import pytest

from tests.limiter.conftest import slow_database  # noqa: F401
from tests.limiter.test_limiter import HOUR, admitted
from wsqueue import CallQueue, Limit, RateLimiter, RatePool

TOKENS = {"cost": {"tokens": 10}}


@pytest.fixture
def limiter(broker, slow_database):  # noqa: F811
    pool = RatePool(Limit(5, per=HOUR), Limit(1000, per=HOUR, unit="tokens"))
    with RateLimiter({"ai": pool}, {"q": CallQueue("ai")}, broker=broker) as limiter:
        limiter.run(int, "q", **TOKENS)
        yield limiter


def rows(text):
    return [" ".join(line.split()) for line in text.splitlines()[1:]]


def test_it_shows_what_is_in_force_for_the_pool_or_a_key(cli, limiter, schema):
    assert rows(cli("limits")) == ["ai 5 per 1 h code 1 4 - -", "ai 1,000 tokens per 1 h code 10 990 - -"]
    assert cli("limits", "--schema", schema, "ai") == cli("limits", "show", "--schema", schema) == cli("limits")
    limiter.observe("ai", 2, HOUR, key=7)
    assert rows(cli("limits", "ai", "--key", "7"))[0] == "ai 5 per 1 h code 0 2 2 -"
    assert [json.loads(line)["unit"] for line in cli("limits", "--json").splitlines()] == [None, "tokens"]
    assert "1,000 tokens per 1 h" in cli("status")


def test_set_and_reset_reach_a_running_limiter(cli, limiter):
    assert rows(cli("limits", "set", "ai", "3/h")) == ["ai 3 per 1 h pool 1 2 - -"]
    shown = cli("limits", "set", "ai", "70 tokens/1h", "--key", "-", input="secret\n")
    assert rows(shown) == ["ai 70 tokens per 1 h key 0 70 - -"]
    assert [admitted(limiter, key=key, **TOKENS) for key in (None, "secret")] == [2, 7]
    cli("limits", "reset", "ai")
    cli("limits", "reset", "ai", "--key", "secret")
    assert [admitted(limiter, key=key, **TOKENS) for key in (None, "secret")] == [2, 0]


def test_pause_and_resume(cli, limiter):
    assert "secret" not in cli("limits", "pause", "ai", "2h", "--key", "secret")
    assert [admitted(limiter, most=1, key=key, **TOKENS) for key in ("secret", "other")] == [0, 1]
    assert rows(cli("limits", "--key", "secret"))[0].endswith("2 h")
    cli("limits", "resume", "ai", "--key", "secret")
    cli("limits", "pause", "ai", "600")
    assert admitted(limiter, key="secret", **TOKENS) == 0
    cli("limits", "resume", "ai")
    assert admitted(limiter, key="secret", **TOKENS) == 5


def test_a_limit_can_be_set_in_the_words_that_show_it(cli, limiter):
    shown = [
        "50 per 0.5 s",
        "90,000 tokens per 1 min",
        "7 resets */5 * * * * in UTC",
        "1,000 per 1 h for all keys",
        "5,000 tokens resets 0 0 * * * in Europe/Berlin for all keys",
    ]
    short = ["50/500ms", "90_000 tokens/m", "7 resets */5 * * * *", "1000/3600 for all keys", shown[-1]]
    for texts in shown, short:
        assert [row[3:].partition(" pool ")[0] for row in rows(cli("limits", "set", "ai", *texts))] == shown


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["set", "aj", "5/s"], "no limiter has used a shared pool 'aj'"),
        (["set", "ai", "5"], "not a limit"),
        (["set", "ai", "5/fortnight"], "not a time"),
        (["set", "ai", "0/s"], "count must be"),
        (["set", "ai", "5 rows/s"], "its units are 'tokens'"),
        (["set", "ai", "5 resets daily"], "cron expression"),
        (["set", "ai", "5/s for all keys", "--key", "k"], "belongs to the pool"),
        (["pause", "ai", "soon"], "not a time"),
        (["pause", "ai", "5", "--key", ""], "the key is empty"),
    ],
)
def test_a_mistake_changes_nothing(cli, limiter, arguments, text):
    before = cli("limits")
    assert text in cli("limits", *arguments, status=None)
    assert cli("limits") == before
