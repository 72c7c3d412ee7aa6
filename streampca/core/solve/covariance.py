"""This module solves moments for a model, by way of the covariance and its eigenvectors."""

from dataclasses import replace

import numpy as np

from streampca.core.arrays import Floats, zeros
from streampca.core.kernels.blas_threads import single_thread
from streampca.core.kernels.gram import add_gram
from streampca.core.labels.columns import Columns
from streampca.core.model.data import Model
from streampca.core.model.spectrum import rows_that_count
from streampca.core.prepare.steps import Steps
from streampca.core.reductions.moments import Moments
from streampca.core.solve.eigen import eigensolve_bytes, leading_eigenpairs
from streampca.core.solve.scaling import Scaling, count_kept, make_model, most_components, unit_near
from streampca.options.table import Options


def solve_bytes(rows: int, columns: int, options: Options) -> int:
    """Return the peak memory of `solve`, besides the moments."""
    return eigensolve_bytes(columns, most_components(rows, columns, options))


@np.errstate(all="ignore")  # the results are checked instead
def solve(moments: Moments, options: Options, place: str, columns: Columns, steps: Steps) -> Model:
    """Eigendecompose the covariance of `moments`, which stay as they are."""
    squares = moments.gram.diagonal()
    scaling = Scaling.of(
        moments, moments.shift, moments.remainder, squares, options, place, columns, steps
    )
    used, divisors = scaling.used, scaling.divisors
    unit = unit_near(scaling.variances.max())

    def covariance() -> Floats:
        matrix = zeros((used.size, used.size))
        for position, row in enumerate(used):
            np.take(
                moments.gram[row], used[position:], out=matrix[position, position:], mode="clip"
            )
        if not options.center:  # the mean counts as one more row of deviations
            add_gram(matrix, np.sqrt(moments.weight) * moments.shift[None, used])
        matrix /= divisors[:, None] * scaling.degrees
        matrix /= divisors * unit
        return matrix

    most = most_components(moments.count, used.size, options)
    with single_thread():
        found = leading_eigenpairs(covariance, used.size, most)
    spectrum, total = found.values * unit, scaling.total_variance
    rows = rows_that_count(moments.count, moments.weight, options.ddof)
    kept = count_kept(spectrum, total, most, rows, options, moments.mixed)
    components = zeros((kept, used.size))
    components[...] = found.vectors[:kept]
    model = make_model(scaling, spectrum, components, options, "covariance", moments)
    return replace(model, squared_variances=found.squares)
