"""Probabilistic PCA (Tipping and Bishop, 1999), as scikit-learn's `PCA` defines it."""

from dataclasses import dataclass

import numpy as np

from streampca.core.arrays import Floats
from streampca.core.model.data import Model, knows_spectrum


def noise_variance(model: Model) -> float:
    """The mean of the variances that were not kept."""
    left = min(max(int(model.total_weight), model.rows), len(model.mean)) - model.n_components
    unknown = 0 if knows_spectrum(model) else max(model.total_variance - model.spectrum.sum(), 0)
    return float((model.spectrum[model.n_components :].sum() + unknown) / left) if left > 0 else 0.0


@dataclass(frozen=True)
class Gaussian:
    """With `variances` along the components, and `noise` in every other direction."""

    components: Floats
    variances: Floats
    noise: float
    floor: float  # which variances are raised to where they divide

    @classmethod
    def of(cls, model: Model, noise: float) -> "Gaussian":
        """When whitening, scikit-learn scales the components by their spread here as well."""
        excess = np.maximum(model.explained_variance - noise, 0)
        excess *= model.explained_variance if model.options["whiten"] else 1
        floor = max(model.rounding_floor, float(np.finfo(np.float64).tiny) ** 0.5)
        return cls(model.components, excess + noise, noise, floor)

    def covariance(self) -> Floats:
        return self._matrix(self.variances, self.noise)

    def precision(self) -> Floats:
        return self._matrix(1 / self._divisors, 1 / self._noise_divisor if self._rest else 0)

    def log_densities(self, scores: Floats, residuals: Floats) -> Floats:
        """From unwhitened scores, and the squared lengths of what they leave."""
        distances = scores**2 @ (1 / self._divisors)
        if self._rest:
            distances += residuals / self._noise_divisor
        volume = np.log(self._divisors).sum() + self._rest * np.log(self._noise_divisor)
        return -(distances + volume + self.components.shape[1] * np.log(2 * np.pi)) / 2  # type: ignore[no-any-return]

    @property
    def _rest(self) -> int:
        return int(self.components.shape[1] - len(self.components))

    @property
    def _divisors(self) -> Floats:
        return np.maximum(self.variances, self.floor)

    @property
    def _noise_divisor(self) -> float:
        return max(self.noise, self.floor)

    def _matrix(self, along: Floats, elsewhere: float) -> Floats:
        matrix = (self.components.T * (along - elsewhere)) @ self.components
        matrix[np.diag_indices_from(matrix)] += elsewhere
        return matrix
