"""A model's own methods return their results, in memory or lazily. They have no plan."""

import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from streampca.bind.describing import describe
from streampca.bind.expectations import reading_of_scores
from streampca.bind.opening import Held, Input, find_inputs
from streampca.bind.prepared import PreparedRows, check_has_rows
from streampca.bind.stored_scores import scores_to_restore
from streampca.core.arrays import Array, Floats, is_dask_array
from streampca.core.blocks import is_sparse
from streampca.core.kernels.blas_threads import single_thread
from streampca.core.model.affine import VALUES
from streampca.core.model.data import Model
from streampca.core.model.diagnostics import contributions_of, monitor_of
from streampca.core.model.monitor import Contributions, Diagnostics, Monitor
from streampca.engine.observer import Collecting, Observer
from streampca.engine.passes.mapping import map_here, tiles_for
from streampca.engine.passes.tiling import tiles_here
from streampca.errors import BadValueError, InputError
from streampca.io.readers.libraries import is_instance, is_xarray
from streampca.options.parsing import parse_options
from streampca.options.table import IN_MEMORY, PER_ROW, Options, accepted_by
from streampca.scoring.projection import Projection
from streampca.storage.disk import Scratch, remove
from streampca.verbs import lazily
from streampca.verbs.direct import keep_if_direct, scores_directly
from streampca.verbs.labelled import diagnostics_of, like_input, scores_on_grid

_KEYWORDS = accepted_by(IN_MEMORY)


@dataclass(frozen=True, eq=False)
class _Scorer:
    """A scorer takes rows through a model. It goes with a lazy input to wherever that is run."""

    direction: type[Projection]
    model: Model
    options: Options

    def plain(self, data: Any, block: str | None = None) -> Floats:
        """Return the results as one matrix, with any T² and SPE in its last columns."""
        with self._mapped(data, block) as (_, records):
            return _joined(records)

    def shaped(self, data: Any, block: str | None = None) -> Any:
        """Return that matrix as a frame or a `DataArray`, which is what their own blocks give."""
        with self._mapped(data, block) as (rows, records):
            if is_xarray(data):
                return scores_on_grid(data, rows, _joined(records))
            return sys.modules["pandas"].DataFrame(_joined(records))

    def labelled(self, data: Any, block: str | None = None) -> Any:
        with self._mapped(data, block) as (rows, records):
            return like_input(data, rows, records, self.monitor)

    @property
    def monitor(self) -> Monitor | None:
        return monitor_of(self.model, self.options.confidence) if self.options.diagnostics else None

    def lazily(self, score: Callable[..., Any], data: Any) -> Any:
        """Do as `by_blocks`, with one of the methods above, and a model that is light to send."""
        light = replace(self, model=replace(self.model, moments=None))
        return lazily.by_blocks(partial(score, light), data, partial(self._row_dimensions, data))

    def maps_by_blocks(self, data: Any) -> bool:
        """Tell whether each block of a lazy input's rows can be mapped without the others."""
        options, (how, _) = self.options, self.direction.reading(self.model, self.options)
        given = options.given_names & {*PER_ROW, "where"}
        if is_dask_array(data):
            return data.ndim > 1 and not (given or how.sample_axes((None,) * data.ndim))
        are_named = all(map(options.names_in, given))
        if is_xarray(data):
            return are_named and not options.where and bool(self._row_dimensions(data))
        return are_named and not how.is_turned

    def _row_dimensions(self, data: Any) -> tuple[str | None, ...]:
        how, wanted = self.direction.reading(self.model, self.options)
        return describe(find_inputs(data), how, wanted).matched[0][0].row_dimensions

    @contextmanager
    def _mapped(self, data: Any, block: str | None) -> Iterator[tuple[PreparedRows, Array]]:
        with _opened(self.direction, self.model, data, self.options, block) as projection:
            affine = projection.affine(self.model)
            if self.direction is Projection and not self.options.given_names and block is None:
                keep_if_direct(self.model, data, projection.rows, affine)
            yield projection.rows, map_here(projection.rows.stack, affine)


def mapped(
    direction: type[Projection],
    model: Model,
    rows: Any,
    given: Mapping[str, Any],
    labelled: bool = False,
) -> Any:
    """Return the scores of `rows`, or the rows that they stand for. A Dask array stays lazy."""
    is_usual = direction is Projection and not given
    if is_usual and (scores := scores_directly(model, rows)) is not None:
        return scores
    options = parse_options(given, accepted_by("inverse") if direction.is_inverse else _KEYWORDS)
    scorer = _Scorer(direction, model, options)
    if is_dask_array(rows) and (labelled or rows.ndim == 2) and scorer.maps_by_blocks(rows):
        return scorer.lazily(_Scorer.plain, rows)
    return _labelled(scorer, rows) if labelled else _plain(scorer, rows)


def diagnosed(model: Model, rows: Any, given: Mapping[str, Any]) -> tuple[Floats, Diagnostics]:
    """Return the scores of `rows`, and their T² and SPE."""
    scorer, monitor = _diagnosing(model, given)
    found = _plain(scorer, rows)
    return found[:, :-2], diagnostics_of(monitor, *found[:, -2:].T.copy())


def diagnostics(model: Model, rows: Any, given: Mapping[str, Any], labelled: bool) -> Any:
    """Return the T² and SPE of `rows`. Those of a Dask array are all that leaves its cluster."""
    scorer, monitor = _diagnosing(model, given)
    if is_dask_array(rows) and scorer.maps_by_blocks(rows):
        both = scorer.lazily(_Scorer.plain, rows)[:, -2:].T
        return diagnostics_of(monitor, *(both if labelled else lazily.computed(both)))
    return _labelled(scorer, rows) if labelled else diagnosed(model, rows, given)[1]


def _diagnosing(model: Model, given: Mapping[str, Any]) -> tuple[_Scorer, Monitor]:
    accepted = (*_KEYWORDS, "diagnostics", "confidence")
    options = parse_options({**given, "diagnostics": True}, accepted)
    return _Scorer(Projection, model, options), monitor_of(model, options.confidence)


def _labelled(scorer: _Scorer, rows: Any) -> Any:
    if not lazily.is_lazy(rows):
        return scorer.labelled(rows)
    if scorer.maps_by_blocks(rows):
        return scorer.lazily(_Scorer.labelled, rows)
    if is_dask_array(rows) or is_xarray(rows):
        return scorer.labelled(rows)
    raise InputError(
        "A lazy frame is scored a part at a time, so its options must name its columns rather than "
        "give values, and its samples must be its rows. Change them, or collect it first."
    )


def _plain(scorer: _Scorer, rows: Any) -> Floats:
    """Return the results in NumPy. A Dask collection's are made where its blocks are."""
    is_forward = scorer.direction is Projection
    if not (is_forward and lazily.is_on_dask(rows) and scorer.maps_by_blocks(rows)):
        return scorer.plain(rows)
    if is_dask_array(rows):
        return np.asarray(lazily.computed(scorer.lazily(_Scorer.plain, rows)))
    found = np.array(lazily.computed(scorer.lazily(_Scorer.shaped, rows)))
    return found.reshape(-1, found.shape[-1])


def contributions(model: Model, rows: Any, given: Mapping[str, Any]) -> Contributions:
    """Return each column's share of the T² and SPE of one row, or of each of several."""
    if is_instance(rows, "pandas", "Series"):
        return _first(contributions(model, rows.to_frame().T.infer_objects(), given))
    if not is_sparse(rows) and _is_one_row(rows, model):
        rows = rows.expand_dims("row") if hasattr(rows, "dims") else rows[None]
        return _first(contributions(model, rows, given))
    options = parse_options(given, _KEYWORDS).updated({"diagnostics": True})
    with _opened(Projection, model, rows, options) as projection, single_thread():
        stack, affine = projection.rows.stack, projection.affine(model)
        tiles, centred = (
            tiles_for(stack, stack.columns),
            np.full((stack.rows, stack.columns), np.nan),
        )
        scratch = affine.new_scratch(replace(tiles, dense=True))
        for count, tile in tiles_here(stack, tiles):
            try:
                dense = tile.values.toarray() if is_sparse(tile.values) else tile.values
                found = affine.map(dense, scratch)
            except BadValueError as error:
                raise tile.placed(error) from None
            if found.dropped is not None:
                found.shifted.dense[found.dropped] = np.nan
            kept = np.arange(count) if tile.kept is None else tile.kept
            centred[tile.first_row + kept] = found.shifted.dense
        return contributions_of(model, centred[:, model.used] - model.mean_remainder)


@contextmanager
def opened_scores(
    model: Model,
    scores: Any,
    carried: Sequence[str],
    observer: Observer | None = None,
    unfold: bool = False,
) -> Iterator[PreparedRows]:
    """Open a model's scores as they are stored, with those of `carried` that lie beside them.

    `unfold` is whether the caller wants their grid, and so any doubts about it.
    """
    how, wanted = reading_of_scores(model, Options(unfold=unfold))
    how = replace(
        how,
        options=how.options.updated({"center_by": None, "regress_out": None}),
        carried=tuple(carried),
    )
    inputs = describe(inputs_here(scores, how.options), how, wanted)
    with scratch_here() as scratch:
        rows = scores_to_restore(inputs, model, scratch)
        with reading_here(rows, observer):
            check_has_rows(rows)
            yield rows


def inputs_here(data: Any, options: Options) -> list[Input]:
    """Find inputs, with a sparse matrix converted in memory rather than in scratch space."""
    return find_inputs(data.tocsr() if is_sparse(data) and not options.sample_axes else data)


@contextmanager
def scratch_here() -> Iterator[Scratch]:
    """Yield temporary space for converting inputs, with no budget."""
    # It is named but not made, since few inputs need it and this may be called for each row.
    scratch = Scratch(Path(tempfile.gettempdir(), f"{uuid.uuid4()}.streampca"), lambda *_: 1)
    try:
        yield scratch
    finally:
        remove(scratch.root)


@contextmanager
def reading_here(rows: PreparedRows, observer: Observer | None = None) -> Iterator[None]:
    """Surround reading in this thread: warn first, place any bad value, and check for changes."""
    (observer or Observer(quiet=True)).warn(
        *rows.inputs.notes, *rows.stack.notes(), *rows.row_notes
    )
    try:
        yield
    except BadValueError as error:
        raise rows.stack.locate(error).labelled(rows.columns.described(error.column)) from None
    rows.stack.check_unchanged()


@contextmanager
def _opened(
    direction: type[Projection], model: Model, data: Any, options: Options, block: str | None = None
) -> Iterator[Projection]:
    """Open rows for a model. A `block` of a lazy input has that name, and repeats no warning."""
    items = inputs_here(data, options)
    if block:
        items = [Held(block, each.array) for each in items if isinstance(each, Held)]
    inputs = describe(items, *direction.reading(model, options))
    observer = Collecting(quiet=True) if block else Observer(quiet=True)
    with scratch_here() as scratch:
        projection = direction.open(replace(inputs, may_be_empty=block is not None), model, scratch)
        with reading_here(projection.rows, observer):
            observer.warn(*projection.step_notes())
            yield projection


def _joined(records: Array) -> Floats:
    names = records.dtype.names or ()
    return np.column_stack([records[name] for name in names]) if names[1:] else records[VALUES]


def _is_one_row(rows: Any, model: Model) -> bool:
    shape, grid = getattr(rows, "shape", ()), model.selection.grid
    return len(shape) == 1 or bool(grid and shape == grid.shape)


def _first(found: Contributions) -> Contributions:
    return Contributions(found.t2[0], found.spe[0])
