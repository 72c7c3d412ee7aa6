"""The search of a fitted table for a column that is no measurement, or a row that is no sample.

It goes by the model's means and variances, and by a few rows at either end.
"""

import re

import numpy as np

from streampca.bind.prepared import PreparedRows
from streampca.bind.spec import TIME
from streampca.core.arrays import Array, as_dense, is_total
from streampca.core.model.data import Model, column_gains
from streampca.engine.passes.tiling import tiles_here
from streampca.findings import Finding, finding
from streampca.io.sources.stack import HEAD_ROWS, Stack, Uncounted

_LEADING_SHARE, _TELLING_SHARE = 1 / 3, 0.01  # of the variance
_MOST_COUNTERS = 2
_FEWEST_STEPS, _FEWEST_IDS, _MOST_IDS_A_ROW = 5, 30, 3
_LEAST_STAMP, _YEARS = 1900, range(1500, 2200)
_EVEN_SPREAD = 0.985  # the correlation of ids with their ranks. A sorted bell curve has 0.977.
# These are too common for a doubt by name alone.
_CODE = re.compile(
    r"((?<!ac|pa|lu|ip|qu|ol|ov|um)id|nr|num|[\W_](no|number)|code|key|zip|fips)$", re.IGNORECASE
)
_CODE_WORD = re.compile(r"\b(sku|hash|isbn|ean|upc|gtin|imei|ssn|serial|(tele)?phone)$")
_STAMP_WORD = re.compile(r"\b(at|ts|epoch|unix|created|updated|modified)\b|time|stamp|date\b")
_EPOCH_SECONDS = 6e8, 2.3e9  # from 1989 to 2042
_HASH_BITS = 31, 32, 63, 64
_YEAR = re.compile(r"year|yr", re.IGNORECASE)


def id_notes(rows: PreparedRows, model: Model) -> list[Finding]:
    """Doubt columns that look like dates or ids.

    A time is looked at in any case, and one that numbers the rows if it tells at all. Others must
    lead the variance, as it is or as it was before `--standardize`.
    """
    variances = model.column_variances
    if variances is None or rows.options.columns or len(variances) < 2 or not variances.any():
        return []
    shares = variances / variances.sum()
    unscaled = variances * model.scale**2
    larger = np.maximum(shares, unscaled / unscaled.sum())
    names = np.array(model.column_names or [""] * len(shares), object)
    are_times = np.array([name.lower() == TIME for name in names])
    if not (screened := (larger > _TELLING_SHARE) | are_times).any():
        return []
    positions, shares, names = model.used[screened], shares[screened], names[screened]
    head = _first_rows(rows, positions)
    steps = np.diff(head, axis=0)
    counts = (len(head) >= _FEWEST_IDS) & (np.abs(steps) == 1).all(0) & (steps == steps[:1]).all(0)
    notes = []
    counts &= counts.sum() <= _MOST_COUNTERS
    for at in np.flatnonzero((larger[screened] > _LEADING_SHARE) | counts | are_times[screened]):
        column, values = rows.columns.label(int(positions[at])), head[:, at]
        if how := _likeness_to_ids(values[~np.isnan(values)], names[at], model.rows):
            details = {"column": column, "how": how, "share": shares[at]}
            notes.append(finding("id-column.values", input=rows.own.name, **details))
    return notes


def _likeness_to_ids(values: Array, name: str, rows: int) -> str | None:
    """Say how a column's first values are like dates or ids. Data that is merely sorted is not."""
    steps, distinct = np.diff(values), len(np.unique(values))
    if name.lower() == TIME and steps.size and _is_clock(values):
        return "runs like a clock"
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", name).lower()
    if distinct > _FEWEST_STEPS and _are_stamps(values, bool(_STAMP_WORD.search(words))):
        return "holds numbers like times counted from 1970"
    if not values.size or (values % 1).any():
        return None
    if np.count_nonzero(steps) >= _FEWEST_STEPS:
        if ((steps >= 0).all() or (steps <= 0).all()) and _is_numbering(values):
            return f"only counts {'down' if (steps < 0).any() else 'up'}"
        if np.mean(steps == 1) >= 0.8:
            return "counts up and starts again"
    if _FEWEST_IDS <= len(values) == distinct and np.ptp(values) <= _MOST_IDS_A_ROW * rows:
        return "holds whole numbers that never repeat"
    if _YEAR.search(name) and _YEARS.start <= values.min() <= values.max() < _YEARS.stop:
        return "holds years"
    if distinct >= _FEWEST_IDS and _are_hashes(values):
        return "holds whole numbers that are spread like hashes"
    if distinct >= _FEWEST_IDS and _are_dates(values):
        return "holds dates such as 20011231"
    is_named = _CODE.search(name) or _CODE_WORD.search(words)
    is_code = is_named and values.min() >= 0 and values.max() > 1
    return "holds whole numbers under a name like a code's" if is_code else None


def _are_stamps(values: Array, is_named: bool) -> bool:
    """Tell whether numbers, in any order, are recent times in seconds or thousandths of those.

    Amounts of that size vary by more than a tenth, so a wider span needs a name like a time's.
    """
    (earliest, latest), low, high = _EPOCH_SECONDS, values.min(), values.max()
    are_recent = any(earliest < low / unit and high / unit < latest for unit in (1, 1e3, 1e6, 1e9))
    are_close = len(values) >= _FEWEST_IDS and high < 1.1 * low and not (values % 1).any()
    return are_recent and bool(is_named or are_close)


def _are_hashes(values: Array) -> bool:
    """Tell whether whole numbers fill the range of an integer type evenly."""
    sizes = np.sort(np.abs(values))
    even = np.linspace(0, 1, len(sizes))
    return any(
        1 - 8 / len(sizes) < sizes[-1] / 2.0**bits <= 1
        and np.abs(sizes / 2.0**bits - even).max() < 2 / len(sizes) ** 0.5
        for bits in _HASH_BITS
    )


def _are_dates(values: Array) -> bool:
    years, months, days = values // 10_000, values // 100 % 100, values % 100
    are_valid = np.isin(years, _YEARS) & np.isin(months, range(1, 13)) & np.isin(days, range(1, 32))
    return bool(are_valid.all())


def _is_clock(values: Array) -> bool:
    """Tell whether times are stamps, go one way, or recur for each subject, as no duration does."""
    steps = np.diff(values)
    go_one_way = max(np.mean(steps >= 0), np.mean(steps <= 0)) >= 0.75
    recur = any(
        np.mean(values[lag:] == values[:-lag]) >= 0.75 for lag in (2, 3) if steps[lag:].size
    )
    return bool(go_one_way or recur or values.min() > max(_LEAST_STAMP, np.ptp(values)))


def _is_numbering(values: Array) -> bool:
    """Tell whether whole numbers that only go one way are counters, stamps or the ids of groups."""
    sizes = np.abs(np.diff(values))
    if values.min() > max(_LEAST_STAMP, np.ptp(values)) or np.mean(sizes == 0) >= 0.5:
        return True
    if not sizes.all():
        return bool(values[0] in (0, 1) and sizes.max() == 1)
    is_even = abs(np.corrcoef(values, np.arange(len(values)))[0, 1]) > _EVEN_SPREAD
    return bool(
        np.mean(sizes == np.median(sizes)) > 0.5 or (len(values) >= _FEWEST_IDS and is_even)
    )


def totals_notes(rows: PreparedRows, model: Model) -> list[Finding]:
    """Doubt a last row that is the sum of the others, and so half of the sum of all."""
    own = rows.own
    if rows.inputs.first.is_text or rows.row_info:  # a parser of text sees to it itself
        return []
    if not isinstance(own, Stack) or model.rows < _FEWEST_STEPS or model.rows != own.rows:
        return []
    if not _may_hold_totals(model):  # which saves decoding the last pages again
        return []
    end = own.between(own.rows - 1, own.rows)
    (last,) = (tile.values[0, model.used].copy() for _, tile in tiles_here(end, end.tiles(1)))
    holds_totals = is_total(last.astype(np.float64), model.data_mean * model.rows)
    return [finding("samples.totals", input=own.name)] if holds_totals else []


@np.errstate(all="ignore")
def _may_hold_totals(model: Model) -> bool:
    """Tell whether most columns vary enough for one row to hold half of their sum."""
    if model.column_variances is None:
        return True
    squares = model.column_variances / column_gains(model) ** 2 * model.rows
    distances = model.data_mean * (model.rows / 2 - 1)  # of such a row from the mean
    too_even = squares < (distances / 2) ** 2  # with room for totals that were rounded
    return bool(2 * too_even.sum() < len(squares))


def _first_rows(rows: PreparedRows, positions: Array) -> Array:
    if isinstance(rows.own, Uncounted):
        return rows.own.head[:, positions].astype(np.float64)
    head = rows.parts()[0]
    head = head.between(0, min(head.rows, HEAD_ROWS))
    tiles = (as_dense(t.values[:, positions]) for _, t in tiles_here(head, head.tiles(HEAD_ROWS)))
    return np.concatenate([np.empty((0, len(positions))), *tiles])
