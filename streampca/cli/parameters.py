"""The arguments and options that the commands share. `streampca.options` validates them."""

from collections.abc import Callable
from inspect import Parameter, signature
from typing import Annotated, Any

from typer import Argument, Option

from streampca.option_names import ACCEPTED

InputPaths = Annotated[
    list[str],
    Argument(
        metavar="INPUT...",
        help="HDF5, h5ad, NetCDF, MATLAB, Zarr, .npy, Parquet or CSV: paths, quoted globs, or "
        "@FILE with one a line. Stacked by rows.",
    ),
]
ModelFile = Annotated[str, Argument(metavar="MODEL", help="A model file.")]
ArrayOutput = Annotated[
    str,
    Option(
        "-o",
        "--output",
        metavar="PATH",
        help="Ends in .zarr, .h5, .nc, .npy, .parquet or .csv. With {stem} in its name, one for "
        "each input.",
    ),
]
ModelOutput = Annotated[str, Option("-o", "--output", metavar="MODEL", help="The model to write.")]

_COMPONENTS = Option(
    "-k",
    "--components",
    metavar="K",
    help="A count, a fraction of the variance such as 0.95, or mle.",
)
RequiredComponents = Annotated[str, _COMPONENTS]


def _value(flags: str, text: str) -> Any:
    """`flags` ends in the value's name."""
    *names, metavar = flags.split()
    return Annotated[str | None, Option(*names, metavar=metavar, help=text)]


def _switch(flags: str, text: str) -> Any:
    return Annotated[bool | None, Option(flags, help=text)]


_OPTIONS = {
    "n_components": Annotated[str | None, _COMPONENTS],
    "center": _switch("--center/--no-center", "Subtract each column's mean (the default)."),
    "standardize": _switch(
        "--standardize/--no-standardize", "Scale each column to unit variance first."
    ),
    "whiten": _switch("--whiten/--no-whiten", "Scale the scores to unit variance."),
    "ddof": _value("--ddof 0|1", "Variances divide by rows minus this. Default: 1."),
    "dataset": _value("-d --dataset NAME", "The array or table, where a file holds several."),
    "columns": _value("--columns LIST", "Use only these: names or ranges such as 0:10, or @FILE."),
    "exclude": _value("--exclude LIST", "Leave these columns out, given likewise."),
    "column_mask": _value(
        "--column-mask NAME", "Use the columns where this array in the file is true."
    ),
    "sample_axes": _value(
        "--sample-axes LIST", "The axes that run over samples, by number or name."
    ),
    "id_column": _value("--id-column NAME", "Row labels to carry to the output."),
    "row_mask": _value("--row-mask NAME", "Use the rows where this array or column is true."),
    "weights": _value("--weights NAME", "An array or column: how many times each row counts."),
    "normalize_total": _value("--normalize-total T|median", "Scale each row to this sum."),
    "log1p": _switch("--log1p", "Take log(1 + x), after --normalize-total."),
    "normalize_l2": _switch("--normalize-l2", "Scale each row to length 1, after --log1p."),
    "top_variable": _value("--top-variable N", "Use only the N most variable columns."),
    "center_by": _value(
        "--center-by NAME", "Subtract each group's own mean: time.month, obs/batch or any label."
    ),
    "clip": _value("--clip C", "With --standardize, limit values to C standard deviations."),
    "column_weights": _value(
        "--column-weights NAME|coslat", "Multiply the centred columns. coslat is for lat-lon grids."
    ),
    "missing": _value(
        "--missing HOW", "For gaps: error (the default), drop, drop-columns or mean."
    ),
    "absent_columns": _value(
        "--absent-columns HOW",
        "For columns that an input lacks: error (the default), zero or mean.",
    ),
    "delimiter": _value("--delimiter CHARACTER", "Of a text table. Default: detected."),
    "decimal": _value("--decimal .|,", "The decimal mark of a text table. Default: a point."),
    "encoding": _value("--encoding NAME", "Of a text table. Default: utf-8."),
    "header": _switch(
        "--header/--no-header", "Whether a text table names its columns. Default: detected."
    ),
    "skip_rows": _value("--skip-rows N", "Lines to skip above a text table. Default: detected."),
    "na_values": _value("--na-values LIST", "What else marks a gap in a text table, such as -999."),
    "precision": _value(
        "--precision float64|mixed",
        "mixed multiplies in float32: faster, with about 8 digits. Default: float64.",
    ),
    "solver": _value(
        "--solver exact|iterative", "iterative is for data too large on both sides. Default: exact."
    ),
    "tolerance": _value("--tolerance T", "The residual at which iterating stops. Default: 1e-8."),
    "max_passes": _value("--max-passes N", "The most iterations. Default: 100."),
    "dtype": _value(
        "--dtype TYPE",
        "float16, float32 or float64. Default: float64 for float64 input, else float32.",
    ),
    "diagnostics": _switch("--diagnostics", "Also write each row's t2 and spe, to find outliers."),
    "confidence": _value("--confidence P", "The level of their control limits. Default: 0.99."),
    "report": _value("--report FILE", "Also write an HTML report."),
    "workers": _value("--workers N", "Default: the cores that the job may use."),
    "scheduler": _value(
        "--scheduler local|ADDRESS|FILE",
        "Run on Dask: start a cluster here, or join one. Default: threads.",
    ),
    "cluster": _value("--cluster FILE", "Start Dask workers through a batch system."),
    "cluster_timeout": _value(
        "--cluster-timeout SECONDS",
        "How long to wait for a scheduler or workers. Default: 30, or 3600 in a queue.",
    ),
    "checkpoint_every": _value(
        "--checkpoint-every SECONDS",
        "Running the same command again resumes from the last. Default: 60.",
    ),
    "shard": _value("--shard I/N", "Do only share I of N, counted from 0."),
    "memory": _value("--memory SIZE", "Peak memory, such as 2GB. Default: what is free."),
    "overwrite": _switch("--overwrite", "Replace an output that exists."),
    "accept": _switch("--accept", "Publish even if an alert would hold the results back."),
    "dry_run": _switch("--dry-run", "Print the plan and stop."),
    "quiet": _switch("--quiet", "Show no progress."),
    "json": _switch("--json", "Print the summary as one JSON object."),
}


def with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer, in place of a command's `**options`, those that its job accepts."""
    *own, _ = signature(command).parameters.values()
    names = (*ACCEPTED.get(command.__name__, ()), "json")
    added = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=_OPTIONS[name])
        for name in names
        if name in _OPTIONS and name not in command.__annotations__
    ]
    command.__signature__ = signature(command).replace(parameters=[*own, *added])  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in (*own, *added)}
    return command
