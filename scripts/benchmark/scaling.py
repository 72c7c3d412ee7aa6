"""How the fit scales: with the rows, past the memory, and to a large eigenproblem."""

import os
import statistics
import time
from pathlib import Path

import h5py
import numpy as np
import psutil
from scipy.sparse.linalg import LinearOperator, eigsh

import streampca
from benchmark import floor
from benchmark.running import Tally, run_once
from benchmark.workloads import Workload, read_blocks, reference_variances
from streampca.core.solve import covariance
from streampca.engine.machine import peak_resident_bytes

_BLOCK_ROWS, _COLUMNS = 600_000, 256


def ten_times_the_rows(folder: Path, scale: float) -> None:
    tallies = {times: Tally() for times in (1, 10)}
    files = {times: _repeated(folder, times, scale) for times in tallies}
    for _ in range(5):
        for times, tally in tallies.items():
            run_once("streampca", *files[times], tally, 600)
    few, many = tallies.values()
    print(
        f"Ten times the rows: {many.median / few.median:.2f}× the time ({few.median:.2f} s and "
        f"{many.median:.2f} s), {many.peak_bytes / few.peak_bytes:.2f}× the memory "
        f"({many.peak_bytes / 1e6:.0f} MB), error {many.error:.0e}"
    )


def from_the_disk(folder: Path, scale: float) -> None:
    times = int(1.1 * psutil.virtual_memory().total / (4 * _BLOCK_ROWS * _COLUMNS)) + 1
    (path, reference), ours, disk, least = _repeated(folder, times, scale), Tally(), [], []
    one_block = _repeated(folder, 1, scale)[0]
    floor.bare_multiply_adds()
    for _ in range(2):
        _evict(path)
        disk.append(_seconds(floor.read_through, path))
        floor.read_through(one_block)
        least.append(times * _seconds(floor.decode_and_multiply, one_block))
        _evict(path)
        run_once("streampca", path, reference, ours, 3600, warm=False)
    bounds = statistics.median(disk), statistics.median(least)
    print(
        f"{path.stat().st_size / 1e9:.1f} GB from the disk: {ours.median:.1f} s ({ours.spread}), "
        f"against {bounds[0]:.1f} s to read it and a floor of {bounds[1]:.1f} s: "
        f"{max(bounds) / ours.median:.0%} of the slower, in {ours.peak_bytes / 1e6:.0f} MB, "
        f"error {ours.error:.0e}"
    )


def many_columns(folder: Path, scale: float) -> None:
    """In this process, so that the solve can be timed."""
    workload = Workload("square", int(50_000 * scale), 16_000, "contiguous")
    workload.write(folder)
    path, solving, real = workload.path(folder), [], covariance.leading_eigenpairs
    floor.bare_multiply_adds()
    tile_seconds = [_seconds(floor.multiply, 16_384, 4096)]

    def timed_solve(*arguments: object) -> object:
        solving.append(time.perf_counter())
        return real(*arguments)

    covariance.leading_eigenpairs = timed_solve
    started = time.perf_counter()
    budget = 6_000_000_000 - psutil.Process().memory_info().rss  # as `--memory 6GB` leaves
    model = streampca.fit(path, n_components=50, memory=budget, quiet=True)
    whole, first_pass = time.perf_counter() - started, solving[0] - started
    peak = peak_resident_bytes()
    tile_seconds.append(_seconds(floor.multiply, 16_384, 4096))
    bare = statistics.mean(tile_seconds) * workload.rows / 16_384 * (16_000 / 4096) ** 2
    reference = _variances_by_arpack(path, 50)
    error = np.abs(model.explained_variance - reference).max() / reference[0]
    print(
        f"{workload.rows:,} x 16,000: {whole:.0f} s, pass 1 at {bare / first_pass:.0%} of the peak "
        f"rate, the solve {1 - first_pass / whole:.0%} of the whole, {peak / 1e9:.1f} GB, error "
        f"{error:.0e}"
    )


SCALING = {"rows": ten_times_the_rows, "disk": from_the_disk, "columns": many_columns}


def _repeated(folder: Path, times: int, scale: float) -> tuple[Path, np.ndarray]:
    """One block of the plain workload again and again, with its reference variances."""
    one = Workload("block", int(_BLOCK_ROWS * scale), _COLUMNS, "contiguous")
    if not one.path(folder).exists():
        one.write(folder)
    with h5py.File(one.path(folder)) as file:
        block = file["X"][...]
    with h5py.File(path := folder / f"times-{times}.h5", "w") as file:
        array = file.create_dataset("X", (times * len(block), _COLUMNS), "f4")
        for start in range(0, len(array), len(block)):
            array[start : start + len(block)] = block
    os.sync()  # or writing it back would compete with the runs
    degrees = (len(block) - 1) * times / (times * len(block) - 1)
    return path, reference_variances(one.path(folder)) * degrees


def _evict(path: Path) -> None:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _seconds(function: object, *arguments: object) -> float:
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def _variances_by_arpack(path: Path, count: int) -> np.ndarray:
    with h5py.File(path) as file:
        values = np.concatenate(list(read_blocks(file["X"])), dtype="f8")
    for _ in range(2):
        values -= values.mean(axis=0)
    shape = (values.shape[1],) * 2
    operator = LinearOperator(shape, lambda vector: (values @ vector) @ values, dtype="f8")
    found = eigsh(operator, count, v0=np.ones(shape[0]), return_eigenvectors=False)
    return found[::-1] / (len(values) - 1)
