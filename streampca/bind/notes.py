"""Warnings that an input, or what the options do to it, may not be as the user expects.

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
from streampca.core.prepare.steps import ColumnStep, Step, wanted_kinds
from streampca.io.conventions.cf import GAINS
from streampca.io.labelled import LabelledArray
from streampca.io.sources.source import Axes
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
_FEATURE_TYPES = ("feature_type", "feature_types")  # by Cell Ranger and by scanpy


def array_notes(axes: Axes, features: AxisGroup, spec: Spec) -> Iterator[str]:
    """Warn of all that an array declares and that is not applied, unless an option sees to it."""
    array, navigated = features.array, features.array.declared.navigation_axes
    yield from _feature_type_notes(features, spec)
    yield from _misfit_notes(array)
    yield from attribute_notes(array.name, array.attributes, spec)
    yield from _sibling_notes(array.name, array.declared.masks, axes, spec)
    if navigated not in ((), axes.sample) and axes.sample and spec.options.sample_axes is None:
        spelt = ",".join(map(str, navigated))
        yield (
            f"{array.name} has the navigation axes {spelt}, but only axis {axes.sample[0]} is "
            f"taken as rows. To make each signal a row, give --sample-axes {spelt}."
        )


def attribute_notes(
    name: str, attributes: Mapping[str, Any], spec: Spec, applied: Collection[str] = _APPLIED
) -> Iterator[str]:
    """Warn of attributes, other than those `applied`, that mark gaps or scale the values."""
    options = spec.options
    marked = [n for key in applied if key in _APPLIED[:2] for n in _numbers(attributes.get(key))]
    # Standardising cancels a scale only if all the rows have it, and nothing comes in between.
    would_cancel = not (spec.one_of_many or spec.width or options.log1p)
    for key in attributes:
        known = re.sub(r"[\W_]", "", str(key)).lower()
        if key in applied or known not in (*_MARKERS, *_NEUTRAL, *_BOUNDS):
            continue
        if not (values := _numbers(attributes[key])):
            continue
        spelt = ",".join(str(value).removesuffix(".0") for value in values[:_MOST_SHOWN])
        opening = f"{name} has the attribute {key} = {spelt}, which is not applied"
        if known in _MARKERS and set(values) - {*marked, *missing_numbers(spec.options)}:
            yield f"{opening}. If it marks gaps, give --na-values={spelt}."
        elif known in _BOUNDS and not missing_numbers(spec.options):
            yield f"{opening}. If some values beyond it mark gaps, give those to --na-values."
        elif known in _NEUTRAL and set(values) != {_NEUTRAL[known]}:
            remedy = "--standardize needs no units" if would_cancel else "Check that those compare"
            if not (would_cancel and options.standardize):
                yield f"{opening}, so results are in the stored units. {remedy}."


def _sibling_notes(
    name: str, beside: Mapping[str, tuple[int, ...]], axes: Axes, spec: Spec
) -> Iterator[str]:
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
            yield f"{name} has {other} beside it, which is not applied. {remedy}"


def _feature_type_notes(features: AxisGroup, spec: Spec) -> Iterator[str]:
    """Warn of genes and antibodies in one bound, as 10x Genomics writes them."""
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
            yield (
                f"{features.owner} holds features of several types ({wording.some(kinds)}), and "
                f"all are read. To choose one, give --where '{name}={kinds[0]}'."
            )
            return


def _misfit_notes(array: LabelledArray) -> Iterator[str]:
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
            yield (
                f"{each.name} has {wording.shape(each.shape)} values where {array.name} needs "
                f"{wording.shape(wanted)}, so it is not used. Check that the file is whole."
            )


def units_notes(owners: Mapping[str | None, str]) -> list[str]:
    """Warn of values in different units. `owners` gives an input or a model for each of those."""
    spelt = [f"{units} for {owner}" for units, owner in owners.items() if units]
    note = f"The inputs differ in their units, and nothing is converted: {wording.some(spelt)}."
    return [note] if spelt[1:] else []


def option_notes(array: LabelledArray, spec: Spec) -> list[str]:
    """Warn of options that may not do to this input what the user expects."""
    options, notes = spec.options, []
    for_counts = [kind.spelt() for kind in wanted_kinds(options, Step) if kind.for_counts]
    by_totals = [kind.spelt() for kind in wanted_kinds(options, ColumnStep) if kind.for_counts]
    if by_totals and options.uses(Role.WEIGHT) and options.ddof == 0:
        notes.append(
            f"{by_totals[0]} takes --weights for counts of rows, so their scale matters even with "
            "--ddof 0. If they are no counts, scale them to a mean of 1."
        )
    if options.center_by is not None and options.regress_out is not None and not spec.width:
        both = ",".join((*options.names_in("regress_out"), *options.names_in("center_by")))
        notes.append(
            "--center-by and --regress-out act one after the other, which leaves some of both "
            "effects in where the covariates differ between the groups. To fit them together, "
            f"give both to --regress-out{f' {both}' if ',' in both else ''}."
        )
    if array.declared.is_logged and for_counts:
        notes.append(
            f"{array.name} is logged already, by its uns/log1p, and {' and '.join(for_counts)} "
            f"{'are' if for_counts[1:] else 'is'} for raw counts. Name those with --dataset, such "
            "as layers/counts."
        )
    elif array.declared.is_logged and options.top_variable:
        notes.append(
            f"{array.name} is logged already, so --top-variable goes by variance. For scanpy's "
            "rule, give the raw counts, with --log1p."
        )
    return notes


def dataset_notes(datasets: Iterable[str | None]) -> list[str]:
    """Return a warning if arrays of different names are being taken for the same thing.

    `datasets` names the arrays of the inputs, after any that a model was fitted on.
    """
    names = [name for name in dict.fromkeys(datasets) if name not in (None, "/")]
    note = (
        f"Arrays of different names are taken for the same thing: {wording.some(names)}. If they "
        "are not, choose with --dataset."
    )
    return [note] if len(names) > 1 else []


def _numbers(value: Any) -> list[float]:
    """Return an attribute's numbers other than NaN, each as briefly as its own type allows."""
    try:
        texts = (
            each.decode() if isinstance(each, bytes) else str(each) for each in np.ravel(value)
        )
        return [number for number in map(float, texts) if not math.isnan(number)]
    except ValueError:
        return []
