"""The passes in which a job learns how to prepare its rows, before it sums them.

A census of the stored columns comes first, then the passes of row steps, the choice of the most
variable columns, and those of column steps. Every shard learns from all the rows, so that shards
can be merged.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from streampca import wording
from streampca.bind.prepared import PreparedRows
from streampca.core.arrays import Array, Floats
from streampca.core.labels.conditions import Sieve, nothing_selected
from streampca.core.prepare import top_variable
from streampca.core.prepare.column_steps import CenterBy, Clip, FillAbsent
from streampca.core.prepare.row_steps import Log1p
from streampca.core.prepare.steps import (
    ColumnStatistics,
    ColumnStep,
    OwnPass,
    RowStep,
    own_passes,
    ranks_by_dispersion,
    survey_reasons,
)
from streampca.core.prepare.top_variable import BatchReduction, CountsSurveyReduction, Surveys
from streampca.core.reductions.census import Census, CensusReduction
from streampca.core.reductions.reduction import Means, Reduction, Result
from streampca.core.reductions.survey import Survey, SurveyReduction
from streampca.core.solve.scaling import check_enough_left
from streampca.engine.passes.summing import SumPass
from streampca.engine.runner import Runner
from streampca.errors import InputError
from streampca.findings import Finding, finding
from streampca.fitting.routes import (
    VECTOR_BYTES,
    passing_tiles,
)
from streampca.options.table import FILLING, Missing
from streampca.stored import BASELINE_PASS, BATCHES_PASS, CENSUS_PASS, SURVEY_PASS, nested_digest

_GROUP_BYTES = 26  # for each group and column: its mean in two terms, its weight and two masks
_TERM_BYTES = 40  # for each term and column: the sums, the fit and their copies


class Learner:
    """The learning passes of one job, which are planned with stand-ins and then run.

    Attributes
    ----------
    rows
        With what the census and the row steps have found so far.
    passes, expected
        The passes to plan, and rows of the size that they will give.
    """

    passes: list[SumPass[Any]]

    def __init__(
        self, rows: PreparedRows, kinds: Sequence[type[ColumnStep]], *, afresh: bool = True
    ) -> None:
        """Declare the passes for these `kinds`, and if `afresh` those for the row steps too."""
        self.rows, self._kinds = rows, kinds
        self._own = own_passes(rows.options) if afresh else []
        self._first = [_census_pass(rows)] if rows.inputs.pending else []
        self._census = _Shared(None) if self._first else None
        self._expect(rows.narrowed(np.ones(len(rows.columns), bool)) if self._first else rows)

    def run(self, runner: Runner, replan: Callable[[], object]) -> PreparedRows:
        """Run the passes, and return the rows with all their steps and chosen columns.

        What one pass finds can change the sizes of the next, so `replan` is called in between.
        """
        if self._census:
            self._take_census(runner)
            replan()
        rows, results = self.rows, list[Any]()
        with rows.explaining_errors():
            for kind, own in self._own:
                first = _own_pass(rows, kind, own)
                again = partial(_run_again, runner, first)
                step = own.learn(first.reduction, again, rows.whole.name)
                rows = replace(rows, steps=rows.steps.plus(step))
            while left := (learning := self._expect(rows, results)).passes[len(results) :]:
                if results:
                    replan()
                results.append(runner.sum(left[0]))
        return learning.rows

    def _take_census(self, runner: Runner) -> None:
        rows, (summing,) = self.rows, self._first
        with rows.explaining_errors():
            census: Census = runner.sum(summing)
        sieves, name = list(map(Sieve, rows.inputs.pending)), rows.whole.name
        labels = (census.labels(each.condition.name) for each in sieves)
        verdicts = [s.passes(e.values(), e, name) for s, e in zip(sieves, labels, strict=True)]
        if not (passing := np.all(verdicts, axis=0)).any():
            raise nothing_selected(sieves, f"the columns of {name}")
        self.rows = rows.narrowed(passing)
        kept = rows.columns.places.searchsorted(self.rows.columns.places)
        self._census = _Shared(census.only(kept))
        self._expect(self.rows)

    def _expect(self, rows: PreparedRows, results: Sequence[Any] = ()) -> "Learning":
        learning = Learning(rows, self._kinds, results, self._census)
        own = [_own_pass(rows, kind, own) for kind, own in self._own]
        self.passes = [*self._first, *own, *learning.passes]
        self.expected = learning.rows
        return learning


class _Shared(NamedTuple):
    """The census as a survey of the stored values, which is None until it has been taken."""

    survey: Survey | None


class Learning:
    """The passes that column steps of some `kinds` learn from, and the `rows` with those added.

    `results` are those of the passes that have been run. The others get stand-ins of the right
    size, so the same code serves to plan a job and to run it.
    """

    def __init__(
        self,
        rows: PreparedRows,
        kinds: Sequence[type[ColumnStep]],
        results: Sequence[Any],
        census: _Shared | None,
    ) -> None:
        self.rows, self._results, self._census = rows, results, census
        self.passes: list[SumPass[Any]] = []
        self._options = options = rows.inputs.effective_options
        self._survey: Survey | None = None  # the latest
        found = self._choose_columns(kinds) if options.top_variable else None
        if not (found or kinds) and options.missing in FILLING and self._census_serves(self.rows):
            found = self._surveyed(None)
        for kind, following in zip(kinds, [*kinds[1:], None], strict=False):
            if kind.pass_name:
                self._learn_apart(kind, kind.pass_name)
                found = None
            elif kind is CenterBy and options.baseline:
                self._add(self._baseline_centring(self.rows))
                found = None
            else:
                found = found or self._surveyed(kind)
                step = self._add(kind.learn(found, options))
                # Clipping keeps the columns' units, so the means from before it still fill gaps.
                if (kind, following) != (Clip, FillAbsent):
                    found = step.statistics_after(found)
        means = found.means if found and Clip not in kinds else None
        if self._survey and (options.missing in FILLING or FillAbsent in kinds):
            self.rows = self.rows.filling_gaps_with(self._survey, means)
        elif len(results) < len(self.passes) or (census and not census.survey):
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

    def _census_serves(self, rows: PreparedRows) -> bool:
        """Tell whether a survey of these rows would find just what the census has."""
        is_changed = rows.steps.flags() or rows.chosen is not None or rows.baseline_only
        return bool(self._census and not is_changed and self._missing != "drop")

    def _baseline_centring(self, rows: PreparedRows) -> CenterBy:
        survey = self._surveys(replace(rows, baseline_only=True), True, name=BASELINE_PASS)[1]
        return CenterBy.learn(_statistics(rows, survey, True, None), self._options)

    def _surveyed(self, kind: type[ColumnStep] | None) -> ColumnStatistics:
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
        if self._census and self._census_serves(rows) and not grouped:
            shared = self._census.survey and replace(self._census.survey, missing=self._missing)
            self._check_enough_left(shared, rows)
            return shared, shared
        logs_later = counts and self._options.log1p
        rows = replace(rows, steps=rows.steps.without(Log1p)) if logs_later else rows
        groups = len(rows.groups) if grouped else 1
        survey = SurveyReduction(passing_tiles(rows.whole), self._missing, groups or 1)
        reduction: Reduction[Any] = survey
        if counts and values and (logs_later or grouped):
            reduction = CountsSurveyReduction(survey.tiles, survey, logs_later)
        reasons = ", ".join(survey_reasons(self._options).values())
        reasons = "--recenter" if self._options.recenter else reasons
        found = self._sum(name, f"to survey the columns for {reasons}", rows, reduction)
        both = (found.counts, found.values) if isinstance(found, Surveys) else (found, found)
        self._check_enough_left(both[1], rows)
        return both

    def _learn_apart(self, kind: type[ColumnStep], pass_name: str) -> None:
        """Add a step that learns from a reduction of its own, or its stand-in."""
        rows, tiles = self.rows, passing_tiles(self.rows.whole)
        reduction = kind.reduction(tiles, rows.design, self._missing, len(rows.groups))
        learnt_from = replace(rows, baseline_only=bool(self._options.baseline))
        found = self._sum(pass_name, f"to fit {kind.spelt()}", learnt_from, reduction)
        self._check_enough_left(found, learnt_from)
        if found is None:
            self._add(kind.stand_in(rows.design, len(rows.columns)))
        else:
            step = kind.learn(found, self._options)
            self.rows = replace(rows, steps=step.earlier_steps(rows.steps, found).plus(step))

    def _check_enough_left(self, found: Any, rows: PreparedRows) -> None:
        name = rows.whole.name
        if found and rows.baseline_only and not found.count:
            raise InputError(f"{name} has gaps in every row of --baseline. Try --missing mean.")
        if found and not rows.baseline_only:
            check_enough_left(found.count, found.dropped, found.used.size, self._options, name)

    def _choose_columns(self, kinds: Sequence[type[ColumnStep]]) -> ColumnStatistics | None:
        """Choose the most variable columns, and return their statistics if that has found them."""
        ranked, options, first = self.rows, self._options, next(iter(kinds), None)
        if options.top_variable_flavor == "seurat_v3":
            self._choose(self._ranked_by_raw_counts(ranked.as_stored()))
            return None
        by_groups = CenterBy in kinds and not options.baseline  # whose own means are then taken off
        grouped, is_surveyed = (
            first is CenterBy and by_groups,
            bool(first and first.precedes_ranking),
        )
        of_counts = ranks_by_dispersion(options)
        if first and is_surveyed:  # it learns from all the columns now, and from the chosen later
            step = first.learn(self._surveyed(first), options)
            ranked = replace(ranked, steps=ranked.steps.plus(step))
        if CenterBy in kinds and options.baseline and not of_counts:
            ranked = replace(ranked, steps=ranked.steps.plus(self._baseline_centring(ranked)))
        if options.top_variable_by is not None:
            if by_groups and not of_counts:  # so that the ranks go by what it leaves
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
                ranked, by_groups, counts=of_counts, values=is_needed, name=name
            )
            chosen = _most_variable(self.rows, counts, values) if counts and values else None
            if not is_surveyed and (is_needed or not of_counts):
                self._survey, is_surveyed = values, True
        chosen = self._choose(chosen)
        return _statistics(self.rows, self._survey, grouped, chosen) if is_surveyed else None

    def _choose(self, chosen: Array | None) -> Array:
        chosen = np.arange(self.rows.inputs.planned_columns) if chosen is None else chosen
        self.rows = replace(self.rows, chosen=chosen)
        return chosen

    def _ranked_by_raw_counts(self, rows: PreparedRows) -> Array | None:
        """Rank the columns as seurat_v3 does, in a pass for their trend and one within it."""
        batches = (rows.row_info.batches if rows.row_info else ()) or ("",)
        reduction = BatchReduction(passing_tiles(rows.whole), self._missing, batches)
        raw = self._sum(BATCHES_PASS, "to survey the raw counts for seurat_v3", rows, reduction)
        self._check_enough_left(raw, rows)
        spreads = ceilings = np.broadcast_to(0.0, (len(batches), len(rows.columns)))
        if raw:
            spreads = top_variable.expected_spreads(raw.sums, rows.whole.name)
            ceilings = top_variable.count_ceilings(raw.sums, spreads)
        lowering = replace(reduction, ceilings=ceilings)
        clipped = self._sum(BATCHES_PASS, "to survey them without their outliers", rows, lowering)
        if not (raw and clipped and (wanted := self._options.top_variable)):
            return None
        return top_variable.by_standardized_variance(
            raw.sums, clipped.sums, spreads, raw.used, wanted
        )

    def _ranked_in_batches(self, rows: PreparedRows) -> Array | None:
        options, of_counts = self._options, ranks_by_dispersion(self._options)
        assert options.top_variable is not None
        batches = rows.row_info.batches if rows.row_info else ()
        rows = replace(rows, steps=rows.steps.without(Log1p)) if of_counts else rows
        reduction = BatchReduction(passing_tiles(rows.whole), self._missing, batches)
        found = self._sum(
            BATCHES_PASS, "to survey each batch for --top-variable-by", rows, reduction
        )
        self._check_enough_left(found, rows)
        if found is None:
            return None
        chosen = top_variable.in_batches(found.sums, found.used, options.top_variable, of_counts)
        return _some_chosen(chosen, rows)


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


def _census_pass(rows: PreparedRows) -> SumPass[Any]:
    whole, names = rows.as_stored().whole, {each.name: None for each in rows.inputs.pending}
    return SumPass(
        name=CENSUS_PASS,
        title="Census",
        purpose=f"an extra pass, to find {wording.some(list(names))} for --where",
        rows=whole,
        reduction=CensusReduction(passing_tiles(whole), "mean"),
        remembered=True,
    )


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
