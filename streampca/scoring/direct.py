"""The short way for a service that scores a row or two, where binding would cost far more.

So once an array has gone the long way and needed nothing but the affine map, that map is kept, and
later arrays of its width go straight to the kernel.
"""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from streampca.bind.prepared import PreparedRows
from streampca.core.arrays import Array, Floats
from streampca.core.kernels.compiled import is_compiled, new_kernel
from streampca.core.model.affine import AffineMap
from streampca.core.model.data import Model, projection
from streampca.io.sources.memory import ArraySource

_MOST_VALUES = 1 << 20  # of the rows, and of the components: past it the long way is as quick


@dataclass(frozen=True)
class _Kept:
    """A model's map, with the bytes of all that it was made from."""

    affine: AffineMap
    made_from: list[bytes]


_KEPT: WeakKeyDictionary[Model, _Kept] = WeakKeyDictionary()


def scores_directly(model: Model, rows: Any) -> Floats | None:
    """Return the scores of a small plain array, or None if it has to go the long way."""
    kept = _KEPT.get(model)
    if kept is None or not _is_small_and_plain(rows) or rows.shape[1] != len(kept.affine.matrix):
        return None
    # People do change a model's arrays in place, such as to flip a component. Their lengths cannot
    # change, and `startswith` compares an array's bytes without the copy that `==` would need.
    if not all(map(bytes.startswith, kept.made_from, _ingredients(model))):
        return None
    scores = np.empty((len(rows), len(model.components)))
    plain = kept.affine.plain
    is_mapped = plain and new_kernel().map_at_once(rows, plain, scores)
    return kept.affine.normalized(scores) if is_mapped else None


def keep_if_direct(model: Model, rows: Any, opened: PreparedRows, affine: AffineMap) -> None:
    """Keep the map if opening `rows` has only handed them on as they are, with nothing to say."""
    is_small = _is_small_and_plain(rows) and model.components.size <= _MOST_VALUES
    if not (is_small and affine.plain and is_compiled()):  # BLAS cannot map in one walk
        return
    (source,), (bound,) = opened.stack.sources, opened.inputs.bound
    is_as_given = type(source) is ArraySource and opened.inputs.has_usual_axes
    if (
        is_as_given
        and np.array_equal(bound.match.take, range(rows.shape[1]))
        and not opened.notes()
    ):
        _keep(model, affine)


def keep_for_plain_rows(model: Model, rows: Any) -> None:
    """Keep the map of a model that has just been fitted on these rows, with no options for them."""
    if _is_small_and_plain(rows) and model.components.size <= _MOST_VALUES and is_compiled():
        _keep(model, projection(model, "error"))


def _keep(model: Model, affine: AffineMap) -> None:
    _KEPT[model] = _Kept(affine, [bytes(each) for each in _ingredients(model)])


def _is_small_and_plain(rows: Any) -> bool:
    is_matrix = type(rows) is np.ndarray and rows.ndim == 2 and rows.dtype.kind in "biuf"
    return is_matrix and 0 < rows.size <= _MOST_VALUES


def _ingredients(model: Model) -> list[Any]:
    """Return what `projection` makes the map from, as contiguous buffers."""
    arrays: list[Array | None] = [model.components, model.mean, model.mean_remainder, model.scale]
    arrays += [model.explained_variance, model.selection.weights, model.rotation, model.varimax]
    switches = bytes(map(bool, (model.options["whiten"], model.options.get("normalize_scores"))))
    return [switches, *(each.ravel("K") for each in arrays if each is not None)]
