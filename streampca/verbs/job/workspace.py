"""A `Workspace` holds what a verb needs while it runs: work folders, scratch space and workers."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from streampca.bind.inputs import Inputs
from streampca.bind.prepared import PreparedRows
from streampca.core.model.data import Model
from streampca.engine import machine
from streampca.engine.checkpoint import Checkpoint, State
from streampca.engine.observer import Observer
from streampca.engine.plan import Budget, Executor, Plan, reporting_bytes
from streampca.engine.runner import Runner, executor_for
from streampca.errors import BadValueError, InputChangedError, InputError
from streampca.fitting.fit import Eigenproblem
from streampca.io.writers.model_file import load_model, write_model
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
from streampca.storage.targets import claim
from streampca.verbs.job.outputs import Outputs

_UNPLANNED_BYTES = 130_000_000  # for one worker's tiles, the labels, and writing a table


@dataclass(frozen=True)
class Caller:
    """A caller holds what a verb needs to know of its surroundings."""

    observer: Observer
    baseline_bytes: int  # of this process's memory, which the budget does not count
    executor: Executor | None = None  # that several jobs share, in place of one of their own


class Workspace(ExitStack):
    """A workspace claims one job's outputs. On exit it lets go of them, and of any cluster.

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
        for target in outputs.targets:
            target.check_writable()
        self._caller.observer.warn(*outputs.notes())
        places = (each for each in inputs.items if isinstance(each, Place))
        outputs.check_apart_from({each.dataset or each.address for each in places})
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
        return Runner(executor, checkpoint, caller.observer, self._budget, self._converting_bytes)

    def check_room(self, plan: Plan, rows: PreparedRows) -> None:
        """Refuse a job whose scratch copy or outputs would not fit on their disks."""
        targets = self._outputs.targets
        work = targets[0].work_folder if targets and self._options.dry_run else self._works[0]
        check_free(work, plan.scratch_bytes, f"A scratch copy of {rows.own.name}")
        self._outputs.check_room(plan)

    @contextmanager
    def running(
        self, runner: Runner, rows: PreparedRows, notes: Sequence[str]
    ) -> Iterator[Model | None]:
        """Take up any checkpoint, and yield the model if an earlier run has solved it already.

        Data that must be mended takes the checkpoint with it. Other refusals leave it as it is.
        """
        checkpoint, observer = runner.checkpoint, runner.observer
        unusable = checkpoint.load()
        solved, is_published = self._solved_earlier(checkpoint.state.model_id)
        self._owns_model = is_published
        if checkpoint.state.model_id and solved is None:
            unusable = "is damaged"
        state = State() if unusable else checkpoint.state
        try:
            self._outputs.check_replaceable(state, rows.own.rows, is_published)
        except InputError:
            if unusable:  # which may be why outputs of its own are in the way
                observer.warn(f"The checkpoint in {checkpoint.work} {unusable}, so it is no use.")
            raise
        try:
            self.start(runner, rows, notes)
            if unusable:
                observer.warn(
                    f"The checkpoint in {checkpoint.work} {unusable}, so it was set aside and the "
                    "job starts from its first row."
                )
            if state == State():
                checkpoint.set_aside()
            else:
                observer.tell("Resuming from the checkpoint of an earlier run.")
            yield solved
        except (InputChangedError, BadValueError):
            checkpoint.abandon()
            raise
        self.publish_model()

    def start(self, runner: Runner, rows: PreparedRows, notes: Sequence[str]) -> None:
        """Give the warnings so far, and wait for workers that see the job's files."""
        runner.observer.warn(*notes, *runner.planned.notes())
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
        threads = min(most_threads, cores, (budget.limit_bytes - budget.spent_bytes) // bytes_each)
        peak = budget.spent_bytes + threads * bytes_each
        self._converting_bytes = max(self._converting_bytes, peak)
        return threads


def _model_with_id(model_id: str, name: str, *, with_moments: bool) -> Model | None:
    with suppress(InputError):
        model = load_model(paths.single(name), with_moments=with_moments)
        return model if model.id == model_id else None
    return None
