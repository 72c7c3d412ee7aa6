"""Every verb, as a function that runs a job through a door and returns what came of it.

A result is a dict of facts, which have the same names and values whatever the door and the verb.
"""

from functools import cached_property
from pathlib import Path

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import xarray as xr

import streampca
from tests.combinations.doors import DOORS, FRAME, NAMES, PATH
from tests.combinations.jobs import JOBS, KEPT, REFUSED, can_hold, carried, make, put
from tests.helpers import invoke

SHARDS = [{"shard": "0/2"}, {"shard": "1/2"}]
# The samples are small, and the jobs combine every option, also where that is seldom meant.
ALLOWED = ("limits", "row-totals", "unconverged")
WRITING = ("dtype", "carry", "diagnostics", "confidence", "unfold")
NOT_FOR_A_FIT = (*WRITING, "color_by", "report", "scaling", "queries", "seed")


class Trial:
    """A job, put to a door."""

    def __init__(self, door, name, route=()):
        self.door, self.name, self.job = door, name, (JOBS | REFUSED)[name]
        self.sample, options = put(door, name)
        self.options = {"dtype": "float64", "allow": ALLOWED} | options | dict(route)
        self.scores = f"scores.{self.job.suffix}"

    def data(self):
        return self._files if PATH in self.door.has else make(self.door, self.job, self.sample)

    @cached_property
    def _files(self):
        return make(self.door, self.job, self.sample)

    def only(self, *names):
        return {name: value for name, value in self.options.items() if name in names}

    def without(self, *names):
        return {name: value for name, value in self.options.items() if name not in names}

    @property
    def fitting(self):
        options = self.without(*NOT_FOR_A_FIT)
        if "dose" in self.options.get("carry", ()) and NAMES in self.door.has:
            options["where"] = [*options["where"], "column!=dose"]  # a fit carries nothing
        return options

    @property
    def reducing(self):
        return self.without("scaling", "queries", "seed")

    @property
    def reading(self):
        """The options that a model does not repeat: conditions on rows, values, and dialects."""
        options = self.only("delimiter", "decimal", "encoding", "skip_rows", "header")
        if on_rows := [each for each in self.options.get("where", ()) if "column" not in each]:
            options["where"] = on_rows
        return options | self.values("row_mask", "center_by", "regress_out")

    def values(self, *names):
        given = self.only(*names).items()
        return {name: value for name, value in given if isinstance(value, np.ndarray | dict)}

    @cached_property
    def model(self):
        return streampca.fit(self.data(), **self.fitting)


def collect(result):
    """Compute a result of any kind, lazy or not, as a dict of arrays with a row for each row."""
    if isinstance(result, pl.LazyFrame):
        result = result.collect()
    elif isinstance(result, pa.RecordBatchReader):
        result = result.read_all()
    elif isinstance(result, dd.DataFrame | da.Array):
        result = result.compute(scheduler="sync")
    if isinstance(result, np.ndarray):
        return {"scores": result.reshape(-1, result.shape[-1])}
    if isinstance(result, xr.DataArray | xr.Dataset):
        return _from_xarray(result)
    if isinstance(result, pl.DataFrame | pa.Table):
        result = result.to_pandas()
    if not isinstance(result, pd.DataFrame):
        return {"t2": np.ravel(result.t2), "spe": np.ravel(result.spe)}
    found = {name: each.to_numpy() for name, each in result.reset_index().items()}
    if "scores" in found:
        return found | {"scores": np.stack(found["scores"])}
    components = result.filter(regex=r"^PC\d+$").to_numpy()
    return found | {"scores": components} if components.size else found


def _from_xarray(result):
    dataset = result.to_dataset(name="scores") if isinstance(result, xr.DataArray) else result
    main = dataset["scores" if "scores" in dataset else "t2"]
    sizes = {axis: size for axis, size in main.sizes.items() if axis != "component"}
    found = {
        name: each.set_dims(sizes).values.ravel()
        for name, each in dataset.variables.items()
        if set(each.dims) <= set(sizes)
    }
    return found | collect(main.values) if "scores" in dataset else found


def read(path):
    """Open an output with the library that its users would."""
    suffix = Path(path).suffix
    if suffix == ".zarr":
        return xr.load_dataset(path, engine="zarr", consolidated=False)
    if suffix == ".csv":
        return pd.read_csv(path, float_precision="round_trip")
    if suffix in (".h5", ".nc"):
        return xr.load_dataset(path, engine="h5netcdf")
    return np.load(path) if suffix == ".npy" else pd.read_parquet(path)


def of_the_model(trial, model):
    arrays = ("explained_variance", "total_variance", "components", "mean", "scale")
    facts = {name: getattr(model, name) for name in (*arrays, "rows", "rows_dropped")}
    if model.options["route"] == "covariance":
        facts["has moments"] = model.moments is not None
    if PATH in trial.door.has or model.options["route"] != "covariance" or model.summary["outputs"]:
        facts["route"] = model.options["route"]  # a fit that sums batches as they come is not wide
    return facts | ({"names": model.column_names} if NAMES in trial.door.has else {})


def of_the_scores(trial, *paths, labels=None):
    parts = [collect(read(path)) for path in paths]
    names = ["scores", *(["t2", "spe"] if "diagnostics" in trial.options else [])]
    names += carried(trial.options) if labels is None else labels
    facts = {name: np.concatenate([part[name] for part in parts]) for name in names}
    return facts if trial.job.suffix == "csv" else facts | {"dtype": facts["scores"].dtype.name}


def used_columns(restored):
    """Leave out the columns of NaN, which only an input without names gets."""
    restored = restored.reshape(len(restored), -1)
    return restored[:, ~np.isnan(restored).all(axis=0)]


def fit(trial):
    return of_the_model(trial, trial.model)


def reduce(trial):
    model = streampca.reduce(trial.data(), trial.scores, **trial.reducing)
    return of_the_model(trial, model) | of_the_scores(trial, trial.scores)


def command(trial):
    words = ["reduce", *np.atleast_1d(trial.data()), "-o", trial.scores]
    for name, value in trial.reducing.items():
        flag = {"n_components": "components"}.get(name, name).replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            items = value if name == "where" else [",".join(map(str, np.atleast_1d(value)))]
            words += [f"--{flag}={item}" for item in items]
    result = invoke(" ".join(words))
    if result.exit_code == 2:
        raise streampca.InputError(result.stderr)
    assert result.exit_code == 0, result.stderr
    model = streampca.load("scores.model.h5")
    return of_the_model(trial, model) | of_the_scores(trial, trial.scores)


def transform(trial):
    trial.model.save("model.h5")
    options = trial.reading | trial.only(*WRITING)
    streampca.transform("model.h5", trial.data(), trial.scores, **options)
    labels = carried(trial.only("id_column", "carry"))
    return fit(trial) | of_the_scores(trial, trial.scores, labels=labels)


def inverse(trial):
    model = streampca.reduce(trial.data(), "scores.h5", **trial.reducing)
    values = trial.values("center_by", "regress_out")
    streampca.inverse(model, "scores.h5", "rows.npy", dtype="float64", **values)
    return {"restored": used_columns(np.load("rows.npy"))}


def merge(trial):
    model = streampca.merge([trial.model], n_components=KEPT + 1)
    return {"variances solved again": model.explained_variance}


def shards(trial):
    options = trial.fitting | {"moments": True}
    parts = [streampca.fit(trial.data(), **options, **shard) for shard in SHARDS]
    return of_the_model(trial, streampca.merge(parts, **trial.only("moments")))


def calibrate(trial):
    options = trial.reading | trial.only("confidence")
    summary = streampca.calibrate(trial.model, trial.data(), **options).summary
    return {f"calibrated {key}": summary[key] for key in ("rows", "t2_limit", "spe_limit")}


def recall(trial):
    options = trial.reading | trial.only("queries", "seed")
    found = streampca.recall(trial.model, trial.data(), **options)
    ladder = pd.DataFrame(found["recall"]).query("n_components > 1")  # on a line, all cosines tie
    return {"recall": ladder.to_numpy(), "queries": found["queries"]}


def export(trial):
    streampca.export(trial.model, "loadings.parquet", overwrite=True, **trial.only("scaling"))
    table = collect(read("loadings.parquet"))
    names = {"names": table["column"]} if NAMES in trial.door.has else {}
    return {"loadings": table["scores"]} | names


def run(trial):
    inputs = np.atleast_1d(trial.data()).tolist()
    config = {"inputs": inputs, "output": "out", "scores_format": trial.job.suffix}
    streampca.run(config | trial.reducing)
    scores = sorted(Path("out/scores").rglob(f"*.{trial.job.suffix}"))
    return of_the_model(trial, streampca.load("out/model.h5")) | of_the_scores(trial, *scores)


def model_transform(trial):
    return {"scores": collect(trial.model.transform(trial.data(), **trial.reading))["scores"]}


def model_transform_labelled(trial):
    options = trial.reading | trial.only("carry")
    found = collect(trial.model.transform(trial.data(), labelled=True, **options))
    return {name: found[name] for name in ("scores", *carried(trial.only("id_column", "carry")))}


def model_recentred(trial):
    """The rows of the fit have the model's own means."""
    scores = trial.model.transform(trial.data(), recenter=True, **trial.reading)
    return {"scores": collect(scores)["scores"]}


def model_diagnostics(trial):
    found = collect(trial.model.diagnostics(trial.data(), **trial.reading))
    return {"t2": found["t2"], "spe": found["spe"]}


def model_inverse_transform(trial):
    scores = trial.model.transform(trial.data(), **trial.reading)
    if not isinstance(scores, da.Array) or scores.ndim > 2:
        scores = collect(scores)["scores"]
    reference = Trial(DOORS["ndarray"], trial.name)  # which has the labels as values
    restored = trial.model.inverse_transform(scores, **reference.values("center_by", "regress_out"))
    return {"restored": used_columns(np.asarray(restored))}


VERBS = {
    "fit": fit,
    "reduce": reduce,
    "command": command,
    "transform": transform,
    "inverse": inverse,
    "merge": merge,
    "shards": shards,
    "calibrate": calibrate,
    "recall": recall,
    "export": export,
    "run": run,
    "Model.transform": model_transform,
    "Model.transform labelled": model_transform_labelled,
    "Model.transform recentred": model_recentred,
    "Model.diagnostics": model_diagnostics,
    "Model.inverse_transform": model_inverse_transform,
}


def applies(door, name, verb):
    """Tell whether the manual lets a job be put to a door by this verb."""
    job, options = JOBS[name], put(door, name)[1]
    if not can_hold(door, job):
        return False
    if verb in ("command", "run"):
        is_text = not any(isinstance(each, np.ndarray | dict) for each in options.values())
        return PATH in door.has and is_text
    if verb == "Model.transform labelled":
        return FRAME in door.has and job.inputs == 1
    if verb == "Model.transform recentred" and name not in ("based", "regressed"):
        return False
    if verb.startswith("Model.") and "delimiter" in options:
        return False
    return verb != "shards" or PATH in door.has
