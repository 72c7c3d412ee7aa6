"""`PreparedRows` is what every pass reads: the stacked inputs with their weights and steps.

The functions below it open described inputs as one: to fit them, to score them or to restore them.
Inputs that cannot be read by rows are converted then, and any weights and groups are checked.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, pairwise

import numpy as np

from streampca import wording
from streampca.bind.ahead import labels_in_flight, read_ahead
from streampca.bind.inputs import BoundInput, Inputs
from streampca.bind.notes import dataset_notes
from streampca.bind.repeats import repeat_notes
from streampca.bind.row_info import RowInfoFile, RowInfoWriter
from streampca.core.arrays import Array
from streampca.core.labels.columns import Columns, Grid, stacked_grid
from streampca.core.labels.labels import LABEL_BYTES, Labels, reading_bytes, stacked
from streampca.core.model.data import Model, widened
from streampca.core.prepare.column_steps import FillAbsent, RegressOut
from streampca.core.prepare.steps import NO_STEPS, RowStep, Steps, needs_survey, wanted_kinds
from streampca.core.reductions.reduction import Means
from streampca.core.reductions.regression import Design
from streampca.core.reductions.survey import Survey
from streampca.errors import BadValueError, InputError
from streampca.findings import Finding
from streampca.io.sources.kept import Keeper
from streampca.io.sources.row_views import RowInfo, WithRowInfo
from streampca.io.sources.stack import Stack, Uncounted
from streampca.io.sources.views import selected
from streampca.options.parsing import flag
from streampca.options.table import FILLING, PER_ROW, Options, Role, with_role
from streampca.storage.disk import Scratch
from streampca.stored import nested_digest


@dataclass(frozen=True, kw_only=True)
class PreparedRows:
    """The opened inputs, with how their rows are prepared, for any verb or output.

    A fit replaces it as it learns its steps.
    """

    inputs: Inputs
    uncounted: Uncounted | None = None
    row_info: RowInfoFile | None = None  # each row's weight and group, if any option gives them
    weighs: bool = False  # whether the weights count, as in a fit, or only the mask does
    baseline_only: bool = False  # whether the rows outside `--baseline` are left out
    steps: Steps = NO_STEPS
    chosen: Array | None = None  # the positions, among the inputs' columns, of the most variable
    gap_fill: Means | None = None  # for missing values, once a survey has found it
    gap_fill_digest: str | None = None  # set only if something is filled, for `merge` to compare
    row_notes: Sequence[Finding] = ()  # about conditions, and rows that seem to be repeated
    shard: tuple[int, int] | None = None  # the share of the rows that this run fits
    keeper: Keeper | None = None  # of decoded rows, from one pass to the next

    @property
    def options(self) -> Options:
        return self.inputs.options

    @property
    def opened(self) -> Sequence[BoundInput]:
        """Each input with its sources and labels, unless the rows are `uncounted`."""
        return () if self.uncounted else self.inputs.bound

    @cached_property
    def written_labels(self) -> list[list[Labels]]:
        """For each input, the row labels that go beside its results."""
        return [each.row_table.written(self.options) for each in self.opened]

    @cached_property
    def columns(self) -> Columns:
        columns = self.inputs.columns
        return columns if self.chosen is None else columns.only(self.chosen)

    @property
    def groups(self) -> tuple[str, ...]:
        return self.row_info.groups if self.row_info else ()

    @property
    def design(self) -> Design | None:
        return self.row_info.design if self.row_info else None

    @property
    def labelled(self) -> tuple[str, ...]:
        """The per-row options, such as `center_by`, whose labels the rows have."""
        return self.row_info.options if self.row_info else ()

    @cached_property
    def label_bytes(self) -> int:
        """The memory that it took to go through the row labels, before any pass."""
        compared = list(map(reading_bytes, self.written_labels)) if self.opened[1:] else []
        has_read_any = self.row_info or self.options.where
        return max([LABEL_BYTES if has_read_any else 0, *(compared if self.weighs else ())])

    @cached_property
    def whole(self) -> Stack | Uncounted:
        """The rows of all the inputs, from which every shard learns the same steps."""
        if self.uncounted:
            return self.uncounted.with_steps(self.steps)
        sources, row, records = [], 0, self.row_info.records if self.row_info else None
        pickings, counting = self.inputs.pickings(self.chosen), (self.weighs, self.baseline_only)
        for rows, (take, picking) in zip(self.opened, pickings, strict=True):
            for source in rows.sources:
                source = source if take is None else selected(source, take)
                info = RowInfo(records.store, records.dtype, row, *counting) if records else None
                if info or self.steps or take is None:
                    source = WithRowInfo.of(source, picking, info)
                sources.append(source)
                row += source.shape[0]
        return Stack.of(sources, self.steps)

    @cached_property
    def own(self) -> Stack | Uncounted:
        """The run's share of the rows, which is all of them unless it is a shard."""
        if not self.shard:
            return self.whole
        whole, (index, count) = self.whole, self.shard
        if not (isinstance(whole, Stack) and whole.identity()):
            raise InputError("--shard needs files, which every shard can read alike. Give paths.")
        rows = whole.between(whole.rows * index // count, whole.rows * (index + 1) // count)
        rows.name = f"Shard {index}/{count} of {whole.name}"
        return rows

    @property
    def stack(self) -> Stack:
        """`own`, for a job that reads its rows more than once and so counts them."""
        assert isinstance(self.own, Stack)
        return self.own

    def parts(self, rows: Stack | None = None) -> list[Stack]:
        """Cut the rows, or the same rows with other steps, into one stack for each input."""
        lengths = (each.count for each in self.opened)
        spans = self.inputs.spans or pairwise(accumulate(lengths, initial=0))
        return [(rows or self.stack).between(*span) for span in spans]

    def exclusions(self) -> dict[str, int]:
        """Count what the conditions have left out, under the keys of the summary."""
        return {
            "inputs_excluded": self.inputs.inputs_excluded,
            "rows_excluded": sum(each.row_table.left_out for each in self.opened),
            "columns_excluded": self.inputs.columns_excluded,
        }

    def labels(self) -> list[Labels]:
        """Return the row labels that all the inputs have."""
        by_name = [{each.name: each for each in own} for own in self.written_labels]
        names = [name for name in by_name[0] if all(name in own for own in by_name)]
        return [self._stacked([own[name] for own in by_name]) for name in names]

    def _stacked(self, parts: Sequence[Labels]) -> Labels:
        in_flight = labels_in_flight(self.inputs, parts)
        ahead = partial(read_ahead, lambda e: e.blocks(), rows=lambda e: e.shape[0])
        whole = stacked(parts, partial(ahead, in_flight=in_flight))
        return replace(whole, library_bytes=in_flight * whole.library_bytes)

    def labels_of_parts(self) -> list[list[Labels]]:
        """Return all the row labels of each of `parts`."""
        if spans := self.inputs.spans:
            return [[each.between(*span) for each in self.written_labels[0]] for span in spans]
        return self.written_labels

    @property
    def grid(self) -> Grid | None:
        """The grid of sample axes that all the rows fill, if there are several such."""
        return stacked_grid([each.row_table.grid for each in self.opened if each.count])

    def grids_of_parts(self) -> list[Grid | None]:
        """Return `grid` for each of `parts`."""
        if not (spans := self.inputs.spans):
            return [each.row_table.grid for each in self.opened]
        if not (grid := self.grid):
            return [None] * len(spans)
        inner = grid.shape[1:]
        return [
            replace(grid, shape=((stop - start) // math.prod(inner), *inner))
            for start, stop in spans
        ]

    def filling_gaps_with(self, survey: Survey, means: Means | None) -> "PreparedRows":
        """Record what fills missing values. Moments then merge only with those filled alike."""
        digest = self.gap_fill_digest
        if survey.gaps[survey.used].any():
            digest = nested_digest(survey.shifts)[:16]
        return replace(self, gap_fill=means, gap_fill_digest=digest)

    def as_fitted(self, model: Model) -> "PreparedRows":
        """Return the rows with the steps and the columns of the model that was fitted on them."""
        inputs, own = self.inputs, model.selection
        if inputs.pending:  # since an earlier run took the census
            inputs = inputs.narrowed(np.isin(inputs.columns.places, (own.spanned or own).places))
        is_all = len(own) == len(inputs.columns)
        chosen = None if is_all else inputs.columns.places.searchsorted(own.places)
        return replace(self, inputs=inputs, steps=steps_of(model, inputs), chosen=chosen)

    def narrowed(self, passing: Array) -> "PreparedRows":
        """Cut rows that have learnt nothing yet down to the `passing` columns."""
        inputs = self.inputs.narrowed(passing)
        return replace(self, inputs=inputs, steps=_unlearnt_steps(inputs))

    def as_stored(self) -> "PreparedRows":
        """Return the rows without the steps that change their values."""
        return replace(self, steps=Steps(tuple(s for s in self.steps if not s.changes_values)))

    def to_project(self) -> "PreparedRows":
        """Leave a regression that would make sparse rows dense to the affine map, where it can."""
        options, is_last = self.options, isinstance((None, *self.steps)[-1], RegressOut)
        if not is_last or options.diagnostics or options.missing in FILLING:
            return self
        rows = replace(self, steps=self.steps.without(RegressOut))
        return rows if rows.stack.is_sparse else self

    def notes(self, model: Model | None = None) -> list[Finding]:
        """Return the findings about the inputs. `model` is one whose array they should be like."""
        datasets = dataset_notes((each.dataset for each in self.own.sources), model)
        notes = [*self.inputs.notes, *self.own.notes(), *datasets, *self.row_notes]
        return list(dict.fromkeys([*notes, *(self.row_info.notes if self.row_info else ())]))

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Give a bad value its column's name, unless the true cause is an input that changed."""
        try:
            yield
        except InputError as error:
            self.whole.check_unchanged()
            if isinstance(error, BadValueError) and not error.label:
                raise error.labelled(self.columns.described(error.column)) from None
            raise


def steps_of(model: Model, inputs: Inputs) -> Steps:
    """Return a model's steps for these inputs, which may lack other columns than its own did."""
    if not FillAbsent.is_wanted(inputs.effective_options):
        return model.steps.without(FillAbsent)
    means = widened(model.data_mean, model.used, len(model.selection))
    return model.steps.plus(model.steps.get(FillAbsent) or FillAbsent(means))


def rows_to_fit(inputs: Inputs, scratch: Scratch, *, scored: bool = False) -> PreparedRows:
    """Open inputs for a fit. `scored` is whether they are read again afterwards, as by `reduce`.

    The steps are those that can be made from the options. `Fit` learns the others.
    """
    options, steps = inputs.options, _unlearnt_steps(inputs)
    rows = PreparedRows(inputs=inputs, steps=steps, weighs=True, shard=options.shard)
    if not scored and (uncounted := _read_once(inputs)):
        return replace(rows, uncounted=uncounted)
    rows = opened_with(rows, scratch, RowInfoWriter(options, are_scored=scored))
    notes, keeper = [*rows.row_notes, *repeat_notes(rows.inputs)], Keeper()
    bound = [replace(e, sources=list(map(keeper.around, e.sources))) for e in rows.inputs.bound]
    return replace(rows, inputs=replace(rows.inputs, bound=bound), row_notes=notes, keeper=keeper)


def _unlearnt_steps(inputs: Inputs) -> Steps:
    options, kinds = inputs.options, wanted_kinds(inputs.options, RowStep)
    steps = Steps(tuple(kind.from_option(getattr(options, kind.option)) for kind in kinds))
    if FillAbsent.is_wanted(inputs.effective_options):  # as missing values, until the survey
        return steps.plus(FillAbsent(np.full(len(inputs.columns), np.nan)))
    return steps


def rows_to_score(inputs: Inputs, model: Model, scratch: Scratch) -> PreparedRows:
    """Open inputs to be prepared as a model's own rows were, or else to be recentred."""
    options, needed = inputs.options, [step.option for step in model.steps if step.needs_labels]
    for option in needed + (["baseline"] if options.recenter and options.baseline else []):
        if lacking := inputs.lacking(option):
            labels = ", ".join(inputs.options.names_in(option)) or "labels"
            raise InputError(
                f"The model was fitted with {flag(option)}, and {wording.some(lacking, 3)} has no "
                f"{labels} for it. Name them with {flag(option)}, which from Python also takes the "
                "labels themselves."
            )
    rows = PreparedRows(inputs=inputs, steps=steps_of(model, inputs))
    if options.recenter:
        return opened_with(rows, scratch, RowInfoWriter(options, are_scored=True))
    writer = RowInfoWriter(options, model, ignored=with_role(Role.WEIGHT, Role.BASELINE))
    return opened_with(rows, scratch, writer).to_project()


def rows_as_stored(inputs: Inputs, scratch: Scratch) -> PreparedRows:
    """Open inputs with no steps, weights or groups."""
    return opened_with(PreparedRows(inputs=inputs), scratch, None)


def check_has_rows(rows: PreparedRows) -> None:
    if not rows.stack.rows:
        raise InputError(f"{rows.stack.name} has no rows. Give an array with at least one.")


def _read_once(inputs: Inputs) -> Uncounted | None:
    """Return a lone input's rows as they come, if it gives them so and one pass is all it takes."""
    options, (first, *others) = inputs.effective_options, inputs.bound
    has_row_info = any(getattr(options, name) is not None for name in PER_ROW)
    needs_a_source = (
        options.solver != "exact" or options.refine or options.na_values or options.where
    )
    if others or has_row_info or needs_survey(options) or needs_a_source:
        return None
    ((take, _),) = inputs.pickings(None)
    return None if take is None else first.values.once(first.match.places_read[take])


def opened_with(rows: PreparedRows, scratch: Scratch, writer: RowInfoWriter | None) -> PreparedRows:
    """Open the inputs of `rows`, and have `writer` note each row's weight and group."""
    inputs = rows.inputs
    if inputs.stream and inputs.options.dry_run:
        raise InputError("This job cannot be planned without reading the stream. Drop dry_run.")
    inputs, notes = inputs.opened(scratch)
    row_info = writer.write(inputs, scratch) if writer else None
    return replace(rows, inputs=inputs, row_info=row_info, row_notes=notes)
