"""Running a job from its claims to its published outputs, from the start or from a checkpoint."""

import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import scipy

from streampca.core.model import Model, projection, reconstruction
from streampca.core.solve import solve
from streampca.engine import checks, mapping_pass, moments_pass
from streampca.engine.checkpoint import Checkpoint, State
from streampca.engine.deliveries import Deliveries
from streampca.engine.executor import Executor
from streampca.engine.executors import executor_for
from streampca.engine.job import Job, load_model
from streampca.engine.observer import Observer
from streampca.engine.passes import Runner
from streampca.engine.plan import Budget, Plan, make_plan
from streampca.engine.results import Outcome, left_out_note, model_notes, with_provenance
from streampca.errors import BadValueError, InputChangedError, InputError
from streampca.options import ACCUMULATING, SOLVING
from streampca.outputs.claims import claim
from streampca.outputs.disk import writing
from streampca.outputs.model_file import write_model
from streampca.sources import paths
from streampca.sources.places import Watched, fingerprint
from streampca.sources.stream import Stream
from streampca.version import __version__


def plan_job(job: Job, baseline_bytes: int) -> Plan:
    """Check and plan, without writing anything."""
    if isinstance(job.rows, Stream) and job.target:
        raise InputError("Pass 2 cannot be planned without reading the stream. Drop dry_run.")
    checks.check_targets(job)
    if not any(target.work_folder.exists() for target in job.targets):  # or it may be resuming
        checks.check_replaceable(job, State(), model_is_ours=False)
    with executor_for(job) as executor:
        return _checked_plan(job, executor, baseline_bytes)


def run_job(job: Job, observer: Observer, baseline_bytes: int) -> Outcome:
    started = time.perf_counter()
    checks.check_targets(job)
    with ExitStack() as exits:
        label = ".{}-of-{}".format(*job.options.shard) if job.options.shard and job.stems else ""
        works = [exits.enter_context(claim(target, label)) for target in job.targets]
        works = works or [Path(exits.enter_context(tempfile.TemporaryDirectory(".streampca")))]
        executor = exits.enter_context(executor_for(job, works[0]))
        outcome = _Run(job, works, executor, observer, baseline_bytes).run()
    outcome.seconds = time.perf_counter() - started
    return outcome


class _Run:
    """`works` are the work folders held: the first has the checkpoint, the last the model."""

    def __init__(
        self, job: Job, works: list[Path], executor: Executor, observer: Observer, baseline: int
    ) -> None:
        self._job, self._works, self._baseline_bytes = job, works, baseline
        self._executor, self._observer = executor, observer
        self._checkpoint = Checkpoint(works, _identity(job), job.options.checkpoint_every)
        self._runner = Runner(executor, self._checkpoint, observer)

    def run(self) -> Outcome:
        # Until the checkpoint is taken up, a refusal leaves it as it is for the right command.
        unusable = self._checkpoint.load()
        solved, published = self._solved_earlier()
        if self._checkpoint.state.model_id and solved is None:
            unusable = "is damaged"
        state = State() if unusable else self._checkpoint.state
        checks.check_replaceable(self._job, state, model_is_ours=published)
        if isinstance(self._job.rows, Stream) and self._job.target:
            with writing(self._job.target):
                self._job = replace(self._job, rows=self._job.rows.spool(self._works[0] / "stream"))

        job = self._job
        plan = _checked_plan(job, self._executor, self._baseline_bytes)
        for note in [*job.notes(), *plan.notes()]:
            self._observer.warn(note)
        with self._bad_data_ends_the_job():
            self._executor.start(self._needed_by_workers())
            self._take_up_checkpoint(unusable)
            model, rows_read = (job.model or solved), 0
            if model is None:
                model, rows_read = self._fit(plan)
            for note in left_out_note(model) if job.model else model_notes(model):
                self._observer.warn(note)
            outcome = Outcome(
                model, plan, model.rows if job.rows.rows is None else job.rows.rows, rows_read
            )
            if job.target:
                self._map(outcome)
        self._publish_model()
        outcome.model_output = str(job.model_target) if job.model_target else None
        return outcome

    def _take_up_checkpoint(self, unusable: str | None) -> None:
        if unusable:
            self._observer.warn(
                f"The checkpoint in {self._works[0]} {unusable}, so it was set aside and the job "
                "starts from its first row."
            )
        if unusable or self._checkpoint.state == State():
            self._checkpoint.set_aside()
        else:
            self._observer.tell("Resuming from the checkpoint of an earlier run.")

    @contextmanager
    def _bad_data_ends_the_job(self) -> Iterator[None]:
        """Data that must be mended first takes the checkpoint with it. Other refusals do not."""
        try:
            try:
                yield
            except InputError:
                self._job.rows.check_unchanged()  # the likelier cause of whatever went wrong
                raise
        except (BadValueError, InputChangedError):
            self._checkpoint.abandon()
            raise

    def _needed_by_workers(self) -> list[Watched]:
        """A few of the files that workers will use, for a cluster to check that they see them."""
        if not self._executor.distributed:
            return []
        files = self._job.rows.landmarks()
        if self._job.target and self._job.workers_write:
            files.append(Watched.of(paths.single(self._job.target.landmark(self._works[0]))))
        return files

    def _fit(self, plan: Plan) -> tuple[Model, int]:
        job, stage = self._job, plan.accumulate
        assert stage is not None
        moments, rows_read = moments_pass.run(
            job.rows, job.options.precision, stage.schedule, self._runner, stage.label
        )
        job.rows.check_unchanged()
        with self._observer.uninterruptible(moments.columns):
            model = solve(moments, job.options, job.rows.name)
        shard = {"shard": job.shard} if job.shard else {}
        model = with_provenance(model, job.rows.origins(), job.rows.notes(), shard)
        if job.model_target:
            with writing(job.model_target):
                write_model(model, job.model_target.staged(self._works[-1]))
            self._checkpoint.save(spans=(), model_id=model.id)
            self._checkpoint.clear_shelf()
        return model, rows_read

    def _map(self, outcome: Outcome) -> None:
        job, model, plan = self._job, outcome.model, outcome.plan
        if model.n_components != plan.n_components:
            plan = make_plan(job, self._executor, plan.budget, model.n_components)
        assert plan.map is not None
        affine = reconstruction(model) if job.verb == "inverse" else projection(model)
        deliveries = Deliveries(job, affine, model.id, self._works[0], self._runner).unfinished(
            before_publishing=self._publish_model
        )
        outcome.outputs = [str(output.target) for output in job.outputs]
        outcome.outputs_skipped = len(outcome.outputs) - len(deliveries)
        outcome.rows_written = sum(each.rows.rows - each.written.stop for each in deliveries)
        if deliveries:
            mapping_pass.run(
                job, affine, deliveries, plan.map.schedule, self._runner, plan.map.label
            )

    def _publish_model(self) -> None:
        """As late as possible, so that a failure in pass 2 leaves the previous pair intact."""
        target = self._job.model_target
        if target and target.is_staged(self._works[-1]):
            target.publish(self._works[-1])

    def _solved_earlier(self) -> tuple[Model | None, bool]:
        """The model that the checkpoint names, and whether it has been published."""
        target, work, wanted = (
            self._job.model_target,
            self._works[-1],
            self._checkpoint.state.model_id,
        )
        if not (target and wanted):
            return None, False

        def holds_it(name: str) -> bool:
            with suppress(InputError):
                return load_model(paths.single(name), with_moments=False).id == wanted
            return False

        published = holds_it(target.location)
        name = str(target.staged(work)) if target.is_staged(work) else target.location
        with suppress(InputError):
            if (model := load_model(paths.single(name))).id == wanted:
                # The plan counts a model that it has yet to make, so do not count it twice.
                self._baseline_bytes += 8 * model.input_columns**2 + model.components.nbytes
                return model, published
        return None, published


def _identity(job: Job) -> str | None:
    """A digest of all that decides the job's bits, or None if the job cannot be resumed."""
    rows = job.rows.identity()
    if rows is None or not job.targets:
        return None
    options = {name: getattr(job.options, name) for name in (*SOLVING, *ACCUMULATING, "dtype")}
    model = job.model.id if job.model else job.model_target and job.model_target.address
    versions = __version__, np.__version__, scipy.__version__
    return fingerprint([json.dumps([job.verb, rows, options, model, versions])])


def _checked_plan(job: Job, executor: Executor, baseline_bytes: int) -> Plan:
    checks.check_rows(job)
    plan = make_plan(job, executor, Budget.measure(job.options, baseline_bytes, job.targets))
    checks.check_room(job, plan)
    return plan
