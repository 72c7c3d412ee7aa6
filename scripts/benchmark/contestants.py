"""streampca and its peers, each at its best settings.

A contestant does its imports and any set-up, and returns the function to time. That function
opens the file and returns the leading variances. Run one with
`python -m benchmark.contestants NAME PATH`.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from benchmark.workloads import N_COMPONENTS, block_rows, open_array, read_blocks, read_rows
from streampca.engine.machine import peak_resident_bytes, resident_bytes

Fit = Callable[[Path], Any]

_SCANPY_ROWS = 25_000  # the fastest of 8,000, 25,000 and 100,000


def ours(**options: Any) -> Fit:
    from streampca import fit

    import_module("streampca.sources.hdf5")
    import_module("streampca.sources.zarr")
    if sys.argv[2].endswith(".h5ad"):
        import_module("streampca.core.sparse_gram")
        options |= {"memory": 500_000_000 - resident_bytes()}  # as `--memory 500MB` leaves
    return lambda path: (
        fit(path, n_components=N_COMPONENTS, quiet=True, **options).explained_variance
    )


def numpy_loop() -> Fit:
    def fit(path: Path) -> Any:
        array = open_array(path)
        shift, sums, gram = None, 0, 0
        for block in read_blocks(array):
            shift = block.mean(axis=0, dtype="f8") if shift is None else shift
            shifted = block - shift
            sums += shifted.sum(axis=0)
            gram += shifted.T @ shifted
        rows = array.shape[0]
        return _leading((gram - np.outer(sums, sums) / rows) / (rows - 1))

    return fit


def dask_cov() -> Fit:
    import dask.array as da

    return lambda path: _leading(da.cov(_dask_array(path), rowvar=False).compute())


def partial_fit_loop(module: str, dtype: str | None = None) -> Fit:
    estimator = import_module(module).IncrementalPCA

    def fit(path: Path) -> Any:
        pca = estimator(n_components=N_COMPONENTS, copy=False)
        for block in read_blocks(open_array(path)):
            pca.partial_fit(block.astype(dtype or block.dtype, copy=False))
        return pca.explained_variance_

    return fit


def in_memory(dtype: str | None = None) -> Fit:
    from sklearn.decomposition import PCA

    def fit(path: Path) -> Any:
        data = open_array(path)[:]
        pca = PCA(N_COMPONENTS, svd_solver="covariance_eigh", copy=False)
        return pca.fit(data.astype(dtype or data.dtype, copy=False)).explained_variance_

    return fit


def dask_ml(solver: str) -> Fit:
    from dask_ml.decomposition import PCA

    return lambda path: (
        PCA(N_COMPONENTS, svd_solver=solver, random_state=0)
        .fit(_dask_array(path))
        .explained_variance_
    )


def scanpy_on_dask() -> Fit:
    import anndata
    import h5py
    import scanpy

    def variances(matrix: Any) -> Any:
        options = {"svd_solver": "covariance_eigh", "return_info": True}
        return scanpy.pp.pca(matrix, N_COMPONENTS, **options)[3]  # the scores stay lazy

    def lazy(path: Path) -> Any:
        if path.suffix != ".h5ad":
            return _dask_array(path)
        chunks = _SCANPY_ROWS, -1
        return anndata.experimental.read_elem_lazy(h5py.File(path)["X"], chunks)

    variances(lazy(Path(sys.argv[2]))[:100])  # so that numba has compiled its kernels
    return lambda path: variances(lazy(path))


def on_the_cluster(contestant: Callable[..., Fit], **options: Any) -> Fit:
    from distributed import Client

    client = Client(os.environ["BENCHMARK_SCHEDULER"])  # and so Dask's default
    if contestant is ours:
        import_module("streampca.engine.cluster")
        options["client"] = client
    return contestant(**options)


def _dask_array(path: Path) -> Any:
    import dask.array as da

    array = open_array(path)
    rows = block_rows(array)
    if path.is_dir():
        return da.from_array(array, chunks=(rows, -1), name=False)
    # An open HDF5 file cannot be sent to a worker.
    chunks = da.core.normalize_chunks((rows, -1), array.shape)
    meta = np.empty((0, 0), array.dtype)
    return da.map_blocks(partial(read_rows, path.absolute(), rows), chunks=chunks, meta=meta)


def _leading(covariance: np.ndarray) -> Any:
    return np.linalg.eigh(covariance)[0][::-1][:N_COMPONENTS]


CONTESTANTS: dict[str, Callable[[], Fit]] = {
    "streampca": ours,
    "streampca-mixed": partial(ours, precision="mixed"),
    "streampca-partial-fit": partial(partial_fit_loop, "streampca"),
    "numpy-loop": numpy_loop,
    "dask-cov": dask_cov,
    "intelex-float64": partial(partial_fit_loop, "sklearnex.preview.decomposition", "f8"),
    "intelex-float32": partial(partial_fit_loop, "sklearnex.preview.decomposition", "f4"),
    "sklearn-in-memory-float64": partial(in_memory, "f8"),
    "sklearn-in-memory-float32": partial(in_memory, "f4"),
    "sklearn-incremental": partial(partial_fit_loop, "sklearn.decomposition"),
    "scanpy": scanpy_on_dask,
    "dask-ml-full": partial(dask_ml, "full"),
    "dask-ml-randomized": partial(dask_ml, "randomized"),
}
ON_A_CLUSTER: dict[str, Callable[[], Fit]] = {
    "streampca": ours,
    "streampca-on-dask": partial(on_the_cluster, ours),
    "dask-ml-full-on-dask": partial(on_the_cluster, dask_ml, solver="full"),
}
ON_SPARSE_DATA = ("streampca", "scanpy", "numpy-loop", "sklearn-in-memory-float64")
# Dask runs a task on every core, and BLAS threads on top of that only get in each other's way.
SINGLE_THREADED_BLAS = {"dask-cov", "dask-ml-full", "dask-ml-randomized"}

if __name__ == "__main__":
    timed = (CONTESTANTS | ON_A_CLUSTER)[sys.argv[1]]()
    started = time.perf_counter()
    variances = np.asarray(timed(Path(sys.argv[2])), float).tolist()
    seconds = time.perf_counter() - started
    print(json.dumps({"seconds": seconds, "peak": peak_resident_bytes(), "variances": variances}))
