"""What the stages of one run share."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from streampca.engine.checkpoint import Checkpoint
from streampca.engine.executors.executor import Executor
from streampca.engine.observer import Observer
from streampca.engine.plan import Plan
from streampca.engine.planning import Planner
from streampca.engine.run import needed_by_workers
from streampca.engine.runner import Runner
from streampca.nightly.cache import SumCache
from streampca.nightly.config import Config
from streampca.nightly.folder import Folder


@dataclass
class Context:
    config: Config
    folder: Folder
    executor: Executor
    observer: Observer
    baseline_bytes: int
    rows_read: int = 0  # for their moments
    inputs_read: dict[str, None] = field(default_factory=dict)

    @property
    def work(self) -> Path:
        return self.folder.work

    @property
    def checkpoint_every(self) -> float:
        return self.config.options.checkpoint_every

    @cached_property
    def store(self) -> SumCache:
        return SumCache(self.folder.sums)

    def runner(self) -> Runner:
        """For passes that keep no checkpoint."""
        unsaved = Checkpoint([self.work], None, self.checkpoint_every)
        return Runner(self.executor, unsaved, self.observer)

    def start(self, planner: Planner, plan: Plan) -> None:
        for note in [*planner.job.notes(), *plan.notes()]:
            self.observer.warn(note)
        self.executor.start(needed_by_workers(planner, plan, self.executor, self.work))

    def count_read(self, path: str, rows: int) -> None:
        self.inputs_read[path] = None
        self.rows_read += rows
