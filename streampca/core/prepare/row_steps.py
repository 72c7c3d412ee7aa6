"""Steps that change each row by itself. They run in the order of their definitions.

The functions below them measure and scale the rows of a block, whether it is dense or sparse.
A missing value stays missing, and adds nothing to its row's total or length. A row of zeros stays
zeros.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from streampca.core.arrays import (
    Array,
    Block,
    Floats,
    for_each_value,
    is_sparse,
    rows_of,
    with_values,
)
from streampca.core.kernels.compiled import new_kernel
from streampca.core.prepare.steps import OwnPass, RowStep, Undoing, are_constant
from streampca.core.reductions.survey import Histogram, TotalsReduction
from streampca.errors import BadValueError, InputError
from streampca.options.table import Options
from streampca.stored import TOTALS_PASS

# Outside this range, a sum of squares may have overflowed or underflowed.
_SHORTEST, _LONGEST = 1e-140, 1e140
_NO_LENGTH = "so float64 cannot give its row's length. Rescale it."


@dataclass(frozen=True)
class NormalizeTotal(RowStep):
    """Scaling of each row to one sum, as by scanpy's `normalize_total`."""

    total: float

    option, stored_name = "normalize_total", "total"
    keeps_sparse = for_counts = True

    @classmethod
    def from_option(cls, value: Any) -> Self:
        return cls(1.0 if value == "median" else value)  # any total serves until that is learnt

    @classmethod
    def own_pass(cls, options: Options) -> OwnPass | None:
        if options.normalize_total != "median":
            return None
        purpose = "to find the median total"
        return OwnPass(TOTALS_PASS, "Totals", purpose, TotalsReduction, cls._learn_median)

    @classmethod
    def _learn_median(
        cls, tally: TotalsReduction, run: Callable[[Any, int | None], Histogram], rows_name: str
    ) -> Self:
        """Narrow the range that holds the median until its totals can be told apart."""
        number = None
        while (histogram := run(tally, number)).bins.size:
            low, high = histogram.middle()
            if not histogram.bits_dropped:
                return cls((low + high) / 2)
            tally, number = replace(tally, between=(low, high)), (number or 1) + 1
        raise InputError(f"{rows_name} holds only zeros, so it has no median total. Check it.")

    def measure(self, block: Block) -> Floats:
        return totals_of(block, self.spelt())

    def apply(self, block: Block, measures: Floats) -> None:
        divide_rows(block, measures / self.total)

    def describe(self, recorded: Mapping[str, Any]) -> str:
        median = ", the median" if recorded.get(self.option) == "median" else ""
        return f"rows scaled to a total of {self.total:.10g}{median}"


@dataclass(frozen=True)
class Log1p(RowStep):
    """Replacement of each value x by log(1 + x)."""

    option = stored_name = "log1p"
    keeps_sparse = for_counts = True
    undoing, dense_bytes = Undoing.EXACT, 0

    def apply(self, block: Block, measures: None = None) -> None:
        values = stored_values(block)
        if np.fmin.reduce(values, axis=None, initial=0) <= -1:
            cause = "and --log1p needs values above -1. Give the raw counts."
            raise first_bad(block, values <= -1, cause)
        np.log1p(values, out=values)

    def undo(self, values: Floats, row_info: Array | None) -> None:
        np.expm1(values, out=values)

    def describe(self, recorded: Mapping[str, Any]) -> str:
        return "log(1 + x)"


@dataclass(frozen=True)
class StandardNormalVariate(RowStep):
    """Scaling of each row to mean 0 and standard deviation 1 (Barnes et al., 1989)."""

    option, choice, stored_name = "normalize", "snv", "snv"
    dense_bytes = 26

    def measure(self, block: Block) -> Floats:
        """Return each row's mean in two terms, and its spread, which is infinite if it is flat."""
        shifts, remainders, squares = new_kernel().measure_rows(block)
        lengths, counts = np.sqrt(squares), np.full(len(block), block.shape[1])
        # Each row goes the same way in any tile, so that its bits do not depend on its neighbours.
        odd = np.flatnonzero(~((lengths >= _SHORTEST) & (lengths <= _LONGEST)))
        if odd.size:
            try:
                shifts[odd], remainders[odd], lengths[odd], counts[odd] = _of_present(block[odd])
            except BadValueError as error:
                raise error.among(odd) from None
        spreads = lengths / np.sqrt(np.maximum(counts - 1, 1))
        spreads[are_constant(lengths**2, block.shape[1], shifts)] = np.inf
        return np.stack([shifts, remainders, spreads])

    def apply(self, block: Block, measures: Floats) -> None:
        new_kernel().rescale_rows(block, measures[2], measures[:2])

    def describe(self, recorded: Mapping[str, Any]) -> str:
        return "standard normal variate"


@dataclass(frozen=True)
class NormalizeL2(RowStep):
    """Scaling of each row to length 1."""

    option, stored_name = "normalize_l2", "unit_length"
    keeps_sparse = True

    def measure(self, block: Block) -> Floats:
        return lengths_of(block)

    def apply(self, block: Block, measures: Floats) -> None:
        divide_rows(block, measures)

    def describe(self, recorded: Mapping[str, Any]) -> str:
        return "rows scaled to length 1"


def _of_present(rows: Floats) -> tuple[Floats, Floats, Floats, Array]:
    """Return each row's mean in two terms, its length about that, and its count of values.

    It passes over NaN, and refuses what is out of range.
    """
    if np.isinf(rows).any():
        raise first_bad(rows, np.isinf(rows), "so its row has no mean. Replace it.")
    counts = np.maximum(rows.shape[1] - np.isnan(rows).sum(axis=1), 1)
    shifts = row_sums(rows, rows) / counts
    centred = rows - shifts[:, None]
    remainders = row_sums(centred, centred) / counts
    if (overflowed := ~np.isfinite(shifts + remainders)).any():
        raise _largest_in(rows, overflowed, "so float64 cannot give its row's mean. Rescale it.")
    centred -= remainders[:, None]
    try:
        return shifts, remainders, lengths_of(centred), counts
    except BadValueError as error:  # which quotes a centred value
        raise _largest_in(rows, np.arange(len(rows)) == error.row, _NO_LENGTH) from None


def stored_values(block: Block) -> Floats:
    """Return a dense block itself, or the values that a sparse one stores, to change in place."""
    return block.data if is_sparse(block) else block  # type: ignore[no-any-return]


def totals_of(block: Block, asker: str) -> Floats:
    """Return each row's total, and refuse values that are no counts for the option `asker`."""
    values = stored_values(block)
    if np.fmin.reduce(values, axis=None, initial=0) < 0:
        raise first_bad(block, values < 0, f"and {asker} is for counts. Give the raw counts.")
    totals = row_sums(block, values)
    if np.isinf(totals).any():
        raise _largest_in(block, np.isinf(totals), "so its row has no total. Replace it.")
    return totals


def lengths_of(block: Block) -> Floats:
    if is_sparse(block):
        lengths = np.sqrt(row_sums(block, block.data**2))
    else:
        lengths = np.sqrt(new_kernel().squared_lengths(block))
        incomplete = np.isnan(lengths)
        lengths[incomplete] = np.sqrt(_squares_of_present(block[incomplete]))
    extreme = (lengths < _SHORTEST) | (lengths > _LONGEST)
    if extreme.any():
        suspects = block[extreme]
        np.abs(stored_values(suspects), out=stored_values(suspects))
        extreme[extreme] = row_sums(suspects, stored_values(suspects)) > 0
    if extreme.any():
        raise _largest_in(block, extreme, _NO_LENGTH)
    return lengths


def divide_rows(block: Block, divisors: Floats) -> None:
    """Divide each row in place, unless its divisor is zero."""
    divisors = np.where(divisors > 0, divisors, 1)
    if is_sparse(block):
        block.data /= for_each_value(block, divisors)
    else:
        new_kernel().rescale_rows(block, divisors)


def _squares_of_present(rows: Floats) -> Floats:
    """Sum each row's squares without its missing values, which are overwritten with zeros."""
    np.copyto(rows, 0, where=np.isnan(rows))
    return new_kernel().squared_lengths(rows)


def row_sums(block: Block, values: Floats) -> Floats:
    """Sum each row of `values`, which lie as the block's stored ones do, passing over NaN."""

    def summed(values: Floats) -> Floats:
        matrix = with_values(block, values) if is_sparse(block) else values
        return new_kernel().times(matrix, np.ones(block.shape[1]))

    sums = summed(values)
    return summed(np.where(np.isnan(values), 0, values)) if np.isnan(sums).any() else sums


def first_bad(block: Block, found: Array, cause: str) -> BadValueError:
    """Return the error for the first value where `found`, which lies as `stored_values` do."""
    position = found.argmax()
    if is_sparse(block):
        row, column = int(rows_of(block, np.asarray(position))), int(block.indices[position])
    else:
        row, column = map(int, np.unravel_index(position, block.shape))
    return BadValueError(row, column, f"is {block[row, column]:.6g}, {cause}")


def _largest_in(block: Block, rows: Array, cause: str) -> BadValueError:
    row = int(rows.argmax())
    values = block[row : row + 1].toarray()[0] if is_sparse(block) else block[row]
    column = int(np.nanargmax(np.abs(values)))
    return BadValueError(row, column, f"is {values[column]:.6g}, {cause}")
