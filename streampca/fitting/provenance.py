"""A model records where its rows came from, and how they were read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from streampca import wording
from streampca.bind.prepared import PreparedRows
from streampca.core.labels.columns import grid_text
from streampca.core.model.data import Model, Origin
from streampca.core.model.input_record import InputRecord
from streampca.core.prepare.steps import ranks_by_dispersion
from streampca.fitting.model_notes import model_notes
from streampca.options.table import CARRYING, RECORDED
from streampca.stored import fingerprint


@dataclass(frozen=True)
class Provenance:
    """Provenance is what a model is told of the rows behind its sums."""

    origins: Sequence[Origin]
    notes: Sequence[str]  # warnings about the inputs
    rows_masked: int

    def added_to(self, model: Model, recorded: Mapping[str, Any]) -> Model:
        """Return the model with this provenance, the `recorded` options and its own warnings."""
        options = {**recorded, **model.options}
        if len(datasets := {origin.dataset for origin in self.origins} - {None}) == 1:
            options["dataset"] = datasets.pop()
        notes = (*dict.fromkeys(map(wording.without_row_details, self.notes)), *model_notes(model))
        inputs, masked = tuple(self.origins), self.rows_masked
        return replace(model, options=options, inputs=inputs, notes=notes, rows_masked=masked)


def recorded_options(rows: PreparedRows) -> dict[str, Any]:
    """Return the options, and the facts beside them, that say how rows were read and prepared."""
    recorded = rows.options.given(RECORDED)
    if rows.inputs.has_usual_axes:  # another format's usual axes may be other ones
        recorded.pop("sample_axes", None)
    if rows.shard:
        job = fingerprint(enumerate((each.path, each.dataset) for each in rows.whole.origins()))
        # The version is that of all the inputs, since they decide where the shares end.
        (index, count), version = rows.shard, rows.whole.identity()
        recorded["shard"] = {"index": index, "count": count, "job": job, "version": version}
    inputs = rows.inputs
    carried = [name for option in CARRYING for name in rows.options.names_in(option)]
    recorded |= InputRecord(
        variables=inputs.first.variables,
        column_conditions=tuple(inputs.column_conditions),
        turned_table=inputs.first.is_turned,
        carried=tuple(carried) if inputs.spanned and inputs.first.is_table else (),
        row_grid=grid_text(rows.grid) if rows.grid and not rows.shard else None,
        measured_columns=inputs.measured,
        normalized_columns=inputs.spanned,
    ).as_options()
    if rows.options.top_variable:
        recorded["ranked_by"] = "dispersion" if ranks_by_dispersion(rows.options) else "variance"
    return recorded
