"""The model that scikit-learn's `PCA` would hold, and the Gaussian that it stands for."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from streampca.core.arrays import Floats
from streampca.core.model.data import knows_spectrum, residual_floor
from streampca.core.reductions.moments import Moments
from streampca.core.solve.iterative import orthonormalise
from streampca.core.solve.scaling import orient
from streampca.engine import machine
from streampca.engine.observer import Collecting, Observer
from streampca.errors import InputError
from streampca.findings import DOUBTS, DOUBTS_OF_NUMBERS
from streampca.fitting.direct import fitted_directly
from streampca.model import Model, public
from streampca.options.parsing import called_from_python, parse_options
from streampca.options.table import Options, accepted_by
from streampca.verbs import fitting, merging
from streampca.verbs.job import Caller, Outcome

_OF_FIT, _OF_MERGE = accepted_by("fit"), accepted_by("merge")


@called_from_python
def solved(data: Any, options: Mapping[str, Any]) -> Model:
    """Fit a model to data or to `Moments`. Unlike elsewhere, `n_components` may be 0."""
    wanted = options["n_components"]
    given = {**options, "n_components": 1 if wanted == 0 else wanted}
    if isinstance(data, Moments):
        given |= {"workers": None, "dataset": None}
        model = _by_verb(partial(merging.merge, [data]), parse_options(given, _OF_MERGE))
    elif direct := fitted_directly(data, checked := parse_options(given, _OF_FIT)):
        model = public(direct)
    else:
        model = _by_verb(partial(fitting.fit, data), checked)
    count = model.n_components if wanted != 0 else 0
    if wanted is None and model.moments:  # a row of weight 3 is three rows
        count = max(count, min(int(model.total_weight), len(model.mean)))
    return _with_count(model, count)


def _by_verb(verb: Callable[..., object], options: Options) -> Model:
    """Run a verb. scikit-learn takes `X` as it is, and only warns if it doubts its arithmetic."""
    observer, allowing = Collecting(quiet=True), options.updated({"allow": tuple(DOUBTS)})
    result = verb(None, allowing, Caller(observer, machine.resident_bytes()))
    assert isinstance(result, Outcome)
    recorded = {name: each for name, each in result.model.options.items() if name != "allow"}
    model = public(replace(result.model, options=recorded))
    if len(model.mean) < len(model.selection):
        raise InputError(
            "X has columns that are NaN in every row. Remove them, or use streampca.fit, which "
            "leaves them out."
        )
    doubts = (each for each in observer.facts.values() if each.name in DOUBTS_OF_NUMBERS)
    Observer(quiet=True).mind(*observer.warnings.values(), *doubts)
    return model


def _with_count(model: Model, count: int) -> Model:
    """Return the model with exactly `count` components.

    Components with no variance are arbitrary, so they are made to depend on the others alone.
    """
    rank = min(int((~model.below_floor).sum()), count)
    if rank == count == model.n_components:
        return model
    filler = np.random.default_rng(0).standard_normal((count - rank, len(model.mean)))
    components = np.concatenate([model.components[:rank], filler])
    if count > rank:
        orthonormalise(components)
        orient(components)
        components[:rank] = model.components[:rank]

    def resized(values: Any) -> Any:
        return np.append(values, np.zeros(count))[:count]

    return replace(
        model,
        components=components,
        explained_variance=resized(model.explained_variance),
        explained_variance_ratio=resized(model.explained_variance_ratio),
        spectrum=np.append(model.spectrum, np.zeros(max(count - len(model.spectrum), 0))),
    )


def noise_variance(model: Model) -> float:
    """Return the mean of the variances that were not kept."""
    left = min(max(int(model.total_weight), model.rows), len(model.mean)) - model.n_components
    unknown = 0 if knows_spectrum(model) else max(model.total_variance - model.spectrum.sum(), 0)
    return float((model.spectrum[model.n_components :].sum() + unknown) / left) if left > 0 else 0.0


class Gaussian:
    """Probabilistic PCA (Tipping and Bishop, 1999), as scikit-learn's `PCA` defines it.

    It has `variances` along the components, and `noise` in other directions. Where they divide,
    both are raised to a floor, which is at least the model's rounding floor. When whitening,
    scikit-learn scales the components by their spread here as well.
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
