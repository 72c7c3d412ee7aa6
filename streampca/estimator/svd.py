"""`TruncatedSVD`: scikit-learn's interface to a model that does not centre."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from streampca.estimator.base import Decomposition
from streampca.model import Model
from streampca.options.parsing import called_from_python


class TruncatedSVD(Decomposition):
    """Exact truncated SVD, in place of scikit-learn's or dask-ml's `TruncatedSVD`.

    `X` may be anything that `PCA` takes. It is not centred, and fitted attributes are float64.

    Parameters
    ----------
    n_components : int
    dataset, memory, workers, client
        As for `PCA`.
    algorithm, n_iter, n_oversamples, power_iteration_normalizer, random_state, tol, compute
        Accepted, and without effect: the method is exact. A few components of a large matrix are
        found by iteration, if that is cheaper.

    Attributes
    ----------
    model_ : streampca.Model
        For saving and serving. The other attributes are scikit-learn's.

    Examples
    --------
    >>> streampca.TruncatedSVD(8).fit("day-*.h5").transform("new.h5").shape
    (300, 8)
    """

    def __init__(
        self,
        n_components: int = 2,
        *,
        algorithm: str = "randomized",
        n_iter: int = 5,
        n_oversamples: int = 10,
        power_iteration_normalizer: str = "auto",
        random_state: Any = None,
        tol: float = 0.0,
        compute: bool = True,
        dataset: str | None = None,
        memory: int | str | None = None,
        workers: int | None = None,
        client: Any = None,
    ) -> None:
        self.n_components, self.algorithm, self.n_iter = n_components, algorithm, n_iter
        self.n_oversamples, self.random_state, self.tol = n_oversamples, random_state, tol
        self.power_iteration_normalizer, self.compute = power_iteration_normalizer, compute
        self.dataset, self.memory, self.workers, self.client = dataset, memory, workers, client

    @called_from_python
    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the leading right singular vectors of `X`, and return the estimator."""
        self._forget(("_model", "n_features_in_", "feature_names_in_"))
        options = {
            name: getattr(self, name) for name in ("n_components", "dataset", "memory", "workers")
        }
        model, _ = self._fitted(X, None, options | {"center": False, "ddof": 0}, searches=True)
        self._model, self.components_ = self._named(replace(model, moments=None)), model.components
        self.singular_values_ = np.sqrt(model.explained_variance * model.rows)
        # The model's variances are about zero, and scikit-learn's about the mean.
        self.explained_variance_, total = _variances_about_the_mean(model)
        self.explained_variance_ratio_ = self.explained_variance_ / (total or np.inf)
        return self

    @property
    def model_(self) -> Model:
        """The model, with any signs that have been changed in `components_`."""
        check_is_fitted(self)
        model = self._model
        return (
            model
            if self.components_ is model.components
            else replace(model, components=self.components_)
        )


def _variances_about_the_mean(model: Model) -> tuple[Any, float]:
    """Return the variance of each score, and that of all the columns."""
    vectors, mean = model.components, model.data_mean
    if moments := model.moments:  # which are centred, so that nothing cancels
        diagonal = moments.gram.diagonal()
        squares = 2 * np.einsum("kn,kn->k", vectors @ moments.gram, vectors) - vectors**2 @ diagonal
        return np.maximum(squares, 0) / model.rows, float(diagonal.sum()) / model.rows
    variances = model.explained_variance - (vectors @ mean) ** 2
    return np.maximum(variances, 0), max(model.total_variance - float(mean @ mean), 0)
