"""The route for more columns than rows: passes over blocks of columns, around an m × m solve."""

from dataclasses import replace

import numpy as np

from streampca.core.arrays import Array, Floats
from streampca.core.blocks import TileSize
from streampca.core.kernels.gram import tile_rows
from streampca.core.model.data import Model
from streampca.core.reductions.gaps import Tally
from streampca.core.solve.eigen import eigensolve_bytes
from streampca.core.solve.scaling import Scaling, check_enough_left, make_model, most_components
from streampca.core.solve.search import orthonormalise
from streampca.core.solve.wide import (
    Loadings,
    LoadingsReduction,
    Preparation,
    RowGapsReduction,
    RowGramReduction,
    RowSolution,
    solve_rows,
)
from streampca.engine.executors.executor import Handle
from streampca.engine.job import Job
from streampca.engine.passes import summing
from streampca.engine.passes.tiling import blas_thread_bytes
from streampca.engine.plan import Step
from streampca.engine.runner import Runner
from streampca.errors import BadValueError
from streampca.options.table import SOLVING
from streampca.routes.by_columns import ByColumns
from streampca.routes.route import VECTOR_BYTES, Fitting, Route
from streampca.sources.stack import Stack

_COLUMNS = "columns"


class Wide(Route):
    name = "wide"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        weights = np.concatenate(
            [row_info["weight"] for row_info in job.stack.row_info()] or [np.ones(job.stack.rows)]
        )
        self._kept = np.flatnonzero(weights > 0)  # the scratch copy holds only these
        self._rows, self._weights = len(self._kept), weights[self._kept]
        self._tiles = TileSize(tile_rows(self._rows), self._rows)
        self._preparation = Preparation(
            job.options.only((*SOLVING, "missing")),
            row_weights=None if (self._weights == 1).all() else self._weights,
            column_weights=job.columns.weights,
            scale=job.steps.clipping.scale if job.steps.clipping else None,
        )
        self._columns_read = 0
        self.scratch_bytes = ByColumns(job.stack).scratch_bytes

    @property
    def planned_components(self) -> int:
        """Of a fraction the least: at this width, its bound would seldom fit."""
        options = self.job.options
        return 1 if options.learns_count else most_components(self._rows, self.columns, options)

    def steps(self, n_components: int) -> list[Step]:
        rows, options, by_columns = self._rows, self.job.options, ByColumns(self.job.stack)
        columns, steps = by_columns.for_planning(), by_columns.steps()
        if options.missing == "drop":
            demand = summing.demand(columns, RowGapsReduction(self._tiles))
            purpose = "an extra pass, to find the rows with gaps for --missing drop"
            steps.append(Step(name="gaps", purpose=purpose, demand=demand))
        solving = eigensolve_bytes(rows, most_components(rows, self.columns, options))
        held = Loadings.bytes_of(n_components, self.columns) + blas_thread_bytes(rows)
        finding = self._finding_loadings(columns, self._preparation, n_components)
        return [
            *steps,
            Step(
                name="gram",
                purpose="the Gram matrix of the rows",
                demand=summing.demand(columns, RowGramReduction(self._tiles, self._preparation)),
            ),
            Step(name="solve", held_bytes=8 * rows**2 + solving + blas_thread_bytes(rows)),
            Step(
                name="loadings",
                purpose="the components",
                demand=replace(summing.demand(columns, finding), groupable=False),
                held_bytes=held,
            ),
            Step(
                name="finish", held_bytes=held + VECTOR_BYTES * self.columns + finding.shared_bytes
            ),
        ]

    def fit(self, fitting: Fitting) -> tuple[Model, int]:
        job = self.job
        columns = ByColumns(job.stack).transposed(fitting)
        try:
            preparation, dropped = self._without_gaps(columns, fitting)
            solution = fitting.once(
                "solution", RowSolution, lambda: self._solve(columns, preparation, dropped, fitting)
            )
            loadings = self._loadings(columns, preparation, solution, fitting)
        except BadValueError as error:
            row = int(self._kept[error.column])
            raise job.rows.locate(BadValueError(row, error.row, error.cause)) from None
        job.whole.check_unchanged()

        options, rows = job.options, self._rows - dropped
        tally = Tally(
            count=rows,
            weight=self._weight(preparation),
            gaps=loadings.gaps,
            dropped=dropped,
            missing=options.missing,
        )
        sums = loadings.shift, loadings.remainder, loadings.squares
        scaling = Scaling.of(tally, *sums, options, job.rows.name, job.columns, job.steps)
        components = _compacted(loadings.components, scaling.used)
        orthonormalise(components)
        model = make_model(scaling, solution.spectrum, components, options, self.name)
        model = replace(model, squared_variances=solution.squares)
        return model, job.stack.rows * self._columns_read // self.columns

    def _weight(self, preparation: Preparation) -> float:
        kept = preparation.kept_rows
        return float((self._weights if kept is None else self._weights[kept]).sum())

    def _without_gaps(self, columns: Stack, fitting: Fitting) -> tuple[Preparation, int]:
        """Also returns how many rows that drops."""
        options = self.job.options
        if options.missing != "drop":
            return self._preparation, 0
        found = fitting.sum_once("gaps", columns, RowGapsReduction(self._tiles), _COLUMNS)
        kept = np.flatnonzero(~found.dropped)
        dropped = self._rows - len(kept)
        check_enough_left(len(kept), dropped, self.columns, options, self.job.rows.name)
        return replace(self._preparation, kept_rows=kept if dropped else None), dropped

    def _solve(
        self, columns: Stack, preparation: Preparation, dropped: int, fitting: Fitting
    ) -> RowSolution:
        summed = fitting.sum(
            "gram", columns, RowGramReduction(self._tiles, preparation), unit=_COLUMNS
        )
        self._columns_read = fitting.rows_read
        with fitting.runner.observer.uninterruptible(self._rows):
            return solve_rows(
                summed, self._weight(preparation), dropped, self.job.options, self.job.rows.name
            )

    def _loadings(
        self, columns: Stack, preparation: Preparation, solution: RowSolution, fitting: Fitting
    ) -> Loadings:
        runner, count = fitting.runner, len(solution.vectors)
        if count != fitting.plan.n_components:
            runner.checkpoint.save(spans=())  # should more memory be needed, this much is done
            fitting.plan = fitting.replan(count)
        stage, gathered = fitting.plan.passes["loadings"], _Gathered(count, self.columns, runner)
        finding = replace(
            self._finding_loadings(columns, preparation, count), vectors=solution.vectors
        )
        summing.run(columns, finding, gathered, stage.schedule, runner, stage.label, _COLUMNS)
        return gathered.loadings

    def _finding_loadings(
        self, columns: Stack, preparation: Preparation, n_components: int
    ) -> LoadingsReduction:
        segments = columns.segments(self._tiles.rows, summing.segment_rows(self._tiles))
        return LoadingsReduction(self._tiles, preparation, n_components, next(segments).rows)


class _Gathered:
    """Puts each segment's loadings in their place. Merging them would copy them again and again."""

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
        checkpoint.clear_shelf()

    def _views(self) -> dict[str, Array]:
        """Of what is done, with each component apart so that none takes much to read back."""
        arrays = dict(vars(self.loadings))
        arrays |= {f"component{n}": row for n, row in enumerate(arrays.pop("components"))}
        return {name: array[: self.rows] for name, array in arrays.items()}


def _compacted(components: Floats, used: Array) -> Floats:
    """`components[:, used]`, in their own memory."""
    compact = components.reshape(-1)[: len(components) * used.size].reshape(-1, used.size)
    for target, component in zip(compact, components, strict=True):
        target[...] = component[used]
    return compact
