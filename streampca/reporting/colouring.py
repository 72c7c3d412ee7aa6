"""`--color-by` makes a number of each row's label: its category's place, or its own value."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from natsort import natsorted

from streampca import wording
from streampca.core.arrays import Array, Floats
from streampca.core.labels import times
from streampca.core.labels.labels import (
    TEXT,
    Labels,
    are_present,
    as_numbers,
    factorized,
    safe_name,
)
from streampca.errors import InputError
from streampca.io.adapters.pandas import series_labels
from streampca.io.objects import is_instance
from streampca.reporting.along_rows import as_times
from streampca.reporting.scores import Scores

MOST_CATEGORIES = 30

_MOST_CODES = 20  # of distinct whole numbers, that are taken for categories
_MOST_COUNTED = 10_000


@dataclass(frozen=True)
class Colouring:
    """A colouring gives each row a float, which is NaN if it has no label or a rare one."""

    title: str
    numbers: Labels
    categories: tuple[str, ...] | None = None  # that the numbers index, unless they are values
    others: int = 0  # the rows that are in none of those
    ends: tuple[float, float] = (0, 1)  # of the scale, for values
    are_days: bool = False  # since 1970


def colouring_of(scores: Scores, given: Any) -> Colouring | None:
    """Return the colouring by a row label's name, or by a value for each row, if there is one."""
    if given is None:
        return None
    labels = _named(scores, given) if isinstance(given, str) else _of_values(scores, given)
    if moments := _as_moments(labels):
        return moments
    counts, are_numbers, are_whole = _census(labels)
    is_coded = labels.are_categories or (are_whole and len(counts) <= _MOST_CODES)
    if are_numbers and not is_coded:
        units = labels.attributes.get("units")
        title = f"{labels.name} ({units})" if units else labels.name
        numbers = labels.converted(as_numbers, np.float64)
        return Colouring(title, numbers, ends=_ends_of(numbers))
    categories = natsorted(name for name, _ in counts.most_common(MOST_CATEGORIES))
    place_of = {name: place for place, name in enumerate(categories)}

    def places(block: Array) -> Floats:
        names, codes = _spelt(labels, block)
        return np.array([place_of.get(name, np.nan) for name in names], np.float64)[codes]

    others = labels.shape[0] - sum(counts[name] for name in categories)
    return Colouring(labels.name, labels.converted(places, np.float64), tuple(categories), others)


def _as_moments(labels: Labels) -> Colouring | None:
    """Return the colouring by times, which a table of text holds as text, if these are such."""
    if labels.dtype.kind == "M" and not times.same_calendar(labels.calendar, times.GREGORIAN):
        years = labels.converted(lambda block: times.as_years(block, labels.calendar), np.float64)
        return Colouring(f"{labels.name} (year)", years, ends=_ends_of(years))

    def days(block: Array) -> Floats:
        present, found = are_present(block), np.full(len(block), np.nan)
        if (moments := as_times(block[present])) is not None and moments.dtype.kind == "M":
            found[present] = (moments - np.datetime64("1970-01-01")) / np.timedelta64(1, "D")
        return found

    if (
        labels.dtype.kind not in "MO"
        or labels.are_categories
        or np.isnan(days(next(labels.blocks()))).all()
    ):
        return None
    numbers = labels.converted(days, np.float64)
    return Colouring(labels.name, numbers, ends=_ends_of(numbers), are_days=True)


def _named(scores: Scores, name: str) -> Labels:
    """Find a label by the name that the input gave it, which a file of scores may have respelt."""
    last = name.rpartition("/")[2]
    for spelling in (name, last, safe_name(name), safe_name(last)):
        if spelling in scores.labels:
            return scores.labels[spelling]
    known = f"only {wording.some(list(scores.labels))}" if scores.labels else "no labels"
    raise InputError(
        f"{scores.stack.name} has no {name!r} for --color-by: it has {known}. Write the scores "
        "again with that label in --carry."
    )


def _of_values(scores: Scores, given: Any) -> Labels:
    name = str(getattr(given, "name", None) or "")
    is_series = is_instance(given, "pandas", "Series")
    if is_series:
        labels = series_labels(_in_order_of(scores, given), name)
    else:
        values = np.ravel(given)
        absent = values.dtype == TEXT and [each is None or each != each for each in values]
        labels = Labels.of(name, np.ma.array(values, mask=absent))
    if labels.shape != (scores.stack.rows,):
        raise InputError(
            f"--color-by has {wording.count(labels.shape[0], 'value')}, for "
            f"{wording.count(scores.stack.rows, 'row')} of scores. Give one for each."
        )
    return labels


def _in_order_of(scores: Scores, series: Any) -> Any:
    """Reorder a series like the rows, if one of their labels is its index."""
    index = series_labels(series.index.get_level_values(-1), "")
    if type(series.index).__name__ == "RangeIndex" and series.index.step == 1:
        return series
    theirs = index.as_text(index.values()).tolist()
    place_of = {text: place for place, text in enumerate(theirs)}
    for labels in scores.row_labels:
        ours = labels.as_text(labels.values()).tolist()
        if ours == theirs:
            return series
        if len(set(ours)) == len(ours) and place_of.keys() >= set(ours):
            if len(place_of) < len(theirs):
                raise InputError("--color-by has repeats in its index. Give it in the rows' order.")
            return series.iloc[[place_of[text] for text in ours]]
    return series


def _ends_of(numbers: Labels) -> tuple[float, float]:
    """Return the 1st and 99th percentiles of a sample, so that no outlier takes up the scale."""
    step = -(-numbers.shape[0] // _MOST_COUNTED)
    some = np.concatenate([block[np.isfinite(block)][::step].copy() for block in numbers.blocks()])
    low, high = np.percentile(some, [1, 99]) if some.size else (0, 1)
    return (low, high) if low < high else (some.min(), some.max())


class _Census(NamedTuple):
    counts: Counter[str]  # of the rows with each label, unless those are plainly measures
    are_numbers: bool
    are_whole: bool


def _census(labels: Labels) -> _Census:
    """Count the rows of each label, and tell whether all are numbers, and whole ones."""
    counts, are_numbers, are_whole = Counter[str](), True, True
    for block in labels.blocks():
        present = block[are_present(block)]
        numbers = as_numbers(present)
        are_numbers &= not np.isnan(numbers).any()
        are_whole &= bool((numbers == numbers.round()).all())
        is_measure = are_numbers and not labels.are_categories and labels.dtype != TEXT
        if is_measure and not (are_whole and len(counts) <= _MOST_CODES):
            return _Census(counts, are_numbers=True, are_whole=False)
        names, codes = _spelt(labels, present)
        for name, count in zip(names, np.bincount(codes).tolist(), strict=True):
            if name in counts or len(counts) < _MOST_COUNTED:
                counts[name] += count
    return _Census(counts, are_numbers, are_whole)


def _spelt(labels: Labels, block: Array) -> tuple[list[str], Array]:
    """Return a block's distinct labels as text, with "" for none, and each label's place."""
    present, codes = are_present(block), np.full(len(block), -1)
    values, codes[present] = factorized(np.ma.getdata(block)[present])
    names = labels.as_text(values).tolist()
    if values.dtype.kind == "f":
        names = [name.removesuffix(".0") for name in names]
    return names if present.all() else [*names, ""], codes
