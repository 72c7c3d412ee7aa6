"""The main route: one pass for the moments, and an eigensolve of their n × n covariance."""

from dataclasses import replace
from importlib import import_module

from streampca.core.fitting import most_components
from streampca.core.gaps import Means
from streampca.core.model import Model
from streampca.core.moments import SummingMoments, moments_tile_rows
from streampca.core.solve import solve, solve_bytes
from streampca.core.survey import Surveying
from streampca.engine import summing_pass
from streampca.engine.job import Job
from streampca.engine.plan import Step
from streampca.engine.routes.route import VECTOR_BYTES, Fitting, Route, passing_tiles
from streampca.engine.tiling import blas_thread_bytes


class Covariance(Route):
    name = "covariance"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._rows = self.columns if job.rows_fitted is None else job.rows_fitted
        if any(source.is_sparse for source in job.rows.sources) and not job.steps.centring:
            import_module("streampca.core.sparse_gram")  # now, so that the budget sees numba

    @property
    def planned_components(self) -> int:
        return most_components(self._rows, self.columns, self.job.options)

    def model_bytes(self, n_components: int) -> int:
        return super().model_bytes(n_components) + 8 * self.columns**2

    def steps(self, n_components: int) -> list[Step]:
        job, columns, steps = self.job, self.columns, []
        if self._needs_means:
            purpose = "an extra pass, to find the column means for --missing mean"
            demand = summing_pass.demand(job.whole, self._surveying)
            steps.append(Step(name="means", purpose=purpose, demand=demand))
        held = VECTOR_BYTES * columns * self._needs_means
        solving = 8 * columns**2 + solve_bytes(self._rows, columns, job.options)
        return [
            *steps,
            Step(
                name="moments",
                demand=summing_pass.demand(job.rows, _summation(job)),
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
    def _surveying(self) -> Surveying:
        return Surveying(passing_tiles(self.job.whole), "mean")


def _summation(job: Job) -> SummingMoments:
    rows, options = job.rows, job.options
    in_float32 = options.precision == "mixed" or rows.holds_small_integers
    tiles = rows.tiles(moments_tile_rows(rows.columns, in_float32, rows.is_sparse))
    fill = job.means if options.missing == "mean" else None
    return SummingMoments(
        tiles, options.precision, options.missing, fill, options.weights is not None
    )
