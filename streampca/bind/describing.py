"""This module describes all of a job's inputs, with their columns chosen and matched."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress

import numpy as np

from streampca import wording
from streampca.bind.files import Chosen, chosen_inputs
from streampca.bind.input_notes import (
    idle_option_notes,
    match_notes,
    measuring_notes,
    option_notes,
    spanning_notes,
    units_notes,
)
from streampca.bind.matching import Match, Wanted, in_common, match
from streampca.bind.opening import Input, open_input
from streampca.bind.partitions import partitions_of
from streampca.bind.row_labels.cutting import Cutter, compared_rows
from streampca.bind.row_labels.labelling import Measuring
from streampca.bind.selection import Allowed, allowed_columns, choose_columns
from streampca.bind.stream import Stream
from streampca.core.arrays import Array
from streampca.core.blocks import ABSENT
from streampca.core.labels.columns import Columns, shared_attributes
from streampca.core.prepare.step import RowStep
from streampca.core.prepare.steps import step_kinds, wanted_kinds
from streampca.core.row_info import Picking
from streampca.errors import EmptyPartError, InputError, blaming
from streampca.io.conventions import column_weights
from streampca.io.readers.limits import check_name_lengths
from streampca.io.readers.matrix import COLUMN, Matrix, Reading, Rows
from streampca.io.sources.source import UnwrittenNote
from streampca.options.conditions import Condition
from streampca.options.table import Options
from streampca.storage.disk import Scratch
from streampca.storage.places import Place, overlapped
from streampca.stored import fingerprint


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """This is what the inputs' metadata tells, before anything slow is done."""

    name: str
    items: Sequence[Input]
    files: Sequence[str]  # the label `file` of each
    options: Options  # with any that they inherit from a model
    columns: Columns
    layout: str
    matched: Sequence[tuple[Matrix, Match]]
    notes: Sequence[str]
    column_conditions: Sequence[str] = ()  # those of `--where`
    inputs_excluded: int = 0  # by `--where`
    columns_excluded: int = 0  # by that, or because some input lacks them
    may_be_empty: bool = False  # whether they are only a part of the job, which has other rows
    spans: Sequence[tuple[int, int]] = ()  # the parts of a lone input that count as inputs
    needs_every_chunk: bool = False  # whether an array with unwritten chunks is refused

    @property
    def stream(self) -> Stream | None:
        return self.items[0] if isinstance(self.items[0], Stream) else None

    @cached_property
    def effective_options(self) -> Options:
        """These are the options, without the choice for absent columns if no input lacks any."""
        return self.options if self.absent else replace(self.options, absent_columns="error")

    @property
    def planned_columns(self) -> int:
        """This is the number of columns that the model is to span."""
        return min(len(self.columns), self.options.top_variable or len(self.columns))

    def lacking(self, option: str) -> list[str]:
        """Return the names of the inputs that have no values for a per-row option."""
        if getattr(self.options, option) is not None and not self.options.names_in(option):
            return []  # it holds the values for all of them
        return [matrix.name for matrix, _ in self.matched if option not in matrix.per_row]

    @property
    def rows(self) -> int | None:
        """This is the number of rows in all, or None if only reading them tells."""
        counts = [matrix.rows for matrix, _ in self.matched]
        return None if None in counts else sum(filter(None, counts))

    @property
    def absent(self) -> int:
        """This is the number of wanted columns that some input lacks."""
        return len({name for _, each in self.matched for name in each.absent})

    @property
    def ignored(self) -> int:
        """This is the number of columns that some input has beyond those wanted."""
        return len({name for _, each in self.matched for name in each.extra})

    @property
    def has_usual_axes(self) -> bool:
        return all(matrix.has_usual_axes for matrix, _ in self.matched)

    @property
    def are_lists(self) -> bool:
        """This is true if every input is a table's column of lists."""
        return all(matrix.alias for matrix, _ in self.matched)

    def identity(self) -> str:
        """Return a digest of which columns are taken from each input."""
        return fingerprint(
            enumerate(hashlib.sha256(each.take.tobytes()).digest() for _, each in self.matched)
        )

    @property
    def spanned(self) -> int | None:
        """This is how many columns rows are normalised over, if they are.

        It goes by the first input, or with `drop-columns` by the shortest, which a model must take.
        """
        counts = [len(each.spanned) for _, each in self.matched if each.spanned is not None]
        if not counts:
            return None
        return min(counts) if self.options.absent_columns == "drop-columns" else counts[0]

    @property
    def measured(self) -> int | None:
        """This is the number of columns behind any computed labels that steps go by."""
        adjusting = (kind.option for kind in step_kinds() if kind.needs_labels)
        names = (name for option in adjusting for name in self.options.names_in(option))
        measuring = self.matched[0][1].measuring
        is_used = measuring and any(name in measuring.shares for name in names)
        return len(measuring.places) if measuring and is_used else None

    def read(self, scratch: Scratch) -> tuple[list[Rows], list[str]]:
        """Open each input's chosen rows, without the columns that it lacks. Add any warnings."""
        opened, cutter = [], Cutter(self.options, scratch)
        labels = zip(self.files, partitions_of(self.items), strict=True)
        for (matrix, each), own in zip(self.matched, labels, strict=True):
            opened.append(rows := cutter.opened(matrix, each.places_read, each.measuring, *own))
            for note in (note for source in rows.sources for note in source.notes):
                if self.needs_every_chunk and isinstance(note, UnwrittenNote):
                    with blaming(matrix.address):
                        raise InputError(f"{note} If it is whole, set allow_missing_chunks = true.")
        return opened, [] if self.may_be_empty else cutter.verdict(opened, self.name)

    def pickings(self, chosen: Array | None) -> Iterator[tuple[Array | None, Picking]]:
        """Yield, for each input, the columns to take of what `read` gave, and the `Picking`.

        The columns are None where the steps need whole rows, and so pick afterwards. `chosen` are
        positions among `columns`. Consecutive inputs that match alike share their arrays.
        """
        last = None
        for _, each in self.matched:
            if last is None or not (each.take is last.take and each.spanned is last.spanned):
                last, take = each, each.among_read()[slice(None) if chosen is None else chosen]
                absent = np.flatnonzero(take == ABSENT) if ABSENT in take else None
                if each.spanned is None or np.array_equal(take, np.arange(len(each.spanned))):
                    found: tuple[Array | None, Picking] = take, Picking(absent=absent)
                else:
                    found = None, Picking(take, each.spanned, absent)
            yield found


def describe(items: Sequence[Input] | Chosen, how: Reading, wanted: Wanted | None = None) -> Inputs:
    """Open each input's metadata, and find the wanted columns in it.

    Without `wanted`, the options choose among the first input's columns.
    """
    count = len(items.items) + items.left_out if isinstance(items, Chosen) else len(items)
    how = replace(how, one_of_many=how.one_of_many or count > 1)
    chosen = items if isinstance(items, Chosen) else chosen_inputs(items, how)
    matched: list[tuple[Matrix, Match]] = []
    first: Allowed | None = None
    notes, is_for_a_model = list(chosen.notes), wanted is not None
    units = {wanted.columns.units: wanted.owner} if wanted else {}  # with the first to have each
    kept = []
    for at, matrix in enumerate(_opened(chosen.items, how)):
        if matrix is None:
            continue
        kept.append(at)
        units.setdefault(matrix.columns.units, matrix.name)
        notes += [*matrix.notes, *option_notes(matrix, how)]
        with blaming(matrix.address):
            conditions = _conditions_for(matrix, how.options, first)
            allowed = allowed_columns(matrix, conditions, strict=True)
            found = _matched(wanted, matrix, allowed, how) if wanted else None
        if wanted and found:
            wanted = _with_names_and_grid(wanted, matrix, found)
        else:
            places, selection_notes = choose_columns(matrix, how.options, allowed.mask)
            notes += selection_notes
            wanted, found = _wanted_of(matrix, places, how.options), Match(places)
        if not first:
            first, notes = allowed, notes + allowed.notes
        if any(kind.measures_rows() for kind in wanted_kinds(how.options, RowStep)):
            spanned = _spanned(matrix, found, allowed, wanted, how)
            # A model's rows are normalised over columns that it does not keep the names of.
            found = replace(found, spanned=spanned, extra=() if is_for_a_model else found.extra)
            notes += spanning_notes(matrix, found, wanted)
            wanted = replace(wanted, spanned=wanted.spanned or len(spanned))
        found = replace(found, measuring=Measuring.of(matrix))
        notes += measuring_notes(matrix, found, wanted)
        if matched and np.array_equal(found.take, (last := matched[-1][1]).take):
            same = found.spanned is None or np.array_equal(found.spanned, last.spanned)  # type: ignore[arg-type]
            found = replace(found, take=last.take, spanned=last.spanned if same else found.spanned)
        matched.append((_lean(matrix), found))
    if not (wanted and first):
        raise EmptyPartError(f"{chosen.items[0]} has no rows, nor has any other input. Give some.")
    described, columns = [matrix for matrix, _ in matched], wanted.columns
    name = described[0].name + (f" (and {len(matched) - 1:,} more)" if matched[1:] else "")
    if how.options.absent_columns == "drop-columns" and not is_for_a_model:
        columns, matched, dropping_notes = in_common(columns, matched)
        notes += dropping_notes
    notes += match_notes(matched, wanted.owner, how.options.absent_columns)
    notes += [*units_notes(units), *idle_option_notes(described, name, how)]
    return Inputs(
        name=name,
        items=[chosen.items[at] for at in kept],
        files=[chosen.files[at] for at in kept],
        options=how.options,
        columns=columns,
        layout=_layout_of(described),
        matched=matched,
        notes=notes,
        column_conditions=first.conditions,
        inputs_excluded=chosen.left_out,
        columns_excluded=int((~first.mask).sum()) + len(wanted.columns) - len(columns),
    )


def _opened(items: Sequence[Input], how: Reading) -> Iterator[Matrix | None]:
    """Describe each input, or yield None for an empty part of a dataset."""
    # Only the first input's mask and column weights are used, so the others need not have them.
    first_only = ("column_mask", "column_weights")
    later = replace(
        how,
        options=how.options.updated(dict.fromkeys(first_only)),
        aside=(*how.aside, *map(how.options.name_in, first_only)),
    )
    in_flight = items[0].most_requests if isinstance(items[0], Place) and items[1:] else 1

    def opened(at: int) -> Matrix | None:
        with suppress(EmptyPartError):
            return open_input(items[at], later if at else how)
        return None

    return overlapped(opened, range(len(items)), in_flight)


def _conditions_for(matrix: Matrix, options: Options, first: Allowed | None) -> list[Condition]:
    """Pass over a coordinate that chose the `first` input's columns, and has another name here."""
    settled = first.conditions if first and matrix.columns.grid else ()
    known = {COLUMN, *matrix.column_labels}
    return [each for each in options.conditions if each.name in known or str(each) not in settled]


def _lean(matrix: Matrix) -> Matrix:
    """Drop what only matching needs, since thousands of inputs must not each keep their names."""
    return replace(
        matrix,
        rows=None if compared_rows(matrix) else matrix.rows,
        columns=Columns(0),
        others={},
        mask=None,
        former_names=None,
        column_labels=dict.fromkeys(matrix.column_labels, ()),
        known_labels=(),
    )


def _wanted_of(matrix: Matrix, places: Array, options: Options) -> Wanted:
    """Return the first input's chosen columns, as what to find in the others."""
    columns = _with_given_weights(matrix, options).only(places)
    check_name_lengths(
        [*(columns.names or ()), *(columns.ids or ())], f"{matrix.name} has a column"
    )
    return Wanted(columns, matrix.name, passed_over=set(matrix.columns.names or ()))


def _matched(wanted: Wanted, matrix: Matrix, allowed: Allowed, how: Reading) -> Match:
    """Find the wanted columns in an input, and refuse conditions that would cut some of them."""
    options, names = how.options, matrix.columns.names or ()
    cut = ~(allowed.mask & allowed_columns(matrix, how.repeated, strict=False).mask)
    if names and cut.any():
        wanted = replace(wanted, passed_over={*wanted.passed_over, *compress(names, cut)})
    found = match(wanted, matrix, options.absent_columns)
    lost = np.flatnonzero(~allowed.mask[found.take] & (found.take != ABSENT))
    if lost.size and options.absent_columns == "drop-columns" and wanted.needed is None:
        return replace(found, take=np.where(allowed.mask[found.take], found.take, ABSENT))
    if lost.size:
        raise InputError(
            f"--where leaves out {wording.count(lost.size, 'column')} of {matrix.name} that "
            f"{wanted.owner} uses: {wording.some([wanted.columns.label(at) for at in lost[:5]])}. "
            "A model's own conditions on columns are repeated unasked, and in a fit they must "
            "choose the same columns in every input."
        )
    return found


def _spanned(matrix: Matrix, found: Match, allowed: Allowed, wanted: Wanted, how: Reading) -> Array:
    """Return the places of the columns that count towards a row's total or length."""
    counts = allowed.mask & allowed_columns(matrix, how.repeated, strict=False).mask
    if how.repeated and wanted.spanned == len(wanted.columns):  # whatever this input's labels say
        counts[...] = False
    counts[found.take[found.take != ABSENT]] = True
    counts[list(matrix.others)] = False
    return np.flatnonzero(counts)


def _layout_of(matrices: Sequence[Matrix]) -> str:
    """Say what is taken as rows and columns, once for all the inputs that are read alike."""
    if len(matrices) == 1:
        return matrices[0].layout
    alike = defaultdict(list)
    for matrix in matrices:
        alike[matrix.layout.replace(f" ({matrix.row_shape})", "", 1)].append(matrix.name)
    if len(alike) == 1:
        return f"in all {len(matrices):,} inputs, {next(iter(alike))}"
    return ". ".join(f"In {wording.some(names, 2)}, {layout}" for layout, names in alike.items())


def _with_given_weights(matrix: Matrix, options: Options) -> Columns:
    """Return the input's columns, with any weights that were given as values from Python."""
    if options.column_weights is None or options.name_in("column_weights"):
        return matrix.columns
    weights = column_weights.given(
        options.column_weights, matrix.columns, matrix.others, matrix.name
    )
    return replace(matrix.columns, weights=weights)


def _with_names_and_grid(wanted: Wanted, matrix: Matrix, found: Match) -> Wanted:
    """Add names, units or a grid that only a later input has, to check those after it against."""
    columns, own = wanted.columns, matrix.columns
    if own.names and not columns.names:
        columns = replace(columns, names=tuple(own.names[place] for place in found.take))
    if own.units and not columns.units:
        columns = replace(columns, units=own.units)
    if columns.attributes and own.attributes not in (None, columns.attributes):
        columns = replace(columns, attributes=shared_attributes([columns, own]))
    has_coordinates = columns.grid is not None and bool(columns.grid.coordinates)
    if own.grid and own.total == columns.total and not has_coordinates:
        grid = own.grid if own.grid.coordinates else columns.grid or own.grid
        columns = replace(columns, grid=grid)
    return wanted if columns is wanted.columns else replace(wanted, columns=columns)
