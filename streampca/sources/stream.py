"""An iterable of blocks: rows of unknown number, which can be read only once."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from pathlib import Path
from typing import Any

from streampca import wording
from streampca.core.arrays import Array, as_matrix, zeros
from streampca.core.gram import tiles
from streampca.errors import BadValueError, InputError
from streampca.sources.flat import FlatSource
from streampca.sources.memory import array_source
from streampca.sources.places import LocalPlace, Watched
from streampca.sources.source import Source
from streampca.sources.stack import Piece, Segment, Stack

_SEGMENT_VALUES = 1 << 20  # each segment in flight holds its own copy of the rows


class Stream:
    """Stands in for a `Stack`, with no files behind it."""

    name = "The stream of blocks"
    rows = None
    sources: tuple[Source, ...] = ()

    def __init__(self, blocks: Iterable[Any]) -> None:
        matrices = (
            as_matrix(block, f"Block {index} of the stream") for index, block in enumerate(blocks)
        )
        first = next(matrices, None)
        if first is None:
            raise InputError(f"{self.name} is empty. Give one that has not been read yet.")
        self.columns = first.shape[1]
        self.row_bytes = self.columns * first.itemsize
        self._blocks: Iterator[Array] = chain(iter([first]), matrices)

    def segment_rows(self, tile_rows: int) -> int:
        return tile_rows * max(_SEGMENT_VALUES // (tile_rows * self.columns), 1)

    def segments(self, tile_rows: int) -> Iterator[Segment]:
        """Copies of the rows, cut anew so that the result does not depend on the blocks' sizes."""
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

    def spool(self, path: Path) -> Stack:
        """Copy the rows to a scratch file, for a job that must count them or read them twice."""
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
        return Stack.of(sources)

    def locate(self, error: BadValueError) -> BadValueError:
        return error.moved(0, self.name)

    def notes(self) -> list[str]:
        return []

    def origins(self) -> tuple[()]:
        return ()

    def identity(self) -> None:
        return None

    def addresses(self) -> set[str]:
        return set()

    def landmarks(self) -> list[Watched]:
        return []

    def check_unchanged(self) -> None:
        pass

    def _checked_blocks(self) -> Iterator[Array]:
        for index, block in enumerate(self._blocks):
            if block.shape[1] != self.columns:
                raise InputError(
                    f"Block {index} of the stream has {wording.count(block.shape[1], 'column')}, "
                    f"but the first has {self.columns:,}. Give blocks of one width."
                )
            yield block

    def _segment(self, first_row: int, rows: Array) -> Segment:
        return Segment(first_row, (Piece(array_source(rows, self.name), 0, len(rows)),))
