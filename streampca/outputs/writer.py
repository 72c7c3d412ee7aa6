"""Writing a large 2-D array a chunk of rows at a time, from any thread and in any order."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from streampca.core.arrays import Array
from streampca.core.columns import Columns
from streampca.core.labels import Labels
from streampca.outputs.target import Target


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The array to write. Formats that have no place for the names leave them out."""

    name: str
    column_dimension: str
    shape: tuple[int, int]
    cells: tuple[int, ...]  # the shape of one row, for formats that have more than two axes
    dtype: np.dtype[Any]  # little-endian
    chunk_rows: int
    attributes: Mapping[str, str]

    @property
    def row_bytes(self) -> int:
        return self.shape[1] * self.dtype.itemsize

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.shape[0], *self.cells

    def check_same(self, shape: Sequence[int], dtype: np.dtype[Any]) -> None:
        if tuple(shape) != self.stored_shape or dtype.name != self.dtype.name:
            raise ValueError(f"it holds {shape} {dtype}, not {self.stored_shape} {self.dtype}")


@dataclass(frozen=True)
class Headings:
    """What its rows and columns are called. These stay with the process that made the writer."""

    labels: Sequence[Labels]
    columns: Columns
    own_names: bool = False  # whether the columns' names are the user's, rather than PC1 and so on
    as_list: bool = False  # whether a table that can should hold them all in one column


@dataclass(frozen=True)
class Writer(ABC):
    """Picklable, and holds no file open. Each chunk must have one writer."""

    layout: Layout

    # Whether several machines may write to it at once.
    distributed: ClassVar[bool] = False
    holds_labels: ClassVar[bool] = True

    @classmethod
    @abstractmethod
    def create(cls, target: Target, work: Path, layout: Layout, headings: Headings) -> Self:
        """Stage an empty array."""

    @classmethod
    @abstractmethod
    def reopen(cls, target: Target, work: Path, layout: Layout) -> Self:
        """For the array that `create` staged earlier. Raises if that is damaged."""

    @abstractmethod
    def write(self, first_row: int, chunk: Array) -> None:
        """Write one whole chunk, of which the array's last may be short."""

    @abstractmethod
    def read(self, first_row: int, rows: int) -> Array:
        """Read back what `write` wrote."""

    @staticmethod
    def finishing_bytes(rows: int, columns: int) -> int:
        return 0

    def finish(self, headings: Headings) -> None:  # noqa: B027
        """Once every chunk is written, make what is staged ready to publish. It may be repeated."""

    def clean_up(self) -> None:  # noqa: B027
        """Once it is published."""


@dataclass(frozen=True)
class FlatWriter(Writer):
    """The values are plain bytes from `offset` on, so threads write them with no lock."""

    path: Path
    offset: int

    def write(self, first_row: int, chunk: Array) -> None:
        with self.path.open("r+b") as file:
            file.seek(self.offset + first_row * self.layout.row_bytes)
            file.write(chunk.data)

    def read(self, first_row: int, rows: int) -> Array:
        offset = self.offset + first_row * self.layout.row_bytes
        return np.fromfile(self.path, self.layout.dtype, rows * self.layout.shape[1], offset=offset)
