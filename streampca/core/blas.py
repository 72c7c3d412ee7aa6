"""BLAS calls that accumulate in place and release the GIL.

`scipy.linalg.blas` holds the GIL and `a.T @ a` cannot accumulate, so these go through the
function pointers that SciPy exports for Cython.
"""

import ctypes
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from scipy.linalg import cython_blas

from streampca.core.arrays import Array

# SciPy can be built with 32-bit or 64-bit BLAS integers. They are passed by address and only
# read, and on a little-endian machine a 64-bit integer is also the same number in 32 bits.
_Integer = ctypes.c_int64 if sys.byteorder == "little" else ctypes.c_int


def syrk(rows: Array, out: Array, alpha: float, beta: float) -> None:
    """Lower triangle of `out` = alpha · rowsᵀ rows + beta · out. `out` is column-major."""
    depth, width = rows.shape
    assert out.shape == (width, width)
    row_major, stride = _layout(rows)
    _call("syrk", out, b"L", b"N" if row_major else b"T", width, depth, alpha, rows, stride, beta)


def gemm(left: Array, right: Array, out: Array, alpha: float, beta: float) -> None:
    """`out` = alpha · leftᵀ right + beta · out. `out` is column-major."""
    assert out.shape == (left.shape[1], right.shape[1])
    assert len(left) == len(right)
    left_row_major, left_stride = _layout(left)
    right_row_major, right_stride = _layout(right)
    transposes = b"N" if left_row_major else b"T", b"T" if right_row_major else b"N"
    operands = left, left_stride, right, right_stride
    _call("gemm", out, *transposes, *out.shape, len(left), alpha, *operands, beta)


def _layout(matrix: Array) -> tuple[bool, int]:
    """Whether `matrix` is row-major, and its leading dimension."""
    row_step, column_step = (stride // matrix.itemsize for stride in matrix.strides)
    if column_step == 1 and row_step >= matrix.shape[1]:
        return True, row_step
    assert row_step == 1
    assert column_step >= matrix.shape[0]
    return False, column_step


def _call(name: str, out: Array, *arguments: bytes | int | float | Array) -> None:
    assert out.strides[0] == out.itemsize
    prefix, real = ("d", ctypes.c_double) if out.dtype == np.float64 else ("s", ctypes.c_float)
    addresses: list[Any] = []
    for argument in (*arguments, out, out.strides[1] // out.itemsize):
        if isinstance(argument, np.ndarray):
            assert argument.dtype == out.dtype
            addresses.append(argument.ctypes.data)
        elif isinstance(argument, bytes):
            addresses.append(argument)
        elif isinstance(argument, int):
            addresses.append(ctypes.byref(_Integer(argument)))
        else:
            addresses.append(ctypes.byref(real(argument)))
    _routine(prefix + name, len(addresses))(*addresses)


@cache
def _routine(name: str, n_arguments: int) -> Callable[..., None]:
    capsule = cython_blas.__pyx_capi__[name]
    get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    signature = get_name(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    address = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, signature)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * n_arguments)(address)
