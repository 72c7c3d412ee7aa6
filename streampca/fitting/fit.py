"""A `Fit` gets from prepared rows to a model: it learns the steps, and then runs a route."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from streampca.bind.describing import Inputs
from streampca.bind.prepared import PreparedRows
from streampca.core.model.data import Model
from streampca.core.needs import check_needs, parts_of
from streampca.core.prepare.steps import (
    deferred_kind,
    step_kinds,
)
from streampca.core.solve.finishing import finished, finishing_bytes
from streampca.core.solve.scaling import check_solvable
from streampca.engine.plan import Plan
from streampca.engine.runner import Runner
from streampca.engine.stages import Memory, Stage
from streampca.fitting.choosing import Eigenproblem
from streampca.fitting.counters import counter_notes
from streampca.fitting.covariance import Covariance
from streampca.fitting.learning import (
    Learning,
    learning_notes,
    learnt,
    learnt_bytes,
    own_learning_passes,
)
from streampca.fitting.provenance import Provenance, recorded_options
from streampca.fitting.route import Route
from streampca.options.table import Options

# Given the rows and the number of components, this returns the stages that follow the fit.
Afterwards = Callable[[PreparedRows, int], Sequence[Stage]]


class Fit:
    """A fit holds its passes, and runs them to a model. Call `plan`, and then `run`."""

    def __init__(
        self, rows: PreparedRows, then: Afterwards = lambda *_: (), *, pooled: bool = False
    ) -> None:
        """Declare the passes, and refuse rows that are too few for the options.

        `then` gives the stages that follow the fit, so that every plan covers the whole job.
        `pooled` is whether the runner adds the sums of other rows, as a nightly job's does.
        """
        self._then, self._pooled, self._n_components = then, pooled, 0
        self._learnt_bytes, self.rows_read = learnt_bytes(rows), 0  # by the main pass, in this run
        self._check_solvable(rows)
        problem = Eigenproblem(
            rows.options, self._row_count(rows), rows.inputs.planned_columns, pooled
        )
        can_defer = problem.route is Covariance
        self._deferred = deferred_kind(rows.inputs.effective_options) if can_defer else None
        self.rows, self._own_passes = rows, own_learning_passes(rows)
        self._expect(Learning(rows, bool(self._deferred)))

    def plan(self, runner: Runner, n_components: int = 0) -> Plan:
        """Plan the whole job, with the stages that follow the fit, or refuse it.

        `n_components` is given when planning again, once the solve has settled on a count.
        """
        route, rows = self._route, self._planned
        count = self._n_components = n_components or route.planned_components
        model = {"model": route.model_bytes(count)}
        later = list(self._then(rows, count))
        if rotating := finishing_bytes(route.columns, count, rows.options):
            later.insert(0, Stage(name="rotate", held=Memory({"rotation": rotating})))
        stages = [*route.stages(count), *(each.holding(model) for each in later)]
        stages = [stage.holding({"survey": self._learnt_bytes}) for stage in stages]
        numbered, blame = route.numbers_passes, self._problem.blame
        plan = runner.plan([*self._learning, *stages], rows, numbered=numbered, blame=blame)
        model_bytes = route.model_bytes(count) + rows.steps.nbytes
        return replace(plan, route=route.name, n_components=count, model_bytes=model_bytes)

    def run(self, runner: Runner, provenance: Provenance | None = None) -> Model:
        """Run the passes and the solve. `provenance` stands in for that of the rows if pooled."""
        if self._learning:
            with self.rows.explaining_errors():
                replan = partial(self._replan, runner)
                rows = learnt(self.rows, bool(self._deferred), runner, replan)
            self._check_solvable(rows)
            self._settle(rows)
            self.rows = rows
            self.plan(runner)
        with self.rows.explaining_errors():
            model = self._route.fit(runner, partial(self.plan, runner))
        model = finished(model, self.rows.options)
        self.rows_read = self._route.rows_read
        rows, notes = self.rows, [*learning_notes(self.rows), *counter_notes(self.rows, model)]
        runner.observer.warn(*rows.own.notes(), *notes)  # a stream's are known only now
        provenance = provenance or Provenance(rows.own.origins(), rows.notes(), rows.own.masked)
        provenance = replace(provenance, notes=[*provenance.notes, *notes])
        return provenance.added_to(model, recorded_options(rows))

    def rows_to_score(self, model: Model, runner: Runner) -> PreparedRows:
        """Return the rows as their model takes them, and bring the plan up to date with it.

        The model may be that of an earlier run, in which case this one has learnt nothing.
        """
        rows = self.rows.as_fitted(model)
        if self._learning or model.n_components != self._n_components:
            self._settle(rows)
            self.plan(runner, model.n_components)
        return replace(rows, weighs=False).to_project()

    def _expect(self, learning: Learning) -> None:
        self._learning = [*self._own_passes, *learning.passes]
        self._settle(learning.rows)

    def _replan(self, runner: Runner, learning: Learning) -> None:
        self._expect(learning)
        self.plan(runner)

    def _settle(self, rows: PreparedRows) -> None:
        """Choose the route for `rows`, whose steps may be stand-ins."""
        options, count, width = rows.options, self._row_count(rows), len(rows.columns)
        self._planned = rows
        if kind := self._deferred:  # the route sums the rows before it, and later passes after
            self._planned = replace(rows, steps=rows.steps.plus(kind.stand_in(rows.design, width)))
            rows = replace(rows, steps=rows.steps.without(kind))
        self._problem = Eigenproblem(options, count, width, self._pooled or bool(self._deferred))
        self._route = self._problem.route(rows, count)
        _check_parts(
            rows.inputs.effective_options, self._problem.route, rows.own.name, self._pooled
        )

    def _row_count(self, rows: PreparedRows) -> int | None:
        own = rows.own
        return None if own.rows is None or self._pooled else own.rows - own.masked

    def _check_solvable(self, rows: PreparedRows) -> None:
        name = f"{rows.own.name}, without its masked rows," if rows.own.masked else rows.own.name
        check_solvable(self._row_count(rows), rows.own.columns, rows.options, name)


def check_fittable(inputs: Inputs, *, pooled: bool = False) -> None:
    """Refuse options that clash, or that the inputs' shape rules out, before anything slow."""
    options = inputs.effective_options
    # The rows are not counted yet, so `Fit` checks again once it knows whether they are wide.
    route = Eigenproblem(options, None, inputs.planned_columns).route
    _check_parts(options, route, inputs.name, pooled)
    check_solvable(None if pooled else inputs.rows, len(inputs.columns), options, inputs.name)
    check_solvable(None, inputs.planned_columns, options, "The choice of --top-variable")


def _check_parts(options: Options, route: type[Route], rows_name: str, pooled: bool) -> None:
    """Refuse a job whose route, options and steps do not meet one another's needs."""
    steps = [kind.as_part(options) for kind in step_kinds() if kind.is_wanted(options)]
    check_needs([route.as_part(rows_name), *parts_of(options, pooled), *steps])
