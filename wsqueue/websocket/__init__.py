"""Reading WebSocket feeds.

From the bottom up:

- The protocol, with no I/O: ``frames`` has its terms, ``parser`` reads it with ``read_buffer`` and ``assembler``,
  ``encoding`` writes it, and ``protocol`` has the pings and the close, timed by ``keepalive``.
- One connection: ``transport`` is the socket, ``handshake`` opens it, and ``driver`` runs the protocol over it. The
  ``writer`` sends, through ``send_queue``, which follows the ``subscriptions``. ``replies`` finds a request's reply.
  ``progress`` says up to what time everything has been read, and ``lag`` when to read ahead.
- One source: ``receiver`` moves a connection's messages into the ``buffer``, and ``reconnect`` replaces each connection
  that ends. With ``item_id``, ``identity`` names the items, and ``rotation`` changes connections by the rules of
  ``overlap``. An Ingest or a Processor takes the items through a ``reader``.
- The public classes: ``source``, ``connection`` and ``processor``, whose threads are in ``processor_run``.
"""

from wsqueue.websocket.connection import Connection
from wsqueue.websocket.processor import Processor
from wsqueue.websocket.source import WebSocketSource

__all__ = ["Connection", "Processor", "WebSocketSource"]
