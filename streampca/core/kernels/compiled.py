"""The compiled kernel, which gives the same bits on every CPU, and the choice among all kernels."""

import os
import threading
from typing import TypeVar

import numpy as np

from streampca.core.arrays import Array, Block, Floats, Split, TileSize, carve, is_sparse, zeros
from streampca.core.kernels.blas import BlasKernel
from streampca.core.kernels.device import TORCH_DEVICES, current_device, tensors
from streampca.core.kernels.kernel import (
    Affine,
    Centring,
    Kernel,
    Lengths,
    PanelMap,
    flag_varying,
    panels,
)
from streampca.core.kernels.libraries import load_scipy
from streampca.errors import InputError

try:
    from streampca.core.kernels import _native
except ImportError:  # installed without a compiler
    _COMPILED: tuple[str, ...] = ()
    _FASTEST = BlasKernel.name
else:
    _COMPILED = _native.KERNELS
    _BEATS_BLAS = _COMPILED[0] != "portable" or _native.PORTABLE_IS_FAST
    _FASTEST = _COMPILED[0] if _BEATS_BLAS else BlasKernel.name
_USABLE = (*dict.fromkeys(_COMPILED), BlasKernel.name)
if BlasKernel.name in (_FASTEST, os.environ.get("STREAMPCA_KERNEL")):
    load_scipy()  # before any pass, whose limit on threads must cover its BLAS

_DENSE_PANEL_COLUMNS = 256
_Optional = TypeVar("_Optional", Array, Array | None)


_this_thread = threading.local()


def usable_kernels() -> tuple[str, ...]:
    """Return the names that STREAMPCA_KERNEL may have here, besides those that need PyTorch."""
    return _USABLE


def kernel_name(device: str = "cpu") -> str:
    """Return the name of the kernel that this process uses, with this `--device`."""
    name = device if device != "cpu" else os.environ.get("STREAMPCA_KERNEL") or _FASTEST
    if name not in _USABLE and name not in TORCH_DEVICES:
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
    return kernel_name() in _COMPILED


def new_kernel(panel_map: PanelMap = map) -> Kernel:
    """Return a kernel for the calling thread. Its buffers last as long as it does."""
    name, device = kernel_name(), current_device()
    name = _FASTEST if name in TORCH_DEVICES else name
    host = BlasKernel(panel_map) if name == BlasKernel.name else CompiledKernel(name, panel_map)
    return tensors().TorchKernel(device, host) if device and device.is_here else host


class CompiledKernel(Kernel):
    """Kernel in C that walks each tile once, with the instruction set called `name`."""

    def __init__(self, name: str, panel_map: PanelMap = map) -> None:
        super().__init__(panel_map)
        self.name, self._index = name, _COMPILED.index(name)

    def gram_bytes(self, tiles: TileSize, mixed: bool) -> int:
        return 0

    def sum_columns(
        self, values: Array, shift: Floats | None = None, weights: Floats | None = None
    ) -> Floats:
        sums, rows = np.zeros(values.shape[1]), (_readable(values), _flat(shift), _flat(weights))
        _native.sum_columns(self._index, _scratch(), *rows, sums)
        return sums

    def add_gram(
        self,
        gram: Floats,
        values: Array,
        shift: Floats | None = None,
        weights: Floats | None = None,
        *,
        sign: int = 1,
        mixed: bool = False,
    ) -> Floats:
        arithmetic = _native.IN_FLOAT64
        if weights is None and values.itemsize == 1:
            arithmetic = _native.IN_INTEGERS
        elif weights is None and mixed:
            arithmetic = _native.IN_FLOAT32
        sums = np.zeros(len(gram))
        values, shift, weights = _readable(values), _flat(shift), _flat(weights)

        def fill(panel: slice) -> None:
            onwards = slice(panel.start, None)
            rows = values[:, onwards], None if shift is None else shift[onwards], weights
            results = gram[panel, onwards], sums[panel]
            _native.add_gram(self._index, _scratch(), *rows, *results, arithmetic, sign)

        list(self._panel_map(fill, panels(len(gram))))
        return sums

    def split(self, block: Block, scratch: Floats, fullest: float) -> Split:
        (rows, columns), whole = block.shape, _arrays_of(block)
        counts = np.zeros(columns, np.uint32)
        _native.count_by_column(*whole, counts)
        dense_columns = np.flatnonzero(counts > fullest * rows)
        dense = carve(scratch, (rows, dense_columns.size), np.float64)
        if not dense_columns.size:
            return Split(block, dense_columns, dense)
        dense[...] = 0
        positions = np.full(columns, -1, np.int32)
        positions[dense_columns] = np.arange(dense_columns.size)
        left = block.nnz - int(counts[dense_columns].sum())
        pointers = np.full(rows + 1, left, np.int32)
        rest = np.empty(left), np.empty(left, np.int32), pointers
        sparse = _unsigned(pointers), _unsigned(rest[1]), rest[0], columns
        _native.deal_columns(*whole, positions, *sparse, _unsigned(dense_columns), dense.ravel())
        return Split(type(block)(rest, shape=block.shape), dense_columns, dense)

    def add_split_gram(self, gram: Floats, tile: Split) -> Floats:
        columns, sparse = len(gram), _arrays_of(tile.sparse)
        dense, positions = tile.dense, _unsigned(tile.dense_columns)
        index = np.zeros(columns + 2, np.uint32), np.empty(2 * tile.sparse.nnz, np.uint64)
        _native.index_by_column(*sparse, *index)
        sums, magnitudes = np.zeros(columns), np.zeros(columns)

        def fill_sparse(panel: slice) -> None:
            given = *sparse, positions, dense.ravel(), *index, gram, panel.start, panel.stop
            _native.add_sparse_gram(self._index, *given, sums, magnitudes, np.zeros(columns))

        def fill_dense(panel: slice) -> None:
            onwards = slice(panel.start, None)
            products = np.zeros((len(positions[panel]), len(positions[onwards])))
            own_sums = np.zeros(len(products))
            given = _scratch(), dense[:, onwards], None, None, products, own_sums
            _native.add_gram(self._index, *given, _native.IN_FLOAT64, 1)
            _native.add_upper_at(gram, products, positions[onwards])
            sums[positions[panel]] = own_sums

        list(self._panel_map(fill_sparse, panels(columns)))
        firsts = range(0, len(positions), _DENSE_PANEL_COLUMNS)
        list(self._panel_map(fill_dense, [slice(at, at + _DENSE_PANEL_COLUMNS) for at in firsts]))
        flag_varying(gram, np.flatnonzero(magnitudes))
        return sums

    def multiply(self, rows: Floats, matrix: Floats, out: Floats) -> None:
        self.map_at_once(rows, Affine(matrix), out)

    def add_sparse_product(self, rows: Block, matrix: Floats, out: Floats) -> None:
        _native.add_sparse_product(self._index, *_arrays_of(rows), False, _flat(matrix), out)

    def add_transposed_product(
        self, rows: Block, matrix: Floats, out: Floats, shift: Floats | None = None
    ) -> None:
        if is_sparse(rows):
            _native.add_sparse_product(self._index, *_arrays_of(rows), True, _flat(matrix), out)
            return
        given = _scratch(), _readable(rows), _flat(shift), None
        for panel in panels(matrix.shape[1]) if matrix.size else ():
            _native.add_transposed_product(self._index, *given, matrix[:, panel], out[:, panel])

    def subtract_means(self, values: Array, by: Centring, out: Floats) -> tuple[Floats, Floats]:
        groups = None if by.groups is None else _unsigned(by.groups)
        gaps = None if by.gaps is None else by.gaps.ravel()
        totals = np.zeros(by.means.shape), np.zeros(values.shape[1])
        centring = _flat(by.means), groups, _flat(by.weights), gaps, *totals
        _native.subtract_means(self._index, _scratch(), _readable(values), *centring, out)
        return totals

    def squared_lengths(self, rows: Floats) -> Floats:
        count, columns = rows.shape
        lengths = Lengths(np.zeros(count), np.zeros(columns), np.ones(columns))
        self.map_at_once(rows, Affine(np.empty((columns, 0))), np.empty((count, 0)), lengths)
        return lengths.squares

    def unshuffle(self, planes: Array, out: Array) -> None:
        _native.unshuffle(self._index, planes, out.reshape(-1).view(np.uint8), out.itemsize)

    def widen(self, values: Array, out: Floats) -> Floats:
        _native.widen(self._index, _readable(values), np.reshape(out, -1, copy=False))
        return out

    def measure_rows(self, rows: Floats) -> Floats:
        found = np.empty((3, len(rows)))
        _native.measure_rows(self._index, _flat(rows), *found)
        return found

    def rescale_rows(self, rows: Floats, divisors: Floats, means: Floats | None = None) -> None:
        if rows.flags.c_contiguous:
            terms = np.zeros((2, len(rows))) if means is None else means
            _native.rescale_rows(self._index, rows, *map(_flat, (*terms, divisors)))
        else:
            super().rescale_rows(rows, divisors, means)

    def map_at_once(
        self, values: Array, affine: Affine, out: Array, lengths: Lengths | None = None
    ) -> bool:
        matrix, shift, bias, ignored = affine
        matrix = matrix if matrix.flags.aligned else matrix.copy()
        given = _readable(values), matrix, _flat(shift), _flat(bias), _flat(ignored), out
        squares, remainder, gains = lengths or (None, None, None)
        measuring = squares, _flat(remainder), _flat(gains)
        return _native.map_rows(self._index, _scratch(), *given, *measuring)


def _scratch() -> Array:
    """Return the buffer in which this thread packs its operands, as it would in BLAS."""
    if not hasattr(_this_thread, "scratch"):
        _this_thread.scratch = zeros((_native.SCRATCH_BYTES,), np.uint8)
    return _this_thread.scratch  # type: ignore[no-any-return]


def _readable(values: Array) -> Array:
    """Return `values`, rounded to float64 if they are longer. C reads all other types itself."""
    return values.astype(np.float64) if values.dtype.char == "g" else values


def _flat(array: _Optional) -> _Optional:
    """Return `array` contiguous and aligned. One that came from a Dask message may be neither."""
    if array is None or ((flags := array.flags).c_contiguous and flags.aligned):
        return array
    return array.copy()


def _arrays_of(block: Block) -> tuple[Array, Array, Floats, int]:
    """Return a sparse block as the extension takes it."""
    return _unsigned(block.indptr), _unsigned(block.indices), _flat(block.data), block.shape[1]


def _unsigned(indices: Array) -> Array:
    return _flat(indices.astype(np.int32, copy=False)).view(np.uint32)
