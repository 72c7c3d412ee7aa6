"""The solve of moments by way of their covariance, and the reductions that improve on a solve.

`--refine` sums the moments again, in the basis of a first solve. Nearly collinear columns lose
their small variances in the rounding of their own products. In that basis they are nearly
uncorrelated and merely differ in scale, which the graded solver copes with.

Each pass of `--missing em` sums the moments that complete rows would be expected to have.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from streampca.core.arrays import Array, Floats, Tile, TileSize, zeros
from streampca.core.kernels.compiled import new_kernel
from streampca.core.kernels.kernel import UNDERFLOW_LIMIT, PanelMap
from streampca.core.kernels.libraries import single_thread
from streampca.core.labels.columns import Columns
from streampca.core.model.affine import (
    AffineMap,
    ProbabilisticPCA,
    imputing_bytes,
    map_working_bytes,
)
from streampca.core.model.data import (
    EPSILON,
    GRADED,
    REFINED,
    Model,
    rows_that_count,
    variances_drawn_on,
)
from streampca.core.prepare.column_steps import RegressOut
from streampca.core.prepare.steps import Steps
from streampca.core.reductions.moments import Moments, MomentsReduction, absorb, to_solve
from streampca.core.reductions.reduction import (
    Footprint,
    MissingValues,
    Reduction,
    missing_value_bytes,
)
from streampca.core.reductions.regression import JOINTLY, JointMoments
from streampca.core.solve.eigen import (
    Eigenpairs,
    differ_in_scale,
    eigensolve_bytes,
    floors_of,
    graded_eigenpairs,
    leading_eigenpairs,
    loses_digits,
)
from streampca.core.solve.scaling import (
    Scaling,
    count_kept,
    make_model,
    most_components,
    rounding_floor,
    unit_near,
)
from streampca.options.table import Missing, Options
from streampca.sizes import SIZES


def solve_bytes(rows: int, columns: int, options: Options, joint: bool = False) -> int:
    """Return the peak memory of `solve` or `first_basis`, besides the moments.

    A graded solve holds two matrices, and a refined one also the basis and the second moments.
    `joint` moments need one more, for their residuals.
    """
    if joint:
        return solve_bytes(rows, columns, options) + 8 * columns**2
    if options.refine:
        return eigensolve_bytes(columns, columns) + 8 * columns**2
    may_be_graded = columns <= SIZES.most_graded_columns and options.precision == "float64"
    ordinary = eigensolve_bytes(columns, most_components(rows, columns, options))
    return max(ordinary, 8 * columns * (2 * columns + 128) if may_be_graded else 0)


def scaling_of(
    moments: Moments, options: Options, rows_name: str, columns: Columns, steps: Steps
) -> Scaling:
    if isinstance(moments, JointMoments):
        steps = steps.plus(RegressOut.of_moments(moments))
    solved = to_solve(moments)
    sums = solved.shift, solved.remainder, solved.gram.diagonal()
    return Scaling.of(moments, *sums, options, rows_name, columns, steps)


@dataclass(frozen=True, eq=False)
class Basis:
    """All the eigenvectors that a first solve found, as rows."""

    vectors: Floats


@dataclass(frozen=True, eq=False)
class _CovarianceMatrix:
    """The covariance of the `used` columns of some moments, over `divisors`, unformed."""

    moments: Moments
    used: Array
    divisors: Floats
    degrees: float
    is_centred: bool
    variances: Floats  # its diagonal, with zeros for columns that vary only by rounding

    @classmethod
    def of(cls, moments: Moments, scaling: Scaling, options: Options) -> "_CovarianceMatrix":
        variances, used = scaling.variances, scaling.used
        is_lost = variances * scaling.divisors**2 * scaling.degrees < UNDERFLOW_LIMIT
        is_noise = is_lost | (scaling.constant & (variances < EPSILON * variances.max()))
        variances = np.where(is_noise, 0, variances)
        return cls(moments, used, scaling.divisors, scaling.degrees, options.center, variances)

    def along(self, moments: Moments) -> "_CovarianceMatrix":
        """Return the same covariance, as it was summed again in another basis."""
        size = self.used.size
        means = 0 if self.is_centred else moments.weight * moments.shift**2
        variances = (moments.gram.diagonal() + means) / self.degrees
        used, divisors = np.arange(size), np.ones(size)
        return replace(self, moments=moments, used=used, divisors=divisors, variances=variances)

    def leading(self, count: int) -> Eigenpairs:
        found = leading_eigenpairs(self._matrix, self.used.size, count)
        return replace(found, values=found.values * self._unit)

    def graded(self) -> tuple[Floats, Floats]:
        values, vectors = graded_eigenpairs(self._matrix(), self.variances / self._unit)
        return values * self._unit, vectors

    @property
    def _unit(self) -> float:
        return unit_near(self.variances.max())

    def _matrix(self) -> Floats:
        """Return its upper triangle, in units of `_unit`."""
        moments, used = self.moments, self.used
        matrix = zeros((used.size, used.size))
        if are_all := used.size == len(moments.gram):
            matrix[...] = moments.gram
        for position, row in enumerate(() if are_all else used):
            np.take(
                moments.gram[row], used[position:], out=matrix[position, position:], mode="clip"
            )
        if not self.is_centred:  # the mean counts as one more row of deviations
            mean = np.sqrt(moments.weight) * moments.shift[used]
            for position, value in enumerate(mean):
                matrix[position, position:] += value * mean[position:]
        matrix /= self.divisors[:, None] * self.degrees
        matrix /= self.divisors * self._unit
        return matrix


@dataclass(frozen=True, eq=False)
class _Solution:
    """A spectrum, with the rows of `vectors` that belong to it and its rounding floor."""

    spectrum: Floats
    vectors: Floats
    order: Array
    floor: float
    squares: float
    method: str | None = None

    @classmethod
    def sorted(cls, values: Floats, vectors: Floats, floors: Floats, method: str) -> "_Solution":
        """Sort values whose noise is zero already, so that the least floor serves for all."""
        order, bounds = np.argsort(-values, kind="stable"), np.append(floors, values / 2)
        floor = float(bounds[bounds > 0].min()) if bounds.any() else 0.0
        squares = float(((values / (values.max() or 1)) ** 2).sum())
        return cls(values[order], vectors, order, floor, squares, method)


@np.errstate(all="ignore")  # the results are checked instead
def solve(
    moments: Moments,
    scaling: Scaling,
    options: Options,
    refinement: tuple[Basis, Moments] | None = None,
) -> Model:
    """Eigendecompose the covariance of `moments`, which stay as they are.

    `refinement` is the basis of a first solve, and the moments as summed again along that.
    """
    covariance, size = _CovarianceMatrix.of(to_solve(moments), scaling, options), scaling.used.size
    most = most_components(moments.count, size, options)
    rows = rows_that_count(moments.count, moments.weight, options.ddof)

    def count_of(found: _Solution) -> int:
        return count_kept(found.spectrum, scaling.total_variance, most, rows, options, found.floor)

    with single_thread():
        found = _refined(covariance, *refinement) if refinement else _ordinary(covariance, most)
        needed = size if options.n_components == "mle" else count_of(found)
        if not refinement and _needs_graded_solve(covariance, found.spectrum, needed):
            del found  # before the next is made
            values, vectors = covariance.graded()
            floors = floors_of(vectors, covariance.variances)
            found = _Solution.sorted(values, vectors, floors, GRADED)
    components = zeros((count_of(found), size))
    for component, position in zip(components, found.order, strict=False):
        component[...] = found.vectors[position]
    model = make_model(scaling, found.spectrum, components, options, "covariance", moments)
    recorded = {**model.options, "solved": found.method} if found.method else model.options
    if isinstance(moments, JointMoments):
        recorded = {**recorded, "regressed": JOINTLY}
    floor = max(found.floor, 0.0)
    return replace(model, squared_variances=found.squares, rounding_floor=floor, options=recorded)


@np.errstate(all="ignore")
def first_basis(moments: Moments, scaling: Scaling, options: Options) -> Basis:
    """Return every eigenvector, for `--refine` to sum the rows along."""
    covariance = _CovarianceMatrix.of(moments, scaling, options)
    with single_thread():
        if differ_in_scale(covariance.variances):
            return Basis(covariance.graded()[1])
        return Basis(np.ascontiguousarray(covariance.leading(scaling.used.size).vectors))


def _ordinary(covariance: _CovarianceMatrix, count: int) -> _Solution:
    found = covariance.leading(count)
    floor = rounding_floor(found.values, covariance.used.size, covariance.moments.mixed)
    return _Solution(found.values, found.vectors, np.arange(count), floor, found.squares)


def _needs_graded_solve(covariance: _CovarianceMatrix, spectrum: Floats, count: int) -> bool:
    """Tell whether a graded solve is due, for the sake of the `count` leading components."""
    moments, variances = covariance.moments, covariance.variances
    if moments.mixed or len(variances) > SIZES.most_graded_columns:
        return False
    most_rank = min(moments.count - covariance.is_centred, int((variances > 0).sum()))
    return differ_in_scale(variances) and loses_digits(spectrum, min(count, most_rank))


def _refined(first: _CovarianceMatrix, basis: Basis, moments: Moments) -> _Solution:
    second = first.along(moments)
    values, turns = second.graded()
    vectors = turns @ basis.vectors
    # Projecting a row rounds its scores, which adds a variance of the order of ε².
    floors = 16 * EPSILON * floors_of(vectors, first.variances)
    # A column that varies only by rounding counts as constant, as it did in the first solve.
    is_real = (values > floors) & (variances_drawn_on(vectors, np.sign(first.variances)) > 0.5)
    return _Solution.sorted(np.where(is_real, values, 0), vectors, floors, REFINED)


@dataclass(frozen=True, eq=False)
class RefiningReduction(Reduction[Moments]):
    """Reduction that sums the moments of the rows as `project` gives them."""

    size: int
    missing: Missing
    project: AffineMap | None = None  # not needed for planning

    result_type = Moments
    merge = staticmethod(absorb)

    def reducer(self, panel_map: PanelMap) -> Callable[[Iterable[Tile]], Moments]:
        project, moments_of = self.project, self._summing.reducer(panel_map)
        assert project is not None
        scratch = project.new_scratch(self.tiles)

        def projected(tiles: Iterable[Tile]) -> Iterator[Tile]:
            for tile in tiles:
                mapped = project.map(tile.values, scratch)
                kept = slice(None) if mapped.dropped is None else np.flatnonzero(~mapped.dropped)
                if len(values := mapped.result[kept]):
                    yield Tile(values, None if tile.weights is None else tile.weights[kept])

        return lambda tiles: moments_of(projected(tiles))

    @property
    def footprint(self) -> Footprint:
        summing, tiles = self._summing.footprint, self.tiles
        mapping = map_working_bytes(tiles, self.size, self.missing) + 8 * tiles.rows * self.size
        working = {**summing.working, "projected tiles": mapping}
        return summing._replace(working=working, shared=8 * tiles.columns * self.size)

    @property
    def gram_size(self) -> int:
        return self.size

    @cached_property
    def _summing(self) -> MomentsReduction:
        return MomentsReduction(TileSize(self.tiles.rows, self.size))


@dataclass(frozen=True, eq=False)
class ExpectationReduction(Reduction[Moments]):
    """Reduction for the E step: imputed rows' moments, plus conditional covariances."""

    n_components: int
    weighted: bool
    model: ProbabilisticPCA | None = None  # not needed for planning

    result_type = Moments
    merge = staticmethod(absorb)

    def reducer(self, panel_map: PanelMap) -> Callable[[Iterable[Tile]], Moments]:
        model, columns = self.model, self.tiles.columns
        assert model is not None
        moments_of, kernel = self._summing.reducer(panel_map), new_kernel(panel_map)

        def expected_moments(tiles: Iterable[Tile]) -> Moments:
            covariance, gaps = zeros((columns, columns)), np.zeros(columns, np.int64)

            def filled(tile: Tile) -> Tile:
                def add(rows: Array, factors: Floats, sizes: Floats) -> None:
                    weights = np.ones(len(rows)) if tile.weights is None else tile.weights[rows]
                    factors *= np.sqrt(weights)[:, None, None]
                    kernel.add_gram(covariance, factors.reshape(-1, columns))
                    covariance.flat[:: columns + 1] += weights @ sizes**2

                gaps[...] += MissingValues(tile.values).counts
                return replace(tile, values=model.filled(tile.values, add))

            moments = moments_of(map(filled, tiles))
            moments.gram[...] += covariance
            return replace(moments, gaps=gaps, missing="em")

        return expected_moments

    @property
    def footprint(self) -> Footprint:
        summing, columns = self._summing.footprint, self.tiles.columns
        working = {
            "missing values": missing_value_bytes(self.tiles)
            + imputing_bytes(columns, self.n_components),
            "conditional covariance": summing.result,
        }
        shared = 8 * columns * (self.n_components + 2)
        return Footprint(summing.result, {**summing.working, **working}, shared)

    @property
    def gram_size(self) -> int:
        return self.tiles.columns

    @cached_property
    def _summing(self) -> MomentsReduction:
        tiles = replace(self.tiles, small_integers=False, itemsize=8)
        return MomentsReduction(tiles, weighted=self.weighted)
