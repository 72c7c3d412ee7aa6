"""Old module names for classes that have moved, since a pickle names each class by its module."""

import sys
from functools import partial
from importlib import import_module
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

# For each module that released pickles name, the present location of each class.
_MOVED = {
    "streampca.core.model": {"Model": "model:Model", "Origin": "core.model.data:Origin"},
    "streampca.core.moments": {"Moments": "core.reductions.moments:Moments"},
    "streampca.core.columns": {
        name: f"core.labels.columns:{name}" for name in ("Columns", "Coordinate", "Grid")
    },
    "streampca.core.gauge": {
        name: f"core.model.diagnostics:{name}" for name in ("Contributions", "Diagnostics")
    },
    "streampca.core.steps": {
        "Steps": "core.prepare.steps:Steps",
        "Centring": "pickles:StoredStep",
        "Clipping": "pickles:StoredStep",
    },
    "streampca.core.design": {
        name: f"core.reductions.regression:{name}" for name in ("Covariate", "Design")
    },
    "streampca.core.least_squares": {"LeastSquares": "core.reductions.regression:LeastSquares"},
    "streampca.core.reductions.joint": {"JointMoments": "core.reductions.regression:JointMoments"},
    "streampca.core.model.monitor": {
        name: f"core.model.diagnostics:{name}" for name in ("Contributions", "Diagnostics")
    },
}


class StoredStep:
    """Holder of a pickled step's fields, from which `Steps` makes the step itself."""


def answer_to_moved_modules() -> None:
    """Make the old modules importable. Each imports a class only when it is asked for that."""
    import_module("streampca.core.model")  # it is a package now, so it must not be replaced
    for name in _MOVED:
        module = sys.modules.setdefault(name, ModuleType(name))
        vars(module)["__getattr__"] = partial(_moved_class, name)


def _moved_class(module: str, name: str) -> Any:
    if name not in _MOVED[module]:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return resolve_name(f"streampca.{_MOVED[module][name]}")
