"""Arrays that the caller already holds: NumPy's, and anything that slices like one."""

import mmap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from streampca.core.arrays import Array, as_matrix, carve, check_matrix, order_of
from streampca.errors import InputError
from streampca.sources.source import Read, Source

_MAPPED_AROUND_A_RUN_BYTES = 1 << 22  # touching a byte can map the huge page around it
_COLUMNS_AT_ONCE = 4  # of a column-major map, where each column is a run of its own


@dataclass(frozen=True, kw_only=True, eq=False)
class _HeldSource(Source):
    array: Any

    def portable(self, start: int, stop: int) -> Source:
        """Only this process has the values, so the rows themselves must travel."""
        rows = as_matrix(self.array[start:stop, self.all_columns], self.name)
        common = {field.name: getattr(self, field.name) for field in fields(Source)}
        return ArraySource(**common, array=rows.copy(order_of(rows)), first_row=start)

    def portable_bytes(self, rows: int) -> int:
        return rows * self.shape[1] * self.dtype.itemsize


@dataclass(frozen=True, kw_only=True, eq=False)
class ArraySource(_HeldSource):
    """Blocks are views of the array, so reading takes no memory."""

    first_row: int = 0  # of `array`, where it holds only some of the rows

    def buffer_bytes(self, rows: int) -> int:
        return 0

    @contextmanager
    def open(self, upcoming: Iterable[slice] | None = None) -> Iterator[Read]:
        first = self.first_row
        yield lambda rows, columns, buffer: self.array[
            rows.start - first : rows.stop - first, columns
        ]


@dataclass(frozen=True, kw_only=True, eq=False)
class MappedSource(_HeldSource):
    """A memory map. Its pages count as resident once touched, so each read lets them go again."""

    pages: mmap.mmap

    def library_bytes(self, rows: int) -> int:
        runs = _COLUMNS_AT_ONCE if order_of(self.array) == "F" else 1
        touched = runs * (rows * abs(self.array.strides[0]) + _MAPPED_AROUND_A_RUN_BYTES)
        return min(touched, len(self.pages))

    @contextmanager
    def open(self, upcoming: Iterable[slice] | None = None) -> Iterator[Read]:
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
class SlicedSource(_HeldSource):
    """Any object with `shape`, `dtype` and 2-D slicing, whose slices are new arrays."""

    def buffer_bytes(self, rows: int) -> int:
        return 0

    def library_bytes(self, rows: int) -> int:
        rows = max(rows, self.chunks[0] if self.chunks else 0)
        return 4 * rows * self.shape[1] * self.dtype.itemsize

    @contextmanager
    def open(self, upcoming: Iterable[slice] | None = None) -> Iterator[Read]:
        def read(rows: slice, columns: slice, buffer: Array) -> Array:
            block = as_matrix(self.array[rows, columns], self.name)
            if block.shape != (rows.stop - rows.start, columns.stop - columns.start):
                raise InputError(
                    f"{self.name} gave a block of shape {block.shape} for rows {rows.start} to "
                    f"{rows.stop}. Keep its shape as it is while it is being read."
                )
            return block

        yield read


def array_source(array: Any, name: str) -> Source:
    sliceable = isinstance(getattr(array, "dtype", None), np.dtype) and not hasattr(array, "nnz")
    if sliceable and (np.ma.isMaskedArray(array) or not isinstance(array, np.ndarray)):
        shape = tuple(array.shape)
        check_matrix(shape, array.dtype, name)
        chunks = _chunks(array)
        return SlicedSource(name=name, shape=shape, dtype=array.dtype, chunks=chunks, array=array)

    matrix = as_matrix(array, name)
    common: dict[str, Any] = {"name": name, "shape": matrix.shape, "dtype": matrix.dtype}
    # Dropping the pages of a copy-on-write map would discard its changes.
    if isinstance(array, np.memmap) and array.mode != "c" and hasattr(mmap, "MADV_DONTNEED"):
        pages: Any = array
        while isinstance(pages, np.ndarray):
            pages = pages.base
        if isinstance(pages, mmap.mmap):
            return MappedSource(**common, array=matrix, pages=pages)
    return ArraySource(**common, array=matrix)


def _chunks(array: Any) -> tuple[int, int] | None:
    match getattr(array, "chunks", None):
        case (int() as rows, int() as columns):
            return rows, columns
    return None
