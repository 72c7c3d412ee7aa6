"""Conversion of CF times.

In any calendar they are held as `datetime64`, which counts from that calendar's 1970.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any
from zoneinfo import ZoneInfo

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
_SPELLINGS = {"360": "360_day", "365": "noleap", "366": "all_leap", "no_leap": "noleap"}
_SPELLINGS["utc"] = "standard"  # whose leap seconds come to less than a minute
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
_ABSOLUTE = re.compile(r"\s*(?:year as %Y|month as %Y%m|day as %Y%m%d)(?:\.%f)?\s*")  # CDO's
_OF_DATES = re.compile(r"\s*\w+\s+(since\s+[-+]?\d|as\s+%Y)", re.IGNORECASE)
_MONTHS_IN = {"month": 1, "year": 12}
_NEAR_HALF_A_MONTH = 0.02  # in months, which allows for years that have three decimals

_ISO = re.compile(
    r"(-?\d{4,5})(?:-(\d\d?)(?:-(\d\d?)(?:[T ](\d\d)(?::(\d\d)(?::(\d\d)(\.\d+)?)?)?"
    r" ?(Z|UTC|[+-]\d\d(?::?\d\d)?)?)?)?)?"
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
    """A decoder of a file's numbers as times. `epoch` and `step` are in ticks of `dtype`."""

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


@dataclass(frozen=True)
class CalendarClock:
    """A decoder of numbers that count calendar months or years, or that spell dates as CDO's do.

    UDUNITS takes a month for 30.44 days, but those who write such files mean the calendar's.
    """

    unit: str  # "year", "month" or "day"
    calendar: str
    origin: tuple[int, ...] = ()  # from its year to its second, unless the numbers spell dates
    dtype = np.dtype("M8[us]")

    @classmethod
    def of(cls, units: str, calendar: str) -> "CalendarClock | None":
        if _ABSOLUTE.fullmatch(units):
            return cls(units.split()[0], calendar)
        found = _SINCE.match(units)
        if not found or (unit := found[1].lower().removesuffix("s")) not in _MONTHS_IN:
            return None
        parts = found.groups()[1:4] if found[2] else found.groups()[4:7]
        date = [int(each or 1) for each in parts] + [
            int(each or 0) for each in found.groups()[7:10]
        ]
        return cls(unit, calendar, tuple(date))

    def decode(self, numbers: Array) -> Array:
        """Convert `numbers` to times, or raise `ValueError` if one names no certain date."""
        given = np.ma.filled(numbers.astype("f8"), np.nan)
        known, decoded = np.isfinite(given), np.full(given.shape, "NaT", self.dtype)
        if known.any():
            distinct, positions = np.unique(given[known], return_inverse=True)
            try:
                dates = np.array([self._date(each) for each in distinct.tolist()])
            except OverflowError as error:
                raise ValueError(error) from None
            decoded[known] = from_dates(dates)[0][positions]
        return decoded

    def _date(self, number: float) -> Any:
        if self.origin and self.unit == "year":
            # Other fractions of a year may be of its months or of its days, which differ.
            months, number = 12 * number, round(24 * number) / 2
            if abs(months - number) > _NEAR_HALF_A_MONTH:
                raise ValueError("a fraction of a year is no whole or half month")
        whole, fraction = divmod(number, 1)
        start, end = self._period(int(whole))
        return start + timedelta(seconds=round((end - start).total_seconds() * fraction))

    def _period(self, count: int) -> tuple[Any, Any]:
        """Return the date that a whole number stands for, and that of the next."""
        if self.origin:
            return self._counted(count), self._counted(count + 1)
        if self.unit == "year":
            return self._month(12 * count), self._month(12 * count + 12)
        year, month = divmod(count // 100 if self.unit == "day" else count, 100)
        if not 1 <= month <= 12:
            raise ValueError(f"there is no month {month}")
        start = self._month(12 * year + month - 1)
        if self.unit == "month":
            return start, self._month(12 * year + month)
        start = start.replace(day=count % 100)
        return start, start + timedelta(days=1)

    def _counted(self, months: int) -> Any:
        year, month, day, hour, minute, second = self.origin
        start = self._month(12 * year + month - 1 + months)
        day = min(day, start.daysinmonth)
        return start.replace(day=day, hour=hour, minute=minute, second=second)

    def _month(self, count: int) -> Any:
        """Return the start of a month, counted from January of the year 0."""
        year, month = divmod(count, 12)
        if not 1 <= year <= 99_999:
            raise ValueError(f"the year {year} is out of range")
        return cftime.datetime(year, month + 1, 1, calendar=self.calendar)


def usual_name(calendar: str) -> str:
    """Return cftime's name for a calendar."""
    return _SPELLINGS.get(calendar, calendar)


def are_of_dates(units: str) -> bool:
    """Tell whether `units` set out to name dates, be they understood or not."""
    return bool(_OF_DATES.match(units))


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


def period(text: str, calendar: str, zone: str | None = None) -> tuple[Any, Any]:
    """Return the start of the year, month, day or time that `text` names, and that of the next.

    Without an offset of its own, it is a time in `zone`. Raise `ValueError` if it names none.
    """
    if not (found := _ISO.fullmatch(text)):
        raise ValueError(f"{text!r} is no date. Give one such as 2001, 2001-12 or 2001-12-31T18:00")
    parts = [int(each) for each in found.groups()[:6] if each]
    start = _date(found, calendar)
    if len(parts) < 3:
        year, month = divmod(12 * parts[0] + (parts[1] if parts[1:] else 12), 12)
        following = start.replace(year=year, month=month + 1)
    else:
        seconds = 10.0 ** -len(found[7][1:7]) if found[7] else (86_400, 3600, 60, 1)[len(parts) - 3]
        following = start + timedelta(seconds=seconds)
    ends = np.array([each - _offset(found[8] or zone, each) for each in (start, following)])
    return tuple(from_dates(ends)[0])


def from_text(texts: Array, calendar: str, *, as_local: bool = False) -> Array:
    """Convert ISO dates to `datetime64`, or raise `ValueError` at the first that is none.

    They are taken to UTC, unless they are wanted `as_local` times.
    """
    dates = []
    for text in texts:
        if not ((found := _ISO.fullmatch(text.strip())) and found[2]):
            raise ValueError(f"{text[:40]!r} is no date such as 2001-12-31")
        date = _date(found, calendar)
        dates.append(date if as_local else date - _offset(found[8], date))
    return from_dates(np.array(dates))[0] if dates else np.empty(0, "M8[us]")


def _date(found: re.Match[str], calendar: str) -> Any:
    year, month, day = (int(each or 1) for each in found.groups()[:3])
    hour, minute, second = (int(each or 0) for each in found.groups()[3:6])
    micro = int((found[7] or ".")[1:7].ljust(6, "0"))
    try:
        return cftime.datetime(year, month, day, hour, minute, second, micro, calendar=calendar)
    except ValueError:
        raise ValueError(
            f"the calendar {calendar} has no {found[0]}. A month alone, as in 2001-12, stands for "
            "all its days"
        ) from None


def _offset(zone: str | None, date: Any) -> timedelta:
    """Return how far a zone, such as +01:00 or Europe/Paris, is ahead of UTC on some date."""
    if zone in (None, "Z", "UTC"):
        return timedelta()
    if found := re.fullmatch(r"(?:UTC)?([+-])(\d\d):?(\d\d)?", zone):
        return int(f"{found[1]}1") * timedelta(hours=int(found[2]), minutes=int(found[3] or 0))
    try:
        local = datetime(date.year, date.month, date.day, date.hour, tzinfo=ZoneInfo(zone))
    except LookupError:
        raise ValueError(f"its zone {zone} is unknown. Give a time with an offset") from None
    return local.utcoffset() or timedelta()


def from_dates(dates: Array) -> tuple[Array, str]:
    """Convert cftime dates to `datetime64`, and return those with their calendar."""
    calendar = dates.flat[0].calendar
    counts = cftime.date2num(dates, _MICROSECONDS, calendar)
    return np.asarray(counts, np.int64).astype("M8[us]"), calendar


def as_dates(values: Array, calendar: str) -> Array:
    """Convert `datetime64` values to cftime dates in `calendar`."""
    counts = values.astype("M8[us]").astype(np.int64)
    return np.asarray(cftime.num2date(counts, _MICROSECONDS, calendar))


def as_years(values: Array, calendar: str) -> Array:
    """Convert times to years with a fraction, good to a few days, and NaN where there is none."""
    days = (
        np.ma.filled(values, np.datetime64("NaT")) - np.datetime64("1970-01-01")
    ) / np.timedelta64(1, "D")
    later = cftime.datetime(2370, 1, 1, calendar=calendar)
    return np.asarray(1970 + days * 400 / cftime.date2num(later, "days since 1970-01-01", calendar))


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
