"""The route for data too large on both sides: a survey, then one pass for each block product."""

from dataclasses import replace
from functools import partial

import numpy as np

from streampca.core.arrays import Array, Floats
from streampca.core.model.affine import AffineMap, map_tile_rows
from streampca.core.model.data import Model, widened
from streampca.core.reductions.gaps import Means
from streampca.core.reductions.survey import SurveyReduction
from streampca.core.solve.iterative import ProductReduction
from streampca.core.solve.scaling import Scaling, make_model
from streampca.core.solve.search import Search, block_size, has_converged, search_bytes
from streampca.engine.job import Job
from streampca.engine.passes import summing
from streampca.engine.passes.tiling import blas_thread_bytes
from streampca.engine.plan import Step
from streampca.routes.route import VECTOR_BYTES, Fitting, Route, passing_tiles


class Iterative(Route):
    name = "iterative"
    mapping_label = "Scores"

    @property
    def planned_components(self) -> int:
        assert isinstance(self.job.options.n_components, int)
        return self.job.options.n_components

    def steps(self, n_components: int) -> list[Step]:
        job, columns = self.job, self.columns
        searching, advancing = search_bytes(columns, n_components)
        held = searching + VECTOR_BYTES * columns + blas_thread_bytes(0)
        return [
            Step(
                name="survey",
                label="Survey",
                purpose="the columns' means and variances",
                demand=summing.demand(job.rows, _surveying(job)),
            ),
            Step(
                name="product",
                label="Iteration",
                purpose=f"repeated until it converges, up to {job.options.max_passes:,} times",
                demand=summing.demand(job.rows, self._multiplying(job)),
                held_bytes=held,
            ),
            Step(name="solve", held_bytes=held + advancing),
        ]

    def fit(self, fitting: Fitting) -> tuple[Model, int]:
        job = self.job
        options, checkpoint = job.options, fitting.runner.checkpoint
        survey = fitting.sum_once("survey", job.rows, _surveying(job))
        rows_read, sums = fitting.rows_read, (survey.shift, survey.remainder, survey.squares)
        scaling = Scaling.of(survey, *sums, options, job.rows.name, job.columns, job.steps)

        search = Search(scaling.used.size, self.planned_components)
        done = _resume(search, fitting)
        while len(search.block) and done < options.max_passes:
            checkpoint.remember("search", partial(_saved, search, done), done)
            done += 1
            multiplying = replace(
                self._multiplying(job), project=_projecting(job, scaling, search.block)
            )
            product = fitting.sum("product", job.rows, multiplying, number=done).values
            search.extend(product[scaling.used].T / (scaling.divisors * scaling.degrees))
            del multiplying, product  # the plan does not count them beside the next
            search.advance()
            worst = search.residuals.max()
            fitting.runner.observer.mention(f"Iteration {done}: residuals of up to {worst:.1e}")
            if has_converged(search.residuals, search.variances, options.tolerance):
                break
        job.whole.check_unchanged()
        model = make_model(scaling, *search.eigenpairs(), options, self.name)
        recorded = {"tolerance": options.tolerance, "iterations": done}
        return replace(
            model, residuals=search.residuals, options={**model.options, **recorded}
        ), rows_read

    def _multiplying(self, job: Job) -> ProductReduction:
        vectors = block_size(self.columns, self.planned_components)
        tiles = job.rows.tiles(map_tile_rows(self.columns, vectors, job.rows.is_sparse))
        return ProductReduction(tiles, vectors, job.options.missing)


def _surveying(job: Job) -> SurveyReduction:
    return SurveyReduction(passing_tiles(job.rows), job.options.missing)


def _projecting(job: Job, scaling: Scaling, block: Floats) -> AffineMap:
    """From rows to their products with each row of `block`, once centred and scaled."""
    used, width, center = scaling.used, job.rows.columns, job.options.center
    matrix = widened(block.T, used, width)
    matrix /= widened(scaling.divisors, used, width, 1.0)[:, None]
    return AffineMap(
        shift=widened(scaling.mean * center, used, width),
        matrix=matrix,
        bias=-np.einsum("nk,n->k", matrix, widened(scaling.remainder * center, used, width)),
        ignored=np.isin(np.arange(width), used, invert=True),
        missing=job.options.missing,
        means=Means(widened(scaling.mean, used, width), widened(scaling.remainder, used, width)),
    )


def _saved(search: Search, done: int) -> dict[str, Array]:
    return {"done": np.array(done), "size": np.array(search.size), **search.state()}


def _resume(search: Search, fitting: Fitting) -> int:
    """Returns how many iterations are done."""
    earlier = fitting.runner.checkpoint.recall("search")
    if earlier is None:
        search.advance()
        return 0
    with earlier as arrays:
        search.size = int(arrays["size"])
        for name, view in search.state().items():
            view[...] = arrays[name]
        return int(arrays["done"])
