"""Exact PCA of data larger than memory. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from streampca.errors import (
    InputError,
    OutputBusyError,
    RunError,
    StreamPCAError,
    StreamPCAWarning,
)
from streampca.pickles import answer_to_moved_modules as _answer_to_moved_modules
from streampca.version import __version__

if TYPE_CHECKING:
    from streampca.api import (
        annotate,
        calibrate,
        compare,
        export,
        fit,
        inverse,
        load,
        merge,
        prune,
        recall,
        reduce,
        relate,
        report,
        rollback,
        run,
        status,
        transform,
    )
    from streampca.core.reductions.moments import Moments
    from streampca.estimator import PCA, IncrementalPCA, TruncatedSVD
    from streampca.model import Model
    from streampca.plotting import (
        plot_biplot,
        plot_correlation_circle,
        plot_diagnostics,
        plot_loadings,
        plot_score_image,
        plot_scores,
        plot_scree,
        plot_time_series,
    )

__all__ = [
    "PCA",
    "IncrementalPCA",
    "InputError",
    "Model",
    "Moments",
    "OutputBusyError",
    "RunError",
    "StreamPCAError",
    "StreamPCAWarning",
    "TruncatedSVD",
    "__version__",
    "annotate",
    "calibrate",
    "compare",
    "export",
    "fit",
    "inverse",
    "load",
    "merge",
    "plot_biplot",
    "plot_correlation_circle",
    "plot_diagnostics",
    "plot_loadings",
    "plot_score_image",
    "plot_scores",
    "plot_scree",
    "plot_time_series",
    "prune",
    "recall",
    "reduce",
    "relate",
    "report",
    "rollback",
    "run",
    "status",
    "transform",
]

_answer_to_moved_modules()


def __getattr__(name: str) -> Any:
    # NumPy, SciPy and h5py take most of a second to import, which `--help` must not pay.
    if name in __all__:
        home = (
            "estimator"
            if name.endswith(("PCA", "SVD"))
            else "plotting"
            if "plot_" in name
            else "api"
        )
        return getattr(import_module(f"streampca.{home}"), name)
    raise AttributeError(f"module 'streampca' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
