"""What the verbs that run passes share: a job's outputs, identity, workspace and outcome."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import scipy

from streampca.bind.inputs import Inputs
from streampca.bind.prepared import PreparedRows
from streampca.core.kernels.compiled import is_compiled
from streampca.core.kernels.device import Device
from streampca.core.model.data import Model
from streampca.engine import machine
from streampca.engine.checkpoint import DAMAGED, Checkpoint, State
from streampca.engine.observer import Observer
from streampca.engine.plan import Budget, Executor, Plan, reporting_bytes
from streampca.engine.runner import Runner, executor_for, opened_device
from streampca.errors import BadValueError, BudgetError, InputChangedError, InputError
from streampca.findings import Finding, finding
from streampca.fitting.fit import Eigenproblem
from streampca.fitting.provenance import fit_notes, with_answers
from streampca.io.writers.model_file import load_model, write_model
from streampca.options.readers import PathLike
from streampca.options.table import DIGESTED, Options
from streampca.scoring.destination import STEM, Destination
from streampca.scoring.scorer import Delivered
from streampca.storage import paths
from streampca.storage.disk import (
    Scratch,
    check_free,
    remove,
    temporary_folder,
    unmade_temporary_folder,
    writing,
)
from streampca.storage.places import Place, Watched
from streampca.storage.targets import Target, check_apart, claim, target_named
from streampca.stored import fingerprint, nested_digest
from streampca.version import SIZES_REVISION, __version__

_FEW_INPUTS = 20
_NO_MODELS = (
    *(".csv", ".tsv", ".txt", ".xlsx", ".parquet", ".json"),
    *(".npy", ".npz", ".zarr", ".pkl", ".h5ad", ".onnx"),
)


@dataclass(frozen=True)
class Outputs:
    """All that a job writes: scores or restored rows, a model file and a report."""

    options: Options
    destination: Destination | None = None
    model_target: Target | None = None
    model_address: str | None = None  # of a model file that the job reads, and so must not replace

    @property
    def targets(self) -> list[Target]:
        """The job holds the work folders of these. The first has the checkpoint."""
        first = self.destination.target if self.destination else None
        return [target for target in (first, self.model_target) if target]

    def check_apart_from(self, inputs: Collection[str]) -> None:
        """Refuse an output that would change one of these addresses, or another output."""
        each = self.destination.targets if self.destination and self.destination.stems else []
        report = [target_named(self.options.report)] if self.options.report else []
        read = {*inputs, *filter(None, [self.model_address])}
        check_apart([*each, *self.targets, *report], read)

    def check_before_describing(self, items: Sequence[object]) -> None:
        """Give the refusals of `Workspace.claim` at once, if describing the inputs takes long."""
        if len(items) > _FEW_INPUTS and not any(each.work_folder.exists() for each in self.targets):
            self.check_usable(items)
            self.check_replaceable(State())

    def check_usable(self, items: Sequence[object]) -> None:
        """Refuse outputs that cannot be written, or that would change one of these inputs."""
        for target in self.targets:
            target.check_writable()
        places = (each for each in items if isinstance(each, Place))
        self.check_apart_from({each.dataset or each.address for each in places})

    def check_replaceable(
        self, state: State, rows: int | None = None, model_is_ours: bool = False
    ) -> None:
        """Refuse to replace anything unasked, except what an earlier run of this job published.

        With an output for each input and a model at hand, those that exist may be finished ones.
        Telling takes the model, so the scorer does that, still before it writes.
        """
        destination, overwrite = self.destination, self.options.overwrite
        if destination and destination.stems:
            is_checked_now = bool(self.model_target and not state.model_id)
        else:
            is_checked_now = not (rows and state.has_written(0, rows))
        for target in destination.targets if destination and is_checked_now else ():
            target.check_replaceable(overwrite)
        if self.model_target and not model_is_ours:
            self.model_target.check_replaceable(overwrite)

    def check_room(self, plan: Plan) -> None:
        """Refuse outputs that their disks cannot hold, where their sizes are known by now."""
        if self.options.learns_count and self.model_target:
            return
        if self.destination and not self.destination.stems:
            self.destination.target.check_room(plan.output_bytes)
        if self.model_target:
            self.model_target.check_room(plan.model_bytes)


def model_target_named(name: PathLike | None) -> Target | None:
    target = None if name is None else target_named(name)
    if target and STEM in str(target):
        raise InputError(
            f"{target} has {STEM} in it, but all the inputs make one model. Take it out."
        )
    if target and target.suffix in _NO_MODELS:
        raise InputError(
            f"{target} is named like a table or an array, and a model is HDF5. Name it with .h5, "
            "and for its loadings give that to streampca export."
        )
    return target


def job_identity(verb: str, rows: PreparedRows, model: str | None) -> str | None:
    """Digest all that decides a job's bits, or return None if its rows cannot be read again.

    `model` is the id of the model that it applies, or the address of the one that it writes.
    """
    whole, options = rows.whole, rows.options
    if whole.identity() is None:
        return None
    # Indirect options count by what they point at, so two ways to say one thing are one job.
    of_rows = (
        whole.identity(),
        whole.sample_digest(),
        whole.row_info_digest(),
        rows.groups,
        options.shard,
    )
    of_columns = rows.inputs.identity(), nested_digest(rows.columns.weights), options.dtype
    job = verb, model, of_rows, of_columns, arithmetic_versions(options)
    return fingerprint([job, *options.changed(DIGESTED).items()])


def arithmetic_versions(options: Options) -> tuple[object, ...]:
    """Return what must stay the same for half-made sums to be carried on with the same bits."""
    kernel = device.kernel if (device := Device.asked_for(options.device)) else is_compiled()
    return __version__, SIZES_REVISION, np.__version__, scipy.__version__, kernel


_UNPLANNED_BYTES = 130_000_000  # for one worker's tiles, the labels, and writing a table


@dataclass(frozen=True)
class Caller:
    """What a verb needs to know of its surroundings."""

    observer: Observer
    baseline_bytes: int  # of this process's memory, which the budget does not count
    executor: Executor | None = None  # that several jobs share, in place of one of their own


class Workspace(ExitStack):
    """The claim on one job's outputs. On exit it lets go of them, and of any cluster.

    A dry run claims nothing, and converts its inputs in a temporary folder.
    """

    def __init__(self, outputs: Outputs, caller: Caller, folder: Path | None = None) -> None:
        """Make a workspace. A job with no outputs works in `folder`, or else a temporary one."""
        super().__init__()
        self._outputs, self._options, self._caller = outputs, outputs.options, caller
        self._works, self._converting_bytes = [folder] if folder else [], 0
        self._owns_model = False  # whether an earlier run of this job has published it

    def claim(self, inputs: Inputs) -> None:
        """Check the outputs and lock them against other runs, before anything slow is done."""
        outputs, options, shared = self._outputs, self._options, self._options.shared_scratch
        outputs.check_usable(inputs.items)
        if isinstance(inputs.items[0], Place):  # others may be on a cluster, which has the cards
            opened_device(options)
        if options.dry_run:
            may_resume = any(target.work_folder.exists() for target in outputs.targets)
        else:
            has_stems = outputs.destination and outputs.destination.stems
            label = ".{}-of-{}".format(*options.shard) if options.shard and has_stems else ""
            self._works = [
                self.enter_context(claim(each, label, shared=shared)) for each in outputs.targets
            ]
            may_resume = bool(self._works) and Checkpoint.exists_in(self._works[0])
        if not self._works:
            self._works = [self.enter_context(temporary_folder(shared=shared))]
        if not may_resume:
            outputs.check_replaceable(State())

    def scratch(self, problem: Eigenproblem | None = None) -> Scratch:
        """Return empty space for converting inputs within the budget.

        Converting takes long, so it also refuses a job whose `problem` cannot fit afterwards.
        """
        if not self._works:  # the call returns its results, and may be made for each row
            self._works = [root := unmade_temporary_folder()]
            self.callback(remove, root)
        else:
            with writing(self._works[0]):
                remove(root := self._works[0] / "converted")
        reserve, shared = partial(self._reserve, problem), self._options.shared_scratch
        self._scratch = Scratch(root, reserve, shared)
        return self._scratch

    def runner(self, rows: PreparedRows, identity: str | None = None) -> Runner:
        """Return the runner for the opened rows. It keeps a checkpoint if it has an `identity`."""
        outputs, options, caller = self._outputs, self._options, self._caller
        outputs.check_apart_from(rows.whole.addresses())
        executor = caller.executor or self.enter_context(
            executor_for(options, rows.own.sources, self._works[0])
        )
        identity = identity if outputs.targets else None
        checkpoint = Checkpoint(self._works, identity, options.checkpoint_every)
        runner = Runner(executor, checkpoint, caller.observer, self._budget, self._converting_bytes)
        if options.dry_run:
            self.enter_context(_showing_refused_plan(runner, rows))
        return runner

    def check_room(self, plan: Plan, rows: PreparedRows) -> None:
        """Refuse a job whose scratch copy or outputs would not fit on their disks."""
        targets = self._outputs.targets
        work = targets[0].work_folder if targets and self._options.dry_run else self._works[0]
        check_free(work, plan.scratch_bytes, f"A scratch copy of {rows.own.name}")
        self._outputs.check_room(plan)

    @contextmanager
    def running(
        self, runner: Runner, rows: PreparedRows, notes: Sequence[Finding]
    ) -> Iterator[Model | None]:
        """Take up any checkpoint, and yield the model if an earlier run has solved it already.

        Data that must be mended takes the checkpoint with it. Other refusals leave it as it is.
        """
        checkpoint, observer = runner.checkpoint, runner.observer
        unusable = checkpoint.load()
        solved, is_published = self._solved_earlier(checkpoint.state.model_id)
        self._owns_model = is_published
        if checkpoint.state.model_id and solved is None:
            unusable = DAMAGED
        state = State() if unusable else checkpoint.state
        try:
            self._outputs.check_replaceable(state, rows.own.rows, is_published)
        except InputError:
            if unusable:  # which may be why outputs of its own are in the way
                observer.note(finding(unusable, folder=checkpoint.work, outcome="it is no use"))
            raise
        try:
            self.start(runner, rows, notes)
            if unusable:
                outcome = "it was set aside and the job starts from its first row"
                observer.note(finding(unusable, folder=checkpoint.work, outcome=outcome))
            if state == State():
                checkpoint.set_aside()
            else:
                observer.tell("Resuming from the checkpoint of an earlier run.")
            yield solved
        except (InputChangedError, BadValueError):
            checkpoint.abandon()
            raise
        self.publish_model()

    def start(self, runner: Runner, rows: PreparedRows, notes: Sequence[Finding]) -> None:
        """Give the findings so far, and wait for workers that see the job's files."""
        runner.observer.note(*notes, *runner.planned.notes(), allowing=rows.inputs.answers)
        if not runner.executor.distributed:
            return
        destination, work, names = self._outputs.destination, self._works[0], []
        if destination and destination.workers_write:
            names.append(destination.target.landmark(work))
        if runner.planned.scratch_bytes or self._scratch.folders:
            with writing(work):
                (work / "scratch").touch()
            names.append(str(work / "scratch"))
        with rows.explaining_errors():
            files = rows.own.landmarks() + [Watched.of(paths.single(name)) for name in names]
            runner.executor.start(files)

    def stage_model(self, model: Model, runner: Runner) -> None:
        """Write a new model into its work folder, where it replaces the sums in the checkpoint."""
        if target := self._outputs.model_target:
            with writing(target):
                write_model(model, target.staged(self._works[-1]))
            runner.checkpoint.save_solved(model.id)
        with writing(runner.scratch_folder):
            remove(runner.scratch_folder)

    def judged(self, model: Model, rows: PreparedRows, runner: Runner, *, is_new: bool) -> Model:
        """Stage a fit's model with its answers, and then refuse any doubts that are left.

        In that order, the job that settles them reads no row again.
        """
        answered = with_answers(model, rows.inputs.answers)
        if is_new or answered is not model:
            self.stage_model(answered, runner)
        runner.observer.note(*fit_notes(rows, answered), allowing=rows.inputs.answers)
        return answered

    def publish_model(self) -> None:
        """Publish a staged model. That comes late, so a failure leaves the previous pair intact."""
        target = self._outputs.model_target
        if target and target.is_staged(self._works[-1]):
            target.check_still_free(self._works[-1], self._options.overwrite or self._owns_model)
            target.publish(self._works[-1])

    def _solved_earlier(self, model_id: str | None) -> tuple[Model | None, bool]:
        """Return the model that the checkpoint names, and whether it has been published."""
        target, work = self._outputs.model_target, self._works[-1]
        if not (target and model_id):
            return None, False
        is_staged = target.is_staged(work)
        published = _model_with_id(model_id, target.location, with_moments=not is_staged)
        if not is_staged:
            return published, published is not None
        is_published, published = published is not None, None  # let it go before the next is read
        return _model_with_id(model_id, str(target.staged(work)), with_moments=True), is_published

    def _budget(self) -> Budget:
        return Budget.measure(self._options, self._caller.baseline_bytes, self._outputs.targets)

    def _reserve(
        self, problem: Eigenproblem | None, name: str, bytes_each: int, most_threads: int
    ) -> int:
        """Return how many threads may convert an input, each of which takes `bytes_each`."""
        budget = self._budget()
        converting = budget.spent_bytes + bytes_each
        solving = budget.spent_bytes + (problem.least_bytes if problem else 0)
        if max(converting, solving) > budget.limit_bytes:
            # The passes cannot be planned yet, so allow for them rather than refuse a second time.
            passes = _UNPLANNED_BYTES + 2 * bytes_each  # which may read larger blocks
            needed = converting + passes + (problem.likely_bytes if problem else 0)
            needed += reporting_bytes(0) if self._options.report else 0
            cause, remedy = problem.blame(needed) if problem else ("", "")
            raise budget.refusal(
                name, needed, cause or " at most, as it is converted first", remedy
            )
        cores = self._options.workers or machine.usable_cores()
        room = (budget.limit_bytes - budget.spent_bytes) // max(bytes_each, 1)
        threads = min(most_threads, cores, room)
        peak = budget.spent_bytes + threads * bytes_each
        self._converting_bytes = max(self._converting_bytes, peak)
        return threads


@contextmanager
def _showing_refused_plan(runner: Runner, rows: PreparedRows) -> Iterator[None]:
    try:
        yield
    except BudgetError as error:
        error.dry_run = runner.refused and DryRun.of(runner.refused, rows)
        raise


def _model_with_id(model_id: str, name: str, *, with_moments: bool) -> Model | None:
    with suppress(InputError):
        model = load_model(paths.single(name), with_moments=with_moments)
        return model if model.id == model_id else None
    return None


@dataclass(frozen=True)
class Outcome:
    """What a job has done, from which its summary is made."""

    model: Model
    predicted_peak_bytes: int
    outputs: Outputs
    inputs: Inputs | None = None  # a merge has none
    rows_read: int = 0  # by the fit's main pass, in this run
    delivered: Delivered | None = None
    # These go in the summary. A job that fits nothing gives them in place of the model's counts.
    own_counts: Mapping[str, int] = field(default_factory=dict)
    report: str | None = None


@dataclass(frozen=True)
class DryRun:
    """The plan of a job that has not run, and the shape of its data."""

    plan: Plan
    options: Options
    name: str
    rows: int | None
    columns: int
    layout: str | None = None

    @classmethod
    def of(cls, plan: Plan, rows: PreparedRows) -> "DryRun":
        own = rows.own
        return cls(plan, rows.options, own.name, own.rows, own.columns, rows.inputs.layout)
