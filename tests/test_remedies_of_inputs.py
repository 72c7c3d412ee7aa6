"""Doubts about how inputs go together: doing what each message says gives the right result."""

import json
import re
import shutil
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr

import streampca
from tests.helpers import assert_close, assert_exact, invoke, sample, succeed, write_npy

ROWS = sample(120, 4) + 9
FRAME = pd.DataFrame(ROWS, columns=list("abcd"))
SHARES = ROWS / ROWS.sum(axis=1, keepdims=True)
MONTHS = pd.date_range("2000-01-01", periods=120, freq="MS")


def doubt(line, name):
    """Return the message of the one doubt that a command raises."""
    result = invoke(f"{line} --json")
    assert result.exit_code == 2
    (found,) = json.loads(result.stdout)["doubts"]
    assert found["name"] == name
    return found["message"]


def fits(line, rows, verb="fit"):
    assert succeed(f"{verb} {line} -o m.h5 --overwrite")["warnings"] == []
    assert_exact(streampca.load("m.h5"), rows)


def field(name, part, rows=ROWS, variable="tas", cells=(1.5, 2, 3, 4), **attributes):
    coordinates = {"time": MONTHS[part], "cell": list(cells)}
    xr.DataArray(rows[part], coordinates, ("time", "cell"), variable, attributes).to_netcdf(name)
    return name


EARLY, LATE = slice(60), slice(60, None)
# Each has its doubt, its remedy's words, and the second input before and after that remedy.
REWRITTEN = {
    "overlap": ("repeats", "take the repeats out", {"part": slice(50, None)}, {}),
    "units": ("units", "Convert them", {"rows": ROWS - 273.15, "units": "degC"}, {"units": "K"}),
    "axis": ("coordinates", "on one axis", {"cells": (7.5, 8, 9, 10)}, {}),
}


@pytest.mark.parametrize("case", REWRITTEN)
def test_an_input_that_is_written_again(case):
    name, words, before, after = REWRITTEN[case]
    field("a.nc", EARLY, units="K")
    if case == "axis":  # which only a table of numbered columns leaves open
        pd.DataFrame(ROWS[LATE], columns=before["cells"]).to_parquet("b")
    else:
        field("b", **{"part": LATE} | before)
    assert words in doubt("fit a.nc b -o m.h5", name)
    field("b", LATE, **after)
    fits("a.nc b", ROWS)


def test_an_input_that_is_given_twice():
    write_npy("a.npy", ROWS)
    assert "Give it once" in doubt("fit a.npy a*.npy -o m.h5", "repeats")
    fits("a.npy", ROWS)


def test_arrays_of_other_names():
    field("a.nc", EARLY)
    both = {"tas": (("time", "cell"), ROWS[LATE]), "pr": (("time", "cell"), 2 * ROWS[LATE])}
    xr.Dataset(both, {"time": MONTHS[LATE], "cell": [1.5, 2, 3, 4]}).to_netcdf("b.nc")
    field("c.nc", LATE, 2 * ROWS, "pr")
    assert "choose with --dataset" in doubt("fit a.nc c.nc -o m.h5", "array-names")
    assert "c.nc has no array" in invoke("fit a.nc c.nc --dataset tas -o m.h5").stderr
    fits("a.nc b.nc --dataset tas", ROWS)


def test_scales_that_are_not_cfs():
    def write(attribute):
        for name, part, scale in (("a.nc", EARLY, 0.5), ("b.nc", LATE, 0.25)):
            field(name, part, ROWS / scale, **{attribute: scale})

    write("slope")
    message = doubt("fit a.nc b.nc -o m.h5", "units")
    write(re.search(r"as CF does: (\w+)", message)[1])
    fits("a.nc b.nc", ROWS)


def test_a_virtual_dataset_with_a_hole():
    def write(rows):
        layout = h5py.VirtualLayout((rows, 4), "f8")
        layout[:120] = h5py.VirtualSource("a.h5", "X", ROWS.shape)
        with h5py.File("all.h5", "w") as file:
            file.create_virtual_dataset("X", layout, fillvalue=0)

    with h5py.File("a.h5", "w") as file:
        file["X"] = ROWS
    write(130)
    flag = re.search(r"give (--[\w-]+)\.", doubt("fit all.h5 -o m.h5", "missing-chunks"))[1]
    fits(f"all.h5 {flag}", np.vstack([ROWS, np.zeros((10, 4))]))
    write(120)
    fits("all.h5", ROWS)


def test_a_reader_that_was_read_already():
    def reader(part):
        return pa.Table.from_pandas(FRAME[part], preserve_index=False).to_reader()

    (spent := reader(LATE)).read_all()
    with pytest.raises(streampca.InputError, match="make it again"):
        streampca.fit([reader(EARLY), spent])
    assert_exact(streampca.fit([reader(EARLY), reader(LATE)]), ROWS)


def test_a_column_that_counts_in_the_rows_totals():
    FRAME.assign(code=7.5).to_parquet("t.parquet")
    line = "t.parquet --normalize-total 1 -k 3"
    flag = re.search(r"to (--[\w-]+)", doubt(f"fit {line} --exclude code -o m.h5", "row-totals"))[1]
    fits(f"{line} {flag} code", SHARES)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--normalize-total 1 -k 3", "with the same columns"),
        ("--regress-out row_total -k 3", "whole, as in the fit"),
    ],
)
def test_rows_that_are_totalled_over_other_columns(options, words):
    FRAME.to_parquet("t.parquet")
    FRAME.assign(e=ROWS[:, 0] ** 2).to_parquet("wider.parquet")
    succeed(f"reduce t.parquet {options} -o fitted.npy")
    assert words in doubt("transform fitted.model.h5 wider.parquet -o s.npy", "row-totals")
    pd.read_parquet("wider.parquet").drop(columns="e").to_parquet("same.parquet")
    succeed("transform fitted.model.h5 same.parquet -o s.npy")
    assert_close(np.load("s.npy"), np.load("fitted.npy"), atol=1e-13)


def test_merged_rows_that_were_totalled_over_other_columns():
    def fit(name, rows):
        write_npy(f"{name}.npy", rows)
        succeed(f"fit {name}.npy --columns 0:3 --normalize-total 1 -o {name}.h5 --overwrite")

    fit("a", ROWS[EARLY])
    fit("b", np.column_stack([ROWS[LATE], np.ones(60)]))
    assert "with the same columns" in doubt("merge a.h5 b.h5 -o m.h5", "row-totals")
    fit("b", ROWS[LATE])
    fits("a.h5 b.h5", SHARES[:, :3], "merge")


def test_scores_whose_grid_is_unknown_or_out_of_order():
    cube = xr.DataArray(ROWS.reshape(10, 12, 4), {"y": range(10), "x": range(12)}, ("y", "x", "v"))
    cube.rename("cube").to_netcdf("cube.nc")
    succeed("reduce cube.nc --sample-axes y,x -k 4 -o s.npy")
    message = doubt("inverse s.model.h5 s.npy --unfold -o back.npy", "grid")
    for suffix in (*re.findall(r" (\.\w+)", message), ".csv"):
        succeed(f"transform s.model.h5 cube.nc -o s{suffix}")
        succeed(f"inverse s.model.h5 s{suffix} --unfold -o back.npy --overwrite")
        assert_close(np.load("back.npy"), cube, atol=1e-12)
    (scores := pd.read_csv("s.csv").sort_values("PC1")).to_csv("s.csv", index=False)
    line = "inverse s.model.h5 s.csv --unfold -o again.npy"
    assert "sort them back" in doubt(line, "grid")
    scores.sort_values(["y", "x"]).to_csv("s.csv", index=False)
    succeed(line)
    assert_close(np.load("again.npy"), cube, atol=1e-12)


def test_old_outputs_of_a_rewritten_partition():
    Path("lake/dt=1").mkdir(parents=True)
    FRAME.to_parquet("lake/dt=1/a.parquet")
    succeed("reduce lake -k 2 -o new/out/{stem}.parquet")
    Path("lake/dt=1/a.parquet").rename("lake/dt=1/b.parquet")
    line = "transform new/out.model.h5 lake -o new/out/{stem}.parquet"
    Path(re.search(r"behind (\S+),", doubt(line, "old-outputs"))[1]).unlink()
    succeed(line)
    assert len(pd.read_parquet("new/out")) == 120


def test_merged_conditions_that_a_row_can_meet_twice():
    FRAME.assign(site=np.resize(list("nse"), 120)).to_parquet("t.parquet")
    succeed("fit t.parquet --where site=n,s -o a.h5")
    succeed("fit t.parquet --where site!=n -o b.h5")
    assert "that no row meets twice" in doubt("merge a.h5 b.h5 -o m.h5", "repeats")
    succeed("fit t.parquet --where site!=n,s -o b.h5 --overwrite")
    fits("a.h5 b.h5", ROWS, "merge")


@pytest.mark.parametrize("first_late", [30, 59])
def test_merged_models_that_overlap_in_time(first_late):
    succeed(f"fit {field('a.nc', slice(20))} -o a.h5")
    succeed(f"fit {field('b.nc', slice(20, 60))} -o b.h5")
    succeed("merge a.h5 b.h5 -o early.h5")
    succeed(f"fit {field('c.nc', slice(first_late, None))} -o c.h5")
    assert "a --where on the time" in doubt("merge early.h5 c.h5 -o m.h5", "repeats")
    succeed("fit c.nc --where time>=2005 -o c.h5 --overwrite")
    fits("early.h5 c.h5", ROWS, "merge")


OTHERS = sample(120, 4, seed=1)
NO_REPEATS = {
    "members": ([(slice(None), ROWS), (slice(None), OTHERS)], np.vstack([ROWS, OTHERS])),
    "alternate months": ([(slice(0, None, 2), ROWS), (slice(1, None, 2), ROWS)], ROWS),
    "a gap that is filled": (
        [(slice(40), ROWS), (slice(80, 120), ROWS), (slice(40, 80), ROWS)],
        ROWS,
    ),
    "uneven": ([(ROWS[:, 0] < 9, ROWS), (ROWS[:, 0] >= 9, ROWS)], ROWS),
}


@pytest.mark.parametrize("case", NO_REPEATS)
def test_times_that_are_no_repeats_in_a_merge_or_on_later_nights(case):
    parts, rows = NO_REPEATS[case]
    for at, (part, values) in enumerate(parts):
        succeed(f"fit {field(f'day-{at}.nc', part, values)} -o part-{at}.h5")
        night = streampca.run({"inputs": ["day-*.nc"], "output": "out", "n_components": 2})
        assert (night["rows_read"], night["warnings"]) == (len(values[part]), [])
    fits("part-*.h5", rows, "merge")
    assert_exact(streampca.load("out/model.h5"), rows)


def test_events_that_share_a_second_are_no_repeats():
    seconds = np.random.default_rng(0).integers(0, 400, 120)
    events = FRAME.set_index(pd.to_datetime(seconds, unit="s").rename("at"))
    assert set(seconds[EARLY]) & set(seconds[LATE])
    assert_exact(streampca.fit([events[EARLY], events[LATE]]), ROWS)


@pytest.mark.parametrize("is_copy", [False, True])
def test_a_later_night_that_repeats_times(is_copy):
    job = {"inputs": ["*.nc"], "output": "out", "n_components": 2}
    for first in (0, 20, 40):
        field(f"from-{first}.nc", slice(first, first + 20))
        streampca.run(job)
    shutil.copy("from-20.nc", "late.nc") if is_copy else field("late.nc", slice(55, None))
    with pytest.raises(streampca.InputError, match=r"late\.nc overlap.*take the repeats out"):
        streampca.run(job)
    assert_exact(streampca.load("out/model.h5"), ROWS[EARLY])
    field("late.nc", LATE)
    assert streampca.run(job)["rows_read"] == 60
    assert_exact(streampca.load("out/model.h5"), ROWS)


RANDOM = np.random.default_rng(0)
CODES = {
    "firm": np.sort(RANDOM.choice(9000, 20, replace=False)).repeat(6),
    "case": np.sort(RANDOM.choice(90_000, 120, replace=False)),
    "time": np.linspace(0, 1, 120),
    "Time": RANDOM.uniform(1.7e9, 1.8e9, 120),
    "TIME": np.resize([0.0, 0.5, 2], 120),
    "row": np.tile(np.arange(40), 3),
    "distid": RANDOM.integers(100, 900, 120),
    "birthYear": RANDOM.integers(1900, 2000, 120),
}
MEASUREMENTS = {
    "weight": np.sort(RANDOM.normal(900, 300, 120).round()),
    "time": RANDOM.exponential(30, 120),
    "paid": RANDOM.integers(100, 900, 120),
    "sales_per_year": RANDOM.integers(100, 900, 120),
    "dose": np.resize([10, 20, 40, 80], 120),
}


@pytest.mark.parametrize("name", CODES)
def test_a_code_among_the_measurements(name):
    FRAME.assign(**{name: CODES[name]}).to_csv("t.csv", index=False)
    flag = re.search(r"to (--[\w-]+)", doubt("fit t.csv -o m.h5", "id-column"))[1]
    fits(f"t.csv {flag} {name}", ROWS)


@pytest.mark.parametrize("name", MEASUREMENTS)
def test_a_measurement_that_looks_like_a_code(name):
    FRAME.assign(**{name: MEASUREMENTS[name]}).to_csv("t.csv", index=False)
    fits("t.csv", np.column_stack([ROWS, MEASUREMENTS[name]]))


def test_the_rows_numbers_are_a_doubt_under_standardize():
    FRAME.assign(trial=np.arange(120)).to_parquet("t.parquet")
    assert "'trial' only counts up" in doubt("fit t.parquet --standardize -o m.h5", "id-column")


def test_a_remedy_can_be_typed_in_python():
    xr.DataArray(ROWS.T, {"time": MONTHS}, ("cell", "time"), "tas").to_netcdf("a.nc")
    with pytest.raises(streampca.InputError) as raised:
        streampca.fit("a.nc")
    keyword, value = re.search(r'give (\w+)="(\w+)"', str(raised.value)).groups()
    assert_exact(streampca.fit("a.nc", **{keyword: value}), ROWS)


def test_paragraphs_in_a_cell_and_a_gap_among_numbers_like_dates():
    frame = FRAME.assign(people=RANDOM.integers(40_000, 45_000, 120).astype(float), story="none")
    frame.loc[3, "people"] = np.nan
    frame.loc[5, "story"] = "\n\n".join(["In May, 2010, a disk, a tape and a card went"] * 8)
    frame.to_csv("t.csv", index=False)
    fits("t.csv --missing drop", frame.drop(columns="story").dropna().to_numpy())
