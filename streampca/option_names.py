"""Which options each job takes. Apart from `options`, so that `--help` need not import pydantic."""

CLUSTERS = ("scheduler", "cluster", "client")
SOLVING = ("n_components", "center", "standardize", "whiten", "ddof")
ACCUMULATING = ("precision", "solver", "tolerance", "max_passes")
SELECTING = ("columns", "exclude", "column_mask")
PARSING = ("delimiter", "decimal", "encoding", "header", "skip_rows", "na_values")
# A model records these, and `transform` takes them from it unless they are given.
INTERPRETING = ("sample_axes", "id_column", "missing", "absent_columns", *PARSING)

_FITTING = (*SOLVING, "dataset", *SELECTING, *INTERPRETING, *ACCUMULATING)
_PASSING = ("workers", *CLUSTERS, "cluster_timeout", "checkpoint_every")
_RUNNING = ("memory", "overwrite", "dry_run", "quiet")

ACCEPTED = {
    "fit": (*_FITTING, *_PASSING, "shard", *_RUNNING),
    "reduce": (*_FITTING, "dtype", *_PASSING, *_RUNNING),
    "transform": ("dataset", *INTERPRETING, "dtype", *_PASSING, "shard", *_RUNNING),
    "inverse": ("dataset", "id_column", *PARSING, "dtype", *_PASSING, "shard", *_RUNNING),
    "merge": (*SOLVING, *_RUNNING),
}
