"""The plan: workers and buffers for each stage of a job, within the memory budget."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from streampca import wording
from streampca.core.solve import most_components, solve_bytes
from streampca.engine import machine, mapping_pass, moments_pass
from streampca.engine.executor import Executor
from streampca.engine.job import Job
from streampca.engine.schedule import Demand, Schedule
from streampca.errors import InputError
from streampca.options import Options
from streampca.outputs.model_file import model_file_bytes
from streampca.outputs.target import Target

# Library code that is paged in as it first runs, and small objects.
_UNCOUNTED_BYTES = 14_000_000
# What a process holds varies a little from run to run, so a refusal asks for this much more.
_ADVICE_MARGIN_BYTES = 3_000_000


@dataclass(frozen=True)
class Budget:
    limit_bytes: int
    spent_bytes: int  # before any pass: imports, the inputs' descriptions, a given model

    @classmethod
    def measure(cls, options: Options, baseline_bytes: int, targets: Iterable[Target]) -> "Budget":
        """`baseline_bytes` of this process are the caller's own, and do not count."""
        spent = max(machine.resident_bytes() - baseline_bytes, 0) + _UNCOUNTED_BYTES
        spent += max((target.publishing_bytes for target in targets), default=0)
        return cls(int(options.memory or max(machine.usable_memory() - baseline_bytes, 0)), spent)

    def refusal(self, name: str, needed_bytes: int, cause: str) -> InputError:
        megabytes = math.ceil((needed_bytes + _ADVICE_MARGIN_BYTES) / 1e6)
        amount = f"{megabytes}MB" if megabytes < 10_000 else f"{math.ceil(megabytes / 1000)}GB"
        return InputError(
            f"{name} needs {wording.size(needed_bytes)} of memory{cause}, and the budget is "
            f"{wording.size(self.limit_bytes)}. Raise --memory to {amount} or more."
        )


@dataclass(frozen=True)
class Stage:
    """A pass over the rows."""

    label: str
    schedule: Schedule
    peak_bytes: int


@dataclass(frozen=True, kw_only=True)
class Plan:
    budget: Budget
    n_components: int  # or its bound, where a fraction of the variance decides
    accumulate: Stage | None = None
    solve_peak_bytes: int = 0
    map: Stage | None = None
    model_bytes: int = 0
    output_bytes: int = 0

    @property
    def passes(self) -> list[Stage]:
        return [stage for stage in (self.accumulate, self.map) if stage]

    @property
    def peak_bytes(self) -> int:
        return max([self.solve_peak_bytes, *(stage.peak_bytes for stage in self.passes)])

    def notes(self) -> list[str]:
        decodes = max((stage.schedule.decodes for stage in self.passes), default=1)
        if decodes == 1:
            return []
        return [
            f"The budget cannot hold a whole row of chunks, so each chunk is decoded up to "
            f"{decodes} times a pass. A larger --memory would be faster."
        ]


def make_plan(
    job: Job, executor: Executor, budget: Budget, n_components: int | None = None
) -> Plan:
    """`n_components` replaces its bound once the solve has settled it."""
    planner = _Planner(job, executor, budget, n_components)
    plan = planner.within(budget.limit_bytes)
    # What pass 1's threads leave behind can crowd out the later stages.
    threads = plan.accumulate.schedule.threads if plan.accumulate else 1
    while plan.peak_bytes > budget.limit_bytes and threads > 1:
        threads = threads * 3 // 4
        plan = planner.within(budget.limit_bytes, threads)
    if plan.peak_bytes > budget.limit_bytes:
        plan = planner.within(0)
    if plan.peak_bytes > budget.limit_bytes:
        raise budget.refusal(job.rows.name, plan.peak_bytes, _cause(job, plan))
    return plan


class _Planner:
    def __init__(self, job: Job, executor: Executor, budget: Budget, n_components: int | None):
        self._job, self._executor, self._budget = job, executor, budget
        rows, model = job.rows, job.model
        self._rows = rows.columns if rows.rows is None else rows.rows
        self._components = n_components or (
            model.n_components if model else most_components(self._rows, rows.columns, job.options)
        )
        self._accumulate = None if model else moments_pass.demand(rows, job.options.precision)
        self._map: Demand | None = None
        self._output_bytes = 0
        if job.target:
            columns = model.input_columns if model and job.verb == "inverse" else self._components
            self._map = mapping_pass.demand(job, columns, executor.distributed)
            self._output_bytes = self._rows * columns * job.dtype.itemsize

    def within(self, limit_bytes: int, most_threads: int | None = None) -> Plan:
        job, columns = self._job, self._job.rows.columns
        held = self._budget.spent_bytes
        plan = Plan(budget=self._budget, n_components=self._components)
        kept_each = threads = 0

        if self._accumulate:
            schedule = self._executor.schedule(self._accumulate, limit_bytes - held, most_threads)
            label = "Pass 1 of 2" if self._map else "Pass 1"
            stage = Stage(label, schedule, held + schedule.peak_bytes)
            kept_each, threads = schedule.kept_bytes, schedule.threads
            held += 8 * columns**2  # the moments stay with the model
            solve = solve_bytes(self._rows, columns, job.options) + self._accumulate.thread_bytes
            plan = replace(
                plan,
                accumulate=stage,
                solve_peak_bytes=held + threads * kept_each + solve,
                model_bytes=model_file_bytes(columns, self._components) * bool(job.model_target),
            )
            held += 8 * columns * self._components + self._accumulate.thread_bytes

        if self._map:
            # New threads take over what the old ones left, so only the surplus counts.
            for reserve in (0, max(threads - 1, 0) * kept_each):
                schedule = self._executor.schedule(self._map, limit_bytes - held - reserve)
                surplus = max(threads - schedule.threads, 0) * kept_each
                if held + surplus + schedule.peak_bytes <= limit_bytes:
                    break
            held += surplus
            label = "Pass 2 of 2" if self._accumulate else job.verb.capitalize()
            stage = Stage(label, schedule, held + schedule.peak_bytes)
            plan = replace(plan, map=stage, output_bytes=self._output_bytes)
        return plan


def _cause(job: Job, plan: Plan) -> str:
    """What takes most of the memory that even the smallest plan needs."""
    columns, needed = job.rows.columns, plan.peak_bytes
    if plan.budget.spent_bytes > needed / 2:
        return f", {wording.size(plan.budget.spent_bytes)} of it before any rows are read"
    if plan.accumulate and 8 * columns**2 > needed / 8:
        hint = "" if isinstance(job.options.n_components, int) else " (less with a small -k)"
        return f" for the {wording.shape((columns, columns))} covariance and its solve{hint}"
    chunks = [source.chunks for source in job.rows.sources if source.chunks]
    if chunks:
        return f" to decode chunks of {wording.shape(max(chunks, key=math.prod))}"
    return ""
