"""The sums that relate each column to each score, over the rows in which it has a value."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from streampca.core.arrays import (
    Array,
    Block,
    Floats,
    Tile,
    accumulator,
    is_sparse,
    with_values,
)
from streampca.core.kernels.compiled import new_kernel
from streampca.core.kernels.kernel import PanelMap
from streampca.core.reductions.reduction import Footprint, MissingValues, Reduction
from streampca.core.reductions.survey import Survey, SurveyReduction, survey_tile
from streampca.stored import StoredAs

SCORES = "scores"  # the field of a row's record that has them, near the mean 0 and the spread 1

_LEAST_SPREAD = 1e-12  # of a score's squares, below which the rest is rounding


@dataclass(frozen=True, eq=False)
class Relation:
    """The columns' survey, and sums of the shape (columns, scores) over each one's rows."""

    survey: Annotated[Survey, StoredAs("survey")]
    sums: Annotated[Floats, StoredAs("sums")]  # of the scores
    squares: Annotated[Floats, StoredAs("squares")]
    cross: Annotated[Floats, StoredAs("cross")]  # with the column less its mean

    @np.errstate(all="ignore")
    def correlations_and_slopes(self, varying: Array) -> tuple[Floats, Floats]:
        """Return both, with NaN where the score is constant. Only `varying` columns correlate."""
        spreads = self.squares - self.sums**2 / self.survey.present[0, :, None]
        spreads[~(spreads > _LEAST_SPREAD * self.squares)] = np.nan
        own = np.where(varying, np.sqrt(self.survey.squares), np.nan)[:, None]
        return np.clip(self.cross / own / np.sqrt(spreads), -1, 1), self.cross / spreads


@dataclass(frozen=True, eq=False)
class RelationReduction(Reduction[Relation]):
    """Reduction that sums the products of the columns with the scores that their rows carry."""

    count: int  # of scores

    result_type = Relation

    def reducer(self, panel_map: PanelMap) -> Callable[[Iterable[Tile]], Relation]:
        surveying = SurveyReduction(self.tiles, "mean")
        scratch = surveying.new_scratch()

        def relation(tiles: Iterable[Tile]) -> Relation:
            total = Relation(surveying.blank(), *accumulator((3, self.tiles.columns, self.count)))
            for tile in tiles:
                total = self.merge(self._of_tile(tile, scratch), total)
            return total

        return relation

    @staticmethod
    def merge(first: Relation, second: Relation) -> Relation:
        parts = [
            (each, each.survey.shift.copy(), each.survey.remainder.copy())
            for each in (first, second)
        ]
        survey = SurveyReduction.merge(first.survey, second.survey)
        for each, shift, remainder in parts:
            step = (shift - survey.shift) + (remainder - survey.remainder)
            second.cross[...] += step[:, None] * each.sums
        for name in ("sums", "squares", "cross"):
            getattr(second, name)[...] += getattr(first, name)
        return Relation(survey, second.sums, second.squares, second.cross)

    @property
    def footprint(self) -> Footprint:
        survey, tiles = SurveyReduction(self.tiles, "mean").footprint, self.tiles
        result = survey.result + 24 * tiles.columns * self.count
        gaps = 10 * (tiles.dense_values() if tiles.dense else 0) + 24 * (tiles.sparse_values or 0)
        products = 2 * result + 48 * tiles.rows * self.count
        return Footprint(result, {**survey.working, "products": gaps + products})

    @property
    def least_segment_rows(self) -> int:
        return 16 * self.count

    def _of_tile(self, tile: Tile, scratch: Floats) -> Relation:
        assert tile.row_info is not None
        block, scores, kernel = tile.values, tile.row_info[SCORES].copy(), new_kernel()
        survey, centred = survey_tile(block, "mean", scratch, tile.weights)
        gaps, shape = _gaps_in(block) if survey.gaps.any() else None, (block.shape[1], self.count)

        def weighted(values: Floats) -> Floats:
            return values if tile.weights is None else values * tile.weights[:, None]

        def over_present_rows(values: Floats) -> Floats:
            absent = np.zeros(shape)
            if gaps is not None:
                kernel.add_transposed_product(gaps, values, absent)
            return (kernel.sum_columns(values) - absent) * ~survey.all_missing[:, None]

        factors, cross = weighted(scores), np.zeros(shape)
        sums, squares = over_present_rows(factors), over_present_rows(factors * scores)
        if is_sparse(block):  # whose zeros stay, so it is the scores that are centred
            centred = MissingValues(block).filled(survey.shift)
            factors = weighted(scores - kernel.sum_columns(factors) / survey.weight)
        kernel.add_transposed_product(centred, factors, cross)
        return Relation(survey, sums, squares, cross)


def _gaps_in(block: Block) -> Block:
    return with_values(block, np.isnan(block.data) * 1.0) if is_sparse(block) else np.isnan(block)
