"""Transactions that wsqueue ends and users write in: a handler's, and ``broker.transaction()``.

- ``pooled`` runs one on the broker's own connection, and ``foreign`` on an application's, with ``orms`` for the
  differences between SQLAlchemy, Django and the bare drivers.
- ``guard`` and ``foreign_guard`` keep the user's code from ending it. They learn from ``statements`` what each
  statement does.
- ``session`` undoes what a handler has changed on an application's connection.
- ``joining`` finds the transaction that a publish joins, and ``block`` is ``broker.transaction()``.
- ``announcer`` notifies consumers as a pooled one commits.
- ``orphans`` ends on the server those whose connection was lost.
"""

from wsqueue.messaging.transactions.foreign import Begin, ForeignTransaction, LazyBegin
from wsqueue.messaging.transactions.guard import TransactionEnded
from wsqueue.messaging.transactions.pooled import PooledTransaction

__all__ = ["Begin", "ForeignTransaction", "LazyBegin", "PooledTransaction", "TransactionEnded"]
