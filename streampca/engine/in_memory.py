"""`Model.transform` and `Model.inverse_transform`: the mapping pass, from objects to an array."""

import tempfile
import uuid
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from streampca.core.arrays import Floats, is_dask_array, zeros
from streampca.core.blas_threads import single_thread
from streampca.core.blocks import is_sparse
from streampca.core.model import Model, projection, reconstruction, widened
from streampca.engine.mapping_pass import tiles_for
from streampca.engine.models import expectations
from streampca.engine.observer import Observer
from streampca.engine.tiling import read_tiles
from streampca.errors import BadValueError
from streampca.options import Options
from streampca.outputs.disk import remove
from streampca.sources.inputs import describe
from streampca.sources.opening import Held
from streampca.sources.scratch import Scratch
from streampca.sources.stack import Segment, Stack

_ACCEPTED = ("sample_axes", "missing", "absent_columns")


def mapped(verb: str, model: Model, rows: Any, given: Mapping[str, Any]) -> Any:
    how, wanted = expectations(verb, model, Options.parse(given, _ACCEPTED))
    if is_dask_array(rows) and rows.ndim == 2 and not how.sample_axes((None, None)):
        each = partial(mapped, verb, model, given=given)
        width = each(np.empty((0, rows.shape[1]))).shape[1]
        whole_rows = rows.rechunk({1: -1})
        return whole_rows.map_blocks(
            each, chunks=(whole_rows.chunks[0], (width,)), meta=np.empty((0, 0))
        )

    as_given = rows.tocsr() if is_sparse(rows) and not how.options.sample_axes else rows
    inputs = describe([Held("The array", as_given)], how, wanted)
    for note in inputs.notes:
        Observer(quiet=True).warn(note)
    fill = np.zeros(len(inputs.columns))
    if how.options.absent_columns == "mean":
        fill = widened(model.data_mean, model.used, len(fill))
    # Named but not made, since few inputs need it and this may be called for each row.
    scratch = Scratch(Path(tempfile.gettempdir(), f"{uuid.uuid4()}.streampca"), lambda *_: 1)
    try:
        stack = Stack.of(inputs.completed(inputs.read(scratch), fill))
        return _results(stack, verb, model, how.options)
    except BadValueError as error:
        raise stack.locate(error).labelled(inputs.columns.described(error.column)) from None
    finally:
        remove(scratch.root)


def _results(rows: Stack, verb: str, model: Model, options: Options) -> Floats:
    affine = reconstruction(model) if verb == "inverse" else projection(model, options.missing)
    results, row = np.empty((rows.rows, len(affine.bias))), 0
    tiles = tiles_for(rows, len(affine.bias))
    lengths = [min(source.read_rows(tiles.rows), source.shape[0]) for source in rows.sources]
    needs = (
        source.buffer_bytes(length) for source, length in zip(rows.sources, lengths, strict=True)
    )
    buffer = zeros((max(needs),), np.uint8)
    scratch, block_rows = affine.new_scratch(tiles), max(*lengths, tiles.rows)
    with single_thread():
        for tile in read_tiles(Segment(0, rows.pieces), tiles.rows, block_rows, buffer):
            try:
                affine.apply_to_tile(tile, results[row : row + tile.shape[0]], scratch)
            except BadValueError as error:
                raise error.moved(row) from None
            row += tile.shape[0]
    return results
