"""`streampca inspect` lists the arrays in a data file, or shows what a model holds."""

from dataclasses import asdict

from streampca import wording
from streampca.core.model.data import Model
from streampca.errors import InputError
from streampca.io.formats import list_arrays
from streampca.io.labelled import Listed
from streampca.io.writers.history import HISTORY, MANIFEST
from streampca.io.writers.model_file import holds_model, load_model
from streampca.storage import paths
from streampca.storage.paths import input_places
from streampca.storage.places import Place
from streampca.verbs import summaries

_MOST_INPUTS_SHOWN, _MOST_COLUMNS_SHOWN = 20, 50


def inspection(path: str) -> tuple[summaries.Record, str]:
    """Describe a file, both as `--json` prints it and as text."""
    _refuse_a_job(paths.single(path))  # and a glob of several
    place, *others = input_places(path)
    if holds_model(place):
        model = load_model(place, with_moments=False)
        record = summaries.model_record(model) | summaries.provenance_record(model)
        return {"kind": "model"} | record, _model_text(model)
    arrays = list_arrays(place)
    record, text = {"kind": "data", "arrays": list(map(asdict, arrays))}, _arrays_text(arrays)
    if not place.dataset:
        return record, text
    keys = f", partitioned by {', '.join(place.own_keys)}" if place.own_keys else ""
    heading = f"A dataset of {wording.count(len(others) + 1, 'part')}{keys}. In {place.below}:"
    record |= {"parts": len(others) + 1, "keys": place.own_keys}
    return record, f"{wording.one_line(heading)}\n\n{text}"


def _refuse_a_job(place: Place) -> None:
    is_config = str(place).lower().endswith(".toml")
    if is_config or (place.is_folder() and all((place / n).is_file() for n in (MANIFEST, HISTORY))):
        what, config = ("config", place) if is_config else ("output", "JOB.toml")
        raise InputError(f"{place} is a nightly job's {what}. Run: streampca status {config}")


def _model_text(model: Model) -> str:
    lines = summaries.provenance_lines(model)
    lines += [("Input", summaries.origin_text(each)) for each in model.inputs[:_MOST_INPUTS_SHOWN]]
    if (more := len(model.inputs) - _MOST_INPUTS_SHOWN) > 0:
        lines.append(("Input", f"and {more:,} more, which --json lists"))
    lines += [("Warning", note) for note in model.notes]
    return f"{summaries.variance_table(model, whole=True)}\n\n{summaries.aligned(lines)}"


def _arrays_text(arrays: list[Listed]) -> str:
    if not arrays:
        return "No arrays."
    rows = [("Array", "Shape", "Type", "Chunks", "Encoding", "Dimensions")]
    for array in arrays:
        chunks = wording.shape(array.chunks) if array.chunks else "-"
        dimensions = " x ".join(name or "?" for name in array.dimensions)
        storage = chunks, array.encoding or "-", dimensions if any(array.dimensions) else "-"
        rows.append((array.name, wording.shape(array.shape), array.dtype, *storage))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    for array in arrays:
        kinds = dict.fromkeys(column.holds for column in array.columns)
        if kinds:
            lines += ["", f"Columns of {array.name}"]
        for kind in kinds:
            names = [column.name for column in array.columns if column.holds == kind]
            lines.append(f"  {kind}: {wording.some(names, _MOST_COLUMNS_SHOWN)}")
    return "\n".join(map(wording.one_line, lines))
