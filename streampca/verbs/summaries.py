"""Plans, outcomes and models as plain data for JSON, and as text for people."""

import math
from typing import Any

from streampca import wording
from streampca.core.model.data import Model, Origin
from streampca.engine import machine
from streampca.engine.plan import Plan
from streampca.stored import pack
from streampca.verbs.outcome import Outcome, Outliers

Record = dict[str, Any]

_MOST_TABLE_ROWS = 20
_ROUTES = {
    "covariance": "exactly, from the covariance",
    "wide": "exactly, from the Gram matrix of the rows",
    "iterative": "iteratively",
}


def plan_record(plan: Plan, name: str, rows: int | None, columns: int) -> Record:
    return {
        "input": name,
        "rows": rows,
        "columns": columns,
        "route": plan.route,
        "n_components": plan.n_components,
        "passes": [
            {
                "name": stage.label,
                "purpose": stage.purpose,
                "workers": stage.schedule.threads,
                "block_rows": stage.schedule.block_rows,
                "decodes_per_chunk": stage.schedule.decodes,
                "peak_memory_bytes": stage.peak_bytes,
            }
            for stage in plan.passes.values()
        ],
        "solve_peak_memory_bytes": plan.solve_peak_bytes,
        "predicted_peak_memory_bytes": plan.peak_bytes,
        "memory_budget_bytes": plan.budget.limit_bytes,
        "model_bytes": plan.model_bytes,
        "output_bytes": plan.output_bytes,
        "scratch_bytes": plan.scratch_bytes,
    }


def plan_text(record: Record, size_known: bool) -> str:
    bound = "" if size_known else "at least " if record["route"] == "wide" else "at most "
    rows = "unknown" if record["rows"] is None else f"{record['rows']:,}"
    lines = [("Input", f"{record['input']}: {rows} rows x {record['columns']:,} columns")]
    if "layout" in record:
        lines.append(("Read as", record["layout"]))
    for stage in record["passes"]:
        decodes = stage["decodes_per_chunk"]
        decoding = (
            "nothing decoded twice" if decodes == 1 else f"chunks decoded up to {decodes} times"
        )
        workers = wording.count(stage["workers"], "worker")
        how = f"{workers}, blocks of up to {stage['block_rows']:,}, {decoding}"
        parts = stage["purpose"], how, wording.size(stage["peak_memory_bytes"])
        lines.append((stage["name"], "; ".join(filter(None, parts))))
    if solve_bytes := record["solve_peak_memory_bytes"]:
        components = bound + wording.count(record["n_components"], "component")
        route = _ROUTES[record["route"]]
        lines.append(("Solve", f"{components}, {route}; {wording.size(solve_bytes)}"))
    peak, budget = record["predicted_peak_memory_bytes"], record["memory_budget_bytes"]
    lines.append(
        ("Peak memory", f"{wording.size(peak)} predicted, of {wording.size(budget)} allowed")
    )
    if record["scratch_bytes"]:
        lines.append(("Scratch space", wording.size(record["scratch_bytes"])))
    for label, key in (("Model size", "model_bytes"), ("Output size", "output_bytes")):
        if record[key]:
            lines.append((label, bound + wording.size(record[key])))
    return aligned(lines)


def route_text(model: Model) -> str:
    text = _ROUTES[model.options.get("route", "covariance")]
    if model.residuals is None:
        return text
    iterations = wording.count(model.options["iterations"], "iteration")
    return f"{text}: residuals of up to {model.residuals.max():.1e} after {iterations}"


def step_texts(model: Model) -> list[str]:
    """What is done to the rows before they are projected, in order."""
    steps, options, weights = model.steps, model.options, model.column_weights
    groups = wording.count(len(steps.centring.groups) if steps.centring else 0, "group")
    chosen = wording.count(len(model.selection), "column")
    median = ", the median" * (options.get("normalize_total") == "median")
    texts = {
        f"rows scaled to a total of {steps.total or 0:.10g}{median}": steps.total,
        "log(1 + x)": steps.log1p,
        "rows scaled to length 1": steps.unit_length,
        f"{chosen} chosen by {options.get('ranked_by')}": options.get("ranked_by"),
        f"the means of {groups} subtracted": steps.centring,
        "standardised": options["standardize"],
        f"clipped at {options.get('clip', 0):g}": steps.clipping,
        "columns weighted": weights is not None,
    }
    return [text for text, applies in texts.items() if applies]


def model_record(model: Model) -> Record:
    return {
        "rows": model.rows,
        "columns": len(model.mean),
        "n_components": model.n_components,
        "explained_variance": model.explained_variance.tolist(),
        "explained_variance_ratio": model.explained_variance_ratio.tolist(),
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
    options = {name: value for name, value in model.options.items() if name != "shard"}
    shard = model.options.get("shard")
    lines = {
        "Model": f"{model.id}, from streampca {model.version}",
        "Data": f"{model.rows:,} rows x {len(model.mean):,} columns",
        "Columns": wording.some(model.column_names or ()),
        "Steps": "; ".join(step_texts(model)),
        "Solved": route_text(model),
        "Options": ", ".join(f"{name}={value}" for name, value in options.items()),
        "Shard": f"{shard['index']}/{shard['count']}" if shard else "",
    }
    return [(label, text) for label, text in lines.items() if text]


def origin_text(origin: Origin) -> str:
    array = f"{origin.dataset} in {origin.path}" if origin.dataset else origin.path
    return f"{array}, rows {origin.start}:{origin.stop}"


def outcome_record(outcome: Outcome) -> Record:
    inputs = outcome.inputs
    return model_record(outcome.model) | {
        "layout": inputs.layout if inputs else None,
        "rows": outcome.rows,
        "rows_dropped": outcome.rows_dropped,
        "rows_masked": outcome.rows_masked,
        "values_imputed": outcome.values_imputed,
        "columns_ignored": inputs.ignored if inputs else 0,
        "columns_absent": inputs.absent if inputs else 0,
        "rows_read": outcome.rows_read,
        "rows_written": outcome.rows_written,
        "model": outcome.model_output,
        "outputs": outcome.outputs,
        "outputs_skipped": outcome.outputs_skipped,
        "diagnostics": outcome.outliers and outliers_record(outcome.outliers),
        "report": outcome.report,
        "seconds": outcome.seconds,
        "peak_memory_bytes": machine.peak_resident_bytes(),
        "predicted_peak_memory_bytes": outcome.plan.peak_bytes,
    }


def outliers_record(outliers: Outliers) -> Record:
    limits, counts = outliers.limits.items(), outliers.counts
    return {
        "confidence": outliers.confidence,
        **{f"{name}_limit": limit if math.isfinite(limit) else None for name, limit in limits},
        "rows": outliers.rows_scored,
        "t2_outliers": counts.past_t2,
        "spe_outliers": counts.past_spe,
        "outliers": counts.past_either,
    }


def outliers_text(outliers: Outliers) -> str:
    limits, counts, rows = outliers.limits, outliers.counts, outliers.rows_scored
    return (
        f"{counts.past_either:,} of {rows:,} rows ({counts.past_either / max(rows, 1):.2%}) at "
        f"{100 * outliers.confidence:g}% confidence: {counts.past_t2:,} with T2 over "
        f"{limits['t2']:.4g}, {counts.past_spe:,} with SPE over {limits['spe']:.4g}"
    )


def cautions(model: Model) -> list[str]:
    """For each component, why not to trust it, if there is a reason."""
    return [
        "below the rounding floor" if below else "not separated" if separation <= 1 else ""
        for below, separation in zip(model.below_floor, model.separation, strict=True)
    ]


def variance_table(model: Model, *, whole: bool = False) -> str:
    shares, remarks = model.explained_variance_ratio, cautions(model)
    cumulative = shares.cumsum()
    lines = [
        f"{index + 1:>9}  {variance:>14.8g}  {shares[index]:>7.2%}  {cumulative[index]:>10.2%}  "
        f"{remarks[index]}".rstrip()
        for index, variance in enumerate(model.explained_variance)
    ]
    if not whole and len(lines) > _MOST_TABLE_ROWS:
        lines[10:-1] = [f"{'...':>9}"]
    return "\n".join([f"Component  {'Variance':>14}  {'Share':>7}  Cumulative", *lines])


def aligned(lines: list[tuple[str, str]]) -> str:
    width = max(len(label) for label, _ in lines)
    return "\n".join(f"{label:<{width}}  {text}" for label, text in lines)
