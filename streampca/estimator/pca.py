"""`PCA` and `IncrementalPCA`: scikit-learn's interface to a `Model`."""

import operator
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import wraps
from typing import Any, Self

import numpy as np
import sklearn.decomposition
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import assert_all_finite
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from streampca.bind.inputs import bind
from streampca.bind.opening import find_inputs
from streampca.bind.prepared import rows_to_fit
from streampca.bind.spec import Spec, Wanted
from streampca.core.arrays import Floats, is_dask_array
from streampca.core.kernels.kernel import passing_tile_rows
from streampca.core.labels.columns import Columns
from streampca.core.model.data import score_spreads
from streampca.core.reductions.moments import checked_weights
from streampca.core.solve.scaling import check_solvable
from streampca.engine import machine
from streampca.engine.passes.tiling import tiles_here
from streampca.errors import InputError
from streampca.estimator.batches import Batches
from streampca.estimator.solving import Gaussian, noise_variance, solved
from streampca.findings import DOUBTS
from streampca.io.objects import (
    adapter_of,
    is_arrow_frame,
    is_dask_frame,
    is_instance,
    is_lazy,
    is_on_dask,
    log_reader_of,
)
from streampca.model import Model
from streampca.options.parsing import called_from_python, parse_options
from streampca.scoring.direct import keep_for_plain_rows
from streampca.verbs import in_memory
from streampca.verbs.reading import reading_here, scratch_here

_OPTIONS = ("n_components", "whiten", "ddof", "dataset", "memory", "workers")
_SHARED_WITH_SKLEARN = (
    "components_",
    "explained_variance_",
    "explained_variance_ratio_",
    "singular_values_",
    "mean_",
    "noise_variance_",
    "n_components_",
    "n_samples_",
)
_LARGEST_NEVER_SEARCHED = 1000  # rows or columns, whose moments are kept for partial_fit
_SOLVED = (*_SHARED_WITH_SKLEARN, "var_", "_model")


class PCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Exact PCA, in place of scikit-learn's `PCA` or `IncrementalPCA`.

    `X` may also be a path, a glob, a list of paths, an h5py, Zarr or Dask array, or a lazy frame.
    Those are streamed, and sparse matrices stay sparse. Fitted attributes are float64.

    Parameters
    ----------
    n_components : int, float, "mle" or None
        A count, a fraction of the variance, Minka's estimate, or all of them.
    whiten : bool
        Scale the scores to unit variance.
    ddof : {0, 1}
        Variances divide by the rows' total weight less this. Give 0 if the weights are no counts.
    dataset, memory, workers
        The array inside a file, the budget for `fit` and for scoring a streamed `X`, and the
        number of threads.
    svd_solver : str
        With "arpack" or "randomized", a few components of a large matrix are found by iteration,
        if that is cheaper. It is as exact, but `partial_fit` cannot follow.
    copy, tol, iterated_power, n_oversamples, power_iteration_normalizer, random_state, batch_size
        Accepted, and without effect: the method is exact, and never writes to `X`.

    Attributes
    ----------
    model_ : streampca.Model
        For saving, diagnostics and plots. The other attributes are scikit-learn's.

    Examples
    --------
    >>> pca = streampca.PCA(n_components=8, memory="1GB").fit("day-*.h5")
    >>> pca.transform("new.h5").shape
    (300, 8)
    """

    n_features_in_: int

    def __init__(
        self,
        n_components: int | float | str | None = None,
        *,
        copy: bool = True,
        whiten: bool = False,
        svd_solver: str = "auto",
        tol: float = 0.0,
        iterated_power: int | str = "auto",
        n_oversamples: int = 10,
        power_iteration_normalizer: str = "auto",
        random_state: Any = None,
        batch_size: int | None = None,
        ddof: int = 1,
        dataset: str | None = None,
        memory: int | str | None = None,
        workers: int | None = None,
    ) -> None:
        self.n_components, self.copy, self.whiten = n_components, copy, whiten
        self.svd_solver, self.tol, self.iterated_power = svd_solver, tol, iterated_power
        self.n_oversamples = n_oversamples
        self.power_iteration_normalizer = power_iteration_normalizer
        self.random_state, self.batch_size = random_state, batch_size
        self.ddof, self.dataset, self.memory, self.workers = ddof, dataset, memory, workers

    @called_from_python
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the components to `X`, and forget any earlier rows.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features), or a streamed input
        y : ignored
        sample_weight : array-like of shape (n_samples,), optional
            How many times each row counts. For a file it may be the name of an array or column.

        Returns
        -------
        self
        """
        self._forget((*_SOLVED, "_batches", "n_features_in_", "feature_names_in_"))
        options, streamed = self._options(), _is_streamed(X)
        data = X if streamed else self._checked(X, reset=True, ensure_min_samples=2)
        weights = _row_weights(sample_weight, None if streamed else data.shape[0])
        if isinstance(weights, np.ndarray) and not weights.any():
            raise InputError("sample_weight is zero for every row. Give some a positive weight.")
        is_large = streamed or min(data.shape) > _LARGEST_NEVER_SEARCHED
        if self.svd_solver in ("arpack", "randomized") and is_large:
            options["moments"] = False
        with _refusing_nonfinite(data, always=weights is not None):
            model = solved(data, options | {"weights": weights})
        if streamed:
            self._take_columns(model.selection)
        self._batches = Batches(model.moments) if model.moments else None
        self.n_samples_seen_ = model.rows
        self.batch_size_ = self.batch_size or 5 * len(model.mean)
        self._take(model)
        if not streamed and model.n_components:
            keep_for_plain_rows(self._model, data)
        return self

    @called_from_python
    def partial_fit(
        self, X: Any, y: Any = None, check_input: bool = True, sample_weight: Any = None
    ) -> Self:
        """Add any number of rows, given as to `fit`, and return the estimator.

        Nothing is solved until a result is asked for. `check_input` has no effect.
        """
        given = self._options() | {"n_components": self.n_components or None}
        options, batches = parse_options(given, _OPTIONS), vars(self).get("_batches", Batches())
        if batches is None:
            raise InputError(
                "partial_fit cannot follow a fit that keeps no moments, as on more columns than "
                'rows, or with svd_solver="arpack". Give all the rows to partial_fit.'
            )
        first, workers = "_batches" not in vars(self), self._threads()
        if _is_streamed(X):
            batches = self._with_streamed(batches, X, _row_weights(sample_weight, None), first)
        else:
            rows = self._checked(X, reset=first)
            weights: Any = _row_weights(sample_weight, rows.shape[0])
            check_solvable(None, rows.shape[1], options, "X")
            batches = batches.plus(rows, weights, workers)
        self._forget(_SOLVED)
        self._batches, self.n_samples_seen_ = batches, batches.rows
        return self

    def transform(self, X: Any) -> Any:
        """Return the scores of `X`, which is as for `fit`.

        Returns
        -------
        array of shape (n_samples, n_components)
            In float32 for a float32 array, and lazy if `X` is, as from `Model.transform`. After
            `set_output` it is a frame: a lazy one for Dask and "pandas", or for a `LazyFrame` and
            "polars", and otherwise one in memory.
        """
        model, (rows, options) = self.model_, self._readable(X)
        with _refusing_nonfinite(rows, always=not model.n_components):
            scores = _in_type_of(rows, model.transform(rows, **options))
        if self._stays_lazy(X):
            return _lazy_frame(X, scores, list(self.get_feature_names_out()))
        return _collected(scores) if is_lazy(X) and self._container() != "default" else scores

    def inverse_transform(self, X: Any) -> Any:
        """Return the rows that the scores `X` stand for. They are lazy if `X` is."""
        model, is_checked = self.model_, not _is_streamed(X)
        if is_checked:
            X = check_array(X, ensure_min_features=0, input_name="X")
        if not model.n_components:  # scores without columns are no input that a model can read
            return _in_type_of(X, X @ model.components + model.mean)
        memory = None if is_checked else self.memory
        return _in_type_of(X, model.inverse_transform(X, memory=memory, workers=self.workers))

    @called_from_python
    def score_samples(self, X: Any) -> Floats:
        """Return each row's log-likelihood under probabilistic PCA."""
        model, (rows, options) = self.model_, self._readable(X)
        plain = replace(model, options={**model.options, "whiten": False})
        with _refusing_nonfinite(rows, always=True):
            scores, measures = in_memory.diagnosed(plain, rows, options)
        residuals = np.maximum(measures.spe - (scores[:, model.below_floor] ** 2).sum(axis=1), 0)
        return Gaussian(model, self.noise_variance_).log_densities(scores, residuals)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the mean of `score_samples`, weighted by `sample_weight`."""
        densities = self.score_samples(X)
        weights: Any = _row_weights(sample_weight, len(densities))
        return float(np.average(densities, weights=weights))

    def get_covariance(self) -> Floats:
        """Return the n × n covariance of probabilistic PCA."""
        return Gaussian(self.model_, self.noise_variance_).covariance()

    def get_precision(self) -> Floats:
        """Return the inverse of `get_covariance`."""
        return Gaussian(self.model_, self.noise_variance_).precision()

    def to_sklearn(self) -> Any:
        """Return a fitted `sklearn.decomposition.PCA`, for use where streampca is absent."""
        model = self.model_
        other = sklearn.decomposition.PCA(model.n_components, whiten=model.options["whiten"])
        for name in (*_SHARED_WITH_SKLEARN, "n_features_in_", "feature_names_in_"):
            if hasattr(self, name):
                value = getattr(self, name)
                setattr(other, name, value.copy() if isinstance(value, np.ndarray) else value)
        other.components_[score_spreads(model) == 0] = 0  # or whitening would amplify noise
        if container := self._own_container():
            other.set_output(transform=container)
        return other

    def __getattr__(self, name: str) -> Any:
        """Solve when a fitted attribute is asked for, if rows have come since the last solve.

        What the user has assigned meanwhile stays.
        """
        if name == "model_":
            return self._as_it_stands()
        if name not in _SOLVED or "_batches" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        assert self._batches is not None
        assigned = {key: value for key, value in vars(self).items() if key in _SOLVED}
        data, weights = self._batches.as_data(self._threads())
        try:
            self._take(solved(data, self._options() | {"weights": weights}))
        except InputError as error:
            raise NotFittedError(str(error)) from None  # which `hasattr` takes for a no
        self.__dict__.update(assigned)
        return vars(self)[name]

    def __sklearn_is_fitted__(self) -> bool:
        return "_batches" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def _as_it_stands(self) -> Model:
        """Return the model with the present attributes, as people flip signs in `components_`."""
        if "_batches" not in vars(self):
            check_is_fitted(self)
        model: Model = self._model
        own = self.components_, self.explained_variance_, self.mean_, bool(self.whiten)
        fitted = model.components, model.explained_variance, model.mean, model.options["whiten"]
        if all(map(operator.is_, own, fitted)):
            return model
        return replace(
            model,
            components=self.components_,
            explained_variance=self.explained_variance_,
            mean=self.mean_,
            options={**model.options, "whiten": bool(self.whiten)},
        )

    def _own_container(self) -> str | None:
        """Return what `set_output` has chosen, if it has been called."""
        return getattr(self, "_sklearn_output_config", {}).get("transform")

    def _container(self) -> str:
        return self._own_container() or sklearn.get_config()["transform_output"]

    def _stays_lazy(self, X: Any) -> bool:
        """Tell whether `X` is lazy, and of a library that has a lazy form of the container."""
        container = self._container()
        if container == "pandas":
            return is_on_dask(X)
        return is_instance(X, "polars", "LazyFrame") if container == "polars" else False

    def _threads(self) -> int:
        return self.workers or machine.usable_cores()

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _OPTIONS}

    def _checked(self, X: Any, **checks: Any) -> Any:
        """Validate an array as scikit-learn does, with masked values taken for NaN.

        Whether its values are finite is left to the arithmetic, which finds that on its way.
        """
        if (floats := self._as_floats(X, checks["reset"])) is not None:
            return floats
        values = X.astype(np.float64).filled(np.nan) if np.ma.is_masked(X) else X
        checks |= {"accept_sparse": "csr", "dtype": "numeric", "ensure_all_finite": False}
        return validate_data(self, values, **checks)

    def _as_floats(self, X: Any, reset: bool) -> Floats | None:
        """Return the values of a usual array or frame, in which validation could find no fault."""
        names = vars(self).get("feature_names_in_")
        if names is None:
            values = X
        elif (
            not reset
            and is_instance(X, "pandas", "DataFrame")
            and X.columns.tolist() == names.tolist()
        ):
            values = X.to_numpy()
        else:
            return None
        if not (type(values) is np.ndarray and values.ndim == 2 and values.dtype.char in "fd"):
            return None
        rows, columns = values.shape
        if rows <= reset or not columns or not (reset or columns == self.n_features_in_):
            return None
        self.n_features_in_ = columns
        return values

    def _readable(self, X: Any) -> tuple[Any, dict[str, Any]]:
        """Return `X`, checked if it is in memory, and the options to read it with."""
        if _is_streamed(X):
            return X, {
                "allow": DOUBTS,
                **{n: getattr(self, n) for n in ("dataset", "memory", "workers")},
            }
        return self._checked(X, reset=False), {"workers": self.workers}

    def _with_streamed(self, batches: Batches, X: Any, weights: Any, first: bool) -> Batches:
        """Return `batches` with the rows of a streamed input added, a tile at a time."""
        given = {"dataset": self.dataset, "weights": weights, "allow": DOUBTS}
        wanted = None if first else Wanted(self._columns(), "the first batch")
        with scratch_here() as scratch:
            rows = rows_to_fit(
                bind(find_inputs(X), Spec(parse_options(given, given), wanted=wanted)),
                scratch,
                scored=True,
            )
            tiles = rows.stack.tiles(8 * passing_tile_rows(rows.stack.columns))
            with reading_here(rows):
                for _, tile in tiles_here(rows.stack, tiles):
                    batches = batches.plus(tile.values, tile.weights, self._threads())
        if first:
            self._take_columns(rows.columns)
        return batches

    def _columns(self) -> Columns:
        names = getattr(self, "feature_names_in_", None)
        return Columns(self.n_features_in_, None if names is None else tuple(names))

    def _take_columns(self, columns: Columns) -> None:
        self.n_features_in_ = len(columns)
        if columns.names:
            self.feature_names_in_ = np.array(columns.names, object)

    def _take(self, model: Model) -> None:
        """Set the fitted attributes from a model."""
        if not model.selection.names and (columns := self._columns()).names:
            model = replace(model, selection=columns)
        assert model.column_variances is not None
        degrees = model.total_weight - model.options["ddof"]
        self._model, self.components_, self.mean_ = model, model.components, model.mean
        self.explained_variance_ = model.explained_variance
        self.explained_variance_ratio_ = model.explained_variance_ratio
        self.singular_values_ = np.sqrt(model.explained_variance * degrees)
        self.var_ = model.column_variances * degrees / model.total_weight
        self.noise_variance_ = noise_variance(model)
        self.n_components_, self.n_samples_ = model.n_components, model.rows

    def _forget(self, names: tuple[str, ...]) -> None:
        for name in names:
            self.__dict__.pop(name, None)


class IncrementalPCA(PCA):
    """`PCA` under scikit-learn's other name, which also starts its outputs' names.

    Examples
    --------
    >>> pca = streampca.IncrementalPCA(n_components=2)
    >>> for batch in np.split(np.load("data.npy"), 3):
    ...     pca = pca.partial_fit(batch)
    >>> pca.n_samples_seen_, pca.components_.shape
    (300, (2, 64))
    """


@contextmanager
def _refusing_nonfinite(rows: Any, always: bool) -> Iterator[None]:
    """Raise scikit-learn's own error if the block fails on a NaN, or `always` look for one."""
    is_held = not _is_streamed(rows)
    if always and is_held:
        assert_all_finite(rows, input_name="X", estimator_name="PCA")
    try:
        yield
    except InputError:
        if is_held:
            assert_all_finite(rows, input_name="X", estimator_name="PCA")
        raise


def _past_the_container(method: Any) -> Any:
    """Keep scikit-learn's wrapper around `method` from putting a lazy frame into an eager one."""

    @wraps(method)
    def choosing(self: PCA, X: Any, *arguments: Any, **options: Any) -> Any:
        chosen = method.__wrapped__ if self._stays_lazy(X) else method
        return chosen(self, X, *arguments, **options)

    return choosing


# scikit-learn adds its wrappers as the class is made, so a decorator would be inside them.
PCA.transform = _past_the_container(PCA.transform)  # type: ignore[method-assign]
PCA.fit_transform = _past_the_container(PCA.fit_transform)


def _lazy_frame(X: Any, scores: Any, names: list[str]) -> Any:
    """Return the lazy scores of `X` as a Dask or Polars frame with these column names."""
    if is_dask_array(scores):
        return scores.to_dask_dataframe(names, index=X.index if is_dask_frame(X) else None)
    return scores.rename(dict(zip(scores.collect_schema(), names, strict=True)))


def _collected(scores: Any) -> Any:
    """Compute lazy scores, as a NumPy array."""
    if is_dask_array(scores):
        return adapter_of(scores).computed(scores)
    if is_instance(scores, "polars", "LazyFrame"):
        return scores.collect().to_numpy()
    return np.column_stack(scores.read_all().columns)


def _in_type_of(given: Any, result: Any) -> Any:
    """Return `result` as float32 if `given` is, and as float64 otherwise."""
    if not hasattr(result, "dtype"):  # a lazy frame
        return result
    is_single = getattr(given, "dtype", None) == np.float32
    return result.astype(np.float32 if is_single else np.float64, copy=False)


def _is_streamed(data: Any) -> bool:
    """Tell whether `data` is something that `np.asarray` would load whole, or not understand."""
    if type(data) is np.ndarray:
        return False
    if isinstance(data, list | tuple):
        return bool(data) and (isinstance(data[0], str | os.PathLike) or _is_chunked(data[0]))
    if is_arrow_frame(data):
        return not (
            is_instance(data, "polars", "DataFrame") or is_instance(data, "pyarrow", "Table")
        )
    if is_on_dask(data) or is_instance(data, "anndata", "AnnData") or log_reader_of(data):
        return True
    is_map = isinstance(data, np.memmap) and data.ndim == 2
    return is_map or isinstance(data, str | os.PathLike | Iterator) or _is_chunked(data)


def _row_weights(given: Any, rows: int | None) -> Floats | str | None:
    """Return `sample_weight` as a checked weight for each row, a name, or None.

    `rows` is None for streamed data, whose weights may also be named.
    """
    if given is None or (rows is None and isinstance(given, str)):
        return given
    if np.isscalar(given):
        if rows is None or isinstance(given, str):
            raise InputError(f"sample_weight cannot be {given!r} here. Give one for each row.")
        given = np.full(rows, given)
    return checked_weights(given, rows, "sample_weight")


def _is_chunked(data: Any) -> bool:
    return hasattr(type(data), "chunks") and len(getattr(data, "shape", ())) >= 2
