"""The verb `compare`: the drift between two models, as plain data and as text."""

from dataclasses import asdict

import numpy as np

from streampca import wording
from streampca.core.model.data import Model
from streampca.core.model.drift import Common, drift_between
from streampca.engine.observer import Observer
from streampca.errors import InputError
from streampca.findings import finding
from streampca.io.writers.model_file import as_model
from streampca.options.readers import PathLike
from streampca.verbs.summaries import Record, step_texts

_MOST_COLUMNS_LISTED = 100


def compare(old: Model | PathLike, new: Model | PathLike, observer: Observer) -> Record:
    """Measure the drift between two models, and warn of what else sets them apart."""
    old, new = as_model(old, with_moments=True), as_model(new, with_moments=True)
    common = Common.of(old, new)
    if not common.new.size:
        raise InputError(
            f"The models {old.id} and {new.id} have no columns in common, by name or by place. "
            "Give models of the same columns."
        )
    return drift_record(old, new, common, observer)


def drift_record(old: Model, new: Model, common: Common, observer: Observer) -> Record:
    """Do the work of `compare`, for two models that are known to have some columns in common."""
    record = asdict(drift_between(old, new, common))
    record["swapped"] = list(map(list, record["swapped"]))
    for key, model, shared in (("added", new, common.new), ("removed", old, common.old)):
        names = np.array(model.column_names or model.column_index, object)
        record[f"columns_{key}"] = own = np.delete(names, shared)[:_MOST_COLUMNS_LISTED].tolist()
        if count := len(names) - len(shared):
            spelt, columns = wording.count(count, "column"), wording.some(list(map(repr, own)))
            observer.note(finding("drift.columns", change=key, count=spelt, columns=columns))
    solving = "standardize", "center", "normalize"
    ways = [(m.steps.flags(), *map(m.options.get, solving)) for m in (old, new)]
    if ways[0] != ways[1]:
        both = " against ".join("; ".join(step_texts(m)) or "no steps" for m in (old, new))
        observer.note(finding("drift.steps", steps=both))
    return {"old_model_id": old.id, "new_model_id": new.id, **record}


def drift_lines(record: Record) -> list[tuple[str, str]]:
    angle = "unknown, since no component is well separated"
    if record["max_angle"] is not None:
        separated = wording.count(record["separated_components"], "well-separated component")
        angle = f"{record['max_angle']:.2f} degrees at most, among {separated}"
    swapped = [f"PC{old} is now PC{new}" for old, new in record["swapped"]]
    lines = [
        ("Angle", angle),
        ("Principal angles", wording.some([f"{a:.2f}" for a in record["principal_angles"][::-1]])),
        ("Swapped", wording.some(swapped) or "none"),
        ("Mean shift", f"{record['mean_shift']:.3g} standard deviations"),
        (
            "Explained",
            f"{record['explained_by_old']:.2%} of the new variance by the old components, "
            f"{record['explained_by_new']:.2%} by the new",
        ),
    ]
    return lines + [("Changed most", column_text(each)) for each in record["columns"]]


def column_text(column: Record) -> str:
    spread = "" if column["spread_ratio"] is None else f", spread x{column['spread_ratio']:.3g}"
    return (
        f"column {column['column']!r}: mean {column['mean_shift']:+.2g} standard deviations"
        f"{spread}, loadings changed by {column['loading_change']:.2g}"
    )
