"""A fit from prepared rows to a model: learn the steps, choose a route, and run it.

The shape of the data and the options choose the route, and the budget never does. Every shard
learns its steps and its most variable columns from all the rows, so that shards can be merged.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from streampca import wording
from streampca.bind.axis_notes import spare_axis
from streampca.bind.inputs import Inputs
from streampca.bind.prepared import PreparedRows
from streampca.core.arrays import Array, Floats
from streampca.core.model.data import Model
from streampca.core.model.loadings import varimax_bytes, with_varimax
from streampca.core.needs import check_needs, parts_of
from streampca.core.prepare import top_variable
from streampca.core.prepare.column_steps import CenterBy, Clip, FillAbsent
from streampca.core.prepare.row_steps import Log1p
from streampca.core.prepare.steps import (
    ColumnStatistics,
    ColumnStep,
    OwnPass,
    RowStep,
    deferred_kind,
    own_passes,
    ranks_by_dispersion,
    step_kinds,
    survey_reasons,
    wanted_kinds,
)
from streampca.core.prepare.top_variable import BatchReduction, CountsSurveyReduction, Surveys
from streampca.core.reductions.reduction import Means, Reduction, Result
from streampca.core.reductions.survey import Survey, SurveyReduction
from streampca.core.solve.eigen import eigensolve_bytes
from streampca.core.solve.scaling import check_enough_left, check_solvable, most_components
from streampca.engine.passes.summing import SumPass
from streampca.engine.plan import Memory, Plan, Stage
from streampca.engine.runner import Runner
from streampca.errors import InputError
from streampca.findings import Finding, finding
from streampca.fitting.provenance import Provenance, recorded_options
from streampca.fitting.routes import (
    VECTOR_BYTES,
    Covariance,
    ExpectationMaximization,
    Iterative,
    Route,
    Search,
    SearchFailedError,
    passes_worth_searching,
    passing_tiles,
)
from streampca.fitting.wide import Wide
from streampca.io.sources.stack import Stack
from streampca.options.table import FILLING, Missing, Options, Role
from streampca.sizes import SIZES
from streampca.stored import BATCHES_PASS, SURVEY_PASS, nested_digest

# Given the rows and the number of components, returns the stages that follow the fit.
Afterwards = Callable[[PreparedRows, int], Sequence[Stage]]

_GROUP_BYTES = 26  # for each group and column: its mean in two terms, its weight and two masks
_TERM_BYTES = 40  # for each term and column: the sums, the fit and their copies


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


class Learning:
    """The passes that a job's column steps learn from, and the `rows` with those steps added.

    `results` are those of the passes that have been run. The others get stand-ins of the right
    size, so the same code serves to plan a job and to run it. If `defers`, the last step is left to
    the route.
    """

    def __init__(self, rows: PreparedRows, defers: bool, results: Sequence[Any] = ()) -> None:
        self.rows, self._results = rows, results
        self.passes: list[SumPass[Any]] = []
        self._options = options = rows.inputs.effective_options
        self._survey: Survey | None = None  # the latest
        kinds = wanted_kinds(options, ColumnStep)[: -1 if defers else None]
        found = self._choose_columns(kinds) if options.top_variable else None
        for kind, following in zip(kinds, [*kinds[1:], None], strict=False):
            if kind.pass_name:
                self._learn_apart(kind, kind.pass_name)
                found = None
                continue
            found = found or self._surveyed(kind)
            step = self._add(kind.learn(found, options))
            # Clipping keeps the columns' units, so the means from before it still serve as a fill.
            found = (
                found if (kind, following) == (Clip, FillAbsent) else step.statistics_after(found)
            )
        means = found.means if found and Clip not in kinds else None
        if self._survey and (options.missing in FILLING or FillAbsent in kinds):
            self.rows = self.rows.filling_gaps_with(self._survey, means)
        elif len(results) < len(self.passes):
            self.rows = replace(self.rows, gap_fill=means)

    def _add(self, step: ColumnStep) -> ColumnStep:
        self.rows = replace(self.rows, steps=self.rows.steps.plus(step))
        return step

    def _sum(
        self, name: str, purpose: str, rows: PreparedRows, reduction: Reduction[Result]
    ) -> Result | None:
        """List a pass, and return its result if it has been run."""
        repeats = sum(each.name.startswith(name) for each in self.passes)
        summing = SumPass(
            name=f"{name}-{repeats + 1}" if repeats else name,
            title="Preparation",
            purpose=f"an extra pass, {purpose}",
            rows=rows.whole,
            reduction=reduction,
            remembered=True,
            choice=None if rows.chosen is None else nested_digest(rows.chosen),
        )
        held = sum(each.reduction.footprint.result for each in self.passes)
        self.passes.append(summing.holding({"earlier surveys": held}) if held else summing)
        return (
            self._results[len(self.passes) - 1] if self._results[len(self.passes) - 1 :] else None
        )

    @property
    def _missing(self) -> Missing:
        """Policy for NaNs, which drops no row while columns may be unchosen or absent."""
        options = self._options
        is_unsure = FillAbsent.is_wanted(options) or (
            options.missing == "drop" and options.top_variable
        )
        return "mean" if is_unsure else options.missing

    def _surveyed(self, kind: type[ColumnStep]) -> ColumnStatistics:
        """Survey the rows as they now are, for a step of this kind."""
        self._survey = self._surveys(self.rows, kind is CenterBy)[1]
        return _statistics(self.rows, self._survey, kind is CenterBy, None)

    def _surveys(
        self,
        rows: PreparedRows,
        grouped: bool,
        *,
        counts: bool = False,
        values: bool = True,
        name: str = SURVEY_PASS,
    ) -> tuple[Survey | None, Survey | None]:
        """Survey the `counts` behind the rows, their prepared `values`, or both in one pass."""
        logs_later = counts and self._options.log1p
        rows = replace(rows, steps=rows.steps.without(Log1p)) if logs_later else rows
        groups = len(rows.groups) if grouped else 1
        survey = SurveyReduction(passing_tiles(rows.whole), self._missing, groups or 1)
        reduction: Reduction[Any] = survey
        if counts and values and (logs_later or grouped):
            reduction = CountsSurveyReduction(survey.tiles, survey, logs_later)
        reasons = ", ".join(survey_reasons(self._options).values())
        found = self._sum(name, f"to survey the columns for {reasons}", rows, reduction)
        both = (found.counts, found.values) if isinstance(found, Surveys) else (found, found)
        self._check_enough_left(both[1])
        return both

    def _learn_apart(self, kind: type[ColumnStep], pass_name: str) -> None:
        """Add a step that learns from a reduction of its own, or its stand-in."""
        rows, tiles = self.rows, passing_tiles(self.rows.whole)
        reduction = kind.reduction(tiles, rows.design, self._missing, len(rows.groups))
        found = self._sum(pass_name, f"to fit {kind.spelt()}", rows, reduction)
        self._check_enough_left(found)
        if found is None:
            self._add(kind.stand_in(rows.design, len(rows.columns)))
        else:
            step = kind.learn(found, self._options)
            self.rows = replace(rows, steps=step.earlier_steps(rows.steps, found).plus(step))

    def _check_enough_left(self, found: Any) -> None:
        if found:
            name = self.rows.whole.name
            check_enough_left(found.count, found.dropped, found.used.size, self._options, name)

    def _choose_columns(self, kinds: Sequence[type[ColumnStep]]) -> ColumnStatistics | None:
        """Choose the most variable columns, and return their statistics if that has found them."""
        ranked, options, first = self.rows, self._options, next(iter(kinds), None)
        grouped, is_surveyed = first is CenterBy, bool(first and first.precedes_ranking)
        of_counts = ranks_by_dispersion(options)
        if first and is_surveyed:  # it learns from all the columns now, and from the chosen later
            step = first.learn(self._surveyed(first), options)
            ranked = replace(ranked, steps=ranked.steps.plus(step))
        if options.top_variable_by is not None:
            if CenterBy in kinds and not of_counts:  # so that the ranks go by what it leaves
                survey = self._surveys(ranked, grouped=True)[1]
                centring = CenterBy.learn(_statistics(ranked, survey, True, None), options)
                ranked = replace(ranked, steps=ranked.steps.plus(centring))
                if grouped:
                    self._survey, is_surveyed = survey, True
            chosen = self._ranked_in_batches(ranked)
        else:
            is_needed = options.missing in FILLING if first is None else not first.pass_name
            # Nightly jobs of 0.1 hold a survey of the same rows without their groups.
            name = f"{SURVEY_PASS}-groups" if is_surveyed and CenterBy in kinds else SURVEY_PASS
            counts, values = self._surveys(
                ranked, CenterBy in kinds, counts=of_counts, values=is_needed, name=name
            )
            chosen = _most_variable(self.rows, counts, values) if counts and values else None
            if not is_surveyed and (is_needed or not of_counts):
                self._survey, is_surveyed = values, True
        chosen = np.arange(self.rows.inputs.planned_columns) if chosen is None else chosen
        self.rows = replace(self.rows, chosen=chosen)
        return _statistics(self.rows, self._survey, grouped, chosen) if is_surveyed else None

    def _ranked_in_batches(self, rows: PreparedRows) -> Array | None:
        options, of_counts = self._options, ranks_by_dispersion(self._options)
        assert options.top_variable is not None
        batches = rows.row_info.batches if rows.row_info else ()
        rows = replace(rows, steps=rows.steps.without(Log1p)) if of_counts else rows
        reduction = BatchReduction(passing_tiles(rows.whole), self._missing, batches)
        found = self._sum(
            BATCHES_PASS, "to survey each batch for --top-variable-by", rows, reduction
        )
        self._check_enough_left(found)
        if found is None:
            return None
        chosen = top_variable.in_batches(found.sums, found.used, options.top_variable, of_counts)
        return _some_chosen(chosen, rows)


def learnt(
    rows: PreparedRows, defers: bool, runner: Runner, replan: Callable[[Learning], object]
) -> PreparedRows:
    """Run the learning passes, and return the rows with all their steps and chosen columns.

    What one pass finds can change the sizes of the next, so `replan` is called in between.
    """
    for kind, own in own_passes(rows.options):
        first = _own_pass(rows, kind, own)
        step = own.learn(first.reduction, partial(_run_again, runner, first), rows.whole.name)
        rows = replace(rows, steps=rows.steps.plus(step))
    results: list[Any] = []
    while (learning := Learning(rows, defers, results)).passes[len(results) :]:
        if results:
            replan(learning)
        results.append(runner.sum(learning.passes[len(results)]))
    return learning.rows


def own_learning_passes(rows: PreparedRows) -> list[SumPass[Any]]:
    """Return the passes in which row steps learn. They come before those of `Learning`."""
    return [_own_pass(rows, kind, own) for kind, own in own_passes(rows.options)]


def learnt_bytes(rows: PreparedRows) -> int:
    """Return what the findings take, which is held for the rest of the job."""
    terms = len(rows.design.terms) + 3 if rows.design else 0
    each_column = VECTOR_BYTES + _GROUP_BYTES * len(rows.groups) + _TERM_BYTES * terms
    learns = terms or survey_reasons(rows.inputs.effective_options)
    together = 0
    if terms and rows.groups:  # the terms' sums by group, twice more to fit, and the new means
        has_gaps = rows.options.missing in FILLING or rows.steps.get(FillAbsent)
        together = len(rows.groups) * 24 * terms * (len(rows.columns) if has_gaps else 1)
        each_column += 56 * len(rows.groups)
    return len(rows.columns) * each_column + together if learns else 0


def learning_notes(rows: PreparedRows) -> list[Finding]:
    """Return a finding if `--top-variable` chose another number of columns than it was given."""
    wanted, chosen = rows.options.top_variable, len(rows.columns)
    if not wanted or chosen == wanted:
        return []
    why = "several tie for the last place" if chosen > wanted else "no more can be ranked"
    return [
        finding("ranked-count", wanted=wanted, count=wording.count(chosen, "column"), reason=why)
    ]


def _own_pass(rows: PreparedRows, kind: type[RowStep], own: OwnPass) -> SumPass[Any]:
    whole = replace(rows, steps=rows.steps.up_to(kind)).whole
    return SumPass(
        name=own.name,
        title=own.title,
        purpose=f"an extra pass, {own.purpose}",
        rows=whole,
        reduction=own.reduction(passing_tiles(whole)),
        remembered=True,
    )


def _run_again(runner: Runner, first: SumPass[Any], reduction: Any, number: int | None) -> Any:
    return runner.sum(replace(first, reduction=reduction, number=number))


def _most_variable(rows: PreparedRows, counts: Survey, values: Survey) -> Array:
    wanted, usable = rows.options.top_variable, values.used
    assert wanted is not None
    if not ranks_by_dispersion(rows.options):
        return usable[top_variable.by_variance(_squares(rows, values)[usable], wanted)]
    variances = counts.squares[usable] / np.maximum(counts.present[0, usable] - 1, 1)
    return _some_chosen(
        usable[top_variable.by_dispersion(counts.shift[usable], variances, wanted)], rows
    )


def _some_chosen(chosen: Array, rows: PreparedRows) -> Array:
    if not chosen.size:
        raise InputError(
            f"No column of {rows.whole.name} has a dispersion to be chosen by, since none has "
            "both a positive mean and a variance. Check that it holds counts."
        )
    return chosen


def _squares(rows: PreparedRows, survey: Survey) -> Floats:
    """Return the columns' squares after imputation, which adds to them unless it is by means."""
    if rows.options.missing != "em":
        return survey.squares
    present = survey.present.sum(axis=0)
    return survey.squares * (survey.weight / np.where(present > 0, present, np.inf))


def _statistics(
    rows: PreparedRows, survey: Survey | None, grouped: bool, among: Array | None
) -> ColumnStatistics:
    """Return the statistics of the columns `among` those surveyed, or zeros without a survey."""
    groups, width = rows.groups if grouped else (), len(rows.columns)
    if survey is None:
        vector, table = np.zeros(width), np.broadcast_to(0.0, (len(groups), width))
        return ColumnStatistics(groups, "", table, table, Means(vector, vector), vector, 2.0, "")
    chosen = slice(None) if among is None else among
    shifts, remainders = survey.shifts[:, chosen], survey.remainders[:, chosen]
    if groups:  # in place, since the table can be large. A run that recalls it does the same.
        shifts[survey.present[:, chosen] == 0] = np.nan
    return ColumnStatistics(
        groups=groups,
        calendar=rows.row_info.calendar if rows.row_info else "",
        shifts=shifts,
        remainders=remainders,
        means=Means(shifts[0], remainders[0]),
        squares=_squares(rows, survey)[chosen],
        weight=survey.weight,
        rows_name=rows.whole.name,
        taken_off=rows.steps.taken_off(width),
    )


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
        if self._learning or model.n_components != self._n_components:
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
