"""Naming the value that stopped a computation."""

import numpy as np

from streampca.core.arrays import Array
from streampca.errors import BadValueError


def gap(row: int, column: int) -> BadValueError:
    return BadValueError(
        row, column, "is missing (NaN or a fill value). Fill it in, or remove the row or column."
    )


def worst_value(values: Array, ignored_columns: Array) -> BadValueError:
    """Explain a non-finite result from `values`: its first NaN or infinity, or its largest."""
    magnitudes = np.abs(values, dtype=np.float64, casting="same_kind")
    magnitudes[:, ignored_columns] = 0
    magnitudes[np.isnan(magnitudes)] = np.inf
    row, column = (int(index) for index in np.unravel_index(magnitudes.argmax(), values.shape))
    value = values[row, column]
    if np.isnan(value):
        return gap(row, column)
    if np.isinf(value):
        return BadValueError(row, column, f"is {value}. Replace it, or remove the row.")
    return BadValueError(
        row,
        column,
        f"is {value:.3g}, and sums of squares of values this large overflow float64. Rescale the "
        "column, or remove the row if the value marks a gap.",
    )
