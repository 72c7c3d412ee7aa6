"""This module makes a `Matrix` of an array and of what its file says about its axes."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from streampca import wording
from streampca.core.arrays import Array
from streampca.core.labels.columns import Columns, Coordinate, Grid, position_in
from streampca.core.labels.labels import TEXT, Labels
from streampca.errors import InputError
from streampca.formats.conventions import column_weights, unapplied
from streampca.formats.limits import check_shape
from streampca.formats.matrix import Matrix, Reading, Rows, not_there
from streampca.options.parsing import flag
from streampca.sources.axes import Axes
from streampca.sources.source import Source
from streampca.sources.views.selected import selected
from streampca.storage.scratch import Scratch

# An array that has to be converted first opens as a function, which does that in scratch space.
Opened = list[Source] | Callable[[Scratch], Source]
Opener = Callable[[Axes], Opened]

_NOT_BESIDE = "Beside {} there is no"


@dataclass(frozen=True, kw_only=True)
class Annotations:
    """Annotations are what a file or an object says about an array, by any convention."""

    dimensions: tuple[str | None, ...]
    sample_axis: int = 0
    coordinates: Sequence[Labels] = ()  # each along some of the dimensions
    # This finds what an option names, given the dimensions that it should lie along.
    find: Callable[[str, tuple[str | None, ...]], Labels | None] = lambda name, dimensions: None
    units: str | None = None
    ids: Labels | None = None  # of the columns, besides their names
    declared: unapplied.Declared = field(default_factory=unapplied.Declared)
    revised_times: bool = False  # as a `Source` may be `revised`
    is_logged: bool = False
    notes: tuple[str, ...] = ()
    meanings: Mapping[int, str] = field(default_factory=dict)  # of axes that have no name


def array_matrix(
    name: str, shape: tuple[int, ...], about: Annotations, opener: Opener, reading: Reading
) -> Matrix:
    """Describe an array, whose sample axes are flattened to rows and the others to columns."""
    given = reading.sample_axes(about.dimensions) or (about.sample_axis,)
    axes = Axes.chosen(given, shape, about.dimensions, name)
    rows, width = axes.matrix_shape
    if not width:
        raise InputError(f"{name} has no columns. Give an array with at least one.")
    check_shape(name, rows, width, reading.options)
    opened = opener(axes)
    samples = _AxisGroup(name, about, axes.sample, axes.lengths(axes.sample))
    features = _AxisGroup(name, about, axes.others, axes.lengths(axes.others))
    labels = _row_labels(samples)
    if ids := samples.named_by("id_column", reading):
        labels = [each for each in labels if each.name != ids.name] + [_flattened(ids)]
    lacking = (each for each in reading.carried if each not in [own.name for own in labels])
    carried = [samples.find(each) for each in lacking]
    labels += [each for each in carried if each and each.shape == (rows,)]
    mask = features.named_by("column_mask", reading)
    per_row = reading.per_row(partial(_find_row_label, labels, samples), _NOT_BESIDE.format(name))
    weights, notes = _column_weights(reading.options.name_in("column_weights"), samples, features)
    notes += [
        *_misfit_notes(name, shape, about),
        *unapplied.notes_on(name, about.declared, axes, reading),
    ]
    has_revised_groups = about.revised_times and "center_by" in per_row

    def read(places: Array, scratch: Scratch) -> Rows:
        sources = opened if isinstance(opened, list) else [opened(scratch)]
        return Rows([selected(source, places) for source in sources], labels)

    return Matrix(
        name=name,
        rows=rows,
        columns=replace(_columns(samples, features), weights=weights, units=about.units),
        layout=f"rows are {samples}; columns are {features}",
        read=read,
        mask=as_mask(mask, name) if mask else None,
        per_row=per_row,
        is_logged=about.is_logged,
        has_usual_axes=axes.sample == (about.sample_axis,),
        row_shape=wording.shape(samples.shape),
        revised=has_revised_groups or (isinstance(opened, list) and opened[0].revised),
        notes=(*about.notes, *notes),
    )


def _misfit_notes(name: str, shape: tuple[int, ...], about: Annotations) -> Iterator[str]:
    """Warn of coordinates that cannot label their axis, as when a writer was cut off."""
    lengths = dict(zip(about.dimensions, shape, strict=False))
    for each in about.coordinates:
        wanted = tuple(lengths.get(dimension) for dimension in each.dimensions if dimension)
        if (
            wanted
            and None not in wanted
            and len(wanted) == len(each.shape)
            and wanted != each.shape
        ):
            yield (
                f"{each.name} has {wording.shape(each.shape)} values where {name} needs "
                f"{wording.shape(wanted)}, so it is not used. Check that the file is whole."
            )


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


@dataclass(frozen=True)
class _AxisGroup:
    """These are the axes of an array that run over the rows, or those that run over the columns."""

    owner: str  # the array's name, for messages
    about: Annotations
    axes: tuple[int, ...]
    shape: tuple[int, ...]

    def __str__(self) -> str:
        names, meanings = self.about.dimensions, self.about.meanings
        spelt = (names[axis] or meanings.get(axis, f"axis {axis}") for axis in self.axes)
        return f"{' x '.join(spelt)} ({wording.shape(self.shape)})"

    @property
    def dimensions(self) -> tuple[str | None, ...]:
        return tuple(self.about.dimensions[axis] for axis in self.axes)

    def along(self, coordinates: Iterable[Labels]) -> Iterator[tuple[tuple[int, ...], Labels]]:
        """Yield `(places, coordinate)` for each coordinate that lies along some of these axes."""
        names = self.dimensions
        for each in coordinates:
            if each.dimensions and all(name and name in names for name in each.dimensions):
                places = tuple(map(names.index, each.dimensions))
                if each.shape == tuple(self.shape[place] for place in places):
                    yield places, each

    def find(self, name: str) -> Labels | None:
        return self.about.find(name, self.dimensions)

    def named_by(self, option: str, reading: Reading) -> Labels | None:
        """Return the array that an option names, or None if it is unset or does not apply."""
        wanted = getattr(reading.options, option)
        if wanted is None:
            return None
        found = self.find(wanted)
        if found is None and option not in reading.inherited:
            raise not_there(option, wanted, _NOT_BESIDE.format(self.owner))
        return found and self.checked(found, option)

    def checked(self, found: Labels, option: str) -> Labels:
        """Return `found`, unless it lacks one value for each place along these axes, in order."""
        long = [length for length in self.shape if length > 1]
        fits = [length for length in found.shape if length > 1] in (long, [math.prod(self.shape)])
        named = [each for each in found.dimensions if each and each in self.about.dimensions]
        if not fits or named != [each for each in self.dimensions if each in named]:
            spelt = Grid(found.shape, found.dimensions or (None,) * len(found.shape))
            raise InputError(
                f"{found.name} is {spelt}, and {self.owner} needs {self}. Give {flag(option)} an "
                "array with those axes, in that order, or check --sample-axes."
            )
        return found


def _row_labels(samples: _AxisGroup) -> list[Labels]:
    """Return the coordinates of the sample axes, repeated to give each row a value."""
    labels = []
    for places, each in samples.along(samples.about.coordinates):
        first, last = places[0], places[-1]
        if places == tuple(range(first, last + 1)):
            repeats = math.prod(samples.shape[last + 1 :]), math.prod(samples.shape[:first])
            labels.append(_flattened(each).repeated(*repeats))
    return labels


def _find_row_label(
    labels: list[Labels], samples: _AxisGroup, option: str, name: str
) -> str | None:
    """Return the name of the row label that an option names, adding it to `labels` if need be."""
    taken = [each.name for each in labels]
    if name in taken:
        return name
    if not (found := samples.find(name)):
        return None
    found = _flattened(samples.checked(found, option))
    labels.append(replace(found, name=name) if found.name in taken else found)
    return labels[-1].name


def _flattened(labels: Labels) -> Labels:
    if len(labels.shape) == 1:
        return labels
    return replace(
        labels,
        shape=(math.prod(labels.shape),),
        dimensions=(),
        blocks=lambda: (block.reshape(-1) for block in labels.blocks()),
    )


def _columns(samples: _AxisGroup, features: _AxisGroup) -> Columns:
    """Describe the columns: by name if a coordinate of text names them, or else as a grid."""
    first_steps = (_at_first_step(each, samples) for each in features.about.coordinates)
    along = list(features.along(first_steps))
    width, dimensions = math.prod(features.shape), features.dimensions
    if len(features.axes) == 1:
        for text in (each for _, each in along if each.dtype == TEXT):
            # A station's country does not name it, and must not hide the coordinate that does.
            names = tuple(np.ma.filled(text.values(), ""))
            if len(along) == 1 or text.name in dimensions or len(set(names)) == width:
                ids = features.about.ids
                has_ids = ids and (ids.shape, ids.dimensions) == (text.shape, text.dimensions)
                own = (
                    tuple(np.ma.filled(ids.as_text(ids.values()), "")) if ids and has_ids else None
                )
                return Columns(width, names=names, ids=own)
        if not along:
            return Columns(width)
    coordinates = {
        each.name: Coordinate(places, _unmasked(each.values()), each.attributes)
        for places, each in along
    }
    return Columns(width, grid=Grid(features.shape, dimensions, coordinates))


def _at_first_step(coordinate: Labels, samples: _AxisGroup) -> Labels:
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


def _unmasked(values: Array) -> Array:
    if not np.ma.is_masked(values):
        return np.ma.getdata(values)
    if values.dtype == TEXT:
        return np.asarray(np.ma.filled(values, ""))
    return np.asarray(np.ma.filled(values.astype(np.float64), np.nan))


def _column_weights(
    wanted: str | None, samples: _AxisGroup, features: _AxisGroup
) -> tuple[Array | None, list[str]]:
    """Return each column's weight, from the array `wanted` or the latitudes, and any warning."""
    if wanted is None:
        return None, []
    name = features.owner
    if wanted == "coslat":
        usual = filter(None, map(features.find, column_weights.LATITUDE_NAMES))
        candidates = [
            each
            for each in (*features.about.coordinates, *usual)
            if position_in(each.name, each.attributes) == "latitude"
        ]
        candidates.sort(key=lambda each: not position_in("", each.attributes))  # by name last
    elif found := features.find(wanted):
        candidates = [found]
    else:
        raise not_there("column_weights", wanted, _NOT_BESIDE.format(name))
    if along := list(features.along(_at_first_step(each, samples) for each in candidates)):
        places, labels = along[0]
        spread = Coordinate(places, column_weights.numbers(labels.values(), labels.name, name))
        grid = Grid(features.shape, features.dimensions, {labels.name: spread})
        values = grid.in_each_cell(labels.name).ravel()
    elif candidates:
        labels = features.checked(candidates[0], "column_weights")
        values = column_weights.numbers(labels.values(), labels.name, name).ravel()
    else:
        raise InputError(
            f"{name} has no latitudes for --column-weights coslat. Give them the units "
            "degrees_north, or give the name of an array of weights."
        )
    if wanted == "coslat":
        return column_weights.of_latitudes(values, labels, name), []
    return column_weights.checked(values, labels.name, name), column_weights.area_notes(labels)
