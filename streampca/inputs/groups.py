"""This module turns the labels of `--center-by` into the numbers of groups."""

import re
from collections.abc import Sequence
from contextlib import suppress

import cftime
import numpy as np

from streampca.core.arrays import Array
from streampca.core.labels import times
from streampca.core.labels.labels import TEXT, Labels
from streampca.errors import InputError
from streampca.formats.limits import check_name_lengths

MOST_GROUPS, _MOST_CHARACTERS = 100_000, 10_000_000
NO_LABEL, UNKNOWN = -1, -2

_ISO_TIME = re.compile(r"(-?\d{4,})-(\d\d)-(\d\d)(?:[T ](\d\d)[\d:.,]* ?(?:Z|UTC|[+-][\d:]+)?)?")


class Groups:
    """Groups are numbered in the order in which they are met.

    They are known by their labels as text, so that 1, 1.0 and "1" are one group in any format.
    """

    def __init__(self, known: Sequence[str] | None = None, calendar: str = "") -> None:
        """Start with no groups, or with just those `known`, to which none are then added."""
        self.is_closed = known is not None
        self._numbers = {name: number for number, name in enumerate(known or ())}
        self.calendar = calendar  # of the times, where the groups depend on it
        self._characters = 0

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._numbers)

    def numbers(self, block: Array, labels: Labels, part: str | None, owner: str) -> Array:
        """Return each label's group number, or `NO_LABEL` or `UNKNOWN`, adding any new groups."""
        names, places = self.names_in(block, labels, part, owner)
        new = [] if self.is_closed else [n for n in names if n and n not in self._numbers]
        check_name_lengths(new, f"{labels.name} for {owner} has a group")
        for name in new:
            self._numbers.setdefault(name, len(self._numbers))
        self._characters += sum(map(len, new))
        if len(self._numbers) > MOST_GROUPS or self._characters > _MOST_CHARACTERS:
            raise InputError(
                f"{labels.name} for {owner} makes over {MOST_GROUPS:,} groups, or names of over "
                f"{_MOST_CHARACTERS:,} characters in all, which is the limit. Give --center-by a "
                "coarser label."
            )
        numbers = [self._numbers.get(name, UNKNOWN) if name else NO_LABEL for name in names]
        return np.array(numbers, np.int32)[places]

    def names_in(
        self, block: Array, labels: Labels, part: str | None, owner: str
    ) -> tuple[list[str], Array]:
        """Return the groups' names, then "" for no label, and each label's place among those."""
        values = np.ma.getdata(block)
        known = ~np.ma.getmaskarray(block) & (values == values) & (values.astype(TEXT) != "")
        if part and values.dtype.kind == "M":
            values = values.astype("M8[h]" if part == "hour" else "M8[D]")
        distinct, among_distinct = np.unique(values[known], return_inverse=True)
        if part:
            dates = self._dates(distinct, labels, part, owner)
            names = [times.part_of(date, part) for date in dates]
        elif distinct.dtype.kind == "f":
            names = [str(int(each) if float(each).is_integer() else each) for each in distinct]
        else:
            names = list(labels.as_text(distinct))
        places = np.full(len(values), len(names))
        places[known] = among_distinct
        return [*names, ""], places

    def _dates(self, values: Array, labels: Labels, part: str, owner: str) -> Sequence[object]:
        """Return labels as dates. For the day of the year, also record and check their calendar."""
        if values.dtype == TEXT:  # which names no calendar
            return [_parsed(text, self.calendar, part, labels.name, owner) for text in values]
        if values.dtype.kind != "M":
            raise InputError(
                f"{labels.name} for {owner} holds numbers that name no dates, so it has no {part}. "
                "Give it units such as 'days since 2000-01-01', or give --center-by another label."
            )
        if labels.zone not in (None, "UTC", "+00:00", "Etc/UTC"):
            raise InputError(
                f"{labels.name} for {owner} is in the zone {labels.zone}, where its {part} may not "
                f"be that in UTC. Give --center-by a column of the {part} itself, or times with no "
                "zone."
            )
        if part == "dayofyear":
            self.calendar = self.calendar or labels.calendar
            if not times.same_calendar(self.calendar, labels.calendar):
                raise InputError(
                    f"{owner} has the calendar {labels.calendar}, whose days are not those of "
                    f"{self.calendar}. Give inputs of one calendar, or centre by the month."
                )
        return list(times.as_dates(values, labels.calendar)) if len(values) else []


def _parsed(text: str, calendar: str, part: str, label: str, owner: str) -> object:
    if found := _ISO_TIME.fullmatch(text.strip()):
        year, month, day, hour = (int(number or 0) for number in found.groups())
        # Only the day of the year needs the calendar. The others may be of one with a 30 February.
        lenient = "360_day" if day <= 30 else times.GREGORIAN
        with suppress(ValueError):
            own = (calendar or times.GREGORIAN) if part == "dayofyear" else lenient
            return cftime.datetime(year, month, day, hour, calendar=own)
    raise InputError(
        f"{label} for {owner} holds {text[:40]!r}, which is no date such as 2001-12-31, so it has "
        f"no {part}. Write the dates that way, or give --center-by a column of the {part} itself."
    )
