"""This module picks out what the report shows of a nightly job's history."""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from streampca.verbs.summaries import Record

_MOST_NIGHTS = 2000
_MEASURES = {
    "Largest angle, in degrees": ("drift", "max_angle"),
    "Shift of the mean, in standard deviations": ("drift", "mean_shift"),
    "Share of new rows that are outliers": ("tonight", "outlier_fraction"),
    "Share of their variance that the old model explains": ("tonight", "explained"),
}


@dataclass(frozen=True)
class PastRun:
    """A past run has its measures of drift, by the titles of their plots, and its alerts."""

    run: int
    time: str
    measures: Mapping[str, float | None]
    alerts: list[str]


def nights_in(runs: Iterable[Record]) -> list[PastRun]:
    """Return the latest runs that measured anything, oldest first.

    A run that was held takes the number that it would have been published under.
    """
    nights = (
        PastRun(
            run["run"] + 1 if run["status"] == "held" else run["run"],
            run["time"],
            {title: (run[part] or {}).get(key) for title, (part, key) in _MEASURES.items()},
            [alert["message"] for alert in run["alerts"]],
        )
        for run in runs
        if run.get("drift") or run.get("tonight")
    )
    return list(deque(nights, _MOST_NIGHTS))
