"""`--device cuda`. With STREAMPCA_KERNEL=torch or cuda, whole jobs run on that device too."""

import signal
import subprocess
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

import streampca
from streampca import InputError, RunError
from streampca.core.kernels.device import TORCH_DEVICES, current_device, tensors
from streampca.engine.passes import summing
from streampca.sizes import SIZES
from tests.helpers import (
    ROOT,
    assert_close,
    assert_exact,
    before_call,
    contents,
    invoke,
    sample,
    succeed,
    write_hdf5,
)

DEVICE = current_device() and current_device().kernel
FLAG = "--device cuda" if DEVICE == "cuda" else ""
on_a_device = pytest.mark.skipif(not DEVICE, reason="needs STREAMPCA_KERNEL=torch or cuda")
JOB = "import sys, streampca; streampca.fit('data.h5', n_components=2, device={!r})"


def run(program, monkeypatch, **environment):
    Path("data.h5").unlink(missing_ok=True)
    write_hdf5("data.h5", sample(50, 4))
    monkeypatch.delenv("STREAMPCA_KERNEL", raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    return subprocess.run([sys.executable, *program], capture_output=True, text=True)


def test_the_cpu_imports_no_pytorch(monkeypatch):
    Path("torch.py").write_text("raise SystemExit('imported')")
    assert run(["-c", JOB.format("cpu")], monkeypatch).returncode == 0
    assert "imported" in run(["-c", JOB.format("cuda")], monkeypatch).stderr


@pytest.mark.parametrize("flags", ["", "--scheduler local --workers 1"])
def test_a_refusal_names_what_is_missing(flags, monkeypatch):
    line = f"-m streampca fit data.h5 -o m.h5 --device cuda {flags}"
    done = run(line.split(), monkeypatch, CUDA_VISIBLE_DEVICES="")
    lacking = "needs an NVIDIA GPU" if find_spec("torch") else "PyTorch, which is not installed"
    assert (done.returncode, lacking in done.stderr) == (2, True), done.stderr
    assert ("On the worker at" in done.stderr) == bool(flags)
    assert list(contents()) == ["data.h5"]


def test_a_broken_pytorch_is_refused(monkeypatch):
    Path("torch.py").write_text("raise ImportError('libcudnn.so.9: cannot open')")
    done = run(["-m", "streampca", "fit", "data.h5", "-o", "m.h5", "--device", "cuda"], monkeypatch)
    assert (done.returncode, "cannot use the GPU: libcudnn" in done.stderr) == (2, True)


@pytest.fixture
def crossings(monkeypatch):
    """The shape and the type of every matrix that goes to the device."""
    module, seen = tensors(), []
    real = module._up

    def up(values, *others, **keywords):
        if (tensor := real(values, *others, **keywords)).ndim == 2:
            seen.append((tuple(tensor.shape), str(tensor.dtype).removeprefix("torch.")))
        return tensor

    monkeypatch.setattr(module, "_up", up)
    return seen


@on_a_device
@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32"])
def test_tiles_cross_in_their_stored_type_once_a_pass(dtype, crossings):
    rows = (sample(500, 40) * 20 + 100).astype(dtype)
    summary = succeed(f"reduce {write_hdf5('x.h5', rows)} -k 3 -o s.npy --dtype float64 {FLAG}")
    assert_exact(model := streampca.load("s.model.h5"), rows)
    assert_close(np.load("s.npy"), (rows - model.mean) @ model.components.T, atol=1e-11)
    assert [kind for shape, kind in crossings if shape == rows.shape] == [dtype] * 2
    assert summary["kernel"] == DEVICE


@on_a_device
@pytest.mark.parametrize("route", ["covariance", "wide", "iterative"])
@pytest.mark.parametrize("make", [np.asarray, scipy.sparse.csr_array])
def test_each_route_is_exact_with_its_solve_on_the_device(by, route, make, monkeypatch):
    monkeypatch.setattr(SIZES, "least_device_solve", 10)
    kernel, solves = tensors().TorchKernel, []
    real = kernel.leading_eigenpairs
    monkeypatch.setattr(kernel, "leading_eigenpairs", lambda *a: solves.append(1) or real(*a))
    rows = sample(90, 600, offset=1e6) if make is np.asarray else sample(90, 600).clip(0.02) - 0.02
    assert_exact(streampca.fit(make(rows), n_components=4, **by(route)), rows)
    assert solves or route == "iterative"


@on_a_device
@pytest.mark.usefixtures("small_tiles")
def test_runs_repeat_bit_for_bit():
    line = f"reduce {write_hdf5('x.h5', sample(4000, 70, dtype='f4'))} -k 5 {FLAG}"
    succeed(f"{line} --workers 1 -o one.npy")
    with before_call(summing.MergeTree, "add", 3, partial(signal.raise_signal, signal.SIGINT)):
        assert invoke(f"{line} --workers 3 -o three.npy").exit_code == 130
    assert "Resuming" in invoke(f"{line} --workers 2 -o three.npy").stderr
    files = contents()
    assert (files["one.npy"], files["one.model.h5"]) == (
        files["three.npy"],
        files["three.model.h5"],
    )


@on_a_device
def test_dask_workers_use_their_own_device():
    line = f"reduce {write_hdf5('x.h5', sample(4000, 70))} -k 5 {FLAG}"
    succeed(f"{line} -o threads.npy")
    succeed(f"{line} --scheduler local --workers 2 -o dask.npy")
    assert contents()["dask.npy"] == contents()["threads.npy"]


@on_a_device
@pytest.mark.usefixtures("small_tiles")
def test_a_checkpoint_does_not_pass_to_the_cpu(monkeypatch):
    line = f"fit {write_hdf5('x.h5', rows := sample(4000, 70))} -k 5 -o m.h5"
    with before_call(summing.MergeTree, "add", 3, partial(signal.raise_signal, signal.SIGINT)):
        assert invoke(f"{line} {FLAG}").exit_code == 130
    monkeypatch.setenv("STREAMPCA_KERNEL", "blas")
    assert "Resuming" not in invoke(line).stderr
    assert_exact(streampca.load("m.h5"), rows)


@on_a_device
@pytest.mark.parametrize(
    ("product", "make", "options"),
    [
        ("Gram matrix", np.asarray, {}),
        ("Gram matrix", scipy.sparse.csr_array, {}),
        ("products", np.asarray, {"solver": "iterative"}),
        ("scores", np.asarray, {}),
        ("eigenvectors", np.asarray, {}),
    ],
)
def test_a_device_that_rounds_to_float32_stops_the_job(product, make, options, monkeypatch):
    import torch

    owner, name = {
        "scores": (torch.Tensor, "__matmul__"),
        "eigenvectors": (torch.linalg, "eigh"),
    }.get(product, (torch.Tensor, "addmm_"))
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: real(*a[:-1], a[-1].float().double(), **k))
    monkeypatch.setattr(SIZES, "least_device_solve", 10)
    with pytest.raises(RunError, match=f"disagree on the first rows' {product}"):
        streampca.reduce(make(sample(200, 60)), "out.h5", n_components=2, **options)
    assert not Path("out.h5").exists()


@on_a_device
def test_the_option_alone_takes_each_verb_to_the_device(crossings, monkeypatch):
    monkeypatch.delenv("STREAMPCA_KERNEL")
    monkeypatch.setitem(TORCH_DEVICES, "cuda", TORCH_DEVICES[DEVICE])
    data, config = write_hdf5("x.h5", sample(300, 40)), Path("job.toml")
    config.write_text('inputs = ["x.h5"]\noutput = "out"\nn_components = 3\ndevice = "cuda"')
    for line, shape, count in [
        (f"fit {data} -k 3 -o m.h5 --device cuda", (300, 40), 1),
        (f"transform m.h5 {data} -o s.h5 --device cuda", (300, 40), 1),
        ("inverse m.h5 s.h5 -o back.h5 --device cuda", (300, 3), 1),
        ("run job.toml", (300, 40), 2),
        (f"reduce {data} -k 3 -o cpu.h5", (300, 40), 0),
    ]:
        crossings.clear()
        succeed(line)
        assert [each for each, _ in crossings].count(shape) == count, line
    assert "only in float64" in invoke(f"fit {data} -o n.h5 --device cuda --precision mixed").stderr


@on_a_device
@pytest.mark.usefixtures("small_tiles")
def test_the_plan_keeps_to_the_devices_memory(monkeypatch):
    line = f"fit {write_hdf5('x.h5', sample(4000, 70))} -o m.h5 --workers 4 {FLAG}"
    (roomy,) = succeed(f"{line} --dry-run")["passes"]
    each = roomy["device_memory_bytes"] // 4
    monkeypatch.setattr(tensors(), "memory_of", lambda device: (2 * each + 1, 1 << 40))
    (tight,) = succeed(f"{line} --dry-run")["passes"]
    assert (roomy["workers"], tight["workers"], tight["device_memory_bytes"]) == (4, 2, 2 * each)
    monkeypatch.setattr(tensors(), "memory_of", lambda device: (each - 1, 1 << 40))
    with pytest.raises(InputError, match="on the GPU, which has"):
        streampca.fit("x.h5")


@on_a_device
def test_the_benchmark_runs(monkeypatch):
    line = f"{ROOT / 'scripts/benchmark/gpu.py'} --rows 3000 --columns 64 --kernel {DEVICE}"
    done = run(line.split(), monkeypatch)
    assert (done.returncode, "of the floor" in done.stdout) == (0, True), done.stderr
