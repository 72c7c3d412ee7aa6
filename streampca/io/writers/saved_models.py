"""Models are saved to targets and loaded from places, whole or not at all."""

import os
from collections.abc import Callable

from streampca.core.model.data import Model
from streampca.errors import InputError
from streampca.io.sources.source import reading
from streampca.io.writers.model_file import is_model, read_model, write_model
from streampca.storage import paths
from streampca.storage.disk import writing
from streampca.storage.places import Place
from streampca.storage.targets.claims import published, target_named
from streampca.storage.targets.target import Target, check_apart


def save_model(model: Model, path: str | os.PathLike[str], *, overwrite: bool) -> None:
    target = target_named(path)
    target.check_writable()
    check_apart([target], {origin.path for origin in model.inputs})
    publish_model(lambda: model, target, overwrite=overwrite)


def publish_model(make: Callable[[], Model], target: Target, *, overwrite: bool) -> Model:
    """Make a model, publish it whole at `target`, and return it.

    `make` is called only once the target is claimed, and known to be free.
    """
    with published(target, overwrite) as work:
        model = make()
        with writing(target):
            write_model(model, target.staged(work))
    return model


def load_model(place: Place, *, with_moments: bool = True) -> Model:
    if not place.is_file():
        raise InputError(
            f"{place} is absent or is not a model file. Give one that fit, reduce or merge wrote."
        )
    with reading(place), place.open() as file:
        return read_model(file, place, with_moments=with_moments)


def as_model(model: Model | str | os.PathLike[str], *, with_moments: bool = False) -> Model:
    """Return a model as it is, or read one from a path."""
    if isinstance(model, Model):
        return model
    if not isinstance(model, str | os.PathLike):
        raise InputError(
            f"A {type(model).__name__} is no model. Give a Model, a path, or an estimator's model_."
        )
    return load_model(paths.single(model), with_moments=with_moments)


def addresses_of(given: Model | str | os.PathLike[str], model: Model) -> set[str]:
    """Return the addresses of a model's inputs, and of its own file if it was `given` as one."""
    own = [] if isinstance(given, Model) else [paths.single(given).address]
    return {*own, *(origin.path for origin in model.inputs)}


def holds_model(place: Place) -> bool:
    """Tell whether `place` is a model file, from its attributes alone."""
    if not place.is_file():
        return False
    with reading(place), place.open() as file:
        return is_model(file)
