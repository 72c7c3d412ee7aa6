"""The runner, which plans a job's passes and runs the engine's two primitives: sum and map."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from streampca import wording
from streampca.bind.prepared import PreparedRows
from streampca.core.kernels.device import Device, using
from streampca.core.kernels.kernel import panels
from streampca.core.model.affine import AffineMap
from streampca.core.reductions.reduction import Result
from streampca.engine import machine
from streampca.engine.checkpoint import Checkpoint
from streampca.engine.executors.threads import Threads
from streampca.engine.observer import Observer, Progress, Signalled, deferred_signals
from streampca.engine.passes.mapping import Counts, Delivery, MapPass, OutputCollector
from streampca.engine.passes.summing import Collector, MergeTree, Subtree, SumPass
from streampca.engine.plan import (
    Blame,
    Budget,
    Demand,
    Executor,
    Handle,
    Item,
    Memory,
    Pass,
    Plan,
    Schedule,
    Stage,
    Task,
    Watch,
    make_plan,
)
from streampca.errors import BadValueError, InputError, StreamPCAError, blaming
from streampca.io.sources.dask_blocks import DaskSource
from streampca.io.sources.source import Source, innermost
from streampca.options.table import Options
from streampca.stored import pack, unpack


@dataclass
class Runner:
    """The executor, checkpoint and observer that one job's passes run on."""

    executor: Executor
    checkpoint: Checkpoint
    observer: Observer
    measure_budget: Callable[[], Budget]  # called for the first plan, once libraries are loaded
    peak_bytes: int = 0  # the most that any of its plans has predicted
    planned: Plan = field(init=False)
    refused: Plan | None = None  # the smallest, if even that is over the budget
    rows_read: Counter[str] = field(default_factory=Counter)  # by each summing pass, in this run

    @cached_property
    def budget(self) -> Budget:
        return self.measure_budget()

    @property
    def scratch_folder(self) -> Path:
        """Path at which a route may make a folder, to last as long as the checkpoint."""
        return self.checkpoint.work / "fitting"

    def plan(
        self,
        stages: Sequence[Stage],
        rows: PreparedRows,
        *,
        numbered: bool = False,
        blame: Blame | None = None,
    ) -> Plan:
        """Schedule all of a job's stages within the budget, or refuse the job with all it needs.

        A job plans again when it has learnt something that changes its sizes.
        """
        budget, distributed = self.budget, self.executor.distributed
        if rows.label_bytes:  # they are read by now, but a refusal should name all that is needed
            stages = [
                Stage(name="row info", held=Memory({"row labels": rows.label_bytes})),
                *stages,
            ]
        demands = {each.name: each.demand(distributed) for each in stages if isinstance(each, Pass)}
        plan = make_plan(stages, demands, self.executor, budget, numbered)
        if plan.peak_bytes > budget.limit_bytes:
            self.refused = plan
            cause, remedy = budget.cause_of(plan.peak_bytes, blame)
            cause = cause or _largest_chunks(demands.values())
            raise budget.refusal(rows.own.name, plan.peak_bytes, cause, remedy)
        if rows.keeper:  # it gets only memory that no pass could use, and leaves some of that
            is_of_use = len(demands) > 1 and not (distributed or rows.shard)
            spare = (budget.limit_bytes - plan.peak_bytes) // 2
            if kept := rows.keeper.allow(spare if is_of_use else 0):
                plan = plan.holding({"decoded rows": kept})
        self.planned = replace(plan, earlier_peak_bytes=self.peak_bytes)
        self.peak_bytes = self.planned.peak_bytes
        return self.planned

    def sum(self, summing: SumPass[Result]) -> Result:
        """Run a summing pass that has been planned, and return its result."""
        if not summing.remembered:
            return self._sum_by_tree(summing)
        kind = summing.reduction.result_type
        return self.once(summing.key, kind, partial(self._sum_by_tree, summing))

    def sum_into(self, summing: SumPass[Any], collector: Collector) -> None:
        """Run a summing pass, and give each segment's result to `collector`, in order."""
        planned, rows, resumed = self.planned.passes[summing.name], summing.rows, collector.rows
        label = f"{planned.label} {summing.number}" if summing.number else planned.label

        def take(subtree: Subtree, handle: Handle) -> None:
            collector.add(handle, subtree.rows, len(subtree.cuts) + 1)

        task, schedule = summing.task(planned.schedule), planned.schedule
        subtrees = summing.subtrees(collector.segments, schedule)
        bar = Progress(self.observer, label, rows.rows, resumed, rows.row_bytes, summing.unit)
        with bar:
            self._run(summing.name, task, subtrees, schedule, bar, take, collector.save)
        self.rows_read[summing.name] = bar.done - resumed

    def map(self, mapping: MapPass, affine: AffineMap, deliveries: Sequence[Delivery]) -> Counts:
        """Run a mapping pass that has been planned, and publish each output as it is finished."""
        planned, distributed = self.planned.passes[mapping.name], self.executor.distributed
        collector = OutputCollector(deliveries, self.executor, self.checkpoint)
        task = mapping.task(affine, planned.schedule)
        parts = mapping.parts(deliveries, planned.schedule, distributed)
        total, done = sum(d.rows.rows for d in deliveries), sum(map(mapping.first_row, deliveries))
        row_bytes = deliveries[0].rows.row_bytes
        try:
            bar = Progress(self.observer, planned.label, total, done, row_bytes)
            with bar, closing(collector):
                take, save = collector.take, collector.save
                self._run(mapping.name, task, parts, planned.schedule, bar, take, save)
        except InputError as error:
            with blaming(collector.current.address):
                rows = collector.current.rows
                raise rows.locate(error) if isinstance(error, BadValueError) else error from None
        return collector.counts

    def once(self, key: str, kind: type[Result], make: Callable[[], Result]) -> Result:
        """Return the result of `make`, which a later run then finds in the checkpoint."""
        if earlier := self.checkpoint.recall(key):
            with earlier as arrays:
                return unpack(kind, arrays)
        result = make()
        self.checkpoint.remember(key, lambda: pack(result))
        return result

    def _sum_by_tree(self, summing: SumPass[Result]) -> Result:
        reduction = summing.reduction
        tree = MergeTree(reduction, summing.key, self.executor, self.checkpoint)
        try:
            self.sum_into(summing, tree)
            if len(panels(reduction.gram_size or 1)) > 1:
                tree.save()  # a solve this large takes a while
            return tree.finish() if tree.rows else reduction.reducer(map)(())
        except BadValueError as error:
            raise summing.rows.locate(error) from None

    def _run(
        self,
        name: str,
        task: Task,
        items: Iterable[Item],
        schedule: Schedule,
        progress: Progress,
        take: Callable[[Any, Handle], None],
        save: Callable[[], None],
    ) -> None:
        """Give each item and its result to `take`, in order, and call `save` now and then.

        It also saves when it is interrupted or fails, unless the input is at fault.
        """
        with deferred_signals(self.observer.stopping) as check_signals:

            def poll() -> None:
                try:
                    check_signals()
                except Signalled:
                    if not self.executor.distributed:
                        save()  # before waiting for threads, which a silent server can hold up
                    raise
                progress.show()

            watch = Watch(name, progress.advance, poll, self.observer.alert)
            results = self.executor.map(task, items, schedule, watch)
            try:
                with closing(results):
                    for item, handle in results:
                        take(item, handle)
                        del item, handle  # the plan does not count them beside the next task
                        if self.checkpoint.is_due():
                            save()
                check_signals()
            except InputError:
                raise
            except BaseException:
                with suppress(StreamPCAError):  # the first error is the one to report
                    save()
                raise
        self.observer.note(*self.executor.notes())


def _largest_chunks(demands: Iterable[Demand]) -> str:
    """Return a refusal's clause that blames the inputs' largest chunks, if they have any."""
    chunks = (source.chunks for demand in demands for source in demand.sources if source.chunks)
    largest = max(chunks, key=math.prod, default=())
    return f" to decode chunks of {wording.shape(largest)}" if largest else ""


@contextmanager
def executor_for(
    options: Options, sources: Sequence[Source], work: Path | None = None
) -> Iterator[Executor]:
    """Yield the executor that the options ask for, and afterwards close whatever it started.

    Dask is imported only if it is used, and a cluster is started or joined only once it is needed.
    `work` takes its scratch files.
    """
    if options.device != "cpu" and options.precision == "mixed":
        raise InputError("--device cuda computes only in float64. Drop --precision mixed.")
    client = options.client if options.client is not None else _client_of(sources)
    if client is None and not (options.scheduler or options.cluster):
        with using(opened_device(options)):
            yield Threads(options.workers)
        return

    from streampca.engine.executors import launchers
    from streampca.engine.executors.cluster import Cluster, Connection

    launcher: launchers.Launcher
    if options.cluster:
        launcher = launchers.JobQueue(options.cluster, options.cluster_timeout)
    elif options.scheduler == "local":
        cores = options.workers or machine.usable_cores()
        launcher = launchers.LocalProcesses(cores, work, options.cluster_timeout)
    elif options.scheduler:
        launcher = launchers.RunningCluster(options.scheduler, options.cluster_timeout)
    else:
        launcher = launchers.GivenClient(client, options.cluster_timeout)
    with (
        using(Device.asked_for(options.device, is_here=False)),
        Connection(launcher, options.memory, options.workers) as connection,
    ):
        yield Cluster(connection)


def opened_device(options: Options) -> Device | None:
    """Return any device that the options ask of this process, or refuse one that it lacks."""
    is_here = options.client is None and not (options.scheduler or options.cluster)
    if device := Device.asked_for(options.device) if is_here else None:
        device.open()
    return device


def _client_of(sources: Sequence[Source]) -> Any:
    """Return the client, if any, on which Dask itself would compute the collections among these."""
    lazy = (each.blocks for each in map(innermost, sources) if isinstance(each, DaskSource))
    return next((each.client for each in lazy if each and each.client), None)
