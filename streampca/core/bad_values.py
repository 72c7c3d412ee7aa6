"""This module makes the errors that name the value which stopped a computation."""

import numpy as np

from streampca.core.arrays import Array
from streampca.core.blocks import Block, is_sparse, rows_of
from streampca.errors import BadValueError

_CHOICES = "drop, drop-columns, mean or em"
_GAP = "is missing (NaN, empty or a fill value"
_VALUES_AT_ONCE = 1 << 15  # the plan has no room for a copy of a long tile


def gap(row: int, column: int, choices: str = _CHOICES) -> BadValueError:
    """Return the error for a missing value. It offers `choices` as the values of `--missing`."""
    return BadValueError(row, column, f"{_GAP}). Choose what to do with gaps: --missing {choices}.")


def with_markers(error: BadValueError, markers: str) -> BadValueError:
    """Have the error for a gap say which stored values of its input stand for one."""
    if markers:
        error.reword(lambda cause: cause.replace(f"{_GAP})", f"{_GAP}: here {markers})"))
    return error


def worst_value(
    block: Block, ignored: Array | None = None, choices: str = _CHOICES
) -> BadValueError:
    """Return the error that explains a non-finite result from `block`.

    It names the first NaN or infinity, or else the value of largest magnitude. Columns for which
    the mask `ignored` is true are passed over.
    """
    ignored = np.zeros(block.shape[1], bool) if ignored is None else ignored
    if is_sparse(block):
        worst = _magnitudes(block.data, ignored[block.indices]).argmax()
        row, column = int(rows_of(block, np.asarray(worst))), int(block.indices[worst])
    else:
        step = max(_VALUES_AT_ONCE // block.shape[1], 1)
        strips = (block[first : first + step] for first in range(0, len(block), step))
        row = int(np.hstack([_magnitudes(each, ignored).max(axis=1) for each in strips]).argmax())
        column = int(_magnitudes(block[row], ignored).argmax())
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


def _magnitudes(values: Array, ignored: Array) -> Array:
    """Return absolute values, with NaN as infinity, and zero along the last axis if `ignored`."""
    magnitudes: Array = np.abs(values, dtype=np.float64, casting="same_kind")
    magnitudes[np.isnan(magnitudes)] = np.inf
    magnitudes[..., ignored] = 0
    return magnitudes
