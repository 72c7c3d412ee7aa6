"""The steps and the row row_info that a request calls for."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from streampca import wording
from streampca.core.model.data import Model, widened
from streampca.core.prepare.steps import NO_STEPS, Steps
from streampca.engine.request import Request
from streampca.errors import InputError
from streampca.formats.matrix import Rows
from streampca.formats.objects import check_same_order
from streampca.inputs.groups import Groups
from streampca.inputs.row_info import RowInfoFile, RowInfoWriter
from streampca.options.table import PER_ROW
from streampca.storage.scratch import Scratch


def fills_with_means(request: Request) -> bool:
    return request.options.absent_columns == "mean" and request.inputs.absent > 0


def first_steps(request: Request) -> Steps:
    """A model's own. In a fit, a median is 1 and an absent column is gaps until they are learnt."""
    options = request.options
    if request.model:
        return steps_of(request.model, request) if request.verb == "transform" else NO_STEPS
    return Steps(
        total=1.0 if options.normalize_total == "median" else options.normalize_total,
        log1p=options.log1p,
        unit_length=options.normalize_l2,
        fill=np.full(len(request.inputs.columns), np.nan) if fills_with_means(request) else None,
    )


def steps_of(model: Model, request: Request) -> Steps:
    if not fills_with_means(request):
        return replace(model.steps, fill=None)
    if model.steps.fill is not None:
        return model.steps
    return replace(model.steps, fill=widened(model.data_mean, model.used, len(model.selection)))


def mark_rows(request: Request, opened: Sequence[Rows], scratch: Scratch) -> RowInfoFile | None:
    options, model = request.options, request.model
    centring = model.steps.centring if model else None
    used = [option for option in PER_ROW if len(_lacking(request, option)) < len(opened)]
    if centring and (lacking := _lacking(request, "center_by")):
        if request.verb == "inverse":
            return None
        label = options.name_in("center_by")
        raise InputError(
            f"The model subtracts each group's own mean, and {wording.some(lacking, 3)} has no "
            f"{label or 'labels'} to tell the groups by. Name them with --center-by, or from "
            "Python give them as center_by."
        )
    if not (used := [option for option in used if not (model and option == "weights")]):
        return None
    for option, item in product(used, request.items):
        check_same_order(getattr(options, option), getattr(item, "array", None), option)
    marker = RowInfoWriter(
        options,
        used,
        Groups(centring.groups, centring.calendar) if centring else Groups(),
        needs_every_group=request.verb == "reduce",
        masks_ungrouped=request.verb == "inverse",  # which the fit has masked before
    )
    return marker.write([matrix for matrix, _ in request.inputs.matched], opened, scratch)


def without_idle_labels(request: Request, opened: Sequence[Rows]) -> list[Rows]:
    """A mask and weights are read as row labels, but do not go out with the scores."""
    trimmed = []
    for (matrix, _), rows in zip(request.inputs.matched, opened, strict=True):
        named = {option: each.label for option, each in matrix.per_row.items()}
        wanted = {named.pop("center_by", None), request.options.id_column}
        idle = set(named.values()) - wanted
        trimmed.append(
            replace(rows, labels=[each for each in rows.labels if each.name not in idle])
        )
    return trimmed


def unmasked_notes(request: Request) -> list[str]:
    name, lacking = request.options.name_in("row_mask"), _lacking(request, "row_mask")
    note = f"{wording.some(lacking, 3)}: there is no {name}, so no row is masked."
    return [note] * bool(name and lacking)


def _lacking(request: Request, option: str) -> list[str]:
    """The inputs that have nothing for it."""
    options = request.options
    if getattr(options, option) is not None and not options.name_in(option):
        return []
    return [matrix.name for matrix, _ in request.inputs.matched if option not in matrix.per_row]
