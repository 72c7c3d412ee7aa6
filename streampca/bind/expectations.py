"""A model says how further inputs are to be read, and which columns must be found in them."""

from collections.abc import Collection

from streampca.bind.matching import Wanted
from streampca.bind.variables import VARIABLE
from streampca.core.labels import times
from streampca.core.labels.columns import Columns, dimensions_in
from streampca.core.model.affine import MEASURES
from streampca.core.model.data import Model, score_names
from streampca.core.prepare.column_steps import CenterBy, RegressOut
from streampca.core.prepare.steps import step_kinds
from streampca.errors import InputError
from streampca.io.readers.matrix import FILE, Reading
from streampca.options.conditions import Condition
from streampca.options.parsing import parse_options
from streampca.options.table import INHERITED, Options


def reading_of_rows(model: Model, options: Options) -> tuple[Reading, Wanted]:
    """Return how to read rows that `model` is to score, and the columns to find in them."""
    recorded = model.options
    options, inherited = _inheriting(model, options, (*INHERITED, "normalize_scores"))
    grid = model.selection.grid
    rank = len(recorded.get("sample_axes") or ()) + (len(grid.shape) if grid else 1)
    rank -= bool(recorded.get("variables") and grid and grid.dimensions[0] == VARIABLE)
    aside = recorded.get("column_mask"), recorded.get("column_weights")
    spanned, measured = recorded.get("normalized_columns"), recorded.get("measured_columns")
    wanted = Wanted(model.selection, "the model", model.used, spanned=spanned, measured=measured)
    how = Reading(
        options,
        inherited,
        recorded.get("dataset"),
        aside,
        rank,
        carried=tuple(recorded.get("carried", ())),
        repeated=tuple(map(Condition.parsed, recorded.get("column_conditions", ()))),
        width=model.selection.total,
        turns_tables=bool(recorded.get("turned_table")),
        known_files=file_groups(model),
    )
    return how, wanted


def file_groups(model: Model) -> tuple[str, ...]:
    """Return the values of the label `file` that the model has means for."""
    centring, regression = model.steps.get(CenterBy), model.steps.get(RegressOut)
    groups = centring.groups if centring and model.options.get("center_by") == FILE else ()
    covariates = regression.design.covariates if regression else ()
    return (
        *groups,
        *(name for each in covariates if each.name == FILE for name in each.categories),
    )


def reading_of_scores(model: Model, options: Options) -> tuple[Reading, Wanted]:
    """Return how to read the scores that `model` has written, and the columns to find in them."""
    options, inherited = _inheriting(model, options, ("id_column", "center_by", "regress_out"))
    scores = Columns(model.n_components, score_names(model.n_components))
    wanted = Wanted(scores, "a row of the model's scores", passed_over=MEASURES)
    axes = dimensions_in(model.options.get("row_grid")) if options.unfold else ()
    how = Reading(options, inherited, "/scores", MEASURES, carried=axes, scores=model.n_components)
    return how, wanted


def _inheriting(
    model: Model, options: Options, names: Collection[str]
) -> tuple[Options, frozenset[str]]:
    """Fill in those of `names` that the model records and that are not given, and list them."""
    recorded = parse_options({name: model.options.get(name) for name in names}, names)
    for kind in step_kinds():
        if kind.needs_labels and kind.is_wanted(options) and not model.steps.get(kind):
            raise InputError(
                f"The model was fitted without {kind.spelt()}. Drop it, or fit again with it."
            )
    parts = {(each.name_in("center_by") or "").rpartition(".")[2] for each in (options, recorded)}
    if len(parts & set(times.PARTS)) > 1:
        raise InputError(
            f"The model's groups are those of {recorded.center_by}, not of {options.center_by}. "
            "Give --center-by the same part of the time, or drop it."
        )
    inherited = recorded.given_names - options.given_names
    return options.updated({name: getattr(recorded, name) for name in inherited}), inherited
