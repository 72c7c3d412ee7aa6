"""The benchmark's data, made from a seed, and its reference eigenvalues."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import scipy.linalg
import scipy.sparse
import zarr

_MOST_COMPONENTS = 32
BLOCK_VALUES = 8_000_000


@dataclass(frozen=True)
class Workload:
    name: str
    rows: int
    columns: int
    storage: str  # "zarr", "contiguous", "gzip" or "h5ad"
    dtype: str = "float32"

    def path(self, folder: Path) -> Path:
        suffix = self.storage if self.storage in ("zarr", "h5ad") else "h5"
        return folder / f"{self.name}-{self.rows}.{suffix}"

    def blocks(self, block_rows: int) -> Iterator[np.ndarray]:
        """Up to 96 factors with deviations 10 / j^0.7, noise of 0.1, and means of about 3."""
        random = np.random.default_rng(0)
        factors = min(96, self.columns)
        directions = np.linalg.qr(random.standard_normal((self.columns, factors)))[0].T
        loadings = (directions * (10 / np.arange(1, factors + 1) ** 0.7)[:, None]).astype("f4")
        means = (3 + 0.3 * random.standard_normal(self.columns)).astype("f4")
        for start in range(0, self.rows, block_rows):
            rows = min(block_rows, self.rows - start)
            block = random.standard_normal((rows, factors), "f4") @ loadings + means
            block += 0.1 * random.standard_normal(block.shape, "f4")
            if self.dtype == "uint8":
                block = np.clip(np.rint(40 * block), 0, 255)
            yield (block.round(2) if self.storage == "gzip" else block).astype(self.dtype)

    def write(self, folder: Path) -> None:
        path, shape = self.path(folder), (self.rows, self.columns)
        if self.storage == "h5ad":
            write_h5ad(path, self._thinned())
            return
        if self.storage == "zarr":
            chunks = (8192, self.columns)
            self._fill(
                zarr.create_array(
                    path, shape=shape, dtype=self.dtype, chunks=chunks, overwrite=True
                )
            )
            return
        filters = {"compression": "gzip", "shuffle": True} if self.storage == "gzip" else {}
        with h5py.File(path, "w") as file:
            self._fill(file.create_dataset("X", shape, self.dtype, **filters))

    def _thinned(self) -> Iterator[scipy.sparse.csr_array]:
        """8% of the values are kept, and each column's share is log-normal, as with genes."""
        random = np.random.default_rng(1)
        shares = random.lognormal(0, 1, self.columns)
        shares = np.minimum(0.08 * shares / shares.mean(), 1)
        for block in self.blocks(BLOCK_VALUES // self.columns):
            yield scipy.sparse.csr_array(block * (random.random(block.shape, "f4") < shares))

    def _fill(self, array: Any) -> None:
        step = block_rows(array)
        for index, block in enumerate(self.blocks(step)):
            array[index * step : index * step + len(block)] = block


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("embeddings", 400_000, 768, "zarr"),
        Workload("plain", 1_500_000, 256, "contiguous"),
        Workload("gzip", 4_000_000, 64, "gzip"),
        Workload("narrow", 20_000_000, 16, "contiguous"),
        Workload("sparse", 200_000, 2000, "h5ad"),
        Workload("pixels", 400_000, 784, "contiguous", "uint8"),
    )
}


def write_h5ad(path: Path, blocks: Iterable[scipy.sparse.csr_array]) -> None:
    import anndata

    matrix = scipy.sparse.vstack([block.astype("f4") for block in blocks], format="csr")
    indices, pointers = (vector.astype("i4") for vector in (matrix.indices, matrix.indptr))
    anndata.AnnData(
        scipy.sparse.csr_matrix((matrix.data, indices, pointers), matrix.shape)
    ).write_h5ad(path)


class SparseRows:
    """An h5ad file's matrix, which slices by rows."""

    chunks = None

    def __init__(self, group: h5py.Group) -> None:
        self._group, self._pointers = group, group["indptr"][...]
        self.shape, self.dtype = tuple(map(int, group.attrs["shape"])), group["data"].dtype

    def __getitem__(self, rows: slice) -> scipy.sparse.csr_array:
        start, stop, _ = rows.indices(self.shape[0])
        pointers = self._pointers[start : stop + 1]
        data, indices = (
            self._group[name][pointers[0] : pointers[-1]] for name in ("data", "indices")
        )
        return scipy.sparse.csr_array(
            (data, indices, pointers - pointers[0]), shape=(stop - start, self.shape[1])
        )


def open_array(path: Path) -> Any:
    if path.is_dir():
        return zarr.open_array(path.absolute(), mode="r")
    found = h5py.File(path)["X"]
    return SparseRows(found) if isinstance(found, h5py.Group) else found


@cache
def components_of(path: Path) -> int:
    return min(_MOST_COMPONENTS, open_array(path).shape[1] // 2)


def block_rows(array: Any) -> int:
    """About 8 million values, in whole chunks."""
    chunk_rows = array.chunks[0] if array.chunks else 1
    return chunk_rows * max(round(BLOCK_VALUES / array.shape[1] / chunk_rows), 1)


def read_blocks(array: Any) -> Iterator[np.ndarray]:
    """Dense ones."""
    step = block_rows(array)
    blocks = (array[start : start + step] for start in range(0, array.shape[0], step))
    return (block.toarray() if scipy.sparse.issparse(block) else block for block in blocks)


def read_rows(path: Path, rows: int, block_id: tuple[int, int] | None = None) -> np.ndarray:
    """For `map_blocks`, which passes `block_id`."""
    with h5py.File(path) as file:
        return file["X"][block_id[0] * rows : (block_id[0] + 1) * rows]


def dask_array(path: Path) -> Any:
    import dask.array as da

    array = open_array(path)
    rows = block_rows(array)
    if path.is_dir():
        return da.from_array(array, chunks=(rows, -1), name=False)
    # An open HDF5 file cannot be sent to a worker.
    chunks = da.core.normalize_chunks((rows, -1), array.shape)
    meta = np.empty((0, 0), array.dtype)
    return da.map_blocks(partial(read_rows, path.absolute(), rows), chunks=chunks, meta=meta)


def reference_variances(path: Path) -> np.ndarray:
    """A float64 SVD of the values centred twice, by way of a running QR. No Gram matrix."""
    array = open_array(path)
    rows, columns = array.shape
    mean = sum(block.sum(axis=0, dtype="f8") for block in read_blocks(array)) / rows
    rest = sum((block - mean).sum(axis=0) for block in read_blocks(array)) / rows
    triangle = np.zeros((columns, columns))
    for block in read_blocks(array):
        triangle = scipy.linalg.lapack.dtpqrt(0, min(columns, 32), triangle, block - mean - rest)[0]
    return scipy.linalg.svdvals(np.triu(triangle))[: components_of(path)] ** 2 / (rows - 1)
