"""Consuming a queue: a theory of operation.

A consumer *registers* by inserting one row in the table ``consumer``, and renews that row's *lease* from the broker's
heartbeat (``lease``). To *claim* a message is to add its id to that row. A claimed message is invisible to other
consumers, and so is the rest of its *line*: the messages with the same key, or in an ordered queue all of them.

One thread runs the claim loop (``dispatcher``). Each turn is one call of the SQL function ``ack_and_claim``, which
reports what became of earlier messages and claims more (``claims``). The call names everything that the consumer still
holds, so it is safe to repeat when its answer is lost. The messages come back in the same round trip (``fetch``).
``prefetch`` sizes each claim to about 50 ms of the handler's work, and says when to poll. Each call borrows a
connection that the broker's services share. A consumer with nothing in hand does not poll: the broker asks about all
such queues at once, and wakes those that have work (``idle_poll``).

A claim is split into its lines, and the worker threads take one line at a time (``workers``). They start when there are
lines for them (``threads``). ``executor`` takes each call of the handler through begin, call and commit, and names its
outcome. A call that used the database deletes its messages in its own transaction (``attempt``). The others are
acknowledged together by the next ``ack_and_claim``. Messages that no worker has started within a second are *released*:
they become claimable again, in their old places.

A claim may hold whole blocks of messages. Their outcomes are reported together, once (``reports``).

When a consumer stops renewing, another one *evicts* it, and the crash count of every message that it had claimed goes
up by one. A message that is suspected of crashing its process is run with nothing else, to prove it (``quarantine``).

``Broker.process`` and ``testing.drain`` run the same loop and the same executor in the caller's thread (``inline``).
They register with their first claim.
"""
