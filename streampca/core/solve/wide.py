"""Exact PCA of more columns than rows, by way of the m × m Gram matrix of the rows.

AAᵀ has the same non-zero eigenvalues as AᵀA, and Aᵀu is the component for its eigenvector u. A tile
here is some of A's columns, transposed, with every row. So it can be centred, scaled and rid of its
missing values on its own.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from streampca.core.arrays import Array, Floats, Tile, TileSize, accumulator, zeros
from streampca.core.kernels.compiled import new_kernel
from streampca.core.kernels.kernel import PanelMap
from streampca.core.kernels.libraries import single_thread
from streampca.core.model.data import rows_that_count
from streampca.core.prepare.steps import (
    are_constant,
    binomial_scale,
    degrees_of,
    divisors_of,
    scale_of,
)
from streampca.core.reductions.reduction import (
    Footprint,
    Mask,
    MissingValues,
    Reduction,
    missing_value_bytes,
)
from streampca.core.reductions.survey import Survey, survey_tile, survey_tile_bytes
from streampca.core.solve.eigen import leading_eigenpairs
from streampca.core.solve.scaling import (
    check_enough_left,
    count_kept,
    most_components,
    rounding_floor,
    unit_near,
)
from streampca.errors import BadValueError, InputError
from streampca.options.table import Options


@dataclass(frozen=True, eq=False)
class IncompleteRows:
    """A mask of the rows that `--missing drop` leaves out."""

    dropped: Mask


@dataclass(frozen=True, eq=False)
class IncompleteRowsReduction(Reduction[IncompleteRows]):
    """Reduction that finds the rows with a NaN outside the columns that are all missing."""

    result_type = IncompleteRows

    def reducer(self, panel_map: PanelMap) -> Callable[[Iterable[Tile]], IncompleteRows]:
        def find(tiles: Iterable[Tile]) -> IncompleteRows:
            dropped = np.zeros(self.tiles.columns, bool)
            for tile in tiles:
                gaps = MissingValues(tile.values.T)
                dropped |= gaps.rows_with_any(gaps.counts == len(dropped))
            return IncompleteRows(dropped)

        return find

    @staticmethod
    def merge(first: IncompleteRows, second: IncompleteRows) -> IncompleteRows:
        return IncompleteRows(first.dropped | second.dropped)

    @property
    def footprint(self) -> Footprint:
        return Footprint(self.tiles.columns, {"missing values": missing_value_bytes(self.tiles)})


@dataclass(frozen=True, eq=False)
class Preparation:
    """The centring, scaling and weighting of tiles of whole columns."""

    options: Options
    taken_off: Floats  # as `Steps.taken_off` gives it
    row_weights: Floats | None = None
    column_weights: Floats | None = None
    scale: Floats | None = None  # where it is known beforehand
    kept_rows: Array | None = None  # where some are dropped

    @property
    def nbytes(self) -> int:
        return sum(getattr(part, "nbytes", 0) for part in vars(self).values())

    @np.errstate(all="ignore")  # `Scaling` checks the range
    def apply(self, tile: Tile, scratch: Floats) -> tuple[Survey, Floats]:
        """Return the survey of the tile's columns, and their values as they enter the covariance.

        The values lie in `scratch`, and have the shape (kept rows, columns of the tile).
        """
        options, kept, weights = self.options, self.kept_rows, self.row_weights
        block, own = tile.values.T, slice(tile.first_row, tile.first_row + len(tile.values))
        if kept is not None:
            block, weights = block[kept], None if weights is None else weights[kept]
        try:
            survey, values = survey_tile(block, options.missing, scratch, weights)
        except BadValueError as error:
            row = error.row if kept is None else int(kept[error.row])
            raise BadValueError(error.column, row, error.cause) from None
        squares = survey.squares
        if not options.center:
            values += survey.remainder
            values += survey.shift
            squares = squares + survey.weight * survey.shift**2
        is_binomial = options.normalize == "binomial"
        if options.standardize or is_binomial or self.column_weights is not None:
            magnitudes = np.abs(survey.shift) + self.taken_off[own]
            constant = are_constant(squares, survey.weight, magnitudes)
            found = scale_of(squares, survey.weight - options.ddof, constant, options)
            found = binomial_scale(survey.shift) if is_binomial else found
            values /= divisors_of(
                found if self.scale is None else self.scale[own],
                None if self.column_weights is None else self.column_weights[own],
            )
        if weights is not None:
            values *= np.sqrt(weights)[:, None]
        if options.missing == "drop-columns":
            np.copyto(values, 0, where=survey.gaps > 0)
        return survey, values

    def working_bytes(self, tiles: TileSize) -> int:
        return survey_tile_bytes(TileSize(tiles.columns, tiles.rows), self.options.missing)


@dataclass(frozen=True, eq=False)
class RowGram:
    """AAᵀ over some of the prepared columns, with a count of those that a model uses."""

    gram: Floats  # its upper triangle
    used_columns: int


@dataclass(frozen=True, eq=False)
class RowGramReduction(Reduction[RowGram]):
    """Reduction that sums the Gram matrix of the rows over tiles of columns."""

    preparation: Preparation

    result_type = RowGram

    def reducer(self, panel_map: PanelMap) -> Callable[[Iterable[Tile]], RowGram]:
        scratch, kept = zeros((self.tiles.dense_values(),)), self.preparation.kept_rows
        rows = self.tiles.columns if kept is None else len(kept)
        kernel = new_kernel(panel_map)

        def row_gram(tiles: Iterable[Tile]) -> RowGram:
            gram, used = kernel.resident(accumulator((rows, rows))), 0
            for tile in tiles:
                survey, values = self.preparation.apply(tile, scratch)
                kernel.add_gram(gram, values.T)
                used += survey.used.size
            return RowGram(kernel.collected(gram), used)

        return row_gram

    @staticmethod
    @np.errstate(all="ignore")
    def merge(first: RowGram, second: RowGram) -> RowGram:
        gram = np.add(first.gram, second.gram, out=second.gram)
        return RowGram(gram, first.used_columns + second.used_columns)

    @property
    def footprint(self) -> Footprint:
        multiplying = new_kernel().gram_bytes(self.tiles, mixed=False)
        working = {"tiles": self.preparation.working_bytes(self.tiles) + multiplying}
        return Footprint(8 * self.tiles.columns**2, working, self.preparation.nbytes)

    @property
    def gram_size(self) -> int:
        return self.tiles.columns


@dataclass(frozen=True, eq=False)
class RowSolution:
    """The variances, and the kept eigenvectors of the rows' Gram matrix."""

    spectrum: Floats
    vectors: Floats
    squares: float


@np.errstate(all="ignore")
def solve_rows(
    summed: RowGram, weight: float, dropped: int, options: Options, rows_name: str
) -> RowSolution:
    """Eigendecompose the Gram matrix of the rows, which stays as it is.

    `weight` is the total weight of those rows, and `dropped` counts the incomplete ones left out.
    """
    rows, trace = len(summed.gram), float(summed.gram.trace())
    check_enough_left(rows, dropped, summed.used_columns, options, rows_name)
    if not np.isfinite(trace):
        raise InputError(f"{rows_name}: its squares overflow float64. Rescale the data.")
    unit, degrees = unit_near(summed.gram.diagonal().max()), degrees_of(weight, options, rows_name)
    most = most_components(rows, summed.used_columns, options)
    with single_thread():
        found = leading_eigenpairs(
            lambda: np.divide(summed.gram, unit, out=zeros(summed.gram.shape)), rows, most
        )
    spectrum = found.values * unit / degrees
    counted = rows_that_count(rows, weight, options.ddof)
    known = spectrum[: summed.used_columns]
    floor = rounding_floor(known, len(known), mixed=False)
    kept = count_kept(known, trace / degrees, most, counted, options, floor)
    leading = zeros((kept, rows))
    leading[...] = found.vectors[:kept]
    return RowSolution(spectrum, leading, found.squares)


@dataclass(frozen=True, eq=False)
class Loadings:
    """Aᵀu for some columns, with what a model records of those columns.

    The columns run along the last axis of each array.
    """

    components: Floats
    gaps: Array
    shift: Floats
    remainder: Floats
    squares: Floats

    @classmethod
    def blank(cls, n_components: int, columns: int) -> "Loadings":
        sums = (zeros((columns,)) for _ in range(3))
        return cls(zeros((n_components, columns)), zeros((columns,), np.int64), *sums)

    @classmethod
    def joined(cls, parts: Sequence["Loadings"]) -> "Loadings":
        alike = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*(np.concatenate(arrays, axis=-1) for arrays in alike))

    @staticmethod
    def bytes_of(n_components: int, columns: int) -> int:
        """Return the memory of the components and the four other arrays, all of 8-byte values."""
        return 8 * columns * (n_components + 4)


@dataclass(frozen=True, eq=False)
class LoadingsReduction(Reduction[Loadings]):
    """Reduction that multiplies each tile of columns by the eigenvectors."""

    preparation: Preparation
    n_components: int
    most_columns: int  # in one result
    vectors: Floats | None = None  # not needed for planning

    result_type = Loadings

    def reducer(self, panel_map: PanelMap) -> Callable[[Iterable[Tile]], Loadings]:
        scratch, vectors = zeros((self.tiles.dense_values(),)), self.vectors
        assert vectors is not None

        def of_tile(tile: Tile) -> Loadings:
            survey, values = self.preparation.apply(tile, scratch)
            gaps = (
                survey.gaps
                if self.preparation.kept_rows is None
                else MissingValues(tile.values.T).counts
            )
            sums = survey.shift, survey.remainder, survey.squares
            products = np.zeros((values.shape[1], len(vectors)))
            new_kernel().add_transposed_product(values, vectors.T, products)
            return Loadings(products.T, gaps, *sums)

        return lambda tiles: Loadings.joined([of_tile(tile) for tile in tiles])

    @staticmethod
    def merge(first: Loadings, second: Loadings) -> Loadings:
        return Loadings.joined([first, second])

    @property
    def footprint(self) -> Footprint:
        result = Loadings.bytes_of(self.n_components, self.most_columns)
        working = {"tiles": self.preparation.working_bytes(self.tiles), "components": result}
        vectors = 8 * self.n_components * self.tiles.columns
        return Footprint(result, working, vectors + self.preparation.nbytes)
