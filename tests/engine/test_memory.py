"""Measured peaks against the plan, each in a fresh process."""

import re
import subprocess
import sys

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
import scipy.sparse
import zarr

from streampca.engine import machine
from tests import makers
from tests.helpers import at_the_least_budget, invoke, measured, write_hdf5, write_npy, write_zarr


def noise(rows, columns, dtype="f4"):
    return (np.random.default_rng(0).random((rows, columns), "f4") * 100).astype(dtype)


def cropped_virtual(parts, **layout):
    virtual = h5py.VirtualLayout((sum(map(len, parts)), parts[0].shape[1] - 1), "f4")
    for index, part in enumerate(parts):
        source = h5py.VirtualSource(write_hdf5(f"{index}.h5", part, **layout), "X", part.shape)
        virtual[index * len(part) : (index + 1) * len(part)] = source[:, 1:]
    with h5py.File("data", "w") as file:
        file.create_virtual_dataset("X", virtual)
    return "data"


JOBS = {
    "many virtual sources": lambda: cropped_virtual([noise(200, 32)] * 200, compression="gzip"),
    "tiny virtual chunks": lambda: cropped_virtual([noise(2000, 200)], chunks=(1, 4)),
    "large zstd chunks": lambda: write_zarr("data", noise(40_000, 500), chunks=(12_000, 500)),
    "gzip shards": lambda: write_zarr(
        "data",
        noise(20_000, 300),
        chunks=(8000, 300),
        shards=(16_000, 300),
        compressors=zarr.codecs.GzipCodec(level=1),
    ),
    "column chunks": lambda: write_hdf5("data", noise(200_000, 100), chunks=(100_000, 1)),
    "large lzf chunks": lambda: write_hdf5(
        "data", noise(30_000, 400).round(), chunks=(10_000, 400), compression="lzf"
    ),
    "tiny chunks": lambda: write_hdf5("data", noise(1200, 600), chunks=(4, 3)),
    "wide": lambda: write_hdf5("data", noise(3000, 2500, "u1")),
}


QUICK_JOBS = ("large zstd chunks", "large lzf chunks")


@pytest.mark.parametrize(
    "job", [job if job in QUICK_JOBS else pytest.param(job, marks=pytest.mark.slow) for job in JOBS]
)
def test_the_peak_is_within_the_plan_and_the_plan_is_not_idle(job):
    line = f"reduce {JOBS[job]()} -k 20 -o scores.zarr --workers 3"
    _, ample = measured(line)  # which may keep decoded rows, and still allows for decoding them
    just_enough = f"{line} --memory {ample // 10**6 + 3}MB"
    for peak, predicted in (at_the_least_budget(line), measured(just_enough)):
        assert peak > 0.5 * predicted


def sparse_cells(kind):
    counts = scipy.sparse.random_array((150_000, 400), density=0.05, dtype="f4", rng=0)
    return makers.h5ad(counts, kind)


def table(write, name):
    write(pa.table(makers.frame(noise(100_000, 40)).assign(id=range(100_000))), name)
    return f"{name} --id-column id"


OTHER_JOBS = {
    "CSC": lambda: f"{sparse_cells(scipy.sparse.csc_matrix)} -o scores.nc",
    "CSV": lambda: f"{table(pyarrow.csv.write_csv, 'data')} -o scores.csv",
    "Parquet": lambda: f"{table(pyarrow.parquet.write_table, 'data')} -o scores.parquet",
    "wide route": lambda: f"{write_hdf5('data', noise(500, 40_000), chunks=(1, 40_000))} -o s.h5",
    "iterative": lambda: (
        f"{write_hdf5('data', noise(300, 30_000))} -o s.h5 --solver iterative --max-passes 7"
        " --allow unconverged"
    ),
}


@pytest.mark.parametrize("make", OTHER_JOBS.values(), ids=OTHER_JOBS)
@pytest.mark.slow
def test_other_formats_and_routes(make):
    peak, predicted = measured(f"reduce {make()} -k 20 --memory 500MB")
    assert 0.5 * predicted < peak < 500e6


def grouped(rows, columns, groups):
    write_hdf5("data", np.arange(rows) % groups, "batch")
    return f"{write_hdf5('data', noise(rows, columns))} -d X --center-by batch"


def labelled(rows, columns, groups):
    write_hdf5("data", (np.arange(rows) % groups).astype("S"), "batch")
    return f"{write_hdf5('data', noise(rows, columns))} -d X --regress-out batch"


COUNTING = "--normalize-total median --log1p --top-variable 200 --standardize --clip 10"
PREPARED_JOBS = {
    "sparse counts": lambda: f"{sparse_cells(scipy.sparse.csr_matrix)} {COUNTING}",
    "dense counts": lambda: f"{write_hdf5('data', noise(3000, 12_000, 'u1'))} {COUNTING}",
    "every step": lambda: (
        f"{makers.cells_for_every_step(20_000, 1000)} {COUNTING} --center-by batch "
        "--weights times --row-mask kept"
    ),
    "sparse regression": lambda: (
        f"{makers.cells_for_every_step(20_000, 1000)} --where row_total>570 --regress-out "
        "row_total,batch --top-variable 900 --top-variable-by batch"
    ),
    "many terms": lambda: labelled(20_000, 1000, 400),
    "terms with gaps": lambda: f"{labelled(20_000, 500, 40)} --missing mean",
    "pearson": lambda: (
        f"{sparse_cells(scipy.sparse.csr_matrix)} --normalize pearson --top-variable 200"
    ),
    "em": lambda: (
        f"{write_hdf5('data', np.where(noise(9000, 300) < 9, np.nan, noise(9000, 300)))} "
        "--normalize snv --missing em --max-passes 1 --allow unconverged"
    ),
    "many groups": lambda: grouped(40_000, 300, 10_000),
    "wide anomalies": lambda: grouped(400, 60_000, 12),
}


@pytest.mark.slow
@pytest.mark.parametrize("make", PREPARED_JOBS.values(), ids=PREPARED_JOBS)
def test_steps_keep_to_the_plan(make):
    line = f"reduce {make()} -k 20 -o scores.zarr --workers 2"
    for peak, predicted in (at_the_least_budget(line), measured(line)):
        assert peak > 0.4 * predicted


@pytest.mark.slow
def test_every_component_and_the_other_commands():
    for name, rows in (("a", 1600), ("b", 1700)):
        write_npy(f"{name}.npy", noise(rows, 1500))
    at_the_least_budget("fit a.npy -o a.h5 --precision mixed")
    measured("fit b.npy -o b.h5")
    at_the_least_budget("merge a.h5 b.h5 -o model.h5")
    at_the_least_budget("transform model.h5 a.npy -o scores.h5")
    at_the_least_budget("inverse model.h5 scores.h5 -o restored.npy --dtype float64")
    at_the_least_budget("reduce a.npy -k 0.9 -o scores.npy")


@pytest.mark.slow
def test_float16_is_converted_block_by_block_and_memory_does_not_grow_with_the_rows():
    block, peaks = noise(100_000, 100, "f2"), []
    for repeats in (2, 10):  # the second is 200 MB, and 800 MB as float64
        with h5py.File("data.h5", "w") as file:
            array = file.create_dataset("X", (repeats * len(block), 100), "f2")
            for index in range(repeats):
                array[index * len(block) : (index + 1) * len(block)] = block
        peaks.append(measured("reduce data.h5 -k 50 -o scores.h5 --memory 180MB --workers 2")[0])
    assert peaks[1] < min(1.05 * peaks[0], 180e6)


@pytest.mark.parametrize(
    "data",
    [
        "'data.npy'",
        "np.load('data.npy', mmap_mode='r')",
        "np.load('data.npy', mmap_mode='r').reshape(100, -1).T",
        "(np.random.default_rng(seed).random((5000, 100)) for seed in range(60))",
    ],
)
def test_from_python_the_budget_bounds_the_increase(data):
    write_npy("data.npy", noise(400_000, 100))
    program = f"""
import numpy as np
from streampca import fit
from streampca.engine.machine import peak_resident_bytes, resident_bytes
ballast = np.ones(20_000_000)
before = resident_bytes()
fit({data}, n_components=3, memory="80MB")
print(peak_resident_bytes() - before)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) < 80e6


def test_a_job_too_large_on_both_sides_is_refused_with_what_it_needs():
    with h5py.File("data.h5", "w") as file:
        file.create_dataset("X", (300_000, 200_000), "f4")
    result = invoke("fit data.h5 -k 3 -o model.h5 --memory 8GB")
    assert result.exit_code == 2
    assert re.search(r"needs 6\d\d GB .* 200,000 x 200,000 .* --solver iterative", result.stderr)


@pytest.mark.parametrize(
    ("cgroup", "files"),
    [
        (
            "0::/job/step\n",
            {
                "job/memory.max": "1000000",
                "job/step/memory.max": "max",
                "job/cpu.max": "50000 100000",
            },
        ),
        (
            "4:memory:/job/step\n2:cpu,cpuacct:/job\n",
            {
                "memory/job/memory.limit_in_bytes": "1000000",
                "cpu/job/cpu.cfs_quota_us": "100000",
                "cpu/job/cpu.cfs_period_us": "100000",
            },
        ),
    ],
)
def test_defaults_respect_an_enclosing_cgroup(tmp_path, cgroup, files):
    paths = {"proc/self/cgroup": cgroup} | {f"sys/fs/cgroup/{k}": v for k, v in files.items()}
    for name, text in paths.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert machine.usable_memory(tmp_path) == 800_000
    assert machine.usable_cores(tmp_path) == 1
