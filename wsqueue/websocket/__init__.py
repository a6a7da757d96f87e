"""Reading WebSocket feeds.

From the bottom up: ``frames`` parses and ``wire`` moves bytes. ``handshake`` opens a connection, and ``link`` speaks
the protocol on it. ``pump`` carries its messages into the ``buffer``, and ``attempts`` replaces it when it ends.
``source`` and ``processor`` are what users hold.
"""

from wsqueue.websocket.connection import Connection
from wsqueue.websocket.processor import Processor
from wsqueue.websocket.source import WebSocketSource

__all__ = ["Connection", "Processor", "WebSocketSource"]
