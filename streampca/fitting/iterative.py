"""Data that is too large on both sides takes a survey, and then a pass for each block product."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np

from streampca.core.arrays import Array
from streampca.core.model.affine import AffineMap, map_tile_rows
from streampca.core.model.data import Model
from streampca.core.needs import COUNT, COVARIANCE, ITERATIONS, MOMENTS
from streampca.core.reductions.survey import Survey, SurveyReduction
from streampca.core.solve.iterative import Product, ProductReduction
from streampca.core.solve.scaling import Scaling, make_model
from streampca.core.solve.search import Search, block_size, has_converged, search_bytes
from streampca.engine.checkpoint import Checkpoint
from streampca.engine.passes.summing import SumPass
from streampca.engine.passes.tiling import blas_thread_bytes
from streampca.engine.runner import Runner
from streampca.engine.stages import BLAS_BUFFERS, Memory, Stage
from streampca.fitting.route import VECTOR_BYTES, Route, passing_tiles


class Iterative(Route):
    """This route finds a few components of data whose exact matrix would be too large."""

    name, numbers_passes = "iterative", False
    flag = "--solver iterative"
    needs, provides = (COUNT,), (ITERATIONS,)
    precludes: ClassVar = {COVARIANCE: "never forms it", MOMENTS: "gives no moments to merge"}

    @property
    def planned_components(self) -> int:
        assert isinstance(self.options.n_components, int)
        return self.options.n_components

    def stages(self, n_components: int) -> list[Stage]:
        searching, advancing = search_bytes(self.columns, n_components)
        held = {
            "search basis": searching,
            "column statistics": VECTOR_BYTES * self.columns,
            BLAS_BUFFERS: blas_thread_bytes(0),
        }
        solving = Stage(name="solve", held=Memory({"eigensolver": advancing}))
        return [self._survey_pass(), self._product_pass().holding(held), solving.holding(held)]

    def fit(self, runner: Runner, replan: Callable[[int], object]) -> Model:
        rows, options, checkpoint = self.rows, self.options, runner.checkpoint
        survey = runner.sum(self._survey_pass())
        self.rows_read = runner.rows_read["survey"]
        sums = survey.shift, survey.remainder, survey.squares
        scaling = Scaling.of(survey, *sums, options, rows.own.name, rows.columns, rows.steps)

        search = Search(scaling.used.size, self.planned_components)
        done = _resume(search, checkpoint)
        while len(search.block) and done < options.max_passes:
            checkpoint.remember("search", partial(_saved, search, done), done)
            done += 1
            multiplying = self._product_pass(scaling.projection(search.block, options), done)
            product = runner.sum(multiplying).values
            search.extend(product[scaling.used].T / (scaling.divisors * scaling.degrees))
            del multiplying, product  # the plan does not count them beside the next
            search.advance()
            worst = search.residuals.max()
            runner.observer.mention(f"Iteration {done}: residuals of up to {worst:.1e}")
            if has_converged(search.residuals, search.variances, options.tolerance):
                break
        rows.whole.check_unchanged()
        model = make_model(scaling, *search.eigenpairs(), options, self.name)
        recorded = {"tolerance": options.tolerance, "iterations": done}
        return replace(model, residuals=search.residuals, options={**model.options, **recorded})

    def _survey_pass(self) -> SumPass[Survey]:
        return SumPass(
            name="survey",
            title="Survey",
            purpose="the columns' means and variances",
            rows=self.rows.own,
            reduction=SurveyReduction(passing_tiles(self.rows.own), self.options.missing),
            remembered=True,
        )

    def _product_pass(
        self, project: AffineMap | None = None, number: int | None = None
    ) -> SumPass[Product]:
        own, vectors = self.rows.own, block_size(self.columns, self.planned_components)
        tiles = own.tiles(map_tile_rows(self.columns, vectors, own.is_sparse))
        return SumPass(
            name="product",
            title="Iteration",
            purpose=f"repeated until it converges, up to {self.options.max_passes:,} times",
            rows=own,
            reduction=ProductReduction(tiles, vectors, self.options.missing, project),
            number=number,
        )


def _saved(search: Search, done: int) -> dict[str, Array]:
    return {"done": np.array(done), "size": np.array(search.size), **search.state()}


def _resume(search: Search, checkpoint: Checkpoint) -> int:
    """Start the search, or take it up from the checkpoint, and return the iterations done."""
    earlier = checkpoint.recall("search")
    if earlier is None:
        search.advance()
        return 0
    with earlier as arrays:
        search.size = int(arrays["size"])
        for name, view in search.state().items():
            view[...] = arrays[name]
        return int(arrays["done"])
