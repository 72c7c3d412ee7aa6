"""The choice of PyTorch's device for a job's products, and the memory that they take there.

Nothing here imports PyTorch until a device is opened, so a job on the CPU never does, and nor does
a process whose Dask workers have the cards.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any, NamedTuple

from streampca import wording
from streampca.core.arrays import TileSize
from streampca.errors import InputError, StreamPCAError, missing_extra

TORCH_DEVICES = {"cuda": "cuda", "torch": "cpu"}  # by the kernel's name

_FLOAT64_COPIES = 4  # of a tile and its results: as stored, shifted, and two temporaries
_STAGED_BYTES = 16  # for each value, since PyTorch rounds pinned memory up to a power of two
_WORKSPACE_BYTES = 64 << 20  # cuBLAS's for each thread, and the allocator's slack


@dataclass(frozen=True, eq=False)
class Device:
    """One job's use of a device. `is_here` is false where only its Dask workers use one."""

    kernel: str
    is_here: bool = True
    checked: set[str] = field(default_factory=set)  # the products that agreed with the CPU's
    current_map: list[Any] = field(default_factory=list)  # an `Affine`, and its arrays' tensors

    def __reduce__(self) -> tuple[Any, ...]:
        """Give another process none of that, since it has another card."""
        return Device, (self.kernel, self.is_here)

    @classmethod
    def asked_for(cls, option: str, is_here: bool = True) -> "Device | None":
        """Return the device that `--device` or STREAMPCA_KERNEL names, if either does."""
        name = option if option != "cpu" else os.environ.get("STREAMPCA_KERNEL")
        return cls(name, is_here) if name in TORCH_DEVICES else None

    def open(self) -> int:
        """Load the device's libraries, or refuse it. Return the bytes that it has free."""
        try:
            return int(tensors().memory_of(TORCH_DEVICES[self.kernel])[0])
        except (ImportError, OSError, RuntimeError) as error:
            if isinstance(error, StreamPCAError):
                raise
            raise InputError(
                f"PyTorch cannot use the GPU: {str(error).splitlines()[0].rstrip('.')}. Check "
                "nvidia-smi and PyTorch's install, or give --device cpu."
            ) from error

    def for_a_pass(self) -> "Device":
        """Return the same device, without the map of an earlier pass."""
        return replace(self, current_map=[])


class DeviceBytes(NamedTuple):
    """What one worker's products take: for staging in this process, and on the device."""

    staging: int = 0
    held: int = 0


_chosen: ContextVar[Device | None] = ContextVar("device", default=None)


def current_device() -> Device | None:
    return _chosen.get() or Device.asked_for("cpu")


@contextmanager
def using(device: Device | None) -> Iterator[None]:
    """Have this thread's kernels use `device` for the length of a `with` block."""
    token = _chosen.set(device)
    try:
        yield
    finally:
        _chosen.reset(token)


def device_bytes(tiles: TileSize, results: int, arrays_bytes: int, has_gram: bool) -> DeviceBytes:
    """Count for tiles with `results` values a row, beside sums and matrices of `arrays_bytes`."""
    if not (current_device() and (tiles.dense or has_gram)):  # sparse rows go only to a Gram matrix
        return DeviceBytes()
    values = tiles.rows * (tiles.columns + results)
    held = 8 * _FLOAT64_COPIES * values + arrays_bytes + _WORKSPACE_BYTES
    staged = values if tiles.dense else 2 * (tiles.sparse_values or 0) + tiles.dense_part(0.25)
    strip = min(arrays_bytes, 8 * values)  # of a Gram matrix on its way back
    return DeviceBytes(_STAGED_BYTES * staged + (strip if has_gram else 2 * arrays_bytes), held)


def tensors() -> ModuleType:
    """Import the module that needs PyTorch."""
    try:
        from streampca.core.kernels import tensors as module
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise missing_extra(
            "--device cuda runs on PyTorch, which is not installed. It", "gpu"
        ) from None
    return module


def too_small(needed: int, free: int) -> InputError:
    """Return the refusal of a job that the card has no room for."""
    return InputError(
        f"This job needs {wording.size(needed)} on the GPU, which has {wording.size(free)} free. "
        "Free some, use fewer columns or Dask threads, or give --device cpu."
    )
