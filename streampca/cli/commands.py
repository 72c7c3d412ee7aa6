"""Each command turns its arguments into a call of one verb, which it imports only then."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

import typer

from streampca.cli.options import PanelledCommand, RedactingGroup, flag_of, in_a_session
from streampca.cli.session import Session
from streampca.version import __version__

InputPaths = Annotated[
    list[str],
    typer.Argument(
        metavar="INPUT...",
        help="HDF5, h5ad, NetCDF, MATLAB, Zarr, NumPy, Parquet, Arrow or CSV: paths, folders, "
        "quoted globs, or @FILE with one a line. Stacked by rows.",
    ),
]
ModelFile = Annotated[str, typer.Argument(metavar="MODEL", help="A model file.")]
JobFile = Annotated[str, typer.Argument(metavar="JOB.toml", help="The job's config.")]
ArrayOutput = Annotated[
    str,
    typer.Option(
        "-o",
        "--output",
        metavar="PATH",
        help="Ends in .zarr, .h5, .nc, .npy, .parquet or .csv. With {stem} in its name, one for "
        "each input.",
    ),
]
ModelOutput = Annotated[
    str, typer.Option("-o", "--output", metavar="MODEL", help="The model to write.")
]

app = typer.Typer(
    cls=RedactingGroup,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # importing rich would double the time that --help takes
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def command(function: Callable[..., None]) -> None:
    """Add a function as a command, with the options of the verb that it is named after."""
    app.command(cls=PanelledCommand)(in_a_session(function))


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


@command
def reduce(
    session: Session,
    inputs: InputPaths,
    n_components: Annotated[str, flag_of("n_components")],
    output: ArrayOutput,
    model: Annotated[
        str | None,
        typer.Option("--model", metavar="MODEL", help="Default: NAME.model.h5 beside NAME.zarr."),
    ] = None,
) -> None:
    """Fit a model and write the scores.

    \b
    Example:
      streampca reduce data.h5 -d X -k 32 -o scores.zarr
    """
    from streampca.reporting.verb import with_report
    from streampca.verbs import fitting

    session.report(with_report(partial(fitting.reduce, inputs, output, model), *session.call))


@command
def fit(session: Session, inputs: InputPaths, output: ModelOutput) -> None:
    """Fit a model. Without -k, it keeps every component.

    \b
    Example:
      streampca fit 'day-*.h5' -k 0.95 --standardize -o model.h5
    """
    from streampca.reporting.verb import with_report
    from streampca.verbs import fitting

    session.report(with_report(partial(fitting.fit, inputs, output), *session.call))


@command
def transform(session: Session, model: ModelFile, inputs: InputPaths, output: ArrayOutput) -> None:
    """Write the scores of data under an existing model.

    \b
    Example:
      streampca transform model.h5 new.h5 -o new-scores.zarr
    """
    from streampca.verbs import projecting

    session.report(projecting.transform(model, inputs, output, *session.call))


@command
def inverse(
    session: Session,
    model: ModelFile,
    inputs: Annotated[list[str], typer.Argument(metavar="SCORES...", help="That model's scores.")],
    output: ArrayOutput,
) -> None:
    """Reconstruct rows from their scores.

    \b
    Example:
      streampca inverse scores.model.h5 scores.zarr -o restored.h5
    """
    from streampca.verbs import projecting

    session.report(projecting.inverse(model, inputs, output, *session.call))


@command
def inspect(
    session: Session,
    path: Annotated[str, typer.Argument(metavar="PATH", help="A data file or a model.")],
) -> None:
    """Show the arrays in a data file, or what a model holds.

    \b
    Example:
      streampca inspect data.h5
    """
    from streampca.cli.inspection import inspection

    session.show(*inspection(path))


@command
def merge(
    session: Session,
    inputs: Annotated[
        list[str], typer.Argument(metavar="MODEL...", help="Models of different rows.")
    ],
    output: ModelOutput,
) -> None:
    """Pool models into one, without reading their data.

    Options that are not given are those of the models, so with one model this solves it again.

    \b
    Example:
      streampca merge january.h5 february.h5 -k 32 -o winter.h5
    """
    from streampca.verbs import merging

    session.report(merging.merge(inputs, output, *session.call))


@command
def report(
    session: Session,
    model: ModelFile,
    output: Annotated[
        str, typer.Option("-o", "--output", metavar="FILE.html", help="The page to write.")
    ],
    scores: Annotated[
        list[str] | None,
        typer.Option("--scores", metavar="SCORES", help="That model's scores: a path or a glob."),
    ] = None,
) -> None:
    """Write an HTML page about a model and its scores.

    \b
    Example:
      streampca report scores.model.h5 --scores scores.zarr -o report.html
    """
    from streampca.reporting import verb as reporting

    name = reporting.report(model, scores or None, output, *session.call)
    session.show_with_warnings({"report": name}, f"Report  {name}")


@command
def export(
    session: Session,
    model: ModelFile,
    output: Annotated[
        str,
        typer.Option(
            "-o",
            "--output",
            metavar="FILE",
            help="Ends in .csv or .parquet for a table, .nc, .zarr or .h5 for the input's "
            "grid, or .npy.",
        ),
    ],
) -> None:
    """Write a model's loadings, as a table or as maps.

    \b
    Example:
      streampca export scores.model.h5 --scaling correlation -o loadings.csv
    """
    from streampca.verbs import exporting

    record = exporting.export(model, output, *session.call)
    session.show_with_warnings(record, exporting.export_text(record))


@command
def recall(session: Session, model: ModelFile, inputs: InputPaths) -> None:
    """Measure how many nearest neighbours the scores keep.

    \b
    Example:
      streampca recall scores.model.h5 'part-*.parquet'
    """
    from streampca.verbs import searching

    record = searching.recall(model, inputs, *session.call)
    session.show_with_warnings(record, searching.recall_text(record))


@command
def calibrate(session: Session, model: ModelFile, inputs: InputPaths, output: ModelOutput) -> None:
    """Take a model's control limits from healthy rows.

    \b
    Example:
      streampca calibrate model.h5 healthy.csv -o calibrated.h5
    """
    from streampca.verbs import calibrating

    _, record = calibrating.calibrate(model, inputs, output, *session.call)
    session.show_with_warnings(record, calibrating.calibration_text(record))


@command
def compare(
    session: Session,
    old: Annotated[str, typer.Argument(metavar="OLD", help="The earlier model.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="The later one.")],
) -> None:
    """Show the drift between two models.

    \b
    Example:
      streampca compare january.h5 february.h5
    """
    from streampca.verbs import comparing, summaries

    record = comparing.compare(old, new, session.observer)
    session.show_with_warnings(record, summaries.aligned(comparing.drift_lines(record)))


@command
def run(session: Session, config: JobFile) -> None:
    """Bring a nightly job up to date, reading only what is new.

    \b
    Example:
      streampca run nightly.toml
    """
    from streampca.cli.nightly import night_text
    from streampca.engine.observer import to_standard_error
    from streampca.nightly.night import run_nightly

    record = run_nightly(config, *session.call)
    for alert in record.get("alerts", ()):
        to_standard_error(f"alert: {alert['message']}")
    session.show_with_warnings(record, night_text(record))
    raise typer.Exit(record.get("exit_status", 0))


@command
def rollback(
    session: Session,
    config: JobFile,
    to: Annotated[int, typer.Option("--to", metavar="RUN", help="The run to make current.")],
) -> None:
    """Make an earlier run of a nightly job current again.

    The inputs that have come since are kept out until they change.

    \b
    Example:
      streampca rollback nightly.toml --to 41
    """
    from streampca.cli.nightly import rollback_text
    from streampca.nightly.rollback import roll_back

    record = roll_back(config, to, *session.call)
    session.show_with_warnings(record, rollback_text(record))
