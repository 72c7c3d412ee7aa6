"""What a model records beside its numbers: its rows' origins, how they were read, and warnings."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streampca import wording
from streampca.bind.prepared import PreparedRows
from streampca.bind.repeats import periods_of
from streampca.core.arrays import Array
from streampca.core.labels.columns import grid_text
from streampca.core.labels.periods import periods_as_options
from streampca.core.model.data import (
    FEWEST_GOOD_DIGITS,
    REFINED,
    SECOND_PASS,
    InputRecord,
    Model,
    Origin,
    cancellation_in,
    column_gains,
    has_few_digits,
    sample_size,
    score_names,
)
from streampca.core.prepare.column_steps import FillAbsent, Pearson, Poisson, RegressOut
from streampca.core.prepare.row_steps import NormalizeL2, NormalizeTotal
from streampca.core.prepare.steps import are_constant, ranks_by_dispersion
from streampca.core.solve.iterative import has_converged, residuals_allowed
from streampca.core.solve.scaling import noise_edge
from streampca.findings import KINDS, Finding, Grade, finding
from streampca.fitting.screening import id_notes, totals_notes
from streampca.options.table import CARRYING, FILLING, RECORDED, Options, Role
from streampca.stored import fingerprint


@dataclass(frozen=True)
class Provenance:
    """What a model is told of the rows behind its sums."""

    origins: Sequence[Origin]
    notes: Sequence[str]  # findings about the inputs, some of them as stored
    rows_masked: int

    def added_to(self, model: Model, recorded: Mapping[str, Any]) -> Model:
        """Return the model with this provenance, the `recorded` options and its own warnings."""
        options = {**recorded, **model.options}
        if len(datasets := {origin.dataset for origin in self.origins} - {None}) == 1:
            options["dataset"] = datasets.pop()
        # A model keeps what is unusual about it: its warnings, and the doubts that were allowed.
        found = (*self.notes, *model_notes(model))
        unusual = (each for each in found if getattr(each, "grade", None) != Grade.FACT)
        notes = tuple(dict.fromkeys(map(wording.without_row_details, unusual)))
        inputs, masked = tuple(self.origins), self.rows_masked
        return replace(model, options=options, inputs=inputs, notes=notes, rows_masked=masked)


def with_answers(model: Model, answers: Collection[str]) -> Model:
    """Return the model with a record of the doubts that are settled: itself, if it has that."""
    if set(answers) <= set(recorded := model.options.get("allow", ())):
        return model
    return replace(model, options={**model.options, "allow": sorted({*answers, *recorded})})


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
    revised = max(
        [each.revised for each in inputs.bound] + [each.revised for each in rows.whole.sources]
    )
    recorded |= InputRecord(
        variables=inputs.first.variables,
        column_conditions=tuple(inputs.column_conditions),
        turned_table=inputs.first.is_turned,
        carried=tuple(carried) if inputs.spanned and inputs.first.is_table else (),
        row_grid=grid_text(rows.grid) if rows.grid and not rows.shard else None,
        measured_columns=inputs.measured,
        normalized_columns=inputs.spanned,
        revised=revised if revised > 1 else None,
    ).as_options()
    recorded |= periods_as_options(periods_of(inputs) if rows.opened else ())
    if rows.options.top_variable_flavor == "seurat_v3":
        recorded["ranked_by"] = "standardised variance"
    elif rows.options.top_variable:
        recorded["ranked_by"] = "dispersion" if ranks_by_dispersion(rows.options) else "variance"
    return recorded


_MOST_COLUMNS_NAMED = 10
_TELLING_SHARE = 0.01  # of the variances
_ERROR_SEEN = 1e-9  # the estimate is cautious, so a smaller one only gets a warning
_LEAST_UNSHRUNK = 0.95
_MOST_FILLED = 0.05  # of the values, by their columns' means
_SUMMING_ROWS = NormalizeTotal, NormalizeL2, Poisson, Pearson


def values_imputed(model: Model) -> int:
    return int(model.gaps[model.used].sum()) if model.options.get("missing") in FILLING else 0


def model_notes(model: Model) -> list[Finding]:
    """Return all the findings that a model gives by itself."""
    seen = model.rows + model.rows_dropped
    notes = left_out_notes(model) + gap_notes(
        model, model.options.get("missing"), model.rows_dropped, seen, values_imputed(model)
    )
    if model.options["n_components"] == "mle" and _keeps_just_the_rank(model):
        notes.append(finding("mle"))
    if model.options.get("varimax_converged") is False:
        notes.append(finding("varimax"))
    if (key := model.options.get(SECOND_PASS)) in KINDS:
        notes.append(finding(key))
    notes += _solver_notes(model) + _em_notes(model) + _regression_notes(model)
    notes += _em_bias_notes(model) + _redundancy_notes(model)
    return notes + _last_digit_notes(model) + rank_notes(model)


def _solver_notes(model: Model) -> list[Finding]:
    """Return a warning if the iterative solver has left any component short of the tolerance."""
    if (residuals := model.residuals) is None:
        return []
    variances, tolerance = model.explained_variance, model.options["tolerance"]
    short = _components(model, residuals > residuals_allowed(variances, tolerance))
    if not has_converged(residuals, variances, tolerance):
        return [
            finding(
                "unconverged.solver",
                count=wording.count(model.options["iterations"], "iteration"),
                residual=residuals.max(),
                tolerance=tolerance,
                untrusted=f" Do not trust {short}." if short else "",
            )
        ]
    return [finding("unconverged.hidden", components=short)] if short else []


def _em_notes(model: Model) -> list[Finding]:
    change, tolerance = (model.options.get(each, 0) for each in ("last_change", "tolerance"))
    if change <= tolerance:
        return []
    count = wording.count(model.options["iterations"], "iteration")
    return [finding("unconverged.em", count=count, change=change, tolerance=tolerance)]


def _em_bias_notes(model: Model) -> list[Finding]:
    """Warn of steps that bias the imputation of `--missing em`, since they come before it."""
    if model.options.get("missing") != "em":
        return []
    notes, by_sums = [], [step for step in model.steps if isinstance(step, _SUMMING_ROWS)]
    if by_sums and values_imputed(model):
        notes.append(finding("em-bias.totals", step=by_sums[0].spelt()))
    if model.steps.get(FillAbsent):
        notes.append(finding("em-bias.absent"))
    return notes


def _redundancy_notes(model: Model) -> list[Finding]:
    """Warn of covariates that have no part in a regression, as a high power of years may not."""
    if not (step := model.steps.get(RegressOut)) or not step.coefficients.any():
        return []
    design = step.design
    idle = np.flatnonzero(~design.are_categories & ~step.coefficients.any(axis=1))
    names = [design.covariates[design.terms[at][0]].name for at in idle]
    return [finding("idle-covariates", labels=wording.some(names))] if names else []


@np.errstate(all="ignore")
def _regression_notes(model: Model) -> list[Finding]:
    """Doubt what a joint regression has lost, where its rows could not be read again."""
    if not (lost := cancellation_in(model)):
        return []
    notes, variances = [], np.asarray(model.column_variances)
    if lost.explained.any():
        columns = _named(model, model.used[lost.explained])
        notes.append(finding("rounding.explained", columns=columns))
    if lost.breaks_promise:
        share = lost.errors.sum() / model.spectrum[0]
        is_seen = share > _ERROR_SEEN or (lost.errors > 10**-FEWEST_GOOD_DIGITS * variances).any()
        note = finding("rounding.regression", share=share)
        notes.append(note if is_seen else note.as_warning())
    return notes


@np.errstate(all="ignore")
def _last_digit_notes(model: Model) -> list[Finding]:
    """Return warnings about columns whose variation lies in the last digits of a float64."""
    if model.column_variances is None:
        return []
    variances, means = model.column_variances / column_gains(model) ** 2, np.abs(model.data_mean)
    notes, magnitudes = [], means + model.steps.taken_off(len(model.selection))[model.used]
    is_coarse = variances < (1000 * np.spacing(magnitudes)) ** 2
    is_rounded = (magnitudes > 2**53) & (magnitudes <= 2**64) & is_coarse
    if is_rounded.any():
        notes.append(finding("rounding.integers", columns=_named(model, model.used[is_rounded])))
    constant = are_constant(variances * model.total_weight, model.total_weight, magnitudes)
    if model.options["standardize"] and (noisy := constant & (variances > 0)).any():
        notes.append(finding("last-digits", columns=_named(model, model.used[noisy])))
    return notes


def _components(model: Model, chosen: Array) -> str:
    """Name those of the `chosen` components that are above the rounding floor."""
    names = np.array(score_names(model.n_components))
    return wording.some(names[chosen & ~model.below_floor].tolist(), 5)


def _keeps_just_the_rank(model: Model) -> bool:
    return (
        model.n_components == int((model.spectrum > model.rounding_floor).sum()) < len(model.mean)
    )


def rank_notes(model: Model) -> list[Finding]:
    """Return warnings if some components have little or no variance beyond rounding."""
    if model.total_variance == 0:
        return [finding("no-variance")]
    notes, remedies = [], " or ".join(_remedies_for_rounding(model))
    if rough := _components(model, has_few_digits(model)):
        advice = f"Try {remedies}, or lower" if remedies else "Lower"
        notes.append(
            finding("few-digits", digits=FEWEST_GOOD_DIGITS, components=rough, advice=advice)
        )
    if noise := int(model.below_floor.sum()):
        zeros = " Whitening gives zeros there." if model.options["whiten"] else ""
        hint = f" If there should be more, try {remedies}." if remedies else ""
        rank, count = model.n_components - noise, wording.count(noise, "component")
        note = finding(
            "rank", rank=rank, count=count, floor=model.rounding_floor, more=zeros + hint
        )
        # Whoever asks for every component expects the last to be empty, unless they are whitened.
        notes.append(note if model.options["n_components"] or zeros else note.as_fact())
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
) -> list[Finding]:
    """Return findings about the rows that were dropped, and the missing values that were filled."""
    notes = []
    if dropped:
        notes.append(finding("dropped-rows", dropped=dropped, rows=rows))
    if imputed:
        source = "from the rest of the row" if missing == "em" else "with the column's mean"
        notes.append(finding("filled", how=source, count=wording.count(imputed, "gap")))
    if missing == "mean" and (share := imputed / max(rows * len(model.mean), 1)) > _MOST_FILLED:
        notes.append(finding("many-means", share=share))
    return notes


def left_out_notes(model: Model) -> list[Finding]:
    """Return the facts that name the columns which a model leaves out for missing values."""
    if len(model.used) == len(model.selection):
        return []
    unused = np.setdiff1d(np.arange(len(model.selection)), model.used, assume_unique=True)
    all_missing = model.gaps[unused] == model.rows + model.rows_dropped
    reasons = {
        "missing in every row": unused[all_missing],
        "with gaps in the rows": unused[~all_missing],
    }
    return [
        finding(
            "dropped-columns",
            count=wording.count(positions.size, "column"),
            reason=reason,
            columns=_named(model, positions),
        )
        for reason, positions in reasons.items()
        if positions.size
    ]


def shrinkage_notes(model: Model, present: Array) -> list[Finding]:
    """Say how much smaller the scores of new rows come out, where columns far outnumber rows.

    A component then fits part of its own rows' noise, which no other row shares. For noise of the
    variance σ² along each of the rows' directions, that is σ² of its λ (Lee, Zou and Wright, 2010).
    Scores shrink further if only some of the model's columns are `present`.
    """
    rows, columns, variances = sample_size(model) - 1, len(model.mean), model.explained_variance
    edge = noise_edge(model.spectrum, model.total_variance, rows, columns)
    signal = variances[variances > (edge or 0)]
    if columns < 2 * rows or not 0 < len(signal) < rows:
        return []
    noise = max(model.total_variance - signal.sum(), 0) / (rows - len(signal))
    shares = np.maximum(1 - noise / signal, 0) * (model.components[: len(signal)] ** 2 @ present)
    spelt = [f"{share:.0%} on {name}" for share, name in zip(shares, score_names(5), strict=False)]
    note = finding("shrinkage", columns=columns, rows=model.rows, shares=wording.some(spelt))
    return [note] if shares.min() < _LEAST_UNSHRUNK else []


def _named(model: Model, positions: Array) -> str:
    named = ", ".join(map(model.selection.label, positions[:_MOST_COLUMNS_NAMED]))
    if (more := positions.size - _MOST_COLUMNS_NAMED) > 0:
        named += f" and {more:,} more"
    return named if model.selection.names else f"{named} (counting from 0)"


def fit_notes(rows: PreparedRows, model: Model) -> list[Finding]:
    """Return the findings that need the model: its own, and those about a few of its rows."""
    notes = model_notes(model) + _weight_notes(rows.options, model)
    if rows.inputs.first.is_table and not model.steps:
        notes += id_notes(rows, model) + totals_notes(rows, model)
    return notes


def _weight_notes(options: Options, model: Model) -> list[Finding]:
    """Doubt weights that may be no counts, where their scale shows in the variances."""
    total, rows = model.total_weight, model.rows
    by_totals = [step for step in model.steps if isinstance(step, Poisson | Pearson)]
    if options.uses(Role.WEIGHT) and by_totals and options.ddof == 0:
        has_mean_one = np.isclose(total, [rows, rows + model.rows_masked], rtol=1e-3).any()
        return [] if has_mean_one else [finding("weights.residuals", step=by_totals[0].spelt())]
    if not options.uses(Role.WEIGHT) or "ddof" in options.given_names or not 1 < total < rows:
        return []
    note = finding(
        "weights.total", total=total, count=wording.count(rows, "row"), divisor=total - 1
    )
    return [note] if 1 / (total - 1) - 1 / (rows - 1) > _TELLING_SHARE else []
