"""The inner loop of pass 2: one affine map, which projects rows or restores them.

A map may impute missing values first (`ProbabilisticPCA`). As it goes, it may measure each row's
Hotelling's T² and squared prediction error, or SPE (`Monitor`).
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from streampca.core.arrays import (
    Array,
    Block,
    Floats,
    Tile,
    TileSize,
    carve,
    is_sparse,
    order_of,
    with_values,
    worst_value,
    zeros,
)
from streampca.core.kernels.compiled import new_kernel
from streampca.core.kernels.kernel import (
    Affine,
    Kernel,
    Lengths,
    passing_tile_rows,
    tile_rows,
    tiles,
)
from streampca.core.kernels.libraries import single_thread
from streampca.core.prepare.column_steps import RegressOut
from streampca.core.prepare.row_steps import divide_rows, lengths_of
from streampca.core.prepare.steps import NO_STEPS, Steps
from streampca.core.reductions.reduction import Mask, Means, MissingValues, missing_value_bytes
from streampca.core.reductions.regression import Design
from streampca.errors import BadValueError
from streampca.options.table import FILLING, Missing

MEASURES = ("t2", "spe")

_VALUES_IMPUTED_AT_ONCE = 1 << 19
_LEAST_NOISE = 1e-12  # as a share of λ₁, so that a row with under k values has a solution

# Takes the numbers of some rows, F of shape (rows, k, n), and s of shape (rows, n). The
# conditional covariance of each is Fᵀ F + diag(s²).
Spread = Callable[[Array, Floats, Floats], None]

VALUES = "values"
_ALLOWING_GAPS = ("drop", *FILLING)


@dataclass(frozen=True, eq=False)
class Monitor:
    """What it takes to measure T² and SPE from a projection's shifted rows and scores.

    `to_length` and `to_t2` take each component's squared score to a squared length, and to its part
    of T². Both are zero below the rounding floor, so a step along such a component counts as SPE.
    """

    remainder: Floats  # of each column's mean
    gains: Floats  # that take each centred column to the covariance
    to_length: Floats
    to_t2: Floats
    limits: Mapping[str, float]
    confidence: float
    unmixing: Floats | None = None  # that takes back any rotation of the scores

    def squares(self, scores: Floats) -> Floats:
        """Return the squared scores along the components themselves, with any rotation undone."""
        if self.unmixing is not None:
            scores = new_kernel().times(scores, self.unmixing)
        return scores**2

    def measures(self, squared_lengths: Floats, scores: Floats) -> dict[str, Floats]:
        """Return each row's T² and SPE by name. An SPE that rounding could explain is zero."""
        both = np.column_stack([self.to_t2, self.to_length])
        t2, explained = new_kernel().times(self.squares(scores), both).T
        spe = squared_lengths - explained
        rounding = 4 * len(self.gains) * np.finfo(np.float64).eps * squared_lengths
        return {"t2": t2, "spe": np.where(spe < rounding, 0, spe)}


@dataclass(frozen=True, eq=False)
class ProbabilisticPCA:
    """Probabilistic PCA (Tipping and Bishop, 1999), by which `--missing em` imputes values.

    The prepared rows are normal, with the covariance W Wᵀ + σ² I, and each missing value gets its
    mean given the rest of its row. The model spans all n columns. One with a gain of zero is
    ignored, and gets its own mean.
    """

    mean: Floats
    gains: Floats  # that take the centred columns to the units of `loadings`
    loadings: Floats  # W, of shape (n, k)
    noise: float  # σ²

    @classmethod
    def of(
        cls, mean: Floats, gains: Floats, vectors: Floats, variances: Floats, total: float
    ) -> "ProbabilisticPCA":
        """Return the likeliest model for these leading eigenpairs and this total variance."""
        left = np.count_nonzero(gains) - len(variances)
        noise = max(
            (total - variances.sum()) / left if left > 0 else 0, _LEAST_NOISE * variances[0]
        )
        loadings = vectors * np.sqrt(np.maximum(variances - noise, 0)) * (gains > 0)[:, None]
        return cls(mean, gains, loadings, float(noise) or 1.0)

    def distance_to(self, other: "ProbabilisticPCA") -> float:
        """Return the spectral norm of the difference in W Wᵀ, as a share of our λ₁."""
        both = np.linalg.qr(np.hstack([self.loadings, other.loadings]), mode="r")
        ours, theirs = (part @ part.T for part in np.hsplit(both, 2))
        return float(np.linalg.norm(ours - theirs, 2) / (np.linalg.norm(ours, 2) + self.noise))

    def filled(self, block: Block, spread: Spread | None = None) -> Block:
        """Return a float64 copy of `block` with its missing values imputed.

        `spread` is told their conditional covariance.
        """
        sparse = is_sparse(block)
        copy = with_values(block, block.data.copy()) if sparse else block.astype(np.float64)
        for cut in tiles(0, block.shape[0], _rows_at_once(*self.loadings.shape)):
            stored = (
                copy.data[copy.indptr[cut.start] : copy.indptr[cut.stop]] if sparse else copy[cut]
            )
            if (found := np.isnan(stored)).any():
                rows = copy[cut].toarray() if sparse else stored
                gaps = np.isnan(rows)
                stored[found] = self._expected(rows, gaps, cut.start, spread)[gaps]
        return copy

    @np.errstate(all="ignore")
    def _expected(self, rows: Floats, gaps: Array, first: int, spread: Spread | None) -> Floats:
        """Return every value's conditional mean, in rows that lack a value with a gain."""
        loadings, expected = self.loadings, np.tile(self.mean, (len(rows), 1))
        incomplete = np.flatnonzero(gaps[:, self.gains > 0].any(axis=1))
        gaps, units = (
            gaps[incomplete],
            np.divide(1, self.gains, out=0 * self.gains, where=self.gains > 0),
        )
        # An infinity must stay the only fault of its row, for the error to name it.
        scaled = np.nan_to_num((rows[incomplete] - self.mean) * self.gains, posinf=0, neginf=0)
        precision = (loadings.T * ~gaps[:, None]) @ loadings + self.noise * np.eye(
            loadings.shape[1]
        )
        root = np.linalg.inv(np.linalg.cholesky(precision))  # rootᵀ root is the inverse of that
        factors = root.transpose(0, 2, 1) @ (root @ (loadings.T @ scaled[..., None]))
        expected[incomplete] += (loadings @ factors)[..., 0] * units
        if spread and incomplete.size:
            sizes = gaps * (np.sqrt(self.noise) * units)
            spread(first + incomplete, root @ loadings.T * sizes[:, None], sizes)
        return expected


def imputing_bytes(columns: int, count: int) -> int:
    """Return the memory that `ProbabilisticPCA.filled` takes, besides its copy."""
    return 8 * _rows_at_once(columns, count) * (columns * (3 * count + 8) + 4 * count**2)


def _rows_at_once(columns: int, count: int) -> int:
    return max(_VALUES_IMPUTED_AT_ONCE // (columns * (count + 2)), 1)


@dataclass(frozen=True)
class Shifted:
    """A tile less a shift. Where it is sparse, `pending` is still to come off each row."""

    kernel: Kernel
    dense: Floats
    dense_columns: Array | slice
    sparse: Block | None = None
    pending: Floats | None = None

    def times(self, matrix: Floats, out: Floats) -> Floats:
        """Write the product of the shifted rows and `matrix` to `out`, and return that."""
        self.kernel.multiply(self.dense, matrix[self.dense_columns], out)
        if self.sparse is not None and self.pending is not None:
            self.kernel.add_sparse_product(self.sparse, matrix, out)
            out -= self.kernel.times(self.pending, matrix)
        return out

    def squared_lengths(self, remainder: Floats, gains: Floats) -> Floats:
        """Return the squared length of each (row − remainder) · gains. It overwrites `dense`."""
        dense = self.dense
        dense -= remainder[self.dense_columns]
        dense *= gains[self.dense_columns]
        squares = self.kernel.squared_lengths(dense)
        if self.sparse is not None and self.pending is not None:
            offsets, columns = (self.pending + remainder) * gains, self.sparse.indices
            offsets[self.dense_columns] = 0
            values = self.sparse.data * gains[columns]
            values *= values - 2 * offsets[columns]
            stored = self.kernel.times(with_values(self.sparse, values), np.ones(len(gains)))
            squares += stored + self.kernel.times(offsets, offsets)
        return squares

    def add_transposed_times(self, matrix: Floats, total: Floats) -> None:
        """Add the product of the transposed rows and `matrix` to `total`, in place."""
        if self.sparse is None or self.pending is None:
            self.kernel.add_transposed_product(self.dense, matrix, total)
            return
        of_dense = np.zeros((self.dense.shape[1], matrix.shape[1]))
        self.kernel.add_transposed_product(self.dense, matrix, of_dense)
        total[self.dense_columns] += of_dense
        self.kernel.add_transposed_product(self.sparse, matrix, total)
        sums = self.kernel.sum_columns(matrix)
        self.kernel.add_transposed_product(self.pending[None], -sums[None], total)


@dataclass(frozen=True)
class Mapped:
    """A tile after an affine map. `imputed` counts the missing values that were filled."""

    shifted: Shifted
    result: Floats
    dropped: Mask | None  # rows whose result means nothing
    imputed: int


@dataclass(frozen=True, eq=False, kw_only=True)
class AffineMap:
    """The map (rows − shift) @ matrix + bias in float64, with `ignored` columns as zero.

    The shift is not folded into the bias, because at a large offset that would cancel.
    """

    shift: Floats
    matrix: Floats
    bias: Floats
    ignored: Mask
    missing: Missing = "error"
    means: Means | None = None  # for missing values
    filler: ProbabilisticPCA | None = None  # for missing values, instead of those
    by_terms: tuple[Design, Floats] | None = None  # what each term of a design adds to the result
    then_undo: Steps = NO_STEPS
    monitor: Monitor | None = None
    unit_length: bool = False  # whether each row of results is scaled to length 1, once measured

    def record(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        """Return the structured type of one row's results, whose values are of `dtype`."""
        return record_type(len(self.bias), dtype, self.monitor is not None)

    def after(self, step: RegressOut) -> "AffineMap":
        """Return the map for rows that have not been through `step`, which so can stay sparse."""
        kernel = new_kernel()
        with single_thread():
            bias = self.bias - kernel.times(self.shift + step.remainder, self.matrix)
            by_terms = step.design, -kernel.times(step.coefficients, self.matrix)
        return replace(self, shift=step.shift, bias=bias, by_terms=by_terms, means=None)

    def new_scratch(self, size: TileSize) -> Floats:
        return zeros((size.part.dense_values() + size.part.rows * len(self.bias),))

    @np.errstate(all="ignore")  # the results are checked instead
    def map(self, tile: Block, scratch: Floats) -> Mapped:
        """Map the rows of `tile`. The result and the shifted rows lie in `scratch`."""
        dropped, imputed = None, 0
        if self.missing in _ALLOWING_GAPS:
            gaps, fill = MissingValues(tile), self.means.shift if self.means else self.shift
            if found := int(gaps.counts[~self.ignored].sum()):
                tile = self.filler.filled(tile) if self.filler else gaps.filled(fill)
                dropped = gaps.rows_with_any(self.ignored) if self.missing == "drop" else None
                imputed = found if self.missing in FILLING else 0
        result = carve(scratch, (tile.shape[0], len(self.bias)), np.float64)
        shifted = self._shifted(tile, scratch[result.size :])
        if imputed and self.means and not self.filler:
            columns = None if isinstance(shifted.dense_columns, slice) else shifted.dense_columns
            gaps.refine(self.means.remainder, shifted.dense, columns)
        if not np.isfinite(shifted.times(self.matrix, result)).all():
            raise worst_value(tile, self.ignored, "drop, mean or em")
        result += self.bias
        return Mapped(shifted, result, dropped, imputed)

    @np.errstate(all="ignore")
    def apply_to_tile(self, tile: Tile, out: Array, size: TileSize, scratch: Floats) -> int:
        """Map `tile` into `out`, and return the number of values imputed.

        `out` has a `record` for every row that was read, and gets NaN for those that were left out.
        """
        records, imputed = out if tile.kept is None else np.empty(len(tile.kept), out.dtype), 0
        if len(records) and not self._apply_at_once(tile.values, records, scratch):
            for cut in tiles(0, len(records), size.part.rows):
                part = tile.part(cut)
                try:
                    imputed += self._apply_step_by_step(part, records[cut], scratch)
                except BadValueError as error:
                    raise part.placed(error) from None
        if tile.kept is not None:
            out[...] = np.nan
            out[tile.kept] = records
        return imputed

    def _apply_step_by_step(self, tile: Tile, records: Array, scratch: Floats) -> int:
        """Fill a record for each row of `tile`, and count the values imputed."""
        block, out = tile.values, records[VALUES]
        mapped = self.map(block, scratch)
        if self.by_terms:
            design, products = self.by_terms
            new_kernel().add_sparse_product(design.matrix(tile.row_info), products, mapped.result)
        self.then_undo.undo(mapped.result, tile.row_info)
        if monitor := self.monitor:
            squared_lengths = mapped.shifted.squared_lengths(monitor.remainder, monitor.gains)
            for name, values in monitor.measures(squared_lengths, mapped.result).items():
                records[name] = values
        out[...] = self.normalized(mapped.result)
        if mapped.dropped is not None:
            records[mapped.dropped] = np.nan
        if np.isinf(out).any():
            row, column = map(int, np.argwhere(np.isinf(out))[0])
            values = block[row : row + 1].toarray()[0] if is_sparse(block) else block[row]
            raise BadValueError(
                row,
                int(np.nanargmax(np.abs((values - self.shift) * self.matrix[:, column]))),
                f"leads to a result of {mapped.result[row, column]:.3g}, which {out.dtype} cannot "
                "hold. Choose a wider --dtype.",
            )
        return mapped.imputed

    def _apply_at_once(self, values: Block, records: Array, scratch: Floats) -> bool:
        """Try to fill `records` in one walk. Return False if the rows need care."""
        monitor, out = self.monitor, records[VALUES]
        if kernels_write(records.dtype, self.unit_length):
            return self.map_at_once(values, out)
        results, squares = carve(scratch, out.shape, np.float64), np.zeros(len(out))
        if not self.map_at_once(values, results, squares):
            return False
        for name, measured in monitor.measures(squares, results).items() if monitor else ():
            records[name] = measured
        out[...] = self.normalized(results)
        return not np.isinf(out).any()

    def map_at_once(self, values: Block, out: Array, squares: Floats | None = None) -> bool:
        """Try to map the rows into `out` in one walk. Return False if they need care.

        If the map has a monitor, the rows' squared lengths are added to any `squares`.
        """
        if self.plain is None or is_sparse(values):
            return False
        lengths = None
        if self.monitor and squares is not None:
            lengths = Lengths(squares, self.monitor.remainder, self.monitor.gains)
        return new_kernel().map_at_once(values, self.plain, out, lengths)

    def normalized(self, results: Floats) -> Floats:
        """Scale the rows of `results` in place, if the map does that. Zeros stay as they are."""
        if self.unit_length:
            divide_rows(results, lengths_of(results))
        return results

    @cached_property
    def plain(self) -> Affine | None:
        """The map as a kernel applies it to complete rows, or None if there is more to it."""
        if self.then_undo or self.by_terms or not np.isfinite(self.bias).all():
            return None
        ignored = self.ignored if self._ignored_columns.size else None
        return Affine(self.matrix, self.shift, self.bias, ignored)

    @cached_property
    def _ignored_columns(self) -> Array:
        return np.flatnonzero(self.ignored)

    def _shifted(self, tile: Block, scratch: Floats) -> Shifted:
        kernel = new_kernel()
        if not is_sparse(tile):
            dense = carve(scratch, tile.shape, np.float64, order_of(tile))
            np.subtract(tile, self.shift, out=dense, dtype=np.float64)
            if self._ignored_columns.size:
                np.copyto(dense, 0, where=self.ignored)
            return Shifted(kernel, dense, slice(None))
        if self._ignored_columns.size:
            tile = with_values(tile, np.where(self.ignored[tile.indices], 0, tile.data))
        split = kernel.split(tile, scratch, 0.5)
        np.subtract(split.dense, self.shift[split.dense_columns], out=split.dense)
        pending = self.shift.copy()
        pending[split.dense_columns] = 0
        return Shifted(kernel, split.dense, split.dense_columns, split.sparse, pending)


def record_type(columns: int, dtype: np.dtype[Any], monitored: bool) -> np.dtype[Any]:
    """Return the structured type of one row's results: its values, then any T² and SPE."""
    measures = [(name, "<f8") for name in MEASURES] if monitored else []
    return np.dtype([(VALUES, dtype, (columns,)), *measures])


def kernels_write(record: np.dtype[Any], unit_length: bool) -> bool:
    """Tell whether a kernel can write such records itself, and so needs no scratch for them."""
    is_plain = record.names == (VALUES,) and not unit_length
    return is_plain and record[VALUES].base in (np.float32, np.float64)


def map_tile_rows(columns_in: int, columns_out: int, sparse: bool) -> int:
    """Return the rows of a tile in a mapping pass. `sparse` says that all of the input is."""
    columns = max(columns_out, 1) if sparse else max(columns_in, columns_out)
    return min(passing_tile_rows(columns), tile_rows(2 * columns))  # for its rows in and out


def map_working_bytes(tiles: TileSize, columns_out: int, missing: Missing) -> int:
    """Return the memory of one worker's scratch, and of what mapping a tile allocates.

    Each result takes 10 bytes: a float64, and the masks that check it. A sparse tile adds its
    split, a copy of its values, its own product, and the rows of the matrix for its dense columns.
    """
    gaps = missing_value_bytes(tiles) if missing in _ALLOWING_GAPS else 0
    gaps += imputing_bytes(tiles.columns, columns_out) if missing == "em" else 0
    scratch = 8 * tiles.dense_values() + 10 * tiles.rows * columns_out
    if tiles.sparse_values is None:
        return scratch + gaps
    dense_columns = min(tiles.columns, tiles.sparse_values, 4 * tiles.dense_values() // tiles.rows)
    products = 8 * columns_out * (tiles.rows + dense_columns)
    return scratch + gaps + tiles.split_bytes + 8 * tiles.sparse_values + products


def monitor_working_bytes(tiles: TileSize, columns_out: int) -> int:
    """Return the memory that measuring T² and SPE adds to mapping a tile.

    It allows two float64 for each score, eight for each row, three for each stored value of a
    sparse tile, and six for each column.
    """
    for_rows = 8 * tiles.rows * (2 * columns_out + 8)
    return for_rows + 24 * (tiles.sparse_values or 0) + 48 * tiles.columns
