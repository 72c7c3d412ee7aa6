"""From a job to its plan, or to a refusal that says what it needs."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

from streampca import wording
from streampca.core.labels.labels import LABEL_BYTES
from streampca.engine import machine
from streampca.engine.budget import Budget, reporting_bytes
from streampca.engine.executors.executor import Executor
from streampca.engine.job import Job
from streampca.engine.passes import mapping
from streampca.engine.plan import Plan, Step, chunks_as_cause, plan_steps
from streampca.engine.request import Request
from streampca.engine.verdicts import judging_step
from streampca.routes.choosing import eigenproblem_size, least_bytes, route_for
from streampca.routes.learning import Learning
from streampca.routes.route import Route
from streampca.storage.disk import remove, writing
from streampca.storage.scratch import Scratch


class Planner:
    """Opens a request within its budget, and then plans the job."""

    def __init__(self, request: Request, work: Path, baseline_bytes: int) -> None:
        self.baseline_bytes = baseline_bytes
        self._request, self._converting_peak_bytes = request, 0
        self.scratch = Scratch(work / "converted", self._reserve)
        with writing(work):
            remove(self.scratch.root)
            self.job = Job.of(request, self.scratch)
        self.learning = None if request.model else Learning(self.job)
        # What is planned for: at first a stand-in, where passes have yet to learn the steps.
        self._planned = self.learning.expected() if self.learning else self.job

    @cached_property
    def route(self) -> Route | None:
        return None if self._request.model else route_for(self._planned)

    def settle(self, job: Job) -> None:
        """Go on with the job as it has turned out."""
        self.job = self._planned = job
        vars(self).pop("route", None)

    def plan(self, executor: Executor, earlier: Plan | None = None, n_components: int = 0) -> Plan:
        """Planning again, `n_components` is the count that the solve has settled on."""
        job, route = self._planned, self.route  # which may import what the budget has to see
        budget = earlier.budget if earlier else self._budget()
        if job.model:
            n_components = job.model.n_components
        elif route:
            n_components = n_components or route.planned_components
        steps = route.steps(n_components) if route else []
        columns_out = job.width_out(n_components)
        if job.target:
            steps.append(
                Step(
                    name="map",
                    demand=mapping.demand(job, columns_out, executor.distributed),
                    held_bytes=route.model_bytes(n_components) if route else 0,
                    label=route.mapping_label if route else job.verb.capitalize(),
                )
            )
        elif job.model:
            steps.append(judging_step(job))
        if job.options.report and route:
            held = route.model_bytes(n_components) + reporting_bytes(job.planned_columns)
            steps.append(Step(name="report", held_bytes=held))
        if self.learning and route:
            held = self.learning.held_bytes
            steps = [replace(step, held_bytes=step.held_bytes + held) for step in steps]
            steps = self.learning.steps(numbered=route.mapping_label is None) + steps
        if job.row_info:  # they are made by now, since a refusal should name all that the job needs
            steps.insert(0, Step(name="row_info", held_bytes=LABEL_BYTES))
        plan = plan_steps(steps, executor, budget)
        if plan.peak_bytes > budget.limit_bytes:
            cause, other = self._cause(budget, plan.peak_bytes, job.rows_fitted)
            raise budget.refusal(
                job.rows.name, plan.peak_bytes, cause or chunks_as_cause(steps), other
            )
        return replace(
            plan,
            earlier_peak_bytes=self._converting_peak_bytes,
            route=route.name if route else None,
            n_components=n_components,
            model_bytes=route.model_bytes(n_components) + job.steps.nbytes
            if route and job.model_target
            else 0,
            output_bytes=job.stack.rows * job.row_bytes_out(columns_out) if job.target else 0,
            scratch_bytes=route.scratch_bytes if route else 0,
        )

    def _budget(self) -> Budget:
        return Budget.measure(self._request.options, self.baseline_bytes, self._request.targets)

    def _reserve(self, name: str, bytes_each: int, most_threads: int) -> int:
        """Converting takes long, so this also refuses a job whose solve cannot fit afterwards."""
        request, budget = self._request, self._budget()
        solving = budget.spent_bytes + least_bytes(request)
        converting = budget.spent_bytes + bytes_each
        if solving > max(budget.limit_bytes, converting):
            raise budget.refusal(name, solving, *self._cause(budget, solving, request.inputs.rows))
        if converting > budget.limit_bytes:
            raise budget.refusal(name, converting, " to convert it")
        cores = request.options.workers or machine.usable_cores()
        threads = min(most_threads, cores, (budget.limit_bytes - budget.spent_bytes) // bytes_each)
        peak = budget.spent_bytes + threads * bytes_each
        self._converting_peak_bytes = max(self._converting_peak_bytes, peak)
        return threads

    def _cause(self, budget: Budget, needed: int, rows: int | None) -> tuple[str, str]:
        """What takes most of the memory that even the smallest plan needs, and what else helps."""
        request = self._request
        options, columns = request.options, request.planned_columns
        if budget.spent_bytes > needed / 2:
            return f", {wording.size(budget.spent_bytes)} of it before any rows are read", ""
        if request.model:
            return "", ""
        size, wanted = eigenproblem_size(request, rows), options.n_components
        hint = "" if isinstance(wanted, int) else " (less with a small -k)"
        if 8 * size**2 > needed / 8:
            matrix = "covariance" if size == columns else "Gram matrix of its rows"
            other = "" if options.shard else ", or find a few components with --solver iterative"
            return f" for the {wording.shape((size, size))} {matrix} and its solve{hint}", other
        if 8 * columns * (wanted if isinstance(wanted, int) else size) > needed / 40:
            return f" for components of {columns:,} columns", ", or lower -k"
        return "", ""
