"""The choice of an input's columns, by `--where`, `--columns` and their kin."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, takewhile
from typing import Any, NamedTuple

import numpy as np

from streampca import wording
from streampca.bind.arrays import BoundArray
from streampca.bind.spec import COLUMN, not_there
from streampca.core.arrays import Array
from streampca.core.labels.conditions import Sieve, nothing_selected
from streampca.core.labels.labels import TEXT, Labels, as_numbers
from streampca.errors import InputError
from streampca.io.labelled import ROW_LABELS
from streampca.options.conditions import Condition
from streampca.options.row import Role
from streampca.options.table import Options
from streampca.storage import paths

_RANGE = re.compile(r"(-?\d*):(-?\d*)(?::(-?0*[1-9]\d*)?)?")
_INDEX = re.compile(r"-?\d+")
_ID_NAME = re.compile(r"(\w+[_ ])?id|index|date|time(stamp)?|row_?(number|names?)", re.IGNORECASE)


class Allowed(NamedTuple):
    """The columns of one input that meet the conditions on columns."""

    mask: Array  # which is true also for the columns that hold no numbers
    conditions: list[str]
    notes: list[str]


def allowed_columns(bound: BoundArray, conditions: Sequence[Condition], *, strict: bool) -> Allowed:
    """Apply those of `conditions` that are on columns.

    If `strict`, refuse one whose label is unknown or ambiguous, and any that leave no column.
    """
    on_rows = {each.name: each for each in bound.row_table.with_role(Role.FILTER) if strict}
    mask, sieves = np.ones(bound.columns.total, bool), []
    for condition in conditions:
        name, row_label = condition.name, on_rows.get(condition.name)
        spans = bound.column_labels.get(name)
        if spans and row_label:
            raise InputError(
                f"{name!r} labels both the rows and the columns of {bound.name}. In AnnData, give "
                f"--where obs/{name} or var/{name}. Elsewhere, use --row-mask or --column-mask."
            )
        if not (spans or row_label) and name == COLUMN:
            spans = [(0, _names_as_labels(bound))]
        if not (spans or row_label) and strict:
            raise not_there("where", name, f"{bound.name} has no label", bound.known_labels)
        sieves += [Sieve(condition)] if spans else []
        for start, labels in spans or ():
            passes = sieves[-1].passes(labels.values(), labels, bound.name)
            mask[start : start + len(passes)] &= passes
    mask[list(bound.others)] = False
    if strict and sieves and not mask.any():
        raise nothing_selected(sieves, f"the columns of {bound.name}")
    mask[list(bound.others)] = True
    notes = [note for sieve in sieves for note in sieve.notes("column")]
    return Allowed(mask, [str(sieve.condition) for sieve in sieves], notes)


def _names_as_labels(bound: BoundArray) -> Labels:
    """Return the label `column`: the names, as numbers if all are, or else the places."""
    columns = bound.columns
    if not columns.names:
        own = columns.coordinate
        return Labels.of(COLUMN, own.values if own else np.arange(columns.total))
    names = np.ma.array(columns.names, TEXT, mask=False)
    names[list(bound.others)] = np.ma.masked
    numbers = as_numbers(names)
    are_numbers = np.isnan(numbers).sum() == len(bound.others)
    return Labels.of(COLUMN, numbers if are_numbers else names)


def choose_columns(
    bound: BoundArray, options: Options, allowed: Array | bool = True
) -> tuple[Array, list[str]]:
    """Return the places of the chosen columns, in the input's order, and any warnings."""
    wanted = np.ones(bound.columns.total, bool) if bound.mask is None else bound.mask.copy()
    wanted &= allowed
    if options.columns and options.columns != (bound.array.vector_column,):
        asked, one_by_one = _listed(options.columns, bound, "--columns")
        wanted &= asked
        for place in one_by_one:
            if holds := bound.others.get(place):
                raise InputError(
                    f"The column {bound.columns.label(place)} of {bound.name} holds {holds}, "
                    "not numbers to analyse. Take it out of --columns."
                )
    if options.exclude:
        wanted &= ~_listed(options.exclude, bound, "--exclude")[0]

    left_out = defaultdict(list)
    for place, holds in bound.others.items():
        if wanted[place] and holds != ROW_LABELS:
            left_out[holds].append(bound.columns.label(place))
        wanted[place] = False
    if len(bound.others) >= bound.columns.total:
        raise InputError(
            f"{bound.name} has no columns of numbers. Check that it is the right file; if it is "
            "text that was split at the wrong places, give --delimiter."
        )
    if not wanted.any():
        raise InputError(f"The selection leaves none of the columns of {bound.name}. Widen it.")
    notes = [
        f"{bound.name}: {wording.count(len(labels), 'column')} of {holds} "
        f"{'is' if len(labels) == 1 else 'are'} left out: {wording.some(labels, 30)}."
        for holds, labels in left_out.items()
    ]
    notes += _range_notes(bound, options)
    places, names = np.flatnonzero(wanted), bound.columns.names
    if names and bound.is_table and not options.columns:
        suspects = [repr(names[at]) for at in places if _ID_NAME.fullmatch(names[at])]
        if suspects:
            notes.append(
                f"{bound.name}: {wording.some(suspects)} counts as data, though it is named like "
                "a label. If it is one, give --id-column or --exclude."
            )
    return places, notes


def _range_notes(bound: BoundArray, options: Options) -> Iterator[str]:
    """Warn of a range of places whose ends look like the numbers that name the columns."""
    lists = {"--columns": options.columns or (), "--exclude": options.exclude or ()}
    ranges = [(flag, _RANGE.fullmatch(str(item))) for flag in lists for item in lists[flag]]
    for flag, found in ranges:
        if not found or (numbers := _numbers_of(bound)) is None:
            continue
        ends = [int(end) for end in found.groups()[:2] if end]
        if ends and min(ends) > 0 and numbers.min() <= min(ends) <= numbers.max():
            places = slice(*(int(end) if end else None for end in found.groups()))
            taken = np.ma.compressed(numbers[places])
            what = f"those from {taken[0]:g} to {taken[-1]:g}" if taken.size else "none"
            yield (
                f"{flag} {found[0]} goes by the places of the columns, not by the numbers that "
                f"name them, so in {bound.name} it means {what}. If you meant the names, give "
                "--where 'column=LOW..HIGH'."
            )


def _numbers_of(bound: BoundArray) -> Array | None:
    """Return the numbers that name all the data's columns, unless they merely count them."""
    columns, grid = bound.columns, bound.columns.grid
    names: Sequence[Any] = columns.names or ()
    if not names and grid and len(grid.shape) == len(grid.coordinates) == 1:
        names = next(iter(grid.coordinates.values())).values.tolist()
    try:
        numbers = [np.nan if at in bound.others else float(each) for at, each in enumerate(names)]
    except (TypeError, ValueError):
        return None
    offsets = np.array(numbers) - np.arange(len(numbers))
    return np.ma.masked_invalid(numbers) if (np.abs(offsets) > 1).any() else None


def _listed(items: Sequence[int | str], bound: BoundArray, flag: str) -> tuple[Array, list[int]]:
    """Return a mask of the columns that `items` stand for, and the places of those named singly."""
    total, by_name = bound.columns.total, defaultdict(list)
    for place, name in enumerate(bound.columns.names or ()):
        by_name[name].append(place)
    first = items[0]
    if len(items) == 1 and isinstance(first, str) and first[:1] == "@" and first not in by_name:
        items = paths.lines_of(first[1:], "columns")

    mask, one_by_one = np.zeros(total, bool), []
    for item in items:
        if isinstance(item, str) and item in by_name:  # before places, since names can be numbers
            if len(by_name[item]) > 1 and flag == "--columns":
                raise InputError(
                    f"{bound.name} has several columns named {item!r}, at "
                    f"{wording.some(by_name[item])} (counting from 0). Give {flag} their places."
                )
            one_by_one += by_name[item]
        elif elements := _elements_of(item, by_name):
            one_by_one += elements
        elif ends := _RANGE.fullmatch(str(item)):
            mask[slice(*(int(end) if end else None for end in ends.groups()))] = True
        elif _INDEX.fullmatch(str(item)) and -total <= int(item) < total:
            one_by_one.append(int(item) % total)
        else:
            known = f"names such as {wording.some(list(by_name), 5)}, or " if by_name else ""
            guess = wording.did_you_mean(str(item), by_name)
            remedy = guess or f"Give {known}places from 0 to {total - 1}."
            raise InputError(f"{bound.name} has no column {item!r} for {flag}. {remedy}")
    mask[one_by_one] = True
    return mask, one_by_one


def _elements_of(field: int | str, by_name: Mapping[str, list[int]]) -> list[int]:
    """Return the places of a record's field that is an array, and so makes several columns."""
    names = takewhile(by_name.__contains__, (f"{field}[{at}]" for at in count()))
    return [place for name in names for place in by_name[name]]
