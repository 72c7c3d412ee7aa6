"""The types of the Python keywords. `scripts/derive.py` writes them from the table."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypedDict

from streampca.options.readers import Items, Markers, PathLike
from streampca.options.table import LoadingScale, Missing, Precision


class _WithStorageOptions(TypedDict, total=False):
    storage_options: Mapping[str, Any] | None


class _WithMemory(_WithStorageOptions, total=False):
    memory: float | str | None


class _WithQuiet(_WithMemory, total=False):
    quiet: bool | None


class _WithWorkers(_WithMemory, total=False):
    workers: int | None


class _WithOverwrite(_WithQuiet, total=False):
    overwrite: bool | None


class _WithAllow(_WithMemory, total=False):
    allow: str | Iterable[str] | None


class _WithProgress(_WithWorkers, _WithQuiet, total=False):
    progress: Callable[[str, int, int | None], object] | None


class _WithDataset(_WithAllow, _WithWorkers, total=False):
    dataset: str | None
    id_column: str | None
    na_values: Markers | None
    center_by: Any
    regress_out: Any
    allow_missing_chunks: bool | None


class _WithVariables(_WithDataset, total=False):
    variables: str | Iterable[str] | None
    sample_axes: Items | None
    where: str | Iterable[str] | None
    absent_columns: Literal["error", "zero", "mean", "drop-columns"] | None
    row_mask: Any


class _WithDelimiter(_WithDataset, _WithProgress, total=False):
    delimiter: str | None
    decimal: Literal[".", ","] | None
    encoding: str | None
    header: bool | None
    skip_rows: int | None
    scheduler: PathLike | None
    cluster: PathLike | None
    client: Any
    cluster_timeout: float | None
    shared_scratch: bool | None


class _WithNormalizeScores(_WithAllow, total=False):
    normalize_scores: bool | None


class _WithMissing(_WithVariables, total=False):
    missing: Missing | None


class _WithSkipFooter(_WithVariables, _WithDelimiter, total=False):
    skip_footer: int | None


class _WithBaseline(_WithVariables, total=False):
    baseline: str | Iterable[str] | None


class _WithCarry(_WithDataset, total=False):
    carry: str | Iterable[str] | None


class _WithCheckpointEvery(_WithDelimiter, _WithOverwrite, total=False):
    checkpoint_every: float | None


class _WithNComponents(_WithOverwrite, _WithAllow, total=False):
    n_components: float | Literal["mle"] | None


class _WithDtype(_WithOverwrite, total=False):
    dtype: Any


class _WithConfidence(_WithOverwrite, total=False):
    confidence: float | None


class _WithDevice(_WithCheckpointEvery, total=False):
    device: Literal["cpu", "cuda"] | None


class _WithCenter(_WithNComponents, _WithNormalizeScores, total=False):
    center: bool | None
    no_center: bool | None
    standardize: bool | None
    whiten: bool | None
    ddof: int | None
    rotate: Literal["none", "varimax"] | None
    moments: bool | None


class _WithColumns(_WithSkipFooter, _WithBaseline, _WithCheckpointEvery, total=False):
    columns: Items | None
    exclude: Items | None
    column_mask: str | None
    weights: Any
    normalize_total: float | Literal["median"] | None
    log1p: bool | None
    normalize_l2: bool | None


class _WithUnfold(_WithDtype, _WithCarry, _WithDevice, total=False):
    unfold: bool | None


class _WithShard(_WithDevice, total=False):
    shard: str | tuple[int, int] | None


class _WithDryRun(_WithProgress, total=False):
    dry_run: bool | None


class _WithPrecision(_WithCenter, _WithMissing, _WithColumns, _WithDevice, total=False):
    precision: Precision | None
    refine: bool | None
    solver: Literal["exact", "iterative"] | None
    tolerance: float | None
    max_passes: int | None
    normalize: Literal["snv", "poisson", "pearson", "binomial"] | None
    top_variable: int | None
    top_variable_flavor: Literal["seurat", "seurat_v3"] | None
    top_variable_by: Any
    clip: float | None
    column_weights: Any
    report: PathLike | None


class _WithRecenter(_WithNormalizeScores, _WithMissing, _WithBaseline, _WithCarry, total=False):
    recenter: bool | None


class _WithDiagnostics(
    _WithNormalizeScores,
    _WithMissing,
    _WithSkipFooter,
    _WithBaseline,
    _WithConfidence,
    _WithUnfold,
    total=False,
):
    diagnostics: bool | None


class _WithScaling(_WithOverwrite, total=False):
    scaling: LoadingScale | None


class _WithColorBy(_WithConfidence, total=False):
    color_by: str | None


class FitKeywords(_WithPrecision, _WithShard, total=False):
    """The keywords of `streampca.fit`."""


class ReduceKeywords(_WithPrecision, _WithDiagnostics, _WithColorBy, total=False):
    """The keywords of `streampca.reduce`."""


class MergeKeywords(_WithCenter, total=False):
    """The keywords of `streampca.merge`."""


class InverseKeywords(_WithNComponents, _WithUnfold, _WithShard, _WithDryRun, total=False):
    """The keywords of `streampca.inverse`."""


class TransformKeywords(_WithRecenter, _WithDiagnostics, _WithShard, _WithDryRun, total=False):
    """The keywords of `streampca.transform`."""


class RecallKeywords(_WithNormalizeScores, _WithMissing, _WithSkipFooter, total=False):
    """The keywords of `streampca.recall`."""

    queries: int | None
    seed: int | None


class InMemoryKeywords(_WithRecenter, total=False):
    """The keywords of `streampca.Model.transform`."""


class RelateKeywords(_WithColumns, _WithCarry, _WithScaling, total=False):
    """The keywords of `streampca.relate`."""


class CalibrateKeywords(_WithMissing, _WithSkipFooter, _WithConfidence, total=False):
    """The keywords of `streampca.calibrate`."""


class ExportKeywords(_WithDtype, _WithScaling, total=False):
    """The keywords of `streampca.export`."""


class ReportKeywords(_WithColorBy, total=False):
    """The keywords of `streampca.report`."""

    supplementary: Any


class RunKeywords(_WithDryRun, total=False):
    """The keywords of `streampca.run`."""

    accept: bool | None


class RollbackKeywords(_WithProgress, total=False):
    """The keywords of `streampca.rollback`."""


class StatusKeywords(_WithStorageOptions, total=False):
    """The keywords of `streampca.status`."""


class PruneKeywords(_WithStorageOptions, total=False):
    """The keywords of `streampca.prune`."""
