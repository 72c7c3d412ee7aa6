"""Choosing the most variable columns."""

import numpy as np

from streampca.core.arrays import Array, Floats

_BINS = 20
_TIE = 1e-9  # normalised dispersions this close differ only by the order of their sums


def by_variance(squares: Floats, wanted: int) -> Array:
    """Their positions. Of equals, the first."""
    return np.sort(np.argsort(-squares, kind="stable")[:wanted])


@np.errstate(all="ignore")
def by_dispersion(means: Floats, variances: Floats, wanted: int) -> Array:
    """The rule of Satija et al. (2015), as scanpy's default flavour "seurat" applies it to counts.

    The log of each column's variance over its mean is standardised among the columns of about
    that mean. Constant columns are never chosen, and all that tie for the last place are.
    """
    dispersions = np.log(variances / means)
    levels = np.log1p(means)
    inner_edges = np.linspace(levels.min(), levels.max(), _BINS + 1)[1:-1]
    bins = np.where(np.isfinite(dispersions), inner_edges.searchsorted(levels), -1)
    scores = np.full(len(means), np.nan)
    for members in (np.flatnonzero(bins == each) for each in range(_BINS)):
        own = dispersions[members]
        if len(own) == 1:
            scores[members] = 1
        elif len(own) and (spread := own.std(ddof=1)) > _TIE:
            scores[members] = (own - own.mean()) / spread
    ranked = np.sort(scores[~np.isnan(scores)])[::-1][:wanted]
    return np.flatnonzero(scores >= ranked.min(initial=np.inf) - _TIE)
