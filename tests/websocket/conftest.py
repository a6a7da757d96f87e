from functools import partial

import pytest

from tests.support.feeds import Scripted, client_context, feed, server_context
from tests.websocket.watching import Watched


class Network:
    """Servers and sources that agree on TCP or TLS."""

    def __init__(self, secure):
        self.scripted = partial(Scripted, tls=server_context() if secure else None)
        self.feed = partial(feed, ssl=server_context() if secure else None)
        self.source = partial(Watched, ssl_context=client_context() if secure else None)


@pytest.fixture(params=["tcp", "tls"])
def net(request):
    return Network(request.param == "tls")
