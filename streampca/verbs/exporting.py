"""The verb `export`, which writes a model's loadings, or its whole transform for serving."""

import numpy as np

from streampca import wording
from streampca.core.model.data import Model
from streampca.core.model.loadings import loadings
from streampca.core.model.serving import serving_arrays, suits_float32
from streampca.engine.plan import Budget
from streampca.errors import InputError
from streampca.findings import finding
from streampca.io.writers import serving_file
from streampca.io.writers.loadings_file import LoadingTable, loadings_bytes, write_loadings
from streampca.io.writers.model_file import addresses_of, as_model
from streampca.options.readers import PathLike
from streampca.options.table import Options
from streampca.storage.disk import writing
from streampca.storage.targets import Target, check_apart, published, target_named
from streampca.verbs.job import Caller
from streampca.verbs.summaries import Record, aligned

_SERVING_COPIES = 6  # of the matrix


def export(given: Model | PathLike, output: PathLike, options: Options, caller: Caller) -> Record:
    """Write what the suffix of `output` names, and return a summary."""
    model, target = as_model(given), target_named(output)
    serves = target.suffix in serving_file.SUFFIXES
    if serves and options.scaling != "unit":
        raise InputError(
            f"{target} is to give the scores, which no loadings scale. Drop --scaling."
        )
    if options.dtype and target.suffix != ".onnx":
        raise InputError(f"--dtype is for .onnx, and {target} holds float64. Drop it.")
    needed_bytes = _SERVING_COPIES * 8 * len(model.selection) * (model.n_components + 8)
    if not serves:  # first, since it imports the format's library
        needed_bytes = loadings_bytes(model.selection, model.n_components, target)
    target.check_writable()
    check_apart([target], addresses_of(given, model))
    Budget.measure(options, caller.baseline_bytes, [target]).check_fits(str(target), needed_bytes)
    record = {"output": str(target), "model_id": model.id, "n_components": model.n_components}
    if serves:
        return record | _write_transform(model, target, options)
    with published(target, options.overwrite) as work:
        values = loadings(model, options.scaling)
        with writing(target):
            write_loadings(LoadingTable.of(model, values, options.scaling), target, work)
    if blank := [model.selection.label(at) for at in model.used[np.isnan(values).any(axis=1)]]:
        count, columns = wording.count(len(blank), "column"), wording.some(blank)
        note = finding("blank-loadings", scaling=options.scaling, count=count, columns=columns)
        caller.observer.note(note)
    return record | {"scaling": options.scaling, "columns": len(values)}


def _write_transform(model: Model, target: Target, options: Options) -> Record:
    arrays = serving_arrays(model)
    dtype = options.dtype or ("float32" if suits_float32(model) else "float64")
    with published(target, options.overwrite) as work, writing(target):
        if target.suffix == ".onnx":
            serving_file.write_onnx(arrays, dtype, target.staged(work))
        else:
            serving_file.write_npz(arrays, target.staged(work))
    return {
        "columns": arrays["input_columns"],
        "dtype": dtype if target.suffix == ".onnx" else "float64",
    }


def export_text(record: Record) -> str:
    columns, scores = (
        f"{record['columns']:,} columns",
        wording.count(record["n_components"], "component"),
    )
    if "scaling" in record:
        lines = [("Loadings", f"{columns} x {scores}"), ("Scaling", record["scaling"])]
    else:
        lines = [("Transform", f"{columns} to {scores}, in {record['dtype']}")]
    return aligned([*lines, ("Output", record["output"])])
