"""Steps that learn from all the rows. They run in the order of their definitions."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, Self

import numpy as np

from streampca import wording
from streampca.core.arrays import (
    Array,
    Block,
    Floats,
    Tile,
    TileSize,
    as_dense,
    is_sparse,
    with_columns,
)
from streampca.core.kernels.compiled import new_kernel
from streampca.core.kernels.kernel import tiles
from streampca.core.needs import (
    ADJUSTING,
    FREQUENCIES,
    KEPT_ROWS,
    RAW_COUNTS,
    SEPARATE_BATCHES,
    SETTLED_LATER,
    STANDARD_UNITS,
)
from streampca.core.prepare.row_steps import divide_rows, row_sums, stored_values, totals_of
from streampca.core.prepare.steps import (
    ColumnStatistics,
    ColumnStep,
    Steps,
    Undoing,
    are_constant,
    degrees_of,
    scale_of,
)
from streampca.core.reductions.moments import MomentsReduction, two_product, two_sum
from streampca.core.reductions.reduction import Means, Reduction
from streampca.core.reductions.regression import (
    RESIDUALS_AT_ONCE,
    Design,
    JointMoments,
    JointReduction,
    NormalEquations,
    RegressionReduction,
    least_squares,
)
from streampca.options.table import FILLING, Missing, Options
from streampca.stored import REGRESSION_PASS, StoredAs

OVERDISPERSION = 100  # θ, of the negative binomial

_CACHED_VALUES = 1 << 15


@dataclass(frozen=True, eq=False)
class Poisson(ColumnStep):
    """Division of counts by the roots of their row's and their column's totals.

    It is the scaling of Keenan and Kotula (2004), as HyperSpy applies it.
    """

    totals: Floats

    option, choice, stored_name = "normalize", "poisson", "poisson"
    keeps_sparse = for_counts = precedes_ranking = True
    undoing = Undoing.EXACT
    needs = (RAW_COUNTS,)

    @classmethod
    def learn(cls, found: ColumnStatistics, options: Options) -> Self:
        return cls(found.means.shift * found.weight)

    def apply(self, block: Block, row_info: Array | None, absent: Array | None) -> Block:
        divide_rows(block, np.sqrt(totals_of(block, "--normalize poisson")))
        roots, values = (
            np.where(self.totals > 0, np.sqrt(self.totals), np.inf),
            stored_values(block),
        )
        values /= roots[block.indices] if is_sparse(block) else roots
        return block

    def undo(self, values: Floats, row_info: Array | None) -> None:
        values *= np.sqrt(self.totals)
        values *= row_sums(values, values)[:, None]  # which is the root of the row's total

    def describe(self, recorded: Mapping[str, Any]) -> str:
        return "Poisson scaling"


@dataclass(frozen=True, eq=False)
class Pearson(ColumnStep):
    """Analytic Pearson residuals of counts (Lause et al., 2021)."""

    shares: Annotated[Floats, StoredAs("shares")]  # of each column in all the counts
    limit: Annotated[float, StoredAs("limit")]  # on the residuals: the root of the number of rows

    option, choice, stored_name = "normalize", "pearson", "pearson"
    for_counts = precedes_ranking = True
    dense_bytes = 17
    needs = (RAW_COUNTS,)
    precludes: ClassVar = {SEPARATE_BATCHES: "learns from all the rows at once"}

    @classmethod
    def learn(cls, found: ColumnStatistics, options: Options) -> Self:
        means = found.means.shift
        return cls(means / (math.fsum(means) or 1), math.sqrt(found.weight))

    def apply(self, block: Block, row_info: Array | None, absent: Array | None) -> Block:
        expected = np.multiply.outer(totals_of(block, "--normalize pearson"), self.shares)
        block -= expected
        expected *= expected / OVERDISPERSION + 1
        expected[expected == 0] = np.inf
        block /= np.sqrt(expected, out=expected)
        return np.clip(block, -self.limit, self.limit, out=block)

    def describe(self, recorded: Mapping[str, Any]) -> str:
        return "Pearson residuals"


@dataclass(frozen=True, eq=False)
class CenterBy(ColumnStep):
    """Subtraction of each group's own column means, to give anomalies."""

    groups: Annotated[tuple[str, ...], StoredAs("groups")]
    # The means are (groups, columns), in two terms, and NaN where a group had no value.
    shifts: Annotated[Floats, StoredAs("shifts")]
    remainders: Annotated[Floats, StoredAs("remainders")]
    calendar: Annotated[str, StoredAs("calendar")] = ""  # where the groups depend on it

    option, stored_name = "center_by", "centring"
    undoing, dense_bytes = Undoing.EXACT, 8
    needs_labels = keeps_units = True
    provides = (ADJUSTING,)
    precludes: ClassVar = {FREQUENCIES: "would take that off first"}

    @classmethod
    def learn(cls, found: ColumnStatistics, options: Options) -> Self:
        return cls(found.groups, found.shifts, found.remainders, found.calendar)

    def apply(self, block: Block, row_info: Array | None, absent: Array | None) -> Block:
        assert row_info is not None
        for rows in tiles(0, len(block), max(_CACHED_VALUES // block.shape[1], 1)):
            groups, part = row_info["group"][rows].astype(np.intp), block[rows]
            part -= self.shifts.take(groups, axis=0)
            part -= self.remainders.take(groups, axis=0)
        return block

    def undo(self, values: Floats, row_info: Array | None) -> None:
        assert row_info is not None
        values += self.remainders[row_info["group"]]
        values += self.shifts[row_info["group"]]

    def statistics_after(self, found: ColumnStatistics) -> ColumnStatistics:
        zeros = np.broadcast_to(0.0, found.shifts.shape)
        means = Means(*np.zeros((2, len(found.squares))))
        return replace(found, shifts=zeros, remainders=zeros, means=means, taken_off=self.taken_off)

    @property
    def taken_off(self) -> Floats:
        highest, lowest = np.fmax.reduce(self.shifts), np.fmin.reduce(self.shifts)
        return np.nan_to_num(np.maximum(highest, -lowest))  # type: ignore[no-any-return]

    def describe(self, recorded: Mapping[str, Any]) -> str:
        return f"the means of {wording.count(len(self.groups), 'group')} subtracted"


@dataclass(frozen=True, eq=False)
class RegressOut(ColumnStep):
    """Subtraction of each column's least-squares fit on some row labels and a constant."""

    design_text: Annotated[str, StoredAs("design")]
    coefficients: Annotated[Floats, StoredAs("coefficients")]  # (terms, columns)
    shift: Annotated[Floats, StoredAs("shift")]  # the constant, in two terms
    remainder: Annotated[Floats, StoredAs("remainder")]
    reach: Annotated[Floats, StoredAs("reach")]  # the size of the terms' parts in a typical value

    option, stored_name = "regress_out", "regression"
    undoing, dense_bytes = Undoing.EXACT, 8
    needs_labels = keeps_units = True
    pass_name = REGRESSION_PASS
    provides, precludes = CenterBy.provides, CenterBy.precludes

    @classmethod
    def reduction(
        cls, size: TileSize, design: Design | None, missing: Missing, groups: int
    ) -> Reduction[Any]:
        assert design is not None
        return RegressionReduction(size, design, missing, groups)

    @classmethod
    def learn(cls, found: NormalEquations, options: Options) -> Self:
        if found.by_group.size:
            fit, shift = found.fit_within_groups(), np.zeros_like(found.shift)
            slopes = fit.coefficients
            constant = -(_means_of_terms(found) * slopes).sum(axis=0)
        else:
            fit, shift = least_squares(found.products, found.cross), found.shift
            constant, slopes = fit.coefficients[0], fit.coefficients[1:]
        if options.baseline:  # a column with no value there has no fit to take off elsewhere
            shift = np.where(found.all_missing, np.nan, shift)
        return cls(found.design_text, slopes, shift, constant, fit.reach / math.sqrt(found.weight))

    def earlier_steps(self, steps: Steps, found: NormalEquations) -> Steps:
        """Take from each group's means the part that the covariates explain."""
        if not (centring := steps.get(CenterBy)):
            return steps
        rest, means = centring.remainders.copy(), found.group_means()
        for at, overall in enumerate(_means_of_terms(found)):
            rest -= (means[:, at + 1] - overall) * self.coefficients[at]
        shifts, remainders = two_sum(centring.shifts, rest)
        return steps.plus(replace(centring, shifts=shifts, remainders=np.nan_to_num(remainders)))

    @classmethod
    def can_defer(cls, options: Options) -> bool:
        """Tell whether no option needs the residuals themselves, rather than their moments."""
        is_exact = options.solver == "exact" and options.precision == "float64"
        needs_rows = options.refine or options.missing in FILLING or CenterBy.is_wanted(options)
        return is_exact and not (needs_rows or options.baseline)

    @classmethod
    def with_moments(cls, plain: MomentsReduction, design: Design | None) -> Reduction[Any]:
        assert design is not None
        return JointReduction(plain.tiles, plain, design)

    @classmethod
    def of_moments(cls, moments: JointMoments) -> Self:
        """Return the step whose residuals have the moments `to_solve(moments)`."""
        terms, fit = moments.terms, moments.fit
        design = moments.design.about(terms.shift)
        means = terms.remainder + np.where(design.are_categories, terms.shift, 0)
        remainder = moments.remainder - (means[:, None] * fit.coefficients).sum(axis=0)
        reach = fit.reach / math.sqrt(moments.weight or 1)
        return cls(design.text, fit.coefficients, moments.shift, remainder, reach)

    def corrected_by(self, residuals: JointMoments) -> Self:
        """Return the step with the fit of what it leaves added to it."""
        rest = self.of_moments(residuals)
        remainder = self.remainder + rest.shift + rest.remainder
        return replace(
            self, coefficients=self.coefficients + rest.coefficients, remainder=remainder
        )

    @classmethod
    def stand_in(cls, design: Design | None, columns: int) -> Self:
        assert design is not None
        table, vector = np.broadcast_to(0.0, (len(design.terms), columns)), np.zeros(columns)
        return cls(design.text, table, vector, vector, vector)

    @cached_property
    def design(self) -> Design:
        return Design.parsed(self.design_text)

    def apply(self, block: Block, row_info: Array | None, absent: Array | None) -> Block:
        block -= self.shift
        block -= self._fit_beyond_shift(row_info)
        return block

    @np.errstate(all="ignore")  # what is not finite is refused where it is summed
    def write_residuals(self, tile: Tile, out: Floats) -> None:
        """Write what `apply` gives, but carry the rounding errors, so that no digit is lost."""
        assert tile.row_info is not None
        shape = len(out), len(self.design.covariates)
        terms, roundings = self.design.matrix(tile.row_info), self.design.roundings(tile.row_info)
        values, places = terms.data.reshape(shape), terms.indices.reshape(shape)
        for rows in tiles(0, len(out), max(RESIDUALS_AT_ONCE // out.shape[1], 1)):
            left, lost = two_sum(as_dense(tile.values[rows]).astype(np.float64), -self.shift)
            for at in range(shape[1]):
                slopes = self.coefficients[places[rows, at]]
                part, of_product = two_product(values[rows, at, None], slopes)
                left, of_sum = two_sum(left, -part)
                lost += of_sum - of_product - roundings[rows, at, None] * slopes
            out[rows] = (left - self.remainder) + lost

    def undo(self, values: Floats, row_info: Array | None) -> None:
        values += self._fit_beyond_shift(row_info)
        values += self.shift

    def rearranged(self, move: Callable[[Floats], Floats]) -> Self:
        return super().rearranged(lambda table: np.ascontiguousarray(move(table)))

    @property
    def taken_off(self) -> Floats:
        return np.abs(self.shift) + self.reach

    def describe(self, recorded: Mapping[str, Any]) -> str:
        return f"{' and '.join(map(str, self.design.covariates))} regressed out"

    def _fit_beyond_shift(self, row_info: Array | None) -> Floats:
        fit = new_kernel().times(self.design.matrix(row_info), self.coefficients)
        fit += self.remainder
        return fit


def _means_of_terms(found: NormalEquations) -> Floats:
    sums = found.products[0]
    return sums[1:] / np.where(sums[0] > 0, sums[0], 1)  # type: ignore[no-any-return]


@dataclass(frozen=True, eq=False)
class Clip(ColumnStep):
    """Limiting of each value to some standard deviations from its column's mean.

    The limits are in the columns' own units, so that zeros between them can stay unstored.
    """

    low: Annotated[Floats, StoredAs("low")]
    high: Annotated[Floats, StoredAs("high")]
    # The columns are still divided by the spread that they had before, as in scanpy.
    scale: Annotated[Floats, StoredAs("scale")]

    option, stored_name = "clip", "clipping"
    keeps_sparse, keeps_units, undoing = True, True, Undoing.SKIPPED
    dense_bytes, sparse_bytes = 0, 24  # a sparse tile is built again
    needs = (STANDARD_UNITS,)

    @classmethod
    def learn(cls, found: ColumnStatistics, options: Options) -> Self:
        assert options.clip is not None
        squares, means = found.squares, found.means.shift
        if not options.center:
            squares, means = squares + found.weight * means**2, np.zeros(len(means))
        degrees = degrees_of(found.weight, options, found.rows_name)
        constant = are_constant(squares, found.weight, np.abs(means) + found.taken_off)
        scale = scale_of(squares, degrees, constant, options)
        return cls(means - options.clip * scale, means + options.clip * scale, scale)

    def apply(self, block: Block, row_info: Array | None, absent: Array | None) -> Block:
        if not is_sparse(block):
            finite = ~infinite if (infinite := np.isinf(block)).any() else True  # a mask is slow
            np.maximum(block, self.low, out=block, where=finite)
            return np.minimum(block, self.high, out=block, where=finite)
        data, columns = block.data, block.indices
        np.clip(data, self.low[columns], self.high[columns], out=data, where=~np.isinf(data))
        if not (moved := self._columns_whose_zeros_move).size:
            return block
        dense = block[:, moved].toarray()
        np.clip(dense, self.low[moved], self.high[moved], out=dense, where=dense == 0)
        return with_columns(block, moved, dense)

    @property
    def fixed_scale(self) -> Floats:
        return self.scale

    def values_added(self, rows: int) -> int:
        return rows * len(self._columns_whose_zeros_move)

    def describe(self, recorded: Mapping[str, Any]) -> str:
        return f"clipped at {recorded.get(self.option, 0):g}"

    @property
    def _columns_whose_zeros_move(self) -> Array:
        return np.flatnonzero((self.low > 0) | (self.high < 0))


@dataclass(frozen=True, eq=False)
class FillAbsent(ColumnStep):
    """Imputation of the means in columns that an input lacks, which are read as zeros.

    It follows the inputs rather than the model, and changes no value that is there. So it is no
    part of a model's id.
    """

    means: Floats

    option, choice, stored_name = "absent_columns", "mean", "fill"
    keeps_sparse, keeps_units, undoing = True, True, Undoing.SKIPPED
    dense_bytes, sparse_bytes = 0, 24  # a sparse tile is built again
    changes_values = False
    precludes: ClassVar = {KEPT_ROWS: SETTLED_LATER}

    @classmethod
    def learn(cls, found: ColumnStatistics, options: Options) -> Self:
        return cls(found.means.shift)

    def apply(self, block: Block, row_info: Array | None, absent: Array | None) -> Block:
        if absent is None:
            return block
        if is_sparse(block):
            return with_columns(block, absent, self.means[absent])
        block[:, absent] = self.means[absent]
        return block

    def statistics_after(self, found: ColumnStatistics) -> ColumnStatistics:
        return found

    def describe(self, recorded: Mapping[str, Any]) -> str:
        return "absent columns filled with their means"
