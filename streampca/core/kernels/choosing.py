"""This module chooses the kernel, by what was built and what the CPU can run."""

import os

from streampca.core.kernels.by_blas import BlasKernel
from streampca.core.kernels.gram import PanelMap
from streampca.core.kernels.kernel import Kernel
from streampca.errors import InputError

try:
    from streampca.core.kernels import compiled
except ImportError:  # it was installed without a compiler
    _USABLE, _FASTEST = (BlasKernel.name,), BlasKernel.name
else:
    _USABLE = (*dict.fromkeys(compiled.NAMES), BlasKernel.name)  # type: ignore[assignment]
    _FASTEST = compiled.NAMES[0] if compiled.BEATS_BLAS else BlasKernel.name


def usable_kernels() -> tuple[str, ...]:
    """Return the names that STREAMPCA_KERNEL may have here."""
    return _USABLE


def kernel_name() -> str:
    """Return the name of the kernel that this process uses."""
    name = os.environ.get("STREAMPCA_KERNEL") or _FASTEST
    if name not in _USABLE:
        why = (
            "on this CPU" if len(_USABLE) > 1 else "since streampca was built without a C compiler"
        )
        raise InputError(
            f"STREAMPCA_KERNEL is {name!r}, and no such kernel can run {why}. Unset it, or choose "
            f"from {', '.join(_USABLE)}."
        )
    return name


def is_compiled() -> bool:
    """Tell whether this process uses a compiled kernel. All of those give the same bits."""
    return kernel_name() != BlasKernel.name


def new_kernel(panel_map: PanelMap = map) -> Kernel:
    """Return a kernel for the calling thread. Its buffers last as long as it does."""
    name = kernel_name()
    if name == BlasKernel.name:
        return BlasKernel(panel_map)
    return compiled.CompiledKernel(name, panel_map)
