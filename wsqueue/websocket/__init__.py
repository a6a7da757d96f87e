"""Reading WebSocket feeds."""

from wsqueue.websocket.connection import Connection
from wsqueue.websocket.source import WebSocketSource

__all__ = ["Connection", "WebSocketSource"]
