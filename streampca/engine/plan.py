"""The plan gives each pass its workers and buffers, so that the whole job keeps to the budget."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from streampca.engine.budget import Budget
from streampca.engine.executors.executor import Executor
from streampca.engine.stages import Demand, Memory, Pass, Schedule, Stage

_LEFT_BEHIND = "kept by earlier threads"


@dataclass(frozen=True)
class PlannedPass:
    """This says how one pass is to be run, and what memory it will take."""

    label: str
    purpose: str
    schedule: Schedule
    memory: Memory  # of the whole process, at the pass's peak


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A plan says how a job will run and what it will take, as `--dry-run` shows it."""

    budget: Budget
    passes: Mapping[str, PlannedPass] = field(default_factory=dict)
    solve_memory: Memory = field(default_factory=Memory)  # of the largest stage that is no pass
    earlier_peak_bytes: int = 0  # of converting the inputs, or of passes under an earlier plan
    scratch_bytes: int = 0
    output_bytes: int = 0
    # The engine does not know these, so whoever asks for the plan fills them in.
    route: str | None = None
    n_components: int = 0  # or a stand-in, where the variances decide
    model_bytes: int = 0

    @property
    def peak_bytes(self) -> int:
        passes = (each.memory.total() for each in self.passes.values())
        return max(self.solve_memory.total(), self.earlier_peak_bytes, *passes)

    def notes(self) -> list[str]:
        """Return a warning if the budget is so tight that it slows the job down."""
        decodes = max((each.schedule.decodes for each in self.passes.values()), default=1)
        if decodes == 1:
            return []
        return [
            f"The budget cannot hold a whole row of chunks, so each chunk is decoded up to "
            f"{decodes} times a pass. A larger --memory would be faster."
        ]


def make_plan(
    stages: Sequence[Stage],
    demands: Mapping[str, Demand],
    executor: Executor,
    budget: Budget,
    numbered: bool,
) -> Plan:
    """Return the fastest plan within the budget, or else the smallest.

    `demands` gives each pass's demand by its name. With `numbered`, passes are labelled "Pass 1 of
    2" and so on, rather than by their titles.
    """

    def within(limit: int, most_threads: int | None) -> Plan:
        """Schedule each stage within `limit` bytes, or as small as it goes.

        `most_threads` binds all but the last stage, whose threads can crowd out nothing.
        """
        passes: dict[str, PlannedPass] = {}
        solve_memory, kept_each, threads = Memory(), 0, 0
        for stage in stages:
            held = budget.spent + stage.held
            if not isinstance(stage, Pass):
                memory = held + Memory({_LEFT_BEHIND: threads * kept_each})
                solve_memory = max(solve_memory, memory, key=Memory.total)
                continue
            # New threads take over what the old ones left, so only the surplus counts.
            most = None if stage is stages[-1] else most_threads
            for reserve in (0, max(threads - 1, 0) * kept_each):
                room = limit - held.total() - reserve
                schedule = executor.schedule(demands[stage.name], room, most)
                surplus = Memory({_LEFT_BEHIND: max(threads - schedule.threads, 0) * kept_each})
                if (memory := held + surplus + schedule.memory).total() <= limit:
                    break
            threads, kept_each = max(threads, schedule.threads), max(kept_each, schedule.kept_bytes)
            number = f"Pass {len(passes) + 1}" + (f" of {len(demands)}" if len(demands) > 1 else "")
            label = number if numbered else stage.title
            passes[stage.name] = PlannedPass(label, stage.purpose, schedule, memory)
        return Plan(
            budget=budget,
            passes=passes,
            solve_memory=solve_memory,
            scratch_bytes=sum(stage.scratch_bytes for stage in stages),
            output_bytes=sum(stage.output_bytes for stage in stages),
        )

    plan = within(budget.limit_bytes, None)
    # What one pass's threads leave behind can crowd out the later stages.
    threads = max(each.schedule.threads for each in plan.passes.values())
    while plan.peak_bytes > budget.limit_bytes and threads > 1:
        threads = threads * 3 // 4
        plan = within(budget.limit_bytes, threads)
    return plan if plan.peak_bytes <= budget.limit_bytes else within(0, None)
