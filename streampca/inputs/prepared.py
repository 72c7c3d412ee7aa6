"""`PreparedRows` is what every pass reads: the stacked inputs with their weights and steps.

The functions below it open described inputs as one: to fit them, to score them or to restore them.
Inputs that cannot be read by rows are converted then, and any weights and groups are checked.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from streampca import wording
from streampca.core.arrays import Array
from streampca.core.labels.columns import Columns
from streampca.core.labels.labels import LABEL_BYTES, Labels, reading_bytes, stacked
from streampca.core.model.data import Model, widened
from streampca.core.prepare.column_steps import CenterBy, FillAbsent
from streampca.core.prepare.step import RowStep
from streampca.core.prepare.steps import NO_STEPS, Steps, needs_survey, wanted_kinds
from streampca.core.reductions.gaps import Means
from streampca.core.reductions.survey import Survey
from streampca.errors import BadValueError, InputError
from streampca.formats.catalog import dataset_notes
from streampca.formats.matrix import Rows
from streampca.inputs.describing import Inputs
from streampca.inputs.groups import Groups
from streampca.inputs.repeats import repeat_notes
from streampca.inputs.row_info import RowInfoFile, RowInfoWriter
from streampca.inputs.stream import Stream
from streampca.options.table import PER_ROW, Options
from streampca.sources.stack import Stack
from streampca.sources.views.selected import selected
from streampca.sources.views.with_row_info import RowInfo, WithRowInfo
from streampca.storage.scratch import Scratch
from streampca.stored import nested_digest


@dataclass(frozen=True, kw_only=True)
class PreparedRows:
    """These are the opened inputs, with how their rows are prepared, for any verb or output.

    A fit replaces it as it learns its steps.
    """

    inputs: Inputs
    opened: Sequence[Rows] = ()  # one for each input, or none for a stream that is read only once
    row_info: RowInfoFile | None = None  # each row's weight and group, if any option gives them
    weighs: bool = False  # whether the weights count, as in a fit, or only the mask does
    steps: Steps = NO_STEPS
    chosen: Array | None = None  # the positions, among the inputs' columns, of the most variable
    gap_fill: Means | None = None  # for missing values, once a survey has found it
    gap_fill_digest: str | None = None  # set only if something is filled, for `merge` to compare
    repeats: Sequence[str] = ()  # warnings of rows that several inputs seem to hold
    shard: tuple[int, int] | None = None  # the share of the rows that this run fits

    @property
    def options(self) -> Options:
        return self.inputs.options

    @cached_property
    def columns(self) -> Columns:
        columns = self.inputs.columns
        return columns if self.chosen is None else columns.only(self.chosen)

    @property
    def groups(self) -> tuple[str, ...]:
        return self.row_info.groups if self.row_info else ()

    @cached_property
    def label_bytes(self) -> int:
        """This is the memory that it took to go through the row labels, before any pass."""
        compared = [reading_bytes(each.labels) for each in self.opened] if self.opened[1:] else []
        return max([LABEL_BYTES if self.row_info else 0, *(compared if self.weighs else ())])

    @cached_property
    def whole(self) -> Stack | Stream:
        """These are the rows of all the inputs, from which every shard learns the same steps."""
        if self.inputs.stream and not self.opened:
            return self.inputs.stream.with_steps(self.steps)
        sources, row = [], 0
        pickings = self.inputs.pickings(self.chosen)
        for rows, (take, picking) in zip(self.opened, pickings, strict=True):
            for source in rows.sources:
                source = source if take is None else selected(source, take)
                info = RowInfo(self.row_info.path, row, self.weighs) if self.row_info else None
                if info or self.steps:
                    source = WithRowInfo.of(source, picking, info)
                sources.append(source)
                row += source.shape[0]
        return Stack.of(sources, self.steps)

    @cached_property
    def own(self) -> Stack | Stream:
        """This is the run's share of the rows, which is all of them unless it is a shard."""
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
        """This is `own`, for a job that reads its rows more than once and so has no stream."""
        assert isinstance(self.own, Stack)
        return self.own

    def parts(self, rows: Stack | None = None) -> list[Stack]:
        """Cut the rows, or the same rows with other steps, into one stack for each input."""
        lengths = (sum(source.shape[0] for source in each.sources) for each in self.opened)
        spans = self.inputs.spans or pairwise(accumulate(lengths, initial=0))
        return [(rows or self.stack).between(*span) for span in spans]

    def labels(self) -> list[Labels]:
        """Return the row labels that all the inputs have."""
        by_name = [{each.name: each for each in rows.labels} for rows in self.opened]
        names = [name for name in by_name[0] if all(name in own for own in by_name)]
        return [stacked([own[name] for own in by_name]) for name in names]

    def labels_of_parts(self) -> list[list[Labels]]:
        """Return all the row labels of each of `parts`."""
        if spans := self.inputs.spans:
            return [[each.between(*span) for each in self.opened[0].labels] for span in spans]
        return [list(each.labels) for each in self.opened]

    def filling_gaps_with(self, survey: Survey, means: Means | None) -> "PreparedRows":
        """Record what fills missing values. Moments then merge only with those filled alike."""
        digest = self.gap_fill_digest
        if survey.gaps[survey.used].any():
            digest = nested_digest(survey.shifts)[:16]
        return replace(self, gap_fill=means, gap_fill_digest=digest)

    def as_fitted(self, model: Model) -> "PreparedRows":
        """Return the rows with the steps and the columns of the model that was fitted on them."""
        places, chosen = model.selection.places, None
        if len(places) < len(self.inputs.columns):
            chosen = self.inputs.columns.places.searchsorted(places)
        return replace(self, steps=steps_of(model, self.inputs), chosen=chosen)

    def notes(self, model_dataset: str | None = None) -> list[str]:
        """Return the warnings about the inputs. `model_dataset` is the one that was fitted."""
        datasets = dataset_notes([model_dataset, *(each.dataset for each in self.own.sources)])
        notes = [*self.inputs.notes, *self.own.notes(), *datasets, *self.repeats]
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
    options, kinds = inputs.options, wanted_kinds(inputs.options, RowStep)
    steps = Steps(tuple(kind.from_option(getattr(options, kind.option)) for kind in kinds))
    if FillAbsent.is_wanted(inputs.effective_options):  # as missing values, until the survey
        steps = steps.plus(FillAbsent(np.full(len(inputs.columns), np.nan)))
    rows = PreparedRows(inputs=inputs, steps=steps, weighs=True, shard=options.shard)
    if inputs.stream and not scored and _can_be_read_once(inputs):
        return rows
    rows = _opened(rows, scratch, RowInfoWriter(options, Groups(), needs_every_group=scored))
    return replace(rows, repeats=repeat_notes(inputs, rows.opened))


def rows_to_score(inputs: Inputs, model: Model, scratch: Scratch) -> PreparedRows:
    """Open inputs to be prepared as a model's own rows were."""
    if model.steps.get(CenterBy) and (lacking := inputs.lacking("center_by")):
        label = inputs.options.name_in("center_by") or "labels"
        raise InputError(
            f"The model subtracts each group's own mean, and {wording.some(lacking, 3)} has no "
            f"{label} to tell the groups by. Name them with --center-by, which from Python also "
            "takes the labels themselves."
        )
    writer = RowInfoWriter(inputs.options, _groups_of(model), ignored=("weights",))
    return _opened(PreparedRows(inputs=inputs, steps=steps_of(model, inputs)), scratch, writer)


def scores_to_restore(inputs: Inputs, model: Model, scratch: Scratch) -> PreparedRows:
    """Open a model's scores, with their rows' groups if the model has any and they can be told."""
    writer = None
    if not inputs.lacking("center_by"):  # a row in no group is one that the fit had masked
        writer = RowInfoWriter(inputs.options, _groups_of(model), masks_ungrouped=True)
    rows = _opened(PreparedRows(inputs=inputs), scratch, writer)
    for source in rows.stack.sources:
        if (maker := source.stamp.get("model_id", model.id)) != model.id:
            raise InputError(
                f"{source.name} holds the scores of model {maker}, not of this one ({model.id}). "
                "Give the model that made them."
            )
    return rows


def rows_as_stored(inputs: Inputs, scratch: Scratch) -> PreparedRows:
    """Open inputs with no steps, weights or groups."""
    return _opened(PreparedRows(inputs=inputs), scratch, None)


def check_has_rows(rows: PreparedRows) -> None:
    if not rows.stack.rows:
        raise InputError(f"{rows.stack.name} has no rows. Give an array with at least one.")


def _can_be_read_once(inputs: Inputs) -> bool:
    """Tell whether a fit can take a stream as it comes, without spilling it to disk."""
    options = inputs.effective_options
    has_row_info = any(getattr(options, name) is not None for name in PER_ROW)
    needs_a_source = options.solver != "exact" or options.refine or options.na_values
    return (
        not (has_row_info or needs_survey(options) or needs_a_source)
        and inputs.columns.index is None
    )


def _groups_of(model: Model) -> Groups:
    step = model.steps.get(CenterBy)
    return Groups(step.groups, step.calendar) if step else Groups()


def _opened(rows: PreparedRows, scratch: Scratch, writer: RowInfoWriter | None) -> PreparedRows:
    inputs = rows.inputs
    if inputs.stream and inputs.options.dry_run:
        raise InputError("This job cannot be planned without reading the stream. Drop dry_run.")
    opened = inputs.read(scratch)
    row_info = writer.write(inputs, opened, scratch) if writer else None
    return replace(rows, opened=_without_idle_labels(inputs, opened), row_info=row_info)


def _without_idle_labels(inputs: Inputs, opened: Sequence[Rows]) -> list[Rows]:
    """Drop the mask and the weights, which are read as row labels but are not written out."""
    trimmed = []
    for (matrix, _), rows in zip(inputs.matched, opened, strict=True):
        named = {option: each.label for option, each in matrix.per_row.items()}
        wanted = {named.pop("center_by", None), inputs.options.id_column}
        idle = set(named.values()) - wanted
        labels = [each for each in rows.labels if each.name not in idle]
        trimmed.append(replace(rows, labels=labels))
    return trimmed
