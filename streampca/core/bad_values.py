"""This module makes the errors that name the value which stopped a computation."""

import numpy as np

from streampca.core.arrays import Array
from streampca.core.blocks import Block, is_sparse, rows_of
from streampca.errors import BadValueError

_CHOICES = "drop, drop-columns or mean"


def gap(row: int, column: int, choices: str = _CHOICES) -> BadValueError:
    """Return the error for a missing value. It offers `choices` as the values of `--missing`."""
    cause = "is missing (NaN, empty or a fill value)"
    return BadValueError(row, column, f"{cause}. Choose what to do with gaps: --missing {choices}.")


def worst_value(
    block: Block, ignored: Array | None = None, choices: str = _CHOICES
) -> BadValueError:
    """Return the error that explains a non-finite result from `block`.

    It names the first NaN or infinity, or else the value of largest magnitude. Columns for which
    the mask `ignored` is true are passed over.
    """
    values = block.data if is_sparse(block) else block
    magnitudes = np.abs(values, dtype=np.float64, casting="same_kind")
    if ignored is not None:
        magnitudes[..., ignored[block.indices] if is_sparse(block) else ignored] = 0
    magnitudes[np.isnan(magnitudes)] = np.inf
    worst = magnitudes.argmax()
    if is_sparse(block):
        row, column = int(rows_of(block, np.asarray(worst))), int(block.indices[worst])
    else:
        row, column = map(int, np.unravel_index(worst, values.shape))
    value = block[row, column]
    if np.isnan(value):
        return gap(row, column, choices)
    if np.isinf(value):
        return BadValueError(row, column, f"is {value}. Replace it, or remove the row.")
    return BadValueError(
        row,
        column,
        f"is {value:.3g}, and sums of squares of values this large overflow float64. Rescale the "
        "column, or remove the row if the value marks a gap.",
    )
