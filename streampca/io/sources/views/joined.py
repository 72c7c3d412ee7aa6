"""This source sets several variables of one input side by side."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from streampca.core.arrays import Array, carve
from streampca.io.sources.source import Read, Rectangle, Source, aligned, split_rows
from streampca.io.sources.stack import Piece, Stack

_VALUES_AT_ONCE = 1 << 20


@dataclass(frozen=True, kw_only=True, eq=False)
class Joined(Source):
    """This source joins the columns of dense pieces that have the same number of rows."""

    parts: tuple[Piece, ...]

    @classmethod
    def of(cls, name: str, dataset: str, variables: Sequence[Sequence[Source]]) -> list[Source]:
        """Join variables that are each a stack of sources, with a cut wherever any has one."""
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
                notes=tuple(note for each in sources for note in each.notes),
                gaps=", ".join(dict.fromkeys(each.gaps for each in sources if each.gaps)),
            )
            joined.append(cls(**common, parts=parts))
        return joined

    def buffer_bytes(self, rows: int, columns: int | None = None) -> int:
        own = (part.source.buffer_bytes(min(rows, _step(part))) for part in self.parts)
        return aligned(super().buffer_bytes(rows)) + max(own)

    def library_bytes(self, rows: int) -> int:
        return sum(part.source.library_bytes(min(rows, _step(part))) for part in self.parts)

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


def _step(part: Piece) -> int:
    """Return the most rows of a part that are read at once."""
    return part.source.band_rows(max(_VALUES_AT_ONCE // part.source.shape[1], 1))


def _rectangles(part: Piece, rows: slice) -> Iterator[Rectangle]:
    for own in split_rows(part.start + rows.start, part.start + rows.stop, _step(part)):
        yield own, part.source.all_columns
