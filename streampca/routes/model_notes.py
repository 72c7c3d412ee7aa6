"""These warnings follow from a model itself, whatever its inputs were."""

import numpy as np

from streampca import wording
from streampca.core.arrays import Array
from streampca.core.model.data import Model, score_names
from streampca.core.model.diagnostics import column_gains
from streampca.core.model.rounding import REFINED, rounding_errors
from streampca.core.prepare.standardizing import are_constant
from streampca.core.solve.search import has_converged, residuals_allowed

_MOST_COLUMNS_NAMED = 10
_FEWEST_GOOD_DIGITS = 3


def values_imputed(model: Model) -> int:
    return int(model.gaps[model.used].sum()) if model.options.get("missing") == "mean" else 0


def model_notes(model: Model) -> list[str]:
    """Return all of a model's own warnings."""
    seen = model.rows + model.rows_dropped
    notes = left_out_notes(model) + gap_notes(model.rows_dropped, seen, values_imputed(model))
    if model.options["n_components"] == "mle" and _keeps_just_the_rank(model):
        notes.append(
            "-k mle kept every component that has any variance, as it does once a column is "
            "constant or follows from others. If the data has noise, leave those columns out."
        )
    return notes + _solver_notes(model) + _last_digit_notes(model) + rank_notes(model)


def _solver_notes(model: Model) -> list[str]:
    """Return a warning if the iterative solver has left any component short of the tolerance."""
    if (residuals := model.residuals) is None:
        return []
    variances, tolerance = model.explained_variance, model.options["tolerance"]
    short = _components(model, residuals > residuals_allowed(variances, tolerance))
    if not has_converged(residuals, variances, tolerance):
        iterations = wording.count(model.options["iterations"], "iteration")
        return [
            f"The solver has not converged: after {iterations} the largest residual is "
            f"{residuals.max():.1e}, for a tolerance of {tolerance:g}. Raise --max-passes, or "
            f"lower -k.{f' Do not trust {short}.' if short else ''}"
        ]
    note = (
        f"The solver has not converged for {short}, since rounding in the far larger PC1 hides "
        "what is left to do. Try --standardize, or --solver exact."
    )
    return [note] if short else []


@np.errstate(all="ignore")
def _last_digit_notes(model: Model) -> list[str]:
    """Return warnings about columns whose variation lies in the last digits of a float64."""
    if model.column_variances is None:
        return []
    variances, means = model.column_variances / column_gains(model) ** 2, np.abs(model.data_mean)
    notes = []
    is_rounded = (means > 2**53) & (means <= 2**64) & (variances < (1000 * np.spacing(means)) ** 2)
    if is_rounded.any():
        notes.append(
            f"Values over 2^53 are rounded to float64, which loses much of how these columns vary: "
            f"{_named(model, model.used[is_rounded])}. If they are integers, subtract a constant "
            "from them first."
        )
    magnitudes = means + model.steps.taken_off(len(model.selection))[model.used]
    constant = are_constant(variances * model.total_weight, model.total_weight, magnitudes)
    if model.options["standardize"] and (noisy := constant & (variances > 0)).any():
        notes.append(
            "These columns vary only in their last digits, so they count as constant and are not "
            f"standardised: {_named(model, model.used[noisy])}."
        )
    return notes


def _components(model: Model, chosen: Array) -> str:
    """Name those of the `chosen` components that are above the rounding floor."""
    names = np.array(score_names(model.n_components))
    return wording.some(names[chosen & ~model.below_floor].tolist(), 5)


def _keeps_just_the_rank(model: Model) -> bool:
    return (
        model.n_components == int((model.spectrum > model.rounding_floor).sum()) < len(model.mean)
    )


def rank_notes(model: Model) -> list[str]:
    """Return warnings if some components have little or no variance beyond rounding."""
    if model.total_variance == 0:
        return ["The data has no variance, so all variances and scores are zero."]
    notes, remedies = [], " or ".join(_remedies_for_rounding(model))
    least = 10**_FEWEST_GOOD_DIGITS * rounding_errors(model)
    if rough := _components(model, model.explained_variance < least):
        notes.append(
            f"Rounding leaves under {_FEWEST_GOOD_DIGITS} good digits in the variance of {rough}. "
            f"{f'Try {remedies}, or lower' if remedies else 'Lower'} -k."
        )
    if noise := int(model.below_floor.sum()):
        zeros = " Whitening gives zeros there." if model.options["whiten"] else ""
        hint = f" If there should be more, try {remedies}." if remedies else ""
        notes.append(
            f"The data has rank {model.n_components - noise:,} as far as rounding can tell: the "
            f"variance of the last {wording.count(noise, 'component')} is below "
            f"{model.rounding_floor:.3g}.{zeros}{hint}"
        )
    return notes


def _remedies_for_rounding(model: Model) -> list[str]:
    options = model.options
    if options["precision"] == "mixed":
        return ["--precision float64"]
    if options.get("route", "covariance") == "covariance":
        return [] if options.get("solved") == REFINED else ["a fit with --refine"]
    return [] if options["standardize"] else ["--standardize"]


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
