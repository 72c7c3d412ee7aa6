"""All that can be refused about a job before it reads a row."""

from streampca.core.model import check_scores_width, check_width
from streampca.core.solve import check_solvable
from streampca.engine.checkpoint import State
from streampca.engine.job import Job
from streampca.engine.plan import Plan
from streampca.errors import InputError
from streampca.outputs.target import check_apart


def check_rows(job: Job) -> None:
    rows = job.rows
    if job.model is None:
        check_solvable(rows.rows, rows.columns, job.options, rows.name)
        return
    if job.verb == "transform":
        check_width(job.model, rows.columns, rows.name)
    else:
        check_scores_width(job.model, rows.columns, rows.name)
        for source in rows.sources:
            if source.stamp.get("model_id", job.model.id) != job.model.id:
                raise InputError(
                    f"{source.name} holds the scores of model {source.stamp['model_id']}, not of "
                    f"this one ({job.model.id}). Give the model that made them."
                )
    if rows.rows == 0 and not job.stems:
        raise InputError(f"{rows.name} has no rows. Give an array with at least one.")


def check_targets(job: Job) -> None:
    for target in job.targets:
        target.check_writable()
    inputs = job.rows.addresses() | ({job.model_address} if job.model_address else set())
    each = [output.target for output in job.outputs] if job.stems else []
    check_apart([*each, *job.targets], inputs)


def check_replaceable(job: Job, state: State, model_is_ours: bool) -> None:
    """Refuse to replace anything unasked, except what an earlier run of this job published.

    With an output for each input and a model at hand, those that exist may be finished ones.
    Telling takes the model, so `Deliveries` does it, still before it writes.
    """
    overwrite = job.options.overwrite
    if job.stems:
        if not (job.model or state.model_id):
            for output in job.outputs:
                output.target.check_replaceable(overwrite)
    elif job.target and not (job.rows.rows and state.has_written(0, job.rows.rows)):
        job.target.check_replaceable(overwrite)
    if job.model_target and not model_is_ours:
        job.model_target.check_replaceable(overwrite)


def check_room(job: Job, plan: Plan) -> None:
    if isinstance(job.options.n_components, float):
        return  # the sizes are only bounds
    if job.target and not job.stems:
        job.target.check_room(plan.output_bytes)
    if job.model_target:
        job.model_target.check_room(plan.model_bytes)
