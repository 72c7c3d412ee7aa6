"""The route for more columns than rows, which passes over blocks of columns around an m × m solve.

It reads whole columns: in place if the input's chunks allow, and otherwise from a scratch copy.
"""

import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from streampca.bind.prepared import PreparedRows
from streampca.core.arrays import Array, Floats, Tile, TileSize
from streampca.core.kernels.kernel import PanelMap, tile_rows
from streampca.core.model.data import Model
from streampca.core.needs import COVARIANCE
from streampca.core.reductions.reduction import Footprint, Reduction, Result, Tally
from streampca.core.solve.eigen import eigensolve_bytes
from streampca.core.solve.iterative import orthonormalise
from streampca.core.solve.scaling import Scaling, check_enough_left, make_model, most_components
from streampca.core.solve.wide import (
    IncompleteRows,
    IncompleteRowsReduction,
    Loadings,
    LoadingsReduction,
    Preparation,
    RowGram,
    RowGramReduction,
    RowSolution,
    solve_rows,
)
from streampca.engine.passes.summing import SumPass, segment_rows
from streampca.engine.passes.tiling import blas_thread_bytes
from streampca.engine.plan import BLAS_BUFFERS, Handle, Memory, Stage
from streampca.engine.runner import Runner
from streampca.errors import BadValueError
from streampca.findings import finding
from streampca.fitting.routes import VECTOR_BYTES, Route, passing_tiles, solve_memory
from streampca.io.sources.stack import Stack
from streampca.io.sources.transposed import (
    COPY,
    DENSE,
    Flipped,
    SideBySide,
    copy_source,
    is_intact,
    write_copy,
)
from streampca.options.table import SOLVING
from streampca.storage.disk import remove, writing

_WIDEST_CHUNKS_READ_IN_PLACE = 16_384


class Wide(Route):
    """The exact route for wide data, whose passes run over the input transposed."""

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
            self.options.only((*SOLVING, "missing", "normalize")),
            row_weights=None if (self._weights == 1).all() else self._weights,
            column_weights=rows.columns.weights,
            taken_off=rows.steps.taken_off(self.columns),
            scale=rows.steps.scale,
        )

    @property
    def planned_components(self) -> int:
        """Number of components, or 1 for a fraction, whose bound would seldom fit."""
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
            *([self._incomplete_rows_pass(columns)] if self.options.missing == "drop" else []),
            self._gram_pass(columns, self._preparation),
            Stage(name="solve", held=solve_memory(count, solving)),
            finding.holding(held),
            Stage(name="finish", held=Memory(held | finishing)),
        ]

    def fit(self, runner: Runner, replan: Callable[[int], object]) -> Model:
        rows, options = self.rows, self.options
        columns = self._by_columns.transposed(runner)
        try:
            preparation, dropped = self._complete_rows(columns, runner)
            solve = partial(self._solve, columns, preparation, dropped, runner)
            solution = runner.once("solution", RowSolution, solve)
            if (count := len(solution.vectors)) != self.planned_components:
                runner.checkpoint.save(spans=())  # should more memory be needed, this much is done
                replan(count)
            gathered = _LoadingsCollector(count, self.columns, runner)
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

    def _complete_rows(self, columns: Stack, runner: Runner) -> tuple[Preparation, int]:
        """Return the preparation without the rows that `--missing drop` drops, and their count."""
        if self.options.missing != "drop":
            return self._preparation, 0
        kept = np.flatnonzero(~runner.sum(self._incomplete_rows_pass(columns)).dropped)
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

    def _incomplete_rows_pass(self, columns: Stack) -> SumPass[IncompleteRows]:
        purpose = "an extra pass, to find the rows with gaps for --missing drop"
        finding = IncompleteRowsReduction(self._tiles)
        return _pass("gaps", purpose, columns, finding, remembered=True)

    def _gram_pass(self, columns: Stack, preparation: Preparation) -> SumPass[RowGram]:
        summing = RowGramReduction(self._tiles, preparation)
        return _pass("gram", "the Gram matrix of the rows", columns, summing)

    def _loadings_pass(
        self, columns: Stack, preparation: Preparation, count: int, vectors: Floats | None = None
    ) -> SumPass[Loadings]:
        longest = next(columns.segments(self._tiles.rows, segment_rows(self._tiles))).rows
        finding = LoadingsReduction(self._tiles, preparation, count, longest, vectors)
        return _pass("loadings", "the components", columns, finding, groupable=False)


def _pass(
    name: str, purpose: str, columns: Stack, reduction: Reduction[Result], **others: Any
) -> SumPass[Result]:
    return SumPass(
        name=name, purpose=purpose, rows=columns, reduction=reduction, unit="columns", **others
    )


class _LoadingsCollector:
    """Collector that puts each segment's loadings in place, where merging would copy them."""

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


@dataclass(frozen=True, eq=False)
class Copies:
    """The files of a scratch copy."""

    files: Array  # of `COPY`


@dataclass(frozen=True, eq=False)
class CopyReduction(Reduction[Copies]):
    """Reduction that writes each tile to a file, column by column, and lists the files."""

    folder: Path
    item_bytes: int

    result_type = Copies

    def reducer(self, panel_map: PanelMap) -> Callable[[Iterable[Tile]], Copies]:
        def copy(tiles: Iterable[Tile]) -> Copies:
            files = [np.empty(0, COPY)]
            for tile in tiles:
                with writing(self.folder):  # a new name each time, since a task may run twice
                    files.append(write_copy(tile.values, self.folder / secrets.token_hex(8)))
            return Copies(np.concatenate(files))

        return copy

    @staticmethod
    def merge(first: Copies, second: Copies) -> Copies:
        return Copies(np.concatenate([first.files, second.files]))

    @property
    def footprint(self) -> Footprint:
        tiles = self.tiles
        dense = tiles.rows * tiles.columns * self.item_bytes if tiles.dense else 0
        return Footprint(
            1 << 16, {"tiles": dense + 16 * ((tiles.sparse_values or 0) + tiles.columns)}
        )


class ByColumns:
    """The transpose of some rows, which are copied first if their chunks hold whole rows."""

    def __init__(self, rows: Stack) -> None:
        self._rows = rows
        self._run = max(source.column_run for source in rows.sources)
        self._copies = self._run >= min(rows.columns, _WIDEST_CHUNKS_READ_IN_PLACE + 1)
        self._dtype = np.result_type(
            *(np.float64 if s.is_sparse or rows.steps else s.dtype for s in rows.sources)
        )

    def _scratch_bytes(self) -> int:
        """Return the size of the copy. A sparse value takes 12 bytes, with its index."""
        steps, size = self._rows.steps, 0
        for piece in self._rows.pieces:
            source = piece.source
            if source.is_sparse and steps.keeps_sparse:
                size += 12 * (source.most_values(piece.rows) + steps.values_added(piece.rows))
            else:
                size += (8 if steps else source.dtype.itemsize) * piece.rows * self._rows.columns
        return size

    def stages(self) -> list[Stage]:
        """Return the pass that makes the scratch copy, if one is needed."""
        return [self._copy_pass(Path())] if self._copies else []

    def for_planning(self) -> Stack:
        """Return a stand-in for what `transposed` will give, which takes no less memory to read."""
        if not self._copies:
            return self._in_place()
        tiles, rows = passing_tiles(self._rows), self._rows.rows - self._rows.masked
        values = DENSE if tiles.sparse_values is None else tiles.sparse_values
        lengths = [min(tiles.rows, rows - start) for start in range(0, rows, tiles.rows)]
        files = np.array([("", length, values, self._dtype.str, 0) for length in lengths], COPY)
        return self._of_copies(files, Path())

    def transposed(self, runner: Runner) -> Stack:
        """Return the stack whose rows are the columns, running the copying pass if need be."""
        if not self._copies:
            return self._in_place()
        folder, checkpoint = runner.scratch_folder, runner.checkpoint
        with writing(folder):
            if not checkpoint.state.keys:
                remove(folder)
            folder.mkdir(exist_ok=True)
        files = runner.sum(self._copy_pass(folder)).files
        resumed = runner.rows_read["copy"] < self._rows.rows
        if resumed and not all(is_intact(file, folder) for file in files):
            runner.observer.note(finding("damaged.copy", folder=folder))
            checkpoint.set_aside()
            return self.transposed(runner)
        return self._of_copies(files, folder)

    def _copy_pass(self, folder: Path) -> SumPass[Copies]:
        return SumPass(
            name="copy",
            purpose="an extra pass, to copy whole rows to scratch space, where they lie by columns",
            scratch_bytes=self._scratch_bytes(),
            rows=self._rows,
            reduction=CopyReduction(passing_tiles(self._rows), folder, self._dtype.itemsize),
            remembered=True,
        )

    def _in_place(self) -> Stack:
        parts = [Flipped.of(piece) for piece in self._rows.pieces if piece.rows]
        return Stack.of([SideBySide.of(self._rows.name, parts, "F", self._run)])

    def _of_copies(self, files: Array, folder: Path) -> Stack:
        parts = [copy_source(file, folder, self._rows.columns) for file in files]
        return Stack.of([SideBySide.of(self._rows.name, parts, "C")])
