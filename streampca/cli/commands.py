"""The commands. Each passes its parameters on by name, so their bodies do not repeat them."""

from typing import Annotated

import typer

from streampca.cli import parameters as p
from streampca.cli.session import Session
from streampca.version import __version__

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # importing rich would double the time that --help takes
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"streampca {__version__}")
        raise typer.Exit


@app.callback()
def streampca(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Exact PCA for data larger than memory.

    \b
    Example:
      streampca reduce data.h5 -k 32 -o scores.zarr --memory 2GB
    """


@app.command()
def reduce(
    context: typer.Context,
    inputs: p.Inputs,
    n_components: p.RequiredComponents,
    output: p.ArrayOutput,
    model: Annotated[
        str | None,
        typer.Option("--model", metavar="MODEL", help="Default: NAME.model.h5 beside NAME.zarr."),
    ] = None,
    dataset: p.Dataset = None,
    standardize: p.Standardize = None,
    center: p.Center = None,
    whiten: p.Whiten = None,
    ddof: p.Ddof = None,
    precision: p.Precision = None,
    dtype: p.Dtype = None,
    memory: p.Memory = None,
    workers: p.Workers = None,
    scheduler: p.Scheduler = None,
    cluster: p.Cluster = None,
    cluster_timeout: p.ClusterTimeout = None,
    checkpoint_every: p.CheckpointEvery = None,
    overwrite: p.Overwrite = False,
    dry_run: p.DryRun = False,
    json: p.Json = False,
    quiet: p.Quiet = False,
) -> None:
    """Fit a model and write the scores, in two passes.

    \b
    Example:
      streampca reduce data.h5 -d X -k 32 -o scores.zarr
    """
    with Session(context.params) as session:
        session.report(session.caller.reduce(inputs, output, model, session.options))


@app.command()
def fit(
    context: typer.Context,
    inputs: p.Inputs,
    output: p.ModelOutput,
    n_components: p.Components = None,
    dataset: p.Dataset = None,
    standardize: p.Standardize = None,
    center: p.Center = None,
    whiten: p.Whiten = None,
    ddof: p.Ddof = None,
    precision: p.Precision = None,
    memory: p.Memory = None,
    workers: p.Workers = None,
    scheduler: p.Scheduler = None,
    cluster: p.Cluster = None,
    cluster_timeout: p.ClusterTimeout = None,
    shard: p.Shard = None,
    checkpoint_every: p.CheckpointEvery = None,
    overwrite: p.Overwrite = False,
    dry_run: p.DryRun = False,
    json: p.Json = False,
    quiet: p.Quiet = False,
) -> None:
    """Fit a model, in one pass. Without -k, it keeps every component.

    \b
    Example:
      streampca fit 'day-*.h5' -k 0.95 --standardize -o model.h5
    """
    with Session(context.params) as session:
        session.report(session.caller.fit(inputs, output, session.options))


@app.command()
def transform(
    context: typer.Context,
    model: p.ModelFile,
    inputs: p.Inputs,
    output: p.ArrayOutput,
    dataset: p.Dataset = None,
    dtype: p.Dtype = None,
    memory: p.Memory = None,
    workers: p.Workers = None,
    scheduler: p.Scheduler = None,
    cluster: p.Cluster = None,
    cluster_timeout: p.ClusterTimeout = None,
    shard: p.Shard = None,
    checkpoint_every: p.CheckpointEvery = None,
    overwrite: p.Overwrite = False,
    dry_run: p.DryRun = False,
    json: p.Json = False,
    quiet: p.Quiet = False,
) -> None:
    """Write the scores of data under an existing model.

    \b
    Example:
      streampca transform model.h5 new.h5 -o new-scores.zarr
    """
    with Session(context.params) as session:
        session.report(session.caller.map("transform", model, inputs, output, session.options))


@app.command()
def inverse(
    context: typer.Context,
    model: p.ModelFile,
    inputs: Annotated[list[str], typer.Argument(metavar="SCORES...", help="That model's scores.")],
    output: p.ArrayOutput,
    dataset: p.Dataset = None,
    dtype: p.Dtype = None,
    memory: p.Memory = None,
    workers: p.Workers = None,
    scheduler: p.Scheduler = None,
    cluster: p.Cluster = None,
    cluster_timeout: p.ClusterTimeout = None,
    checkpoint_every: p.CheckpointEvery = None,
    overwrite: p.Overwrite = False,
    dry_run: p.DryRun = False,
    json: p.Json = False,
    quiet: p.Quiet = False,
) -> None:
    """Reconstruct rows from their scores.

    \b
    Example:
      streampca inverse scores.model.h5 scores.zarr -o restored.h5
    """
    with Session(context.params) as session:
        session.report(session.caller.map("inverse", model, inputs, output, session.options))


@app.command()
def inspect(
    context: typer.Context,
    path: Annotated[str, typer.Argument(metavar="PATH", help="A data file or a model.")],
    json: p.Json = False,
) -> None:
    """Show the arrays in a data file, or what a model holds.

    \b
    Example:
      streampca inspect data.h5
    """
    with Session(context.params) as session:
        from streampca.cli.inspection import inspection

        session.show(*inspection(path))


@app.command()
def merge(
    context: typer.Context,
    inputs: Annotated[
        list[str], typer.Argument(metavar="MODEL...", help="Models of different rows.")
    ],
    output: p.ModelOutput,
    n_components: p.Components = None,
    standardize: p.Standardize = None,
    center: p.Center = None,
    whiten: p.Whiten = None,
    ddof: p.Ddof = None,
    memory: p.Memory = None,
    overwrite: p.Overwrite = False,
    dry_run: p.DryRun = False,
    json: p.Json = False,
    quiet: p.Quiet = False,
) -> None:
    """Pool models into one, without reading their data.

    Options that are not given are those of the models, so with one model this solves it again.

    \b
    Example:
      streampca merge january.h5 february.h5 -k 32 -o winter.h5
    """
    with Session(context.params) as session:
        session.report(session.caller.merge(inputs, output, session.options))
