"""Storing a WebSocket feed in a queue.

``service`` is the public class, and ``writer`` its thread. ``election`` makes it the one writer of its name, and sends
the batches. ``converter`` turns an item into messages, ``batcher`` groups them, and ``checkpoint`` decides where the
feed resumes. ``letters`` is the form of a dead letter, and ``redrive`` runs one through the callbacks again.

For a feed that cannot resume, ``id_log`` drops duplicates, and ``continuity`` finds gaps or hands the lead over to a
``standby``, which fills them from its ``backlog``.
"""

from wsqueue.ingest.service import Ingest

__all__ = ["Ingest"]
