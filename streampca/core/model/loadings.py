"""Loadings tie each column to each score. They follow the scores through any rotation."""

import numpy as np

from streampca.core.arrays import Array, Floats
from streampca.core.kernels.blas_threads import single_thread
from streampca.core.model.data import (
    Model,
    column_gains,
    score_mixing,
    score_spreads,
    unweighting,
)
from streampca.core.model.rounding import EPSILON
from streampca.core.prepare.steps import are_constant
from streampca.errors import InputError
from streampca.options.table import LoadingScale

_ALL = slice(None)
_CLEAR_OF_ROUNDING = 1e6  # times the rounding, past which a variance has six good digits


def loadings(model: Model, scaling: LoadingScale = "unit", chosen: slice = _ALL) -> Floats:
    """Return the n × k loadings, or those of the `chosen` scores.

    Covariances and correlations are those of each prepared column, before any column weights, with
    each score at unit variance. They are NaN where the model cannot tell them.
    """
    with single_thread():
        if scaling == "unit":
            return _unit_vectors(model, chosen)
        covariances = _covariances(model, chosen)
    if scaling == "covariance":
        return covariances * unweighting(model)[:, None]
    return np.clip(covariances / _column_spreads(model)[:, None], -1, 1)


def patterns(model: Model, chosen: slice = _ALL) -> Floats:
    """Return the unit loadings without the column weights, as a map shows them."""
    return loadings(model, "unit", chosen) * unweighting(model)[:, None]


def axis_variances(model: Model) -> Floats:
    """Return the variance that each score stands for, which a rotation shares out anew."""
    turn = model.rotation if model.varimax is None else model.varimax
    return model.explained_variance if turn is None else model.explained_variance @ turn**2


def axis_shares(model: Model) -> Floats:
    """Return `axis_variances` as shares of the total."""
    return axis_variances(model) / (model.total_variance or 1)


def covariance_units(model: Model) -> str | None:
    """Return the units of the covariances, which are the input's own if no step changes those."""
    is_kept = not model.options["standardize"] and all(step.keeps_units for step in model.steps)
    return (model.selection.attributes or {}).get("units") if is_kept else None


@np.errstate(all="ignore")
def are_varying(model: Model) -> Array:
    """Tell which columns vary by enough for their loadings to be more than rounding noise."""
    assert model.column_variances is not None
    variances, weight = model.column_variances, model.total_weight
    magnitudes = np.abs(model.mean) + model.steps.taken_off(len(model.selection))[model.used]
    constant = are_constant(variances * weight, weight, magnitudes * column_gains(model))
    return ~constant & (variances > least_square(model))


def least_square(model: Model) -> float:
    """Return the squared loading that rounding an eigenvector's entries could account for."""
    return min(model.rounding_floor, _CLEAR_OF_ROUNDING * EPSILON**2 * float(model.spectrum[0]))


def _unit_vectors(model: Model, chosen: slice) -> Floats:
    if model.varimax is not None:
        mixing = score_mixing(model, whitened=False)
        assert mixing is not None
        return model.components.T @ mixing.dual[:, chosen]
    if model.rotation is not None:
        return model.components.T @ model.rotation[:, chosen]
    return model.components[chosen].T.copy()


def _covariances(model: Model, chosen: slice) -> Floats:
    """Return the covariances of the weighted columns. A score of only rounding noise has zeros."""
    variances, spreads = (
        np.where(model.below_floor, 0, model.explained_variance),
        score_spreads(model),
    )
    gains = np.divide(1, spreads, out=np.zeros(len(spreads)), where=variances > 0)
    mixing, indices = score_mixing(model), np.arange(len(gains))
    turn = mixing.forward[:, chosen] if mixing else indices[:, None] == indices[chosen]
    to_scores = gains[:, None] * turn
    products: Floats = model.components.T @ (variances[:, None] * to_scores)
    squares = variances @ to_scores**2
    if not model.options["center"]:  # so those are second moments, which hold the means
        means = _scaled_means(model)
        score_means = model.components @ means @ to_scores
        products -= np.outer(means, score_means)
        noise = _CLEAR_OF_ROUNDING * model.rounding_floor * (to_scores**2).sum(axis=0)
        squares = np.where(squares - score_means**2 >= noise, squares - score_means**2, np.nan)
    products /= np.sqrt(np.where(squares == 0, np.inf, squares))
    return products


def _column_spreads(model: Model) -> Floats:
    """Return the standard deviation of each weighted column, or NaN if it is constant."""
    if (variances := model.column_variances) is None:
        raise InputError(
            "The model is too old to hold its columns' variances, which correlations need. Solve "
            "it again with merge."
        )
    is_known = are_varying(model)
    if not model.options["center"]:
        variances, squares = variances - _scaled_means(model) ** 2, variances
        is_known &= variances > _CLEAR_OF_ROUNDING * EPSILON * squares
    return np.sqrt(np.where(is_known, variances, np.nan))


def _scaled_means(model: Model) -> Floats:
    """Return the vector whose outer product the means add to an uncentred covariance."""
    degrees = model.total_weight - model.options["ddof"]
    return model.data_mean * column_gains(model) * np.sqrt(model.total_weight / degrees)  # type: ignore[no-any-return]
