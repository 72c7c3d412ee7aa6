"""The adapter for Dask's frames, whose partitions stay where they are computed.

A fit sums them uncounted. Any other job first takes a census, of their lengths and their labels.
"""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from streampca.core.arrays import Array
from streampca.errors import InputError
from streampca.io.adapters.dask_arrays import computed
from streampca.io.adapters.pandas import (
    FrameSource,
    PandasTable,
    first_cells,
    first_texts,
    level_names,
    object_places,
    wrap,
)
from streampca.io.arrow import LabelSpill, pa
from streampca.io.labelled import LabelledArray, Request, Rows, Taken
from streampca.io.objects import TRIAL_ROWS, Score
from streampca.io.sources.dask_blocks import UNCOUNTED, DaskSource, LazyBlocks, Partitions
from streampca.io.sources.source import Source, computing
from streampca.io.sources.stack import HEAD_ROWS, Uncounted
from streampca.storage.disk import Scratch
from streampca.storage.fetching import overlapped

_ROWS_CHECKED = 64  # of a partition, to tell whether it comes out as it did in the census


def describe(value: Any, name: str, request: Request, client: Any) -> LabelledArray:
    return DaskTable(name, value if value.ndim > 1 else value.to_frame(), client).as_array()


def map_blocks(value: Any, score: Score, sample_axes: object, labelled: bool) -> Any:
    """Return a Dask frame, or unless `labelled` a Dask array whose length is unknown."""
    trial, each = value._meta, partial(_scored, score, labelled)
    if object_places(trial):  # only their values tell whether they are vectors
        heads = (computed(part.head(TRIAL_ROWS, compute=False)) for part in value.partitions)
        trial = next(filter(len, heads), trial)
    meta = each(trial, "").iloc[:0]
    frame = value.map_partitions(
        partial(_score_partition, each, meta),
        meta=meta,
        token="streampca-scores",
        enforce_metadata=False,
    )
    return frame if labelled else frame.to_dask_array()


def _scored(score: Score, labelled: bool, partition: Any, name: str) -> Any:
    results = score(partition, name)
    return wrap(partition, results) if labelled else type(partition)(results.matrix)


def _score_partition(
    scored: Callable[[Any, str], Any], meta: Any, partition: Any, partition_info: Any = None
) -> Any:
    name = f"Partition {partition_info['number']} of the frame"
    return scored(partition, name) if len(partition) else meta


class _PartitionCount(NamedTuple):
    rows: int
    n_bytes: int
    checksum: int
    labels: list[Any]  # as Arrow's columns, beginning with the index


@dataclass(frozen=True)
class _Opener:
    """A callable that makes a source of a computed partition, checked against the census."""

    fields: dict[str, Any]
    columns: list[Any]  # that are wanted, by their names, with the data's first
    taken: Taken
    checksum: int | None = None

    def __call__(self, partition: Any) -> Source:
        partition = self._in_order(partition)
        if self.checksum is not None and self.checksum != self.checksum_of(partition):
            raise InputError(
                f"{self.fields['name']} gives other rows, or another order, each time that it is "
                "computed. Call its persist() first, or write it to Parquet."
            )
        shape = len(partition), self.taken.width
        return FrameSource(**self.fields, shape=shape, array=partition, taken=self.taken)

    def checksum_of(self, partition: Any) -> int:
        sample = partition.iloc[:: max(len(partition) // _ROWS_CHECKED, 1)]
        return zlib.crc32(np.ascontiguousarray(self._values(sample)).tobytes(), len(partition))

    def glance(self, partition: Any) -> tuple[int, Array]:
        """Return a partition's size in bytes, and its first rows."""
        return _bytes_of(partition), self._values(partition.iloc[:HEAD_ROWS])

    def census(self, label_places: Sequence[int], partition: Any) -> _PartitionCount:
        partition, index = self._in_order(partition), partition.index
        labels = [*map(index.get_level_values, range(index.nlevels))]
        labels += [partition.iloc[:, place] for place in label_places]
        sizes = len(partition), _bytes_of(partition)
        return _PartitionCount(*sizes, self.checksum_of(partition), list(map(_as_arrow, labels)))

    def _in_order(self, partition: Any) -> Any:
        """Match by name, since Dask lets each file behind a frame keep its own order."""
        return partition if list(partition.columns) == self.columns else partition[self.columns]

    def _values(self, part: Any) -> Array:
        return np.array(replace(self, checksum=None)(part).read_once(0, len(part)))


class DaskTable(PandasTable):
    """A Dask frame, which `client` computes if there is one."""

    def __init__(self, name: str, frame: Any, client: Any) -> None:
        self._lazy, self._client = frame, client
        super().__init__(name, frame._meta, self._first_cells(name))
        self.rows, self.index_names = None, level_names(frame._meta.index)

    def once(self, taken: Taken) -> Uncounted:
        blocks, opener = self._opened(taken, ())
        with computing(self.name):
            n_bytes, head = blocks.peek(opener.glance)
        return Partitions(self._source(blocks, 0, UNCOUNTED, n_bytes, opener), len(blocks), head)

    def read(self, taken: Taken, label_places: Sequence[int], scratch: Scratch) -> Rows:
        blocks, opener = self._opened(taken, label_places)
        places = [
            list(dict.fromkeys([*taken.places, *label_places])).index(at) for at in label_places
        ]
        names = [*self.index_names, *(self.fields[place].name for place in label_places)]
        spill, sources = LabelSpill(scratch.new_file(), names, self.name), []
        only_counts = not any(self._frame.index.names)  # and so is no label
        in_flight = max(sum(blocks.client.nthreads().values()), 1) if blocks.client else 1
        take = partial(blocks.apply, partial(opener.census, places))
        with computing(self.name):
            for at, found in enumerate(overlapped(take, range(len(blocks)), min(in_flight, 64))):
                checked = replace(opener, checksum=found.checksum)
                source = self._source(blocks, at, found.rows, found.n_bytes, checked)
                sources.append(replace(source, row_offset=spill.rows))
                only_counts = only_counts and _counts_from(spill.rows, found.labels[0])
                spill.write(found.labels, found.rows)
        labels = spill.labels()
        return Rows(sources, labels[1:] if only_counts else labels)

    def first_texts(self, places: Sequence[int]) -> list[list[str]]:
        with computing(self.name):
            blocks = LazyBlocks(self._columns(list(places)), self._client)
            texts: list[list[str]] = blocks.apply(first_texts, 0)
        return texts

    def _first_cells(self, name: str) -> dict[int, Any]:
        if not (places := object_places(self._lazy._meta)):
            return {}
        blocks = LazyBlocks(self._columns(places), self._client)
        with computing(name):
            found = (blocks.apply(first_cells, at) for at in range(len(blocks)))
            return {places[at]: cell for at, cell in next(filter(None, found), {}).items()}

    def _columns(self, places: list[int]) -> Any:
        names = self._lazy.columns
        return self._lazy[list(names[places])] if names.is_unique else self._lazy.iloc[:, places]

    def _opened(self, taken: Taken, label_places: Sequence[int]) -> tuple[LazyBlocks, _Opener]:
        """Return the partitions of just the wanted columns, of which the data's come first."""
        frame = self._columns(list(dict.fromkeys([*taken.places, *label_places])))
        first = taken._replace(places=tuple(range(len(taken.places))))
        return LazyBlocks(frame, self._client), _Opener(
            self.source_fields(taken), list(frame.columns), first
        )

    def _source(
        self, blocks: LazyBlocks, index: int, rows: int, n_bytes: int, opener: _Opener
    ) -> DaskSource:
        return DaskSource(
            **opener.fields,
            shape=(rows, opener.taken.width),
            blocks=blocks,
            index=index,
            source_of=opener,
            block_bytes=n_bytes,
            is_converted=True,
        )


def _bytes_of(partition: Any) -> int:
    return int(partition.memory_usage(deep=True).sum())


def _as_arrow(labels: Any) -> Any:
    """Return a series or an index as an Arrow column, of text if its values have no one type."""
    try:
        return pa.array(labels, from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        return pa.array(labels.astype("string"), from_pandas=True)


def _counts_from(first: int, index: Any) -> bool:
    counted = pa.array(np.arange(first, first + len(index)))
    return not len(index) or (isinstance(index, pa.Array) and index.equals(counted))
