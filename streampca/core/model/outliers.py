"""This module checks rows against a model's control limits, and keeps only the totals."""

from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass

import numpy as np

from streampca.core.blocks import Tile
from streampca.core.kernels.gram import PanelMap
from streampca.core.model.affine import AffineMap, map_working_bytes, monitor_working_bytes
from streampca.core.reductions.reduction import Footprint, Reduction


@dataclass(frozen=True)
class OutlierTotals:
    """These are the counts and the sums of squares of the rows that were checked."""

    rows: int = 0
    outliers: int = 0  # past either limit
    squares: float = 0.0  # about the model's mean
    unexplained: float = 0.0  # the sum of the rows' SPE


@dataclass(frozen=True, eq=False)
class OutlierReduction(Reduction[OutlierTotals]):
    """This reduction counts the outliers among the rows, and sums their squares and SPE."""

    project: AffineMap  # with a monitor

    result_type = OutlierTotals

    def reducer(self, panel_map: PanelMap) -> Callable[[Iterable[Tile]], OutlierTotals]:
        scratch, monitor = self.project.new_scratch(self.tiles), self.project.monitor
        assert monitor is not None

        @np.errstate(all="ignore")
        def check_rows(tiles: Iterable[Tile]) -> OutlierTotals:
            total = OutlierTotals()
            for tile in tiles:
                mapped = self.project.map(tile.values, scratch)
                kept = slice(None) if mapped.dropped is None else ~mapped.dropped
                squares = mapped.shifted.squared_lengths(monitor.remainder, monitor.gains)[kept]
                measures = monitor.measures(squares, mapped.result[kept])
                passes = [measures[name] <= limit for name, limit in monitor.limits.items()]
                within = np.all(passes, axis=0)
                sums = float(squares.sum()), float(measures["spe"].sum())
                total = self.merge(total, OutlierTotals(len(squares), int((~within).sum()), *sums))
            return total

        return check_rows

    @staticmethod
    def merge(first: OutlierTotals, second: OutlierTotals) -> OutlierTotals:
        return OutlierTotals(*(a + b for a, b in zip(astuple(first), astuple(second), strict=True)))

    @property
    def footprint(self) -> Footprint:
        project, count = self.project, len(self.project.bias)
        working = {
            "tiles": map_working_bytes(self.tiles, count, project.missing),
            "diagnostics": monitor_working_bytes(self.tiles, count),
        }
        return Footprint(256, working, shared=project.matrix.nbytes + 64 * self.tiles.columns)
