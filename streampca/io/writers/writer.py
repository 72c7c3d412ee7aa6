"""A writer stores a large 2-D array a chunk of rows at a time, from any thread, in any order."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar, Self

import numpy as np

from streampca.core.arrays import Array
from streampca.core.labels.columns import Columns, Grid
from streampca.core.labels.labels import Labels
from streampca.core.model.affine import VALUES, record_type
from streampca.errors import InputError
from streampca.storage.disk import start_flushing
from streampca.storage.targets.target import Target

_WRITERS = {
    ".zarr": "zarr:ZarrWriter",
    ".h5": "hdf5:Hdf5Writer",
    ".hdf5": "hdf5:Hdf5Writer",
    ".nc": "hdf5:Hdf5Writer",
    ".npy": "npy:NpyWriter",
    ".parquet": "tables:ParquetWriter",
    ".csv": "tables:CsvWriter",
}


@dataclass(frozen=True, kw_only=True)
class Layout:
    """A layout describes the array to write. Formats with no place for its names leave them out."""

    name: str
    column_dimension: str
    shape: tuple[int, int]
    cells: tuple[int, ...]  # the shape of one row, for formats that have more than two axes
    samples: tuple[int, ...]  # the shape that the rows are stored in, which is flat unless unfolded
    dtype: np.dtype[Any]  # little-endian
    chunk_rows: int
    attributes: Mapping[str, str]
    descriptions: Mapping[str, str] = field(default_factory=dict)  # of the values, such as units
    limits: Mapping[str, float] = field(default_factory=dict)  # control limits, by measure
    confidence: float | None = None

    @property
    def record(self) -> np.dtype[Any]:
        """This is the structured type of one row: its values, and any measures beside them."""
        return record_type(self.shape[1], self.dtype, bool(self.limits))

    @property
    def arrays(self) -> dict[str, str]:
        """This gives the name of the stored array for each field of a record."""
        return {VALUES: self.name} | {name: name for name in self.limits}

    def measure_attributes(self, name: str) -> dict[str, Any]:
        limit = {"control_limit": self.limits[name]} if np.isfinite(self.limits[name]) else {}
        return {"confidence": self.confidence, **limit}

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return *self.samples, *self.cells

    def check_same(self, shape: Sequence[int], dtype: np.dtype[Any]) -> None:
        """Raise `ValueError` unless a stored array has this layout's shape and type."""
        if tuple(shape) != self.stored_shape or dtype.name != self.dtype.name:
            raise ValueError(f"it holds {shape} {dtype}, not {self.stored_shape} {self.dtype}")


@dataclass(frozen=True)
class Headings:
    """Headings name an array's rows and columns. They stay in the process that made the writer."""

    labels: Sequence[Labels]
    columns: Columns
    own_names: bool = False  # whether the columns' names are the user's, rather than PC1 and so on
    as_list: bool = False  # whether a table that can should hold them all in one column
    grid: Grid | None = None  # that the rows are unfolded onto


@dataclass(frozen=True)
class Writer(ABC):
    """A writer can be pickled, and holds no file open. Each chunk must have only one writer."""

    layout: Layout

    distributed: ClassVar[bool] = False  # whether several machines may write to it at once
    holds_labels: ClassVar[bool] = True  # whether it has room for labels and measures
    holds_axes: ClassVar[bool] = True  # whether it can have more than two

    @classmethod
    @abstractmethod
    def create(cls, target: Target, work: Path, layout: Layout, headings: Headings) -> Self:
        """Stage an empty array."""

    @classmethod
    @abstractmethod
    def reopen(cls, target: Target, work: Path, layout: Layout) -> Self:
        """Return a writer for the array that `create` staged earlier, or raise if it is damaged."""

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
        """Return one field of these rows, as a flat array of bytes."""

    @staticmethod
    def chunk_rows(wanted: int, samples: tuple[int, ...]) -> int:
        """Return the rows of a chunk that it can write, near `wanted`, for rows of this shape."""
        return wanted

    @staticmethod
    def finishing_bytes(rows: int, columns: int) -> int:
        """Return the memory that `finish` needs for an array of this shape."""
        return 0

    def finish(self, headings: Headings) -> None:  # noqa: B027
        """Once every chunk is written, make what is staged ready to publish. It may be repeated."""

    def clean_up(self) -> None:  # noqa: B027
        """Remove any scratch files, once the output is published."""


@dataclass(frozen=True)
class FlatWriter(Writer):
    """This writer keeps each field as plain bytes from its offset on, so threads need no lock."""

    path: Path
    offsets: Mapping[str, int]

    def _write_field(self, name: str, first_row: int, values: Array) -> None:
        with self.path.open("r+b") as file:
            offset = file.seek(self._offset(name, first_row))
            file.write(values.data)
            start_flushing(file, offset, values.nbytes)

    def _read_field(self, name: str, first_row: int, rows: int) -> Array:
        size = rows * self.layout.record[name].itemsize
        return np.fromfile(self.path, np.uint8, size, offset=self._offset(name, first_row))

    def _offset(self, name: str, row: int) -> int:
        return self.offsets[name] + row * self.layout.record[name].itemsize


def writer_for(target: Target) -> type[Writer]:
    if target.suffix not in _WRITERS:
        raise InputError(
            f"The suffix of {target} names no format that can be written. End it in "
            f"{', '.join(_WRITERS)}."
        )
    writer: type[Writer] = resolve_name(f"streampca.io.writers.{_WRITERS[target.suffix]}")
    return writer
