"""Before the route's own passes, a fit learns its steps: in passes of their own, and one survey.

Every shard learns from all the rows, so that shards learn the same and can be merged.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from streampca import wording
from streampca.core.arrays import Array
from streampca.core.prepare import top_variable
from streampca.core.prepare.column_steps import Clip, FillAbsent
from streampca.core.prepare.row_steps import Log1p
from streampca.core.prepare.step import ColumnStatistics, ColumnStep, OwnPass, RowStep
from streampca.core.prepare.steps import (
    Steps,
    own_passes,
    ranks_by_dispersion,
    survey_reasons,
    wanted_kinds,
)
from streampca.core.prepare.top_variable import CountsSurveyReduction, Surveys
from streampca.core.reductions.gaps import Means
from streampca.core.reductions.reduction import Reduction
from streampca.core.reductions.survey import Survey, SurveyReduction
from streampca.core.solve.scaling import check_enough_left
from streampca.engine.passes.summing import SumPass
from streampca.engine.runner import Runner
from streampca.errors import InputError
from streampca.inputs.prepared import PreparedRows
from streampca.options.parsing import flag
from streampca.routes.route import VECTOR_BYTES, passing_tiles
from streampca.stored import SURVEY_PASS

_GROUP_BYTES = 26  # for each group and column: its mean in two terms, its weight and two masks


def learning_passes(rows: PreparedRows) -> list[SumPass[Any]]:
    """Return the passes that `learnt` will run, which may be none."""
    passes = [_own_pass(rows, kind, own) for kind, own in own_passes(rows.options)]
    return [*passes, _survey_pass(rows)] if _reasons(rows) else passes


def learnt_bytes(rows: PreparedRows) -> int:
    """Return what the survey's findings take, which is held for the rest of the job."""
    each_column = VECTOR_BYTES + _GROUP_BYTES * len(rows.groups)
    return len(rows.columns) * each_column if _reasons(rows) else 0


def expected(rows: PreparedRows) -> PreparedRows:
    """Return a stand-in for what `learnt` will give, of the right sizes to plan with."""
    if not _reasons(rows):
        return rows
    width = rows.inputs.planned_columns
    vector, table = np.zeros(width), np.broadcast_to(0.0, (len(rows.groups), width))
    means = Means(vector, vector)
    blank = ColumnStatistics(rows.groups, "", table, table, means, vector, 2.0, "")
    steps, gap_fill = _column_steps(rows, blank)
    chosen = np.arange(width) if rows.options.top_variable else None
    return replace(rows, steps=steps, chosen=chosen, gap_fill=gap_fill)


def learnt(rows: PreparedRows, runner: Runner) -> PreparedRows:
    """Run the learning passes, and return the rows with all their steps and chosen columns."""
    for kind, own in own_passes(rows.options):
        first = _own_pass(rows, kind, own)
        step = own.learn(first.reduction, partial(_run_again, runner, first), rows.whole.name)
        rows = replace(rows, steps=rows.steps.plus(step))
    if not _reasons(rows):
        return rows
    options, found = rows.options, runner.sum(_survey_pass(rows))
    counts, values = (found.counts, found.values) if isinstance(found, Surveys) else (found, found)
    check_enough_left(values.count, values.dropped, values.used.size, options, rows.whole.name)
    if options.top_variable:
        rows = replace(rows, chosen=_most_variable(rows, counts, values))
    if not _surveys_values(rows):
        return rows
    steps, gap_fill = _column_steps(rows, _statistics(rows, values))
    if options.missing == "mean" or steps.get(FillAbsent):
        rows = rows.filling_gaps_with(values, gap_fill)
    return replace(rows, steps=steps)


def learning_notes(rows: PreparedRows) -> list[str]:
    """Return a warning if `--top-variable` chose another number of columns than it was given."""
    wanted, chosen = rows.options.top_variable, len(rows.columns)
    if not wanted or chosen == wanted:
        return []
    why = "several tie for the last place" if chosen > wanted else "no more can be ranked"
    return [f"--top-variable {wanted} chose {wording.count(chosen, 'column')}, because {why}."]


def _reasons(rows: PreparedRows) -> list[str]:
    return list(survey_reasons(rows.inputs.effective_options).values())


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


def _surveys_values(rows: PreparedRows) -> bool:
    """Tell whether the prepared values need a survey, or only the counts behind them."""
    options = rows.options
    return not ranks_by_dispersion(options) or len(_reasons(rows)) > 1 or options.missing == "mean"


def _survey_pass(rows: PreparedRows) -> SumPass[Any]:
    options, of_counts = rows.options, ranks_by_dispersion(rows.options)
    logs_later = of_counts and options.log1p  # dispersions are those of the counts
    whole = replace(rows, steps=rows.steps.without(Log1p)).whole if logs_later else rows.whole
    # Rows cannot be dropped yet for gaps in columns that may not be chosen, or are absent.
    unsure = rows.steps.get(FillAbsent) or (options.missing == "drop" and options.top_variable)
    missing = "mean" if unsure else options.missing
    survey = SurveyReduction(passing_tiles(whole), missing, len(rows.groups) or 1)
    of_both = of_counts and _surveys_values(rows) and (logs_later or rows.groups)
    reduction: Reduction[Any] = (
        CountsSurveyReduction(survey.tiles, survey, logs_later) if of_both else survey
    )
    return SumPass(
        name=SURVEY_PASS,
        title="Preparation",
        purpose=f"an extra pass, to survey the columns for {', '.join(_reasons(rows))}",
        rows=whole,
        reduction=reduction,
        remembered=True,
    )


def _most_variable(rows: PreparedRows, counts: Survey, values: Survey) -> Array:
    wanted, usable = rows.options.top_variable, values.used
    assert wanted is not None
    if not ranks_by_dispersion(rows.options):
        return usable[top_variable.by_variance(values.squares[usable], wanted)]
    variances = counts.squares[usable] / np.maximum(counts.present[0, usable] - 1, 1)
    chosen = top_variable.by_dispersion(counts.shift[usable], variances, wanted)
    if not chosen.size:
        raise InputError(
            f"No column of {rows.whole.name} has a dispersion to be chosen by, since none has "
            "both a positive mean and a variance. Check that it holds counts."
        )
    return usable[chosen]


def _statistics(rows: PreparedRows, survey: Survey) -> ColumnStatistics:
    chosen = slice(None) if rows.chosen is None else rows.chosen
    shifts, remainders = survey.shifts[:, chosen], survey.remainders[:, chosen]
    if rows.groups:  # in place, since the table can be large. A run that recalls it does the same.
        shifts[survey.present[:, chosen] == 0] = np.nan
    return ColumnStatistics(
        groups=rows.groups,
        calendar=rows.row_info.calendar if rows.row_info else "",
        shifts=shifts,
        remainders=remainders,
        means=Means(shifts[0], remainders[0]),
        squares=survey.squares[chosen],
        weight=survey.weight,
        rows_name=rows.whole.name,
    )


def _column_steps(rows: PreparedRows, found: ColumnStatistics) -> tuple[Steps, Means | None]:
    """Return the steps with those of the columns added, and the means they leave if known."""
    steps, options = rows.steps, rows.inputs.effective_options
    outdated_by: type[ColumnStep] | None = None
    for kind in wanted_kinds(options, ColumnStep):
        # Clipping keeps the columns' units, so the means from before it still serve as a fill.
        if outdated_by and (outdated_by, kind) != (Clip, FillAbsent):
            raise InputError(
                f"{flag(kind.option)} needs statistics of the columns, which are not known after "
                f"{flag(outdated_by.option)}. Leave out one of them."
            )
        steps = steps.plus(step := kind.learn(found, options))
        if after := step.statistics_after(found):
            found = after
        else:
            outdated_by = kind
    return steps, None if outdated_by else found.means
