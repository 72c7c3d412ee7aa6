"""Scores that are read back: checked against their model, and with their sample axes found."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from streampca.bind.inputs import BoundInput, Inputs
from streampca.bind.prepared import PreparedRows, opened_with
from streampca.bind.row_info import RowInfoWriter
from streampca.bind.row_table import RowTable
from streampca.core.arrays import Array, is_sparse
from streampca.core.labels.columns import along_one_axis, grid_in
from streampca.core.labels.labels import TEXT, Labels, as_numbers, safe_name
from streampca.core.model.data import Model, input_record
from streampca.errors import InputError
from streampca.findings import Finding, finding
from streampca.io.sources.source import Source
from streampca.io.writers.model_file import load_model
from streampca.options.table import PER_ROW
from streampca.storage import paths
from streampca.storage.disk import Scratch
from streampca.storage.places import LocalPlace, Place
from streampca.storage.stamps import stamp_on
from streampca.stored import UNIT_LENGTH

_ROWS_MEASURED, _FEWEST_TELLING = 64, 16
_LENGTH_TOLERANCE = 2e-3  # which allows for float16


def scores_to_restore(inputs: Inputs, model: Model, scratch: Scratch) -> PreparedRows:
    """Open a model's scores, with the labels that its steps go by, as far as all have them."""
    lacking = [option for option in PER_ROW if inputs.lacking(option)]
    # A row without a label is one that the fit had masked.
    writer = RowInfoWriter(inputs.options, model, ignored=lacking, masks_unlabelled=True)
    rows = opened_with(PreparedRows(inputs=inputs), scratch, writer)
    opened, notes = [], [*rows.row_notes, *_maker_notes(rows, model)]
    for each in rows.opened:
        table, doubt = _with_checked_grid(each, model)
        opened.append(replace(each, row_table=table))
        notes += [doubt] if doubt and inputs.options.unfold else []
    return replace(rows, inputs=replace(rows.inputs, bound=opened), row_notes=notes)


def _maker_notes(scores: PreparedRows, model: Model) -> Iterator[Finding]:
    """Refuse another model's scores, and doubt those that `reduce` seems to have made with one.

    A format with no room for the model's id has it in an extended attribute, which a copy loses.
    """
    places = {each.address: each for each in scores.inputs.items if isinstance(each, Place)}
    for each in (each for each in scores.opened if each.sources):
        place, maker = places.get(each.address or ""), each.sources[0].stamp.get("model_id")
        if not maker and isinstance(place, LocalPlace):
            maker = stamp_on(place.path).partition(" ")[0]
        if maker and maker != model.id:
            raise InputError(
                f"{each.name} holds the scores of model {maker}, not of this one ({model.id}). "
                "Give the model that made them."
            )
        if place and not maker and (beside := _other_model_beside(place, each.count, model)):
            yield finding("other-model", input=each.name, model=beside)


def _other_model_beside(scores: Place, rows: int, model: Model) -> Place | None:
    """Return the model file named after these scores, if it fits them and is not `model`."""
    with suppress(InputError):
        place = paths.single(f"{scores.address.rpartition('.')[0]}.model.h5")
        other = load_model(place, with_moments=False)
        shape = other.rows + other.rows_dropped + other.rows_masked, other.n_components
        return place if shape == (rows, model.n_components) and other.id != model.id else None
    return None


def have_unit_length(scores: PreparedRows, model: Model) -> bool:
    """Tell whether any of these scores are normalised: by their stamps, or else by their rows."""
    sources = (each.sources[0] for each in scores.opened if each.count)
    return any(UNIT_LENGTH in s.stamp if s.stamp else _seem_normalised(s, model) for s in sources)


def _seem_normalised(source: Source, model: Model) -> bool:
    values = source.read_once(
        0, min(source.shape[0], source.band_rows(_ROWS_MEASURED), _ROWS_MEASURED)
    )
    lengths = np.linalg.norm(values.toarray() if is_sparse(values) else values.astype("f8"), axis=1)
    lengths = lengths[lengths > 0]
    if not lengths.size or (np.abs(lengths - 1) > _LENGTH_TOLERANCE).any():
        return False
    # Such lengths may also be an accident, or those of unit vectors with all their components.
    usual = model.n_components if model.options["whiten"] else model.explained_variance.sum()
    is_telling = len(lengths) >= _FEWEST_TELLING and abs(np.log(usual or 1)) > np.log(1.1)
    return bool(model.options.get("normalize_scores") or is_telling)


def _with_checked_grid(scores: BoundInput, model: Model) -> tuple[RowTable, Finding | None]:
    """Give flat scores the grid of their stamp, or else the fit's, unless their labels deny it.

    With them comes any finding for a caller who wants that grid.
    """
    rows, is_stamped = scores.row_table, bool(scores.sources[0].stamp)
    fitted = input_record(model).row_grid
    grid = rows.grid if is_stamped else grid_in(fitted, scores.count)
    if rows.dimensions[1:] or not grid:
        return rows, None
    axis_of = {safe_name(name): axis for axis, name in enumerate(grid.dimensions) if name}
    labels, confirmed = [], 0
    for each in rows.labels:
        if (axis := axis_of.get(safe_name(each.name))) is not None:
            found = along_one_axis(replace(each, name=grid.dimensions[axis] or ""), grid)
            if not found or found[0] != axis:
                note = finding("grid.order", label=each.name, input=scores.name, grid=str(grid))
                return replace(rows, grid=None), note
            each, confirmed = _as_numbers_if_all(each, found[1]), confirmed + 1
        labels.append(each)
    guess = finding("grid", input=scores.name, grid=str(grid))
    is_sure = is_stamped or confirmed == len(grid.shape)
    return replace(rows, grid=grid, labels=labels), None if is_sure else guess


def _as_numbers_if_all(labels: Labels, distinct: Array) -> Labels:
    """Return a coordinate as numbers, if it is text only because its table is."""
    is_numeric = labels.dtype == TEXT and not np.isnan(as_numbers(distinct)).any()
    return labels.converted(as_numbers, np.float64) if is_numeric else labels
