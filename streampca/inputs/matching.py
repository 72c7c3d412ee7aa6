"""This module finds, in another input, the columns that a model or the first input has."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from streampca import wording
from streampca.core.arrays import Array
from streampca.core.blocks import ABSENT
from streampca.core.labels.columns import Columns
from streampca.errors import InputError
from streampca.formats.matrix import Matrix


@dataclass(frozen=True)
class Wanted:
    """These are the columns to find in an input."""

    columns: Columns
    owner: str  # whose they are, for messages
    needed: Array | None = None  # positions among them; the others may be absent unremarked
    passed_over: Collection[str] = ()  # names that the owner had and did not select
    spanned: int | None = None  # how many columns its rows were normalised over, if they were


@dataclass(frozen=True)
class Match:
    """A match says where one input has the wanted columns, and names those absent or extra."""

    take: Array  # the place of each wanted column, or `ABSENT`
    absent: tuple[str, ...] = ()
    extra: tuple[str, ...] = ()
    spanned: Array | None = None  # the places of all its numbers, if rows are normalised whole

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
        matched = Match(_by_place(wanted, matrix))
    for place in matrix.others.keys() & set(matched.take.tolist()) if matrix.others else ():
        raise InputError(
            f"The column {found.label(place)} of {matrix.name} holds {matrix.others[place]}, and "
            f"for {wanted.owner} it holds numbers. Correct it, or leave it out with --exclude."
        )
    return matched


def _by_place(wanted: Wanted, matrix: Matrix) -> Array:
    columns, found = wanted.columns, matrix.columns
    if columns.grid and found.grid and (difference := columns.grid.difference(found.grid)):
        raise InputError(
            f"{matrix.name} is on another grid than {wanted.owner}: {difference}. Put the inputs "
            "on one grid, with its axes in the same order and direction."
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
    if found == names:
        return Match(np.arange(len(found)))
    if len(found) == columns.total and tuple(found[place] for place in columns.places) == names:
        return Match(columns.places)

    place_of = {name: place for place, name in enumerate(found)}
    ours, theirs = Counter(names), Counter(found)
    if twice := [repr(name) for name in ours if max(ours[name], theirs[name]) > 1 and theirs[name]]:
        raise InputError(
            f"The columns of {matrix.name} and of {wanted.owner} differ, and cannot be matched by "
            f"name because of duplicate names: {wording.some(twice)}. Make the names unique."
        )
    take = np.array([place_of.get(name, ABSENT) for name in names])
    needed = range(len(names)) if wanted.needed is None else wanted.needed
    absent = tuple(repr(names[position]) for position in needed if take[position] == ABSENT)
    if len(absent) == len(needed):
        raise InputError(
            f"{matrix.name} has none of the columns of {wanted.owner}: it has "
            f"{wording.some(found, 3)} instead of {wording.some(names, 3)}. Name them alike."
        )
    if absent and absent_columns == "error":
        raise InputError(
            f"{matrix.name} lacks {wording.count(len(absent), 'column')} of {wanted.owner}: "
            f"{wording.some(absent)}. Give --absent-columns zero or mean to fill them in."
        )
    known = {*names, *wanted.passed_over}
    extra = (
        repr(name) for at, name in enumerate(found) if name not in known and at not in matrix.others
    )
    return Match(take, absent, tuple(extra))
