"""The choice of an array's sample axes, and what its coordinates then say of rows and columns."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import psutil

from streampca import wording
from streampca.bind.spec import Spec, not_there
from streampca.bind.times import TIME_NAMES, middles_of, own_name
from streampca.core.arrays import Array
from streampca.core.labels.columns import Columns, Coordinate, Grid, position_in
from streampca.core.labels.labels import TEXT, Labels
from streampca.errors import InputError
from streampca.findings import Finding, finding
from streampca.io.labelled import LabelledArray, check_shape
from streampca.io.sources.source import Axes
from streampca.options.parsing import flag
from streampca.options.table import Options

NOT_BESIDE = "Beside {} there is no"  # opens the refusal of a name that an option gives
VERSIONS = "expver"  # ERA5's axis of final and preliminary data
_HORIZONTAL = re.compile(r"[xy]|r?lat|r?lon|l(at|ong)itude|(east|north)ing", re.IGNORECASE)
_OF_IMAGES = ("row", "col"), ("row", "column"), ("line", "sample"), ("height", "width")

# For each column, this is the least that choosing among them takes, and that using them all does.
_CHOOSING_BYTES, _USING_BYTES = 24, 100
_ALWAYS_DESCRIBED = 1 << 18  # columns, for which the plan gives the exact need


def chosen_axes(array: LabelledArray, spec: Spec) -> tuple[Axes, list[Finding]]:
    """Choose the sample axes, and return them with any doubt.

    A field at one time has none, and so is a single row, unless it is all that a fit is given.
    """
    name, shape, dimensions = array.name, array.shape, array.dimensions
    if len(shape) > 2 and spec.scores:  # as `--unfold` writes them
        along = dimensions.index("component") if "component" in dimensions else len(shape) - 1
        if shape[along] == spec.scores:
            return Axes(shape, tuple(axis for axis in range(len(shape)) if axis != along)), []
    has_time_axis = any(each.dtype.kind == "M" for each in array.coordinates)
    times = [] if has_time_axis else [each.name for each in array.declared.scalar_times]
    other_words = [each for each in TIME_NAMES if own_name(each, array) != each]
    if given := spec.sample_axes(dimensions, [*times, *other_words]):
        given = tuple(own_name(each, array) if isinstance(each, str) else each for each in given)
        if given[1:] and VERSIONS not in dimensions:  # which only the latest of several files has
            given = tuple(each for each in given if each != VERSIONS)
        if all(each in times for each in given):
            return Axes(shape, ()), []
        return Axes.chosen(given, shape, dimensions, name, is_variable(array, spec)), []
    usual = Axes.chosen((array.sample_axis,), shape, dimensions, name)
    if not times:
        return usual, []
    covered = {dimension for each in array.coordinates for dimension in each.dimensions}
    is_field = len(shape) > 2 or covered >= set(dimensions)
    has_company = spec.width not in (None, usual.matrix_shape[1])
    if is_field and (has_company or (spec.one_of_many and spec.width is None)):
        return Axes(shape, ()), []
    if spec.one_of_many or spec.width:
        return usual, [finding("sample-axes.moment", input=name, time=times[0])]
    axis = dimensions[array.sample_axis] or array.sample_axis
    return usual, [finding("sample-axes.alone", input=name, time=times[0], axis=axis)]


def is_variable(array: LabelledArray, spec: Spec) -> bool:
    """Tell whether an array is one of those set side by side, and so may be a single column."""
    return array.declared.is_variable or bool(spec.options.variables)


def horizontal_axes(dimensions: Sequence[str | None]) -> set[int]:
    """Return the axes that are named as those of a map or an image are."""
    words = [(name or "").lower().removesuffix("s") for name in dimensions]
    # Each of these words has other meanings alone, and so has the pair in a plain matrix.
    paired = {word for pair in _OF_IMAGES if words[2:] and {*pair} <= {*words} for word in pair}
    return {
        at
        for at, name in enumerate(dimensions)
        if _HORIZONTAL.fullmatch(name or "") or words[at] in paired
    }


def check_size(name: str, rows: int, columns: int, options: Options) -> None:
    """Refuse a matrix that is empty, past the limits, or whose list of columns is too large."""
    if not columns:
        raise InputError(f"{name} has no columns. Give an array with at least one.")
    check_shape(name, rows, columns)
    if columns <= _ALWAYS_DESCRIBED:
        return
    budget = options.memory or psutil.virtual_memory().total
    is_chosen = options.columns or options.exclude or options.column_mask or options.where
    if columns * (_CHOOSING_BYTES if is_chosen else _USING_BYTES) > budget:
        components = options.n_components if isinstance(options.n_components, int) else 1
        needed = 200_000_000 + columns * (400 + 32 * components)
        raise InputError(
            f"{name} needs about {wording.size(needed)} of memory for its {columns:,} columns, and "
            f"the budget is {wording.size(budget)}. Raise --memory to {-(-needed // 10**6)}MB or "
            "more, or check --sample-axes."
        )


@dataclass(frozen=True)
class AxisGroup:
    """The axes of an array that run over the rows, or those that run over the columns."""

    array: LabelledArray
    axes: tuple[int, ...]

    @property
    def owner(self) -> str:
        return self.array.name

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape[axis] for axis in self.axes)

    def __str__(self) -> str:
        names, meanings = self.array.dimensions, self.array.declared.axis_meanings
        if not self.axes:
            return "its one moment"
        spelt = (names[axis] or meanings.get(axis, f"axis {axis}") for axis in self.axes)
        return f"{' x '.join(spelt)} ({wording.shape(self.shape)})"

    @property
    def dimensions(self) -> tuple[str | None, ...]:
        return tuple(self.array.dimensions[axis] for axis in self.axes)

    @property
    def grid(self) -> Grid:
        """These axes without their coordinates, and with any projection if they span the map."""
        rank, named = len(self.array.shape), horizontal_axes(self.array.dimensions)
        spans_map = (named if len(named) > 1 else {rank - 2, rank - 1}) <= set(self.axes)
        projection = self.array.declared.projection if spans_map else None
        return Grid(self.shape, self.dimensions, projection=projection)

    def along(self, coordinates: Iterable[Labels]) -> Iterator[tuple[tuple[int, ...], Labels]]:
        """Yield `(places, coordinate)` for each coordinate that lies along some of these axes."""
        names = self.dimensions
        for each in coordinates:
            if each.dimensions and all(name and name in names for name in each.dimensions):
                places = tuple(map(names.index, each.dimensions))
                if each.shape == tuple(self.shape[place] for place in places):
                    yield places, each

    def find(self, name: str) -> Labels | None:
        return self.array.find(name, self.dimensions)

    def named_by(self, option: str, spec: Spec, optional: bool = False) -> Labels | None:
        """Return the array that an option names, or None if it is unset or does not apply."""
        wanted = getattr(spec.options, option)
        if wanted is None:
            return None
        found = self.find(wanted)
        if found is None and not (optional or option in spec.inherited):
            raise not_there(option, wanted, NOT_BESIDE.format(self.owner))
        return found and self.checked(found, option)

    def fits(self, found: Labels) -> bool:
        """Tell whether `found` has one value for each place along these axes, in order."""
        long = [length for length in self.shape if length > 1]
        fits = [length for length in found.shape if length > 1] in (long, [math.prod(self.shape)])
        named = [each for each in found.dimensions if each and each in self.array.dimensions]
        return fits and named == [each for each in self.dimensions if each in named]

    def checked(self, found: Labels, option: str) -> Labels:
        """Return `found`, unless it does not fit."""
        if not self.fits(found):
            spelt = Grid(found.shape, found.dimensions or (None,) * len(found.shape))
            raise InputError(
                f"{found.name} is {spelt}, and {self.owner} needs {self}. Give {flag(option)} an "
                "array with those axes, in that order, or check --sample-axes."
            )
        return found


def row_coordinates(samples: AxisGroup, coordinates: Iterable[Labels]) -> list[Labels]:
    """Return the coordinates that lie along the sample axes, repeated to give each row a value."""
    labels = []
    for places, each in samples.along(coordinates):
        first, last = places[0], places[-1]
        if places == tuple(range(first, last + 1)):
            repeats = math.prod(samples.shape[last + 1 :]), math.prod(samples.shape[:first])
            labels.append(flattened(each).repeated(*repeats))
    return labels


def column_label(name: str, samples: AxisGroup, features: AxisGroup) -> Labels | None:
    """Return the labels of this name with a value for each column, or None if there are none."""
    array, stored = features.array, own_name(name, features.array)
    own = [each for each in array.coordinates if each.name == stored]
    if not (found := (middles_of(array, stored) or own[0]) if own else features.find(name)):
        return None
    for places, each in features.along([at_first_step(found, samples)]):
        coordinate = Coordinate(places, unmasked(each.values()))
        grid = Grid(features.shape, features.dimensions, {name: coordinate})
        details = {"attributes": each.attributes, "are_durations": each.are_durations}
        return Labels.of(name, grid.in_each_cell(name).ravel(), **details)
    return flattened(found) if features.fits(found) else None


def flattened(labels: Labels) -> Labels:
    if len(labels.shape) == 1:
        return labels
    return replace(
        labels,
        shape=(math.prod(labels.shape),),
        dimensions=(),
        blocks=lambda: (block.reshape(-1) for block in labels.blocks()),
    )


def columns_of(samples: AxisGroup, features: AxisGroup) -> Columns:
    """Describe the columns: by name if a coordinate of text names them, or else as a grid."""
    first_steps = (at_first_step(each, samples) for each in features.array.coordinates)
    along = list(features.along(first_steps))
    width, dimensions = math.prod(features.shape), features.dimensions
    if not features.axes:
        return Columns(1)
    if len(features.axes) == 1:
        for text in (each for _, each in along if each.dtype == TEXT):
            # A station's country does not name it, and must not hide the coordinate that does.
            names = tuple(np.ma.filled(text.values(), ""))
            if len(along) == 1 or text.name in dimensions or len(set(names)) == width:
                ids = features.array.declared.column_ids
                has_ids = ids and (ids.shape, ids.dimensions) == (text.shape, text.dimensions)
                own = (
                    tuple(np.ma.filled(ids.as_text(ids.values()), "")) if ids and has_ids else None
                )
                pairs = features.array.declared.alleles
                alleles = tuple(pairs.values()) if pairs else None
                return Columns(width, names, ids=own, alleles=alleles)
        if not along:
            return Columns(width)
    coordinates = {
        each.name: Coordinate(places, unmasked(each.values()), each.attributes)
        for places, each in along
    }
    return Columns(width, grid=replace(features.grid, coordinates=coordinates))


def at_first_step(coordinate: Labels, samples: AxisGroup) -> Labels:
    """Cut a latitude or longitude down to its first time step, and leave others as they are.

    Some models store their latitudes and longitudes again for every time.
    """
    is_repeated = len(coordinate.shape) > 1 and coordinate.dimensions[:1] == samples.dimensions[:1]
    if not (
        is_repeated and coordinate.shape[0] and position_in(coordinate.name, coordinate.attributes)
    ):
        return coordinate
    return replace(
        coordinate,
        shape=coordinate.shape[1:],
        dimensions=coordinate.dimensions[1:],
        blocks=lambda: iter([next(coordinate.blocks())[0]]),
    )


def unmasked(values: Array) -> Array:
    if not np.ma.is_masked(values):
        return np.ma.getdata(values)
    if values.dtype == TEXT:
        return np.asarray(np.ma.filled(values, ""))
    return np.asarray(np.ma.filled(values.astype(np.float64), np.nan))


def as_mask(mask: Labels, name: str) -> Array:
    """Return labels as a flat boolean mask, in which a missing value is false."""
    values = mask.values().reshape(-1)
    if values.dtype.kind in "biuf":
        values = np.nan_to_num(np.ma.filled(values, 0))
        if np.isin(values, (0, 1)).all():
            return values.astype(bool)
    raise InputError(
        f"{mask.name} beside {name} holds values other than true and false, or 1 and 0. Give "
        "--column-mask an array of those."
    )
