"""A model that was stored is checked before it is trusted. Its parts must fit one another."""

import math
from typing import Any

import numpy as np

from streampca.core.model.data import Model
from streampca.core.prepare.steps import ColumnStep
from streampca.options.table import ALWAYS_RECORDED


def check_consistent(model: Model) -> None:
    """Raise `ValueError` with a clause on the first part that does not fit the others."""
    columns, moments = model.selection, model.moments
    (count, size), width = model.components.shape, len(columns)
    shapes: dict[str, tuple[Any, tuple[int, ...]]] = {
        name: (getattr(model, name), shape)
        for shape, names in (
            ((count,), ("explained_variance", "explained_variance_ratio", "residuals")),
            ((size,), ("mean", "mean_remainder", "scale", "data_mean", "column_variances", "used")),
            ((count, count), ("rotation", "varimax")),
            ((width,), ("gaps",)),
        )
        for name in names
    }
    shapes["selection/weights"] = columns.weights, (width,)
    shapes["spectrum"] = model.spectrum[:count], (count,)
    if moments:
        shapes["moments/gram"] = moments.gram, (width, width)
        for name in ("shift", "remainder", "gaps"):
            shapes[f"moments/{name}"] = getattr(moments, name), (width,)
    for name, (array, shape) in shapes.items():
        if array is not None and (array.shape != shape or array.dtype.kind not in "fiu"):
            raise ValueError(f"its {name} is not {shape} numbers")

    tables = (part for step in model.steps.of_kind(ColumnStep) for part in vars(step).values())
    widths = [table.shape[-1] for table in tables if isinstance(table, np.ndarray)]
    widths += [len(each) for each in (columns.names, columns.ids) if each is not None]
    if set(widths) - {width} or (columns.grid and math.prod(columns.grid.shape) != columns.total):
        raise ValueError("its parts disagree on the number of columns")
    if lacking := [name for name in ALWAYS_RECORDED if name not in model.options]:
        raise ValueError(f"its options lack {lacking[0]}")
