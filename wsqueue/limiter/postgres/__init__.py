"""Pools that are shared through PostgreSQL.

Theory of operation. The database holds each pool's grants, pauses and observations, and for each process and key a
*demand*: how many calls it has running, and which are waiting. It alone decides which calls start. A process holds no
allowance.

1. A caller joins a line in its process's ``SyncState`` (sync.py), and sleeps. It never uses a connection, so its
   timeout and Ctrl-C work whatever the database does.
2. One thread for each pool (backend.py) sends a *sync*: one call of ``wsqueue.limiter_sync`` (store.py, sql/), which
   carries everything that has changed since the last. So the busier a pool, the more calls share a round trip and a
   commit.
3. The answer names the calls that were granted, and for the others when to ask again. The thread wakes the former.

A sync states a key's whole demand, so the next one corrects a sync or an answer that was lost. Increments, such as
refunds, travel in its outbox (outbox.py). While a process has a demand it syncs twice a second, which is its heartbeat.

The process works out the windows from the limits (limits.py). If ``set_limits`` has replaced those, or a period has
ended, the database decides nothing and says what holds now, and the process asks again at once.

The age of a heartbeat proves nothing, because the database may have been away or its clock may have stepped. So an
answer only lists the demands that look silent. The process then keeps syncing, and its ``FailureDetector`` measures for
how long they stay so. Its later syncs carry that evidence, on which the database evicts their places and slots.
"""
