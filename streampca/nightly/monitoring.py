"""Monitoring: new rows checked against the previous model's control limits, and the alerts."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import reduce

import numpy as np
from pydantic import BaseModel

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
from streampca.nightly.config import Alerts
from streampca.nightly.dates import date_of, within
from streampca.nightly.home import Home
from streampca.nightly.listing import Member
from streampca.nightly.opening import inputs_to_score, with_facts
from streampca.reporting.scores import texts_at
from streampca.scoring.scorer import Scorer
from streampca.stored import fingerprint
from streampca.verbs.comparing import column_text
from streampca.verbs.job import Caller, Outputs, Workspace
from streampca.verbs.summaries import Record

_MOST_NAMED = 5
_LEAST_ROWS_PAST_A_LIMIT = 2  # that it takes to calibrate one

OWED = "state/owed.json"
_OUTLIERS_BY_CHANCE = 4  # at most, for each that one limit is set to flag


def monitored(
    members: Sequence[Member], model: Model, agenda: Agenda, caller: Caller
) -> tuple[Record, list[Member]]:
    """Find the outliers among new members. Return the totals, and the members as opened.

    A refit would absorb a fault, so `model` is the one from before these members arrived.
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
        # A young job has few rows, and gets more only if it goes on.
        caller.observer.mind(*limit_notes(model, options.confidence), allowing=options.answers)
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
    """Return the cache key of a member's T² and SPE, which hold only for the same options."""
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
        first, last = (text or None for text in texts_at(times, found.ends["row"]))
    counts = {"rows": found.rows, "outliers": found.outliers}
    return {"input": member.entry.label, **counts, "first_time": first, "last_time": last}


def _row_records(
    member: Member, found: Array, part: Stack, labels: Sequence[Labels]
) -> list[Record]:
    texts = {each.name: texts_at(each, found["row"]) for each in labels if len(found)}
    return [
        {
            "input": member.entry.path,
            "row": part.stored_row(int(each["row"])),
            **{name: _finite(each[name]) for name in (*MEASURES, "excess")},
            "labels": {name: own[at] or None for name, own in texts.items()},
        }
        for at, each in enumerate(found)
    ]


def _finite(number: float) -> float | None:
    return float(number) if math.isfinite(number) else None  # which JSON can hold


def alerts_for(
    limits: Alerts,
    members: Sequence[Member],
    drift: Record | None,
    tonight: Record | None,
    unknown: Mapping[str, str],
    confidence: float,
) -> list[Record]:
    """Return a record for each measure that is over its limit.

    `unknown` says, for an alert's name, why it cannot be measured. Such an alert fires too.
    """
    age = time.time() - max(member.modified_ns for member in members) / 1e9
    angle = drift["max_angle"] if drift else None
    fraction = tonight["outlier_fraction"] if tonight else None
    blame = _blame_text(tonight) if tonight and tonight["outliers"] else ""
    suspect = f" Changed most: {column_text(drift['columns'][0])}." if drift else ""
    if fraction and fraction > _OUTLIERS_BY_CHANCE * (1 - confidence):
        suspect = blame  # since a model of many nights dilutes tonight
    turned = f"A well-separated component turned {angle or 0:.1f} degrees"
    outlying = f"{fraction or 0:.1%} of new rows are outliers"
    findings = [
        ("max_input_age", age, f"The newest input is {timedelta(seconds=round(age))} old", ""),
        ("max_angle", angle, turned, suspect),
        ("max_outlier_fraction", fraction, outlying, blame),
    ]
    alerts: list[Record] = []
    for name, value, finding, hint in findings:
        limit = getattr(limits, name)
        if limit is not None and (name in unknown or (value is not None and value > limit)):
            message = unknown.get(name) or f"{finding}, which is over {name}.{hint}"
            alerts.append({"name": name, "value": value, "limit": limit, "message": message})
    return alerts


def _blame_text(tonight: Record) -> str:
    """Say which columns, limits, files, times and rows are behind tonight's outliers."""

    def file_text(file: Record) -> str:
        times = " to ".join(dict.fromkeys(filter(None, [file["first_time"], file["last_time"]])))
        return f"{file['input']} ({file['outliers']:,} of {file['rows']:,}{times and f', {times}'})"

    def row_text(row: Record) -> str:
        labels = [f"{name} {text}" for name, text in row["labels"].items() if text]
        excess = f"{row['excess']:.3g} times its limit" if row["excess"] else "past its limit"
        return f"row {row['row']} of {row['input']} ({', '.join([*labels[:3], excess])})"

    columns = [f"{each['column']!r} ({each['share']:.0%})" for each in tonight["columns"][:3]]
    files = [file_text(each) for each in tonight["files"][:3] if each["outliers"]]
    return (
        f" Most to blame: column {', '.join(columns)}. Past the limit of T2 are "
        f"{tonight['t2_outliers']:,} rows, and of SPE {tonight['spe_outliers']:,}. They are in "
        f"{', '.join(files)}. The worst are {', '.join(map(row_text, tonight['worst_rows'][:3]))}."
    )


class Owed(BaseModel):
    """A run's pending alerts, which stay on disk until a run has ended without being held.

    They are saved before the run commits or holds, so that a kill cannot lose them.
    """

    run: int  # that it would be
    versions: set[str]  # of its new inputs
    alerts: list[Record]
    is_heard: bool = False  # so that they stay only to be repeated

    @classmethod
    def load(cls, home: Home) -> "Owed | None":
        """Return the saved alerts, or None if the file is absent or damaged."""
        with suppress(ValueError):
            return cls.model_validate_json(home.read(OWED) or b"")
        return None

    def save(self, home: Home) -> None:
        home.write(OWED, self.model_dump_json().encode())

    def still_standing(self, limits: Alerts, members: Sequence[Member]) -> list[Record]:
        """Return the alerts of a held run that still apply: its inputs and limits are the same.

        Good rows that have come since must not dilute the bad ones.
        """
        if not self.versions <= {member.entry.version for member in members}:
            return []
        return [
            alert
            for alert in self.alerts
            if alert["name"] != "max_input_age" and alert["limit"] == getattr(limits, alert["name"])
        ]
