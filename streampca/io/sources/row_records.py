"""Some things are worked out for each row before any pass. They wait in scratch space."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from streampca.core.arrays import Array
from streampca.core.labels.labels import LABELS_AT_ONCE, Labels
from streampca.io.sources.source import reading


@dataclass(frozen=True, eq=False)
class RowRecords:
    """This holds one record for each of a source's rows.

    They are in a scratch file, or in an array where they have to travel to another process.
    """

    store: Path | Array
    dtype: np.dtype[Any]
    offset: int = 0  # of the source's first row, in `store`

    def read(self, start: int, stop: int) -> Array:
        """Return a new array of the records from `start` up to `stop`."""
        first = self.offset + start
        if not isinstance(self.store, Path):
            return self.store[first : first + stop - start].copy()
        with reading(self.store):
            first_byte = first * self.dtype.itemsize
            return np.fromfile(self.store, self.dtype, stop - start, offset=first_byte)

    def blocks(self, start: int, stop: int) -> Iterator[Array]:
        for first in range(start, stop, LABELS_AT_ONCE):
            yield self.read(first, min(first + LABELS_AT_ONCE, stop))

    def as_labels(self, name: str, count: int) -> Labels:
        """Return the first `count` records, which must be plain numbers, as labels."""
        return Labels(
            name=name, shape=(count,), dtype=self.dtype, blocks=lambda: self.blocks(0, count)
        )

    def portable(self, start: int, stop: int) -> Self:
        """Return records that hold just these rows, and need no file."""
        return replace(self, store=self.read(start, stop), offset=-start)
