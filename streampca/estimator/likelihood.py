"""This is probabilistic PCA (Tipping and Bishop, 1999), as scikit-learn's `PCA` defines it."""

import numpy as np

from streampca.core.arrays import Floats
from streampca.core.model.data import Model, knows_spectrum, residual_floor


def noise_variance(model: Model) -> float:
    """Return the mean of the variances that were not kept."""
    left = min(max(int(model.total_weight), model.rows), len(model.mean)) - model.n_components
    unknown = 0 if knows_spectrum(model) else max(model.total_variance - model.spectrum.sum(), 0)
    return float((model.spectrum[model.n_components :].sum() + unknown) / left) if left > 0 else 0.0


class Gaussian:
    """This distribution has `variances` along the components, and `noise` in other directions.

    Where they divide, both are raised to a floor, which is at least the model's rounding floor.
    When whitening, scikit-learn scales the components by their spread here as well.
    """

    def __init__(self, model: Model, noise: float) -> None:
        excess = np.maximum(model.explained_variance - noise, 0)
        if model.options["whiten"]:
            excess *= model.explained_variance
        self.components, self.variances, self.noise = model.components, excess + noise, noise
        least = float(np.finfo(np.float64).tiny) ** 0.5
        floor, is_known = max(residual_floor(model), least), self.variances > model.rounding_floor
        self._divisors = np.maximum(self.variances, np.where(is_known, least, floor))
        self._noise_divisor = max(noise, floor)
        self._noise_axes = model.components.shape[1] - len(model.components)

    def covariance(self) -> Floats:
        return self._matrix(self.variances, self.noise)

    def precision(self) -> Floats:
        return self._matrix(1 / self._divisors, 1 / self._noise_divisor if self._noise_axes else 0)

    def log_densities(self, scores: Floats, residuals: Floats) -> Floats:
        """Return each row's log-density, from its unwhitened scores and its squared residual."""
        distances = scores**2 @ (1 / self._divisors)
        if self._noise_axes:
            distances += residuals / self._noise_divisor
        volume = np.log(self._divisors).sum() + self._noise_axes * np.log(self._noise_divisor)
        return -(distances + volume + self.components.shape[1] * np.log(2 * np.pi)) / 2  # type: ignore[no-any-return]

    def _matrix(self, along: Floats, elsewhere: float) -> Floats:
        """Return the n × n matrix with these eigenvalues along the components and elsewhere."""
        matrix = (self.components.T * (along - elsewhere)) @ self.components
        matrix[np.diag_indices_from(matrix)] += elsewhere
        return matrix
