"""`--top-variable` chooses columns by their variance, or by the dispersion of their counts."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np

from streampca.core.arrays import Array, Floats
from streampca.core.blocks import Tile, is_sparse, with_values
from streampca.core.kernels.gram import PanelMap
from streampca.core.prepare.row_steps import Log1p, stored_values
from streampca.core.reductions.reduction import Footprint, Reduction
from streampca.core.reductions.survey import Survey, SurveyReduction
from streampca.stored import StoredAs

_BINS = 20
_TIE = 1e-9  # normalised dispersions this close differ only by the order of their sums


def by_variance(squares: Floats, wanted: int) -> Array:
    """Return the indices of the `wanted` columns of largest variance. Ties go to the earlier."""
    return np.sort(np.argsort(-squares, kind="stable")[:wanted])


@np.errstate(all="ignore")
def by_dispersion(means: Floats, variances: Floats, wanted: int) -> Array:
    """Return the indices of the `wanted` columns of counts whose dispersion is largest.

    This is the rule of Satija et al. (2015), as scanpy's default flavour "seurat" applies it.
    The log of each column's variance over its mean is standardised among the columns of about
    that mean. Constant columns are never chosen, and all that tie for the last place are.
    """
    dispersions = np.log(variances / means)
    levels = np.log1p(means)
    inner_edges = np.linspace(levels.min(), levels.max(), _BINS + 1)[1:-1]
    bins = np.where(np.isfinite(dispersions), inner_edges.searchsorted(levels), -1)
    scores = np.full(len(means), np.nan)
    for members in (np.flatnonzero(bins == each) for each in range(_BINS)):
        own = dispersions[members]
        if len(own) == 1:
            scores[members] = 1
        elif len(own) and (spread := own.std(ddof=1)) > _TIE:
            scores[members] = (own - own.mean()) / spread
    ranked = np.sort(scores[~np.isnan(scores)])[::-1][:wanted]
    return np.flatnonzero(scores >= ranked.min(initial=np.inf) - _TIE)


@dataclass(frozen=True, eq=False)
class Surveys:
    counts: Annotated[Survey, StoredAs("counts")]
    values: Annotated[Survey, StoredAs("values")]


@dataclass(frozen=True, eq=False)
class CountsSurveyReduction(Reduction[Surveys]):
    """This surveys the tiles twice in one pass: as they come, then by groups, logged or both."""

    then: SurveyReduction
    log1p: bool

    result_type = Surveys

    def reducer(self, panel_map: PanelMap) -> Callable[[Iterable[Tile]], Surveys]:
        first, scratch = self._first, self.then.new_scratch()

        def survey(tiles: Iterable[Tile]) -> Surveys:
            counts, values = first.blank(), self.then.blank()
            for tile in tiles:
                counts, block = first.add(counts, tile, scratch), tile.values
                if self.log1p:
                    copy = stored_values(block).astype(np.float64)
                    block = with_values(block, copy) if is_sparse(block) else copy
                    Log1p().apply(block)
                values = self.then.add(values, replace(tile, values=block), scratch)
            return Surveys(counts, values)

        return survey

    @staticmethod
    def merge(first: Surveys, second: Surveys) -> Surveys:
        counts = SurveyReduction.merge(first.counts, second.counts)
        return Surveys(counts, SurveyReduction.merge(first.values, second.values))

    @property
    def footprint(self) -> Footprint:
        tiles, then = self.tiles, self.then.footprint
        values = max(tiles.dense_values() if tiles.dense else 0, tiles.sparse_values or 0)
        working = {**then.working, "logged copies": 16 * values}
        return Footprint(self._first.footprint.result + then.result, working)

    @property
    def least_segment_rows(self) -> int:
        return self.then.least_segment_rows

    @property
    def _first(self) -> SurveyReduction:
        return replace(self.then, groups=1)
