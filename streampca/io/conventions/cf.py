"""An array's axes as NetCDF and the CF conventions describe them, and xarray does in Zarr."""

import re
from collections import deque
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from streampca.core.arrays import Array
from streampca.core.labels import times
from streampca.core.labels.columns import DESCRIPTIONS, Projection
from streampca.core.labels.labels import TEXT, Labels, plain
from streampca.io.conventions.store import Node, Store, join_path
from streampca.io.labelled import Declared, LabelledArray, attribute_text, is_mask
from streampca.io.sources.views import Packing, netcdf_fill

# Attributes that name other arrays, as "lat lon" or as "area: cell_area".
_REFERENCES = (
    "coordinates",
    "bounds",
    "climatology",
    "grid_mapping",
    "cell_measures",
    "ancillary_variables",
    "formula_terms",
)
_BOUNDS = re.compile(r".*_(bnds|bounds|vertices)|(bnds|bounds|vertices)_.*")
_POSITION_UNITS = re.compile(r"degrees?_?(north|east|N|E)")
_OF_COORDINATES = (*DESCRIPTIONS, "axis", "positive")
_VERTICAL = re.compile(r"p?lev(el)?|pressure(_level)?|isobaric.*|depth.?|height", re.I)


def annotated(array: LabelledArray, store: Store, node: Node, revision: int) -> LabelledArray:
    """Give an array its dimensions, its attributes and the coordinates that it refers to."""
    rank = len(array.shape)
    dimensions = node.dimensions or (None,) * rank
    names = [*filter(None, dimensions), *(node.text("coordinates") or "").split()]
    found = [each for name in dict.fromkeys(names) if (each := _nearest(store, node, name))]
    clocks = [each for each in found if is_clock(each.text("units") or "", revision)]
    labels = {each.path: decoded(store, each, revision) for each in found if each.shape}
    labels |= {each.path: decoded(store, each, revision) for each in clocks if not each.shape}
    dated = [each for each in clocks if labels[each.path].dtype.kind == "M"]

    def find(name: str, along: object) -> Labels | None:
        named = _nearest(store, node, name)
        return decoded(store, named, revision) if named else None

    def beside() -> list[str]:
        arrays = filter(None, (_nearest(store, node, name) for name in siblings))
        return [each.name for each in arrays if 0 < len(each.shape or ()) < rank]

    def bounds(clock: Node) -> Labels | None:
        ends = _nearest(store, clock, bounds_name(clock.name, clock.attributes, siblings))
        if not ends or ends.shape != (*(clock.shape or ()), 2):
            return None
        shared = {key: text for key in ("units", "calendar") if (text := clock.text(key))}
        return decoded(store, replace(ends, attributes={**shared, **ends.attributes}), revision)

    methods = node.text("cell_methods") or ""
    siblings = store.names_in(node.parent or "/") if node.path != "/" else []
    bounded = (each for each in dated if bounds_name(each.name, each.attributes, siblings))
    spanning = [each for each in bounded if is_spanned(each.name, methods)]
    declared = replace(
        _declared_beside(store, node, siblings),
        scalar_times=[labels[each.path] for each in clocks if not each.shape],
        levels=[
            level
            for each in found
            if not each.shape
            and each.dtype.kind in "iuf"
            and is_vertical(each.name, each.attributes)
            for level in np.ma.compressed(next(decoded(store, each, revision).blocks())).tolist()
        ],
        bounds={each.name: bounds(each) for each in spanning},
        unread_units={each.name: times.not_understood(each.text("units") or "") for each in dated},
        projection=_projection(store, node),
        has_revised_times=any(map(_is_misread_by_cftime, clocks)),
    )
    return replace(
        array,
        dimensions=dimensions,
        coordinates=[labels[each.path] for each in found if each.shape],
        attributes=node.attributes,
        find=find,
        findable=beside,
        declared=declared,
        revised=2 if any(not times.Clock.of(*_reckoning(each)) for each in dated) else 0,
    )


def _declared_beside(store: Store, node: Node, siblings: Sequence[str]) -> Declared:
    """Find the masks that are kept beside an array."""
    wanted = (each for each in siblings if is_mask(each) and each != node.name)
    arrays = filter(None, (store.array(join_path(node.parent, each)) for each in wanted))
    masks = {each.name: each.shape or () for each in arrays}
    return Declared(masks=masks)


def _projection(store: Store, node: Node) -> Projection | None:
    name = mapping_name(node.text("grid_mapping"))
    found = _nearest(store, node, name) if name else None
    return Projection.of(found.name, found.attributes) if found else None


def mapping_name(grid_mapping: str | None) -> str:
    """Return the variable that a `grid_mapping` names first, as in "crs" or in "crs: x y"."""
    return (grid_mapping or "").partition(":")[0].strip()


def is_clock(units: str, revision: int) -> bool:
    """Tell whether a coordinate's units are meant for times."""
    return " since " in units or (revision > 1 and times.are_of_dates(units))


def bounds_name(name: str, attributes: Mapping[str, Any], beside: Container[str]) -> str:
    """Return the name of a coordinate's bounds, or else "".

    Tools drop the attribute that names them, so one of the usual names among those `beside` counts.
    """
    usual = () if "climatology" in attributes else (f"{name}_bnds", f"{name}_bounds")
    return attribute_text(attributes, "bounds") or next((n for n in usual if n in beside), "")


def is_vertical(name: str, attributes: Mapping[str, Any]) -> bool:
    """Tell whether a coordinate is a level of a field. A station's own altitude is none."""
    is_declared = attribute_text(attributes, "axis") == "Z" or "positive" in attributes
    return (is_declared or bool(_VERTICAL.fullmatch(name))) and not name.lower().startswith("alt")


def is_spanned(time: str, cell_methods: str) -> bool:
    """Tell whether values stand for the whole of a time's bounds, and not for its moment."""
    return not re.search(rf"\b{re.escape(time)}:\s*point", cell_methods)


def _is_misread_by_cftime(node: Node) -> bool:
    return times.Clock.of(*_reckoning(node)) != times.Clock.by_cftime(*_reckoning(node))


def _reckoning(node: Node) -> tuple[str, str]:
    """Return a time's units and its calendar."""
    return node.text("units") or "", (node.text("calendar") or "standard").lower()


def supporting(store: Store, arrays: Sequence[Node]) -> set[str]:
    """Return the paths of coordinates, bounds and the like, which only describe the data."""
    paths = set()
    for node in filter(None, [store.node("/"), *arrays]):
        names = (name for key in _REFERENCES for name in (node.text(key) or "").split())
        found = (_nearest(store, node, name) for name in names if not name.endswith(":"))
        paths |= {each.path for each in found if each and each.path != node.path}
        is_bounds = _BOUNDS.fullmatch(node.name) and node.dimensions and any(node.dimensions)
        if is_bounds or _POSITION_UNITS.fullmatch(node.text("units") or ""):
            paths.add(node.path)
    return paths


def decoded(store: Store, node: Node, revision: int) -> Labels:
    """Return a coordinate unpacked, and as times if its units are those of a time."""
    stored = store.labels(node)
    attributes = {key: text for key in _OF_COORDINATES if (text := node.text(key))}
    if node.dtype == "S1" and len(stored.shape) > 1:
        return _joined_characters(store, node, stored)
    if stored.dtype.kind not in "iuf":
        return replace(stored, attributes=attributes)

    units, calendar = _reckoning(node)
    unwritten = netcdf_fill(stored.dtype) if is_clock(units, revision) else None
    packing = Packing.of(node.attributes, stored.dtype, unwritten, store.name_of(node))
    dtype = packing.decode_labels(np.empty(0, stored.dtype)).dtype
    if node.text("dtype") == "bool":  # as xarray stores booleans
        dtype = np.dtype(bool)

    def blocks() -> Iterator[Array]:
        return (packing.decode_labels(each).astype(dtype, copy=False) for each in stored.blocks())

    numbers = replace(stored, dtype=dtype, blocks=blocks, attributes=attributes)
    return as_times(numbers, calendar, revision)


def as_times(numbers: Labels, calendar: str, revision: int) -> Labels:
    """Return numbers as times if their units name dates, and otherwise as they are."""
    attributes = dict(numbers.attributes)
    units = attributes.pop("units", "")
    if not units:
        return numbers
    calendar = times.usual_name(calendar) if revision > 1 else calendar
    clock: times.Clock | times.CalendarClock | None = times.Clock.of(units, calendar)
    if not clock and revision > 1 and (clock := times.CalendarClock.of(units, calendar)):
        try:
            deque(map(clock.decode, numbers.blocks()), maxlen=0)  # only the values tell
        except ValueError:
            clock = None
    if not clock:
        return numbers
    decode, attributes["calendar"] = clock.decode, calendar
    return replace(
        numbers,
        dtype=clock.dtype,
        blocks=lambda: map(decode, numbers.blocks()),
        attributes=attributes,
    )


def _joined_characters(store: Store, node: Node, stored: Labels) -> Labels:
    """Join the characters along the last axis, which is how NetCDF 3 stores strings."""
    path, length = node.path, stored.shape[-1]

    def blocks() -> Iterator[Array]:
        for block in store.blocks(path, None):
            yield plain(np.ascontiguousarray(block).view(f"S{length}")[..., 0])

    return replace(
        stored,
        shape=stored.shape[:-1],
        dimensions=stored.dimensions[:-1],
        dtype=TEXT,
        blocks=blocks,
    )


def _nearest(store: Store, node: Node, name: str) -> Node | None:
    """Return the array of that name in `node`'s group, or in the nearest group above with one."""
    folder = node.parent
    while not (found := store.array(join_path(folder, name))) and folder:
        folder = folder.rpartition("/")[0]
    return None if found is None or found.is_bare_dimension else found
