"""Rasterisation of values on a grid, into a regular image with the coordinates of its edges."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from streampca.core.arrays import ABSENT, Array, Floats
from streampca.core.labels import times
from streampca.core.labels.columns import Coordinate, Grid, position_in, unwrapped

MOST_PIXELS = 40_000

_RASTER_LENGTH = 300  # along a side whose cells are of uneven sizes
_MOST_CELLS = 150_000  # that are placed by their own latitudes and longitudes
_PRESSURE_UNITS = ("Pa", "hPa", "mb", "mbar", "millibar", "millibars", "dbar")


@dataclass(frozen=True)
class Side:
    """One axis of a picture, from the outer edge of its first pixel to that of its last.

    Without a numeric coordinate, `ends` are counted in cells, which may have `texts`.
    """

    name: str
    ends: tuple[float, float]
    is_numbered: bool = True
    units: str = ""
    position: str | None = None  # latitude or longitude
    points_down: bool = False
    texts: Array | None = None


@dataclass(frozen=True)
class Picture:
    """Raster of values on two axes, perhaps averaged over blocks, with NaN where missing."""

    values: Floats
    sides: tuple[Side, Side]  # vertical and horizontal
    where: str = ""  # the slice taken along any further axes


def has_picture(grid: Grid) -> bool:
    """Tell whether a grid has two axes longer than 1, or cells with positions of their own."""
    return sum(length > 1 for length in grid.shape) >= 2 or bool(_cell_positions(grid))


def shown_axes(grid: Grid) -> tuple[int, ...]:
    """Return the axes of latitude and longitude, or else the longest two, vertical first."""
    if found := _cell_positions(grid):
        return tuple(sorted(grid.coordinates[found[0]].axes))
    positions = [_position_along(grid, axis) for axis in range(len(grid.shape))]

    def merit(axis: int) -> tuple[bool, int]:
        return grid.shape[axis] > 1 and bool(positions[axis]), grid.shape[axis]

    def across(axis: int) -> tuple[bool, bool, int]:
        is_x = positions[axis] == "longitude" or grid.dimensions[axis] in ("x", "X")
        return is_x, positions[axis] == "latitude", axis

    return tuple(sorted(sorted(range(len(grid.shape)), key=merit)[-2:], key=across))


def picture_on(grid: Grid, values: Floats, selected: Array | None = None) -> Picture:
    """Rasterise `values`, of the grid's shape, cropped to the cells that are `selected`.

    Along any further axes, the slice with the largest sum of squares is taken.
    """
    shown = shown_axes(grid)
    others = [axis for axis in range(values.ndim) if axis not in shown]
    order, last = (*others, *shown), tuple(range(-len(shown), 0))
    energy = np.nansum(values.transpose(order) ** 2, axis=last)
    cell = tuple(map(int, np.unravel_index(energy.argmax(), energy.shape)))
    selected = np.ones(values.shape, bool) if selected is None else selected
    plane, wanted = values.transpose(order)[cell], selected.transpose(order)[cell]
    wanted = wanted if wanted.any() else ~wanted
    where = cell_text(
        grid, {a: at for a, at in zip(others, cell, strict=True) if grid.shape[a] > 1}
    )
    if names := _cell_positions(grid):
        latitudes, longitudes = (grid.in_each_cell(name).transpose(order)[cell] for name in names)
        return replace(
            _nearest_cell_raster(plane, wanted, latitudes, longitudes, names), where=where
        )
    rows, down = _pixels_along(grid, shown[0], wanted.any(axis=1))
    columns, across = _pixels_along(grid, shown[1], wanted.any(axis=0))
    raster = plane[np.ix_(rows, columns)]
    raster[rows == ABSENT], raster[:, columns == ABSENT] = np.nan, np.nan
    return Picture(_downsampled(raster), (down, across), where)


def breaks_in(positions: Array) -> Array:
    """Flag the steps between positions that are far longer than their neighbours."""
    steps = np.abs(np.diff(positions)).astype(np.float64)
    beside = np.pad(steps, 1)
    return (steps > 2.5 * np.maximum(beside[:-2], beside[2:])) & (len(steps) > 2)


def cell_text(grid: Grid, indices: Mapping[int, int]) -> str:
    """Describe an index along each of some axes, by its coordinate where there is one."""
    return " ".join(_index_text(grid, axis, index) for axis, index in indices.items())


def degrees_text(degrees: float, position: str | None) -> str:
    """Format a latitude or a longitude, as in 30°N."""
    degrees, letters = (
        (degrees, "SN") if position == "latitude" else ((degrees + 180) % 360 - 180, "WE")
    )
    letter = "" if round(abs(degrees), 6) in (0, 180) else letters[bool(degrees > 0)]
    return f"{round(abs(degrees), 3):g}°{letter}"


def coordinate_along(grid: Grid, axis: int) -> tuple[str, Coordinate | None]:
    """Return an axis's name and its own coordinate, or else the first that lies along it."""
    name = grid.dimensions[axis] or ""
    along = {key: each for key, each in grid.coordinates.items() if each.axes == (axis,)}
    name = name if name in along else next(iter(along), name)
    return name, along.get(name)


def _index_text(grid: Grid, axis: int, index: int) -> str:
    name, own = coordinate_along(grid, axis)
    if own is None:
        return f"{name or f'axis {axis}'} {index}"
    (value,), position = (
        _coordinate_labels(replace(own, values=own.values[[index]])),
        _position_along(grid, axis),
    )
    if isinstance(value, str):
        return value
    if position:
        return degrees_text(float(value), position)
    text, units = (
        f"{value:.5g}" if isinstance(value, np.floating) else value,
        own.attributes.get("units"),
    )
    return f"{text} {units}" if units else f"{name} {text}"


def _position_along(grid: Grid, axis: int) -> str | None:
    """Return "latitude" or "longitude" if an axis is one of those, or else None."""
    name, own = coordinate_along(grid, axis)
    return position_in(name, own.attributes) if own else None


def _cell_positions(grid: Grid) -> tuple[str, ...]:
    """Return the names of a latitude and a longitude that share their axes, if there are such."""
    numeric = {k: each for k, each in grid.coordinates.items() if each.values.dtype.kind in "iuf"}
    found = {position_in(name, each.attributes): name for name, each in numeric.items()}
    names = tuple(found[each] for each in ("latitude", "longitude") if each in found)
    if len(names) < 2 or len({frozenset(numeric[name].axes) for name in names}) > 1:
        return ()
    north, east = (grid.in_each_cell(name) for name in names)
    known, rank = _are_valid_positions(north, east), len(numeric[names[0]].axes)
    if rank > 2 or known.mean() < 0.05 or not (np.ptp(north[known]) and np.ptp(east[known])):
        return ()
    from_equator = np.abs(north[known])
    is_polar = rank == 2 and from_equator.max() > 85 and from_equator.min() > 15
    return () if is_polar else names  # which latitude and longitude would smear


def _coordinate_labels(coordinate: Coordinate) -> Array:
    """Return a coordinate's values, with times formatted as text."""
    if coordinate.values.dtype.kind != "M":
        return coordinate.values
    texts = times.as_text(coordinate.values, coordinate.attributes.get("calendar", times.GREGORIAN))
    return np.array([text.removesuffix("T00:00:00") for text in texts], object)


def _pixels_along(grid: Grid, axis: int, wanted: Array) -> tuple[Array, Side]:
    """Return the cell for each pixel along an axis, from its lowest wanted one to its highest."""
    name, own = coordinate_along(grid, axis)
    is_numeric = own is not None and own.values.dtype.kind in "iuf"
    values = own.values.astype(np.float64) if own and is_numeric else np.zeros(len(wanted))
    if not own or not np.isfinite(values).all() or len(np.unique(values)) < max(len(values), 2):
        first, last = np.flatnonzero(wanted)[[0, -1]]
        cells = np.arange(first, last + 1)
        texts = _coordinate_labels(own)[cells] if own else None
        return cells, Side(name, (-0.5, len(cells) - 0.5), False, points_down=True, texts=texts)
    position, units = position_in(name, own.attributes), own.attributes.get("units", "")
    step = float(np.median(np.diff(np.sort(values))))
    values = unwrapped(values, values[wanted]) if position == "longitude" else values
    order = np.unique(values, return_index=True)[1]
    order = order[(values[order] >= values[wanted].min()) & (values[order] <= values[wanted].max())]
    centres = values[order]
    steps = np.diff(centres) if len(centres) > 1 else np.array([step])
    ends = centres[0] - steps[0] / 2, centres[-1] + steps[-1] / 2
    if np.ptp(steps) > 0.02 * steps.mean():
        pixels = np.linspace(*ends, 2 * max(_RASTER_LENGTH, len(order)) + 1)[1::2]
        nearest = ((centres[1:] + centres[:-1]) / 2).searchsorted(pixels)
        in_break = np.pad(breaks_in(centres), 1)[centres.searchsorted(pixels)]
        order = np.where(
            in_break & (np.abs(pixels - centres[nearest]) > step / 2), ABSENT, order[nearest]
        )
    is_down = own.attributes.get("positive") == "down" or units in _PRESSURE_UNITS
    return order, Side(name, ends, True, units, position, is_down)


def _nearest_cell_raster(
    values: Floats, wanted: Array, latitudes: Array, longitudes: Array, names: tuple[str, ...]
) -> Picture:
    """Give each pixel the value of the nearest cell, as far as that cell reaches."""
    from scipy.spatial import KDTree

    step = int(np.ceil((values.size / _MOST_CELLS) ** (1 / values.ndim)))
    used = np.zeros(values.shape, bool)
    used[(slice(None, None, step),) * values.ndim] = True
    used &= _are_valid_positions(latitudes, longitudes)
    north, east = latitudes[used].astype(np.float64), longitudes[used].astype(np.float64)
    shown = wanted[used] if wanted[used].any() else slice(None)
    tree = KDTree(points := np.column_stack([north, unwrapped(east, east[shown])]))
    lows, highs = points[shown].min(axis=0), points[shown].max(axis=0)
    pixel = float((highs - lows).max() or 1) / _RASTER_LENGTH
    # On a grid, the fourth neighbour lies along a cell's longer side.
    spacings = np.nan_to_num(tree.query(points, [2 if values.ndim == 1 else 5])[0][:, 0], posinf=0)
    usual = float(np.median(spacings))
    reaches = np.maximum(
        0.75 * spacings.clip(usual, (1 if values.ndim == 1 else 5) * usual), 2 * pixel
    )
    margin = reaches.min()
    axes = [
        np.arange(low - margin, high + margin, pixel) for low, high in zip(lows, highs, strict=True)
    ]
    distances, nearest = tree.query(np.stack(np.meshgrid(*axes, indexing="ij"), -1))
    raster = np.where(distances <= reaches[nearest], values[used][nearest], np.nan)
    down, across = (
        Side(name, (each[0] - pixel / 2, each[-1] + pixel / 2), position=position)
        for name, each, position in zip(names, axes, ("latitude", "longitude"), strict=True)
    )
    return Picture(_downsampled(raster), (down, across))


def _are_valid_positions(latitudes: Array, longitudes: Array) -> Array:
    """Flag the positions that are neither missing nor a fill value."""
    return (np.abs(latitudes) <= 90) & (np.abs(longitudes) <= 720)


@np.errstate(invalid="ignore")
def _downsampled(values: Floats) -> Floats:
    """Average blocks of cells, passing over NaN, so that about `MOST_PIXELS` at most remain."""
    step = max(round(np.sqrt(values.size / MOST_PIXELS)), 1)
    sums, counts = np.nan_to_num(values), np.isfinite(values).astype(np.float64)
    for axis, length in enumerate(values.shape):
        starts = np.arange(0, length, max(step, length // 400))
        sums, counts = (np.add.reduceat(each, starts, axis) for each in (sums, counts))
    return sums / counts
