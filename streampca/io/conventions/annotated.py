"""This module makes a `Matrix` of an array and of what its file says about its axes."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from streampca import wording
from streampca.core.arrays import Array
from streampca.core.labels.columns import DESCRIPTIONS, Columns, Coordinate, Grid, position_in
from streampca.core.labels.labels import TEXT, Labels
from streampca.errors import InputError
from streampca.io.conventions import column_weights, unapplied
from streampca.io.readers.limits import check_shape
from streampca.io.readers.matrix import COLUMN, Matrix, Reading, Rows, is_supplied, not_there
from streampca.io.sources.source import Axes, Source
from streampca.io.sources.views import selected
from streampca.options.parsing import flag
from streampca.storage.disk import Scratch

# An array that has to be converted first opens as a function, which does that in scratch space.
Opened = list[Source] | Callable[[Scratch], Source]
Opener = Callable[[Axes], Opened]

_FEATURE_TYPES = ("feature_type", "feature_types")  # by Cell Ranger and by scanpy
_NOT_BESIDE = "Beside {} there is no"


@dataclass(frozen=True, kw_only=True)
class Annotations:
    """Annotations are what a file or an object says about an array, by any convention."""

    dimensions: tuple[str | None, ...]
    sample_axis: int = 0
    coordinates: Sequence[Labels] = ()  # each along some of the dimensions
    # This finds what an option names, given the dimensions that it should lie along.
    find: Callable[[str, tuple[str | None, ...]], Labels | None] = lambda name, dimensions: None
    findable: Callable[[], Iterable[str]] = tuple  # names for `find` to suggest
    moments: Sequence[Labels] = ()  # times that hold for the whole array
    descriptions: Mapping[str, str] = field(default_factory=dict)  # as `Columns.attributes`
    ids: Labels | None = None  # of the columns, besides their names
    declared: unapplied.Declared = field(default_factory=unapplied.Declared)
    revised_times: bool = False  # as a `Source` may be `revised`
    is_logged: bool = False
    notes: tuple[str, ...] = ()
    meanings: Mapping[int, str] = field(default_factory=dict)  # of axes that have no name


def descriptions_in(text_of: Callable[[str], str | None]) -> dict[str, str]:
    """Return what an array's attributes say that its values are. `text_of` reads one of them."""
    found = {key: text_of(key) for key in DESCRIPTIONS}
    found["units"] = next(filter(None, map(text_of, unapplied.UNITS)), None)
    return {key: text for key, text in found.items() if text}


def array_matrix(
    name: str, shape: tuple[int, ...], about: Annotations, opener: Opener, reading: Reading
) -> Matrix:
    """Describe an array, whose sample axes are flattened to rows and the others to columns."""
    axes, axis_notes = _axes(name, shape, about, reading)
    rows, width = axes.matrix_shape
    if not width:
        raise InputError(f"{name} has no columns. Give an array with at least one.")
    check_shape(name, rows, width, reading.options)
    opened = opener(axes)
    samples = _AxisGroup(name, about, axes.sample, axes.lengths(axes.sample))
    features = _AxisGroup(name, about, axes.others, axes.lengths(axes.others))
    labels = (
        _row_labels(samples, about.coordinates)
        if axes.sample
        else list(map(_as_one_row, about.moments))
    )
    own_labels = [each.name for each in labels]
    if ids := samples.named_by("id_column", reading):
        labels = [each for each in labels if each.name != ids.name] + [_flattened(ids)]
    lacking = (each for each in reading.carried if each not in [own.name for own in labels])
    carried = [samples.find(each) for each in lacking]
    labels += [
        _flattened(each) for each in carried if each and each.shape in ((rows,), samples.shape)
    ]
    mask = features.named_by("column_mask", reading)

    def known() -> list[str]:
        return [*(each.name for each in (*about.coordinates, *about.moments)), *about.findable()]

    find = partial(_find_row_label, labels, samples)
    per_row = reading.per_row(find, _NOT_BESIDE.format(name), known)
    column_labels = {each: _column_label(each, samples, features) for each in reading.compared}
    found_labels = {*filter(column_labels.get, column_labels), COLUMN} & {*reading.compared}
    found_labels |= {each.name for each in per_row.get("where", ())}
    weights, notes = _column_weights(reading.options.name_in("column_weights"), samples, features)
    notes += [
        *axis_notes,
        *_feature_type_notes(features, reading),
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
        columns=replace(
            _columns(samples, features),
            weights=weights,
            units=about.descriptions.get("units"),
            attributes=about.descriptions or None,
        ),
        layout=f"rows are {samples}; columns are {features}",
        read=read,
        mask=as_mask(mask, name) if mask else None,
        per_row=per_row,
        own_labels=own_labels,
        column_labels={key: [(0, each)] for key, each in column_labels.items() if each},
        known_labels=known() if found_labels < {*reading.compared} else (),
        is_logged=about.is_logged,
        has_usual_axes=axes.sample == (about.sample_axis,)
        or not (axes.sample or reading.options.sample_axes),
        row_shape=wording.shape(samples.shape),
        row_dimensions=samples.dimensions,
        row_grid=Grid(samples.shape, samples.dimensions) if samples.axes[1:] else None,
        revised=has_revised_groups or (isinstance(opened, list) and opened[0].revised),
        notes=(*about.notes, *notes),
    )


def _axes(
    name: str, shape: tuple[int, ...], about: Annotations, reading: Reading
) -> tuple[Axes, list[str]]:
    """Choose the sample axes, and return them with any warning.

    A field of one moment has none, and so is a single row, unless it is all that a fit is given.
    """
    if len(shape) > 2 and reading.scores:  # as `--unfold` writes them
        names = about.dimensions
        along = names.index("component") if "component" in names else len(shape) - 1
        if shape[along] == reading.scores:
            return Axes(shape, tuple(axis for axis in range(len(shape)) if axis != along)), []
    has_time_axis = any(each.dtype.kind == "M" for each in about.coordinates)
    moments = [] if has_time_axis else [each.name for each in about.moments]
    if given := reading.sample_axes(about.dimensions, moments):
        is_one_row = all(each in moments for each in given)
        return Axes(shape, ()) if is_one_row else Axes.chosen(
            given, shape, about.dimensions, name
        ), []
    usual = Axes.chosen((about.sample_axis,), shape, about.dimensions, name)
    if not moments:
        return usual, []
    covered = {dimension for each in about.coordinates for dimension in each.dimensions}
    is_field = len(shape) > 2 or covered >= set(about.dimensions)
    has_company = reading.width not in (None, usual.matrix_shape[1])
    if is_field and (has_company or (reading.one_of_many and reading.width is None)):
        return Axes(shape, ()), []
    return usual, [
        f"{name} holds one moment and has no time axis, so its own axes are taken as rows and "
        f"columns. To make each file a row, give --sample-axes {moments[0]}."
    ]


def _as_one_row(moment: Labels) -> Labels:
    return replace(_flattened(moment), dimensions=(moment.name,))


def _feature_type_notes(features: "_AxisGroup", reading: Reading) -> Iterator[str]:
    """Warn of genes and antibodies in one matrix, as 10x Genomics writes them."""
    options = reading.options
    is_chosen = options.columns or options.exclude or options.column_mask or reading.width
    if is_chosen or any(name.endswith(_FEATURE_TYPES) for name in reading.compared):
        return
    for name in _FEATURE_TYPES if features.dimensions in (("feature",), ("var",)) else ():
        found = features.find(name)
        kinds = (
            list(dict.fromkeys(found.values().tolist())) if found and features.fits(found) else []
        )
        if kinds[1:]:
            yield (
                f"{features.owner} holds features of several types ({wording.some(kinds)}), and "
                f"all are read. To choose one, give --where '{name}={kinds[0]}'."
            )
            return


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
        if not self.axes:
            return "its one moment"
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
        is_optional = option in reading.inherited or (option == "id_column" and is_supplied(wanted))
        if found is None and not is_optional:
            raise not_there(option, wanted, _NOT_BESIDE.format(self.owner))
        return found and self.checked(found, option)

    def fits(self, found: Labels) -> bool:
        """Tell whether `found` has one value for each place along these axes, in order."""
        long = [length for length in self.shape if length > 1]
        fits = [length for length in found.shape if length > 1] in (long, [math.prod(self.shape)])
        named = [each for each in found.dimensions if each and each in self.about.dimensions]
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


def _row_labels(samples: _AxisGroup, coordinates: Iterable[Labels]) -> list[Labels]:
    """Return the coordinates that lie along the sample axes, repeated to give each row a value."""
    labels = []
    for places, each in samples.along(coordinates):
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
    if spread := _row_labels(samples, [found]):
        found = spread[0]
    elif option == "where" and not samples.fits(found):
        return None
    found = _flattened(samples.checked(found, option))
    labels.append(replace(found, name=name) if found.name in taken else found)
    return labels[-1].name


def _column_label(name: str, samples: _AxisGroup, features: _AxisGroup) -> Labels | None:
    """Return the labels of this name with a value for each column, or None if there are none."""
    own = [each for each in features.about.coordinates if each.name == name]
    if not (found := own[0] if own else features.find(name)):
        return None
    for places, each in features.along([_at_first_step(found, samples)]):
        coordinate = Coordinate(places, _unmasked(each.values()))
        grid = Grid(features.shape, features.dimensions, {name: coordinate})
        details = {"attributes": each.attributes, "are_durations": each.are_durations}
        return Labels.of(name, grid.in_each_cell(name).ravel(), **details)
    return _flattened(found) if features.fits(found) else None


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
