"""These are the types of the Python keywords. `scripts/derive.py` writes them from the table."""

from collections.abc import Iterable
from typing import Any, Literal, TypedDict

from streampca.options.readers import Items, Markers, PathLike
from streampca.options.table import Missing, Precision


class _WithMemory(TypedDict, total=False):
    memory: float | str | None
    quiet: bool | None


class _WithOverwrite(_WithMemory, total=False):
    overwrite: bool | None


class _WithDataset(TypedDict, total=False):
    dataset: str | None
    na_values: Markers | None
    center_by: Any
    regress_out: Any


class _WithWorkers(_WithMemory, total=False):
    workers: int | None


class _WithVariables(_WithDataset, total=False):
    variables: str | Iterable[str] | None
    sample_axes: Items | None
    where: str | Iterable[str] | None
    missing: Missing | None
    absent_columns: Literal["error", "zero", "mean", "drop-columns"] | None
    row_mask: Any


class _WithIdColumn(_WithDataset, _WithOverwrite, _WithWorkers, total=False):
    id_column: str | None
    delimiter: str | None
    decimal: Literal[".", ","] | None
    encoding: str | None
    header: bool | None
    skip_rows: int | None
    scheduler: PathLike | None
    cluster: PathLike | None
    client: Any
    cluster_timeout: float | None
    checkpoint_every: float | None


class _WithNComponents(_WithOverwrite, total=False):
    n_components: float | Literal["mle"] | None
    center: bool | None
    no_center: bool | None
    standardize: bool | None
    whiten: bool | None
    ddof: int | None


class _WithDtype(_WithIdColumn, total=False):
    dtype: Any
    carry: str | Iterable[str] | None


class _WithConfidence(_WithOverwrite, total=False):
    confidence: float | None


class _WithShard(_WithIdColumn, total=False):
    shard: str | tuple[int, int] | None


class _WithDryRun(_WithWorkers, total=False):
    dry_run: bool | None


class _WithPrecision(_WithNComponents, _WithVariables, _WithIdColumn, total=False):
    precision: Precision | None
    refine: bool | None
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
    normalize: Literal["snv", "poisson", "pearson"] | None
    top_variable: int | None
    top_variable_by: Any
    clip: float | None
    column_weights: Any
    report: PathLike | None


class _WithDiagnostics(_WithVariables, _WithDtype, _WithConfidence, total=False):
    diagnostics: bool | None


class FitKeywords(_WithPrecision, _WithShard, total=False):
    """These are the keywords of `streampca.fit`."""


class ReduceKeywords(_WithPrecision, _WithDiagnostics, total=False):
    """These are the keywords of `streampca.reduce`."""


class MergeKeywords(_WithNComponents, total=False):
    """These are the keywords of `streampca.merge`."""


class TransformKeywords(_WithDiagnostics, _WithShard, _WithDryRun, total=False):
    """These are the keywords of `streampca.transform`."""


class InverseKeywords(_WithDtype, _WithShard, _WithDryRun, total=False):
    """These are the keywords of `streampca.inverse`."""


class InMemoryKeywords(_WithVariables, total=False):
    """These are the keywords of `streampca.Model.transform`."""


class ReportKeywords(_WithConfidence, total=False):
    """These are the keywords of `streampca.report`."""


class RunKeywords(_WithDryRun, total=False):
    """These are the keywords of `streampca.run`."""

    accept: bool | None
