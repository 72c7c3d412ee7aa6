"""These functions give a job's plan or outcome as plain data for JSON, and a plan as text."""

import math

from streampca import wording
from streampca.core.kernels.compiled import kernel_name
from streampca.engine import machine
from streampca.engine.plan import Memory
from streampca.fitting.model_notes import values_imputed
from streampca.scoring.scorer import Delivered
from streampca.verbs.job.outcome import DryRun, Outcome
from streampca.verbs.summaries import ROUTE_TEXTS, Record, aligned, model_record


def plan_record(dry_run: DryRun) -> Record:
    """Return the plan as `--dry-run --json` prints it."""
    plan = dry_run.plan
    return {
        "input": dry_run.name,
        "rows": dry_run.rows,
        "columns": dry_run.columns,
        "route": plan.route,
        "kernel": kernel_name(),
        "n_components": plan.n_components,
        "passes": [
            {
                "name": each.label,
                "purpose": each.purpose,
                "workers": each.schedule.threads,
                "block_rows": each.schedule.block_rows,
                "decodes_per_chunk": each.schedule.decodes,
                "peak_memory_bytes": each.memory.total(),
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
    lines.append(("Kernel", kernel_name()))
    for each in plan.passes.values():
        schedule, decoding = each.schedule, "nothing decoded twice"
        if schedule.decodes > 1:
            decoding = f"chunks decoded up to {schedule.decodes} times"
        workers = wording.count(schedule.threads, "worker")
        how = f"{workers}, blocks of up to {schedule.block_rows:,}, {decoding}"
        lines += _stage_lines(each.label, [each.purpose, how], each.memory)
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
        "kernel": kernel_name(),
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
