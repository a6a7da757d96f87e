"""From the figures of every round to a verdict. Pure arithmetic."""

import statistics
from dataclasses import dataclass, replace
from typing import NamedTuple

#: The floor of a figure that must not get worse with ten times the work. The rest is room for noise.
LEVEL = 0.8


class Unit(NamedTuple):
    suffix: str
    factor: float = 1
    more_is_better: bool = False

    def show(self, value):
        value *= self.factor
        return (f"{value:,.0f}" if value >= 100 else f"{value:.3g}") + self.suffix


RATE = Unit("/s", more_is_better=True)
BANDWIDTH = Unit(" MiB/s", 2**-20, more_is_better=True)
SHARE = Unit("%", 100, more_is_better=True)
TIMES = Unit("x", more_is_better=True)
MILLISECONDS = Unit(" ms", 1e3)
MICROSECONDS = Unit(" µs", 1e6)
MEBIBYTES = Unit(" MiB", 2**-20)
BYTES = Unit(" B")
NUMBER = Unit("")


class Summary(NamedTuple):
    label: str
    median: float
    spread: float  # half the distance from the lowest round to the highest, as a part of the median
    rounds: int

    @classmethod
    def of(cls, label, values):
        median = statistics.median(values)
        return cls(label, median, (max(values) - min(values)) / 2 / median if median else 0, len(values))


@dataclass(frozen=True)
class Row:
    """One figure of the trial ``ours``, compared with the best of ``against``. Those in ``beside`` are only shown.

    ``floor`` and ``goal`` are ratios, or without ``against`` values of the figure itself.
    """

    title: str
    ours: str = "wsqueue"
    against: tuple = ()
    beside: tuple = ()
    figure: str = "rate"
    unit: Unit = RATE
    floor: float | None = None
    goal: float | None = None

    def alone(self):
        """The same figure without what it is compared with, and so without targets that are ratios."""
        targets = {"floor": None, "goal": None} if self.against else {}
        return replace(self, against=(), beside=(), **targets)

    def judge(self, samples):
        def summary(label):
            return Summary.of(label, [figures[self.figure] for figures in samples[label]])

        ours = summary(self.ours)
        rivals = sorted(map(summary, self.against), key=lambda each: each.median, reverse=self.unit.more_is_better)
        ratio = (ours.median / rivals[0].median) ** (1 if self.unit.more_is_better else -1) if rivals else None
        return Result(self, ours, [*rivals, *map(summary, self.beside)], ratio)


class Result(NamedTuple):
    row: Row
    ours: Summary
    others: list  # the best rival first
    ratio: float | None  # above 1 when ours is the better

    @property
    def target_unit(self):
        return self.row.unit if self.ratio is None else TIMES

    def reaches(self, target):
        value = self.ours.median if self.ratio is None else self.ratio
        return value >= target if self.target_unit.more_is_better else value <= target

    @property
    def behind(self):
        return self.ratio is not None and self.ratio < 1

    @property
    def lost(self):
        return self.behind if self.row.floor is None else not self.reaches(self.row.floor)

    @property
    def verdict(self):
        if self.row.floor is None:
            return "behind" if self.lost else ""
        if self.lost:
            return "below floor"
        return "goal met" if self.row.goal is not None and self.reaches(self.row.goal) else "floor met"


def percentile(values, percent):
    return statistics.quantiles(values, n=100, method="inclusive")[percent - 1]
