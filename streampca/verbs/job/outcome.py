"""A verb returns an `Outcome`, or a `DryRun`, from which its summary is made."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from streampca.bind.inputs import Inputs
from streampca.bind.prepared import PreparedRows
from streampca.core.model.data import Model
from streampca.engine.plan import Plan
from streampca.options.table import Options
from streampca.scoring.scorer import Delivered
from streampca.verbs.job.outputs import Outputs


@dataclass(frozen=True)
class Outcome:
    """An outcome says what a job has done."""

    model: Model
    predicted_peak_bytes: int
    outputs: Outputs
    inputs: Inputs | None = None  # a merge has none
    rows_read: int = 0  # by the fit's main pass, in this run
    delivered: Delivered | None = None
    # These go in the summary. A job that fits nothing gives them in place of the model's counts.
    own_counts: Mapping[str, int] = field(default_factory=dict)
    report: str | None = None


@dataclass(frozen=True)
class DryRun:
    """A dry run gives the plan of a job, and the shape of its data."""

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
