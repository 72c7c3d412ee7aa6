"""The verb `annotate`, which puts a model and its scores into an `AnnData` as scanpy would."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from streampca import wording
from streampca.bind.columns import are_the_same
from streampca.bind.spec import FILE
from streampca.core.arrays import Array, as_matrix
from streampca.core.model.annotation import Annotation, is_of_genes
from streampca.core.model.data import Model
from streampca.engine.passes.tiling import tiles_here
from streampca.errors import InputError
from streampca.io.conventions.single_cell import CELL_NAMES
from streampca.io.objects import is_instance
from streampca.scoring.scorer import Scorer
from streampca.verbs.reading import opened_scores

_ROWS_AT_ONCE = 4096


def annotate(data: Any, model: Model, scores: Any) -> None:
    """Fill `data` with the results. Everything is checked first, so a refusal changes nothing."""
    if not is_instance(data, "anndata", "AnnData"):
        raise InputError(f"annotate fills an AnnData, not a {type(data).__name__}. Give one.")
    values = _scores_for(data, model, scores)
    places = _gene_places(data, model) if is_of_genes(model) else None
    found = Annotation.of(model, places, data.n_vars)
    for name, mask in found.var.items():
        if model.options.get("top_variable") or name not in data.var:
            data.var[name] = mask
    data.varm.update(found.varm)
    data.uns.update(found.uns)
    data.obsm["X_pca"] = values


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
        values, names, files = _read(model, scores)
    else:
        values, names, files = as_matrix(scores, "scores").copy(), None, None
    own, is_filtered = [str(name) for name in data.obs_names], bool(model.options.get("where"))
    if names is not None and files is not None and (theirs := _files_in(data, files)):
        names, own = (
            list(map(" of ".join, zip(*each, strict=True)))
            for each in ((names, files), (own, theirs))
        )
        if is_filtered and {*names} - {*own}:  # so it has only some of the files, or of their cells
            kept = np.flatnonzero(np.isin(names, own))
            values, names = values[kept], [names[at] for at in kept]
    elif names is not None and is_filtered and len({e.path for e in model.inputs}) > 1:
        _check_one_sample(names, files, own)
    if names is not None and is_filtered and set(names) < set(own):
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


def _files_in(data: Any, files: list[str]) -> list[str] | None:
    """Return each cell's input, from the column of `obs` that names those."""
    for name in sorted(data.obs, key=lambda name: name != FILE):
        values = data.obs[name].astype(str)
        if (name == FILE or data.obs[name].dtype.kind == "O") and {*values.unique()} <= {*files}:
            return values.tolist()  # type: ignore[no-any-return]
    return None


def _check_one_sample(names: list[str], files: list[str] | None, own: list[str]) -> None:
    """Refuse cells that conditions may have dropped, while another sample has their barcodes."""
    if are_the_same(names, own) or set(names) <= set(own):
        return
    wanted = set(own)
    if (
        not files
        or len({file for name, file in zip(names, files, strict=True) if name in wanted}) > 1
    ):
        raise InputError(
            "The scores are of several inputs, whose cells may share barcodes, and the AnnData "
            "does not tell which input each cell is from. Write the scores with --carry file, and "
            "put each cell's file in obs['file']."
        )


def _read(model: Model, scores: Any) -> tuple[Array, list[str] | None, list[str] | None]:
    """Read a file of scores, and the names and files of their cells, as far as it has those."""
    with opened_scores(model, scores, (*CELL_NAMES, FILE)) as rows:
        values = np.empty((rows.stack.rows, model.n_components), Scorer(rows, 0).dtype)
        for count, tile in tiles_here(rows.stack, rows.stack.tiles(_ROWS_AT_ONCE)):
            values[tile.first_row : tile.first_row + count] = tile.values
        names, files = (
            next((e.as_text(e.values()).tolist() for e in rows.labels() if e.name in known), None)
            for known in (CELL_NAMES, [FILE])
        )
    return values, names, files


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
