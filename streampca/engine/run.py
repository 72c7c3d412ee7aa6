"""Running a job from its claims to its published outputs, from the start or from a checkpoint."""

import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import scipy

from streampca import wording
from streampca.core.model import Model, left_out_columns, projection, reconstruction
from streampca.core.solve import solve
from streampca.engine import machine, mapping_pass, moments_pass
from streampca.engine.checkpoint import Checkpoint
from streampca.engine.deliveries import Deliveries
from streampca.engine.executor import Executor
from streampca.engine.job import Job, check_rows, load_model
from streampca.engine.observer import Observer
from streampca.engine.passes import Runner
from streampca.engine.plan import Budget, Plan, make_plan
from streampca.engine.threads import Threads
from streampca.errors import InputError
from streampca.options import ACCUMULATING, SOLVING, Options
from streampca.outputs.model_file import write_model
from streampca.outputs.publishing import Target, claim, writing
from streampca.sources import paths
from streampca.sources.places import fingerprint
from streampca.sources.stream import Stream
from streampca.version import __version__


@dataclass
class Outcome:
    """What a job did, for its summary."""

    model: Model
    plan: Plan | None = None
    rows: int = 0
    rows_read: int = 0  # by pass 1, in this run
    rows_written: int = 0  # by pass 2, in this run
    model_output: str | None = None
    outputs: list[str] = field(default_factory=list)
    outputs_skipped: int = 0
    seconds: float = 0.0


def plan_job(job: Job, baseline_bytes: int) -> Plan:
    """Check and plan, without writing anything."""
    if isinstance(job.rows, Stream) and job.target:
        raise InputError("Pass 2 cannot be planned without reading the stream. Drop dry_run.")
    _check_targets(job)
    with _executor(job.options) as executor:
        plan = _checked_plan(job, executor, baseline_bytes)
    for target in _targets_to_check_early(job):
        if not target.work_folder.exists():  # or it may be this job's own, from an earlier run
            target.check_replaceable(job.options.overwrite)
    return plan


def run_job(job: Job, observer: Observer, baseline_bytes: int) -> Outcome:
    started = time.perf_counter()
    _check_targets(job)
    with ExitStack() as exits:
        label = ".{}-of-{}".format(*job.options.shard) if job.options.shard and job.stems else ""
        targets = [target for target in (job.target, job.model_target) if target]
        works = [exits.enter_context(claim(target, label)) for target in targets]
        works = works or [Path(exits.enter_context(tempfile.TemporaryDirectory(".streampca")))]
        executor = exits.enter_context(_executor(job.options))
        outcome = _Run(job, works, executor, observer, baseline_bytes).run()
    outcome.seconds = time.perf_counter() - started
    return outcome


def model_notes(model: Model) -> list[str]:
    notes = []
    if (left_out := left_out_columns(model)).size:
        notes.append(
            f"Left out {wording.count(left_out.size, 'column')} missing in every row: "
            f"{wording.some(left_out.tolist())} (counting from 0)."
        )
    if model.total_variance == 0:
        notes.append("The data has no variance, so all variances and scores are zero.")
    elif noise := int(model.below_floor.sum()):
        zeros = " Whitening gives zeros there." if model.options["whiten"] else ""
        notes.append(
            f"The data has rank {model.n_components - noise:,}: the variance of the last "
            f"{wording.count(noise, 'component')} is below the rounding floor "
            f"({model.rounding_floor:.3g}).{zeros}"
        )
    return notes


class _Run:
    """`works` are the work folders held: the first has the checkpoint, the last the model."""

    def __init__(
        self, job: Job, works: list[Path], executor: Executor, observer: Observer, baseline: int
    ) -> None:
        self._job, self._works, self._baseline_bytes = job, works, baseline
        self._observer = observer
        self._checkpoint = Checkpoint(works, _identity(job), job.options.checkpoint_every)
        self._runner = Runner(executor, self._checkpoint, observer)

    def run(self) -> Outcome:
        unusable = self._checkpoint.load()
        solved = self._solved_earlier()
        if self._checkpoint.state.model_id and solved is None:
            unusable = "is damaged"
        if solved is None and (unusable or not self._checkpoint.state.output):
            for target in _targets_to_check_early(self._job):
                target.check_replaceable(self._job.options.overwrite)
        if isinstance(self._job.rows, Stream) and self._job.target:
            with writing(self._job.target):
                self._job = replace(self._job, rows=self._job.rows.spool(self._works[0] / "stream"))

        job = self._job
        plan = _checked_plan(job, self._runner.executor, self._baseline_bytes)
        if unusable:
            self._observer.warn(
                f"The checkpoint in {self._works[0]} {unusable}, so it was set aside and the job "
                "starts from its first row."
            )
        if unusable or self._checkpoint.is_empty:
            self._checkpoint.set_aside()
        else:
            self._observer.tell("Resuming from the checkpoint of an earlier run.")
        for note in [*job.rows.notes(), *plan.notes()]:
            self._observer.warn(note)

        with self._refusals_end_the_job():
            outcome = Outcome(job.model) if job.model else self._fit(plan, solved)
            outcome.plan, outcome.rows = plan, job.rows.rows or outcome.model.rows
            if job.target:
                self._map(outcome)
        self._publish_model()
        outcome.model_output = str(job.model_target) if job.model_target else None
        return outcome

    @contextmanager
    def _refusals_end_the_job(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            self._checkpoint.abandon()
            self._job.rows.check_unchanged()  # the likelier cause of whatever went wrong
            raise

    def _fit(self, plan: Plan, model: Model | None) -> Outcome:
        job, rows_read = self._job, 0
        if model is None:
            assert plan.accumulate is not None
            stage, precision = plan.accumulate, job.options.precision
            moments, rows_read = moments_pass.run(
                job.rows, precision, stage.schedule, self._runner, stage.label
            )
            job.rows.check_unchanged()
            with self._observer.uninterruptible(moments.columns):
                model = solve(moments, job.options, job.rows.name)
            model = self._with_provenance(model)
            if job.model_target:
                with writing(job.model_target):
                    write_model(model, job.model_target.staged(self._works[-1]))
                self._checkpoint.save(spans=(), model_id=model.id)
                self._checkpoint.clear_shelf()
        for note in model_notes(model):
            self._observer.warn(note)
        return Outcome(model, rows_read=rows_read)

    def _with_provenance(self, model: Model) -> Model:
        rows, options = self._job.rows, dict(model.options)
        if len(datasets := {source.dataset for source in rows.sources} - {None}) == 1:
            options["dataset"] = datasets.pop()
        if self._job.shard:
            options["shard"] = self._job.shard
        notes = (*rows.notes(), *model_notes(model))
        return replace(model, options=options, inputs=rows.origins(), notes=notes)

    def _map(self, outcome: Outcome) -> None:
        job, model, plan = self._job, outcome.model, outcome.plan
        assert plan is not None
        if model.n_components != plan.n_components:
            plan = make_plan(job, self._runner.executor, plan.budget, model.n_components)
        assert plan.map is not None
        affine = reconstruction(model) if job.verb == "inverse" else projection(model)
        deliveries = Deliveries(
            job, affine, model.id, self._works[0], self._checkpoint, self._observer
        ).unfinished(before_publishing=self._publish_model)

        outcome.outputs = [str(output.target) for output in job.outputs()]
        outcome.outputs_skipped = len(outcome.outputs) - len(deliveries)
        outcome.rows_written = sum(each.rows.rows - each.written.stop for each in deliveries)
        if deliveries:
            schedule = plan.map.schedule
            task = mapping_pass.MappingTask(
                affine, job.dtype, schedule.block_rows, schedule.buffer_bytes
            )
            mapping_pass.run(task, deliveries, schedule, self._runner, plan.map.label)

    def _publish_model(self) -> None:
        """As late as possible, so that a failure in pass 2 leaves the previous pair intact."""
        target = self._job.model_target
        if target and target.is_staged(self._works[-1]):
            target.publish(self._works[-1])

    def _solved_earlier(self) -> Model | None:
        """The model that the checkpoint names, wherever the last run left it."""
        target, work = self._job.model_target, self._works[-1]
        if target and self._checkpoint.state.model_id:
            name = str(target.staged(work)) if target.is_staged(work) else target.address
            with suppress(InputError):
                model = load_model(paths.single(name))
                if model.id == self._checkpoint.state.model_id:
                    # The plan counts a model that it has yet to make, so do not count it twice.
                    self._baseline_bytes += 8 * model.input_columns**2 + model.components.nbytes
                    return model
        return None


@contextmanager
def _executor(options: Options) -> Iterator[Executor]:
    yield Threads(options.workers or machine.usable_cores())


def _identity(job: Job) -> str | None:
    """A digest of all that decides the job's bits, or None if the job cannot be resumed."""
    rows = job.rows.identity()
    if rows is None or not (job.target or job.model_target):
        return None
    options = {name: getattr(job.options, name) for name in (*SOLVING, *ACCUMULATING, "dtype")}
    versions = __version__, np.__version__, scipy.__version__
    return fingerprint(
        [json.dumps([job.verb, rows, options, job.model and job.model.id, versions])]
    )


def _check_targets(job: Job) -> None:
    inputs = job.rows.addresses() | ({job.model_address} if job.model_address else set())
    arrays = [output.target for output in job.outputs()] if job.stems else [job.target]
    targets = [target for target in (*arrays, job.model_target) if target]
    for target in (job.target, job.model_target):
        if target:
            target.check_writable()
    Target.check_apart(targets, inputs)


def _targets_to_check_early(job: Job) -> list[Target]:
    """With an output for each input and a model at hand, those that exist may be finished."""
    if job.output_per_input:
        arrays = [] if job.model else [output.target for output in job.outputs()]
    else:
        arrays = [job.target] if job.target else []
    return [*arrays, job.model_target] if job.model_target else arrays


def _checked_plan(job: Job, executor: Executor, baseline_bytes: int) -> Plan:
    check_rows(job)
    plan = make_plan(job, executor, Budget.measure(job.options, baseline_bytes))
    size_known = not isinstance(job.options.n_components, float)
    if job.target and size_known and not job.output_per_input:
        job.target.check_room(plan.output_bytes)
    if job.model_target and size_known:
        job.model_target.check_room(plan.model_bytes)
    return plan
