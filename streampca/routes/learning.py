"""The passes before the fit, which learn what the steps need: a median, and one survey."""

from dataclasses import replace
from typing import Any

import numpy as np

from streampca import wording
from streampca.core.arrays import Array, Floats
from streampca.core.prepare import top_variable
from streampca.core.prepare.steps import Centring, Clipping, Steps
from streampca.core.reductions.gaps import Means
from streampca.core.reductions.medians import TotalsReduction
from streampca.core.reductions.reduction import Reduction
from streampca.core.reductions.survey import CountsSurveyReduction, Survey, SurveyReduction, Surveys
from streampca.core.solve.scaling import check_enough_left, degrees_of, scale_of
from streampca.engine.job import Job
from streampca.engine.passes import summing
from streampca.engine.plan import Step
from streampca.engine.preparing import fills_with_means
from streampca.errors import InputError
from streampca.inputs.stream import Stream
from streampca.options.table import Missing, Options
from streampca.routes.route import VECTOR_BYTES, Fitting, passing_tiles
from streampca.sources.stack import Stack


def by_dispersion(options: Options) -> bool:
    """Whether `--top-variable` takes the values for counts."""
    return bool(options.normalize_total or options.log1p) and not options.normalize_l2


def surveys(options: Options) -> bool:
    """Whether a fit may need a pass over all its rows before it can sum any."""
    fills = "mean" in (options.missing, options.absent_columns)
    learns = options.top_variable or options.clip or options.normalize_total == "median"
    return bool(fills or learns or options.center_by is not None)


class Learning:
    """Shards each learn from all the rows, so that they learn the same and can be merged."""

    def __init__(self, job: Job) -> None:
        self._job, options = job, job.options
        self._groups = job.row_info.groups if job.row_info else ()
        reasons = {
            "--top-variable": options.top_variable,
            "--center-by": self._groups,
            "--clip": options.clip,
            "--absent-columns mean": fills_with_means(job),
        }
        self._reasons = [flag for flag, applies in reasons.items() if applies]
        self._counts = bool(options.top_variable) and by_dispersion(options)
        self._values = not self._counts or len(self._reasons) > 1 or options.missing == "mean"

    def __bool__(self) -> bool:
        return bool(self._reasons) or self._job.options.normalize_total == "median"

    def steps(self, numbered: bool) -> list[Step]:
        steps = []
        if self._job.options.normalize_total == "median":
            whole = _only_totalled(self._job)
            steps.append(
                Step(
                    name="totals",
                    purpose="an extra pass, to find the median total",
                    demand=summing.demand(whole, TotalsReduction(passing_tiles(whole))),
                    label=None if numbered else "Totals",
                )
            )
        if self._reasons:
            surveyed, surveying = self._surveying(self._job)
            steps.append(
                Step(
                    name="learn",
                    purpose=f"an extra pass, to survey the columns for {', '.join(self._reasons)}",
                    demand=summing.demand(surveyed.whole, surveying),
                    label=None if numbered else "Preparation",
                )
            )
        return steps

    @property
    def held_bytes(self) -> int:
        """By what has been learnt, for the rest of the job."""
        if not self._reasons:
            return 0
        return len(self._job.columns) * (VECTOR_BYTES + 26 * len(self._groups))

    def expected(self) -> Job:
        """A stand-in for the job that `learn` will give, to plan with."""
        job, options = self._job, self._job.options
        if not self._reasons:
            return job
        width, steps = job.planned_columns, job.steps
        vector, table = np.zeros(width), np.broadcast_to(0.0, (len(self._groups), width))
        if self._groups:
            steps = replace(steps, centring=Centring(self._groups, table, table))
        if options.clip:
            steps = replace(steps, clipping=Clipping(vector, vector, vector))
        means = None if options.clip else Means(vector, vector)
        chosen = np.arange(width) if options.top_variable else None
        return replace(job, steps=steps, chosen=chosen, means=means)

    def learn(self, fitting: Fitting) -> Job:
        job = self._job
        if job.options.normalize_total == "median":
            job = replace(job, steps=replace(job.steps, total=_median_total(job, fitting)))
        if not self._reasons:
            return job
        surveyed, surveying = self._surveying(job)
        found: Survey | Surveys = fitting.sum_once("learn", surveyed.whole, surveying)
        counts, values = (
            (found.counts, found.values) if isinstance(found, Surveys) else (found, found)
        )
        check_enough_left(
            values.count, values.dropped, values.used.size, job.options, job.whole.name
        )
        if job.options.top_variable:
            job = replace(job, chosen=self._most_variable(counts, values))
        return self._with_column_steps(job, values) if self._values else job

    def _surveying(self, job: Job) -> tuple[Job, Reduction[Any]]:
        """The job whose rows to survey, and how. Dispersions are of the counts, before any log."""
        logs_later = self._counts and job.steps.log1p
        surveyed = replace(job, steps=replace(job.steps, log1p=False)) if logs_later else job
        surveying = SurveyReduction(
            passing_tiles(surveyed.whole), self._missing, len(self._groups) or 1
        )
        if self._counts and self._values and (logs_later or self._groups):
            return surveyed, CountsSurveyReduction(surveying.tiles, surveying, logs_later)
        return surveyed, surveying

    @property
    def _missing(self) -> Missing:
        """Rows cannot be dropped yet for gaps in columns that may not be chosen, or are absent."""
        job, missing = self._job, self._job.options.missing
        unsure = fills_with_means(job) or (missing == "drop" and job.options.top_variable)
        return "mean" if unsure else missing

    def _most_variable(self, counts: Survey, values: Survey) -> Array:
        job, usable = self._job, values.used
        assert job.options.top_variable is not None
        if not self._counts:
            return usable[
                top_variable.by_variance(values.squares[usable], job.options.top_variable)
            ]
        variances = counts.squares[usable] / np.maximum(counts.present[0, usable] - 1, 1)
        chosen = top_variable.by_dispersion(
            counts.shift[usable], variances, job.options.top_variable
        )
        if not chosen.size:
            raise InputError(
                f"No column of {job.whole.name} has a dispersion to be chosen by, since none has "
                "both a positive mean and a variance. Check that it holds counts."
            )
        return usable[chosen]

    def _with_column_steps(self, job: Job, survey: Survey) -> Job:
        options, steps = job.options, job.steps
        chosen = slice(None) if job.chosen is None else job.chosen
        shifts, remainders = survey.shifts[:, chosen], survey.remainders[:, chosen]
        means = Means(shifts[0], remainders[0])
        if self._groups:
            assert job.row_info is not None
            # In place, since the table can be large. A later run that recalls it does the same.
            shifts[survey.present[:, chosen] == 0] = np.nan
            centring = Centring(self._groups, shifts, remainders, job.row_info.calendar)
            steps, means = (
                replace(steps, centring=centring),
                Means(*np.zeros((2, len(job.columns)))),
            )
        if options.clip:
            clipping = _clipping(survey.squares[chosen], means.shift, survey.weight, job)
            steps = replace(steps, clipping=clipping)
        if fills_with_means(job):
            steps = replace(steps, fill=means.shift)
        job = replace(job, steps=steps)
        if options.missing == "mean" or fills_with_means(job):
            job = job.filling_gaps_with(survey, means)
        return replace(job, means=None) if options.clip else job  # clipping moves them


def learning_notes(job: Job) -> list[str]:
    wanted, chosen = job.options.top_variable, len(job.columns)
    if not wanted or chosen == wanted:
        return []
    why = "several tie for the last place" if chosen > wanted else "no more can be ranked"
    return [f"--top-variable {wanted} chose {wording.count(chosen, 'column')}, because {why}."]


def _only_totalled(job: Job) -> Stack | Stream:
    return replace(job, steps=Steps(total=1.0)).whole


def _median_total(job: Job, fitting: Fitting) -> float:
    whole = _only_totalled(job)
    tallying, number = TotalsReduction(passing_tiles(whole)), None
    while True:
        histogram = fitting.sum_once("totals", whole, tallying, number=number)
        if not histogram.bins.size:
            raise InputError(
                f"{job.whole.name} holds only zeros, so it has no median total. Check it."
            )
        low, high = histogram.middle()
        if not histogram.bits_dropped:
            return (low + high) / 2
        tallying, number = replace(tallying, between=(low, high)), (number or 1) + 1


def _clipping(squares: Floats, means: Floats, weight: float, job: Job) -> Clipping:
    options = job.options
    assert options.clip is not None
    if not options.center:
        squares, means = squares + weight * means**2, np.zeros(len(means))
    scale = scale_of(squares, degrees_of(weight, options, job.whole.name), options)
    return Clipping(means - options.clip * scale, means + options.clip * scale, scale)
