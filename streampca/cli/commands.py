"""The subcommands. Each turns its arguments into a call of one verb, and imports it only then.

Their options, the panels of `--help` and the shell completion all derive from the table of options.
A `Session` handles a command's signals, output and exit status.
"""

import gc
import json
import signal
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from inspect import Parameter, Signature, signature
from types import TracebackType
from typing import TYPE_CHECKING, Annotated, Any, Self

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

from streampca import wording
from streampca.credentials import redacted
from streampca.errors import BudgetError, InputError, RunError, StreamPCAError, refusal_of_path
from streampca.findings import DoubtError, finding
from streampca.options.parsing import choices_of, is_switch, parse_options
from streampca.options.table import NAMING_LABELS, ROWS, Options, accepted_by
from streampca.version import __version__

if TYPE_CHECKING:
    from streampca.verbs.job import Caller, DryRun, Outcome

_MOST_FACTS_SHOWN = 20
_REPEATED = "streampca.repeated"
# Whoever repeats one of these may mean both, so the last must not win.
_NAMING_ONE = {
    flag
    for name in (*NAMING_LABELS, "id_column", "dataset", "column_mask", "column_weights")
    for flag in ROWS[name].flags
}
_JSON = typer.Option("--json", help="Print the summary as one JSON object.")

InputPaths = Annotated[
    list[str],
    typer.Argument(
        metavar="INPUT...",
        help="HDF5, h5ad, NetCDF, MATLAB, Zarr, NumPy, Parquet, Delta, Iceberg, Arrow, CSV, JSON "
        "Lines, fvecs or PLINK: paths, folders, quoted globs, or @FILE with one a line. Stacked by "
        "rows.",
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
        help="Ends in .zarr, .h5, .h5ad, .nc, .npy, .parquet or .csv. With {stem} in its name, "
        "one for each input.",
    ),
]
ModelOutput = Annotated[
    str, typer.Option("-o", "--output", metavar="MODEL", help="The model to write.")
]


class _Terminated(KeyboardInterrupt):
    """Exception for SIGTERM, which stops a job as Ctrl-C does."""


class Session:
    """Context of one command, which turns our errors into a message and an exit status."""

    def __init__(self, verb: str, parameters: Mapping[str, Any]) -> None:
        self._verb, self._given = verb, {name: parameters.get(name) for name in accepted_by(verb)}
        for name, value in self._given.items():
            if ROWS[name].is_list and isinstance(value, list):
                self._given[name] = ",".join(value)
        self._json = parameters["json"]

    def __enter__(self) -> Self:
        from streampca.cli.terminal import TerminalObserver

        self.observer = TerminalObserver(bool(self._given.get("quiet")))
        self._started = time.perf_counter()
        self._previous_handler = signal.signal(signal.SIGTERM, _terminate)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self.observer.close()
        signal.signal(signal.SIGTERM, self._previous_handler)
        error = refusal_of_path(error) or error
        if isinstance(error, MemoryError):
            error = RunError("The machine ran out of memory. Lower --memory and run again.")
        if isinstance(error, BudgetError) and error.dry_run:
            from streampca.cli.terminal import summary

            record, text = summary(error.dry_run, 0)
            if not self._json:
                self.show(record, text)
            self._fail(f"error: {error}", error.exit_status, **record)
        if isinstance(error, DoubtError):
            self._fail(f"error: {error}", error.exit_status, doubts=error.doubts)
        if isinstance(error, StreamPCAError):
            self._fail(f"error: {error}", error.exit_status)
        if isinstance(error, KeyboardInterrupt):
            number = signal.SIGTERM if isinstance(error, _Terminated) else signal.SIGINT
            self._fail("Interrupted. Run the same command again to carry on.", 128 + number)

    @property
    def call(self) -> tuple[Options, "Caller"]:
        """Last two arguments of every verb. The memory budget covers the whole process."""
        from streampca.verbs.job import Caller

        options = parse_options(self._given, accepted_by(self._verb))
        if not gc.isenabled():  # as `main` leaves it for the imports
            gc.freeze()
            gc.enable()
        return options, Caller(self.observer, baseline_bytes=0)

    def report(self, result: "Outcome | DryRun | None") -> None:
        """Print the summary of a verb's result."""
        from streampca.cli.terminal import summary

        self.show_with_findings(*summary(result, time.perf_counter() - self._started))

    def show_with_findings(self, record: Mapping[str, Any], text: str) -> None:
        facts = list(self.observer.facts)
        lines = [f"note: {wording.one_line(each)}" for each in facts[:_MOST_FACTS_SHOWN]]
        lines += ["note: There are more. --json lists them all."] if facts[len(lines) :] else []
        self.show({**record, **self.observer.record()}, "\n".join([text, *lines]))

    def show(self, record: Mapping[str, Any], text: str) -> None:
        """Print `record` as JSON under `--json`, and otherwise `text`."""
        try:
            print(json.dumps(record) if self._json else wording.printable(text), flush=True)
        except BrokenPipeError:
            raise  # as into `head`, which typer ends quietly
        except OSError as error:
            self._json = False
            raise RunError(f"The job is done, but printing failed: {error.strerror}.") from error

    def _fail(self, message: str, status: int, **more: Any) -> None:
        shown = wording.printable(message) if "doubts" in more else wording.one_line(message)
        print(shown, file=sys.stderr)
        if self._json:
            record = {"error": message.removeprefix("error: "), "exit_status": status, **more}
            print(json.dumps(record))
        raise typer.Exit(status)


def _terminate(number: int, frame: object) -> None:
    raise _Terminated


class RedactingGroup(TyperGroup):
    """Command group that redacts usage errors, as a stray argument may be a signed URL."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            if hasattr(error, "message"):  # typer does not export the class of these errors
                error.message = redacted(error.message)
            raise


class PanelledCommand(TyperCommand):
    """Command that shows its help in panels. typer's own need rich, which is slow to import."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Record the single-valued options that are repeated, as the last would win unseen."""
        given = Counter(self.make_parser(ctx).parse_args(list(args))[2])
        takes_one = (
            each
            for each in given
            if isinstance(each, TyperOption) and not (each.multiple or each.is_flag)
        )
        ctx.meta[_REPEATED] = [max(each.opts, key=len) for each in takes_one if given[each] > 1]
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(str(each.metavar) for each in self.params if _is_argument(each))]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        panels: dict[str, list[Any]] = defaultdict(list, Arguments=[], Options=[])
        parameter: Any
        for parameter in self.get_params(ctx):
            if _is_argument(parameter):  # whose own record would show its Python type
                panels["Arguments"].append((parameter.metavar, parameter.help))
            else:
                panel = getattr(parameter, "rich_help_panel", None) or "Options"
                panels[panel].append(parameter.get_help_record(ctx))
        for panel, records in panels.items():
            with formatter.section(panel):
                formatter.write_dl(list(filter(None, records)))


def _is_argument(parameter: Any) -> bool:
    return bool(parameter.param_type_name == "argument")


def flag_of(name: str) -> Any:
    """Return typer's description of an option. Its value stays text until `parse_options`."""
    row = ROWS[name]
    return typer.Option(
        *row.flags,
        metavar=" ".join(row.usage.split()[len(row.flags) :]) or None,
        help=row.help,
        rich_help_panel=row.panel,
        autocompletion=(lambda: choices_of(name)) if choices_of(name) else None,
    )


def narrow_to(names: Sequence[str]) -> None:
    """Drop the other commands if one is named, since typer prepares each option of them all."""
    named = [c for c in app.registered_commands if c.callback and c.callback.__name__ in names]
    app.registered_commands = named or app.registered_commands


def in_a_session(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap a command whose first argument is a `Session` as the function that typer calls.

    The wrapper takes the command's other arguments, and all the options of the verb of that name.
    """
    (_, *own), verb = signature(command).parameters.values(), command.__name__
    annotations: dict[str, Any] = {"context": typer.Context}
    for name in accepted_by(verb):
        if ROWS[name].flags and name not in command.__annotations__:
            kind: Any = bool | None if is_switch(name) else str | None
            kind = list[str] | None if ROWS[name].repeats or ROWS[name].is_list else kind
            annotations[name] = Annotated[kind, flag_of(name)]
    annotations["json"] = Annotated[bool | None, _JSON]
    added = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in annotations.items()
    ]

    @wraps(command)
    def run(**given: Any) -> None:
        with Session(verb, given) as session:
            for flag in given["context"].meta[_REPEATED]:
                if flag in _NAMING_ONE:
                    raise InputError(
                        f"{flag} is given more than once, and takes one name. Give one."
                    )
                session.observer.note(finding("repeated-flag", flag=flag))
            command(session, *(given[each.name] for each in own))

    run.__signature__ = Signature([*own, *added])  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in (*own, *added)}
    return run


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
    session.show_with_findings({"report": name}, wording.one_line(f"Report  {name}"))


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
            "grid, or .npy. For serving, .onnx or .npz.",
        ),
    ],
) -> None:
    """Write a model's loadings, or its whole transform for serving.

    \b
    Example:
      streampca export scores.model.h5 --scaling correlation -o loadings.csv
    """
    from streampca.verbs import exporting

    record = exporting.export(model, output, *session.call)
    session.show_with_findings(record, exporting.export_text(record))


@command
def relate(
    session: Session,
    scores: Annotated[str, typer.Argument(metavar="SCORES", help="Scores: a path or a glob.")],
    inputs: InputPaths,
    output: Annotated[
        str, typer.Option("-o", "--output", metavar="FILE", help="A table or maps, as for export.")
    ],
) -> None:
    """Relate other variables of the same rows to their scores.

    \b
    Example:
      streampca relate pcs.nc 'pr-*.nc' --scaling covariance -o maps.nc
    """
    from streampca.verbs import relating

    _, record = relating.relate(scores, inputs, output, *session.call)
    session.show_with_findings(record, relating.relation_text(record))


@command
def recall(session: Session, model: ModelFile, inputs: InputPaths) -> None:
    """Measure how many nearest neighbours the scores keep.

    \b
    Example:
      streampca recall scores.model.h5 'part-*.parquet'
    """
    from streampca.verbs import searching

    record = searching.recall(model, inputs, *session.call)
    session.show_with_findings(record, searching.recall_text(record))


@command
def calibrate(session: Session, model: ModelFile, inputs: InputPaths, output: ModelOutput) -> None:
    """Take a model's control limits from healthy rows.

    \b
    Example:
      streampca calibrate model.h5 healthy.csv -o calibrated.h5
    """
    from streampca.verbs import calibrating

    _, record = calibrating.calibrate(model, inputs, output, *session.call)
    session.show_with_findings(record, calibrating.calibration_text(record))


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
    session.show_with_findings(record, summaries.aligned(comparing.drift_lines(record)))


@command
def run(session: Session, config: JobFile) -> None:
    """Bring a nightly job up to date, reading only what is new.

    \b
    Example:
      streampca run nightly.toml
    """
    from streampca.cli.terminal import alert_lines, night_text
    from streampca.engine.observer import to_standard_error
    from streampca.nightly.night import run_nightly

    record = run_nightly(config, *session.call)
    for line in alert_lines(record):
        to_standard_error(line)
    session.show_with_findings(record, night_text(record))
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
    from streampca.cli.terminal import rollback_text
    from streampca.nightly.rollback import roll_back

    record = roll_back(config, to, *session.call)
    session.show_with_findings(record, rollback_text(record))


@command
def status(session: Session, config: JobFile) -> None:
    """Show what a nightly job has published, what it holds and why, and its recent runs.

    \b
    Example:
      streampca status nightly.toml
    """
    from streampca.cli.terminal import status_text
    from streampca.nightly import status as upkeep

    record = upkeep.status(config, *session.call)
    session.show(record, status_text(record))


@command
def prune(session: Session, config: JobFile) -> None:
    """Delete a nightly job's scores that are not current, and the row labels of past runs.

    \b
    Example:
      streampca prune nightly.toml
    """
    from streampca.nightly import status as upkeep

    record = upkeep.prune(config, *session.call)
    deleted = wording.count(record["scores_deleted"], "old file")
    session.show_with_findings(record, f"Deleted {deleted} of scores. No past run names a row.")
