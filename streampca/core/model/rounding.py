"""This module says how far rounding has reached into a model's variances."""

import numpy as np

from streampca.core.arrays import Floats
from streampca.core.model.data import Model

EPSILON = float(np.finfo(np.float64).eps)

# These are the values of `options["solved"]`, which a model has only if it was solved so.
GRADED, REFINED = "graded", "refined"

_MIXED_ERROR = 1e-8  # of λ₁


def variances_drawn_on(components: Floats, column_variances: Floats) -> Floats:
    """Return what each component's variance would be if the columns were uncorrelated.

    Rounding errs by a share of that, however much of it the correlations then cancel.
    """
    return np.einsum("kn,kn,n->k", components, components, column_variances)  # type: ignore[no-any-return]


def rounding_errors(model: Model) -> Floats:
    """Return the typical rounding error in each of the model's variances."""
    solved, variances = model.options.get("solved"), model.explained_variance
    if not solved:
        share = _MIXED_ERROR if model.options["precision"] == "mixed" else 2 * EPSILON
        return np.full_like(variances, share * model.spectrum[0])
    assert model.column_variances is not None
    drawn_on = variances_drawn_on(model.components, model.column_variances)
    return 2 * EPSILON * (np.sqrt(drawn_on) * np.sqrt(variances) if solved == REFINED else drawn_on)


def residual_floor(model: Model) -> float:
    """Return the rounding floor of what is left of a row once its components are taken off.

    That is a difference of large numbers, however well the small components are known.
    """
    return max(model.rounding_floor, len(model.mean) * EPSILON * float(model.spectrum[0]))
