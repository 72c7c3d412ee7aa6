"""The BLAS libraries of NumPy and SciPy: loading the second, and keeping both to one thread.

BLAS's own threading changes the last bits with the thread count, is slower here than one call for
each worker, and in OpenBLAS has crashed on a wide `syrk` (numpy issue 19685).

SciPy takes a fifth of a small command's time to load, and most small jobs do not need it. So
modules import just `scipy`, which loads a subpackage on its first use, and call `scipy.linalg` only
under `with_lapack`.
"""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np  # noqa: F401 (it loads the first BLAS, which the controller must find)
from threadpoolctl import ThreadpoolController

_SCIPY_BYTES = 25_000_000


class _Loaded(NamedTuple):
    """The controllers of the BLAS libraries in this process, by how far a limit reaches."""

    per_thread: Sequence[Any]
    process_wide: Sequence[Any]

    @classmethod
    def now(cls) -> "_Loaded":
        libraries = ThreadpoolController().select(user_api="blas").lib_controllers
        per_thread = [
            each
            for each in libraries
            if each.internal_api == "mkl" or getattr(each, "threading_layer", None) == "openmp"
        ]
        return cls(per_thread, [each for each in libraries if each not in per_thread])


_loaded = _Loaded.now()
_lock, _this_thread = threading.Lock(), threading.local()
_found = defaultdict[str, list[int]](list)  # the limit that each holder found, by library

# On these processors, small products are done without packing their operands.
HAS_SMALL_KERNELS = any(_loaded) and all(
    getattr(library, "architecture", None) in ("SkylakeX", "Cooperlake", "SapphireRapids")
    for library in (*_loaded.per_thread, *_loaded.process_wide)
)


@cache
def load_scipy() -> None:
    """Load the parts of SciPy that jobs use. Each later `single_thread` limits its BLAS too."""
    global _loaded
    for name in ("scipy.linalg", "scipy.sparse"):
        import_module(name)
    _loaded = _Loaded.now()


def unloaded_bytes() -> int:
    """Return the memory that `load_scipy` may yet take."""
    return 0 if load_scipy.cache_info().currsize else _SCIPY_BYTES


@contextmanager
def with_lapack() -> Iterator[None]:
    """Have `scipy.linalg` loaded, and on one thread, for the length of a block or a function."""
    load_scipy()
    with single_thread():
        yield


@contextmanager
def single_thread() -> Iterator[None]:
    """Limit BLAS to one thread for the length of a `with` block.

    A process-wide limit is put back only when the last thread that needs it leaves.
    """
    limited = per_thread, process_wide = _loaded
    if (earlier := getattr(_this_thread, "limited", None)) is limited:
        yield
        return
    with _lock:
        for library, limit in zip(process_wide, _swap_limits(process_wide), strict=True):
            _found[library.filepath].append(limit)
    own, _this_thread.limited = _swap_limits(per_thread), limited
    try:
        yield
    finally:
        _this_thread.limited = earlier
        _swap_limits(per_thread, own)
        with _lock:
            _swap_limits(process_wide, [_found[each.filepath].pop() for each in process_wide])


def limit_this_thread() -> None:
    """Limit BLAS in a new thread, since some libraries do not carry `single_thread` over to it."""
    _swap_limits(_loaded.per_thread)


def _swap_limits(libraries: Sequence[Any], limits: Sequence[int] | None = None) -> list[int]:
    """Give the libraries these `limits`, or 1 each, and return the limits that were in force."""
    found = [library.get_num_threads() for library in libraries]
    for library, limit in zip(libraries, limits or [1] * len(libraries), strict=True):
        # threadpoolctl silently ignores every thread but the first to limit OpenBLAS.
        release = getattr(library, "clear_controlling_thread", lambda force: None)
        release(force=True)
        library.set_num_threads(limit)
        release(force=True)
    return found
