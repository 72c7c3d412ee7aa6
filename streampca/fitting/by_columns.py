"""The wide route reads blocks of whole columns: directly, or by way of a scratch copy."""

import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from streampca.core.arrays import Array
from streampca.core.blocks import Tile
from streampca.core.kernels.gram import PanelMap
from streampca.core.reductions.reduction import Footprint, Reduction
from streampca.engine.passes.summing import SumPass
from streampca.engine.runner import Runner
from streampca.engine.stages import Stage
from streampca.fitting.route import passing_tiles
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
from streampca.storage.disk import remove, writing

_WIDEST_CHUNKS_READ_IN_PLACE = 16_384


@dataclass(frozen=True, eq=False)
class Copies:
    files: Array  # of `COPY`


@dataclass(frozen=True, eq=False)
class CopyReduction(Reduction[Copies]):
    """This writes each tile to a file of its own, column by column, and lists the files."""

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
    """This gives some rows transposed. They are copied first if their chunks hold whole rows."""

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
            runner.observer.warn(
                f"The scratch copy in {folder} is damaged, so it was set aside and is made again."
            )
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
