"""An installed copy runs the main job outside the checkout, with a C compiler and without."""

import json
import os
import re
import sys

import numpy as np
import pytest

import streampca
from streampca.core.kernels.compiled import usable_kernels
from tests import makers
from tests.builds.building import run, sources
from tests.helpers import (
    COMMAND,
    ROOT,
    assert_close,
    assert_exact,
    contents,
    invoke,
    read_output,
    sample,
    succeed,
    write_hdf5,
    write_zarr,
)

PIP = sys.executable, "-m", "pip"
OFFLINE = "--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"


def test_the_extension_was_built_here():
    assert usable_kernels() != ("blas",), "The C kernels did not compile. See pip install -v."


def test_the_plan_and_the_summary_name_the_kernel(each_kernel):
    write_hdf5("data.h5", sample(30, 4))
    for flags in ("--dry-run", "--overwrite"):
        line = f"fit data.h5 -o model.h5 {flags}"
        assert succeed(line)["kernel"] == each_kernel
        assert re.search(rf"^Kernel +{each_kernel}$", invoke(line).stdout, re.MULTILINE)


def test_a_kernel_that_cannot_run_here_is_refused(monkeypatch):
    monkeypatch.setenv("STREAMPCA_KERNEL", "altivec")
    result = invoke(f"fit {write_hdf5('data.h5', sample(30, 4))} -o model.h5")
    assert result.exit_code == 2
    assert "STREAMPCA_KERNEL is 'altivec'" in result.stderr
    assert "portable, blas." in result.stderr


def a_wheel(folder, env):
    run(sys.executable, "setup.py", "sdist", cwd=folder)
    run(*PIP, "wheel", *OFFLINE, *folder.glob("dist/*.tar.gz"), env=env, cwd=folder)
    (wheel,) = folder.glob("*-cp311-abi3-*.whl")
    return wheel


def a_git_repository(folder, env):
    git = "git", "-c", "user.name=A test", "-c", "user.email=test@example.com"
    for command in (["init"], ["add", "."], ["commit", "-m", "All"]):
        run(*git, *command, cwd=folder)
    return f"git+{folder.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("has_compiler", [True, False])
@pytest.mark.parametrize("make", [a_wheel, a_git_repository])
def test_an_install_runs_the_main_job(make, has_compiler, tmp_path):
    env, site = {} if has_compiler else {"CC": "no-such-compiler"}, tmp_path / "site"
    run(*PIP, "install", *OFFLINE, "--target", site, make(sources(tmp_path / "src"), env), env=env)
    write_hdf5("data.h5", data := sample(3000, 20), compression="gzip", shuffle=True)

    here = {"PYTHONPATH": str(site)}
    where = run(sys.executable, "-c", "import streampca; print(streampca.__file__)", env=here)
    assert where.startswith(str(site))
    job = "reduce data.h5 -o scores.zarr -k 3 --model model.h5 --report report.html --json"
    summary = json.loads(run(site / "bin" / "streampca", *job.split(), env=here))
    assert (summary["kernel"] != "blas") == has_compiler
    assert_exact(model := streampca.load("model.h5"), data)
    assert_close(read_output("scores.zarr"), (data - model.mean) @ model.components.T, atol=1e-12)


@pytest.mark.slow
def test_the_oldest_libraries_that_are_allowed_run_the_main_job(tmp_path):
    uv, python = (sys.executable, "-m", "uv"), tmp_path / "old/bin/python"
    run(*uv, "venv", "--quiet", "--python", sys.executable, "old")
    oldest = "--resolution", "lowest-direct", "--python", python
    folder = sources(tmp_path / "src")
    run(*uv, "pip", "install", *oldest, "--extra", "tables", "-r", folder / "pyproject.toml")
    write_zarr("data.zarr", data := sample(3000, 20), chunks=(500, 20), shards=(1000, 20))
    np.savetxt("more.txt", more := sample(50, 20, seed=1))
    job = "reduce data.zarr more.txt -k 3 -o scores.zarr --scheduler local --workers 1"
    for line in (job, "inverse scores.model.h5 scores.zarr -o restored.parquet"):
        run(python, "-m", "streampca", *line.split(), env={"PYTHONPATH": str(folder)})
    assert_exact(streampca.load("scores.model.h5"), np.vstack([data, more]))
    assert read_output("restored.parquet").shape == (3050, 20)


@pytest.mark.slow
def test_sparse_input_needs_no_writable_home_or_install(tmp_path):
    path, before = makers.h5ad(sample(50, 6)), contents(ROOT / "streampca")
    nowhere = dict.fromkeys(("HOME", "XDG_CACHE_HOME"), os.devnull) | {
        "PYTHONDONTWRITEBYTECODE": "1"
    }
    assert json.loads(run(*COMMAND, "fit", path, "-o", "m.h5", "--json", env=nowhere))["rows"] == 50
    assert {name for name in contents(ROOT / "streampca") if "__pycache__" not in name} <= {*before}
