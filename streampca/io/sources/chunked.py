"""This module assembles rectangles from a regular grid of chunks, whatever decodes them."""

import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np

from streampca.core.arrays import Array, Order, carve
from streampca.io.sources.axes import Axes, Box
from streampca.io.sources.source import Read, Rectangle, Source, aligned, reading, shape_of

Corner = tuple[int, ...]  # the position of a chunk's first value in the stored array
Load = Callable[[Corner, Array, Array], Array]  # see `ChunkedSource.open_chunks`

_NARROW_COLUMNS = 4


@dataclass(frozen=True)
class _Overlap:
    """An overlap is what one chunk gives to one box of a rectangle.

    `part` is where the box lies in the rectangle. Axes are in the matrix's order, `Axes.order`.
    """

    part: Rectangle
    box_shape: tuple[int, ...]
    in_box: Box
    in_chunk: Box


@dataclass(frozen=True, kw_only=True, eq=False)
class ChunkedSource(Source):
    """This source reads a chunked array of any rank. Subclasses load the chunks.

    `stored_chunks` is the shape of a chunk in the array, and `chunks` is its shape in the matrix.
    """

    axes: Axes
    stored_chunks: tuple[int, ...]
    chunks: tuple[int, int]
    chunk_order: Order = "C"
    needed: Array | None = None  # for each chunk along the column axes, unless all are

    is_plain = True

    @abstractmethod
    def open_chunks(self, upcoming: Iterable[Corner] | None) -> AbstractContextManager[Load]:
        """Open the array, and yield a function `load(corner, out, spare)` that returns a chunk.

        `out` is a contiguous array of the chunk's full shape, to decode into and return where the
        library allows. `spare` is `spare_bytes` of scratch, for the encoded bytes. `upcoming`
        promises that just those chunks will be loaded, in that order.
        """

    @cached_property
    def chunk_bytes(self) -> int:
        return math.prod(self.stored_chunks) * self.dtype.itemsize

    @property
    def spare_bytes(self) -> int:
        return 0

    @property
    def column_run(self) -> int:
        return self.chunks[1]

    def needing(self, columns: Array) -> Source:
        needed = columns.reshape(self.axes.lengths(self.axes.others))
        for at, axis in enumerate(self.axes.others):
            starts = np.arange(0, self.axes.shape[axis], self.stored_chunks[axis])
            needed = np.logical_or.reduceat(needed, starts, axis=at)
        return replace(self, needed=None if needed.all() else needed)

    def buffer_bytes(self, rows: int, columns: int | None = None) -> int:
        one_chunk = rows <= self.chunks[0] and self.shape[1] <= self.chunks[1]
        block = 0 if one_chunk and self._is_a_matrix else super().buffer_bytes(rows, columns)
        return aligned(self.spare_bytes) + aligned(self.chunk_bytes) + block

    @contextmanager
    def open(self, upcoming: Iterable[Rectangle] | None = None) -> Iterator[Read]:
        order, block_order = self.axes.order, self._block_order

        def read(rows: slice, columns: slice, buffer: Array) -> Array:
            spare, buffer = buffer[: self.spare_bytes], buffer[aligned(self.spare_bytes) :]
            scratch = carve(buffer, self.stored_chunks, self.dtype, self.chunk_order)
            needed, shape = self._overlaps(rows, columns), shape_of(rows, columns)

            def decode(corner: Corner, out: Array) -> Array:
                try:  # rather than `with`, which for small chunks costs as much as loading them
                    return load(corner, out, spare)
                except Exception:
                    with reading(f"{self.name}, in the chunk at {corner},"):
                        raise

            if len(needed) == 1 and self._is_a_matrix and self.needed is None:
                ((corner, (overlap,)),) = needed.items()
                return decode(corner, scratch).transpose(order)[overlap.in_chunk].reshape(shape)

            block = carve(buffer[aligned(self.chunk_bytes) :], shape, self.dtype, block_order)
            if self.needed is not None:  # or what is left there might not unpack quietly
                block[...] = 0
            for corner, overlaps in needed.items():
                targets = [
                    block[each.part].reshape(each.box_shape, copy=False)[each.in_box]
                    for each in overlaps
                ]
                out = targets[0].transpose(self.axes.positions)
                in_place = out.shape == self.stored_chunks and out.flags[self.chunk_order]
                chunk = decode(corner, out if in_place else scratch)
                if chunk is not out:
                    for target, overlap in zip(targets, overlaps, strict=True):
                        target[...] = chunk.transpose(order)[overlap.in_chunk]
            return block

        corners = (corner for rectangle in upcoming or () for corner in self._overlaps(*rectangle))
        with self.open_chunks(corners if upcoming else None) as load:
            yield read

    @property
    def _is_a_matrix(self) -> bool:
        return len(self.stored_chunks) <= 2

    @property
    def _block_order(self) -> Order:
        """Blocks take the order of the chunks, since BLAS takes either and transposing is slow."""
        fastest = len(self.stored_chunks) - 1 if self.chunk_order == "C" else 0
        narrow = self.chunks[1] <= _NARROW_COLUMNS < min(self.shape[1], self.chunks[0])
        return "F" if narrow or fastest in self.axes.sample else "C"

    def _overlaps(self, rows: slice, columns: slice) -> dict[Corner, list[_Overlap]]:
        """Return what each chunk that the rectangle touches gives to it, by the chunk's corner."""
        chunk_shape = [self.stored_chunks[axis] for axis in self.axes.order]
        overlaps = defaultdict(list)
        for part, box in self.axes.boxes(rows, columns):
            box_shape = tuple(side.stop - side.start for side in box)
            for chunk in product(*map(_axis_overlaps, box, chunk_shape)):
                firsts, in_chunk, in_box = zip(*chunk, strict=True)
                corner = tuple(firsts[position] for position in self.axes.positions)
                if self._is_needed(corner):
                    overlaps[corner].append(_Overlap(part, box_shape, in_box, in_chunk))
        return overlaps

    def _is_needed(self, corner: Corner) -> bool:
        position = grid_position(corner, self.stored_chunks)
        return self.needed is None or self.needed[tuple(position[at] for at in self.axes.others)]


def chunk_grid(shape: tuple[int, ...], chunks: tuple[int, ...]) -> tuple[int, ...]:
    """Return the number of chunks along each axis."""
    return tuple(-(-length // chunk) for length, chunk in zip(shape, chunks, strict=True))


def count_chunks(shape: tuple[int, ...], chunks: tuple[int, ...]) -> int:
    return math.prod(chunk_grid(shape, chunks))


def grid_position(corner: Corner, chunks: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(first // chunk for first, chunk in zip(corner, chunks, strict=True))


def stored_lengths(
    corner: Corner, shape: tuple[int, ...], chunks: tuple[int, ...]
) -> tuple[int, ...]:
    """Return a chunk's shape without what lies past the array's edges."""
    return tuple(
        min(chunk, length - first)
        for first, length, chunk in zip(corner, shape, chunks, strict=True)
    )


def _axis_overlaps(wanted: slice, length: int) -> Iterator[tuple[int, slice, slice]]:
    """Yield each chunk's start along one axis, and its overlap with `wanted`.

    The overlap is given twice: counted from the start of the chunk, then from that of `wanted`.
    """
    for first in range(wanted.start // length * length, wanted.stop, length):
        start, stop = max(first, wanted.start), min(first + length, wanted.stop)
        in_chunk = slice(start - first, stop - first)
        yield first, in_chunk, slice(start - wanted.start, stop - wanted.start)
