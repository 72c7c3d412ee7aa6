"""Writing a large 2-D array a chunk of rows at a time, from any thread and in any order."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from streampca.core.arrays import Array
from streampca.core.labels.columns import Columns
from streampca.core.labels.labels import Labels
from streampca.core.model.affine import VALUES, record_type
from streampca.storage.targets.target import Target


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
    limits: Mapping[str, float] = field(default_factory=dict)  # of the measures that go beside it
    confidence: float | None = None

    @property
    def record(self) -> np.dtype[Any]:
        return record_type(self.shape[1], self.dtype, bool(self.limits))

    @property
    def arrays(self) -> dict[str, str]:
        """The name of the array for each field of a record."""
        return {VALUES: self.name} | {name: name for name in self.limits}

    def measure_attributes(self, name: str) -> dict[str, Any]:
        limit = {"control_limit": self.limits[name]} if np.isfinite(self.limits[name]) else {}
        return {"confidence": self.confidence, **limit}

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
    holds_labels: ClassVar[bool] = True  # and measures

    @classmethod
    @abstractmethod
    def create(cls, target: Target, work: Path, layout: Layout, headings: Headings) -> Self:
        """Stage an empty array."""

    @classmethod
    @abstractmethod
    def reopen(cls, target: Target, work: Path, layout: Layout) -> Self:
        """For the array that `create` staged earlier. Raises if that is damaged."""

    def write(self, first_row: int, records: Array) -> None:
        """Write one whole chunk, of which the last may be short."""
        for name in self.layout.arrays:
            self._write_field(name, first_row, np.ascontiguousarray(records[name]))

    def read(self, first_row: int, rows: int) -> Array:
        """Read back what `write` wrote."""
        records = np.empty(rows, self.layout.record)
        for name in self.layout.arrays:
            stored = self._read_field(name, first_row, rows)
            records[name] = stored.view(records[name].dtype).reshape(records[name].shape)
        return records

    @abstractmethod
    def _write_field(self, name: str, first_row: int, values: Array) -> None: ...

    @abstractmethod
    def _read_field(self, name: str, first_row: int, rows: int) -> Array:
        """As bytes."""

    @staticmethod
    def finishing_bytes(rows: int, columns: int) -> int:
        return 0

    def finish(self, headings: Headings) -> None:  # noqa: B027
        """Once every chunk is written, make what is staged ready to publish. It may be repeated."""

    def clean_up(self) -> None:  # noqa: B027
        """Once it is published."""


@dataclass(frozen=True)
class FlatWriter(Writer):
    """Each field is plain bytes from its offset on, so threads write them with no lock."""

    path: Path
    offsets: Mapping[str, int]

    def _write_field(self, name: str, first_row: int, values: Array) -> None:
        with self.path.open("r+b") as file:
            file.seek(self._offset(name, first_row))
            file.write(values.data)

    def _read_field(self, name: str, first_row: int, rows: int) -> Array:
        size = rows * self.layout.record[name].itemsize
        return np.fromfile(self.path, np.uint8, size, offset=self._offset(name, first_row))

    def _offset(self, name: str, row: int) -> int:
        return self.offsets[name] + row * self.layout.record[name].itemsize
