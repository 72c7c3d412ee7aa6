"""These functions word the warnings that a model, or its use on some rows, calls for."""

import numpy as np

from streampca import wording
from streampca.core.arrays import Array
from streampca.core.model.data import Model
from streampca.core.solve.search import has_converged

_MOST_COLUMNS_NAMED = 10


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
