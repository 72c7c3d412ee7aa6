"""Running a job from its claims to its published outputs, from the start or from a checkpoint."""

import hashlib
import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy

from streampca.core.model.data import Model
from streampca.core.model.diagnostics import limit_notes
from streampca.engine.checkpoint import Checkpoint, State
from streampca.engine.executors.choosing import executor_for
from streampca.engine.executors.executor import Executor
from streampca.engine.job import Job
from streampca.engine.models import load_model
from streampca.engine.observer import Observer
from streampca.engine.passes import mapping
from streampca.engine.plan import Plan
from streampca.engine.planning import Planner
from streampca.engine.request import Request
from streampca.engine.runner import Runner
from streampca.errors import BadValueError, InputChangedError, InputError
from streampca.options.table import DIGESTED, RECORDED
from streampca.outputs.model_file import write_model
from streampca.projection.deliveries import Deliveries
from streampca.routes.learning import by_dispersion, learning_notes
from streampca.routes.route import Fitting
from streampca.storage import paths
from streampca.storage.disk import remove, writing
from streampca.storage.places import Watched
from streampca.storage.targets.claims import claim
from streampca.stored import fingerprint
from streampca.verbs import checks
from streampca.verbs.outcome import (
    Outcome,
    Outliers,
    gap_notes,
    left_out_notes,
    model_notes,
    ungrouped_notes,
    with_provenance,
)
from streampca.version import __version__


def plan_job(request: Request, baseline_bytes: int) -> tuple[Job, Plan]:
    """Check and plan, and leave nothing behind. Inputs that need it are converted all the same."""
    checks.check_request(request)
    if not any(target.work_folder.exists() for target in request.targets):  # or it may be resuming
        checks.check_replaceable(request)
    with tempfile.TemporaryDirectory(".streampca") as folder:
        planner = Planner(request, Path(folder), baseline_bytes)
        work = request.targets[0].work_folder if request.targets else Path(folder)
        with executor_for(request.options, planner.job.rows.sources) as executor:
            return planner.job, _checked_plan(planner, executor, work)


def run_job(
    request: Request, observer: Observer, baseline_bytes: int, executor: Executor | None = None
) -> Outcome:
    started, shard = time.perf_counter(), request.options.shard
    checks.check_request(request)
    with ExitStack() as exits:
        label = ".{}-of-{}".format(*shard) if shard and request.stems else ""
        works = [exits.enter_context(claim(target, label)) for target in request.targets]
        works = works or [Path(exits.enter_context(tempfile.TemporaryDirectory(".streampca")))]
        if not Checkpoint.exists_in(works[0]):
            checks.check_replaceable(request)  # before converting inputs, which takes long
        planner = Planner(request, works[0], baseline_bytes)
        executor = executor or exits.enter_context(
            executor_for(request.options, planner.job.rows.sources, works[0])
        )
        outcome = _Run(planner, works, executor, observer).run()
    outcome.seconds = time.perf_counter() - started
    return outcome


class _Run:
    """`works` are the work folders held: the first has the checkpoint, the last the model."""

    def __init__(self, planner: Planner, works: list[Path], executor: Executor, observer: Observer):
        self._planner, self._job, self._works = planner, planner.job, works
        self._executor, self._observer = executor, observer
        job = planner.job
        self._checkpoint = Checkpoint(works, _identity(job), job.options.checkpoint_every)
        self._runner = Runner(executor, self._checkpoint, observer)

    def run(self) -> Outcome:
        # Until the checkpoint is taken up, a refusal leaves it as it is for the right command.
        job, unusable = self._job, self._checkpoint.load()
        solved, published = self._solved_earlier()
        if self._checkpoint.state.model_id and solved is None:
            unusable = "is damaged"
        state = State() if unusable else self._checkpoint.state
        checks.check_replaceable(job, state, job.rows.rows, published)

        plan = _checked_plan(self._planner, self._executor, self._works[0])
        for note in [*job.notes(), *plan.notes()]:
            self._observer.warn(note)
        with self._bad_data_ends_the_job():
            self._executor.start(
                needed_by_workers(self._planner, plan, self._executor, self._works[0])
            )
            self._take_up_checkpoint(unusable)
            model = job.model or solved
            outcome = Outcome.of(model, plan) if model else self._fit(plan)
            for note in left_out_notes(job.model) if job.model else model_notes(outcome.model):
                self._observer.warn(note)
            if job.target:
                self._map(outcome)
        self._publish_model()
        outcome.inputs = job.inputs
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
            with bad_values_named(self._planner):
                yield
        except (InputChangedError, BadValueError):
            self._checkpoint.abandon()
            raise

    def _fit(self, plan: Plan) -> Outcome:
        planner, first_plan = self._planner, plan
        replan = partial(planner.plan, self._executor, plan)
        fitting = Fitting(self._runner, plan, replan, self._works[0] / "fitting")
        if planner.learning:
            planner.settle(planner.learning.learn(fitting))
            checks.check_rows(planner.job)
            fitting.plan = replan(0)
        job, route = planner.job, planner.route
        assert route is not None
        model, rows_read = route.fit(fitting)
        model = replace(model, rows_masked=job.rows.masked)
        for note in (notes := learning_notes(job)):
            self._observer.warn(note)
        model = with_provenance(
            model, job.rows.origins(), job.input_notes() + notes, recorded_options(job)
        )
        if job.model_target:
            with writing(job.model_target):
                write_model(model, job.model_target.staged(self._works[-1]))
            self._checkpoint.save_solved(model.id)
        with writing(fitting.folder):
            remove(fitting.folder)
        return Outcome.of(model, fitting.plan.at_least(first_plan), rows_read=rows_read)

    def _map(self, outcome: Outcome) -> None:
        model, plan = outcome.model, outcome.plan
        job = self._job if self._job.model else self._planner.job.for_mapping_by(model)
        if model.n_components != plan.n_components or self._planner.learning:
            self._planner.settle(replace(job, weighs=self._job.weighs))
            plan = self._planner.plan(self._executor, plan, model.n_components)
            outcome.plan = plan.at_least(outcome.plan)
        affine, stage = job.affine(model), plan.passes["map"]
        deliveries = Deliveries(job, affine, model.id, self._works[0], self._runner).unfinished(
            before_publishing=self._publish_model
        )
        outcome.outputs = [str(output.target) for output in job.outputs]
        outcome.outputs_skipped = len(outcome.outputs) - len(deliveries)
        outcome.rows_written = sum(each.rows.rows - each.written.stop for each in deliveries)
        counts = mapping.Counts()
        if deliveries:
            counts = mapping.run(job, affine, deliveries, stage.schedule, self._runner, stage.label)
        if affine.monitor:
            outcome.outliers = Outliers(
                affine.monitor.confidence, affine.monitor.limits, counts.rows
            )
            for note in limit_notes(model):
                self._observer.warn(note)
        if job.model:  # or the fit has counted them
            outcome.rows, outcome.rows_masked = job.stack.rows, job.stack.masked
            outcome.rows_dropped, outcome.values_imputed = (
                counts.rows_dropped,
                counts.values_imputed,
            )
            notes = gap_notes(counts.rows_dropped, job.stack.rows, counts.values_imputed)
            for note in notes + ungrouped_notes(job.stack.masked * (job.verb == "inverse")):
                self._observer.warn(note)

    def _publish_model(self) -> None:
        """As late as possible, so that a failure meanwhile leaves the previous pair intact."""
        target = self._job.model_target
        if target and target.is_staged(self._works[-1]):
            target.publish(self._works[-1])

    def _solved_earlier(self) -> tuple[Model | None, bool]:
        """The model that the checkpoint names, and whether it has been published."""
        target, work = self._job.model_target, self._works[-1]
        wanted = self._checkpoint.state.model_id
        if not (target and wanted):
            return None, False

        def found_at(name: str, with_moments: bool) -> Model | None:
            with suppress(InputError):
                model = load_model(paths.single(name), with_moments=with_moments)
                return model if model.id == wanted else None
            return None

        if target.is_staged(work):
            published = found_at(target.location, with_moments=False) is not None
            model = found_at(str(target.staged(work)), with_moments=True)
        else:
            model = found_at(target.location, with_moments=True)
            published = model is not None
        if model:  # the plan counts a model that it has yet to make, so do not count it twice
            gram_bytes = model.moments.gram.nbytes if model.moments else 0
            self._planner.baseline_bytes += gram_bytes + model.components.nbytes
        return model, published


@contextmanager
def bad_values_named(planner: Planner) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        planner.job.whole.check_unchanged()  # the likelier cause of whatever went wrong
        if isinstance(error, BadValueError):
            raise error.labelled(planner.job.columns.described(error.column)) from None
        raise


def needed_by_workers(
    planner: Planner, plan: Plan, executor: Executor, work: Path
) -> list[Watched]:
    """A few of the files that workers will use, for a cluster to check that they see them."""
    if not executor.distributed:
        return []
    job, names = planner.job, []
    if job.target and job.workers_write:
        names.append(job.target.landmark(work))
    if plan.scratch_bytes or planner.scratch.folders:
        with writing(work):
            (work / "scratch").touch()
        names.append(str(work / "scratch"))
    return job.rows.landmarks() + [Watched.of(paths.single(name)) for name in names]


def recorded_options(job: Job) -> dict[str, Any]:
    """The options that say how a model's rows were read and prepared."""
    recorded = job.options.given(RECORDED)
    if job.inputs.has_usual_axes:  # another format's usual axes may be other ones
        recorded.pop("sample_axes", None)
    found = {
        "shard": job.shard,
        "normalized_columns": job.inputs.spanned,
        "ranked_by": job.options.top_variable
        and ("dispersion" if by_dispersion(job.options) else "variance"),
    }
    return recorded | {name: value for name, value in found.items() if value}


def _identity(job: Job) -> str | None:
    """A digest of all that decides the job's bits, or None if the job cannot be resumed."""
    if job.whole.identity() is None or not job.targets:
        return None
    rows = (
        job.whole.identity(),
        job.inputs.identity(),
        job.whole.row_info_digest(),
        job.options.shard,
    )
    options = job.options.changed(DIGESTED)
    options["dtype"] = job.options.dtype
    options["groups"] = job.row_info and job.row_info.groups
    if not job.model and job.columns.weights is not None:
        options["column_weights"] = hashlib.sha256(job.columns.weights.tobytes()).hexdigest()
    model = job.model.id if job.model else job.model_target and job.model_target.address
    versions = __version__, np.__version__, scipy.__version__
    return fingerprint([json.dumps([job.verb, rows, options, model, versions])])


def _checked_plan(planner: Planner, executor: Executor, work: Path) -> Plan:
    checks.check_rows(planner.job)
    plan = planner.plan(executor)
    checks.check_room(planner.job, plan, work)
    return plan
