"""The table of all that a job can find out and say, short of refusing bad input outright.

A row's key is its name, and after a dot what tells it from others of that name. A doubt's name is
what `--allow` takes. `scripts/derive.py` writes the manual's page of findings from the table.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from streampca import wording
from streampca.credentials import redacted
from streampca.errors import InputError
from streampca.findings.arrays import OF_ARRAYS
from streampca.findings.fitting import OF_NUMBERS, OF_OPTIONS
from streampca.findings.inputs import OF_INPUTS
from streampca.findings.kinds import Grade as Grade
from streampca.findings.kinds import Kind
from streampca.findings.lakes import OF_LAKES
from streampca.findings.running import OF_NIGHTS, OF_RUNNING
from streampca.findings.tables import OF_TABLES

_MOST_LISTED = 20


TOPICS: Mapping[str, Mapping[str, Kind]] = {
    "Arrays": OF_ARRAYS,
    "Tables": OF_TABLES,
    "Lakes": OF_LAKES,
    "Inputs together": OF_INPUTS,
    "Options": OF_OPTIONS,
    "Numbers": OF_NUMBERS,
    "Outputs and running": OF_RUNNING,
    "Nightly jobs": OF_NIGHTS,
}
KINDS = {key: kind for topic in TOPICS.values() for key, kind in topic.items()}


def _doubts_among(kinds: Mapping[str, Kind]) -> tuple[str, ...]:
    keys = (key for key, kind in kinds.items() if kind.grade == Grade.DOUBT)
    return tuple(sorted({key.partition(".")[0] for key in keys}))


DOUBTS = _doubts_among(KINDS)
DOUBTS_OF_READING = _doubts_among(OF_ARRAYS | OF_TABLES | OF_LAKES)
DOUBTS_OF_NUMBERS = _doubts_among(OF_NUMBERS)


class Finding(str):
    """A message from the table, with the key of its row and what was filled in."""

    key: str
    grade: Grade
    details: Mapping[str, Any]

    @property
    def name(self) -> str:
        return self.key.partition(".")[0]

    @property
    def with_remedy(self) -> str:
        return f"{self} {KINDS[self.key].remedy.format(**self.details)}".rstrip()

    def as_fact(self) -> "Finding":
        """Return the finding for a case in which it has proved harmless."""
        return self._graded(Grade.FACT, self)

    def as_warning(self) -> "Finding":
        """Return a doubt as a warning, for a caller who has no way to settle it."""
        return self._graded(Grade.WARNING, self.with_remedy) if self.grade == Grade.DOUBT else self

    def _graded(self, grade: Grade, text: str) -> "Finding":
        graded = Finding(text)
        vars(graded).update(vars(self), grade=grade)
        return graded


def finding(key: str, quoting: str = "", /, **details: Any) -> Finding:
    """Fill in a row of the table. `quoting` has ids or values of rows, which no model keeps."""
    text = KINDS[key].message.format(**details)
    found = Finding(wording.with_row_details(text, quoting) if quoting else text)
    found.key, found.grade, found.details = key, KINDS[key].grade, details
    return found


class DoubtError(InputError):
    """Refusal to go on until some `doubts` are settled. Each has a name and a message."""

    doubts: list[dict[str, str]]

    @classmethod
    def of(cls, findings: Iterable[Finding]) -> "DoubtError":
        """Return the one refusal that lists all these doubts."""
        messages = {
            f"{each.with_remedy} To go on as it is, give --allow {each.name}.": each.name
            for each in findings
        }
        lines = list(map(wording.one_line, messages))
        if len(lines) > _MOST_LISTED:
            lines[_MOST_LISTED:] = [f"There are {len(lines) - _MOST_LISTED:,} more."]
        error = cls("\n- ".join([f"{len(messages):,} doubts:", *lines]) if lines[1:] else lines[0])
        error.doubts = [
            {"name": name, "message": redacted(text)} for text, name in messages.items()
        ]
        return error
