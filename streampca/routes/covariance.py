"""The main route: one pass for the moments, and an eigensolve of their n × n covariance."""

from dataclasses import replace
from importlib import import_module

from streampca.core.model.data import Model
from streampca.core.reductions.gaps import Means
from streampca.core.reductions.moments import MomentsReduction, moments_tile_rows
from streampca.core.reductions.survey import SurveyReduction
from streampca.core.solve.covariance import solve, solve_bytes
from streampca.core.solve.scaling import most_components
from streampca.engine.job import Job
from streampca.engine.passes import summing
from streampca.engine.passes.tiling import blas_thread_bytes
from streampca.engine.plan import Step
from streampca.routes.route import VECTOR_BYTES, Fitting, Route, passing_tiles


class Covariance(Route):
    name = "covariance"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._rows = self.columns if job.rows_fitted is None else job.rows_fitted
        if any(source.is_sparse for source in job.rows.sources) and not job.steps.centring:
            import_module(
                "streampca.core.kernels.sparse_gram"
            )  # now, so that the budget sees numba

    @property
    def planned_components(self) -> int:
        return most_components(self._rows, self.columns, self.job.options)

    def model_bytes(self, n_components: int) -> int:
        return super().model_bytes(n_components) + 8 * self.columns**2

    def steps(self, n_components: int) -> list[Step]:
        job, columns, steps = self.job, self.columns, []
        if self._needs_means:
            purpose = "an extra pass, to find the column means for --missing mean"
            demand = summing.demand(job.whole, self._surveying)
            steps.append(Step(name="means", purpose=purpose, demand=demand))
        held = VECTOR_BYTES * columns * self._needs_means
        solving = 8 * columns**2 + solve_bytes(self._rows, columns, job.options)
        return [
            *steps,
            Step(
                name="moments",
                demand=summing.demand(job.rows, _summation(job)),
                held_bytes=held,
            ),
            Step(name="solve", held_bytes=held + solving + blas_thread_bytes(columns)),
        ]

    def fit(self, fitting: Fitting) -> tuple[Model, int]:
        job = self.job
        if self._needs_means:
            survey = fitting.sum_once("means", job.whole, self._surveying)
            job = job.filling_gaps_with(survey, Means(survey.shift, survey.remainder))
        moments = fitting.sum("moments", job.rows, _summation(job))
        job.whole.check_unchanged()
        with fitting.runner.observer.uninterruptible(self.columns):
            model = solve(moments, job.options, job.rows.name, job.columns, job.steps)
        if job.surveyed:
            model = replace(model, options={**model.options, "surveyed": job.surveyed})
        return model, fitting.rows_read

    @property
    def _needs_means(self) -> bool:
        return self.job.options.missing == "mean" and self.job.means is None

    @property
    def _surveying(self) -> SurveyReduction:
        return SurveyReduction(passing_tiles(self.job.whole), "mean")


def _summation(job: Job) -> MomentsReduction:
    rows, options = job.rows, job.options
    in_float32 = options.precision == "mixed" or rows.holds_small_integers
    tiles = rows.tiles(moments_tile_rows(rows.columns, in_float32, rows.is_sparse))
    fill = job.means if options.missing == "mean" else None
    return MomentsReduction(
        tiles, options.precision, options.missing, fill, options.weights is not None
    )
