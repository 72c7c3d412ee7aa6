"""Runs that stop early, at chosen points. `test_kills.py` stops them at random ones."""

import errno
import os
import signal
import threading
from pathlib import Path

import h5py
import pytest

import streampca
from streampca.engine.passes import mapping, summing
from streampca.io.writers import tables, writer
from streampca.io.writers.zarr import ZarrWriter
from streampca.storage import targets
from tests.helpers import (
    assert_close,
    assert_exact,
    before_call,
    contents,
    invoke,
    read_output,
    sample,
    succeed,
    write_hdf5,
)

ROWS = 90_000
DATA = sample(ROWS, 16, offset=100, dtype="f4")


@pytest.fixture(autouse=True)
def _input(short_segments):
    # Chunks of a prime length, so that output chunks straddle the segments.
    write_hdf5("data.h5", DATA, chunks=(5003, 16))
    Path("out").mkdir()


def line(suffix="zarr"):
    return f"reduce data.h5 -k 3 -o out/scores.{suffix} --workers 2"


def uninterrupted(suffix="zarr"):
    Path("whole").mkdir()
    succeed(line(suffix).replace("out/", "whole/"))
    return contents("whole")


def run_until(owner, name, calls, event, command):
    with before_call(owner, name, calls, event):
        return invoke(command)


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def fill_the_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def visible():
    return [path.name for path in Path("out").iterdir() if not path.name.startswith(".")]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
@pytest.mark.parametrize("segments", [1, 4, 7])
def test_pass_1_reads_only_what_is_left(number, status, segments):
    stopped = run_until(
        summing.MergeTree, "add", segments, lambda: signal.raise_signal(number), line()
    )
    assert (stopped.exit_code, visible()) == (status, [])
    assert succeed(line())["rows_read"] == ROWS - segments * 2 * 5003
    assert contents("out") == uninterrupted()


@pytest.mark.parametrize("suffix", ["zarr", "h5", "npy", "parquet"])
def test_pass_2_writes_only_what_is_left(suffix):
    assert (
        run_until(mapping.OutputCollector, "take", 2, press_ctrl_c, line(suffix)).exit_code == 130
    )
    assert not visible()
    summary = succeed(line(suffix))
    assert summary["rows_read"] == 0
    assert 0 < summary["rows_written"] < ROWS
    assert contents("out") == uninterrupted(suffix)


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
@pytest.mark.parametrize(("event", "status"), [(press_ctrl_c, 130), (fill_the_disk, 1)])
def test_a_table_grows_during_the_pass_and_is_made_again_after_a_stop(
    suffix, event, status, monkeypatch
):
    monkeypatch.setattr(tables, "_VALUES_AT_ONCE", 3000)
    sizes = []

    def look_and_stop():
        (staged,) = Path("out").glob(f".*/new/scores.{suffix}")
        sizes.append(staged.stat().st_size)
        event()

    stopped = run_until(tables._TableWriter, "read", 20, look_and_stop, line(suffix))
    assert (stopped.exit_code, visible()) == (status, [])
    assert 0 < succeed(line(suffix))["rows_written"] < ROWS
    assert contents("out") == uninterrupted(suffix)
    assert 0.1 < sizes[0] / Path(f"out/scores.{suffix}").stat().st_size < 0.9


@pytest.mark.parametrize("suffix", ["h5", "parquet"])
def test_a_flush_that_fails_in_the_background_fails_the_job(suffix, monkeypatch):
    monkeypatch.setattr(tables, "_VALUES_AT_ONCE", 30_000)
    monkeypatch.setattr(writer, "_FLUSHED_BYTES", 100_000)
    failures, fsync = [fill_the_disk], os.fsync

    def fail_once(file):  # as Linux does, which then forgets
        if threading.current_thread() is not threading.main_thread() and failures:
            failures.pop()()
        fsync(file)

    monkeypatch.setattr(os, "fsync", fail_once)
    stopped = invoke(line(suffix))
    assert (stopped.exit_code, visible()) == (1, [])
    assert "No space left" in stopped.stderr
    succeed(line(suffix))
    assert contents("out") == uninterrupted(suffix)


@pytest.mark.parametrize("calls", [1, 2])
def test_a_stop_while_publishing_needs_no_overwrite(calls):
    assert (
        run_until(targets.LocalTarget, "publish", calls, interrupt_at_once, line()).exit_code == 130
    )
    summary = succeed(line())
    assert (summary["rows_read"], summary["rows_written"]) == (0, 0)
    assert contents("out") == uninterrupted()


def interrupt_at_once():
    raise KeyboardInterrupt


def test_a_full_disk_leaves_the_previous_outputs_and_a_checkpoint():
    succeed(f"{line()} --whiten")
    before = contents("out")
    failed = run_until(ZarrWriter, "write", 12, fill_the_disk, f"{line()} --overwrite")
    assert failed.exit_code == 1
    assert "Writing out/scores.zarr failed: No space left on device" in failed.stderr
    assert {k: v for k, v in contents("out").items() if not k.startswith(".")} == before
    assert succeed(f"{line()} --overwrite")["rows_read"] == 0
    assert contents("out") == uninterrupted()


def flip_a_bit(pattern):
    path = min(Path("out").glob(pattern))
    stored = bytearray(path.read_bytes())
    stored[min(len(stored) // 2, 9000)] ^= 1
    path.write_bytes(stored)


PASS_1, PASS_2 = (summing.MergeTree, "add", 5), (mapping.OutputCollector, "take", 2)


@pytest.mark.parametrize(
    ("point", "suffix", "pattern"),
    [
        (PASS_1, "zarr", ".*/checkpoint/state.json"),
        (PASS_1, "zarr", ".*/checkpoint/*.npz"),
        (PASS_2, "zarr", ".*/new/scores.zarr/scores/c.0.0"),
        (PASS_2, "npy", ".*/new/scores.npy"),
    ],
)
def test_damage_is_set_aside_with_a_note(point, suffix, pattern):
    run_until(*point, press_ctrl_c, line(suffix))
    flip_a_bit(pattern)
    assert "damaged, so it was set aside" in succeed(line(suffix))["warnings"][0]
    assert contents("out") == uninterrupted(suffix)


def test_a_lost_chunk_of_labels_is_written_again():
    run_until(*PASS_2, press_ctrl_c, line())
    next(Path("out").glob(".*/new/scores.zarr/pc/c.0")).unlink()
    assert "damaged, so it was set aside" in succeed(line())["warnings"][0]
    assert contents("out") == uninterrupted()


def test_a_staged_model_that_is_lost_is_fitted_again():
    run_until(*PASS_2, press_ctrl_c, line())
    os.truncate(min(Path("out").glob(".*/new/scores.model.h5")), 100)
    assert succeed(line())["rows_read"] == ROWS
    assert contents("out") == uninterrupted()


@pytest.mark.parametrize("point", [PASS_1, PASS_2])
@pytest.mark.parametrize("change", ["input", "option"])
def test_the_checkpoint_of_another_job_is_set_aside(point, change):
    run_until(*point, press_ctrl_c, line())
    if change == "input":
        os.utime("data.h5")
    summary = succeed(line() + " --standardize" * (change == "option"))
    assert "belongs to other inputs" in summary["notes"][0]
    assert summary["rows_read"] == ROWS
    model = streampca.load("out/scores.model.h5")
    assert_close(read_output("out/scores.zarr"), model.transform(DATA), atol=1e-5)
    assert len(list(Path("out").iterdir())) == 2


def test_a_refused_command_leaves_the_checkpoint_for_the_right_one():
    run_until(*PASS_1, press_ctrl_c, line())
    assert invoke(f"{line()} --memory 1MB").exit_code == 2
    assert invoke(line().replace("-k 3", "-k 300")).exit_code == 2
    assert succeed(f"{line()} --workers 1")["rows_read"] < ROWS


@pytest.mark.parametrize("point", [PASS_1, PASS_2])
@pytest.mark.parametrize("change", [os.utime, lambda path: os.truncate(path, 10_000)])
def test_an_input_that_changes_during_a_run_is_refused(point, change):
    result = run_until(*point, lambda: change("data.h5"), f"{line()} --checkpoint-every 0")
    assert result.exit_code == 2
    assert "data.h5 changed while it was being read" in result.stderr
    assert not contents("out")


def test_resuming_does_not_replace_a_model_that_has_appeared_meanwhile():
    run_until(*PASS_2, press_ctrl_c, line())
    Path("out/scores.model.h5").write_text("precious")
    assert "scores.model.h5 already exists" in invoke(line()).stderr
    assert Path("out/scores.model.h5").read_text() == "precious"


def test_forgetting_overwrite_on_the_second_run_keeps_the_checkpoint():
    succeed(f"{line()} --whiten")
    run_until(*PASS_2, press_ctrl_c, f"{line()} --overwrite")
    assert "already exists" in invoke(line()).stderr
    assert succeed(f"{line()} --overwrite")["rows_read"] == 0


@pytest.mark.parametrize("flag", ["", "--overwrite"])
@pytest.mark.parametrize("suffix", ["zarr", "npy"])
def test_an_output_for_each_input_resumes_within_one(suffix, flag):
    for stem in "abc":
        write_hdf5(f"{stem}.h5", DATA + ord(stem), chunks=(5003, 16))
    command = f"reduce [abc].h5 -k 3 -o out/{{stem}}.{suffix} --workers 2 {flag}"
    run_until(mapping.OutputCollector, "take", 7, press_ctrl_c, command)
    summary = succeed(command)
    assert (summary["rows_read"], summary["outputs_skipped"]) == (0, 1)
    assert ROWS < summary["rows_written"] < 2 * ROWS
    Path("whole").mkdir()
    succeed(command.replace("out/", "whole/"))
    assert contents("out") == contents("whole")


def test_an_input_that_is_only_away_for_a_while_keeps_its_checkpoint():
    Path("mount").mkdir()
    Path("data.h5").rename("mount/data.h5")
    job = line().replace("data.h5", "mount/data.h5")
    away = run_until(*PASS_1, lambda: Path("mount").rename("away"), f"{job} --checkpoint-every 0")
    assert (away.exit_code, "went missing" in away.stderr) == (2, True)
    Path("away").rename("mount")
    assert succeed(job)["rows_read"] < ROWS


def test_a_small_edit_that_keeps_the_time_is_seen():
    run_until(*PASS_1, press_ctrl_c, line())
    before, edited = Path("data.h5").stat(), DATA.copy()
    with h5py.File("data.h5", "a") as file:
        file["X"][200, 0] = edited[200, 0] = 1e4
    os.utime("data.h5", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert succeed(line())["rows_read"] == ROWS
    assert_exact(streampca.load("out/scores.model.h5"), edited)


def test_a_glob_that_matches_the_published_model_still_resumes():
    write_hdf5("more.h5", DATA + 1, chunks=(5003, 16))
    command = "reduce *.h5 -k 3 -o {stem}.zarr"
    assert run_until(mapping.OutputCollector, "take", 7, press_ctrl_c, command).exit_code == 130
    assert Path("scores.model.h5").exists()
    assert succeed(command)["outputs_skipped"] == 1
