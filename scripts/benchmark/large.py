"""Jobs that are very wide or very long, run as commands and checked by other methods."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import scipy.linalg
import scipy.sparse
from scipy.sparse.linalg import LinearOperator, eigsh

import streampca
from benchmark import cells
from benchmark.workloads import open_array, write_h5ad

N_COMPONENTS = 20


def run_large_jobs(names: list[str], folder: Path, scale: float) -> None:
    print("| Job | Passes | Seconds | Peak MB | Error / λ₁ |\n|---|--:|--:|--:|--:|", flush=True)
    for name in names:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            LARGE_JOBS[name](Path(scratch), scale)


def _fields(folder: Path, scale: float) -> None:
    files = write_daily_fields(folder, int(2000 * scale))
    summary = _reduced(folder / "*.nc", f"-k {N_COMPONENTS} --memory 1GB")
    _report("Daily fields", 4, summary, _variances_by_qr(files))


def _sparse(folder: Path, scale: float) -> None:
    write_h5ad(path := folder / "planted.h5ad", _planted_rows(int(200_000 * scale), 60_000))
    summary = _reduced(path, f"-k {N_COMPONENTS} --memory 2GB --solver iterative")
    _report("Sparse", summary["iterations"] + 2, summary, _variances_by_arpack(path))


def _cells(folder: Path, scale: float) -> None:
    counts, times = cells.distinct_cells(), max(round(20 * scale), 1)
    cells.write_repeated(path := folder / "cells.h5ad", counts, times)
    summary = _reduced(path, f"-k {cells.N_COMPONENTS} --memory 1GB {cells.FLAGS}")
    reference = cells.variances_in_memory(
        counts, times, streampca.load(summary["model"]).column_index
    )
    name = f"Cells, {counts.nnz / np.prod(counts.shape):.1%} non-zero"
    _report(name, 3, summary, reference)


LARGE_JOBS = {"fields": _fields, "sparse": _sparse, "cells": _cells}


def write_daily_fields(folder: Path, days: int) -> list[Path]:
    """500 x 1,000 cells, 30% of them land: 30 patterns and noise around 285, in five files."""
    random = np.random.default_rng(0)
    y, x = np.meshgrid(
        np.linspace(0, 1, 500, dtype="f4"), np.linspace(0, 2, 1000, dtype="f4"), indexing="ij"
    )
    height = np.sin(7 * x) * np.cos(5 * y) + x
    land = height > np.quantile(height, 0.7)
    patterns = np.array(
        [np.sin(n * 3 * x + n) * np.cos((n % 7) * 3 * y) * 5 / n for n in range(1, 31)]
    )
    files = [folder / f"part-{part}.nc" for part in range(5)]
    for path, times in zip(files, np.array_split(np.arange(days), len(files)), strict=True):
        with netCDF4.Dataset(path, "w") as file:
            for name, values in {"time": times - times[0], "lat": y[:, 0], "lon": x[0]}.items():
                file.createDimension(name, len(values))
                file.createVariable(name, "f8", name)[:] = values
            file["time"].units = f"days since {np.datetime64('2000-01-01') + times[0]}"
            layout = {
                "zlib": True,
                "complevel": 1,
                "chunksizes": (1, *land.shape),
                "fill_value": 1e20,
            }
            field = file.createVariable("sst", "f4", ("time", "lat", "lon"), **layout)
            for day in range(len(times)):
                signal = np.tensordot(random.standard_normal(len(patterns), "f4"), patterns, 1)
                field[day] = np.ma.array(
                    285 + signal + 0.1 * random.standard_normal(land.shape, "f4"), mask=land
                )
    return files


def _planted_rows(rows: int, columns: int) -> Iterator[scipy.sparse.csr_array]:
    """Counts at 1%. Each row is in one of 21 groups, and takes a fifth from its group's columns."""
    random, each, step = np.random.default_rng(0), columns // 100, 5000
    for start in range(0, rows, step):
        count = min(step, rows - start)
        group = random.integers(N_COMPONENTS + 1, size=(count, 1))
        places = random.integers(columns, size=(count, each + 20))
        places[:, : each // 5] = 500 * group + random.integers(500, size=(count, each // 5))
        values = 1.0 + random.poisson(1 + group / 10, places.shape)
        vectors = values.ravel(), places.ravel(), np.arange(count + 1) * places.shape[1]
        block = scipy.sparse.csr_array(vectors, shape=(count, columns))
        block.sum_duplicates()
        yield block


def _reduced(path: Path, flags: str) -> dict:
    options = [*flags.split(), "-o", path.with_name("scores.zarr"), "--json"]
    command = [sys.executable, "-m", "streampca", "reduce", path, *options]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def _report(name: str, passes: int, summary: dict, reference: np.ndarray) -> None:
    error = np.abs(summary["explained_variance"] - reference).max() / reference[0]
    figures = f"{summary['seconds']:.0f} | {summary['peak_memory_bytes'] / 1e6:.0f} | {error:.0e}"
    print(f"| {name} | {passes} | {figures} |", flush=True)


def _variances_by_qr(files: list[Path]) -> np.ndarray:
    """A float64 SVD of the values centred twice, with all of them in memory."""
    parts = []
    for path in files:
        with h5py.File(path) as file:
            values = file["sst"][...].reshape(len(file["sst"]), -1)
        parts.append(values[:, values[0] < 1e19])
    data = np.concatenate(parts, dtype="f8")
    for _ in range(2):
        data -= data.mean(axis=0)
    triangle = scipy.linalg.qr(data.T, overwrite_a=True, mode="raw", check_finite=False)[1]
    return scipy.linalg.svdvals(triangle)[:N_COMPONENTS] ** 2 / (len(data) - 1)


def _variances_by_arpack(path: Path) -> np.ndarray:
    matrix = open_array(path)[:].astype("f8")
    mean, (rows, columns) = matrix.mean(axis=0), matrix.shape

    def product(vector: np.ndarray) -> np.ndarray:
        return matrix.T @ (matrix @ vector - mean @ vector) / (rows - 1)

    operator = LinearOperator((columns, columns), product, dtype="f8")
    return eigsh(operator, N_COMPONENTS, v0=np.ones(columns), return_eigenvectors=False)[::-1]
