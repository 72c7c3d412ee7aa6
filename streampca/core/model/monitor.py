"""How odd a row is: along the components (Hotelling's T²), and away from them (SPE)."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from streampca.core.arrays import Floats

MEASURES = ("t2", "spe")


@dataclass(frozen=True, eq=False)
class Monitor:
    """What takes a projection's shifted rows and its scores to the two measures."""

    remainder: Floats  # of each column's mean
    gains: Floats  # that take each centred column to the covariance
    # For each component, what takes a squared score to a squared length, and to its part of T².
    # Both are zero below the rounding floor, so that a step along such a component counts as SPE.
    to_length: Floats
    to_t2: Floats
    limits: Mapping[str, float]
    confidence: float
    rotation: Floats | None = None  # that the scores have had

    def squares(self, scores: Floats) -> Floats:
        return (scores if self.rotation is None else scores @ self.rotation.T) ** 2

    def measures(self, squared_lengths: Floats, scores: Floats) -> dict[str, Floats]:
        squares = self.squares(scores)
        spe = squared_lengths - squares @ self.to_length
        rounding = 4 * len(self.gains) * np.finfo(np.float64).eps * squared_lengths
        return {"t2": squares @ self.to_t2, "spe": np.where(spe < rounding, 0, spe)}


@dataclass(frozen=True, eq=False)
class Diagnostics:
    """From `Model.diagnostics`. A row that is masked or dropped has NaN."""

    t2: Floats
    spe: Floats
    t2_limit: float
    spe_limit: float
    confidence: float

    @property
    def outliers(self) -> NDArray[np.bool_]:
        """For each row, whether it is past either limit."""
        return (self.t2 > self.t2_limit) | (self.spe > self.spe_limit)


@dataclass(frozen=True, eq=False)
class Contributions:
    """From `Model.contributions`. They are never negative, and add up to each row's measure."""

    t2: Floats
    spe: Floats
