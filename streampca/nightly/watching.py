"""OutlierReduction tonight's rows by last night's model."""

from collections.abc import Sequence
from functools import partial

from streampca.core.model.data import Model
from streampca.core.model.diagnostics import limit_notes
from streampca.core.model.outliers import OutlierReduction, OutlierTotals
from streampca.engine.planning import Planner
from streampca.engine.run import bad_values_named
from streampca.engine.verdicts import judging
from streampca.errors import blaming
from streampca.nightly.context import Context
from streampca.nightly.listing import Member
from streampca.nightly.opening import parts_of, transform_request, with_facts
from streampca.routes.route import Fitting
from streampca.verbs import checks
from streampca.verbs.summaries import Record


def judged(
    members: Sequence[Member], model: Model, context: Context
) -> tuple[Record, list[Member]]:
    """A refit would absorb a fault, so `model` is the one from before. Adds the members' facts."""
    config = context.config
    judge: Record = {"diagnostics": True, "confidence": config.options.confidence}
    if config.options.missing == "drop-columns":  # which the model cannot do any more
        judge["missing"] = "mean"
    options = config.options_for("transform").updated(judge)
    request = transform_request(members, model, options, config, None)
    planner = Planner(request, context.work, context.baseline_bytes)
    checks.check_chunks(job := planner.job)
    plan = planner.plan(context.executor)
    context.start(planner, plan)
    fitting = Fitting(
        context.runner(), plan, partial(planner.plan, context.executor, plan), context.work
    )
    for note in limit_notes(model) if config.alerts.max_outlier_fraction is not None else ():
        context.observer.warn(note)
    total, reduction = OutlierTotals(), judging(job)
    for member, rows in zip(members, parts_of(job, job.stack), strict=True):
        with blaming(member.place.address if member.place else None), bad_values_named(planner):
            total = OutlierReduction.merge(total, fitting.sum("judge", rows, reduction))
    record = {
        "model_id": model.id,
        "rows": total.rows,
        "outliers": total.outliers,
        "outlier_fraction": total.outliers / total.rows if total.rows else None,
        "explained": 1 - total.unexplained / total.squares if total.squares else None,
    }
    return record, with_facts(members, job)
