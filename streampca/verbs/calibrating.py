"""The verb `calibrate`, which gives a model the control limits that healthy rows bear out."""

from typing import Any

from streampca import wording
from streampca.bind.inputs import bind
from streampca.bind.opening import find_inputs
from streampca.bind.spec import Spec
from streampca.core.model.data import Model
from streampca.core.model.diagnostics import (
    OutlierReduction,
    calibrated,
    fault_notes,
    limit_notes,
    monitor_of,
)
from streampca.engine.passes.mapping import tiles_for
from streampca.engine.passes.summing import SumPass
from streampca.errors import InputError
from streampca.findings import finding
from streampca.fitting.provenance import with_answers
from streampca.fitting.routes import passing_tiles
from streampca.io.writers.model_file import as_model
from streampca.options.readers import PathLike
from streampca.options.table import Options
from streampca.scoring.scorer import Scorer
from streampca.verbs.job import Caller, Outputs, Workspace, model_target_named
from streampca.verbs.summaries import Record, aligned


def calibrate(
    given: Model | PathLike, data: Any, output: PathLike | None, options: Options, caller: Caller
) -> tuple[Model, Record]:
    """Return the model with the quantiles of `data` as its limits, and a summary."""
    model, observer = as_model(given, with_moments=True), caller.observer
    outputs = Outputs(options, model_target=model_target_named(output))
    spec = Spec.for_rows(model, options.updated({"diagnostics": True}))
    inputs = bind(find_inputs(data), spec)
    with Workspace(outputs, caller) as workspace:
        workspace.claim(inputs)
        scorer = Scorer.open(inputs, model, workspace.scratch())
        rows, stack = scorer.rows, scorer.rows.stack
        # Dense tiles can be longer than for scores, so that the histograms merge less often.
        tiles = tiles_for(stack, model.n_components) if stack.is_sparse else passing_tiles(stack)
        checking = OutlierReduction(tiles, scorer.affine(model), keeps_distributions=True)
        summing = SumPass(name="outliers", title="Calibrate", rows=rows.stack, reduction=checking)
        runner = workspace.runner(rows)
        runner.plan([summing], rows)
        seen = [finding("limits.seen")] if set(model.inputs) & set(rows.stack.origins()) else []
        with workspace.running(runner, rows, [*scorer.notes(model), *seen]):
            with rows.explaining_errors():
                found = runner.sum(summing)
            rows.stack.check_unchanged()
            if found.rows < 2:
                raise InputError(
                    f"{inputs.name} has {wording.count(found.rows, 'row')} to take limits from. "
                    "Give some hundreds of healthy rows."
                )
            notes = fault_notes(model, found, options.confidence)
            model = calibrated(model, found.distributions, options.confidence)
            observer.note(*notes, *limit_notes(model, options.confidence), allowing=inputs.answers)
            model = with_answers(model, options.answers)
            workspace.stage_model(model, runner)
    limits = monitor_of(model, options.confidence).limits
    return model, {
        "model_id": model.id,
        "model": outputs.model_target and str(outputs.model_target),
        "rows": found.rows,
        "rows_left_out": rows.stack.rows - found.rows,
        "confidence": options.confidence,
        **{f"{name}_limit": limit for name, limit in limits.items()},
        "t2_outliers_before": found.past_t2,
        "spe_outliers_before": found.past_spe,
    }


def calibration_text(record: Record) -> str:
    def limit(name: str) -> str:
        share = record[f"{name}_outliers_before"] / record["rows"]
        return f"{record[f'{name}_limit']:.6g}, in place of one that flags {share:.2%} of the rows"

    left_out = (
        f", without {count:,} masked or with gaps" if (count := record["rows_left_out"]) else ""
    )
    return aligned(
        [
            ("Rows", f"{record['rows']:,}{left_out}"),
            ("Confidence", f"{100 * record['confidence']:g}%"),
            ("T2 limit", limit("t2")),
            ("SPE limit", limit("spe")),
            ("Model", record["model"]),
        ]
    )
