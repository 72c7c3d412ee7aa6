"""All that can be refused about a job before it reads a row."""

from collections.abc import Collection
from pathlib import Path

from streampca.core.solve.scaling import check_solvable
from streampca.engine.checkpoint import State
from streampca.engine.job import Job
from streampca.engine.plan import Plan
from streampca.engine.preparing import fills_with_means
from streampca.engine.request import Request
from streampca.errors import InputError, blaming
from streampca.options.parsing import flag
from streampca.outputs.formats import writer_for
from streampca.sources.source import UnwrittenNote
from streampca.storage.disk import check_free
from streampca.storage.targets.target import check_apart


def check_request(request: Request) -> None:
    """What can be told before any input is converted, and before anything is written."""
    options, inputs = request.options, request.inputs
    if options.solver == "iterative" and not isinstance(options.n_components, int):
        raise InputError("--solver iterative finds a given number of components. Give -k a count.")
    if options.solver == "iterative" and options.shard:
        raise InputError("--solver iterative gives no moments to merge. Drop it, or drop --shard.")
    if options.solver != "iterative" and (idle := options.given(("tolerance", "max_passes"))):
        raise InputError(f"{flag(min(idle))} is for --solver iterative. Give that too, or drop it.")
    if options.given(["confidence"]) and not (options.diagnostics or options.report):
        raise InputError("--confidence is for --diagnostics. Give that too, or drop it.")
    if options.diagnostics and request.target and not writer_for(request.target).holds_labels:
        raise InputError(
            f"{request.target} has no room for --diagnostics. Choose another format, such as .h5."
        )
    _check_steps(request)
    for target in request.targets:
        target.check_writable()
    check_targets(request, {place.address for place in request.places})
    if request.model is None:
        rows = None if request.pooled else inputs.rows
        check_solvable(rows, len(inputs.columns), options, inputs.name)
        check_solvable(None, request.planned_columns, options, "The choice of --top-variable")


def _check_steps(request: Request) -> None:
    options = request.options
    if options.clip and not options.standardize:
        raise InputError("--clip limits standardised values. Give --standardize too, or drop it.")
    needs_rows = "--clip" if options.clip else "--center-by" * (options.center_by is not None)
    unsure = (
        "--top-variable"
        if options.top_variable
        else "--absent-columns mean" * fills_with_means(request)
    )
    if options.missing == "drop" and needs_rows and unsure and not request.model:
        raise InputError(
            f"{needs_rows} must know which rows --missing drop leaves, and with {unsure} that is "
            "settled only afterwards. Give --missing mean or drop-columns instead."
        )


def check_targets(request: Request, inputs: Collection[str]) -> None:
    each = request.output_targets if request.stems else []
    check_apart([*each, *request.targets], {*inputs, *filter(None, [request.model_address])})


def check_chunks(job: Job) -> None:
    for (matrix, _), rows in zip(job.inputs.matched, job.opened, strict=False):
        notes = (n for source in rows.sources for n in source.notes if isinstance(n, UnwrittenNote))
        if job.needs_every_chunk and (note := next(notes, None)):
            with blaming(matrix.address):
                raise InputError(f"{note} If it is whole, set allow_missing_chunks = true.")


def check_rows(job: Job) -> None:
    rows = job.rows
    check_chunks(job)
    check_targets(job, job.whole.addresses())
    if job.model is None:
        name = f"{rows.name}, without its masked rows," if rows.masked else rows.name
        check_solvable(job.rows_fitted, rows.columns, job.options, name)
        return
    check_stamps(job)
    if rows.rows == 0 and not job.stems:
        raise InputError(f"{rows.name} has no rows. Give an array with at least one.")


def check_stamps(job: Job) -> None:
    for source in job.rows.sources if job.verb == "inverse" else ():
        assert job.model is not None
        if "model_id" in source.stamp and source.stamp["model_id"] != job.model.id:
            raise InputError(
                f"{source.name} holds the scores of model {source.stamp['model_id']}, not of "
                f"this one ({job.model.id}). Give the model that made them."
            )


def check_replaceable(
    request: Request,
    state: State | None = None,
    rows: int | None = None,
    model_is_ours: bool = False,
) -> None:
    """Refuse to replace anything unasked, except what an earlier run of this job published.

    With an output for each input and a model at hand, those that exist may be finished ones.
    Telling takes the model, so `Deliveries` does it, still before it writes.
    """
    overwrite, state = request.options.overwrite, state or State()
    if request.stems:
        if not (request.model or state.model_id):
            for target in request.output_targets:
                target.check_replaceable(overwrite)
    elif request.target and not (rows and state.has_written(0, rows)):
        request.target.check_replaceable(overwrite)
    if request.model_target and not model_is_ours:
        request.model_target.check_replaceable(overwrite)


def check_room(job: Job, plan: Plan, work: Path) -> None:
    check_free(work, plan.scratch_bytes, f"A scratch copy of {job.rows.name}")
    if job.options.learns_count:
        return  # the sizes are not known yet
    if job.target and not job.stems:
        job.target.check_room(plan.output_bytes)
    if job.model_target:
        job.model_target.check_room(plan.model_bytes)
