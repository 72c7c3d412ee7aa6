"""A model records where its rows came from, how they were read, and what to beware of."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streampca import wording
from streampca.core.arrays import Array
from streampca.core.model.data import Model, Origin
from streampca.core.prepare.steps import ranks_by_dispersion
from streampca.core.solve.search import has_converged
from streampca.inputs.prepared import PreparedRows
from streampca.options.table import RECORDED
from streampca.stored import fingerprint

_MOST_COLUMNS_NAMED = 10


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
        notes = (*dict.fromkeys(self.notes), *model_notes(model))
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
    if rows.inputs.spanned:
        recorded["normalized_columns"] = rows.inputs.spanned
    if rows.options.top_variable:
        recorded["ranked_by"] = "dispersion" if ranks_by_dispersion(rows.options) else "variance"
    return recorded


def values_imputed(model: Model) -> int:
    return int(model.gaps[model.used].sum()) if model.options.get("missing") == "mean" else 0


def model_notes(model: Model) -> list[str]:
    """Return all the warnings that follow from a model itself, whatever its inputs were."""
    seen = model.rows + model.rows_dropped
    notes = left_out_notes(model) + gap_notes(model.rows_dropped, seen, values_imputed(model))
    if model.residuals is not None and not has_converged(
        model.residuals, model.explained_variance, model.options["tolerance"]
    ):
        iterations = wording.count(model.options["iterations"], "iteration")
        notes.append(
            f"The solver has not converged: after {iterations} the largest residual is "
            f"{model.residuals.max():.1e}, for a tolerance of {model.options['tolerance']:g}. "
            "Raise --max-passes, or lower -k."
        )
    if model.options["n_components"] == "mle" and _keeps_just_the_rank(model):
        notes.append(
            "-k mle kept every component that has any variance, as it does once a column is "
            "constant or follows from others. If the data has noise, leave those columns out."
        )
    return notes + rank_notes(model)


def _keeps_just_the_rank(model: Model) -> bool:
    return (
        model.n_components == int((model.spectrum > model.rounding_floor).sum()) < len(model.mean)
    )


def rank_notes(model: Model) -> list[str]:
    """Return a warning if some components have no variance beyond rounding."""
    if model.total_variance == 0:
        return ["The data has no variance, so all variances and scores are zero."]
    if not (noise := int(model.below_floor.sum())):
        return []
    zeros = " Whitening gives zeros there." if model.options["whiten"] else ""
    remedies = [] if model.options["standardize"] else ["--standardize"]
    if model.options["precision"] == "mixed":
        remedies.append("--precision float64")
    hint = f" If columns differ greatly in scale, try {' or '.join(remedies)}." if remedies else ""
    return [
        f"The data has rank {model.n_components - noise:,} as far as rounding can tell: the "
        f"variance of the last {wording.count(noise, 'component')} is below "
        f"{model.rounding_floor:.3g}.{zeros}{hint}"
    ]


def gap_notes(dropped: int, rows: int, imputed: int) -> list[str]:
    """Return warnings for the rows that were dropped, and the missing values that were filled."""
    notes = []
    if dropped:
        notes.append(f"Left out for gaps, and NaN in any output: {dropped:,} of {rows:,} rows.")
    if imputed:
        notes.append(f"Filled with the column's mean: {wording.count(imputed, 'gap')}.")
    return notes


def left_out_notes(model: Model) -> list[str]:
    """Return warnings that name the columns which a model leaves out for their gaps."""
    unused = np.setdiff1d(np.arange(len(model.selection)), model.used, assume_unique=True)
    all_missing = model.gaps[unused] == model.rows + model.rows_dropped
    reasons = {
        "missing in every row": unused[all_missing],
        "with gaps in the rows": unused[~all_missing],
    }
    return [
        f"The model leaves out {wording.count(positions.size, 'column')} {reason} that it was "
        f"fitted on: {_named(model, positions)}."
        for reason, positions in reasons.items()
        if positions.size
    ]


def _named(model: Model, positions: Array) -> str:
    named = ", ".join(map(model.selection.label, positions[:_MOST_COLUMNS_NAMED]))
    if (more := positions.size - _MOST_COLUMNS_NAMED) > 0:
        named += f" and {more:,} more"
    return named if model.selection.names else f"{named} (counting from 0)"
