"""Attributes that change what stored numbers mean: CF's fill values and packing."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from streampca.core.arrays import Array, carve, order_of
from streampca.sources.source import Read, Source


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

    @contextmanager
    def open(self) -> Iterator[Read]:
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

        with self.stored.open() as read_stored:
            yield read


def apply_conventions(source: Source, attributes: Mapping[str, Any]) -> Source:
    """`source` as its attributes say to read it."""
    if "MATLAB_class" in attributes:
        note = f"{source.name} is read as stored, so its rows are MATLAB's columns."
        source = replace(source, notes=(*source.notes, note))

    markers = _markers(attributes, source.dtype)
    flag = _first(attributes, "_Unsigned", "")
    unsigned = source.dtype.kind == "i" and flag in ("true", b"true", "True", b"True")
    factor = float(_first(attributes, "scale_factor", 1))
    offset = float(_first(attributes, "add_offset", 0))
    packed = (factor, offset) != (1, 0)
    if not (markers.size or unsigned or packed):
        return source

    fits_float32 = np.can_cast(source.dtype, np.float32) and not packed
    common = {field.name: getattr(source, field.name) for field in fields(Source)}
    common["dtype"] = np.dtype(np.float32 if fits_float32 else np.float64)
    return DecodedSource(
        **common, stored=source, markers=markers, unsigned=unsigned, factor=factor, offset=offset
    )


def _first(attributes: Mapping[str, Any], name: str, default: Any) -> Any:
    """h5py gives NetCDF's scalar attributes as arrays of one element."""
    return np.ravel(attributes.get(name, default))[0].item()


@np.errstate(all="ignore")
def _markers(attributes: Mapping[str, Any], dtype: np.dtype[Any]) -> Array:
    """The stored values that stand for a gap. NaN needs no marking."""
    markers = []
    for name in ("_FillValue", "missing_value"):
        for value in np.ravel(attributes.get(name, [])):
            number = float(value) if value.dtype.kind in "SU" else value
            if not np.isnan(number):
                # A marker of 1e20 written as float64 must match float32 data rounded from it.
                # Integers are compared by value, so a marker out of their range matches none.
                markers.append(dtype.type(number) if dtype.kind == "f" else number)
    return np.unique(markers)
