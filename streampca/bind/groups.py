"""Row labels as the numbers of groups, for `--center-by`, and as the covariates of a regression."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import cftime
import numpy as np

from streampca import wording
from streampca.core.arrays import Array, Floats
from streampca.core.labels import times
from streampca.core.labels.conditions import loosely
from streampca.core.labels.labels import TEXT, Labels, are_present, as_numbers, factorized
from streampca.core.reductions.regression import (
    CATEGORIES,
    MOST_TERMS,
    NUMBERS,
    TIMES,
    Covariate,
    Design,
    code_of,
)
from streampca.errors import InputError
from streampca.findings import Finding, finding
from streampca.io.labelled import check_name_lengths
from streampca.options.parsing import flag
from streampca.options.readers import term

MOST_GROUPS, _MOST_CHARACTERS = 100_000, 10_000_000
NO_LABEL, UNKNOWN = -1, -2

_ISO_TIME = re.compile(r"(-?\d{4,})-(\d\d)-(\d\d)(?:[T ](\d\d)[\d:.,]* ?(?:Z|UTC|[+-][\d:]+)?)?")


@dataclass(frozen=True)
class LabelBlock:
    """One block of the labels that an option names, with its place for messages."""

    values: Array
    labels: Labels
    option: str
    owner: str
    numbers: Array  # of these rows in the input
    part: str | None = None  # of a time, if the groups are still to take it

    def refuse_any(self, wrong: Array, wanted: str) -> None:
        """Refuse the first row that is `wrong`, and say that each should have what is `wanted`."""
        if not wrong.any():
            return
        row = int(wrong.argmax())
        value = self.values[row]
        is_absent = value is np.ma.masked or value != value or str(value) == ""
        spelt = "missing" if is_absent else repr(value[:40]) if isinstance(value, str) else value
        raise InputError(
            f"{self.place_of(row)}, {self.labels.name} is {spelt}. For {flag(self.option)}, give "
            f"each row {wanted}."
        )

    def place_of(self, row: int) -> str:
        return f"{self.owner}: in row {self.numbers[row]} (counting from 0)"


class Groups:
    """Groups are numbered in the order in which they are met.

    They are known by their labels as text, so that 1, 1.0 and "1" are one group in any format.
    """

    def __init__(
        self, known: Sequence[str] | None = None, calendar: str = "", option: str = "center_by"
    ) -> None:
        """Start with no groups, or with just those `known`, to which none are then added."""
        self._flag = flag(option)
        self.is_closed = known is not None
        self._numbers = {name: number for number, name in enumerate(known or ())}
        self.calendar = calendar  # of the times, where the groups depend on it
        self._characters, self._rows_in_each = 0, np.zeros(0, int)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._numbers)

    def numbers(self, blocks: Sequence[LabelBlock], rows: Array) -> Array:
        """Return the group numbers of some rows, or `NO_LABEL` or `UNKNOWN`, adding new groups.

        With several blocks of labels, the groups are their combinations.
        """
        (names, places), labels, owner = (
            self._named(blocks, rows),
            blocks[0].labels,
            blocks[0].owner,
        )
        new = [] if self.is_closed else [n for n in names if n and n not in self._numbers]
        check_name_lengths(new, f"{labels.name} for {owner} has a group")
        for name in new:
            self._numbers.setdefault(name, len(self._numbers))
        self._characters += sum(map(len, new))
        if len(self._numbers) > MOST_GROUPS or self._characters > _MOST_CHARACTERS:
            raise InputError(
                f"{labels.name} for {owner} makes over {MOST_GROUPS:,} groups, or names of over "
                f"{_MOST_CHARACTERS:,} characters in all, which is the limit. Give {self._flag} a "
                "coarser label."
            )
        numbers = [self._numbers.get(name, UNKNOWN) if name else NO_LABEL for name in names]
        return np.array(numbers, np.int32)[places]

    def _named(self, blocks: Sequence[LabelBlock], rows: Array) -> tuple[list[str], Array]:
        """Return what `names_in` does. A combination is named by the JSON of its labels."""
        found = [self.names_in(b.values[rows], b.labels, b.part, b.owner) for b in blocks]
        if len(found) == 1:
            return found[0]
        places = np.zeros(len(found[0][1]), np.int64)
        for names, own in found:
            _, firsts, places = np.unique(places * len(names) + own, True, True)
        combined = ([names[own[row]] for names, own in found] for row in firsts)
        return [json.dumps(c, ensure_ascii=False) if all(c) else "" for c in combined], places

    def refuse_unknown(self, numbers: Array, blocks: Sequence[LabelBlock]) -> None:
        for row in np.flatnonzero(numbers == UNKNOWN)[:1]:
            block, name = blocks[0], self._named(blocks, np.array([row]))[0][0]
            raise InputError(
                f"{block.owner}: row {block.numbers[row]} (counting from 0) is in the group "
                f"{name!r}, and the model has means only for {wording.some(self.names, 12)}. Fit "
                "it on rows of every group, score the rows with --recenter, or leave this one out "
                "with --row-mask or --where."
            )

    def count(self, numbers: Array) -> None:
        """Count rows of some weight, given their groups."""
        counts = np.bincount(numbers, minlength=len(self._numbers))
        counts[: len(self._rows_in_each)] += self._rows_in_each
        self._rows_in_each = counts

    def notes(self, baseline: bool = False) -> list[Finding]:
        """Refuse new groups that have no weight, and warn of those that look like mistakes."""
        if self.is_closed:
            return []
        names, notes = np.array(self.names, TEXT), []
        if weightless := names[self._rows_in_each == 0].tolist():
            if baseline:
                raise _outside_baseline(self._flag, weightless)
            raise InputError(
                f"{self._flag} has groups whose rows all have the weight 0, so they have no mean: "
                f"{wording.some(weightless)}. Leave them out with --row-mask."
            )
        if alone := names[self._rows_in_each == 1].tolist():
            then = "is then all zeros" if self._flag == "--center-by" else "has no variance"
            groups = wording.count(len(alone), "group")
            details = {"flag": self._flag, "count": groups, "consequence": then}
            notes.append(finding("lone-rows", wording.some(alone), **details))
        return notes + self.spelling_notes()

    def spelling_notes(self) -> list[Finding]:
        """Warn of names that differ only in case, spacing or Unicode form."""
        alike = defaultdict(list)
        for name in self._numbers:
            alike[loosely(name)].append(repr(name))
        lookalikes = [" and ".join(each) for each in alike.values() if each[1:]]
        note = finding("spellings.groups", wording.some(lookalikes, 3), flag=self._flag)
        return [note] if lookalikes else []

    def names_in(
        self, block: Array, labels: Labels, part: str | None, owner: str
    ) -> tuple[list[str], Array]:
        """Return the groups' names, then "" for no label, and each label's place among those."""
        values = np.ma.getdata(block)
        known = are_present(block)
        if part and values.dtype.kind == "M":
            values = values.astype("M8[h]" if part == "hour" else "M8[D]")
        distinct, among_distinct = factorized(values[known])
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
            return [self._parsed(text, part, labels.name, owner) for text in values]
        if values.dtype.kind != "M":
            raise InputError(
                f"{labels.name} for {owner} holds numbers that name no dates, so it has no {part}. "
                f"Give it units such as 'days since 2000-01-01', or give {self._flag} another "
                "label."
            )
        if labels.zone not in (None, "UTC", "+00:00", "Etc/UTC"):
            raise InputError(
                f"{labels.name} for {owner} is in the zone {labels.zone}, where its {part} may not "
                f"be that in UTC. Give {self._flag} a column of the {part} itself, or times with "
                "no zone."
            )
        if part == "dayofyear":
            self.calendar = self.calendar or labels.calendar
            if not times.same_calendar(self.calendar, labels.calendar):
                raise InputError(
                    f"{owner} has the calendar {labels.calendar}, whose days are not those of "
                    f"{self.calendar}. Give inputs of one calendar, or centre by the month."
                )
        return list(times.as_dates(values, labels.calendar)) if len(values) else []

    def _parsed(self, text: str, part: str, label: str, owner: str) -> object:
        if found := _ISO_TIME.fullmatch(text.strip()):
            year, month, day, hour = (int(number or 0) for number in found.groups())
            # Only the day of the year needs the calendar. The others may allow a 30 February.
            lenient = "360_day" if day <= 30 else times.GREGORIAN
            with suppress(ValueError):
                own = (self.calendar or times.GREGORIAN) if part == "dayofyear" else lenient
                return cftime.datetime(year, month, day, hour, calendar=own)
        raise InputError(
            f"{label} for {owner} holds {text[:40]!r}, which is no date such as 2001-12-31, so it "
            f"has no {part}. Write the dates that way, or give {self._flag} a column of the {part} "
            "itself."
        )


_WANTED = {NUMBERS: "a finite number", TIMES: "a date such as 2001-12-31", CATEGORIES: "a label"}
_FEW_VALUES = 20
_NAME_OF_GROUPS = re.compile(r"batch|group|site|donor|sample|plate|subject|cluster", re.IGNORECASE)


class CovariateReader:
    """The reader of one covariate from every input. Its first labels decide its kind.

    That is unless its `name` has the form `C(label)`, for categories, or `I(label)`, for numbers.
    """

    def __init__(
        self, name: str, decimal: str, known: Covariate | None = None, baseline: bool = False
    ) -> None:
        self._has_baseline = baseline
        self._letter, self._name = ("", name) if known else term(name)
        self._decimal, self._found = decimal, known
        self._rows, self._values = 0, set[complex]()  # the first few distinct ones
        self._groups = Groups(known.categories if known else None, option="regress_out")
        self._weighed: set[int] = set()  # the groups that have a row of some weight
        self._is_whole, self._is_categorical = True, False

    def carried(self, block: LabelBlock, wanted: Array, weighs: Array) -> tuple[Floats, Floats]:
        """Return a number for each `wanted` row of a block, and what rounding took from it.

        Both are zero for the other rows.
        """
        remedy = f", or leave it out with --where '{self._name}=*'"
        block.refuse_any(wanted & ~are_present(block.values), f"a value{remedy}")
        (carried, fine), labels = np.zeros((2, len(wanted))), block.labels
        if not wanted.any():
            return carried, fine
        kind = {"C": CATEGORIES, "I": NUMBERS}.get(self._letter)
        found = self._found or Covariate(self._name, kind or _kind_of(block.values[wanted], labels))
        if found.kind == CATEGORIES:
            self._is_categorical = labels.are_categories
            self._found, carried[wanted] = found, self._codes(block, wanted, weighs)
            return carried, fine
        carried[wanted], fine[wanted] = self._numbers(block.values[wanted], labels, found.kind)
        block.refuse_any(~np.isfinite(carried), f"{_WANTED[found.kind]}, as the others have")
        self._is_whole &= not (carried % 1).any()
        self._rows += int(wanted.sum())
        if self._is_whole and len(self._values) <= _FEW_VALUES:
            pairs = carried[wanted] + 1j * fine[wanted] if fine.any() else carried[wanted]
            self._values.update(np.unique(pairs)[: _FEW_VALUES + 1].tolist())
        calendar = _calendar_of(labels, found.kind)
        self._found = self._found or found._replace(calendar=calendar, origin=carried[wanted][0])
        if calendar != self._found.calendar and labels.dtype != TEXT:
            raise InputError(
                f"{block.owner}: {labels.name} goes by {calendar or 'plain numbers'}, and for "
                f"other rows by {self._found.calendar or 'plain numbers'}, so no one trend fits "
                "both. Give all the inputs the same calendar and units."
            )
        return carried, fine

    def covariate(self) -> Covariate:
        """Return what has been found, and refuse a category whose mean cannot be."""
        found, names = self._found or Covariate(self._name, NUMBERS), self._groups.names
        if self._groups.is_closed:
            return found
        if weightless := [name for at, name in enumerate(names) if at not in self._weighed]:
            if self._has_baseline:
                raise _outside_baseline("--regress-out", weightless)
            raise InputError(
                f"{self._name} has groups whose rows all have the weight 0, so --regress-out has "
                f"no mean for them: {wording.some(weightless)}. Leave them out with --where."
            )
        return found._replace(categories=tuple(sorted(names)), origin=float(found.origin))

    def notes(self) -> list[Finding]:
        """Warn of a label that seems to be of the other kind than it was taken for."""
        found, names = self.covariate(), np.array(self._groups.names, TEXT)
        if self._groups.is_closed:
            return []
        if self._letter:
            return self._groups.spelling_notes()
        distinct = len(self._values)  # two give the same fit either way
        are_few = distinct <= _FEW_VALUES and self._rows >= 3 * distinct
        if found.kind == NUMBERS and self._is_whole and distinct > 2:
            is_suspect = are_few or _NAME_OF_GROUPS.search(self._name)
            return [finding("numbered-groups", label=self._name)] if is_suspect else []
        numbers = as_numbers(names, self._decimal) if names.size else np.zeros(0)
        others = names[np.isnan(numbers)].tolist()
        texts = wording.some(list(map(repr, others)), 3) if others else ""
        has_fractions = (
            len(names) > 2 and not self._is_categorical and (np.nan_to_num(numbers) % 1).any()
        )
        if 2 * len(others) < len(names) and (others or has_fractions):
            return [finding("text-among-numbers", texts, label=self._name)]
        return self._groups.spelling_notes()

    def _numbers(self, values: Array, labels: Labels, kind: str) -> tuple[Floats, Floats]:
        """Return numbers or times in seconds, and what rounding took from them.

        A label of another kind gives NaN.
        """
        if kind == NUMBERS:
            numbers = as_numbers(values, self._decimal)
            return numbers, _lost_from_integers(np.ma.getdata(values), numbers)
        if values.dtype == TEXT:
            calendar = self._found.calendar if self._found else times.GREGORIAN
            texts, places = factorized(np.ma.getdata(values))
            values = np.array([_date(text, calendar) for text in texts], "M8[us]")[places]
        if values.dtype.kind != "M":
            return np.full(len(values), np.nan), np.zeros(len(values))
        exact, epoch, second = np.ma.getdata(values), np.datetime64(0, "s"), np.timedelta64(1, "s")
        seconds, whole = (exact - epoch) / second, exact.astype("M8[s]")
        ticks = exact - whole  # past the second, and so few that taking `rounded` off is exact
        rate, rounded = second / np.ones(1, ticks.dtype), seconds - (whole - epoch) / second
        return seconds, (ticks.astype(np.int64) - rounded * rate) / rate

    def _codes(self, block: LabelBlock, wanted: Array, weighs: Array) -> Floats:
        numbers = np.zeros(len(wanted), np.int32)
        numbers[wanted] = self._groups.numbers([block], wanted)
        assert NO_LABEL not in numbers
        self._groups.refuse_unknown(numbers, [block])
        if len(self._groups.names) > MOST_TERMS:
            raise _too_many_terms(self._name)
        self._weighed.update(np.unique(numbers[weighs]).tolist())
        return np.array(list(map(code_of, self._groups.names)))[numbers[wanted]]


def _lost_from_integers(labels: Array, numbers: Floats) -> Floats:
    """Return what float64 has rounded off integers past 2⁵³, such as times in nanoseconds."""
    lost, large = np.zeros(len(numbers)), np.isfinite(numbers) & (np.abs(numbers) >= 2**53)
    if labels.dtype.kind in "iu" and large.any():
        low = labels % 2048  # the rest has 53 bits at most
        return ((labels - low).astype(np.float64) - numbers) + low  # type: ignore[no-any-return]
    for row in np.flatnonzero(large) if labels.dtype == TEXT else ():
        with suppress(ValueError):
            lost[row] = int(labels[row]) - int(numbers[row])
    return lost


def design_of(readers: Sequence[CovariateReader]) -> Design:
    design = Design(tuple(reader.covariate() for reader in readers))
    if len(design.terms) > MOST_TERMS:
        raise _too_many_terms(", ".join(each.name for each in design.covariates))
    return design


def _outside_baseline(option: str, groups: Sequence[str]) -> InputError:
    return InputError(
        f"{option} has groups with no row in --baseline, so they have no mean: "
        f"{wording.some(groups)}. Widen it, or leave them out with --where."
    )


def _too_many_terms(names: str) -> InputError:
    return InputError(
        f"--regress-out {names} makes over {MOST_TERMS:,} terms, which is the limit. Text makes "
        "one for each value, so check that numbers are stored as numbers. For the means of many "
        "groups, give --center-by."
    )


def _kind_of(values: Array, labels: Labels) -> str:
    labels.refuse_durations("--regress-out")
    if labels.are_categories:
        return CATEGORIES
    if values.dtype == TEXT:
        return CATEGORIES if np.isnat(_date(values[0], times.GREGORIAN)) else TIMES
    return TIMES if values.dtype.kind == "M" else NUMBERS


def _date(text: str, calendar: str) -> np.datetime64:
    try:
        return times.from_text(np.array([text]), calendar)[0]  # type: ignore[no-any-return]
    except ValueError:
        return np.datetime64("NaT", "us")


def _calendar_of(labels: Labels, kind: str) -> str:
    """Return what must be the same for two inputs' values to lie on one line."""
    if kind == TIMES:
        is_usual = times.same_calendar(labels.calendar, times.GREGORIAN)
        return times.GREGORIAN if is_usual else labels.calendar
    units = labels.attributes.get("units", "")
    return units if " since " in units else ""
