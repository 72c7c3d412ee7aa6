"""The axes of images and spectra, as OME-Zarr and HyperSpy name and scale them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from streampca.core.labels.labels import TEXT, Labels
from streampca.io.conventions.store import Node, Store, join_path
from streampca.io.labelled import LabelledArray

_EARLY_OME_AXES = ("t", "c", "z", "y", "x")  # which versions before 0.3 do not spell out


def with_axes(array: LabelledArray, store: Store, node: Node) -> LabelledArray:
    """Fill in the dimensions and coordinates of an array that either convention describes."""
    if node.path == "/" or "_ARRAY_DIMENSIONS" in node.attributes:
        return array
    try:
        found = _of_hyperspy(array, store, node) or _of_ome(array, store, node)
    except (AttributeError, LookupError, TypeError, ValueError):  # so it only looks like one
        return array
    return replace(found, revised=2) if found else array


def full_resolution(store: Store) -> str | None:
    """Return the path of the finest level, if the store is one OME-Zarr image."""
    try:
        (image,) = _ome_attributes(store.node("/"))["multiscales"]
        return join_path("", image["datasets"][0]["path"])
    except (AttributeError, LookupError, TypeError, ValueError):
        return None


def _of_hyperspy(array: LabelledArray, store: Store, node: Node) -> LabelledArray | None:
    groups = []
    for axis in range(len(array.shape)):
        if node.name != "data" or not (group := store.node(f"{node.parent}/axis-{axis}")):
            return None
        groups.append(group)
    given = [(each.text("name") or "").replace("_None_", "") for each in groups]
    names = [
        name if name and given.count(name) == 1 else group.name
        for name, group in zip(given, groups, strict=True)
    ]
    coordinates = []
    for name, group, length in zip(names, groups, array.shape, strict=True):
        said, units = group.attributes, (group.text("units") or "").replace("_None_", "")
        details = _details(name, units)
        if uneven := store.array(f"{group.path}/axis"):
            coordinates.append(store.labels(uneven, name=name, **details))
        elif "scale" in said:
            coordinates.append(_even(name, length, said.get("offset", 0), said["scale"], units))
    navigated = tuple(
        at for at, each in enumerate(groups) if np.any(each.attributes.get("navigate"))
    )
    declared = replace(array.declared, navigation_axes=navigated)
    return replace(array, dimensions=tuple(names), coordinates=coordinates, declared=declared)


def _of_ome(array: LabelledArray, store: Store, node: Node) -> LabelledArray | None:
    said = _ome_attributes(store.node(node.parent or "/"))
    for image in said.get("multiscales", ()):
        for level in image["datasets"]:
            if join_path(node.parent, level["path"]) == node.path:
                steps = [each.get("coordinateTransformations", ()) for each in (level, image)]
                channels = said.get("omero", {}).get("channels", ())
                axes = image.get("axes", _EARLY_OME_AXES)
                return _with_ome_axes(array, axes, [*steps[0], *steps[1]], channels)
    return None


def _with_ome_axes(
    array: LabelledArray, axes: Sequence[Any], steps: Sequence[Any], channels: Sequence[Any]
) -> LabelledArray:
    """Name an image's axes. `steps` take its indices to physical coordinates, one after another."""
    axes = [{"name": each} if isinstance(each, str) else each for each in axes]
    scales, offsets = np.ones(len(axes)), np.zeros(len(axes))
    for step in steps:
        factors = step.get("scale", 1)
        scales, offsets = scales * factors, offsets * factors + step.get("translation", 0)
    stains = [each.get("label") for each in channels]
    coordinates = []
    for axis, length, offset, scale in zip(axes, array.shape, offsets, scales, strict=True):
        name = str(axis["name"])
        is_channel = axis.get("type", "channel" if name == "c" else "") == "channel"
        if is_channel and all(stains) and len(set(stains)) == len(stains) == length:
            coordinates.append(Labels.of(name, np.array(stains, TEXT), **_details(name)))
        elif steps and not is_channel:
            coordinates.append(_even(name, length, offset, scale, axis.get("unit", "")))
    names = tuple(str(each["name"]) for each in axes)
    return replace(array, dimensions=names, coordinates=coordinates)


def _ome_attributes(group: Node | None) -> Mapping[str, Any]:
    """Return a group's attributes, which from version 0.5 on lie under one key."""
    attributes = group.attributes if group else {}
    return attributes.get("ome", attributes)  # type: ignore[no-any-return]


def _even(name: str, length: int, offset: Any, scale: Any, units: str) -> Labels:
    """Return an evenly spaced coordinate."""
    start, step = float(offset), float(scale)
    # 3 * 0.1 is over 0.3, which a range that ends there would lose.
    digits = 12 - int(np.log10(abs(start) + abs(step) * length or 1))
    return Labels.of_range(name, range(length)).converted(
        lambda indices: np.round(start + step * indices, digits), "f8", **_details(name, units)
    )


def _details(name: str, units: str = "") -> dict[str, Any]:
    return {"dimensions": (name,), "attributes": {"units": str(units)} if units else {}}
