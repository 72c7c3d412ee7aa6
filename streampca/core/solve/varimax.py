"""Varimax turns the loadings until each component has a few large ones, and the rest near zero.

The criterion is the variance of each component's squared loadings, summed (Kaiser, 1958).
"""

from dataclasses import replace

import numpy as np

from streampca.core.arrays import Floats
from streampca.core.kernels.blas_threads import single_thread
from streampca.core.model.data import Model
from streampca.core.model.loadings import are_varying, least_square
from streampca.sizes import SIZES

_ROUGH_RISE = 1e-5  # in the criterion, at which R's `varimax` stops
_DAMPING = 0.1  # of a typical singular value of the gradient
_FLAT = 1e-11  # of the criterion's slope and curvature, for each column


def varimax_bytes(columns: int, count: int) -> int:
    """Return the memory that rotating `count` components takes."""
    return 8 * count * (6 * columns + 16 * count)


def with_varimax(model: Model) -> Model:
    """Return the model with the rotation of its components, ordered by variance.

    Components that are only rounding noise stay as they are. Kaiser's normalisation gives every
    column the same say, so those that the components hold nothing of must have none.
    """
    rank, rotation = int((~model.below_floor).sum()), np.eye(model.n_components)
    variances = model.explained_variance[:rank]
    loadings = model.components[:rank].T * np.sqrt(variances)
    communalities = np.einsum("nk,nk->n", loadings, loadings)
    counts, has_converged = are_varying(model) & (communalities > least_square(model)), True
    if rank > 1:
        with single_thread():
            found, has_converged = _maximised(
                loadings[counts] / np.sqrt(communalities[counts, None])
            )
            found = found[:, np.argsort(-(variances @ found**2), kind="stable")]
            rotated = loadings @ found
        largest = rotated[np.abs(rotated).argmax(axis=0), np.arange(rank)]
        rotation[:rank, :rank] = found * np.sign(largest)
    unsettled = {} if has_converged else {"varimax_converged": False}
    return replace(model, varimax=rotation, options={**model.options, **unsettled})


def _maximised(loadings: Floats) -> tuple[Floats, bool]:
    """Return the rotation that maximises the criterion, and whether the search has converged.

    There may be several maxima, so it takes R's own steps for as long as R would. Those can stall
    at a saddle or swing about the top, so from there on each is damped and follows an exact turn.
    """
    rotation, height = np.eye(loadings.shape[1]), 0.0
    for _ in range(SIZES.most_varimax_iterations):
        last, (rotation, height) = height, _stepped(loadings, rotation, 0)
        if height <= last * (1 + _ROUGH_RISE):
            break
    for _ in range(SIZES.most_varimax_iterations):
        if not (turn := _best_turn(loadings @ rotation)):
            return rotation, True
        pair, plane = turn
        rotation[:, pair] = rotation[:, pair] @ plane
        rotation = _stepped(loadings, rotation, _DAMPING * len(loadings) / len(rotation) ** 2)[0]
    return rotation, False


def _stepped(loadings: Floats, rotation: Floats, damping: float) -> tuple[Floats, float]:
    """Return the rotation nearest to the criterion's gradient, and the height that it reaches."""
    rotated = loadings @ rotation
    squares = rotated**2
    gradient = loadings.T @ (rotated * (squares - squares.mean(axis=0)))
    left, singular, right = np.linalg.svd(gradient + damping * rotation)
    return left @ right, float(singular.sum())


def _best_turn(loadings: Floats) -> tuple[list[int], Floats] | None:
    """Return the pair of components that gains most from a turn, and that turn, unless none does.

    In the plane of a pair, the criterion is a constant plus slope · sin 4θ + curvature · cos 4θ.
    """
    columns, squares = len(loadings), loadings**2
    products, thirds, fourths = (
        loadings.T @ loadings,
        (squares * loadings).T @ loadings,
        squares.T @ squares,
    )
    gaps = np.subtract.outer(products.diagonal(), products.diagonal())
    slopes = 4 * (thirds - thirds.T - gaps * products / columns)
    curvatures = np.add.outer(fourths.diagonal(), fourths.diagonal()) - 6 * fourths
    curvatures -= (gaps**2 - 4 * products**2) / columns
    is_open = np.triu(np.maximum(np.abs(slopes), -curvatures) > _FLAT * columns, 1)
    if not is_open.any():
        return None
    angles = np.arctan2(slopes, curvatures) / 4
    gains = np.where(is_open, np.hypot(slopes, curvatures) * np.sin(2 * angles) ** 2, -1)
    first, second = map(int, np.unravel_index(gains.argmax(), gains.shape))
    cosine, sine = np.cos(angles[first, second]), np.sin(angles[first, second])
    return [first, second], np.array([[cosine, -sine], [sine, cosine]])
