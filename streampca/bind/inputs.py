"""`bind`: all of a job's inputs, with their rows labelled and their columns chosen and matched."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from streampca import wording
from streampca.bind.arrays import BoundArray
from streampca.bind.clocks import TimeAxis
from streampca.bind.columns import (
    Allowed,
    Match,
    allowed_columns,
    choose_columns,
    match_allowed,
    spanned_columns,
    spanning_notes,
    wanted_of,
    with_names_and_grid,
)
from streampca.bind.filtering import ComputedLabels, RowFilter
from streampca.bind.lookalikes import Lookalikes
from streampca.bind.notes import is_among_values, option_notes, unapplied_scale, units_notes
from streampca.bind.opening import (
    Chosen,
    Input,
    Partition,
    bind_input,
    chosen_inputs,
    partitions_of,
)
from streampca.bind.row_table import RowTable, labelled_alike
from streampca.bind.spec import COLUMN, Spec, Wanted, missing_numbers
from streampca.bind.stream import Stream
from streampca.bind.tables import NoVectorsError
from streampca.core.arrays import ABSENT, Array, Picking
from streampca.core.labels.columns import Columns
from streampca.core.labels.labels import typed_like
from streampca.core.prepare.steps import RowStep, wanted_kinds
from streampca.errors import EmptyPartError, InputError, blaming
from streampca.findings import DoubtError, Finding, Grade, finding
from streampca.io.labelled import Deferred
from streampca.io.sources.source import Source, with_harmless_fill
from streampca.io.sources.views import other_alleles, selected
from streampca.options.parsing import flag
from streampca.options.readers import Condition
from streampca.options.table import ROWS, Options, Role
from streampca.storage.disk import Scratch
from streampca.storage.fetching import overlapped
from streampca.storage.places import Place
from streampca.stored import fingerprint

_BUDGET_TO_DESCRIBE_ONE_MORE = 50_000_000  # input at a time, which may be fetched whole


@dataclass(frozen=True, kw_only=True)
class BoundInput:
    """What is kept of each input once its columns are matched, since there may be thousands.

    It has no `sources` until it is opened.
    """

    name: str
    address: str | None  # of its file
    values: Deferred
    match: Match
    row_table: RowTable
    computed: ComputedLabels | None
    time_axis: TimeAxis | None
    revised: int  # as for a `LabelledArray`
    sources: Sequence[Source] = ()

    @property
    def count(self) -> int:
        """The number of rows that have been opened."""
        return sum(source.shape[0] for source in self.sources)

    def opened(self, file: str, keys: Partition, rows: RowFilter, scratch: Scratch) -> "BoundInput":
        """Open the matched columns of the rows that pass, with all the labels that options name."""
        computed, columns = self.computed, self.match.places_read
        read = computed.places if computed else columns
        found = self.values.read(read, self.row_table.table_columns, scratch)
        sources, table = found.sources, self.row_table.opened(found, file, keys)
        if computed:  # of just those rows that can still be wanted
            candidates = rows.applied(sources, table, unknown=computed.shares)
            table = table.plus(computed.labels(*candidates, scratch))
            sources = [selected(each, read.searchsorted(columns)) for each in sources]
        if self.match.flipped is not None:
            sources = [other_alleles(s, np.isin(columns, self.match.flipped)) for s in sources]
        sources, table = rows.applied(sources, table)
        return replace(self, sources=sources, row_table=table)


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """A job's inputs, as their metadata and the options describe them."""

    name: str
    items: Sequence[Input]
    files: Sequence[str]  # the label `file` of each
    bound: Sequence[BoundInput]
    first: BoundArray  # whose columns the options chose among
    options: Options  # with any that they inherit from a model
    answers: frozenset[str]  # the doubts that those, or the model, have settled
    columns: Columns
    layout: str
    notes: Sequence[Finding]
    has_usual_axes: bool  # as for a `BoundArray`, of them all
    are_lists: bool  # whether each is a table's column of vectors
    column_conditions: Sequence[str] = ()  # those of `--where`
    pending: Sequence[Condition] = ()  # those that wait for a census, after which it is `narrowed`
    asked: Array | None = None  # the places of the columns to fit, if more are there for that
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
        """The options, without the choice for absent columns if no input lacks any."""
        return self.options if self.absent else replace(self.options, absent_columns="error")

    @property
    def planned_columns(self) -> int:
        """The number of columns that the model is to span."""
        count = len(self.columns if self.asked is None else self.asked)
        return min(count, self.options.top_variable or count)

    def narrowed(self, passing: Array) -> "Inputs":
        """Cut opened inputs down to the `passing` columns, as if they had never had the others."""
        are_asked = True if self.asked is None else np.isin(self.columns.places, self.asked)
        if not (kept := np.flatnonzero(passing & are_asked)).size:
            raise InputError(f"The selection leaves none of the columns of {self.name}. Widen it.")
        columns, spanned = self.columns.only(kept), self.columns.only(np.flatnonzero(passing))
        matches: dict[tuple[int, int], tuple[Match, Array]] = {}  # which many inputs may share
        bound = []
        for each in self.bound:
            key = id(each.match.take), id(each.match.spanned)
            found, read = matches[key] = matches.get(key) or each.match.narrowed(kept, passing)
            own = replace(each.match, take=found.take, spanned=found.spanned)
            bound.append(
                replace(each, match=own, sources=[selected(s, read) for s in each.sources])
            )
        return replace(
            self,
            bound=bound,
            columns=replace(columns, spanned=spanned) if self.spanned else columns,
            pending=(),
            asked=None,
            columns_excluded=self.columns_excluded + len(passing) - len(spanned),
        )

    def lacking(self, option: str) -> list[str]:
        """Return the names of the inputs that have no values for a per-row option."""
        if getattr(self.options, option) is not None and not self.options.names_in(option):
            return []  # it holds the values for all of them
        return [
            each.name
            for each in self.bound
            if all(reference.option != option for reference in each.row_table.references)
        ]

    @property
    def rows(self) -> int | None:
        """The number of rows in all, or None if only reading them tells."""
        tables = (each.row_table for each in self.bound)
        counts = [None if table.filters else table.count for table in tables]
        return None if None in counts else sum(filter(None, counts))

    @property
    def absent(self) -> int:
        """The number of wanted columns that some input lacks."""
        return len({name for each in self.bound for name in each.match.absent})

    @property
    def ignored(self) -> int:
        """The number of columns that some input has beyond those wanted."""
        return len({name for each in self.bound for name in each.match.extra})

    @property
    def spanned(self) -> int | None:
        """The number of columns in a row's total or norm, or None if no step normalises rows.

        It goes by the first input, or with `drop-columns` by the shortest, which a model must take.
        """
        counts = [len(each.match.spanned) for each in self.bound if each.match.spanned is not None]
        if not counts:
            return None
        return min(counts) if self.options.absent_columns == "drop-columns" else counts[0]

    @property
    def measured(self) -> int | None:
        """The number of columns behind any computed labels that steps go by."""
        computed = self.bound[0].computed
        adjusting = self.bound[0].row_table.with_role(Role.GROUP, Role.COVARIATE)
        is_used = computed and any(each.name in computed.shares for each in adjusting)
        return len(computed.places) if computed and is_used else None

    def identity(self) -> str:
        """Return a digest of which columns are taken from each input."""
        digests = (hashlib.sha256(each.match.take.tobytes()).digest() for each in self.bound)
        return fingerprint(enumerate(digests))

    def opened(self, scratch: Scratch) -> tuple["Inputs", list[Finding]]:
        """Open each input's chosen rows, and return them with any warnings about the conditions."""
        opened, rows = [], RowFilter(self.options, scratch)
        for each, file, keys in zip(self.bound, self.files, partitions_of(self.items), strict=True):
            with blaming(each.address):
                opened.append(each.opened(file, keys, rows, scratch))
                sources = list(map(self._with_chunks_judged, opened[-1].sources))
            opened[-1] = replace(opened[-1], sources=sources)
        tables = [each.row_table for each in opened]
        notes = [] if self.may_be_empty else rows.verdict(tables, self.name)
        return replace(self, bound=_typed_alike(opened)), notes

    def _with_chunks_judged(self, source: Source) -> Source:
        """Refuse missing chunks if every one is needed, or else pass any that are harmless."""
        if not (missing := [each for each in source.notes if each.key == "missing-chunks"]):
            return source
        if self.needs_every_chunk:
            raise DoubtError.of(missing)
        if missing[0].grade == Grade.FACT or not is_among_values(
            missing[0].details["fill"], source
        ):
            return source
        return replace(source, notes=with_harmless_fill(source.notes))

    def pickings(self, chosen: Array | None) -> Iterator[tuple[Array | None, Picking]]:
        """Yield, for each input, the columns to take of its sources, and the `Picking`.

        The columns are None where the steps need whole rows, and so pick afterwards. `chosen` are
        positions among `columns`. Consecutive inputs that match alike share their arrays.
        """
        last = None
        for each in (own.match for own in self.bound):
            if last is None or not (each.take is last.take and each.spanned is last.spanned):
                last, take = each, each.among_read()[slice(None) if chosen is None else chosen]
                absent = np.flatnonzero(take == ABSENT) if ABSENT in take else None
                if each.spanned is None or np.array_equal(take, np.arange(len(each.spanned))):
                    found: tuple[Array | None, Picking] = take, Picking(absent=absent)
                else:
                    found = None, Picking(take, each.spanned, absent)
            yield found


def bind(items: Sequence[Input] | Chosen, spec: Spec) -> Inputs:
    """Read each input's metadata, and find in it the wanted columns and row labels."""
    count = len(items.items) + items.left_out if isinstance(items, Chosen) else len(items)
    spec = replace(spec, one_of_many=True) if count > 1 else spec
    chosen = items if isinstance(items, Chosen) else chosen_inputs(items, spec)
    matcher, kept, inputs = _Matcher(spec), list[int](), list[BoundInput]()
    for at, bound in enumerate(_each_bound(chosen.items, spec)):
        if bound:
            kept.append(at)
            inputs.append(matcher.add(bound))
    if not inputs:
        raise EmptyPartError(f"{chosen.items[0]} has no rows, nor has any other input. Give some.")
    name = inputs[0].name + (f" (and {len(inputs) - 1:,} more)" if inputs[1:] else "")
    wanted, allowed = matcher.wanted, matcher.allowed
    columns, notes = wanted.columns, [*chosen.notes, *matcher.notes]
    if spec.options.absent_columns == "drop-columns" and not spec.wanted:
        columns, inputs, dropping_notes = _in_common(columns, inputs)
        notes += dropping_notes
    notes += _match_notes(inputs, wanted.owner, spec)
    return Inputs(
        name=name,
        items=[chosen.items[at] for at in kept],
        files=[chosen.files[at] for at in kept],
        bound=inputs,
        first=matcher.first,
        options=spec.options,
        answers=spec.answers,
        columns=columns,
        layout=matcher.layout(),
        notes=[*notes, *matcher.unit_notes(), *matcher.idle_option_notes(name)],
        has_usual_axes=matcher.has_usual_axes,
        are_lists=matcher.are_lists,
        column_conditions=allowed.conditions,
        pending=() if spec.model else allowed.pending,
        asked=matcher.asked,
        inputs_excluded=chosen.left_out,
        columns_excluded=int((~allowed.mask).sum()) + len(wanted.columns) - len(columns),
    )


def _each_bound(items: Sequence[Input], spec: Spec) -> Iterator[BoundArray | None]:
    """Bind each input, several at once where that helps. Yield None for a dataset's empty part."""
    # Only the first input's mask and column weights are used, so the others need not have them.
    first_only, later = ("column_mask", "column_weights"), spec
    if items[1:]:
        aside = *spec.aside, *map(spec.options.name_in, first_only)
        later = replace(spec.with_options(**dict.fromkeys(first_only)), aside=aside)
    lookalikes = Lookalikes(later)
    in_flight = items[0].most_requests if isinstance(items[0], Place) and items[1:] else 1
    if budget := spec.options.memory:
        in_flight = min(in_flight, max(int(budget) // _BUDGET_TO_DESCRIBE_ONE_MORE, 4))

    @cache
    def vectors_elsewhere() -> Wanted | None:
        """Return the columns of the first input whose vectors are not all null."""
        for item in (each for each in items if isinstance(each, Place)):
            with suppress(EmptyPartError, NoVectorsError):
                return Wanted((found := bind_input(item, later)).columns, found.name)
        return None

    def bound(at: int) -> BoundArray | None:
        with suppress(EmptyPartError):
            try:
                return lookalikes.bind(items[at]) if at else bind_input(items[at], spec)
            except NoVectorsError:
                own = replace(later if at else spec, wanted=vectors_elsewhere())
                return bind_input(items[at], own)
        return None

    return overlapped(bound, range(len(items)), in_flight)


class _Matcher:
    """What the inputs so far have shown, against which each further one is matched."""

    first: BoundArray
    allowed: Allowed  # of the first
    wanted: Wanted
    asked: Array | None = None  # as for `Inputs`

    def __init__(self, spec: Spec) -> None:
        self._spec, self.notes = spec, list[Finding]()
        self._last: Match | None = None
        self.units = {spec.wanted.columns.units: spec.wanted.owner} if spec.wanted else {}
        self._scales: dict[str, str] = {}  # and the first input that has each
        self.has_usual_axes = self.are_lists = True
        self._takes_dataset = self._has_text = False
        self._layouts: dict[str, list[str]] = defaultdict(list)  # the inputs that have each
        self._is_normalised = any(k.measures_rows() for k in wanted_kinds(spec.options, RowStep))

    def add(self, bound: BoundArray) -> BoundInput:
        """Match one more input."""
        self._tally(bound)
        with blaming(bound.address):
            found = self._match(bound)
        if (last := self._last) and np.array_equal(found.take, last.take):  # so share the arrays
            is_same = found.spanned is None or np.array_equal(found.spanned, last.spanned)  # type: ignore[arg-type]
            found = replace(
                found, take=last.take, spanned=last.spanned if is_same else found.spanned
            )
        self._last, computed = found, ComputedLabels.of(bound)
        self.notes += _computed_notes(bound, computed, self.wanted)
        return BoundInput(
            name=bound.name,
            address=bound.address,
            values=bound.values,
            match=found,
            row_table=bound.row_table,
            computed=computed,
            time_axis=TimeAxis.of(bound),
            revised=bound.array.revised,
        )

    def layout(self) -> str:
        """Say what is taken as rows and columns, once for all the inputs that are read alike."""
        (layout, names), *others = self._layouts.items()
        if others:
            return ". ".join(
                f"In {wording.some(n, 2)}, {text}" for text, n in self._layouts.items()
            )
        return f"in all {len(names):,} inputs, {layout}" if names[1:] else self.first.layout

    def unit_notes(self) -> list[Finding]:
        """Doubt inputs that differ in their units, or in a scale that is not applied."""
        scales = [f"{scale} for {name}" for scale, name in self._scales.items()]
        differing = [finding("units.scale", scales=wording.some(scales))] if scales[1:] else []
        return units_notes(self.units) + differing

    def idle_option_notes(self, name: str) -> list[Finding]:
        """Warn of options that the user gave, and that do nothing to any of the inputs."""
        options, notes = self._spec.options, []
        given = options.given(options.given_names - self._spec.inherited)
        if (given.get("dataset") or "").strip("/") and not self._takes_dataset:
            hint = "Choose a table's columns with --columns." if self.first.is_table else "Drop it."
            notes.append(finding("idle-options.dataset", input=name, hint=hint))
        if given and not self._has_text:
            idle = [
                flag(each) for each in ROWS if each in given and ROWS[each].panel == "Text tables"
            ]
            if "na_values" in given and not missing_numbers(options):
                idle.append("--na-values")
            notes += [finding("idle-text-option", input=name, flag=each) for each in idle]
        return notes

    def _tally(self, bound: BoundArray) -> None:
        self.units.setdefault(bound.columns.units, bound.name)
        self._scales.setdefault(unapplied_scale(bound.notes), bound.name)
        self.notes += [
            *bound.notes,
            *option_notes(replace(bound.array, name=bound.name), self._spec),
        ]
        self.has_usual_axes &= bound.has_usual_axes
        self.are_lists &= bound.array.vector_column is not None
        self._takes_dataset |= bound.array.is_one_of_several
        self._has_text |= bound.is_text
        any_length = re.sub(r" \([\d, x]+\)$", "", bound.rows_text)
        self._layouts[f"rows are {any_length}; columns are {bound.columns_text}"].append(bound.name)

    def _match(self, bound: BoundArray) -> Match:
        """Choose among the first input's columns, unless some are wanted already, or find those."""
        spec, is_first = self._spec, self._last is None
        # A coordinate that chose the first input's columns may have another name here.
        settled = self.allowed.conditions if not is_first and bound.columns.grid else ()
        known = {COLUMN, *bound.column_labels}
        conditions = [
            c for c in spec.options.conditions if c.name in known or str(c) not in settled
        ]
        allowed = allowed_columns(bound, conditions, strict=True)
        if wanted := spec.wanted if is_first else self.wanted:
            found = match_allowed(wanted, bound, allowed, spec)
            wanted = with_names_and_grid(wanted, bound, found)
        elif spec.labels_alone:
            wanted, found = wanted_of(bound, none := np.zeros(0, int), spec.options), Match(none)
        else:
            places, notes = choose_columns(bound, spec.options, allowed.mask)
            self.notes += notes
            if allowed.pending and self._is_normalised:  # the others count too, if they pass
                numbers = np.setdiff1d(np.flatnonzero(allowed.mask), list(bound.others))
                self.asked, places = places, numbers
            wanted, found = wanted_of(bound, places, spec.options), Match(places)
        if is_first:
            self.first, self.allowed = bound, allowed
            self.notes += allowed.notes
        if self._is_normalised:
            spanned = spanned_columns(bound, found, allowed, wanted, spec)
            # A model's rows are normalised over columns that it does not keep the names of.
            found = replace(found, spanned=spanned, extra=() if spec.wanted else found.extra)
            self.notes += spanning_notes(bound, found, wanted)
            wanted = replace(wanted, spanned=wanted.spanned or len(spanned))
        self.wanted = wanted
        return found


def _in_common(
    columns: Columns, inputs: Sequence[BoundInput]
) -> tuple[Columns, list[BoundInput], list[Finding]]:
    """Leave out the columns that any input lacks, and return the rest, the inputs and a note."""
    takes = {id(each.match.take): each.match.take for each in inputs}  # which many may share
    everywhere = np.all([take != ABSENT for take in takes.values()], axis=0)
    if everywhere.all():
        return columns, list(inputs), []
    if not everywhere.any():
        raise InputError("No column is in every input. Give --absent-columns zero or mean.")
    takes = {key: take[everywhere] for key, take in takes.items()}
    narrowed = [
        replace(each, match=replace(each.match, take=takes[id(each.match.take)], absent=()))
        for each in inputs
    ]
    dropped = [columns.label(at) for at in np.flatnonzero(~everywhere).tolist()]
    count, names = wording.count(len(dropped), "column"), wording.some(dropped)
    note = finding("unshared-columns", count=count, columns=names)
    return columns.only(np.flatnonzero(everywhere)), narrowed, [note]


def _typed_alike(opened: Sequence[BoundInput]) -> list[BoundInput]:
    """Give labels that are null throughout one input the type that they have in another."""
    all_labels = [labels for each in opened for labels in each.row_table.labels]
    typed = {each.name: each for each in all_labels if not each.is_void}

    def alike(table: RowTable) -> RowTable:
        labels = (typed_like(e, typed.get(e.name, e)) if e.is_void else e for e in table.labels)
        return replace(table, labels=list(labels))

    tables = labelled_alike([alike(each.row_table) for each in opened])
    return [replace(each, row_table=table) for each, table in zip(opened, tables, strict=True)]


def _computed_notes(
    bound: BoundArray, computed: ComputedLabels | None, wanted: Wanted
) -> list[Finding]:
    """Warn if the labels that a model adjusts for are computed from other columns here."""
    if not (wanted.measured and computed) or wanted.measured == len(computed.places):
        return []
    return [
        finding(
            "row-totals.computed",
            labels=wording.some(list(computed.shares)),
            input=bound.name,
            count=wording.count(len(computed.places), "column"),
            owner=wanted.owner,
            other=wanted.measured,
        )
    ]


def _match_notes(inputs: Sequence[BoundInput], owner: str, spec: Spec) -> Iterator[Finding]:
    """Yield findings about columns that do not match, once for all inputs alike."""

    def alike(field: str) -> Iterator[tuple[Any, str]]:
        names = defaultdict(list)
        for each in inputs:
            names[getattr(each.match, field)].append(each.name)
        return ((columns, wording.some(own, 3)) for columns, own in names.items() if columns)

    for (theirs, ours), names in alike("mismatch"):
        yield finding("coordinates", inputs=names, theirs=theirs, ours=ours, owner=owner)
    for extra, names in alike("extra"):
        count, spelt = wording.count(len(extra), "extra column"), wording.some(extra)
        note = finding("extra-columns", inputs=names, count=count, owner=owner, names=spelt)
        yield note.as_fact() if spec.wanted else note  # a model has chosen its columns
    for absent, names in alike("absent"):
        count, spelt = wording.count(len(absent), "column"), wording.some(absent)
        fill = "zero" if spec.options.absent_columns == "zero" else "the mean"
        yield finding(
            "absent-columns", inputs=names, count=count, owner=owner, fill=fill, names=spelt
        )
