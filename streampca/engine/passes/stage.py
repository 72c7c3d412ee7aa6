"""A job is a list of stages, most of which are passes. Each declares its memory in named terms."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from streampca.engine.schedule import Demand, Memory


@dataclass(frozen=True, kw_only=True)
class Stage:
    """A stage is a part of a job. Unless it is a `Pass`, it is arithmetic in the calling thread."""

    name: str  # unique within a job
    held: Memory = field(default_factory=Memory)  # by the calling thread meanwhile
    scratch_bytes: int = 0  # that it writes to scratch space
    output_bytes: int = 0  # that it writes to the outputs

    def holding(self, more: Mapping[str, int]) -> Self:
        """Return the stage for a time when the calling thread holds `more` as well."""
        return replace(self, held=self.held + Memory(more))


@dataclass(frozen=True, kw_only=True)
class Pass(Stage, ABC):
    """A pass is one sweep over the rows, as a single value that holds its work and its memory.

    The same value is given to `Runner.plan`, and later to `Runner.sum` or `Runner.map`.
    """

    title: str = ""  # for its progress, in a job whose passes are not simply numbered
    purpose: str = ""  # for `--dry-run`

    @abstractmethod
    def demand(self, distributed: bool) -> Demand:
        """Return what it needs. `distributed` is whether its tasks run in other processes."""
