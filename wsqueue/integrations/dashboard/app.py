"""The dashboard's WSGI application: who may see it, and what each request does."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from importlib import resources
from typing import Any

from werkzeug.exceptions import Forbidden, HTTPException, MethodNotAllowed, NotFound, ServiceUnavailable
from werkzeug.wrappers import Request, Response

from wsqueue.core import checks
from wsqueue.core.deadline import Deadline
from wsqueue.errors import DatabaseError
from wsqueue.integrations.dashboard import actions, rendering
from wsqueue.integrations.dashboard.pages import Pages
from wsqueue.messaging import Broker
from wsqueue.monitoring import snapshot
from wsqueue.postgres.pool import PoolTimeout

log = logging.getLogger(__name__)

Environ = dict[str, Any]

#: The database counts as silent after this many seconds. dashboard.js waits a little longer.
SILENT_AFTER = 2.5

_STATIC = {"/dashboard.css": "text/css"} | dict.fromkeys(
    ("/dashboard.js", "/plots.js", "/idiomorph.min.js"), "text/javascript"
)
_PAGES = {"/": Pages.overview, "/search": Pages.search, "/message": Pages.message, "/payload": Pages.payload}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self';"
    " img-src data:; form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class _Request(Request):
    max_content_length = 10_000


class Dashboard:
    """A WSGI application that can be mounted at any path.

    :param authorize: gets each request's WSGI environ, and returns whether to serve it. It may also raise one of
        Werkzeug's HTTP exceptions, such as a challenge for a password. Without it, nobody is served.
    :param actions: offer redrive, retry, discard and pause to everyone who is served.
    """

    def __init__(self, broker: Broker, *, authorize: Callable[[Environ], object] | None = None, actions: bool = False):
        self._broker = checks.instance("broker", broker, Broker)
        self._authorize = checks.optional_function("authorize", authorize)
        self._actions = checks.instance("actions", actions, bool)
        self._ping_pool = broker.database.pool(1)  # an open page pings every second

    def __call__(self, environ: Environ, start_response: Any) -> Iterable[bytes]:
        response: Any
        try:
            response = self._respond(self._authorized(_Request(environ)))
        except HTTPException as refusal:
            response = refusal.get_response(environ)
        response.headers.update(_HEADERS)
        return response(environ, start_response)  # type: ignore[no-any-return]

    def _authorized(self, request: Request) -> Request:
        if self._authorize is None:
            raise Forbidden("This dashboard serves nobody until it is given an authorize function.")
        verdict = self._authorize(request.environ)
        # A redirect to a login page, or a method that was not called, is truthy too, and must not let anyone in.
        if verdict is not True:
            if verdict:
                log.error("the dashboard's authorize must return True or False, not %s", type(verdict).__name__)
            raise Forbidden
        return request

    def _respond(self, request: Request) -> Response:
        if request.path not in (*_PAGES, *_STATIC, "/ping"):
            raise NotFound
        acts = request.method == "POST" and request.path == "/"
        if not acts and request.method not in ("GET", "HEAD"):
            raise MethodNotAllowed(["GET", "HEAD"])
        if request.path in _STATIC:
            file = resources.files(__package__) / "static" / request.path[1:]
            return Response(file.read_bytes(), mimetype=_STATIC[request.path])
        view = rendering.View(self._broker, request, self._actions)
        try:
            if request.path == "/ping":
                return self._ping()
            return self._act(request) if acts else self._show(request, view)
        except DatabaseError as error:
            text, status = str(error), ServiceUnavailable.code
        except HTTPException as refusal:
            text, status = str(refusal.description), refusal.code or 400
        if acts or request.path == "/ping":
            return Response(text, status)
        return view.render("refusal", status, text=text, at=None)  # which goes on asking, like any page

    def _ping(self) -> Response:
        deadline = Deadline(SILENT_AFTER)
        try:
            connection = self._ping_pool.acquire(deadline)
        except PoolTimeout:  # its message advises a larger pool_size, which does not apply to this pool
            raise ServiceUnavailable(f"{self._broker.database.dsn} did not answer in time") from None
        try:
            connection.query("SELECT 1", timeout=deadline.left())
        finally:
            self._ping_pool.release(connection)
        return Response("OK")

    def _show(self, request: Request, view: rendering.View) -> Response:
        with snapshot.operator_broker(self._broker) as broker:
            return _PAGES[request.path](Pages(broker, request.args, view, broker.admin.now(SILENT_AFTER)))

    def _act(self, request: Request) -> Response:
        if not self._actions:
            raise Forbidden("This dashboard is read-only.")
        if not _from_our_page(request):
            raise Forbidden("Actions are accepted only from the dashboard's own page.")
        with snapshot.operator_broker(self._broker) as broker:
            broker.admin.now(SILENT_AFTER)  # or the action might run long after the operator has given up
            done = actions.perform(broker, request.form)
        asked = {name: request.form[name] for name in actions.FIELDS if request.form.get(name)}
        log.info("%s, from the dashboard at the request of %s: %r", done, request.remote_addr, asked)
        return Response(f"{done}.")


def _from_our_page(request: Request) -> bool:
    """Browsers say where a request comes from, in headers that no page can set.

    This takes no session and no secret that workers would have to share. Over plain HTTP there is only Origin.
    """
    if site := request.headers.get("Sec-Fetch-Site"):
        return site == "same-origin"
    return bool(request.host) and (request.origin or "").partition("://")[2] == request.host
