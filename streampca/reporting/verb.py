"""The `report` verb, and the `--report` of `fit` and `reduce`.

matplotlib is imported only when a report is to be written.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from streampca.core.model.data import Model
from streampca.engine.plan import Budget
from streampca.errors import InputError
from streampca.io.writers.history import CURRENT_MODEL, HISTORY, read_history
from streampca.io.writers.model_file import as_model
from streampca.options.readers import PathLike
from streampca.options.table import Options
from streampca.verbs.job import Caller, DryRun, Outcome


def report(
    model: Model | PathLike, scores: Any, output: PathLike, options: Options, caller: Caller
) -> str:
    """Write the page for a model and any of its scores, and return its name."""
    from streampca.reporting import page
    from streampca.verbs.relating import Relations, relate

    # A nightly job's current model has its history beside it.
    is_current = not isinstance(model, Model) and Path(model).name == CURRENT_MODEL
    runs = read_history(Path(str(model)).with_name(HISTORY)) if is_current else ()
    if options.color_by is not None and scores is None:
        raise InputError("--color-by colours the scores. Give those too, or drop it.")
    if options.supplementary is not None and scores is None:
        raise InputError("--supplementary is related to the scores. Give those too, or drop it.")
    model, related = as_model(model), options.supplementary
    target = page.report_target(output, options, [origin.path for origin in model.inputs])
    budget = Budget.measure(options, caller.baseline_bytes, [target])
    if not isinstance(related, Relations | None):
        related = relate(scores, related, None, options.only(["memory"]), caller)[0]
    page.write_report(model, scores, target, options, caller.observer, budget, runs, related)
    return str(target)


def with_report(
    verb: Callable[[Options, Caller], Outcome | DryRun], options: Options, caller: Caller
) -> Outcome | DryRun:
    """Run `fit` or `reduce`, and then write the report if the options ask for one."""
    if not options.report:
        return verb(options, caller)
    from streampca.reporting import page  # before the verb, so that its budget sees matplotlib

    target = page.report_target(options.report, options, ())
    result = verb(options, caller)
    if isinstance(result, DryRun):
        return result
    destination = result.outputs.destination
    scores = [each.location for each in destination.targets] if destination else None
    page.write_report(result.model, scores, target, options, caller.observer)
    return replace(result, report=str(target))
