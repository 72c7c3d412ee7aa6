"""The Python API.

Every function takes the command line's options as keywords, with underscores: `n_components`
for `-k`, then `dataset`, `standardize`, `center`, `whiten`, `ddof`, `precision`, `dtype`,
`memory`, `workers`, `overwrite`, `quiet` and the rest of `docs/commands.md`. `memory` bounds how
much the call adds to the process. With `dry_run=True` a function prints its plan and returns it
as a dict.
"""

import os
from collections.abc import Sequence
from typing import Any, Literal, overload

from streampca.commands import Caller, DryRun, Result
from streampca.core.model.data import Model
from streampca.core.reductions.moments import Moments
from streampca.engine import machine
from streampca.engine.models import as_model, load_model
from streampca.engine.observer import Observer
from streampca.engine.request import PathLike
from streampca.storage import paths
from streampca.verbs import annotate as annotating

__all__ = [
    "Model",
    "Moments",
    "annotate",
    "compare",
    "fit",
    "inverse",
    "load",
    "merge",
    "reduce",
    "report",
    "run",
    "transform",
]

Plan = dict[str, Any]


@overload
def fit(data: Any, *, dry_run: Literal[True], **options: Any) -> Plan: ...
@overload
def fit(data: Any, output: PathLike | None = None, **options: Any) -> Model: ...
def fit(data: Any, output: PathLike | None = None, **options: Any) -> Model | Plan:
    """Find the principal components of `data`, in one pass over its rows.

    Parameters
    ----------
    data
        A path, glob or `@FILE`; an array, sparse matrix, `DataFrame`, `DataArray` or `AnnData`;
        a list of those, stacked by rows; an iterable of 2-D blocks; or `Moments`.
    output
        Where to save the model. With one, a job on files that is interrupted can be resumed.
    **options
        `n_components` is a count, or a fraction of the variance; without it, every component is
        kept. See `help(streampca.api)` for the others.
    """
    if isinstance(data, Moments):
        return _model_or_plan(_caller(options).merge([data], output, options))
    return _model_or_plan(_caller(options).fit(data, output, options))


@overload
def reduce(data: Any, output: PathLike, *, dry_run: Literal[True], **options: Any) -> Plan: ...
@overload
def reduce(data: Any, output: PathLike, model: PathLike | None = None, **options: Any) -> Model: ...
def reduce(
    data: Any, output: PathLike, model: PathLike | None = None, **options: Any
) -> Model | Plan:
    """Fit `n_components` to `data` and write its scores, in two passes. Returns the model.

    The suffix of `output` picks the format: `.zarr`, `.h5`, `.nc`, `.npy`, `.parquet` or `.csv`.
    The model is saved to `model`, or beside the scores: `scores.model.h5` for `scores.zarr`. An
    iterable of blocks is first copied to a scratch file beside `output`.
    """
    return _model_or_plan(_caller(options).reduce(data, output, model, options))


def transform(model: Model | PathLike, data: Any, output: PathLike, **options: Any) -> Plan | None:
    """Write the scores of `data`, in one pass. For rows in memory, see `Model.transform`."""
    return _plan_if_any(_caller(options).map("transform", model, data, output, options))


def inverse(model: Model | PathLike, scores: Any, output: PathLike, **options: Any) -> Plan | None:
    """Write the rows that `scores` stand for, in one pass, as the array `data` of `output`."""
    return _plan_if_any(_caller(options).map("inverse", model, scores, output, options))


Models = Model | PathLike | Sequence[Model | PathLike]


@overload
def merge(models: Models, *, dry_run: Literal[True], **options: Any) -> Plan: ...
@overload
def merge(models: Models, output: PathLike | None = None, **options: Any) -> Model: ...
def merge(models: Models, output: PathLike | None = None, **options: Any) -> Model | Plan:
    """The model of all the rows behind `models`, without reading any of them.

    Options that are not given are those of the models, so merging one model solves it again
    with some options changed.
    """
    listed = [models] if isinstance(models, Model | str | os.PathLike) else models
    return _model_or_plan(_caller(options).merge(listed, output, options))


def load(path: PathLike) -> Model:
    """Read a model file."""
    return load_model(paths.single(path))


def annotate(adata: Any, model: Model | PathLike, scores: Any) -> None:
    """Put the results into an `AnnData`, where `scanpy.pp.pca` would have put its own.

    It fills `obsm["X_pca"]`, `varm["PCs"]` and `uns["pca"]`, and after `top_variable` also
    `var["highly_variable"]`. `scores` is a file of this model's scores, whose cells are matched by
    name, or an array with a row for each cell.
    """
    annotating.annotate(adata, as_model(model), scores)


def report(model: Model | PathLike, output: PathLike, scores: Any = None, **options: Any) -> None:
    """Write one self-contained HTML page about a model, and about its `scores` if given."""
    _caller(options).report(model, scores, output, options)


def compare(old: Model | PathLike, new: Model | PathLike) -> dict[str, Any]:
    """What two models can tell of how their data differs: angles, shifts and the columns."""
    return _caller({}).compare(old, new)


def run(config: PathLike, **options: Any) -> dict[str, Any]:
    """Do one run of the nightly job in a TOML file. Returns its summary, with any `alerts`."""
    return _caller(options).run(config, options)


def _caller(options: dict[str, Any]) -> Caller:
    return Caller(Observer(bool(options.get("quiet"))), machine.resident_bytes())


def _model_or_plan(result: Result) -> Model | Plan:
    if isinstance(result, DryRun):
        print(result.text)
        return result.record
    return result.model


def _plan_if_any(result: Result | None) -> Plan | None:
    if isinstance(result, DryRun):
        print(result.text)
        return result.record
    return None
