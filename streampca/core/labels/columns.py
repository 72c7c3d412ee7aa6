"""A matrix's columns, and the grids of axes that are flattened to give its columns or its rows.

Two grids can hold the same cells in another order, and `cells_in` matches them. The functions from
`grid_text` on serve rows that come from several sample axes.
"""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from streampca import wording
from streampca.core.arrays import ABSENT, Array
from streampca.core.labels.labels import LABELS_AT_ONCE, Labels
from streampca.core.labels.units import canonical_units

FLOAT32_ROUNDING = 2.0**-22  # of a coordinate's largest value, with room to spare
DESCRIPTIONS = ("units", "standard_name", "long_name")  # CF's attributes for what values are
LEVEL = "scalar_level"  # the attribute that records the one height or depth of all the values
_POSITIONS = {  # their usual names, and CF's units
    "latitude": (r"(nav_|x)?lat(itude)?", r"degrees?_?(north|N)"),
    "longitude": (r"(nav_|x)?lon(g|gitude)?", r"degrees?_?(east|E)"),
}
_OF_THE_FILE = re.compile(r"_.*|coordinates|CLASS|NAME")  # attributes that describe no projection
_ANGLE = re.compile(r"|(decimal.|arc.?)?(deg|rad|°).*|[NE]", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Coordinate:
    """A value, such as a latitude, for each cell along some axes of a grid."""

    axes: tuple[int, ...]  # of the grid
    values: Array
    attributes: Mapping[str, str] = field(default_factory=dict)


class Projection(NamedTuple):
    """A CF grid mapping: the variable whose attributes say where on Earth a grid lies."""

    name: str
    attributes: Mapping[str, Any]

    @classmethod
    def of(cls, name: str, stored: Mapping[str, Any]) -> "Projection":
        """Keep the attributes that are text or finite numbers, as JSON can hold them."""
        attributes = {}
        for key, value in stored.items():
            values = np.ravel(value.decode(errors="replace") if isinstance(value, bytes) else value)
            are_numbers = values.dtype.kind in "iuf" and np.isfinite(values).all()
            is_plain = are_numbers or (values.dtype.kind == "U" and values.size == 1)
            if is_plain and values.size and not _OF_THE_FILE.fullmatch(key):
                attributes[key] = values.tolist() if values[1:].size else values.item()
        return cls(name, attributes)

    def for_other_cells(self) -> "Projection":
        """Leave out GDAL's record of where the first cell lies, which coordinates also tell."""
        kept = {key: each for key, each in self.attributes.items() if key != "GeoTransform"}
        return self._replace(attributes=kept)


@dataclass(frozen=True, eq=False)
class Grid:
    """The axes that were flattened, in C order, to give an input's columns or rows."""

    shape: tuple[int, ...]
    dimensions: tuple[str | None, ...]
    coordinates: Mapping[str, Coordinate] = field(default_factory=dict)
    projection: Projection | None = None

    def __str__(self) -> str:
        if not any(self.dimensions):
            return wording.shape(self.shape)
        named = " x ".join(name or "?" for name in self.dimensions)
        return f"{named} ({wording.shape(self.shape)})"

    def difference(self, other: "Grid") -> str | None:
        """Explain why a column is not the same cell in `other`, or return None if each one is.

        The explanation is a clause about `other`, such as "its lat runs the other way".
        """
        names, other_names = self.dimensions, other.dimensions
        if len(self.shape) != len(other.shape):
            flattened = min(len(self.shape), len(other.shape)) == 1
            same_cells = [n for n in self.shape if n > 1] == [n for n in other.shape if n > 1]
            if not (flattened or same_cells):
                return f"its columns are {other}, not {self}"
        elif self.shape != other.shape or any(
            name and name in names and names[axis] != name for axis, name in enumerate(other_names)
        ):
            return f"its columns are {other}, not {self}"
        for name, ours in self.coordinates.items():
            other_name = self.counterpart(name, other)
            if other_name is None:
                continue
            theirs = other.coordinates[other_name]
            laid_out_alike = self.shape == other.shape and ours.axes == theirs.axes
            if laid_out_alike and _are_alike(ours.values, theirs.values):
                continue
            expected, found = self.in_each_cell(name).ravel(), other.in_each_cell(other_name)
            if not _are_alike(expected, found.ravel()):
                flips = (np.flip(found, axis).ravel() for axis in theirs.axes)
                flipped = any(_are_alike(expected, flip) for flip in flips)
                return f"its {other_name} {'runs the other way' if flipped else 'has other values'}"
        return None

    def only_relabels(self, other: "Grid") -> bool:
        """Tell whether `other` has these axes, and differs at most in numbers that are no map's."""
        kept = {
            name: each
            for name, each in self.coordinates.items()
            if each.values.dtype.kind not in "iuf" or position_in(name, each.attributes)
        }
        return self.shape == other.shape and not replace(self, coordinates=kept).difference(other)

    def in_each_cell(self, name: str) -> Array:
        """Return the coordinate `name` as a read-only view that has the shape of the grid."""
        coordinate = self.coordinates[name]
        shape = [length if axis in coordinate.axes else 1 for axis, length in enumerate(self.shape)]
        in_order = coordinate.values.transpose(np.argsort(coordinate.axes))
        return np.broadcast_to(in_order.reshape(shape), self.shape)

    def counterpart(self, name: str, other: "Grid") -> str | None:
        """Return the name of the coordinate of `other` that matches ours, if it has one.

        The names may differ, as `lat` and `latitude` do.
        """
        if name in other.coordinates:
            return name
        position = position_in(name, self.coordinates[name].attributes)
        for candidate, each in other.coordinates.items() if position else ():
            if position_in(candidate, each.attributes) == position:
                return candidate
        ours, theirs = (
            [d for d, n in zip(grid.dimensions, grid.shape, strict=True) if n > 1]
            for grid in (self, other)
        )
        if len(ours) == len(theirs) and name in ours:
            renamed = theirs[ours.index(name)]
            return renamed if renamed in other.coordinates else None
        return None


@dataclass(frozen=True, eq=False)
class Columns:
    """Some or all of an input's columns, in the input's order."""

    total: int  # in the input
    names: tuple[str, ...] | None = None
    grid: Grid | None = None
    index: Array | None = None  # their positions, unless they are all there
    weights: Array | None = None  # from `--column-weights`
    ids: tuple[str, ...] | None = None  # that tell them apart where names may not, as for genes
    units: str | None = None  # of the values, or of each variable's where those differ
    attributes: Mapping[str, str] | None = None  # of `DESCRIPTIONS`, that hold for all the values
    alleles: tuple[str, ...] | None = None  # of variants: the one that is counted, "/", the other
    # Those that count in a row's total, if labels that were computed from the rows chose them.
    spanned: "Columns | None" = None

    def __len__(self) -> int:
        return self.total if self.index is None else len(self.index)

    @property
    def places(self) -> Array:
        """Position of each column in the input."""
        return np.arange(self.total) if self.index is None else self.index

    @property
    def coordinate(self) -> Coordinate | None:
        """Coordinate of the input's one axis of columns, or None if there is no such."""
        grid = self.grid
        if grid is None or len(grid.shape) != 1:
            return None
        return grid.coordinates.get(grid.dimensions[0] or "")

    def only(self, positions: Array) -> "Columns":
        """Return the columns at `positions` among these. The positions must be increasing."""
        if len(positions) == len(self):
            return self
        names, ids, alleles = (
            texts and tuple(map(texts.__getitem__, positions.tolist()))
            for texts in (self.names, self.ids, self.alleles)
        )
        index, weights = self.places[positions], self.weights
        weights = None if weights is None else weights[positions]
        return replace(self, index=index, names=names, weights=weights, ids=ids, alleles=alleles)

    def label(self, position: int) -> str:
        """Name a column for a message, by its quoted name or else its position in the input."""
        if self.names:
            return repr(self.names[position])
        return str(position if self.index is None else self.index[position])

    def described(self, position: int) -> str:
        """Return a column's label, followed by its cell if it lies on a grid of several axes."""
        if self.names or not self.grid or len(self.grid.shape) < 2:
            return self.label(position)
        indices = np.unravel_index(self.places[position], self.grid.shape)
        cell = zip(self.grid.dimensions, indices, strict=True)
        spelt = ", ".join(f"{name} {at}" if name else str(at) for name, at in cell)
        return f"{self.label(position)} [{spelt}]"


def shared_attributes(parts: Iterable[Columns]) -> dict[str, str] | None:
    """Return the attributes on which all of `parts` agree, or None if there are none."""
    first, *others = (each.attributes or {} for each in parts)
    shared = {key: text for key, text in first.items() if all(o.get(key) == text for o in others)}
    return shared or None


def other_labels(ours: Columns, theirs: Columns, *, by_place: bool = True) -> tuple[str, ...]:
    """Spell their labels and then ours, if the two differ, or else return nothing.

    Levels and the units of coordinates are compared, and if `by_place` the coordinates' numbers.
    """
    levels = [(each.attributes or {}).get(LEVEL) for each in (theirs, ours)]
    if all(levels) and levels[0] != levels[1]:
        return tuple(f"level {each}" for each in levels)
    if not (ours.grid and theirs.grid):
        return ()
    for name, one in ours.grid.coordinates.items():
        other_name = ours.grid.counterpart(name, theirs.grid)
        if not other_name or position_in(name, one.attributes):
            continue
        both = theirs.grid.coordinates[other_name], one
        if any(each.values.dtype.kind not in "iuf" for each in both):
            continue
        units = [each.attributes.get("units", "") for each in both]
        differ = all(units) and len(set(map(canonical_units, units))) > 1
        if not differ and by_place and ours.grid.shape == theirs.grid.shape:
            cells = ours.grid.in_each_cell(name), theirs.grid.in_each_cell(other_name)
            differ = not (_are_alike(one.values, both[0].values) or _are_alike(*cells))
        if differ:
            return tuple(
                f"{name} = {each.values.flat[0]:.7g} to {each.values.flat[-1]:.7g} {unit}".rstrip()
                for each, unit in zip(both, units, strict=True)
            )
    return ()


def position_in(name: str, attributes: Mapping[str, str]) -> str | None:
    """Return "latitude" or "longitude" if a coordinate is one of those, and otherwise None.

    Its name counts only if neither its units nor its standard name say that it is something else.
    """
    units, standard = attributes.get("units", ""), attributes.get("standard_name", "")
    for position, (_, own_units) in _POSITIONS.items():
        if standard == position or re.fullmatch(own_units, units):
            return position
    for position, (names, _) in _POSITIONS.items():
        may_be = _ANGLE.fullmatch(units) and (not standard or position[:3] in standard.lower())
        if may_be and re.fullmatch(names, name.lower()):
            return position
    return None


def unwrapped(longitudes: Array, wanted: Array) -> Array:
    """Move the seam of the longitudes into the widest gap among the `wanted`, if one stands out."""
    circle = np.unique(wanted % 360)
    gaps = np.diff(circle, prepend=circle[-1] - 360)
    if len(gaps) > 1 and gaps.max() < 1.5 * np.sort(gaps)[-2]:
        return longitudes
    west = circle[gaps.argmax()]
    return (longitudes % 360 - west) % 360 + (west - 360 if west >= 180 else west)  # type: ignore[no-any-return]


def cropped(grid: Grid, places: Array) -> tuple[Grid, Array]:
    """Cut a map down to the box around some cells, and return it with their places in it.

    A box that lies across the grid's seam is put together, with longitudes that keep rising.
    """
    cells, coordinates = list(np.unravel_index(places, grid.shape)), dict(grid.coordinates)
    kept = [np.arange(length) for length in grid.shape]
    for name, own in grid.coordinates.items():
        position, (axis, *others) = position_in(name, own.attributes), own.axes
        if (
            others
            or not position
            or name != grid.dimensions[axis]
            or own.values.dtype.kind not in "iuf"
        ):
            continue
        kept[axis] = np.arange(cells[axis].min(), cells[axis].max() + 1)
        if position == "longitude":
            values = unwrapped(own.values, own.values[cells[axis]])
            inside = np.flatnonzero(
                (values >= values[cells[axis]].min()) & (values <= values[cells[axis]].max())
            )
            if len(inside) < len(kept[axis]):
                kept[axis] = inside[values[inside].argsort(kind="stable")]
                coordinates[name] = replace(own, values=values)
        cells[axis] = (order := kept[axis].argsort())[
            kept[axis].searchsorted(cells[axis], sorter=order)
        ]
    if (shape := tuple(map(len, kept))) == grid.shape:
        return grid, places
    cut = {
        name: replace(each, values=each.values[np.ix_(*(kept[axis] for axis in each.axes))])
        for name, each in coordinates.items()
    }
    projection = grid.projection and grid.projection.for_other_cells()
    return Grid(shape, grid.dimensions, cut, projection), np.ravel_multi_index(cells, shape)


def _are_alike(one: Array, other: Array) -> bool:
    """Tell whether two coordinates have the same values.

    Floats may differ by float32's rounding, since tools store one grid in either type.
    """
    if one.shape != other.shape:
        return False
    kinds = {one.dtype.kind, other.dtype.kind}
    if "f" not in kinds or not kinds <= set("fiu"):
        return bool((one == other).all())
    tolerance = FLOAT32_ROUNDING * np.nanmax(np.abs(one), initial=0)
    return bool(np.isclose(one, other, rtol=0, atol=tolerance, equal_nan=True).all())


def cells_in(ours: Grid, theirs: Grid) -> Array | None:
    """Return the position of each cell of `ours` in `theirs`, or `ABSENT` where that lacks it.

    The result is None if the coordinates that both have do not tell the cells apart.
    """
    size = math.prod(ours.shape)
    keys = np.zeros(size + math.prod(theirs.shape), np.int64)
    for one, other in _shared_codes(ours, theirs):
        codes = np.concatenate([_flattened(ours, one), _flattened(theirs, other)])
        keys = np.unique(keys * (codes.max() + 1) + codes, return_inverse=True)[1]
    own, found = keys[:size], keys[size:]
    if len(np.unique(own)) < len(own) or len(np.unique(found)) < len(found):
        return None
    positions = np.full(keys.max() + 1, ABSENT)
    positions[found] = np.arange(len(found))
    return positions[own]


def _shared_codes(ours: Grid, theirs: Grid) -> Iterator[tuple[Coordinate, Coordinate]]:
    """Yield what locates a cell in both grids, as integers that are equal for one cell.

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
    distinct, positions = np.unique(values, return_inverse=True)
    return np.append(0, np.cumsum(~(np.diff(distinct) <= tolerance)))[positions]


def _flattened(grid: Grid, coordinate: Coordinate) -> Array:
    return Grid(grid.shape, grid.dimensions, {"": coordinate}).in_each_cell("").ravel()


def grid_text(grid: Grid) -> str:
    """Return a grid's shape, dimensions and projection as JSON, for outputs and models."""
    projection = {"projection": grid.projection} if grid.projection else {}
    return json.dumps({"shape": grid.shape, "dimensions": grid.dimensions, **projection})


def grid_in(text: str | None, rows: int) -> Grid | None:
    """Parse the JSON of `grid_text`. Return None without it, or if it has not `rows` cells."""
    found = json.loads(text or "null")
    if not found or math.prod(found["shape"]) != rows:
        return None
    projection = Projection(*found["projection"]) if "projection" in found else None
    return Grid(tuple(found["shape"]), tuple(found["dimensions"]), projection=projection)


def dimensions_in(text: str | None) -> tuple[str, ...]:
    """Return the names of the axes that `grid_text` has recorded."""
    return tuple(filter(None, json.loads(text)["dimensions"])) if text else ()


def cut_grid(grid: Grid, kept: Labels) -> Grid | None:
    """Return the grid of the rows whose numbers are `kept`, or None if they do not fill one."""
    are_used = [np.zeros(length, bool) for length in grid.shape]
    for numbers in kept.blocks():
        for used, indices in zip(are_used, np.unravel_index(numbers, grid.shape), strict=True):
            used[indices] = True
    shape = tuple(int(used.sum()) for used in are_used)
    projection = grid.projection and grid.projection.for_other_cells()
    return (
        Grid(shape, grid.dimensions, {}, projection) if math.prod(shape) == kept.shape[0] else None
    )


def stacked_grid(grids: Sequence[Grid | None]) -> Grid | None:
    """Join grids along their first axis, or return None if they differ in any other."""
    known = [each for each in grids if each]
    if len(known) < len(grids) or len({(each.shape[1:], each.dimensions) for each in known}) != 1:
        return None
    if not known[1:]:
        return known[0]
    shared, *others = (each.projection and each.projection.for_other_cells() for each in known)
    shape = sum(each.shape[0] for each in known), *known[0].shape[1:]
    return Grid(
        shape, known[0].dimensions, {}, shared if all(p == shared for p in others) else None
    )


def unfolded(labels: Labels, grid: Grid) -> Labels:
    """Return row labels along the one axis that they vary with, or else in the grid's shape."""
    if found := along_one_axis(labels, grid):
        axis, values = found
        dimensions = grid.dimensions[axis : axis + 1]
        return replace(
            labels, shape=values.shape, dimensions=dimensions, blocks=Labels.of("", values).blocks
        )
    inner = max(math.prod(grid.shape[1:]), 1)

    def blocks() -> Iterator[Array]:
        for block in labels.in_blocks_of(inner * max(LABELS_AT_ONCE // inner, 1)):
            yield block.reshape(-1, *grid.shape[1:])

    return replace(labels, shape=grid.shape, dimensions=grid.dimensions, blocks=blocks)


def along_one_axis(labels: Labels, grid: Grid) -> tuple[int, Array] | None:
    """Return an axis that decides these row labels by itself, and their values along it.

    Of several, it is the one that has their name, or else the longest.
    """
    axes = sorted(
        range(len(grid.shape)), key=lambda at: (grid.dimensions[at] != labels.name, -grid.shape[at])
    )
    tables, first_row = {axis: np.ma.masked_all(grid.shape[axis], labels.dtype) for axis in axes}, 0
    for block in labels.blocks():
        rows = np.arange(first_row, first_row := first_row + len(block))
        for axis, table in list(tables.items()):
            stride = math.prod(grid.shape[axis + 1 :])
            indices = rows // stride % len(table)
            is_first = rows == indices * stride
            table[indices[is_first]] = block[is_first]
            if not _are_equal(table[indices], block):
                del tables[axis]
        if not tables:
            return None
    return next(iter(tables.items()))


def _are_equal(one: Array, other: Array) -> bool:
    absent, ours, theirs = np.ma.getmaskarray(one), np.ma.getdata(one), np.ma.getdata(other)
    same = (ours == theirs) | ((ours != ours) & (theirs != theirs))  # NaN and NaT equal nothing
    return bool(((absent == np.ma.getmaskarray(other)) & (absent | same)).all())
