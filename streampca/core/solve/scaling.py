"""What every solver shares: column scaling, the number of components, and assembly of the model."""

import math
from dataclasses import dataclass

import numpy as np

from streampca import wording
from streampca.core.arrays import Array, Floats
from streampca.core.kernels.kernel import UNDERFLOW_LIMIT, tiles
from streampca.core.labels.columns import Columns
from streampca.core.model.affine import AffineMap
from streampca.core.model.data import EPSILON, Model, widened
from streampca.core.prepare.steps import (
    Steps,
    are_constant,
    binomial_scale,
    degrees_of,
    divisors_of,
    scale_of,
)
from streampca.core.reductions.moments import Moments
from streampca.core.reductions.reduction import Means, Tally
from streampca.errors import InputError
from streampca.options.table import ALWAYS_RECORDED, SOLVING, Options

# float32 products leave noise of up to this share of λ₁ in directions that have no variance.
_MIXED_FLOOR = 1e-6
_VALUES_AT_ONCE = 1 << 16
_DOSAGE_SLACK = 1e-5  # for imputed counts that were rounded


def check_solvable(
    rows: int | None, columns: int, options: Options, rows_name: str, other_axis: str = ""
) -> None:
    """Refuse a shape that cannot give the components asked for.

    `rows` may be unknown. `other_axis` is one along which the input would have more of them.
    """
    if rows is not None and rows < 2:
        other = f", or take them along another axis, as with --sample-axes {other_axis}"
        raise InputError(
            f"{rows_name} has {wording.count(rows, 'row')}, and a variance needs at least 2. "
            f"Give more rows{other if other_axis else ''}."
        )
    chosen = min(columns, options.top_variable or columns)
    if options.n_components == "mle" and rows is not None and rows < chosen:
        raise InputError(
            f"{rows_name} has {rows:,} rows and {chosen:,} columns, and -k mle needs at least as "
            "many rows as columns. Give -k a count or a fraction."
        )
    most, noun = (rows, "row") if rows is not None and rows < columns else (columns, "column")
    if isinstance(options.n_components, int) and options.n_components > most:
        raise InputError(
            f"{rows_name} has {wording.count(most, noun)}, too few for "
            f"{options.n_components:,} components. Lower -k to {most:,} or less."
        )


def check_enough_left(
    rows: int, dropped: int, columns: int, options: Options, rows_name: str
) -> None:
    """Refuse data that is too small to solve without its incomplete rows or columns."""
    if dropped and rows < 2:
        raise InputError(
            f"{rows_name} has gaps in {dropped:,} of its {rows + dropped:,} rows, which leaves too "
            "few. Try --missing mean or drop-columns."
        )
    if rows and not columns:
        remedy = (
            "Try --missing drop or mean, or check" if options.missing == "drop-columns" else "Check"
        )
        raise InputError(
            f"{rows_name} has missing values in every column. {remedy} that it was written in full."
        )
    check_solvable(
        rows, columns, options, f"{rows_name}, without its gaps," if dropped else rows_name
    )


def most_components(rows: int, columns: int, options: Options) -> int:
    """Return the number of components, or its upper bound where the eigenvalues decide it."""
    wanted = options.n_components
    return wanted if isinstance(wanted, int) else min(rows, columns)


def count_kept(
    spectrum: Floats, total: float, most: int, rows: float, options: Options, floor: float
) -> int:
    """Return how many components to keep, for a count, a share of the variance or "mle".

    `most` is from `most_components`, and `rows` from `rows_that_count`.
    """
    if not options.learns_count:
        return most
    if not total:
        return 1
    if isinstance(options.n_components, float):
        return count_for_share(spectrum[:most], total, options.n_components)
    return count_by_evidence(spectrum, rows, floor)


def count_for_share(spectrum: Floats, total: float, share: float) -> int:
    """Return the fewest components that explain more than `share`, as in scikit-learn."""
    shares = np.cumsum(np.maximum(spectrum, 0) / total)
    return min(int(np.searchsorted(shares, share, side="right")) + 1, len(shares))


def noise_edge(spectrum: Floats, total: float, rows: float, columns: int) -> float | None:
    """Return the largest variance that white noise would give, or None if all known ones exceed it.

    This is the upper edge of the law of Marchenko and Pastur (1967). The noise's level is the mean
    of the variances from the first that lies under the edge which that level implies.
    """
    rank, longer = sorted((rows, columns))
    known = spectrum[: max(int(rank) - 2, 0)]  # the last two would always pass for noise
    levels = (total - (known.cumsum() - known)) / (rank - np.arange(len(known)))
    edges = levels * (1 + math.sqrt(rank / longer)) ** 2
    under = np.flatnonzero(known <= edges)
    return float(edges[under[0]]) if under.size else None


def count_by_evidence(spectrum: Floats, rows: float, floor: float) -> int:
    """Return the most probable rank of the covariance.

    This is equation 30 of Minka, "Automatic choice of dimensionality for PCA" (2000). Eigenvalues
    are raised to the rounding floor, so units do not matter.
    """
    size, floor = len(spectrum), floor / spectrum[0]
    values = np.maximum(spectrum / spectrum[0], floor)
    ranks = np.arange(1, min(int((values > floor).sum()), size - 1) + 1)
    if not ranks.size:
        return 1
    logs, rest = np.log(values), size - ranks
    noise = np.cumsum(values[::-1])[::-1][ranks] / rest

    def log_gaps(larger: Floats | float, smaller: Floats | float) -> Floats:
        """Return log(larger − smaller), with a stand-in for the gap of a tie.

        A tie would make the evidence infinite. At the stand-in's size, it adds nothing to it.
        """
        gaps = np.subtract(larger, smaller)
        return np.log(np.where(gaps > floor, gaps, larger / np.sqrt(rows)))

    def log_inverse_gaps(rank: int, smaller: float) -> float:
        """Return Σ log(1 / smaller − 1 / λ) over the first `rank` eigenvalues."""
        return float((log_gaps(values[:rank], smaller) - logs[:rank] - np.log(smaller)).sum())

    hessian = np.cumsum(
        [
            log_gaps(values[rank - 1], values[rank:]).sum()
            + log_inverse_gaps(rank - 1, values[rank - 1])
            for rank in ranks.tolist()
        ]
    )
    hessian += rest * np.array(list(map(log_inverse_gaps, ranks.tolist(), noise)))
    angles, halves = size * ranks - ranks * (ranks + 1) / 2, (rest + 1) / 2
    evidence = (
        np.cumsum(np.vectorize(math.lgamma)(halves) - halves * np.log(np.pi) - np.log(2))
        - rows / 2 * (np.cumsum(logs)[ranks - 1] + rest * np.log(noise))
        + (angles + ranks) / 2 * np.log(2 * np.pi / rows)
        - hessian / 2
    )
    return int(ranks[evidence.argmax()])


def unit_near(largest: float) -> float:
    """Return a power of two near `largest`, by which to divide a matrix before solving it.

    LAPACK's MRRR driver loses accuracy far from 1, and a power of two rescales without rounding.
    """
    return float(2.0 ** np.frexp(largest)[1] / 2)


@dataclass(frozen=True, eq=False)
class Scaling:
    """The way in which the columns that are used enter the covariance."""

    columns: Columns
    tally: Tally
    used: Array
    degrees: float
    mean: Floats  # of the data, whether or not it is centred
    remainder: Floats
    scale: Floats
    divisors: Floats  # the scale, with the column weights
    variances: Floats  # after dividing
    constant: Array  # which of them vary by no more than rounding
    steps: Steps

    @classmethod
    @np.errstate(all="ignore")  # the results are checked instead
    def of(
        cls,
        tally: Tally,
        shift: Floats,
        remainder: Floats,
        squares: Floats,
        options: Options,
        rows_name: str,
        columns: Columns,
        steps: Steps,
    ) -> "Scaling":
        """Work out the scaling from every column's mean in two terms, and its squares about that.

        Data that is too small to solve, or whose squares float64 cannot hold, is refused.
        """
        used = tally.used
        check_enough_left(tally.count, tally.dropped, used.size, options, rows_name)
        uncentred = np.zeros(used.size) if options.center else np.sqrt(tally.weight) * shift[used]
        squares = squares[used] + uncentred**2
        _check_range(squares, uncentred, columns.only(used), options, rows_name)
        degrees = degrees_of(tally.weight, options, rows_name)
        magnitudes = (np.abs(shift) + steps.taken_off(len(shift)))[used]
        constant = are_constant(squares, tally.weight, magnitudes)
        found = scale_of(squares, degrees, constant, options)
        if options.normalize == "binomial":
            _check_allele_counts(shift[used], squares / tally.weight, columns.only(used), rows_name)
            found = binomial_scale(shift[used])
        scale = found if steps.scale is None else steps.scale[used]
        divisors = divisors_of(scale, _checked_weights(columns.only(used), rows_name))
        variances = squares / degrees / divisors**2
        means = shift[used], remainder[used]
        return cls(
            columns, tally, used, degrees, *means, scale, divisors, variances, constant, steps
        )

    @property
    def total_variance(self) -> float:
        return float(self.variances.sum())

    def projection(self, vectors: Floats, options: Options) -> AffineMap:
        """Return the map from rows, centred and scaled, to their products with each vector."""
        used, width = self.used, len(self.columns)
        means = Means(widened(self.mean, used, width), widened(self.remainder, used, width))
        centre = means if options.center else Means(*np.zeros((2, width)))
        matrix = widened(vectors.T, used, width)
        matrix /= widened(self.divisors, used, width, 1.0)[:, None]
        return AffineMap(
            shift=centre.shift,
            matrix=matrix,
            bias=-np.einsum("nk,n->k", matrix, centre.remainder),
            ignored=np.isin(np.arange(width), used, invert=True),
            missing=options.missing,
            means=means,
        )


def make_model(
    scaling: Scaling,
    spectrum: Floats,
    components: Floats,
    options: Options,
    route: str,
    moments: Moments | None = None,
) -> Model:
    """Assemble a model, which takes over `components` and fixes their signs in place.

    `spectrum` has their variances, and any that are known to follow.
    """
    orient(components)
    spectrum = np.maximum(spectrum, 0)  # rounding can take a zero eigenvalue below zero
    variances = spectrum[: len(components)].copy()
    tally, total, size = scaling.tally, scaling.total_variance, scaling.used.size
    mixed = moments is not None and moments.mixed
    return Model(
        components=components,
        explained_variance=variances,
        explained_variance_ratio=variances / total if total else np.zeros_like(variances),
        mean=scaling.mean if options.center else np.zeros(size),
        mean_remainder=scaling.remainder if options.center else np.zeros(size),
        scale=scaling.scale,
        data_mean=scaling.mean,
        selection=scaling.columns,
        used=scaling.used,
        steps=scaling.steps,
        gaps=tally.gaps,
        rows=tally.count,
        rows_dropped=tally.dropped,
        total_variance=total,
        total_weight=tally.weight,
        spectrum=spectrum[: min(tally.count, size)],
        column_variances=scaling.variances,
        rounding_floor=rounding_floor(spectrum, size, mixed),
        options={name: getattr(options, name) for name in ALWAYS_RECORDED}
        | options.changed(SOLVING)
        | {"precision": "mixed" if mixed else "float64", "missing": tally.missing, "route": route},
        moments=moments,
    )


def orient(components: Floats) -> None:
    """Make each row's largest entry positive, as in scikit-learn."""
    for rows in tiles(0, len(components), max(_VALUES_AT_ONCE // components.shape[1], 1)):
        some = components[rows]
        some *= np.sign(some[np.arange(len(some)), np.abs(some).argmax(axis=1)])[:, None]


def rounding_floor(spectrum: Floats, columns: int, mixed: bool) -> float:
    """Return the variance up to which a component of an ordinary solve is only rounding noise."""
    noise = max(columns * EPSILON, _MIXED_FLOOR if mixed else 0.0)
    return noise * float(spectrum[0])


def _checked_weights(used: Columns, rows_name: str) -> Floats | None:
    """Return the weights of the columns used, and refuse one that is missing.

    This cannot be checked earlier, because a column that is left out may lack a weight.
    """
    if used.weights is not None and (lacking := np.isnan(used.weights)).any():
        raise InputError(
            f"{rows_name}: column {used.described(int(lacking.argmax()))} has data, but its value "
            "in --column-weights is missing. Give it one, or leave the column out."
        )
    return used.weights


def _check_allele_counts(means: Floats, variances: Floats, used: Columns, rows_name: str) -> None:
    """Refuse columns whose mean and variance no values from 0 to 2 can have."""
    if (wrong := variances > means * (2 - means) + _DOSAGE_SLACK).any():
        at = int(wrong.argmax())
        raise InputError(
            f"{rows_name}: column {used.label(at)} has values outside 0 to 2, and --normalize "
            "binomial is for allele counts. Give any mark of a missing call to --na-values, or "
            "give --standardize instead."
        )


def _check_range(
    squares: Floats, means: Floats, used: Columns, options: Options, rows_name: str
) -> None:
    """Refuse sums of squares that float64 could not hold, where they bear on the result."""
    if not np.isfinite(squares.sum()):
        raise InputError(
            f"{rows_name}: the squares of column {used.label(int(np.argmax(squares)))} overflow "
            "float64. Rescale the data."
        )
    tiny = (squares < UNDERFLOW_LIMIT) & ((squares != 0) | (means != 0))
    if tiny.any() and (options.standardize or squares.max() < UNDERFLOW_LIMIT):
        raise InputError(
            f"{rows_name}: column {used.label(int(np.argmax(tiny)))} varies so little that its "
            "squares underflow float64. Rescale the data."
        )
