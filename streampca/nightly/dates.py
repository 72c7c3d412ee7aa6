"""Dates of inputs, read from their paths. Ages count from the newest input, never the clock."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache

from streampca.errors import InputError
from streampca.storage.places import partition_in

Extent = int | timedelta  # so many of the last inputs, or so long before the newest

_DATE = re.compile(r"(?<!\d)((?:19|20|21)\d\d)([-/_]?)(\d\d)\2(\d\d)(?:\d{4}|\d{6})?(?!\d)")
_DATED_FOLDER = re.compile(rf"/{_DATE.pattern}/")
_UUID = re.compile(r"[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}|(?<![\da-f])[\da-f]{32}", re.IGNORECASE)
_FAR_AHEAD = timedelta(days=14)


@lru_cache(1 << 16)
def date_of(path: str) -> datetime | None:
    """Return the date in a path's partition keys, or else the last one in its names.

    Writers put digits of their own in a file's name, so those yield to a folder that is a date.
    """
    if "=" not in path and not _DATE.search(path):
        return None
    keys = partition_in(path)
    with suppress(KeyError, ValueError):
        found = datetime(int(keys["year"]), int(keys["month"]), int(keys["day"]))
        return found + _hours(keys)
    folders, _, name = _UUID.sub("", path).rpartition("/")
    is_spelt_out = any(separator for _, separator, _, _ in _DATE.findall(name))
    if not is_spelt_out and _DATED_FOLDER.search(f"/{folders}/"):
        name = ""
    dates = list(_dates_in(" ".join(keys.values())))[:1] or list(_dates_in(f"{folders}/{name}"))
    return dates[-1] + _hours(keys) if dates else None


def end_of(path: str) -> float | None:
    """Return when the day or the hour of a path's date ends in UTC, in seconds since 1970."""
    if not (date := date_of(path)):
        return None
    length = timedelta(hours=1 if "hour" in partition_in(path) else 24)
    return (date + length).replace(tzinfo=UTC).timestamp()


def ages_of(paths: Sequence[str]) -> list[timedelta]:
    """Return how long before the newest each input is dated, and refuse one with no date."""
    dates = []
    for path in paths:
        if not (date := date_of(path)):
            raise InputError(
                f"{path} has no date in its path, which a window of time or a half_life needs. "
                "Name it with one, as in 2026-12-01, 20261201 or year=2026/month=12/day=1."
            )
        dates.append(date)
    newest = max(dates, default=datetime.min)
    return [newest - date for date in dates]


def check_none_ahead(paths: Sequence[str], span: timedelta) -> None:
    """Refuse a date in the future that lies so far ahead that the others would hardly count."""
    ages = dict(zip(paths, ages_of(paths), strict=True))
    newest, gap = min(ages, key=ages.__getitem__), min(filter(None, ages.values()), default=span)
    if (
        gap > max(span, _FAR_AHEAD)
        and (date_of(newest) or datetime.min) > datetime.now() + _FAR_AHEAD
    ):
        raise InputError(
            f"{newest} is dated in the future, {gap.days:,} days after any other input, and time "
            "would count back from there. Correct its name, or move it away."
        )


def within(paths: Sequence[str], extent: Extent | None) -> list[str]:
    """Return those of the paths, which are in order, that lie within an extent of the end."""
    if not isinstance(extent, timedelta):
        return list(paths[-(extent or 0) :])
    return [path for path, age in zip(paths, ages_of(paths), strict=True) if age < extent]


def _dates_in(text: str) -> Iterator[datetime]:
    for year, _, month, day in _DATE.findall(text):
        with suppress(ValueError):
            yield datetime(int(year), int(month), int(day))


def _hours(keys: dict[str, str]) -> timedelta:
    return timedelta(hours=int(keys["hour"]) if keys.get("hour", "").isdecimal() else 0)
