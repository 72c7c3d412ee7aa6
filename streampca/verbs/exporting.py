"""The verb `export`, which writes a model's loadings."""

import numpy as np

from streampca import wording
from streampca.core.model.data import Model
from streampca.core.model.loadings import loadings
from streampca.engine.plan import Budget
from streampca.findings import finding
from streampca.io.writers.loadings_file import loadings_bytes, write_loadings
from streampca.io.writers.model_file import addresses_of, as_model
from streampca.options.readers import PathLike
from streampca.options.table import Options
from streampca.storage.disk import writing
from streampca.storage.targets import check_apart, published, target_named
from streampca.verbs.job import Caller
from streampca.verbs.summaries import Record, aligned


def export(given: Model | PathLike, output: PathLike, options: Options, caller: Caller) -> Record:
    """Write the loadings in the format that the suffix of `output` names, and return a summary."""
    model, target = as_model(given), target_named(output)
    needed_bytes = loadings_bytes(model, target)  # first, since it imports the format's library
    target.check_writable()
    check_apart([target], addresses_of(given, model))
    Budget.measure(options, caller.baseline_bytes, [target]).check_fits(str(target), needed_bytes)
    with published(target, options.overwrite) as work:
        values = loadings(model, options.scaling)
        with writing(target):
            write_loadings(model, values, options.scaling, target, work)
    if blank := [model.selection.label(at) for at in model.used[np.isnan(values).any(axis=1)]]:
        count, columns = wording.count(len(blank), "column"), wording.some(blank)
        note = finding("blank-loadings", scaling=options.scaling, count=count, columns=columns)
        caller.observer.note(note)
    return {
        "output": str(target),
        "model_id": model.id,
        "scaling": options.scaling,
        "columns": len(values),
        "n_components": model.n_components,
    }


def export_text(record: Record) -> str:
    shape = f"{record['columns']:,} columns x {wording.count(record['n_components'], 'component')}"
    lines = [("Loadings", shape), ("Scaling", record["scaling"]), ("Output", record["output"])]
    return aligned(lines)
