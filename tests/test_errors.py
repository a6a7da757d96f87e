import pickle

import pytest

import wsqueue
from wsqueue import errors

KINDS = [kind for kind in vars(errors).values() if isinstance(kind, type) and issubclass(kind, Exception)]


def test_every_error_is_public_and_descends_from_the_base():
    assert len(KINDS) > 10
    for kind in KINDS:
        assert issubclass(kind, wsqueue.WSQueueError)
        assert kind.__name__ in wsqueue.__all__


@pytest.mark.parametrize(
    "error", [wsqueue.HandshakeError("no", 401, {"a": "b"}), wsqueue.RateLimitTimeout("slow", 2.5), wsqueue.Retry(3)]
)
def test_an_error_keeps_its_details_on_the_way_to_another_process(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))


def test_retry_refuses_a_time_that_cannot_be_waited():
    with pytest.raises(ValueError, match="after"):
        wsqueue.Retry(float("nan"))
