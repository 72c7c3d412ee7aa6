"""The partition is the unit: repacked, restated, held, skipped, erased or gone."""

import json
import os
import re
import shutil
import time
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import streampca
from streampca import InputError
from streampca.core.arrays import Tile, TileSize
from streampca.core.reductions.sketch import SketchReduction
from streampca.nightly.dates import date_of
from tests.helpers import assert_exact, contents, invoke, succeed, write_npy
from tests.nightly import nights
from tests.nightly.feeds import SENSORS, current, day_of, job, run
from tests.nightly.lakes import Delta, FlatDelta, Hive, frame_of, scored_ids
from tests.nightly.nights import configure, night, rows_of

ALERTS = {"max_outlier_fraction": 0.1}


def lake_of(days, kind=Hive, **keys):
    lake, config = kind(), job(id_column="id", **keys)
    for day in days:
        lake.append(day, frame_of(day, 200))
    run(config)
    return lake, config


def assert_holds(config, frames, scored=None):
    """The model is of these rows, and the scores of the `scored`, by default the same."""
    assert_exact(current(config), pd.concat(frames)[SENSORS].to_numpy())
    assert scored_ids("out") == sorted(pd.concat(scored or frames)["id"])


def spoilt(frame):
    return frame.assign(s7=frame["s7"] + 15)


def sketch_of(values, names=None, cuts=()):
    reduce = SketchReduction(TileSize(*values.shape), names).reducer(map)
    ends = sorted({0, *cuts, values.shape[0]})
    return reduce(Tile(values[a:b]) for a, b in pairwise(ends))


@given(st.integers(0, 999), st.lists(st.integers(0, 60), max_size=3))
def test_a_sketch_goes_by_the_rows_and_not_by_how_they_are_stored(seed, cuts):
    random, names = np.random.default_rng(seed), np.array(list("abcde"))
    rows = (random.normal(size=(60, 5)) * (random.random((60, 5)) < 0.7)).astype("f4")
    sketch, order = sketch_of(rows, list(names)), random.permutation(5)
    shuffled = random.permutation(rows)[:, order].astype("f8")
    assert sketch_of(shuffled, list(names[order]), cuts) == sketch
    assert sketch_of(sparse.csr_array(rows), list(names)) == sketch == sketch.parsed(sketch.text)
    for other in (rows[:, ::-1], -rows, np.where(rows == rows.max(), np.nextafter(rows, 9), rows)):
        assert sketch_of(other, list(names)).total != sketch.total


@pytest.mark.parametrize("keys", [{}, {"keep_missing": True}, {"missing": "mean"}])
def test_compaction_changes_nothing_and_hides_no_bad_night(keys):
    lake, config = lake_of(range(9), alerts=ALERTS, **keys)
    good, before = list(lake.days.values()), current(config).id
    for day in range(9):
        lake.compact(day)
    lake.append(9, spoilt(frame_of(9)))
    summary = run(config)
    assert (summary["model_id"], len(summary["repacked"]), summary["exit_status"]) == (before, 9, 3)
    assert (summary["tonight"]["rows"], summary["tonight"]["outlier_fraction"]) == (120, 1)
    assert_holds(config, good)


def test_a_frozen_model_scores_each_row_once_through_a_slow_compaction():
    streampca.fit(frame_of(99, 900), "m.h5", n_components=3)
    lake, config = lake_of([0, 1], model="m.h5", n_components=None)
    lake.append(1, frame_of(2))
    expected = sorted(pd.concat(lake.days.values())["id"])

    def check():
        run(config)
        assert scored_ids("out") == expected

    check(), lake.compact(1, check), check()


@pytest.mark.parametrize("keep_missing", [False, True])
@pytest.mark.parametrize("is_split", [False, True])
def test_compaction_and_erasure_in_a_folder_with_no_partitions(keep_missing, is_split):
    Path("lake").mkdir()
    config, frames = job(id_column="id", keep_missing=keep_missing), [frame_of(n) for n in range(5)]
    for at, frame in enumerate(frames[:4]):
        frame.to_parquet(f"lake/part-{at}.parquet")
    run(config)
    (joined := pd.concat(frames[:3], ignore_index=True)).to_parquet("lake/part-a.parquet")
    frames[4].to_parquet("lake/part-4.parquet")
    if is_split:
        run(config)
        assert_holds(config, frames)
    for at in range(3):
        Path(f"lake/part-{at}.parquet").unlink()
    run(config)
    assert_holds(config, frames)
    joined[1:].to_parquet("lake/part-b.parquet")
    Path("lake/part-a.parquet").unlink()
    run(config)
    assert_holds(config, [joined[1:], *frames[3:]])


def test_a_delta_table_with_no_partitions():
    lake, config = lake_of(range(3), FlatDelta, alerts=ALERTS, keep_missing=True)
    lake.compact(0)
    assert (run(config)["not_judged"], current(config).rows) == ("There are no new rows.", 600)
    lake.erase(1, ["person-1-5"])
    run(config)
    assert_holds(config, good := list(lake.days.values()))
    lake.append(3, spoilt(frame_of(3)))
    assert run(config)["status"] == "held"
    run(config, accept=True), lake.compact(0), run(config)
    run(config, streampca.rollback, to=1)
    assert run(config)["exit_status"] == 0
    lake.append(4, frame_of(4)), run(config)
    assert_holds(config, [*good, frame_of(4)])


@pytest.mark.parametrize("kind", [Hive, Delta])
def test_an_erasure_before_the_window_stands_through_a_rollback_and_is_pruned(kind):
    lake, config = kind(), job(id_column="id", window="2d")
    for day in range(4):
        lake.append(day, frame_of(day, 200))
        run(config)
    named = json.loads(Path("out/history.jsonl").read_text().splitlines()[1])["tonight"]
    lake.erase(1, [person := named["worst_rows"][0]["labels"]["id"]])
    assert run(config)["rows_read"] == 0
    days = list(lake.days.values())
    assert_holds(config, days[2:], days)
    run(config, streampca.rollback, to=3)
    assert scored_ids("out") == sorted(pd.concat(days[:3])["id"])
    assert run(config, streampca.prune)["scores_deleted"]
    kept = [name for name, data in contents("out").items() if data and b"person-" in data]
    assert all(name.startswith("scores/") for name in kept)
    assert person not in scored_ids("out")


def test_partitions_too_small_to_judge_are_pooled_unless_one_is_plainly_bad():
    lake, config = lake_of(range(5), alerts=ALERTS)
    for day in range(5, 15):
        frame = frame_of(day, 8)
        frame.loc[: 0 if day == 5 else 7 if day == 6 else -1, "s7"] += 15
        lake.append(day, frame)
    assert [each["partition"] for each in run(config)["held"]] == [f"lake/dt={day_of(6)}"]


def test_only_the_partition_that_turns_the_model_is_held():
    lake, config = lake_of(range(5), alerts={"max_angle": 10})
    lake.append(5, frame_of(5))
    lake.append(6, (frame := frame_of(6)).assign(s7=1000 + 20 * (frame["s7"] - 1000)))
    for status in ("published", "held"):
        summary = run(config)
        assert (summary["status"], summary["alerts"][0]["partition"]) == (
            status,
            "lake/dt=2026-01-07",
        )
        assert_holds(config, list(lake.days.values())[:6])
    assert run(config | {"skip": ["dt=2026-01-07"]})["exit_status"] == 0


def test_a_hold_outlasts_a_rollback():
    lake, config = lake_of(range(3), alerts=ALERTS)
    good = list(lake.days.values())
    lake.append(3, frame_of(3)), run(config)
    lake.append(4, spoilt(frame_of(4))), run(config)
    run(config, streampca.rollback, to=1)
    assert run(config)["exit_status"] == 3
    assert_holds(config, good)


@pytest.mark.parametrize("kind", [Hive, FlatDelta])
@pytest.mark.parametrize("seen_as", [None, "held", "skipped"])
def test_bad_rows_stay_out_when_they_are_compacted_with_many_good_ones(kind, seen_as):
    lake, config = kind(), job(id_column="id", alerts=ALERTS)
    lake.append(0, good := frame_of(0, 3000)), run(config)
    lake.append(0, spoilt(frame_of(1, 200)))
    if seen_as:
        (held,) = run(config)["held"]
    if seen_as == "skipped":
        run(config := config | {"skip": [Path(held["inputs"][0]).name]})
    lake.compact(0, shuffled=bool(seen_as))
    assert run(config)["exit_status"] == (0 if seen_as == "skipped" else 3)
    assert_holds(config, [good])


@pytest.mark.parametrize("kind", [Hive, Delta])
def test_rows_that_were_rolled_back_stay_out_through_upkeep(kind):
    lake, config = lake_of([0], kind)
    good = list(lake.days.values())
    lake.append(1, spoilt(frame_of(1))), lake.append(1, spoilt(frame_of(2))), run(config)
    run(config, streampca.rollback, to=1)
    lake.compact(1), run(config)
    lake.erase(1, ["person-1-5"])
    assert len(run(config)["inputs_kept_out"]) == 1
    assert_holds(config, good)


def test_an_erasure_among_accepted_rows_is_not_judged_again():
    lake, config = lake_of(range(9), Delta, alerts=ALERTS)
    lake.append(9, spoilt(frame_of(9))), run(config, accept=True)
    lake.erase(9, ["person-9-5"])
    assert run(config)["exit_status"] == 0
    assert_holds(config, list(lake.days.values()))


def test_a_bad_backfill_before_the_window_is_held():
    lake, config = Hive(), job(id_column="id", window="2d", alerts=ALERTS)
    for day in range(3):
        lake.append(day, frame_of(day, 200)), run(config)
    days, before = list(lake.days.values()), contents("out/scores")
    lake.overwrite(0, spoilt(days[0]))
    assert [each["partition"] for each in run(config)["held"]] == [f"lake/dt={day_of(0)}"]
    assert contents("out/scores") == before


def test_erased_rows_lose_their_scores_while_the_whole_run_is_held():
    lake, config = lake_of(range(2), alerts={"max_angle": 1})
    lake.erase(1, ["person-1-5"])
    assert run(config | {"standardize": True})["status"] == "held"
    assert scored_ids("out") == sorted(lake.days[0]["id"])


def test_a_late_part_does_not_oust_archived_ones():
    lake, config = lake_of(range(2), keep_missing=True)
    shutil.rmtree(f"lake/dt={day_of(0)}"), run(config)
    lake.append(0, frame_of(7)), run(config)
    assert_holds(config, list(lake.days.values()))


def test_a_table_with_no_partitions_has_none_to_count():
    with pytest.raises(InputError, match="window counts partitions, and this table has none"):
        lake_of([0], FlatDelta, window=2)


def test_good_rows_of_a_growing_array_do_not_dilute_held_ones():
    configure(ALERTS, inputs="data/day-0.h5", append_only=True)
    data = rows_of(0, 9000)
    nights.deliver(0, data[:2000]), night()
    bad = data + 9 * (np.arange(9000) // 100 == 20)[:, None]
    for rows in (2100, 9000):
        nights.deliver(0, bad[:rows])
        assert night(3)["status"] == "held"
    nights.deliver(0, data), night()
    assert_exact(nights.current(), data)


def test_age_goes_by_the_date_or_else_by_when_the_rows_first_came():
    today = (datetime.now(UTC).date() - day_of(0)).days
    lake, config = lake_of([today - 9], alerts={"max_input_age": "36h"})
    assert run(config)["exit_status"] == 3
    lake.append(today - 1, frame_of(1))
    assert run(config)["exit_status"] == 0
    Path("flat").mkdir()
    frame_of(1).to_parquet("flat/part-0.parquet")
    os.utime("flat/part-0.parquet", (0, time.time() - 9e5))
    run(config := config | {"inputs": "flat", "output": "other"})
    shutil.copyfile("flat/part-0.parquet", "flat/part-1.parquet")
    Path("flat/part-0.parquet").unlink()
    assert [run(config)["exit_status"] for _ in range(2)] == [3, 3]


@pytest.mark.parametrize("folder", ["dt=2026-12-01", "2026-12-01", "site=a"])
def test_a_partition_that_is_reached_by_a_glob_is_restated(folder):
    config = job(inputs="lake/*/*.parquet", id_column="id")
    for seed, name in enumerate(
        ["20261215_021500_00012_abcde", "9f3a60b27c1e4b0a9d3e5f6a7b8c9d0e-0"]
    ):
        shutil.rmtree("lake", ignore_errors=True)
        Path("lake", folder).mkdir(parents=True)
        frame_of(seed).to_parquet(f"lake/{folder}/{name}.parquet")
        run(config)
        assert_holds(config, [frame_of(seed)])


def test_namesakes_in_dated_folders_that_are_cleared():
    config, frames = job(inputs="in/*/data.parquet", id_column="id"), []
    for day in range(3):
        (folder := Path(f"in/{day_of(day)}")).mkdir(parents=True)
        frames.append(frame_of(day))
        frames[-1].to_parquet(folder / "data.parquet")
        run(config)
        shutil.rmtree(folder)
    assert_holds(config, frames[2:], frames)


@pytest.mark.parametrize(
    "name",
    ["part-00001-20110312-7c1e-4b0a-9d3e-5f6a7b8c9d0e-c000.parquet", "20261215_021500_00012_abcde"],
)
def test_a_writers_digits_are_no_date(name):
    assert date_of(f"lake/2026-12-01/{name}") == datetime(2026, 12, 1)
    assert date_of("2026-12-01/day-2026-01-05.npy") == datetime(2026, 1, 5)
    assert date_of("lake/20110312-7c1e-4b0a-9d3e-5f6a7b8c9d0e.parquet") is None


def test_an_edit_that_keeps_the_time_is_summed_and_a_copy_of_the_job_is_not():
    configure(inputs="day-*.npy")
    data = [rows_of(day) for day in range(2)]
    for day in range(2):
        write_npy(f"day-{day}.npy", data[day])
    night()
    shutil.copytree(".", "../copied", dirs_exist_ok=True)
    assert [succeed("run ../copied/job.toml")["rows_read"] for _ in range(2)] == [0, 0]
    before = Path("day-1.npy").stat()
    data[1][5, 5] += 1
    os.utime(write_npy("day-1.npy", data[1]), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [night()["rows_read"] for _ in range(2)] == [600, 0]
    assert_exact(nights.current(), np.vstack(data))
    nights.assert_the_manifest_is_true({"day-1": data[1]})


@pytest.mark.parametrize("remedy", ["mount it", "keep_missing = true"])
def test_a_folder_of_inputs_that_is_not_mounted(remedy):
    configure(inputs=(inputs := ["old/*.npy", "data/*.h5"]))
    Path("old").mkdir()
    write_npy("old/a.npy", rows_of(9))
    data = np.vstack([rows_of(9), nights.deliver(0)])
    night()
    Path("old").rename("away")
    assert remedy in night(2)["error"]
    Path("away").rename("old") if "mount" in remedy else configure(inputs=inputs, keep_missing=True)
    night()
    assert_exact(nights.current(), data)


def test_a_rollback_brings_back_the_sums_of_an_input_that_was_archived_by_mistake():
    configure()
    data = [nights.deliver(day) for day in range(3)]
    night(), Path("data/day-0.h5").rename("archived.h5"), night()
    configure(keep_missing=True)
    succeed("rollback job.toml --to 1")
    data.append(nights.deliver(3))
    assert night()["rows_read"] == 600
    assert_exact(nights.current(), np.vstack(data))
    configure(keep_missing=True, precision="mixed")
    assert "or bring the files back" in night(2)["error"]
    Path("archived.h5").rename("data/day-0.h5")
    assert night()["rows"] == 2400


def test_status_metrics_and_an_alert_that_is_said_once():
    configure(ALERTS)
    assert invoke("status job.toml").stdout == "The job has not run.\n"
    nights.deliver(0, rows_of(0, 3000)), night()
    nights.deliver(1, rows_of(1) + 9)
    first, again = (invoke("run job.toml --quiet").output for _ in range(2))
    assert (first.count("Most to blame"), again.count("Most to blame")) == (1, 0)
    assert "alert: Still held: data/day-1.h5" in again
    found = streampca.status("job.toml")
    assert (found["run"], found["model"], found["scores"]) == (
        1,
        "out/model.h5",
        ["out/scores/day-0.zarr"],
    )
    assert [each["partition"] for each in (*found["held"], *found["alerts"])] == [
        "data/day-1.h5"
    ] * 2
    assert [each["status"] for each in found["runs"]] == ["published", "held", "held"]
    assert "Most to blame" in invoke("status job.toml").stdout
    gauges = dict(re.findall(r"(?m)^(\w+) (\S+)$", Path("out/metrics.prom").read_text()))
    assert all(name.startswith("streampca_") and float(each) >= 0 for name, each in gauges.items())
    assert [gauges[f"streampca_{name}"] for name in ("exit_status", "held_partitions")] == [
        "3",
        "1",
    ]
    for path in ("job.toml", "out"):
        assert "streampca status" in invoke(f"inspect {path}").stderr


@pytest.fixture
def in_a_bucket(bucket):
    for day in range(3):
        Hive().append(day, frame_of(day))
    return job(inputs=bucket.put("lake"), output=f"{bucket}/out", id_column="id")


def test_scores_that_are_deleted_from_a_bucket_are_written_again(in_a_bucket, bucket):
    import s3fs

    config = in_a_bucket | {"scores_format": "zarr"}
    lost = run(config)["outputs"][0]
    before = bucket.contents("out/scores")
    s3fs.S3FileSystem().rm(lost, recursive=True)
    assert run(config)["outputs"] == [lost]
    assert bucket.contents("out/scores") == before


def test_a_conflict_is_tried_again(in_a_bucket, bucket):
    left = [(409, "ConditionalRequestConflict")] * 2
    is_commit = lambda method, path: method == "PUT" and path.endswith("out/manifest.json")  # noqa: E731
    bucket.relay.verdict = lambda *request: left and is_commit(*request) and left.pop()
    assert (run(in_a_bucket)["status"], left) == ("published", [])


@pytest.mark.parametrize("pattern", ["", "/dt=*/*.parquet"])
def test_a_directory_bucket_is_listed_by_whole_folders(in_a_bucket, bucket, pattern):
    def verdict(method, path):
        return re.search(r"prefix=[^&]+(?<!%2F)(&|$)", path) and (400, "InvalidRequest")

    bucket.relay.verdict = verdict
    assert run(in_a_bucket | {"inputs": in_a_bucket["inputs"] + pattern})["rows"] == 360


@pytest.mark.parametrize(
    ("asked", "answer", "cause"),
    [
        ("DELETE ", (403, "AccessDenied"), "may delete there"),
        ("GET .*parquet", (403, "InvalidObjectState"), "as in Glacier. Restore it"),
        ("GET ", (400, "ExpiredToken"), "have expired"),
    ],
)
def test_a_stores_refusal_names_its_cause(in_a_bucket, bucket, asked, answer, cause):
    bucket.relay.verdict = lambda method, path: re.match(asked, f"{method} {path}") and answer
    with pytest.raises(InputError, match=cause):
        run(in_a_bucket)
