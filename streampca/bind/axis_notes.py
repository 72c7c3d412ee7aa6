"""Doubts about the sample axes, where an array's names or values suggest other ones."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np

from streampca.bind.axes import VERSIONS, AxisGroup, horizontal_axes, is_variable
from streampca.bind.spec import Spec
from streampca.core.labels.columns import position_in
from streampca.core.labels.labels import Labels
from streampca.core.labels.times import are_of_dates
from streampca.findings import DoubtError, Finding, finding
from streampca.io.labelled import LabelledArray, Opened
from streampca.io.sources.memory import HeldSource
from streampca.io.sources.source import innermost

_BANDS = re.compile(
    r"c|wl|wvl|mz|lambda|spectral|(band|channel|wave_?(length|number))s?|energy.*|freq(uency)?",
    re.IGNORECASE,
)
_TIME = re.compile(r"t|(\w+_)?times?(_counter|_?step)?|date|year|month|day", re.IGNORECASE)
_MOST_SLICES, _ROWS_PROBED, _MOST_VALUES_PROBED = 4, 8, 1 << 21


def sample_axis_notes(
    samples: AxisGroup, features: AxisGroup, opened: Opened, spec: Spec
) -> Iterator[Finding]:
    """Yield any doubts about the axes that were taken for the samples."""
    if samples.axes and spec.options.sample_axes is None:
        yield from islice(_usual_axis_notes(samples.array, samples.axes[0], spec), 1)
    yield from _slice_notes(samples, features, opened, spec)


def _usual_axis_notes(array: LabelledArray, axis: int, spec: Spec) -> Iterator[Finding]:
    """Doubt the usual sample axis where the array says that its samples lie along others."""
    names, everywhere = array.dimensions, range(len(array.shape))
    details = {"input": array.name, "axis": names[axis] or f"axis {axis}"}
    if (navigated := array.declared.navigation_axes) not in ((), (axis,)):
        yield finding("sample-axes.navigation", axes=_spelt(navigated, names), **details)
    if spec.width or spec.scores:  # the axes of a model's rows follow from its columns
        return
    long, mapped = {at for at in everywhere if array.shape[at] > 1}, horizontal_axes(names)
    for time in _other_times(array, axis):
        if time in names and names.index(time) in long:
            yield finding("sample-axes.time", time=time, **details)
    bands = {at for at in long if _BANDS.fullmatch(names[at] or "")}
    if axis in mapped and not bands:  # a line of an image is no sample, whatever its depth is
        bands = long - mapped
    has_bands = bands or (is_variable(array, spec) and len(names) == 2)
    is_one_scene = array.shape[axis] == 1 and array.place and not spec.one_of_many
    if len(mapped) > 1 and has_bands and (axis in mapped | bands or is_one_scene):
        pixels = _spelt([at for at in everywhere if at not in bands], names)
        note = finding("sample-axes.bands", axes=pixels, **details)
        if is_one_scene and note.name not in spec.answers:
            raise DoubtError.of([note])  # or it would only be refused for having one row
        yield note


def _other_times(array: LabelledArray, axis: int) -> list[str | None]:
    """Name the axes that run over time, unless the rows along `axis` have a time of their own.

    Dates always count. Otherwise time is often the columns, as of trials or traces, so a mere name
    counts only in a field that has a map or places.
    """
    own, names = array.dimensions[axis], array.dimensions
    clocks = [each.dimensions for each in array.coordinates if each.dtype.kind == "M"]
    if not clocks:
        clocks = [each.dimensions for each in array.coordinates if _is_declared_time(each)]
        mapped = horizontal_axes(names)
        are_places = any(
            own in each.dimensions and position_in(each.name, each.attributes)
            for each in array.coordinates
        )
        is_field = are_places or axis in mapped or len(mapped) > 1
        named = [name for name in names if is_field or name == own]
        clocks += [(name,) for name in named if _TIME.fullmatch(name or "")]
    if any(own in each for each in clocks):
        return []
    return [each[0] for each in clocks if len(each) == 1]


def _is_declared_time(coordinate: Labels) -> bool:
    said = coordinate.attributes
    is_named = said.get("axis") == "T" or said.get("standard_name") == "time"
    return is_named or are_of_dates(said.get("units", ""))


def _slice_notes(
    samples: AxisGroup, features: AxisGroup, opened: Opened, spec: Spec
) -> Iterator[Finding]:
    """Doubt an axis of the columns along which each row has values in just one slice.

    ERA5's `expver` is such. Other short axes are looked into where that is cheap.
    """
    names, mapped = features.array.dimensions, horizontal_axes(features.dimensions)
    if spec.width or spec.scores or not (samples.axes and features.axes[1:]):
        return
    for at, (name, length) in enumerate(zip(features.dimensions, features.shape, strict=True)):
        if not name or name in spec.compared or at in mapped or not 1 < length <= _MOST_SLICES:
            continue
        if name == VERSIONS or _has_one_slice_a_row(opened, features.shape, at):
            axes = _spelt([*samples.axes, features.axes[at]], names)
            note = finding("sample-axes.slices", input=features.owner, axis=name, axes=axes)
            if name == VERSIONS and spec.one_of_many and note.name not in spec.answers:
                raise DoubtError.of([note])  # or it would only be refused for its other grid
            yield note


def _has_one_slice_a_row(opened: Opened, shape: tuple[int, ...], axis: int) -> bool:
    source = opened[0] if isinstance(opened, list) else None
    if not source or source.dtype.kind != "f" or source.shape[0] < _ROWS_PROBED:
        return False
    is_at_hand = source.address or isinstance(innermost(source), HeldSource)
    if not is_at_hand or source.band_rows(1) * source.shape[1] > _MOST_VALUES_PROBED:
        return False
    filled = set()
    for row in np.linspace(0, source.shape[0] - 1, _ROWS_PROBED, dtype=int).tolist():
        gaps = np.moveaxis(np.isnan(source.read_once(row, row + 1)).reshape(shape), axis, 0)
        own = np.flatnonzero(~gaps.reshape(shape[axis], -1).all(axis=1)).tolist()
        if own[1:]:
            return False
        filled.update(own)
    return len(filled) > 1


def spare_axis(array: LabelledArray) -> str:
    """Spell the first axis that is longer than 1, if another such is left for the columns."""
    long = [at for at, length in enumerate(array.shape) if (length or 0) > 1]
    return _spelt(long[:1], array.dimensions) if long[1:] and not array.table else ""


def _spelt(axes: Iterable[int], names: Sequence[str | None]) -> str:
    """Spell axes for `--sample-axes`: by name where that needs no quoting, or else by number."""
    return ",".join(name if (name := names[at] or "").isidentifier() else str(at) for at in axes)
