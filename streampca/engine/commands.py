"""One entry for each verb, shared by the Python API and the command line."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from streampca.core.model import Model
from streampca.engine import describe, merging, run
from streampca.engine.observer import Observer
from streampca.engine.request import PathLike, Request, fit_request, mapping_request, reduce_request
from streampca.engine.results import Outcome
from streampca.option_names import ACCEPTED
from streampca.options import Options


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
        return self._run(fit_request(data, output, Options.parse(given, ACCEPTED["fit"])))

    def reduce(
        self, data: Any, output: PathLike, model: PathLike | None, given: Mapping[str, Any]
    ) -> Result:
        options = Options.parse(given, ACCEPTED["reduce"])
        return self._run(reduce_request(data, output, model, options))

    def map(
        self,
        verb: Literal["transform", "inverse"],
        model: Model | PathLike,
        data: Any,
        output: PathLike,
        given: Mapping[str, Any],
    ) -> Result | None:
        found = mapping_request(verb, model, data, output, Options.parse(given, ACCEPTED[verb]))
        if found is None:
            self.observer.warn("There are more shards than inputs, and this one has none to do.")
            return None
        return self._run(found)

    def merge(
        self, models: Sequence[merging.Mergeable], output: PathLike | None, given: Mapping[str, Any]
    ) -> Result:
        options = Options.parse(given, ACCEPTED["merge"])
        merge = merging.Merge(models, output, options, self.baseline_bytes)
        if not options.dry_run:
            return merge.run(self.observer)
        return _dry_run(
            describe.plan_record(merge.plan, merge.name, merge.rows, merge.columns), options
        )

    def _run(self, request: Request) -> Result:
        if not request.options.dry_run:
            return run.run_job(request, self.observer, self.baseline_bytes)
        job, plan = run.plan_job(request, self.baseline_bytes)
        for note in [*job.notes(), *plan.notes()]:
            self.observer.warn(note)
        record = describe.plan_record(plan, job.rows.name, job.rows.rows, job.rows.columns)
        return _dry_run(record | {"layout": job.inputs.layout}, request.options)


def _dry_run(record: describe.Record, options: Options) -> DryRun:
    return DryRun(record, describe.plan_text(record, not isinstance(options.n_components, float)))
