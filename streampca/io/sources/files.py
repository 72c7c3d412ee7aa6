"""Sources for dense arrays in files, by storage layout.

`FlatSource` reads a contiguous matrix. `ChunkedSource` assembles rectangles from a regular grid of
chunks, whatever decodes them. `StridedSource` reads uncompressed values in which neither the rows
nor the columns are contiguous.
"""

import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from streampca.core.arrays import Array, Order, carve
from streampca.core.kernels.kernel import tiles
from streampca.io.sources.source import (
    Axes,
    Box,
    Read,
    Rectangle,
    Source,
    aligned,
    reading,
    shape_of,
)
from streampca.sizes import SIZES
from streampca.storage.fetching import REQUEST_BYTES, fetching, fetching_bytes, requests_in_flight
from streampca.storage.places import LocalPlace, Place
from streampca.storage.uncached import SLACK_BYTES, direct_reader

_LEAST_RUN_BYTES = 1 << 14  # column-major data takes one read a column, so make each worthwhile

Corner = tuple[int, ...]  # the position of a chunk's first value in the stored array
Load = Callable[[Corner, Array, Array], Array]  # see `ChunkedSource.open_chunks`

_NARROW_COLUMNS = 4  # chunks this narrow fill a column-major block faster
_LONGEST_RUN_BYTES = 1 << 20  # of a strided array


@dataclass(frozen=True, kw_only=True, eq=False)
class FlatSource(Source):
    """Row-major or column-major matrix that starts `offset` bytes into a file.

    `.npy` files and contiguous HDF5 datasets are stored so. It uses plain reads, because a memory
    map's pages would count against the budget.
    """

    place: Place
    offset: int
    order: Order = "C"

    is_plain = True

    @property
    def is_costly(self) -> bool:
        return self.place.most_requests > 1

    def band_rows(self, tile_rows: int) -> int:
        if self.order == "C":
            return tile_rows
        return tile_rows * max(_LEAST_RUN_BYTES // (tile_rows * self.dtype.itemsize), 1)

    @property
    def column_run(self) -> int:
        return self.shape[1] if self.order == "C" and self.place.copies else 1

    def buffer_bytes(self, rows: int, columns: int | None = None) -> int:
        slack = SLACK_BYTES if self._may_go_direct else 0
        return super().buffer_bytes(rows, None if self._reads_whole_rows else columns) + slack

    def library_bytes(self, rows: int) -> int:
        return fetching_bytes(self.place, self._run_bytes(rows))

    @contextmanager
    def open(self, upcoming: Iterable[Rectangle] | None = None) -> Iterator[Read]:
        def fetched(columns: slice) -> slice:
            return self.all_columns if self._reads_whole_rows else columns

        def read(rows: slice, columns: slice, buffer: Array) -> Array:
            filled, whole = 0, fetched(columns)
            runs = list(self._runs(rows, whole))
            if direct and len(runs) == 1 and (data := direct.read(*runs[0], buffer)) is not None:
                buffer, runs = data, []
            with reading(self.name):
                for offset, size in runs:
                    data = fetch((offset, size), buffer[filled:])
                    if self.place.copies:  # or it went straight into the buffer
                        buffer[filled : filled + size] = data
                    filled += size
            block = carve(buffer, shape_of(rows, whole), self.dtype, self.order)
            return block[:, columns.start - whole.start : columns.stop - whole.start]

        blocks = list(upcoming or ())
        runs = (run for rows, columns in blocks for run in self._runs(rows, fetched(columns)))
        longest = max((rows.stop - rows.start for rows, _ in blocks), default=0)
        in_flight = requests_in_flight(self.place, self._run_bytes(longest))
        with ExitStack() as exits:
            with reading(self.name):
                read_range = exits.enter_context(self.place.ranges())
            direct = None
            if self._may_go_direct and isinstance(self.place, LocalPlace):
                direct = exits.enter_context(direct_reader(self.place.path))
            ahead = runs if blocks else None
            fetch = exits.enter_context(
                fetching(lambda run, into: read_range(*run, into), ahead, in_flight)
            )
            yield read

    @property
    def _may_go_direct(self) -> bool:
        size = math.prod(self.shape) * self.dtype.itemsize
        return size >= SIZES.large_file_bytes and self.order == "C"

    @property
    def _reads_whole_rows(self) -> bool:
        """Whether reading whole rows is quicker than a separate read for part of each."""
        short = self.shape[1] * self.dtype.itemsize <= _LEAST_RUN_BYTES
        return self.order == "C" and (short or self.place.copies > 0)

    def _run_bytes(self, rows: int) -> int:
        """Return the length of the longest run of bytes in a read of this many rows."""
        if self.order == "F":
            return rows * self.dtype.itemsize * (1 if rows < self.shape[0] else self.shape[1])
        return min(rows, self._rows_a_run) * self.dtype.itemsize * self.shape[1]

    @property
    def _rows_a_run(self) -> int:
        """Most rows of a row-major matrix to ask for in one request."""
        row_bytes = self.shape[1] * self.dtype.itemsize
        return max(REQUEST_BYTES // row_bytes if self.place.copies else self.shape[0], 1)

    def _runs(self, rows: slice, columns: slice) -> Iterator[tuple[int, int]]:
        """Yield the offset and size of each run of bytes that the rectangle takes."""
        lines, along = (rows, columns) if self.order == "C" else (columns, rows)
        line_length = self.shape[1] if self.order == "C" else self.shape[0]
        item, length = self.dtype.itemsize, along.stop - along.start
        # Whole lines follow one another in the file.
        step = lines.stop - lines.start if length == line_length else 1
        step = min(step, self._rows_a_run) if self.order == "C" else step
        for run in tiles(lines.start, lines.stop, step):
            start = self.offset + (run.start * line_length + along.start) * item
            yield start, (run.stop - run.start) * length * item


@dataclass(frozen=True)
class _Overlap:
    """Intersection of one chunk with one box of a rectangle.

    `part` is where the box lies in the rectangle. Axes are in the matrix's order, `Axes.order`.
    """

    part: Rectangle
    box_shape: tuple[int, ...]
    in_box: Box
    in_chunk: Box


@dataclass(frozen=True, kw_only=True, eq=False)
class ChunkedSource(Source):
    """Chunked array of any rank. Subclasses supply `open_chunks`.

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
        """Size of the scratch space that loading one chunk needs for its encoded bytes."""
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
        return len(self.stored_chunks) <= 2 and len(self.axes.sample) < 2

    @property
    def _block_order(self) -> Order:
        """Memory order of blocks: the chunks', as BLAS takes either and transposing is slow."""
        fastest = len(self.stored_chunks) - 1 if self.chunk_order == "C" else 0
        narrow = self.chunks[1] <= _NARROW_COLUMNS < min(self.shape[1], self.chunks[0])
        return "F" if narrow or fastest in self.axes.sample else "C"

    def _overlaps(self, rows: slice, columns: slice) -> dict[Corner, list[_Overlap]]:
        """Return the rectangle's overlaps with each chunk that it touches, by chunk corner."""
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
    """Return the index in the chunk grid of the chunk at `corner`."""
    return tuple(first // chunk for first, chunk in zip(corner, chunks, strict=True))


def stored_lengths(
    corner: Corner, shape: tuple[int, ...], chunks: tuple[int, ...]
) -> tuple[int, ...]:
    """Return the shape of the chunk at `corner`, clipped to the array's edges."""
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


@dataclass(frozen=True, kw_only=True, eq=False)
class StridedSource(ChunkedSource):
    """Strided, uncompressed array, in which each run that one read can fetch counts as a chunk."""

    place: Place
    offset: int
    strides: tuple[int, ...]

    @property
    def spare_bytes(self) -> int:
        return self._span(self.stored_chunks)

    def library_bytes(self, rows: int) -> int:
        return fetching_bytes(self.place, self.spare_bytes)

    @contextmanager
    def open_chunks(self, upcoming: Iterable[Corner] | None) -> Iterator[Load]:
        def stored_bytes(corner: Corner, spare: Array | None) -> Array:
            size = self._span(stored_lengths(corner, self.axes.shape, self.stored_chunks))
            return self.place.read_range(self.offset + _dot(corner, self.strides), size, spare)

        def load(corner: Corner, out: Array, spare: Array) -> Array:
            shape = stored_lengths(corner, self.axes.shape, self.stored_chunks)
            return np.ndarray(shape, self.dtype, fetch(corner, spare), strides=self.strides)

        in_flight = requests_in_flight(self.place, self.spare_bytes)
        with fetching(stored_bytes, upcoming, in_flight) as fetch:
            yield load

    def _span(self, shape: tuple[int, ...]) -> int:
        """Return the bytes from the first value of a box of this shape to the end of its last."""
        return _dot([length - 1 for length in shape], self.strides) + self.dtype.itemsize


def packed_strides(shape: tuple[int, ...], item_bytes: int, order: Order = "C") -> tuple[int, ...]:
    """Return the strides, in bytes, of a contiguous array of this shape."""
    lengths = shape[::-1] if order == "C" else shape
    strides = np.cumprod([item_bytes, *lengths[:-1]]).tolist()
    return tuple(strides[::-1] if order == "C" else strides)


def plain_source(axes: Axes, strides: tuple[int, ...], **common: Any) -> Source:
    """Return a source for uncompressed values that are laid out by `strides`, in bytes.

    `common` holds `place`, `offset`, and the fields of `Source` other than `shape`.
    """
    item = common["dtype"].itemsize
    orders: dict[Order, tuple[int, ...]] = {"C": axes.order, "F": axes.others + axes.sample}
    for order, outermost_first in orders.items():
        packed = packed_strides(axes.lengths(outermost_first), item)
        by_axis = zip(outermost_first, packed, strict=True)
        is_packed = all(axes.shape[axis] == 1 or strides[axis] == step for axis, step in by_axis)
        if is_packed or not all(axes.shape):
            return FlatSource(**common, shape=axes.matrix_shape, order=order)

    pivot = axes.order[0]
    step = strides[pivot]
    along = min(_LONGEST_RUN_BYTES // step, max(1024, _LEAST_RUN_BYTES // step), axes.shape[pivot])
    chunks = [
        length if stride < step else 1 for length, stride in zip(axes.shape, strides, strict=True)
    ]
    chunks[pivot] = max(along, 1)
    return StridedSource(
        **common,
        shape=axes.matrix_shape,
        axes=axes,
        stored_chunks=tuple(chunks),
        chunks=axes.matrix_chunks(chunks),
        chunk_order="F" if strides[0] == item else "C",
        strides=strides,
    )


def _dot(one: Iterable[int], other: Iterable[int]) -> int:
    return sum(first * second for first, second in zip(one, other, strict=True))
