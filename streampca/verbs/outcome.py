"""A verb returns an `Outcome`, or a `DryRun`, from which its summary is made."""

from dataclasses import dataclass

from streampca.core.model.data import Model
from streampca.engine.plan import Plan
from streampca.inputs.describing import Inputs
from streampca.inputs.prepared import PreparedRows
from streampca.options.table import Options
from streampca.projection.projection import Delivered
from streampca.routes.notes import values_imputed
from streampca.verbs.outputs import Outputs


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What a job has done. Its counts are of the rows that it fitted, or else that it mapped."""

    model: Model
    predicted_peak_bytes: int
    rows: int
    rows_dropped: int
    rows_masked: int
    values_imputed: int
    outputs: Outputs
    inputs: Inputs | None  # a merge has none
    rows_read: int  # by the fit's main pass, in this run
    delivered: Delivered | None
    report: str | None = None

    @classmethod
    def of(
        cls,
        model: Model,
        predicted_peak_bytes: int,
        outputs: Outputs,
        inputs: Inputs | None = None,
        rows_read: int = 0,
        delivered: Delivered | None = None,
    ) -> "Outcome":
        """Make an outcome with the counts of the model's own fit."""
        return cls(
            model=model,
            predicted_peak_bytes=predicted_peak_bytes,
            rows=model.rows,
            rows_dropped=model.rows_dropped,
            rows_masked=model.rows_masked,
            values_imputed=values_imputed(model),
            outputs=outputs,
            inputs=inputs,
            rows_read=rows_read,
            delivered=delivered,
        )


@dataclass(frozen=True)
class DryRun:
    """The plan of a job that was not run, and the shape of its data."""

    plan: Plan
    options: Options
    name: str
    rows: int | None
    columns: int
    layout: str | None = None

    @classmethod
    def of(cls, plan: Plan, rows: PreparedRows) -> "DryRun":
        own = rows.own
        return cls(plan, rows.options, own.name, own.rows, own.columns, rows.inputs.layout)
