"""A run's figures in Prometheus' text format."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

METRICS = "metrics.prom"


def metrics_of(run: Mapping[str, Any]) -> bytes:
    """Return a gauge for each figure that a run's record has."""
    tonight, drift = run.get("tonight") or {}, run.get("drift") or {}
    ended = datetime.fromisoformat(run["time"]).timestamp()
    held, alerts = (len(run[key]) if key in run else None for key in ("held", "alerts"))
    gauges = {
        "last_run_timestamp_seconds": (ended, "When the last run ended"),
        "last_run_duration_seconds": (run.get("seconds"), "How long it took"),
        "exit_status": (run.get("exit_status", 0), "Its exit status"),
        "run": (run.get("run"), "The number of the current run"),
        "model_rows": (run.get("rows"), "Rows in the current model"),
        "rows_read": (run.get("rows_read"), "Rows that the last run summed"),
        "held_partitions": (held, "Partitions that are held"),
        "alerts": (alerts, "Alerts that are firing"),
        "input_age_seconds": (run.get("input_age"), "The age of the newest partition"),
        "outlier_fraction": (tonight.get("outlier_fraction"), "Outliers among the new rows"),
        "explained_fraction": (tonight.get("explained"), "Their variance that was explained"),
        "max_angle_degrees": (drift.get("max_angle"), "How far a component turned"),
    }
    lines = (
        f"# HELP streampca_{name} {meaning}.\n# TYPE streampca_{name} gauge\n"
        f"streampca_{name} {value}\n"
        for name, (value, meaning) in gauges.items()
        if value is not None
    )
    return "".join(lines).encode()
