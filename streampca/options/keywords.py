"""These are the types of the Python keywords. `scripts/derive.py` writes them from the table."""

from typing import Any, Literal, TypedDict

from streampca.options.readers import Items, PathLike
from streampca.options.table import Missing, Precision


class _WithNComponents(TypedDict, total=False):
    n_components: float | Literal["mle"] | None
    center: bool | None
    standardize: bool | None
    whiten: bool | None
    ddof: int | None
    no_center: bool | None


class _WithPrecision(TypedDict, total=False):
    precision: Precision | None
    solver: Literal["exact", "iterative"] | None
    tolerance: float | None
    max_passes: int | None
    columns: Items | None
    exclude: Items | None
    column_mask: str | None
    weights: Any
    normalize_total: float | Literal["median"] | None
    log1p: bool | None
    normalize_l2: bool | None
    top_variable: int | None
    clip: float | None
    column_weights: Any
    report: PathLike | None


class _WithDataset(TypedDict, total=False):
    dataset: str | None
    center_by: Any


class _WithSampleAxes(TypedDict, total=False):
    sample_axes: Items | None
    missing: Missing | None
    absent_columns: Literal["error", "zero", "mean"] | None
    row_mask: Any


class _WithIdColumn(TypedDict, total=False):
    id_column: str | None
    delimiter: str | None
    decimal: Literal[".", ","] | None
    encoding: str | None
    header: bool | None
    skip_rows: int | None
    na_values: Items | None
    scheduler: PathLike | None
    cluster: PathLike | None
    client: Any
    cluster_timeout: float | None
    checkpoint_every: float | None


class _WithDtype(TypedDict, total=False):
    dtype: Any


class _WithDiagnostics(TypedDict, total=False):
    diagnostics: bool | None


class _WithConfidence(TypedDict, total=False):
    confidence: float | None


class _WithOverwrite(TypedDict, total=False):
    overwrite: bool | None


class _WithShard(TypedDict, total=False):
    shard: str | tuple[int, int] | None


class _WithMemory(TypedDict, total=False):
    memory: float | str | None
    quiet: bool | None


class _WithWorkers(TypedDict, total=False):
    workers: int | None


class _WithAccept(TypedDict, total=False):
    accept: bool | None


class FitKeywords(
    _WithNComponents,
    _WithPrecision,
    _WithDataset,
    _WithSampleAxes,
    _WithIdColumn,
    _WithOverwrite,
    _WithShard,
    _WithMemory,
    _WithWorkers,
):
    """These are the keywords of `streampca.fit`."""


class ReduceKeywords(
    _WithNComponents,
    _WithPrecision,
    _WithDataset,
    _WithSampleAxes,
    _WithIdColumn,
    _WithDtype,
    _WithDiagnostics,
    _WithConfidence,
    _WithOverwrite,
    _WithMemory,
    _WithWorkers,
):
    """These are the keywords of `streampca.reduce`."""


class MergeKeywords(_WithNComponents, _WithOverwrite, _WithMemory):
    """These are the keywords of `streampca.merge`."""


class TransformKeywords(
    _WithDataset,
    _WithSampleAxes,
    _WithIdColumn,
    _WithDtype,
    _WithDiagnostics,
    _WithConfidence,
    _WithOverwrite,
    _WithShard,
    _WithMemory,
    _WithWorkers,
):
    """These are the keywords of `streampca.transform`."""


class InverseKeywords(
    _WithDataset, _WithIdColumn, _WithDtype, _WithOverwrite, _WithShard, _WithMemory, _WithWorkers
):
    """These are the keywords of `streampca.inverse`."""


class InMemoryKeywords(_WithDataset, _WithSampleAxes):
    """These are the keywords of `streampca.Model.transform`."""


class ReportKeywords(_WithConfidence, _WithOverwrite, _WithMemory):
    """These are the keywords of `streampca.report`."""


class RunKeywords(_WithMemory, _WithWorkers, _WithAccept):
    """These are the keywords of `streampca.run`."""
