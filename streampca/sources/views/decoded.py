"""This module applies CF's fill values and packing, which change what stored numbers mean."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streampca.core.arrays import Array, carve, order_of
from streampca.errors import InputError
from streampca.sources.source import Read, Rectangle, Source, View, aligned

# NetCDF fills what is never written with these, and they mean a gap even without an attribute.
_NETCDF_FILLS = {
    "i2": 1 - 2**15,
    "u2": 2**16 - 1,
    "i4": 1 - 2**31,
    "u4": 2**32 - 1,
    "i8": 2 - 2**63,
    "u8": 2**64 - 2,
    "f4": 15 * 2.0**119,
    "f8": 15 * 2.0**119,
}


@dataclass(frozen=True, eq=False)
class Packing:
    """A packing says which stored values are gaps, and how to unpack the others."""

    markers: Array  # the stored values that stand for a gap
    unsigned: bool  # whether signed integers are to be read as unsigned
    factor: float
    offset: float

    @classmethod
    def of(
        cls, attributes: Mapping[str, Any], dtype: np.dtype[Any], fill: Any, name: str
    ) -> "Packing":
        """Read the packing from an array's attributes. `fill` is what its unwritten parts hold."""
        try:
            flag = _scalar(attributes, "_Unsigned", "")
            unsigned = dtype.kind == "i" and flag in ("true", b"true", "True", b"True")
            return cls(
                _markers(attributes, dtype, fill, unsigned),
                unsigned,
                float(_scalar(attributes, "scale_factor", 1)),
                float(_scalar(attributes, "add_offset", 0)),
            )
        except (TypeError, ValueError) as error:
            raise InputError(
                f"{name} has a _FillValue, missing_value, scale_factor or add_offset that is not a "
                f"plain number ({error}). Correct or remove that attribute."
            ) from error

    @property
    def is_scaled(self) -> bool:
        return (self.factor, self.offset) != (1, 0)

    def decode(self, stored: Array, out: Array, mask: Array) -> Array:
        """Unpack `stored` into `out`, with NaN for gaps. `mask` is boolean scratch space."""
        out[...] = self._with_sign(stored)
        if self.is_scaled:
            out *= self.factor
            out += self.offset
        for marker in self.markers:  # markers are given as stored, before any unpacking
            np.copyto(out, np.nan, where=np.equal(stored, marker, out=mask))
        return out

    def decode_labels(self, stored: Array) -> Array:
        """Unpack labels, and mask their gaps instead, so that integers stay integers."""
        values = self._with_sign(stored)
        values = values.astype(np.float64) * self.factor + self.offset if self.is_scaled else values
        absent = np.isin(stored, self.markers)
        return np.ma.array(values, mask=absent) if absent.any() else values

    def _with_sign(self, stored: Array) -> Array:
        return stored.view(stored.dtype.str.replace("i", "u")) if self.unsigned else stored


@dataclass(frozen=True, kw_only=True, eq=False)
class DecodedSource(View):
    """This view unpacks the stored values, and gives NaN for those that stand for a gap."""

    packing: Packing

    @property
    def column_run(self) -> int:
        return self.stored.column_run

    def buffer_bytes(self, rows: int, columns: int | None = None) -> int:
        values = rows * (columns or self.shape[1])
        return self._own_bytes(values) + self.stored.buffer_bytes(rows, columns)

    def library_bytes(self, rows: int) -> int:
        return self.stored.library_bytes(rows)

    @contextmanager
    def open(self, upcoming: Iterable[Rectangle] | None = None) -> Iterator[Read]:
        def read(rows: slice, columns: slice, buffer: Array) -> Array:
            values = (rows.stop - rows.start) * (columns.stop - columns.start)
            raw = read_stored(rows, columns, buffer[self._own_bytes(values) :])
            block = carve(buffer, raw.shape, self.dtype, order_of(raw))
            mask = carve(buffer[block.nbytes :], raw.shape, bool, order_of(raw))
            return self.packing.decode(raw, block, mask)

        with self.stored.open(upcoming) as read_stored:
            yield read

    def _own_bytes(self, values: int) -> int:
        return aligned(values * (self.dtype.itemsize + 1))  # the block and a mask


def netcdf_fill(dtype: np.dtype[Any]) -> Any:
    """Return NetCDF's default fill value for a type, or None if none stands for a gap."""
    default = _NETCDF_FILLS.get(dtype.str[1:])
    return default and dtype.type(default)


def apply_conventions(
    source: Source, attributes: Mapping[str, Any], fill: Any = None, *, is_netcdf: bool = False
) -> Source:
    """Return `source` as its attributes say to read it. `fill` is what its unwritten parts hold.

    Values that come from NetCDF, even by way of xarray, can hold its default fill unannounced.
    """
    has_default = is_netcdf and (source.dtype.kind == "f" or "_FillValue" not in attributes)
    default = netcdf_fill(source.dtype) if has_default else fill
    packing = Packing.of(attributes, source.dtype, default, source.name)
    is_netcdf_byte = source.dtype.itemsize == 1 and is_netcdf
    if fill and not (np.isnan(fill) or fill in packing.markers or source.notes or is_netcdf_byte):
        note = (
            f"{source.name} has the fill value {fill}, which counts as data wherever the array "
            "was not written. If it marks gaps, say so in a _FillValue attribute."
        )
        source = replace(source, notes=(note,))
    if not (packing.markers.size or packing.unsigned or packing.is_scaled):
        return source
    fits_float32 = np.can_cast(source.dtype, np.float32) and not packing.is_scaled
    common = source.common_fields(dtype=np.dtype(np.float32 if fits_float32 else np.float64))
    return DecodedSource(**common, stored=source, packing=packing)


def _scalar(attributes: Mapping[str, Any], name: str, default: Any) -> Any:
    """Return an attribute as a scalar, since h5py gives NetCDF's as arrays of one element."""
    return np.asarray(attributes.get(name, default)).item()


@np.errstate(all="ignore")
def _markers(
    attributes: Mapping[str, Any], dtype: np.dtype[Any], fill: Any, unsigned: bool
) -> Array:
    """Return the stored values that stand for a gap, other than NaN, which needs no decoding."""
    markers = [fill] if fill is not None and fill == netcdf_fill(dtype) else []
    for name in ("_FillValue", "missing_value"):
        for value in np.ravel(attributes.get(name, [])):
            number = float(value) if value.dtype.kind in "SU" else value
            if unsigned and 2 ** (8 * dtype.itemsize - 1) <= number < 2 ** (8 * dtype.itemsize):
                number = int(number) - 2 ** (8 * dtype.itemsize)  # it was given unsigned
            if not np.isnan(number):
                # A marker of 1e20 written as float64 must match float32 data rounded from it.
                # Integers are compared by value, so a marker out of their range matches none.
                markers.append(dtype.type(number) if dtype.kind == "f" else number)
    return np.unique(markers)
