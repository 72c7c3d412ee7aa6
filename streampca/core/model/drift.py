"""Comparison of two models: the alignment of their axes, and the drift between them."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from streampca.core.arrays import ABSENT, Array, Floats
from streampca.core.kernels.libraries import single_thread
from streampca.core.labels.columns import cells_in
from streampca.core.model.data import Model, column_gains, knows_spectrum, sample_size, widened
from streampca.core.model.loadings import loadings
from streampca.core.reductions.moments import to_solve

# How far sampling alone may turn a component, in degrees, if it is to count as well separated:
# from the true one, which rules out ties that happen to lie apart; and between the two models.
_MOST_SAMPLING_ANGLE, _MOST_CHANCE_ANGLE = 5.0, 2.5
_COLUMNS_NAMED = 5


@dataclass(frozen=True)
class Common:
    """The columns that two models share, as positions in each."""

    old: Array
    new: Array

    @classmethod
    def of(cls, old: Model, new: Model) -> "Common":
        """Match the columns by name, if both models have unique names.

        Otherwise they match by position, provided that both inputs had the same shape and points.
        """
        names = old.column_names or (), new.column_names or ()
        if all(each and len(set(each)) == len(each) for each in names):
            keys: tuple[Array, ...] = tuple(np.array(each, object) for each in names)
        else:
            grids = old.selection.grid, new.selection.grid
            positions: Array | None = np.arange(new.input_columns)  # of its cells in the old input
            if grids[0] and grids[1] and grids[0].difference(grids[1]):
                positions = cells_in(grids[1], grids[0])
            if positions is None or ABSENT in positions or old.input_columns != new.input_columns:
                return cls(*np.empty((2, 0), int))
            keys = old.column_index, positions[new.column_index]
        return cls(*np.intersect1d(keys[0], keys[1], assume_unique=True, return_indices=True)[1:])

    def cosines(self, old: Model, new: Model) -> Floats:
        """Return the cosine between each new component (a row) and each old one (a column)."""
        with single_thread():
            return new.components[:, self.new] @ old.components[:, self.old].T

    def rotated_cosines(self, old: Model, new: Model) -> Floats:
        """Return the cosines between new (rows) and old loadings, after any rotation."""
        with single_thread():
            return loadings(new)[self.new].T @ loadings(old)[self.old]


def swaps(cosines: Floats) -> dict[int, int]:
    """Map the index of each new component that mostly matches another old one to that one's."""
    partners, positions = np.abs(cosines).argmax(axis=1), np.arange(len(cosines))
    swapped = (cosines[positions, partners] ** 2 > 0.5) & (partners != positions)
    return dict(zip(positions[swapped].tolist(), partners[swapped].tolist(), strict=True))


def aligned(new: Model, old: Model, rotate: bool) -> Model:
    """Return `new` with its signs, and with `rotate` also its axes, made to follow `old`.

    Each sign follows the old component in its place, or the one that it swapped with. The rotation
    is the one that brings the scores closest to the old ones (orthogonal Procrustes).
    """
    common = Common.of(old, new)
    if not common.new.size:
        return new
    cosines = common.cosines(old, new)
    signs = _following_signs(cosines)
    new = replace(new, components=new.components * signs)
    if new.varimax is not None:
        turn = new.varimax * signs
        rotated = common.rotated_cosines(old, replace(new, varimax=turn))
        return replace(new, varimax=turn * _following_signs(rotated).T)
    if not rotate or old.n_components != new.n_components:
        return new
    with single_thread():
        onto_old = cosines * signs if old.rotation is None else (cosines * signs) @ old.rotation
        left, _, right = np.linalg.svd(onto_old)
        return replace(new, rotation=left @ right)


def _following_signs(cosines: Floats) -> Floats:
    """Return a column of the signs that turn each new axis towards its partner among the old."""
    partners = {position: position for position in range(min(cosines.shape))} | swaps(cosines)
    signs = np.ones((len(cosines), 1))
    for position, partner in partners.items():
        signs[position] = -1 if cosines[position, partner] < 0 else 1
    return signs


@dataclass(frozen=True)
class ColumnDrift:
    """The change in one column between two models."""

    column: str | int  # its name, or its position in the input
    mean_shift: float  # in standard deviations
    spread_ratio: float | None  # new over old
    loading_change: float  # in its correlations with the well-separated components


@dataclass(frozen=True)
class Drift:
    """The differences between two models. Angles are in degrees, and components count from 1."""

    max_angle: float | None  # among the well-separated components, if there are any
    separated_components: int
    principal_angles: list[float]  # between the spans of all the components
    swapped: list[tuple[int, int]]  # an old component, and its new position
    mean_shift: float  # its length, over the root of the old total variance
    explained_by_old: float  # the share of the new model's variance along the old components
    explained_by_new: float
    columns_compared: int
    columns: list[ColumnDrift]  # those that changed most


@np.errstate(all="ignore")
def drift_between(old: Model, new: Model, common: Common) -> Drift:
    """Measure the drift from `old` to `new`, over the columns that they have in `common`."""
    explained = (
        _explained(old, new, common, common.cosines(old, new)),
        new.explained_variance_ratio.sum(),
    )
    old, new = _restricted(old, common.old), _restricted(new, common.new)
    cosines, count = common.cosines(old, new), min(old.n_components, new.n_components)
    square, chance = cosines[:count, :count], _chance_factor(old, new)
    firm = [_separated_runs(model, count, chance) for model in (old, new)]
    angles = [_largest_angle(square[:, run]) for run in firm[0]]
    angles += [_largest_angle(square.T[:, run]) for run in firm[1]]
    separated = max((runs[-1].stop for runs in firm if runs), default=0)
    shift = new.data_mean[common.new] - old.data_mean[common.old]
    shift += new.mean_remainder[common.new] - old.mean_remainder[common.old]
    distance = np.linalg.norm(shift * column_gains(old)[common.old])
    of_scores = cosines if new.varimax is None else common.rotated_cosines(old, new)
    return Drift(
        max_angle=max(angles, default=None),
        separated_components=separated,
        principal_angles=_angles(cosines).tolist(),
        swapped=sorted(
            (partner + 1, position + 1) for position, partner in swaps(of_scores).items()
        ),
        mean_shift=float(distance / np.sqrt(old.total_variance or new.total_variance or 1)),
        explained_by_old=explained[0],
        explained_by_new=float(explained[1]),
        columns_compared=len(common.new),
        columns=_columns(old, new, common, shift, separated),
    )


def _restricted(model: Model, positions: Array) -> Model:
    """Return the components of just some columns, since another column would turn them all.

    Without moments, only the variance along the model's own components is known.
    """
    if len(positions) == len(model.mean):
        return model
    with single_thread():
        if model.moments is None:
            spreads = np.sqrt(model.explained_variance)[:, None]
            _, roots, rows = np.linalg.svd(
                spreads * model.components[:, positions], full_matrices=False
            )
            values, vectors = roots**2, rows.T
        else:
            values, vectors = (
                each[..., ::-1] for each in np.linalg.eigh(_covariance(model, positions))
            )
    count = min(model.n_components, len(values))
    unknown = model.spectrum[len(values) :] if model.moments is None else ()
    return replace(
        model,
        components=widened(vectors[:, :count], positions, len(model.mean)).T,
        explained_variance=values[:count].clip(0),
        spectrum=np.minimum.accumulate(np.append(values, unknown).clip(0)),
        varimax=None,
        rotation=None,
    )


def _covariance(model: Model, positions: Array) -> Floats:
    assert model.moments is not None
    moments, at, gains = (
        to_solve(model.moments),
        model.used[positions],
        column_gains(model)[positions],
    )
    upper = moments.gram[np.ix_(at, at)]
    gram = upper + upper.T - np.diag(upper.diagonal())
    if not model.options["center"]:
        gram += moments.weight * np.outer(moments.shift[at], moments.shift[at])
    return gram * np.outer(gains, gains) / (moments.weight - model.options["ddof"])  # type: ignore[no-any-return]


def _angles(cosines: Floats) -> Floats:
    """Return the principal angles in degrees, from the cosines between two sets of components."""
    angles: Floats = np.degrees(np.arccos(np.linalg.svdvals(cosines).clip(0, 1)))
    return angles


def _largest_angle(cosines: Floats) -> float:
    """Return the largest angle between some components and as many of the other model's.

    The closest of those are taken, so two components that swap places have not turned.
    """
    closest = np.argsort(-(cosines**2).sum(axis=1))[: cosines.shape[1]]
    return float(_angles(cosines[closest]).max())


def _separated_runs(model: Model, count: int, chance: float) -> list[slice]:
    """Return the runs of the first `count` components that a clear eigengap isolates.

    Within a run they may mix freely. Noise has no clear eigengaps, so it ends no run.
    """
    values, rows = model.spectrum, sample_size(model)
    most = np.radians(
        min(_MOST_SAMPLING_ANGLE, _MOST_CHANCE_ANGLE / max(chance * np.sqrt(rows), 1e-9))
    )
    last = min(count, int((~model.below_floor).sum()), len(values) - (not knows_spectrum(model)))

    def mixing(one: float, others: Floats) -> float:
        """Return a component's expected squared angle towards `others` (Anderson, 1963)."""
        return float((one * others / (one - others) ** 2).sum() / rows)

    def is_separated(end: int) -> bool:
        if end == len(values):
            return True
        both = mixing(values[end - 1], values[end:]), mixing(values[end], values[:end])
        return bool(np.max(both) < most**2)

    ends = [0, *filter(is_separated, range(1, last + 1))]
    return [slice(*run) for run in pairwise(ends) if run != (0, len(model.mean))]


def _chance_factor(old: Model, new: Model) -> float:
    """Return the sampling error of the models' difference, for an error of 1 in one row.

    Rows that both models read cancel out.
    """
    shared = sum(each.stop - each.start for each in set(old.inputs) & set(new.inputs))
    read = [sum(each.stop - each.start for each in set(m.inputs)) or 1 for m in (old, new)]
    one, other = sample_size(old), sample_size(new)
    overlap = shared / np.sqrt(read[0] * read[1] * one * other)
    return float(np.sqrt(max(1 / one + 1 / other - 2 * overlap, 0)))


def _explained(old: Model, new: Model, common: Common, cosines: Floats) -> float:
    """Return the share of the new model's variance that lies along the old components.

    Without the new model's moments, only the variance along its own components is counted.
    """
    if not new.total_variance:
        return 1.0
    if new.moments is None:
        return float(new.explained_variance_ratio @ (cosines**2).sum(axis=1))
    moments, scaled = (
        to_solve(new.moments),
        old.components[:, common.old] * column_gains(new)[common.new],
    )
    vectors = widened(scaled.T, new.used[common.new], moments.columns)
    with single_thread():
        squares = 2 * np.vdot(vectors, moments.gram @ vectors)  # it holds one triangle
        squares -= moments.gram.diagonal() @ (vectors**2).sum(axis=1)
        if not new.options["center"]:
            squares += moments.weight * ((moments.shift @ vectors) ** 2).sum()
    return float(squares / (moments.weight - new.options["ddof"]) / new.total_variance)


def _columns(
    old: Model, new: Model, common: Common, shift: Floats, separated: int
) -> list[ColumnDrift]:
    """Return the columns that changed most, in mean, spread and loadings together."""
    spreads, correlations = [], []
    for model, at in ((old, common.old), (new, common.new)):
        shown = model.components[:separated, at].T * np.sqrt(model.spectrum[:separated])
        variances = model.column_variances
        if variances is None:
            variances = model.explained_variance @ model.components**2
        spreads.append(np.nan_to_num(np.sqrt(variances[at]) / column_gains(model)[at]))
        correlations.append(np.nan_to_num(shown / np.sqrt(variances[at, None]), posinf=0, neginf=0))
    left, _, right = np.linalg.svd(correlations[1].T @ correlations[0])
    changes = np.linalg.norm(correlations[1] @ (left @ right) - correlations[0], axis=1)
    unit = np.where(spreads[0] > 0, spreads[0], spreads[1])
    shifts = np.divide(shift, unit, out=np.sign(shift), where=unit > 0)
    widening = np.nan_to_num((spreads[1] - spreads[0]) / np.maximum(*spreads))
    ratios, names = spreads[1] / spreads[0], new.column_names or new.column_index.tolist()
    return [
        ColumnDrift(
            names[common.new[at]],
            float(shifts[at]),
            float(ratios[at]) if np.isfinite(ratios[at]) else None,
            float(changes[at]),
        )
        for at in np.argsort(-(shifts**2 + widening**2 + changes**2))[:_COLUMNS_NAMED]
    ]
