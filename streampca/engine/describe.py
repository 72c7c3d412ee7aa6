"""Plans, outcomes and models as plain data for JSON, and as text for people."""

from dataclasses import asdict
from typing import Any

from streampca import wording
from streampca.core.model import Model
from streampca.engine import machine
from streampca.engine.plan import Plan
from streampca.engine.results import Outcome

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
        "inputs": [asdict(origin) for origin in model.inputs],
        "warnings": list(model.notes),
        "streampca_version": model.version,
    }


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
        "seconds": outcome.seconds,
        "peak_memory_bytes": machine.peak_resident_bytes(),
        "predicted_peak_memory_bytes": outcome.plan.peak_bytes,
    }


def variance_table(model: Model, *, whole: bool = False) -> str:
    cumulative = model.explained_variance_ratio.cumsum()
    below_floor = model.below_floor
    lines = [
        f"{index + 1:>9}  {variance:>14.8g}  {model.explained_variance_ratio[index]:>7.2%}  "
        f"{cumulative[index]:>10.2%}{'  below the rounding floor' * int(below_floor[index])}"
        for index, variance in enumerate(model.explained_variance)
    ]
    if not whole and len(lines) > _MOST_TABLE_ROWS:
        lines[10:-1] = [f"{'...':>9}"]
    return "\n".join([f"Component  {'Variance':>14}  {'Share':>7}  Cumulative", *lines])


def aligned(lines: list[tuple[str, str]]) -> str:
    width = max(len(label) for label, _ in lines)
    return "\n".join(f"{label:<{width}}  {text}" for label, text in lines)
