"""Sources stacked by rows, and the segments into which a stack is cut for workers.

A `Stack` knows its length, and can be read any number of times. `Uncounted` rows have no known
length, and can only be summed once, as they come. `Joined` sets the stacks of several variables
side by side.
"""

import copy
import hashlib
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, compress, pairwise
from typing import Self

import numpy as np

from streampca.core.arrays import (
    ROW_INFO,
    Array,
    TileSize,
    are_small_integers,
    carve,
    with_markers,
    zeros,
)
from streampca.core.model.data import Origin
from streampca.core.prepare.column_steps import CenterBy
from streampca.core.prepare.steps import NO_STEPS, Steps
from streampca.errors import BadValueError, InputChangedError, InputError, blaming
from streampca.findings import Finding, finding
from streampca.io.sources.memory import array_source
from streampca.io.sources.row_views import WithRowInfo
from streampca.io.sources.source import Read, Rectangle, Source, aligned, reading, split_rows
from streampca.sizes import SIZES
from streampca.storage.fetching import overlapped
from streampca.storage.places import Watched, sample_digest
from streampca.storage.urls import walked_together
from streampca.stored import fingerprint, origins_fingerprint

_LANDMARKS = 4
_MOST_SPARSE_VALUES, _LEAST_SPARSE_ROWS = 1 << 21, 256  # of a tile
_LONG_TILE_BYTES = 1 << 23

HEAD_ROWS = 256
SEGMENT_VALUES = 1 << 20  # each segment in flight holds its own copy of the rows

_JOINED_VALUES_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Piece:
    """The rows from `start` up to `stop` of one source."""

    source: Source
    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.start

    def counted(self) -> "Piece":
        """Return the piece with its exact length, as `Source.counted` finds it."""
        source = self.source.counted()
        return self if source is self.source else Piece(source, 0, source.shape[0])


@dataclass(frozen=True)
class Segment:
    """The rows of one task, with all that a worker needs to read them."""

    first_row: int  # among all the rows of the job
    pieces: tuple[Piece, ...]

    @property
    def rows(self) -> int:
        return sum(piece.rows for piece in self.pieces)

    @classmethod
    def joining(cls, first_row: int, segments: Iterable["Segment"]) -> "Segment":
        """Join adjacent segments, with one piece for each unbroken run of a source's rows."""
        pieces: list[Piece] = []
        for piece in (piece for segment in segments for piece in segment.pieces):
            follows = (
                pieces and pieces[-1].source is piece.source and pieces[-1].stop == piece.start
            )
            pieces.append(Piece(piece.source, pieces.pop().start, piece.stop) if follows else piece)
        return cls(first_row, tuple(pieces))

    def with_sources(self, swap: "Swap") -> "Segment":
        """Return the same rows, with each piece read from the source that `swap` gives for it."""
        return Segment(self.first_row, tuple(replace(p, source=swap(p)) for p in self.pieces))


Swap = Callable[[Piece], Source]


class Pieces:
    """Base of `Stack` and `Uncounted`: the provenance of rows, and checks on their files.

    `Uncounted` rows have no pieces.
    """

    pieces: tuple[Piece, ...] = ()
    sources: tuple[Source, ...] = ()
    steps = NO_STEPS

    def row_info(self) -> Iterator[Array]:
        """Yield the rows' weights and groups, if they have any, as blocks of `ROW_INFO`."""
        for piece in self.pieces:
            if isinstance(piece.source, WithRowInfo) and piece.source.row_info:
                yield from piece.source.row_info.blocks(piece.start, piece.stop)

    @cached_property
    def masked(self) -> int:
        """Number of rows that a mask, or a weight of zero, leaves out."""
        return sum(int(np.count_nonzero(~(row_info["weight"] > 0))) for row_info in self.row_info())

    def row_info_digest(self) -> str | None:
        """Return a digest of the rows' weights and groups, or None if they change nothing."""
        digest, matters = hashlib.sha256(), bool(self.steps.get(CenterBy))
        for row_info in self.row_info():
            digest.update(row_info.tobytes())
            matters |= row_info.dtype != ROW_INFO
            matters |= bool((row_info["weight"] != 1).any() or row_info["group"].any())
        return digest.hexdigest()[:16] if matters else None

    def notes(self) -> list[Finding]:
        """Return the sources' findings, and one for each input that is given more than once."""
        notes = [note for source in self.sources for note in source.notes]
        seen: set[object] = set()
        for source in self.sources:
            if source.address and source.shape[0]:
                key = source.address, source.dataset, source.row_offset
                if key in seen:
                    notes.append(finding("repeats.input", input=source.name))
                seen.add(key)
        return list(dict.fromkeys(notes))

    def origins(self) -> tuple[Origin, ...]:
        """Return an origin for each run of an array's rows, however many sources read it."""
        origins: list[Origin] = []
        for piece in self.pieces:
            source = piece.source
            if source.address:
                seen = [each.fingerprint for each in source.watched]
                seen += filter(None, [source.cut])
                start = source.stored_row(piece.start) if piece.rows else piece.start
                stop = source.stored_row(piece.stop - 1) + 1 if piece.rows else piece.stop
                origin = Origin(
                    path=source.address,
                    dataset=source.dataset,
                    start=source.row_offset + start,
                    stop=source.row_offset + stop,
                    fingerprint=fingerprint([*seen, source.revised] if source.revised else seen),
                )
                last = origins[-1] if origins else None
                if last and replace(last, start=last.stop, stop=origin.stop) == origin:
                    origin = replace(origins.pop(), stop=origin.stop)
                origins.append(origin)
        return tuple(origins)

    def identity(self) -> str | None:
        """Return a digest that changes when the rows do, or None if any are in memory."""
        has_files = self.sources and all(source.address for source in self.sources)
        return origins_fingerprint(self.origins()) if has_files else None

    def sample_digest(self) -> str:
        """Digest a sample of the inputs' bytes, by which a checkpoint recognises them."""
        with reading(self.sources[0].name):
            return sample_digest(self.watched())

    def addresses(self) -> set[str]:
        """Return the address of every file and store that the values come from."""
        stores = {source.address for source in self.sources if source.address}
        return stores | {watched.place.address for watched in self.watched()}

    def watched(self) -> list[Watched]:
        """Return each file that the values depend on, once, with its fingerprint."""
        return list(dict.fromkeys(seen for source in self.sources for seen in source.watched))

    def landmarks(self) -> list[Watched]:
        """Choose a few files, spread over the inputs, by which to check that a worker sees them."""
        everything = self.watched()
        chosen = everything[:: max(len(everything) // _LANDMARKS, 1)] + everything[-1:]
        return [watched.landmark() for watched in dict.fromkeys(chosen)]

    def check_unchanged(self) -> None:
        """Raise an error if any input has changed or gone missing since it was opened."""
        everything = self.watched()
        in_flight = max((watched.place.most_requests for watched in everything), default=1)
        listed = [each.place for each in everything if each.place.listed and in_flight > 1]
        now = dict(zip(listed, walked_together(listed), strict=True))
        changes = overlapped(lambda w: w.was_touched(now.get(w.place)), everything, in_flight)
        for watched in compress(everything, changes):
            with blaming(next(each.address for each in self.sources if watched in each.watched)):
                if watched.is_gone():  # it may come back unchanged, as a mount does
                    raise InputError(
                        f"{watched.place} went missing while it was being read. Put it back, and "
                        "run the same command again."
                    )
                raise InputChangedError(
                    f"{watched.place} changed while it was being read, so the result is "
                    "discarded. Run again once nothing is writing to it."
                )


class Stack(Pieces):
    """Pieces of equal width, one below another, that are read as a single matrix.

    It holds the `steps` that preprocess its rows, and describes its tiles as they are after those
    steps.
    """

    def __init__(self, pieces: Sequence[Piece], steps: Steps = NO_STEPS) -> None:
        self.pieces, self.steps = tuple(pieces), steps
        self.sources = tuple(piece.source for piece in pieces)
        first = self.sources[0]
        *self._starts, self.rows = accumulate((piece.rows for piece in pieces), initial=0)
        self.columns = first.shape[1]
        self.is_sparse = all(source.is_sparse for source in self.sources) and steps.keeps_sparse
        self.holds_small_integers = not steps and any(
            are_small_integers(source.dtype) and not source.is_sparse for source in self.sources
        )
        first_bytes = first.values_read(first.shape[0]) * first.dtype.itemsize
        self.row_bytes = first_bytes // max(first.shape[0], 1)
        others = len({source.name for source in self.sources}) - 1
        self.name = f"{first.name} (and {others:,} more)" if others else first.name

    @classmethod
    def of(cls, sources: Iterable[Source], steps: Steps = NO_STEPS) -> "Stack":
        """Stack all the rows of each source."""
        return cls([Piece(source, 0, source.shape[0]) for source in sources], steps)

    def between(self, start: int, stop: int) -> "Stack":
        """Return the rows from `start` up to `stop` as a stack of their own."""
        pieces = []
        for index in range(bisect_right(self._starts, start) - 1, bisect_left(self._starts, stop)):
            piece, shift = self.pieces[index], self.pieces[index].start - self._starts[index]
            first, last = max(start + shift, piece.start), min(stop + shift, piece.stop)
            if first < last:
                pieces.append(Piece(piece.source, first, last))
        return Stack(pieces or [Piece(self.sources[0], 0, 0)], self.steps)

    def tiles(self, rows: int) -> TileSize:
        """Return the size of the largest tile, which has at most `rows` rows.

        Tiles are made shorter where reading one takes very many values, as can happen with sparse
        rows, or with rows of which far more columns are read than kept.
        """

        def is_large(source: Source) -> bool:
            if source.is_sparse:
                return source.values_read(rows) > _MOST_SPARSE_VALUES
            return source.values_read(rows) > max(source.most_values(rows), _MOST_SPARSE_VALUES)

        rows = min(rows, SIZES.tile_rows_cap)
        while rows > _LEAST_SPARSE_ROWS and any(map(is_large, self.sources)):
            rows //= 2
        sparse = [self._values_made(each, rows) for each in self.sources if each.is_sparse]
        most = max(sparse, default=None) if self.steps.keeps_sparse else None
        itemsize = 8 if self.steps else max(source.dtype.itemsize for source in self.sources)
        dense, integers = not self.is_sparse, self.holds_small_integers
        return TileSize(rows, self.columns, dense, most, integers, itemsize)

    def long_tiles(self, part_rows: int, result_row_bytes: int = 0) -> TileSize:
        """Return the size of a tile that joins several `tiles`, if their values need no copy.

        Each tile costs the interpreter a fixed time, during which no other thread can run Python.
        """
        part = self.tiles(part_rows)
        if self.steps or not all(source.is_plain for source in self.sources):
            return part
        row_bytes = max(self.columns * part.itemsize, result_row_bytes)
        fitting = _LONG_TILE_BYTES // (part.rows * row_bytes)
        parts = max(min(fitting, SIZES.most_tile_parts, -(-self.rows // part.rows)), 1)
        return replace(part, rows=part.rows * parts, parts=parts)

    def preparing_bytes(self, rows: int) -> int:
        """Return the memory that a worker needs to put tiles of `rows` rows through the steps."""
        most = 0
        for source in self.sources:
            if isinstance(source, WithRowInfo):
                read, made = source.values_read(rows), self._values_made(source, rows)
                dense_read = rows * source.stored.shape[1] if source.is_sparse else None
                most = max(most, self.steps.working_bytes(read, made, dense_read))
        return most

    def band_start(self, row: int, tile_rows: int) -> int:
        """Return the first row of the band that holds `row`, but not one before its piece."""
        piece, in_source = self._find(row)
        return row - min(in_source % piece.source.band_rows(tile_rows), in_source - piece.start)

    def segments(self, tile_rows: int, least_rows: int) -> Iterator[Segment]:
        """Cut the rows into segments, of which all but the last have at least `least_rows`.

        Cuts fall only between bands, so that no chunk is split.
        """
        pieces: list[Piece] = []
        first_row = rows = 0
        for piece in self.pieces:
            band, start = piece.source.band_rows(tile_rows), piece.start
            while start < piece.stop:
                stop = min(-(-(start + least_rows - rows) // band) * band, piece.stop)
                pieces.append(Piece(piece.source, start, stop))
                rows += stop - start
                start = stop
                if rows >= least_rows:
                    yield Segment(first_row, tuple(pieces))
                    pieces, first_row, rows = [], first_row + rows, 0
        if pieces:
            yield Segment(first_row, tuple(pieces))

    def locate(self, error: BadValueError) -> BadValueError:
        """Restate an error's row in the stack as a row of the input that holds it."""
        source = self._find(error.row)[0].source
        error = error.moved(self.stored_row(error.row) - error.row, source.name)
        return with_markers(error, source.gaps)

    def stored_row(self, row: int) -> int:
        """Return the position of a row of the stack in the input that holds it."""
        piece, in_source = self._find(row)
        return piece.source.row_offset + piece.source.stored_row(in_source)

    def _values_made(self, source: Source, rows: int) -> int:
        """Return the most values that a tile of a source stores after the steps."""
        whole = rows * self.columns
        if not self.steps.keeps_sparse:
            return whole
        return min(source.most_values(rows) + self.steps.values_added(rows), whole)

    def _find(self, row: int) -> tuple[Piece, int]:
        """Return the piece that holds a row of the stack, and that row's index in its source."""
        index = bisect_right(self._starts, row) - 1
        piece = self.pieces[index]
        return piece, piece.start + row - self._starts[index]


class Uncounted(Pieces, ABC):
    """Rows of unknown number, with no file, that stand in for a `Stack` in a one-pass fit."""

    rows = None
    is_sparse = holds_small_integers = False
    segment_count: int | None = None

    def __init__(self, name: str, columns: int, item_bytes: int) -> None:
        self.name, self.columns, self.row_bytes = name, columns, columns * item_bytes
        self.head: Array = zeros((0, columns))  # the first rows, at least once they are read

    def tiles(self, rows: int) -> TileSize:
        return TileSize(rows, self.columns)

    def with_steps(self, steps: Steps) -> Self:
        rows = copy.copy(self)
        rows.steps = steps
        return rows

    def preparing_bytes(self, rows: int) -> int:
        values = rows * self.columns
        return self.steps.working_bytes(values, values) if self.steps else 0

    def copied_bytes(self, tile_rows: int) -> int:
        """Return the size of the rows that each segment carries with it."""
        return 0

    @abstractmethod
    def segments(self, tile_rows: int) -> Iterator[Segment]:
        """Yield the rows as segments, in order."""

    @abstractmethod
    def locate(self, error: BadValueError) -> BadValueError:
        """Restate an error's row among the segments as a position that the user knows."""


class BlockStream(Uncounted):
    """Iterable of blocks of rows in this process. `notes` gives the warnings about it so far."""

    def __init__(
        self,
        name: str,
        columns: int,
        item_bytes: int,
        blocks: Iterable[Array],
        notes: Callable[[], Iterable[Finding]] = tuple,
    ) -> None:
        super().__init__(name, columns, item_bytes)
        self._blocks, self._notes = blocks, notes

    def notes(self) -> list[Finding]:
        return list(self._notes())

    def copied_bytes(self, tile_rows: int) -> int:
        return 8 * self.columns * self._segment_rows(tile_rows)

    def segments(self, tile_rows: int) -> Iterator[Segment]:
        """Yield copies of the rows, rechunked so that no result depends on the blocks' sizes."""
        rows = self._segment_rows(tile_rows)
        first_row, filled, buffer = 0, 0, zeros((rows, self.columns))
        for block in self._blocks:
            while len(block):
                taken = min(len(block), rows - filled)
                buffer[filled : filled + taken] = block[:taken]
                block, filled = block[taken:], filled + taken
                if filled == rows:
                    yield self._segment(first_row, buffer)
                    first_row, filled, buffer = first_row + rows, 0, zeros(buffer.shape)
        if filled:
            yield self._segment(first_row, buffer[:filled])

    def locate(self, error: BadValueError) -> BadValueError:
        return error.moved(0, self.name)

    def _segment_rows(self, tile_rows: int) -> int:
        return tile_rows * max(SEGMENT_VALUES // (tile_rows * self.columns), 1)

    def _segment(self, first_row: int, rows: Array) -> Segment:
        if not first_row:
            self.head = rows[:HEAD_ROWS].copy()
        return Segment(first_row, (Piece(array_source(rows, self.name), 0, len(rows)),))


@dataclass(frozen=True, kw_only=True, eq=False)
class Joined(Source):
    """Source that concatenates the columns of dense pieces with the same number of rows."""

    parts: tuple[Piece, ...]

    @classmethod
    def of(cls, name: str, dataset: str, variables: Sequence[Sequence[Source]]) -> list[Source]:
        """Set variables side by side, each given as a list of sources stacked by rows.

        The result is such a list too, with a new source wherever any variable starts one.
        """
        stacks = list(map(Stack.of, variables))
        edges = np.unique([0, *np.concatenate([_ends(each) for each in variables])]).tolist()
        joined: list[Source] = []
        for start, stop in list(pairwise(edges)) or [(0, 0)]:
            parts = tuple(stack.between(start, stop).pieces[0] for stack in stacks)
            sources = [part.source for part in parts]
            width, chunks = sum(each.shape[1] for each in sources), [s.chunks for s in sources]
            common = sources[0].common_fields(
                name=name,
                shape=(stop - start, width),
                dtype=np.result_type(*(each.dtype for each in sources)),
                chunks=(max(filter(None, chunks))[0], width) if any(chunks) else None,
                dataset=dataset,
                watched=tuple(dict.fromkeys(seen for each in sources for seen in each.watched)),
                row_offset=start,
                revised=2 if any(each.revised == 2 for each in sources) else sources[0].revised,
                notes=tuple(note for each in sources for note in each.notes),
                gaps=", ".join(dict.fromkeys(each.gaps for each in sources if each.gaps)),
            )
            joined.append(cls(**common, parts=parts))
        return joined

    def buffer_bytes(self, rows: int, columns: int | None = None) -> int:
        own = (part.source.buffer_bytes(min(rows, _rows_per_read(part))) for part in self.parts)
        return aligned(super().buffer_bytes(rows)) + max(own)

    def library_bytes(self, rows: int) -> int:
        return sum(
            part.source.library_bytes(min(rows, _rows_per_read(part))) for part in self.parts
        )

    def portable(self, start: int, stop: int) -> Source:
        parts = (
            replace(part, source=part.source.portable(part.start + start, part.start + stop))
            for part in self.parts
        )
        return replace(self, parts=tuple(parts))

    def portable_bytes(self, rows: int) -> int:
        return sum(part.source.portable_bytes(rows) for part in self.parts)

    @contextmanager
    def open(self, upcoming: Iterable[Rectangle] | None = None) -> Iterator[Read]:
        def read(rows: slice, columns: slice, buffer: Array) -> Array:
            block = carve(buffer, (rows.stop - rows.start, self.shape[1]), self.dtype)
            left = 0
            for part, read_part in zip(self.parts, readers, strict=True):
                top = 0
                for rectangle in _rectangles(part, rows):
                    values = read_part(*rectangle, buffer[aligned(block.nbytes) :])
                    block[top : (top := top + len(values)), left : left + values.shape[1]] = values
                left += part.source.shape[1]
            return block[:, columns]

        spans, readers = [rows for rows, _ in upcoming or ()], []
        with ExitStack() as exits:
            for part in self.parts:
                ahead = [each for rows in spans for each in _rectangles(part, rows)]
                readers.append(exits.enter_context(part.source.open(ahead or None)))
            yield read


def _ends(sources: Sequence[Source]) -> Array:
    return np.cumsum([source.shape[0] for source in sources])


def _rows_per_read(part: Piece) -> int:
    """Return the most rows of a part that are read at once."""
    return part.source.band_rows(max(_JOINED_VALUES_AT_ONCE // part.source.shape[1], 1))


def _rectangles(part: Piece, rows: slice) -> Iterator[Rectangle]:
    for own in split_rows(part.start + rows.start, part.start + rows.stop, _rows_per_read(part)):
        yield own, part.source.all_columns
