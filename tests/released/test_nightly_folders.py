"""Nightly jobs that the release began carry on, without reading their old rows again.

Some keys of the kept sums hash what a fit has learnt. With no new input, that is taken from the
kept sums of all the inputs, by copying or by single operations that IEEE 754 rounds exactly. So a
refit finds the same keys on any CPU. A job from scratch sums anew and may not, so there only the
keys that hash nothing learnt are compared.
"""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import streampca
from tests.helpers import contents, invoke, succeed
from tests.released.cases import (
    ByTheFile,
    array,
    assert_solves,
    batches_in,
    configure,
    days_in,
    rows_in,
    unpack,
)


@pytest.fixture
def job(request, _in_a_scratch_folder, monkeypatch):
    unpack("nightly", f"{request.param}/")
    monkeypatch.chdir(request.param)
    return request.param


def on(*jobs):
    return pytest.mark.parametrize("job", jobs, indirect=True)


def inputs():
    return sorted([*Path().glob("archive/*"), *Path().glob("data/*")])


def arrive():
    shutil.copytree("later", "data", dirs_exist_ok=True)


def kept_sums():
    """Give the names, types and ranks of the arrays in each file."""

    def members(path):
        with np.load(path) as arrays:
            return sorted((name, each.dtype.str, each.ndim) for name, each in arrays.items())

    return {path.stem: members(path) for path in Path("out/state/sums").iterdir()}


def night(rows_read, inputs_read=()):
    summary = succeed("run job.toml")
    assert (summary["rows_read"], summary["inputs_read"]) == (rows_read, list(inputs_read))
    assert not [text for text in summary["warnings"] if "Rebuilding" in text]
    return summary


def settle_any_doubt(job):
    """The gridded job weighs by areas. It stops at that with nothing lost, until it is allowed."""
    if job == "gridded":
        before, result = contents("out/state/sums"), invoke("run job.toml")
        assert (result.exit_code, 'allow = "areas"' in result.stderr) == (2, True)
        assert contents("out/state/sums") == before
        configure("job.toml", allow=["areas"])


def less_group_means(rows, groups):
    return rows - [np.nanmean(rows[groups == group], axis=0) for group in groups]


def filled(rows):
    return np.where(np.isnan(rows), np.nanmean(rows, axis=0), rows)


# Each of these gives a job's rows as they enter the covariance, and their weights if any.
def archived(rows):
    logs = np.log1p(100 * rows / rows.sum(axis=1, keepdims=True))
    weights = np.concatenate([array(path, "times") * array(path, "keep") for path in inputs()])
    return logs / np.linalg.norm(logs, axis=1, keepdims=True), weights


def surveyed(rows):
    totals = np.nansum(rows, axis=1, keepdims=True)
    logs = np.log1p(np.median(totals) * rows / totals)[
        :, [0, 1, 2, 3, 4, 5]
    ]  # as the release chose them
    rows = less_group_means(logs, batches_in(*inputs()))
    scale = np.sqrt(np.nansum(rows**2, axis=0) / (len(rows) - 1))
    return filled((rows / scale).clip(-1.5, 1.5)), None


def gridded(rows):
    weighted = np.delete(rows * array(inputs()[0], "area").ravel(), 1, axis=1)  # which is all gaps
    return less_group_means(weighted, days_in(*inputs())), None


ANSWERS = {
    "archived": archived,
    "surveyed": surveyed,
    "filled": lambda rows: (filled(np.delete(rows, 1, axis=1)), None),
    "gridded": gridded,
    "lagged": lambda rows: (rows, None),
    "growing": lambda rows: (rows, None),
}


def assert_the_model_is_exact(job):
    assert_solves(streampca.load("out/model.h5"), *ANSWERS[job](rows_in(*inputs())))


@on(*ANSWERS, "frozen")
def test_an_idle_run_changes_nothing(job):
    if job == "archived":  # since the release's last run, which the first one notes
        night(0)
        entries = json.loads(Path("out/manifest.json").read_text())["inputs"]
        assert [each["is_archived"] for each in entries] == [True] * 6 + [False] * 6
    before = contents("out")
    assert night(0)["status"] == "unchanged"
    after = contents("out")
    changed = {path for path in before if after[path] != before[path]}
    assert changed - {"metrics.prom"} == {"history.jsonl"}


@on(*ANSWERS)
def test_a_refit_finds_all_the_kept_sums(job):
    before, manifest = contents("out/state/sums"), json.loads(Path("out/manifest.json").read_text())
    configure("job.toml", n_components=4)
    settle_any_doubt(job)
    summary = night(0)
    assert (summary["status"], summary["n_components"]) == ("published", 4)
    assert contents("out/state/sums") == before
    assert_the_model_is_exact(job)
    written = json.loads(Path("out/manifest.json").read_text())
    assert [entry["revision"] for entry in written["inputs"]] == [0] * len(manifest["inputs"])
    written["inputs"] = [{key: e[key] for key in manifest["inputs"][0]} for e in written["inputs"]]
    assert (written["inputs"], written["reading"]) == (manifest["inputs"], manifest["reading"])


@on("archived")
def test_a_new_input_joins_the_archived_ones(job):
    arrive()
    assert night(24, ["data/day-12.h5"])["inputs"] == 13
    assert_the_model_is_exact(job)


@on("archived")
def test_each_input_s_own_sums_are_read(job):
    """A refit needs only the group of all the inputs."""
    for path in Path("out/state/sums").glob("group-*"):
        path.unlink()
    configure("job.toml", n_components=4)
    night(0)
    assert_the_model_is_exact(job)


@on("growing")
def test_a_growing_array_is_read_from_where_the_release_stopped(job):
    with h5py.File("data/all.h5", "a") as file:
        file["X"].resize(58, axis=0)
        file["X"][48:] = np.random.default_rng(0).integers(1, 30, (10, 6))
    night(10, ["data/all.h5, rows 48:58"])
    assert_the_model_is_exact(job)


@on("frozen")
def test_a_frozen_model_scores_only_the_new_input(job):
    arrive()
    assert [Path(path).name for path in succeed("run job.toml")["outputs"]] == ["day-1.npy"]
    expected = ByTheFile("model.h5").scores(rows_in("data/day-1.h5"))
    found = np.load("out/scores/day-1.npy")  # in float32
    np.testing.assert_allclose(found, expected, rtol=1e-7, atol=0)


@on("held")
def test_a_run_that_the_release_held_stays_held(job):
    arrive()
    result = invoke("run job.toml --json")
    summary = json.loads(result.stdout)
    assert summary["tonight"]["outlier_fraction"] < 0.5  # so the alert is the one on the disk
    assert (result.exit_code, len(summary["held"]), summary["status"]) == (3, 1, "published")
    assert not set(summary["held"][0]["inputs"]) & set(summary["inputs_read"])
    assert json.loads(invoke("run job.toml --json").stdout)["status"] == "held"


@on(*(job for job in ANSWERS if job != "growing"))
def test_a_job_from_scratch_keeps_its_sums_as_the_release_did(job):
    """A member that was renamed, but has a default, would load without an error."""
    released = kept_sums()
    shutil.rmtree("out")
    for path in Path().glob("archive/*"):
        path.rename(Path("data", path.name))
    settle_any_doubt(job)
    succeed("run job.toml")
    found = kept_sums()

    def by_pass(sums):
        return sorted((key.split("-")[0], members) for key, members in sums.items())

    assert by_pass(found) == by_pass(released)
    learns = job in ("surveyed", "filled", "gridded")
    stable = {key for key in released if not learns or key.startswith(("totals", "learn"))}
    assert stable
    assert stable <= found.keys()


def test_a_folder_of_format_2():
    """It forgets, calibrates, and was rolled back from a bad third day."""
    unpack("nightly-format-2")
    assert night(0)["inputs_kept_out"] == ["data/2026-01-03.npy"]
    assert streampca.load("out/model.h5").options["calibration"]["rows"] == 200
    shutil.copy("data/2026-01-01.npy", "data/2026-01-04.npy")
    assert night(200, ["data/2026-01-04.npy"])["rows"] == 600
    assert succeed("rollback job.toml --to 1")["restored_run"] == 1


def test_a_folder_of_format_3():
    """It holds a bad third day."""
    unpack("nightly-format-3")
    result = invoke("run job.toml --json")
    summary = json.loads(result.stdout)
    assert (result.exit_code, summary["rows_read"], len(summary["held"])) == (3, 0, 1)
    assert succeed("run job.toml --accept")["rows"] == 600
    assert succeed("rollback job.toml --to 1")["restored_run"] == 1
