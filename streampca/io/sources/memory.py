"""Sources for arrays that the caller holds: NumPy's, and anything that slices like one."""

import mmap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.core.arrays import Array, as_matrix, carve, order_of
from streampca.errors import InputError
from streampca.io.sources.source import Axes, Read, Rectangle, Source, shape_of

_MAPPED_AROUND_A_RUN_BYTES = 1 << 22  # touching a byte can map the huge page around it
_COLUMNS_AT_ONCE = 4  # of a column-major map, where each column is a run of its own


@dataclass(frozen=True, kw_only=True, eq=False)
class HeldSource(Source):
    """Source of `array`, an object that exists only in this process."""

    array: Any

    def portable(self, start: int, stop: int) -> Source:
        """Copy the rows into a source of their own, since no other process has the values."""
        rows = self.read_once(start, stop)
        return ArraySource(**self.common_fields(), array=rows.copy(order_of(rows)), first_row=start)

    def portable_bytes(self, rows: int) -> int:
        return rows * self.shape[1] * self.dtype.itemsize


@dataclass(frozen=True, kw_only=True, eq=False)
class ArraySource(HeldSource):
    """NumPy array, read through views, which take no memory."""

    first_row: int = 0  # of `array`, where it holds only some of the rows

    column_run = 1
    is_plain = True

    def buffer_bytes(self, rows: int, columns: int | None = None) -> int:
        return 0

    @contextmanager
    def open(self, upcoming: Iterable[Rectangle] | None = None) -> Iterator[Read]:
        first = self.first_row
        yield lambda rows, columns, buffer: self.array[
            rows.start - first : rows.stop - first, columns
        ]


@dataclass(frozen=True, kw_only=True, eq=False)
class MappedSource(HeldSource):
    """Memory map, out of which blocks are copied.

    Pages count as resident once they are touched, so each read releases them again.
    """

    pages: mmap.mmap

    is_plain = True

    def library_bytes(self, rows: int) -> int:
        runs = _COLUMNS_AT_ONCE if order_of(self.array) == "F" else 1
        touched = runs * (rows * abs(self.array.strides[0]) + _MAPPED_AROUND_A_RUN_BYTES)
        return min(touched, len(self.pages))

    @contextmanager
    def open(self, upcoming: Iterable[Rectangle] | None = None) -> Iterator[Read]:
        def read(rows: slice, columns: slice, buffer: Array) -> Array:
            mapped = self.array[rows, columns]
            order = order_of(self.array)
            block = carve(buffer, mapped.shape, self.dtype, order)
            step = _COLUMNS_AT_ONCE if order == "F" else self.shape[1]
            for first in range(0, block.shape[1], step):
                block[:, first : first + step] = mapped[:, first : first + step]
                self.pages.madvise(mmap.MADV_DONTNEED)
            return block

        yield read


@dataclass(frozen=True, kw_only=True, eq=False)
class SlicedSource(HeldSource):
    """Any object with `shape`, `dtype` and slicing.

    Its slices may be new arrays. The plan allows for four copies of a slice, or of a row of chunks
    if that is taller, since it may be decoded, masked and reshaped on the way.
    """

    axes: Axes

    def library_bytes(self, rows: int) -> int:
        rows = max(rows, self.chunks[0] if self.chunks else 0)
        return 4 * rows * self.shape[1] * self.dtype.itemsize

    @contextmanager
    def open(self, upcoming: Iterable[Rectangle] | None = None) -> Iterator[Read]:
        def read(rows: slice, columns: slice, buffer: Array) -> Array:
            block = carve(buffer, shape_of(rows, columns), self.dtype)
            for part, box in self.axes.boxes(rows, columns):
                values = np.ma.asanyarray(self.array[tuple(box[at] for at in self.axes.positions)])
                in_order = values.transpose(self.axes.order)
                if in_order.shape != tuple(side.stop - side.start for side in box):
                    raise InputError(
                        f"{self.name} gave a block of shape {values.shape} for rows {rows.start} "
                        f"to {rows.stop}. Keep its shape as it is while it is being read."
                    )
                flat = in_order.reshape(block[part].shape)
                if self.dtype.kind != "f" and (flat.dtype.kind == "f" or np.ma.is_masked(flat)):
                    raise InputError(
                        f"{self.name} gave decoded or masked values, though its type is "
                        f"{self.dtype}. Give the path of its file instead."
                    )
                block[part] = as_matrix(flat, self.name)
            return block

        yield read


def array_source(array: Any, name: str, axes: Axes | None = None) -> Source:
    """Return the source that reads `array` with the least copying."""
    axes = axes or Axes(array.shape)
    common: dict[str, Any] = {"name": name, "shape": axes.matrix_shape, "dtype": array.dtype}
    matrix = None
    if isinstance(array, np.ndarray) and not np.ma.isMaskedArray(array):
        with suppress(ValueError):  # if that would take a copy
            matrix = np.asarray(array).transpose(axes.order).reshape(axes.matrix_shape, copy=False)
    if matrix is None:
        if np.ma.isMaskedArray(array):
            common["dtype"] = np.result_type(array.dtype, np.float16)
        return SlicedSource(**common, chunks=_matrix_chunks(array, axes), array=array, axes=axes)

    # Dropping the pages of a copy-on-write map would discard its changes.
    if isinstance(array, np.memmap) and array.mode != "c" and hasattr(mmap, "MADV_DONTNEED"):
        pages: Any = array
        while isinstance(pages, np.ndarray):
            pages = pages.base
        if isinstance(pages, mmap.mmap):
            return MappedSource(**common, array=matrix, pages=pages)
    return ArraySource(**common, array=matrix)


def _matrix_chunks(array: Any, axes: Axes) -> tuple[int, int] | None:
    """Return the chunk shape in rows and columns, or None if the array has no regular one."""
    chunks = getattr(array, "chunks", None)
    if not isinstance(chunks, tuple) or len(chunks) != len(axes.shape):
        return None
    return axes.matrix_chunks(chunks) if all(isinstance(side, int) for side in chunks) else None
