"""`Model`: the result of a fit."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streampca import wording
from streampca.core.affine import AffineMap
from streampca.core.arrays import Floats, as_matrix, check_matrix, is_dask_array, zeros
from streampca.core.moments import Moments
from streampca.errors import InputError
from streampca.version import __version__


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Rows `start` up to `stop` of a stored array, as it was when a model read them."""

    path: str
    dataset: str | None
    start: int
    stop: int
    fingerprint: str


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Model:
    """Principal components, from `streampca.fit`, `reduce`, `merge` or `load`.

    With k components of n columns, the scores of a row x are `components @ ((x − mean) / scale)`,
    divided by `sqrt(explained_variance)` if the model whitens.

    Attributes
    ----------
    components : ndarray of shape (k, n)
        Orthonormal rows, by falling variance. The largest entry of each is positive.
    explained_variance, explained_variance_ratio : ndarray of shape (k,)
        The variance along each component, and its share of `total_variance`.
    mean, mean_remainder : ndarray of shape (n,)
        What is subtracted from each row (zeros without centring), and its rounding error.
    scale : ndarray of shape (n,)
        What each column is divided by: ones unless standardised.
    column_index : ndarray of shape (n,)
        The places of the n columns used among the input's `input_columns`.
    rows : int
        Rows fitted.
    rounding_floor : float
        Variances no larger than this are rounding noise. Whitening gives such components zeros.
    options, inputs, notes, version
        The options of the fit, the files that it read, its warnings, and streampca's version.
    moments : Moments or None
        The state from which `streampca.merge` can solve again.
    """

    components: Floats
    explained_variance: Floats
    explained_variance_ratio: Floats
    mean: Floats
    mean_remainder: Floats
    scale: Floats
    column_index: NDArray[np.int64]
    input_columns: int
    rows: int
    total_variance: float
    rounding_floor: float
    options: Mapping[str, Any]
    moments: Moments | None = None
    inputs: tuple[Origin, ...] = ()
    notes: tuple[str, ...] = ()
    version: str = __version__

    @property
    def n_components(self) -> int:
        return len(self.components)

    @property
    def below_floor(self) -> NDArray[np.bool_]:
        """For each component, whether its variance is only rounding noise."""
        return self.explained_variance <= self.rounding_floor

    @cached_property
    def id(self) -> str:
        """A digest of all that decides the scores. Scores files carry it."""
        digest = hashlib.sha256()
        for part in (self.components, self.mean, self.scale, self.column_index, _spreads(self)):
            digest.update(np.ascontiguousarray(part, "<f8").data)
        return digest.hexdigest()[:16]

    def transform(self, rows: ArrayLike) -> Any:
        """The float64 scores, of shape (m, k), of m rows in memory. A Dask array stays lazy."""
        matrix = _matrix(rows)
        check_width(self, matrix.shape[1], "The array")
        return _mapped(matrix, projection(self))

    def inverse_transform(self, scores: ArrayLike) -> Any:
        """The float64 rows that `scores` stand for, with NaN in columns that were left out."""
        matrix = _matrix(scores)
        check_scores_width(self, matrix.shape[1], "The array")
        return _mapped(matrix, reconstruction(self))

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the model to an HDF5 file, whole or not at all."""
        from streampca.outputs.model_file import save_model

        save_model(self, path, overwrite=overwrite)

    def __repr__(self) -> str:
        return (
            f"<Model: {wording.count(self.n_components, 'component')} of "
            f"{wording.shape((self.rows, len(self.mean)))}, "
            f"{self.explained_variance_ratio.sum():.1%} of the variance>"
        )


def projection(model: Model) -> AffineMap:
    """The map from input rows to scores."""
    spreads = _spreads(model)
    gains = np.divide(1, spreads, out=np.zeros_like(spreads), where=spreads > 0)
    matrix = _at_input_width(model, model.components)
    matrix /= _at_input_width(model, model.scale, 1.0)
    matrix *= gains[:, None]
    return AffineMap(
        shift=_at_input_width(model, model.mean),
        matrix=matrix.T,
        bias=-np.einsum("kn,n->k", matrix, _at_input_width(model, model.mean_remainder)),
        ignored_columns=left_out_columns(model),
    )


def reconstruction(model: Model) -> AffineMap:
    """The map from scores back to rows."""
    matrix = _at_input_width(model, model.components)
    matrix *= _at_input_width(model, model.scale)
    matrix *= _spreads(model)[:, None]
    return AffineMap(
        shift=np.zeros(model.n_components),
        matrix=matrix,
        bias=_at_input_width(model, model.mean, np.nan),
        ignored_columns=np.empty(0, np.intp),
    )


def left_out_columns(model: Model) -> NDArray[np.intp]:
    return np.setdiff1d(np.arange(model.input_columns), model.column_index)


def check_width(model: Model, columns: int, place: str) -> None:
    if columns != model.input_columns:
        raise InputError(
            f"{place} has {wording.count(columns, 'column')}, but the model was fitted on "
            f"{model.input_columns:,}. Give data with the same columns, or fit a model on these."
        )


def check_scores_width(model: Model, columns: int, place: str) -> None:
    if columns != model.n_components:
        raise InputError(
            f"{place} has {wording.count(columns, 'column')}, but the model has "
            f"{wording.count(model.n_components, 'component')}. Give scores that this model made."
        )


def _matrix(values: Any) -> Any:
    if not is_dask_array(values):
        return as_matrix(values)
    check_matrix(values.shape, values.dtype, "The array")
    return values


def _mapped(matrix: Any, affine: AffineMap) -> Any:
    if not is_dask_array(matrix):
        return affine.apply(matrix)
    chunks = matrix.chunks[0], (len(affine.bias),)
    apply = partial(affine.apply, place="A block of the array")
    return matrix.rechunk({1: -1}).map_blocks(apply, chunks=chunks, meta=np.empty((0, 0)))


def _spreads(model: Model) -> Floats:
    """What each score is divided by. Zero where whitening would only amplify rounding noise."""
    if not model.options["whiten"]:
        return np.ones(model.n_components)
    return np.where(model.below_floor, 0.0, np.sqrt(model.explained_variance))


def _at_input_width(model: Model, values: Floats, elsewhere: float = 0.0) -> Floats:
    """A copy of `values` whose last axis runs over all of the input's columns."""
    wide = zeros((*values.shape[:-1], model.input_columns))
    wide[...] = elsewhere
    wide[..., model.column_index] = values
    return wide
