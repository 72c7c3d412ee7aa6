"""A `Caller` is whoever a verb works for: a Python program, the command line or a nightly run."""

from dataclasses import dataclass

from streampca.engine.executors.executor import Executor
from streampca.engine.observer import Observer


@dataclass(frozen=True)
class Caller:
    """A caller holds what a verb needs to know of its surroundings."""

    observer: Observer
    baseline_bytes: int  # of this process's memory, which the budget does not count
    executor: Executor | None = None  # that several jobs share, in place of one of their own
