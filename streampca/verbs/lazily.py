"""A lazy input is scored block by block, wherever and whenever its own library computes it."""

import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from streampca.core.arrays import is_dask_array
from streampca.engine.observer import Observer
from streampca.io.readers.frames.pandas_frames import object_places
from streampca.io.readers.libraries import is_arrow_frame, is_dask_frame, is_instance, is_xarray
from streampca.io.sources.dask_blocks import client_of
from streampca.io.sources.source import computing

# This scores some rows. It is given the name of their block, or "" for the trial, which warns.
Score = Callable[[Any, str], Any]

_TRIAL_ROWS, _VALUES_A_BATCH = 64, 1 << 20


def is_on_dask(data: Any) -> bool:
    return is_dask_array(data) or is_dask_frame(data) or (is_xarray(data) and bool(data.chunks))


def is_lazy(data: Any) -> bool:
    kinds = "Table", "RecordBatch", "Array", "ChunkedArray"
    is_held = is_instance(data, "polars", "DataFrame")
    is_held = is_held or any(is_instance(data, "pyarrow", kind) for kind in kinds)
    return is_on_dask(data) or (is_arrow_frame(data) and not is_held)


def computed(result: Any) -> Any:
    """Compute a Dask collection, on the cluster that holds its data if one does."""
    return result.compute(scheduler=client_of(result))


def by_blocks(score: Score, data: Any, row_dimensions: Callable[[], tuple[Any, ...]]) -> Any:
    """Return a lazy result of the input's own kind, after a trial on few rows or none."""
    if is_dask_array(data):
        return _of_array(score, data)
    if is_dask_frame(data):
        return _of_dask_frame(score, data)
    if is_xarray(data):
        return _of_xarray(score, data, row_dimensions())
    if is_instance(data, "polars", "LazyFrame"):
        return _of_polars(score, data)
    return _of_stream(score, data)


def _of_array(score: Score, array: Any) -> Any:
    width = score(np.empty((0, *array.shape[1:])), "").shape[1]
    whole_rows = array.rechunk(dict.fromkeys(range(1, array.ndim), -1))
    return whole_rows.map_blocks(
        partial(_score_block, score),
        chunks=(whole_rows.chunks[0], (width,)),
        drop_axis=list(range(2, array.ndim)),
        meta=np.empty((0, 0)),
        token="streampca-scores",
    )


def _score_block(score: Score, block: Any, block_id: tuple[int, ...] = (0,)) -> Any:
    return score(block, f"Block {block_id[0]} of the array")


def _of_dask_frame(score: Score, frame: Any) -> Any:
    trial = frame._meta
    if object_places(trial):  # only their values tell whether they are vectors
        heads = (computed(each.head(_TRIAL_ROWS, compute=False)) for each in frame.partitions)
        trial = next(filter(len, heads), trial)
    meta = score(trial, "").iloc[:0]
    each = partial(_score_partition, score, meta)
    return frame.map_partitions(each, meta=meta, token="streampca-scores", enforce_metadata=False)


def _score_partition(score: Score, meta: Any, partition: Any, partition_info: Any = None) -> Any:
    name = f"Partition {partition_info['number']} of the frame"
    return score(partition, name) if len(partition) else meta


def _of_xarray(score: Score, data: Any, dimensions: tuple[Any, ...]) -> Any:
    import dask.array

    variables = data.data_vars if hasattr(type(data), "data_vars") else {None: data}
    score = partial(
        _score_decoded, score, {name: each.encoding for name, each in variables.items()}
    )
    scoring = partial(_score_part, score)
    data = data.chunk({name: -1 for name in data.dims if name not in dimensions}).unify_chunks()
    none = data.isel(dict.fromkeys(dimensions, slice(0)))
    trial = score(sys.modules["xarray"].zeros_like(none).compute(), "")
    coordinates = {name: each for name, each in data.coords.items() if name in trial.coords}

    def in_full(empty: Any) -> Any:
        chunks = [data.chunksizes.get(name, (size,)) for name, size in empty.sizes.items()]
        values = dask.array.empty(tuple(map(sum, chunks)), empty.dtype, chunks=tuple(chunks))
        others = {name: each for name, each in empty.coords.items() if name not in coordinates}
        return sys.modules["xarray"].DataArray(values, others, empty.dims, empty.name)

    if is_instance(trial, "xarray", "DataArray"):
        return data.map_blocks(scoring, template=in_full(trial).assign_coords(coordinates))
    template = trial.map(in_full, keep_attrs=True).assign_coords(coordinates)
    limits = {name: each.variable for name, each in trial.items() if not each.ndim}
    each = partial(_without, list(limits), scoring)
    return data.map_blocks(each, template=template.drop_vars(limits)).assign(limits)


def _score_decoded(score: Score, encodings: dict[Any, Any], block: Any, name: str) -> Any:
    """Give a block back its encoding, which tells how its gap markers were packed."""
    block = block.copy(deep=False)
    for variable, encoding in encodings.items():
        (block if variable is None else block[variable]).encoding = encoding
    return score(block, name)


def _without(names: list[str], score: Callable[[Any], Any], block: Any) -> Any:
    return score(block).drop_vars(names)


def _score_part(score: Score, part: Any) -> Any:
    return score(part, "A part of the input")


def _of_polars(score: Score, frame: Any) -> Any:
    has_lists = any(kind.is_nested() for kind in frame.collect_schema().dtypes())
    empty = score((frame.head(_TRIAL_ROWS) if has_lists else frame.clear()).collect(), "").clear()
    return frame.map_batches(
        lambda part: _score_part(score, part) if len(part) else empty,
        schema=empty.schema,
        streamable=True,
        predicate_pushdown=False,
        projection_pushdown=False,
        slice_pushdown=False,
    )


def _of_stream(score: Score, data: Any) -> Any:
    from streampca.io.readers.frames.arrow_frames import no_rows_note
    from streampca.io.readers.frames.batches import batches_of
    from streampca.io.readers.tables.arrow import pa

    frame = batches_of(data, "The frame")
    schema, width = frame.schema, len(frame.schema)
    if pandas := schema.pandas_metadata:  # whose range of row numbers is not that of any one batch
        stored = [each for each in pandas.get("index_columns", ()) if isinstance(each, str)]
        schema = schema.with_metadata({"pandas": json.dumps(pandas | {"index_columns": stored})})

    def scored() -> Iterator[Any]:
        row, step = 0, min(max(_VALUES_A_BATCH // width, 256), 4096)
        with computing("The frame"):
            for batch in filter(len, frame.take(range(width), step)):
                name = f"The frame from row {row} on" if row else ""
                yield score(pa.Table.from_arrays(batch.columns, schema=schema), name)
                row += len(batch)
        if not row:
            Observer(quiet=True).warn(no_rows_note("The frame"))
            yield score(schema.empty_table(), "")

    first = next(parts := scored())
    batches = (
        batch for each in chain([first], parts) for batch in each.cast(first.schema).to_batches()
    )
    return pa.RecordBatchReader.from_batches(first.schema, batches)
