"""One entry for each verb, shared by the Python API and the command line."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from streampca.core.model.data import Model
from streampca.engine import run
from streampca.engine.budget import Budget
from streampca.engine.models import as_model, load_model
from streampca.engine.observer import Observer
from streampca.engine.request import PathLike, Request, fit_request, mapping_request, reduce_request
from streampca.options.parsing import parse_options
from streampca.options.table import Options, accepted_by
from streampca.outputs.history import CURRENT_MODEL, HISTORY, read_history
from streampca.storage import paths
from streampca.verbs import compare, summaries
from streampca.verbs import merge as merging
from streampca.verbs.outcome import Outcome


@dataclass(frozen=True)
class DryRun:
    record: summaries.Record
    text: str


Result = Outcome | DryRun


@dataclass(frozen=True)
class Caller:
    observer: Observer
    baseline_bytes: int  # of this process's memory, which the budget does not count

    def fit(self, data: Any, output: PathLike | None, given: Mapping[str, Any]) -> Result:
        return self._run(fit_request(data, output, parse_options(given, accepted_by("fit"))))

    def reduce(
        self, data: Any, output: PathLike, model: PathLike | None, given: Mapping[str, Any]
    ) -> Result:
        options = parse_options(given, accepted_by("reduce"))
        return self._run(reduce_request(data, output, model, options))

    def map(
        self,
        verb: Literal["transform", "inverse"],
        model: Model | PathLike,
        data: Any,
        output: PathLike,
        given: Mapping[str, Any],
    ) -> Result | None:
        found = mapping_request(verb, model, data, output, parse_options(given, accepted_by(verb)))
        if found is None:
            self.observer.warn("There are more shards than inputs, and this one has none to do.")
            return None
        return self._run(found)

    def merge(
        self, models: Sequence[merging.Mergeable], output: PathLike | None, given: Mapping[str, Any]
    ) -> Result:
        options = parse_options(given, accepted_by("merge"))
        merge = merging.Merge(models, output, options, self.baseline_bytes)
        if not options.dry_run:
            return merge.run(self.observer)
        return _dry_run(
            summaries.plan_record(merge.plan, merge.name, merge.rows, merge.columns), options
        )

    def report(
        self, model: Model | PathLike, scores: Any, output: PathLike, given: Mapping[str, Any]
    ) -> str:
        """Returns the output's name."""
        from streampca.report import page

        # A nightly job's current model has its history beside it.
        is_current = not isinstance(model, Model) and Path(model).name == CURRENT_MODEL
        runs = read_history(Path(str(model)).with_name(HISTORY)) if is_current else ()
        options, model = parse_options(given, accepted_by("report")), as_model(model)
        target = page.report_target(output, options, [origin.path for origin in model.inputs])
        budget = Budget.measure(options, self.baseline_bytes, [target])
        page.write_report(model, scores, target, options, self.observer, budget, runs)
        return str(target)

    def compare(self, old: Model | PathLike, new: Model | PathLike) -> summaries.Record:
        later = new if isinstance(new, Model) else load_model(paths.single(new))
        record, notes = compare.compare(as_model(old), later)
        for note in notes:
            self.observer.warn(note)
        return record

    def run(self, config: PathLike, given: Mapping[str, Any]) -> summaries.Record:
        from streampca.nightly.night import run_nightly

        return run_nightly(config, given, self.observer, self.baseline_bytes)

    def _run(self, request: Request) -> Result:
        options = request.options
        if not options.report:
            return self._run_or_plan(request)
        from streampca.report import page

        addresses = [each.address for each in request.targets] + [
            each.address for each in request.places
        ]
        target = page.report_target(options.report, options, addresses)
        result = self._run_or_plan(request)
        if isinstance(result, Outcome):
            started, scores = time.perf_counter(), [t.location for t in request.output_targets]
            page.write_report(result.model, scores or None, target, options, self.observer)
            result.report = str(target)
            result.seconds += time.perf_counter() - started
        return result

    def _run_or_plan(self, request: Request) -> Result:
        if not request.options.dry_run:
            return run.run_job(request, self.observer, self.baseline_bytes)
        job, plan = run.plan_job(request, self.baseline_bytes)
        for note in [*job.notes(), *plan.notes()]:
            self.observer.warn(note)
        record = summaries.plan_record(plan, job.rows.name, job.rows.rows, job.rows.columns)
        return _dry_run(record | {"layout": job.inputs.layout}, request.options)


def _dry_run(record: summaries.Record, options: Options) -> DryRun:
    return DryRun(record, summaries.plan_text(record, not options.learns_count))
