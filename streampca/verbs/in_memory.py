"""A model's own methods: results in memory, or lazily for a lazy input.

Each call, and each block of a lazy input, goes through a `Scorer` as a file's rows do.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from streampca.bind.axes import chosen_axes
from streampca.bind.inputs import bind
from streampca.bind.opening import Held, find_inputs
from streampca.core.arrays import Floats, as_dense, is_dask_array, is_sparse
from streampca.core.kernels.libraries import single_thread
from streampca.core.model.affine import Monitor
from streampca.core.model.data import Model, answers_of
from streampca.core.model.diagnostics import (
    Contributions,
    Diagnostics,
    contributions_of,
    limit_notes,
    monitor_of,
)
from streampca.engine import machine
from streampca.engine.executors.threads import Threads
from streampca.engine.observer import Collecting, Observer
from streampca.engine.passes.mapping import tiles_for
from streampca.engine.passes.tiling import reader_here, tiles_here
from streampca.engine.runner import Runner
from streampca.errors import BadValueError, InputError
from streampca.fitting.recentring import Recentring
from streampca.io.labelled import LabelledArray
from streampca.io.objects import Results, adapter_of, is_instance, is_lazy, is_on_dask, is_xarray
from streampca.options.parsing import called_from_python, checked, parse_options
from streampca.options.table import IN_MEMORY, PER_ROW, Options, Role, accepted_by, with_role
from streampca.scoring.direct import keep_if_direct, scores_directly
from streampca.scoring.scorer import Reconstruction, Scorer, diagnostics_in
from streampca.verbs.job import Caller, Outputs, Workspace
from streampca.verbs.reading import held_inputs, reading_here

_KEYWORDS = accepted_by(IN_MEMORY)
_CONTRIBUTION_COPIES = 6  # of the rows in float64: centred, cut, and twice over for each measure


def transform(model: Model, rows: Any, given: Mapping[str, Any], labelled: bool) -> Any:
    """Return the scores of `rows`."""
    is_usual = all(value is None or name == "workers" for name, value in given.items())
    if (workers := given.get("workers")) is not None:
        checked("workers", workers)
    if is_usual and (scores := scores_directly(model, rows)) is not None:
        return scores
    return _Call(Scorer, model, parse_options(given, _KEYWORDS)).result(rows, labelled)


def inverse(model: Model, scores: Any, given: Mapping[str, Any], labelled: bool) -> Any:
    """Return the rows that `scores` stand for."""
    options = parse_options(given, accepted_by("inverse"))
    return _Call(Reconstruction, model, options).result(scores, labelled)


def diagnostics(model: Model, rows: Any, given: Mapping[str, Any], labelled: bool) -> Any:
    """Return the T² and SPE of `rows`: as their own kind of object, or as `Diagnostics`."""
    call, monitor = _diagnosing(model, given)
    answers = call.options.answers | answers_of(model)
    Observer(quiet=True).note(*limit_notes(model, monitor.confidence), allowing=answers)
    found = call.result(rows, labelled) if labelled or is_on_dask(rows) else call.matrix(rows)
    is_matrix = isinstance(found, np.ndarray) or is_dask_array(found)
    return diagnostics_in(found, monitor) if is_matrix else found


def diagnosed(model: Model, rows: Any, given: Mapping[str, Any]) -> tuple[Floats, Diagnostics]:
    """Return the scores of `rows`, and their T² and SPE, in NumPy whatever `rows` is."""
    call, monitor = _diagnosing(model, given)
    found = call.result(rows, labelled=False) if is_on_dask(rows) else call.matrix(rows)
    found = adapter_of(found).computed(found) if is_dask_array(found) else found
    return found[:, :-2], diagnostics_in(found, monitor)


def contributions(model: Model, rows: Any, given: Mapping[str, Any]) -> Contributions:
    """Return each column's share of the T² and SPE of one row, or of each of several."""
    if is_instance(rows, "pandas", "Series"):
        return _first(contributions(model, rows.to_frame().T.infer_objects(), given))
    if not is_sparse(rows) and _is_one_row(rows, model):
        rows = rows.expand_dims("row") if hasattr(rows, "dims") else rows[None]
        return _first(contributions(model, rows, given))
    options = parse_options(given, _KEYWORDS).updated({"diagnostics": True})
    with _Call(Scorer, model, options).opened(rows) as (scorer, new_runner), single_thread():
        stack, affine = scorer.rows.stack, scorer.affine(model)
        tiles = tiles_for(stack, stack.columns)
        if options.memory or stack.rows > tiles.rows:
            values = _CONTRIBUTION_COPIES * stack.rows * stack.columns
            reading = reader_here(stack, tiles).buffer_bytes
            new_runner().budget.check_fits(stack.name, 8 * values + reading)
        centred = np.full((stack.rows, stack.columns), np.nan)
        scratch = affine.new_scratch(replace(tiles, dense=True))
        with reading_here(scorer.rows, Collecting(quiet=True)):
            for count, tile in tiles_here(stack, tiles):
                try:
                    dense = as_dense(tile.values)
                    found = affine.map(dense, scratch)
                except BadValueError as error:
                    raise tile.placed(error) from None
                if found.dropped is not None:
                    found.shifted.dense[found.dropped] = np.nan
                kept = np.arange(count) if tile.kept is None else tile.kept
                centred[tile.first_row + kept] = found.shifted.dense
        return contributions_of(
            model, centred[:, model.used] - (scorer.recentred or model).mean_remainder
        )


@dataclass(frozen=True, eq=False)
class _Call:
    """One call of a model's method. It goes with a lazy input to wherever that is computed."""

    direction: type[Scorer]
    model: Model
    options: Options

    def result(self, data: Any, labelled: bool) -> Any:
        """Return a matrix or, if `labelled`, an object like `data`. It is lazy if `data` is."""
        if is_lazy(data) and (axes := self._block_axes(data)) is not None:
            options = self.options.updated({"workers": self.options.workers or 1})
            light = _Call(self.direction, replace(self.model, moments=None), options)
            return adapter_of(data).map_blocks(data, light.results, axes, labelled)
        if not labelled:
            return self.matrix(data)
        if is_lazy(data) and not (is_dask_array(data) or is_xarray(data)):
            raise InputError(
                "A lazy frame is scored a part at a time, so its options must name its columns "
                "rather than give values, and its samples must be its rows. Change them, or "
                "collect it first."
            )
        return self._labelled(data)

    def matrix(self, data: Any) -> Floats:
        """Return the results in NumPy, with any T² and SPE in the last two columns."""
        with self.opened(data) as (scorer, new_runner):
            affine = scorer.affine(self.model)
            if self.direction is Scorer and self.options.given_names <= {"workers"}:
                keep_if_direct(self.model, data, scorer.rows, affine)
            return scorer.in_memory(affine, new_runner)

    @called_from_python  # since a lazy input's blocks are scored after the call has returned
    def results(self, data: Any, block: str | None = None) -> Results:
        """Return the results, with their labels read into memory."""
        with self.opened(data, block) as (scorer, new_runner):
            affine = scorer.affine(self.model)
            return scorer.results(scorer.in_memory(affine, new_runner), affine.monitor)

    @contextmanager
    def opened(
        self, data: Any, block: str | None = None
    ) -> Iterator[tuple[Scorer, Callable[[], Runner]]]:
        """Bind rows to the model. A lazy input's `block` has that name, and repeats no warning."""
        options, observer = self.options, Collecting(quiet=True) if block else Observer(quiet=True)
        caller = Caller(observer, machine.resident_bytes(), Threads(options.workers))
        items = held_inputs(data, options)
        if block:
            items = [Held(block, each.array) for each in items if isinstance(each, Held)]
        inputs = bind(items, self.direction.spec(self.model, options))
        inputs = replace(inputs, may_be_empty=block is not None)
        with Workspace(Outputs(options), caller) as workspace:
            scorer = self.direction.open(inputs, self.model, workspace.scratch())
            rows = scorer.rows
            observer.note(*scorer.notes(self.model), allowing=inputs.answers)
            if options.recenter:
                recentring = Recentring(rows, self.model, lambda _: ())
                recentring.plan(runner := workspace.runner(rows))
                recentred, rows = recentring.run(runner)
                scorer = replace(scorer, rows=rows, recentred=recentred)
            yield scorer, partial(workspace.runner, rows)

    def _labelled(self, data: Any) -> Any:
        results, adapter = self.results(data), adapter_of(data)
        if hasattr(adapter, "wrap"):
            return adapter.wrap(data, results)
        if results.labels:
            raise InputError(
                "The input is not one frame or DataArray, which labelled results could be like. "
                "Write them with streampca.transform, which keeps the labels."
            )
        return results.matrix

    def _block_axes(self, data: Any) -> tuple[Any, ...] | None:
        """Return a lazy input's sample axes, or None if a block cannot be scored by itself."""
        options, spec = self.options, self.direction.spec(self.model, self.options)
        if options.recenter:
            return None
        given = options.given_names & {*PER_ROW, *with_role(Role.FILTER)}
        if is_dask_array(data):
            if given or data.ndim < 2:
                return None
            bare = LabelledArray(name="The array", shape=data.shape, open=lambda axes: [])
            return chosen_axes(bare, spec)[0].sample
        if not all(map(options.names_in, given)):
            return None
        if not is_xarray(data):
            return None if spec.turns_tables else (0,)
        dimensions = bind(find_inputs(data), spec).first.row_table.dimensions
        return dimensions if dimensions and not options.uses(Role.FILTER) else None


def _diagnosing(model: Model, given: Mapping[str, Any]) -> tuple[_Call, Monitor]:
    accepted = (*_KEYWORDS, "diagnostics", "confidence")
    options = parse_options({**given, "diagnostics": True}, accepted)
    return _Call(Scorer, model, options), monitor_of(model, options.confidence)


def _is_one_row(rows: Any, model: Model) -> bool:
    shape, grid = getattr(rows, "shape", ()), model.selection.grid
    return len(shape) == 1 or bool(grid and shape == grid.shape)


def _first(found: Contributions) -> Contributions:
    return Contributions(found.t2[0], found.spe[0])
