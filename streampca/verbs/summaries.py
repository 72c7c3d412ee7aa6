"""A model, a plan and an outcome, as plain data for JSON and as text for people."""

import math
from typing import Any

from streampca import wording
from streampca.core.kernels.compiled import kernel_name
from streampca.core.labels.periods import PERIODS
from streampca.core.model.data import REFINED, Model, Origin, axis_shares, axis_variances
from streampca.core.model.diagnostics import CALIBRATION
from streampca.core.prepare.column_steps import Clip, FillAbsent
from streampca.core.prepare.steps import ColumnStep, RowStep
from streampca.engine import machine
from streampca.engine.plan import Memory
from streampca.fitting.provenance import values_imputed
from streampca.scoring.scorer import Delivered
from streampca.stored import pack
from streampca.verbs.job import DryRun, Outcome

Record = dict[str, Any]

_MOST_TABLE_ROWS = 20
ROUTE_TEXTS = {
    "covariance": "exactly, from the covariance",
    "wide": "exactly, from the Gram matrix of the rows",
    "iterative": "iteratively",
}


def route_text(model: Model) -> str:
    text = ROUTE_TEXTS[model.options.get("route", "covariance")]
    if (change := model.options.get("last_change")) is not None:
        iterations = wording.count(model.options["iterations"], "iteration")
        return f"with gaps filled by EM: a last change of {change:.1e} after {iterations}"
    if model.residuals is None:
        return text + (", refined" if model.options.get("solved") == REFINED else "")
    iterations = wording.count(model.options["iterations"], "iteration")
    return f"{text}: residuals of up to {model.residuals.max():.1e} after {iterations}"


def step_texts(model: Model) -> list[str]:
    """Return a phrase for each thing that is done to the rows before they are projected."""
    options, steps = model.options, model.steps.without(FillAbsent)
    texts = [step.describe(options) for step in steps.of_kind(RowStep)]
    if ranked_by := options.get("ranked_by"):
        texts.append(f"{wording.count(len(model.selection), 'column')} chosen by {ranked_by}")
    texts += [step.describe(options) for step in steps.without(Clip).of_kind(ColumnStep)]
    if options.get("baseline"):
        texts.append(f"learnt where {' and '.join(options['baseline'])}")
    if options.get("normalize") == "binomial":
        texts.append("binomial scaling")
    if options["standardize"]:
        texts.append("standardised")
    texts += [step.describe(options) for step in steps.of_kind(Clip)]  # in standard deviations
    if model.column_weights is not None:
        texts.append("columns weighted")
    return texts


def model_record(model: Model) -> Record:
    return {
        "rows": model.rows,
        "columns": len(model.mean),
        "n_components": model.n_components,
        "explained_variance": model.explained_variance.tolist(),
        "explained_variance_ratio": model.explained_variance_ratio.tolist(),
        "rotated_variance": None
        if (rotated := model.rotated_variance) is None
        else rotated.tolist(),
        "total_variance": model.total_variance,
        "rounding_floor": model.rounding_floor,
        "components_below_floor": int(model.below_floor.sum()),
        "sampling_error": model.sampling_error.tolist(),
        "separated": [None if math.isnan(each) else each > 1 for each in model.separation.tolist()],
        "columns_left_out": len(model.selection) - len(model.mean),
        "rows_dropped": model.rows_dropped,
        "rows_masked": model.rows_masked,
        "steps": step_texts(model),
        "route": model.options.get("route", "covariance"),
        "iterations": model.options.get("iterations"),
        "residuals": None if model.residuals is None else model.residuals.tolist(),
        "last_change": model.options.get("last_change"),
        "model_id": model.id,
    }


def provenance_record(model: Model) -> Record:
    return {
        "column_names": model.column_names,
        "options": dict(model.options),
        "inputs": [pack(origin) for origin in model.inputs],
        "warnings": list(model.notes),
        "streampca_version": model.version,
    }


def provenance_lines(model: Model) -> list[tuple[str, str]]:
    apart, healthy = ("shard", PERIODS, CALIBRATION), model.options.get(CALIBRATION, {}).get("rows")
    options = {name: value for name, value in model.options.items() if name not in apart}
    shard = model.options.get("shard")
    lines = {
        "Model": f"{model.id}, from streampca {model.version}",
        "Data": f"{model.rows:,} rows x {len(model.mean):,} columns",
        "Columns": wording.some(model.column_names or ()),
        "Steps": "; ".join(step_texts(model)),
        "Solved": route_text(model),
        "Options": ", ".join(f"{name}={value}" for name, value in options.items()),
        "Limits": f"calibrated on {healthy:,} rows" if healthy else "",
        "Shard": f"{shard['index']}/{shard['count']}" if shard else "",
    }
    return [(label, text) for label, text in lines.items() if text]


def origin_text(origin: Origin) -> str:
    array = f"{origin.dataset} in {origin.path}" if origin.dataset else origin.path
    return f"{array}, rows {origin.start}:{origin.stop}"


def cautions(model: Model) -> list[str]:
    """Return for each component the reason not to trust it, or "" if there is none."""
    return [
        "below the rounding floor" if below else "not separated" if separation <= 1 else ""
        for below, separation in zip(model.below_floor, model.separation, strict=True)
    ]


def variance_table(model: Model, *, whole: bool = False) -> str:
    shares, remarks = model.explained_variance_ratio, cautions(model)
    cumulative = shares.cumsum()
    heading = f"Component  {'Variance':>14}  {'Share':>7}  Cumulative"
    if model.varimax is not None:
        heading += f"  {'After varimax':>14}  {'Share':>7}"
        rotated = zip(axis_variances(model), axis_shares(model), remarks, strict=True)
        remarks = [f"{each:>14.8g}  {share:>7.2%}  {remark}" for each, share, remark in rotated]
    lines = [
        f"{index + 1:>9}  {variance:>14.8g}  {shares[index]:>7.2%}  {cumulative[index]:>10.2%}  "
        f"{remarks[index]}".rstrip()
        for index, variance in enumerate(model.explained_variance)
    ]
    if not whole and len(lines) > _MOST_TABLE_ROWS:
        lines[10:-1] = [f"{'...':>9}"]
    return "\n".join([heading, *lines])


def aligned(lines: list[tuple[str, str]]) -> str:
    width = max(len(label) for label, _ in lines)
    return "\n".join(wording.one_line(f"{label:<{width}}  {text}") for label, text in lines)


def plan_record(dry_run: DryRun) -> Record:
    """Return the plan as `--dry-run --json` prints it."""
    plan = dry_run.plan
    return {
        "input": dry_run.name,
        "rows": dry_run.rows,
        "columns": dry_run.columns,
        "route": plan.route,
        "kernel": kernel_name(dry_run.options.device),
        "n_components": plan.n_components,
        "passes": [
            {
                "name": each.label,
                "purpose": each.purpose,
                "workers": each.schedule.threads,
                "block_rows": each.schedule.block_rows,
                "decodes_per_chunk": each.schedule.decodes,
                "peak_memory_bytes": each.memory.total(),
                "device_memory_bytes": each.schedule.device_bytes,
                "memory_bytes": dict(each.memory.most_common()),
            }
            for each in plan.passes.values()
        ],
        "solve_peak_memory_bytes": plan.solve_memory.total(),
        "solve_memory_bytes": dict(plan.solve_memory.most_common()),
        "predicted_peak_memory_bytes": plan.peak_bytes,
        "memory_budget_bytes": plan.budget.limit_bytes,
        "model_bytes": plan.model_bytes,
        "output_bytes": plan.output_bytes,
        "scratch_bytes": plan.scratch_bytes,
    } | ({"layout": dry_run.layout} if dry_run.layout else {})


def plan_text(dry_run: DryRun) -> str:
    """Return the plan as `--dry-run` prints it, with each stage's memory term by term."""
    plan, bound = dry_run.plan, ""
    if dry_run.options.learns_count:
        bound = "at least " if plan.route == "wide" else "at most "
    rows = "unknown" if dry_run.rows is None else f"{dry_run.rows:,}"
    lines = [("Input", f"{dry_run.name}: {rows} rows x {dry_run.columns:,} columns")]
    if dry_run.layout:
        lines.append(("Read as", dry_run.layout))
    lines.append(("Kernel", kernel_name(dry_run.options.device)))
    for each in plan.passes.values():
        schedule, decoding = each.schedule, "nothing decoded twice"
        if schedule.decodes > 1:
            decoding = f"chunks decoded up to {schedule.decodes} times"
        workers = wording.count(schedule.threads, "worker")
        how = f"{workers}, blocks of up to {schedule.block_rows:,}, {decoding}"
        card = f"{wording.size(schedule.device_bytes)} on the GPU" * bool(schedule.device_bytes)
        lines += _stage_lines(each.label, [each.purpose, how, card], each.memory)
    if plan.route:
        how = f"{bound}{wording.count(plan.n_components, 'component')}, {ROUTE_TEXTS[plan.route]}"
        lines += _stage_lines("Solve", [how], plan.solve_memory)
    peak, budget = wording.size(plan.peak_bytes), wording.size(plan.budget.limit_bytes)
    lines.append(("Peak memory", f"{peak} predicted, of {budget} allowed"))
    if plan.scratch_bytes:
        lines.append(("Scratch space", wording.size(plan.scratch_bytes)))
    for label, size in (("Model size", plan.model_bytes), ("Output size", plan.output_bytes)):
        if size:
            lines.append((label, bound + wording.size(size)))
    return aligned(lines)


def _stage_lines(label: str, phrases: list[str], memory: Memory) -> list[tuple[str, str]]:
    heading = "; ".join(filter(None, [*phrases, wording.size(memory.total())]))
    terms = (f"{wording.size(size):>9}  {name}" for name, size in memory.most_common())
    return [(label, heading), *(("", term) for term in terms)]


def outcome_record(outcome: Outcome | None, seconds: float) -> Record:
    """Return the summary as `--json` prints it. A shard with no input has no outcome."""
    if outcome is None:
        return {"rows": 0, "outputs": []}
    inputs, delivered, target = outcome.inputs, outcome.delivered, outcome.outputs.model_target
    return model_record(outcome.model) | {
        "layout": inputs.layout if inputs else None,
        "values_imputed": values_imputed(outcome.model),
        **dict.fromkeys(("inputs_excluded", "rows_excluded", "columns_excluded"), 0),
        **outcome.own_counts,
        "columns_ignored": inputs.ignored if inputs else 0,
        "columns_absent": inputs.absent if inputs else 0,
        "rows_read": outcome.rows_read,
        "components_used": (delivered or outcome.model).n_components,
        "rows_written": delivered.rows_written if delivered else 0,
        "model": str(target) if target else None,
        "outputs": delivered.outputs if delivered else [],
        "outputs_skipped": delivered.outputs_skipped if delivered else 0,
        "diagnostics": _outliers_record(delivered) if delivered else None,
        "report": outcome.report,
        "kernel": kernel_name(outcome.outputs.options.device),
        "seconds": seconds,
        "peak_memory_bytes": machine.peak_resident_bytes(),
        "predicted_peak_memory_bytes": outcome.predicted_peak_bytes,
    }


def _outliers_record(delivered: Delivered) -> Record | None:
    if not (monitor := delivered.monitor):
        return None
    limits, counts = monitor.limits.items(), delivered.counts.rows
    return {
        "confidence": monitor.confidence,
        **{f"{name}_limit": limit if math.isfinite(limit) else None for name, limit in limits},
        "rows": counts.rows - counts.blank,
        "t2_outliers": counts.past_t2,
        "spe_outliers": counts.past_spe,
        "outliers": counts.past_either,
    }
