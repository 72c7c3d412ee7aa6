"""Rectangles from a regular grid of chunks, whatever decodes them."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from streampca.core.arrays import Array, Order, carve
from streampca.sources.source import Read, Source, reading

Corner = tuple[int, int]  # the row and column of a chunk's first value

# load(corner, out, spare) returns that chunk.
#
# `out` is a contiguous array of the chunk's full shape, to decode into and return where the
# library allows. `spare` is `spare_bytes` of scratch, for the encoded bytes.
Load = Callable[[Corner, Array, Array], Array]

_NARROW_COLUMNS = 4


@dataclass(frozen=True, kw_only=True, eq=False)
class ChunkedSource(Source):
    chunks: tuple[int, int]
    chunk_order: Order = "C"

    @abstractmethod
    def open_chunks(self, upcoming: Iterable[Corner] | None) -> AbstractContextManager[Load]: ...

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunks) * self.dtype.itemsize

    @property
    def spare_bytes(self) -> int:
        return 0

    def buffer_bytes(self, rows: int) -> int:
        within_one_chunk = rows <= self.chunks[0] and self.shape[1] <= self.chunks[1]
        block = 0 if within_one_chunk else super().buffer_bytes(rows)
        return _aligned(self.spare_bytes) + _aligned(self.chunk_bytes) + block

    @contextmanager
    def open(self, upcoming: Iterable[slice] | None = None) -> Iterator[Read]:
        # Chunks of a few columns stay column-major: BLAS takes that, and transposing is slow.
        narrow = self.chunks[1] <= _NARROW_COLUMNS < min(self.shape[1], self.chunks[0])
        block_order: Order = "F" if narrow else self.chunk_order

        def read(rows: slice, columns: slice, buffer: Array) -> Array:
            spare, buffer = buffer[: self.spare_bytes], buffer[_aligned(self.spare_bytes) :]
            scratch = carve(buffer, self.chunks, self.dtype, self.chunk_order)
            parts = [
                (row, column, (rows_in_chunk, columns_in_chunk), (rows_in_block, columns_in_block))
                for row, rows_in_chunk, rows_in_block in _overlaps(rows, self.chunks[0])
                for column, columns_in_chunk, columns_in_block in _overlaps(columns, self.chunks[1])
            ]

            def decode(row: int, column: int, out: Array) -> Array:
                with reading(f"{self.name}, in the chunk at row {row}, column {column},"):
                    return load((row, column), out, spare)

            if len(parts) == 1:
                row, column, in_chunk, _ = parts[0]
                return decode(row, column, scratch)[in_chunk]

            shape = (rows.stop - rows.start, columns.stop - columns.start)
            block = carve(buffer[_aligned(self.chunk_bytes) :], shape, self.dtype, block_order)
            for row, column, in_chunk, in_block in parts:
                target = block[in_block]
                in_place = target.shape == self.chunks and target.flags[self.chunk_order]
                chunk = decode(row, column, target if in_place else scratch)
                if chunk is not target:
                    target[...] = chunk[in_chunk]
            return block

        corners = (
            (row, column)
            for rows in upcoming or ()
            for row, _, _ in _overlaps(rows, self.chunks[0])
            for column in range(0, self.shape[1], self.chunks[1])
        )
        with self.open_chunks(corners if upcoming else None) as load:
            yield read


def count_chunks(shape: tuple[int, ...], chunks: tuple[int, ...]) -> int:
    return math.prod(-(-length // chunk) for length, chunk in zip(shape, chunks, strict=True))


def _overlaps(wanted: slice, length: int) -> Iterator[tuple[int, slice, slice]]:
    """For each chunk along one axis: its start, and the overlap as it and `wanted` count it."""
    for first in range(wanted.start // length * length, wanted.stop, length):
        start, stop = max(first, wanted.start), min(first + length, wanted.stop)
        yield (
            first,
            slice(start - first, stop - first),
            slice(start - wanted.start, stop - wanted.start),
        )


def _aligned(n_bytes: int) -> int:
    return -(-n_bytes // 64) * 64
