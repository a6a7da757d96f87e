import os
import secrets

from flask import Flask
from werkzeug.datastructures import WWWAuthenticate
from werkzeug.exceptions import Unauthorized
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.wrappers import Request

from wsqueue import Broker
from wsqueue.integrations.dashboard import Dashboard

app = Flask(__name__)
broker = Broker()
password = os.environ["DASHBOARD_PASSWORD"].encode()


def authorize(environ):
    given = Request(environ).authorization
    if given and given.password and secrets.compare_digest(given.password.encode(), password):
        return True
    raise Unauthorized(www_authenticate=WWWAuthenticate("basic", {"realm": "queues"}))


dashboard = Dashboard(broker, authorize=authorize, actions=True)
app.wsgi_app = DispatcherMiddleware(app.wsgi_app, {"/queues": dashboard})
