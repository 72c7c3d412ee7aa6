"""The main route: one pass for the moments, and an eigensolve of their n × n covariance."""

from importlib import import_module

from streampca.core.fitting import most_components
from streampca.core.gaps import Means
from streampca.core.model import Model
from streampca.core.moments import SummingMoments, moments_tile_rows
from streampca.core.solve import solve, solve_bytes
from streampca.engine import summing_pass
from streampca.engine.job import Job
from streampca.engine.plan import Step
from streampca.engine.routes.route import Fitting, Route
from streampca.engine.tiling import blas_thread_bytes


class Covariance(Route):
    name = "covariance"
    fills_gaps_itself = False

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._rows = self.columns if job.rows.rows is None else job.rows.rows
        if any(source.is_sparse for source in job.rows.sources):
            import_module("streampca.core.sparse_gram")  # now, so that the budget sees numba

    @property
    def planned_components(self) -> int:
        return most_components(self._rows, self.columns, self.job.options)

    def model_bytes(self, n_components: int) -> int:
        return super().model_bytes(n_components) + 8 * self.columns**2

    def _steps(self, n_components: int) -> list[Step]:
        job, columns = self.job, self.columns
        solving = 8 * columns**2 + solve_bytes(self._rows, columns, job.options)
        return [
            Step(name="moments", demand=summing_pass.demand(job.rows, _summation(job, None))),
            Step(name="solve", held_bytes=solving + blas_thread_bytes(columns)),
        ]

    def _fit(self, job: Job, means: Means | None, fitting: Fitting) -> tuple[Model, int]:
        moments = fitting.sum("moments", job.rows, _summation(job, means))
        job.whole.check_unchanged()
        with fitting.runner.observer.uninterruptible(self.columns):
            return solve(moments, job.options, job.rows.name, job.inputs.columns), fitting.rows_read


def _summation(job: Job, means: Means | None) -> SummingMoments:
    rows, options = job.rows, job.options
    tiles = rows.tiles(moments_tile_rows(rows.columns, options.precision, rows.is_sparse))
    fill = means if options.missing == "mean" else None
    return SummingMoments(tiles, options.precision, options.missing, fill)
