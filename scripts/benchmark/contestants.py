"""streampca and its peers, each at its best settings.

A contestant does its imports and any set-up, and returns the function to time. That function
opens the file and returns the leading variances, or a function that finds them afterwards.
Run one with `python -m benchmark.contestants NAME PATH`.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np

from benchmark.workloads import components_of, dask_array, open_array, read_blocks
from streampca.engine.machine import peak_resident_bytes, resident_bytes

Fit = Callable[[Path], Any]

_SCANPY_ROWS = 25_000  # the fastest of 8,000, 25,000 and 100,000


def n_components() -> int:
    return components_of(Path(sys.argv[2]))


def ours(**options: Any) -> Fit:
    from streampca import fit

    import_module("streampca.io.readers.hdf5")
    import_module("streampca.io.readers.zarr")
    fit(np.eye(3), n_components=1, quiet=True)  # for the other imports
    if sys.argv[2].endswith(".h5ad"):
        options |= {"memory": 500_000_000 - resident_bytes()}  # as `--memory 500MB` leaves
    return lambda path: (
        fit(path, n_components=n_components(), quiet=True, **options).explained_variance
    )


def with_blas() -> Fit:
    os.environ["STREAMPCA_KERNEL"] = "blas"
    return ours()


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

    return lambda path: _leading(da.cov(dask_array(path), rowvar=False).compute())


def partial_fit_loop(module: str, dtype: str | None = None) -> Fit:
    estimator = import_module(module).IncrementalPCA

    def fit(path: Path) -> Any:
        pca = estimator(n_components=n_components(), copy=False)
        for block in read_blocks(open_array(path)):
            pca.partial_fit(block.astype(dtype or block.dtype, copy=False))
        return pca.explained_variance_

    return fit


def in_memory(dtype: str | None = None) -> Fit:
    from sklearn.decomposition import PCA

    def fit(path: Path) -> Any:
        data = open_array(path)[:]
        pca = PCA(n_components(), svd_solver="covariance_eigh", copy=False)
        return pca.fit(data.astype(dtype or data.dtype, copy=False)).explained_variance_

    return fit


def dask_ml(solver: str) -> Fit:
    from dask_ml.decomposition import PCA

    return lambda path: (
        PCA(n_components(), svd_solver=solver, random_state=0)
        .fit(dask_array(path))
        .explained_variance_
    )


def scanpy_on_dask() -> Fit:
    import anndata
    import h5py
    import scanpy

    def variances(matrix: Any) -> Any:
        options = {"svd_solver": "covariance_eigh", "return_info": True}
        return scanpy.pp.pca(matrix, n_components(), **options)[3]  # the scores stay lazy

    def lazy(path: Path) -> Any:
        if path.suffix != ".h5ad":
            return dask_array(path)
        chunks = _SCANPY_ROWS, -1
        return anndata.experimental.read_elem_lazy(h5py.File(path)["X"], chunks)

    variances(lazy(Path(sys.argv[2]))[:100])  # so that numba has compiled its kernels
    return lambda path: variances(lazy(path))


def on_the_cluster(contestant: Callable[..., Fit], **options: Any) -> Fit:
    from distributed import Client

    client = Client(os.environ["BENCHMARK_SCHEDULER"])  # and so Dask's default
    if contestant is ours:
        import_module("streampca.engine.executors.cluster")
        options["client"] = client
    return contestant(**options)


def _from_module(name: str) -> Any:
    return resolve_name(f"benchmark.{name}")


def _leading(covariance: np.ndarray) -> Any:
    return np.linalg.eigh(covariance)[0][::-1][: n_components()]


CONTESTANTS: dict[str, Callable[[], Fit]] = {
    "streampca": ours,
    "streampca-mixed": partial(ours, precision="mixed"),
    "streampca-blas": with_blas,
    "streampca-one-thread": partial(ours, workers=1),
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
    "floor": lambda: _from_module("floor:contestant")(),
    "streampca-scores": lambda: _from_module("scoring:by_streampca")(),
    "dask-scores": lambda: _from_module("scoring:by_dask")(),
}
ON_A_CLUSTER: dict[str, Callable[[], Fit]] = {
    "streampca": ours,
    "streampca-on-dask": partial(on_the_cluster, ours),
    "dask-ml-full-on-dask": partial(on_the_cluster, dask_ml, solver="full"),
}
ON_SPARSE_DATA = (
    "streampca",
    "streampca-blas",
    "scanpy",
    "numpy-loop",
    "sklearn-in-memory-float64",
)
# Dask runs a task on every core, and BLAS threads on top of that only get in each other's way.
SINGLE_THREADED_BLAS = {"dask-cov", "dask-ml-full", "dask-ml-randomized", "dask-scores"}

if __name__ == "__main__":
    timed = (CONTESTANTS | ON_A_CLUSTER)[sys.argv[1]]()
    n_components()  # so that it is known before the clock starts
    started = time.perf_counter()
    found = timed(Path(sys.argv[2]))
    seconds, peak = time.perf_counter() - started, peak_resident_bytes()
    variances = np.asarray(found() if callable(found) else found, float).tolist()
    print(json.dumps({"seconds": seconds, "peak": peak, "variances": variances}))
