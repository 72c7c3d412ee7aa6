"""A `Fit` gets from prepared rows to a model: it learns the steps, and then runs a route."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from streampca.bind.inputs import Inputs
from streampca.bind.prepared import PreparedRows
from streampca.core.model.data import Model
from streampca.core.prepare.column_steps import RegressOut
from streampca.core.prepare.step import ColumnStep, RowStep
from streampca.core.prepare.steps import may_regress_jointly, survey_reasons, wanted_kinds
from streampca.core.solve.finishing import finished, finishing_bytes
from streampca.core.solve.scaling import check_solvable
from streampca.engine.plan import Plan
from streampca.engine.runner import Runner
from streampca.engine.stages import Memory, Stage
from streampca.errors import InputError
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
from streampca.options.parsing import flag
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
        self._joint = (
            may_regress_jointly(rows.inputs.effective_options) and problem.route is Covariance
        )
        self.rows, self._own_passes = rows, own_learning_passes(rows)
        self._expect(Learning(rows, self._joint))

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
                rows = learnt(self.rows, self._joint, runner, partial(self._replan, runner))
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
        if self._joint and rows.design:  # the route sums the rows before it, and later passes after
            self._planned = replace(
                rows, steps=rows.steps.plus(RegressOut.blank(rows.design, width))
            )
            rows = replace(rows, steps=rows.steps.without(RegressOut))
        self._problem = Eigenproblem(options, count, width, self._pooled or self._joint)
        self._route = self._problem.route(rows, count)
        if (asker := _needs_covariance(options)) and self._route.name != "covariance":
            raise InputError(
                f"{rows.own.name} has far more columns than rows, so it is solved without the "
                f"covariance that {asker} works on. Drop that, or choose fewer columns."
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
    if options.solver == "iterative" and not isinstance(options.n_components, int):
        raise InputError("--solver iterative finds a given number of components. Give -k a count.")
    if options.solver == "iterative" and options.shard:
        raise InputError("--solver iterative gives no moments to merge. Drop it, or drop --shard.")
    if options.shard and not options.moments:
        raise InputError("--no-moments would leave a shard nothing to merge. Give it to merge.")
    iterates = options.solver == "iterative" or options.missing == "em"
    if not iterates and (idle := options.given(("tolerance", "max_passes"))):
        raise InputError(
            f"{flag(min(idle))} is for --solver iterative and --missing em. Give one of those too, "
            "or drop it."
        )
    if (asker := _needs_covariance(options)) and (other := _bars_covariance(options)):
        raise InputError(f"{asker} cannot go with {other}. Drop one of them.")
    if options.missing == "em":
        _check_em(options, pooled)
    _check_steps(options)
    check_solvable(None if pooled else inputs.rows, len(inputs.columns), options, inputs.name)
    check_solvable(None, inputs.planned_columns, options, "The choice of --top-variable")


def _check_em(options: Options, pooled: bool) -> None:
    if not isinstance(options.n_components, int):
        raise InputError(
            "--missing em fills gaps from a given number of components. Give -k a count."
        )
    if pooled:
        raise InputError(
            "--missing em would have to read every input many times each night. Give --missing "
            "mean or drop, or fit a model once and give it to the job as its model."
        )


def _check_steps(options: Options) -> None:
    if options.top_variable_by is not None and not options.top_variable:
        raise InputError("--top-variable-by is for --top-variable. Give that too, or drop it.")
    if options.top_variable_by is not None and options.normalize == "pearson":
        raise InputError(
            "--normalize pearson learns from all the rows at once, so it cannot rank within the "
            "batches of --top-variable-by. Drop one of them."
        )
    earlier = [kind.spelt() for kind in wanted_kinds(options, RowStep)]
    for kind in wanted_kinds(options, ColumnStep):
        if kind.for_counts and earlier:
            raise InputError(f"{kind.spelt()} needs the raw counts. Drop {' and '.join(earlier)}.")
    if options.clip and not options.standardize:
        raise InputError("--clip limits standardised values. Give --standardize too, or drop it.")
    reasons = survey_reasons(options)
    late = [reasons.pop(name) for name in ("top_variable", "absent_columns") if name in reasons]
    needing_rows = list(reasons.values())
    if options.missing == "drop" and needing_rows and late:
        raise InputError(
            f"{needing_rows[-1]} must know which rows --missing drop leaves, and with {late[0]} "
            "that is settled only afterwards. Give --missing mean or drop-columns instead."
        )


def _needs_covariance(options: Options) -> str | None:
    """Return an option that goes back to the rows with the whole float64 covariance."""
    return "--missing em" if options.missing == "em" else "--refine" if options.refine else None


def _bars_covariance(options: Options) -> str | None:
    """Return an option that cannot go with that of `_needs_covariance`."""
    others = {
        "--refine": options.refine and options.missing == "em",
        "--solver iterative": options.solver == "iterative",
        "--precision mixed": options.precision == "mixed",
        "--shard": options.shard,
    }
    return next(filter(others.get, others), None)
