"""This module reads plain bytes in which neither the rows nor the columns lie end to end."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.core.arrays import Array, Order
from streampca.io.sources.axes import Axes
from streampca.io.sources.chunked import ChunkedSource, Corner, Load, stored_lengths
from streampca.io.sources.flat import FlatSource
from streampca.io.sources.source import Source
from streampca.storage.fetching import fetching, fetching_bytes, requests_in_flight
from streampca.storage.places import Place

_LONGEST_RUN_BYTES = 1 << 20
_LEAST_RUN_BYTES = 1 << 14


@dataclass(frozen=True, kw_only=True, eq=False)
class StridedSource(ChunkedSource):
    """This source treats each run of the file that one read can fetch as a chunk."""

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

    `common` holds the fields of `Source` but for its shape, and also `place` and `offset`.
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
