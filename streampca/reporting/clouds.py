"""The cloud of scores: kept as points if there are few, and otherwise counted in bins.

For `--color-by`, each row's label becomes a number: its category's code, or its own value.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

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
from streampca.reporting.scores import Scores, texts_at
from streampca.reporting.series import as_times

MOST_CATEGORIES = 30

_MOST_CODES = 20  # of distinct whole numbers, that are taken for categories
_MOST_COUNTED = 10_000

Shown = tuple[int, ...]  # the indices of one or two components

_MOST_POINTS = 3000
_FARTHEST = 10  # standard deviations. Beyond them, one row would squeeze the rest into a bin.
_FEWEST_BINS, _MOST_BINS = 30, 150
_SCRAMBLING = np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ over the golden ratio
_CODE_BITS = np.uint64(0xFF)


@dataclass(frozen=True)
class Colouring:
    """A float for each row to colour it by, which is NaN if its label is missing or rare."""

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
    if by_time := _colouring_by_time(labels):
        return by_time
    counts, are_numbers, are_whole = _count_labels(labels)
    is_text = labels.dtype == TEXT and labels.name not in scores.numbers_as_text
    is_coded = labels.are_categories or is_text or (are_whole and len(counts) <= _MOST_CODES)
    if are_numbers and not is_coded:
        units = labels.attributes.get("units")
        title = f"{labels.name} ({units})" if units else labels.name
        numbers = labels.converted(as_numbers, np.float64)
        return Colouring(title, numbers, ends=_colour_limits(numbers))
    categories = natsorted(name for name, _ in counts.most_common(MOST_CATEGORIES))
    code_of = {name: code for code, name in enumerate(categories)}

    def encode(block: Array) -> Floats:
        names, codes = _factorized_texts(labels, block)
        return np.array([code_of.get(name, np.nan) for name in names], np.float64)[codes]

    others = labels.shape[0] - sum(counts[name] for name in categories)
    return Colouring(labels.name, labels.converted(encode, np.float64), tuple(categories), others)


def _colouring_by_time(labels: Labels) -> Colouring | None:
    """Return a colouring by time if the labels are times, even as text, or else None."""
    if labels.dtype.kind == "M" and not times.same_calendar(labels.calendar, times.GREGORIAN):
        years = labels.converted(lambda block: times.as_years(block, labels.calendar), np.float64)
        return Colouring(f"{labels.name} (year)", years, ends=_colour_limits(years))

    def days(block: Array) -> Floats:
        present, found = are_present(block), np.full(len(block), np.nan)
        if (instants := as_times(block[present])) is not None and instants.dtype.kind == "M":
            found[present] = (instants - np.datetime64("1970-01-01")) / np.timedelta64(1, "D")
        return found

    if (
        labels.dtype.kind not in "MO"
        or labels.are_categories
        or np.isnan(days(next(labels.blocks()))).all()
    ):
        return None
    numbers = labels.converted(days, np.float64)
    return Colouring(labels.name, numbers, ends=_colour_limits(numbers), are_days=True)


def _named(scores: Scores, name: str) -> Labels:
    """Find a label by its name in the input, which a file of scores may have altered."""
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
    """Convert an array or a pandas series with a value for each row to labels."""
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
    position_of = {text: position for position, text in enumerate(theirs)}
    for labels in scores.row_labels:
        ours = labels.as_text(labels.values()).tolist()
        if ours == theirs:
            return series
        if len(set(ours)) == len(ours) and position_of.keys() >= set(ours):
            if len(position_of) < len(theirs):
                raise InputError("--color-by has repeats in its index. Give it in the rows' order.")
            return series.iloc[[position_of[text] for text in ours]]
    return series


def _colour_limits(numbers: Labels) -> tuple[float, float]:
    """Return the 1st and 99th percentiles of a sample, so that no outlier takes up the scale."""
    step = -(-numbers.shape[0] // _MOST_COUNTED)
    some = np.concatenate([block[np.isfinite(block)][::step].copy() for block in numbers.blocks()])
    low, high = np.percentile(some, [1, 99]) if some.size else (0, 1)
    return (low, high) if low < high else (some.min(), some.max())


def _count_labels(labels: Labels) -> tuple[Counter[str], bool, bool]:
    """Count the rows of each label, and tell whether all are numbers, and whole numbers.

    Counting stops early if the labels are plainly measurements.
    """
    counts, are_numbers, are_whole = Counter[str](), True, True
    for block in labels.blocks():
        present = block[are_present(block)]
        numbers = as_numbers(present)
        are_numbers &= not np.isnan(numbers).any()
        are_whole &= bool((numbers == numbers.round()).all())
        is_measure = are_numbers and not labels.are_categories and labels.dtype != TEXT
        if is_measure and not (are_whole and len(counts) <= _MOST_CODES):
            return counts, True, False
        names, codes = _factorized_texts(labels, present)
        for name, count in zip(names, np.bincount(codes).tolist(), strict=True):
            if name in counts or len(counts) < _MOST_COUNTED:
                counts[name] += count
    return counts, are_numbers, are_whole


def _factorized_texts(labels: Labels, block: Array) -> tuple[list[str], Array]:
    """Return a block's distinct labels as text, with "" for missing, and each row's code."""
    present, codes = are_present(block), np.full(len(block), -1)
    values, codes[present] = factorized(np.ma.getdata(block)[present])
    names = labels.as_text(values).tolist()
    if values.dtype.kind == "f":
        names = [name.removesuffix(".0") for name in names]
    return names if present.all() else [*names, ""], codes


@dataclass(frozen=True)
class Scatter:
    """All the rows that have scores, with any names and any numbers to colour them by."""

    rows: int
    values: Mapping[int, Floats]  # for each component, counted from 0
    names: Sequence[str] | None
    colours: Floats | None
    colouring: Colouring | None


@dataclass(frozen=True)
class Densities:
    """Histograms of the scores, each along one or two components.

    A bin's colour is the mean of its rows' numbers, or the category of one of them. So categories
    mix as they would in a scatter plot that is drawn in a random order, and no colour is a blend.
    Along one component, `colours` has the counts of each category instead.
    """

    rows: int
    beyond: int  # rows that are counted in a bin at the edge
    edges: Mapping[int, Floats]  # for each component, counted from 0
    counts: Mapping[Shown, Array]
    colours: Mapping[Shown, Floats]
    colouring: Colouring | None


Cloud = Scatter | Densities


def cloud_of(scores: Scores, axes: Sequence[Shown], colouring: Colouring | None = None) -> Cloud:
    """Gather the scores along each set of components, in two passes."""
    components = sorted({component for each in axes for component in each})
    rows, lows, highs = _extent(scores, components)
    blocks = scores.blocks(components, colouring.numbers if colouring else None)
    if rows <= _MOST_POINTS:
        numbers, values, colours = map(np.concatenate, zip(*blocks, strict=True))
        by_component = dict(zip(components, values.T, strict=True))
        names = _names_of(scores, numbers)
        return Scatter(rows, by_component, names, colours if colouring else None, colouring)

    bins = int(np.clip(np.sqrt(rows), _FEWEST_BINS, _MOST_BINS))
    tables, beyond = {each: _Bins((bins,) * len(each), colouring) for each in axes}, 0
    for numbers, values, colours in blocks:
        beyond += int(((values < lows) | (values > highs)).any(axis=1).sum())
        indices = ((values - lows) * (bins / (highs - lows))).clip(0, bins - 1).astype(np.intp)
        for each, table in tables.items():
            table.add(tuple(indices[:, components.index(at)] for at in each), numbers, colours)
    return Densities(
        rows=rows,
        beyond=beyond,
        edges=dict(zip(components, np.linspace(lows, highs, bins + 1).T, strict=True)),
        counts={each: table.counts for each, table in tables.items()},
        colours={each: table.colours() for each, table in tables.items() if colouring},
        colouring=colouring,
    )


class _Bins:
    """Running counts of one histogram, with what is needed to colour its bins."""

    def __init__(self, shape: tuple[int, ...], colouring: Colouring | None) -> None:
        self.counts, self._colouring = np.zeros(shape, np.int64), colouring
        self._sums, self._labelled = np.zeros((2, self.counts.size))
        # Each bin's largest random key so far, with that row's category in the low bits.
        self._drawn = np.zeros(self.counts.size, np.uint64)
        categories = colouring.categories if colouring and not shape[1:] else None
        self._by_category = None if categories is None else np.zeros((len(categories), *shape))

    def add(self, indices: tuple[Array, ...], rows: Array, colours: Floats) -> None:
        at, size = np.ravel_multi_index(indices, self.counts.shape), self.counts.size
        self.counts += np.bincount(at, minlength=size).reshape(self.counts.shape)
        if self._by_category is not None:
            known = np.isfinite(colours)
            np.add.at(self._by_category, (colours[known].astype(int), at[known]), 1)
        elif self._colouring and self._colouring.categories is not None:
            keys = rows.astype(np.uint64) * _SCRAMBLING & ~_CODE_BITS
            np.maximum.at(self._drawn, at, keys | np.nan_to_num(colours + 1).astype(np.uint64))
        elif self._colouring:
            known = np.isfinite(colours)
            self._sums += np.bincount(at[known], colours[known], size)
            self._labelled += np.bincount(at[known], minlength=size)

    @np.errstate(invalid="ignore")
    def colours(self) -> Floats:
        if self._by_category is not None:
            return self._by_category
        codes = (self._drawn & _CODE_BITS).astype(np.float64)
        found = np.where(codes > 0, codes - 1, self._sums / self._labelled)
        return found.reshape(self.counts.shape)


def _names_of(scores: Scores, rows: Array) -> list[str] | None:
    """Return the label that names these rows best, if any tells at least half of them apart."""
    given = (scores.model.options.get("id_column") or "").rpartition("/")[2]
    candidates = []
    for labels in scores.row_labels:
        is_id = bool(given) and labels.name in (given, safe_name(given))
        if is_id or labels.dtype == TEXT:
            names = texts_at(labels, rows)
            if is_id or np.isnan(as_numbers(np.array(names, TEXT))).any():  # CSV's are all text
                candidates.append((2 * len(set(names)) > len(rows), is_id, len(set(names)), names))
    best = max(candidates, key=lambda each: each[:3], default=None)
    return best[3] if best and best[0] else None


def _extent(scores: Scores, components: list[int]) -> tuple[int, Floats, Floats]:
    """Return how many rows have scores, and each component's lowest and highest bin edge."""
    rows, sums, squares = 0, np.zeros(len(components)), np.zeros(len(components))
    lows, highs = sums + np.inf, sums - np.inf
    for block in scores.blocks(components):
        by_component = np.ascontiguousarray(block.values.T)
        rows, sums = rows + len(block.rows), sums + by_component.sum(axis=1)
        squares += np.einsum("ij,ij->i", by_component, by_component)
        lows = np.minimum(lows, by_component.min(axis=1, initial=np.inf))
        highs = np.maximum(highs, by_component.max(axis=1, initial=-np.inf))
    means = sums / max(rows, 1)
    reach = _FARTHEST * np.sqrt(np.maximum(squares / max(rows, 1) - means**2, 0))
    lows, highs = np.maximum(lows, means - reach), np.minimum(highs, means + reach)
    spread = lows < highs
    half = np.maximum(np.abs(means), 1)
    return rows, np.where(spread, lows, means - half), np.where(spread, highs, means + half)
