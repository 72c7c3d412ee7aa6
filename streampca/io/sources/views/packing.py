"""A packing is what CF's attributes say of stored numbers: which are gaps, and how to unpack."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from streampca import wording
from streampca.core.arrays import Array
from streampca.errors import InputError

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


@dataclass(frozen=True, eq=False)
class Packing:
    """A packing says which stored values are gaps, and how to unpack the others."""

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
        """Read all but the valid range from an array's attributes.

        `fill` is what the array's unwritten parts hold.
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
        """Add the valid range, or raise `ValueError` with a clause on why it cannot be used."""
        if "valid_range" in attributes:
            ends = list(np.ravel(attributes["valid_range"]))
        else:
            ends = [np.ravel(attributes.get(key, [None]))[0] for key in RANGE_ATTRIBUTES[1:]]
        kinds = {np.asarray(end).dtype.kind for end in ends if end is not None}
        if len(ends) != 2 or not kinds <= set("iuf"):
            raise ValueError("it is not a pair of numbers")
        if "f" in kinds and dtype.kind != "f" and self.is_scaled:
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

    def marking(self, numbers: Sequence[float], dtype: np.dtype[Any]) -> "Packing":
        """Add markers that the user gave. A float64 may hold one that was rounded to float32."""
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
    def gaps_text(self) -> str:
        """This lists the stored values that are gaps, for a message."""
        ends = {"under": self.low, "over": self.high}
        beyond = [f"{word} {end:g}" for word, end in ends.items() if end is not None]
        kinds = [*(f"{marker:g}" for marker in self.markers), *beyond]
        reason = ", by its valid range" if beyond else ""
        return wording.either(kinds) + reason if kinds else ""

    def decode(self, stored: Array, out: Array, mask: Array) -> Array:
        """Unpack `stored` into `out`, with NaN for gaps. `mask` is boolean scratch space."""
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
        """Unpack labels, and mask their gaps instead, so that integers stay integers."""
        values = self.with_sign(stored)
        values = values.astype(np.float64) * self.factor + self.offset if self.is_scaled else values
        absent = np.isin(stored, self.markers)
        return np.ma.array(values, mask=absent) if absent.any() else values

    def with_sign(self, stored: Array) -> Array:
        other = stored.dtype.str.translate(str.maketrans("iu", "ui"))
        return stored.view(other) if self.flips_sign else stored


def netcdf_fill(dtype: np.dtype[Any]) -> Any:
    """Return NetCDF's default fill value for a type, or None if none stands for a gap."""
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
