"""This module keeps a column whose squares underflow from passing for a constant one."""

import numpy as np

from streampca.core.arrays import Array, Floats

# A sum of squares below this may have lost digits to underflow.
UNDERFLOW_LIMIT = 1e-280
# Such a sum is raised to this if its column varies. No other sum notices it, but it is not zero.
UNDERFLOW_SENTINEL = 1e-300


def flag_underflow(
    gram: Floats, rows: Array, shift: Floats | None = None, columns: Array | None = None
) -> None:
    """Flag the columns whose squares are tiny although `rows` differ from `shift`, or from zero.

    `rows` holds the values of all the columns, or just of `columns`.
    """
    squares = gram.diagonal() if columns is None else gram.diagonal()[columns]
    tiny = np.flatnonzero(squares < UNDERFLOW_LIMIT)
    if tiny.size:
        span = slice(tiny[0], tiny[-1] + 1)  # a view, where picking the columns would copy them
        centre = 0.0 if shift is None else shift[span]
        differs = np.not_equal(rows[:, span], centre, signature="dd->?")  # as they were summed
        varying = np.intersect1d(tiny, span.start + np.flatnonzero(differs.any(axis=0)))
        flag_varying(gram, varying if columns is None else columns[varying])


def flag_varying(gram: Floats, columns: Array) -> None:
    """Raise these columns' entries on the diagonal of `gram` to at least `UNDERFLOW_SENTINEL`."""
    gram[columns, columns] = np.maximum(gram[columns, columns], UNDERFLOW_SENTINEL)
