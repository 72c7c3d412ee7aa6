"""The weights of `--column-weights`: from latitudes, from an array beside the data, or from Python.

A missing weight is NaN, which matters only if its column is used.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from streampca import wording
from streampca.bind.axes import NOT_BESIDE, AxisGroup, at_first_step
from streampca.bind.spec import not_there
from streampca.core.arrays import Array, Floats
from streampca.core.labels.columns import Columns, Coordinate, Grid, position_in
from streampca.core.labels.labels import Labels
from streampca.errors import InputError
from streampca.findings import Finding, finding

_LATITUDE_NAMES = ("lat", "latitude", "nav_lat", "XLAT", "Latitude", "LATITUDE", "LAT")
_AREA = re.compile(
    r"(.*[\W_])?(cell|grid|[tu])?area(cell.?|[\W_].*)?|k?m(\^|\*\*)?2", re.IGNORECASE
)
_POLE_DEGREES = 1e-5  # about a metre, and above float32's rounding of a right angle


def named_weights(
    wanted: str | None, samples: AxisGroup, features: AxisGroup
) -> tuple[Array | None, list[Finding]]:
    """Return each column's weight, from the array `wanted` or the latitudes, and any doubt."""
    if wanted is None:
        return None, []
    name = features.owner
    if wanted == "coslat":
        usual = filter(None, map(features.find, _LATITUDE_NAMES))
        candidates = [
            each
            for each in (*features.array.coordinates, *usual)
            if position_in(each.name, each.attributes) == "latitude"
        ]
        candidates.sort(key=lambda each: not position_in("", each.attributes))  # by name last
    elif found := features.find(wanted):
        candidates = [found]
    else:
        raise not_there("column_weights", wanted, NOT_BESIDE.format(name))
    if along := list(features.along(at_first_step(each, samples) for each in candidates)):
        places, labels = along[0]
        spread = Coordinate(places, _numbers(labels.values(), labels.name, name))
        grid = Grid(features.shape, features.dimensions, {labels.name: spread})
        values = grid.in_each_cell(labels.name).ravel()
    elif candidates:
        labels = features.checked(candidates[0], "column_weights")
        values = _numbers(labels.values(), labels.name, name).ravel()
    else:
        raise InputError(
            f"{name} has no latitudes for --column-weights coslat. Give them the units "
            "degrees_north, or give the name of an array of weights."
        )
    if wanted == "coslat":
        return _of_latitudes(values, labels, name), []
    notes = (
        [finding("areas", label=labels.name)] if _is_area(labels.name, labels.attributes) else []
    )
    return _checked(values, labels.name, name), notes


def _numbers(values: Array, label: str, owner: str) -> Floats:
    """Return weights as float64, with NaN where they are masked."""
    if values.dtype.kind not in "biuf":
        raise InputError(f"{label} for {owner} holds no numbers. Give --column-weights numbers.")
    return np.ma.filled(values.astype(np.float64), np.nan)


def _checked(weights: Floats, label: str, owner: str) -> Floats:
    """Return the weights, unless any is negative or infinite."""
    if (wrong := (weights < 0) | np.isinf(weights)).any():
        raise InputError(
            f"{label} for {owner} holds {weights[wrong][0]:g}, at {int(wrong.argmax())} (counting "
            "from 0). Give --column-weights finite numbers, 0 or more."
        )
    return weights


def _is_area(name: str, attributes: Mapping[str, Any]) -> bool:
    """Tell whether weights are described as areas, which the variances would take squared."""
    said = name, *(str(attributes.get(key, "")) for key in ("units", "standard_name"))
    return any(map(_AREA.fullmatch, said)) and not re.search("sqrt|root", name, re.IGNORECASE)


def given_weight_notes(values: Any, columns: Columns) -> list[Finding]:
    """Doubt a `DataArray` or a series of weights that is described as areas.

    Their square roots keep that description, so weights that go as the root of the cosine of the
    latitude pass.
    """
    name = str(getattr(values, "name", None) or "its array")
    if not _is_area(name, getattr(values, "attrs", {})):
        return []
    grid = columns.grid
    for label, each in grid.coordinates.items() if grid else ():
        if grid and position_in(label, each.attributes) == "latitude":
            weights = given_weights(values, columns, (), "the input")
            cosines = np.cos(np.radians(grid.in_each_cell(label).ravel()))
            if _go_as_roots(weights, cosines):
                return []
    return [finding("areas.given", label=name)]


def _go_as_roots(weights: Floats, cosines: Floats) -> bool:
    """Tell whether the power of the cosines that fits the weights best is about a half."""
    known = (weights > 0) & (cosines > 0.01)
    if not known.any() or np.ptp(cosines[known]) < 1e-4:
        return False
    power = np.polyfit(np.log(cosines[known]), np.log(weights[known]), 1)[0]
    return bool(abs(power - 0.5) < 0.2)


def _of_latitudes(values: Floats, latitudes: Labels, owner: str) -> Floats:
    """Return the square roots of the cosines, so that each cell's variance counts by its area."""
    in_radians = latitudes.attributes.get("units", "").startswith("rad")
    from_pole = 90 - np.abs(np.degrees(values) if in_radians else values)
    if (wrong := from_pole < -100 * _POLE_DEGREES).any():
        raise InputError(
            f"{latitudes.name} for {owner} holds {values[wrong][0]:g}, which is no latitude. "
            "Correct it, or give --column-weights the name of an array of weights."
        )
    return np.sqrt(np.sin(np.radians(np.where(from_pole < _POLE_DEGREES, 0, from_pole))))


def given_weights(values: Any, columns: Columns, others: Collection[int], owner: str) -> Floats:
    """Return a weight for each of the input's columns, from values given in Python.

    There may be one for every column, or one for each that holds numbers. `others` are the places
    of those that do not.
    """
    weights = _numbers(np.ma.asarray(values), "column_weights", owner)
    places = np.setdiff1d(np.arange(columns.total), list(others))
    grid, names = columns.grid, getattr(values, "dims", None)
    if grid and names and set(names) <= set(grid.dimensions):
        weights = _on_grid(weights, values, grid, owner)
    elif grid and not names and weights.shape == grid.shape:
        weights = weights.ravel()
    elif columns.names and (labels := _labels_of(values)):
        own = [columns.names[place] for place in places] if others else list(columns.names)
        if labels != own and sorted(labels) == sorted(own):
            raise InputError(
                f"column_weights names the columns of {owner} in another order. Reorder it."
            )
    if weights.shape not in ((columns.total,), places.shape):
        found = f"{' x '.join(names)} ({wording.shape(weights.shape)})" if names else ""
        raise InputError(
            f"column_weights is {found or wording.shape(weights.shape)}, and the columns of "
            f"{owner} are {grid or len(places)}. Give one weight for each, in their order."
        )
    whole = np.full(columns.total, np.nan)
    whole[places if len(weights) < columns.total else slice(None)] = weights
    return _checked(whole, "column_weights", owner)


def _on_grid(weights: Floats, array: Any, grid: Grid, owner: str) -> Floats:
    """Spread a `DataArray` along the dimensions that it lacks, if its coordinates agree."""
    axes = tuple(map(grid.dimensions.index, array.dims))
    if weights.shape != tuple(grid.shape[axis] for axis in axes):
        return weights
    coordinates = {
        name: Coordinate((axis,), array[name].values)
        for axis, name in zip(axes, array.dims, strict=True)
        if name in array.coords and array[name].dtype.kind in "iuf"
    }
    if difference := grid.difference(replace(grid, coordinates=coordinates)):
        raise InputError(
            f"column_weights is on another grid than {owner}: {difference}. Put it on the same."
        )
    return replace(grid, coordinates={"": Coordinate(axes, weights)}).in_each_cell("").ravel()


def _labels_of(values: Any) -> list[str]:
    """Return the index of a series or of a one-dimensional `DataArray`, or else nothing."""
    series = values.to_series() if hasattr(values, "dims") else values
    return list(map(str, series.keys())) if hasattr(series, "keys") else []
