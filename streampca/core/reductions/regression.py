"""Where the residuals themselves are needed, `--regress-out` learns its fit in a pass of its own.

The sums are about one of each column's values, not its mean. That is enough, since an error in the
coefficients enters the residuals' covariance only as its square.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from scipy.sparse import csr_array, hstack

from streampca.core import bad_values
from streampca.core.arrays import Array, Floats
from streampca.core.blocks import Tile, is_sparse, with_rows_scaled
from streampca.core.design import Design
from streampca.core.kernels.choosing import new_kernel
from streampca.core.kernels.gram import PanelMap
from streampca.core.reductions.gaps import Gaps, Tally, pool_tallies, tally_of
from streampca.core.reductions.reduction import Footprint, Reduction
from streampca.errors import BadValueError
from streampca.options.table import FILLING, Missing
from streampca.stored import StoredAs


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class NormalEquations(Tally):
    """These are the sums for `least_squares`. The first term is the constant."""

    design_text: Annotated[str, StoredAs("design")]
    shift: Annotated[Floats, StoredAs("shift")]  # that came off the columns first
    products: Annotated[Floats, StoredAs("products")]
    cross: Annotated[Floats, StoredAs("cross")]


@dataclass(frozen=True, eq=False)
class RegressionReduction(Reduction[NormalEquations]):
    """This reduction sums the normal equations of each column, over the rows in which it is."""

    design: Design
    missing: Missing

    result_type = NormalEquations

    def reducer(self, panel_map: PanelMap) -> Callable[[Iterable[Tile]], NormalEquations]:
        def summed(tiles: Iterable[Tile]) -> NormalEquations:
            size, columns = self._size, self.tiles.columns
            total = NormalEquations(
                **vars(Tally.blank(columns, self.missing)),
                design_text=self.design.text,
                shift=np.zeros(columns),
                products=np.zeros((size, size, self._patterns)),
                cross=np.zeros((size, columns)),
            )
            for own in map(self._of_tile, tiles):
                try:
                    total = self.merge(total, own)
                except BadValueError as error:
                    raise error.moved(-total.seen) from None
            return total

        return summed

    @staticmethod
    def merge(first: NormalEquations, second: NormalEquations) -> NormalEquations:
        tally, first_counts, second_counts = pool_tallies(first, second)
        shift = np.where(first_counts & ~first.all_missing, first.shift, second.shift)
        moved = second.cross + second.products[0] * np.where(
            second.all_missing, 0, second.shift - shift
        )
        return NormalEquations(
            **vars(tally),
            design_text=first.design_text,
            shift=shift,
            products=first.products * first_counts + second.products * second_counts,
            cross=first.cross * first_counts + moved * second_counts,
        )

    @property
    def parameters(self) -> object:
        return self.design.text

    @property
    def footprint(self) -> Footprint:
        """A value takes up to four float64 and two masks, and merging takes four more results."""
        size, tiles, stored = self._size, self.tiles, len(self.design.covariates) + 1
        result = 8 * (size**2 * self._patterns + (size + 2) * tiles.columns)
        pairs = 48 * tiles.rows * stored**2 + 8 * size**2
        return Footprint(
            result, {"tiles": 34 * tiles.rows * tiles.columns + pairs, "sums": 4 * result}
        )

    @property
    def _size(self) -> int:
        return len(self.design.terms) + 1

    @property
    def _patterns(self) -> int:
        """Each column needs products of its own if each may lack other rows."""
        return self.tiles.columns if self.missing in FILLING else 1

    @np.errstate(all="ignore")  # the results are checked instead
    def _of_tile(self, tile: Tile) -> NormalEquations:
        values = tile.values.toarray() if is_sparse(tile.values) else tile.values
        gaps, rows, kernel = Gaps(values), len(values), new_kernel()
        tally, kept = tally_of(values, gaps, self.missing, tile.weights)
        weights = np.ones(rows) if tile.weights is None else tile.weights
        if kept is not None:
            weights = np.where(np.isin(np.arange(rows), kept), weights, 0)
        terms = hstack([csr_array(np.ones((rows, 1))), self.design.matrix(tile.row_info)], "csr")
        shift = np.nan_to_num(np.fmax.reduce(values), posinf=0, neginf=0).astype(np.float64)
        filled = gaps.filled(shift)
        cross = kernel.times(with_rows_scaled(terms, weights).T.tocsr(), filled - shift)
        if not np.isfinite(cross).all():
            raise bad_values.worst_value(filled)
        present = 1.0 - np.isnan(values) if self.missing in FILLING else np.ones((rows, 1))
        products = kernel.times(with_rows_scaled(_pairs(terms), weights).T.tocsr(), present)
        shape = self._size, self._size, self._patterns
        return NormalEquations(
            **vars(tally),
            design_text="",
            shift=shift,
            products=products.reshape(shape),
            cross=cross,
        )


def _pairs(terms: csr_array) -> csr_array:
    """Return each row's products of two terms. Every row must store as many as the others."""
    rows, size = terms.shape
    values, columns = terms.data.reshape(rows, -1, 1), terms.indices.reshape(rows, -1, 1)
    places: Array = size * columns + columns.transpose(0, 2, 1)
    products = values * values.transpose(0, 2, 1)
    return csr_array(
        (products.ravel(), places.ravel(), terms.indptr * values.shape[1]), (rows, size**2)
    )
