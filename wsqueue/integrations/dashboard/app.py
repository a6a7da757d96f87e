"""The dashboard's WSGI application: who may see it, and what each request does."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from datetime import datetime, timezone
from importlib import resources
from typing import Any
from urllib.parse import quote, urlencode

from werkzeug.exceptions import BadRequest, Forbidden, HTTPException, MethodNotAllowed, NotFound, ServiceUnavailable
from werkzeug.utils import redirect
from werkzeug.wrappers import Request, Response

from wsqueue.core import checks
from wsqueue.errors import DatabaseError
from wsqueue.integrations.dashboard import page
from wsqueue.messaging import Broker
from wsqueue.messaging.admin import DeadSelection
from wsqueue.monitoring import snapshot

log = logging.getLogger(__name__)

Environ = dict[str, Any]

_STATIC = {"/dashboard.css": "text/css", "/dashboard.js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self';"
    " img-src data:; form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class _Request(Request):
    max_content_length = 100_000  # a form has at most page.LATEST_DEAD ids


class Dashboard:
    """A WSGI application that can be mounted at any path.

    :param authorize: gets each request's WSGI environ, and returns whether to serve it. It may also raise one of
        Werkzeug's HTTP exceptions, such as a challenge for a password. Without it, nobody is served.
    :param actions: offer redrive, discard and pause to everyone who is served.
    """

    def __init__(self, broker: Broker, *, authorize: Callable[[Environ], object] | None = None, actions: bool = False):
        self._broker = checks.instance("broker", broker, Broker)
        self._authorize = checks.optional_function("authorize", authorize)
        self._actions = checks.instance("actions", actions, bool)

    def __call__(self, environ: Environ, start_response: Any) -> Iterable[bytes]:
        response: Any
        try:
            response = self._respond(_Request(environ))
        except HTTPException as refusal:
            response = refusal.get_response(environ)
        except DatabaseError as error:
            response = Response(str(error), ServiceUnavailable.code)
        response.headers.update(_HEADERS)
        return response(environ, start_response)  # type: ignore[no-any-return]

    def _respond(self, request: Request) -> Response:
        if self._authorize is None:
            raise Forbidden("This dashboard serves nobody until it is given an authorize function.")
        verdict = self._authorize(request.environ)
        # A redirect to a login page, or a method that was not called, is truthy too, and must not let anyone in.
        if verdict is not True:
            if verdict:
                log.error("the dashboard's authorize must return True or False, not %s", type(verdict).__name__)
            raise Forbidden
        if request.path != "/" and request.path not in _STATIC:
            raise NotFound
        if request.method == "POST" and request.path == "/":
            return self._act(request)
        if request.method not in ("GET", "HEAD"):
            raise MethodNotAllowed(["GET", "HEAD"])
        if request.path in _STATIC:
            file = resources.files(__package__) / "static" / request.path[1:]
            return Response(file.read_bytes(), mimetype=_STATIC[request.path])
        queue = request.args.get("queue")
        with snapshot.operator_broker(self._broker) as broker:
            html = page.render(broker, None if queue is None else _name(queue), _root(request), self._actions)
        return Response(html, mimetype="text/html")

    def _act(self, request: Request) -> Response:
        if not self._actions:
            raise Forbidden("This dashboard is read-only.")
        if not _from_our_page(request):
            raise Forbidden("Actions are accepted only from the dashboard's own page.")
        action, queue = request.form.get("action"), _name(request.form.get("queue", ""))
        with snapshot.operator_broker(self._broker) as broker:
            if action in ("pause", "resume"):
                getattr(broker, action)(queue)
            elif action == "redrive-all":
                broker.admin.redrive(queue, None)
            elif action == "redrive":
                broker.admin.redrive_dead(_shown(request, queue))
            elif action == "discard":
                broker.admin.discard_dead(_shown(request, queue))
            else:
                raise BadRequest("There is no such action.")
        log.info("%s of the queue %r, from the dashboard at the request of %s", action, queue, request.remote_addr)
        shown = request.args.get("queue")
        return redirect(_root(request) + ("" if shown is None else f"?{urlencode({'queue': shown})}"), 303)


def _from_our_page(request: Request) -> bool:
    """Browsers say where a request comes from, in headers that no page can set.

    This takes no session and no secret that workers would have to share. Over plain HTTP there is only Origin.
    """
    if site := request.headers.get("Sec-Fetch-Site"):
        return site == "same-origin"
    return bool(request.host) and (request.origin or "").partition("://")[2] == request.host


def _root(request: Request) -> str:
    return quote(request.script_root) + "/"


def _name(queue: str) -> str:
    try:
        return checks.name("queue", queue)
    except ValueError as error:
        raise BadRequest(str(error)) from None


def _shown(request: Request, queue: str) -> DeadSelection:
    """The dead letters that the page showed. Any of them may since have been redriven, and even have died again."""
    try:
        ids = [checks.integer("id", int(each), most=2**63 - 1) for each in request.form["ids"].split()]
        died_by = datetime.fromisoformat(request.form["died_by"]).astimezone(timezone.utc)
    except (ValueError, OverflowError):
        raise BadRequest("ids must be message ids, and died_by a time.") from None
    return DeadSelection(queue, ids=ids, died_by=died_by)
