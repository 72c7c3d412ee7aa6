"""What the estimators share: scikit-learn's checks, and the scoring of any input."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import wraps
from typing import Any, Self

import numpy as np
import sklearn.decomposition
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import assert_all_finite
from sklearn.utils.validation import check_array, validate_data

from streampca.core.arrays import Floats, is_dask_array
from streampca.core.labels.columns import Columns
from streampca.core.reductions.moments import checked_weights
from streampca.engine import machine
from streampca.errors import InputError
from streampca.estimator.solving import solved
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

_LARGEST_NEVER_SEARCHED = 1000  # rows or columns, whose moments are kept for partial_fit


class Decomposition(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Base of the estimators, each of which has a `model_` once it is fitted."""

    n_features_in_: int
    components_: Floats
    dataset: str | None
    memory: int | str | None
    workers: int | None
    client: Any = None  # which a pickle lacks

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
        with refusing_nonfinite(rows, always=not model.n_components):
            scores = _in_type_of(rows, model.transform(rows, **options))
        if self._stays_lazy(X):
            return _lazy_frame(X, scores, list(self.get_feature_names_out()))
        return _collected(scores) if is_lazy(X) and self._container() != "default" else scores

    def inverse_transform(self, X: Any) -> Any:
        """Return the rows that the scores `X` stand for. They are lazy if `X` is."""
        model, is_checked = self.model_, not is_streamed(X)
        if is_checked:
            X = check_array(X, ensure_min_features=0, input_name="X")
        if not model.n_components:  # scores without columns are no input that a model can read
            return _in_type_of(X, X @ model.components + model.mean)
        memory = None if is_checked else self.memory
        return _in_type_of(X, model.inverse_transform(X, memory=memory, workers=self.workers))

    def __sklearn_clone__(self) -> Self:
        """Clone all but the client, which cannot be copied."""
        other: Self = super(Decomposition, copy(self)).__sklearn_clone__()
        other.client = self.client
        return other

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "client": None}

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def _fitted(
        self, X: Any, sample_weight: Any, options: dict[str, Any], searches: bool
    ) -> tuple[Model, Any]:
        """Return the model of `X`, and `X` as it was checked. A large one `searches` if asked."""
        streamed = is_streamed(X)
        data = X if streamed else self._checked(X, reset=True, ensure_min_samples=2)
        weights = row_weights(sample_weight, None if streamed else data.shape[0])
        if isinstance(weights, np.ndarray) and not weights.any():
            raise InputError("sample_weight is zero for every row. Give some a positive weight.")
        is_large = streamed or min(data.shape) > _LARGEST_NEVER_SEARCHED
        if searches and is_large:
            options["moments"] = False
        with refusing_nonfinite(data, always=weights is not None):
            model = solved(data, options | {"weights": weights, "client": self.client})
        if streamed:
            self._take_columns(model.selection)
        return model, data

    def _named(self, model: Model) -> Model:
        """Give a model the names of a frame that it was fitted on as an array."""
        columns = self._columns()
        return (
            replace(model, selection=columns)
            if columns.names and not model.selection.names
            else model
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
        if is_streamed(X):
            return X, {
                "allow": DOUBTS,
                **{n: getattr(self, n) for n in ("dataset", "memory", "workers")},
            }
        return self._checked(X, reset=False), {"workers": self.workers}

    def _columns(self) -> Columns:
        names = getattr(self, "feature_names_in_", None)
        return Columns(self.n_features_in_, None if names is None else tuple(names))

    def _take_columns(self, columns: Columns) -> None:
        self.n_features_in_ = len(columns)
        if columns.names:
            self.feature_names_in_ = np.array(columns.names, object)

    def _forget(self, names: tuple[str, ...]) -> None:
        for name in names:
            self.__dict__.pop(name, None)


@contextmanager
def refusing_nonfinite(rows: Any, always: bool) -> Iterator[None]:
    """Raise scikit-learn's own error if the block fails on a NaN, or `always` look for one."""
    is_held = not is_streamed(rows)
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
    def choosing(self: Decomposition, X: Any, *arguments: Any, **options: Any) -> Any:
        chosen = method.__wrapped__ if self._stays_lazy(X) else method
        return chosen(self, X, *arguments, **options)

    return choosing


# scikit-learn adds its wrappers as the class is made, so a decorator would be inside them.
Decomposition.transform = _past_the_container(Decomposition.transform)  # type: ignore[method-assign]
Decomposition.fit_transform = _past_the_container(Decomposition.fit_transform)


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


def is_streamed(data: Any) -> bool:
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


def row_weights(given: Any, rows: int | None) -> Floats | str | None:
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
