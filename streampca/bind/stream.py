"""A stream is an iterable of blocks, whose rows are not counted and can be read only once."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import numpy as np

from streampca import wording
from streampca.bind.matching import Wanted, match
from streampca.bind.selection import choose_columns
from streampca.core.arrays import Array, as_matrix
from streampca.core.blocks import is_sparse
from streampca.core.kernels.gram import tiles
from streampca.errors import InputError
from streampca.io.readers.libraries import column_names, is_arrow_frame
from streampca.io.readers.matrix import Matrix, Reading, Rows, is_supplied
from streampca.io.sources.files import FlatSource
from streampca.io.sources.source import split_rows
from streampca.io.sources.stack import SEGMENT_VALUES, BlockStream
from streampca.io.sources.views import selected
from streampca.options.parsing import flag
from streampca.options.table import PER_ROW, Options
from streampca.storage.disk import Scratch
from streampca.storage.places import LocalPlace

_MOST_NOTES = 20

OpenBlock = Callable[[Any, str, Reading], Matrix]


class Stream:
    """A stream is the input that takes blocks of any kind, and matches them with the first."""

    name = "The stream of blocks"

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
        self._item_bytes = getattr(getattr(first, "dtype", None), "itemsize", 8)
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

        def once(places: Array) -> BlockStream | None:
            if not np.array_equal(places, range(self.columns)):
                return None
            blocks = self._checked_blocks()
            return BlockStream(self.name, self.columns, self._item_bytes, blocks, self._notes.keys)

        return Matrix(
            name=self.name,
            rows=None,
            columns=self._wanted.columns,
            layout="rows are the blocks' rows; columns are their columns",
            read=read,
            once=once,
            per_row=reading.per_row(lambda *_: None, f"{self.name} has no label"),
            notes=tuple(f"{each} does nothing to a stream. Give a list instead." for each in idle),
        )

    def _spill(self, path: Path) -> list[FlatSource]:
        """Write all the blocks to one file, and return a source for each run of one dtype."""
        sources: list[FlatSource] = []
        with path.open("wb") as file:
            for dtype, blocks in groupby(self._checked_blocks(), key=lambda block: block.dtype):
                offset, rows = file.tell(), 0
                for block in blocks:
                    rows += len(block)
                    for tile in tiles(0, len(block), max(SEGMENT_VALUES // self.columns, 1)):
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

    def _checked_blocks(self) -> Iterator[Array]:
        """Yield the values of the first block's columns in each block, decoded."""
        for index, given in enumerate(self._blocks):
            if type(given) is np.ndarray and given.shape[1:] == (self.columns,):
                yield as_matrix(given, f"Block {index} of the stream")  # which says nothing more
                continue
            matrix = self._described(given, index)
            for source in matrix.read(self._places_in(matrix), Scratch.none()).sources:
                self._notes |= dict.fromkeys(source.notes[: max(_MOST_NOTES - len(self._notes), 0)])
                band = source.band_rows(max(SEGMENT_VALUES // self.columns, 1))
                for rows in split_rows(0, source.shape[0], band):
                    yield source.read_once(rows.start, rows.stop)

    def _described(self, block: Any, index: int) -> Matrix:
        name = f"Block {index} of the stream"
        if is_arrow_frame(block) or (hasattr(block, "attrs") and not is_sparse(block)):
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
