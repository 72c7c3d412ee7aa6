"""Seeded data, the independent answer, and ways to run the command."""

import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import pandas as pd
import pytest
import zarr
from typer.testing import CliRunner

from streampca.cli.commands import app
from streampca.engine.observer import Observer
from streampca.findings import DOUBTS, DoubtError, Grade

ROOT = Path(__file__).parents[1]
SAMPLES = ROOT.parent / "shared" / "samples"  # public files, which may be absent
COMMAND = [sys.executable, "-m", "streampca"]


def slow(value):
    """A parameter that is left out unless the slow tests are asked for."""
    return pytest.param(value, marks=pytest.mark.slow)


def sample(rows, columns, *, seed=0, offset=0.0, dtype="f8"):
    """Correlated columns with a falling spectrum and a spread of about 1."""
    random = np.random.default_rng(seed)
    factors = random.standard_normal((rows, columns)) / np.arange(1, columns + 1) ** 0.5
    mixing = np.linalg.qr(random.standard_normal((columns, columns)))[0]
    return (factors @ mixing + offset).astype(dtype)


def centred(data):
    """Twice, because at a large offset the first mean is itself rounded."""
    values = np.asarray(data, "f8")
    values = values - values.mean(axis=0)
    return values - values.mean(axis=0)


def reference(data, ddof=1):
    """Variances and components from a float64 SVD."""
    _, singular, vectors = np.linalg.svd(centred(data), full_matrices=False)
    return singular**2 / (len(data) - ddof), vectors


def assert_close(actual, desired, *, rtol=0, atol=0):
    """A tolerance that is not given is 0. NumPy's own default lets float32 rounding pass."""
    __tracebackhide__ = True
    np.testing.assert_allclose(actual, desired, rtol=rtol, atol=atol)


def assert_exact(model, data, tolerance=1e-12):
    """Eigenvalues match the SVD's, and the components are orthonormal eigenvectors."""
    ddof = model.options["ddof"]
    expected = reference(data, ddof)[0]
    bound = tolerance * expected[0]
    assert model.rows == len(data)
    assert (model.explained_variance >= 0).all()
    assert np.abs(model.explained_variance - expected[: model.n_components]).max() <= bound
    values, vectors = centred(data), model.components
    image = vectors @ values.T @ values / (len(data) - ddof)
    assert np.abs(image - model.explained_variance[:, None] * vectors).max() <= bound
    assert_close(vectors @ vectors.T, np.eye(len(vectors)), atol=1e-12)


def bits(model):
    moments = model.moments
    arrays = (model.components, model.explained_variance, moments.gram, moments.shift)
    return b"".join(array.tobytes() for array in (*arrays, moments.remainder))


def write_hdf5(path, data, name="X", **options):
    with h5py.File(path, "a") as file:
        file.create_dataset(name, data=data, **options)
    return str(path)


def write_zarr(path, data, **options):
    zarr.create_array(path, shape=data.shape, dtype=data.dtype, **options)[...] = data
    return str(path)


def write_npy(path, data):
    np.save(path, data)
    return str(path)


def read_output(path, name="scores"):
    """Read with each format's own library."""
    path = Path(path)
    if path.suffix == ".npy":
        return np.load(path)
    if path.suffix == ".parquet":
        return pd.read_parquet(path).to_numpy()
    if path.suffix == ".csv":
        return pd.read_csv(path, dtype=float).to_numpy()
    if path.suffix == ".zarr":
        return zarr.open_group(path, mode="r")[name][...]
    with h5py.File(path) as file:
        return file[name][...]


def contents(folder="."):
    """Every file below `folder`, hidden ones too, with its bytes; None for a folder."""
    paths = sorted(Path(folder).rglob("*"))
    return {str(p.relative_to(folder)): p.read_bytes() if p.is_file() else None for p in paths}


@contextmanager
def umask(mask):
    before = os.umask(mask)
    try:
        yield
    finally:
        os.umask(before)


def invoke(line):
    """Run a command in this process."""
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


def succeed(line):
    result = invoke(f"{line} --json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def spawn(line, **options):
    """Run a command in a process of its own."""
    return subprocess.run(
        [*COMMAND, *line.split()], capture_output=True, text=True, timeout=240, **options
    )


def measured(line, flags="--overwrite"):
    done = spawn(f"{line} --json {flags}")
    assert done.returncode == 0, done.stderr
    summary = json.loads(done.stdout)
    assert summary["peak_memory_bytes"] <= summary["predicted_peak_memory_bytes"]
    return summary["peak_memory_bytes"], summary["predicted_peak_memory_bytes"]


def at_the_least_budget(line, flags="--overwrite"):
    """The amount that a refusal names is enough, and the job stays under it."""
    refused = spawn(f"{line} {flags} --memory 10MB")
    assert refused.returncode == 2
    least = int(re.search(r"Raise --memory to (\d+)MB", refused.stderr)[1])
    peak, predicted = measured(f"{line} --memory {least}MB", flags)
    assert predicted <= least * 1e6
    return peak, predicted


@contextmanager
def before_call(owner, name, number, event=lambda: None, *, optional=False):
    """Have `event` happen just before that call of `owner.name`, counting from 1.

    Unless it is `optional`, the test fails if that call never comes.
    """
    real, calls = getattr(owner, name), count(1)

    def counted(*arguments, **options):
        if next(calls) == number:
            event()
        return real(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, counted)
        yield
    made = next(calls) - 1
    assert optional or made >= number, f"Call {number} of {name} never came: there were {made}."


def assert_same_up_to_signs(scores, expected, atol):
    __tracebackhide__ = True
    scores, expected = np.asarray(scores, "f8"), np.asarray(expected, "f8")
    assert_close(scores * np.sign(np.nansum(scores * expected, axis=0)), expected, atol=atol)


def scores_of(data, count):
    """The leading scores from a float64 SVD."""
    return centred(data) @ reference(data)[1][:count].T


@contextmanager
def _watching_findings():
    """Yield the facts and the refusals that jobs meet. The jobs go on as if allowed to."""
    facts, refusals, note = [], [], Observer.note

    def watching(observer, *findings, allowing=()):
        facts.extend(each for each in findings if each.grade == Grade.FACT)
        try:
            note(observer, *findings, allowing=allowing)
        except DoubtError as error:
            refusals.append(error)
            note(observer, *findings, allowing=DOUBTS)

    with mock.patch.object(Observer, "note", watching):
        yield facts, refusals


@contextmanager
def noting(match=""):
    """Expect a fact that matches, and no doubt."""
    with _watching_findings() as (facts, refusals):
        yield
    assert not refusals
    assert any(re.search(match, each) for each in facts), facts


@contextmanager
def doubting(match=""):
    """Expect a doubt that matches, and then go on to the result that allowing it gives."""
    with _watching_findings() as (_, refusals):
        yield refusals
    assert any(re.search(match, str(each)) for each in refusals), refusals
