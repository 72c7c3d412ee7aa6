"""Alerts name the culprit, and limits can be taken from healthy rows."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import streampca
from streampca.core.model import diagnostics
from streampca.sizes import SIZES
from tests.helpers import assert_close, doubting, succeed, write_npy
from tests.nightly.feeds import SENSORS, current, day_of, deliver, job, run
from tests.nightly.nights import rows_of

ALERTS = {"max_outlier_fraction": 0.06}
FAULTS = {
    "noise": lambda values: values + np.random.default_rng(0).normal(0, 1, len(values)),
    "stuck": lambda values: values[0],
    "offset": lambda values: values + 1.2,
}


def faulty(day, sensor, kind="offset", rows=slice(300, None)):
    data = rows_of(day)
    data[rows, sensor] = FAULTS[kind](data[rows, sensor])
    return data


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("kind", FAULTS)
def test_the_faulty_sensor_is_named_first(kind, frozen):
    config = job(alerts=ALERTS, hold_on_alert=True, scores_format="none")
    for day in range(3):
        deliver(day)
    run(config)
    if frozen:
        current(config).save("frozen.h5")
        run(config := config | {"model": "frozen.h5", "n_components": None})
    named = {}
    for sensor in range(12):
        deliver(3, faulty(3, sensor, kind))
        if (summary := run(config))["alerts"]:  # a sensor that hardly moves can stick unseen
            named[f"s{sensor}"] = first = summary["tonight"]["columns"][0]["column"]
            assert f"Most to blame: column '{first}' (" in summary["alerts"][0]["message"]
        else:
            run(config, streampca.rollback, to=summary["run"] - 1)
    assert (list(named.values()), len(named) >= 10) == (list(named), True)


def test_an_alert_gives_the_file_the_times_the_split_and_the_worst_rows():
    config = job(alerts=ALERTS, id_column=None)
    deliver(0, rows_of(0, 1400))
    first = run(config)
    assert (first["tonight"], first["not_judged"]) == (None, "There is no earlier model.")
    assert [text for text in first["warnings"] if "Nothing was judged" in text]
    model, data = current(config), faulty(1, 4)
    data[444, 4] += 30
    deliver(1, data, parts=2)
    summary, expected = run(config), model.diagnostics(data)
    tonight, message = summary["tonight"], summary["alerts"][0]["message"]
    counts = (expected.t2 > expected.t2_limit).sum(), (expected.spe > expected.spe_limit).sum()
    assert (tonight["t2_outliers"], tonight["spe_outliers"]) == counts
    worst, file = tonight["worst_rows"][0], tonight["files"][0]
    assert (worst["row"], worst["input"], file["outliers"]) == (
        144,
        file["input"],
        expected.outliers[300:].sum(),
    )
    assert_close(worst["spe"], expected.spe[444], rtol=1e-12)
    name = Path(file["input"]).name
    for part in ("'s4'", f"SPE {counts[1]}", name, file["last_time"], "row 144", "07:24"):
        assert part in message


@pytest.mark.parametrize("most_runs", [1 << 14, 64])
def test_the_onset_is_where_flagged_rows_begin_to_persist(most_runs, monkeypatch, small_tiles):
    monkeypatch.setattr(diagnostics, "_MOST_RUNS", most_runs)
    config, data = job(alerts=ALERTS, id_column=None), rows_of(1, 1400)
    deliver(0, rows_of(0, 1400))
    run(config)
    data[[20, 1300], 2] += 30
    data[700:1000, 4] += 5
    deliver(1, data)
    file = run(config)["tonight"]["files"][0]
    found = pd.to_datetime([file["first_time"], file["last_time"]]) - pd.Timestamp(day_of(1))
    assert_close(found.total_seconds() / 60, [700, 999], atol=0 if most_runs > 1400 else 16)


def test_an_alert_repeats_until_new_data_passes_or_it_is_accepted():
    def statuses(*options):
        return [run(config, **each)["exit_status"] for each in options]

    config = job(alerts=ALERTS, hold_on_alert=False)
    deliver(0, rows_of(0, 1400))
    run(config)
    deliver(1, faulty(1, 0))
    assert statuses({}, {}, {}) == [3, 3, 3]
    deliver(2)
    assert statuses({}, {}) == [0, 0]
    deliver(3, faulty(3, 7, "noise", slice(None)))
    assert statuses({}, {}, {"accept": True}, {}) == [3, 3, 0, 0]
    config = job(alerts=ALERTS | {"repeat": False}, hold_on_alert=False)
    deliver(4, faulty(4, 9, "noise", slice(None)))
    assert statuses({}, {}) == [3, 0]


@pytest.mark.parametrize("change", ["added", "removed"])
def test_a_column_that_comes_or_goes_is_named_and_turns_nothing(change):
    """One that comes enters the model only once the config has changed."""
    config = job(
        inputs="*.parquet",
        window=2,
        alerts={"max_angle": 10},
        id_column=None,
        absent_columns="drop-columns",
    )
    summaries = []
    for day in range(5):
        frame = pd.DataFrame(data := rows_of(day, 3000), columns=SENSORS)
        if (day >= 2) == (change == "added"):
            frame["extra"] = 3 * data[:, 0] + np.random.default_rng(day).normal(0, 20, 3000)
        frame.to_parquet(f"{day}.parquet")
        summaries.append(run(config))
    if change == "added":
        assert [each["columns"] for each in summaries] == [12] * 5
        assert [text for text in summaries[4]["warnings"] if "gained 1 column" in text]
        summaries.append(run(config | {"columns": [*SENSORS, "extra"]}))
    assert not any(each["alerts"] for each in summaries)
    (summary,) = (each for each in summaries[1:] if each["drift"][f"columns_{change}"] == ["extra"])
    assert summary["drift"]["max_angle"] < 3
    assert [text for text in summary["warnings"] if f"{change} 1 column: 'extra'" in text]


def heavy_tailed(seed, rows):
    return np.random.default_rng(seed).standard_t(3, (rows, 8)) * np.arange(1, 9)


def test_calibrated_limits_are_quantiles_and_serve_everywhere(small_tiles):
    model, healthy = (
        streampca.fit(heavy_tailed(0, 2000), "m.h5", n_components=3),
        heavy_tailed(1, 5000),
    )
    write_npy("healthy.npy", healthy)
    summary = succeed("calibrate m.h5 healthy.npy -o c.h5 --confidence 0.987")
    before, found = model.diagnostics(healthy, 0.987), streampca.load("c.h5")
    assert (found.id, found.moments.count) == (model.id, 2000)
    assert summary["spe_outliers_before"] == (before.spe > before.spe_limit).sum()
    for confidence in (0.987, 0.95, 0.999):
        limits = found.diagnostics(healthy, confidence)
        expected = np.quantile([before.t2, before.spe], confidence, axis=1)
        assert_close([limits.t2_limit, limits.spe_limit], expected, rtol=1e-13)
    written = succeed("transform c.h5 healthy.npy -o s.h5 --diagnostics")["diagnostics"]
    assert (written["t2_outliers"], written["spe_outliers"]) == (50, 50)
    assert streampca.calibrate(model, healthy, confidence=0.987, workers=1).options == found.options
    assert "calibration" not in streampca.merge(found).options
    with doubting("taken from 90 rows"):
        streampca.calibrate(model, healthy[:90])


def test_many_rows_are_tallied_in_bins(monkeypatch):
    monkeypatch.setattr(SIZES, "most_median_bins", 4096)
    model, healthy = streampca.fit(heavy_tailed(0, 2000), n_components=3), heavy_tailed(1, 50_000)
    found = streampca.calibrate(model, healthy).diagnostics(healthy)
    assert_close(found.spe_limit, np.quantile(found.spe, 0.99), rtol=2**-8)


def test_a_job_recalibrates_on_accepted_rows_as_they_were_judged():
    config = job(
        inputs="*.npy", id_column=None, calibrate="3d", alerts={"max_outlier_fraction": 0.2}
    )
    config["hold_on_alert"] = False
    judged = {}
    for day in range(6):
        data = heavy_tailed(day, 1000) * (9 if day == 4 else 1)
        write_npy(f"{day_of(day)}.npy", data)
        if day:
            judged[day] = current(config).diagnostics(data).spe
        assert run(config)["exit_status"] == 3 * (day == 4)
    expected = np.quantile([judged[3], judged[5]], 0.99)
    assert_close(current(config).diagnostics(data).spe_limit, expected, rtol=1e-12)
    assert len(list(Path("out/state/sums").glob("judged-*"))) == 5  # three for rollbacks
    assert run(config | {"calibrate": None})["rows_read"] == 0
    assert "calibration" not in current(config).options
