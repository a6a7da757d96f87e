"""What a process knows about wsqueue's schema in a database: whether it is ready, and whether it still serves us."""

from __future__ import annotations

from contextlib import closing

from wsqueue.core.deadline import Deadline
from wsqueue.errors import DatabaseError
from wsqueue.postgres.connections import InternalConnection
from wsqueue.postgres.dsn import Dsn
from wsqueue.postgres.migrate import STEP_TIMEOUT, SchemaTooNew, Upgrade, read_state

# The SQLSTATE classes with which a statement for an earlier schema fails: an unsupported feature, a value of the wrong
# form, a violated constraint, a missing or mismatched object, and an error raised by a function.
_AFTER_UPGRADE = ("0A", "22", "23", "42", "P0")
_RECHECK_TIMEOUT = 3.0


class Installation:
    """Threads that use it at once need no lock: the database has one."""

    def __init__(self, dsn: Dsn, schema: str, may_migrate: bool):
        #: Whether statements can be sent without a call of :meth:`prepare`.
        self.ready = False
        self._was_ready = False
        self._dsn = dsn
        self._schema = schema
        self._may_migrate = may_migrate

    def prepare(self, connection: InternalConnection, deadline: Deadline) -> Deadline:
        """Check the schema, and upgrade it if that is allowed. Returns the deadline, put off by the upgrade's time."""
        state = read_state(connection, self._schema, deadline.left())
        if not state.current:
            if not self._may_migrate:
                fault = "out of date" if state.applied else "not installed"
                raise DatabaseError(
                    f"the schema {self._schema!r} in {self._dsn} is {fault};"
                    " run `wsqueue migrate` or call broker.migrate()"
                )
            left = deadline.left()
            Upgrade(connection, self._schema, STEP_TIMEOUT).run(state)
            deadline = Deadline(left)
        self.ready = self._was_ready = True
        return deadline

    def migrate(self) -> None:
        """Upgrade the schema, for however long that takes."""
        with closing(InternalConnection(self._dsn)) as connection:
            Upgrade(connection, self._schema, step_timeout=None).run(read_state(connection, self._schema, timeout=None))
        self.ready = self._was_ready = True

    def raise_if_too_old(self, sqlstate: str | None, timeout: float = _RECHECK_TIMEOUT) -> None:
        """If the server has refused a statement because a later version has upgraded the schema, say so.

        A ``Database`` has all its own connections call this. Only a statement on an application's needs a call.
        """
        if not self._was_ready or sqlstate is None or not sqlstate.startswith(_AFTER_UPGRADE):
            return
        try:
            with closing(InternalConnection(self._dsn)) as connection:
                read_state(connection, self._schema, min(timeout, _RECHECK_TIMEOUT))
        except SchemaTooNew:
            self.ready = False  # so that statements which the server would still accept are refused too
            raise
        except DatabaseError:
            return  # the caller's own error says more
