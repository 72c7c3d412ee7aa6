"""A stream is an iterable of blocks, whose rows are not counted and can be read only once."""

import copy
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from pathlib import Path
from typing import Any

from streampca import wording
from streampca.core.arrays import Array, as_matrix, zeros
from streampca.core.blocks import TileSize
from streampca.core.kernels.gram import tiles
from streampca.core.labels.columns import Columns
from streampca.core.prepare.steps import Steps
from streampca.errors import BadValueError, InputError
from streampca.formats.matrix import Matrix, Reading, Rows
from streampca.formats.objects import column_names
from streampca.options.table import PER_ROW
from streampca.sources.flat import FlatSource
from streampca.sources.memory import array_source
from streampca.sources.stack import Piece, Pieces, Segment
from streampca.sources.views.selected import selected
from streampca.storage.places import LocalPlace
from streampca.storage.scratch import Scratch

_SEGMENT_VALUES = 1 << 20  # each segment in flight holds its own copy of the rows


class Stream(Pieces):
    """A stream stands in for a `Stack` in a fit of one pass. It has no files behind it."""

    name = "The stream of blocks"
    rows = None
    is_sparse = holds_small_integers = False

    def __init__(self, blocks: Iterable[Any]) -> None:
        blocks = iter(blocks)
        try:
            first = next(blocks)
        except StopIteration:
            raise InputError(
                f"{self.name} is empty. Give one that has not been read yet."
            ) from None
        matrix = as_matrix(first, "Block 0 of the stream")
        self.columns, self._names = matrix.shape[1], column_names(first)
        self.row_bytes = self.columns * matrix.itemsize
        self._blocks = chain(iter([first]), blocks)

    def matrix(self, reading: Reading) -> Matrix:
        """Describe the stream. The matrix's `read` spills it to disk, to be read more than once."""
        for option in (*PER_ROW, "column_weights"):
            if reading.options.name_in(option) and option not in reading.inherited:
                raise InputError(f"{self.name} has no arrays to name. Give {option} the values.")

        def read(places: Array, scratch: Scratch) -> Rows:
            sources = self._spill(scratch.new_folder() / "stream")
            return Rows([selected(source, places) for source in sources])

        return Matrix(
            name=self.name,
            rows=None,
            columns=Columns(self.columns, self._names),
            layout="rows are the blocks' rows; columns are their columns",
            read=read,
        )

    def tiles(self, rows: int) -> TileSize:
        return TileSize(rows, self.columns)

    def with_steps(self, steps: Steps) -> "Stream":
        stream = copy.copy(self)
        stream.steps = steps
        return stream

    def preparing_bytes(self, rows: int) -> int:
        values = rows * self.columns
        return self.steps.working_bytes(values, values) if self.steps else 0

    def segment_rows(self, tile_rows: int) -> int:
        return tile_rows * max(_SEGMENT_VALUES // (tile_rows * self.columns), 1)

    def segments(self, tile_rows: int) -> Iterator[Segment]:
        """Yield copies of the rows, cut anew so that results do not depend on the blocks' sizes."""
        rows = self.segment_rows(tile_rows)
        first_row, filled, buffer = 0, 0, zeros((rows, self.columns))
        for block in self._checked_blocks():
            while len(block):
                taken = min(len(block), rows - filled)
                buffer[filled : filled + taken] = block[:taken]
                block, filled = block[taken:], filled + taken
                if filled == rows:
                    yield self._segment(first_row, buffer)
                    first_row, filled, buffer = first_row + rows, 0, zeros(buffer.shape)
        if filled:
            yield self._segment(first_row, buffer[:filled])

    def _spill(self, path: Path) -> list[FlatSource]:
        """Write all the blocks to one file, and return a source for each run of one dtype."""
        sources: list[FlatSource] = []
        with path.open("wb") as file:
            for dtype, blocks in groupby(self._checked_blocks(), key=lambda block: block.dtype):
                offset, rows = file.tell(), 0
                for block in blocks:
                    rows += len(block)
                    for tile in tiles(0, len(block), max(_SEGMENT_VALUES // self.columns, 1)):
                        file.write(block[tile].tobytes())
                source = FlatSource(
                    name=self.name,
                    shape=(rows, self.columns),
                    dtype=dtype,
                    row_offset=sum(earlier.shape[0] for earlier in sources),
                    place=LocalPlace.of(path),
                    offset=offset,
                )
                sources.append(source)
        return sources

    def locate(self, error: BadValueError) -> BadValueError:
        return error.moved(0, self.name)

    def _checked_blocks(self) -> Iterator[Array]:
        for index, given in enumerate(self._blocks):
            block = as_matrix(given, f"Block {index} of the stream")
            if self._names and column_names(given) not in (None, self._names):
                raise InputError(
                    f"Block {index} of the stream has other columns than the first, or has them in "
                    "another order. Make them alike, or give a list, which is matched by name."
                )
            if block.shape[1] != self.columns:
                raise InputError(
                    f"Block {index} of the stream has {wording.count(block.shape[1], 'column')}, "
                    f"but the first has {self.columns:,}. Give blocks of one width."
                )
            yield block

    def _segment(self, first_row: int, rows: Array) -> Segment:
        return Segment(first_row, (Piece(array_source(rows, self.name), 0, len(rows)),))
