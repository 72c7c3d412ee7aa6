"""This module reads the blocks of Dask's arrays and the partitions of its frames as sources."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from streampca.core.arrays import Array, as_matrix
from streampca.errors import BadValueError, InputError
from streampca.io.sources.lazy.graphs import LazyBlocks
from streampca.io.sources.memory import array_source
from streampca.io.sources.source import Read, Rectangle, Source, computing
from streampca.io.sources.stack import Piece, Segment
from streampca.io.sources.uncounted import Uncounted

UNCOUNTED = 1 << 40  # stands for the rows of a partition, which are fewer
_LEAST_ROWS, _LEAST_VALUES = 1024, 1 << 22  # blocks are joined until they reach either


@dataclass(frozen=True, kw_only=True, eq=False)
class DaskSource(Source):
    """This source reads one of `blocks`. A cluster computes that where the task runs."""

    blocks: LazyBlocks | None  # which stay behind when the source goes to a worker
    index: int
    source_of: Callable[[Any], Source]  # the computed block
    block_bytes: int
    is_converted: bool = False  # whether its values are copied out of the block, a tile at a time
    value: Any = None  # the computed block, on a worker

    def band_rows(self, tile_rows: int) -> int:
        return max(self.shape[0], 1)

    def read_rows(self, tile_rows: int) -> int:
        return tile_rows if self.is_converted else self.band_rows(tile_rows)

    def buffer_bytes(self, rows: int, columns: int | None = None) -> int:
        return super().buffer_bytes(rows) if self.is_converted else 0

    def library_bytes(self, rows: int) -> int:
        """Allow four times the size of the block, since what its graph allocates is unknown."""
        return 4 * self.block_bytes + 3 * self.buffer_bytes(rows)

    def counted(self) -> Source:
        return self._computed() if self.shape[0] == UNCOUNTED else self

    @contextmanager
    def open(self, upcoming: Iterable[Rectangle] | None = None) -> Iterator[Read]:
        source = self._computed()
        if source.shape != self.shape:
            raise InputError(
                f"{self.name} gave a block of shape {source.shape} where it promised {self.shape}. "
                "Correct its chunks."
            )
        with source.open() as read:
            yield read

    def _computed(self) -> Source:
        with computing(self.name) if self.is_converted else nullcontext():
            block = self.value if self.blocks is None else self.blocks.value(self.index)
            return self.source_of(block)


class Partitions(Uncounted):
    """These are a frame's partitions, each a segment whose length shows when it is computed."""

    def __init__(self, first: DaskSource, count: int, head: Array) -> None:
        super().__init__(first.name, first.shape[1], first.dtype.itemsize)
        self.sources = tuple(replace(first, index=at) for at in range(count))
        self.segment_count, self.head = count, head

    def segments(self, tile_rows: int) -> Iterator[Segment]:
        for at, source in enumerate(self.sources):
            yield Segment(at * UNCOUNTED, (Piece(source, 0, UNCOUNTED),))

    def locate(self, error: BadValueError) -> BadValueError:
        at = error.row // UNCOUNTED
        return error.moved(-at * UNCOUNTED, f"Partition {at} of {self.name.lower()}")


def dask_sources(array: Any, name: str, client: Any = None) -> list[Source]:
    """Return a source for each row of the array's blocks, joining rows of blocks that are small."""
    least_rows, width = min(_LEAST_ROWS, max(_LEAST_VALUES // array.shape[1], 1)), array.shape[1]
    edges = [0]
    for edge in np.cumsum(array.chunks[0]).tolist():
        if edge - edges[-1] >= least_rows:
            edges.append(edge)
    if edges[-1] < len(array) or len(edges) == 1:
        edges.append(len(array))
    lengths = np.diff(edges).tolist()
    blocks = LazyBlocks(array.rechunk((tuple(lengths), (width,)), method="tasks"), client)
    return [
        DaskSource(
            name=name,
            shape=(rows, width),
            dtype=array.dtype,
            chunks=(max(rows, 1), width),
            row_offset=edges[index],
            blocks=blocks,
            index=index,
            source_of=partial(_block_source, name),
            block_bytes=rows * width * array.dtype.itemsize,
        )
        for index, rows in enumerate(lengths)
    ]


def _block_source(name: str, block: Any) -> Source:
    # In one order, so that the bits are the same wherever it was made.
    return array_source(np.ascontiguousarray(as_matrix(block, name)), name)
