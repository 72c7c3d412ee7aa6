"""This module converts CF times.

In any calendar they are held as `datetime64`, which counts from that calendar's 1970.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import cftime
import numpy as np

from streampca.core.arrays import Array

GREGORIAN = "proleptic_gregorian"

_SYNONYMS = {
    "standard": GREGORIAN,
    "gregorian": GREGORIAN,
    "365_day": "noleap",
    "366_day": "all_leap",
}
_MICROSECONDS = "microseconds since 1970-01-01"
_UNITS = {
    "D": "days",
    "h": "hours",
    "m": "minutes",
    "s": "seconds",
    "ms": "milliseconds",
    "us": "microseconds",
    "ns": "nanoseconds",
}
_SINCE = re.compile(
    r"\s*(\w+)\s+since\s+(?:(\d{4})(\d\d)(\d\d)(?!\d|-)|([+-]?\d+)(?:-(\d\d?)(?:-(\d\d?))?)?)"
    r"(?:[T\s]+(\d\d?)(?::?(\d\d?)(?::?(\d\d?)(\.\d*)?)?)?)?"
    r"\s*(?:Z|UTC|GMT)?\s*(?:([+-]?)(\d\d?)(?::?(\d\d))?)?\s*",
    re.IGNORECASE,
)

_SEASONS = ("DJF", "MAM", "JJA", "SON")
PARTS = ("year", "season", "month", "day", "dayofyear", "hour")  # as xarray names them


def part_of(date: Any, part: str) -> str:
    """Return one of the `PARTS` of a cftime date, as text."""
    if part == "season":
        return _SEASONS[date.month % 12 // 3]
    return str(date.dayofyr if part == "dayofyear" else getattr(date, part))


def same_calendar(one: str, other: str) -> bool:
    """Tell whether a count since 1970 means the same moment in both calendars."""
    return _SYNONYMS.get(one, one) == _SYNONYMS.get(other, other)


@dataclass(frozen=True)
class Clock:
    """A clock turns a file's numbers into times. `epoch` and `step` are in ticks of `dtype`."""

    dtype: np.dtype[Any]
    epoch: int
    step: int

    @classmethod
    def of(cls, units: str, calendar: str) -> "Clock | None":
        """Parse CF `units`, or return None if they name no moment, as months seldom do."""
        return cls.by_cftime(_in_full(units), calendar)

    @classmethod
    def by_cftime(cls, units: str, calendar: str) -> "Clock | None":
        """Parse `units` as cftime does, which passes over whatever it does not expect."""
        nano = units.startswith("nanosecond")  # xarray writes these, and cftime knows none
        try:
            start, then = cftime.num2date([0, 1], units.replace("nano", "micro"), calendar)
            epoch = int(cftime.date2num(start, _MICROSECONDS, calendar))
        except (ValueError, OverflowError, TypeError):
            return None
        if nano:
            # cftime drops the digits of the epoch that lie below a microsecond.
            digits = units.partition(".")[2][:9]
            nanoseconds = int(digits[6:].ljust(3, "0")) if digits.isdecimal() else 0
            return cls(np.dtype("M8[ns]"), epoch * 1000 + nanoseconds, 1)
        return cls(np.dtype("M8[us]"), epoch, (then - start) // timedelta(microseconds=1))

    def decode(self, numbers: Array) -> Array:
        """Convert `numbers` to times, with NaT for any that is masked or not finite."""
        absent = np.ma.getmaskarray(numbers) | ~np.isfinite(np.ma.getdata(numbers))
        absent |= np.ma.getdata(numbers) == np.iinfo(np.int64).min  # how xarray stores NaT
        absent |= np.abs(np.ma.getdata(numbers).astype("f8") * self.step + self.epoch) >= 2.0**63
        known = np.where(absent, 0, np.ma.getdata(numbers))
        ticks = known.astype(np.int64) * self.step + self.epoch
        if known.dtype.kind == "f":
            ticks += np.rint((known - np.trunc(known)).astype("f8") * self.step).astype(np.int64)
        return np.where(absent, np.array("NaT", self.dtype), ticks.astype(self.dtype))


def not_understood(units: str) -> str:
    """Return the end of a time's `units` that is neither part of a date, a time nor a zone."""
    return units[found.end() :] if (found := _SINCE.match(units)) else ""


def _in_full(units: str) -> str:
    """Spell out the moment in `units`, of which cftime would drop a lone hour or a short zone."""
    if not (found := _SINCE.match(units)):
        return units
    unit, *dates, hour, minute, second, fraction, sign, hours, minutes = found.groups()
    date = "-".join(part or "1" for part in (dates[:3] if dates[0] else dates[3:]))
    time = ":".join((part or "0").zfill(2) for part in (hour, minute, second))
    zone = f"{sign or '+'}{hours.zfill(2)}:{minutes or '00'}" if hours else ""
    return f"{unit} since {date} {time}{(fraction or '').rstrip('.')}{zone}"


def coarsest_unit(blocks: Iterable[Array]) -> tuple[np.dtype[Any], str]:
    """Return the coarsest type that holds all of these times exactly, and its CF `units`."""
    codes = list(_UNITS)
    for block in blocks:
        known = np.ma.compressed(block)
        known = known[~np.isnat(known)]
        while len(codes) > 1 and (known.astype(f"M8[{codes[0]}]") != known).any():
            del codes[0]
    return np.dtype(f"M8[{codes[0]}]"), f"{_UNITS[codes[0]]} since 1970-01-01"


def from_dates(dates: Array) -> tuple[Array, str]:
    """Convert cftime dates to `datetime64`, and return those with their calendar."""
    calendar = dates.flat[0].calendar
    counts = cftime.date2num(dates, _MICROSECONDS, calendar)
    return np.asarray(counts, np.int64).astype("M8[us]"), calendar


def as_dates(values: Array, calendar: str) -> Array:
    """Convert `datetime64` values to cftime dates in `calendar`."""
    counts = values.astype("M8[us]").astype(np.int64)
    return np.asarray(cftime.num2date(counts, _MICROSECONDS, calendar))


def as_text(values: Array, calendar: str) -> Array:
    """Format times as ISO 8601, with an empty string for NaT."""
    known = ~np.isnat(values)
    if calendar == GREGORIAN or values.dtype == "M8[ns]":
        # One format for the whole column, unless a time has a fraction of a second.
        whole = values.astype("M8[s]")
        coarse = values if values.dtype == "M8[D]" else whole
        text = np.where(whole == values, coarse.astype(str), values.astype(str))
        return np.where(known, text, "").astype(object)
    text = np.full(values.shape, "", object)
    if known.any():
        text[known] = [date.isoformat() for date in as_dates(values[known], calendar)]
    return text
