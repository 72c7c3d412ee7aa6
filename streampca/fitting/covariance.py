"""The main route takes one pass for the moments, and eigendecomposes their n × n covariance."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from streampca.bind.prepared import PreparedRows
from streampca.core.model.affine import AffineMap
from streampca.core.model.data import Model
from streampca.core.prepare.steps import ColumnStep, deferred_kind
from streampca.core.reductions.gaps import Means
from streampca.core.reductions.moments import Moments, MomentsReduction, moments_tile_rows
from streampca.core.reductions.survey import Survey, SurveyReduction
from streampca.core.solve.covariance import first_basis, scaling_of, solve, solve_bytes
from streampca.core.solve.refining import Basis, Refinement, RefiningReduction
from streampca.core.solve.scaling import Scaling, most_components
from streampca.engine.passes.summing import SumPass
from streampca.engine.passes.tiling import blas_thread_bytes
from streampca.engine.runner import Runner
from streampca.engine.stages import BLAS_BUFFERS, Memory, Stage
from streampca.fitting.route import VECTOR_BYTES, Route, passing_tiles
from streampca.io.sources.stack import Stack
from streampca.options.table import FILLING
from streampca.stored import MEANS_PASS, MOMENTS_PASS


class Covariance(Route):
    """This is the exact route for tall data, and the only one whose models can be merged."""

    name = "covariance"

    def __init__(self, rows: PreparedRows, row_count: int | None) -> None:
        super().__init__(rows, row_count)
        self._most_rows = self.columns if row_count is None else row_count
        self._needs_means = self.options.missing in FILLING and rows.gap_fill is None

    @property
    def planned_components(self) -> int:
        return most_components(self._most_rows, self.columns, self.options)

    def model_bytes(self, n_components: int) -> int:
        return super().model_bytes(n_components) + 8 * self.columns**2

    def stages(self, n_components: int) -> list[Stage]:
        is_joint = _deferred(self.rows) is not None
        solving = solve_memory(
            self.columns,
            solve_bytes(self._most_rows, self.columns, self.options, is_joint),
        )
        stages = [_moments_pass(self.rows), Stage(name="solve", held=solving)]
        if self.options.refine:
            first = {"first moments and basis": 16 * self.columns**2}
            stages.append(self._refining_pass(self.columns).holding(first))
            stages.append(Stage(name="second solve", held=solving))
        if not self._needs_means:
            return stages
        means = {"column means": VECTOR_BYTES * self.columns}
        return [self._means_pass(), *(stage.holding(means) for stage in stages)]

    def fit(self, runner: Runner, replan: Callable[[int], object]) -> Model:
        rows = self.rows
        if self._needs_means:
            survey = runner.sum(self._means_pass())
            rows = rows.filling_gaps_with(survey, Means(survey.shift, survey.remainder))
        moments = runner.sum(_moments_pass(rows))
        self.rows_read = runner.rows_read[MOMENTS_PASS]
        rows.whole.check_unchanged()
        scaling = scaling_of(moments, self.options, rows.own.name, rows.columns, rows.steps)
        refinement = self._refinement(moments, scaling, runner) if self.options.refine else None
        with runner.observer.uninterruptible(self.columns):
            model = solve(moments, scaling, self.options, refinement)
        if rows.gap_fill_digest:
            model = replace(model, options={**model.options, "surveyed": rows.gap_fill_digest})
        return model

    def _refinement(self, moments: Moments, scaling: Scaling, runner: Runner) -> Refinement:
        # The checkpoint keeps the basis, since another kind of CPU might find another.
        with runner.observer.uninterruptible(self.columns):
            basis = runner.once(
                "basis", Basis, partial(first_basis, moments, scaling, self.options)
            )
        project = scaling.projection(basis.vectors, self.options)
        again = runner.sum(self._refining_pass(scaling.used.size, project))
        self.rows.whole.check_unchanged()
        return Refinement(basis, again)

    def _refining_pass(self, size: int, project: AffineMap | None = None) -> SumPass[Moments]:
        tiles = self.rows.own.tiles(moments_tile_rows(self.columns, sparse=False))
        return SumPass(
            name="refine",
            purpose="an extra pass, to sum the rows along the first solve's components",
            rows=self.rows.own,
            reduction=RefiningReduction(tiles, size, self.options.missing, project),
        )

    def _means_pass(self) -> SumPass[Survey]:
        return SumPass(
            name=MEANS_PASS,
            purpose=f"an extra pass, to find the column means for --missing {self.options.missing}",
            rows=self.rows.whole,
            reduction=SurveyReduction(passing_tiles(self.rows.whole), "mean"),
            remembered=True,
        )


def solve_memory(size: int, eigensolver_bytes: int) -> Memory:
    """Return the terms of an exact solve of a size × size Gram matrix."""
    terms = {"Gram matrix": 8 * size**2, "eigensolver": eigensolver_bytes}
    return Memory(terms | {BLAS_BUFFERS: blas_thread_bytes(size)})


def _deferred(rows: PreparedRows) -> type[ColumnStep] | None:
    """Return the class of a step that the rows still lack, to be learnt along with the moments."""
    kind = deferred_kind(rows.inputs.effective_options)
    return kind if kind and not rows.steps.get(kind) else None


def _moments_pass(rows: PreparedRows) -> SumPass[Moments]:
    own, options = rows.own, rows.options
    size = own.long_tiles if isinstance(own, Stack) else own.tiles
    tiles = size(moments_tile_rows(own.columns, own.is_sparse))
    fill = rows.gap_fill if options.missing in FILLING else None
    weighted = options.weights is not None
    plain = MomentsReduction(tiles, options.precision, options.missing, fill, weighted)
    step = _deferred(rows)
    reduction = step.with_moments(plain, rows.design) if step else plain
    return SumPass(name=MOMENTS_PASS, rows=own, reduction=reduction, remembered=options.refine)
