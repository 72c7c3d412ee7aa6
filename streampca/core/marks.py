"""Blocks as they are read for a job with steps: with what else is known of their rows."""

from dataclasses import dataclass, replace

import numpy as np

from streampca.core.arrays import Array
from streampca.core.blocks import Block

# A row that `--row-mask` leaves out has the weight NaN.
MARK = np.dtype([("weight", "<f8"), ("group", "<i4")])


@dataclass(frozen=True, eq=False)
class Picking:
    """How to get the job's columns from those that were read of one input."""

    take: Array | None = None  # where more were read, because rows are measured whole
    places: Array | None = None  # of those, in the input
    absent: Array | None = None  # the job's columns that this input lacks


@dataclass(frozen=True, eq=False)
class Marked:
    values: Block
    picking: Picking = Picking()
    marks: Array | None = None  # a `MARK` for each row

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape  # type: ignore[no-any-return]

    def __getitem__(self, rows: slice | Array) -> "Marked":
        marks = None if self.marks is None else self.marks[rows]
        return replace(self, values=self.values[rows], marks=marks)
