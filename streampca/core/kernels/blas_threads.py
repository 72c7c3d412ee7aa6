"""This module keeps BLAS to one thread.

Its own threading changes the last bits with the thread count, is slower here than one call for
each worker, and in OpenBLAS has crashed on a wide `syrk` (numpy issue 19685).
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import scipy.linalg  # noqa: F401 (loads NumPy's BLAS and SciPy's, so that both are found)
from threadpoolctl import ThreadpoolController

_LIBRARIES = ThreadpoolController().select(user_api="blas").lib_controllers
_PER_THREAD = [
    library
    for library in _LIBRARIES
    if library.internal_api == "mkl" or getattr(library, "threading_layer", None) == "openmp"
]
_PROCESS_WIDE = [library for library in _LIBRARIES if library not in _PER_THREAD]

# On these processors, small products are done without packing their operands.
HAS_SMALL_KERNELS = bool(_LIBRARIES) and all(
    getattr(library, "architecture", None) in ("SkylakeX", "Cooperlake", "SapphireRapids")
    for library in _LIBRARIES
)

_lock = threading.Lock()
_holders: list[list[int]] = []  # the process-wide limits that each holder found


@contextmanager
def single_thread() -> Iterator[None]:
    """Limit BLAS to one thread for the length of a `with` block.

    A process-wide limit is put back only when the last thread that needs it leaves.
    """
    with _lock:
        _holders.append(_swap_limits(_PROCESS_WIDE))
    own = _swap_limits(_PER_THREAD)
    try:
        yield
    finally:
        _swap_limits(_PER_THREAD, own)
        with _lock:
            _swap_limits(_PROCESS_WIDE, _holders.pop())


def limit_this_thread() -> None:
    """Limit BLAS in a new thread, since some libraries do not carry `single_thread` over to it."""
    _swap_limits(_PER_THREAD)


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
