"""From an array, and what its file says about its axes, to a `Matrix`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from streampca import wording
from streampca.core.arrays import Array
from streampca.core.labels.columns import Columns, Coordinate, Grid, position_in
from streampca.core.labels.labels import TEXT, Labels
from streampca.errors import InputError
from streampca.formats.conventions import column_weights
from streampca.formats.matrix import Matrix, Named, Reading, Rows, not_there
from streampca.options.parsing import flag
from streampca.sources.axes import Axes
from streampca.sources.source import Source
from streampca.sources.views.selected import selected
from streampca.storage.scratch import Scratch

# Gives the sources of an array seen through some axes; or, where that takes scratch space, a
# function that will.
Opener = Callable[[Axes], list[Source] | Callable[[Scratch], Source]]


@dataclass(frozen=True, kw_only=True)
class Annotations:
    dimensions: tuple[str | None, ...]
    sample_axis: int = 0
    coordinates: Sequence[Labels] = ()  # each along some of the dimensions
    # Finds what an option names, given the dimensions that it should lie along.
    find: Callable[[str, tuple[str | None, ...]], Labels | None] = lambda name, dimensions: None
    units: str | None = None
    is_logged: bool = False
    notes: tuple[str, ...] = ()
    meanings: Mapping[int, str] = field(default_factory=dict)  # of axes that have no name


def array_matrix(
    name: str, shape: tuple[int, ...], about: Annotations, opener: Opener, reading: Reading
) -> Matrix:
    given = reading.sample_axes(about.dimensions) or (about.sample_axis,)
    axes = Axes.chosen(given, shape, about.dimensions, name)
    rows, width = axes.matrix_shape
    if not width:
        raise InputError(f"{name} has no columns. Give an array with at least one.")
    opened = opener(axes)
    labels = _row_labels(about, axes)
    if ids := _named_by("id_column", axes.sample, axes, about, reading, name):
        labels = [each for each in labels if each.name != ids.name] + [_flattened(ids)]
    lacking = (each for each in reading.carried if each not in [own.name for own in labels])
    carried = [about.find(each, _dimensions(axes.sample, about)) for each in lacking]
    labels += [each for each in carried if each and each.shape == (rows,)]
    mask = _named_by("column_mask", axes.others, axes, about, reading, name)
    per_row = _per_row(labels, axes, about, reading, name)
    weights = _column_weights(axes, about, reading, name)

    def read(places: Array, scratch: Scratch) -> Rows:
        sources = opened if isinstance(opened, list) else [opened(scratch)]
        return Rows([selected(source, places) for source in sources], labels)

    return Matrix(
        name=name,
        rows=rows,
        columns=replace(_columns(about, axes), weights=weights),
        layout=f"rows are {_spelt(axes.sample, axes, about)}; "
        f"columns are {_spelt(axes.others, axes, about)}",
        read=read,
        mask=as_mask(mask, name) if mask else None,
        per_row=per_row,
        is_logged=about.is_logged,
        has_usual_axes=axes.sample == (about.sample_axis,),
        units=about.units,
        notes=about.notes,
    )


def as_mask(mask: Labels, name: str) -> Array:
    values = mask.values().reshape(-1)
    if values.dtype.kind in "biuf":
        values = np.nan_to_num(np.ma.filled(values, 0))
        if np.isin(values, (0, 1)).all():
            return values.astype(bool)
    raise InputError(
        f"{mask.name} beside {name} holds values other than true and false, or 1 and 0. Give "
        "--column-mask an array of those."
    )


def _spelt(group: tuple[int, ...], axes: Axes, about: Annotations) -> str:
    names = (about.dimensions[axis] or about.meanings.get(axis, f"axis {axis}") for axis in group)
    return f"{' x '.join(names)} ({wording.shape(axes.lengths(group))})"


def _along(
    group: tuple[int, ...], axes: Axes, about: Annotations
) -> list[tuple[tuple[int, ...], Labels]]:
    """The coordinates that lie along some of `group`, each after its axes' places in that."""
    names = [about.dimensions[axis] for axis in group]
    found = []
    for each in about.coordinates:
        if each.dimensions and all(name and name in names for name in each.dimensions):
            places = tuple(map(names.index, each.dimensions))
            if each.shape == axes.lengths([group[place] for place in places]):
                found.append((places, each))
    return found


def _row_labels(about: Annotations, axes: Axes) -> list[Labels]:
    lengths, labels = axes.lengths(axes.sample), []
    for places, each in _along(axes.sample, axes, about):
        first, last = places[0], places[-1]
        if places == tuple(range(first, last + 1)):
            repeats = math.prod(lengths[last + 1 :]), math.prod(lengths[:first])
            labels.append(_flattened(each).repeated(*repeats))
    return labels


def _flattened(labels: Labels) -> Labels:
    if len(labels.shape) == 1:
        return labels
    return replace(
        labels,
        shape=(math.prod(labels.shape),),
        dimensions=(),
        blocks=lambda: (block.reshape(-1) for block in labels.blocks()),
    )


def _along_columns(about: Annotations, axes: Axes) -> list[tuple[tuple[int, ...], Labels]]:
    first_steps = [
        _at_first_step(each, about.dimensions[axes.sample[0]]) for each in about.coordinates
    ]
    return _along(axes.others, axes, replace(about, coordinates=first_steps))


def _columns(about: Annotations, axes: Axes) -> Columns:
    along = _along_columns(about, axes)
    width, dimensions = axes.matrix_shape[1], _dimensions(axes.others, about)
    if len(axes.others) == 1:
        for text in (each for _, each in along if each.dtype == TEXT):
            # A station's country does not name it, and must not hide the coordinate that does.
            names = tuple(np.ma.filled(text.values(), ""))
            if len(along) == 1 or text.name in dimensions or len(set(names)) == width:
                return Columns(width, names=names)
        if not along:
            return Columns(width)
    coordinates = {
        each.name: Coordinate(places, _unmasked(each.values()), each.attributes)
        for places, each in along
    }
    return Columns(width, grid=Grid(axes.lengths(axes.others), dimensions, coordinates))


def _at_first_step(coordinate: Labels, sample_dimension: str | None) -> Labels:
    """Some models store their latitudes and longitudes again for every time."""
    is_repeated = len(coordinate.shape) > 1 and coordinate.dimensions[:1] == (sample_dimension,)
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


def _named_by(
    option: str, group: tuple[int, ...], axes: Axes, about: Annotations, reading: Reading, name: str
) -> Labels | None:
    """The array that an option names, which must have one value for each place along `group`."""
    wanted = getattr(reading.options, option)
    if wanted is None:
        return None
    found = about.find(wanted, _dimensions(group, about))
    if found is None and option not in reading.inherited:
        raise not_there(option, wanted, f"Beside {name} there is no", ())
    return found and _fitting(found, option, group, axes, about, name)


def _per_row(
    labels: list[Labels], axes: Axes, about: Annotations, reading: Reading, name: str
) -> dict[str, Named]:
    """Adds to `labels` those that the options name."""

    def find(option: str, wanted: str) -> str | None:
        if any(each.name == wanted for each in labels):
            return wanted
        if not (found := about.find(wanted, _dimensions(axes.sample, about))):
            return None
        found = _flattened(_fitting(found, option, axes.sample, axes, about, name))
        taken = [each.name for each in labels]
        labels.append(replace(found, name=wanted) if found.name in taken else found)
        return labels[-1].name

    per_row = {}
    for option, named in reading.per_row(find):
        if named is None:
            wanted = getattr(reading.options, option)
            raise not_there(option, wanted, f"Beside {name} there is no", ())
        per_row[option] = named
    return per_row


def _column_weights(axes: Axes, about: Annotations, reading: Reading, name: str) -> Array | None:
    wanted = reading.options.name_in("column_weights")
    if wanted is None:
        return None
    dimensions = _dimensions(axes.others, about)
    if wanted == "coslat":
        usual = (about.find(each, dimensions) for each in column_weights.LATITUDE_NAMES)
        candidates = [
            each
            for each in (*about.coordinates, *filter(None, usual))
            if position_in(each.name, each.attributes) == "latitude"
        ]
    elif found := about.find(wanted, dimensions):
        candidates = [found]
    else:
        raise not_there("column_weights", wanted, f"Beside {name} there is no", ())
    if along := _along_columns(replace(about, coordinates=candidates), axes):
        places, labels = along[0]
        spread = Coordinate(places, column_weights.numbers(labels.values(), labels.name, name))
        grid = Grid(axes.lengths(axes.others), dimensions, {labels.name: spread})
        values = grid.in_each_cell(labels.name).ravel()
    elif candidates:
        labels = _fitting(candidates[0], "column_weights", axes.others, axes, about, name)
        values = column_weights.numbers(labels.values(), labels.name, name).ravel()
    else:
        raise InputError(
            f"{name} has no latitudes for --column-weights coslat. Give them the name lat or the "
            "units degrees_north, or give the name of an array of weights."
        )
    if wanted == "coslat":
        return column_weights.of_latitudes(values, labels, name)
    return column_weights.checked(values, labels.name, name)


def _dimensions(group: tuple[int, ...], about: Annotations) -> tuple[str | None, ...]:
    return tuple(about.dimensions[axis] for axis in group)


def _fitting(
    found: Labels, option: str, group: tuple[int, ...], axes: Axes, about: Annotations, name: str
) -> Labels:
    dimensions, shape = _dimensions(group, about), axes.lengths(group)
    long = [length for length in shape if length > 1]
    fits = [length for length in found.shape if length > 1] in (long, [math.prod(shape)])
    named = [each for each in found.dimensions if each and each in about.dimensions]
    if not fits or named != [each for each in dimensions if each in named]:
        spelt = Grid(found.shape, found.dimensions or (None,) * len(found.shape))
        raise InputError(
            f"{found.name} is {spelt}, and {name} needs {_spelt(group, axes, about)}. Give "
            f"{flag(option)} an array with those axes, in that order, or check --sample-axes."
        )
    return found
