"""Reading WebSocket feeds.

From the bottom up: ``frames``, ``keepalive`` and ``protocol`` are the protocol, with no I/O. ``transport`` is the
socket, ``handshake`` opens a connection on it, and ``driver`` runs the protocol over it. ``receiver`` moves one
connection's messages into the ``buffer``, and ``reconnect`` replaces each connection that ends. ``source``,
``connection`` and ``processor`` are the public classes.

The driver sends through ``send_queue``, which follows the ``subscriptions``, and hands ``replies`` to their requests.
With ``item_id``, ``identity`` names the items, and ``rotation`` changes connections by the rules of ``overlap``.
"""

from wsqueue.websocket.connection import Connection
from wsqueue.websocket.processor import Processor
from wsqueue.websocket.source import WebSocketSource

__all__ = ["Connection", "Processor", "WebSocketSource"]
