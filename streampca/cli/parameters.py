"""The arguments and options that the commands share. `streampca.options` validates them."""

from typing import Annotated

from typer import Argument, Option

Inputs = Annotated[
    list[str],
    Argument(
        metavar="INPUT...",
        help="HDF5, Zarr or .npy: paths, quoted globs, or @FILE with one a line. Stacked by rows.",
    ),
]
ModelFile = Annotated[str, Argument(metavar="MODEL", help="A model file.")]

ArrayOutput = Annotated[
    str,
    Option(
        "-o",
        "--output",
        metavar="PATH",
        help="Ends in .zarr, .h5 or .npy. With {stem} in its name, one for each input.",
    ),
]
ModelOutput = Annotated[str, Option("-o", "--output", metavar="MODEL", help="The model to write.")]

_COMPONENTS = Option(
    "-k", "--components", metavar="K", help="A count, or a fraction of the variance such as 0.95."
)
Components = Annotated[str | None, _COMPONENTS]
RequiredComponents = Annotated[str, _COMPONENTS]
Dataset = Annotated[
    str | None,
    Option("-d", "--dataset", metavar="NAME", help="The array, where a file holds several."),
]
Standardize = Annotated[
    bool | None,
    Option("--standardize/--no-standardize", help="Scale each column to unit variance first."),
]
Center = Annotated[
    bool | None, Option("--center/--no-center", help="Subtract each column's mean (the default).")
]
Whiten = Annotated[
    bool | None, Option("--whiten/--no-whiten", help="Scale the scores to unit variance.")
]
Ddof = Annotated[
    str | None,
    Option("--ddof", metavar="0|1", help="Variances divide by rows minus this. Default: 1."),
]
Precision = Annotated[
    str | None,
    Option(
        "--precision",
        metavar="float64|mixed",
        help="mixed multiplies in float32: faster, with about 8 digits. Default: float64.",
    ),
]
Dtype = Annotated[
    str | None,
    Option(
        "--dtype",
        metavar="TYPE",
        help="float16, float32 or float64. Default: float64 for float64 input, else float32.",
    ),
]
Memory = Annotated[
    str | None,
    Option("--memory", metavar="SIZE", help="Peak memory, such as 2GB. Default: what is free."),
]
Workers = Annotated[
    str | None, Option("--workers", metavar="N", help="Default: the cores that the job may use.")
]
Scheduler = Annotated[
    str | None,
    Option(
        "--scheduler",
        metavar="local|ADDRESS|FILE",
        help="Run on Dask: start a cluster here, or join one. Default: threads.",
    ),
]
Cluster = Annotated[
    str | None,
    Option("--cluster", metavar="FILE", help="Start Dask workers through a batch system."),
]
ClusterTimeout = Annotated[
    str | None,
    Option(
        "--cluster-timeout",
        metavar="SECONDS",
        help="How long to wait for a scheduler or workers. Default: 30, or 3600 in a queue.",
    ),
]
Shard = Annotated[
    str | None, Option("--shard", metavar="I/N", help="Do only share I of N, counted from 0.")
]
CheckpointEvery = Annotated[
    str | None,
    Option(
        "--checkpoint-every",
        metavar="SECONDS",
        help="Running the same command again resumes from the last. Default: 60.",
    ),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an output that exists.")]
DryRun = Annotated[bool, Option("--dry-run", help="Print the plan and stop.")]
Json = Annotated[bool, Option("--json", help="Print the summary as one JSON object.")]
Quiet = Annotated[bool, Option("--quiet", help="Show no progress.")]
