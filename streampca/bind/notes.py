"""Findings about what an input declares, and about what the options do to it.

Files describe their numbers in more ways than CF's. Those are named and not applied, since one name
has several meanings: some formats divide by a `Scale_Factor`.
"""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from streampca import wording
from streampca.bind.axes import AxisGroup
from streampca.bind.spec import Spec, missing_numbers
from streampca.core.arrays import Array, as_dense
from streampca.core.labels.units import canonical_units
from streampca.core.model.data import Model, input_record
from streampca.core.prepare.steps import ColumnStep, Step, wanted_kinds
from streampca.findings import Finding, finding
from streampca.io.conventions.cf import GAINS
from streampca.io.labelled import LabelledArray
from streampca.io.sources.source import Axes, Source
from streampca.io.sources.views import RANGE_ATTRIBUTES
from streampca.options.table import Role

# Each attribute is known in any case, and with any punctuation.
_MARKERS = (
    *("dataignorevalue", "fillvalue", "fillval", "missingvalue", "codemissingvalue", "badvalue"),
    *("nodata", "nodatavalue", "nodatavals"),
)
_BOUNDS = ("validrange", "validmin", "validmax")
_NEUTRAL = {"scalefactor": 1, "conversion": 1, "slope": 1, "addoffset": 0, "offset": 0}
_APPLIED = ("_FillValue", "missing_value", "scale_factor", "add_offset", *RANGE_ATTRIBUTES)
_MOST_SHOWN = 8
_BANDS_SAMPLED, _VALUES_SAMPLED = 8, 1 << 16
_FEATURE_TYPES = ("feature_type", "feature_types")  # by Cell Ranger and by scanpy


def array_notes(axes: Axes, features: AxisGroup, spec: Spec) -> Iterator[Finding]:
    """Warn of all that an array declares and that is not applied, unless an option sees to it."""
    array, navigated = features.array, features.array.declared.navigation_axes
    yield from _feature_type_notes(features, spec)
    yield from _misfit_notes(array)
    yield from attribute_notes(array.name, array.attributes, spec)
    yield from _sibling_notes(array.name, array.declared.masks, axes, spec)
    if not axes.sample or spec.options.sample_axes is not None:
        return
    if navigated not in ((), axes.sample):
        spelt = ",".join(map(str, navigated))
        yield finding("sample-axes.navigation", input=array.name, axes=spelt, axis=axes.sample[0])
    clocks = [each.dimensions for each in array.coordinates if each.dtype.kind == "M"]
    own = array.dimensions[axes.sample[0]]
    # The axes of a model's rows follow from its columns. Rows may have a time of their own, too.
    if not (spec.width or spec.scores or any(own in each for each in clocks)):
        for time, *others in filter(None, clocks):
            if (
                not others
                and time in features.dimensions
                and array.shape[array.dimensions.index(time)] > 1
            ):
                yield finding("sample-axes.time", input=array.name, time=time, axis=own or 0)
                return


def attribute_notes(
    name: str, attributes: Mapping[str, Any], spec: Spec, applied: Collection[str] = _APPLIED
) -> Iterator[Finding]:
    """Yield a finding for each attribute, but those `applied`, that marks gaps or scales values."""
    options = spec.options
    marked = [
        number for key in _APPLIED[:2] if key in applied for number in _numbers(attributes.get(key))
    ]
    # Standardising cancels a scale only if all the rows have it, and nothing comes in between.
    cancels = options.standardize and not (spec.one_of_many or spec.width or options.log1p)
    for key in attributes:
        known = re.sub(r"[\W_]", "", str(key)).lower()
        if key in applied or known not in (*_MARKERS, *_NEUTRAL, *_BOUNDS):
            continue
        if not (values := _numbers(attributes[key])):
            continue
        spelt = ",".join(str(value).removesuffix(".0") for value in values[:_MOST_SHOWN])
        details = {"input": name, "attribute": key, "values": spelt}
        if known in _MARKERS and set(values) - {*marked, *missing_numbers(options)}:
            yield finding("gap-markers.attribute", **details)
        elif known in _BOUNDS and not missing_numbers(options):
            yield finding("valid-range.attribute", **details)
        elif _NEUTRAL.get(known) and len(set(values)) > 1 and options.column_weights is None:
            yield from () if cancels or spec.width else [finding("gains", **details)]
        elif known in _NEUTRAL and set(values) != {_NEUTRAL[known]} and not cancels:
            yield finding("scale", **details)


def unapplied_scale(notes: Iterable[Finding]) -> str:
    """Spell out the attributes that would scale an input's values, given its findings."""
    scales = (each.details for each in notes if each.key == "scale")
    return (
        " and ".join(sorted("{attribute} = {values}".format(**each) for each in scales)) or "none"
    )


def _sibling_notes(
    name: str, beside: Mapping[str, tuple[int, ...]], axes: Axes, spec: Spec
) -> Iterator[Finding]:
    named = *spec.aside, *spec.named
    for other in sorted(beside.keys() - {each.rpartition("/")[2] for each in named if each}):
        remedies = {
            axes.shape: "If it marks gaps, write those as NaN.",
            axes.lengths(
                axes.sample
            ): f"To use the rows where it is true, give --row-mask {other}.",
            axes.lengths(axes.others): (
                f"To use the columns where it is true, give --column-mask {other}."
            ),
        }
        if other == GAINS:
            remedies = {beside[other]: f"To apply it, give --column-weights {other}."}
        if remedy := remedies.get(beside[other]):
            yield finding("masks", input=name, mask=other, remedy=remedy)


def _feature_type_notes(features: AxisGroup, spec: Spec) -> Iterator[Finding]:
    """Warn of genes and antibodies in one matrix, as 10x Genomics writes them."""
    options = spec.options
    is_chosen = options.columns or options.exclude or options.column_mask or spec.width
    if is_chosen or any(name.endswith(_FEATURE_TYPES) for name in spec.compared):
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
    """Warn of coordinates that cannot label their axis, as when a writer was cut off."""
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
    by_totals = [kind.spelt() for kind in wanted_kinds(options, ColumnStep) if kind.for_counts]
    is_fit = not (spec.width or spec.scores)
    if is_fit and by_totals and options.uses(Role.WEIGHT) and options.ddof == 0:
        yield finding("weights.residuals", step=by_totals[0])
    if array.declared.is_logged and for_counts:
        steps = f"{' and '.join(for_counts)} {'are' if for_counts[1:] else 'is'}"
        yield finding("logged", input=array.name, steps=steps)
    elif array.declared.is_logged and options.top_variable:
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
    neighbours in being `fill` or not. Whole rows of it must likewise occur singly, or not at all.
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
    blank_rows = [each.all(axis=1) for each in bands]
    are_rows_usual = not any(map(np.any, blank_rows)) or any(map(has_lone, blank_rows))
    return are_rows_usual and any(map(has_lone, bands))


def _numbers(value: Any) -> list[float]:
    """Return an attribute's numbers other than NaN, each as briefly as its own type allows."""
    try:
        texts = (
            each.decode() if isinstance(each, bytes) else str(each) for each in np.ravel(value)
        )
        return [number for number in map(float, texts) if not math.isnan(number)]
    except ValueError:
        return []
