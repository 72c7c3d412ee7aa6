"""Model files as inputs, and how a model says that further inputs are to be read."""

import os

from streampca.core.labels import times
from streampca.core.labels.columns import Columns
from streampca.core.model.data import Model, score_names
from streampca.core.model.monitor import MEASURES
from streampca.errors import InputError
from streampca.formats.matrix import Reading
from streampca.inputs.matching import Wanted
from streampca.options.parsing import parse_options
from streampca.options.table import INHERITED, Options
from streampca.outputs.model_file import is_model, read_model
from streampca.sources.source import reading
from streampca.storage import paths
from streampca.storage.places import Place


def load_model(place: Place, *, with_moments: bool = True) -> Model:
    if not place.is_file():
        raise InputError(
            f"{place} is absent or is not a model file. Give one that fit, reduce or merge wrote."
        )
    with reading(place), place.open() as file:
        return read_model(file, place, with_moments=with_moments)


def as_model(model: Model | str | os.PathLike[str]) -> Model:
    """If it has to be read, without its moments."""
    if isinstance(model, Model):
        return model
    if not isinstance(model, str | os.PathLike):
        raise InputError(
            f"A {type(model).__name__} is no model. Give a Model, a path, or an estimator's model_."
        )
    return load_model(paths.single(model), with_moments=False)


def holds_model(place: Place) -> bool:
    if not place.is_file():
        return False
    with reading(place), place.open() as file:
        return is_model(file)


def expectations(verb: str, model: Model, options: Options) -> tuple[Reading, Wanted]:
    """How to read the input of `transform` or `inverse`, and the columns to find in it."""
    inverse = verb == "inverse"
    names = {"id_column", "center_by"} if inverse else set(INHERITED)
    recorded = {name: model.options[name] for name in names & model.options.keys()}
    parsed = parse_options(recorded, names)
    inherited = frozenset(recorded.keys() - options.given_names)
    if options.center_by is not None and not model.steps.centring:
        raise InputError("The model was fitted without --center-by. Drop it, or fit again with it.")
    parts = {(each.name_in("center_by") or "").rpartition(".")[2] for each in (options, parsed)}
    if len(parts & set(times.PARTS)) > 1:
        raise InputError(
            f"The model's groups are those of {parsed.center_by}, not of {options.center_by}. "
            "Give --center-by the same part of the time, or drop it."
        )
    options = options.updated({name: getattr(parsed, name) for name in inherited})
    if inverse:
        scores = Columns(model.n_components, score_names(model.n_components))
        wanted = Wanted(scores, "a row of the model's scores", passed_over=MEASURES)
        return Reading(options, inherited, "/scores", MEASURES), wanted
    grid = model.selection.grid
    rank = len(parsed.sample_axes or ()) + (len(grid.shape) if grid else 1)
    aside = model.options.get("column_mask"), model.options.get("column_weights")
    how = Reading(options, inherited, model.options.get("dataset"), aside, rank)
    spanned = model.options.get("normalized_columns")
    return how, Wanted(model.selection, "the model", model.used, spanned=spanned)
