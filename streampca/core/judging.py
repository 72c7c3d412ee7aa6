"""Rows judged by a model, with only the totals kept."""

from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass

import numpy as np

from streampca.core.affine import AffineMap, gauge_working_bytes, map_working_bytes
from streampca.core.blocks import Tile
from streampca.core.gram import PanelMap
from streampca.core.summation import Summation


@dataclass(frozen=True)
class Verdict:
    rows: int = 0
    outliers: int = 0  # past either limit
    squares: float = 0.0  # about the model's mean
    unexplained: float = 0.0


@dataclass(frozen=True, eq=False)
class Judging(Summation[Verdict]):
    project: AffineMap  # with a gauge

    result_type = Verdict

    def summer(self, panel_map: PanelMap) -> Callable[[Iterable[Tile]], Verdict]:
        scratch, gauge = self.project.new_scratch(self.tiles), self.project.gauge
        assert gauge is not None

        @np.errstate(all="ignore")
        def judge(tiles: Iterable[Tile]) -> Verdict:
            total = Verdict()
            for tile in tiles:
                mapped = self.project.map(tile.values, scratch)
                kept = slice(None) if mapped.dropped is None else ~mapped.dropped
                squares = mapped.shifted.squared_lengths(gauge.remainder, gauge.gains)[kept]
                measures = gauge.measures(squares, mapped.result[kept])
                within = np.all([measures[n] <= limit for n, limit in gauge.limits.items()], axis=0)
                sums = float(squares.sum()), float(measures["spe"].sum())
                total = self.merge(total, Verdict(len(squares), int((~within).sum()), *sums))
            return total

        return judge

    @staticmethod
    def merge(first: Verdict, second: Verdict) -> Verdict:
        return Verdict(*(a + b for a, b in zip(astuple(first), astuple(second), strict=True)))

    @property
    def result_bytes(self) -> int:
        return 256

    @property
    def working_bytes(self) -> int:
        count, missing = len(self.project.bias), self.project.missing
        return map_working_bytes(self.tiles, count, missing) + gauge_working_bytes(
            self.tiles, count
        )

    @property
    def shared_bytes(self) -> int:
        return self.project.matrix.nbytes + 64 * self.tiles.columns
