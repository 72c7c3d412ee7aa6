"""This module describes xarray's `DataArray`, without importing xarray."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from streampca.core.arrays import Array
from streampca.core.labels import times
from streampca.core.labels.labels import Labels
from streampca.io.conventions.annotated import Annotations, descriptions_in
from streampca.io.conventions.unapplied import Declared, is_mask
from streampca.io.sources.views import RANGE_ATTRIBUTES, Packing, netcdf_fill, unused_range_note

_DECODED = ("scale_factor", "add_offset", "_Unsigned")  # which xarray moves into `encoding`


def described(
    array: Any, name: str, gap_numbers: Sequence[float]
) -> tuple[Any, dict[str, Any], Annotations]:
    """Return an array's values, the attributes that are left to apply, and its annotations."""
    # `data` would load an array that is still in its file.
    values, about = array.data if array.chunks else _Lazy(array.variable), _annotations(array)
    attributes = {key: each for key, each in array.attrs.items() if key not in RANGE_ATTRIBUTES}
    try:
        attributes |= _valid_range(array, name) if len(attributes) < len(array.attrs) else {}
    except ValueError as cause:
        about = replace(about, notes=(unused_range_note(name, cause),))
    if markers := _markers_left(array, name, gap_numbers):
        attributes["missing_value"] = [*np.ravel(attributes.get("missing_value", [])), *markers]
    return values, attributes, about


def _markers_left(array: Any, name: str, gap_numbers: Sequence[float]) -> list[Any]:
    """Return the gap markers of an array's file that xarray may have left among its values.

    It knows no default fill, and misses a marker that was written in another type than the values.
    The user's `gap_numbers` are stored values too, so they are unpacked with the others.
    """
    encoding = array.encoding
    stored = np.dtype(encoding.get("dtype", object))
    if stored.kind not in "iuf" or array.dtype.kind not in "iuf" or "_Unsigned" in encoding:
        return []
    fill = None if "_FillValue" in {*encoding, *array.attrs} else netcdf_fill(stored)
    missing = {"missing_value": encoding.get("missing_value", [])}
    packing = Packing.of(missing, stored, fill, name)
    is_packed = "scale_factor" in encoding or "add_offset" in encoding
    markers = packing.marking(gap_numbers if is_packed else (), stored).markers.astype(array.dtype)
    if array.dtype.kind == "f":  # by xarray's own steps, for the same rounding
        markers *= np.ravel(encoding.get("scale_factor", 1))[0]
        markers += np.ravel(encoding.get("add_offset", 0))[0]
    return list(markers)


def _valid_range(array: Any, name: str) -> dict[str, Any]:
    """Return the valid range of the values as they are now, since xarray leaves it as stored.

    Arithmetic keeps an array's attributes, and drops its encoding.
    """
    encoding = array.encoding
    if "dtype" not in encoding:
        raise ValueError("its values may have been changed since it was read from a file")
    if not (decoded := {key: encoding[key] for key in _DECODED if key in encoding}):
        return {key: array.attrs[key] for key in RANGE_ATTRIBUTES if key in array.attrs}
    dtype = np.dtype(encoding["dtype"])
    packing = Packing.of(decoded, dtype, None, name).within_range(array.attrs, dtype)
    ends = np.array([np.nan if end is None else end for end in (packing.low, packing.high)], "f8")
    # Unpacking has rounded the values, so the ends need a little room.
    ends += np.array([-1, 1]) * (1e-6 * np.abs(ends) if dtype.kind == "f" else 0.5)
    return {
        "valid_range": (ends * packing.factor + packing.offset)[:: -1 if packing.factor < 0 else 1]
    }


class _Lazy:
    """This wraps an xarray variable, so that slicing it loads just that part as a NumPy array."""

    def __init__(self, variable: Any) -> None:
        self._variable, self.shape, self.dtype = variable, variable.shape, variable.dtype
        self.chunks = variable.encoding.get("chunksizes") or variable.encoding.get("chunks")

    def __getitem__(self, box: Any) -> Array:
        return np.asarray(self._variable[box].values)


def _annotations(array: Any) -> Annotations:
    def labels(name: str) -> Labels:
        coordinate = array.coords[name]
        values = np.atleast_1d(coordinate.values)
        attributes = {key: text for key, text in coordinate.attrs.items() if isinstance(text, str)}
        if values.size and hasattr(values.flat[0], "calendar"):
            values, attributes["calendar"] = times.from_dates(values)
        return Labels.of(str(name), values, dimensions=coordinate.dims, attributes=attributes)

    names = [name for name in array.coords if _is_label(array, name)]
    names.sort(key=lambda name: name not in array.dims)
    masks = {name: array.coords[name].shape for name in names if is_mask(name)}
    return Annotations(
        dimensions=tuple(map(str, array.dims)),
        coordinates=[labels(name) for name in names],
        moments=[labels(name) for name, each in array.coords.items() if _is_moment(each)],
        find=lambda name, along: labels(name) if name in names else None,
        descriptions=descriptions_in(lambda key: str(array.attrs.get(key) or "")),
        declared=Declared(array.attrs, masks),
    )


def _is_moment(coordinate: Any) -> bool:
    is_scalar = coordinate.ndim == 0
    return is_scalar and (coordinate.dtype.kind == "M" or hasattr(coordinate.item(), "calendar"))


def _is_label(array: Any, name: str) -> bool:
    """Tell whether a coordinate can label an axis, which a scalar or a multi-index cannot."""
    is_multi_index = name in array.dims and getattr(array.indexes.get(name), "nlevels", 1) > 1
    return array.coords[name].ndim > 0 and not is_multi_index
