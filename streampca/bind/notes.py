"""Findings about what an input declares, and about what the options do to it.

A scale that is neither CF's nor NWB's is named and not applied, since one name has several
meanings: some formats divide by a `Scale_Factor`.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from streampca import wording
from streampca.bind.axes import AxisGroup
from streampca.bind.spec import Spec, missing_numbers
from streampca.core.arrays import Array, as_dense
from streampca.core.labels.labels import Labels
from streampca.core.labels.units import canonical_units
from streampca.core.model.data import Model, input_record
from streampca.core.prepare.steps import RowStep, Step, wanted_kinds
from streampca.findings import Finding, finding
from streampca.io.conventions.attributes import (
    CF_MARKERS,
    MARKERS,
    float_limits,
    numbers_in,
    other_markers,
    plain_name,
)
from streampca.io.labelled import LabelledArray, attribute_text
from streampca.io.sources.source import Axes, Source
from streampca.io.sources.views import RANGE_ATTRIBUTES

# Each attribute is known in any case, and with any punctuation.
_BOUNDS = ("validrange", "validmin", "validmax")
_NEUTRAL = {"scalefactor": 1, "conversion": 1, "slope": 1, "addoffset": 0, "offset": 0}
_SCALE = "unapplied_scale"
_OF_CF = (*CF_MARKERS, "scale_factor", "add_offset", *RANGE_ATTRIBUTES)
_MOST_SHOWN = 8
_BANDS_SAMPLED, _VALUES_SAMPLED = 8, 1 << 16
_CHOSEN_GENES = "highly_variable"  # which scanpy's PCA keeps to unasked
_FEATURE_TYPES = ("feature_type", "feature_types")  # by Cell Ranger and by scanpy


def array_notes(axes: Axes, features: AxisGroup, spec: Spec) -> Iterator[Finding]:
    """Yield findings about all that an array declares and that neither we nor an option apply."""
    array = features.array
    yield from _gene_notes(features, spec)
    yield from _misfit_notes(array)
    yield from attribute_notes(array, spec)
    yield from _sibling_notes(array, axes, spec)


def declared_markers(array: LabelledArray, spec: Spec) -> set[float]:
    """Return the markers of missing values that an array declares, and `open` does not apply."""
    if spec.revision < 2:
        return set()
    markers = {*array.declared.markers, *other_markers(array.attributes, _applied(array))}
    by_cf = (each for key in CF_MARKERS for each in numbers_in(array.attributes.get(key)))
    return markers | float_limits([*markers, *by_cf, *missing_numbers(spec.options)])


def attribute_notes(array: LabelledArray, spec: Spec) -> Iterator[Finding]:
    """Yield a finding for each attribute that marks gaps or scales values, and is not applied."""
    given = missing_numbers(spec.options)
    marked = {*given, *declared_markers(array, spec)}
    for key in {*CF_MARKERS} & {*_applied(array)}:
        marked.update(numbers_in(array.attributes.get(key)))
    for name, values, details in _unapplied(array):
        if name in MARKERS and set(values) - marked:
            yield finding("gap-markers.attribute", **details)
        elif name in _BOUNDS and not given:
            yield finding("valid-range.attribute", **details)
        elif name in _NEUTRAL and set(values) != {_NEUTRAL[name]}:
            yield from _scale_notes(bool(_NEUTRAL[name]), len(set(values)) > 1, details, spec)
    if spec.model and spec.revision > 1 and not array.table and (array.place or array.attributes):
        scales = spec.model.selection.attributes or {}, stored_scale(array)
        fitted, own = (each.get(_SCALE, "none") for each in scales)
        if fitted != own:
            yield finding("units.scale", scales=f"{fitted} for the model, {own} for {array.name}")


def _scale_notes(
    is_factor: bool, varies: bool, details: Mapping[str, Any], spec: Spec
) -> Iterator[Finding]:
    """Say what a factor or an offset that is not applied does: change the units, or more."""
    options = spec.options
    steps = [k for k in wanted_kinds(options, Step) if k.for_counts]
    steps += [] if is_factor and not varies else wanted_kinds(options, RowStep)
    changed = [kind.spelt() for kind in steps] + (
        [] if is_factor or options.center else ["--no-center"]
    )
    # Standardising cancels a scale only if all the rows have it, and nothing comes in between.
    if options.standardize and not (changed or spec.one_of_many or spec.width):
        return
    if is_factor and varies and options.column_weights is None:
        yield from () if spec.width else [finding("gains", **details)]
    elif changed and not spec.width:
        yield finding("scale.steps", option=changed[0], **details)
    else:
        note = finding("scale", **details)
        yield note.as_fact() if is_factor and varies else note  # column weights may see to it


def stored_scale(array: LabelledArray) -> dict[str, str]:
    """Return the attribute by which a model, and rows restored from it, record a scale."""
    scales = (
        details
        for name, values, details in _unapplied(array)
        if name in _NEUTRAL and set(values) != {_NEUTRAL[name]}
    )
    text = _spelt_scales(scales) or attribute_text(array.attributes, _SCALE)
    return {_SCALE: text} if text else {}


def unapplied_scale(notes: Iterable[Finding]) -> str:
    """Spell out the attributes that would scale an input's values, given its findings."""
    return _spelt_scales(each.details for each in notes if each.name == "scale") or "none"


def _spelt_scales(details: Iterable[Mapping[str, Any]]) -> str:
    return " and ".join(sorted(f"{each['attribute']} = {each['values']}" for each in details))


def _applied(array: LabelledArray) -> tuple[str, ...]:
    return () if array.table else (*_OF_CF, *array.declared.applied)


def _unapplied(array: LabelledArray) -> Iterator[tuple[str, list[float], dict[str, Any]]]:
    """Yield the plain name and the numbers of each known attribute, with details for a finding."""
    for key in array.attributes:
        is_known = (name := plain_name(key)) in (*MARKERS, *_NEUTRAL, *_BOUNDS)
        if (
            is_known
            and key not in _applied(array)
            and (values := numbers_in(array.attributes[key]))
        ):
            spelt = ",".join(str(value).removesuffix(".0") for value in values[:_MOST_SHOWN])
            yield name, values, {"input": array.name, "attribute": key, "values": spelt}


def _sibling_notes(array: LabelledArray, axes: Axes, spec: Spec) -> Iterator[Finding]:
    named, beside = (*spec.aside, *spec.named), array.declared.masks
    for other in sorted(beside.keys() - {each.rpartition("/")[2] for each in named if each}):
        remedies = {
            axes.shape: "If it marks gaps, write those as NaN in a file without it.",
            axes.lengths(
                axes.sample
            ): f"To use the rows where it is true, give --row-mask {other}.",
            axes.lengths(axes.others): (
                f"To use the columns where it is true, give --column-mask {other}."
            ),
        }
        if (remedy := remedies.get(beside[other])) and not _has_fractions(array.find(other, ())):
            yield finding("masks", input=array.name, mask=other, remedy=remedy)


def _has_fractions(mask: Labels | None) -> bool:
    """Tell whether an array that is named as a mask starts with shares or measurements instead."""
    if not mask or mask.dtype.kind != "f":
        return False
    values = np.ma.compressed(next(mask.blocks(), np.empty(0)))
    return bool((values[np.isfinite(values)] % 1).any())


def _gene_notes(features: AxisGroup, spec: Spec) -> Iterator[Finding]:
    """Point out genes that are marked as chosen, and genes beside antibodies in one matrix."""
    options = spec.options
    if options.columns or options.exclude or options.column_mask or spec.width:
        return
    is_open = features.dimensions == ("var",) and not options.top_variable
    if is_open and not any(name.endswith(_CHOSEN_GENES) for name in spec.compared):
        marks = features.find(_CHOSEN_GENES)
        is_mask = marks and marks.dtype.kind == "b" and features.fits(marks)
        if marks and is_mask and 0 < (count := int(marks.values().sum())) < features.shape[0]:
            note = finding("highly-variable", input=features.owner, count=count)
            yield note.as_fact() if features.array.declared.has_own_pca else note
    if any(name.endswith(_FEATURE_TYPES) for name in spec.compared):
        return
    for name in _FEATURE_TYPES if features.dimensions in (("feature",), ("var",)) else ():
        found = features.find(name)
        kinds = (
            list(dict.fromkeys(found.values().tolist())) if found and features.fits(found) else []
        )
        if kinds[1:]:
            types = wording.some(kinds)
            yield finding(
                "feature-types", input=features.owner, types=types, label=name, first=kinds[0]
            )
            return


def _misfit_notes(array: LabelledArray) -> Iterator[Finding]:
    """Doubt coordinates that cannot label their axis, as when a writer was cut off."""
    lengths = dict(zip(array.dimensions, array.shape, strict=False))
    for each in array.coordinates:
        wanted = tuple(lengths.get(dimension) for dimension in each.dimensions if dimension)
        if (
            wanted
            and None not in wanted
            and len(wanted) == len(each.shape)
            and wanted != each.shape
        ):
            shapes = {"shape": wording.shape(each.shape), "wanted": wording.shape(wanted)}
            yield finding("misfit-coordinate", label=each.name, input=array.name, **shapes)


def units_notes(owners: Mapping[str | None, str], inputs: str = "inputs") -> list[Finding]:
    """Doubt values in different units. `owners` gives an input or a model for each of those."""
    given = {units: owner for units, owner in owners.items() if units}
    spelt = wording.some([f"{units} for {owner}" for units, owner in given.items()])
    differ = len(set(map(canonical_units, given))) > 1
    return [finding("units", inputs=inputs, units=spelt)] if differ else []


def option_notes(array: LabelledArray, spec: Spec) -> Iterator[Finding]:
    """Yield findings about options that may not do to this input what the user expects."""
    options = spec.options
    for_counts = [kind.spelt() for kind in wanted_kinds(options, Step) if kind.for_counts]
    if not ((for_counts or options.top_variable) and array.declared.is_logged()):
        return
    if for_counts:
        steps = f"{' and '.join(for_counts)} {'are' if for_counts[1:] else 'is'}"
        yield finding("logged", input=array.name, steps=steps)
    else:
        yield finding("ranked-logged", input=array.name)


def dataset_notes(datasets: Iterable[str | None], model: Model | None = None) -> list[Finding]:
    """Doubt arrays of different names, which are being taken for the same thing.

    A `model` of plain arrays may well meet /test after /train. A variable's name on a grid says
    what was measured.
    """
    names = [name for name in dict.fromkeys(datasets) if name not in (None, "/")]
    fitted = input_record(model).dataset if model else None
    if model and fitted and fitted not in ("/", *names) and names:
        grid = model.selection.grid
        if not (names[1:] or (grid and grid.coordinates and not model.selection.names)):
            return [finding("other-array", fitted=fitted, names=names[0])]
        names.insert(0, fitted)
    return [finding("array-names", names=wording.some(names))] if names[1:] else []


def is_among_values(fill: Any, source: Source) -> bool:
    """Tell whether `fill` is an ordinary value of the data, as zero is among counts.

    Unwritten chunks give it in blocks. So it is ordinary if some value differs from all four of its
    neighbours in being `fill` or not. Whole rows of it must likewise occur singly, or not at all,
    and so must whole columns.
    """

    def has_lone(flags: Array) -> bool:
        inner = (slice(1, -1),) * flags.ndim
        shifted = (np.roll(flags, by, axis)[inner] for axis in range(flags.ndim) for by in (-1, 1))
        return bool(np.all([each != flags[inner] for each in shifted], axis=0).any())

    total, most_rows = source.shape[0], 3 + _VALUES_SAMPLED // source.shape[1]
    starts, bands = range(0, total, step := source.band_rows(most_rows)), []
    for start in {*starts[:: 1 + len(starts) // _BANDS_SAMPLED], *starts[-1:]}:
        values = source.read_once(start, start + min(step, total - start, most_rows))
        bands.append(as_dense(values) == fill)
    if not any(map(has_lone, bands)):
        return False
    blank_rows = [each.all(axis=1) for each in bands]
    blank_columns = [each.all(axis=0) for each in bands if not each.all()]
    return all(
        not any(map(np.any, lines)) or any(map(has_lone, lines))
        for lines in (blank_rows, blank_columns, [np.all(blank_columns, axis=0)])
    )
