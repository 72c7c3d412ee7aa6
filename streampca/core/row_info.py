"""Blocks as they are read for a job with steps: with what else is known of their rows."""

from dataclasses import dataclass, replace

import numpy as np

from streampca.core.arrays import Array
from streampca.core.blocks import Block

# A row that `--row-mask` leaves out has the weight NaN.
ROW_INFO = np.dtype([("weight", "<f8"), ("group", "<i4")])


@dataclass(frozen=True, eq=False)
class Picking:
    """How to get the job's columns from those that were read of one input."""

    take: Array | None = None  # where more were read, because rows are measured whole
    places: Array | None = None  # of those, in the input
    absent: Array | None = None  # the job's columns that this input lacks


@dataclass(frozen=True, eq=False)
class RawBlock:
    values: Block
    picking: Picking = Picking()
    row_info: Array | None = None  # a `ROW_INFO` for each row

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape  # type: ignore[no-any-return]

    def __getitem__(self, rows: slice | Array) -> "RawBlock":
        row_info = None if self.row_info is None else self.row_info[rows]
        return replace(self, values=self.values[rows], row_info=row_info)
