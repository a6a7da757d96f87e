"""The dashboard by itself: a server on loopback that asks for a token."""

from __future__ import annotations

import secrets
from contextlib import suppress
from socketserver import ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from werkzeug.exceptions import Forbidden, abort
from werkzeug.utils import redirect
from werkzeug.wrappers import Request

from wsqueue.integrations.dashboard.app import Dashboard, Environ
from wsqueue.messaging import Broker


class _RequestHandler(WSGIRequestHandler):
    timeout = 30

    def log_message(self, *_: Any) -> None:
        """Requests are not logged, because the URL holds the token."""

    def handle(self) -> None:
        with suppress(TimeoutError, ConnectionError):  # browsers open connections that they never use
            super().handle()


class DashboardServer(ThreadingMixIn, WSGIServer):
    """Listens as soon as it is made. The token keeps out the machine's other users, who can also connect."""

    daemon_threads = True

    def __init__(self, broker: Broker, port: int, *, actions: bool = False):
        super().__init__(("127.0.0.1", port), _RequestHandler)
        self._token = secrets.token_urlsafe(32)
        self._cookie = f"wsqueue-{self.server_port}"  # browsers share cookies among a host's ports
        self.url = f"http://127.0.0.1:{self.server_port}/?token={self._token}"
        self.set_app(Dashboard(broker, authorize=self._authorize, actions=actions))

    def _authorize(self, environ: Environ) -> bool:
        request = Request(environ)
        if self._is_token(request.args.get("token", "")):
            onward = redirect("/", 303)  # takes the token out of the address bar
            onward.set_cookie(self._cookie, self._token, httponly=True, samesite="Lax")
            abort(onward)
        if not self._is_token(request.cookies.get(self._cookie, "")):
            raise Forbidden("Open the address that `wsqueue dashboard` printed, with its token.")
        return True

    def _is_token(self, text: str) -> bool:
        return secrets.compare_digest(text.encode(), self._token.encode())
