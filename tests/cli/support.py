"""Messages in the states that operators meet."""

from wsqueue import Reject


def fail(broker, messages, error, queue="default"):
    """Publish the messages, and let a handler raise ``error`` for each. Nothing else in the queue may be ready."""

    def handler(message):
        raise error

    broker.process(queue, handler, limit=broker.publish_many(messages, queue=queue))


def bury(broker, messages, reason, queue="default"):
    fail(broker, messages, Reject(reason), queue)
