"""Exact PCA for data larger than memory. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from streampca.errors import (
    InputError,
    OutputBusyError,
    RunError,
    StreamPCAError,
    StreamPCAWarning,
)
from streampca.version import __version__

if TYPE_CHECKING:
    from streampca.api import Model, Moments, annotate, fit, inverse, load, merge, reduce, transform

__all__ = [
    "InputError",
    "Model",
    "Moments",
    "OutputBusyError",
    "RunError",
    "StreamPCAError",
    "StreamPCAWarning",
    "__version__",
    "annotate",
    "fit",
    "inverse",
    "load",
    "merge",
    "reduce",
    "transform",
]


def __getattr__(name: str) -> Any:
    # NumPy, SciPy and h5py take most of a second to import, which `--help` must not pay.
    if name in __all__:
        return getattr(import_module("streampca.api"), name)
    raise AttributeError(f"module 'streampca' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
