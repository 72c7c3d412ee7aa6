"""What a run reads, keeps and publishes."""

import json
import os
import shutil
import signal
import time
from functools import partial
from itertools import count
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from filelock import FileLock

import streampca
from streampca.engine.passes import summing
from streampca.nightly import cache
from tests import makers
from tests.helpers import (
    ROOT,
    assert_close,
    assert_exact,
    before_call,
    contents,
    invoke,
    read_output,
    succeed,
)
from tests.nightly import nights
from tests.nightly.nights import configure, current, deliver, manifest, night, results, rows_of

FIXTURES = Path(__file__).parents[1] / "released/fixtures"


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def test_a_run_reads_only_what_it_must():
    configure()
    data = [deliver(day) for day in range(3)]
    assert night(flags="--dry-run")["would_read"] == [f"data/day-{day}.h5" for day in range(3)]
    assert not Path("out").exists()
    assert night()["rows_read"] == 1800
    before = results()
    assert (night()["status"], results()) == ("unchanged", before)

    data.append(deliver(3))
    summary = night()
    assert (summary["inputs_read"], summary["outputs"]) == (
        ["data/day-3.h5"],
        ["out/scores/day-3.zarr"],
    )
    assert_exact(current(), np.vstack(data))

    Path("data/day-0.h5").unlink()
    configure(n_components=5, whiten=True)
    summary = night()
    assert (summary["rows_read"], summary["inputs_removed"]) == (0, ["data/day-0.h5"])
    assert_exact(current(), np.vstack(data[1:]))

    configure(exclude="0:2")
    summary = night()
    assert (summary["rows_read"], "because exclude changed" in summary["warnings"][0]) == (
        1800,
        True,
    )
    assert_exact(current(), np.vstack(data[1:])[:, 2:])
    nights.assert_the_manifest_is_true({f"day-{day}": data[day] for day in range(4)})
    assert len(Path("out/history.jsonl").read_text().splitlines()) == 5


def test_a_long_history_costs_few_loads_and_gives_the_bits_of_a_fresh_start(monkeypatch):
    configure(scores_format="none")
    for day in range(80):
        deliver(day, rows_of(day, rows=5))
    night()
    deliver(80)
    loads, real = [], cache.SumCache.get
    monkeypatch.setattr(cache.SumCache, "get", lambda *given: loads.append(1) or real(*given))
    night()
    assert 0 < len(loads) < 30
    grown = current()
    shutil.rmtree("out")
    night()
    np.testing.assert_array_equal(current().moments.gram, grown.moments.gram)


def test_archived_inputs_stay_and_damaged_sums_are_made_again():
    configure(keep_missing=True)
    data = [deliver(day) for day in range(2)]
    night()
    for path in Path("out/state/sums").iterdir():
        path.write_bytes(path.read_bytes()[:-300] + bytes(300))
    data.append(deliver(2))
    assert night()["rows_read"] == 1800
    shutil.rmtree("data")
    assert "has no inputs" in night(2)["error"]
    data.append(deliver(3))
    assert night()["rows_read"] == 600
    assert_exact(current(), np.vstack(data))
    configure(keep_missing=True, precision="mixed")
    assert "are archived" in night(2)["error"]


@pytest.mark.parametrize(
    "options",
    [makers.EVERY_STEP | {"column_weights": None}, {"missing": "mean"}, {"top_variable": 40}],
    ids=["every step", "mean", "top"],
)
@pytest.mark.filterwarnings("ignore:.* overlap")
def test_surveyed_values_are_those_of_all_the_inputs(options):
    configure(inputs="day-*.h5ad", **options)
    for day, rows in enumerate((300, 400)):
        Path(makers.cells_for_every_step(rows)).rename(f"day-{day}.h5ad")
        summary = night()
    scratch = streampca.fit("day-*.h5ad", n_components=3, **options)
    assert_close(current().explained_variance, scratch.explained_variance, rtol=1e-12)
    assert current().rows_masked == scratch.rows_masked
    rebuilt = any("Rebuilding the moments" in note for note in summary["warnings"])
    assert (summary["rows_read"], rebuilt) == ((700, True) if "clip" in options else (400, False))


def test_only_inputs_with_gaps_are_rebuilt_for_new_means():
    configure(missing="mean")
    data = [rows_of(day) for day in range(3)]
    data[1][::7, 3] = np.nan
    for day in range(3):
        deliver(day, data[day])
        summary = night()
    assert summary["rows_read"] == 1200
    whole = np.vstack(data)
    assert_exact(current(), np.where(np.isnan(whole), np.nanmean(whole, axis=0), whole))


def spoil_by_a_gap():
    deliver(2, np.where(np.arange(12) == 4, np.nan, rows_of(2)))


def spoil_by_an_unwritten_chunk():
    with h5py.File("data/day-2.h5", "w") as file:
        file.create_dataset("X", (600, 12), "f8", chunks=(300, 12))[:300] = rows_of(2, 300)


SPOILS = {
    "truncated": lambda: Path("data/day-2.h5").write_bytes(b"\x89HDF\r\n\x1a\n"),
    "dangling": lambda: Path("data/day-2.h5").symlink_to("nowhere"),
    "narrow": lambda: deliver(2, rows_of(2)[:, :5]),
    "infinite": lambda: deliver(2, np.vstack([rows_of(2), np.full(12, np.inf)])),
    "dead column": spoil_by_a_gap,
    "half-written": spoil_by_an_unwritten_chunk,
}


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("spoil", SPOILS.values(), ids=SPOILS)
def test_a_bad_input_fails_by_name_or_is_skipped(spoil, frozen):
    streampca.fit(first := deliver(1), "frozen.h5", n_components=3)
    keys = {"model": "frozen.h5", "n_components": None} if frozen else {}
    configure(**keys)
    night()
    before, third = manifest(), deliver(3)
    spoil()
    assert "day-2.h5" in night(2)["error"]
    assert manifest() == before
    configure(**keys, on_error="skip")
    for _ in range(2):
        assert [Path(each["input"]).name for each in night()["inputs_skipped"]] in (
            ["day-2.h5"],
            ["nowhere"],
        )
    assert_exact(current(), first if frozen else np.vstack([first, third]))
    assert sorted(manifest()["scores"]) == ["day-1", "day-3"]


def test_signs_and_swaps_and_the_rotation():
    configure(window=1, align="rotate", whiten=False, diagnostics=True)
    deliver(1, -rows_of(1, 20_000))
    night()
    old, data = current(), deliver(2, -rows_of(2, 20_000, spreads=(5, 9, 2.5)))
    drift, new = night()["drift"], current()
    assert (drift["swapped"], drift["max_angle"] < 2) == ([[1, 2], [2, 1]], True)
    assert (new.components[[1, 0, 2]] * old.components).sum(axis=1).min() > 0.99
    scores = read_output("out/scores/day-2.zarr")
    assert_close(scores, (data - new.mean) @ old.components.T, atol=0.01)
    plain = streampca.fit(data, n_components=3)
    assert_close(read_output("out/scores/day-2.zarr", "t2"), plain.diagnostics(data).t2, rtol=1e-12)
    assert_close(
        new.inverse_transform(scores), plain.inverse_transform(plain.transform(data)), rtol=1e-12
    )
    deliver(3, -rows_of(3, 20_000, spreads=(2.5, 9, 5)))
    night()
    assert ((current().rotation.T @ current().components) * old.components).sum(axis=1).min() > 0.99


@pytest.mark.slow
def test_a_sensor_fault_is_judged_by_the_previous_model_and_held():
    configure({"max_outlier_fraction": 0.05}, n_components=4, hold_on_alert=True, report="r.html")
    deliver(1, rows_of(1, 3000))
    night()
    before, faulty = manifest(), deliver(2, rows_of(2) + 4 * (np.arange(12) == 7))
    expected = current().diagnostics(faulty).outliers.mean()
    for _ in range(2):
        summary = night(3)
        assert (summary["status"], manifest()) == ("held", before)
    assert summary["tonight"]["outlier_fraction"] == expected > 0.9
    assert summary["tonight"]["columns"][0]["column"] == 7
    assert night(0, "--accept")["status"] == "published"
    assert current().diagnostics(faulty).outliers.mean() < 0.1  # which the refit has absorbed
    assert "which is over max_outlier_fraction" in Path("r.html").read_text(encoding="utf-8")


def test_good_rows_do_not_release_a_hold_and_what_cannot_be_measured_holds():
    configure({"max_outlier_fraction": 0.1}, hold_on_alert=True)
    deliver(1, rows_of(1, 3000))
    night()
    deliver(2, rows_of(2, 100) + 4)
    night(3)
    deliver(3, rows_of(3, 3000))
    summary = night(3)
    assert (summary["rows"], summary["tonight"]["outlier_fraction"] < 0.1) == (6000, True)
    assert [each["partition"] for each in summary["held"]] == ["data/day-2.h5"]
    deliver(2)
    assert night()["status"] == "published"
    configure({"max_angle": 10}, hold_on_alert=True, window=1)
    deliver(4, rows_of(4)[:, :5])
    assert "shares no columns" in night(3)["alerts"][0]["message"]


def test_a_bad_file_that_sorts_first_does_not_decide_the_columns():
    configure(on_error="skip")
    data = deliver(1)
    night()
    deliver(0, rows_of(0)[:, :7])
    Path("out/model.h5").unlink()
    assert "day-0.h5" in night()["inputs_skipped"][0]["input"]
    assert_exact(current(), data)


def test_a_growing_array_behind_a_link_and_under_new_options():
    with h5py.File("link.h5", "w") as file:
        file["X"] = h5py.ExternalLink("data/day-1.h5", "X")
    data, keys = rows_of(1, 900), {"inputs": "link.h5", "dataset": "X", "append_only": True}
    for rows, exclude, read in ((300, None, 300), (300, "0", 300), (600, "0", 300)):
        configure(**keys, exclude=exclude)
        deliver(1, data[:rows])
        assert night()["rows_read"] == read
    deliver(1, data[::-1])
    assert night()["rows_read"] == 900


def test_a_dead_feed_alerts_with_nothing_new():
    configure({"max_input_age": "2 days"})
    deliver(1)
    os.utime("data/day-1.h5", (0, time.time() - 3 * 86_400))
    assert [night(3)["status"] for _ in range(2)] == ["published", "unchanged"]


def test_keep_spares_the_models_of_scores_and_rescore_frees_them():
    configure(keep=1, window=2)
    data = {}
    for day in range(4):
        data[f"day-{day}"] = deliver(day)
        night()
    assert len(names_in("out/models")) == 4
    configure(keep=1, window=2, rescore=True, scores_format="parquet")
    assert night()["rows_read"] == 0
    assert names_in("out/scores") == [f"{name}.parquet" for name in data]
    assert len(names_in("out/models")) == 1
    nights.assert_the_manifest_is_true(data)
    assert night()["status"] == "unchanged"


def test_a_growing_array_is_read_from_where_the_last_run_ended():
    configure(inputs="log.zarr", append_only=True)
    data = rows_of(0, 900)
    labelled = xr.Dataset({"X": (("time", "sensor"), data)}, {"time": range(900)})
    labelled.isel(time=slice(500)).to_zarr("log.zarr", consolidated=False)
    night()
    labelled.isel(time=slice(500, None)).to_zarr("log.zarr", append_dim="time", consolidated=False)
    assert [night()["rows_read"] for _ in range(2)] == [400, 0]
    assert_exact(current(), data)
    assert xr.open_zarr("out/scores/log.rows-500-900.zarr").time.values.tolist() == [
        *range(500, 900)
    ]
    nights.assert_the_manifest_is_true(
        {"log.rows-0-500": data[:500], "log.rows-500-900": data[500:]}
    )
    zarr.open_array("log.zarr/X")[0] = data[0] = 990
    summary = night()
    assert (summary["rows_read"], "has changed within" in summary["warnings"][0]) == (900, True)
    assert_exact(current(), data)
    assert names_in("out/scores") == ["log.rows-0-900.zarr"]


class Died(BaseException):
    pass


@pytest.mark.slow
def test_a_run_that_dies_at_any_flush_leaves_a_true_manifest_and_loses_no_alert():
    keys = {"rescore": True, "scores_format": "npy", "keep": 1, "hold_on_alert": False}
    configure({"max_outlier_fraction": 0.5, "repeat": False}, **keys)
    data = {"day-1": deliver(1)}
    night()
    shutil.copytree("out", "start")
    deliver(2, second := rows_of(2) + 3)

    def die():
        raise Died

    for number in count(1):
        shutil.rmtree("out")
        shutil.copytree("start", "out")
        try:
            with before_call(os, "fsync", number, die, optional=True):
                night(3)
            break
        except Died:
            nights.assert_the_manifest_is_true(data)
        night(3)
        nights.assert_the_manifest_is_true(data | {"day-2": second})
        assert current().id == manifest()["model"]["id"]
        assert len(names_in("out/models")) == 1
    assert number > 15


@pytest.mark.usefixtures("small_tiles")
def test_an_interrupted_input_resumes_and_an_overlapping_run_is_turned_away():
    configure(workers=1)
    data = deliver(1, rows_of(1, 3000))
    with before_call(summing.MergeTree, "add", 20, partial(signal.raise_signal, signal.SIGINT)):
        night(130)
    with FileLock("out/state/lock"):
        night(4)
    assert 0 < night()["rows_read"] < 3000
    assert_exact(current(), data)


def test_tables_are_matched_by_name_and_the_job_can_be_moved():
    Path("a[1]").mkdir()
    frames = [pd.DataFrame(rows_of(day)).add_prefix("c") for day in range(2)]
    configure(inputs="@list.txt", exclude="@unwanted.txt", scores_format="csv")
    Path("job.toml").rename("a[1]/job.toml")
    Path("a[1]/list.txt").write_text("*.csv\n")
    Path("a[1]/unwanted.txt").write_text("c0\n")
    frames[0].to_csv("a[1]/0.csv", index=False)
    streampca.run("a[1]/job.toml", quiet=True)
    Path("a[1]").rename("b")
    frames[1].iloc[:, ::-1].to_csv("b/1.csv", index=False)
    assert streampca.run("b/job.toml")["inputs_read"] == ["1.csv"]
    assert_exact(streampca.load("b/out/model.h5"), pd.concat(frames).to_numpy()[:, 1:])


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"n_component": 3}, "Did you mean 'n_components'"),
        ({"alerts": {"max_angel": 3}}, "Did you mean 'max_angle'"),
        ({"alerts": {"window": 3}}, "Move it above"),
        ({"alerts": {"max_input_age": "soon"}}, '"36h"'),
        ({"window": 0}, "window cannot be 0"),
        ({"memory": "lots"}, "job.toml: memory cannot be"),
        ({"output": None}, "output is missing"),
        ({"output": "data"}, "inside the output folder"),
        ({"model": "m.h5"}, "n_components cannot apply to a frozen"),
        ({"solver": "iterative"}, "keeps no moments"),
        ({"inputs": ["data/*.h5", "*.npy"]}, "share the stem"),
    ],
)
def test_refusals(keys, cause):
    np.save("day-1.npy", deliver(1))
    configure(**keys)
    assert cause in night(2)["error"]


def test_a_folder_of_other_results_is_left_alone():
    streampca.fit(deliver(1), "model.h5")
    configure(output=".")
    before = contents()
    assert ("no job wrote" in night(2)["error"], contents()) == (True, before)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nightly", "window", "frozen", "cluster"])
def test_the_example_configs_run(name):
    shutil.copy(ROOT / "configs" / f"{name}.toml", "job.toml")
    data = [deliver(day) for day in range(2)]
    succeed("fit data/day-*.h5 -k 8 -o reference.h5")
    assert "Published as run 1" in invoke("run job.toml").stdout
    assert current().rows == 1200
    nights.assert_the_manifest_is_true({"day-1": data[1]})


def test_state_of_format_1_carries_on():
    """It has two archived inputs, and a rotated model of format 3."""
    shutil.unpack_archive(FIXTURES / "state-format-1.zip", "out")
    old, data = current(), [rows_of(day, 50) for day in range(3)]
    expected = (data[1] - old.mean) @ old.components.T @ old.rotation
    assert_close(old.transform(data[1]), expected, atol=1e-10)
    configure(keep_missing=True, align="rotate", scores_format="npy")
    deliver(2, data[2])
    assert night()["rows_read"] == 50
    assert_exact(current(), np.vstack(data))
    nights.assert_the_manifest_is_true({f"day-{day}": data[day] for day in range(3)})
    Path("out/manifest.json").write_text(json.dumps(manifest() | {"format_version": 99}))
    assert "Upgrade streampca" in night(2)["error"]
