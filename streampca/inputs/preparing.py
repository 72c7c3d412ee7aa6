"""These functions open described inputs as `PreparedRows`: to fit, to score or to restore them.

Inputs that cannot be read by rows are converted into `scratch` here, and any weights and groups
are read and checked.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from streampca import wording
from streampca.core.model.data import Model
from streampca.core.prepare.column_steps import CenterBy, FillAbsent
from streampca.core.prepare.step import RowStep
from streampca.core.prepare.steps import Steps, wanted_kinds
from streampca.core.prepare.surveyed import needs_survey
from streampca.errors import InputError
from streampca.formats.matrix import Rows
from streampca.inputs.describing import Inputs
from streampca.inputs.groups import Groups
from streampca.inputs.prepared import PreparedRows, steps_of
from streampca.inputs.row_info import RowInfoWriter
from streampca.options.table import PER_ROW
from streampca.storage.scratch import Scratch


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
    return _opened(rows, scratch, RowInfoWriter(options, Groups(), needs_every_group=scored))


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
    reads_twice = has_row_info or needs_survey(options) or options.solver != "exact"
    return not reads_twice and inputs.columns.index is None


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
