"""These views unpack stored values, and give NaN for those that stand for a gap."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streampca.core.arrays import Array, Block, carve, order_of, with_values
from streampca.errors import InputError
from streampca.io.sources.source import Read, Rectangle, Source, View, aligned
from streampca.io.sources.views.packing import RANGE_ATTRIBUTES, Packing, netcdf_fill


@dataclass(frozen=True, kw_only=True, eq=False)
class DecodedSource(View):
    """This view decodes a dense source."""

    packing: Packing

    @property
    def column_run(self) -> int:
        return self.stored.column_run

    def needing(self, columns: Array) -> Source:
        return replace(self, stored=self.stored.needing(columns))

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


@dataclass(frozen=True, kw_only=True, eq=False)
class SparseDecoded(View):
    """This view decodes a copy of the values that a sparse source stores."""

    packing: Packing

    def most_values(self, rows: int) -> int:
        return self.stored.most_values(rows)

    def library_bytes(self, rows: int) -> int:
        return 9 * self.most_values(rows) + self.stored.library_bytes(rows)

    @contextmanager
    def open(self, upcoming: Iterable[Rectangle] | None = None) -> Iterator[Read]:
        def read(rows: slice, columns: slice, buffer: Array) -> Block:
            block = read_stored(rows, columns, buffer)
            out, mask = np.empty_like(block.data), np.empty_like(block.data, bool)
            return with_values(block, self.packing.decode(block.data, out, mask))

        with self.stored.open(upcoming) as read_stored:
            yield read


def apply_conventions(
    source: Source, attributes: Mapping[str, Any], fill: Any = None, *, is_netcdf: bool = False
) -> Source:
    """Return `source` as its attributes say to read it. `fill` is what its unwritten parts hold.

    Values that come from NetCDF, even by way of xarray, can hold its default fill unannounced.
    """
    has_default = is_netcdf and (source.dtype.kind == "f" or "_FillValue" not in attributes)
    default = netcdf_fill(source.dtype) if has_default else fill
    packing, notes = Packing.of(attributes, source.dtype, default, source.name), source.notes
    is_netcdf_byte = source.dtype.itemsize == 1 and is_netcdf
    if fill and not (np.isnan(fill) or fill in packing.markers or notes or is_netcdf_byte):
        notes = (_fill_note(source.name, fill),)
    if any(key in attributes for key in RANGE_ATTRIBUTES):
        try:
            packing = packing.within_range(attributes, source.dtype)
        except ValueError as cause:
            notes = (*notes, unused_range_note(source.name, cause))
    revised = (
        source.revised or packing.has_range or (packing.flips_sign and source.dtype.kind == "u")
    )
    return _decoded(replace(source, notes=notes, revised=revised), packing)


def _fill_note(name: str, fill: Any) -> str:
    spelt = str(fill).removesuffix(".0")
    return (
        f"{name} has the fill value {spelt}, which counts as data wherever the array was not "
        f"written. If it marks gaps, give --na-values={spelt}."
    )


def unused_range_note(name: str, cause: object) -> str:
    return (
        f"The valid range of {name} is not applied, since {cause}. If some values mark gaps, give "
        "those to --na-values."
    )


def with_gap_values(source: Source, numbers: Sequence[float]) -> Source:
    """Return a source in which these stored values are gaps too, as `--na-values` asks."""
    if isinstance(source, View) and not isinstance(source, DecodedSource):
        inner = with_gap_values(source.stored, numbers)
        return replace(source, stored=inner, dtype=inner.dtype, gaps=inner.gaps, revised=True)
    if source.is_sparse and 0 in numbers:
        raise InputError(
            f"{source.name} is sparse, so its zeros cannot be gaps. Take 0 out of --na-values."
        )
    stored, packing = source, Packing()
    if isinstance(source, DecodedSource):
        stored, packing = replace(source.stored, notes=source.notes), source.packing
    heeded = {_fill_note(stored.name, number) for number in numbers}
    notes = tuple(note for note in stored.notes if note not in heeded)
    dtype = np.dtype(np.float64) if stored.is_sparse else stored.dtype
    return _decoded(replace(stored, notes=notes, revised=True), packing.marking(numbers, dtype))


def _decoded(source: Source, packing: Packing) -> Source:
    if not packing.changes_values:
        return source
    fits_float32 = np.can_cast(source.dtype, np.float32) and not packing.is_scaled
    dtype = np.dtype(np.float32 if fits_float32 else np.float64)
    view = SparseDecoded if source.is_sparse else DecodedSource
    common = source.common_fields(dtype=dtype, gaps=packing.gaps_text)
    return view(**common, stored=source, packing=packing)
