"""With more columns than rows, a fit passes over blocks of columns, around an m × m solve."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from streampca.bind.prepared import PreparedRows
from streampca.core.arrays import Array, Floats
from streampca.core.blocks import TileSize
from streampca.core.kernels.gram import tile_rows
from streampca.core.model.data import Model
from streampca.core.needs import COVARIANCE
from streampca.core.reductions.gaps import Tally
from streampca.core.reductions.reduction import Reduction, Result
from streampca.core.solve import wide
from streampca.core.solve.eigen import eigensolve_bytes
from streampca.core.solve.scaling import Scaling, check_enough_left, make_model, most_components
from streampca.core.solve.search import orthonormalise
from streampca.core.solve.wide import Loadings, Preparation, RowSolution, solve_rows
from streampca.engine.executors.executor import Handle
from streampca.engine.passes.summing import SumPass, segment_rows
from streampca.engine.passes.tiling import blas_thread_bytes
from streampca.engine.runner import Runner
from streampca.engine.stages import BLAS_BUFFERS, Memory, Stage
from streampca.errors import BadValueError
from streampca.fitting.by_columns import ByColumns
from streampca.fitting.covariance import solve_memory
from streampca.fitting.route import VECTOR_BYTES, Route
from streampca.io.sources.stack import Stack
from streampca.options.table import SOLVING


class Wide(Route):
    """This is the exact route for wide data. Its passes run over the input transposed."""

    name = "wide"
    precludes: ClassVar = {COVARIANCE: "has far more columns than rows, so is solved without it"}
    remedy = "Drop that option, or choose fewer columns."

    def __init__(self, rows: PreparedRows, row_count: int | None) -> None:
        super().__init__(rows, row_count)
        stack = rows.stack
        weights = np.concatenate(
            [each["weight"] for each in stack.row_info()] or [np.ones(stack.rows)]
        )
        self._kept = np.flatnonzero(weights > 0)  # the scratch copy holds only these
        self._count, self._weights = len(self._kept), weights[self._kept]
        self._tiles = TileSize(tile_rows(self._count), self._count)
        self._by_columns = ByColumns(stack)
        self._preparation = Preparation(
            self.options.only((*SOLVING, "missing")),
            row_weights=None if (self._weights == 1).all() else self._weights,
            column_weights=rows.columns.weights,
            taken_off=rows.steps.taken_off(self.columns),
            scale=rows.steps.scale,
        )

    @property
    def planned_components(self) -> int:
        """This is 1 for a fraction of the variance, whose bound would seldom fit at this width."""
        options = self.options
        return 1 if options.learns_count else most_components(self._count, self.columns, options)

    def stages(self, n_components: int) -> list[Stage]:
        count, columns = self._count, self._by_columns.for_planning()
        solving = eigensolve_bytes(count, most_components(count, self.columns, self.options))
        finding = self._loadings_pass(columns, self._preparation, n_components)
        held = {
            "components": Loadings.bytes_of(n_components, self.columns),
            BLAS_BUFFERS: blas_thread_bytes(count),
        }
        finishing = {
            "column statistics": VECTOR_BYTES * self.columns,
            "shared arrays": finding.reduction.footprint.shared,
        }
        return [
            *self._by_columns.stages(),
            *([self._gaps_pass(columns)] if self.options.missing == "drop" else []),
            self._gram_pass(columns, self._preparation),
            Stage(name="solve", held=solve_memory(count, solving)),
            finding.holding(held),
            Stage(name="finish", held=Memory(held | finishing)),
        ]

    def fit(self, runner: Runner, replan: Callable[[int], object]) -> Model:
        rows, options = self.rows, self.options
        columns = self._by_columns.transposed(runner)
        try:
            preparation, dropped = self._without_gaps(columns, runner)
            solve = partial(self._solve, columns, preparation, dropped, runner)
            solution = runner.once("solution", RowSolution, solve)
            if (count := len(solution.vectors)) != self.planned_components:
                runner.checkpoint.save(spans=())  # should more memory be needed, this much is done
                replan(count)
            gathered = _Gathered(count, self.columns, runner)
            finding = self._loadings_pass(columns, preparation, count, solution.vectors)
            runner.sum_into(finding, gathered)
        except BadValueError as error:
            row = int(self._kept[error.column])
            raise rows.own.locate(BadValueError(row, error.row, error.cause)) from None
        rows.whole.check_unchanged()
        self.rows_read = rows.stack.rows * runner.rows_read["gram"] // self.columns

        loadings = gathered.loadings
        tally = Tally(
            count=self._count - dropped,
            weight=self._weight(preparation),
            gaps=loadings.gaps,
            dropped=dropped,
            missing=options.missing,
        )
        sums = loadings.shift, loadings.remainder, loadings.squares
        scaling = Scaling.of(tally, *sums, options, rows.own.name, rows.columns, rows.steps)
        components = _compacted(loadings.components, scaling.used)
        orthonormalise(components)
        model = make_model(scaling, solution.spectrum, components, options, self.name)
        return replace(model, squared_variances=solution.squares)

    def _weight(self, preparation: Preparation) -> float:
        kept = preparation.kept_rows
        return float((self._weights if kept is None else self._weights[kept]).sum())

    def _without_gaps(self, columns: Stack, runner: Runner) -> tuple[Preparation, int]:
        """Return the preparation without the rows that `--missing drop` drops, and their count."""
        if self.options.missing != "drop":
            return self._preparation, 0
        kept = np.flatnonzero(~runner.sum(self._gaps_pass(columns)).dropped)
        dropped = self._count - len(kept)
        check_enough_left(len(kept), dropped, self.columns, self.options, self.rows.own.name)
        return replace(self._preparation, kept_rows=kept if dropped else None), dropped

    def _solve(
        self, columns: Stack, preparation: Preparation, dropped: int, runner: Runner
    ) -> RowSolution:
        summed = runner.sum(self._gram_pass(columns, preparation))
        weight = self._weight(preparation)
        with runner.observer.uninterruptible(self._count):
            return solve_rows(summed, weight, dropped, self.options, self.rows.own.name)

    def _gaps_pass(self, columns: Stack) -> SumPass[wide.RowGaps]:
        purpose = "an extra pass, to find the rows with gaps for --missing drop"
        finding = wide.RowGapsReduction(self._tiles)
        return _pass("gaps", purpose, columns, finding, remembered=True)

    def _gram_pass(self, columns: Stack, preparation: Preparation) -> SumPass[wide.RowGram]:
        summing = wide.RowGramReduction(self._tiles, preparation)
        return _pass("gram", "the Gram matrix of the rows", columns, summing)

    def _loadings_pass(
        self, columns: Stack, preparation: Preparation, count: int, vectors: Floats | None = None
    ) -> SumPass[Loadings]:
        longest = next(columns.segments(self._tiles.rows, segment_rows(self._tiles))).rows
        finding = wide.LoadingsReduction(self._tiles, preparation, count, longest, vectors)
        return _pass("loadings", "the components", columns, finding, groupable=False)


def _pass(
    name: str, purpose: str, columns: Stack, reduction: Reduction[Result], **others: Any
) -> SumPass[Result]:
    return SumPass(
        name=name, purpose=purpose, rows=columns, reduction=reduction, unit="columns", **others
    )


class _Gathered:
    """This collector puts each segment's loadings in place. Merging would keep copying them."""

    def __init__(self, n_components: int, columns: int, runner: Runner) -> None:
        self.loadings, self._runner = Loadings.blank(n_components, columns), runner
        self.rows = self.segments = 0
        if earlier := runner.checkpoint.recall("loadings"):
            with earlier as arrays:
                self.rows, self.segments = arrays["done"].tolist()
                for name, view in self._views().items():
                    view[...] = arrays[name]

    def add(self, handle: Handle, rows: int, segments: int) -> None:
        for name, part in vars(self._runner.executor.fetch(handle)).items():
            getattr(self.loadings, name)[..., self.rows : self.rows + rows] = part
        self.rows, self.segments = self.rows + rows, self.segments + segments

    def save(self) -> None:
        checkpoint, done = self._runner.checkpoint, np.array([self.rows, self.segments])
        checkpoint.remember("loadings", lambda: {"done": done, **self._views()}, self.rows)
        checkpoint.save(spans=())
        checkpoint.clear_spilled()

    def _views(self) -> dict[str, Array]:
        """Return views of what is done, each component apart so that none is large to read back."""
        arrays = dict(vars(self.loadings))
        arrays |= {f"component{n}": row for n, row in enumerate(arrays.pop("components"))}
        return {name: array[: self.rows] for name, array in arrays.items()}


def _compacted(components: Floats, used: Array) -> Floats:
    """Return `components[:, used]`, written over `components` so as to take no more memory."""
    compact = components.reshape(-1)[: len(components) * used.size].reshape(-1, used.size)
    for target, component in zip(compact, components, strict=True):
        target[...] = component[used]
    return compact
