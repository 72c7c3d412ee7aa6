"""This module finds, in another input, the columns that a model or the first input has."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from streampca import wording
from streampca.bind.row_labels.labelling import Measuring
from streampca.core.arrays import ABSENT, Array
from streampca.core.labels.columns import FLOAT32_ROUNDING, Columns, cells_in
from streampca.core.labels.labels import TEXT, as_numbers
from streampca.errors import InputError
from streampca.io.readers.matrix import Matrix

_MADE_UNIQUE = re.compile(r"-\d+$")  # as by anndata's `var_names_make_unique`


@dataclass(frozen=True)
class Wanted:
    """These are the columns to find in an input."""

    columns: Columns
    owner: str  # whose they are, for messages
    needed: Array | None = None  # positions among them; the others may be absent unremarked
    passed_over: Collection[str] = ()  # names that the owner had and did not select
    spanned: int | None = None  # how many columns its rows were normalised over, if they were
    measured: int | None = None  # how many its computed labels went by, if steps use those


@dataclass(frozen=True)
class Match:
    """A match says where one input has the wanted columns, and names those absent or extra."""

    take: Array  # the place of each wanted column, or `ABSENT`
    absent: tuple[str, ...] = ()
    extra: tuple[str, ...] = ()
    spanned: Array | None = None  # the places of all its numbers, if rows are normalised whole
    measuring: Measuring | None = None  # for any computed labels
    doubt: str = ""  # a clause for a warning, if they are matched by place against their labels

    @property
    def places_read(self) -> Array:
        return self.take[self.take != ABSENT] if self.spanned is None else self.spanned

    def among_read(self) -> Array:
        """Return `take` as positions in `places_read`."""
        present = self.take != ABSENT
        if self.spanned is None:
            return np.where(present, np.cumsum(present) - 1, ABSENT)
        return np.where(present, self.spanned.searchsorted(self.take), ABSENT)


def match(wanted: Wanted, matrix: Matrix, absent_columns: str) -> Match:
    """Find the wanted columns: by name where both sides have names, and otherwise by place."""
    columns, found = wanted.columns, matrix.columns
    if columns.names and found.names:
        matched = _by_name(wanted, matrix, absent_columns)
    else:
        matched = _by_number(wanted, matrix) or Match(_by_place(wanted, matrix))
    for place in matrix.others.keys() & set(matched.take.tolist()) if matrix.others else ():
        raise InputError(
            f"The column {found.label(place)} of {matrix.name} holds {matrix.others[place]}, and "
            f"for {wanted.owner} it holds numbers. Correct it, or leave it out with --exclude."
        )
    return matched


def in_common(
    columns: Columns, matched: Sequence[tuple[Matrix, Match]]
) -> tuple[Columns, list[tuple[Matrix, Match]], list[str]]:
    """Leave out the columns that any input lacks, and return the rest, their matches and a note."""
    takes = {id(each.take): each.take for _, each in matched}  # which many inputs may share
    everywhere = np.all([take != ABSENT for take in takes.values()], axis=0)
    if everywhere.all():
        return columns, list(matched), []
    if not everywhere.any():
        raise InputError("No column is in every input. Give --absent-columns zero or mean.")
    takes = {key: take[everywhere] for key, take in takes.items()}
    narrowed = [(m, replace(each, take=takes[id(each.take)], absent=())) for m, each in matched]
    dropped = [columns.label(at) for at in np.flatnonzero(~everywhere).tolist()]
    note = f"Left out, since some input lacks them: {wording.count(len(dropped), 'column')}"
    return (
        columns.only(np.flatnonzero(everywhere)),
        narrowed,
        [f"{note} ({wording.some(dropped)})."],
    )


def _by_number(wanted: Wanted, matrix: Matrix) -> Match | None:
    """Match names that are numbers, such as wavelengths, with the other side's coordinate."""
    columns, found = wanted.columns, matrix.columns
    if not (columns.names or found.names):
        return None
    ours, theirs = _numbers_of(columns), _numbers_of(found, matrix.others)
    if ours is None or theirs is None:
        return None
    order, tolerance = theirs.argsort(), FLOAT32_ROUNDING * np.abs(ours).max()
    take = order.take(theirs[order].searchsorted(ours - tolerance), mode="clip")
    if (np.abs(theirs[take] - ours) <= tolerance).all() and len(set(take.tolist())) == len(take):
        return Match(take)
    spelt = (
        wording.some([f"{n:g}" for n in each[~np.isnan(each)][:4]], 3) for each in (theirs, ours)
    )
    doubt = "columns labelled {} are taken by place for {}".format(*spelt)
    return Match(_by_place(wanted, matrix), doubt=f"{doubt} of {wanted.owner}")


def _numbers_of(columns: Columns, others: Collection[int] = ()) -> Array | None:
    """Return the numbers that label the columns, unless they merely count them from 0 or 1."""
    if columns.names:
        numbers = as_numbers(np.array(columns.names, TEXT))
    elif (own := columns.coordinate) and own.values.dtype.kind in "iuf":
        numbers = own.values[columns.places].astype(np.float64)
    else:
        return None
    numbers[list(others)] = np.nan
    given = np.delete(numbers, list(others))
    places = columns.places[: len(given)]
    merely_count = any(np.array_equal(given, places + first) for first in (0, 1))
    return None if merely_count or not np.isfinite(given).all() else numbers


def _by_place(wanted: Wanted, matrix: Matrix) -> Array:
    columns, found = wanted.columns, matrix.columns
    if columns.grid and found.grid and (difference := columns.grid.difference(found.grid)):
        cells = cells_in(columns.grid, found.grid)
        # It may hold all the same points, or just those that are selected.
        for some in (slice(None), columns.places):
            if cells is not None and len(cells[some]) == found.total and ABSENT not in cells[some]:
                return cells[columns.places]
        raise InputError(
            f"{matrix.name} is on another grid than {wanted.owner}: {difference}. Put the inputs "
            "on one grid."
        )
    if found.total == columns.total:
        return columns.places
    usable = np.setdiff1d(np.arange(found.total), list(matrix.others))
    if len(usable) == len(columns):  # just the selected columns
        return usable
    if len(usable) == columns.total:
        return usable[columns.places]
    selection = f", of which it uses {len(columns):,}" if len(columns) < columns.total else ""
    raise InputError(
        f"{matrix.name} has {wording.count(len(usable), 'column')}, but {wanted.owner} has "
        f"{columns.total:,}{selection}. Give inputs with the same columns."
    )


def _by_name(wanted: Wanted, matrix: Matrix, absent_columns: str) -> Match:
    columns, names, found = wanted.columns, wanted.columns.names, matrix.columns.names
    assert names is not None
    assert found is not None
    if matrix.former_names and set(names).isdisjoint(found):
        found = matrix.former_names
    if (found, matrix.columns.ids) == (names, columns.ids):
        return Match(np.arange(len(found)))
    take = _by_id(columns, matrix.columns)
    if take is None:
        if found == names:
            return Match(np.arange(len(found)))
        if len(found) == columns.total and _lie_in_place(columns, found):
            return Match(columns.places)
        take = _places_of_names(wanted, found, matrix.name)
    needed = range(len(names)) if wanted.needed is None else wanted.needed
    absent = tuple(repr(names[position]) for position in needed if take[position] == ABSENT)
    if len(absent) == len(needed):
        raise InputError(
            f"{matrix.name} has none of the columns of {wanted.owner}: it has "
            f"{wording.some(found, 3)} instead of {wording.some(names, 3)}. Name them alike."
        )
    is_for_a_model = wanted.needed is not None
    if absent and absent_columns in ("error", "drop-columns" if is_for_a_model else ""):
        others = "" if is_for_a_model else ", or drop-columns to use those that all inputs have"
        raise InputError(
            f"{matrix.name} lacks {wording.count(len(absent), 'column')} of {wanted.owner}: "
            f"{wording.some(absent)}. Give --absent-columns zero or mean to fill them in{others}."
        )
    known = {*take.tolist(), *matrix.others}
    extra = (name for at, name in enumerate(found) if at not in known)
    return Match(take, absent, tuple(repr(n) for n in extra if n not in wanted.passed_over))


def are_the_same(stored: Sequence[str], held: Sequence[str]) -> bool:
    """Tell whether two lists of names are equal, but for repeats that `held` has made unique."""
    return len(stored) == len(held) and all(
        one in (other, _MADE_UNIQUE.sub("", other)) for one, other in zip(stored, held, strict=True)
    )


def _lie_in_place(wanted: Columns, found: Sequence[str]) -> bool:
    """Tell whether each wanted name is at its own place, perhaps numbered as a repeat.

    Names such as NKX2-1 end in a number too, so others must be in place as they are.
    """
    names, there = wanted.names or (), [found[place] for place in wanted.places]
    numbered = {name for name, other in zip(names, there, strict=True) if name != other}
    return are_the_same(names, there) and numbered <= set(found) and 2 * len(numbered) < len(names)


def _by_id(wanted: Columns, found: Columns) -> Array | None:
    """Return the places of the wanted columns by their ids, unless names would find more."""
    ours, theirs = wanted.ids or (), found.ids or ()
    place_of = {each: place for place, each in enumerate(theirs)}
    if not (ours and theirs) or len(set(ours)) < len(ours) or len(place_of) < len(theirs):
        return None
    take = np.array([place_of.get(each, ABSENT) for each in ours])
    by_name = len(set(wanted.names or ()) & set(found.names or ()))
    return take if (take != ABSENT).sum() >= max(by_name, 1) else None


def _places_of_names(wanted: Wanted, found: Sequence[str], name: str) -> Array:
    """Return the place of each wanted name among `found`, and refuse any that is ambiguous."""
    names = wanted.columns.names or ()
    place_of = {each: place for place, each in enumerate(found)}
    ours, theirs, seen = Counter(names), Counter(found), Counter[str]()
    # Repeats are numbered in their order, which only a model of all the columns knows.
    if wanted.columns.index is None and len(theirs) == len(found):
        numbered = []
        for each in names:
            numbered.append(f"{each}-{seen[each]}" if seen[each] else each)
            seen[each] += 1
        repeats = set(numbered) - set(names)
        if repeats and repeats <= theirs.keys() and len(set(numbered)) == len(names):
            names, ours = tuple(numbered), Counter(numbered)
    if twice := [repr(each) for each in ours if max(ours[each], theirs[each]) > 1 and theirs[each]]:
        raise InputError(
            f"The columns of {name} and of {wanted.owner} differ, and cannot be matched by name "
            f"because of duplicate names: {wording.some(twice)}. Make the names unique on both "
            "sides, or give genes their ids in var/gene_ids."
        )
    return np.array([place_of.get(each, ABSENT) for each in names])
