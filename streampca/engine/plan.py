"""The plan: workers and buffers for each step of a job, within the memory budget."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from streampca import wording
from streampca.engine.budget import Budget
from streampca.engine.executors.executor import Executor
from streampca.engine.schedule import Demand, Schedule


@dataclass(frozen=True, kw_only=True)
class Step:
    """A pass over the data; or, without a `demand`, arithmetic in the calling thread."""

    name: str
    purpose: str = ""
    demand: Demand | None = None
    held_bytes: int = 0  # by the calling thread meanwhile, with the results of earlier steps
    label: str | None = None  # where passes cannot be numbered


@dataclass(frozen=True)
class Stage:
    """A pass, as it is to be run."""

    label: str
    purpose: str
    schedule: Schedule
    peak_bytes: int


@dataclass(frozen=True, kw_only=True)
class Plan:
    budget: Budget
    passes: Mapping[str, Stage] = field(default_factory=dict)
    solve_peak_bytes: int = 0
    earlier_peak_bytes: int = 0  # of converting the inputs, or of passes under an earlier plan
    route: str | None = None
    n_components: int = 0  # or a stand-in, where a fraction of the variance decides
    model_bytes: int = 0
    output_bytes: int = 0
    scratch_bytes: int = 0

    @property
    def peak_bytes(self) -> int:
        passes = (stage.peak_bytes for stage in self.passes.values())
        return max(self.solve_peak_bytes, self.earlier_peak_bytes, *passes)

    def at_least(self, earlier: "Plan") -> "Plan":
        return replace(self, earlier_peak_bytes=max(self.earlier_peak_bytes, earlier.peak_bytes))

    def notes(self) -> list[str]:
        decodes = max((stage.schedule.decodes for stage in self.passes.values()), default=1)
        if decodes == 1:
            return []
        return [
            f"The budget cannot hold a whole row of chunks, so each chunk is decoded up to "
            f"{decodes} times a pass. A larger --memory would be faster."
        ]


def plan_steps(steps: Sequence[Step], executor: Executor, budget: Budget) -> Plan:
    """The fastest plan within the budget, or else the smallest."""
    plan = _within(steps, executor, budget, budget.limit_bytes)
    # What one pass's threads leave behind can crowd out the later steps.
    threads = max(stage.schedule.threads for stage in plan.passes.values())
    while plan.peak_bytes > budget.limit_bytes and threads > 1:
        threads = threads * 3 // 4
        plan = _within(steps, executor, budget, budget.limit_bytes, threads)
    return plan if plan.peak_bytes <= budget.limit_bytes else _within(steps, executor, budget, 0)


def chunks_as_cause(steps: Sequence[Step]) -> str:
    sources = (source for step in steps if step.demand for source in step.demand.sources)
    largest = max((source.chunks for source in sources if source.chunks), key=math.prod, default=())
    return f" to decode chunks of {wording.shape(largest)}" if largest else ""


def _within(
    steps: Sequence[Step],
    executor: Executor,
    budget: Budget,
    limit: int,
    most_threads: int | None = None,
) -> Plan:
    passes: dict[str, Stage] = {}
    count = sum(step.demand is not None for step in steps)
    solve_peak = kept_each = threads = 0
    for step in steps:
        held = budget.spent_bytes + step.held_bytes
        if step.demand is None:
            solve_peak = max(solve_peak, held + threads * kept_each)
            continue
        # New threads take over what the old ones left, so only the surplus counts.
        most = None if step is steps[-1] else most_threads
        for reserve in (0, max(threads - 1, 0) * kept_each):
            schedule = executor.schedule(step.demand, limit - held - reserve, most)
            peak = held + max(threads - schedule.threads, 0) * kept_each + schedule.peak_bytes
            if peak <= limit:
                break
        threads, kept_each = max(threads, schedule.threads), max(kept_each, schedule.kept_bytes)
        label = step.label or f"Pass {len(passes) + 1}" + f" of {count}" * (count > 1)
        passes[step.name] = Stage(label, step.purpose, schedule, peak)
    return Plan(budget=budget, passes=passes, solve_peak_bytes=solve_peak)
