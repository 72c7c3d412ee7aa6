"""The kernel on PyTorch's tensors, for a GPU. The same code runs on PyTorch's CPU device.

Tiles cross in their stored type, and are cast and shifted on the device, always in float64. Each
thread has a stream of its own, so one's copies overlap another's arithmetic. Work that would cost
less than the crossing stays with the CPU's kernel.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from operator import is_not
from typing import Any

import numpy as np
import torch

from streampca.core.arrays import Array, Block, Floats, Split, TileSize
from streampca.core.kernels.device import TORCH_DEVICES, Device
from streampca.core.kernels.kernel import (
    Affine,
    Centring,
    Kernel,
    Lengths,
    Sums,
    flag_varying,
)
from streampca.errors import InputError, RunError

Tensor = Any

_PANEL_COLUMNS = 512
_CHECKED_ROWS = 32
_AGREEMENT = 1e-12  # of the sizes of the terms. Float32 would be off by 1e-7.
_LEAST_COMPARED = 1e-290  # below which underflow may differ
_SOLVE_MATRICES = 5  # that an eigensolve takes on the device, with its workspace
_LARGEST_SOLVE = 20_000  # near which cuSOLVER's workspace outgrows a 32-bit integer

_lock, _this_thread = threading.Lock(), threading.local()


# These two functions, and the pinning in `_up`, are all that only CUDA has.


def memory_of(device: str) -> tuple[int, int]:
    """Return the bytes that a device has free, once its libraries are loaded, and in all."""
    if device == "cpu":
        return 1 << 62, 1 << 62  # the budget of --memory covers it
    if not torch.cuda.is_available():
        why = "finds none" if torch.version.cuda else "was built without CUDA"
        raise InputError(
            f"--device cuda needs an NVIDIA GPU, and this machine's PyTorch {why}. Check "
            "nvidia-smi, CUDA_VISIBLE_DEVICES and PyTorch's build, or give --device cpu."
        )
    ones = torch.ones((2, 2), dtype=torch.float64, device=device)
    (ones @ ones).cpu()
    free, total = torch.cuda.mem_get_info()
    return free + torch.cuda.memory_reserved() - torch.cuda.memory_allocated(), total


def _own_stream(device: str) -> AbstractContextManager[Any]:
    if device == "cpu":
        torch.set_num_threads(1)  # as for BLAS, so that the bits repeat
        return nullcontext()
    if not hasattr(_this_thread, "stream"):
        _this_thread.stream = torch.cuda.Stream()
    return torch.cuda.stream(_this_thread.stream)  # type: ignore[no-any-return]


@contextmanager
def _working_on(device: str) -> Iterator[None]:
    try:
        with _own_stream(device):
            yield
    except torch.OutOfMemoryError:
        raise RunError(
            "The GPU has run out of memory, perhaps because another process uses it too. Free "
            "some, or lower --workers, and run the same command again."
        ) from None


def _up(values: Array, device: str, wait: bool = False) -> Tensor:
    """Copy an array of any layout to the device, in its own type if PyTorch has that.

    Only if it is told to `wait` may other threads' streams use the result.
    """
    if values.ndim == 2 and abs(values.strides[0]) < abs(values.strides[1]):
        return _up(values.T, device, wait).T
    dtype = np.dtype("f8" if values.dtype.char == "g" else values.dtype.str[1:])
    # PyTorch keeps a pinned buffer from its next use until the copy has ended.
    staged = torch.empty(values.shape, dtype=getattr(torch, dtype.name), pin_memory=device != "cpu")
    np.copyto(staged.numpy(), values.view(np.uint8) != 0 if dtype.kind == "b" else values)
    return staged.to(device, non_blocking=not wait)


def _down(tensor: Tensor) -> Array:
    return tensor.cpu().numpy()  # type: ignore[no-any-return]


class Resident:
    """Sums that stay on the device, until they are added to the array `host`."""

    def __init__(self, host: Floats, device: str) -> None:
        self.host, self._device = host, device
        self.tensor = torch.zeros(host.shape, dtype=torch.float64, device=device)
        self.is_triangular = False

    def diagonal(self) -> Floats:
        with _working_on(self._device):
            return _down(self.tensor.diagonal().clone())

    def __setitem__(self, places: tuple[Array, Array], values: Floats) -> None:
        with _working_on(self._device):
            rows, columns, given = (_up(each, self._device) for each in (*places, values))
            self.tensor[rows, columns] = given


class TorchKernel(Kernel):
    """Kernel whose large products run on a `Device`, and whose others are left to `host`."""

    def __init__(self, device: Device, host: Kernel) -> None:
        super().__init__()
        self.name, self._device = device.kernel, TORCH_DEVICES[device.kernel]
        self._host, self._checked, self._map = host, device.checked, device.current_map

    def gram_bytes(self, tiles: TileSize, mixed: bool) -> int:
        return self._host.gram_bytes(tiles, mixed=False)  # `device_bytes` counts the rest

    def resident(self, sums: Floats) -> Sums:
        with _working_on(self._device):
            return Resident(sums, self._device)

    def collected(self, sums: Sums) -> Floats:
        with _working_on(self._device):
            whole = sums.tensor.triu_() if sums.is_triangular else sums.tensor
            for start in range(0, len(whole), _PANEL_COLUMNS):  # so as to need no second array
                strip = slice(start, start + _PANEL_COLUMNS)
                sums.host[strip] += _down(whole[strip])
        return sums.host  # type: ignore[no-any-return]

    def add_gram(
        self,
        gram: Sums,
        values: Array,
        shift: Floats | None = None,
        weights: Floats | None = None,
        *,
        sign: int = 1,
        mixed: bool = False,
    ) -> Floats:
        if not isinstance(gram, Resident):
            return self._host.add_gram(gram, values, shift, weights, sign=sign)
        with _working_on(self._device):
            tile = self._shifted(values, shift)
            if weights is None:
                sums = tile.sum(0)
            else:
                sums = (counts := _up(weights, self._device)) @ tile
                tile *= counts.sqrt()[:, None]

            def by_the_host(column: int) -> Floats:
                own = _on_host(values[:, [column]], None if shift is None else shift[[column]])
                return self._transposed(values, own * sign, weights, shift)

            self._add_upper(gram, tile, sign, by_the_host)
            return _down(sums)

    def add_split_gram(self, gram: Sums, tile: Split) -> Floats:
        if not isinstance(gram, Resident):
            return self._host.add_split_gram(gram, tile)
        sparse, device = tile.sparse, self._device
        with _working_on(device):
            rows = np.repeat(np.arange(sparse.shape[0], dtype=np.int32), np.diff(sparse.indptr))
            places = tuple(_up(each, device).long() for each in (rows, sparse.indices))
            dense = torch.zeros(sparse.shape, dtype=torch.float64, device=device)
            dense[places] = _up(sparse.data, device).double()
            varying = np.flatnonzero(_down(dense.any(0)))
            dense[:, _up(tile.dense_columns, device)] = _up(tile.dense, device)

            def by_the_host(column: int) -> Floats:
                own = sparse[:, [column]].toarray()[:, 0] + tile.dense @ (
                    tile.dense_columns == column
                )
                products: Floats = own @ sparse
                products[tile.dense_columns] = own @ tile.dense
                return products

            self._add_upper(gram, dense, 1, by_the_host)
            sums = _down(dense.sum(0))
        flag_varying(gram, varying)
        return sums

    def map_at_once(
        self, values: Array, affine: Affine, out: Array, lengths: Lengths | None = None
    ) -> bool:
        with _working_on(self._device):
            tile, scores = self._mapped(values, affine)
            if lengths:
                tile -= _up(lengths.remainder, self._device)
                tile *= _up(lengths.gains, self._device)
                lengths.squares[...] += _down(tile.square_().sum(1))
            out[...] = _down(scores.to(getattr(torch, out.dtype.name)))
        return bool(np.isfinite(out).all())

    def add_round_trip(
        self, values: Array, affine: Affine, weights: Floats | None, sums: Sums
    ) -> bool:
        with _working_on(self._device):
            tile, scores = self._mapped(values, affine)
            if not scores.isfinite().all():
                return False
            if weights is not None:
                scores *= _up(weights, self._device)[:, None]

            def by_the_host(column: int) -> Floats:
                own = _down(scores[:, [column]])
                return self._transposed(values, own, None, affine.shift)

            with self._checking("products", sums.tensor[:, -1], tile, scores, by_the_host):
                sums.tensor.addmm_(tile.T, scores)
        return True

    def add_transposed_product(
        self, rows: Block, matrix: Floats, out: Floats, shift: Floats | None = None
    ) -> None:
        self._host.add_transposed_product(rows, matrix, out, shift)

    def leading_eigenpairs(self, matrix: Floats, count: int) -> tuple[Floats, Floats] | None:
        room = memory_of(self._device)[1]  # not what is free, so that the choice repeats
        if len(matrix) > _LARGEST_SOLVE or _SOLVE_MATRICES * matrix.nbytes > room / 2:
            return None
        try:
            with _own_stream(self._device):
                solved = torch.linalg.eigh(torch.from_numpy(matrix).to(self._device), UPLO="U")
                values, vectors = _down(solved[0].flip(0)), _down(solved[1].T[-count:].flip(0))
        except (torch.OutOfMemoryError, torch.linalg.LinAlgError):
            return None
        first = np.triu(matrix[:_CHECKED_ROWS])  # whole rows, once the corner is mirrored
        first[:, :_CHECKED_ROWS] += np.triu(first[:, :_CHECKED_ROWS], 1).T
        found, expected = (values[:count, None] * vectors).T[:_CHECKED_ROWS], first @ vectors.T
        self._compare("eigenvectors", found, expected, np.abs(values).max())
        return values, vectors

    def sum_columns(
        self, values: Array, shift: Floats | None = None, weights: Floats | None = None
    ) -> Floats:
        return self._host.sum_columns(values, shift, weights)

    def split(self, block: Block, scratch: Floats, fullest: float) -> Split:
        return self._host.split(block, scratch, fullest)

    def multiply(self, rows: Floats, matrix: Floats, out: Floats) -> None:
        self._host.multiply(rows, matrix, out)

    def add_sparse_product(self, rows: Block, matrix: Floats, out: Floats) -> None:
        self._host.add_sparse_product(rows, matrix, out)

    def subtract_means(self, values: Array, by: Centring, out: Floats) -> tuple[Floats, Floats]:
        return self._host.subtract_means(values, by, out)

    def squared_lengths(self, rows: Floats) -> Floats:
        return self._host.squared_lengths(rows)

    def widen(self, values: Array, out: Floats) -> Floats:
        return self._host.widen(values, out)

    def measure_rows(self, rows: Floats) -> Floats:
        return self._host.measure_rows(rows)

    def rescale_rows(self, rows: Floats, divisors: Floats, means: Floats | None = None) -> None:
        self._host.rescale_rows(rows, divisors, means)

    def unshuffle(self, planes: Array, out: Array) -> None:
        self._host.unshuffle(planes, out)

    def _shifted(self, values: Array, shift: Floats | None) -> Tensor:
        tile = _up(values, self._device).double()
        return tile if shift is None else tile.sub_(_up(shift, self._device))

    def _mapped(self, values: Array, affine: Affine) -> tuple[Tensor, Tensor]:
        """Return the shifted tile and its scores. A pass's map crosses only once."""
        with _lock:
            if not self._map or any(map(is_not, self._map[0], affine)):
                parts = (
                    each if each is None else _up(each, self._device, wait=True) for each in affine
                )
                self._map[:] = affine, *parts
            _, matrix, shift, bias, ignored = self._map
        tile = _up(values, self._device).double()
        if shift is not None:
            tile -= shift
        if ignored is not None:
            tile.masked_fill_(ignored, 0)
        scores = tile @ matrix
        if "scores" not in self._checked:
            first = _on_host(values[:_CHECKED_ROWS], affine.shift)
            first[:, affine.ignored if affine.ignored is not None else []] = 0
            times, own = self._host.times, affine.matrix
            found, sizes = _down(scores[:_CHECKED_ROWS]), times(np.abs(first), np.abs(own))
            self._compare("scores", found, times(first, own), sizes)
        return tile, scores if bias is None else scores.add_(bias)

    def _add_upper(
        self, gram: Resident, tile: Tensor, sign: int, by_the_host: Callable[[int], Floats]
    ) -> None:
        """Add the panels on and above the diagonal. PyTorch has no `syrk`."""
        gram.is_triangular = True
        with self._checking("Gram matrix", gram.tensor[:, -1], tile, tile, by_the_host):
            for start in range(0, tile.shape[1], _PANEL_COLUMNS):
                panel = slice(start, start + _PANEL_COLUMNS)
                gram.tensor[panel, start:].addmm_(tile[:, panel].T, tile[:, start:], alpha=sign)

    @contextmanager
    def _checking(
        self,
        product: str,
        sums: Tensor,
        left: Tensor,
        right: Tensor,
        by_the_host: Callable[[int], Floats],
    ) -> Iterator[None]:
        """Compare what a block adds to `sums`, the last column of leftᵀ right, with the host's."""
        if product in self._checked:
            yield
            return
        before = _down(sums.clone())
        yield
        sizes = _down(left.norm(dim=0) * right[:, -1].norm())
        with np.errstate(all="ignore"):
            expected = before + by_the_host(right.shape[1] - 1)
            sizes = np.where(sizes > 0, sizes + np.abs(before), 0)
        self._compare(product, _down(sums.clone()), expected, sizes)

    def _transposed(
        self, values: Array, column: Floats, weights: Floats | None, shift: Floats | None
    ) -> Floats:
        out = np.zeros((values.shape[1], 1))
        weighted = column if weights is None else column * weights[:, None]
        self._host.add_transposed_product(values, weighted, out, shift)
        return out[:, 0]

    @np.errstate(all="ignore")
    def _compare(self, product: str, found: Floats, expected: Floats, sizes: Any) -> None:
        """Stop unless the device agrees with the CPU. Rows of zeros or of NaN prove nothing."""
        telling = np.isfinite(expected) & (sizes > _LEAST_COMPARED) & np.isfinite(sizes)
        errors = (np.abs(found - expected) / sizes)[telling]
        if not (errors <= _AGREEMENT).all():
            raise RunError(
                f"The GPU and the CPU disagree on the first rows' {product}, by {errors.max():.1e} "
                "of their size. Nothing was written. Check the card and its driver, unset anything "
                "that lowers cuBLAS's precision, or give --device cpu."
            )
        if errors.size:
            self._checked.add(product)


@np.errstate(all="ignore")
def _on_host(values: Array, shift: Floats | None) -> Floats:
    return np.subtract(values, 0 if shift is None else shift, dtype=np.float64)
