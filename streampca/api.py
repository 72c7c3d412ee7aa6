"""The Python API: each function checks its keywords against the table of options, and calls a verb.

`taking_options_of` appends a verb's options to its docstring. The examples assume that `streampca`
is imported, and NumPy as `np`.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, Unpack, overload

from streampca import wording
from streampca.core.reductions.moments import Moments
from streampca.credentials import StorageOptions
from streampca.engine.machine import resident_bytes
from streampca.engine.observer import Observer
from streampca.errors import BudgetError
from streampca.io.writers.model_file import as_model, load_model
from streampca.model import Model, public
from streampca.options.keywords import (
    CalibrateKeywords,
    ExportKeywords,
    FitKeywords,
    InverseKeywords,
    MergeKeywords,
    PruneKeywords,
    RecallKeywords,
    ReduceKeywords,
    RelateKeywords,
    ReportKeywords,
    RollbackKeywords,
    RunKeywords,
    StatusKeywords,
    TransformKeywords,
)
from streampca.options.parsing import (
    as_keywords,
    called_from_python,
    parse_options,
    taking_options_of,
)
from streampca.options.readers import PathLike
from streampca.options.table import Options, accepted_by
from streampca.reporting import verb as reporting
from streampca.storage import paths
from streampca.verbs import (
    annotating,
    calibrating,
    comparing,
    exporting,
    fitting,
    merging,
    projecting,
    relating,
    searching,
)
from streampca.verbs.job import Caller, DryRun, Outcome
from streampca.verbs.relating import Relations
from streampca.verbs.summaries import Record, outcome_record, plan_record, plan_text

_Verb = Callable[[Options, Caller], Outcome | DryRun | None]
ModelPath = PathLike | None
Models = Model | PathLike | Sequence[Model | PathLike]


@overload
def fit(
    data: Any, output: ModelPath = None, *, dry_run: Literal[True], **options: Unpack[FitKeywords]
) -> Record: ...
@overload
def fit(
    data: Any, output: ModelPath = None, *, dry_run: bool = False, **options: Unpack[FitKeywords]
) -> Model: ...
@taking_options_of("fit")
def fit(data: Any, output: ModelPath = None, **options: Any) -> Model | Record:
    """Find the principal components of `data`, in one pass over its rows.

    Without `n_components`, every component is kept. `memory` bounds how much the call adds to the
    process.

    Parameters
    ----------
    data
        A path, folder, glob or `@FILE`; an array, tensor, sparse matrix, `DataArray` or `AnnData`;
        a frame of pandas, Dask, Polars, Arrow or DuckDB;
        a list of those, stacked by rows; an iterable of 2-D blocks; or `Moments`.
    output : path, optional
        Where to save the model. With one, a job on files that is interrupted can be resumed.

    Returns
    -------
    Model
        Or, from a dry run, the plan as a dict.

    Examples
    --------
    >>> streampca.fit("data.h5", n_components=8, memory="1GB").components.shape
    (8, 64)
    """
    if isinstance(data, Moments):
        return _model_or_plan(partial(merging.merge, [data], output), "merge", options)
    verb = partial(reporting.with_report, partial(fitting.fit, data, output))
    return _model_or_plan(verb, "fit", options)


@overload
def reduce(
    data: Any,
    output: PathLike,
    model: ModelPath = None,
    *,
    dry_run: Literal[True],
    **options: Unpack[ReduceKeywords],
) -> Record: ...
@overload
def reduce(
    data: Any,
    output: PathLike,
    model: ModelPath = None,
    *,
    dry_run: bool = False,
    **options: Unpack[ReduceKeywords],
) -> Model: ...
@taking_options_of("reduce")
def reduce(data: Any, output: PathLike, model: ModelPath = None, **options: Any) -> Model | Record:
    """Fit `n_components` to `data` and write its scores, in two passes.

    Parameters
    ----------
    data
        As for `fit`. An iterable of blocks is first copied to a scratch file beside `output`.
    output : path
        For the scores. Its suffix picks the format: .zarr, .h5, .h5ad, .nc, .npy, .parquet or .csv.
    model : path, optional
        Where to save the model. By default it is `scores.model.h5` for `scores.zarr`.

    Returns
    -------
    Model
        Or, from a dry run, the plan as a dict.

    Examples
    --------
    >>> model = streampca.reduce("data.h5", "scores.npy", n_components=8)
    >>> np.load("scores.npy").shape
    (300, 8)
    """
    verb = partial(reporting.with_report, partial(fitting.reduce, data, output, model))
    return _model_or_plan(verb, "reduce", options)


@taking_options_of("transform")
def transform(
    model: Model | PathLike, data: Any, output: PathLike, **options: Unpack[TransformKeywords]
) -> Record:
    """Write the scores of `data`, in one pass. For scores in memory, see `Model.transform`.

    Parameters
    ----------
    model : Model or path
    data
        As for `fit`. It is read and prepared as the model's input was.
    output : path
        As for `reduce`.

    Returns
    -------
    dict
        The summary that `--json` prints, or the plan of a dry run.

    Examples
    --------
    >>> streampca.transform("model.h5", "new.h5", "new-scores.zarr")["rows_written"]
    300
    """
    return _summary_or_plan(
        partial(projecting.transform, model, data, output), "transform", options
    )


@taking_options_of("inverse")
def inverse(
    model: Model | PathLike, scores: Any, output: PathLike, **options: Unpack[InverseKeywords]
) -> Record:
    """Write the rows that `scores` stand for. For rows in memory, see `Model.inverse_transform`.

    Parameters
    ----------
    model : Model or path
    scores
        A file of the model's scores, or any other input that holds them.
    output : path
        Its suffix picks the format. In a file of named arrays, the rows are `data`.

    Returns
    -------
    dict
        The summary that `--json` prints, or the plan of a dry run.

    Examples
    --------
    >>> summary = streampca.inverse("model.h5", "scores.zarr", "restored.npy")
    >>> np.load("restored.npy").shape
    (300, 64)
    """
    return _summary_or_plan(partial(projecting.inverse, model, scores, output), "inverse", options)


@overload
def merge(  # type: ignore[overload-overlap]
    models: Models,
    output: ModelPath = None,
    *,
    dry_run: Literal[True],
    **options: Unpack[MergeKeywords],
) -> Record: ...
@overload
def merge(
    models: Models,
    output: ModelPath = None,
    *,
    dry_run: bool = False,
    **options: Unpack[MergeKeywords],
) -> Model: ...
@taking_options_of("merge")
def merge(models: Models, output: ModelPath = None, **options: Any) -> Model | Record:
    """Pool models of different rows, without reading any of those.

    Options that are not given are those of the models, so merging one model solves it again
    with some options changed.

    Parameters
    ----------
    models : Model, path, glob, or a list of them
    output : path, optional
        Where to save the pooled model.

    Returns
    -------
    Model
        Or, from a dry run, the plan as a dict.

    Examples
    --------
    >>> days = [streampca.fit("day-1.h5"), streampca.fit("day-2.h5")]
    >>> streampca.merge(days, n_components=4).rows
    600
    """
    listed = [models] if isinstance(models, Model | str | os.PathLike) else models
    return _model_or_plan(partial(merging.merge, listed, output), "merge", options)


@called_from_python
def load(path: PathLike, *, storage_options: StorageOptions | None = None) -> Model:
    """Read a model file.

    Parameters
    ----------
    path : path or URL
    storage_options : dict, optional
        Credentials and the endpoint for a URL, as in pandas.

    Returns
    -------
    Model

    Examples
    --------
    >>> streampca.load("model.h5").n_components
    8
    """
    return public(load_model(paths.single(path)))


@called_from_python
def annotate(
    adata: Any,
    model: Model | PathLike,
    scores: Any,
    *,
    storage_options: StorageOptions | None = None,
) -> None:
    """Put the results into an `AnnData`, where `scanpy.pp.pca` would have put its own.

    Parameters
    ----------
    adata : AnnData
        Gains `obsm["X_pca"]`, `varm["PCs"]` and `uns["pca"]`, and after `top_variable` also
        `var["highly_variable"]`.
    model : Model or path
    scores : path or array
        The model's scores. A file's cells are matched by name. An array or a `.npy` file has no
        names, so its rows must be in the order of the cells.
    storage_options : dict, optional
        As for `load`.

    Examples
    --------
    >>> import anndata
    >>> adata = anndata.read_h5ad("cells.h5ad")
    >>> model = streampca.reduce(adata, "cells.zarr", n_components=5, column_mask="highly_variable")
    >>> streampca.annotate(adata, model, "cells.zarr")
    >>> adata.obsm["X_pca"].shape
    (300, 5)
    """
    annotating.annotate(adata, as_model(model), scores)


@taking_options_of("export")
def export(model: Model | PathLike, output: PathLike, **options: Unpack[ExportKeywords]) -> None:
    """Write a model's loadings, or its whole transform for serving.

    Parameters
    ----------
    model : Model or path
    output : path
        Its suffix picks the format: a table with a row for each column, or the input's grid; or
        .onnx or .npz for the transform. For loadings in memory, see `Model.loadings`.

    Examples
    --------
    >>> streampca.export("model.h5", "loadings.csv", scaling="correlation")
    """
    exporting.export(model, output, *_call("export", options))


@taking_options_of("relate")
def relate(
    scores: Any, data: Any, output: PathLike | None = None, **options: Unpack[RelateKeywords]
) -> Relations:
    """Relate other variables of the same rows to their scores, in one pass.

    Parameters
    ----------
    scores : path, array or frame
    data
        As for `fit`. Its rows are paired with the scores by labels that both have, or else by
        place. Each column goes by the rows in which it has a value.
    output : path, optional
        For the correlations or covariances, laid out as by `export`.

    Returns
    -------
    Relations
        With `correlation`, `covariance`, and in `groups` the mean scores of a table's categories.

    Examples
    --------
    >>> streampca.relate("scores.zarr", "data.h5").correlation.shape
    (64, 8)
    """
    return relating.relate(scores, data, output, *_call("relate", options))[0]


@taking_options_of("recall")
def recall(model: Model | PathLike, data: Any, **options: Unpack[RecallKeywords]) -> Record:
    """Measure how many of a row's ten nearest neighbours in `data` its scores still find.

    Parameters
    ----------
    model : Model or path
    data
        As for `fit`.

    Returns
    -------
    dict
        Its `recall` is a list with a dict for each number of components, whose keys are
        `n_components`, `cosine`, `inner_product` and `distance`.

    Examples
    --------
    >>> streampca.recall("model.h5", "data.h5")["recall"][-1]["n_components"]
    8
    """
    return searching.recall(model, data, *_call("recall", options))


@taking_options_of("calibrate")
def calibrate(
    model: Model | PathLike,
    data: Any,
    output: ModelPath = None,
    **options: Unpack[CalibrateKeywords],
) -> Model:
    """Set a model's control limits to quantiles of the T² and SPE of healthy rows.

    Parameters
    ----------
    model : Model or path
    data
        The healthy rows, given as for `fit`.
    output : path, optional
        Where to save the result.

    Returns
    -------
    Model
        A new one, which gives the same scores.

    Examples
    --------
    >>> streampca.calibrate("model.h5", "new.h5").id == streampca.load("model.h5").id
    True
    """
    parsed, caller = _call("calibrate", options)
    made, summary = calibrating.calibrate(model, data, output, parsed, caller)
    return public(made, summary | caller.observer.record())


@taking_options_of("report")
def report(
    model: Model | PathLike, output: PathLike, scores: Any = None, **options: Unpack[ReportKeywords]
) -> None:
    """Write one self-contained HTML page about a model.

    Parameters
    ----------
    model : Model or path
    output : path
    scores : path or array, optional
        The model's scores, to be plotted too.

    Examples
    --------
    >>> streampca.report("model.h5", "report.html", scores="scores.zarr")
    """
    reporting.report(model, scores, output, *_call("report", options))


@called_from_python
def compare(
    old: Model | PathLike, new: Model | PathLike, *, storage_options: StorageOptions | None = None
) -> Record:
    """Measure how the data of two models differs.

    Parameters
    ----------
    old, new : Model or path
    storage_options : dict, optional
        As for `load`.

    Returns
    -------
    dict
        The angles between the components, the shifts, and the columns that changed most.

    Examples
    --------
    >>> drift = streampca.compare("model.h5", streampca.fit("new.h5", n_components=8))
    >>> len(drift["principal_angles"])
    8
    """
    return comparing.compare(old, new, Observer(quiet=False))


@taking_options_of("run")
def run(config: PathLike | Mapping[str, Any], **options: Unpack[RunKeywords]) -> Record:
    """Do one run of a nightly job.

    Parameters
    ----------
    config : path or dict
        A TOML file, or its keys.

    Returns
    -------
    dict
        The run's summary. An alert raises nothing, so look at its `alerts`.

    Examples
    --------
    >>> streampca.run({"inputs": ["day-*.h5"], "output": "out", "n_components": 4})["run"]
    1
    """
    from streampca.nightly.night import run_nightly

    return run_nightly(config, *_call("run", options))


@taking_options_of("rollback")
def rollback(
    config: PathLike | Mapping[str, Any], to: int, **options: Unpack[RollbackKeywords]
) -> Record:
    """Make an earlier run of a nightly job current again, and keep out the inputs since then.

    Parameters
    ----------
    config : path or dict
        As for `run`.
    to : int
        The number of the run.

    Returns
    -------
    dict
        The summary.

    Examples
    --------
    >>> job = {"inputs": ["day-1.h5"], "output": "undone", "n_components": 4}
    >>> first = streampca.run(job)
    >>> job["inputs"].append("day-2.h5")
    >>> second = streampca.run(job)
    >>> summary = streampca.rollback(job, to=first["run"])
    >>> streampca.load("undone/model.h5").rows
    300
    """
    from streampca.nightly.rollback import roll_back

    return roll_back(config, to, *_call("rollback", options))


@taking_options_of("status")
def status(config: PathLike | Mapping[str, Any], **options: Unpack[StatusKeywords]) -> Record:
    """Show what a nightly job has published and what it holds, without a run.

    Parameters
    ----------
    config : path or dict
        As for `run`.

    Returns
    -------
    dict
        `run`, the paths of its `model` and `scores`, `held`, `alerts`, and the recent `runs`.

    Examples
    --------
    >>> job = {"inputs": ["day-1.h5"], "output": "shown", "n_components": 4}
    >>> summary = streampca.run(job)
    >>> streampca.status(job)["scores"]
    ['shown/scores/day-1.zarr']
    """
    from streampca.nightly import status as upkeep

    return upkeep.status(config, *_call("status", options))


@taking_options_of("prune")
def prune(config: PathLike | Mapping[str, Any], **options: Unpack[PruneKeywords]) -> Record:
    """Delete a nightly job's scores that are not current, and the row labels of its past runs.

    Parameters
    ----------
    config : path or dict
        As for `run`.

    Returns
    -------
    dict
        The summary.

    Examples
    --------
    >>> job = {"inputs": ["day-1.h5"], "output": "pruned", "n_components": 4}
    >>> summary = streampca.run(job)
    >>> streampca.prune(job)["scores_deleted"]
    0
    """
    from streampca.nightly import status as upkeep

    return upkeep.prune(config, *_call("prune", options))


def _call(verb: str, given: Mapping[str, Any]) -> tuple[Options, Caller]:
    """Return the last two arguments of every verb. The budget is for what the call adds."""
    options = parse_options(given, accepted_by(verb))  # first, since it may import pydantic
    return options, Caller(Observer(options.quiet, options.progress), resident_bytes())


def _run(run: _Verb, verb: str, given: Mapping[str, Any]) -> tuple[Outcome | None, Record]:
    """Run a verb, and return its outcome and summary, or else just the plan of a dry run."""
    options, caller = _call(verb, given)
    try:
        result, observer = run(options, caller), caller.observer
    except BudgetError as error:
        if error.dry_run:
            _shown(error.dry_run)
        raise
    if isinstance(result, DryRun):
        return None, _shown(result)
    return result, outcome_record(result, observer.seconds) | observer.record()


def _model_or_plan(run: _Verb, verb: str, given: Mapping[str, Any]) -> Model | Record:
    outcome, record = _run(run, verb, given)
    return public(outcome.model, record) if outcome else record


def _summary_or_plan(run: _Verb, verb: str, given: Mapping[str, Any]) -> Record:
    return _run(run, verb, given)[1]


def _shown(dry_run: DryRun) -> Record:
    print(wording.printable(as_keywords(plan_text(dry_run), [dry_run.name])))
    return plan_record(dry_run)
