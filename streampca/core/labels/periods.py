"""The times that some rows have, in few bytes, by which overlaps are found without the rows.

Times are kept as runs at even steps: (first, last, step), in microseconds from 1970. Those of a
calendar recur, and so compress well. Of any that do not, only the earliest and the latest are kept.
"""

import zlib
from base64 import b64decode, b64encode
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from streampca.core.arrays import Array
from streampca.core.labels.labels import LABELS_AT_ONCE, Labels

PERIODS = "periods"  # the key of a model's periods, among its options

_MOST_RUNS, _MOST_BYTES, _MOST_SERIES = 1 << 15, 3000, 8


class Period(NamedTuple):
    """The times of one series of rows. It is a stored format."""

    first: int  # of its stamps and middles
    last: int
    series: int = 0  # a short digest of any other labels, such as the member, of its first row
    stamps: str = ""  # packed runs, unless they are the times of events
    middles: str = ""  # likewise for the middles of their bounds, if they have any

    @classmethod
    def of(
        cls, stamps: Labels, middles: Labels | None, series: int, *, are_events: bool
    ) -> "Period | None":
        """Return the period of some times, or None if all are absent."""
        found = [_runs(each, are_events) for each in (stamps, middles) if each]
        if not (ends := np.concatenate(found)[:, :2]).size:
            return None
        packed = () if are_events else map(_packed, found)
        return cls(int(ends.min()), int(ends.max()), series, *packed)

    def overlaps(self, other: "Period") -> bool:
        """Tell whether their spans meet, without which they can share no time."""
        return self.first <= other.last and other.first <= self.last

    def clashes_with(self, other: "Period") -> bool:
        """Tell whether they share times, but not their span, as an ensemble's members would."""
        if not (self.stamps and other.stamps and self.overlaps(other)):
            return False
        by_bounds = self.middles and other.middles
        ours, theirs = (_unpacked(e.middles if by_bounds else e.stamps) for e in (self, other))
        if (ours[0, 0], ours[:, 1].max()) == (theirs[0, 0], theirs[:, 1].max()):
            return False
        # Where two runs of one clock meet, one of them starts or ends within the other.
        return _holds_any(ours, theirs[:, :2].ravel()) or _holds_any(theirs, ours[:, :2].ravel())


def periods_as_options(periods: Iterable[Period | None]) -> dict[str, Any]:
    """Return what a model records of its rows' periods: one for each of a few series."""
    by_series = defaultdict(set)
    for each in periods:
        if each and each.stamps:
            by_series[each.series].add(each)
    joined = [_joined(list(by_series[series])) for series in sorted(by_series)[:_MOST_SERIES]]
    return {PERIODS: list(map(list, joined))} if joined else {}


def periods_among(options: Mapping[str, Any]) -> list[Period]:
    """Return the periods that a model has recorded."""
    return [Period(*each) for each in options.get(PERIODS, ())]


def ticks_in(labels: Labels) -> Iterator[Array]:
    """Yield blocks of the times that are not absent, as microseconds from 1970."""
    for block in labels.in_blocks_of(LABELS_AT_ONCE):
        if (known := np.ma.compressed(block)[~np.isnat(np.ma.compressed(block))]).size:
            yield known.astype("M8[us]").view(np.int64)


def _joined(periods: Sequence[Period]) -> Period:
    firsts, lasts, series, *both = zip(*periods, strict=True)
    packed = (_packed(_union(map(_unpacked, texts))) if all(texts) else "" for texts in both)
    return Period(min(firsts), max(lasts), series[0], *packed)


def _runs(labels: Labels, only_ends: bool) -> Array:
    def of_block(ticks: Array) -> Array:
        if only_ends or ticks.min() == ticks.max():
            return np.array([[ticks.min(), ticks.max(), 1]])
        ticks = np.sort(ticks)
        ticks = ticks[np.r_[True, ticks[1:] > ticks[:-1]]]
        steps = np.diff(ticks)
        starts = np.flatnonzero(np.r_[True, steps[1:] != steps[:-1]])
        return np.column_stack([ticks[starts], ticks[np.r_[starts[1:], -1]], steps[starts]])

    return _union(map(of_block, ticks_in(labels)))


def _union(parts: Iterable[Array]) -> Array:
    """Join runs in order of their starts, holding no more than a few times `_MOST_RUNS`."""

    def thinned(held: list[Array]) -> Array:
        runs = np.concatenate(held)
        runs = runs[np.lexsort(runs.T[::-1])]
        return _outermost(runs[np.diff(runs, axis=0, prepend=runs[:1] - 1).any(1)], _MOST_RUNS)

    held, count = [np.empty((0, 3), np.int64)], 0
    for part in parts:
        held.append(part)
        if (count := count + len(part)) > _MOST_RUNS:
            held, count = [thinned(held)], 0
    return thinned(held)


def _outermost(runs: Array, most: int) -> Array:
    return runs if len(runs) <= most else np.concatenate([runs[: most // 2], runs[-most // 2 :]])


def _packed(runs: Array) -> str:
    first, last, step = runs.T
    numbers = np.column_stack([np.diff(first, prepend=0), last - first, step])
    if len(packed := zlib.compress(numbers.astype("<i8").tobytes())) > _MOST_BYTES:
        return _packed(_outermost(runs, len(runs) // 2))
    return b64encode(packed).decode()


def _unpacked(text: str) -> Array:
    runs = np.frombuffer(zlib.decompress(b64decode(text)), "<i8").reshape(-1, 3).copy()
    runs[:, 0] = runs[:, 0].cumsum()
    runs[:, 1] += runs[:, 0]
    return runs


def _holds_any(runs: Array, ticks: Array) -> bool:
    first, last, step = runs[np.maximum(runs[:, 0].searchsorted(ticks, "right") - 1, 0)].T
    return bool(((first <= ticks) & (ticks <= last) & ((ticks - first) % step == 0)).any())
