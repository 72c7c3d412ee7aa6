"""The verb `annotate`, which puts a model and its scores into an `AnnData` as scanpy would."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from streampca import wording
from streampca.bind.columns import are_the_same
from streampca.core.arrays import Array, as_matrix
from streampca.core.model.data import Model, axis_shares, axis_variances, input_record, widened
from streampca.core.model.loadings import loadings
from streampca.engine.passes.tiling import tiles_here
from streampca.errors import InputError
from streampca.io.objects import is_instance
from streampca.scoring.scorer import Scorer
from streampca.verbs.reading import opened_scores

_ROWS_AT_ONCE = 4096
_CELL_NAMES = ("obs_names", "barcodes", "CellID", "cell_names", "cell_id")


def annotate(data: Any, model: Model, scores: Any) -> None:
    """Fill `data` with the results. Everything is checked first, so a refusal changes nothing."""
    if not is_instance(data, "anndata", "AnnData"):
        raise InputError(f"annotate fills an AnnData, not a {type(data).__name__}. Give one.")
    values = _scores_for(data, model, scores)
    dataset = str(input_record(model).dataset or "").strip("/")
    params: dict[str, Any] = {"zero_center": bool(model.options["center"]), "mask_var": None}
    axes = loadings(model)
    summary = {
        "params": params,
        "variance": axis_variances(model).copy(),
        "variance_ratio": axis_shares(model),
    }
    if dataset.startswith("obsm/"):  # whose columns are no genes
        params["obsm"] = dataset.removeprefix("obsm/")
        summary["components"] = axes
    else:
        places = _gene_places(data, model)
        data.varm["PCs"] = np.array(widened(axes, places, data.n_vars))
        if model.options.get("top_variable"):
            data.var["highly_variable"] = np.isin(np.arange(data.n_vars), places)
            params["mask_var"] = "highly_variable"
        elif mask := model.options.get("column_mask"):
            params["mask_var"] = mask.rpartition("/")[2]
        if dataset.startswith("layers/"):
            params["layer"] = dataset.removeprefix("layers/")
    data.obsm["X_pca"], data.uns["pca"] = values, summary


def _gene_places(data: Any, model: Model) -> Array:
    """Return the place of each of the model's columns among the genes of `data`."""
    own, names = [str(name) for name in data.var_names], model.column_names
    in_place = data.n_vars == model.input_columns
    if in_place and (not names or are_the_same(names, [own[at] for at in model.column_index])):
        return model.column_index
    if not names:
        raise InputError(
            f"The AnnData has {wording.count(data.n_vars, 'gene')}, and the model's input had "
            f"{model.input_columns:,} with no names to match by. Give the AnnData that was fitted."
        )
    return _places(names, own, "genes", "the model", "the AnnData")


def _scores_for(data: Any, model: Model, scores: Any) -> Array:
    if isinstance(scores, str | os.PathLike | list | tuple):
        values, names = _read(model, scores)
    else:
        values, names = as_matrix(scores, "scores").copy(), None
    own = [str(name) for name in data.obs_names]
    if names is not None and model.options.get("where") and set(names) < set(own):
        values, some = np.full((len(own), values.shape[1]), np.nan, values.dtype), values
        values[_places(names, own, "cells", "the scores", "the AnnData")] = some
    elif names is not None and not are_the_same(names, own):
        values = values[_places(own, names, "cells", "the AnnData", "the scores")]
    if values.shape != (data.n_obs, model.n_components):
        raise InputError(
            f"The scores are {wording.shape(values.shape)}, for {data.n_obs:,} cells and "
            f"{model.n_components:,} components. Give this model's scores of these cells, or a "
            "file of scores that names its cells."
        )
    return values.astype(np.promote_types(values.dtype, np.float32), copy=False)


def _read(model: Model, scores: Any) -> tuple[Array, list[str] | None]:
    """Read a file of scores, and the names of their cells if it has any."""
    with opened_scores(model, scores, _CELL_NAMES) as rows:
        values = np.empty((rows.stack.rows, model.n_components), Scorer(rows, 0).dtype)
        for count, tile in tiles_here(rows.stack, rows.stack.tiles(_ROWS_AT_ONCE)):
            values[tile.first_row : tile.first_row + count] = tile.values
        texts = (each for each in rows.labels() if each.name in _CELL_NAMES)
        names = next((each.as_text(each.values()).tolist() for each in texts), None)
    return values, names


def _places(wanted: Sequence[str], among: list[str], noun: str, owner: str, other: str) -> Array:
    place_of: dict[str, int] = {}
    for place, name in enumerate(among):
        place_of[name] = -1 if name in place_of else place
    if absent := [name for name in wanted if name not in place_of]:
        raise InputError(
            f"{len(absent):,} of the {noun} of {owner} are not in {other}: "
            f"{wording.some(absent, 5)}. Give the AnnData that the scores were made from, with its "
            "names as in the file."
        )
    places = np.array([place_of[name] for name in wanted], int)
    if (places < 0).any() or len(np.unique(places)) < len(places):
        raise InputError(
            f"The {noun} of {owner} and of {other} differ, and have duplicate names, so they "
            "cannot be matched. Annotate the AnnData before you subset or reorder it."
        )
    return places
