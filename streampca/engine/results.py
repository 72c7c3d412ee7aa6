"""What a job leaves for its summary, and what it has to say about a model."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from streampca import wording
from streampca.core.model import Model, Origin, left_out_columns
from streampca.engine.plan import Plan


@dataclass
class Outcome:
    model: Model
    plan: Plan
    rows: int
    rows_read: int = 0  # by pass 1, in this run
    rows_written: int = 0  # by pass 2, in this run
    model_output: str | None = None
    outputs: list[str] = field(default_factory=list)
    outputs_skipped: int = 0
    seconds: float = 0.0


def with_provenance(
    model: Model, inputs: Iterable[Origin], notes: Iterable[str], extra: Mapping[str, Any]
) -> Model:
    """`notes` are those on the inputs, and `extra` holds further options to record."""
    inputs, options = tuple(inputs), dict(model.options)
    if len(datasets := {origin.dataset for origin in inputs} - {None}) == 1:
        options["dataset"] = datasets.pop()
    notes = (*dict.fromkeys(notes), *model_notes(model))
    return replace(model, options=options | dict(extra), inputs=inputs, notes=notes)


def model_notes(model: Model) -> list[str]:
    notes = left_out_note(model)
    if model.total_variance == 0:
        notes.append("The data has no variance, so all variances and scores are zero.")
    elif noise := int(model.below_floor.sum()):
        zeros = " Whitening gives zeros there." if model.options["whiten"] else ""
        remedies = ["--standardize"] * (not model.options["standardize"])
        remedies += ["--precision float64"] * (model.options["precision"] == "mixed")
        hint = f" If columns differ greatly in scale, try {' or '.join(remedies)}." * bool(remedies)
        notes.append(
            f"The data has rank {model.n_components - noise:,} as far as rounding can tell: the "
            f"variance of the last {wording.count(noise, 'component')} is below "
            f"{model.rounding_floor:.3g}.{zeros}{hint}"
        )
    return notes


def left_out_note(model: Model) -> list[str]:
    left_out = left_out_columns(model)
    if not left_out.size:
        return []
    return [
        f"The model leaves out {wording.count(left_out.size, 'column')} missing in every row "
        f"that it was fitted on: {wording.some(left_out.tolist())} (counting from 0)."
    ]
