"""Jobs whose results stay in memory, as those of `Model.transform` do. They have no plan."""

import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from streampca.core.arrays import Floats, is_dask_array
from streampca.core.blocks import Block, is_sparse
from streampca.core.kernels.blas_threads import single_thread
from streampca.core.model.affine import VALUES
from streampca.core.model.data import Model
from streampca.core.model.diagnostics import contributions_of, limit_notes
from streampca.core.model.monitor import MEASURES, Contributions, Diagnostics
from streampca.core.prepare.steps import NO_STEPS
from streampca.engine.job import Job
from streampca.engine.models import expectations
from streampca.engine.observer import Observer
from streampca.engine.passes.mapping import map_here, tiles_for
from streampca.engine.passes.tiling import tiles_here
from streampca.engine.request import Request
from streampca.errors import BadValueError
from streampca.formats.matrix import Reading
from streampca.formats.objects import is_instance
from streampca.inputs.describing import describe
from streampca.inputs.matching import Wanted
from streampca.inputs.opening import find_inputs
from streampca.options.parsing import parse_options
from streampca.options.table import IN_MEMORY, PER_ROW, Options, accepted_by
from streampca.storage.disk import remove
from streampca.storage.scratch import Scratch
from streampca.verbs.checks import check_rows, check_stamps

Verb = Literal["transform", "inverse"]

_ACCEPTED = accepted_by(IN_MEMORY)


def mapped(verb: Verb, model: Model, rows: Any, given: Mapping[str, Any]) -> Any:
    how, wanted = expectations(verb, model, parse_options(given, _ACCEPTED))
    has_marks = any(given.get(option) is not None for option in PER_ROW)
    if is_dask_array(rows) and rows.ndim == 2 and not (has_marks or how.sample_axes((None, None))):
        each = partial(mapped, verb, model, given=given)
        width = each(np.empty((0, rows.shape[1]))).shape[1]
        whole_rows = rows.rechunk({1: -1})
        return whole_rows.map_blocks(
            each, chunks=(whole_rows.chunks[0], (width,)), meta=np.empty((0, 0))
        )
    with opened(rows, how, wanted, verb, model) as job:
        check_stamps(job)
        return map_here(job.stack, job.affine(model))[VALUES]


def diagnostics(model: Model, rows: Any, given: Mapping[str, Any]) -> Diagnostics:
    for note in limit_notes(model):
        Observer(quiet=True).warn(note)
    return diagnosed(model, rows, given)[1]


def diagnosed(model: Model, rows: Any, given: Mapping[str, Any]) -> tuple[Floats, Diagnostics]:
    """With the scores."""
    options = parse_options(
        {**given, "diagnostics": True}, (*_ACCEPTED, "diagnostics", "confidence")
    )
    with opened(rows, *expectations("transform", model, options), "transform", model) as job:
        affine = job.affine(model)
        records = map_here(job.stack, affine)
    assert affine.monitor is not None
    t2, spe = (records[name].copy() for name in MEASURES)
    limits = affine.monitor.limits
    return records[VALUES], Diagnostics(t2, spe, limits["t2"], limits["spe"], options.confidence)


def contributions(model: Model, rows: Any, given: Mapping[str, Any]) -> Contributions:
    if is_instance(rows, "pandas", "Series"):
        return _first(contributions(model, rows.to_frame().T.infer_objects(), given))
    if not is_sparse(rows) and _is_one_row(rows, model):
        return _first(
            contributions(
                model, rows.expand_dims("row") if hasattr(rows, "dims") else rows[None], given
            )
        )
    how, wanted = expectations("transform", model, parse_options(given, _ACCEPTED))
    with opened(rows, how, wanted, "transform", model) as job, single_thread():
        stack, affine = job.stack, job.affine(model)
        tiles, centred = tiles_for(stack, stack.columns), np.empty((stack.rows, stack.columns))
        centred[...] = np.nan
        scratch = affine.new_scratch(replace(tiles, dense=True))
        for count, tile in tiles_here(stack, tiles):
            try:
                found = affine.map(_dense(tile.values), scratch)
            except BadValueError as error:
                raise tile.placed(error) from None
            if found.dropped is not None:
                found.shifted.dense[found.dropped] = np.nan
            kept = np.arange(count) if tile.kept is None else tile.kept
            centred[tile.first_row + kept] = found.shifted.dense
        return contributions_of(model, centred[:, model.used] - model.mean_remainder)


def opened(
    data: Any,
    how: Reading,
    wanted: Wanted | None,
    verb: Verb = "transform",
    model: Model | None = None,
    observer: Observer | None = None,
) -> AbstractContextManager[Job]:
    """Without a model, the job's rows are just as they are stored."""
    items = find_inputs(data.tocsr() if is_sparse(data) and not how.options.sample_axes else data)
    inputs = describe(items, how, wanted)
    request = Request(verb=verb, options=how.options, items=items, inputs=inputs, model=model)
    return opened_request(request, observer or Observer(quiet=True))


@contextmanager
def opened_request(request: Request, observer: Observer) -> Iterator[Job]:
    inputs = request.inputs
    # Named but not made, since few inputs need it and this may be called for each row.
    scratch = Scratch(Path(tempfile.gettempdir(), f"{uuid.uuid4()}.streampca"), lambda *_: 1)
    try:
        job = Job.of(request, scratch)
        for note in [*inputs.notes, *job.rows.notes(), *job.restoring_notes()]:
            observer.warn(note)
        try:
            yield job
        except BadValueError as error:
            raise job.rows.locate(error).labelled(inputs.columns.described(error.column)) from None
        job.rows.check_unchanged()
    finally:
        remove(scratch.root)


@contextmanager
def opened_scores(
    model: Model, scores: Any, carried: Sequence[str], observer: Observer | None = None
) -> Iterator[Job]:
    """The model's scores as they are stored, with those of `carried` that lie beside them."""
    how, wanted = expectations("inverse", model, Options())
    options = how.options.updated({"center_by": None})
    how = replace(how, options=options, carried=tuple(carried))
    with opened(scores, how, wanted, "inverse", replace(model, steps=NO_STEPS), observer) as job:
        check_rows(replace(job, model=model))
        yield job


def _dense(block: Block) -> Block:
    return block.toarray() if is_sparse(block) else block


def _is_one_row(rows: Any, model: Model) -> bool:
    shape, grid = getattr(rows, "shape", ()), model.selection.grid
    return len(shape) == 1 or bool(grid and shape == grid.shape)


def _first(found: Contributions) -> Contributions:
    return Contributions(found.t2[0], found.spe[0])
