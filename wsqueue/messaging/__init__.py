"""The durable queue."""

from wsqueue.messaging.admin import BlockedLine
from wsqueue.messaging.broker import Broker
from wsqueue.messaging.consumer.consumer import Consumer
from wsqueue.messaging.message import Delivery, Message, StoredMessage
from wsqueue.messaging.middleware import Middleware, OutgoingMessage
from wsqueue.messaging.router import Router
from wsqueue.messaging.schedule import Schedule
from wsqueue.messaging.scheduler import Scheduler
from wsqueue.messaging.stream import Stream

__all__ = [
    "BlockedLine",
    "Broker",
    "Consumer",
    "Delivery",
    "Message",
    "Middleware",
    "OutgoingMessage",
    "Router",
    "Schedule",
    "Scheduler",
    "StoredMessage",
    "Stream",
]
