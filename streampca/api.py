"""The Python API checks its keywords against the table of options, and calls the verbs."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, Unpack, overload

from streampca import wording
from streampca.core.reductions.moments import Moments
from streampca.credentials import StorageOptions
from streampca.engine.machine import resident_bytes
from streampca.engine.observer import Observer
from streampca.io.writers.model_file import as_model, load_model
from streampca.model import Model, public
from streampca.options.keywords import (
    CalibrateKeywords,
    ExportKeywords,
    FitKeywords,
    InverseKeywords,
    MergeKeywords,
    RecallKeywords,
    ReduceKeywords,
    ReportKeywords,
    RollbackKeywords,
    RunKeywords,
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
    searching,
)
from streampca.verbs.job import Caller, DryRun, Outcome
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
    process. A dry run returns its plan as a dict.

    Parameters
    ----------
    data
        A path, folder, glob or `@FILE`; an array, tensor, sparse matrix, `DataArray` or `AnnData`;
        a frame of pandas, Dask, Polars, Arrow or DuckDB;
        a list of those, stacked by rows; an iterable of 2-D blocks; or `Moments`.
    output
        Where to save the model. With one, a job on files that is interrupted can be resumed.

    Returns
    -------
    Model
        For example, `fit("data.h5", n_components=32).transform(rows)` gives 32 scores a row.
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
    """Fit `n_components` to `data` and write its scores, in two passes, and return the model.

    The suffix of `output` picks the format: `.zarr`, `.h5`, `.nc`, `.npy`, `.parquet` or `.csv`.
    The model is saved to `model`, or beside the scores: `scores.model.h5` for `scores.zarr`. An
    iterable of blocks is first copied to a scratch file beside `output`.
    """
    verb = partial(reporting.with_report, partial(fitting.reduce, data, output, model))
    return _model_or_plan(verb, "reduce", options)


@taking_options_of("transform")
def transform(
    model: Model | PathLike, data: Any, output: PathLike, **options: Unpack[TransformKeywords]
) -> Record:
    """Write the scores of `data` in one pass, and return the summary. See `Model.transform` too."""
    return _summary_or_plan(
        partial(projecting.transform, model, data, output), "transform", options
    )


@taking_options_of("inverse")
def inverse(
    model: Model | PathLike, scores: Any, output: PathLike, **options: Unpack[InverseKeywords]
) -> Record:
    """Write the rows that `scores` stand for as the array `data`, and return the summary."""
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
    """Return the model of all the rows behind `models`, without reading any of them.

    Options that are not given are those of the models, so merging one model solves it again
    with some options changed.
    """
    listed = [models] if isinstance(models, Model | str | os.PathLike) else models
    return _model_or_plan(partial(merging.merge, listed, output), "merge", options)


@called_from_python
def load(path: PathLike, *, storage_options: StorageOptions | None = None) -> Model:
    """Read a model file."""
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

    It fills `obsm["X_pca"]`, `varm["PCs"]` and `uns["pca"]`, and after `top_variable` also
    `var["highly_variable"]`. `scores` is a file of this model's scores, whose cells are matched by
    name, or an array with a row for each cell.
    """
    annotating.annotate(adata, as_model(model), scores)


@taking_options_of("export")
def export(model: Model | PathLike, output: PathLike, **options: Unpack[ExportKeywords]) -> None:
    """Write a model's loadings: as a table with a row for each column, or on the input's grid.

    The suffix of `output` picks the format. For an array in memory, see `Model.loadings`.
    """
    exporting.export(model, output, *_call("export", options))


@taking_options_of("recall")
def recall(model: Model | PathLike, data: Any, **options: Unpack[RecallKeywords]) -> Record:
    """Measure how many of a row's ten nearest neighbours in `data` its scores still find.

    The result's `recall` is a list with a dict for each number of components, whose keys are
    `n_components`, `cosine`, `inner_product` and `distance`.
    """
    return searching.recall(model, data, *_call("recall", options))


@taking_options_of("calibrate")
def calibrate(
    model: Model | PathLike,
    data: Any,
    output: ModelPath = None,
    **options: Unpack[CalibrateKeywords],
) -> Model:
    """Return the model with control limits that are quantiles of `data`, which must be healthy."""
    parsed, caller = _call("calibrate", options)
    made, summary = calibrating.calibrate(model, data, output, parsed, caller)
    return public(made, summary | {"warnings": list(caller.observer.warnings)})


@taking_options_of("report")
def report(
    model: Model | PathLike, output: PathLike, scores: Any = None, **options: Unpack[ReportKeywords]
) -> None:
    """Write one self-contained HTML page about a model, and about its `scores` if given."""
    reporting.report(model, scores, output, *_call("report", options))


@called_from_python
def compare(
    old: Model | PathLike, new: Model | PathLike, *, storage_options: StorageOptions | None = None
) -> Record:
    """Measure how the data of two models differs: the angles, the shifts and the columns."""
    return comparing.compare(old, new, Observer(quiet=False))


@taking_options_of("run")
def run(config: PathLike | Mapping[str, Any], **options: Unpack[RunKeywords]) -> Record:
    """Do one run of a nightly job, from a TOML file or a dict, and return its summary."""
    from streampca.nightly.night import run_nightly

    return run_nightly(config, *_call("run", options))


@taking_options_of("rollback")
def rollback(
    config: PathLike | Mapping[str, Any], to: int, **options: Unpack[RollbackKeywords]
) -> Record:
    """Make the run `to` of a nightly job current again, and keep out the inputs since then."""
    from streampca.nightly.night import roll_back

    return roll_back(config, to, *_call("rollback", options))


def _call(verb: str, given: Mapping[str, Any]) -> tuple[Options, Caller]:
    """Return the last two arguments of every verb. The budget is for what the call adds."""
    options = parse_options(given, accepted_by(verb))  # first, since it may import pydantic
    return options, Caller(Observer(options.quiet, options.progress), resident_bytes())


def _run(run: _Verb, verb: str, given: Mapping[str, Any]) -> tuple[Outcome | None, Record]:
    """Run a verb, and return its outcome and summary, or else just the plan of a dry run."""
    options, caller = _call(verb, given)
    result, observer = run(options, caller), caller.observer
    if isinstance(result, DryRun):
        return None, _shown(result)
    return result, outcome_record(result, observer.seconds) | {"warnings": list(observer.warnings)}


def _model_or_plan(run: _Verb, verb: str, given: Mapping[str, Any]) -> Model | Record:
    outcome, record = _run(run, verb, given)
    return public(outcome.model, record) if outcome else record


def _summary_or_plan(run: _Verb, verb: str, given: Mapping[str, Any]) -> Record:
    return _run(run, verb, given)[1]


def _shown(dry_run: DryRun) -> Record:
    print(wording.printable(as_keywords(plan_text(dry_run), [dry_run.name])))
    return plan_record(dry_run)
