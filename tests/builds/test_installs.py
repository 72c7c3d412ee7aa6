"""An installed copy runs the main job outside the checkout, with a C compiler and without."""

import json
import re
import sys

import pytest

import streampca
from streampca.core.kernels.choosing import usable_kernels
from tests.builds.building import run, sources
from tests.helpers import (
    assert_close,
    assert_exact,
    invoke,
    read_output,
    sample,
    succeed,
    write_hdf5,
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
