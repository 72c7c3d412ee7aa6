"""Blocks are read together with their row weights and groups, before any step is applied."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streampca.core.arrays import Array
from streampca.core.blocks import Block, Tile

# A row that `--row-mask` leaves out has the weight NaN.
ROW_INFO = np.dtype([("weight", "<f8"), ("group", "<i4")])


def row_info_type(covariates: int, has_batches: bool) -> np.dtype[Any]:
    """Return `ROW_INFO`, with any fields for `--regress-out` and `--top-variable-by`."""
    own: list[Any] = [("covariates", "<f8", (covariates,))] if covariates else []
    return np.dtype([*ROW_INFO.descr, *own, *([("batch", "<i4")] if has_batches else [])])


@dataclass(frozen=True, eq=False)
class Picking:
    """A picking says how to get the job's columns from those that were read of one input."""

    take: Array | None = None  # the columns to keep, if more were read to measure whole rows
    places: Array | None = None  # of those, in the input
    absent: Array | None = None  # the job's columns that this input lacks


@dataclass(frozen=True, eq=False)
class RawBlock:
    """A raw block holds rows as they were read, before masking and preprocessing."""

    values: Block
    picking: Picking = Picking()
    row_info: Array | None = None  # a `ROW_INFO` for each row

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape  # type: ignore[no-any-return]

    def __getitem__(self, rows: slice | Array) -> "RawBlock":
        row_info = None if self.row_info is None else self.row_info[rows]
        return replace(self, values=self.values[rows], row_info=row_info)

    def unmasked(self, first_row: int) -> Tile:
        """Return the rows of positive weight as a tile that no step has changed yet."""
        if self.row_info is None:
            return Tile(self.values, first_row=first_row)
        counts = self.row_info["weight"] > 0
        kept = None if counts.all() else np.flatnonzero(counts)
        values = self.values if kept is None else self.values[kept]
        weights, own = self.row_info["weight"][counts], self.row_info[counts]
        return Tile(values, None if (weights == 1).all() else weights, own, kept, first_row)
