"""A job touches only its own folder, and drops or pools no moments unseen."""

import json
import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

from tests.helpers import assert_exact, contents, invoke
from tests.nightly.nights import (
    assert_the_manifest_is_true,
    configure,
    current,
    deliver,
    night,
    rows_of,
)


@pytest.mark.parametrize(
    "theirs",
    [["state/", "model.h5"], ["state/notes.txt"], ["state/work/a", "scores/b"], ["state/work/a"]],
)
def test_a_folder_with_a_state_of_its_own_is_refused(theirs):
    configure(), deliver(0)
    for name in theirs:
        Path("out", name + "x").parent.mkdir(parents=True, exist_ok=True)
        if not name.endswith("/"):
            Path("out", name).write_text("mine")
    before = contents("out")
    assert "which no job wrote" in night(2)["error"]
    assert contents("out") == before


def archived_job():
    configure(keep_missing=True)
    data = [deliver(day) for day in range(2)]
    night()
    Path("data/day-0.h5").unlink()
    return data


def test_another_config_cannot_take_the_folder():
    data = archived_job()
    shutil.copyfile("job.toml", "first.toml")
    Path("other.toml").write_text('inputs = "data/day-1.h5"\noutput = "out"\nn_components = 1')
    assert "which has other inputs" in invoke("run other.toml").stderr
    Path("other.toml").write_text(Path("job.toml").read_text().replace("true", "false"))
    assert "job.toml, which has other options" in invoke("run other.toml").stderr
    Path("other.toml").write_text(Path("other.toml").read_text().replace('"out"', '"other"'))
    assert invoke("run other.toml").exit_code == 0
    Path("job.toml").unlink()  # so the copy is the same job, renamed
    data.append(deliver(2))
    assert invoke("run first.toml --quiet").stderr == ""
    assert_exact(current(), np.vstack(data))


def test_archived_moments_go_only_when_the_config_says_so():
    data = archived_job()
    configure()
    assert "keep_missing = false" in night(2)["error"]
    configure(keep_missing=False)
    night()
    assert_exact(current(), data[1])


def test_deleted_scores_are_written_again():
    configure()
    data = {"day-0": deliver(0)}
    night()
    shutil.rmtree("out/scores/day-0.zarr")
    (warning,) = night()["warnings"]
    assert "scores/day-0.zarr" in warning
    assert night()["warnings"] == []
    assert_the_manifest_is_true(data)


@pytest.mark.parametrize("is_allowed", [False, True])
def test_inputs_that_an_upgrade_reads_otherwise_are_summed_again(monkeypatch, is_allowed):
    configure(keep_missing=True, missing="drop")
    data = [rows_of(day) for day in range(3)]
    for day, rows in enumerate(data):
        deliver(day, np.vstack([rows, np.full(12, 9999)]) if day else rows)
        with h5py.File(f"data/day-{day}.h5", "a") as file:
            file["X"].attrs.update({"valid_max": 2000.0} if day else {})
    with monkeypatch.context() as older:
        older.setattr("streampca.io.sources.views.RANGE_ATTRIBUTES", ())
        older.setattr("streampca.nightly.night.READING_REVISION", 0)
        assert night()["rows"] == 1802
    Path("data/day-1.h5").rename("archived.h5")
    assert "To have them read again, bring them back" in invoke("run job.toml").stderr
    assert current().rows == 1802
    if is_allowed:
        configure(keep_missing=True, missing="drop", allow=["archived-revised"])
        summary = night()
        assert (summary["inputs_read"], len(summary["outputs"])) == (["data/day-2.h5"], 1)
        assert any("The archived data/day-1.h5" in each for each in summary["notes"])
        assert any("The archived data/day-1.h5" in each for each in current().notes)
        assert night()["status"] == "unchanged"
        Path("archived.h5").touch()
    Path("archived.h5").rename("data/day-1.h5")
    night()
    assert_exact(current(), np.vstack(data))
    assert json.loads(Path("out/manifest.json").read_text())["reading_revision"] == 2


def test_altered_results_are_put_right():
    configure(), deliver(0), night()
    before = current().id
    Path("out/model.h5").write_bytes(b"cut short")
    shutil.rmtree("out/scores/day-0.zarr/scores")
    warnings = night()["warnings"]
    assert current().id == before
    if os.listxattr("out/scores/day-0.zarr"):
        assert "are written again" in warnings[0]
        assert_the_manifest_is_true({"day-0": rows_of(0)})


@pytest.mark.parametrize("keys", [{}, {"skip": ["day-8"]}], ids=["new", "skipped"])
def test_all_altered_scores_are_put_right_at_once_beside_another_file(keys):
    configure(**keys), [deliver(day) for day in range(8)], night()
    if not os.listxattr("out/scores/day-0.zarr"):
        pytest.skip("this disk keeps no stamps")
    for day in range(8):
        shutil.rmtree(f"out/scores/day-{day}.zarr/scores")
    deliver(8), night()
    assert_the_manifest_is_true({f"day-{day}": rows_of(day) for day in range(8 if keys else 9)})


def test_a_folder_that_has_the_name_of_new_scores_is_kept():
    configure(), deliver(0), night(), deliver(1)
    Path("out/scores/day-1.zarr").mkdir()
    Path("out/scores/day-1.zarr/thesis.txt").write_text("mine")
    assert "will not be replaced" in night(2)["error"]
    assert Path("out/scores/day-1.zarr/thesis.txt").read_text() == "mine"


@pytest.mark.parametrize("has_a_copy", [True, False])
def test_archived_moments_outlive_a_lost_manifest(has_a_copy):
    data = archived_job()
    Path("out/manifest.json").rename("backup.json")
    if has_a_copy:
        assert "restored from its copy" in night()["warnings"][0]
    else:
        Path("out/state/manifest.json").unlink()
        assert "Restore the manifest from a backup" in night(2)["error"]
        Path("backup.json").replace("out/manifest.json")
    data.append(deliver(2))
    night()
    assert_exact(current(), np.concatenate(data))


def test_a_job_that_took_groups_and_covariates_in_turn_is_fitted_again(monkeypatch):
    configure(center_by="file", regress_out="row_total"), deliver(0), deliver(1)
    with monkeypatch.context() as older:
        older.setattr("streampca.nightly.night.READING_REVISION", 1)
        night()
    assert night()["inputs_read"] == ["data/day-0.h5", "data/day-1.h5"]
    assert night()["status"] == "unchanged"
