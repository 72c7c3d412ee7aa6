"""The short way to fit a small array, where binding and planning would cost more than the fit.

It calls the same mathematics as the covariance route does for one tile, and so gives the same bits.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from streampca.core.kernels.kernel import panels, tile_rows
from streampca.core.kernels.libraries import single_thread
from streampca.core.labels.columns import Columns
from streampca.core.model.data import Model, has_few_digits
from streampca.core.prepare.steps import NO_STEPS
from streampca.core.reductions.moments import Moments
from streampca.core.solve.covariance import scaling_of, solve
from streampca.errors import InputError
from streampca.fitting.fit import is_wide
from streampca.fitting.provenance import model_notes
from streampca.options.table import Options

_SERVED = frozenset(["n_components", "center", "whiten", "ddof", "workers", "moments"])


def fitted_directly(rows: Any, options: Options) -> Model | None:
    """Return the model of one tile of floats, or None if there is anything to say or to plan."""
    is_plain = type(rows) is np.ndarray and rows.ndim == 2 and rows.dtype.char in "fd" and rows.size
    if not (is_plain and options.given_names <= _SERVED):
        return None
    count, columns = rows.shape
    if count > tile_rows(columns) or len(panels(columns)) > 1 or is_wide(count, columns):
        return None
    try:
        with single_thread():  # once for all
            moments = Moments.of(rows)
            scaling = scaling_of(moments, options, "The array", Columns(columns), NO_STEPS)
            model = solve(moments, scaling, options)
    except InputError:  # which the long way words better
        return None
    if has_few_digits(model).any() or model_notes(model):
        return None
    return model if options.moments else replace(model, moments=None)
