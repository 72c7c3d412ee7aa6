"""With `--missing em`, the covariance route repeats its pass and its solve until they settle.

Each iteration is one of expectation-maximisation, whose second half is an exact eigensolve. That
takes far fewer passes than the usual updates of probabilistic PCA.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from streampca.core.arrays import Array
from streampca.core.model.conditional import GapModel
from streampca.core.model.data import Model, gap_model
from streampca.core.needs import ITERATIONS
from streampca.core.reductions.moments import Moments, moments_tile_rows
from streampca.core.solve.covariance import scaling_of, solve
from streampca.core.solve.filling import FillingReduction
from streampca.engine.passes.summing import SumPass
from streampca.engine.runner import Runner
from streampca.engine.stages import Stage
from streampca.fitting.covariance import Covariance
from streampca.stored import pack, unpack


class ExpectationMaximization(Covariance):
    """This route starts from gaps filled with the means. Its moments are not kept for merging."""

    numbers_passes = False
    provides = (ITERATIONS,)

    def stages(self, n_components: int) -> list[Stage]:
        *before, solving = super().stages(n_components)
        held = {"models of the gaps": 48 * self.columns * (n_components + 2)}
        return [*before, self._filling_pass().holding(held), solving.holding(held)]

    def fit(self, runner: Runner, replan: Callable[[int], object]) -> Model:
        options, change = self.options, np.inf
        if earlier := runner.checkpoint.recall("gap model"):
            with earlier as arrays:
                filler, done = unpack(GapModel, arrays), int(arrays["done"])
        else:
            model = replace(super().fit(runner, replan), moments=None)
            if not model.gaps[model.used].any():
                return self._finished(model, 0, 0.0)
            filler, done = gap_model(model), 0
        while change > options.tolerance and done < options.max_passes:
            runner.checkpoint.remember("gap model", partial(_saved, filler, done), done)
            done += 1
            model = self._solved(runner.sum(self._filling_pass(filler, done)), runner)
            filler, last = gap_model(model), filler
            change = filler.distance_to(last)
            runner.observer.mention(f"Iteration {done}: a change of {change:.1e}")
        self.rows.whole.check_unchanged()
        return self._finished(model, done, change)

    def _solved(self, moments: Moments, runner: Runner) -> Model:
        rows = self.rows
        scaling = scaling_of(moments, self.options, rows.own.name, rows.columns, rows.steps)
        with runner.observer.uninterruptible(self.columns):
            return replace(solve(moments, scaling, self.options), moments=None)

    def _finished(self, model: Model, done: int, change: float) -> Model:
        recorded = {"tolerance": self.options.tolerance, "iterations": done, "last_change": change}
        return replace(model, options={**model.options, **recorded})

    def _filling_pass(
        self, filler: GapModel | None = None, number: int | None = None
    ) -> SumPass[Moments]:
        own, options = self.rows.own, self.options
        tiles = own.tiles(moments_tile_rows(self.columns, own.is_sparse))
        weighted = options.weights is not None
        return SumPass(
            name="filled",
            title="Iteration",
            purpose=f"repeated until it converges, up to {options.max_passes:,} times",
            rows=own,
            reduction=FillingReduction(tiles, self.planned_components, weighted, filler),
            number=number,
        )


def _saved(filler: GapModel, done: int) -> dict[str, Array]:
    return {"done": np.array(done), **pack(filler)}
