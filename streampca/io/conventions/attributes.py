"""Missing values and gains that are declared in other ways than CF's."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from streampca import wording
from streampca.findings import finding
from streampca.io.conventions.store import Node, Store, join_path
from streampca.io.labelled import LabelledArray, Opened, Request
from streampca.io.sources.source import Axes
from streampca.io.sources.views import Gained, Packing

CF_MARKERS = ("_FillValue", "missing_value")
MARKERS = (  # as `plain_name` spells them
    *("dataignorevalue", "fillvalue", "fillval", "missingvalue", "codemissingvalue", "badvalue"),
    *("nodata", "nodatavalue", "nodatavals", "gdalnodata", "fmissingvalue", "missing"),
)
_CHANNEL_GAINS = "channel_conversion"
_NWB_DEFAULTS = {"conversion": 1, "offset": 0}
_NINES = re.compile(r"[-9]99+(\.(0|9+))?")
_LEAST_EXTREME = 2**15 - 1
_FLOAT_LIMITS = float(np.finfo("f4").max), float(np.finfo("f8").max)


def plain_name(key: object) -> str:
    """Spell an attribute's name without its case and punctuation."""
    return re.sub(r"[\W_]", "", str(key)).lower()


def numbers_in(value: Any) -> list[float]:
    """Return an attribute's numbers other than NaN, each as briefly as its own type allows."""
    if value is None:
        return []
    try:
        texts = (
            each.decode() if isinstance(each, bytes) else str(each) for each in np.ravel(value)
        )
        return [number for number in map(float, texts) if not math.isnan(number)]
    except ValueError:
        return []


def other_markers(attributes: Mapping[str, Any], applied: Collection[str]) -> set[float]:
    """Return the values that attributes mark as missing, beyond those of the ones `applied`.

    Three kinds are left out as uncertain: a fill of zero, which is many libraries' default, markers
    that differ from band to band, and a `missing` that may be a count or a flag.
    """
    markers = set()
    for key in attributes:
        if (name := plain_name(key)) in MARKERS and key not in applied:
            values = set(numbers_in(attributes[key]))
            values = set(filter(_is_like_a_marker, values)) if name == "missing" else values
            is_default = name.startswith("fill") and values == {0}
            markers |= set() if is_default or (name == "nodatavals" and len(values) > 1) else values
    known = (
        each for key in CF_MARKERS if key in applied for each in numbers_in(attributes.get(key))
    )
    return markers - set(known)


def float_limits(markers: Iterable[float]) -> set[float]:
    """Return the ends of a float's range that markers such as -3.40282e38 are roundings of."""
    return {
        math.copysign(limit, marker)
        for marker in markers
        for limit in _FLOAT_LIMITS
        if 2**-25 < abs(abs(marker) / limit - 1) < 1e-3  # a closer one rounds to it anyway
    }


def _is_like_a_marker(number: Any) -> bool:
    return bool(_NINES.fullmatch(str(number))) or abs(float(number)) >= _LEAST_EXTREME


def with_fill(array: LabelledArray, store: Store, node: Node) -> LabelledArray:
    """Declare the value of an array's unwritten parts missing, if it is one such as -9999."""
    fill = store.fill(node)
    if not fill or not _is_like_a_marker(fill):
        return array
    if fill in Packing.of(node.attributes, node.dtype, fill, array.name).markers:
        return array
    marker = float(str(fill)) if node.dtype.kind == "f" else int(fill)  # as briefly as it can be
    return replace(array, declared=replace(array.declared, markers=(marker,)))


def with_gains(array: LabelledArray, store: Store, node: Node, request: Request) -> LabelledArray:
    """Take an NWB series to its unit: `data * conversion * channel_conversion + offset`."""
    if node.name != "data" and "conversion" not in node.attributes:
        return array
    channels = store.array(join_path(node.parent, _CHANNEL_GAINS))
    factors, offsets = (numbers_in(node.attributes.get(*each)) for each in _NWB_DEFAULTS.items())
    is_nwb = channels or (
        node.name == "data" and "conversion" in node.attributes and node.text("unit")
    )
    if not is_nwb or (len(factors), len(offsets)) != (1, 1):
        return array
    gains, notes = np.array(factors), array.notes
    is_named = any(name.rpartition("/")[2] == _CHANNEL_GAINS for name in request.aside)
    if channels and channels.shape != array.shape[1:2]:
        shapes = {"shape": wording.shape(channels.shape or ()), "wanted": array.shape[1]}
        notes += (finding("misfit-coordinate", label=channels.name, input=array.name, **shapes),)
    elif channels and not is_named:  # as column weights, they would count twice
        gains = gains * store.labels(channels).values()
    declared = replace(array.declared, applied=tuple(_NWB_DEFAULTS))
    if (gains == 1).all() and not offsets[0]:
        return replace(array, declared=declared, notes=notes)

    def open_values(axes: Axes) -> Opened:
        own = axes.sample if 1 in axes.sample else axes.others
        run = math.prod(axes.lengths(own[own.index(1) + 1 :]))
        details: dict[str, Any] = {
            "gains": gains,
            "offset": offsets[0],
            "run": run,
            "by_row": 1 in axes.sample,
        }
        return [
            Gained(**each.common_fields(dtype=np.dtype("f8"), revised=2), stored=each, **details)
            for each in store.sources(node, axes)
        ]

    return replace(array, open=open_values, declared=declared, notes=notes, revised=2)
