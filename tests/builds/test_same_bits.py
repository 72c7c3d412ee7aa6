"""Compiled kernels give one set of moments and scores, whatever the CPU and the compiler."""

import json
import os
import platform
import shutil
import sys
from pathlib import Path

import pytest

from streampca.core.kernels.compiled import usable_kernels
from tests.builds.building import built, run
from tests.helpers import ROOT

ARM_PYTHON = os.environ.get("STREAMPCA_TEST_ARM_PYTHON")


@pytest.fixture(scope="module")
def differences(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")

    def digests(python=(sys.executable,), cases=(), **env):
        script = Path(__file__).with_name("digests.py")
        kernel, found = json.loads(run(*python, script, *cases, env=env, cwd=folder))
        assert kernel == env["STREAMPCA_KERNEL"]
        return found

    expected = digests(STREAMPCA_KERNEL=usable_kernels()[0])
    return lambda **how: [key for key, each in digests(**how).items() if each != expected[key]]


@pytest.mark.slow
class TestTheSameBits:
    @pytest.mark.skipif(platform.machine() != "x86_64", reason="It names an older x86 CPU.")
    def test_with_the_portable_kernel_and_the_libraries_of_an_old_cpu(self, differences):
        from numpy._core._multiarray_umath import __cpu_dispatch__

        old = {
            "OPENBLAS_CORETYPE": "Nehalem",
            "NPY_DISABLE_CPU_FEATURES": " ".join(__cpu_dispatch__),
        }
        assert differences(STREAMPCA_KERNEL="portable", **old) == []

    @pytest.mark.parametrize("kernel", usable_kernels()[1:-2])
    def test_with_narrower_vectors(self, differences, kernel):
        assert differences(STREAMPCA_KERNEL=kernel) == []

    def test_is_more_than_blas_gives(self, differences):
        assert "moments of float64" in differences(STREAMPCA_KERNEL="blas")

    @pytest.mark.skipif(not shutil.which("clang"), reason="It needs clang.")
    def test_from_another_compiler(self, differences, tmp_path):
        build = str(built(tmp_path, "clang"))
        assert differences(STREAMPCA_KERNEL=usable_kernels()[0], PYTHONPATH=build) == []

    @pytest.mark.skipif(not ARM_PYTHON, reason="It needs the Python for Arm that .ci/run sets up.")
    @pytest.mark.parametrize(
        ("architecture", "cases"),
        [("armv8-a", []), ("armv8.2-a+dotprod", ["bytes", "signed bytes", "booleans"])],
    )
    def test_on_arm(self, differences, tmp_path, architecture, cases):
        build = str(built(tmp_path, "aarch64-linux-gnu-gcc", f"-march={architecture}"))
        python = "qemu-aarch64", "-cpu", "neoverse-n1", "-L", "/usr/aarch64-linux-gnu", ARM_PYTHON
        env = {"STREAMPCA_KERNEL": "neon", "PYTHONPATH": build}
        assert differences(python=python, cases=cases, **env) == []


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It preloads gcc's sanitizers.")
def test_the_kernels_pass_their_tests_under_the_sanitizers(tmp_path):
    checks = "-fsanitize=address,undefined -fno-sanitize-recover=all"
    quicker_to_compile = "--param=asan-instrumentation-with-call-threshold=0 -fno-peel-loops"
    build = built(tmp_path, "gcc", f"{checks} {quicker_to_compile}")
    env = {
        "LD_PRELOAD": run("gcc", "-print-file-name=libasan.so").strip(),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python frees little at its exit
    }
    shutil.copytree(ROOT / "tests", build / "tests", ignore=shutil.ignore_patterns("released"))
    loaded = "from streampca.core.kernels import _native; print(_native.__file__)"
    assert run(sys.executable, "-c", loaded, env=env, cwd=build).startswith(str(build))
    run(sys.executable, "-m", "pytest", "-xqs", "tests/core/test_kernels.py", env=env, cwd=build)
