"""Views that decode a source's values or select its columns as they are read.

Decoding follows the CF conventions: fill values and values outside the valid range become NaN, and
packed integers are scaled and offset. The views of rows are in `row_views`.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from streampca import wording
from streampca.core.arrays import ABSENT, Array, Block, carve, order_of, take_columns, with_values
from streampca.errors import InputError
from streampca.findings import Finding, finding
from streampca.io.sources.row_views import SomeRows
from streampca.io.sources.source import (
    Read,
    Rectangle,
    Source,
    View,
    aligned,
    shape_of,
    split_rows,
    with_harmless_fill,
)

RANGE_ATTRIBUTES = ("valid_range", "valid_min", "valid_max")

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

_VALUES_AT_ONCE = 1 << 21  # of the stored columns, which may be far more than those taken


@dataclass(frozen=True, eq=False)
class Packing:
    """CF encoding of an array: which stored values are missing, and how to unpack the rest."""

    markers: Array = field(default_factory=lambda: np.zeros(0))  # as stored
    flips_sign: bool = False  # whether signed integers stand for unsigned ones, or the reverse
    factor: float = 1
    offset: float = 0
    low: Any = None  # values beyond these are gaps too, before unpacking
    high: Any = None

    @classmethod
    def of(
        cls, attributes: Mapping[str, Any], dtype: np.dtype[Any], fill: Any, name: str
    ) -> "Packing":
        """Read the encoding from an array's attributes, except for the valid range.

        `fill` is the value of the array's unwritten parts, and `name` names the array in errors.
        """
        try:
            flag = _scalar(attributes, "_Unsigned", "")
            flag = (flag.decode() if isinstance(flag, bytes) else str(flag)).lower()
            flips = (dtype.kind, flag) in (("i", "true"), ("u", "false"))
            markers = [fill] if fill is not None and fill == netcdf_fill(dtype) else []
            for key in ("_FillValue", "missing_value"):
                values = np.ravel(attributes.get(key, []))
                numbers = [float(each) if each.dtype.kind in "SU" else each for each in values]
                markers += _in_type(numbers, dtype, wrapping=flips)
            factor, offset = (
                _scalar(attributes, "scale_factor", 1),
                _scalar(attributes, "add_offset", 0),
            )
            return cls(np.unique(markers), flips, float(factor), float(offset))
        except (TypeError, ValueError) as error:
            raise InputError(
                f"{name} has a _FillValue, missing_value, scale_factor or add_offset that is not a "
                f"plain number ({error}). Correct or remove that attribute."
            ) from error

    def within_range(self, attributes: Mapping[str, Any], dtype: np.dtype[Any]) -> "Packing":
        """Add the valid range, or raise `ValueError` with the reason that it cannot be used."""
        if is_empty_range(attributes):
            return self
        ends = _range_ends(attributes)
        kinds = {np.asarray(end).dtype.kind for end in ends if end is not None}
        if len(ends) != 2 or not kinds <= set("iuf"):
            raise ValueError("it is not a pair of numbers")
        if "f" in kinds and dtype.kind != "f" and self.is_scaled:
            if self._is_all_within(ends, attributes.get("actual_range", ()), dtype):
                return self
            raise ValueError("it lacks the packed values' type, and may be meant for unpacked ones")
        own = self.with_sign(np.empty(0, dtype)).dtype
        low, high = (
            next(iter(_in_type([] if end is None else [end], own, self.flips_sign)), None)
            for end in ends
        )
        if low is not None and high is not None and low >= high:
            raise ValueError("it is empty")
        if own.kind in "iu":  # an end that the type cannot pass would only cost a copy
            low = None if low is None or low <= np.iinfo(own).min else low
            high = None if high is None or high >= np.iinfo(own).max else high
        return replace(self, low=low, high=high)

    def _is_all_within(self, ends: Sequence[Any], actual: Any, dtype: np.dtype[Any]) -> bool:
        """Tell whether a range of floats is for the unpacked values, and leaves out none of them.

        It must hold all that the packing can give, or else the array's `actual_range`. Without an
        offset, a range for the packed values might do so by chance.
        """
        if dtype.kind not in "iu":
            return False
        limits = np.iinfo(self.with_sign(np.empty(0, dtype)).dtype)
        packed, actual = np.array([limits.min, limits.max], "f8"), np.ravel(actual)
        low, high = (
            -np.inf if ends[0] is None else ends[0],
            np.inf if ends[1] is None else ends[1],
        )

        def holds(span: Array) -> bool:
            return (
                span.dtype.kind == "f" and span.size == 2 and low <= min(span) <= max(span) <= high
            )

        is_unpacked = bool(self.offset) or holds(packed)
        return is_unpacked and (holds(packed * self.factor + self.offset) or holds(actual))

    def marking(self, numbers: Sequence[float], dtype: np.dtype[Any]) -> "Packing":
        """Add the user's missing-value markers.

        Float64 data may hold a marker that was once rounded to float32, so that is added too.
        """
        more = _in_type(numbers, dtype, self.flips_sign)
        more += _in_type(more, np.dtype("f4")) if dtype.kind == "f" else []
        finite = [each for each in more if np.isfinite(each) or each in numbers]
        return replace(self, markers=np.unique([*self.markers, *finite]))

    @property
    def is_scaled(self) -> bool:
        return (self.factor, self.offset) != (1, 0)

    @property
    def has_range(self) -> bool:
        return not (self.low is None and self.high is None)

    @property
    def changes_values(self) -> bool:
        return bool(self.markers.size or self.flips_sign or self.is_scaled or self.has_range)

    @property
    def missing_text(self) -> str:
        """Description of the stored values that count as missing, for messages."""
        ends = {"under": self.low, "over": self.high}
        beyond = [f"{word} {end:g}" for word, end in ends.items() if end is not None]
        kinds = [*(f"{marker:g}" for marker in self.markers), *beyond]
        reason = ", by its valid range" if beyond else ""
        return wording.either(kinds) + reason if kinds else ""

    def decode(self, stored: Array, out: Array, mask: Array) -> Array:
        """Unpack `stored` into `out`, with NaN where missing. `mask` is boolean scratch."""
        out[...] = signed = self.with_sign(stored)
        if self.is_scaled:
            out *= self.factor
            out += self.offset
        for marker in self.markers:
            np.copyto(out, np.nan, where=np.equal(stored, marker, out=mask))
        for is_beyond, end in ((np.less, self.low), (np.greater, self.high)):
            if end is not None:
                np.copyto(out, np.nan, where=is_beyond(signed, end, out=mask))
        return out

    def decode_labels(self, stored: Array) -> Array:
        """Unpack labels. Missing ones are masked, so that integers stay integers."""
        values = self.with_sign(stored)
        values = values.astype(np.float64) * self.factor + self.offset if self.is_scaled else values
        absent = np.isin(stored, self.markers)
        return np.ma.array(values, mask=absent) if absent.any() else values

    def with_sign(self, stored: Array) -> Array:
        """View stored integers with the signedness that `_Unsigned` declares."""
        other = stored.dtype.str.translate(str.maketrans("iu", "ui"))
        return stored.view(other) if self.flips_sign else stored


def _range_ends(attributes: Mapping[str, Any]) -> list[Any]:
    if "valid_range" in attributes:
        return list(np.ravel(attributes["valid_range"]))
    return [np.ravel(attributes.get(key, [None]))[0] for key in RANGE_ATTRIBUTES[1:]]


def is_empty_range(attributes: Mapping[str, Any]) -> bool:
    """Tell whether a valid range was left unset, as from 1e20 to -1e20, and so says nothing.

    Integers from 0 to -1 may be unsigned ones instead, and other ends may have been swapped.
    """
    ends = _range_ends(attributes)
    if len(ends) != 2 or any(np.asarray(end).dtype.kind not in "iuf" for end in ends):
        return False
    low, high = map(float, ends)
    return low == high or low == -high > 0


def netcdf_fill(dtype: np.dtype[Any]) -> Any:
    """Return NetCDF's default fill value for a type, or None if it does not mean missing."""
    default = _NETCDF_FILLS.get(dtype.str[1:])
    return default and dtype.type(default)


def _scalar(attributes: Mapping[str, Any], name: str, default: Any) -> Any:
    """Return an attribute as a scalar, since h5py gives NetCDF's as arrays of one element."""
    return np.asarray(attributes.get(name, default)).item()


@np.errstate(all="ignore")
def _in_type(numbers: Iterable[Any], dtype: np.dtype[Any], wrapping: bool = False) -> list[Any]:
    """Return numbers as values of `dtype` compare with them, without NaN, which needs no decoding.

    A marker of 1e20 written as float64 must match float32 data rounded from it. Integers are
    compared by value, but with `wrapping` they may have been given with the other sign.
    """
    known = [number for number in numbers if not np.isnan(number)]
    if dtype.kind == "f":
        return [dtype.type(number) for number in known]
    if not wrapping:
        return known
    span, least = 2 ** (8 * dtype.itemsize), np.iinfo(dtype).min
    return [(int(n) - least) % span + least if -span // 2 <= n < span else n for n in known]


@dataclass(frozen=True, kw_only=True, eq=False)
class DenseDecoded(View):
    """View that applies a `Packing` to a dense source."""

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
    """View that applies a `Packing` to a copy of a sparse source's stored values."""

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
    """Return `source` decoded as its CF attributes say.

    `fill` is the value of the array's unwritten parts. Values that come from NetCDF, even by way of
    xarray, can hold its default fill value without declaring it.
    """
    has_default = is_netcdf and (source.dtype.kind == "f" or "_FillValue" not in attributes)
    default = netcdf_fill(source.dtype) if has_default else fill
    packing, notes = Packing.of(attributes, source.dtype, default, source.name), source.notes
    is_netcdf_byte = source.dtype.itemsize == 1 and is_netcdf
    is_settled = notes or is_netcdf_byte or source.dtype.kind == "b"
    if fill and not (np.isnan(fill) or fill in packing.markers or is_settled):
        spelt = str(fill).removesuffix(".0")
        notes = (finding("gap-markers.fill", input=source.name, fill=spelt),)
    if any(key in attributes for key in RANGE_ATTRIBUTES):
        try:
            packing = packing.within_range(attributes, source.dtype)
        except ValueError as cause:
            notes = (*notes, unused_range_note(source.name, cause))
    was_misread = packing.has_range or (packing.flips_sign and source.dtype.kind == "u")
    revised = max(source.revised, int(was_misread))
    notes = with_harmless_fill(notes, packing.markers)
    return _decoded(replace(source, notes=notes, revised=revised), packing)


def unused_range_note(name: str, cause: object) -> Finding:
    """Return the doubt about an array's valid range, which cannot be applied because of `cause`."""
    return finding("valid-range.unusable", input=name, cause=str(cause))


def with_gap_values(source: Source, numbers: Sequence[float], revised: int = 1) -> Source:
    """Return a source in which the stored values `numbers` are missing too.

    `revised` is the `READING_REVISION` from which they have been so.
    """
    revised = max(revised, source.revised)
    if isinstance(source, View) and not isinstance(source, DenseDecoded | Widened):
        inner = with_gap_values(source.stored, numbers, revised)
        dtype = source.dtype if isinstance(source, Gained) else inner.dtype
        settled = {"gaps": inner.gaps, "notes": inner.notes, "revised": revised}
        return replace(source, stored=inner, dtype=dtype, **settled)  # type: ignore[arg-type]
    if source.is_sparse and 0 in numbers:
        raise InputError(
            f"{source.name} is sparse, so its zeros cannot be gaps. Take 0 out of --na-values."
        )
    stored, packing = source, Packing()
    if isinstance(source, DenseDecoded):
        stored, packing = replace(source.stored, notes=source.notes), source.packing
    fills = (note for note in stored.notes if note.key == "gap-markers.fill")
    marked = {note for note in fills if float(note.details["fill"]) in map(float, numbers)}
    notes = with_harmless_fill((note for note in stored.notes if note not in marked), numbers)
    dtype = np.dtype(np.float64) if stored.is_sparse else stored.dtype
    return _decoded(replace(stored, notes=notes, revised=revised), packing.marking(numbers, dtype))


def _decoded(source: Source, packing: Packing) -> Source:
    """Wrap `source` in the view that applies `packing`, unless that changes no value."""
    if not packing.changes_values:
        return source
    fits_float32 = np.can_cast(source.dtype, np.float32) and not packing.is_scaled
    dtype = np.dtype(np.float32 if fits_float32 else np.float64)
    view = SparseDecoded if source.is_sparse else DenseDecoded
    common = source.common_fields(dtype=dtype, gaps=packing.missing_text)
    return view(**common, stored=source, packing=packing)


@dataclass(frozen=True, kw_only=True, eq=False)
class Gained(View):
    """Float64 view of a dense source, times a gain for each channel and plus an offset.

    The channels take turns along the columns, or else `by_row`, for `run` positions each.
    """

    gains: Array
    offset: float | Array  # or one for each column
    run: int
    by_row: bool

    @property
    def column_run(self) -> int:
        return self.stored.column_run

    def needing(self, columns: Array) -> Source:
        return replace(self, stored=self.stored.needing(columns))

    def buffer_bytes(self, rows: int, columns: int | None = None) -> int:
        own = aligned(8 * rows * (columns or self.shape[1]))
        return own + self.stored.buffer_bytes(rows, columns)

    def library_bytes(self, rows: int) -> int:
        return 24 * (rows if self.by_row else self.shape[1]) + self.stored.library_bytes(rows)

    @contextmanager
    def open(self, upcoming: Iterable[Rectangle] | None = None) -> Iterator[Read]:
        def read(rows: slice, columns: slice, buffer: Array) -> Array:
            shape, along = shape_of(rows, columns), rows if self.by_row else columns
            raw = read_stored(rows, columns, buffer[aligned(8 * shape[0] * shape[1]) :])
            gains = self.gains[np.arange(along.start, along.stop) // self.run % len(self.gains)]
            block = carve(buffer, shape, self.dtype, order_of(raw))
            np.multiply(raw, gains[:, None] if self.by_row else gains, out=block)
            block += self.offset[columns] if isinstance(self.offset, np.ndarray) else self.offset
            return block

        with self.stored.open(upcoming) as read_stored:
            yield read


def other_alleles(source: Source, columns: Array) -> Source:
    """Return a source of allele counts that has 2 − x where the mask `columns` is true."""
    common = source.common_fields(dtype=np.dtype(np.float64))
    gains, offset = np.where(columns, -1.0, 1.0), 2.0 * columns
    return Gained(**common, stored=source, gains=gains, offset=offset, run=1, by_row=False)


@dataclass(frozen=True, kw_only=True, eq=False)
class Widened(View):
    """Float32 view of bfloat16 values, which the stored source reads as uint16."""

    def buffer_bytes(self, rows: int, columns: int | None = None) -> int:
        own = aligned(4 * rows * (columns or self.shape[1]))
        return own + self.stored.buffer_bytes(rows, columns)

    def library_bytes(self, rows: int) -> int:
        return self.stored.library_bytes(rows)

    @contextmanager
    def open(self, upcoming: Iterable[Rectangle] | None = None) -> Iterator[Read]:
        def read(rows: slice, columns: slice, buffer: Array) -> Array:
            shape = shape_of(rows, columns)
            halves = read_stored(rows, columns, buffer[aligned(4 * shape[0] * shape[1]) :])
            return widen(halves, carve(buffer, shape, np.float32, order_of(halves)))

        with self.stored.open(upcoming) as read_stored:
            yield read


def widen(halves: Array, out: Array) -> Array:
    """Convert bfloat16, given as uint16, into `out`. Each is the upper half of a float32."""
    np.left_shift(halves, 16, out=out.view(np.uint32), dtype=np.uint32)
    return out


@dataclass(frozen=True, kw_only=True, eq=False)
class _Selected(View):
    """View of some columns of a source, in any order, with zeros for those that it lacks."""

    take: Array  # the index in `stored` of each column, or `ABSENT`


@dataclass(frozen=True, kw_only=True, eq=False)
class DenseSelected(_Selected):
    """Column selection that reads a dense source a few rows at a time, and copies from those."""

    @property
    def column_run(self) -> int:
        return self.stored.column_run if (np.diff(self.take) > 0).all() else self.shape[1]

    def buffer_bytes(self, rows: int, columns: int | None = None) -> int:
        span = self._span(self.all_columns)
        stored = self.stored.buffer_bytes(min(rows, self._step), span.stop - span.start)
        return aligned(super(View, self).buffer_bytes(rows, columns)) + stored

    def library_bytes(self, rows: int) -> int:
        taken = min(rows, self._step) * self.shape[1] * self.stored.dtype.itemsize
        return taken + self.stored.library_bytes(min(rows, self._step))

    @contextmanager
    def open(self, upcoming: Iterable[Rectangle] | None = None) -> Iterator[Read]:
        def read(rows: slice, columns: slice, buffer: Array) -> Array:
            block, take = carve(buffer, shape_of(rows, columns), self.dtype), self.take[columns]
            span = self._span(columns)
            positions = np.where(take == ABSENT, ABSENT, take - span.start)
            for step in self._steps(rows):
                stored = read_stored(step, span, buffer[aligned(block.nbytes) :])
                in_block = slice(step.start - rows.start, step.stop - rows.start)
                block[in_block] = take_columns(stored, positions)
            return block

        spans = [(rows, self._span(columns)) for rows, columns in upcoming or ()]
        ahead = [(step, span) for rows, span in spans for step in self._steps(rows)]
        with self.stored.open(ahead or None) as read_stored:
            yield read

    def _span(self, columns: slice) -> slice:
        """Return the shortest range of stored columns that holds these selected ones."""
        present = (take := self.take[columns])[take != ABSENT]
        return slice(int(present.min()), int(present.max()) + 1) if present.size else slice(0, 1)

    @cached_property
    def _step(self) -> int:
        """Number of rows to read from the stored source at a time."""
        span = self._span(self.all_columns)
        return self.stored.band_rows(max(_VALUES_AT_ONCE // (span.stop - span.start), 1))

    def _steps(self, rows: slice) -> Iterator[slice]:
        return split_rows(rows.start, rows.stop, self._step)


@dataclass(frozen=True, kw_only=True, eq=False)
class SparseSelected(_Selected):
    """Column selection that reads whole sparse rows, and copies at 12 bytes a value."""

    def most_values(self, rows: int) -> int:
        return min(self.stored.most_values(rows), rows * self.shape[1])

    def library_bytes(self, rows: int) -> int:
        return 12 * self.most_values(rows) + self.stored.library_bytes(rows)

    @contextmanager
    def open(self, upcoming: Iterable[Rectangle] | None = None) -> Iterator[Read]:
        whole = self.stored.all_columns

        def read(rows: slice, columns: slice, buffer: Array) -> Block:
            return take_columns(read_stored(rows, whole, buffer), self.take[columns])

        with self.stored.open(upcoming and [(rows, whole) for rows, _ in upcoming]) as read_stored:
            yield read


def selected(source: Source, take: Array) -> Source:
    """Return a source of the columns `take`, in which `ABSENT` stands for a column of zeros."""
    if isinstance(source, SomeRows):  # so that only these columns are read, and copied
        shape = source.shape[0], len(take)
        return replace(source, shape=shape, stored=selected(source.stored, take))
    if isinstance(source, _Selected):
        take = np.where(take == ABSENT, ABSENT, source.take[take])
        source = source.stored
    if np.array_equal(take, np.arange(source.shape[1])):
        return source
    view = SparseSelected if source.is_sparse else DenseSelected
    common = source.common_fields(shape=(source.shape[0], len(take)))
    needed = np.zeros(source.shape[1], bool)
    needed[take[take != ABSENT]] = True
    return view(**common, stored=source.needing(needed), take=take)
