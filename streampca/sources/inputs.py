"""All of a job's inputs, with their columns chosen and brought into line."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from streampca import wording
from streampca.core.arrays import Floats
from streampca.core.columns import Columns
from streampca.core.labels import Labels, stacked
from streampca.overlap import overlapped
from streampca.sources.matching import Match, Wanted, match
from streampca.sources.matrix import Matrix, Reading, Rows
from streampca.sources.opening import Input, open_input
from streampca.sources.places import Place, fingerprint
from streampca.sources.scratch import Scratch
from streampca.sources.selected import ABSENT, selected
from streampca.sources.selection import choose_columns
from streampca.sources.source import Source


@dataclass(frozen=True)
class Described:
    """Known from the inputs' metadata, before anything slow is done."""

    name: str
    columns: Columns
    layout: str
    matched: Sequence[tuple[Matrix, Match]]
    notes: Sequence[str]

    @property
    def rows(self) -> int | None:
        counts = [matrix.rows for matrix, _ in self.matched]
        return None if None in counts else sum(filter(None, counts))

    @property
    def absent(self) -> int:
        return len({name for _, each in self.matched for name in each.absent})

    @property
    def ignored(self) -> int:
        return len({name for _, each in self.matched for name in each.extra})

    @property
    def has_usual_axes(self) -> bool:
        return all(matrix.has_usual_axes for matrix, _ in self.matched)

    @property
    def are_lists(self) -> bool:
        """Whether each input is a table's column of lists."""
        return all(matrix.alias for matrix, _ in self.matched)

    def identity(self) -> str:
        """A digest of which columns are taken from each input."""
        return fingerprint(
            enumerate(hashlib.sha256(each.take.tobytes()).digest() for _, each in self.matched)
        )

    def read(self, scratch: Scratch) -> list[Rows]:
        """Each input's rows, without the columns that it lacks."""
        return [
            matrix.read(each.take[each.take != ABSENT], scratch) for matrix, each in self.matched
        ]

    def completed(self, opened: Sequence[Rows], fill: Floats) -> Iterator[Source]:
        """The sources of `opened`, with `fill` standing in for absent columns."""
        for (_, each), rows in zip(self.matched, opened, strict=True):
            absent = each.take == ABSENT
            if not absent.any():
                yield from rows.sources
                continue
            take = np.where(absent, ABSENT, np.cumsum(~absent) - 1)
            yield from (selected(source, take, fill[absent]) for source in rows.sources)


def describe(items: Sequence[Input], how: Reading, wanted: Wanted | None = None) -> Described:
    """Without `wanted`, the options choose among the first input's columns."""
    # Only the first input's mask is used, so the others need not have one.
    unmasked = how.options.model_copy(update={"column_mask": None})
    later = replace(how, options=unmasked, aside=how.options.column_mask)
    in_flight = items[0].most_requests if isinstance(items[0], Place) and items[1:] else 1
    matrices = overlapped(
        lambda at: open_input(items[at], later if at else how), range(len(items)), in_flight
    )

    matched: list[tuple[Matrix, Match]] = []
    notes: list[str] = []
    for matrix in matrices:
        notes += matrix.notes
        if how.options.na_values and not matrix.is_text and "na_values" not in how.inherited:
            notes.append(f"{matrix.name} is no text table, so --na-values does nothing to it.")
        if wanted is None:
            places, selection_notes = choose_columns(matrix, how.options)
            notes += selection_notes
            wanted = Wanted(
                matrix.columns.only(places), matrix.name, None, set(matrix.columns.names or ())
            )
            found = Match(places)
        else:
            found = match(wanted, matrix, how.options.absent_columns)
            wanted = _enriched(wanted, matrix, found)
        if matched and np.array_equal(found.take, matched[-1][1].take):
            found = replace(found, take=matched[-1][1].take)
        # Thousands of inputs must not each keep their names and coordinates.
        matched.append((replace(matrix, columns=Columns(0), others={}, mask=None), found))
    assert wanted is not None
    first = matched[0][0]
    name = f"{first.name} (and {len(matched) - 1:,} more)" if matched[1:] else first.name
    notes += _match_notes(matched, wanted.owner, how.options.absent_columns)
    return Described(name, wanted.columns, first.layout, matched, notes)


def shared_labels(inputs: Iterable[Rows]) -> list[Labels]:
    """The labels that every one of the inputs has."""
    by_name = [{each.name: each for each in rows.labels} for rows in inputs]
    names = [name for name in by_name[0] if all(name in own for own in by_name)]
    return [stacked([own[name] for own in by_name]) for name in names]


def _enriched(wanted: Wanted, matrix: Matrix, found: Match) -> Wanted:
    """Names or a grid that only a later input has must still be checked against those after it."""
    columns, own = wanted.columns, matrix.columns
    if own.names and not columns.names:
        columns = replace(columns, names=tuple(own.names[place] for place in found.take))
    has_coordinates = columns.grid is not None and bool(columns.grid.coordinates)
    if own.grid and own.total == columns.total and not has_coordinates:
        columns = replace(
            columns, grid=own.grid if own.grid.coordinates else columns.grid or own.grid
        )
    return wanted if columns is wanted.columns else replace(wanted, columns=columns)


def _match_notes(
    matched: Sequence[tuple[Matrix, Match]], owner: str, absent_columns: str
) -> list[str]:
    alike = defaultdict(list)
    for matrix, each in matched:
        if each.extra:
            count = wording.count(len(each.extra), "extra column")
            alike[
                f"{count} that {owner} does not use, and so ignored: {wording.some(each.extra)}"
            ].append(matrix.name)
        if each.absent:
            count = f"{wording.count(len(each.absent), 'column')} of {owner} absent"
            filled = "zero" if absent_columns == "zero" else "the mean"
            alike[f"{count}, and filled with {filled}: {wording.some(each.absent)}"].append(
                matrix.name
            )
    notes = [f"{wording.some(names, 3)}: {text}." for text, names in alike.items()]
    units = {matrix.units: matrix.name for matrix, _ in reversed(matched) if matrix.units}
    if len(units) > 1:
        spelt = wording.some([f"{unit} for {name}" for unit, name in units.items()])
        notes.append(f"The inputs differ in their units, and nothing is converted: {spelt}.")
    return notes
