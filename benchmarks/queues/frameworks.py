"""One INSERT a message through Flask-SQLAlchemy and Django: in a handler, and in the bare loop."""

import json
from contextlib import contextmanager
from itertools import chain

import django
import flask
from django.conf import settings
from django.db import connection, transaction
from flask_sqlalchemy import SQLAlchemy
from psycopg2.extensions import parse_dsn
from sqlalchemy import text

from benchmarks.harness import connected
from benchmarks.queues import bare
from wsqueue.integrations.django import WSQueue as DjangoQueues
from wsqueue.integrations.flask import WSQueue as FlaskQueues


class Flask:
    def __init__(self, dsn):
        self._app = flask.Flask(__name__)
        self._app.config["SQLALCHEMY_DATABASE_URI"] = dsn.replace("://", "+psycopg2://")
        self._session = SQLAlchemy(self._app).session
        self._insert, self._delete = text("INSERT INTO effect VALUES (:n)"), text("DELETE FROM bare WHERE id = :n")

    def insert(self, number):
        self._session.execute(self._insert, {"n": number})

    def delete(self, id):
        self._session.execute(self._delete, {"n": id})

    @contextmanager
    def transaction(self):
        with self._app.app_context():
            yield
            self._session.commit()

    def consumer(self, handler):
        queues = FlaskQueues(self._app)
        queues.handler("default")(handler)
        return queues.services(self._app)[0]


class Django:
    def __init__(self, dsn):
        parts = {name.removeprefix("db").upper(): value for name, value in parse_dsn(dsn).items()}
        database = {"ENGINE": "django.db.backends.postgresql", "CONN_MAX_AGE": None, **parts}
        settings.configure(DATABASES={"default": database})
        django.setup()
        self.transaction = transaction.atomic

    def insert(self, number):
        with connection.cursor() as cursor:
            cursor.execute("INSERT INTO effect VALUES (%s)", [number])

    def delete(self, id):
        with connection.cursor() as cursor:
            cursor.execute("DELETE FROM bare WHERE id = %s", [id])

    def consumer(self, handler):
        queues = DjangoQueues()
        queues.handler("default")(handler)
        return queues.services()[0]


def _in_handler(framework, dsn, handle):
    def write(message):
        framework.insert(message.payload["seq"])
        handle(message.payload)

    framework.consumer(write).start().wait()


def _in_bare_loop(framework, dsn, handle):
    def work():
        with connected(dsn) as sql:
            for id, encoded in chain.from_iterable(bare.leases(sql, 50)):
                payload = json.loads(encoded)
                with framework.transaction():
                    framework.insert(payload["seq"])
                    handle(payload)
                    framework.delete(id)

    bare.in_threads(work)


def consume(queue, framework, dsn, handle, insert):
    """Stands in for the ``consume`` of the queue ``wsqueue`` or ``bare``."""
    work = {"wsqueue": _in_handler, "bare": _in_bare_loop}[queue]
    work({"Flask": Flask, "Django": Django}[framework](dsn), dsn, handle)
