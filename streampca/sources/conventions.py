"""Attributes that change what stored numbers mean: CF's fill values and packing."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from streampca.core.arrays import Array, carve, order_of
from streampca.errors import InputError
from streampca.sources.source import Read, Source

# NetCDF fills what is never written with these, and means a gap by them without any attribute.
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


@dataclass(frozen=True, kw_only=True, eq=False)
class DecodedSource(Source):
    """A view of `stored` with NaN for its gap markers, and packed values unpacked."""

    stored: Source
    markers: Array
    unsigned: bool
    factor: float
    offset: float

    def band_rows(self, tile_rows: int) -> int:
        return self.stored.band_rows(tile_rows)

    def buffer_bytes(self, rows: int) -> int:
        return super().buffer_bytes(rows) + 64 + self.stored.buffer_bytes(rows)

    def library_bytes(self, rows: int) -> int:
        return rows * self.shape[1] + self.stored.library_bytes(rows)  # the mask

    def portable(self, start: int, stop: int) -> Source:
        return replace(self, stored=self.stored.portable(start, stop))

    def portable_bytes(self, rows: int) -> int:
        return self.stored.portable_bytes(rows)

    @contextmanager
    def open(self, upcoming: Iterable[slice] | None = None) -> Iterator[Read]:
        def read(rows: slice, columns: slice, buffer: Array) -> Array:
            n_bytes = (
                (rows.stop - rows.start) * (columns.stop - columns.start) * self.dtype.itemsize
            )
            raw = read_stored(rows, columns, buffer[n_bytes + -n_bytes % 64 :])
            block = carve(buffer, raw.shape, self.dtype, order_of(raw))
            block[...] = raw.view(raw.dtype.str.replace("i", "u")) if self.unsigned else raw
            if (self.factor, self.offset) != (1, 0):
                block *= self.factor
                block += self.offset
            for marker in self.markers:  # markers are given as stored, before any unpacking
                np.copyto(block, np.nan, where=raw == marker)
            return block

        with self.stored.open(upcoming) as read_stored:
            yield read


def apply_conventions(source: Source, attributes: Mapping[str, Any], fill: Any = None) -> Source:
    """`source` as its attributes say to read it. `fill` is what its unwritten parts hold."""
    try:
        markers = _markers(attributes, source.dtype, fill)
        flag = _scalar(attributes, "_Unsigned", "")
        factor = float(_scalar(attributes, "scale_factor", 1))
        offset = float(_scalar(attributes, "add_offset", 0))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{source.name} has a _FillValue, missing_value, scale_factor or add_offset that is "
            f"not a plain number ({error}). Correct or remove that attribute."
        ) from error

    notes = list(source.notes)
    if fill and not np.isnan(fill) and fill not in markers and not notes:
        notes.append(
            f"{source.name} has the fill value {fill}, which counts as data wherever the array "
            "was not written. If it marks gaps, say so in a _FillValue attribute."
        )
    if "MATLAB_class" in attributes:
        notes.append(f"{source.name} is read as stored, so its rows are MATLAB's columns.")
    source = replace(source, notes=tuple(notes))

    unsigned = source.dtype.kind == "i" and flag in ("true", b"true", "True", b"True")
    packed = (factor, offset) != (1, 0)
    if not (markers.size or unsigned or packed):
        return source

    fits_float32 = np.can_cast(source.dtype, np.float32) and not packed
    common = {field.name: getattr(source, field.name) for field in fields(Source)}
    common["dtype"] = np.dtype(np.float32 if fits_float32 else np.float64)
    return DecodedSource(
        **common, stored=source, markers=markers, unsigned=unsigned, factor=factor, offset=offset
    )


def _scalar(attributes: Mapping[str, Any], name: str, default: Any) -> Any:
    """h5py gives NetCDF's scalar attributes as arrays of one element."""
    return np.asarray(attributes.get(name, default)).item()


@np.errstate(all="ignore")
def _markers(attributes: Mapping[str, Any], dtype: np.dtype[Any], fill: Any) -> Array:
    """The stored values that stand for a gap. NaN needs no marking."""
    markers = []
    if (
        fill is not None
        and (default := _NETCDF_FILLS.get(dtype.str[1:]))
        and fill == dtype.type(default)
    ):
        markers.append(dtype.type(default))
    for name in ("_FillValue", "missing_value"):
        for value in np.ravel(attributes.get(name, [])):
            number = float(value) if value.dtype.kind in "SU" else value
            if not np.isnan(number):
                # A marker of 1e20 written as float64 must match float32 data rounded from it.
                # Integers are compared by value, so a marker out of their range matches none.
                markers.append(dtype.type(number) if dtype.kind == "f" else number)
    return np.unique(markers)
