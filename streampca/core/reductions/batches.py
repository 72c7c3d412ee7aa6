"""`--top-variable-by` needs each column's mean and variance within each batch of rows."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np

from streampca.core.arrays import Floats, zeros
from streampca.core.blocks import Tile
from streampca.core.kernels.gram import PanelMap
from streampca.core.reductions.gaps import Gaps, Tally, pool_tallies, tally_of
from streampca.core.reductions.reduction import Footprint, Reduction
from streampca.core.reductions.survey import survey_tile, survey_tile_bytes
from streampca.errors import BadValueError
from streampca.options.table import Missing
from streampca.stored import StoredAs


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BatchSurvey(Tally):
    """This holds the weight, the mean and the squares about it of the values that are present."""

    sums: Annotated[Floats, StoredAs("sums")]  # (batches, 3, columns)


@dataclass(frozen=True, eq=False)
class BatchReduction(Reduction[BatchSurvey]):
    """This reduction surveys each batch apart. It drops no row for its gaps."""

    missing: Missing
    batches: tuple[str, ...]

    result_type = BatchSurvey

    def reducer(self, panel_map: PanelMap) -> Callable[[Iterable[Tile]], BatchSurvey]:
        scratch = zeros((self.tiles.dense_values() if self.tiles.dense else 0,))

        def survey(tiles: Iterable[Tile]) -> BatchSurvey:
            tally = Tally.blank(self.tiles.columns, self.missing)
            sums = zeros((len(self.batches), 3, self.tiles.columns))
            for tile in tiles:
                own, _ = tally_of(tile.values, Gaps(tile.values), self.missing, tile.weights)
                try:
                    tally = pool_tallies(tally, own)[0]
                except BadValueError as error:
                    raise error.moved(-tally.seen) from None
                _add(sums, tile, scratch)
            return BatchSurvey(**vars(tally), sums=sums)

        return survey

    @staticmethod
    def merge(first: BatchSurvey, second: BatchSurvey) -> BatchSurvey:
        for into, other in zip(second.sums, first.sums, strict=True):
            _pool(into, *other)
        return replace(second, **vars(pool_tallies(first, second)[0]))

    @property
    def parameters(self) -> object:
        return self.batches

    @property
    def footprint(self) -> Footprint:
        tiles = self.tiles
        copied = 8 * (tiles.dense_values() if tiles.dense else 0) + 12 * (tiles.sparse_values or 0)
        working = {"tiles": survey_tile_bytes(tiles, "mean") + copied + 64 * tiles.columns}
        return Footprint((24 * len(self.batches) + 8) * tiles.columns, working)


def _add(sums: Floats, tile: Tile, scratch: Floats) -> None:
    assert tile.row_info is not None
    batches = tile.row_info["batch"]
    for batch in np.unique(batches):
        rows = np.flatnonzero(batches == batch)
        weights = None if tile.weights is None else tile.weights[rows]
        try:
            own, _ = survey_tile(tile.values[rows], "mean", scratch, weights)
        except BadValueError as error:
            raise error.among(rows) from None
        _pool(sums[batch], own.present[0], own.shift, own.squares)


@np.errstate(all="ignore")
def _pool(into: Floats, weight: Floats, mean: Floats, squares: Floats) -> None:
    share, step = np.where(weight > 0, weight / (into[0] + weight), 0), mean - into[1]
    into += weight, step * share, squares + step**2 * into[0] * share
