"""Where a feed resumes, decided without a database: any feed, cut anywhere, in batches of any size."""

import json
from itertools import accumulate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from wsqueue import Message
from wsqueue.ingest.batcher import Batcher
from wsqueue.ingest.checkpoint import CheckpointTracker
from wsqueue.ingest.converter import Converter
from wsqueue.messaging import codec
from wsqueue.messaging.row import DEDUPE_ID, PAYLOAD
from wsqueue.websocket.chunk import Chunk


class Saved:
    """What the database would hold. An item is a dict with its position under "at"."""

    def __init__(self, transform=None, shared=False):
        self.text, self.shared, self.tail, self.ids, self.payloads = None, shared, [], set(), []
        self._batcher = Batcher("feed", Converter(codec.dumps, transform, None), lambda item: item["at"])

    @property
    def checkpoint(self):
        return self.text and json.loads(self.text)

    def connect(self):
        self._tracker = CheckpointTracker(self.text, self.shared, self.tail)

    def store(self, *frames):
        """One batch. Each frame is a list of items."""
        origins = [None if index else "frame" for frame in frames for index in range(len(frame))]
        chunk = Chunk([item for frame in frames for item in frame], "connection", 0.0, 0, origins)
        [batch] = self._batcher.batches([chunk], self._tracker)
        update = self._tracker.advance(batch.marks, None, self.ids.intersection)
        for record in batch.records:
            if record[DEDUPE_ID] not in self.ids:
                self.payloads.append(json.loads(record[PAYLOAD]))
                self.ids |= {record[DEDUPE_ID]} - {None}
        if update.moves:
            self.text, self.tail = update.new_checkpoint, []
        self.tail += update.tail
        self.shared |= update.shared


@settings(max_examples=300)
@given(
    st.lists(st.tuples(st.booleans(), st.integers(0, 3)), min_size=1, max_size=25),
    st.lists(st.lists(st.integers(1, 4), max_size=4), max_size=8),
    st.sampled_from([int, "cursor-{}".format]),
    st.sampled_from(["distinct", "shared", "shown later"]),
)
def test_a_feed_that_resumes_after_its_cursor_is_stored_exactly_once(shapes, connections, spell, kind):
    # Each frame has a number of items and a position, or is unreadable and has one item with no position.
    if kind == "shown later":
        shapes = [(True, 1), (True, 2), (False, 1), *shapes]
    places = list(accumulate(step or not size or kind == "distinct" for step, size in shapes))
    places = [place + 1 for place in places]
    frames = [
        [{"at": spell(place), "n": [n, index]} for index in range(size)] or [{"n": n}]
        for n, (place, (_, size)) in enumerate(zip(places, shapes, strict=True))
    ]
    saved = Saved(shared=kind == "shared")
    if kind == "shown later":
        connections = [[1, 1, 1], *connections]
    for sizes in [*connections, [len(frames)]]:
        cursor = max((place for place in places if spell(place) == saved.checkpoint), default=0)
        coming = [frame for place, frame in zip(places, frames, strict=True) if place > cursor]
        saved.connect()
        for size in sizes:
            if batch := coming[:size]:
                saved.store(*batch)
                del coming[:size]
    assert saved.payloads == [item for frame in frames for item in frame]


def test_the_items_of_one_frame_do_not_show_shared_positions_and_nor_does_an_inclusive_cursor():
    saved = Saved()
    for _ in range(2):
        saved.connect()
        saved.store([{"at": 1}, {"at": 1}])
    assert (saved.checkpoint, saved.shared) == (1, False)


def test_identical_frames_are_skipped_only_as_often_as_they_were_stored():
    saved = Saved()
    for count in (2, 3):
        saved.connect()
        saved.store(*[[{"at": 1}]] * count)
    assert len(saved.payloads) == 3


def test_a_checkpoint_that_moves_through_the_tail_keeps_the_rest_of_it():
    class Repairable(dict):
        broken = True

        def __getitem__(self, name):
            return {}[name] if self.broken else super().__getitem__(name)

    frames = [[Repairable(at=n)] for n in range(1, 6)]
    saved = Saved(lambda item: Message("t", item.get("at")))
    saved.connect()
    saved.store(*frames[:4])
    Repairable.broken = False
    saved.connect()
    saved.store(frames[0])
    saved.store(frames[1])
    saved.connect()
    saved.store(*frames[saved.checkpoint :])
    assert (saved.payloads, saved.tail) == ([1, 2, 3, 4, 5], [])


def test_a_greeting_is_stored_on_every_connection():
    saved = Saved(shared=True)
    for _ in range(2):
        saved.connect()
        saved.store([{"at": 1}], [{"at": None}])
    assert saved.payloads == [{"at": 1}, {"at": None}, {"at": None}]


def once(item):
    return None if item.get("skip") else Message("t", item, dedupe_id=str(item["at"]))


@pytest.mark.parametrize("spell", [int, str])
def test_replayed_items_do_not_move_the_checkpoint_back(spell):
    saved = Saved(once)
    saved.connect()
    saved.store(*([{"at": spell(n)}] for n in (1, 3, 5)), [{"at": spell(1)}])
    assert saved.checkpoint == spell(5)
    saved.connect()
    for item in ({"at": spell(1)}, {"at": spell(2), "skip": True}, {"at": spell(3)}, {"at": spell(5)}):
        saved.store([item])
        assert saved.checkpoint == spell(5)
    saved.store([{"at": spell(6)}], [{"at": spell(7), "skip": True}])
    assert (saved.checkpoint, saved.shared) == (spell(7), False)


def test_a_new_message_may_step_the_checkpoint_back_and_a_duplicate_may_move_it_on():
    saved = Saved(once)
    saved.connect()
    saved.store([{"at": 9}], [{"at": 4}])
    assert saved.checkpoint == 4
    saved.store([{"at": 9}])
    assert saved.checkpoint == 9
