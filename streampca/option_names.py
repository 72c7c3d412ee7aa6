"""Which options each job takes. Apart from `options`, so that `--help` need not import pydantic."""

CLUSTERS = ("scheduler", "cluster", "client")
SOLVING = ("n_components", "center", "standardize", "whiten", "ddof")
ACCUMULATING = ("precision", "solver", "tolerance", "max_passes")
SELECTING = ("columns", "exclude", "column_mask")
PARSING = ("delimiter", "decimal", "encoding", "header", "skip_rows", "na_values")
# A model records these, and `transform` takes them from it unless they are given.
INTERPRETING = ("sample_axes", "id_column", "missing", "absent_columns", *PARSING)

# Each names an array with a value for every row; or, in Python, is one.
PER_ROW = ("row_mask", "weights", "center_by")
ROW_WISE = ("normalize_total", "log1p", "normalize_l2")
PREPARING = (*PER_ROW, *ROW_WISE, "top_variable", "clip", "column_weights")

_FITTING = (*SOLVING, "dataset", *SELECTING, *PREPARING, *INTERPRETING, *ACCUMULATING)
_MAPPING = ("center_by", "dtype")
_PASSING = ("workers", *CLUSTERS, "cluster_timeout", "checkpoint_every")
_RUNNING = ("memory", "overwrite", "dry_run", "quiet")
_JUDGING = ("diagnostics", "confidence")

ACCEPTED = {
    "fit": (*_FITTING, "report", *_PASSING, "shard", *_RUNNING),
    "reduce": (*_FITTING, "dtype", *_JUDGING, "report", *_PASSING, *_RUNNING),
    "transform": (
        *("dataset", *INTERPRETING, "row_mask", *_MAPPING, *_JUDGING),
        *(*_PASSING, "shard", *_RUNNING),
    ),
    "inverse": ("dataset", "id_column", *PARSING, *_MAPPING, *_PASSING, "shard", *_RUNNING),
    "merge": (*SOLVING, *_RUNNING),
    "report": ("confidence", "memory", "overwrite", "quiet"),
    "run": ("memory", "workers", "accept", "dry_run", "quiet"),
}
NIGHTLY = tuple(
    name for name in ACCEPTED["reduce"] if name not in ("client", "overwrite", "dry_run")
)
