"""The verb `merge` pools the moments of finished models, and solves again."""

from collections.abc import Sequence
from functools import partial

from streampca.bind.notes import dataset_notes, units_notes
from streampca.core.labels.columns import Columns
from streampca.core.model.data import Model
from streampca.core.reductions.moments import Moments, absorb_any
from streampca.core.solve.covariance import scaling_of, solve, solve_bytes
from streampca.core.solve.scaling import check_solvable, most_components
from streampca.engine.checkpoint import State
from streampca.engine.observer import Observer
from streampca.engine.plan import Budget, Plan
from streampca.errors import InputError
from streampca.fitting.fit import finished, finishing_bytes
from streampca.fitting.provenance import Provenance
from streampca.fitting.routes import solve_memory
from streampca.io.writers.model_file import publish_model
from streampca.options.readers import PathLike
from streampca.options.table import RECORDED, Options
from streampca.storage import paths
from streampca.storage.places import Place
from streampca.verbs.job.outcome import DryRun, Outcome
from streampca.verbs.job.outputs import Outputs, model_target_named
from streampca.verbs.job.workspace import Caller
from streampca.verbs.mergeable import (
    Operand,
    check_mergeable,
    in_shard_order,
    overlap_notes,
    span_notes,
    with_inherited,
)

# The merged model keeps these of its operands' options, where they all agree.
_AGREED = (
    *RECORDED,
    "surveyed",
    "normalized_columns",
    "measured_columns",
    "carried",
    "ranked_by",
    "column_conditions",
    "turned_table",
)


def merge(
    models: Sequence[Model | Moments | PathLike],
    output: PathLike | None,
    options: Options,
    caller: Caller,
) -> Outcome | DryRun:
    """Make the model of all the rows behind `models`. Options not given are those of the models."""
    sources: list[Model | Moments | Place] = []
    for each in models:
        sources += [each] if isinstance(each, Model | Moments) else paths.expand(each)
    if not sources:
        raise InputError("merge needs at least one model. Give some.")
    given = [Operand.of(source, index) for index, source in enumerate(sources)]
    operands = in_shard_order(given)
    columns = check_mergeable(given, options)
    options = with_inherited(options, given)
    outputs = Outputs(options, model_target=(target := model_target_named(output)))
    if target:
        target.check_writable()
    caller.observer.warn(*outputs.notes())
    files = {source.address for source in sources if isinstance(source, Place)}
    outputs.check_apart_from(files | {origin.path for each in given for origin in each.inputs})

    name = "The merged data" if given[1:] else f"The data of {given[0].name}"
    rows = sum(each.rows for each in given)
    check_solvable(rows, len(columns), options, name)
    plan = _plan(name, rows, len(columns), given[0].is_joint, outputs, caller)
    if options.dry_run:
        outputs.check_replaceable(State())
        return DryRun(plan, options, name, rows, len(columns))

    make = partial(_solved, operands, columns, options, name, caller.observer)
    model = publish_model(make, target, overwrite=options.overwrite) if target else make()
    caller.observer.warn(*model.notes)
    return Outcome(model, plan.peak_bytes, outputs)


def _plan(
    name: str, rows: int, columns: int, joint: bool, outputs: Outputs, caller: Caller
) -> Plan:
    options = outputs.options
    budget = Budget.measure(options, caller.baseline_bytes, outputs.targets)
    # Beside the running total there is either the next model with its components, or the solve.
    count = most_components(rows, columns, options)
    finishing = 8 * columns * count + finishing_bytes(columns, count, options)
    solving = max(16 * columns**2, solve_bytes(rows, columns, options, joint), finishing)
    memory = solve_memory(columns, solving)
    stored = count + (columns if options.moments else 0)
    plan = Plan(
        budget=budget,
        solve_memory=budget.spent + memory,
        route="covariance",
        n_components=count,
        model_bytes=8 * columns * (stored + 8) if outputs.model_target else 0,
    )
    if plan.peak_bytes > budget.limit_bytes:
        raise budget.refusal(name, plan.peak_bytes)
    return plan


def _solved(
    operands: list[Operand], columns: Columns, options: Options, name: str, observer: Observer
) -> Model:
    moments = _pooled(operands)
    scaling = scaling_of(moments, options, name, columns, operands[0].steps())
    with observer.uninterruptible(moments.columns):
        model = finished(solve(moments, scaling, options), options)
    notes = [note for each in operands for note in each.notes]
    notes += overlap_notes(operands) + span_notes(operands)
    notes += dataset_notes(each.options.get("dataset") for each in operands)
    notes += units_notes({each.columns.units: each.name for each in reversed(operands)})
    first, *others = (each.options for each in operands)
    agreed = {
        key: first[key]
        for key in _AGREED
        if key in first and all(each.get(key) == first[key] for each in others)
    }
    origins = [origin for each in operands for origin in each.inputs]
    masked = sum(each.rows_masked for each in operands)
    return Provenance(origins, notes, masked).added_to(model, agreed)


def _pooled(operands: list[Operand]) -> Moments:
    total = None
    first_seen: dict[tuple[int, int], Operand] = {}
    for operand in operands:
        moments = operand.moments(to_use_up=total is not None)
        # The same rows under another path, or from memory, show as the very same sums.
        sums = moments.count, hash(moments.shift.tobytes() + moments.gram.diagonal().tobytes())
        twin = first_seen.setdefault(sums, operand)
        if twin is not operand and "shard" not in operand.options:
            raise InputError(
                f"{twin.name} and {operand.name} were fitted on the same rows, which would "
                "count twice. Leave one out."
            )
        total = moments if total is None else absorb_any(total, moments)
    assert total is not None
    return total
