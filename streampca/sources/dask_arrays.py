"""This module reads Dask arrays as sources, without importing Dask."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from streampca.core.arrays import as_matrix
from streampca.errors import InputError
from streampca.sources.source import Read, Rectangle, Source

_LEAST_ROWS, _LEAST_VALUES = 1024, 1 << 22  # blocks are joined until they reach either


@dataclass(frozen=True, kw_only=True, eq=False)
class DaskSource(Source):
    """This source reads one row of a Dask array's blocks.

    A cluster computes `array` where the task runs.
    """

    array: Any  # lazy, or its computed value

    def buffer_bytes(self, rows: int, columns: int | None = None) -> int:
        return 0

    def library_bytes(self, rows: int) -> int:
        """Allow four times the size of the array, since what its graph allocates is unknown."""
        return 4 * self.shape[0] * self.shape[1] * self.dtype.itemsize

    @contextmanager
    def open(self, upcoming: Iterable[Rectangle] | None = None) -> Iterator[Read]:
        # The workers are the parallelism, and a pool inside each would break the budget.
        lazy = hasattr(self.array, "compute")
        computed = self.array.compute(scheduler="synchronous") if lazy else self.array
        values = as_matrix(computed, self.name)
        if values.shape != self.shape:
            raise InputError(
                f"{self.name} gave a block of shape {values.shape} where it promised {self.shape}. "
                "Correct its chunks."
            )
        values = np.ascontiguousarray(values)  # so that the bits are the same wherever it was made
        yield lambda rows, columns, buffer: values[rows, columns]


def dask_sources(array: Any, name: str) -> list[Source]:
    """Return a source for each row of the array's blocks, joining rows of blocks that are small."""
    least_rows = min(_LEAST_ROWS, max(_LEAST_VALUES // array.shape[1], 1))
    edges = [0]
    for edge in np.cumsum(array.chunks[0]).tolist():
        if edge - edges[-1] >= least_rows:
            edges.append(edge)
    if edges[-1] < len(array) or len(edges) == 1:
        edges.append(len(array))
    return [
        DaskSource(
            name=name,
            shape=(stop - start, array.shape[1]),
            dtype=array.dtype,
            chunks=(max(stop - start, 1), array.shape[1]),
            row_offset=start,
            array=array[start:stop],
        )
        for start, stop in pairwise(edges)
    ]
