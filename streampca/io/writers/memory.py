"""The writer whose output is an array in this process."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from streampca.core.arrays import Array
from streampca.io.writers.writer import Layout, Writer


@dataclass(frozen=True)
class MemoryWriter(Writer):
    """A writer that holds a record for each row, so that tasks can map rows straight into it."""

    records: Array

    holds_labels = False

    @classmethod
    def create(cls, target: object, work: object, layout: Layout, headings: object) -> Self:
        return cls(layout, np.empty(layout.shape[0], layout.record))

    @classmethod
    def reopen(cls, target: object, work: object, layout: Layout) -> Self:
        raise ValueError("an array in memory does not outlast its run")

    def _write_field(self, name: str, first_row: int, values: Array) -> None:
        self.records[name][first_row : first_row + len(values)] = values

    def _read_field(self, name: str, first_row: int, rows: int) -> Array:
        return self.records[name][first_row : first_row + rows].ravel().view(np.uint8)
