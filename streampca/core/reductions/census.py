"""The census of the stored columns, which gives `--where` labels such as `column_nonzero`."""

from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np

from streampca.core.arrays import Array, Floats, Tile, is_sparse, weighted_sums, with_values
from streampca.core.kernels.compiled import new_kernel
from streampca.core.labels.labels import Labels
from streampca.core.reductions.survey import Survey, SurveyReduction
from streampca.stored import StoredAs

CENSUS_LABELS = ("column_nonzero", "column_mean", "column_missing", "column_maf")

_DIGITS = 14  # so that a frequency of 9 in 10 leaves exactly 0.1
_BY_COLUMN = ("gaps", "present", "shifts", "remainders", "squares")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Census(Survey):
    """A survey that also has the weight of each column's values other than zero."""

    nonzero: Annotated[Floats, StoredAs("nonzero")]

    _extensive = (*Survey._extensive, "nonzero")  # type: ignore[assignment]

    def labels(self, name: str) -> Labels:
        """Return one of `CENSUS_LABELS`. A column with no value has no mean."""
        means = np.where(self.all_missing, np.nan, self.shift)
        missing = np.round(1 - self.present[0] / (self.weight or 1), _DIGITS)
        frequencies = np.round(np.minimum(means, 2 - means) / 2, _DIGITS)
        values = self.nonzero, means, missing, frequencies
        return Labels.of(name, values[CENSUS_LABELS.index(name)])

    def only(self, columns: Array) -> Survey:
        """Return the survey of some of the columns."""
        return replace(self, **{name: getattr(self, name)[..., columns] for name in _BY_COLUMN})


@dataclass(frozen=True, eq=False)
class CensusReduction(SurveyReduction):
    """Reduction that surveys the columns, and counts their values other than zero."""

    result_type = Census  # type: ignore[assignment]

    def blank(self) -> Census:
        return Census(**vars(super().blank()), nonzero=np.zeros(self.tiles.columns))

    def add(self, total: Survey, tile: Tile, scratch: Floats) -> Survey:
        assert isinstance(total, Census)
        block, weights = tile.values, tile.weights
        if is_sparse(block):
            ones = with_values(block, (np.abs(block.data) > 0) * 1.0)
            found = weighted_sums(ones, np.ones(block.shape[0]) if weights is None else weights)
        else:
            found = new_kernel().sum_columns((block > 0) | (block < 0), weights=weights)
        return super().add(replace(total, nonzero=total.nonzero + found), tile, scratch)

    @staticmethod
    def merge(first: Census, second: Census) -> Survey:  # type: ignore[override]
        return SurveyReduction.merge(first, replace(second, nonzero=first.nonzero + second.nonzero))
