"""This module flattens an array of any rank into a matrix."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from streampca import wording
from streampca.errors import InputError

Box = tuple[slice, ...]


@dataclass(frozen=True)
class Axes:
    """The `sample` axes of an array make a matrix's rows, and the others make its columns.

    Both groups of axes flatten in C order.
    """

    shape: tuple[int, ...]
    sample: tuple[int, ...] = (0,)

    @classmethod
    def chosen(
        cls,
        given: Sequence[int | str],
        shape: tuple[int, ...],
        dimensions: Sequence[str | None],
        name: str,
    ) -> "Axes":
        """Resolve the numbers or names that were given to `--sample-axes`, or refuse them."""
        sample = tuple(_axis(item, dimensions, name) for item in given)
        if len(set(sample)) < len(sample) or len(sample) == len(shape):
            raise InputError(
                f"{name} has {len(shape)} axes. Name each at most once in --sample-axes, and "
                "leave at least one for the columns."
            )
        return cls(shape, sample)

    @cached_property
    def others(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.sample)

    @cached_property
    def order(self) -> tuple[int, ...]:
        return self.sample + self.others

    @cached_property
    def positions(self) -> tuple[int, ...]:
        """This is the inverse of `order`: the position there of each stored axis."""
        return tuple(self.order.index(axis) for axis in range(len(self.shape)))

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return math.prod(self.lengths(self.sample)), math.prod(self.lengths(self.others))

    def lengths(self, axes: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in axes)

    def matrix_chunks(self, chunks: Sequence[int]) -> tuple[int, int]:
        """Return the shortest runs of rows and of columns that split no chunk."""

        def run(axes: tuple[int, ...]) -> int:
            while len(axes) > 1 and self.shape[axes[0]] == 1:
                axes = axes[1:]
            return max(chunks[axes[0]] * math.prod(self.lengths(axes[1:])), 1) if axes else 1

        return run(self.sample), run(self.others)

    def boxes(self, rows: slice, columns: slice) -> Iterator[tuple[tuple[slice, slice], Box]]:
        """Yield the boxes of the array that make up a rectangle of the matrix.

        Each item is a part of the rectangle, counted from its corner, and the box that holds that
        part, with its axes in `order`.
        """
        across = list(_boxes(columns.start, columns.stop, self.lengths(self.others), 0))
        for in_rows, row_box in _boxes(rows.start, rows.stop, self.lengths(self.sample), 0):
            for in_columns, column_box in across:
                yield (in_rows, in_columns), row_box + column_box


def _boxes(start: int, stop: int, shape: tuple[int, ...], done: int) -> Iterator[tuple[slice, Box]]:
    """Split a flat range of an array into boxes, and yield each after its span of the range.

    The range is the end of one slab, whole slabs, and the start of another. Spans are counted from
    `done`.
    """
    if not shape:
        yield slice(done, done + 1), ()
        return
    slab = math.prod(shape[1:])
    while start < stop:
        index, within = divmod(start, slab)
        whole = (stop - start) // slab
        if whole and not within:
            length = whole * slab
            box = slice(index, index + whole), *(slice(0, side) for side in shape[1:])
            yield slice(done, done + length), box
        else:
            length = min(stop - start, slab - within)
            for span, box in _boxes(within, within + length, shape[1:], done):
                yield span, (slice(index, index + 1), *box)
        start, done = start + length, done + length


def _axis(item: int | str, dimensions: Sequence[str | None], name: str) -> int:
    rank = len(dimensions)
    if item in dimensions:
        return dimensions.index(item)
    if str(item).removeprefix("-").isdecimal() and -rank <= int(item) < rank:
        return int(item) % rank
    known = [f"{axis} ({each})" if each else axis for axis, each in enumerate(dimensions)]
    raise InputError(
        f"{name} has no axis {item!r}. Give --sample-axes from among {wording.some(known)}."
    )
