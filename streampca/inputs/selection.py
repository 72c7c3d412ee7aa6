"""This module chooses an input's columns by `--columns`, `--exclude` and `--column-mask`."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, takewhile
from typing import Any

import numpy as np

from streampca import wording
from streampca.core.arrays import Array
from streampca.errors import InputError
from streampca.formats.matrix import ROW_LABELS, Matrix
from streampca.options.table import Options
from streampca.storage import paths

_RANGE = re.compile(r"(-?\d*):(-?\d*)(?::(-?0*[1-9]\d*)?)?")
_INDEX = re.compile(r"-?\d+")
_ID_NAME = re.compile(r"(\w+[_ ])?id|index|date|time(stamp)?|row_?(number|names?)", re.IGNORECASE)


def choose_columns(matrix: Matrix, options: Options) -> tuple[Array, list[str]]:
    """Return the places of the chosen columns, in the input's order, and any warnings."""
    wanted = np.ones(matrix.columns.total, bool) if matrix.mask is None else matrix.mask.copy()
    if options.columns and options.columns != (matrix.alias,):
        asked, one_by_one = _listed(options.columns, matrix, "--columns")
        wanted &= asked
        for place in one_by_one:
            if holds := matrix.others.get(place):
                raise InputError(
                    f"The column {matrix.columns.label(place)} of {matrix.name} holds {holds}, "
                    "not numbers to analyse. Take it out of --columns."
                )
    if options.exclude:
        wanted &= ~_listed(options.exclude, matrix, "--exclude")[0]

    left_out = defaultdict(list)
    for place, holds in matrix.others.items():
        if wanted[place] and holds != ROW_LABELS:
            left_out[holds].append(matrix.columns.label(place))
        wanted[place] = False
    if len(matrix.others) >= matrix.columns.total:
        raise InputError(
            f"{matrix.name} has no columns of numbers. Check that it is the right file; if it is "
            "text that was split at the wrong places, give --delimiter."
        )
    if not wanted.any():
        raise InputError(f"The selection leaves none of the columns of {matrix.name}. Widen it.")
    notes = [
        f"{matrix.name}: {wording.count(len(labels), 'column')} of {holds} "
        f"{'is' if len(labels) == 1 else 'are'} left out: {wording.some(labels, 30)}."
        for holds, labels in left_out.items()
    ]
    notes += _range_notes(matrix, options)
    places, names = np.flatnonzero(wanted), matrix.columns.names
    if names and matrix.is_table and not options.columns:
        suspects = [repr(names[at]) for at in places if _ID_NAME.fullmatch(names[at])]
        if suspects:
            notes.append(
                f"{matrix.name}: {wording.some(suspects)} counts as data, though it is named like "
                "a label. If it is one, give --id-column or --exclude."
            )
    return places, notes


def _range_notes(matrix: Matrix, options: Options) -> Iterator[str]:
    """Warn of a range of places whose ends look like the numbers that name the columns."""
    lists = {"--columns": options.columns or (), "--exclude": options.exclude or ()}
    ranges = [(flag, _RANGE.fullmatch(str(item))) for flag in lists for item in lists[flag]]
    for flag, found in ranges:
        if not found or (numbers := _numbers_of(matrix)) is None:
            continue
        ends = [int(end) for end in found.groups()[:2] if end]
        if ends and min(ends) > 0 and numbers.min() <= min(ends) <= numbers.max():
            places = slice(*(int(end) if end else None for end in found.groups()))
            taken = np.ma.compressed(numbers[places])
            what = f"those from {taken[0]:g} to {taken[-1]:g}" if taken.size else "none"
            yield (
                f"{flag} {found[0]} goes by the places of the columns, not by the numbers that "
                f"name them, so in {matrix.name} it means {what}. If you meant the names, give "
                "their places."
            )


def _numbers_of(matrix: Matrix) -> Array | None:
    """Return the numbers that name all the data's columns, unless they merely count them."""
    columns, grid = matrix.columns, matrix.columns.grid
    names: Sequence[Any] = columns.names or ()
    if not names and grid and len(grid.shape) == len(grid.coordinates) == 1:
        names = next(iter(grid.coordinates.values())).values.tolist()
    try:
        numbers = [np.nan if at in matrix.others else float(each) for at, each in enumerate(names)]
    except (TypeError, ValueError):
        return None
    offsets = np.array(numbers) - np.arange(len(numbers))
    return np.ma.masked_invalid(numbers) if (np.abs(offsets) > 1).any() else None


def _listed(items: Sequence[int | str], matrix: Matrix, flag: str) -> tuple[Array, list[int]]:
    """Return a mask of the columns that `items` stand for, and the places of those named singly."""
    total, by_name = matrix.columns.total, defaultdict(list)
    for place, name in enumerate(matrix.columns.names or ()):
        by_name[name].append(place)
    first = items[0]
    if len(items) == 1 and isinstance(first, str) and first[:1] == "@" and first not in by_name:
        items = paths.lines_of(first[1:], "columns")

    mask, one_by_one = np.zeros(total, bool), []
    for item in items:
        if isinstance(item, str) and item in by_name:  # before places, since names can be numbers
            if len(by_name[item]) > 1 and flag == "--columns":
                raise InputError(
                    f"{matrix.name} has several columns named {item!r}, at "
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
            raise InputError(f"{matrix.name} has no column {item!r} for {flag}. {remedy}")
    mask[one_by_one] = True
    return mask, one_by_one


def _elements_of(field: int | str, by_name: Mapping[str, list[int]]) -> list[int]:
    """Return the places of a record's field that is an array, and so makes several columns."""
    names = takewhile(by_name.__contains__, (f"{field}[{at}]" for at in count()))
    return [place for name in names for place in by_name[name]]
