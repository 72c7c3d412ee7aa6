"""Headings as CF coordinates, the way that xarray reads them from NetCDF and Zarr."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streampca.core.arrays import Array
from streampca.core.labels import times
from streampca.core.labels.columns import Grid
from streampca.core.labels.labels import TEXT, Labels, safe_name
from streampca.outputs.writer import Headings, Layout


@dataclass(frozen=True)
class Coordinates:
    dimensions: tuple[str, ...]
    variables: list[Labels]

    @classmethod
    def of(cls, layout: Layout, headings: Headings) -> "Coordinates":
        """A dimension that gave the rows, such as time, keeps its name."""
        columns = headings.columns
        grid = None if columns.names else columns.grid
        dimensions, variables = _of_grid(grid, layout) if grid else ([layout.column_dimension], [])
        if headings.own_names and columns.names:
            column_names = Labels.of(layout.column_dimension, np.array(columns.names, TEXT))
            variables.append(_encoded(column_names, (layout.column_dimension,)))
        taken = *layout.arrays.values(), "row", *dimensions, *(each.name for each in variables)
        names = unique_names((safe_name(each.name) for each in headings.labels), taken)
        of_rows = [replace(old, name=new) for old, new in zip(headings.labels, names, strict=True)]
        row = next((each.name for each in of_rows if is_dimension(each)), "row")
        return cls((row, *dimensions), [_encoded(each, (row,)) for each in of_rows] + variables)

    @property
    def attributes(self) -> dict[str, str]:
        """For the array that they describe."""
        names = [each.name for each in self.variables if not is_dimension(each)]
        return {"coordinates": " ".join(names)} if names else {}


def is_dimension(variable: Labels) -> bool:
    return variable.dimensions == (variable.name,)


def unique_names(names: Iterable[str], taken: Iterable[str]) -> list[str]:
    unique, seen = [], set(taken)
    for name in names:
        while name in seen:
            name += "_"
        seen.add(name)
        unique.append(name)
    return unique


def _of_grid(grid: Grid, layout: Layout) -> tuple[list[str], list[Labels]]:
    own = [name or f"dim_{axis}" for axis, name in enumerate(grid.dimensions)]
    everything = list(dict.fromkeys([*own, *grid.coordinates]))
    safe = unique_names(map(safe_name, everything), (layout.name, "row"))
    names = dict(zip(everything, safe, strict=True))
    dimensions = unique_names((names[name] for name in own), ())
    variables = [
        _encoded(
            Labels.of(names[name], each.values, attributes=each.attributes),
            tuple(dimensions[axis] for axis in each.axes),
        )
        for name, each in grid.coordinates.items()
    ]
    return dimensions, variables


def _encoded(labels: Labels, dimensions: tuple[str, ...]) -> Labels:
    if labels.dtype.kind == "M":
        labels = _as_time_counts(labels)
    attributes: dict[str, Any] = dict(labels.attributes)
    dtype = labels.dtype
    fill: Any = "" if dtype == TEXT else 0
    if dtype.kind == "f":
        dtype, fill = np.dtype("f4" if dtype.itemsize <= 4 else "f8"), np.nan
    elif dtype.kind in "biu" and any(map(np.ma.is_masked, labels.blocks())):
        dtype = np.dtype("u8" if dtype == "u8" else "i8")  # so that no label is the fill value
        attributes["_FillValue"] = fill = dtype.type(np.iinfo(dtype).min or np.iinfo(dtype).max)
    elif dtype.kind == "b":
        dtype, attributes["dtype"] = np.dtype("i1"), "bool"

    def blocks() -> Iterator[Array]:
        return (np.ma.filled(block.astype(dtype), fill) for block in labels.blocks())

    return replace(labels, dtype=dtype, blocks=blocks, dimensions=dimensions, attributes=attributes)


def _as_time_counts(labels: Labels) -> Labels:
    unit, units = times.coarsest_unit(labels.blocks())

    def blocks() -> Iterator[Array]:
        for block in labels.blocks():
            values = np.ma.getdata(block)
            missing = np.ma.getmaskarray(block) | np.isnat(values)
            yield np.ma.array(values.astype(unit).view("i8"), mask=missing)

    attributes = {**labels.attributes, "units": units, "calendar": labels.calendar}
    return replace(labels, dtype=np.dtype("i8"), blocks=blocks, attributes=attributes)
