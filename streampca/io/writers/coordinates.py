"""Headings become CF coordinates here, so that xarray reads them from NetCDF and Zarr."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streampca.core.arrays import Array
from streampca.core.labels import times
from streampca.core.labels.columns import Grid, unfolded
from streampca.core.labels.labels import TEXT, Labels, safe_name
from streampca.io.writers.writer import Headings, Layout


@dataclass(frozen=True)
class Coordinates:
    """These are the names of an array's dimensions, and the variables that label them.

    Each variable is ready to store: it names its dimensions, and its blocks hold text or plain
    numbers, none of which is masked.
    """

    dimensions: tuple[str, ...]
    variables: list[Labels]

    @classmethod
    def of(cls, layout: Layout, headings: Headings) -> "Coordinates":
        """Encode the headings under names that are safe and unique.

        A dimension that gave the rows, such as time, keeps its name.
        """
        columns = headings.columns
        grid = None if columns.names else columns.grid
        dimensions, variables = _of_grid(grid, layout) if grid else ([layout.column_dimension], [])
        if headings.own_names and columns.names:
            column_names = Labels.of(layout.column_dimension, np.array(columns.names, TEXT))
            variables.append(_encoded(column_names, (layout.column_dimension,)))
        elif not headings.own_names and "pc" not in (each.name for each in headings.labels):
            numbers = Labels.of("pc", np.arange(1, len(columns) + 1))
            variables.append(_encoded(numbers, (layout.column_dimension,)))
        taken = *layout.arrays.values(), "row", *dimensions, *(each.name for each in variables)
        if headings.grid:
            of_samples, of_rows = _of_samples(headings.grid, headings.labels, taken)
            return cls((*of_samples, *dimensions), of_rows + variables)
        names = unique_names((safe_name(each.name) for each in headings.labels), taken)
        of_rows = [replace(old, name=new) for old, new in zip(headings.labels, names, strict=True)]
        row = next((each.name for each in of_rows if is_dimension(each)), "row")
        return cls((row, *dimensions), [_encoded(each, (row,)) for each in of_rows] + variables)

    @property
    def attributes(self) -> dict[str, str]:
        """These are the attributes that tie the coordinates to the array that they describe."""
        names = [each.name for each in self.variables if not is_dimension(each)]
        return {"coordinates": " ".join(names)} if names else {}


def is_dimension(variable: Labels) -> bool:
    """Tell whether a variable is the coordinate of the dimension that has its name."""
    return variable.dimensions == (variable.name,)


def unique_names(names: Iterable[str], taken: Iterable[str]) -> list[str]:
    """Append underscores to each name until it differs from `taken` and from those before it."""
    unique, seen = [], set(taken)
    for name in names:
        while name in seen:
            name += "_"
        seen.add(name)
        unique.append(name)
    return unique


def _of_grid(grid: Grid, layout: Layout) -> tuple[list[str], list[Labels]]:
    """Return the dimensions of the columns' grid, and its coordinates as variables."""
    axis_names = [name or f"dim_{axis}" for axis, name in enumerate(grid.dimensions)]
    all_names = list(dict.fromkeys([*axis_names, *grid.coordinates]))
    safe = unique_names(map(safe_name, all_names), (layout.name, "row"))
    names = dict(zip(all_names, safe, strict=True))
    dimensions = unique_names((names[name] for name in axis_names), ())
    variables = [
        _encoded(
            Labels.of(names[name], each.values, attributes=each.attributes),
            tuple(dimensions[axis] for axis in each.axes),
        )
        for name, each in grid.coordinates.items()
    ]
    return dimensions, variables


def _of_samples(
    grid: Grid, labels: Sequence[Labels], taken: Sequence[str]
) -> tuple[list[str], list[Labels]]:
    """Return the dimensions of unfolded rows, and their labels as variables."""
    given = [name or f"row_{axis}" for axis, name in enumerate(grid.dimensions)]
    dimensions = unique_names(map(safe_name, given), taken)
    grid, variables = replace(grid, dimensions=tuple(dimensions)), list[Labels]()
    for each in labels:
        variable = unfolded(replace(each, name=safe_name(each.name)), grid)
        others = [*taken, *(earlier.name for earlier in variables)]
        (name,) = unique_names(
            [variable.name], others + ([] if is_dimension(variable) else dimensions)
        )
        variables.append(
            _encoded(replace(variable, name=name), tuple(map(str, variable.dimensions)))
        )
    return dimensions, variables


def _encoded(labels: Labels, dimensions: tuple[str, ...]) -> Labels:
    """Return labels as a variable along `dimensions`, with a fill value where they are masked.

    Integers and booleans are read once here, to learn whether they need a `_FillValue`. That
    attribute is a number, unlike the others.
    """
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
    """Return times as CF counts of the largest unit that holds them all, with NaT masked."""
    unit, units = times.coarsest_unit(labels.blocks())

    def blocks() -> Iterator[Array]:
        for block in labels.blocks():
            values = np.ma.getdata(block)
            missing = np.ma.getmaskarray(block) | np.isnat(values)
            yield np.ma.array(values.astype(unit).view("i8"), mask=missing)

    attributes = {**labels.attributes, "units": units, "calendar": labels.calendar}
    return replace(labels, dtype=np.dtype("i8"), blocks=blocks, attributes=attributes)
