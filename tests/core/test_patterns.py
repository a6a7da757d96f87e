import re

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from wsqueue.core.patterns import Pattern


def names(*words):
    return st.lists(st.sampled_from(words), min_size=1, max_size=4).map(".".join)


@given(names("a", "b", "*", "#"), names("a", "b", "ab"))
@example("a.#", "a")
@example("a.*", "a")
@example("a.*", "a.b.b")
@example("#.a.#.b", "a.a.b.b")
def test_a_pattern_matches_as_the_regular_expression_for_it_does(pattern, name):
    parts = {"*": r"\.[^.]*", "#": r"(\.[^.]*)*"}
    expression = "".join(parts.get(word, rf"\.{word}") for word in pattern.split("."))
    assert Pattern(pattern).matches(name) == bool(re.fullmatch(expression, "." + name))


def test_many_wildcards_do_not_take_exponential_time():
    assert not Pattern("#.a." * 30 + "b").matches("a." * 200 + "c")


@pytest.mark.parametrize("pattern", ["Orders*", "a.#b", "**", ""])
def test_a_pattern_that_would_never_match_as_meant_is_refused(pattern):
    with pytest.raises(ValueError, match="pattern"):
        Pattern(pattern)
