"""The same bits for any budget and any number of threads."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import streampca
from streampca.core.kernels.compiled import is_compiled
from streampca.engine import machine
from streampca.engine.passes import summing
from streampca.io.readers.hdf5 import Hdf5Source
from streampca.sizes import SIZES
from tests.helpers import (
    assert_close,
    assert_exact,
    before_call,
    bits,
    read_output,
    sample,
    write_hdf5,
    write_zarr,
)

pytestmark = pytest.mark.filterwarnings("ignore:The budget cannot hold")


@pytest.fixture(autouse=True)
def _steady_memory(monkeypatch):
    """What this process holds drifts, and these tests pick budgets to the megabyte."""
    monkeypatch.setattr(machine, "resident_bytes", lambda: 0)


def least_memory(*arguments, **options):
    with pytest.raises(streampca.InputError, match="Raise memory") as refusal:
        streampca.reduce(*arguments, memory=1, **options)
    return re.search(r"to (\w+) or more", str(refusal.value))[1]


def reduced(path, **options):
    model = streampca.reduce(path, "scores.zarr", n_components=5, overwrite=True, **options)
    return bits(model), read_output("scores.zarr").tobytes()


@pytest.mark.parametrize(
    ("chunks", "precision"),
    [
        (None, "mixed"),
        ((20_011, 1), "float64"),
        pytest.param((300, 70), "float64", marks=pytest.mark.slow),
    ],
)
def test_workers_and_budgets(chunks, precision):
    data = sample(110_000, 200, offset=1e3, dtype="f4")
    path = write_hdf5("data.h5", data, chunks=chunks)
    expected = reduced(path, workers=1, precision=precision)
    least = least_memory(path, "other.zarr", n_components=5, precision=precision)
    for options in ({"workers": 2}, {"workers": 7}, {"workers": 3, "memory": least}):
        assert reduced(path, precision=precision, **options) == expected
    if precision == "float64":
        assert_exact(streampca.load("scores.model.h5"), data)


@pytest.mark.usefixtures("short_segments")
def test_threads_that_share_panels_and_results_that_wait_on_disk():
    data = np.random.default_rng(0).integers(-9, 9, (27_000, 1100), "i1")
    path = write_zarr("data.zarr", data, chunks=(1000, 1100))
    assert summing.most_waiting(8 * 1100**2) == 1
    expected = reduced(path, workers=1)
    with before_call(summing.MergeTree, "add", 3):  # which sends the first two to the disk
        assert reduced(path, workers=5) == expected
    variances = np.linalg.eigvalsh(np.cov(data, rowvar=False))[::-1][:5]
    model = streampca.load("scores.model.h5")
    assert_close(model.explained_variance, variances, rtol=1e-12)


def test_where_results_wait_does_not_matter(monkeypatch):
    data = sample(7 * 8192, 512, dtype="f2")
    expected = bits(streampca.fit(data, n_components=2))
    monkeypatch.setattr(SIZES, "waiting_result_bytes", 0)
    with before_call(summing.MergeTree, "_spill", 1):
        assert bits(streampca.fit(data, n_components=2)) == expected


def test_the_callers_blas_threads_neither_matter_nor_change():
    data = sample(2000, 400)
    with threadpool_limits(1):
        expected = bits(streampca.fit(data))
    with threadpool_limits(2), ThreadPoolExecutor(3) as threads:
        before = threadpool_info()
        assert set(threads.map(lambda _: bits(streampca.fit(data)), range(3))) == {expected}
        assert threadpool_info() == before


@pytest.mark.parametrize("budget", ["tight", "enough", "room to keep the rows"])
def test_chunks_are_decoded_as_often_as_the_plan_says(monkeypatch, budget):
    rows = sample(60_000, 200, dtype="f4")
    path = write_hdf5("data.h5", rows, chunks=(30_000, 1), shuffle=True)
    options = {"n_components": 2}
    if tight := budget == "tight":
        options["memory"] = least_memory(path, "scores.npy", **options)
    if budget == "enough":
        plan = streampca.reduce(path, "scores.npy", dry_run=True, **options)
        options["memory"] = plan["predicted_peak_memory_bytes"]
    plan = streampca.reduce(path, "scores.npy", dry_run=True, **options)
    planned = [stage["decodes_per_chunk"] for stage in plan["passes"]]
    assert (min(planned) > 1) == tight

    decoded, real = [], Hdf5Source._decode_here
    monkeypatch.setattr(Hdf5Source, "_decode_here", lambda *each: decoded.append(1) or real(*each))
    model = streampca.reduce(path, "scores.npy", **options)
    assert len(decoded) == 400 * (1 if budget == "room to keep the rows" else sum(planned))
    assert_close(np.load("scores.npy"), model.transform(rows), atol=1e-4)


_LOADING_LATE = """
import sys
from threadpoolctl import threadpool_info
from streampca.cli.commands import app
from streampca.core.kernels.libraries import single_thread, with_lapack

app("reduce data.h5 -k 2 --no-center --missing mean -o scores.h5".split(), standalone_mode=False)
assert not {"scipy.linalg", "scipy.sparse"} & set(sys.modules)
with single_thread(), with_lapack():
    assert "scipy.linalg" in sys.modules
    assert {each["num_threads"] for each in threadpool_info()} == {1}
assert {each["num_threads"] for each in threadpool_info()} == {2}
"""


@pytest.mark.skipif(not is_compiled(), reason="the BLAS kernel needs SciPy from the start")
@pytest.mark.skipif(machine.usable_cores() < 2, reason="BLAS would have one thread anyway")
def test_a_small_command_loads_no_scipy_whose_blas_is_limited_when_it_comes(monkeypatch):
    data = sample(3000, 8)
    data[5, 5] = np.nan  # which takes the careful way through each pass
    write_hdf5("data.h5", data)
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "2")
    subprocess.run([sys.executable, "-c", _LOADING_LATE], check=True, capture_output=True)
