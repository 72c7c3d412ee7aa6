"""A `Fit` gets from prepared rows to a model: it learns the steps, and then runs a route."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from streampca.core.model.data import Model
from streampca.core.prepare.steps import survey_reasons
from streampca.core.solve.scaling import check_solvable
from streampca.engine.plan import Plan
from streampca.engine.runner import Runner
from streampca.engine.stages import Stage
from streampca.errors import InputError
from streampca.inputs.describing import Inputs
from streampca.inputs.prepared import PreparedRows
from streampca.options.parsing import flag
from streampca.options.table import Options
from streampca.routes.choosing import Eigenproblem
from streampca.routes.counters import counter_notes
from streampca.routes.learning import (
    expected,
    learning_notes,
    learning_passes,
    learnt,
    learnt_bytes,
)
from streampca.routes.provenance import Provenance, recorded_options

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
        self._learning = learning_passes(rows)
        self._settle(rows, expected(rows))

    def plan(self, runner: Runner, n_components: int = 0) -> Plan:
        """Plan the whole job, with the stages that follow the fit, or refuse it.

        `n_components` is given when planning again, once the solve has settled on a count.
        """
        route, rows = self._route, self._route.rows
        count = self._n_components = n_components or route.planned_components
        model = {"model": route.model_bytes(count)}
        stages = [*route.stages(count), *(each.holding(model) for each in self._then(rows, count))]
        stages = [stage.holding({"survey": self._learnt_bytes}) for stage in stages]
        numbered, blame = route.numbers_passes, self._problem.blame
        plan = runner.plan([*self._learning, *stages], rows, numbered=numbered, blame=blame)
        model_bytes = route.model_bytes(count) + rows.steps.nbytes
        return replace(plan, route=route.name, n_components=count, model_bytes=model_bytes)

    def run(self, runner: Runner, provenance: Provenance | None = None) -> Model:
        """Run the passes and the solve. `provenance` stands in for that of the rows if pooled."""
        if self._learning:
            with self.rows.explaining_errors():
                rows = learnt(self.rows, runner)
            self._check_solvable(rows)
            self._settle(rows, rows)
            self.plan(runner)
        with self.rows.explaining_errors():
            model = self._route.fit(runner, partial(self.plan, runner))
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
            self._settle(rows, rows)
            self.plan(runner, model.n_components)
        return replace(rows, weighs=False)

    def _settle(self, rows: PreparedRows, planned: PreparedRows) -> None:
        """Go on with `rows`, and choose the route for `planned`, which may be a stand-in."""
        self.rows, count = rows, self._row_count(planned)
        self._problem = Eigenproblem(rows.options, count, len(planned.columns), self._pooled)
        self._route = self._problem.route(planned, count)
        if rows.options.refine and self._route.name != "covariance":
            raise InputError(
                f"{rows.own.name} has far more columns than rows, so it is solved without the "
                "covariance that --refine works on. Drop that, or choose fewer columns."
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
    if options.solver != "iterative" and (idle := options.given(("tolerance", "max_passes"))):
        raise InputError(f"{flag(min(idle))} is for --solver iterative. Give that too, or drop it.")
    if options.refine and (other := _bars_refining(options)):
        raise InputError(f"--refine cannot go with {other}. Drop one of them.")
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
    check_solvable(None if pooled else inputs.rows, len(inputs.columns), options, inputs.name)
    check_solvable(None, inputs.planned_columns, options, "The choice of --top-variable")


def _bars_refining(options: Options) -> str | None:
    """Return an option that leaves `--refine` no whole float64 covariance to start from."""
    others = {
        "--solver iterative": options.solver == "iterative",
        "--precision mixed": options.precision == "mixed",
        "--shard": options.shard,
    }
    return next(filter(others.get, others), None)
