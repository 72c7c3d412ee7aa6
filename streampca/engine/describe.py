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


def plan_record(plan: Plan, name: str, rows: int | None, columns: int) -> Record:
    return {
        "input": name,
        "rows": rows,
        "columns": columns,
        "n_components": plan.n_components,
        "passes": [
            {
                "name": stage.label,
                "workers": stage.schedule.threads,
                "block_rows": stage.schedule.block_rows,
                "decodes_per_chunk": stage.schedule.decodes,
                "peak_memory_bytes": stage.peak_bytes,
            }
            for stage in plan.passes
        ],
        "solve_peak_memory_bytes": plan.solve_peak_bytes,
        "predicted_peak_memory_bytes": plan.peak_bytes,
        "memory_budget_bytes": plan.budget.limit_bytes,
        "model_bytes": plan.model_bytes,
        "output_bytes": plan.output_bytes,
    }


def plan_text(record: Record, size_known: bool) -> str:
    bound = "" if size_known else "at most "
    rows = "unknown" if record["rows"] is None else f"{record['rows']:,}"
    lines = [("Input", f"{record['input']}: {rows} rows x {record['columns']:,} columns")]
    for stage in record["passes"]:
        decodes = stage["decodes_per_chunk"]
        decoding = (
            "nothing decoded twice" if decodes == 1 else f"chunks decoded up to {decodes} times"
        )
        reading = f"reads of up to {stage['block_rows']:,} rows, {decoding}"
        memory = wording.size(stage["peak_memory_bytes"])
        lines.append(
            (stage["name"], f"{wording.count(stage['workers'], 'worker')}, {reading}; {memory}")
        )
    if solve_bytes := record["solve_peak_memory_bytes"]:
        components = bound + wording.count(record["n_components"], "component")
        lines.insert(2, ("Solve", f"{components}; {wording.size(solve_bytes)}"))
    peak, budget = record["predicted_peak_memory_bytes"], record["memory_budget_bytes"]
    lines.append(
        ("Peak memory", f"{wording.size(peak)} predicted, of {wording.size(budget)} allowed")
    )
    for label, key in (("Model size", "model_bytes"), ("Output size", "output_bytes")):
        if record[key]:
            lines.append((label, bound + wording.size(record[key])))
    return aligned(lines)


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
        "columns_left_out": model.input_columns - len(model.mean),
        "model_id": model.id,
    }


def provenance_record(model: Model) -> Record:
    return {
        "options": dict(model.options),
        "inputs": [asdict(origin) for origin in model.inputs],
        "warnings": list(model.notes),
        "streampca_version": model.version,
    }


def outcome_record(outcome: Outcome) -> Record:
    return model_record(outcome.model) | {
        "rows": outcome.rows,
        "rows_read": outcome.rows_read,
        "rows_written": outcome.rows_written,
        "model": outcome.model_output,
        "outputs": outcome.outputs,
        "outputs_skipped": outcome.outputs_skipped,
        "seconds": outcome.seconds,
        "peak_memory_bytes": machine.peak_resident_bytes(),
        "predicted_peak_memory_bytes": outcome.plan and outcome.plan.peak_bytes,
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
