"""Evaluation of `--where` conditions on labels that are numbers, times or text."""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from fnmatch import translate
from itertools import product
from typing import Any

import numpy as np

from streampca import wording
from streampca.core.arrays import Array
from streampca.core.labels import times
from streampca.core.labels.columns import position_in
from streampca.core.labels.labels import TEXT, Labels, are_present, as_number, factorized
from streampca.errors import InputError
from streampca.findings import Finding, finding
from streampca.options.readers import Condition, unquoted

_ITEMS = re.compile(r"""(?:\s*"[^"]*"|\s*'[^']*')?[^,]*""")
_CYCLIC = (".month", ".day", ".dayofyear", ".hour")  # in which a range can run over the end
_TURNS = (-720, -360, 0, 360)


def matching(pattern: str, texts: Any) -> Array:
    """Tell which texts match a pattern, in which only `*` and `?` are special."""
    matches = re.compile(translate(pattern.replace("[", "[[]"))).match
    return np.array([bool(matches(text)) for text in texts], bool)


class Sieve:
    """A filter of labels by one condition, which remembers what it has seen for its messages.

    As in pandas, a missing label meets only `!=`, and a date such as 2001 stands for all its year.
    """

    def __init__(self, condition: Condition) -> None:
        self.condition, self.has_passed_any = condition, False
        self._items = _items_of(condition)
        self._unmet = dict.fromkeys(self._items if condition.operator in ("=", "!=") else ())
        self._examples: dict[str, None] = {}
        self._near: set[str] = set()  # the items that a label has but for case or spacing

    def passes(self, block: Array, labels: Labels, owner: str) -> Array:
        """Tell which of a block of `labels` meet the condition. `owner` is for messages."""
        labels.refuse_durations("--where")
        present, operator = are_present(block), self.condition.operator
        if not present.any():
            self.has_passed_any |= operator == "!="
            return np.full(len(block), operator == "!=")
        values, positions = np.ma.getdata(block)[present], slice(None)
        if values.dtype == TEXT:
            values, positions = factorized(values)  # type: ignore[assignment]
        if len(self._examples) < 5:
            self._examples |= dict.fromkeys(labels.as_text(np.unique(values)[:5]).tolist())
        try:
            scale = _scale_for(values, labels)
            found = self._listed(scale) if operator in ("=", "!=") else self._compared(scale)
        except ValueError as cause:
            raise InputError(
                f"--where {str(self.condition)!r} cannot be applied to {owner}: {cause}."
            ) from None
        if self._unmet and values.dtype == TEXT:
            labelled = set(map(loosely, values))
            self._near.update(each for each in self._unmet if loosely(each) in labelled)
        passed = np.zeros(len(present), bool)
        passed[present] = found[positions]
        passed ^= operator == "!="
        self.has_passed_any |= bool(passed.any())
        return passed

    @property
    def examples(self) -> str:
        """Clause that shows some of the labels seen so far."""
        shown = [repr(wording.shortened(each)) for each in self._examples][:5]
        values = f"values such as {wording.some(shown)}" if shown else "no values"
        return f"{self.condition.name} has {values}"

    def notes(self, noun: str) -> list[Finding]:
        """Return a finding if no label has some listed value: a doubt, if one has nearly that."""
        if not self._unmet:
            return []
        unmet = wording.either([repr(each) for each in self._unmet])
        key = "spellings.condition" if self._near & self._unmet.keys() else "unmet-value"
        quoting = f"no {noun} has {unmet}. {self.examples}"
        return [finding(key, quoting, label=self.condition.name, noun=noun)]

    def _compared(self, scale: "_Scale") -> Array:
        operator, value = self.condition.operator, unquoted(self.condition.value)
        if scale.is_longitude and scale.counts_otherwise(scale.read(value)):
            raise ValueError(
                f"{scale.labels.name} runs from {scale.values.min():g} to {scale.values.max():g}, "
                "and only a range wraps round. Give one, such as -90..40"
            )
        found = scale.at_least(value) if operator in (">=", "<") else scale.at_most(value)
        return found if operator.endswith("=") else ~found & scale.are_ordered

    def _listed(self, scale: "_Scale") -> Array:
        found = scale.spelt(self.condition.value)  # a label may hold a comma itself
        if found.any():
            self._unmet.clear()
        for item in self._items:
            own, (low, dots, high) = scale.spelt(item), item.partition("..")
            if "*" in item or "?" in item:
                own |= matching(item, scale.labels.as_text(scale.given))
            elif dots and low and high and scale.can_read(low):
                own |= scale.between(low.strip(), high.strip())
            else:
                own |= scale.equal(item)
            if own.any():
                self._unmet.pop(item, None)
            found |= own
        return found


def loosely(text: str) -> str:
    """Return text without what a careless spelling changes: case, spaces and Unicode form."""
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())


def are_disjoint(one: Condition, other: Condition) -> bool:
    """Tell whether the conditions' own text shows that no label can meet both."""
    if one.name != other.name:
        (time, _, part), (other_time, _, other_part) = (
            each.name.rpartition(".") for each in (one, other)
        )
        by_months = time and time == other_time and {part, other_part} == {"month", "season"}
        return bool(by_months) and not (_months_of(one) & _months_of(other)).any()
    if "!=" in (one.operator, other.operator):
        listed, excluded = sorted((one, other), key=lambda each: each.operator == "!=")
        return listed.operator == "=" and set(_items_of(listed)) <= set(_items_of(excluded))
    if {one.operator, other.operator} in ({"<", ">="}, {"<=", ">"}) and one.value == other.value:
        return True
    if any(wildcard in one.value + other.value for wildcard in "*?"):
        return False
    pairs = product(_spans_of(one), _spans_of(other))
    return all(_is_before(first, second) or _is_before(second, first) for first, second in pairs)


def _months_of(condition: Condition) -> Array:
    """Tell which of the twelve months meet a condition on a time's month or season."""
    values = np.arange(1, 13)
    if condition.name.endswith(".season"):
        values = np.array([times.part_of(date(2000, each, 1), "season") for each in values], TEXT)
    return Sieve(condition).passes(values, Labels.of(condition.name, values), "the months")


def _items_of(condition: Condition) -> list[str]:
    return [unquoted(item) for item in _ITEMS.findall(condition.value) if item.strip()]


def _spans_of(condition: Condition) -> list[tuple[str, str]]:
    """Return the least and the greatest label of each stretch that passes. "" is no bound."""
    if condition.operator != "=":
        value = unquoted(condition.value)
        return [("", value) if "<" in condition.operator else (value, "")]
    ends = (item.partition("..") for item in _items_of(condition))
    spans = [(low, high or low) for low, _, high in ends]
    forward = [(low, high) for low, high in spans if not _is_less(high, low)]
    backward = [each for each in spans if each not in forward]
    if condition.name.endswith(_CYCLIC):  # so it wraps round, as over the turn of a year
        return forward + [each for low, high in backward for each in ((low, ""), ("", high))]
    return [("", "")] if backward else forward


def _is_before(first: tuple[str, str], second: tuple[str, str]) -> bool:
    return bool(first[1] and second[0]) and _is_less(first[1], second[0])


def _is_less(one: str, other: str) -> bool:
    try:
        return float(one) < float(other)
    except ValueError:  # a date such as 2001 stands for all its year
        return one < other and not (one[:4].isdecimal() and other.startswith(one))


def nothing_selected(sieves: Sequence[Sieve], what: str, flag: str = "--where") -> InputError:
    """Return the error for conditions that leave none of `what`."""
    for sieve in sieves:
        if not sieve.has_passed_any:
            return InputError(
                f"{flag} {str(sieve.condition)!r} selects none of {what}: {sieve.examples}. "
                "Change the condition."
            )
    spelt = " and ".join(repr(str(sieve.condition)) for sieve in sieves)
    return InputError(
        f"None of {what} meets all of {flag} {spelt}. For alternatives give one list, as in "
        "'NAME=a,b'."
    )


class _Scale:
    """Comparisons of numeric labels with a condition's values, which are still text."""

    def __init__(self, given: Array, labels: Labels, values: Array | None = None) -> None:
        self.given, self.labels = given, labels
        self.values = given if values is None else values
        self.are_ordered = self.values == self.values
        self._position = position_in(labels.name, labels.attributes)
        is_in_degrees = "rad" not in labels.attributes.get("units", "")
        is_number = self.values.dtype.kind != "M"
        self.is_longitude = self._position == "longitude" and is_in_degrees and is_number

    def counts_otherwise(self, longitude: float) -> bool:
        """Tell whether one of `longitude` and the labels counts from -180, and the other from 0."""
        has_west, has_far_east = (self.values < 0).any(), (self.values > 180).any()
        if longitude < 0:
            return bool(has_far_east and not has_west)
        return bool(longitude > 180 and has_west and not has_far_east)

    def read(self, text: str) -> Any:
        with suppress(ValueError):
            return int(text)  # since a float would round a large id
        if np.isnan(number := as_number(text)):
            raise ValueError(
                f"{self.labels.name} holds numbers, and {text!r} is none. Give a number, a list "
                "1,2 or a range 1..9, and each condition on its own"
            )
        return number

    def can_read(self, text: str) -> bool:
        return True  # or it is refused

    def spelt(self, text: str) -> Array:
        return self.given == text if self.given.dtype == TEXT else np.zeros(len(self.given), bool)

    def at_least(self, text: str) -> Array:
        return self.values >= self.read(text)  # type: ignore[no-any-return]

    def at_most(self, text: str) -> Array:
        return self.values <= self.read(text)  # type: ignore[no-any-return]

    def equal(self, text: str) -> Array:
        return self.between(text, text)

    def between(self, low: str, high: str) -> Array:
        if self.is_longitude:
            west, east = self.read(low), self.read(high)
            wraps = 360 * (east < west)
            # 280.1 - 360 is not the float nearest to -79.9, until it is rounded.
            ends = ((_turned(west, turn), _turned(east, turn + wraps)) for turn in _TURNS)
            turns = [(self.values >= start) & (self.values <= end) for start, end in ends]
            return np.any(turns, axis=0)  # type: ignore[no-any-return]
        if not self.is_reversed(low, high):
            return self.at_least(low) & self.at_most(high)
        if self.labels.name.endswith(_CYCLIC):
            return self.at_least(low) | self.at_most(high)
        if self._position == "latitude":  # which many files list from the north
            return self.between(high, low)
        raise ValueError(f"the range {low}..{high} runs backwards. Give its lower end first")

    def is_reversed(self, low: str, high: str) -> bool:
        return bool(self.read(low) > self.read(high))


def _turned(longitude: float, degrees: int) -> float:
    return round(longitude + degrees, 11) if degrees else longitude


class _TimeScale(_Scale):
    """Comparisons of times, in which a value is a period: a year, month, day or finer."""

    def read(self, text: str) -> tuple[np.datetime64, np.datetime64]:
        return times.period(text, self.labels.calendar, self.labels.zone)

    def at_least(self, text: str) -> Array:
        return self.values >= self.read(text)[0]

    def at_most(self, text: str) -> Array:
        return self.values < self.read(text)[1]

    def equal(self, text: str) -> Array:
        is_text = self.given.dtype == TEXT and not text[:4].isdecimal()  # and may match others
        return self.spelt(text) if is_text else super().equal(text)

    def is_reversed(self, low: str, high: str) -> bool:
        return bool(self.read(low)[0] >= self.read(high)[1])


class _TextScale(_Scale):
    """Comparisons of text, which is equal only as spelt, and ordered only if it is numbers."""

    def read(self, text: str) -> float:
        if np.isnan(number := as_number(text)):
            raise ValueError(
                f"{self.labels.name} holds text such as {wording.shortened(self.given[0])!r}, "
                "which has no order. Give = a list or a pattern, and write dates as 2001-12-31"
            )
        return number

    def can_read(self, text: str) -> bool:
        return bool(re.fullmatch(r"[-+.\d\seE]+", text))

    def equal(self, text: str) -> Array:
        return np.zeros(len(self.given), bool)


def _scale_for(values: Array, labels: Labels) -> _Scale:
    if values.dtype.kind == "M":
        return _TimeScale(values, labels, values.astype("M8[us]"))
    if values.dtype != TEXT:
        return _Scale(values, labels, values + 0)
    with suppress(ValueError):
        return _TimeScale(values, labels, times.from_text(values, labels.calendar, as_local=True))
    return _TextScale(values, labels, np.array([as_number(text) for text in values]))
