"""Control limits for T² and SPE, the rows that exceed them, and each column's contribution.

A row can be odd along the components (Hotelling's T²) or away from them (the squared prediction
error, or SPE). Limits come from theory, or in a calibrated model from healthy rows.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import numpy as np
import scipy  # whose `special` loads only when it is used
from numpy.typing import NDArray

from streampca import wording
from streampca.core.arrays import Array, Block, Floats, Tile, TileSize, as_dense, carve
from streampca.core.kernels.kernel import PanelMap, tiles
from streampca.core.model.affine import (
    MEASURES,
    AffineMap,
    Monitor,
    map_working_bytes,
    monitor_working_bytes,
)
from streampca.core.model.data import (
    Model,
    column_gains,
    knows_spectrum,
    predates_doubts,
    residual_floor,
    sample_size,
    score_mixing,
    score_spreads,
    widened,
)
from streampca.core.reductions.reduction import Footprint, Reduction
from streampca.core.reductions.survey import HISTOGRAM_BYTES, Histogram
from streampca.findings import Finding, finding
from streampca.stored import StoredAs

_ROWS_A_COMPONENT, _ROWS_A_COLUMN = 20, 100  # for limits that take the model for the truth
_PASSING = 0.8  # the share of the healthy rows that should pass a limit, and must
_FAR_OUT = 1.5  # times the total variance

CALIBRATION = "calibration"  # its key in a model's options
_CONFIDENCES = (0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 0.925, 0.95, 0.96, 0.97, 0.975, 0.98, 0.985)
_CONFIDENCES_HIGH = (0.99, 0.9925, 0.995, 0.9973, 0.998, 0.999, 0.9995, 0.9999, 0.99999, 0.999999)

# `excess` is the larger of the two measures, each over its limit.
OUTLIER = np.dtype([("row", "i8"), ("t2", "f8"), ("spe", "f8"), ("excess", "f8")])

_RUN = np.dtype([("first", "i8"), ("last", "i8"), ("count", "i8")])  # of neighbouring outliers
_MOST_RUNS = 1 << 14
_WORST_ROWS = 5
_VALUES_BLAMED_AT_ONCE = 1 << 17


@dataclass(frozen=True, eq=False)
class Diagnostics:
    """Each row's T² and SPE with their control limits, from `Model.diagnostics`.

    A row that is masked or dropped has NaN.
    """

    t2: Floats
    spe: Floats
    t2_limit: float
    spe_limit: float
    confidence: float

    @property
    def outliers(self) -> NDArray[np.bool_]:
        """Whether each row is past either limit."""
        return (self.t2 > self.t2_limit) | (self.spe > self.spe_limit)


@dataclass(frozen=True, eq=False)
class Contributions:
    """The columns' parts in each row's T² and SPE, from `Model.contributions`.

    They are never negative, and add up to the row's measure.
    """

    t2: Floats
    spe: Floats


def monitor_of(model: Model, confidence: float) -> Monitor:
    """Return the model's monitor, with control limits at `confidence`."""
    width, counts = len(model.selection), ~model.below_floor
    to_length, mixing = score_spreads(model) ** 2 * counts, score_mixing(model)
    return Monitor(
        remainder=widened(model.mean_remainder, model.used, width),
        gains=widened(column_gains(model), model.used, width),
        to_length=to_length,
        to_t2=to_length / np.where(counts, model.explained_variance, 1),
        limits=_limits(model, confidence),
        confidence=confidence,
        unmixing=mixing.dual.T if mixing else None,
    )


def limit_notes(model: Model, confidence: float) -> list[Finding]:
    """Return a finding for each reason to distrust the model's control limits."""

    def doubt(key: str, **details: Any) -> Finding:
        found = finding(key, **details)
        return found.as_warning() if predates_doubts(model) else found

    if healthy := model.options.get(CALIBRATION, {}).get("rows"):
        note = doubt("limits.calibrated", rows=healthy, percent=100 * confidence)
        return [note] if healthy * (1 - confidence) < 2 else []
    rows, rank, width = sample_size(model), int((~model.below_floor).sum()), len(model.mean)
    notes = []
    if not knows_spectrum(model) and model.squared_variances is None:
        notes.append(finding("loose-limit"))
    components, columns = wording.count(rank, "component"), wording.count(width, "column")
    if rows < width or _flags_many_new_rows(model, confidence):
        notes.append(doubt("limits.fitted", rows=rows, components=components, columns=columns))
    elif rows < _ROWS_A_COMPONENT * rank:
        notes.append(finding("rough-limits", rows=rows, components=components, columns=columns))
    return notes


def _flags_many_new_rows(model: Model, confidence: float) -> bool:
    """Tell whether the limit of SPE would flag about a fifth of healthy new rows, or more.

    Sampling tilts each component towards each direction that is left. To second order, that takes
    λμ / (m(λ − μ)) from the fitted rows' SPE, and adds as much to that of new ones. A gap counts as
    no less than its sampling error.
    """
    rows, width, spectrum = sample_size(model), len(model.mean), model.spectrum
    rank = int((~model.below_floor).sum())
    if rows > _ROWS_A_COLUMN * width or not (total := _powers_left(model)[0]):
        return False
    kept, left = np.split(spectrum / spectrum[0], [rank])
    unknown = max(width - len(spectrum), 0)  # which are taken to be equal
    counts = np.append(np.ones(len(left)), unknown)
    left = np.append(left, max(total - left.sum(), 0) / max(unknown, 1))
    growth = 1.0
    for each in kept:
        gaps = np.maximum(each - left, (each + left) / math.sqrt(2 * rows))
        excess = 2 * counts @ (each * left / gaps) / rows
        growth += min(excess, each - total / counts.sum()) / total  # as if it were only noise
    return bool(growth * _spe_limit(model, _PASSING * confidence) > _spe_limit(model, confidence))


def contributions_of(model: Model, centred: Floats) -> Contributions:
    """Share each row's T² and SPE among the model's columns, which `centred` holds.

    This is the complete decomposition of Alcala and Qin (2009).
    """
    counts = ~model.below_floor
    components, spreads = model.components[counts], np.sqrt(model.explained_variance[counts])
    scaled = centred * column_gains(model)
    scores = scaled @ components.T
    return Contributions((scores / spreads @ components) ** 2, (scaled - scores @ components) ** 2)


def _limits(model: Model, confidence: float) -> dict[str, float]:
    if stored := model.options.get(CALIBRATION):
        limits = limits_in(stored, confidence)
        return limits | {"spe": max(limits["spe"], _least_spe_limit(model))}
    return {"t2": _t2_limit(model, confidence), "spe": _spe_limit(model, confidence)}


def _least_spe_limit(model: Model) -> float:
    return residual_floor(model) * len(model.mean)  # which rounding alone may reach


def _t2_limit(model: Model, confidence: float) -> float:
    """Return the limit of T² for a new row from the normal distribution of the model's rows."""
    rank, rows = int((~model.below_floor).sum()), sample_size(model)
    if not 0 < rank < rows:
        return math.inf
    factor = rank * (rows + 1) * (rows - model.options["ddof"]) / (rows * (rows - rank))
    return float(factor * scipy.special.fdtri(rank, rows - rank, confidence))


def _spe_limit(model: Model, confidence: float) -> float:
    """Return the limit of SPE by Jackson and Mudholkar (1979), from the variances not kept."""
    least = _least_spe_limit(model)
    first, second, third = _powers_left(model)
    if not first:
        return least
    h = 1 - 2 * first * third / (3 * second**2)
    if h > 0:
        quantile = scipy.special.ndtri(confidence)
        step = quantile * np.sqrt(2 * second) / first + second * (h - 1) / first**2
        limit = first * np.exp(np.log1p(h * step) / h)
    else:  # where their formula fails, the χ² that has the same three moments
        degrees = second**3 / third**2
        limit = first + third / second * (scipy.special.chdtri(degrees, 1 - confidence) - degrees)
    return max(float(limit * model.spectrum[0]), least)


def _powers_left(model: Model) -> Floats:
    """Sum the first three powers of the variances not kept, in units of the largest of all.

    Where they are not all known, a sum that cannot be found is taken at its upper bound.
    """
    unit = model.spectrum[0] or 1
    spectrum, floor = model.spectrum / unit, model.rounding_floor / unit
    left = spectrum[model.n_components :]
    sums: Floats = (left[left > floor, None] ** [1, 2, 3]).sum(axis=0)
    unknown = model.total_variance / unit - spectrum.sum()
    if not knows_spectrum(model) and unknown > floor * len(model.mean):
        largest = min(max(spectrum[-1], floor), unknown)
        squares = largest * unknown
        if model.squared_variances is not None:
            squares = min(model.squared_variances - spectrum @ spectrum + floor, squares)
        sums += unknown, squares, largest * squares
    return sums


@dataclass(frozen=True, eq=False)
class Distributions:
    """Histograms of T² and SPE over some rows."""

    t2: Annotated[Histogram, StoredAs("t2")]
    spe: Annotated[Histogram, StoredAs("spe")]

    @classmethod
    def of(cls, t2: Floats, spe: Floats) -> "Distributions":
        in_order = (np.sort(np.abs(each).view(np.int64)) for each in (t2, spe))  # to merge fast
        return cls(*(Histogram(bins, np.ones(len(bins))) for bins in in_order))

    @property
    def rows(self) -> int:
        return int(self.t2.weights.sum())

    def plus(self, other: "Distributions") -> "Distributions":
        return Distributions(self.t2.plus(other.t2), self.spe.plus(other.spe))


NO_ROWS = Distributions.of(np.empty(0), np.empty(0))


def calibrated(model: Model, healthy: Distributions, confidence: float) -> Model:
    """Return the model with the quantiles of `healthy`: at `confidence`, and at the usual ones."""
    levels = sorted({*_CONFIDENCES, *_CONFIDENCES_HIGH, confidence})
    limits = {name: getattr(healthy, name).quantiles(levels).tolist() for name in MEASURES}
    stored = {"rows": healthy.rows, "confidences": levels, **limits}
    return replace(model, options={**model.options, CALIBRATION: stored})


def limits_in(stored: Mapping[str, Any], confidence: float) -> dict[str, float]:
    """Return the stored limits at a confidence, or between those of its two neighbours."""
    rarity, rarities = -np.log1p(-confidence), -np.log1p(-np.array(stored["confidences"]))
    return {name: float(np.interp(rarity, rarities, stored[name])) for name in MEASURES}


@dataclass(frozen=True, eq=False)
class OutlierTotals:
    """Counts and sums of squares of the rows that were checked against the limits."""

    rows: int = 0
    outliers: int = 0  # past either limit
    past_t2: int = 0
    past_spe: int = 0
    squares: float = 0.0  # about the model's mean
    unexplained: float = 0.0  # the sum of the rows' SPE
    blame: Floats | float = 0.0  # each column's contributions to the outliers
    worst: Array = field(default_factory=lambda: np.empty(0, OUTLIER))
    flagged: Array = field(default_factory=lambda: np.empty(0, _RUN))  # where they lie, in order
    distributions: Distributions = NO_ROWS


def fault_notes(model: Model, found: OutlierTotals, confidence: float) -> list[Finding]:
    """Doubt rows to calibrate on, if under a fifth as many pass the model's limits as should.

    The limits of a model of few rows flag healthy ones too, which is why it is calibrated. Its
    total variance is no worse for that, so there the rows must also lie further out.
    """
    if found.rows - found.outliers >= found.rows * confidence**2 / 5:
        return []
    is_rough = any(each.key == "limits.fitted" for each in limit_notes(model, confidence))
    if is_rough and found.squares / found.rows < _FAR_OUT * model.total_variance:
        return []
    return [finding("limits.faulty", share=found.outliers / found.rows)]


@dataclass(frozen=True, eq=False)
class Attribution:
    """Reconstruction-based contributions to T² and SPE, each over its limit.

    A column's contribution is how far the sum of the two would fall if just its value were mended.
    So a fault in one column is blamed on that one most (Alcala and Qin, 2009).
    """

    vectors: Floats  # the components, over the selected columns
    along: Floats  # the weight of a squared step along each, less `across`
    across: float  # that of one away from them all

    @classmethod
    def of(cls, model: Model, monitor: Monitor) -> "Attribution":
        counts = ~model.below_floor
        vectors = widened(model.components[counts].T, model.used, len(model.selection))
        t2, spe = (1 / limit if limit else 1.0 for limit in monitor.limits.values())
        spe = spe if counts.sum() < len(model.used) else 0.0
        return cls(vectors, t2 / model.explained_variance[counts] - spe, spe)

    def summed(self, scaled: Floats) -> Floats:
        """Return each column's contributions to some rows, as they enter the covariance."""
        slopes = self.across * scaled + (scaled @ self.vectors * self.along) @ self.vectors.T
        curvatures = self.across + self.vectors**2 @ self.along
        squares = (slopes**2).sum(axis=0)
        return np.where(curvatures > 0, squares / curvatures, 0)


@dataclass(frozen=True, eq=False)
class OutlierReduction(Reduction[OutlierTotals]):
    """Reduction that counts the outliers among the rows, and sums their squares and SPE."""

    project: AffineMap  # with a monitor
    attribution: Attribution | None = None  # if columns are to be blamed
    keeps_distributions: bool = False

    result_type = OutlierTotals

    def reducer(self, panel_map: PanelMap) -> Callable[[Iterable[Tile]], OutlierTotals]:
        scratch = self.project.new_scratch(self.tiles)
        blaming_scratch = self.project.new_scratch(self._blamed_at_once)

        @np.errstate(all="ignore")
        def check_rows(tiles: Iterable[Tile]) -> OutlierTotals:
            total = OutlierTotals()
            for tile in tiles:
                total = self.merge(total, self._checked(tile, scratch, blaming_scratch))
            return total

        return check_rows

    @staticmethod
    def merge(first: OutlierTotals, second: OutlierTotals) -> OutlierTotals:
        added = "rows", "outliers", "past_t2", "past_spe", "squares", "unexplained", "blame"
        return OutlierTotals(
            **{name: getattr(first, name) + getattr(second, name) for name in added},
            worst=_worst(np.concatenate([first.worst, second.worst])),
            flagged=_coarsened(np.concatenate([first.flagged, second.flagged])),
            distributions=first.distributions.plus(second.distributions),
        )

    @property
    def footprint(self) -> Footprint:
        project, count, columns = self.project, len(self.project.bias), self.tiles.columns
        histograms = 2 * HISTOGRAM_BYTES * self.keeps_distributions
        blaming = map_working_bytes(self._blamed_at_once, count, project.missing)
        working = {
            "tiles": map_working_bytes(self.tiles, count, project.missing),
            "diagnostics": monitor_working_bytes(self.tiles, count) + 128 * self.tiles.rows,
            "contributions": blaming
            + 48 * self._blamed_at_once.dense_values()
            + project.matrix.nbytes,
            "merging histograms": 6 * histograms,
        }
        shared = 2 * project.matrix.nbytes + 64 * columns
        return Footprint(
            1024 + _MOST_RUNS * _RUN.itemsize + 8 * columns + histograms, working, shared
        )

    @property
    def _blamed_at_once(self) -> TileSize:
        columns = self.tiles.columns
        return TileSize(max(_VALUES_BLAMED_AT_ONCE // columns, 1), columns)

    def _checked(self, tile: Tile, scratch: Floats, blaming_scratch: Floats) -> OutlierTotals:
        positions, scores, squares = self._scored(tile.values, scratch)
        measures, limits = self._monitor.measures(squares, scores), self._monitor.limits
        past_t2, past_spe = (~(measures[name] <= limit) for name, limit in limits.items())
        flagged = np.flatnonzero(past_t2 | past_spe)
        found, positions = np.empty(len(flagged), OUTLIER), positions[flagged]
        found["row"] = tile.first_row + (positions if tile.kept is None else tile.kept[positions])
        found["t2"], found["spe"] = measures["t2"][flagged], measures["spe"][flagged]
        found["excess"] = np.fmax(found["t2"] / limits["t2"], found["spe"] / limits["spe"])
        totals = OutlierTotals(
            rows=len(squares),
            outliers=len(flagged),
            past_t2=int(past_t2.sum()),
            past_spe=int(past_spe.sum()),
            squares=float(squares.sum()),
            unexplained=float(measures["spe"].sum()),
            blame=self._blame(tile.values, positions, blaming_scratch),
            worst=_worst(found),
            flagged=np.rec.fromarrays([found["row"], found["row"], np.ones(len(found))], _RUN),
        )
        if self.keeps_distributions:
            return replace(totals, distributions=Distributions.of(**measures))
        return totals

    def _scored(self, values: Block, scratch: Floats) -> tuple[Array, Floats, Floats]:
        """Return the positions of the rows that are kept, their scores and squared lengths."""
        project, monitor, rows = self.project, self._monitor, np.arange(values.shape[0])
        scores = carve(scratch, (len(rows), len(project.bias)), np.float64)
        if project.map_at_once(values, scores, squares := np.zeros(len(rows))):
            return rows, scores, squares
        mapped = project.map(values, scratch)
        rows = rows if mapped.dropped is None else rows[~mapped.dropped]
        squares = mapped.shifted.squared_lengths(monitor.remainder, monitor.gains)
        return rows, mapped.result[rows], squares[rows]

    def _blame(self, values: Block, positions: Array, scratch: Floats) -> Floats:
        total, monitor = np.zeros(self.tiles.columns), self._monitor
        if self.attribution and len(positions):
            for cut in tiles(0, len(positions), self._blamed_at_once.rows):
                rows = values[positions[cut]]
                mapped = self.project.map(as_dense(rows), scratch)
                scaled = (mapped.shifted.dense - monitor.remainder) * monitor.gains
                total += self.attribution.summed(np.where(monitor.gains != 0, scaled, 0))
        return total

    @property
    def _monitor(self) -> Monitor:
        assert self.project.monitor is not None
        return self.project.monitor


def _coarsened(runs: Array) -> Array:
    """Join neighbouring runs of outliers in pairs, until there are few enough."""
    while len(runs) > _MOST_RUNS:
        starts = np.arange(0, len(runs), 2)
        joined = runs[starts]
        joined["last"] = np.maximum.reduceat(runs["last"], starts)
        joined["count"] = np.add.reduceat(runs["count"], starts)
        runs = joined
    return runs


def most_flagged(found: OutlierTotals, rows: int) -> int:
    """Return the most outliers that lie within so many consecutive rows."""
    runs = found.flagged
    before = np.concatenate([[0], runs["count"].cumsum()])
    ends = runs["last"].searchsorted(runs["first"] + rows)
    return int((before[ends] - before[:-1]).max(initial=0))


@np.errstate(all="ignore")
def onset_and_end(found: OutlierTotals, by_chance: float) -> Array:
    """Return the rows at which outliers begin to persist, and cease to. There must be some.

    That is the stretch whose share of outliers is least likely, if each row is one `by_chance`.
    """
    runs = found.flagged

    def evidence(counts: Array, lengths: Array) -> Array:
        share = counts / lengths
        rest = scipy.special.xlogy(lengths - counts, (1 - share) / (1 - by_chance))
        return np.where(share > by_chance, scipy.special.xlogy(counts, share / by_chance) + rest, 0)

    first, last = 0, len(runs) - 1
    for _ in range(2):  # each end in turn, given the other
        own = runs[: last + 1]
        counts = own["count"][::-1].cumsum()[::-1]
        first = int(evidence(counts, own["last"][-1] - own["first"] + 1).argmax())
        own = runs[first:]
        last = first + int(
            evidence(own["count"].cumsum(), own["last"] - own["first"][0] + 1).argmax()
        )
    return np.array([runs["first"][first], runs["last"][last]])


def _worst(found: Array) -> Array:
    return found[np.argsort(-found["excess"], kind="stable")[:_WORST_ROWS]]
