"""Files say things of their numbers in more ways than CF's. These warnings name the usual ones.

They are not applied, since one name has several meanings: some formats divide by a `Scale_Factor`.
"""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count, takewhile
from typing import Any

import numpy as np

from streampca.io.readers.matrix import Reading
from streampca.io.readers.store import Node, Store, joined
from streampca.io.sources.source import Axes
from streampca.io.sources.views import RANGE_ATTRIBUTES

UNITS = ("units", "unit", "Units", "UNITS")  # the attributes that may give them

# Each attribute is known in any case, and with any punctuation.
_MARKERS = (
    *("dataignorevalue", "fillvalue", "fillval", "missingvalue", "codemissingvalue", "badvalue"),
    *("nodata", "nodatavalue", "nodatavals"),
)
_BOUNDS = ("validrange", "validmin", "validmax")
_NEUTRAL = {"scalefactor": 1, "conversion": 1, "slope": 1, "addoffset": 0, "offset": 0}
_APPLIED = ("_FillValue", "missing_value", "scale_factor", "add_offset", *RANGE_ATTRIBUTES)
_MOST_SHOWN = 8
_GAINS = "channel_conversion"  # NWB's, for each channel


@dataclass(frozen=True)
class Declared:
    """This is what may be said of an array outside the conventions that are applied."""

    attributes: Mapping[str, Any] = field(default_factory=dict)
    beside: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # masks and gains
    navigated: tuple[int, ...] = ()  # the axes that HyperSpy says are not the signal's


def is_mask(name: object) -> bool:
    return str(name).lower().rpartition("_")[2] == "mask"


def declared_by(store: Store, node: Node) -> Declared:
    if node.path == "/":
        return Declared(node.attributes)
    names = [each for each in store.names_in(node.parent or "/") if each != node.name]
    wanted = (each for each in names if each == _GAINS or is_mask(each))
    arrays = filter(None, (store.array(joined(node.parent, each)) for each in wanted))
    labels = takewhile(names.__contains__, (f"axis-{axis}" for axis in count()))
    axes = enumerate(store.node(joined(node.parent, each)) for each in labels)
    navigated = (at for at, each in axes if each and np.any(each.attributes.get("navigate")))
    beside = {each.name: each.shape or () for each in arrays}
    return Declared(node.attributes, beside, tuple(navigated))


def notes_on(name: str, declared: Declared, axes: Axes, reading: Reading) -> Iterator[str]:
    """Warn of all that is declared and is not applied, unless an option has seen to it."""
    yield from attribute_notes(name, declared.attributes, reading)
    yield from _sibling_notes(name, declared.beside, axes, reading)
    if (
        declared.navigated not in ((), axes.sample)
        and axes.sample
        and reading.options.sample_axes is None
    ):
        spelt = ",".join(map(str, declared.navigated))
        yield (
            f"{name} has the navigation axes {spelt}, but only axis {axes.sample[0]} is taken as "
            f"rows. To make each signal a row, give --sample-axes {spelt}."
        )


def attribute_notes(
    name: str, attributes: Mapping[str, Any], reading: Reading, applied: Collection[str] = _APPLIED
) -> Iterator[str]:
    """Warn of attributes, other than those `applied`, that mark gaps or scale the values."""
    options = reading.options
    marked = [n for key in applied if key in _APPLIED[:2] for n in _numbers(attributes.get(key))]
    # Standardising cancels a scale only if all the rows have it, and nothing comes in between.
    would_cancel = not (reading.one_of_many or reading.width or options.log1p)
    for key in attributes:
        known = re.sub(r"[\W_]", "", str(key)).lower()
        if key in applied or known not in (*_MARKERS, *_NEUTRAL, *_BOUNDS):
            continue
        if not (values := _numbers(attributes[key])):
            continue
        spelt = ",".join(str(value).removesuffix(".0") for value in values[:_MOST_SHOWN])
        opening = f"{name} has the attribute {key} = {spelt}, which is not applied"
        if known in _MARKERS and set(values) - {*marked, *reading.gap_numbers}:
            yield f"{opening}. If it marks gaps, give --na-values={spelt}."
        elif known in _BOUNDS and not reading.gap_numbers:
            yield f"{opening}. If some values beyond it mark gaps, give those to --na-values."
        elif known in _NEUTRAL and set(values) != {_NEUTRAL[known]}:
            remedy = "--standardize needs no units" if would_cancel else "Check that those compare"
            if not (would_cancel and options.standardize):
                yield f"{opening}, so results are in the stored units. {remedy}."


def _sibling_notes(
    name: str, beside: Mapping[str, tuple[int, ...]], axes: Axes, reading: Reading
) -> Iterator[str]:
    named = *reading.aside, *reading.named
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
        if other == _GAINS:
            remedies = {beside[other]: f"To apply it, give --column-weights {other}."}
        if remedy := remedies.get(beside[other]):
            yield f"{name} has {other} beside it, which is not applied. {remedy}"


def _numbers(value: Any) -> list[float]:
    """Return an attribute's numbers other than NaN, each as briefly as its own type allows."""
    try:
        texts = (
            each.decode() if isinstance(each, bytes) else str(each) for each in np.ravel(value)
        )
        return [number for number in map(float, texts) if not math.isnan(number)]
    except ValueError:
        return []
