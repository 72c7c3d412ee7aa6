"""A table's column of dates or row numbers looks like data, and can make most of the variance."""

import numpy as np

from streampca.bind.prepared import PreparedRows
from streampca.core.arrays import Array
from streampca.core.model.data import Model
from streampca.engine.passes.tiling import tiles_here
from streampca.io.sources.stack import HEAD_ROWS, Uncounted


def counter_notes(rows: PreparedRows, model: Model) -> list[str]:
    """Return a warning if over half of the variance is in whole numbers that only go one way."""
    variances = model.column_variances
    if variances is None or rows.steps or not rows.inputs.matched[0][0].is_table:
        return []
    largest = int(variances.argmax())
    if len(variances) < 2 or not 2 * variances[largest] > model.total_variance:
        return []
    values = _first_values(rows, position := int(model.used[largest]))
    steps = np.diff(values[~np.isnan(values)])
    way = "down" if (steps < 0).any() else "up"
    if (way == "down" and (steps > 0).any()) or (steps % 1).any() or np.count_nonzero(steps) < 5:
        return []
    return [
        f"{rows.own.name}: column {rows.columns.label(position)} only counts {way}, and makes "
        f"{variances[largest] / model.total_variance:.0%} of the variance. If it is a date or an "
        "id, give it to --id-column."
    ]


def _first_values(rows: PreparedRows, position: int) -> Array:
    if isinstance(rows.own, Uncounted):
        return rows.own.head[:, position]
    head = rows.parts()[0]
    head = head.between(0, min(head.rows, HEAD_ROWS))
    tiles = (tile.values for _, tile in tiles_here(head, head.tiles(HEAD_ROWS)))
    return np.concatenate([[], *(each[:, position].copy() for each in tiles)])
