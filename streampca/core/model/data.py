"""`Model`: the result of a fit."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from streampca import wording
from streampca.core.arrays import Array, Floats, zeros
from streampca.core.kernels.blas_threads import single_thread
from streampca.core.labels.columns import Columns
from streampca.core.model.affine import AffineMap
from streampca.core.model.monitor import Contributions, Diagnostics
from streampca.core.model.spectrum import nearest_gaps, rows_that_count, sampling_errors
from streampca.core.prepare.steps import NO_STEPS, Steps
from streampca.core.reductions.gaps import Means
from streampca.core.reductions.moments import Moments
from streampca.errors import InputError
from streampca.options.table import Missing
from streampca.stored import StoredAs, values_digest
from streampca.version import __version__


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Rows `start` up to `stop` of a stored array, as it was when a model read them."""

    path: Annotated[str, StoredAs("path")]
    dataset: Annotated[str | None, StoredAs("dataset")]
    start: Annotated[int, StoredAs("start")]
    stop: Annotated[int, StoredAs("stop")]
    fingerprint: Annotated[str, StoredAs("fingerprint")]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Model:
    """Principal components, from `streampca.fit`, `reduce`, `merge` or `load`.

    With k components of n columns, the scores of a row x are `components @ ((x − mean) / scale)`,
    divided by `sqrt(explained_variance)` if the model whitens. There x has been through the steps
    that `options` records, such as `log1p`, and any `column_weights` multiply the scaled columns.

    Attributes
    ----------
    components : ndarray of shape (k, n)
        Orthonormal rows, by falling variance. The largest entry of each is positive, except in a
        nightly job, whose signs follow its previous model.
    explained_variance, explained_variance_ratio : ndarray of shape (k,)
        The variance along each component, and its share of `total_variance`.
    mean, mean_remainder : ndarray of shape (n,)
        What is subtracted from each row (zeros without centring), and its rounding error.
    scale : ndarray of shape (n,)
        What each column is divided by: ones unless standardised.
    column_index : ndarray of shape (n,)
        The places of the n columns used among the input's `input_columns`.
    column_names : tuple of n str, or None
        Their names, where the input had any.
    column_weights : ndarray of shape (n,), or None
        What each centred, scaled column is multiplied by.
    rows, rows_dropped, rows_masked : int
        Rows fitted, rows left out for their gaps, and those left out by a mask or a weight of 0.
    residuals : ndarray of shape (k,), or None
        From the iterative solver, each component's ‖Cv − λv‖ / λ₁.
    rotation : ndarray of shape (k, k), or None
        From a nightly job with `align = "rotate"`. The scores are multiplied by it last.
    spectrum : ndarray
        The variances along all min(rows, n) components, kept or not, as far as they are known.
    sampling_error, separation, separated : ndarray of shape (k,)
        North's rule: each variance's standard error, the gap to its nearest neighbour in those
        units, and whether that is over 1.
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
    data_mean: Floats  # also without centring; it stands in for gaps and absent columns
    selection: Columns  # those that were read, and that `gaps` and `moments` span
    used: Array  # the positions among them of the n columns
    gaps: NDArray[np.int64]
    rows: int
    rows_dropped: int = 0
    rows_masked: int = 0
    steps: Steps = NO_STEPS
    total_variance: float
    total_weight: float  # of the rows
    spectrum: Floats
    squared_variances: float | None = None  # Σ(λ / λ₁)², even where the spectrum is cut short
    column_variances: Floats | None = None  # as the columns enter the covariance
    rounding_floor: float
    options: Mapping[str, Any]
    moments: Moments | None = None
    residuals: Floats | None = None
    rotation: Floats | None = None
    inputs: tuple[Origin, ...] = ()
    notes: tuple[str, ...] = ()
    version: str = __version__

    @property
    def n_components(self) -> int:
        return len(self.components)

    @property
    def input_columns(self) -> int:
        return self.selection.total

    @property
    def column_index(self) -> NDArray[np.int64]:
        return self.selection.places[self.used].astype(np.int64)

    @cached_property
    def column_names(self) -> tuple[str, ...] | None:
        return self.selection.only(self.used).names

    @property
    def column_weights(self) -> Floats | None:
        return None if self.selection.weights is None else self.selection.weights[self.used]

    @property
    def below_floor(self) -> NDArray[np.bool_]:
        """For each component, whether its variance is only rounding noise."""
        return self.explained_variance <= self.rounding_floor

    @property
    def sampling_error(self) -> Floats:
        return sampling_errors(self.explained_variance, sample_size(self))

    @property
    @np.errstate(invalid="ignore", divide="ignore")
    def separation(self) -> Floats:
        """NaN for the last, if the variance after it is not known. Zero below the floor."""
        zeros_follow = len(self.spectrum) < len(self.mean)
        beyond = (0 if zeros_follow else -np.inf) if knows_spectrum(self) else np.nan
        gaps = nearest_gaps(self.spectrum, beyond)[: self.n_components]
        return np.where(self.below_floor, 0, gaps / self.sampling_error)

    @property
    def separated(self) -> NDArray[np.bool_]:
        return self.separation > 1

    @cached_property
    def id(self) -> str:
        """A digest of all that decides the scores. Scores files carry it."""
        parts: list[object] = [self.components, self.mean, self.scale, self.column_index]
        parts.append(score_spreads(self))
        if self.column_names:
            parts.append(json.dumps(self.column_names))
        parts += [each for each in (self.column_weights, self.rotation) if each is not None]
        if self.steps.flags():
            parts.append(self.steps.digest())
        return values_digest(parts)

    def transform(self, rows: Any, **options: Any) -> Any:
        """The float64 scores, of shape (m, k), of m rows. Those of a Dask array stay lazy.

        `rows` is read as the model's input was, and its columns are matched by name where both
        have names. `options` are `sample_axes`, `missing`, `absent_columns`, `row_mask` and
        `center_by`.
        """
        from streampca.verbs.in_memory import mapped

        return mapped("transform", self, rows, options)

    def inverse_transform(self, scores: Any, *, center_by: Any = None) -> Any:
        """The float64 rows that `scores` stand for, with NaN in columns that were left out.

        Group means are added back if `center_by`, or the scores' own labels, give the groups.
        """
        from streampca.verbs.in_memory import mapped

        return mapped("inverse", self, scores, {"center_by": center_by})

    def diagnostics(self, rows: Any, confidence: float = 0.99, **options: Any) -> Diagnostics:
        """Hotelling's T² and the squared prediction error of each row, with their limits.

        `rows` and `options` are as for `transform`.
        """
        from streampca.verbs.in_memory import diagnostics

        return diagnostics(self, rows, options | {"confidence": confidence})

    def contributions(self, rows: Any, **options: Any) -> Contributions:
        """Each of the n columns' share of a row's T² and SPE, for one row or for several."""
        from streampca.verbs.in_memory import contributions

        return contributions(self, rows, options)

    def affine(self) -> tuple[Floats, Floats]:
        """`matrix` and `bias` such that `rows @ matrix + bias` gives the scores.

        `rows` has the columns that `inverse_transform` returns, and no gaps. With the mean folded
        into the bias, this loses digits that `transform` keeps if the mean is far from zero.
        """
        if flags := self.steps.flags():
            raise InputError(
                f"The model was fitted with {' and '.join(flags)}, which no matrix and bias can "
                "do. Use its transform(). Or prepare the rows yourself, and fit on those."
            )
        mapping = projection(self, "error")
        bias = mapping.bias - np.einsum("nk,n->k", mapping.matrix, mapping.shift)
        if self.selection.names:
            return mapping.matrix, bias
        return widened(mapping.matrix, self.selection.places, self.input_columns), bias

    def to_xarray(self) -> Any:
        """The components as a `DataArray` on the input's grid, without any column weights.

        Columns that were left out, or had a weight of zero, are NaN.
        """
        from streampca.core.model.as_xarray import components_as_xarray

        return components_as_xarray(self)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the model to an HDF5 file, whole or not at all."""
        from streampca.outputs.model_file import save_model

        save_model(self, path, overwrite=overwrite)

    def _repr_html_(self) -> str:
        from streampca.report.notebook import model_html

        return model_html(self)

    def __repr__(self) -> str:
        return (
            f"<Model: {wording.count(self.n_components, 'component')} of "
            f"{wording.shape((self.rows, len(self.mean)))}, "
            f"{self.explained_variance_ratio.sum():.1%} of the variance>"
        )


def sample_size(model: Model) -> float:
    return rows_that_count(model.rows, model.total_weight, model.options["ddof"])


def knows_spectrum(model: Model) -> bool:
    return len(model.spectrum) >= min(model.rows, len(model.mean))


def projection(model: Model, missing: Missing) -> AffineMap:
    """The map from the selected columns to scores."""
    spreads, width, used = score_spreads(model), len(model.selection), model.used
    gains = np.divide(1, spreads, out=np.zeros_like(spreads), where=spreads > 0)
    matrix = widened(model.components.T, used, width)
    matrix /= widened(model.scale, used, width, 1.0)[:, None]
    matrix *= gains
    if model.column_weights is not None:
        matrix *= widened(model.column_weights, used, width)[:, None]
    if model.rotation is not None:
        with single_thread():
            matrix = matrix @ model.rotation
    remainder = widened(model.mean_remainder, used, width)
    return AffineMap(
        shift=widened(model.mean, used, width),
        matrix=matrix,
        bias=-np.einsum("nk,n->k", matrix, remainder),
        ignored=widened(np.zeros(len(used)), used, width, 1.0).astype(bool),
        missing=missing,
        means=Means(widened(model.data_mean, used, width), remainder),
    )


def reconstruction(model: Model, grouped: bool) -> AffineMap:
    """The map from scores back to `restored_columns`. Rows that were dropped stay NaN.

    `grouped` is whether the scores' groups are known.
    """
    width, places = len(restored_columns(model)), restored_places(model)
    factors = model.scale * unweighting(model)
    matrix = widened(model.components.T, places, width)
    matrix *= widened(np.nan_to_num(factors), places, width)[:, None]
    matrix *= score_spreads(model)
    if model.rotation is not None:
        with single_thread():
            matrix = matrix @ model.rotation
    undoing = model.steps.inverse(grouped)
    if centring := undoing.centring:
        tables = (table.T[model.used] for table in (centring.shifts, centring.remainders))
        shifts, remainders = (widened(table, places, width).T for table in tables)
        undoing = replace(undoing, centring=replace(centring, shifts=shifts, remainders=remainders))
    return AffineMap(
        shift=np.zeros(model.n_components),
        matrix=matrix.T,
        bias=widened(np.where(np.isnan(factors), np.nan, model.mean), places, width, np.nan),
        ignored=np.zeros(model.n_components, bool),
        missing="drop",
        then_undo=undoing,
    )


def unweighting(model: Model) -> Floats:
    """What takes the column weights out again. Of a column that had none, nothing is known."""
    if (weights := model.column_weights) is None:
        return np.ones(len(model.mean))
    return 1 / np.where(weights > 0, weights, np.nan)


def restored_columns(model: Model) -> Columns:
    """The selected columns if they have names. Otherwise all, so that each keeps its place."""
    columns = model.selection
    return columns if columns.names else Columns(columns.total, grid=columns.grid)


def restored_places(model: Model) -> Array:
    """Of the columns used, among `restored_columns`."""
    return model.used if model.selection.names else model.column_index


def score_names(n_components: int) -> tuple[str, ...]:
    return tuple(f"PC{number}" for number in range(1, n_components + 1))


def widened(values: Floats, places: Array, width: int, elsewhere: float = 0.0) -> Floats:
    """A new array that has `values` at `places` along its first axis."""
    wide = zeros((width, *values.shape[1:]))
    if elsewhere:
        wide[...] = elsewhere
    wide[places] = values
    return wide


def score_spreads(model: Model) -> Floats:
    """What each score is divided by. Zero where whitening would only amplify rounding noise."""
    if not model.options["whiten"]:
        return np.ones(model.n_components)
    return np.where(model.below_floor, 0.0, np.sqrt(model.explained_variance))
