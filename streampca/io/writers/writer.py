"""The `Writer` interface, and what the writers of all formats share.

A writer stores a large 2-D array a chunk of rows at a time, from any thread, in any order. Each
chunk must have one writer, but a task's rows need not start or end at a chunk's edge. So a task's
`ChunkFiller` writes the chunks that are all its own, and hands back the rows at either end for the
coordinator to join with its neighbours'.

`Coordinates` encodes the labels by the CF conventions, so that xarray reads them from NetCDF and
Zarr.
"""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar, NamedTuple, Self

import deflate
import numpy as np

from streampca.core.arrays import Array, zeros
from streampca.core.labels import times
from streampca.core.labels.columns import Columns, Grid, Projection, unfolded
from streampca.core.labels.labels import TEXT, Labels, safe_name
from streampca.core.model.affine import VALUES, record_type
from streampca.core.model.annotation import Annotation
from streampca.errors import InputError
from streampca.storage.disk import flushing, start_flushing
from streampca.storage.fetching import overlapped
from streampca.storage.targets import Target

_WRITERS = {
    ".zarr": "zarr:ZarrWriter",
    ".h5": "hdf5:Hdf5Writer",
    ".hdf5": "hdf5:Hdf5Writer",
    ".nc": "hdf5:Hdf5Writer",
    ".h5ad": "h5ad:H5adWriter",
    ".npy": "npy:NpyWriter",
    ".parquet": "tables:ParquetWriter",
    ".csv": "tables:CsvWriter",
}

_FLUSHED_BYTES = 1 << 22  # at least, at a time
_READS_IN_FLIGHT = 2  # no more than the mapping pass has budgeted for


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Description of the array to write. A format that cannot store a name leaves it out."""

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
        """Structured type of one row: its values, and any diagnostics beside them."""
        return record_type(self.shape[1], self.dtype, bool(self.limits))

    @property
    def arrays(self) -> dict[str, str]:
        """Name of the stored array for each field of a record."""
        return {VALUES: self.name} | {name: name for name in self.limits}

    def measure_attributes(self, name: str) -> dict[str, Any]:
        """Return the attributes of the diagnostic `name`: its confidence and control limit."""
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
    """Labels of an array's rows and columns. They stay in the process that made the writer."""

    labels: Sequence[Labels]
    columns: Columns
    own_names: bool = False  # whether the columns' names are the user's, rather than PC1 and so on
    as_list: bool = False  # whether a table that can should hold them all in one column
    grid: Grid | None = None  # that the rows are unfolded onto
    threads: int = 1  # that `Writer.finishing` may use
    annotate: Callable[[], tuple[Columns, Annotation]] | None = None  # the genes, and the model


@dataclass(frozen=True)
class Writer(ABC):
    """Writer of one output format, which can be pickled and holds no file open.

    Each chunk must be written by only one thread.
    """

    layout: Layout

    distributed: ClassVar[bool] = False  # whether several machines may write to it at once
    holds_labels: ClassVar[bool] = True  # whether it has room for labels and measures
    holds_axes: ClassVar[bool] = True  # whether it can have more than two
    holds_only_scores: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def create(cls, target: Target, work: Path, layout: Layout, headings: Headings) -> Self:
        """Create an empty array in the work folder, and return its writer."""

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
        """Return the chunk height nearest `wanted` that the format allows for these rows."""
        return wanted

    @staticmethod
    def finishing_bytes(rows: int, columns: int) -> int:
        """Return the memory that `finishing` needs for an array of this shape."""
        return 0

    def finishing(self, headings: Headings) -> Generator[int, None, None]:
        """Make the staged output ready to publish, in steps. Each call starts afresh.

        Before each step it yields how many of the first rows must have been written by then.
        """
        yield from ()

    def clean_up(self) -> None:  # noqa: B027
        """Remove any scratch files, once the output is published."""


@dataclass(frozen=True)
class FlatWriter(Writer):
    """Writer that keeps each field as plain bytes from an offset on, so threads need no lock."""

    path: Path
    offsets: Mapping[str, int]

    is_scratch: ClassVar[bool] = False  # so that it need never reach the disk

    def finishing(self, headings: Headings) -> Generator[int, None, None]:
        step = max(_FLUSHED_BYTES // self.layout.record.itemsize, 1)
        with flushing(self.path) as flush:
            for rows in range(step, self.layout.shape[0], step):
                yield rows
                flush()

    def _write_field(self, name: str, first_row: int, values: Array) -> None:
        with self.path.open("r+b") as file:
            offset = file.seek(self._offset(name, first_row))
            file.write(values.data)
            if not self.is_scratch:
                start_flushing(file, offset, values.nbytes)

    def _read_field(self, name: str, first_row: int, rows: int) -> Array:
        size = rows * self.layout.record[name].itemsize
        return np.fromfile(self.path, np.uint8, size, offset=self._offset(name, first_row))

    def _offset(self, name: str, row: int) -> int:
        return self.offsets[name] + row * self.layout.record[name].itemsize


def writer_for(target: Target) -> type[Writer]:
    """Import and return the writer that the target's suffix names, or raise `InputError`."""
    if target.suffix not in _WRITERS:
        raise InputError(
            f"The suffix of {target} names no format that can be written. End it in "
            f"{', '.join(_WRITERS)}."
        )
    writer: type[Writer] = resolve_name(f"streampca.io.writers.{_WRITERS[target.suffix]}")
    return writer


class RowCounts(NamedTuple):
    """Counts of the rows written, of those that are all NaN, and of those past a limit."""

    rows: int = 0
    blank: int = 0  # rows that are all NaN
    past_t2: int = 0
    past_spe: int = 0
    past_either: int = 0

    @classmethod
    def of(cls, records: Array, limits: Mapping[str, float]) -> "RowCounts":
        """Count a chunk's rows. `limits` is empty, or holds that of T² and then that of SPE."""
        values = records[VALUES]
        blank = np.isnan(values[np.isnan(values[:, 0])]).all(axis=1)
        past = [records[name] > limit for name, limit in limits.items()]
        flags = [blank, *past, np.any(past, axis=0)] if past else [blank]
        return cls(len(records), *(int(each.sum()) for each in flags))

    def plus(self, more: "RowCounts") -> "RowCounts":
        return RowCounts(*map(operator.add, self, more))


@dataclass(frozen=True)
class Written:
    """Receipt for the chunks written up to row `stop`, with the sum of their CRC-32s."""

    stop: int
    checksum: int
    counts: RowCounts = field(default_factory=RowCounts)

    def followed_by(self, more: "Written") -> "Written":
        return Written(more.stop, self.checksum + more.checksum, self.counts.plus(more.counts))


Handed = Written | Array


class ChunkFiller:
    """Buffer of one chunk, which takes consecutive rows from `row` on and writes whole chunks.

    With `write=False` it writes nothing, and hands back all the rows.
    """

    def __init__(self, writer: Writer, row: int, write: bool = True) -> None:
        self._writer, self._write = writer, write
        self._layout = layout = writer.layout
        self._start = self._row = row
        self._buffer = zeros((layout.chunk_rows,), layout.record)
        self._handed: list[Handed] = []

    def put(self, rows: Array) -> None:
        """Copy in the next rows, as records, and release each chunk whose end they reach."""
        chunk_rows = self._layout.chunk_rows
        while len(rows):
            filled = self._row - self._start
            edge = min(self._row - self._row % chunk_rows + chunk_rows, self._layout.shape[0])
            taken = min(len(rows), edge - self._row)
            _as_bytes(self._buffer[filled : filled + taken])[:] = _as_bytes(rows[:taken])
            rows, self._row = rows[taken:], self._row + taken
            if self._row == edge:
                self._release(self._write and self._start % chunk_rows == 0)

    def skip_to(self, row: int) -> None:
        """Skip chunks that another filler wrote."""
        assert self._start == self._row
        self._start = self._row = row

    def take_handed(self, *, last: bool = False) -> list[Handed]:
        """Return what was written or set aside since the last call, in the order of its rows.

        With `last=True`, that includes the rows of a chunk that is not yet full.
        """
        if last and self._row > self._start:
            self._release(write=False)
        handed, self._handed = self._handed, []
        return handed

    def _release(self, write: bool) -> None:
        """Empty the buffer, either by writing its rows or by setting a copy aside."""
        rows = self._buffer[: self._row - self._start]
        if write:
            self._writer.write(self._start, rows)
            counts = RowCounts.of(rows, self._layout.limits)
            self._handed.append(Written(self._row, _checksum(rows), counts))
        else:
            copy = zeros(rows.shape, rows.dtype)
            copy[...] = rows
            self._handed.append(copy)
        self._start = self._row


def is_intact(writer: Writer, written: Written) -> bool:
    """Tell whether the chunks that a checkpoint records still match their checksum."""
    step = writer.layout.chunk_rows
    starts = range(0, written.stop, step)

    def checksum_at(start: int) -> int:
        return _checksum(writer.read(start, min(step, written.stop - start)))

    return sum(overlapped(checksum_at, starts, _READS_IN_FLIGHT)) == written.checksum


def _checksum(rows: Array) -> int:
    return int(deflate.crc32(_as_bytes(rows)))


def _as_bytes(records: Array) -> Array:
    """View contiguous records as bytes, which NumPy copies far faster than it does fields."""
    return records.reshape(-1).view(np.uint8)


@dataclass(frozen=True)
class Coordinates:
    """Names of an array's dimensions, and the CF coordinate variables that label them.

    Each variable is ready to store: it names its dimensions, and its blocks hold text or plain
    numbers, none of which is masked.
    """

    dimensions: tuple[str, ...]
    variables: list[Labels]
    projection: Projection | None = None  # to store as a variable with no axes

    @classmethod
    def of(cls, layout: Layout, headings: Headings) -> "Coordinates":
        """Encode the headings under names that are safe and unique.

        A dimension that gave the rows, such as time, keeps its name.
        """
        found = cls._without_projection(layout, headings)
        grids = headings.grid, None if headings.columns.names else headings.columns.grid
        for projection in filter(None, (each.projection for each in grids if each)):
            taken = *layout.arrays.values(), *found.dimensions, *(v.name for v in found.variables)
            (name,) = unique_names([safe_name(projection.name)], taken)
            return replace(found, projection=projection._replace(name=name))
        return found

    @classmethod
    def _without_projection(cls, layout: Layout, headings: Headings) -> "Coordinates":
        columns = headings.columns
        grid = None if columns.names else columns.grid
        dimensions, variables = _of_grid(grid, layout) if grid else ([layout.column_dimension], [])
        if headings.own_names and columns.names:
            column_names = Labels.of(layout.column_dimension, np.array(columns.names, TEXT))
            variables.append(_encoded(column_names, (layout.column_dimension,)))
        elif not headings.own_names:
            has_pc = any(each.name == "pc" for each in headings.labels)
            for name in (layout.column_dimension, *([] if has_pc else ["pc"])):
                numbers = Labels.of(name, np.arange(1, len(columns) + 1))
                variables.append(_encoded(numbers, (layout.column_dimension,)))
        taken = *layout.arrays.values(), "row", *dimensions, *(each.name for each in variables)
        if headings.grid:
            of_samples, of_rows = _of_samples(headings.grid, headings.labels, taken)
            return cls((*of_samples, *dimensions), of_rows + variables)
        names = unique_names((safe_name(each.name) for each in headings.labels), taken)
        of_rows = [replace(old, name=new) for old, new in zip(headings.labels, names, strict=True)]
        row = next((each.name for each in of_rows if is_dimension(each)), "row")
        return cls((row, *dimensions), [_encoded(each, (row,)) for each in of_rows] + variables)

    @property
    def attributes(self) -> dict[str, str]:
        """Attributes that tie the auxiliary coordinates to the array that they label."""
        names = [each.name for each in self.variables if not is_dimension(each)]
        if self.projection:
            names.append(self.projection.name)
            return {"coordinates": " ".join(names), "grid_mapping": self.projection.name}
        return {"coordinates": " ".join(names)} if names else {}


def is_dimension(variable: Labels) -> bool:
    """Tell whether a variable is the coordinate of the dimension that has its name."""
    return variable.dimensions == (variable.name,)


def unique_names(names: Iterable[str], taken: Iterable[str]) -> list[str]:
    """Append underscores to each name until it differs from `taken` and from those before it."""
    unique, seen = [], set(taken)
    for name in names:
        while name in seen:
            name += "_"
        seen.add(name)
        unique.append(name)
    return unique


def _of_grid(grid: Grid, layout: Layout) -> tuple[list[str], list[Labels]]:
    """Return the dimensions of the columns' grid, and its coordinates as variables."""
    axis_names = [name or f"dim_{axis}" for axis, name in enumerate(grid.dimensions)]
    all_names = list(dict.fromkeys([*axis_names, *grid.coordinates]))
    safe = unique_names(map(safe_name, all_names), (layout.name, "row"))
    names = dict(zip(all_names, safe, strict=True))
    dimensions = unique_names((names[name] for name in axis_names), ())
    variables = [
        _encoded(
            Labels.of(names[name], each.values, attributes=each.attributes),
            tuple(dimensions[axis] for axis in each.axes),
        )
        for name, each in grid.coordinates.items()
    ]
    return dimensions, variables


def _of_samples(
    grid: Grid, labels: Sequence[Labels], taken: Sequence[str]
) -> tuple[list[str], list[Labels]]:
    """Return the dimensions of unfolded rows, and their labels as variables."""
    given = [name or f"row_{axis}" for axis, name in enumerate(grid.dimensions)]
    dimensions = unique_names(map(safe_name, given), taken)
    grid, variables = replace(grid, dimensions=tuple(dimensions)), list[Labels]()
    for each in labels:
        variable = unfolded(replace(each, name=safe_name(each.name)), grid)
        others = [*taken, *(earlier.name for earlier in variables)]
        (name,) = unique_names(
            [variable.name], others + ([] if is_dimension(variable) else dimensions)
        )
        variables.append(
            _encoded(replace(variable, name=name), tuple(map(str, variable.dimensions)))
        )
    return dimensions, variables


def _encoded(labels: Labels, dimensions: tuple[str, ...]) -> Labels:
    """Return labels as a variable along `dimensions`, with a fill value where they are masked.

    Integers and booleans are read once here, to learn whether they need a `_FillValue`. That
    attribute is a number, unlike the others.
    """
    if labels.dtype.kind == "M":
        labels = _as_time_counts(labels)
    attributes: dict[str, Any] = dict(labels.attributes)
    dtype = labels.dtype
    fill: Any = "" if dtype == TEXT else 0
    if dtype.kind == "f":
        dtype, fill = np.dtype("f4" if dtype.itemsize <= 4 else "f8"), np.nan
    elif dtype.kind in "biu" and any(map(np.ma.is_masked, labels.blocks())):
        dtype = np.dtype("u8" if dtype == "u8" else "i8")  # so that no label is the fill value
        attributes["_FillValue"] = fill = dtype.type(np.iinfo(dtype).min or np.iinfo(dtype).max)
    elif dtype.kind == "b":
        dtype, attributes["dtype"] = np.dtype("i1"), "bool"

    def blocks() -> Iterator[Array]:
        return (np.ma.filled(block.astype(dtype), fill) for block in labels.blocks())

    return replace(labels, dtype=dtype, blocks=blocks, dimensions=dimensions, attributes=attributes)


def _as_time_counts(labels: Labels) -> Labels:
    """Return times as CF counts of the largest unit that holds them all, with NaT masked."""
    unit, units = times.coarsest_unit(labels.blocks())

    def blocks() -> Iterator[Array]:
        for block in labels.blocks():
            values = np.ma.getdata(block)
            missing = np.ma.getmaskarray(block) | np.isnat(values)
            yield np.ma.array(values.astype(unit).view("i8"), mask=missing)

    attributes = {**labels.attributes, "units": units, "calendar": labels.calendar}
    return replace(labels, dtype=np.dtype("i8"), blocks=blocks, attributes=attributes)
