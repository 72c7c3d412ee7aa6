"""Headings as CF coordinates, the way that xarray reads them from NetCDF and Zarr."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streampca.core.arrays import Array
from streampca.core.labels import times
from streampca.core.labels.columns import Grid
from streampca.core.labels.labels import TEXT, Labels, safe_name
from streampca.outputs.writer import Headings, Layout


@dataclass(frozen=True)
class Variable:
    """Its blocks hold text or plain numbers, and none is masked."""

    labels: Labels
    dimensions: tuple[str, ...]
    attributes: dict[str, Any]

    @property
    def is_a_dimension(self) -> bool:
        return self.dimensions == (self.labels.name,)


@dataclass(frozen=True)
class Coordinates:
    dimensions: tuple[str, ...]
    variables: list[Variable]

    @classmethod
    def of(cls, layout: Layout, headings: Headings) -> "Coordinates":
        """A dimension that gave the rows, such as time, keeps its name."""
        columns = headings.columns
        grid = None if columns.names else columns.grid
        dimensions, variables = _of_grid(grid, layout) if grid else ([layout.column_dimension], [])
        if headings.own_names and columns.names:
            column_names = Labels.of(layout.column_dimension, np.array(columns.names, TEXT))
            variables.append(_encoded(column_names, (layout.column_dimension,)))
        taken = (
            *layout.arrays.values(),
            "row",
            *dimensions,
            *(each.labels.name for each in variables),
        )
        names = unique_names((safe_name(each.name) for each in headings.labels), taken)
        pairs = list(zip(names, headings.labels, strict=True))
        row = next((name for name, each in pairs if each.dimensions == (name,)), "row")
        of_rows = [_encoded(replace(each, name=name), (row,)) for name, each in pairs]
        return cls((row, *dimensions), of_rows + variables)

    @property
    def attributes(self) -> dict[str, str]:
        """For the array that they describe."""
        names = [each.labels.name for each in self.variables if not each.is_a_dimension]
        return {"coordinates": " ".join(names)} if names else {}


def unique_names(names: Iterable[str], taken: Iterable[str]) -> list[str]:
    unique, seen = [], set(taken)
    for name in names:
        while name in seen:
            name += "_"
        seen.add(name)
        unique.append(name)
    return unique


def _of_grid(grid: Grid, layout: Layout) -> tuple[list[str], list[Variable]]:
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


def _encoded(labels: Labels, dimensions: tuple[str, ...]) -> Variable:
    attributes: dict[str, Any] = dict(labels.attributes)
    dtype = labels.dtype
    convert: Callable[[Array], Array] = np.asanyarray
    absent: Any = np.nan
    if dtype == TEXT:
        absent = ""
    elif dtype.kind == "f":
        dtype = np.dtype("f4" if dtype.itemsize <= 4 else "f8")
    elif dtype.kind == "M":
        unit, attributes["units"] = times.coarsest_unit(labels.blocks())
        attributes["calendar"] = labels.calendar
        dtype, convert = np.dtype("i8"), _counting(unit)
    elif dtype.kind == "b":
        dtype = np.dtype("i1")

    if dtype.kind in "iu":
        absent = np.iinfo(dtype).min or np.iinfo(dtype).max
        if any(np.ma.is_masked(convert(block)) for block in labels.blocks()):
            dtype = np.dtype("u8" if dtype == "u8" else "i8")  # so that no label is the marker
            attributes["_FillValue"] = absent = dtype.type(
                np.iinfo(dtype).min or np.iinfo(dtype).max
            )
        elif labels.dtype.kind == "b":
            attributes["dtype"] = "bool"

    def blocks() -> Iterator[Array]:
        return (np.ma.filled(convert(block).astype(dtype), absent) for block in labels.blocks())

    return Variable(replace(labels, dtype=dtype, blocks=blocks), dimensions, attributes)


def _counting(unit: np.dtype[Any]) -> Callable[[Array], Array]:
    def counts(block: Array) -> Array:
        values = np.ma.getdata(block)
        absent = np.ma.getmaskarray(block) | np.isnat(values)
        return np.ma.array(values.astype(unit).view("i8"), mask=absent)

    return counts
