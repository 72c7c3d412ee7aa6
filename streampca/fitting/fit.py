"""A fit from prepared rows to a model: learn the steps, choose a route, and run it.

The shape of the data and the options choose the route, and the budget never does.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec

from streampca import wording
from streampca.bind.axis_notes import spare_axis
from streampca.bind.inputs import Inputs
from streampca.bind.prepared import PreparedRows
from streampca.core.model.data import Model
from streampca.core.model.loadings import varimax_bytes, with_varimax
from streampca.core.needs import check_needs, parts_of
from streampca.core.prepare.steps import (
    ColumnStep,
    deferred_kind,
    step_kinds,
    wanted_kinds,
)
from streampca.core.solve.eigen import eigensolve_bytes
from streampca.core.solve.scaling import check_solvable, most_components
from streampca.engine.plan import Memory, Plan, Stage
from streampca.engine.runner import Runner
from streampca.errors import missing_extra
from streampca.fitting.learning import Learner, learning_notes, learnt_bytes
from streampca.fitting.provenance import Provenance, recorded_options
from streampca.fitting.routes import (
    Covariance,
    ExpectationMaximization,
    Iterative,
    Route,
    Search,
    SearchFailedError,
    passes_worth_searching,
)
from streampca.fitting.wide import Wide
from streampca.io.sources.stack import Stack
from streampca.options.table import Options, Role
from streampca.sizes import SIZES

# Given the rows and the number of components, returns the stages that follow the fit.
Afterwards = Callable[[PreparedRows, int], Sequence[Stage]]


def is_wide(rows: int, columns: int) -> bool:
    """Tell whether the Gram matrix of the rows is the one to solve, rather than the covariance."""
    return columns > max(rows, SIZES.most_columns_never_wide)


@dataclass(frozen=True)
class Eigenproblem:
    """What a fit will have to solve, as far as its shape and options tell."""

    options: Options
    rows: int | None  # None if they are not known
    columns: int
    pooled: bool = False  # whether the moments are to join those of other rows

    @classmethod
    def of(cls, inputs: Inputs, pooled: bool = False) -> "Eigenproblem":
        """Describe the problem from the inputs' metadata alone."""
        return cls(inputs.options, inputs.rows, inputs.planned_columns, pooled)

    @property
    def route(self) -> type[Route]:
        if self.options.solver == "iterative":
            return Iterative
        may_be_wide = self.rows is not None and not (self.pooled or self.options.shard)
        if may_be_wide and is_wide(self.rows or 0, self.columns):
            return Wide
        return ExpectationMaximization if self.options.missing == "em" else Covariance

    @property
    def may_search(self) -> bool:
        """Whether the job wants nothing that only an exact route gives."""
        options = self.options
        is_plain = self.route in (Covariance, Wide) and "solver" not in options.given_names
        needs_matrix = options.moments or options.refine or options.diagnostics or self.pooled
        is_counted = isinstance(options.n_components, int) and self.rows is not None
        return is_plain and is_counted and not needs_matrix and options.precision == "float64"

    @property
    def size(self) -> int:
        """Side of the matrix that an exact route solves."""
        return {Iterative: 0, Wide: self.rows or 0}.get(self.route, self.columns)

    @property
    def least_bytes(self) -> int:
        """Memory that the solve is sure to need, even if a mask leaves few rows."""
        if self.may_search:
            return 0
        may_be_fewer = self.options.uses(Role.MASK, Role.WEIGHT)
        rows = 1 if may_be_fewer or self.rows is None else self.rows
        size = replace(self, rows=rows).size
        return 8 * size**2 + eigensolve_bytes(size, most_components(rows or 1, size, self.options))

    @property
    def likely_bytes(self) -> int:
        """Memory for the solve and the model, unless rows are uncounted and many."""
        rows = SIZES.most_columns_never_wide if self.rows is None else self.rows
        size, count = (
            replace(self, rows=rows).size,
            most_components(rows, self.columns, self.options),
        )
        solving = 24 * size**2 + eigensolve_bytes(size, min(count, size))
        return solving + 32 * self.columns * (count + 16)

    def blame(self, needed_bytes: int) -> tuple[str, str]:
        """Say what takes most of a job's memory, if the solve does, and what else would help."""
        size, wanted = self.size, self.options.n_components
        if 8 * size**2 > needed_bytes / 8:
            matrix = "covariance" if size == self.columns else "Gram matrix of its rows"
            hint = "" if isinstance(wanted, int) else " (less with a small -k)"
            remedy = (
                "" if self.options.shard else ", or find a few components with --solver iterative"
            )
            return f" for the {wording.shape((size, size))} {matrix} and its solve{hint}", remedy
        if 8 * self.columns * (wanted if isinstance(wanted, int) else size) > needed_bytes / 40:
            return f" for components of {self.columns:,} columns", ", or lower -k"
        return "", ""


class Fit:
    """The passes from prepared rows to a model. Call `plan`, and then `run`."""

    def __init__(
        self, rows: PreparedRows, then: Afterwards = lambda *_: (), *, pooled: bool = False
    ) -> None:
        """Declare the passes, and refuse rows that are too few for the options.

        `then` gives the stages that follow the fit, so that every plan covers the whole job.
        `pooled` is whether the runner adds the sums of other rows, as a nightly job's does.
        """
        self._then, self._pooled, self._n_components = then, pooled, 0
        self._has_searched = False
        self._learnt_bytes, self.rows_read = learnt_bytes(rows), 0  # by the main pass, in this run
        self._check_solvable(rows)
        problem = Eigenproblem(
            rows.options, self._row_count(rows), rows.inputs.planned_columns, pooled
        )
        can_defer = problem.route is Covariance
        self._deferred = deferred_kind(rows.inputs.effective_options) if can_defer else None
        kinds = wanted_kinds(rows.inputs.effective_options, ColumnStep)
        self.rows, self._learner = rows, Learner(rows, kinds[: -1 if self._deferred else None])
        self._settle(self._learner.expected)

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
        plan = runner.plan([*self._learner.passes, *stages], rows, numbered=numbered, blame=blame)
        model_bytes = route.model_bytes(count) + rows.steps.nbytes
        return replace(plan, route=route.name, n_components=count, model_bytes=model_bytes)

    def run(self, runner: Runner, provenance: Provenance | None = None) -> Model:
        """Run the passes and the solve. `provenance` stands in for that of the rows if pooled."""
        if self._learner.passes:
            rows = self._learner.run(runner, partial(self._replan, runner))
            self._check_solvable(rows)
            self._settle(rows)
            self.rows = rows
            self.plan(runner)
        with self.rows.explaining_errors():
            model = self._fitted(runner)
        model = finished(model, self.rows.options)
        self.rows_read = self._route.rows_read
        rows = self.rows
        notes = [*rows.own.notes(), *learning_notes(rows)]  # a stream's are known only now
        runner.observer.note(*notes, allowing=rows.inputs.answers)
        provenance = provenance or Provenance(rows.own.origins(), rows.notes(), rows.own.masked)
        return provenance.added_to(model, recorded_options(rows))

    def rows_to_score(self, model: Model, runner: Runner) -> PreparedRows:
        """Return the rows as their model takes them, and bring the plan up to date with it.

        The model may be that of an earlier run, in which case this one has learnt nothing.
        """
        rows = self.rows.as_fitted(model)
        if self._learner.passes or model.n_components != self._n_components:
            self._settle(rows)
            self.plan(runner, model.n_components)
        return replace(rows, weighs=False).to_project()

    def _fitted(self, runner: Runner) -> Model:
        with suppress(SearchFailedError):
            return self._route.fit(runner, partial(self.plan, runner))
        self._has_searched = True
        self._settle(self.rows)
        self.plan(runner)
        return self._fitted(runner)

    def _replan(self, runner: Runner) -> None:
        self.rows = self._learner.rows
        self._check_solvable(self.rows)
        self._settle(self._learner.expected)
        self.plan(runner)

    def _settle(self, rows: PreparedRows) -> None:
        """Choose the route for `rows`, whose steps may be stand-ins."""
        options, count, width = rows.options, self._row_count(rows), len(rows.columns)
        self._planned = rows
        if kind := self._deferred:  # the route sums the rows before it, and later passes after
            self._planned = replace(rows, steps=rows.steps.plus(kind.stand_in(rows.design, width)))
            rows = replace(rows, steps=rows.steps.without(kind))
        self._problem = Eigenproblem(options, count, width, self._pooled or bool(self._deferred))
        may_search, passes = self._problem.may_search and not self._has_searched, 0
        if may_search and isinstance(rows.own, Stack) and isinstance(options.n_components, int):
            passes = passes_worth_searching(rows.own, options.n_components)
        self._route = Search(rows, count, passes) if passes else self._problem.route(rows, count)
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
    if options.top_variable_flavor == "seurat_v3" and not find_spec("skmisc"):
        raise missing_extra("--top-variable-flavor seurat_v3", "cells")
    # The rows are not counted yet, so `Fit` checks again once it knows whether they are wide.
    route = Eigenproblem(options, None, inputs.planned_columns).route
    _check_parts(options, route, inputs.name, pooled)
    rows, axis = None if pooled else inputs.rows, spare_axis(inputs.first.array)
    check_solvable(rows, len(inputs.columns), options, inputs.name, axis)
    check_solvable(None, inputs.planned_columns, options, "The choice of --top-variable")


def _check_parts(options: Options, route: type[Route], rows_name: str, pooled: bool) -> None:
    """Refuse a job whose route, options and steps do not meet one another's needs."""
    steps = [kind.as_part(options) for kind in step_kinds() if kind.is_wanted(options)]
    check_needs([route.as_part(rows_name), *parts_of(options, pooled), *steps])


def finished(model: Model, options: Options) -> Model:
    """Rotate a solved model and drop its moments, as far as the options ask for that."""
    model = with_varimax(model) if options.rotate == "varimax" else model
    return model if options.moments else replace(model, moments=None)


def finishing_bytes(columns: int, count: int, options: Options) -> int:
    """Return the memory that `finished` takes, besides the model."""
    return varimax_bytes(columns, count) if options.rotate == "varimax" else 0
