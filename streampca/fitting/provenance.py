"""A model records where its rows came from, and how they were read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from streampca import wording
from streampca.bind.prepared import PreparedRows
from streampca.core.labels.columns import grid_text
from streampca.core.model.data import Model, Origin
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
    first = rows.inputs.matched[0][0]
    carried = [name for option in CARRYING for name in rows.options.names_in(option)]
    facts = {
        "variables": list(first.variables),
        "column_conditions": list(rows.inputs.column_conditions),
        "turned_table": first.is_turned,
        # Those that are numbers must stay out of a row's total in `transform` too.
        "carried": carried if rows.inputs.spanned and first.is_table else [],
        "row_grid": rows.grid and not rows.shard and grid_text(rows.grid),
        "measured_columns": rows.inputs.measured,
    }
    recorded |= {key: fact for key, fact in facts.items() if fact}
    if rows.inputs.spanned:
        recorded["normalized_columns"] = rows.inputs.spanned
    if rows.options.top_variable:
        recorded["ranked_by"] = "dispersion" if ranks_by_dispersion(rows.options) else "variance"
    return recorded
