"""What a model records beside its numbers: its rows' origins, how they were read, and warnings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streampca import wording
from streampca.bind.prepared import PreparedRows
from streampca.core.arrays import Array
from streampca.core.labels.columns import grid_text
from streampca.core.model.data import (
    REFINED,
    InputRecord,
    Model,
    Origin,
    column_gains,
    rounding_errors,
    score_names,
)
from streampca.core.prepare.column_steps import FillAbsent, Pearson, Poisson, RegressOut
from streampca.core.prepare.row_steps import NormalizeL2, NormalizeTotal
from streampca.core.prepare.steps import are_constant, ranks_by_dispersion
from streampca.core.reductions.regression import CANCELLATION, JOINTLY
from streampca.core.solve.iterative import has_converged, residuals_allowed
from streampca.engine.passes.tiling import tiles_here
from streampca.io.sources.stack import HEAD_ROWS, Uncounted
from streampca.options.table import CARRYING, FILLING, RECORDED
from streampca.stored import fingerprint


@dataclass(frozen=True)
class Provenance:
    """What a model is told of the rows behind its sums."""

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


_MOST_COLUMNS_NAMED = 10
_FEWEST_GOOD_DIGITS = 3
_ERROR_PROMISED, _OWN_ERROR_PROMISED = 1e-12, 1e-9  # as shares of λ₁, and of a variance itself
_MOST_FILLED = 0.05  # of the values, by their columns' means
_SUMMING_ROWS = NormalizeTotal, NormalizeL2, Poisson, Pearson


def values_imputed(model: Model) -> int:
    return int(model.gaps[model.used].sum()) if model.options.get("missing") in FILLING else 0


def model_notes(model: Model) -> list[str]:
    """Return all of a model's own warnings."""
    seen = model.rows + model.rows_dropped
    notes = left_out_notes(model) + gap_notes(
        model, model.options.get("missing"), model.rows_dropped, seen, values_imputed(model)
    )
    if model.options["n_components"] == "mle" and _keeps_just_the_rank(model):
        notes.append(
            "-k mle kept every component that has any variance, as it does once a column is "
            "constant or follows from others. If the data has noise, leave those columns out."
        )
    if model.options.get("varimax_converged") is False:
        notes.append(
            "--rotate varimax has not converged, since some components have no simple structure "
            "to find. Its scores are valid, but another rotation may be simpler. Lower -k."
        )
    notes += _solver_notes(model) + _em_notes(model) + _regression_notes(model)
    notes += _em_bias_notes(model) + _redundancy_notes(model)
    return notes + _last_digit_notes(model) + rank_notes(model)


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


def _em_notes(model: Model) -> list[str]:
    options = model.options
    if options.get("last_change", 0) <= options.get("tolerance", 0):
        return []
    return [
        "--missing em has not converged: after "
        f"{wording.count(options['iterations'], 'iteration')} the covariance still changes by "
        f"{options['last_change']:.1e} of PC1's variance, for a tolerance of "
        f"{options['tolerance']:g}. Raise --max-passes, or lower -k."
    ]


def _em_bias_notes(model: Model) -> list[str]:
    """Warn of steps that bias the imputation of `--missing em`, since they come before it."""
    if model.options.get("missing") != "em":
        return []
    notes, by_sums = [], [step for step in model.steps if isinstance(step, _SUMMING_ROWS)]
    if by_sums and values_imputed(model):
        notes.append(
            f"{by_sums[0].spelt()} counts gaps as zeros, and --missing em cannot make up for that, "
            "so rows with gaps come out too large. Normalise the rows beforehand, or give "
            "--missing drop."
        )
    if model.steps.get(FillAbsent):
        notes.append(
            "--missing em takes the means in absent columns for data, which distorts the "
            "variances. To have those estimated too, add the columns as gaps."
        )
    return notes


def _redundancy_notes(model: Model) -> list[str]:
    """Warn of covariates that have no part in a regression, as a high power of years may not."""
    if not (step := model.steps.get(RegressOut)) or not step.coefficients.any():
        return []
    design = step.design
    idle = np.flatnonzero(~design.are_categories & ~step.coefficients.any(axis=1))
    names = [design.covariates[design.terms[at][0]].name for at in idle]
    note = (
        f"--regress-out passes over {wording.some(names)}, which the other labels and the constant "
        "explain to 6 digits or more. To fit the powers of a number, centre it first."
    )
    return [note] if names else []


@np.errstate(all="ignore")
def _regression_notes(model: Model) -> list[str]:
    """Warn of what the subtraction in a joint regression has cost, if that breaks the promise."""
    step, variances = model.steps.get(RegressOut), model.column_variances
    if not step or variances is None or model.options.get("regressed") != JOINTLY:
        return []
    errors, notes = CANCELLATION * (step.reach[model.used] * column_gains(model)) ** 2, []
    if (explained := (variances == 0) & (errors > 0)).any():
        notes.append(
            f"--regress-out explains these columns to about 7 digits or more, so they count as "
            f"constant: {_named(model, model.used[explained])}. If they vary beyond that, give "
            "--refine."
        )
    errors, variances = errors[~explained], variances[~explained]
    if (
        errors.sum() > _ERROR_PROMISED * model.spectrum[0]
        or (errors > _OWN_ERROR_PROMISED * variances).any()
    ):
        notes.append(
            "--regress-out removes far more than it leaves, so rounding may have cost the "
            f"variances up to {errors.sum() / model.spectrum[0]:.0e} of PC1's. Give --refine to "
            "keep all digits."
        )
    return notes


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
    if options.get("route", "covariance") == "covariance" and options.get("missing") != "em":
        return [] if options.get("solved") == REFINED else ["a fit with --refine"]
    return [] if options["standardize"] else ["--standardize"]


def gap_notes(
    model: Model, missing: str | None, dropped: int, rows: int, imputed: int
) -> list[str]:
    """Return warnings for the rows that were dropped, and the missing values that were filled."""
    notes = []
    if dropped:
        notes.append(f"Left out for gaps, and NaN in any output: {dropped:,} of {rows:,} rows.")
    if imputed:
        source = "from the rest of the row" if missing == "em" else "with the column's mean"
        notes.append(f"Filled {source}: {wording.count(imputed, 'gap')}.")
    if missing == "mean" and (share := imputed / max(rows * len(model.mean), 1)) > _MOST_FILLED:
        notes.append(
            f"Means fill {share:.0%} of the values, which makes variances and scores too small. "
            "--missing em does not."
        )
    return notes


def left_out_notes(model: Model) -> list[str]:
    """Return warnings that name the columns which a model leaves out for missing values."""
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


def counter_notes(rows: PreparedRows, model: Model) -> list[str]:
    """Return a warning if over half of the variance is in whole numbers that only go one way.

    A table's column of dates or row numbers looks like data, and can make most of it.
    """
    variances = model.column_variances
    if variances is None or rows.steps or not rows.inputs.first.is_table:
        return []
    largest = int(variances.argmax())
    if len(variances) < 2 or not 2 * variances[largest] > model.total_variance:
        return []
    values = _first_values(rows, position := int(model.used[largest]))
    steps = np.diff(values[~np.isnan(values)])
    way = "down" if (steps < 0).any() else "up"
    if (way == "down" and (steps > 0).any()) or (steps % 1).any() or np.count_nonzero(steps) < 5:
        return []
    return [
        f"{rows.own.name}: column {rows.columns.label(position)} only counts {way}, and makes "
        f"{variances[largest] / model.total_variance:.0%} of the variance. If it is a date or an "
        "id, give it to --id-column."
    ]


def _first_values(rows: PreparedRows, position: int) -> Array:
    if isinstance(rows.own, Uncounted):
        return rows.own.head[:, position]
    head = rows.parts()[0]
    head = head.between(0, min(head.rows, HEAD_ROWS))
    tiles = (tile.values for _, tile in tiles_here(head, head.tiles(HEAD_ROWS)))
    return np.concatenate([[], *(each[:, position].copy() for each in tiles)])
