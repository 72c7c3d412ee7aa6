"""The adapter for `AnnData`, in memory or backed by a file."""

from dataclasses import replace
from functools import partial
from typing import Any

from streampca.core.arrays import is_sparse
from streampca.core.labels.labels import LABELS_AT_ONCE, Labels
from streampca.errors import InputError
from streampca.io.adapters import pandas
from streampca.io.adapters.arrays import held_array
from streampca.io.adapters.open_files import from_its_file
from streampca.io.adapters.pandas import series_labels
from streampca.io.conventions.single_cell import GENE_IDS, is_in_anndata, seems_logged
from streampca.io.labelled import Declared, LabelledArray, Request
from streampca.io.objects import Results, is_instance


def describe(value: Any, name: str, request: Request, client: Any) -> LabelledArray:
    recorded = request.fallback if is_in_anndata(request.fallback) else None
    path = (request.name or recorded or "X").strip("/")
    if value.isbacked and path == "X":
        if value.is_view:
            raise InputError(
                f"{name} is a view of a backed AnnData. Give its to_memory(), or the whole "
                "with column_mask."
            )
        # Only the values are in the file. Its user may have changed the annotations since.
        return _annotated(from_its_file(value.filename, "X", request), value, value.var, path)
    part, _, key = path.partition("/")
    owner = value.raw if path in ("raw/X", "raw.X") else value
    if part in ("layers", "obsm"):
        values = getattr(value, part).get(key)
    else:
        values = owner.X if owner is not None and (path == "X" or owner is not value) else None
    if values is None:
        raise InputError(
            f"{name} has no {path}. Give dataset= one that it has, such as layers/counts."
        )
    if is_instance(values, "pandas", "DataFrame"):
        array = pandas.describe(values, name, request, client)
    else:
        array = _annotated(held_array(values, name, client, {}), value, owner.var, path, values)
    return replace(array, is_one_of_several=True)


def wrap(value: Any, results: Results) -> Any:
    return pandas.wrap(value.obs, results)


def _annotated(
    array: LabelledArray, data: Any, var: Any, path: str, values: Any = None
) -> LabelledArray:
    """Fill in the axes of the matrix `values` at `path` in `data`, whose genes are in `var`."""
    frames = {"obs": data.obs, "var": var}

    def find(name: str, along: tuple[str | None, ...]) -> Labels | None:
        (dimension,) = along
        frame, column = frames.get(str(dimension), {}), name.removeprefix(f"{dimension}/")
        return series_labels(frame[column], column) if column in frame else None

    def first_values() -> Any:
        if is_sparse(values):
            return values.data[:LABELS_AT_ONCE]
        return values[: 1 + LABELS_AT_ONCE // values.shape[1]]

    names = [
        replace(series_labels(frame.index, f"{each}_names"), dimensions=(each,))
        for each, frame in frames.items()
    ]
    ids = next(filter(None, (find(each, ("var",)) for each in GENE_IDS)), None)
    return replace(
        array,
        dimensions=("obs", None if path.startswith("obsm/") else "var"),
        coordinates=names,
        find=find,
        findable=lambda: [str(column) for frame in frames.values() for column in frame],
        declared=Declared(
            column_ids=ids and replace(ids, dimensions=("var",)),
            is_logged=partial(seems_logged, path, "log1p" in data.uns, first_values),
            has_own_pca="pca" in data.uns,
        ),
    )
