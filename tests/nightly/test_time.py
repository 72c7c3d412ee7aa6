"""A job goes by its inputs' dates: for its window, for forgetting, and for late or new files."""

import shutil
from datetime import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import streampca
from streampca import InputError
from streampca.nightly.dates import date_of
from tests.helpers import assert_close, write_npy
from tests.nightly.feeds import (
    assert_fits,
    assert_scores,
    current,
    day_of,
    deliver,
    job,
    run,
    weights_of,
)
from tests.nightly.nights import rows_of


@pytest.mark.parametrize(
    "path",
    [
        "data/day-2026-12-01.h5",
        "data/x_20261201T0300.nc",
        "lake/year=2026/month=12/day=1/part-0.parquet",
        "lake/2026/12/01/a.csv",
        "copy-of-2025-01-01/dt=2026-12-01/part-20261230-0a1b.parquet",
        "run-20269999/2026-12-01.npy",
        "s_20261201120000.parquet",
        "dt=2026-12-01/ingested=2027-03-01/a.csv",
    ],
)
def test_dates_in_paths(path):
    assert date_of(path) == datetime(2026, 12, 1)


def test_a_window_counts_days_and_mentions_late_files():
    config, days = job(window="3d"), {}
    for day in (1, 2, 4, 5):
        days[day] = deliver(day, parts=day)
        run(config)
    assert_fits(current(config), {day: days[day] for day in (4, 5)})
    days[3] = deliver(3)
    deliver(0)
    summary = run(config)
    assert (summary["rows_read"], len(summary["inputs_too_old"])) == (600, 1)
    assert [text for text in summary["warnings"] if "Too old" in text and "2026-01-01" in text]
    assert_fits(current(config), {day: days[day] for day in (3, 4, 5)})
    assert_scores(config, days)
    assert run(config)["warnings"] == []
    deliver(40_000)
    with pytest.raises(InputError, match="is dated in the future"):
        run(config)


@pytest.mark.parametrize("keep_missing", [False, True])
def test_a_rewritten_partition_replaces_its_scores(keep_missing):
    config, days = job(keep_missing=keep_missing), {day: deliver(day, parts=2) for day in (1, 2)}
    run(config)
    days[1] = deliver(1, rows_of(9, 500), parts=3)
    assert run(config)["rows_read"] == 500
    assert_fits(current(config), days)
    assert_scores(config, days)


@pytest.mark.parametrize("folder", ["lake/dt=2026-01-02", "lake/2026/01/02"])
def test_so_does_one_with_fewer_parts_of_the_same_names(folder):
    config = job(keep_missing=True, scores_format="npy", id_column=None, window="9d")
    for parts in (3, 2):
        shutil.rmtree(folder, ignore_errors=True)
        Path(folder).mkdir(parents=True)
        for number, block in enumerate(np.split(rows_of(parts), parts)):
            write_npy(f"{folder}/part-{number}.npy", block)
        assert run(config)["rows"] == 600
    assert len(list(Path("out/scores").rglob("*.npy"))) == 2


def test_and_one_that_was_deleted_a_night_before():
    config, days = job(), {day: deliver(day, parts=2) for day in (1, 2)}
    assert "overlap" not in str(run(job(id_column=None, output="other"))["warnings"])
    run(config)
    shutil.rmtree(f"lake/dt={day_of(2)}")
    run(config)
    days[2] = deliver(2)
    run(config)
    assert_scores(config, days)


def test_daily_files_in_one_keyed_folder_are_archived_and_not_rewritten():
    Path("site=a").mkdir()
    config = job(inputs="site=*/day-*.npy", keep_missing=True, scores_format="npy", id_column=None)
    for day in (1, 2):
        name = write_npy(f"site=a/day-{day}.npy", rows_of(day))
        assert run(config)["rows"] == 600 * day
        Path(name).unlink()


def test_an_empty_part_is_passed_over():
    days = {1: deliver(1)}
    pd.DataFrame({"other": []}).to_parquet(f"lake/dt={day_of(1)}/none.parquet")
    assert run(job())["inputs"] == 1
    assert run(job())["status"] == "unchanged"
    assert_scores(job(), days)


def test_a_half_life_weighs_without_reading_again():
    config, days = job(half_life="3d"), {}
    for day in (*range(1, 12), 15, 13):
        days[day] = deliver(day, rows_of(day, 100 + 20 * day) + day / 5, parts=1 + day % 2)
        assert run(config)["rows_read"] == len(days[day])
        assert_fits(current(config), days, 3)
    summary = run(job(half_life="36h"))
    assert (summary["rows_read"], summary["status"]) == (0, "published")
    assert_fits(current(config), days, 1.5)


@pytest.mark.parametrize(
    "steps",
    [
        {"standardize": True, "clip": 1.5},
        {"center_by": "group", "missing": "mean"},
        {"regress_out": "load"},
        {"regress_out": "load", "standardize": True, "clip": 2.0},
        {"normalize_total": "median", "log1p": True, "top_variable": 5},
        {"top_variable": 5, "top_variable_by": "group"},
    ],
    ids=str,
)
def test_the_learnt_steps_are_weighted_too(steps):
    days, random = {}, np.random.default_rng(0)
    for day in range(4):
        counts = random.poisson(random.uniform(2, 30, 9), (80, 9)).astype(float)
        counts[3, 2] = np.nan if "missing" in steps else counts[3, 2]
        days[day] = (
            pd.DataFrame(counts)
            .add_prefix("x")
            .assign(group=["a", "b"] * 40, load=random.normal(size=80))
        )
        days[day] = days[day] if "regress_out" in steps else days[day].drop(columns="load")
        days[day].to_parquet(f"{day_of(day)}.parquet")
    options = {"n_components": 2, "columns": [f"x{n}" for n in range(9)], **steps}
    run(
        {"inputs": "*.parquet", "output": "out", "half_life": "2d", "scores_format": "none"}
        | options
    )
    expected = run(
        pd.concat(days.values(), ignore_index=True),
        streampca.fit,
        weights=weights_of(days, 2),
        **options,
    )
    model = streampca.load("out/model.h5")
    assert model.column_names == expected.column_names
    assert_close(model.explained_variance, expected.explained_variance, rtol=1e-11)


def test_what_cannot_be_dated_or_found_is_refused(monkeypatch):
    write_npy("a.npy", rows_of(0))
    config = job(
        inputs=["${FEED}/a.npy"], output=Path("$FEED-out"), id_column=None, scores_format="npy"
    )
    with pytest.raises(InputError, match=r"FEED.? is not set"):
        run(config)
    monkeypatch.setenv("FEED", ".")
    assert run(config)["model"] == ".-out/model.h5"
    with pytest.raises(InputError, match=r"a\.npy has no date"):
        run(config | {"window": "2d"})
    for key, value in (("half_life", 7), ("window", "0d"), ("window", "soon")):
        with pytest.raises(InputError, match=f"{key} cannot be"):
            run(config | {key: value})
