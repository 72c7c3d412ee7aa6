"""The `Spec`: all that decides how inputs are read, whether it comes from options or a model."""

import json
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from streampca import wording
from streampca.core.arrays import Array
from streampca.core.labels import times
from streampca.core.labels.columns import Columns, dimensions_in
from streampca.core.model.affine import MEASURES
from streampca.core.model.data import (
    InputRecord,
    Model,
    answers_of,
    input_record,
    predates_doubts,
    score_names,
)
from streampca.core.prepare.column_steps import CenterBy, RegressOut
from streampca.core.prepare.steps import step_kinds
from streampca.core.reductions.census import CENSUS_LABELS
from streampca.errors import InputError
from streampca.io.labelled import Request, TextOptions
from streampca.options.parsing import flag, parse_options
from streampca.options.readers import Condition
from streampca.options.table import INHERITED, NAMING_LABELS, ROWS, Options, Role, with_role
from streampca.version import READING_REVISION

# These labels are there for any input that has none of its own by their names.
FILE, COLUMN = "file", "column"
TIME = "time"  # as a table's column, this may be a label or a measurement
VARIABLE = "variable"  # the axis, and the label, of arrays that are set side by side


@dataclass(frozen=True)
class Wanted:
    """The columns to find in an input."""

    columns: Columns
    owner: str  # whose they are, for messages
    needed: Array | None = None  # positions among them; the others may be absent unremarked
    passed_over: Collection[str] = ()  # names that the owner had and did not select
    spanned: int | None = None  # how many columns its rows were normalised over, if they were
    measured: int | None = None  # how many its computed labels went by, if steps use those


@dataclass(frozen=True)
class Spec:
    """How to read a job's inputs.

    Attributes
    ----------
    options
        With any that a model passes on.
    inherited
        The names of those. They are dropped where they do not apply, whereas an option that the
        user gave is refused.
    model
        The model that is to score the rows, if there is one already.
    wanted
        The columns to find. By default the options choose among the first input's.
    fallback
        The array to take if it is there and none is named.
    aside
        Arrays that are not the data, besides those that options name.
    carried
        Names to read as row labels where an input has them.
    one_of_many
        Whether there are other inputs, or may be on another night.
    scores
        How many are in each row, if the inputs are a model's scores.
    labels_alone
        Whether to take no columns, since only the row labels are wanted.
    latest
        The last `READING_REVISION` to read by, for a model's scores or the parts of its input.
    """

    options: Options = field(default_factory=Options)
    inherited: frozenset[str] = frozenset()
    model: Model | None = None
    wanted: Wanted | None = None
    fallback: str | None = None
    aside: tuple[str | None, ...] = ()
    carried: tuple[str, ...] = ()
    one_of_many: bool = False
    scores: int | None = None
    labels_alone: bool = False
    latest: int = READING_REVISION

    @classmethod
    def for_rows(cls, model: Model, options: Options) -> "Spec":
        """Return how to read rows that `model` is to score."""
        options, inherited = _inheriting(model, options, (*INHERITED, "normalize_scores"))
        record = input_record(model)
        counts = {"spanned": record.normalized_columns, "measured": record.measured_columns}
        return cls(
            options,
            inherited,
            model,
            Wanted(model.selection, "the model", model.used, **counts),  # type: ignore[arg-type]
            fallback=record.dataset,
            aside=(model.options.get("column_mask"), model.options.get("column_weights")),
            carried=record.carried,
        )

    @classmethod
    def for_scores(cls, model: Model, options: Options) -> "Spec":
        """Return how to read the scores that `model` has written."""
        labelling = "id_column", *with_role(Role.GROUP, Role.COVARIATE)
        options, inherited = _inheriting(model, options, labelling)
        scores = Columns(model.n_components, score_names(model.n_components))
        grid = input_record(model).row_grid
        return cls(
            options,
            inherited,
            wanted=Wanted(scores, "a row of the model's scores", passed_over=MEASURES),
            fallback="/scores",
            aside=MEASURES,
            carried=dimensions_in(grid) if options.unfold else (),
            scores=model.n_components,
            latest=1 if predates_doubts(model) else READING_REVISION,  # as its labels were read
        )

    def with_options(self, **changes: Any) -> "Spec":
        return replace(self, options=self.options.updated(changes))

    @property
    def request(self) -> Request:
        """What a reader is told."""
        options = self.options
        text = TextOptions(
            options.delimiter,
            options.decimal,
            options.encoding,
            options.header,
            options.skip_rows,
            options.na_values or (),
            options.skip_footer or 0,
            defers_errors=bool(options.conditions),
        )
        aside = self.named | set(filter(None, self.aside))
        return Request(options.dataset, self.fallback, aside, text, self.revision)

    @property
    def revision(self) -> int:
        """The `READING_REVISION` to read by. A stored model reads its inputs as it did."""
        return 1 if self.model and predates_doubts(self.model) else self.latest

    @cached_property
    def fitted(self) -> InputRecord:
        """How the model's own input was read. It is blank without a model."""
        return InputRecord.among(self.model.options if self.model else {})

    @property
    def answers(self) -> frozenset[str]:
        """The doubts that the options or the model have settled."""
        return self.options.answers | (answers_of(self.model) if self.model else frozenset())

    @property
    def width(self) -> int | None:
        """The number of columns in the model's own input, if there is a model."""
        return self.model.selection.total if self.model else None

    @cached_property
    def repeated(self) -> tuple[Condition, ...]:
        """The model's conditions on columns, which hold for its later inputs too."""
        return tuple(map(Condition.parsed, self.fitted.column_conditions))

    @property
    def compared(self) -> list[str]:
        """The names of the labels that conditions go by."""
        return list(dict.fromkeys(each.name for each in (*self.options.conditions, *self.repeated)))

    @cached_property
    def named(self) -> frozenset[str]:
        """The names that the options give to anything but the data."""
        options = "column_mask", "column_weights", *NAMING_LABELS
        return frozenset(name for option in options for name in self.options.names_in(option))

    @property
    def turns_tables(self) -> bool:
        """Whether a table's samples are its columns."""
        applies = self.fitted.turned_table or "sample_axes" not in self.inherited
        return applies and self.options.sample_axes in ((1,), ("1",), (-1,), ("-1",))

    def sample_axes(
        self, dimensions: Sequence[str | None], scalar_times: Sequence[str] = ()
    ) -> tuple[int | str, ...] | None:
        """Return the axes that run over the rows, or None to take the format's usual ones.

        The name of one of the `scalar_times` can stand for an axis.
        """
        axes = self.options.sample_axes
        if axes is None or "sample_axes" not in self.inherited:
            return axes
        names = [axis for axis in axes if not str(axis).removeprefix("-").isdecimal()]
        numbers_apply = len(names) == len(axes) or len(dimensions) == len(axes) + self._column_axes
        return axes if numbers_apply and {*names} <= {*dimensions, *scalar_times} else None

    @property
    def _column_axes(self) -> int:
        """The number of axes that the model's input had besides its sample axes."""
        if not (grid := self.model and self.model.selection.grid):
            names = self.model.selection.names if self.model else None
            return 0 if names and {*names} <= {*self.fitted.variables} else 1
        return len(grid.shape) - bool(self.fitted.variables and grid.dimensions[0] == VARIABLE)


def missing_numbers(options: Options) -> list[float]:
    """Return the numbers among `--na-values`."""
    numbers = []
    for each in options.na_values or ():
        with suppress(ValueError):
            numbers.append(float(each))
    return numbers


def file_groups(model: Model) -> tuple[str, ...]:
    """Return the values of the label `file` that the model has means for."""
    centring, regression = model.steps.get(CenterBy), model.steps.get(RegressOut)
    by = model.options.get("center_by")
    groups = centring.groups if centring and by in (FILE, [FILE]) else ()
    if centring and isinstance(by, list) and by[1:] and FILE in by:
        groups = tuple(json.loads(each)[by.index(FILE)] for each in centring.groups)
    covariates = regression.design.covariates if regression else ()
    return (
        *groups,
        *(name for each in covariates if each.name == FILE for name in each.categories),
    )


def not_there(option: str, wanted: str, owner: str, known: Iterable[str] = ()) -> InputError:
    """Return the error for an option that names something which the input lacks.

    `owner` opens the sentence, as in "data.csv has no column". `known` are the names to suggest.
    """
    names = list(dict.fromkeys(known))
    remedy: str | None
    if ROWS[option].role in (Role.FILTER, Role.BASELINE, Role.CARRY, Role.COVARIATE):
        of_columns = [COLUMN, *CENSUS_LABELS] if option == "where" else []
        others = [FILE, *of_columns, "row_total", "row_nonzero"]
        guess = wording.did_you_mean(wanted.rpartition("/")[2], names + others)
        listed = filter(None, [wording.some(names, 40), *others, "row_share(PATTERN)"])
        remedy = f"{guess or ''} The labels are {', '.join(listed)}.".lstrip()
    elif names:
        remedy = wording.did_you_mean(wanted.rpartition("/")[2], names)
        remedy = remedy or f"Give one of {wording.some(names)}."
    else:
        remedy = "Give the name of an array in the same file, as `streampca inspect` lists them."
    if ROWS[option].role and "." in wanted:
        remedy += f" After a time's name can come .{', .'.join(times.PARTS)}."
    return InputError(f"{owner} {wanted!r} for {flag(option)}. {remedy}")


def _with_groups_of(model: Model, options: Options, fitted: tuple[str, ...]) -> Options:
    """Settle what `--center-by` means for a model whose groups are those of the labels `fitted`."""
    given, centring = options.center_by, model.steps.get(CenterBy)
    if isinstance(given, tuple) and centring and {*given} <= {*centring.groups}:
        return options.updated({"center_by": list(given)})  # the groups of a few rows
    names = options.names_in("center_by")
    if sorted(names) == sorted(fitted) and names[1:]:
        return options.updated({"center_by": fitted})
    parts = (
        {each.rpartition(".")[2] for each in pair} for pair in zip(names, fitted, strict=False)
    )
    is_other_part = any(len(each & {*times.PARTS}) > 1 for each in parts)
    if is_other_part or (names and fitted and len(names) != len(fitted)):
        raise InputError(
            f"The model's groups are those of {','.join(fitted)}, not of {','.join(names)}. Give "
            "--center-by the same part of the time, and as many labels, or drop it."
        )
    return options


def _inheriting(
    model: Model, options: Options, names: Collection[str]
) -> tuple[Options, frozenset[str]]:
    """Fill in those of `names` that the model records and that are not given, and list them."""
    stored = {name: model.options.get(name) for name in names}
    recorded = parse_options(stored, names)
    if isinstance(by := stored.get("center_by"), str):  # one name, even if it holds a comma
        recorded = recorded.updated({"center_by": by})
    for kind in step_kinds():
        if kind.needs_labels and kind.is_wanted(options) and not model.steps.get(kind):
            raise InputError(
                f"The model was fitted without {kind.spelt()}. Drop it, or fit again with it."
            )
    if options.baseline not in (None, recorded.baseline) and not options.recenter:
        raise InputError("The model has learnt its means. Give --recenter too, or drop --baseline.")
    if options.baseline and not any(step.needs_labels for step in model.steps):
        raise InputError(
            "--baseline is for --center-by and --regress-out, and the model was fitted with "
            "neither. Drop it."
        )
    options = _with_groups_of(model, options, recorded.names_in("center_by"))
    inherited = recorded.given_names - options.given_names
    return options.updated({name: getattr(recorded, name) for name in inherited}), inherited
