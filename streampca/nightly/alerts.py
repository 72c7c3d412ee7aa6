"""This module decides which alerts fire, and keeps those that an earlier run still owes."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from pydantic import BaseModel

from streampca.nightly.config import Alerts
from streampca.nightly.listing import Member
from streampca.storage.disk import replacing
from streampca.verbs.comparing import column_text
from streampca.verbs.summaries import Record


def alerts_for(
    limits: Alerts,
    members: Sequence[Member],
    drift: Record | None,
    tonight: Record | None,
    unknown: Mapping[str, str],
) -> list[Record]:
    """Return a record for each measure that is over its limit.

    `unknown` says, for an alert's name, why it cannot be measured. Such an alert fires too.
    """
    age = time.time() - max(member.modified_ns for member in members) / 1e9
    angle = drift["max_angle"] if drift else None
    fraction = tonight["outlier_fraction"] if tonight else None
    suspect = f" Changed most: {column_text(drift['columns'][0])}." if drift else ""
    turned = f"A well-separated component turned {angle or 0:.1f} degrees"
    outlying = f"{fraction or 0:.1%} of new rows are outliers"
    findings = [
        ("max_input_age", age, f"The newest input is {timedelta(seconds=round(age))} old", ""),
        ("max_angle", angle, turned, suspect),
        ("max_outlier_fraction", fraction, outlying, suspect),
    ]
    alerts: list[Record] = []
    for name, value, finding, hint in findings:
        limit = getattr(limits, name)
        if limit is not None and (name in unknown or (value is not None and value > limit)):
            message = unknown.get(name) or f"{finding}, which is over {name}.{hint}"
            alerts.append({"name": name, "value": value, "limit": limit, "message": message})
    return alerts


class Owed(BaseModel):
    """These are a run's alerts, which stay on disk until a run has ended without being held.

    They are saved before the run commits or holds, so that a kill cannot lose them.
    """

    run: int  # that it would be
    versions: set[str]  # of its new inputs
    alerts: list[Record]

    @classmethod
    def load(cls, path: Path) -> "Owed | None":
        """Return the saved alerts, or None if the file is absent or damaged."""
        with suppress(FileNotFoundError, ValueError):
            return cls.model_validate_json(path.read_bytes())
        return None

    def save(self, path: Path) -> None:
        with replacing(path) as draft:
            draft.write_text(self.model_dump_json(), encoding="utf-8")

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
