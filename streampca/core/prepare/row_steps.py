"""These steps change each row by itself. They run in the order in which they are defined here.

A missing value stays missing, and adds nothing to its row's total or length. A row of zeros stays
zeros.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from streampca.core.arrays import Array, Floats
from streampca.core.blocks import Block
from streampca.core.prepare.row_sums import (
    divide_rows,
    first_bad,
    lengths_of,
    stored_values,
    totals_of,
)
from streampca.core.prepare.step import OwnPass, RowStep, Undoing
from streampca.core.reductions.medians import Histogram, TotalsReduction
from streampca.errors import InputError
from streampca.options.table import Options
from streampca.stored import TOTALS_PASS


@dataclass(frozen=True)
class NormalizeTotal(RowStep):
    """This step scales each row to one sum, as scanpy's `normalize_total` does."""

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
        return totals_of(block)

    def apply(self, block: Block, measures: Floats) -> None:
        divide_rows(block, measures / self.total)

    def describe(self, recorded: Mapping[str, Any]) -> str:
        median = ", the median" if recorded.get(self.option) == "median" else ""
        return f"rows scaled to a total of {self.total:.10g}{median}"


@dataclass(frozen=True)
class Log1p(RowStep):
    """This step takes log(1 + x) of each value."""

    option = stored_name = "log1p"
    keeps_sparse = for_counts = True
    undoing, dense_bytes = Undoing.EXACT, 0

    def apply(self, block: Block, measures: None = None) -> None:
        values = stored_values(block)
        if np.fmin.reduce(values, axis=None, initial=0) <= -1:
            cause = "and --log1p needs values above -1. Give the raw counts."
            raise first_bad(block, values <= -1, cause)
        np.log1p(values, out=values)

    def undo(self, values: Floats, groups: Array | None) -> None:
        np.expm1(values, out=values)

    def describe(self, recorded: Mapping[str, Any]) -> str:
        return "log(1 + x)"


@dataclass(frozen=True)
class NormalizeL2(RowStep):
    """This step scales each row to length 1."""

    option, stored_name = "normalize_l2", "unit_length"
    keeps_sparse = True

    def measure(self, block: Block) -> Floats:
        return lengths_of(block)

    def apply(self, block: Block, measures: Floats) -> None:
        divide_rows(block, measures)

    def describe(self, recorded: Mapping[str, Any]) -> str:
        return "rows scaled to length 1"
