"""These functions give a model as plain data for JSON, and as text for people."""

import math
from typing import Any

from streampca import wording
from streampca.core.model.data import REFINED, Model, Origin, axis_shares, axis_variances
from streampca.core.model.diagnostics import CALIBRATION
from streampca.core.prepare.column_steps import Clip, FillAbsent
from streampca.core.prepare.steps import ColumnStep, RowStep
from streampca.stored import pack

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
    apart, healthy = ("shard", CALIBRATION), model.options.get(CALIBRATION, {}).get("rows")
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
    return "\n".join(f"{label:<{width}}  {text}" for label, text in lines)
