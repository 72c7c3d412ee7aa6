"""A model's whole transform as plain arrays and flags, for a program that has no streampca."""

from typing import Any

import numpy as np

from streampca.core.arrays import Array
from streampca.core.labels.columns import Columns
from streampca.core.model.data import Model, input_record, projection
from streampca.core.prepare.column_steps import Clip, FillAbsent, Pearson, Poisson
from streampca.core.prepare.row_steps import (
    Log1p,
    NormalizeL2,
    NormalizeTotal,
    StandardNormalVariate,
)
from streampca.errors import InputError

_FLAGS = {"log1p": Log1p, "snv": StandardNormalVariate, "normalize_l2": NormalizeL2}
_SERVED = *_FLAGS.values(), NormalizeTotal, Poisson, Pearson, Clip, FillAbsent
_FARTHEST_IN_FLOAT32 = 1e3  # standard deviations from zero, where four digits are left


def serving_arrays(model: Model) -> dict[str, Any]:
    """Return the arrays that `docs/serving.md` lists, in the order in which they are applied."""
    if others := [step.spelt() for step in model.steps if not isinstance(step, _SERVED)]:
        raise InputError(
            f"The model was fitted with {' and '.join(others)}, which no function of a row's "
            "values alone can do. Serve it with its transform(), or export its loadings as .csv."
        )
    (given, columns), used = _inputs_of(model), model.used
    affine, total = projection(model, "error"), model.steps.get(NormalizeTotal)
    arrays: dict[str, Any] = {
        "model_id": model.id,
        "input_columns": len(given),
        "input_index": given.places,
        **({"input_names": np.array(given.names)} if given.names else {}),
        **({"input_alleles": np.array(given.alleles)} if given.alleles else {}),
        "normalize_total": total.total if total else 0.0,
        **{name: bool(model.steps.get(kind)) for name, kind in _FLAGS.items()},
        "columns": columns[used],
    }
    if poisson := model.steps.get(Poisson):
        arrays["poisson_totals"] = poisson.totals
    if pearson := model.steps.get(Pearson):
        arrays |= {"pearson_shares": pearson.shares, "pearson_limit": pearson.limit}
    if (poisson or pearson) and len(used) < len(columns):  # a row's total has the others too
        arrays |= {"columns": columns, "kept": used}
    if clip := model.steps.get(Clip):
        arrays |= {"clip_low": clip.low[used], "clip_high": clip.high[used]}
    if model.options.get("missing") == "mean":
        arrays["fill"] = model.data_mean
    return arrays | {
        "mean": model.mean,
        "matrix": affine.matrix[used],
        "bias": affine.bias,
        "normalize_scores": bool(model.options.get("normalize_scores")),
    }


def suits_float32(model: Model) -> bool:
    """Tell whether rows in float32 keep enough digits of how they differ from the mean."""
    spreads = model.scale * np.sqrt(model.total_variance / len(model.mean))
    return bool((np.abs(model.mean) <= _FARTHEST_IN_FLOAT32 * spreads).all())


def _inputs_of(model: Model) -> tuple[Columns, Array]:
    """Return the columns that a row is given with, and the places among them of those selected."""
    own, spanned = model.selection, input_record(model).normalized_columns
    if spanned in (None, len(own)) and (own.names or spanned):
        return own, np.arange(len(own))
    if own.spanned:
        return own.spanned, own.spanned.places.searchsorted(own.places)
    if spanned in (None, own.total):
        return Columns(own.total), own.places
    raise InputError(
        f"The model normalises each row over {spanned:,} of its input's {own.total:,} columns, and "
        "does not know which. Fit it on an input of just those, or serve it with its transform()."
    )
