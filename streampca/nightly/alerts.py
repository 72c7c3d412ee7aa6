"""Alerts: when each fires, what it says, and what one run leaves for the next to know."""

import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta

from pydantic import BaseModel
from scipy.special import bdtrc

from streampca import wording
from streampca.core.model.data import Model
from streampca.nightly.config import Alerts
from streampca.nightly.dates import end_of
from streampca.nightly.decide import Verdict
from streampca.nightly.manifest import Entry
from streampca.nightly.monitoring import Measured
from streampca.nightly.partitions import spelt
from streampca.nightly.store import OutputStore
from streampca.verbs.comparing import column_text
from streampca.verbs.summaries import Record

OWED = "state/owed.json"
AGE, ANGLE, OUTLIERS = "max_input_age", "max_angle", "max_outlier_fraction"

_FEWEST_AT_THE_LIMIT = 10  # outliers, for a partition to be judged by their share
_LEAST_CHANCE = 1e-3


def alert(
    name: str, value: float | None, limits: Alerts, message: str, partition: str = ""
) -> Record:
    record = {"name": name, "value": value, "limit": getattr(limits, name), "message": message}
    return record | {"partition": spelt(partition) or None}


def judged_together(found: Mapping[str, Measured], limit: float) -> list[list[str]]:
    """Group the partitions whose outliers count together.

    Each is by itself, unless it has too few rows to judge and they are not plainly bad.
    """

    def is_telling(each: Measured) -> bool:
        rows, outliers = each.totals.rows, each.totals.outliers
        return (
            rows * limit >= _FEWEST_AT_THE_LIMIT
            or _chance_of(outliers, rows, limit) < _LEAST_CHANCE
        )

    small = [partition for partition, each in found.items() if not is_telling(each)]
    return [[each] for each in found if each not in small] + ([small] if small else [])


def _chance_of(outliers: int, rows: int, share: float) -> float:
    """Return the chance of so many outliers or more, if that share of all rows are."""
    return float(bdtrc(outliers - 1, rows, share)) if outliers else 1.0


def outlier_alerts(found: Measured, model: Model, partition: str, limits: Alerts) -> list[Record]:
    """Return the alert, if any, about the outliers that a partition is judged by.

    New rows that were compacted with old ones show as a stretch that is plainly over the limit.
    """
    tonight, limit = found.record(model), limits.max_outlier_fraction
    if limit is None or not tonight["rows"]:
        return []
    plain = (
        outliers / rows
        for rows, outliers in found.stretches
        if _chance_of(outliers, rows, limit) < _LEAST_CHANCE * rows / tonight["rows"]
    )
    if (fraction := max([tonight["outlier_fraction"], *plain])) <= limit:
        return []
    columns = [f"{each['column']!r} ({each['share']:.0%})" for each in tonight["columns"][:3]]
    file, row = tonight["files"][0], tonight["worst_rows"][0]
    times = " to ".join(dict.fromkeys(filter(None, [file["first_time"], file["last_time"]])))
    labels = [f"{name} {text}" for name, text in row["labels"].items() if text][:3]
    message = (
        f"{spelt(partition)}: {fraction:.1%} of new rows are outliers, which is over {OUTLIERS}. "
        f"Most to blame: column {', '.join(columns)}. T2 flags {tonight['t2_outliers']:,} rows, "
        f"and SPE {tonight['spe_outliers']:,}{times and f', at {times}'}."
    )
    worst = f"the worst is row {row['row']} of {row['input'].rpartition('/')[2]}"
    message = wording.with_row_details(
        message, worst + (f" ({', '.join(labels)})" if labels else "")
    )
    return [alert(OUTLIERS, fraction, limits, message, partition)]


def angle_alerts(drift: Record | None, limits: Alerts, partition: str = "") -> list[Record]:
    """Return the alert, if any, about the turn of a new model. None is a drift that is unknown."""
    if limits.max_angle is None or (drift and (drift["max_angle"] or 0) <= limits.max_angle):
        return []
    message = "The model shares no columns with the last, so drift is unknown."
    if drift:
        message = (
            f"A well-separated component turned {drift['max_angle']:.1f} degrees, which is over "
            f"{ANGLE}. Changed most: {column_text(drift['columns'][0])}."
        )
    message = f"{spelt(partition)}: {message}" if partition else message
    return [alert(ANGLE, drift and drift["max_angle"], limits, message, partition)]  # type: ignore[arg-type]


def input_age(entries: Iterable[Entry]) -> float:
    """Return the seconds since the newest partition ended, or if it has no date, arrived."""
    newest = max((end_of(each.path) or each.arrived_ns / 1e9 for each in entries), default=0)
    return max(time.time() - newest, 0)


def age_alerts(age: float, limits: Alerts) -> list[Record]:
    if limits.max_input_age is None or age <= limits.max_input_age:
        return []
    message = f"The newest input is {timedelta(seconds=round(age))} old, which is over {AGE}."
    return [alert(AGE, age, limits, message)]


def still_firing(alerts: Sequence[Record], limits: Alerts) -> list[Record]:
    """Return those of an earlier run's alerts about rows whose limits are still the same."""
    return [e for e in alerts if e["name"] != AGE and e["limit"] == getattr(limits, e["name"])]


class Owed(BaseModel):
    """What is held, and the alerts that must be heard again. It is a stored format.

    It is saved before a run commits, so that a kill cannot lose an alert.
    """

    held: list[Verdict] = []
    alerts: list[Record] = []  # about rows that are published all the same
    run: int = 0  # that publishes them
    is_heard: bool = False  # so that they stay only to be repeated
    versions: set[str] = set()  # of the inputs of a whole run that format 2 held for `alerts`

    @classmethod
    def load(cls, store: OutputStore) -> "Owed":
        """Return what is saved, or nothing if the file is absent or damaged."""
        with suppress(ValueError):
            return cls.model_validate_json(store.read(OWED) or b"")
        return cls()

    def save(self, store: OutputStore) -> None:
        if self.held or self.alerts:
            store.write(OWED, self.model_dump_json().encode())
        else:
            store.remove([OWED])

    def holding(self, versions: Collection[str], run: int) -> list[Record]:
        """Return the alerts for which format 2 held inputs of these versions, after that `run`."""
        return self.alerts if self.run > run and self.versions.issuperset(versions) else []
