"""This module measures a job's memory budget, and words the refusal of a job that exceeds it."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from streampca import wording
from streampca.engine import machine
from streampca.engine.stages import Memory
from streampca.errors import InputError
from streampca.options.table import Options
from streampca.storage.targets import Target

# This allows for library code that is paged in as it first runs, and for small objects.
_UNCOUNTED_BYTES = 14_000_000
# What a process holds varies a little from run to run, so a refusal asks for this much more.
_ADVICE_MARGIN_BYTES = 3_000_000

# Given the bytes that a job needs, this returns a refusal's clauses for the cause and a remedy.
Blame = Callable[[int], tuple[str, str]]


@dataclass(frozen=True)
class Budget:
    """A budget is the memory that a job may take, and how much of that it has taken already."""

    limit_bytes: int
    spent_bytes: int  # before any pass: imports, the inputs' descriptions, a given model

    @property
    def spent(self) -> Memory:
        return Memory({"Python and libraries": self.spent_bytes})

    @classmethod
    def measure(cls, options: Options, baseline_bytes: int, targets: Iterable[Target]) -> "Budget":
        """Return the budget that `options` give, or else the machine's, with what is spent so far.

        `baseline_bytes` of this process are the caller's own, and do not count.
        """
        spent = max(machine.resident_bytes() - baseline_bytes, 0) + _UNCOUNTED_BYTES
        spent += max((target.publishing_bytes() for target in targets), default=0)
        return cls(int(options.memory or max(machine.usable_memory() - baseline_bytes, 0)), spent)

    def check_fits(self, name: str, more_bytes: int) -> None:
        """Refuse a job with no passes that needs more than is left."""
        if self.spent_bytes + more_bytes > self.limit_bytes:
            raise self.refusal(name, self.spent_bytes + more_bytes)

    def cause_of(self, needed_bytes: int, blame: Blame | None) -> tuple[str, str]:
        """Return a refusal's clauses for what takes most of `needed_bytes`, and for what helps.

        Either clause may be empty.
        """
        if self.spent_bytes > needed_bytes / 2:
            return f", {wording.size(self.spent_bytes)} of it before any rows are read", ""
        return blame(needed_bytes) if blame else ("", "")

    def refusal(self, name: str, needed_bytes: int, cause: str = "", other: str = "") -> InputError:
        """Return the error for a job that cannot fit. `other` is a remedy besides more memory."""
        megabytes = math.ceil((needed_bytes + _ADVICE_MARGIN_BYTES) / 1e6)
        amount = f"{megabytes}MB" if megabytes < 10_000 else f"{math.ceil(megabytes / 1000)}GB"
        return InputError(
            f"{name} needs {wording.size(needed_bytes)} of memory{cause}, and the budget is "
            f"{wording.size(self.limit_bytes)}. Raise --memory to {amount} or more{other}."
        )


def reporting_bytes(columns: int) -> int:
    """Return the memory for drawing a report, and for reading back scores that streampca wrote.

    Most of it is fixed. The rest allows for twelve float64 vectors along the columns.
    """
    return 90_000_000 + 96 * columns
