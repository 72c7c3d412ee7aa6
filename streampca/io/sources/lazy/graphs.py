"""This module computes a Dask collection block by block, without repeating what blocks share.

In `B - B.mean(0)` every block needs the mean, and the mean needs all of `B`. So a task that many
blocks lead to is computed once and kept, and each block's graph is cut off there.
"""

import logging
import sys
import threading
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from graphlib import TopologicalSorter
from typing import Any, TypeVar

from streampca.sizes import SIZES

T = TypeVar("T")
Key = Any
Graph = dict[Key, Any]

_MANY_BLOCKS = 4  # fewer share a task where they overlap, and keeping those would keep them all


class LazyBlocks:
    """These are the blocks of rows of one collection. `client` is where they are computed."""

    def __init__(self, collection: Any, client: Any = None) -> None:
        self._collection = collection
        self.client = client if client is not None else client_of(collection)
        self._lock = threading.Lock()
        self._kept: dict[Any, Graph] = {}  # by client, or under None for this process
        self._first: list[Any] = []  # the first block or its future, once it has been looked at

    def __len__(self) -> int:
        return len(self._keys)

    def peek(self, function: Callable[[Any], T]) -> T:
        """Return `function` of the first block, and hold that block for its next use."""
        self._first = [self.future(0, self.client) if self.client else self.value(0)]
        return self._applied(function, self._first[0])

    def apply(self, function: Callable[[Any], T], index: int) -> T:
        """Return `function` of a block, which stays where it is computed."""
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
        """Start to compute a block on a cluster."""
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
        """Return the tasks to keep, in rounds of which each needs only those before it."""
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
        with self._lock:
            if client not in self._kept:
                self._kept[client] = self._keep_on(client) if client else self._keep_here()
            return self._kept[client]

    def _keep_on(self, client: Any) -> Graph:
        keys = [key for each in self._shared() for key in each]
        futures = client.get(self._cut(keys, {}), keys, sync=False) if keys else []
        return dict(zip(keys, futures, strict=True))

    def _keep_here(self) -> Graph:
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
