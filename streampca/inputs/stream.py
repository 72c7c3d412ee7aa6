"""A stream is an iterable of blocks, whose rows are not counted and can be read only once."""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import numpy as np

from streampca import wording
from streampca.core.arrays import Array, as_matrix, zeros
from streampca.core.blocks import TileSize, is_sparse
from streampca.core.kernels.gram import tiles
from streampca.core.prepare.steps import Steps
from streampca.errors import BadValueError, InputError
from streampca.formats.matrix import Matrix, Reading, Rows, is_supplied
from streampca.formats.objects import column_names
from streampca.inputs.matching import Wanted, match
from streampca.inputs.selection import choose_columns
from streampca.options.parsing import flag
from streampca.options.table import PER_ROW, Options
from streampca.sources.flat import FlatSource
from streampca.sources.memory import array_source
from streampca.sources.source import split_rows
from streampca.sources.stack import Piece, Pieces, Segment
from streampca.sources.views.selected import selected
from streampca.storage.places import LocalPlace
from streampca.storage.scratch import Scratch

_SEGMENT_VALUES = 1 << 20  # each segment in flight holds its own copy of the rows
_MOST_NOTES = 20

OpenBlock = Callable[[Any, str, Reading], Matrix]


class Stream(Pieces):
    """A stream stands in for a `Stack` in a fit of one pass. It has no files behind it."""

    name = "The stream of blocks"
    rows = None
    is_sparse = holds_small_integers = False

    def __init__(self, blocks: Iterable[Any], open_block: OpenBlock) -> None:
        """Take the first block. `open_block` describes one as it would any other input."""
        blocks = iter(blocks)
        try:
            first = next(blocks)
        except StopIteration:
            raise InputError(
                f"{self.name} is empty. Give one that has not been read yet."
            ) from None
        self._open_block, self._notes = open_block, dict[str, None]()
        self._reading = Reading()  # of each block, which knows how its gap markers were packed
        matrix = self._described(first, 0)
        places, notes = choose_columns(matrix, Options())
        columns = matrix.columns.only(places)
        self._wanted = Wanted(replace(columns, total=len(places), index=None), "the first block")
        self._notes |= dict.fromkeys([*matrix.notes, *notes])
        self.columns = len(places)
        self.row_bytes = self.columns * getattr(getattr(first, "dtype", None), "itemsize", 8)
        self._blocks = chain(iter([first]), blocks)

    def matrix(self, reading: Reading) -> Matrix:
        """Describe the stream. The matrix's `read` spills it to disk, to be read more than once."""
        given = [each for each in reading.options.given_names if each not in reading.inherited]
        for option in {*PER_ROW, "column_weights"}.intersection(given):
            if not all(map(is_supplied, reading.options.names_in(option))):
                raise InputError(f"{self.name} has no arrays to name. Give {option} the values.")
        self._reading = Reading(Options().updated({"na_values": reading.options.na_values}))
        idle = [flag(each) for each in ("id_column", "column_mask", "sample_axes") if each in given]

        def read(places: Array, scratch: Scratch) -> Rows:
            sources = self._spill(scratch.new_folder() / "stream")
            noted = (replace(source, notes=tuple(self._notes)) for source in sources)
            return Rows([selected(source, places) for source in noted])

        return Matrix(
            name=self.name,
            rows=None,
            columns=self._wanted.columns,
            layout="rows are the blocks' rows; columns are their columns",
            read=read,
            per_row=reading.per_row(lambda *_: None, f"{self.name} has no label"),
            notes=tuple(f"{each} does nothing to a stream. Give a list instead." for each in idle),
        )

    def notes(self) -> list[str]:
        """Return the warnings about the blocks that have been read so far."""
        return list(self._notes)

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
        """Yield the values of the first block's columns in each block, decoded."""
        for index, given in enumerate(self._blocks):
            if type(given) is np.ndarray and given.shape[1:] == (self.columns,):
                yield as_matrix(given, f"Block {index} of the stream")  # which says nothing more
                continue
            matrix = self._described(given, index)
            for source in matrix.read(self._places_in(matrix), Scratch.none()).sources:
                self._notes |= dict.fromkeys(source.notes[: max(_MOST_NOTES - len(self._notes), 0)])
                band = source.band_rows(max(_SEGMENT_VALUES // self.columns, 1))
                for rows in split_rows(0, source.shape[0], band):
                    yield source.read_once(rows.start, rows.stop)

    def _described(self, block: Any, index: int) -> Matrix:
        name = f"Block {index} of the stream"
        if hasattr(block, "attrs") and not is_sparse(block):
            return self._open_block(block, name, self._reading)
        matrix = self._open_block(as_matrix(block, name), name, Reading())
        return replace(matrix, columns=replace(matrix.columns, names=column_names(block)))

    def _places_in(self, block: Matrix) -> Array:
        """Find the first block's columns in another, and refuse one that has more or fewer."""
        if (width := block.columns.total - len(block.others)) != self.columns:
            raise InputError(
                f"{block.name} has {wording.count(width, 'column')}, but the first has "
                f"{self.columns:,}. Give blocks of one width."
            )
        units = {each.units: None for each in (self._wanted.columns, block.columns) if each.units}
        if len(units) > 1:
            spelt = " and ".join(units)
            note = f"The blocks differ in their units, and nothing is converted: {spelt}."
            self._notes[note] = None
        found = match(self._wanted, block, "zero")
        if found.absent:
            raise InputError(
                f"{block.name} has other columns than the first: it lacks "
                f"{wording.some(found.absent)}. Make them alike."
            )
        return found.take

    def _segment(self, first_row: int, rows: Array) -> Segment:
        return Segment(first_row, (Piece(array_source(rows, self.name), 0, len(rows)),))
