"""Monitoring: new rows checked against the previous model's control limits."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import reduce
from itertools import chain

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
    most_flagged,
    onset_and_end,
)
from streampca.engine.passes.mapping import tiles_for
from streampca.engine.passes.summing import SumPass
from streampca.errors import blaming
from streampca.io.sources.stack import Stack
from streampca.nightly.agenda import Agenda
from streampca.nightly.dates import date_of, within
from streampca.nightly.listing import Member
from streampca.nightly.opening import inputs_to_score
from streampca.reporting.scores import texts_at
from streampca.scoring.scorer import Scorer
from streampca.stored import fingerprint
from streampca.verbs.job import Caller, Outputs, Workspace
from streampca.verbs.summaries import Record

_MOST_NAMED = 5
_LEAST_ROWS_PAST_A_LIMIT = 2  # that it takes to calibrate one


@dataclass(frozen=True)
class Measured:
    """Some rows' outliers, with a record of each file and of the worst rows."""

    totals: OutlierTotals = field(default_factory=OutlierTotals)
    files: tuple[Record, ...] = ()
    worst: tuple[Record, ...] = ()
    limits: Mapping[str, float] = field(default_factory=dict)
    stretches: tuple[tuple[int, int], ...] = ()  # rows and outliers, where those are densest

    def __add__(self, other: "Measured") -> "Measured":
        totals = OutlierReduction.merge(self.totals, other.totals)
        files, worst = self.files + other.files, self.worst + other.worst
        return Measured(totals, files, worst, other.limits, self.stretches + other.stretches)

    def record(self, model: Model) -> Record:
        """Return them as the `tonight` of a summary. `model` is the one that they were held to."""
        total, worst = self.totals, self.worst
        return {
            "model_id": model.id,
            "rows": total.rows,
            "outliers": total.outliers,
            "outlier_fraction": total.outliers / total.rows if total.rows else None,
            "explained": 1 - total.unexplained / total.squares if total.squares else None,
            "t2_outliers": total.past_t2,
            "spe_outliers": total.past_spe,
            **{f"{name}_limit": _finite(limit) for name, limit in self.limits.items()},
            "columns": _column_records(total, model),
            "files": sorted(self.files, key=lambda each: -each["outliers"])[:_MOST_NAMED],
            "worst_rows": sorted(worst, key=lambda each: -(each["excess"] or math.inf))[
                :_MOST_NAMED
            ],
        }


def measured(
    members: Sequence[Member],
    added_rows: Mapping[str, int],
    model: Model,
    agenda: Agenda,
    caller: Caller,
) -> dict[str, Measured]:
    """Find the outliers among new members, by their partitions.

    A refit would absorb a fault, so `model` is the one from before these members arrived. Where
    only `added_rows` of a partition are new, the worst stretch of that length is found too.
    """
    config = agenda.config
    changes: Record = {"diagnostics": True, "confidence": config.options.confidence}
    if config.options.missing == "drop-columns":  # which the model cannot do any more
        changes["missing"] = "mean"
    options = config.options_for("transform").updated(changes)
    inputs = inputs_to_score(members, model, options, config, with_times=True)
    workspace = Workspace(Outputs(options), caller, agenda.home.store.work)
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
    partitions: dict[str, Measured] = defaultdict(Measured)
    by_chance = 1 - options.confidence**2
    for member, part, labels in zip(members, rows.parts(), rows.labels_of_parts(), strict=True):
        with blaming(member.place.address if member.place else None), rows.explaining_errors():
            found = runner.sum(replace(summing, rows=part))
        if counting.keeps_distributions:
            agenda.home.sums.put(_judged_key(member.entry.version, agenda), found.distributions)
        length = min(added_rows.get(member.entry.partition, 0), found.rows)
        partitions[member.entry.partition] += Measured(
            replace(found, distributions=NO_ROWS, flagged=found.flagged[:0]),
            (_file_record(member, found, labels, by_chance),),
            tuple(_row_records(member, found.worst, part, labels)),
            affine.monitor.limits,
            ((length, most_flagged(found, length)),) if length else (),
        )
    return dict(partitions)


def recalibrated(model: Model, members: Sequence[Member], agenda: Agenda) -> Model:
    """Give a new model the limits of the recent accepted rows, once there are enough of those."""
    extent, confidence = agenda.config.settings.calibrate, agenda.config.options.confidence
    accepted, cache = [each.entry for each in members if each.entry.is_accepted], agenda.home.sums
    counted = [each.entry for each in members] if isinstance(extent, timedelta) else accepted
    recent = set(within(list(dict.fromkeys(each.partition for each in counted)), extent))
    versions = (  # as they were when they were judged
        [each.version] if each.version in each.lineage else sorted(each.lineage)
        for each in accepted
        if each.partition in recent
    )
    keys = [_judged_key(each, agenda) for each in dict.fromkeys(chain.from_iterable(versions))]
    cache.in_use.update(keys)
    found = filter(None, (cache.get(key, Distributions) for key in keys))
    healthy = reduce(Distributions.plus, found, NO_ROWS)
    is_enough = healthy.rows * (1 - confidence) >= _LEAST_ROWS_PAST_A_LIMIT
    return calibrated(model, healthy, confidence) if is_enough else model


def _judged_key(version: str, agenda: Agenda) -> str:
    """Return the cache key of a member's T² and SPE, which hold only for the same options."""
    making = [each for each in (agenda.reading | agenda.solving).items() if each[0] != "calibrate"]
    return f"judged-{fingerprint([version, *making])}"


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


def _file_record(
    member: Member, found: OutlierTotals, labels: Sequence[Labels], by_chance: float
) -> Record:
    """Describe one input's outliers. Their times are its rows' own, or else its date."""
    times = next((each for each in labels if each.dtype.kind == "M"), None)
    date = date_of(member.entry.path)
    first = last = date and date.isoformat().removesuffix("T00:00:00")
    if times and found.outliers:
        first, last = (text or None for text in texts_at(times, onset_and_end(found, by_chance)))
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
