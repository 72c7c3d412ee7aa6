"""Two grids can hold the same points in another order. This module finds one's in the other."""

import math
from collections.abc import Iterator

import numpy as np

from streampca.core.arrays import Array
from streampca.core.blocks import ABSENT
from streampca.core.labels.columns import FLOAT32_ROUNDING, Coordinate, Grid, position_in


def cells_in(ours: Grid, theirs: Grid) -> Array | None:
    """Return the place of each of our cells among theirs, or `ABSENT` where they lack it.

    The result is None if the coordinates that both have do not tell the cells apart.
    """
    size = math.prod(ours.shape)
    keys = np.zeros(size + math.prod(theirs.shape), np.int64)
    for one, other in _shared_codes(ours, theirs):
        codes = np.concatenate([_spread(ours, one), _spread(theirs, other)])
        keys = np.unique(keys * (codes.max() + 1) + codes, return_inverse=True)[1]
    own, found = keys[:size], keys[size:]
    if len(np.unique(own)) < len(own) or len(np.unique(found)) < len(found):
        return None
    places = np.full(keys.max() + 1, ABSENT)
    places[found] = np.arange(len(found))
    return places[own]


def _shared_codes(ours: Grid, theirs: Grid) -> Iterator[tuple[Coordinate, Coordinate]]:
    """Yield what places a cell in both grids, as whole numbers that are equal where it is.

    That is each coordinate that they share, and the index along any axis that has none.
    """
    covered: set[int] = set()
    for name, one in ours.coordinates.items():
        if other_name := ours.counterpart(name, theirs):
            other = theirs.coordinates[other_name]
            wraps = position_in(name, one.attributes) == "longitude"
            own, others = np.split(_codes(one.values, other.values, wraps), [one.values.size])
            covered |= set(one.axes)
            yield (
                Coordinate(one.axes, own.reshape(one.values.shape)),
                Coordinate(other.axes, others.reshape(other.values.shape)),
            )
    theirs_by_name = {each: at for at, each in enumerate(theirs.dimensions) if each}
    for axis, dimension in enumerate(ours.dimensions):
        at = theirs_by_name.get(dimension or "")
        if axis not in covered and at is not None and theirs.shape[at] == ours.shape[axis]:
            indices = np.arange(ours.shape[axis])
            yield Coordinate((axis,), indices), Coordinate((at,), indices)


def _codes(one: Array, other: Array, wraps: bool) -> Array:
    """Number the values of both, alike where they differ by no more than float32's rounding."""
    kinds = {one.dtype.kind, other.dtype.kind}
    if not kinds <= set("iuf"):
        both = [
            each.ravel() if kinds == {"M"} else each.ravel().astype(str) for each in (one, other)
        ]
        return np.unique(np.concatenate(both), return_inverse=True)[1]
    values = np.concatenate([one.ravel(), other.ravel()])
    tolerance = FLOAT32_ROUNDING * np.nanmax(np.abs(values), initial=0) if "f" in kinds else 0
    if wraps:
        values = (values.astype(np.float64) + tolerance) % 360
    distinct, places = np.unique(values, return_inverse=True)
    return np.append(0, np.cumsum(~(np.diff(distinct) <= tolerance)))[places]


def _spread(grid: Grid, coordinate: Coordinate) -> Array:
    return Grid(grid.shape, grid.dimensions, {"": coordinate}).in_each_cell("").ravel()
