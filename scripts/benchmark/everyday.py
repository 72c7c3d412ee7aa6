"""Everyday jobs, each beside what a user would write instead: in float64, with no budget or checks.

A job makes its data and returns the two functions to time. Both return numbers that must agree.
"""

import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
import polars as pl
import scipy.sparse
import sklearn.decomposition
import xarray as xr
import zarr

import streampca
from benchmark.workloads import Workload, read_blocks

K = 20
_BLOCK_VALUES = 1 << 22


@dataclass
class Bench:
    """What a job is given. Its `folder` is also the bucket at `url`."""

    folder: Path
    url: str
    random: np.random.Generator
    scale: float

    def about(self, size: float) -> int:
        """Draw a size within a fifth of this."""
        return round(size * self.random.uniform(0.8, 1.2))

    def rows(self, size: float) -> int:
        return max(round(self.about(size) * self.scale), 2 * K)

    def matrix(self, rows: float, columns: float, dtype: str = "f4") -> np.ndarray:
        shape = self.rows(rows), self.about(columns)
        return np.concatenate(list(Workload("", *shape, "", dtype).blocks(1 << 14)))

    def parts(self, count: int, rows: int, columns: int) -> list[np.ndarray]:
        values = self.matrix(count * rows, columns)
        return np.array_split(values, max(len(values) // rows, 2))


@dataclass
class Race:
    ours: Callable[[], Any]
    peer: Callable[[], Any]
    calls: int = 1  # in one timing
    tolerance: float = 1e-10  # of the largest number


def eigenpairs(blocks: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The loop: `a.T @ a` over blocks, and then `eigh`. It returns the mean too."""
    gram, sums, rows = 0.0, 0.0, 0
    for block in blocks:
        block = block.astype("f8", copy=False)
        gram, sums, rows = (
            gram + block.T @ block,
            sums + np.ones(len(block)) @ block,
            rows + len(block),
        )
    values, vectors = np.linalg.eigh((gram - np.outer(sums, sums) / rows) / (rows - 1))
    return values[::-1][:K], vectors[:, ::-1][:, :K], sums / rows


def loop(blocks: Iterable[np.ndarray]) -> np.ndarray:
    return eigenpairs(blocks)[0]


def in_blocks(values: Any) -> Iterator[np.ndarray]:
    step = _BLOCK_VALUES // values.shape[1]
    return (values[start : start + step] for start in range(0, values.shape[0], step))


def by_rows_gram(values: np.ndarray) -> np.ndarray:
    values = values - values.mean(axis=0, dtype="f8")
    squares, vectors = np.linalg.eigh(values @ values.T)
    squares, vectors = squares[::-1][:K], vectors[:, ::-1][:, :K]
    components = vectors.T @ values / np.sqrt(squares)[:, None]
    return squares * (components**2).sum(axis=1) / (len(values) - 1)


def fit(data: Any, **options: Any) -> Callable[[], np.ndarray]:
    return lambda: streampca.fit(data, n_components=K, quiet=True, **options).explained_variance


def polars_loop(scan: Callable[[], pl.LazyFrame]) -> Callable[[], np.ndarray]:
    def blocks() -> Iterator[np.ndarray]:
        frame = scan().collect()
        values = frame.to_series() if frame.width == 1 else frame
        step = _BLOCK_VALUES // values[:1].to_numpy().size
        return (values[at : at + step].to_numpy() for at in range(0, len(frame), step))

    return lambda: loop(blocks())


def table(values: np.ndarray) -> pl.DataFrame:
    return pl.DataFrame(values, [f"x{at}" for at in range(values.shape[1])], orient="row")


def hdf5(path: Path, values: np.ndarray, **filters: Any) -> Path:
    with h5py.File(path, "w") as file:
        file.create_dataset("X", data=values, **filters)
    return path


def hdf5_blocks(path: Path) -> Iterator[np.ndarray]:
    with h5py.File(path) as file:
        yield from read_blocks(file["X"])


def parquet_parts(bench: Bench, count: int, rows: int, base: object) -> Race:
    (bench.folder / "parts").mkdir()
    for at, part in enumerate(bench.parts(count, rows, 64)):
        table(part).write_parquet(bench.folder / f"parts/part-{at}.parquet")
    return Race(fit(f"{base}/parts"), polars_loop(partial(pl.scan_parquet, f"{base}/parts/*")))


def parquet_vectors(bench: Bench, base: object) -> Race:
    pd.DataFrame({"vector": list(bench.matrix(240_000, 384))}).to_parquet(
        bench.folder / "vectors.parquet", row_group_size=bench.rows(20_000)
    )
    path = f"{base}/vectors.parquet"
    width = len(pl.read_parquet(bench.folder / "vectors.parquet", n_rows=1).item())
    arrays = pl.col("vector").list.to_array(width)
    return Race(fit(path), polars_loop(lambda: pl.scan_parquet(path).select(arrays)))


def zarr_in_a_bucket(bench: Bench) -> Race:
    values, url = bench.matrix(400_000, 128), f"{bench.url}/data.zarr"
    zarr.create_array(bench.folder / "data.zarr", data=values, chunks=(1500, values.shape[1]))

    def peer() -> np.ndarray:
        with zarr.config.set({"async.concurrency": 64}):
            return loop(read_blocks(zarr.open_array(url, mode="r")))

    return Race(fit(url), peer)


def small_hdf5_files(bench: Bench) -> Race:
    parts = enumerate(bench.parts(1500, 300, 64))
    paths = [hdf5(bench.folder / f"day-{at}.h5", part) for at, part in parts]

    def whole(path: Path) -> np.ndarray:
        with h5py.File(path) as file:
            return file["X"][...]

    return Race(fit(bench.folder / "day-*.h5"), lambda: loop(map(whole, paths)))


def csv(bench: Bench) -> Race:
    table(bench.matrix(320_000, 64)).write_csv(path := bench.folder / "data.csv")
    return Race(fit(path), polars_loop(partial(pl.scan_csv, path)))


def parquet_columns(bench: Bench) -> Race:
    table(bench.matrix(1_000_000, 100)).write_parquet(path := bench.folder / "data.parquet")
    return Race(fit(path), polars_loop(partial(pl.scan_parquet, path)))


def netcdf(bench: Bench) -> Race:
    months, lat, lon = bench.rows(600), bench.about(180), bench.about(360)
    values = np.concatenate(list(Workload("", months, lat * lon, "").blocks(64)))
    coordinates = {
        "time": pd.date_range("1950-01-01", periods=months, freq="MS") + pd.Timedelta("14D"),
        "lat": ("lat", np.linspace(-89, 89, lat), {"units": "degrees_north"}),
        "lon": ("lon", np.arange(lon) * 360 / lon, {"units": "degrees_east"}),
    }
    field = xr.DataArray(values.reshape(months, lat, lon), coordinates, name="tas")
    packing = {"dtype": "i2", "scale_factor": 0.001, "add_offset": 3.0, "_FillValue": -32768}
    storage = {"zlib": True, "complevel": 1, "chunksizes": (1, lat, lon)}
    field.to_netcdf(path := bench.folder / "tas.nc", encoding={"tas": packing | storage})

    def peer() -> np.ndarray:
        with xr.open_dataarray(path) as stored:
            by_month = stored.load().groupby("time.month")
        weighted = (by_month - by_month.mean()) * np.sqrt(np.cos(np.deg2rad(stored.lat)))
        return by_rows_gram(weighted.values.reshape(months, -1))

    return Race(fit(path, center_by="time.month", column_weights="coslat"), peer)


def estimators(values: Any, calls: int = 1, count: int = K, **options: Any) -> Race:
    def variances(kind: type) -> np.ndarray:
        pca = kind(count, **options)
        pca.fit_transform(values)
        return pca.explained_variance_

    kinds = streampca.PCA, sklearn.decomposition.PCA
    return Race(*(partial(variances, kind) for kind in kinds), calls)


def few_of_a_sparse_matrix(bench: Bench) -> Race:
    blocks = Workload("", bench.rows(40_000), bench.about(6000), "").blocks(2048)
    rates = (np.exp(2 * (block - 3)) * 0.028 for block in blocks)
    counts = [scipy.sparse.csr_array(bench.random.poisson(each)) for each in rates]
    return estimators(scipy.sparse.vstack(counts, "csr", "f8"), svd_solver="arpack")


def wide(bench: Bench) -> Race:
    values = bench.matrix(400, 100_000)
    return Race(fit(values), partial(by_rows_gram, values))


_SCRIPT = """
import sys, h5py, numpy as np
values = h5py.File(sys.argv[1])["X"][...].astype("f8")
variances, vectors = np.linalg.eigh(np.cov(values, rowvar=False))
with h5py.File(sys.argv[2], "w") as file:
    file["explained_variance"], file["components"] = variances[::-1][:4], vectors.T[::-1][:4]
"""


def command(bench: Bench) -> Race:
    path, model = hdf5(bench.folder / "tiny.h5", bench.matrix(1000, 32)), bench.folder / "model.h5"

    def run(*words: object) -> np.ndarray:
        subprocess.run([sys.executable, *map(str, words)], check=True, stdout=subprocess.DEVNULL)
        with h5py.File(model) as file:
            variances = file["explained_variance"][...]
        model.unlink()
        return variances

    ours = "-m", "streampca", "fit", path, "-k", 4, "-o", model, "--quiet"
    return Race(partial(run, *ours), partial(run, "-c", _SCRIPT, path, model))


def one_row_frame(bench: Bench) -> Race:
    frame = pd.DataFrame(bench.matrix(1000, 50, "f8")).add_prefix("x")
    fitted = (kind(8).fit(frame) for kind in (streampca.PCA, sklearn.decomposition.PCA))
    return Race(*(partial(each.transform, frame[:1].copy()) for each in fitted), 200, 1e-8)


def partial_fit(bench: Bench) -> Race:
    batches = bench.parts(200, 300, 100)

    def variances(kind: type) -> np.ndarray:
        pca = kind(K)
        for batch in batches:
            pca.partial_fit(batch)
        return pca.explained_variance_

    kinds = streampca.IncrementalPCA, sklearn.decomposition.IncrementalPCA
    return Race(*(partial(variances, kind) for kind in kinds), tolerance=1e-2)  # it truncates


def snv(bench: Bench) -> Race:
    path = hdf5(bench.folder / "spectra.h5", bench.matrix(400_000, 256))

    def normalised(block: np.ndarray) -> np.ndarray:
        block = block - block.mean(axis=1, dtype="f8", keepdims=True)
        block /= np.sqrt(np.einsum("ij,ij->i", block, block) / (block.shape[1] - 1))[:, None]
        return block

    return Race(fit(path, normalize="snv"), lambda: loop(map(normalised, hdf5_blocks(path))))


def unit_length(bench: Bench) -> Race:
    np.save(path := bench.folder / "vectors.npy", bench.matrix(300_000, 384, "f2"))

    def normalised(block: np.ndarray) -> np.ndarray:
        block = block.astype("f8")
        block /= np.sqrt(np.einsum("ij,ij->i", block, block))[:, None]
        return block

    return Race(
        fit(path, normalize_l2=True), lambda: loop(map(normalised, in_blocks(np.load(path, "r"))))
    )


def scores_to(bench: Bench, suffix: str) -> Race:
    path = hdf5(bench.folder / "data.h5", bench.matrix(1_000_000, 64))
    model, output = streampca.fit(path, n_components=K, quiet=True), bench.folder / f"out.{suffix}"
    matrix, bias = model.affine()

    def first_rows() -> np.ndarray:
        return getattr(pl, f"scan_{suffix}")(output).head(9).collect().to_numpy()[:, -K:]

    def ours() -> np.ndarray:
        streampca.transform(model, path, output, overwrite=True, quiet=True)
        return first_rows()

    def peer() -> np.ndarray:
        blocks = ((block.astype("f8") @ matrix + bias).astype("f4") for block in hdf5_blocks(path))
        getattr(pl.concat(map(table, blocks)), f"write_{suffix}")(output)
        return first_rows()

    return Race(ours, peer, tolerance=1e-6)


def recall(bench: Bench) -> Race:
    np.save(path := bench.folder / "vectors.npy", bench.matrix(100_000, 256))
    model, queries = streampca.fit(path, n_components=32, quiet=True), 500

    def nearest(points: np.ndarray, asked: np.ndarray) -> Iterator[np.ndarray]:
        products, squares = points[asked] @ points.T, np.einsum("ij,ij->i", points, points)
        for closeness in (products / np.sqrt(squares), products, products - squares / 2):
            closeness[np.arange(len(asked)), asked] = -np.inf
            yield np.argpartition(closeness, -10)[:, -10:]

    def peer() -> list[float]:
        rows = np.load(path)
        asked = np.sort(np.random.default_rng(0).choice(len(rows), min(queries, len(rows)), False))
        scores = (rows - model.mean.astype("f4")) @ model.components.T.astype("f4")
        true, shares = list(nearest(rows, asked)), []
        for count in (1, 2, 4, 8, 16, 32):
            found = nearest(np.ascontiguousarray(scores[:, :count]), asked)
            pairs = zip(true, found, strict=True)
            shares.append([(a[:, :, None] == b[:, None]).sum() / a.size for a, b in pairs])
        return shares[-1]

    def ours() -> list[float]:
        top = streampca.recall(model, path, queries=queries, quiet=True)["recall"][-1]
        return [top[name] for name in ("cosine", "inner_product", "distance")]

    return Race(ours, peer, tolerance=0.01)


def reduce_gzip(bench: Bench) -> Race:
    values = bench.matrix(1_000_000, 64).round(2)
    path = hdf5(bench.folder / "data.h5", values, compression="gzip", shuffle=True)
    output = bench.folder / "scores.h5"

    def peer() -> np.ndarray:
        variances, vectors, mean = eigenpairs(hdf5_blocks(path))
        with h5py.File(output, "w") as file:
            scores, row = file.create_dataset("scores", (len(values), K), "f4"), 0
            for block in hdf5_blocks(path):
                scores[row : (row := row + len(block))] = (block - mean) @ vectors
        return variances

    options = {"n_components": K, "overwrite": True, "quiet": True}
    return Race(lambda: streampca.reduce(path, output, **options).explained_variance, peer)


# By name: what is done, what the peer does it with, and the job.
JOBS: dict[str, tuple[str, str, Callable[[Bench], Race]]] = {
    "bucket-parts": (
        "A hundred Parquet parts of 1 MB in a bucket",
        "Polars, loop",
        lambda bench: parquet_parts(bench, 100, 4000, bench.url),
    ),
    "bucket-vectors": (
        "One Parquet file of vectors in a bucket, 370 MB",
        "Polars, loop",
        lambda bench: parquet_vectors(bench, bench.url),
    ),
    "bucket-zarr": ("Zarr in a bucket, in chunks under 1 MB", "zarr, loop", zarr_in_a_bucket),
    "small-hdf5": ("1,500 small HDF5 files", "h5py, loop", small_hdf5_files),
    "small-parquet": (
        "A thousand small Parquet parts",
        "Polars, loop",
        lambda bench: parquet_parts(bench, 1000, 400, bench.folder),
    ),
    "csv": ("CSV of numbers, 200 MB", "Polars, loop", csv),
    "parquet-columns": ("Parquet with a hundred columns", "Polars, loop", parquet_columns),
    "parquet-vectors": (
        "Parquet with vectors",
        "Polars, loop",
        lambda bench: parquet_vectors(bench, bench.folder),
    ),
    "netcdf": ("Packed NetCDF, with monthly anomalies and `coslat`", "xarray, NumPy", netcdf),
    "tall": (
        "`PCA.fit_transform` of a million rows of 100",
        "scikit-learn",
        lambda bench: estimators(bench.matrix(1_000_000, 100, "f8")),
    ),
    "dense-few": (
        "The same of 8,000 × 4,000",
        "Its ARPACK",
        lambda bench: estimators(bench.matrix(8000, 4000, "f8"), svd_solver="arpack"),
    ),
    "sparse-few": ("The same of 40,000 × 6,000, 3% full", "Its ARPACK", few_of_a_sparse_matrix),
    "wide": ("400 rows of 100,000 columns in memory", "NumPy", wide),
    "command": ("The whole command, on a tiny file", "A script with h5py", command),
    "grid-search": (
        "`PCA.fit_transform` of a thousand rows",
        "scikit-learn",
        lambda bench: estimators(bench.matrix(1000, 50, "f8"), calls=50, count=8),
    ),
    "one-row": ("`PCA.transform` of a one-row pandas frame", "scikit-learn", one_row_frame),
    "partial-fit": ("`partial_fit` on batches of 300 rows", "`IncrementalPCA`", partial_fit),
    "snv": ("`--normalize snv`", "Loop", snv),
    "l2": ("`--normalize-l2` of float16", "Loop", unit_length),
    "to-csv": ("Scores to CSV", "NumPy, Polars", partial(scores_to, suffix="csv")),
    "to-parquet": ("Scores to Parquet", "NumPy, Polars", partial(scores_to, suffix="parquet")),
    "recall": ("`recall`", "NumPy in float32", recall),
    "reduce-gzip": ("`reduce` of gzipped HDF5", "h5py, two loops", reduce_gzip),
}
