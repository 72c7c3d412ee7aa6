"""These BLAS calls accumulate in place and release the GIL.

`scipy.linalg.blas` holds the GIL and `a.T @ a` cannot accumulate, so these go through the
function pointers that SciPy exports for Cython.
"""

import ctypes
import sys
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import numpy as np
from scipy.linalg import cython_blas

from streampca.core.arrays import Array
from streampca.core.kernels.blas_threads import HAS_SMALL_KERNELS

# SciPy can be built with 32-bit or 64-bit BLAS integers. They are passed by address and only
# read, and on a little-endian machine a 64-bit integer is also the same number in 32 bits.
_Integer = ctypes.c_int64 if sys.byteorder == "little" else ctypes.c_int

_SLAB_ROWS, _LARGEST_SMALL_PRODUCT = 16, 1_000_000
_FEWEST_FOR_GER = 16_384  # values. Below that, the call costs more than it saves.


def syrk(rows: Array, out: Array, alpha: float, beta: float) -> None:
    """Set the lower triangle of the column-major `out` to alpha · rowsᵀ rows + beta · out."""
    depth, width = rows.shape
    assert out.shape == (width, width)
    row_major, stride = _layout(rows)
    _call("syrk", out, b"L", b"N" if row_major else b"T", width, depth, alpha, rows, stride, beta)


def gemm(left: Array, right: Array, out: Array, alpha: float, beta: float) -> None:
    """Set the column-major `out` to alpha · leftᵀ right + beta · out."""
    assert out.shape == (left.shape[1], right.shape[1])
    assert len(left) == len(right)
    left_row_major, left_stride = _layout(left)
    right_row_major, right_stride = _layout(right)
    transposes = b"N" if left_row_major else b"T", b"T" if right_row_major else b"N"
    operands = left, left_stride, right, right_stride
    _call("gemm", out, *transposes, *out.shape, len(left), alpha, *operands, beta)


def subtract_row(values: Array, row: Array, out: Array) -> None:
    """Set `out` to `values - row`, worked out in the type of `row`.

    `out` must be contiguous, in either order.
    """
    if out.dtype != row.dtype or out.size < _FEWEST_FOR_GER or min(out.shape) == 1:
        np.subtract(values, row, out=out, dtype=row.dtype)
        return
    # A rank-one update by ones gives the same bits as NumPy's broadcasting, in half the time.
    np.copyto(out, values)
    row, ones = np.ascontiguousarray(row), _ones(len(out), out.dtype)
    target, down, across = (out.T, row, ones) if out.flags.c_contiguous else (out, ones, row)
    _call("ger", target, *target.shape, -1.0, down, 1, across, 1)


def column_sums(rows: Array) -> Array:
    """Sum each column of the contiguous `rows`. NumPy's product with a vector holds the GIL."""
    (count, columns), ones = rows.shape, _ones(len(rows), rows.dtype)
    layout = (b"N", columns, count) if rows.flags.c_contiguous else (b"T", count, columns)
    sums = np.zeros(columns, rows.dtype)
    _call("gemv", sums, *layout, 1.0, rows, layout[1], ones, 1, 0.0)
    return sums


def matmul(rows: Array, matrix: Array, out: Array) -> None:
    """Set the row-major `out` to `rows @ matrix`. It is tuned for a narrow `matrix`."""
    whole = len(rows) - len(rows) % _SLAB_ROWS
    is_small = 0 < _SLAB_ROWS * matrix.size <= _LARGEST_SMALL_PRODUCT
    if not (HAS_SMALL_KERNELS and is_small and rows.flags.c_contiguous):
        whole = 0
    if whole:  # in slabs that OpenBLAS takes as they lie, since packing them costs a third
        slabs, results = (a[:whole].reshape(-1, _SLAB_ROWS, a.shape[1]) for a in (rows, out))
        np.matmul(slabs, matrix, out=results)
    np.matmul(rows[whole:], matrix, out=out[whole:])


@lru_cache(4)
def _ones(length: int, dtype: np.dtype[Any]) -> Array:
    return np.ones(length, dtype)


def _layout(matrix: Array) -> tuple[bool, int]:
    """Return whether `matrix` is row-major, and its leading dimension."""
    row_step, column_step = (stride // matrix.itemsize for stride in matrix.strides)
    if column_step == 1 and row_step >= matrix.shape[1]:
        return True, row_step
    assert row_step == 1
    assert column_step >= matrix.shape[0]
    return False, column_step


def _call(name: str, out: Array, *arguments: bytes | int | float | Array) -> None:
    """Call the BLAS routine `name` in the precision of `out`.

    `out` is passed after `arguments`, followed by its leading dimension or its step.
    """
    kind, size = out.dtype.char, out.itemsize
    assert out.ndim == 1 or out.strides[0] == size
    addresses: list[Any] = []
    for argument in (*arguments, out, out.strides[-1] // size):
        if isinstance(argument, np.ndarray):
            assert argument.dtype.char == kind
            addresses.append(argument.ctypes.data)
        else:
            addresses.append(_constant(argument, kind))
    _routine(("d" if kind == "d" else "s") + name, len(addresses))(*addresses)


@lru_cache(1024, typed=True)
def _constant(value: bytes | int | float, kind: str) -> Any:
    """Return a scalar as BLAS takes it, by reference.

    These are cached because making them is a good part of the time for which a call holds the GIL.
    """
    if isinstance(value, bytes):
        return value
    real = ctypes.c_double if kind == "d" else ctypes.c_float
    return ctypes.byref(_Integer(value) if isinstance(value, int) else real(value))


@cache
def _routine(name: str, n_arguments: int) -> Callable[..., None]:
    """Wrap SciPy's pointer to the BLAS routine `name` as a function that releases the GIL."""
    capsule = cython_blas.__pyx_capi__[name]
    get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    signature = get_name(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    address = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, signature)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * n_arguments)(address)
