"""This module finds the exact median of the rows' totals, in memory that does not grow with them.

A pass tallies the distinct totals, and for counts those are few. Where they are too many it tallies
ranges instead, and the next pass looks only inside the range that holds the median.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from streampca.core.arrays import Array, Floats
from streampca.core.blocks import Tile
from streampca.core.kernels.gram import PanelMap
from streampca.core.reductions.reduction import Footprint, Reduction
from streampca.sizes import SIZES, Sizes
from streampca.stored import StoredAs

HISTOGRAM_BYTES = 16 * Sizes().most_median_bins


@dataclass(frozen=True, eq=False)
class Histogram:
    """A histogram holds the weight of the rows in each bin of their totals.

    Positive floats sort as their bits do, so a bin is those bits without the last `bits_dropped`.
    """

    bins: Annotated[Array, StoredAs("bins")]
    weights: Annotated[Floats, StoredAs("weights")]
    bits_dropped: Annotated[int, StoredAs("bits_dropped")] = 0

    @classmethod
    def of(cls, bins: Array, weights: Floats, bits_dropped: int) -> "Histogram":
        """Sum the weights of equal bins, and drop further bits until the bins are few enough."""
        while True:
            bins, places = np.unique(bins, return_inverse=True)
            weights = np.bincount(places, weights).astype(np.float64)
            if len(bins) <= SIZES.most_median_bins:
                return cls(bins, weights, bits_dropped)
            bins, bits_dropped = bins >> 1, bits_dropped + 1

    def plus(self, other: "Histogram") -> "Histogram":
        dropped = max(self.bits_dropped, other.bits_dropped)
        bins = [each.bins >> dropped - each.bits_dropped for each in (self, other)]
        return Histogram.of(np.concatenate(bins), np.append(self.weights, other.weights), dropped)

    def quantiles(self, levels: Sequence[float]) -> Floats:
        """Do as `np.quantile`, for rows that weigh 1 each and lie in the middles of their bins."""
        middles = (self.bins << self.bits_dropped | (1 << self.bits_dropped) >> 1).view(np.float64)
        cumulative = self.weights.cumsum()
        places = np.array(levels) * (cumulative[-1] - 1)
        low, high = (
            middles[cumulative.searchsorted(end(places), "right")] for end in (np.floor, np.ceil)
        )
        found: Floats = low + (high - low) * (places % 1)
        return found

    def middle(self) -> tuple[float, float]:
        """Return bounds on the two middle values. They are exact if no bits were dropped."""
        cumulative = self.weights.cumsum()
        half = cumulative[-1] / 2
        low = self.bins[cumulative.searchsorted(half)]
        high = self.bins[cumulative.searchsorted(half, "right")]
        ends = np.array([low << self.bits_dropped, (high + 1 << self.bits_dropped) - 1])
        return float(ends.view(np.float64)[0]), float(ends.view(np.float64)[1])


@dataclass(frozen=True, eq=False)
class TotalsReduction(Reduction[Histogram]):
    """This reduction tallies the rows' totals. As in scanpy, totals of zero are left out."""

    between: tuple[float, float] = 0.0, np.inf  # where the median is known to lie

    result_type = Histogram

    def reducer(self, panel_map: PanelMap) -> Callable[[Iterable[Tile]], Histogram]:
        def tally(tiles: Iterable[Tile]) -> Histogram:
            total = Histogram(np.empty(0, np.int64), np.empty(0))
            for tile in tiles:
                assert tile.measures is not None
                counted = tile.measures > 0
                weights = np.ones(len(counted)) if tile.weights is None else tile.weights
                bins = tile.measures[counted].clip(*self.between).view(np.int64)
                total = self.merge(total, Histogram(bins, weights[counted]))
            return total

        return tally

    @staticmethod
    def merge(first: Histogram, second: Histogram) -> Histogram:
        return first.plus(second)

    @property
    def parameters(self) -> object:
        return self.between

    @property
    def footprint(self) -> Footprint:
        """A bin takes 16 bytes with its weight, and a merge is allowed ten times that to sort."""
        return Footprint(HISTOGRAM_BYTES, {"merging histograms": 10 * HISTOGRAM_BYTES})
