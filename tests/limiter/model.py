"""The limiter's rules, written as plainly and as slowly as possible, for the real thing to be checked against."""

from dataclasses import dataclass, field

from hypothesis import strategies as st

from wsqueue.limiter.windows import Window

ORDERS = {"web": 1, "mail": 2, "bulk": 2, "idle": 3}
CAPPED = ("mail", "idle")

windows = st.lists(st.builds(Window, st.integers(4, 9), st.integers(1, 12)), min_size=1, max_size=3).map(
    lambda found: tuple(sorted(found, key=lambda window: window.span))
)
arrivals = st.tuples(st.sampled_from(sorted(ORDERS)), st.integers(1, 4))


def share_of(queue, windows):
    return tuple(Window(size // 2, span) for size, span in windows) if queue in CAPPED else ()


def capped_cost(queue, cost, windows):
    return min(cost, *(size for size, _ in share_of(queue, windows) or windows))


@dataclass
class Model:
    windows: tuple
    grants: list = field(default_factory=list)  # of (time, queue, cost)

    def fits(self, cost, now, queue=None):
        """In the pool's windows, or in those of the queue's share."""
        return all(
            cost + sum(c for at, q, c in self.grants if at > now - span and queue in (None, q)) <= size
            for size, span in (self.windows if queue is None else share_of(queue, self.windows))
        )

    def first(self, waiters, now):
        """The one that may start now, of waiters in the order of their arrival."""
        held_up = set()
        for waiter in sorted(waiters, key=lambda waiter: ORDERS[waiter.queue]):
            if waiter.queue not in held_up and self.fits(waiter.cost, now, waiter.queue):
                return waiter if self.fits(waiter.cost, now) else None
            held_up.add(waiter.queue)
        return None

    def check(self):
        for start, _, _ in self.grants:
            for queue, windows in [(None, self.windows), *((q, share_of(q, self.windows)) for q in CAPPED)]:
                for size, span in windows:
                    inside = [c for at, q, c in self.grants if start <= at < start + span and queue in (None, q)]
                    assert sum(inside) <= size
