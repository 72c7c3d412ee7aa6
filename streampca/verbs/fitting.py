"""The verbs `fit` and `reduce`, which find the components of some inputs, and their scores."""

from dataclasses import replace
from functools import partial
from typing import Any

from streampca.bind.inputs import bind
from streampca.bind.opening import Input, find_inputs
from streampca.bind.prepared import PreparedRows, rows_to_fit
from streampca.bind.spec import Spec
from streampca.engine.plan import Memory, Stage, reporting_bytes
from streampca.errors import InputError
from streampca.fitting.fit import Eigenproblem, Fit, check_fittable
from streampca.io.writers.model_file import holds_model
from streampca.options.readers import PathLike
from streampca.options.table import Options
from streampca.scoring.destination import STEM, Destination
from streampca.scoring.scorer import Scorer
from streampca.storage.places import Place
from streampca.storage.targets import Target
from streampca.verbs.job import (
    Caller,
    DryRun,
    Outcome,
    Outputs,
    Workspace,
    job_identity,
    model_target_named,
)


def fit(data: Any, output: PathLike | None, options: Options, caller: Caller) -> Outcome | DryRun:
    """Fit a model to `data`, and save it if there is an `output`."""
    outputs = Outputs(options, model_target=model_target_named(output))
    outputs.check_before_describing(items := find_inputs(data))
    inputs = bind(items, Spec(options))
    check_fittable(inputs)
    with Workspace(outputs, caller) as workspace:
        workspace.claim(inputs)
        rows = rows_to_fit(inputs, workspace.scratch(Eigenproblem.of(inputs)))
        fitting = Fit(rows, then=_report_stages)
        target = outputs.model_target
        identity = job_identity("fit", rows, target.address) if target else None
        runner = workspace.runner(rows, identity)
        plan = fitting.plan(runner)
        workspace.check_room(plan, rows)
        if options.dry_run:
            caller.observer.note(*rows.notes(), *plan.notes(), allowing=inputs.answers)
            return DryRun.of(plan if output else replace(plan, model_bytes=0), rows)

        with workspace.running(runner, rows, rows.notes()) as solved:
            model = workspace.judged(solved or fitting.run(runner), rows, runner, is_new=not solved)
    return Outcome(
        model,
        runner.peak_bytes,
        outputs,
        inputs,
        fitting.rows_read,
        None,
        fitting.rows.exclusions(),
    )


def reduce(
    data: Any, output: PathLike, model_output: PathLike | None, options: Options, caller: Caller
) -> Outcome | DryRun:
    """Fit a model to `data`, and write both the model and the scores."""
    if options.n_components is None:
        raise InputError("reduce needs the number of components. Give -k.")
    # Name the outputs, and describe the inputs from their metadata.
    destination = Destination.named(output, options)
    model_target = model_target_named(model_output)
    items = _without_model(find_inputs(data), model_target or destination.model_target())
    if STEM not in destination.target.name:  # or the inputs decide what the outputs are
        Outputs(
            options, destination, model_target or destination.model_target()
        ).check_before_describing(items)
    inputs = bind(items, Spec(options))
    destination = destination.for_inputs(inputs.items)
    model_target = model_target or destination.model_target()
    outputs = Outputs(options, destination, model_target)
    check_fittable(inputs)
    scored = partial(Scorer, of_fitted_rows=True)

    def scoring(rows: PreparedRows, n_components: int) -> list[Stage]:
        scores = scored(rows.to_project(), n_components).map_pass(destination, "Scores")
        return [scores, *_report_stages(rows, n_components)]

    with Workspace(outputs, caller) as workspace:
        # Claim the outputs, open the inputs, and plan every pass or refuse the job.
        workspace.claim(inputs)
        rows = rows_to_fit(inputs, workspace.scratch(Eigenproblem.of(inputs)), scored=True)
        fitting = Fit(rows, then=scoring)
        runner = workspace.runner(rows, job_identity("reduce", rows, model_target.address))
        plan = fitting.plan(runner)
        workspace.check_room(plan, rows)
        notes = [*rows.notes(), *destination.label_notes(rows)]
        notes += destination.leftover_notes(data, items)
        if options.dry_run:
            caller.observer.note(*notes, *plan.notes(), allowing=inputs.answers)
            return DryRun.of(plan, rows)

        # Fit, unless an earlier run has, and project. The model is published just before scores.
        with workspace.running(runner, rows, notes) as solved:
            model = workspace.judged(solved or fitting.run(runner), rows, runner, is_new=not solved)
            scorer = scored(fitting.rows_to_score(model, runner), model.n_components)
            delivered = scorer.run(model, destination, runner, workspace.publish_model)
    return Outcome(
        model,
        runner.peak_bytes,
        outputs,
        inputs,
        fitting.rows_read,
        delivered,
        scorer.rows.exclusions(),
    )


def _report_stages(rows: PreparedRows, n_components: int) -> list[Stage]:
    """Allow in the plan for a report, which is drawn once the verb has returned."""
    drawing = Memory({"report": reporting_bytes(rows.inputs.planned_columns)})
    return [Stage(name="report", held=drawing)] if rows.options.report else []


def _without_model(items: list[Input], target: Target) -> list[Input]:
    """Leave out the model that this job has published, which `*.h5` matches on a second run."""

    def is_ours(item: Input) -> bool:
        return isinstance(item, Place) and item.address == target.address and holds_model(item)

    return [item for item in items if not is_ours(item)] or items
