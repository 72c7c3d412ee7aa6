"""Tonight's rows are held against the control limits of last night's model."""

import math
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from functools import reduce

import numpy as np

from streampca.core.arrays import Array
from streampca.core.labels.labels import Labels
from streampca.core.model.affine import MEASURES
from streampca.core.model.data import Model
from streampca.core.model.diagnostics import (
    NO_ROWS,
    Attribution,
    Distributions,
    OutlierReduction,
    OutlierTotals,
    calibrated,
    limit_notes,
)
from streampca.engine.passes.mapping import tiles_for
from streampca.engine.passes.summing import SumPass
from streampca.errors import blaming
from streampca.io.sources.stack import Stack
from streampca.nightly.agenda import Agenda
from streampca.nightly.cache import SumCache
from streampca.nightly.dates import date_of, within
from streampca.nightly.listing import Member
from streampca.nightly.opening import inputs_to_score, with_facts
from streampca.scoring.scorer import Scorer
from streampca.stored import fingerprint
from streampca.verbs.job.outputs import Outputs
from streampca.verbs.job.workspace import Caller, Workspace
from streampca.verbs.summaries import Record

_MOST_NAMED = 5
_LEAST_ROWS_PAST_A_LIMIT = 2  # that it takes to calibrate one


def monitored(
    members: Sequence[Member], model: Model, agenda: Agenda, caller: Caller
) -> tuple[Record, list[Member]]:
    """Find the outliers among new members, and return those with what opening them has told.

    A refit would absorb a fault, so `model` is the one from before them.
    """
    config = agenda.config
    changes: Record = {"diagnostics": True, "confidence": config.options.confidence}
    if config.options.missing == "drop-columns":  # which the model cannot do any more
        changes["missing"] = "mean"
    options = config.options_for("transform").updated(changes)
    inputs = inputs_to_score(members, model, options, config, with_times=True)
    workspace = Workspace(Outputs(options), caller, agenda.home.work)
    projection = Scorer.open(inputs, model, workspace.scratch())
    rows, affine = projection.rows, projection.affine(model)
    assert affine.monitor is not None
    counting = OutlierReduction(
        tiles_for(rows.stack, model.n_components),
        affine,
        Attribution.of(model, affine.monitor),
        keeps_distributions=config.settings.calibrate is not None,
    )
    summing = SumPass(name="outliers", title="New rows", rows=rows.stack, reduction=counting)
    runner = workspace.runner(rows)
    runner.plan([summing], rows)
    workspace.start(runner, rows, projection.notes(model))
    if config.alerts.max_outlier_fraction is not None:
        caller.observer.warn(*limit_notes(model, options.confidence))
    total, files, worst = OutlierTotals(), [], []
    for member, part, labels in zip(members, rows.parts(), rows.labels_of_parts(), strict=True):
        with blaming(member.place.address if member.place else None), rows.explaining_errors():
            found = runner.sum(replace(summing, rows=part))
        if counting.keeps_distributions:
            agenda.home.sums().put(_judged_key(member, agenda), found.distributions)
        total = counting.merge(total, replace(found, distributions=NO_ROWS))
        files.append(_file_record(member, found, labels))
        worst += _row_records(member, found.worst, part, labels)
    limits = affine.monitor.limits
    record = {
        "model_id": model.id,
        "rows": total.rows,
        "outliers": total.outliers,
        "outlier_fraction": total.outliers / total.rows if total.rows else None,
        "explained": 1 - total.unexplained / total.squares if total.squares else None,
        "t2_outliers": total.past_t2,
        "spe_outliers": total.past_spe,
        **{f"{name}_limit": _finite(limit) for name, limit in limits.items()},
        "columns": _column_records(total, model),
        "files": sorted(files, key=lambda each: -each["outliers"])[:_MOST_NAMED],
        "worst_rows": sorted(worst, key=lambda each: -(each["excess"] or math.inf))[:_MOST_NAMED],
    }
    return record, with_facts(members, rows)


def recalibrated(model: Model, members: Sequence[Member], agenda: Agenda, cache: SumCache) -> Model:
    """Give a new model the limits of the recent accepted rows, once there are enough of those."""
    by_path = {member.entry.label: member for member in members}
    extent, confidence = agenda.config.settings.calibrate, agenda.config.options.confidence
    accepted = [label for label, member in by_path.items() if member.entry.is_accepted]
    recent = within(list(by_path) if isinstance(extent, timedelta) else accepted, extent)
    keys = [_judged_key(by_path[label], agenda) for label in recent if label in accepted]
    cache.in_use.update(keys)
    found = filter(None, (cache.get(key, Distributions) for key in keys))
    healthy = reduce(Distributions.plus, found, NO_ROWS)
    is_enough = healthy.rows * (1 - confidence) >= _LEAST_ROWS_PAST_A_LIMIT
    return calibrated(model, healthy, confidence) if is_enough else model


def _judged_key(member: Member, agenda: Agenda) -> str:
    """Return the key of a member's T² and SPE, which hold only for models made alike."""
    making = [each for each in (agenda.reading | agenda.solving).items() if each[0] != "calibrate"]
    return f"judged-{fingerprint([member.entry.version, *making])}"


def _column_records(total: OutlierTotals, model: Model) -> list[Record]:
    if not total.outliers:
        return []
    blame = np.nan_to_num(np.asarray(total.blame)[model.used])
    blame = blame / (blame.max() or 1)
    names = model.column_names or model.column_index.tolist()
    worst = np.argsort(-blame, kind="stable")[:_MOST_NAMED].tolist()
    return [
        {"column": names[at], "share": float(blame[at] / blame.sum())} for at in worst if blame[at]
    ]


def _file_record(member: Member, found: OutlierTotals, labels: Sequence[Labels]) -> Record:
    """Describe one input's outliers. Their times are its rows' own, or else its date."""
    times = next((each for each in labels if each.dtype.kind == "M"), None)
    date = date_of(member.entry.path)
    first = last = date and date.isoformat().removesuffix("T00:00:00")
    if times and found.outliers:
        first, last = _texts_at(times, found.ends["row"])
    counts = {"rows": found.rows, "outliers": found.outliers}
    return {"input": member.entry.label, **counts, "first_time": first, "last_time": last}


def _row_records(
    member: Member, found: Array, part: Stack, labels: Sequence[Labels]
) -> list[Record]:
    texts = {each.name: _texts_at(each, found["row"]) for each in labels if len(found)}
    return [
        {
            "input": member.entry.path,
            "row": part.stored_row(int(each["row"])),
            **{name: _finite(each[name]) for name in (*MEASURES, "excess")},
            "labels": {name: own[at] for name, own in texts.items()},
        }
        for at, each in enumerate(found)
    ]


def _texts_at(labels: Labels, rows: Array) -> list[str | None]:
    distinct, places = np.unique(rows, return_inverse=True)
    texts: list[str | None] = labels.as_text(labels.at(Labels.of("", distinct)).values())[
        places
    ].tolist()
    return texts


def _finite(number: float) -> float | None:
    return float(number) if math.isfinite(number) else None  # which JSON can hold
