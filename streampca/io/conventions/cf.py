"""An array's axes as NetCDF and the CF conventions describe them, and xarray does in Zarr."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, takewhile

import numpy as np

from streampca.core.arrays import Array
from streampca.core.labels import times
from streampca.core.labels.columns import DESCRIPTIONS
from streampca.core.labels.labels import TEXT, Labels, plain
from streampca.findings import Finding, finding
from streampca.io.conventions.store import Node, Store, join_path
from streampca.io.labelled import Declared, LabelledArray, is_mask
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
GAINS = "channel_conversion"  # NWB's, for each channel
_OF_COORDINATES = (*DESCRIPTIONS, "axis", "positive")


def annotated(array: LabelledArray, store: Store, node: Node) -> LabelledArray:
    """Give an array its dimensions, its attributes and the coordinates that it refers to."""
    rank = len(array.shape)
    dimensions = node.dimensions or (None,) * rank
    names = [*filter(None, dimensions), *(node.text("coordinates") or "").split()]
    found = [each for name in dict.fromkeys(names) if (each := _nearest(store, node, name))]
    clocks = [each for each in found if " since " in (each.text("units") or "")]

    def find(name: str, along: object) -> Labels | None:
        named = _nearest(store, node, name)
        return decoded(store, named) if named else None

    def beside() -> list[str]:
        names = store.names_in(node.parent or "/") if node.path != "/" else []
        arrays = filter(None, (_nearest(store, node, name) for name in names))
        return [each.name for each in arrays if 0 < len(each.shape or ()) < rank]

    def is_end_stamped(time: str) -> bool:
        clock = next((each for each in clocks if each.name == time), None)
        return clock is not None and _is_end_stamped(store, clock)

    declared = replace(
        _declared_beside(store, node),
        scalar_times=[decoded(store, each) for each in clocks if not each.shape],
        is_end_stamped=is_end_stamped,
        has_revised_times=any(map(_is_misread_by_cftime, clocks)),
    )
    return replace(
        array,
        dimensions=dimensions,
        coordinates=[decoded(store, each) for each in found if each.shape],
        attributes=node.attributes,
        find=find,
        findable=beside,
        declared=declared,
        notes=tuple(_time_notes(store.name_of(node), clocks)),
    )


def _declared_beside(store: Store, node: Node) -> Declared:
    """Find the masks, gains and navigation axes that other conventions keep beside an array."""
    if node.path == "/":
        return Declared()
    names = [each for each in store.names_in(node.parent or "/") if each != node.name]
    wanted = (each for each in names if each == GAINS or is_mask(each))
    arrays = filter(None, (store.array(join_path(node.parent, each)) for each in wanted))
    labels = takewhile(names.__contains__, (f"axis-{axis}" for axis in count()))
    axes = enumerate(store.node(join_path(node.parent, each)) for each in labels)
    navigated = (at for at, each in axes if each and np.any(each.attributes.get("navigate")))
    masks = {each.name: each.shape or () for each in arrays}
    return Declared(masks=masks, navigation_axes=tuple(navigated))


def _is_end_stamped(store: Store, clock: Node) -> bool:
    """Tell whether a time's first values are each the upper end of their bounds."""
    bounds = _nearest(store, clock, name) if (name := clock.text("bounds")) else None
    if not (bounds and clock.shape and bounds.shape == (*clock.shape, 2)):
        return False
    stamps, ends = (next(store.labels(each).blocks()) for each in (clock, bounds))
    count = min(len(stamps), len(ends))
    return bool((stamps[:count] == ends[:count, 1]).all() and (ends[:, 0] < ends[:, 1]).all())


def _time_notes(name: str, clocks: Sequence[Node]) -> Iterator[Finding]:
    for clock in clocks:
        if rest := times.not_understood(clock.text("units") or ""):
            yield finding("time-units", time=clock.name, input=name, rest=rest)


def _is_misread_by_cftime(node: Node) -> bool:
    given = node.text("units") or "", _calendar(node)
    return times.Clock.of(*given) != times.Clock.by_cftime(*given)


def _calendar(node: Node) -> str:
    return (node.text("calendar") or "standard").lower()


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


def decoded(store: Store, node: Node) -> Labels:
    """Return a coordinate unpacked, and as times if its units are those of a time."""
    stored = store.labels(node)
    attributes = {key: text for key in _OF_COORDINATES if (text := node.text(key))}
    if node.dtype == "S1" and len(stored.shape) > 1:
        return _joined_characters(store, node, stored)
    if stored.dtype.kind not in "iuf":
        return replace(stored, attributes=attributes)

    clock = times.Clock.of(attributes.get("units", ""), calendar := _calendar(node))
    unwritten = netcdf_fill(stored.dtype) if clock else None
    packing = Packing.of(node.attributes, stored.dtype, unwritten, store.name_of(node))
    dtype = packing.decode_labels(np.empty(0, stored.dtype)).dtype
    if clock:
        del attributes["units"]
        attributes["calendar"], dtype = calendar, clock.dtype
    elif node.text("dtype") == "bool":  # as xarray stores booleans
        dtype = np.dtype(bool)

    def blocks() -> Iterator[Array]:
        for block in map(packing.decode_labels, stored.blocks()):
            yield clock.decode(block) if clock else block.astype(dtype, copy=False)

    return replace(stored, dtype=dtype, blocks=blocks, attributes=attributes)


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
