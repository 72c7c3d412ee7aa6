"""`--missing em` fills each gap with its mean given the rest of its row, under a k-component model.

That model is probabilistic PCA (Tipping and Bishop, 1999): the prepared rows are normal, with the
covariance W Wᵀ + σ² I.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from streampca.core.arrays import Array, Floats
from streampca.core.blocks import Block, is_sparse, with_values
from streampca.core.kernels.gram import tiles

_VALUES_AT_ONCE = 1 << 19
_LEAST_NOISE = 1e-12  # as a share of λ₁, so that a row with under k values has a solution

# This takes the numbers of some rows, F of shape (rows, k, n), and s of shape (rows, n). The
# conditional covariance of each is Fᵀ F + diag(s²).
Spread = Callable[[Array, Floats, Floats], None]


@dataclass(frozen=True, eq=False)
class GapModel:
    """A gap model spans all n columns. One with a gain of zero has no say, and gets its mean."""

    mean: Floats
    gains: Floats  # that take the centred columns to the units of `loadings`
    loadings: Floats  # W, of shape (n, k)
    noise: float  # σ²

    @classmethod
    def of(
        cls, mean: Floats, gains: Floats, vectors: Floats, variances: Floats, total: float
    ) -> "GapModel":
        """Return the likeliest model for these leading eigenpairs and this total variance."""
        left = np.count_nonzero(gains) - len(variances)
        noise = max(
            (total - variances.sum()) / left if left > 0 else 0, _LEAST_NOISE * variances[0]
        )
        loadings = vectors * np.sqrt(np.maximum(variances - noise, 0)) * (gains > 0)[:, None]
        return cls(mean, gains, loadings, float(noise) or 1.0)

    def distance_to(self, other: "GapModel") -> float:
        """Return the spectral norm of the difference in W Wᵀ, as a share of our λ₁."""
        both = np.linalg.qr(np.hstack([self.loadings, other.loadings]), mode="r")
        ours, theirs = (part @ part.T for part in np.hsplit(both, 2))
        return float(np.linalg.norm(ours - theirs, 2) / (np.linalg.norm(ours, 2) + self.noise))

    def filled(self, block: Block, spread: Spread | None = None) -> Block:
        """Return a float64 copy of `block` without gaps, and tell `spread` what they leave open."""
        sparse = is_sparse(block)
        copy = with_values(block, block.data.copy()) if sparse else block.astype(np.float64)
        for cut in tiles(0, block.shape[0], _rows_at_once(*self.loadings.shape)):
            stored = (
                copy.data[copy.indptr[cut.start] : copy.indptr[cut.stop]] if sparse else copy[cut]
            )
            if (found := np.isnan(stored)).any():
                rows = copy[cut].toarray() if sparse else stored
                gaps = np.isnan(rows)
                stored[found] = self._expected(rows, gaps, cut.start, spread)[gaps]
        return copy

    @np.errstate(all="ignore")
    def _expected(self, rows: Floats, gaps: Array, first: int, spread: Spread | None) -> Floats:
        """Return the conditional mean of every value, for the rows that have a gap with a gain."""
        loadings, expected = self.loadings, np.tile(self.mean, (len(rows), 1))
        gappy = np.flatnonzero(gaps[:, self.gains > 0].any(axis=1))
        gaps, units = (
            gaps[gappy],
            np.divide(1, self.gains, out=0 * self.gains, where=self.gains > 0),
        )
        # An infinity must stay the only fault of its row, for the error to name it.
        scaled = np.nan_to_num((rows[gappy] - self.mean) * self.gains, posinf=0, neginf=0)
        precision = (loadings.T * ~gaps[:, None]) @ loadings + self.noise * np.eye(
            loadings.shape[1]
        )
        root = np.linalg.inv(np.linalg.cholesky(precision))  # rootᵀ root is the inverse of that
        factors = root.transpose(0, 2, 1) @ (root @ (loadings.T @ scaled[..., None]))
        expected[gappy] += (loadings @ factors)[..., 0] * units
        if spread and gappy.size:
            sizes = gaps * (np.sqrt(self.noise) * units)
            spread(first + gappy, root @ loadings.T * sizes[:, None], sizes)
        return expected


def filling_bytes(columns: int, count: int) -> int:
    """Return the memory that `GapModel.filled` takes, besides its copy."""
    return 8 * _rows_at_once(columns, count) * (columns * (3 * count + 8) + 4 * count**2)


def _rows_at_once(columns: int, count: int) -> int:
    return max(_VALUES_AT_ONCE // (columns * (count + 2)), 1)
