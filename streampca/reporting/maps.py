"""A component is laid out as a picture where the columns lie on a grid of two or more axes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from streampca.core.arrays import Array, Floats
from streampca.core.labels import times
from streampca.core.labels.columns import Grid, position_in
from streampca.core.model.data import Model, unweighting, widened
from streampca.inputs.variables import VARIABLE

_MOST_PIXELS = 40_000


@dataclass(frozen=True)
class Side:
    """A side is one axis of the grid. It `rises` if its coordinate grows with the index."""

    name: str
    length: int
    values: Array | None  # of its own coordinate, if it has one
    position: str | None  # latitude or longitude
    rises: bool


@dataclass(frozen=True)
class Picture:
    """A picture holds a component's loadings on two axes of the grid, and NaN for any gap."""

    values: Floats  # perhaps averaged over blocks of cells
    sides: tuple[Side, Side]  # vertical and horizontal
    where: str  # the slice taken along any further axes


def has_pictures(model: Model) -> bool:
    """Tell whether the columns have no names, and lie on a grid with two axes longer than 1."""
    grid = model.selection.grid
    return not model.column_names and bool(grid and sum(n > 1 for n in grid.shape) >= 2)


def variables_of(model: Model) -> Sequence[int | None]:
    """Return the places of the variables that each have a map, or just None for the whole."""
    grid = model.selection.grid
    has_several = has_pictures(model) and grid and grid.dimensions[0] == VARIABLE and grid.shape[2:]
    return range(grid.shape[0]) if grid and has_several else [None]


def picture_of(model: Model, index: int, variable: int | None = None) -> Picture:
    """Lay a component out on the grid, without its column weights.

    Latitude and longitude are shown if there are any, and otherwise the longest axes. Along any
    further axes, the slice that holds most of the component is taken, within `variable` if given.
    """
    grid = model.selection.grid
    assert grid is not None
    loadings = model.components[index] * unweighting(model)
    cube = widened(loadings, model.column_index, model.input_columns, np.nan).reshape(grid.shape)
    if variable is not None:
        cube[np.arange(len(cube)) != variable] = np.nan
    sides = [_side(grid, axis) for axis in range(cube.ndim)]

    def merit(axis: int) -> tuple[bool, int]:
        return sides[axis].length > 1 and bool(sides[axis].position), sides[axis].length

    *others, one, two = sorted(range(cube.ndim), key=merit)
    shown = sorted((one, two), key=lambda axis: (sides[axis].position == "longitude", axis))
    cube = cube.transpose(*others, *shown)
    energy = np.nansum(cube**2, axis=(-2, -1))
    cell = np.unravel_index(energy.argmax(), energy.shape)
    where = (
        f"{sides[axis].name or f'axis {axis}'} {label_at(sides[axis], int(at))}"
        for axis, at in zip(others, cell, strict=True)
        if sides[axis].length > 1
    )
    return Picture(_downsampled(cube[cell]), (sides[shown[0]], sides[shown[1]]), ", ".join(where))


def label_at(side: Side, place: int) -> str:
    """Return the text for an index along a side: its coordinate there, or the index itself."""
    value = place if side.values is None else side.values[place]
    return f"{value:.4g}" if isinstance(value, np.floating) else str(value)


def _side(grid: Grid, axis: int) -> Side:
    name, length = grid.dimensions[axis] or "", grid.shape[axis]
    along = {key: each for key, each in grid.coordinates.items() if each.axes == (axis,)}
    if along:
        name = name if name in along else next(iter(along))
        values, attributes = along[name].values, along[name].attributes
        if values.dtype.kind == "M":
            values = times.as_text(values, attributes.get("calendar", times.GREGORIAN))
        rises = values.dtype.kind in "iuf" and values[-1] > values[0]
        return Side(name, length, values, position_in(name, attributes), bool(rises))
    # On a curvilinear grid, north is up if latitudes rise along this axis.
    latitudes = (
        grid.in_each_cell(key)
        for key, each in grid.coordinates.items()
        if position_in(key, each.attributes) == "latitude"
    )
    rises = any(np.nansum(each.take(-1, axis) - each.take(0, axis)) > 0 for each in latitudes)
    return Side(name, length, None, None, rises)


@np.errstate(invalid="ignore")
def _downsampled(values: Floats) -> Floats:
    """Average blocks of cells, passing over NaN, so that about `_MOST_PIXELS` at most remain."""
    step = int(np.ceil(np.sqrt(values.size / _MOST_PIXELS)))
    sums, counts = np.nan_to_num(values), np.isfinite(values).astype(np.float64)
    for axis, length in enumerate(values.shape):
        starts = np.arange(0, length, max(step, length // 400))
        sums, counts = (np.add.reduceat(each, starts, axis) for each in (sums, counts))
    return sums / counts
