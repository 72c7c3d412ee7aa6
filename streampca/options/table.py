"""The table of options, with one row for each.

The flags, `--help`, the config keys, the digests and what a model records are all read from it.
`scripts/derive.py` writes the Python keywords' types and the manual's reference from it.
"""

# ruff: noqa: RUF009 (each call makes a field, and no shared default)

from collections.abc import Callable, Collection, Iterable, Mapping
from copy import copy
from dataclasses import dataclass, field, fields
from enum import Enum, IntEnum, auto
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

from streampca.options import readers
from streampca.options.readers import Condition


class Affects(Enum):
    """The results that an option can change, and so the digests that it must enter."""

    MOMENTS = auto()  # the rows or their sums, and so everything after them
    SOLVE = auto()  # the model that is made from given moments
    SCORES = auto()  # what is written from a given model
    NOTHING = auto()  # only how, where or whether the job runs


class Role(IntEnum):
    """What a job does with a row label that an option names. They are applied in this order."""

    MASK = auto()  # leaves out the rows where it is false, and gives them blank scores
    WEIGHT = auto()  # says how many times each row counts
    BASELINE = auto()  # chooses the rows that the groups' means and the regression are learnt from
    GROUP = auto()  # sorts the rows into groups, each with its own mean
    COVARIATE = auto()  # is regressed out
    BATCH = auto()  # sorts the rows into batches, within which columns are ranked
    CARRY = auto()  # is written beside the results
    FILTER = auto()  # chooses rows, as if the others were not there


@dataclass(frozen=True)
class Option:
    """One row of the table of options: its flags, help, checks and effects.

    The defaults are the cautious ones: unless its row says otherwise, an option enters every
    digest, is recorded in the model, and is taken from there by `transform`.
    """

    usage: str  # its flags, then any name for its value. Empty where only Python can give it.
    help: str
    panel: str  # its heading in `--help` and in the manual
    verbs: tuple[str, ...]  # that accept it
    expects: str = ""  # completes "Give ..." after a bad value; by default, the choices
    read: Callable[[Any], Any] | None = None  # takes what a user may give to the field's type
    limits: Mapping[str, Any] = field(default_factory=dict)  # keywords of pydantic's `Field`
    page: str = ""  # of the manual, which says more
    affects: Affects = Affects.MOMENTS
    # Whether it only points at something, such as columns or weights, that is digested itself.
    indirect: bool = False
    recorded: bool = True  # whether a model keeps it, as it was given
    inherited: bool = True  # whether `transform` takes a recorded value from the model
    repeats: bool = False  # whether its flag is given once for each of its values
    role: Role | None = None  # of the row labels that it names
    secret: bool = False  # whether its value must never be shown
    in_config: bool = True  # whether a nightly job takes it as a key, provided `reduce` takes it

    @property
    def is_list(self) -> bool:
        """Whether its value is a comma-separated list, to which its flag adds when repeated."""
        return self.read in _OF_LISTS

    @property
    def flags(self) -> list[str]:
        return [word for word in self.usage.split() if word.startswith("-")]


def option(default: Any, usage: str, help: str, **details: Any) -> Any:
    """Declare a field of `Options`. The other arguments are those of `Option`."""
    row = Option(usage, help, **details)
    return field(default=default, repr=not row.secret, metadata={"row": row})


Precision = Literal["float64", "mixed"]
Missing = Literal["error", "drop", "drop-columns", "mean", "em"]
LoadingScale = Literal["unit", "covariance", "correlation"]
FILLING = ("mean", "em")  # those that keep every row and column, and fill the gaps

_OF_LABELS = readers.names_or_values, readers.names_or_columns
_OF_LISTS = readers.items, readers.names, readers.markers, readers.doubts, *_OF_LABELS
_OF_VALUES = readers.name_or_values, *_OF_LABELS

IN_MEMORY = "Model.transform"  # stands for all the methods of a model that take rows
FITS = ("fit", "reduce")
SOLVES = (*FITS, "merge")
PREPARES = (*FITS, "relate")  # those that learn their steps from their rows
READS = (*PREPARES, "transform", "recall", "calibrate")
STREAMS = (*READS, "inverse")
NIGHTLY, UPKEEP = ("run", "rollback"), ("status", "prune")
WRITES = (*FITS, "transform", "inverse")  # those that stream their rows into files

# The rows of a panel have these in common, unless they say otherwise.
_solving = partial(option, panel="The model", verbs=SOLVES, affects=Affects.SOLVE)
_method = partial(option, panel="The method", verbs=FITS, recorded=False)
_reading = partial(option, panel="Reading", verbs=(*READS, IN_MEMORY))
_parsing = partial(option, panel="Text tables", verbs=STREAMS, page="tables.md#csv-and-tsv")
_choosing = partial(option, panel="Columns", verbs=PREPARES, page="columns.md", indirect=True)
_preparing = partial(option, panel="Preparing the rows", verbs=FITS, page="steps.md")
_labelling = partial(_preparing, read=readers.name_or_values, indirect=True)
_writing = partial(option, panel="Outputs", affects=Affects.SCORES)
_searching = partial(
    option, panel="Searching", verbs=("recall",), affects=Affects.SCORES, page="search.md#recall"
)
_running = partial(option, panel="Running", verbs=STREAMS, affects=Affects.NOTHING)
_cluster = partial(_running, panel="Clusters", page="cluster.md")


@dataclass(frozen=True, eq=False, kw_only=True)
class Options:
    """One job's options, checked. A field's name is its keyword and its config key."""

    # fmt: off
    n_components: int | float | Literal["mle"] | None = _solving(
        None, "-k --components K",
        "A count; a fraction below 1, for the fewest components that explain more than that share "
        "of the variance; or mle. For inverse, how many of the model's to use.",
        verbs=(*SOLVES, "inverse"),
        read=readers.count_or_fraction, page="diagnostics.md#how-many-components",
        expects="a count such as 32, a fraction of the variance below 1 such as 0.95, or mle",
    )
    center: bool = _solving(
        True, "--center/--no-center", "Subtract each column's mean, which is the default."
    )
    standardize: bool = _solving(
        False, "--standardize/--no-standardize",
        "Divide each column by its standard deviation. A constant column gets scale 1. Without "
        "centring the divisor is the root mean square, as in R.",
    )
    whiten: bool = _solving(False, "--whiten/--no-whiten", "Scale the scores to unit variance.")
    ddof: int = _solving(
        1, "--ddof 0|1", "Variances divide by the number of rows minus this. Default: 1.",
        limits={"ge": 0, "le": 1}, expects="0 or 1",
    )
    rotate: Literal["none", "varimax"] = _solving(
        "none", "--rotate varimax|none", "Rotate the loadings and scores, for simpler patterns.",
        page="loadings.md#varimax",
    )
    normalize_scores: bool = _solving(
        False, "--normalize-scores/--no-normalize-scores",
        "Scale each row of scores to length 1. A model that is fitted with this repeats it.",
        verbs=(*SOLVES, "transform", "recall", IN_MEMORY), page="search.md",
    )
    moments: bool = _solving(
        True, "--moments/--no-moments",
        "Keep the n x n sums that merge needs, which is the default. Serving needs none.",
        page="serving.md#with-streampca", in_config=False,
    )

    precision: Precision = _method(
        "float64", "--precision float64|mixed",
        "mixed multiplies in float32, which is faster and keeps about 8 digits. Default: float64.",
        page="accuracy.md#mixed-precision",
    )
    refine: bool = _method(
        False, "--refine", "Take one more pass, for variances that the first loses to rounding.",
        page="accuracy.md#small-variances", in_config=False,
    )
    solver: Literal["exact", "iterative"] = _method(
        "exact", "--solver exact|iterative",
        "iterative is for data that is too large on both sides, and exact rules it out. By "
        "default it is taken only where it is as exact, and cheaper.",
        page="routes.md#the-iterative-solver",
    )
    tolerance: float = _method(
        1e-8, "--tolerance T", "Where the iterative solver, or --missing em, stops. Default: 1e-8.",
        limits={"ge": 1e-13, "lt": 1}, expects="a number from 1e-13 to below 1",
    )
    max_passes: int = _method(
        100, "--max-passes N", "The most iterations of either. Default: 100.",
        limits={"ge": 1}, expects="a whole number, 1 or more",
    )

    dataset: str | None = _reading(
        None, "-d --dataset NAME", "The array or table to read, where a file holds several.",
        verbs=(*STREAMS, IN_MEMORY), expects="the name of an array in the file",
        indirect=True, recorded=False,
    )
    variables: tuple[str, ...] | None = _reading(
        None, "--variables LIST", "Several arrays of each input, to read side by side.",
        read=readers.names, expects="the names of arrays, such as u,v",
        page="inputs.md#several-variables",
    )
    sample_axes: tuple[int | str, ...] | None = _reading(
        None, "--sample-axes LIST", "The axes that run over samples, by number or name.",
        read=readers.items, expects="axes by number or name, such as 0,1 or time",
        page="inputs.md#rows-and-columns",
    )
    where: tuple[str, ...] = _reading(
        (), "--where CONDITION",
        "Keep the rows, or the columns, whose label meets this, such as 'lat=20..80'. Repeat it "
        "for more.",
        read=readers.conditions, repeats=True, inherited=False, role=Role.FILTER,
        page="labels.md#selecting",
        expects="a label, then =, !=, <, <=, > or >=, then a value, such as 'percent_mito<0.05'",
    )
    id_column: str | None = _reading(
        None, "--id-column NAME",
        "A column, or an array in the same file, to carry to the output as row labels.",
        verbs=(*STREAMS, IN_MEMORY), expects="the name of a column",
    )
    missing: Missing = _reading(
        "error", "--missing HOW",
        "What to do with missing values: error (the default), drop, drop-columns, mean or em.",
        verbs=(*FITS, "transform", "recall", "calibrate", IN_MEMORY),
        page="gaps.md",
    )
    na_values: tuple[int | str, ...] | None = _reading(
        None, "--na-values LIST", "What else stands for a missing value as stored, such as -999.",
        verbs=(*STREAMS, IN_MEMORY), read=readers.markers, page="gaps.md",
        expects="what stands for a gap, such as -999,n.d.",
    )
    absent_columns: Literal["error", "zero", "mean", "drop-columns"] = _reading(
        "error", "--absent-columns HOW",
        "What to do with columns that an input lacks: error (the default), zero, mean or "
        "drop-columns.",
        page="columns.md#matching-them",
    )
    skip_footer: int | None = _reading(
        None, "--skip-footer N",
        "Leave out the last N rows of each table, such as totals. In a text file, N counts lines.",
        limits={"ge": 0}, expects="a number of rows, 0 or more", verbs=READS, inherited=False,
        page="tables.md#rows-that-are-no-samples",
    )

    delimiter: str | None = _parsing(
        None, "--delimiter CHARACTER", "The character between cells. Default: detected.",
        read=readers.delimiter, limits={"pattern": r"^[\t -~]$"}, expects="one character, or tab",
    )
    decimal: Literal[".", ","] = _parsing(
        ".", "--decimal .|,", "The decimal mark. Default: a point.", expects="a point or a comma"
    )
    encoding: str = _parsing(
        "utf-8", "--encoding NAME", "The text's encoding. Default: utf-8.",
        read=readers.encoding, expects="an encoding such as cp1252 or utf-16",
    )
    header: bool | None = _parsing(
        None, "--header/--no-header", "Whether a line names the columns. Default: detected."
    )
    skip_rows: int | None = _parsing(
        None, "--skip-rows N", "The lines to skip above the table. Default: detected.",
        limits={"ge": 0}, expects="a number of lines, 0 or more",
    )

    columns: tuple[int | str, ...] | None = _choosing(
        None, "--columns LIST", "Use only these columns: names, ranges such as 0:10, or @FILE.",
        read=readers.items, expects="names or ranges such as 0:10, or @FILE", recorded=False,
    )
    exclude: tuple[int | str, ...] | None = _choosing(
        None, "--exclude LIST", "Leave out these columns: names, ranges such as 0:10, or @FILE.",
        read=readers.items, expects="names or ranges such as 0:10, or @FILE", recorded=False,
    )
    column_mask: str | None = _choosing(
        None, "--column-mask NAME", "Use the columns where this array in the file is true.",
        expects="the name of a boolean array in the file", inherited=False,
    )

    row_mask: Any = _labelling(
        None, "--row-mask NAME", "Use the rows where this array or column is true.",
        verbs=(*READS, IN_MEMORY), expects="the name of a boolean array or column", role=Role.MASK,
    )
    weights: Any = _labelling(
        None, "--weights NAME", "An array or column that says how many times each row counts.",
        verbs=PREPARES, expects="the name of an array or column of weights", role=Role.WEIGHT,
        page="steps.md#weights",
    )
    center_by: Any = _labelling(
        None, "--center-by LIST",
        "Subtract each group's own mean. The groups are those of a row label, such as time.month, "
        "or the combinations of several.",
        verbs=(*STREAMS, IN_MEMORY), read=readers.names_or_values,
        expects="row labels such as time.month or obs/batch",
        role=Role.GROUP, page="steps.md#groups",
    )
    regress_out: Any = _labelling(
        None, "--regress-out LIST",
        "Remove each column's least-squares fit on these row labels. A time gives a linear trend, "
        "and text gives group means. C(NAME) takes numbers as groups, and I(NAME) as numbers.",
        verbs=(*STREAMS, IN_MEMORY), read=readers.names_or_columns, role=Role.COVARIATE,
        expects="row labels, such as time or row_total,batch", page="steps.md#regression",
    )
    baseline: tuple[str, ...] | None = _preparing(
        None, "--baseline CONDITION",
        "Learn --center-by and --regress-out from just the rows that meet this, such as "
        "'time=1961..1990'. Repeat it for more.",
        verbs=(*PREPARES, "transform", IN_MEMORY), read=readers.conditions, repeats=True,
        role=Role.BASELINE, page="steps.md#a-base-period",
        expects="a label, then =, !=, <, <=, > or >=, then a value, such as 'time=1961..1990'",
    )
    recenter: bool = _preparing(
        False, "--recenter",
        "Learn the groups' means, any regression and the mean from these rows, in place of the "
        "model's.",
        verbs=("transform", IN_MEMORY), affects=Affects.SCORES, page="steps.md#recentring",
    )
    normalize_total: float | Literal["median"] | None = _preparing(
        None, "--normalize-total T|median", "Scale each row to this sum, or to the median sum.",
        verbs=PREPARES, read=readers.total, expects="a positive number such as 10000, or median",
    )
    log1p: bool = _preparing(
        False, "--log1p", "Take log(1 + x), after --normalize-total.", verbs=PREPARES
    )
    normalize_l2: bool = _preparing(
        False, "--normalize-l2", "Scale each row to length 1, after --log1p.", verbs=PREPARES
    )
    normalize: Literal["snv", "poisson", "pearson", "binomial"] | None = _preparing(
        None, "--normalize snv|poisson|pearson|binomial",
        "The standard normal variate of spectra, Poisson scaling, Pearson residuals of counts, or "
        "the binomial scaling of allele counts.",
        page="steps.md#spectra-and-counts",
    )
    top_variable: int | None = _preparing(
        None, "--top-variable N", "Use only the most variable columns: this many.",
        limits={"ge": 1}, expects="a number of columns, such as 2000", inherited=False,
        page="steps.md#the-most-variable-columns",
    )
    top_variable_flavor: Literal["seurat", "seurat_v3"] | None = _preparing(
        None, "--top-variable-flavor seurat|seurat_v3",
        "Rank counts by this rule of scanpy's. seurat_v3 goes by the raw counts.",
        inherited=False, page="steps.md#the-most-variable-columns",
    )
    top_variable_by: Any = _labelling(
        None, "--top-variable-by NAME", "With --top-variable, rank within each of these batches.",
        expects="a row label such as file or obs/batch", inherited=False, role=Role.BATCH,
        page="steps.md#the-most-variable-columns",
    )
    clip: float | None = _preparing(
        None, "--clip C", "With --standardize, limit values to this many standard deviations.",
        limits={"gt": 0, "lt": 1e100}, expects="a positive number such as 10", inherited=False,
    )
    column_weights: Any = _labelling(
        None, "--column-weights NAME|coslat",
        "Multiply the centred columns by this array. coslat weighs a lat-lon grid by area.",
        expects="coslat, or the name of an array", inherited=False,
        page="steps.md#weights",
    )

    dtype: Literal["float16", "float32", "float64"] | None = _writing(
        None, "--dtype TYPE",
        "float16, float32 or float64. Default: float64 for float64 input, else float32. For "
        "export, the type of an ONNX graph's input and output.",
        verbs=("reduce", "transform", "inverse", "export"), read=readers.dtype_name, indirect=True,
    )
    carry: tuple[str, ...] | None = _writing(
        None, "--carry LIST", "More row labels to write beside the results, such as file. For "
        "relate, more labels to take as categories.",
        verbs=("reduce", "transform", "inverse", "relate", IN_MEMORY), read=readers.names,
        expects="row labels, such as file,batch", role=Role.CARRY, page="labels.md",
    )
    diagnostics: bool = _writing(
        False, "--diagnostics", "Also write each row's t2 and spe, to find outliers.",
        verbs=("reduce", "transform"), page="diagnostics.md#odd-rows",
    )
    confidence: float = _writing(
        0.99, "--confidence P", "The level of the control limits for t2 and spe. Default: 0.99.",
        verbs=("reduce", "transform", "report", "calibrate"), limits={"ge": 0.5, "lt": 1},
        expects="a probability such as 0.99",
    )
    unfold: bool = _writing(
        False, "--unfold", "Keep the input's sample axes, rather than flatten them to rows.",
        verbs=("reduce", "transform", "inverse"), page="files.md#unfolded-outputs",
    )
    scaling: LoadingScale = _writing(
        "unit", "--scaling unit|covariance|correlation",
        "The loadings as unit vectors (the default), or each column's covariance or correlation "
        "with each score. For relate, the default is correlation.",
        verbs=("export", "relate"), page="loadings.md",
    )
    report: str | None = _writing(
        None, "--report FILE", "Also write an HTML report.",
        verbs=FITS, read=readers.path, limits={"min_length": 1}, affects=Affects.NOTHING,
        expects="the path of an HTML file", page="report.md",
    )
    color_by: str | None = _writing(
        None, "--color-by NAME",
        "The row label that colours the scores in the report. reduce also carries it.",
        verbs=("reduce", "report"), expects="a row label, such as cell_type", role=Role.CARRY,
        page="report.md",
    )
    supplementary: Any = _writing(
        None, "--supplementary INPUT",
        "A table of other columns and categories of the same rows, to show in the biplot.",
        verbs=("report",), affects=Affects.NOTHING, expects="a table",
        page="relate.md#in-the-biplot",
    )
    overwrite: bool = _writing(
        False, "--overwrite", "Replace an output that exists.",
        verbs=(*WRITES, "merge", "report", "export", "calibrate", "relate"),
        affects=Affects.NOTHING, in_config=False,
    )

    queries: int = _searching(
        1000, "--queries N", "How many of the rows to search for. Default: 1000.",
        limits={"ge": 1}, expects="a whole number, 1 or more",
    )
    seed: int = _searching(
        0, "--seed N", "The seed for choosing them. Default: 0.",
        limits={"ge": 0}, expects="a whole number, 0 or more",
    )

    scheduler: str | None = _cluster(
        None, "--scheduler local|ADDRESS|FILE",
        "Run on Dask instead of threads: start a cluster here, or join one.",
        read=readers.path, limits={"min_length": 1},
        expects="local, a scheduler's address, or a scheduler file",
    )
    cluster: Path | None = _cluster(
        None, "--cluster FILE",
        "A TOML file that starts Dask workers through a batch system such as Slurm.",
        read=readers.path, expects="the path of a TOML file",
    )
    client: Any = _cluster(
        None, "", "A distributed.Client to run on.", expects="a Dask client", in_config=False
    )
    cluster_timeout: float | None = _cluster(
        None, "--cluster-timeout SECONDS",
        "How long to wait for a scheduler or for workers. Default: 30, or 3600 in a queue.",
        limits={"gt": 0}, expects="a number of seconds",
    )
    shared_scratch: bool = _cluster(
        False, "--shared-scratch",
        "Let the umask decide who can enter the work folders, as for workers that run as another "
        "user. By default only you can.",
        page="privacy.md#other-users",
    )
    shard: tuple[int, int] | None = _cluster(
        None, "--shard I/N",
        "Do only one share, from 0/8 to 7/8 say: of the rows in a fit, or else of the inputs.",
        verbs=("fit", "transform", "inverse"), read=readers.share,
        expects="I/N with I counted from 0, such as 0/8 up to 7/8",
        affects=Affects.MOMENTS, indirect=True, recorded=False,
    )

    storage_options: Any = _running(
        None, "", "Credentials and endpoints for URLs, as fsspec takes them. Never stored.",
        verbs=(*STREAMS, "merge", "report", "export", *NIGHTLY, *UPKEEP, IN_MEMORY),
        secret=True,
        read=readers.settings, expects="a dict of fsspec's options", page="cluster.md#credentials",
    )
    memory: int | None = _running(
        None, "--memory SIZE", "The peak memory, such as 2GB. Default: most of what is free.",
        verbs=(*STREAMS, "merge", "report", "export", *NIGHTLY, IN_MEMORY), read=readers.size,
        limits={"gt": 0}, expects="a size such as 500MB or 2GiB", page="memory.md",
    )
    allow: tuple[str, ...] = _running(
        (), "--allow LIST", "Settle these doubts by taking the input as it is.",
        verbs=(*STREAMS, "merge", IN_MEMORY), read=readers.doubts, page="findings.md",
        expects="the names of doubts, such as repeats,units",
    )
    allow_missing_chunks: bool = _running(
        False, "--allow-missing-chunks", "Let unwritten chunks count as their fill value.",
        verbs=(*STREAMS, IN_MEMORY), page="findings.md",
    )
    workers: int | None = _running(
        None, "--workers N", "How many workers. Default: one a core, or more if they must wait.",
        verbs=(*STREAMS, *NIGHTLY, IN_MEMORY), limits={"ge": 1},
        expects="a whole number, 1 or more",
    )
    device: Literal["cpu", "cuda"] = _running(
        "cpu", "--device cpu|cuda",
        "Where the products are computed. cuda is tested on PyTorch's CPU device, and has not yet "
        "run on a GPU.",
        verbs=WRITES, page="gpu.md",
    )
    checkpoint_every: float = _running(
        60, "--checkpoint-every SECONDS",
        "The time between checkpoints, from which the same command resumes. Default: 60.",
        verbs=(*WRITES, "relate"), limits={"ge": 0}, expects="a number of seconds, 0 or more",
        page="resuming.md",
    )
    accept: bool = _running(
        False, "--accept", "Publish what is held for an alert, as healthy.", verbs=("run",)
    )
    dry_run: bool = _running(
        False, "--dry-run", "Print the plan and stop.",
        verbs=(*WRITES, "merge", "run"), in_config=False,
    )
    progress: Any = _running(
        None, "", "A function to call with the pass, the rows done and their total.",
        verbs=(*STREAMS, *NIGHTLY), read=readers.function, expects="a function of three arguments",
        in_config=False, page="cluster.md#watching-a-job",
    )
    quiet: bool = _running(
        False, "--quiet", "Show no progress. Warnings and errors still appear.",
        verbs=(*STREAMS, "merge", "report", "export", *NIGHTLY),
    )
    # fmt: on

    given_names: frozenset[str] = frozenset()  # the options that were set, even to their defaults

    @property
    def learns_count(self) -> bool:
        """Whether the eigenvalues decide how many components there are."""
        return isinstance(self.n_components, float | str)

    def name_in(self, name: str) -> str | None:
        """Return what an option names, or None if it is unset or holds the values themselves."""
        value = getattr(self, name)
        return value if isinstance(value, str) else None

    def names_in(self, name: str) -> tuple[str, ...]:
        """Return the names of all the labels that an option goes by. Values have none."""
        value = getattr(self, name)
        if ROWS[name].read is readers.conditions:
            return tuple(dict.fromkeys(Condition.parsed(each).name for each in value or ()))
        names = (value,) if isinstance(value, str) else value if isinstance(value, tuple) else ()
        is_covariate = ROWS[name].role == Role.COVARIATE
        return tuple(readers.term(each)[1] for each in names) if is_covariate else names

    @property
    def answers(self) -> frozenset[str]:
        """The names of the doubts that are settled by taking the input as it is."""
        return frozenset([*self.allow, *(["missing-chunks"] if self.allow_missing_chunks else [])])

    def uses(self, *roles: Role) -> bool:
        """Tell whether any option gives row labels one of these roles."""
        values = (getattr(self, name) for name in with_role(*roles))
        return any(value is not None and len(value) for value in values)

    @property
    def conditions(self) -> list[Condition]:
        return list(map(Condition.parsed, self.where))

    def given(self, names: Iterable[str]) -> dict[str, Any]:
        """Return those of `names` that were set, as JSON holds them. Arrays are left out."""
        return {
            name: list(value) if isinstance(value := getattr(self, name), tuple) else value
            for name in names
            if name in self.given_names
            and (ROWS[name].read not in _OF_VALUES or self.names_in(name))
        }

    def changed(self, names: Iterable[str]) -> dict[str, Any]:
        """Return those of `names` that are not at their defaults, which is how digests see them.

        So a new option changes no stored digest until it is used.
        """
        values = {name: getattr(self, name) for name in names}
        return {name: value for name, value in values.items() if value != getattr(Options, name)}

    def updated(self, values: Mapping[str, Any]) -> Self:
        """Return a copy in which these values, which are not checked, count as given."""
        changed = copy(self)  # `replace` sets every field anew, which costs more than scoring a row
        vars(changed).update(values, given_names=self.given_names | set(values))
        return changed

    def only(self, names: Collection[str]) -> "Options":
        """Return a copy with the others at their defaults, and so with no client to pickle."""
        return Options().updated({name: getattr(self, name) for name in self.given(names)})


ROWS: Mapping[str, Option] = {
    each.name: each.metadata["row"] for each in fields(Options) if each.metadata
}


def accepted_by(verb: str) -> tuple[str, ...]:
    """Return the names of the options that a verb takes."""
    return tuple(name for name, row in ROWS.items() if verb in row.verbs)


def affecting(*results: Affects) -> tuple[str, ...]:
    """Return the names of the options that can change any of these results."""
    return tuple(name for name, row in ROWS.items() if row.affects in results)


def with_role(*roles: Role) -> tuple[str, ...]:
    """Return the names of the options that give row labels these roles, in the roles' order."""
    return tuple(name for role in roles for name, row in ROWS.items() if row.role == role)


SOLVING = affecting(Affects.SOLVE)
# Every model records these. It has the others of `SOLVING` only where they were changed.
ALWAYS_RECORDED = ("n_components", "center", "standardize", "whiten", "ddof")
# These name, or in Python are, a value for each row, which every pass is given with the row.
PER_ROW = with_role(Role.MASK, Role.WEIGHT, Role.BASELINE, Role.GROUP, Role.COVARIATE, Role.BATCH)
CARRYING = with_role(Role.CARRY)
NAMING_LABELS = with_role(*Role)
RECORDED = tuple(name for name in affecting(Affects.MOMENTS) if ROWS[name].recorded)
INHERITED = tuple(name for name in RECORDED if ROWS[name].inherited)
CONFIG_KEYS = tuple(name for name in accepted_by("reduce") if ROWS[name].in_config)
# These enter, by their values, the identity of a checkpoint and of an output.
DIGESTED = tuple(
    name for name, row in ROWS.items() if row.affects != Affects.NOTHING and not row.indirect
)
