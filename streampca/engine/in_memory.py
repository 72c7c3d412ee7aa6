"""`Model.transform` and `Model.inverse_transform`: the mapping pass, from objects to an array."""

import tempfile
import uuid
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from streampca.core.arrays import is_dask_array
from streampca.core.blocks import is_sparse
from streampca.core.model import Model
from streampca.engine.job import Job
from streampca.engine.mapping_pass import map_here
from streampca.engine.models import expectations
from streampca.engine.observer import Observer
from streampca.engine.request import Request
from streampca.errors import BadValueError
from streampca.option_names import MARKING
from streampca.options import Options
from streampca.outputs.disk import remove
from streampca.sources.inputs import describe
from streampca.sources.opening import Held
from streampca.sources.scratch import Scratch

_ACCEPTED = ("sample_axes", "missing", "absent_columns", "row_mask", "center_by")


def mapped(
    verb: Literal["transform", "inverse"], model: Model, rows: Any, given: Mapping[str, Any]
) -> Any:
    how, wanted = expectations(verb, model, Options.parse(given, _ACCEPTED))
    has_marks = any(given.get(option) is not None for option in MARKING)
    if is_dask_array(rows) and rows.ndim == 2 and not (has_marks or how.sample_axes((None, None))):
        each = partial(mapped, verb, model, given=given)
        width = each(np.empty((0, rows.shape[1]))).shape[1]
        whole_rows = rows.rechunk({1: -1})
        return whole_rows.map_blocks(
            each, chunks=(whole_rows.chunks[0], (width,)), meta=np.empty((0, 0))
        )
    as_given = rows.tocsr() if is_sparse(rows) and not how.options.sample_axes else rows
    items = [Held("The array", as_given)]
    inputs = describe(items, how, wanted)
    request = Request(verb=verb, options=how.options, items=items, inputs=inputs, model=model)
    # Named but not made, since few inputs need it and this may be called for each row.
    scratch = Scratch(Path(tempfile.gettempdir(), f"{uuid.uuid4()}.streampca"), lambda *_: 1)
    try:
        job = Job.of(request, scratch)
        for note in [*inputs.notes, *job.restoring_notes()]:
            Observer(quiet=True).warn(note)
        return map_here(job.stack, job.affine(model))
    except BadValueError as error:
        raise job.stack.locate(error).labelled(inputs.columns.described(error.column)) from None
    finally:
        remove(scratch.root)
