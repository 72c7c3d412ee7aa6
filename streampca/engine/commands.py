"""One entry for each verb, shared by the Python API and the command line."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from streampca.core.model import Model
from streampca.engine import describe, job, merging, run
from streampca.engine.job import Job, PathLike
from streampca.engine.observer import Observer
from streampca.engine.results import Outcome
from streampca.options import (
    ACCUMULATING,
    READING,
    RUNNING,
    SHARING,
    SOLVING,
    WRITING,
    Options,
)


@dataclass(frozen=True)
class DryRun:
    record: describe.Record
    text: str


Result = Outcome | DryRun


@dataclass(frozen=True)
class Caller:
    observer: Observer
    baseline_bytes: int  # of this process's memory, which the budget does not count

    def fit(self, data: Any, output: PathLike | None, given: Mapping[str, Any]) -> Result:
        options = Options.parse(given, (*SOLVING, *ACCUMULATING, *READING, *SHARING, *RUNNING))
        return self._run(job.fit_job(data, output, options))

    def reduce(
        self, data: Any, output: PathLike, model: PathLike | None, given: Mapping[str, Any]
    ) -> Result:
        options = Options.parse(given, (*SOLVING, *ACCUMULATING, *READING, *WRITING, *RUNNING))
        return self._run(job.reduce_job(data, output, model, options))

    def map(
        self,
        verb: Literal["transform", "inverse"],
        model: Model | PathLike,
        data: Any,
        output: PathLike,
        given: Mapping[str, Any],
    ) -> Result | None:
        options = Options.parse(given, (*READING, *SHARING, *WRITING, *RUNNING))
        found = job.mapping_job(verb, model, data, output, options)
        if found is None:
            self.observer.warn("There are more shards than inputs, and this one has none to do.")
            return None
        return self._run(found)

    def merge(
        self, models: Sequence[merging.Mergeable], output: PathLike | None, given: Mapping[str, Any]
    ) -> Result:
        options = Options.parse(given, (*SOLVING, *RUNNING))
        merge = merging.Merge(models, output, options, self.baseline_bytes)
        if not options.dry_run:
            return merge.run(self.observer)
        return _dry_run(
            describe.plan_record(merge.plan, merge.name, merge.rows, merge.columns), options
        )

    def _run(self, found: Job) -> Result:
        if not found.options.dry_run:
            return run.run_job(found, self.observer, self.baseline_bytes)
        plan, rows = run.plan_job(found, self.baseline_bytes), found.rows
        for note in [*found.notes(), *plan.notes()]:
            self.observer.warn(note)
        return _dry_run(
            describe.plan_record(plan, rows.name, rows.rows, rows.columns), found.options
        )


def _dry_run(record: describe.Record, options: Options) -> DryRun:
    return DryRun(record, describe.plan_text(record, not isinstance(options.n_components, float)))
