"""This module turns the row labels of `--regress-out` into the numbers that each row carries."""

import re
from collections.abc import Sequence

import numpy as np

from streampca import wording
from streampca.bind.row_labels.groups import NO_LABEL, Groups, LabelBlock
from streampca.core.arrays import Array, Floats
from streampca.core.labels import times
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

_WANTED = {NUMBERS: "a finite number", TIMES: "a date such as 2001-12-31", CATEGORIES: "a label"}
_NAME_OF_GROUPS = re.compile(r"batch|group|site|donor|sample|plate|subject|cluster", re.IGNORECASE)


class CovariateReader:
    """This reads one covariate from every input. Its first labels decide what kind it is."""

    def __init__(self, name: str, decimal: str, known: Covariate | None = None) -> None:
        self._name, self._decimal, self._found = name, decimal, known
        self._groups = Groups(known.categories if known else None, option="regress_out")
        self._weighed: set[int] = set()  # the groups that have a row of some weight
        self._is_whole = True

    def carried(self, block: LabelBlock, wanted: Array, weighs: Array) -> Floats:
        """Return a number for each row of a block, which is zero unless the row is `wanted`."""
        remedy = f", or leave it out with --where '{self._name}=*'"
        block.refuse_any(wanted & ~are_present(block.values), f"a value{remedy}")
        carried, labels = np.zeros(len(wanted)), block.labels
        if not wanted.any():
            return carried
        found = self._found or Covariate(self._name, _kind_of(block.values[wanted], labels))
        if found.kind == CATEGORIES:
            self._found, carried[wanted] = found, self._codes(block, wanted, weighs)
            return carried
        carried[wanted] = self._numbers(block.values[wanted], labels, found.kind)
        block.refuse_any(~np.isfinite(carried), f"{_WANTED[found.kind]}, as the others have")
        self._is_whole &= not (carried % 1).any()
        calendar = _calendar_of(labels, found.kind)
        self._found = self._found or found._replace(calendar=calendar, origin=carried[wanted][0])
        if calendar != self._found.calendar and labels.dtype != TEXT:
            raise InputError(
                f"{block.owner}: {labels.name} goes by {calendar or 'plain numbers'}, and for "
                f"other rows by {self._found.calendar or 'plain numbers'}, so no one trend fits "
                "both. Give all the inputs the same calendar and units."
            )
        return carried

    def covariate(self) -> Covariate:
        """Return what has been found, and refuse a category whose mean cannot be."""
        found, names = self._found or Covariate(self._name, NUMBERS), self._groups.names
        if self._groups.is_closed:
            return found
        if weightless := [name for at, name in enumerate(names) if at not in self._weighed]:
            raise InputError(
                f"{self._name} has groups whose rows all have the weight 0, so --regress-out has "
                f"no mean for them: {wording.some(weightless)}. Leave them out with --where."
            )
        return found._replace(categories=tuple(sorted(names)), origin=float(found.origin))

    def notes(self) -> list[str]:
        """Warn of a label that seems to be of the other kind than it was taken for."""
        found, names = self.covariate(), np.array(self._groups.names, TEXT)
        if self._groups.is_closed:
            return []
        if found.kind == NUMBERS and self._is_whole and _NAME_OF_GROUPS.search(self._name):
            return [
                f"{self._name} holds numbers, so --regress-out fits a straight line to it. If they "
                "only name groups, store them as text or categories."
            ]
        others = names[np.isnan(as_numbers(names, self._decimal))].tolist() if names.size else []
        note = wording.with_row_details(
            f"{self._name} holds numbers, but also text, so --regress-out takes each value for a "
            "group. If the text marks gaps, give it to --na-values.",
            wording.some(list(map(repr, others)), 3),
        )
        return [note] if 0 < 2 * len(others) < len(names) else self._groups.spelling_notes()

    def _numbers(self, values: Array, labels: Labels, kind: str) -> Floats:
        """Return numbers, or times in seconds, with NaN for any label of another kind."""
        if kind == NUMBERS:
            return as_numbers(values, self._decimal)
        if values.dtype == TEXT:
            calendar = self._found.calendar if self._found else times.GREGORIAN
            texts, places = factorized(np.ma.getdata(values))
            values = np.array([_date(text, calendar) for text in texts], "M8[us]")[places]
        if values.dtype.kind != "M":
            return np.full(len(values), np.nan)
        return (np.ma.getdata(values) - np.datetime64(0, "s")) / np.timedelta64(1, "s")

    def _codes(self, block: LabelBlock, wanted: Array, weighs: Array) -> Floats:
        numbers = np.zeros(len(wanted), np.int32)
        numbers[wanted] = self._groups.numbers(
            block.values[wanted], block.labels, None, block.owner
        )
        assert NO_LABEL not in numbers
        self._groups.refuse_unknown(numbers, block, None)
        if len(self._groups.names) > MOST_TERMS:
            raise _too_many_terms(self._name)
        self._weighed.update(np.unique(numbers[weighs]).tolist())
        return np.array(list(map(code_of, self._groups.names)))[numbers[wanted]]


def design_of(readers: Sequence[CovariateReader]) -> Design:
    design = Design(tuple(reader.covariate() for reader in readers))
    if len(design.terms) > MOST_TERMS:
        raise _too_many_terms(", ".join(each.name for each in design.covariates))
    return design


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
