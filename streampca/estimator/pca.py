"""`PCA` and `IncrementalPCA`: scikit-learn's interface to a `Model`."""

import operator
from dataclasses import replace
from typing import Any, Self

import numpy as np
import sklearn.decomposition
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from streampca.bind.inputs import bind
from streampca.bind.opening import find_inputs
from streampca.bind.prepared import rows_to_fit
from streampca.bind.spec import Spec, Wanted
from streampca.core.arrays import Floats
from streampca.core.kernels.kernel import passing_tile_rows
from streampca.core.model.data import score_spreads
from streampca.core.solve.scaling import check_solvable
from streampca.engine.passes.tiling import tiles_here
from streampca.errors import InputError
from streampca.estimator.base import Decomposition, is_streamed, refusing_nonfinite, row_weights
from streampca.estimator.batches import Batches
from streampca.estimator.solving import Gaussian, noise_variance, solved
from streampca.findings import DOUBTS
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
_SOLVED = (*_SHARED_WITH_SKLEARN, "var_", "_model")


class PCA(Decomposition):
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
    client : distributed.Client, optional
        The cluster that `fit` runs on. A clone shares it, and a pickle leaves it out.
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
        client: Any = None,
    ) -> None:
        self.n_components, self.copy, self.whiten = n_components, copy, whiten
        self.svd_solver, self.tol, self.iterated_power = svd_solver, tol, iterated_power
        self.n_oversamples = n_oversamples
        self.power_iteration_normalizer = power_iteration_normalizer
        self.random_state, self.batch_size = random_state, batch_size
        self.ddof, self.dataset, self.memory, self.workers = ddof, dataset, memory, workers
        self.client = client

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
        searches = self.svd_solver in ("arpack", "randomized")
        model, data = self._fitted(X, sample_weight, self._options(), searches)
        self._batches = Batches(model.moments) if model.moments else None
        self.n_samples_seen_ = model.rows
        self.batch_size_ = self.batch_size or 5 * len(model.mean)
        self._take(model)
        if not is_streamed(data) and model.n_components:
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
        if is_streamed(X):
            batches = self._with_streamed(batches, X, row_weights(sample_weight, None), first)
        else:
            rows = self._checked(X, reset=first)
            weights: Any = row_weights(sample_weight, rows.shape[0])
            check_solvable(None, rows.shape[1], options, "X")
            batches = batches.plus(rows, weights, workers)
        self._forget(_SOLVED)
        self._batches, self.n_samples_seen_ = batches, batches.rows
        return self

    @called_from_python
    def score_samples(self, X: Any) -> Floats:
        """Return each row's log-likelihood under probabilistic PCA."""
        model, (rows, options) = self.model_, self._readable(X)
        plain = replace(model, options={**model.options, "whiten": False})
        with refusing_nonfinite(rows, always=True):
            scores, measures = in_memory.diagnosed(plain, rows, options)
        residuals = np.maximum(measures.spe - (scores[:, model.below_floor] ** 2).sum(axis=1), 0)
        return Gaussian(model, self.noise_variance_).log_densities(scores, residuals)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the mean of `score_samples`, weighted by `sample_weight`."""
        densities = self.score_samples(X)
        weights: Any = row_weights(sample_weight, len(densities))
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

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _OPTIONS}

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

    def _take(self, model: Model) -> None:
        """Set the fitted attributes from a model."""
        model = self._named(model)
        assert model.column_variances is not None
        degrees = model.total_weight - model.options["ddof"]
        self._model, self.components_, self.mean_ = model, model.components, model.mean
        self.explained_variance_ = model.explained_variance
        self.explained_variance_ratio_ = model.explained_variance_ratio
        self.singular_values_ = np.sqrt(model.explained_variance * degrees)
        self.var_ = model.column_variances * degrees / model.total_weight
        self.noise_variance_ = noise_variance(model)
        self.n_components_, self.n_samples_ = model.n_components, model.rows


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
