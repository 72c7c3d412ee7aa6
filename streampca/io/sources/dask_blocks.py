"""Sources for the blocks of Dask arrays and the partitions of Dask frames.

A collection is computed block by block, without repeating the work that blocks share. In `B -
B.mean(0)` every block needs the mean, and the mean needs all of `B`. So a task that many blocks
depend on is computed once and kept, and each block's graph is cut off there.
"""

import logging
import sys
import threading
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from graphlib import TopologicalSorter
from typing import Any, TypeVar

import numpy as np

from streampca.core.arrays import Array, as_matrix
from streampca.errors import BadValueError, InputError
from streampca.io.sources.memory import array_source
from streampca.io.sources.source import Read, Rectangle, Source, computing
from streampca.io.sources.stack import Piece, Segment, Uncounted
from streampca.sizes import SIZES

T = TypeVar("T")
Key = Any
Graph = dict[Key, Any]

_MANY_BLOCKS = 4  # fewer share a task where they overlap, and keeping those would keep them all

UNCOUNTED = 1 << 40  # stands for the rows of a partition, which are fewer
_LEAST_ROWS, _LEAST_VALUES = 1024, 1 << 22  # blocks are joined until they reach either


class LazyBlocks:
    """The blocks of rows of one Dask collection, computed on `client` or in this process."""

    def __init__(self, collection: Any, client: Any = None) -> None:
        self._collection = collection
        self.client = client if client is not None else client_of(collection)
        self._lock = threading.Lock()
        self._kept: dict[Any, Graph] = {}  # by client, or under None for this process
        self._first: list[Any] = []  # the first block or its future, once it has been looked at

    def __len__(self) -> int:
        return len(self._keys)

    def peek(self, function: Callable[[Any], T]) -> T:
        """Return `function` of the first block, and keep that block for its next use."""
        self._first = [self.future(0, self.client) if self.client else self.value(0)]
        return self._applied(function, self._first[0])

    def apply(self, function: Callable[[Any], T], index: int) -> T:
        """Return `function` of a block, evaluated where the block is computed."""
        block = self.future(index, self.client) if self.client else self.value(index)
        return self._applied(function, block)

    def value(self, index: int) -> Any:
        """Compute a block, and bring it to this process."""
        from dask.local import get_sync

        if self.client:
            return self.future(index, self.client).result()
        if self._first and not index:
            return self._first.pop()
        # The callers are the parallelism, and a pool inside each would break the budget.
        key = self._keys[index]
        return get_sync(self._cut([key], self._kept_on(None)), key)

    def future(self, index: int, client: Any) -> Any:
        """Start computing a block on a cluster, and return its future."""
        key = self._keys[index]
        future = client.get(self._cut([key], self._kept_on(client)), [key], sync=False)[0]
        self._first.clear()
        return future

    def _applied(self, function: Callable[[Any], T], block: Any) -> T:
        if not self.client:
            return function(block)
        key = f"streampca-labels-{uuid.uuid4().hex}"
        found: T = self.client.submit(function, block, key=key).result()
        return found

    @cached_property
    def _delayed(self) -> list[Any]:
        blocks = self._collection.to_delayed()
        return list(getattr(blocks, "flat", blocks))

    @cached_property
    def _keys(self) -> list[Key]:
        return [each.key for each in self._delayed]

    @cached_property
    def _graph(self) -> Graph:
        held = {each.key: each for each in _futures_of(self._collection)}
        return dict(self._delayed[0].dask) | held

    @cached_property
    def _needs(self) -> dict[Key, set[Key]]:
        from dask.core import get_dependencies

        graph = self._graph
        return {
            key: {each for each in get_dependencies(graph, key) if each != key and each in graph}
            for key in graph
        }

    def _shared(self) -> list[list[Key]]:
        """Return the tasks to keep, in rounds that each depend only on earlier rounds."""
        order, needs = list(TopologicalSorter(self._needs).static_order()), self._needs
        many, kept = max(min(_MANY_BLOCKS, len(self)), 2), set()
        users: dict[Key, set[int]] = defaultdict(set)
        for index, key in enumerate(self._keys):
            users[key].add(index)
        for key in reversed(order):
            # A shuffle on a cluster hands out each of its results only once.
            is_shuffled = any(str(each).startswith("shuffle-barrier") for each in needs[key])
            if len(own := users.pop(key, set())) >= many or (own and is_shuffled):
                kept.add(key)
                continue
            for each in needs[key]:
                if len(users[each]) < many:
                    users[each] |= own
        depth: dict[Key, int] = {}
        rounds = defaultdict(list)
        for key in order:
            depth[key] = max((depth[each] + (each in kept) for each in needs[key]), default=0)
            if key in kept:
                rounds[depth[key]].append(key)
        return [rounds[each] for each in sorted(rounds)]

    def _kept_on(self, client: Any) -> Graph:
        """Return the shared results on `client`, or here for None, computing them once."""
        with self._lock:
            if client not in self._kept:
                self._kept[client] = self._keep_on(client) if client else self._keep_here()
            return self._kept[client]

    def _keep_on(self, client: Any) -> Graph:
        keys = [key for each in self._shared() for key in each]
        futures = client.get(self._cut(keys, {}), keys, sync=False) if keys else []
        return dict(zip(keys, futures, strict=True))

    def _keep_here(self) -> Graph:
        """Compute the shared results in this process, and keep those that there is room for."""
        from dask.local import get_sync
        from dask.sizeof import sizeof

        kept: Graph = {}
        room = SIZES.kept_dask_bytes

        def keep(key: Key, value: Any) -> None:
            nonlocal room
            if 2 * (size := sizeof(value)) <= room:  # which leaves some for smaller ones
                kept[key], room = (partial(_itself, value),), room - size

        rounds = self._shared()
        for keys in rounds:
            keeping = {f"keep-{at}": (partial(keep, key), key) for at, key in enumerate(keys)}
            get_sync(self._cut(keys, kept) | keeping, list(keeping))
        if any(self._needs[key] and key not in kept for keys in rounds for key in keys):
            logging.getLogger("streampca").warning(
                "Many blocks of a Dask collection share results that are too large to keep, so "
                "each computes them again. On a Dask cluster they are kept."
            )
        return kept

    def _cut(self, keys: Iterable[Key], kept: Mapping[Key, Any]) -> Graph:
        """Return the graph behind `keys`, as far back as the results that are kept."""
        graph: Graph = {}
        waiting = list(keys)
        while waiting:
            if (key := waiting.pop()) not in graph:
                graph[key] = kept[key] if key in kept else self._graph[key]
                waiting += () if key in kept else self._needs[key]
        return graph


def client_of(collection: Any) -> Any:
    """Return the client that holds a persisted collection, or else Dask's default one, if any."""
    if holder := next(filter(None, (each.client for each in _futures_of(collection))), None):
        return holder
    with suppress(KeyError, ValueError):
        return sys.modules["distributed"].default_client()
    return None


def _futures_of(collection: Any) -> list[Any]:
    distributed = sys.modules.get("distributed")
    return list(distributed.futures_of(collection)) if distributed else []


def _itself(value: T) -> T:
    return value


@dataclass(frozen=True, kw_only=True, eq=False)
class DaskSource(Source):
    """One of `blocks`. A cluster computes it on the worker that runs the task."""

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
    """A Dask frame's partitions, each a segment whose length is known once it is computed."""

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
