"""This module solves moments for a model, by way of the covariance and its eigenvectors."""

from dataclasses import dataclass, replace

import numpy as np

from streampca.core.arrays import Array, Floats, zeros
from streampca.core.kernels.blas_threads import single_thread
from streampca.core.kernels.gram import add_gram
from streampca.core.kernels.underflow import UNDERFLOW_LIMIT
from streampca.core.labels.columns import Columns
from streampca.core.model.data import Model
from streampca.core.model.rounding import EPSILON, GRADED, REFINED
from streampca.core.model.spectrum import rows_that_count
from streampca.core.prepare.column_steps import RegressOut
from streampca.core.prepare.steps import Steps
from streampca.core.reductions.joint import JOINTLY, JointMoments, to_solve
from streampca.core.reductions.moments import Moments
from streampca.core.solve import graded
from streampca.core.solve.eigen import Eigenpairs, eigensolve_bytes, leading_eigenpairs
from streampca.core.solve.refining import Basis, Refinement
from streampca.core.solve.scaling import (
    Scaling,
    count_kept,
    make_model,
    most_components,
    rounding_floor,
    unit_near,
)
from streampca.options.table import Options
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
    moments: Moments, options: Options, place: str, columns: Columns, steps: Steps
) -> Scaling:
    if isinstance(moments, JointMoments):
        steps = steps.plus(RegressOut.of_moments(moments))
    solved = to_solve(moments)
    sums = solved.shift, solved.remainder, solved.gram.diagonal()
    return Scaling.of(moments, *sums, options, place, columns, steps)


@dataclass(frozen=True, eq=False)
class _CovarianceMatrix:
    """This stands for the covariance of the `used` columns of some moments, over `divisors`."""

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

    def along(self, refinement: Refinement) -> "_CovarianceMatrix":
        """Return the same covariance, as it was summed again in another basis."""
        moments, size = refinement.moments, self.used.size
        means = 0 if self.is_centred else moments.weight * moments.shift**2
        variances = (moments.gram.diagonal() + means) / self.degrees
        used, divisors = np.arange(size), np.ones(size)
        return replace(self, moments=moments, used=used, divisors=divisors, variances=variances)

    def leading(self, count: int) -> Eigenpairs:
        found = leading_eigenpairs(self._matrix, self.used.size, count)
        return replace(found, values=found.values * self._unit)

    def graded(self) -> tuple[Floats, Floats]:
        values, vectors = graded.graded_eigenpairs(self._matrix(), self.variances / self._unit)
        return values * self._unit, vectors

    @property
    def _unit(self) -> float:
        return unit_near(self.variances.max())

    def _matrix(self) -> Floats:
        """Return its upper triangle, in units of `_unit`."""
        moments, used = self.moments, self.used
        matrix = zeros((used.size, used.size))
        for position, row in enumerate(used):
            np.take(
                moments.gram[row], used[position:], out=matrix[position, position:], mode="clip"
            )
        if not self.is_centred:  # the mean counts as one more row of deviations
            add_gram(matrix, np.sqrt(moments.weight) * moments.shift[None, used])
        matrix /= self.divisors[:, None] * self.degrees
        matrix /= self.divisors * self._unit
        return matrix


@dataclass(frozen=True, eq=False)
class _Solution:
    """This is a spectrum, with the rows of `vectors` that belong to it and its rounding floor."""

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
    moments: Moments, scaling: Scaling, options: Options, refinement: Refinement | None = None
) -> Model:
    """Eigendecompose the covariance of `moments`, which stay as they are."""
    covariance, size = _CovarianceMatrix.of(to_solve(moments), scaling, options), scaling.used.size
    most = most_components(moments.count, size, options)
    rows = rows_that_count(moments.count, moments.weight, options.ddof)

    def count_of(found: _Solution) -> int:
        return count_kept(found.spectrum, scaling.total_variance, most, rows, options, found.floor)

    with single_thread():
        found = _refined(covariance, refinement) if refinement else _ordinary(covariance, most)
        needed = size if options.n_components == "mle" else count_of(found)
        if not refinement and _scales_spoil(covariance, found.spectrum, needed):
            del found  # before the next is made
            values, vectors = covariance.graded()
            floors = graded.floors_of(vectors, covariance.variances)
            found = _Solution.sorted(values, vectors, floors, GRADED)
    components = zeros((count_of(found), size))
    for component, place in zip(components, found.order, strict=False):
        component[...] = found.vectors[place]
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
        if graded.differ_in_scale(covariance.variances):
            return Basis(covariance.graded()[1])
        return Basis(np.ascontiguousarray(covariance.leading(scaling.used.size).vectors))


def _ordinary(covariance: _CovarianceMatrix, count: int) -> _Solution:
    found = covariance.leading(count)
    floor = rounding_floor(found.values, covariance.used.size, covariance.moments.mixed)
    return _Solution(found.values, found.vectors, np.arange(count), floor, found.squares)


def _scales_spoil(covariance: _CovarianceMatrix, spectrum: Floats, count: int) -> bool:
    """Tell whether a graded solve is due, for the sake of the `count` leading components."""
    moments, variances = covariance.moments, covariance.variances
    if moments.mixed or len(variances) > SIZES.most_graded_columns:
        return False
    most_rank = min(moments.count - covariance.is_centred, int((variances > 0).sum()))
    return graded.differ_in_scale(variances) and graded.is_spoilt(spectrum, min(count, most_rank))


def _refined(first: _CovarianceMatrix, refinement: Refinement) -> _Solution:
    second = first.along(refinement)
    values, turns = second.graded()
    vectors = turns @ refinement.basis.vectors
    # Projecting a row rounds its scores, which adds a variance of the order of ε².
    floors = 16 * EPSILON * graded.floors_of(vectors, first.variances)
    return _Solution.sorted(np.where(values > floors, values, 0), vectors, floors, REFINED)
