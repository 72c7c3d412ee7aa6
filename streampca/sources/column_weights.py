"""The values of `--column-weights`. A missing one is NaN, which matters only in a column used."""

from collections.abc import Collection
from typing import Any

import numpy as np

from streampca import wording
from streampca.core.arrays import Array, Floats
from streampca.core.columns import Columns
from streampca.core.labels import Labels
from streampca.errors import InputError

LATITUDE_NAMES = ("lat", "latitude", "nav_lat", "XLAT", "Latitude", "LATITUDE", "LAT")
_POLE_DEGREES = 1e-5  # about a metre, and above float32's rounding of a right angle


def numbers(values: Array, label: str, owner: str) -> Floats:
    if values.dtype.kind not in "biuf":
        raise InputError(f"{label} for {owner} holds no numbers. Give --column-weights numbers.")
    return np.ma.filled(values.astype(np.float64), np.nan)


def checked(weights: Floats, label: str, owner: str) -> Floats:
    if (wrong := (weights < 0) | np.isinf(weights)).any():
        raise InputError(
            f"{label} for {owner} holds {weights[wrong][0]:g}, at {int(wrong.argmax())} (counting "
            "from 0). Give --column-weights finite numbers, 0 or more."
        )
    return weights


def of_latitudes(values: Floats, latitudes: Labels, owner: str) -> Floats:
    """√cos, so that each cell's variance counts by its area."""
    in_radians = latitudes.attributes.get("units", "").startswith("rad")
    from_pole = 90 - np.abs(np.degrees(values) if in_radians else values)
    if (wrong := from_pole < -100 * _POLE_DEGREES).any():
        raise InputError(
            f"{latitudes.name} for {owner} holds {values[wrong][0]:g}, which is no latitude. "
            "Correct it, or give --column-weights the name of an array of weights."
        )
    return np.sqrt(np.sin(np.radians(np.where(from_pole < _POLE_DEGREES, 0, from_pole))))


def given(values: Any, columns: Columns, others: Collection[int], owner: str) -> Floats:
    """From Python: one for each of the input's columns, or for each that holds numbers."""
    weights = numbers(np.ma.asarray(values), "column_weights", owner)
    places = np.setdiff1d(np.arange(columns.total), list(others))
    grid, names = columns.grid, getattr(values, "dims", None)
    if grid and weights.shape == grid.shape and names in (None, grid.dimensions):
        weights = weights.ravel()
    if weights.shape not in ((columns.total,), places.shape):
        found = f"{' x '.join(names)} ({wording.shape(weights.shape)})" if names else ""
        raise InputError(
            f"column_weights is {found or wording.shape(weights.shape)}, and the columns of "
            f"{owner} are {grid or len(places)}. Give one weight for each, in their order."
        )
    whole = np.full(columns.total, np.nan)
    whole[places if len(weights) < columns.total else slice(None)] = weights
    return checked(whole, "column_weights", owner)
