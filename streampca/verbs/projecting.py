"""The verbs `transform` and `inverse`, which take inputs through a model that exists already."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from streampca import wording
from streampca.bind.inputs import Inputs, bind
from streampca.bind.opening import Chosen, chosen_inputs, find_inputs
from streampca.bind.prepared import PreparedRows, check_has_rows
from streampca.bind.stream import Stream
from streampca.core.arrays import ABSENT
from streampca.core.model.data import Model
from streampca.engine.plan import Stage
from streampca.errors import InputError
from streampca.findings import Finding, finding
from streampca.fitting.provenance import gap_notes, left_out_notes, shrinkage_notes
from streampca.fitting.recentring import Recentring
from streampca.io.writers.model_file import load_model
from streampca.options.readers import PathLike
from streampca.options.table import Options
from streampca.scoring.destination import Destination
from streampca.scoring.scorer import Reconstruction, Scorer
from streampca.storage import paths
from streampca.verbs.job import Caller, DryRun, Outcome, Outputs, Workspace, job_identity


def project(
    direction: type[Scorer],
    model: Model | PathLike,
    data: Any,
    output: PathLike,
    options: Options,
    caller: Caller,
) -> Outcome | DryRun | None:
    """Write the scores of `data`, or the rows that they stand for, as `direction` has it.

    The result is None if `--shard` leaves this run no input.
    """
    destination, model_address = Destination.named(output, options), None
    if not isinstance(model, Model):
        place = paths.single(model)
        model, model_address = load_model(place, with_moments=False), place.address
    spec = direction.spec(model, options)
    found = find_inputs(data)
    chosen = chosen_inputs(found, spec)
    destination = destination.for_inputs(chosen.items)
    notes = destination.leftover_notes(data, found)
    if options.shard:
        chosen, destination, own_notes = _share(chosen, destination, *options.shard)
        notes += own_notes
    if not chosen.items:
        caller.observer.note(finding("shard.idle"))
        return None
    Outputs(options, destination, model_address=model_address).check_before_describing(chosen.items)
    inputs = replace(bind(chosen, spec), may_be_empty=bool(options.shard))
    outputs = Outputs(
        options, destination.without_empty(chosen.items, inputs.items), model_address=model_address
    )
    return project_inputs(direction, model, inputs, outputs, caller, notes)


transform, inverse = partial(project, Scorer), partial(project, Reconstruction)


def project_inputs(
    direction: type[Scorer],
    model: Model,
    inputs: Inputs,
    outputs: Outputs,
    caller: Caller,
    notes: Sequence[Finding] = (),
) -> Outcome | DryRun:
    """Carry on from described inputs, which is where a nightly job comes in with its own."""
    destination = outputs.destination
    assert destination is not None
    with Workspace(outputs, caller) as workspace:
        workspace.claim(inputs)
        scorer = direction.open(inputs, model, workspace.scratch())
        rows = scorer.rows
        if not destination.stems:
            check_has_rows(rows)
        runner = workspace.runner(rows, job_identity(direction.title, rows, model.id))

        def scoring(rows: PreparedRows) -> list[Stage]:
            return [replace(scorer, rows=rows).map_pass(destination)]

        recentring = Recentring(rows, model, scoring) if inputs.options.recenter else None
        plan = recentring.plan(runner) if recentring else runner.plan(scoring(rows), rows)
        workspace.check_room(plan, rows)
        notes = [*scorer.notes(model), *notes, *destination.label_notes(rows)]
        if outputs.options.dry_run:
            caller.observer.note(*notes, *plan.notes(), allowing=inputs.answers)
            return DryRun.of(replace(plan, n_components=scorer.n_components), rows)

        with workspace.running(runner, rows, notes):
            caller.observer.note(*left_out_notes(model))
            if not direction.is_inverse and not {*rows.stack.origins()} & {*model.inputs}:
                present = rows.opened[0].match.take[model.used] != ABSENT
                caller.observer.note(*shrinkage_notes(model, present))
            if recentring:
                recentred, prepared = recentring.run(runner)
                scorer = replace(scorer, rows=prepared, recentred=recentred)
            delivered = scorer.run(model, destination, runner)
        counts, stack, masked = delivered.counts, rows.stack, rows.stack.masked
    caller.observer.note(
        *gap_notes(
            model, inputs.options.missing, counts.rows_dropped, stack.rows, counts.values_imputed
        )
    )
    if direction.is_inverse and masked:
        ungrouped = wording.count(masked, "row")
        caller.observer.note(finding("unknown-groups", count=ungrouped))
    own_counts = {
        **rows.exclusions(),
        "rows": stack.rows,
        "rows_dropped": counts.rows_dropped,
        "rows_masked": masked,
        "values_imputed": counts.values_imputed,
    }
    return Outcome(model, runner.peak_bytes, outputs, inputs, 0, delivered, own_counts)


def _share(
    chosen: Chosen, destination: Destination, index: int, count: int
) -> tuple[Chosen, Destination, list[Finding]]:
    """Return one shard's inputs and outputs, and a warning if its one output is only a part."""
    items = chosen.items
    if isinstance(items[0], Stream):
        raise InputError("--shard divides a list of inputs, and a stream is none. Give paths.")
    share = slice(len(items) * index // count, len(items) * (index + 1) // count)
    details = {"own": len(items[share]), "count": wording.count(len(items), "input")}
    note = finding("shard.partial", output=destination.target, index=index, shards=count, **details)
    notes = [note] if count > 1 and not destination.stems else []
    own = chosen._replace(items=items[share], files=chosen.files[share])
    return own, replace(destination, stems=destination.stems[share]), notes
