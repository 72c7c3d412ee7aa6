"""The verb `recall`: how many of a row's nearest neighbours its scores still find."""

from dataclasses import replace
from typing import Any

import numpy as np

from streampca import wording
from streampca.bind.inputs import bind
from streampca.bind.opening import find_inputs
from streampca.bind.prepared import check_has_rows, steps_of
from streampca.bind.spec import Spec
from streampca.core.arrays import Array
from streampca.core.model.data import Model
from streampca.core.model.neighbours import METRICS, NEIGHBOURS, QueryReduction, SearchReduction
from streampca.engine import machine
from streampca.engine.passes.mapping import tiles_for
from streampca.engine.passes.summing import SumPass
from streampca.errors import InputError
from streampca.findings import Finding, finding
from streampca.io.sources.stack import Piece, Stack
from streampca.io.writers.model_file import as_model
from streampca.options.readers import PathLike
from streampca.options.table import Options
from streampca.scoring.scorer import Scorer
from streampca.verbs.job import Caller, Outputs, Workspace
from streampca.verbs.summaries import Record

_MOST_HALVINGS = 6  # from the top of the ladder
_COST_OF_CENTRING = 0.02  # in recall, past which it is worth a warning


def recall(given: Model | PathLike, data: Any, options: Options, caller: Caller) -> Record:
    """Search `data` for a sample of its own rows, and return the recall for a ladder of counts."""
    model = as_model(given)
    inputs = bind(find_inputs(data), Spec.for_rows(model, options))
    with Workspace(Outputs(options), caller) as workspace:
        workspace.claim(inputs)
        opened = Scorer.open(inputs, model, workspace.scratch()).rows
        rows = replace(opened, steps=steps_of(model, inputs))  # with none left to the affine map
        check_has_rows(rows)
        projection, stack, ladder = Scorer(rows, model.n_components), rows.stack, _ladder(model)
        affine, tiles = projection.affine(model), tiles_for(stack, model.n_components)

        # The queries are read first, from just the stretches of rows that hold some.
        numbers = _sampled(stack, options.queries, options.seed)
        _check_enough(stack.rows - stack.masked, stack)
        stretches, places = _around(stack, numbers, tiles.rows)
        gathering = SumPass(
            name="queries",
            title="Queries",
            rows=stretches,
            reduction=QueryReduction(tiles, affine, places),
        )
        search = SearchReduction(tiles, affine, ladder, len(numbers))
        searching = SumPass(name="search", title="Search", rows=stack, reduction=search)
        runner = workspace.runner(rows)
        runner.plan([gathering, searching], rows)
        workspace.start(runner, rows, projection.notes(model))
        with rows.explaining_errors():
            queries = runner.sum(gathering)
            queries = replace(queries, rows=numbers[places.searchsorted(queries.rows)])
            if not len(queries.rows):
                raise InputError(
                    f"Every query in {stack.name} has gaps. Give --missing mean, or more --queries."
                )
            found = runner.sum(replace(searching, reduction=replace(search, queries=queries)))
        stack.check_unchanged()
    _check_enough(found.searched, stack)
    rungs = [
        {"n_components": count, **dict(zip(METRICS, shares, strict=True))}
        for count, shares in zip(ladder, found.recall().tolist(), strict=True)
    ]
    caller.observer.note(*_centring_notes(model, rungs[-1]))
    return {
        "model_id": model.id,
        "rows": found.searched,
        "rows_left_out": stack.rows - found.searched,
        "queries": len(queries.rows),
        "neighbours": NEIGHBOURS,
        "recall": rungs,
        "peak_memory_bytes": machine.peak_resident_bytes(),
        "predicted_peak_memory_bytes": runner.peak_bytes,
    }


def recall_text(record: Record) -> str:
    lines = [
        f"{each['n_components']:>10,}  {each['cosine']:>6.3f}  {each['inner_product']:>13.3f}  "
        f"{each['distance']:>8.3f}"
        for each in record["recall"]
    ]
    left_out = (
        f" ({count:,} more are masked or have gaps)" if (count := record["rows_left_out"]) else ""
    )
    searched = f"{record['queries']:,} queries among {record['rows']:,} rows{left_out}"
    title = f"Recall@{record['neighbours']} of {searched}"
    return "\n".join([title, "", "Components  Cosine  Inner product  Distance", *lines])


def _ladder(model: Model) -> tuple[int, ...]:
    """Return the powers of two up to the model's count. Rotated scores have no leading ones."""
    count = model.n_components
    if model.varimax is not None or model.rotation is not None:
        return (count,)
    powers = [1 << power for power in range((count - 1).bit_length())]
    return *powers[-_MOST_HALVINGS:], count


def _sampled(rows: Stack, count: int, seed: int) -> Array:
    """Return the numbers of up to `count` rows that are not masked, in order."""
    usable = rows.rows - rows.masked
    ranks = np.sort(np.random.default_rng(seed).choice(usable, min(count, usable), replace=False))
    if not rows.masked:
        return ranks
    numbers, first_row, first_rank = [], 0, 0
    for row_info in rows.row_info():
        own = first_row + np.flatnonzero(row_info["weight"] > 0)
        start, stop = ranks.searchsorted([first_rank, first_rank + len(own)])
        numbers.append(own[ranks[start:stop] - first_rank])
        first_row, first_rank = first_row + len(row_info), first_rank + len(own)
    return np.concatenate(numbers)


def _around(rows: Stack, numbers: Array, tile_rows: int) -> tuple[Stack, Array]:
    """Return each band's rows from the first of `numbers` to the last, and where those are."""
    bands = np.array([rows.band_start(number, tile_rows) for number in numbers.tolist()])
    pieces: list[Piece] = []
    places, done = [], 0
    for own in np.split(numbers, np.flatnonzero(np.diff(bands)) + 1):
        stretch = rows.between(int(own[0]), int(own[-1]) + 1)
        pieces += stretch.pieces
        places.append(done + own - own[0])
        done += stretch.rows
    return Stack(pieces, rows.steps), np.concatenate(places)


def _check_enough(usable: int, rows: Stack) -> None:
    if usable <= NEIGHBOURS + 1:
        raise InputError(
            f"{rows.name} has {wording.count(usable, 'row')} to search, so any {NEIGHBOURS} "
            "neighbours would be the right ones. Give more rows."
        )


def _centring_notes(model: Model, top: Record) -> list[Finding]:
    """Warn if the searches that depend on the origin do worse than the one that does not."""
    worse = [name for name in METRICS if top[name] < top["distance"] - _COST_OF_CENTRING]
    note = finding("centred-search", measures=" and the ".join(worse).replace("_", " "))
    return [note] if worse and model.options["center"] else []
