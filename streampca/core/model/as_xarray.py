"""This module gives a model's components the shape of its input. Importing it imports xarray."""

from dataclasses import replace
from typing import Any

import numpy as np

from streampca.core.labels import times
from streampca.core.labels.columns import Columns, Coordinate, Grid
from streampca.core.model.data import Model, restored_columns, restored_places, widened
from streampca.core.model.loadings import (
    axis_shares,
    axis_variances,
    covariance_units,
    loadings,
    patterns,
)
from streampca.errors import InputError
from streampca.options.table import LoadingScale

try:
    import xarray
except ImportError:
    raise InputError("to_xarray needs xarray. Run: pip install xarray") from None


def components_as_xarray(model: Model, scaling: LoadingScale | None) -> Any:
    """Return the loadings as a `DataArray`, or with no `scaling` the components without weights.

    Columns that the model does not use are NaN.
    """
    columns = restored_columns(model)
    cells = blank_cells(columns)
    coordinates = dict(cells.coords)
    coordinates["component"] = np.arange(1, model.n_components + 1)
    coordinates.setdefault("pc", ("component", coordinates["component"]))
    attributes = {"model_id": model.id}
    if scaling is None:  # a nightly job's rotation has never been a part of these
        model = replace(model, rotation=None)
    elif scaling == "covariance" and (units := covariance_units(model)):
        attributes["units"] = units
    coordinates["explained_variance"] = "component", axis_variances(model).copy()
    coordinates["explained_variance_ratio"] = "component", axis_shares(model)
    found = loadings(model, scaling) if scaling else patterns(model)
    values = widened(found, restored_places(model), len(columns), np.nan).T
    return xarray.DataArray(
        values.reshape(model.n_components, *cells.shape),
        coordinates,
        ["component", *cells.dims],
        name="loadings" if scaling else "components",
        attrs=attributes,
    )


def blank_cells(columns: Columns) -> Any:
    """Return a blank `DataArray` with a cell for each column: on their grid, or by their names."""
    grid = (None if columns.names else columns.grid) or Grid((len(columns),), ("column",))
    dimensions = [name or f"dim_{axis}" for axis, name in enumerate(grid.dimensions)]
    coordinates: dict[str, Any] = {
        name: ([dimensions[axis] for axis in each.axes], *_decoded(each))
        for name, each in grid.coordinates.items()
    }
    if columns.names:
        coordinates["column"] = list(columns.names)
    return xarray.DataArray(np.empty(grid.shape, bool), coordinates, dimensions)


def _decoded(coordinate: Coordinate) -> tuple[Any, dict[str, str]]:
    """Return a coordinate's values and attributes, with cftime dates for an unusual calendar."""
    attributes = dict(coordinate.attributes)
    if coordinate.values.dtype.kind != "M":
        return coordinate.values, attributes
    calendar = attributes.pop("calendar", times.GREGORIAN)
    if times.same_calendar(calendar, times.GREGORIAN):
        return coordinate.values, attributes
    return times.as_dates(coordinate.values, calendar), attributes
