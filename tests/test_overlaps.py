"""Rows that would count twice or were read otherwise, ids among the data, and stale scores."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import streampca
from streampca.bind import copies
from tests.helpers import assert_close, assert_exact, invoke, sample, succeed, write_npy
from tests.io.test_late_and_odd_columns import DATA, with_a_part_of_nulls

ROWS, OTHERS = sample(120, 4) + 9, sample(120, 4, seed=1) + 9
FRAME = pd.DataFrame(ROWS, columns=list("abcd"))
MONTHS = pd.date_range("2000-01-01", periods=121, freq="MS")
IS_WINTER = MONTHS[:-1].month.isin([12, 1, 2])
EARLY, LATE = slice(60), slice(60, None)


def doubt(line, name):
    """Return the message of the one doubt that a command raises."""
    result = invoke(f"{line} --overwrite --json")
    assert result.exit_code == 2
    (found,) = json.loads(result.stdout)["doubts"]
    assert found["name"] == name
    return found["message"]


def gives(line, rows):
    assert succeed(f"{line} -o m.h5 --overwrite")["warnings"] == []
    assert_exact(streampca.load("m.h5"), rows)


def monthly(name, part, rows=ROWS, stamps=None):
    """Write some months. With `stamps` they have bounds, and are stamped at that share of them."""
    starts, ends = MONTHS[:-1][part], MONTHS[1:][part]
    times = starts + (ends - starts) * (stamps or 0)
    data = xr.Dataset({"tas": (("time", "cell"), rows[part])}, {"time": times})
    if stamps is not None:
        data["time_bnds"] = ("time", "ends"), np.column_stack([starts, ends])
        data.time.attrs["bounds"] = "time_bnds"
        data.time.encoding.update(units="days since 2000-01-01", dtype="f8")
    data.to_netcdf(name)
    return name


def as_released(rows, name):
    replace(streampca.fit(rows), version="0.1.0").save(name)


def recording(name, rows):
    with h5py.File(name, "w") as file:
        file["series/data"], file["series/channel_conversion"] = rows, [1.0, 2, 3, 4]
        file["series/data"].attrs.update(conversion=1.0, offset=0.0, unit="volts")
    return f"{name} -d series/data"


def test_a_released_model_beside_one_whose_gains_are_applied():
    as_released(ROWS[EARLY], "old.h5")
    succeed(f"fit {recording('b.nwb', ROWS[LATE])} -o new.h5")
    assert "fit those of old.h5 again" in doubt("merge old.h5 new.h5 -o m.h5", "old-reading")
    succeed(f"fit {recording('a.nwb', ROWS[EARLY])} -o old.h5 --overwrite")
    gives("merge old.h5 new.h5", ROWS * [1, 2, 3, 4])


def test_merged_models_remember_how_their_rows_were_read():
    as_released(ROWS[:20], "old.h5")
    streampca.fit(ROWS[20:40]).save("plain.h5")
    streampca.fit(OTHERS).save("other.h5")
    succeed(f"fit {monthly('b.nc', LATE, stamps=1)} --where time.season=DJF -o new.h5")
    gives("merge old.h5 plain.h5", ROWS[:40])
    succeed("merge other.h5 new.h5 -o newer.h5")
    assert "m.h5 has rows" in doubt("merge m.h5 newer.h5 -o all.h5", "old-reading")
    assert "revised" not in streampca.load("plain.h5").options


def test_a_merge_of_released_models_reads_as_they_do():
    as_released(ROWS[EARLY], "a.h5")
    as_released(ROWS[LATE], "b.h5")
    gives("merge a.h5 b.h5", ROWS)
    succeed(f"transform m.h5 {recording('a.nwb', ROWS)} -o s.npy")
    assert_close(np.load("s.npy"), streampca.load("m.h5").transform(ROWS), atol=1e-6)


def fitted_apart(names, options=""):
    for at, name in enumerate(names.split()):
        succeed(f"fit {name} {options} -o {at}.h5 --overwrite")
    return "merge 0.h5 1.h5"


def members(name, part, numbers=(1, 2)):
    values = np.stack([ROWS, OTHERS])[:, part] + numbers[0]
    coordinates = {"member": list(numbers), "time": MONTHS[:-1][part]}
    xr.DataArray(values, coordinates, ("member", "time", "cell"), "tas").to_netcdf(name)
    return name


def stations(name, part):
    index = pd.MultiIndex.from_product([MONTHS[part], ["north", "south"]], names=["day", "site"])
    FRAME[: len(index)].set_index(index).to_parquet(name)
    return name


AXES, SHARED = "--sample-axes member,time", slice(40, None)
OVERLAPS = {
    "winters": (
        lambda: [monthly("a", EARLY), monthly("b", SHARED, OTHERS)],
        "--where time.season=DJF",
    ),
    "a month missing": (lambda: [monthly("a", np.r_[:5, 6:60]), monthly("b", SHARED, OTHERS)], ""),
    "members": (lambda: [members("a", EARLY), members("b", SHARED)], AXES),
    "winters of members": (
        lambda: [members("a", EARLY), members("b", SHARED)],
        f"{AXES} --where time.season=DJF",
    ),
    "stations": (lambda: [stations("a", slice(30)), stations("b", slice(20, 50))], ""),
    "float32": (lambda: [monthly("a", EARLY), monthly("b", EARLY, ROWS.astype("f4"))], ""),
    "other stamps": (lambda: [monthly("a", EARLY, ROWS, 1), monthly("b", SHARED, OTHERS, 0.5)], ""),
    "lost bounds": (lambda: [monthly("a", EARLY, ROWS, 0), monthly("b", SHARED, OTHERS)], ""),
    "revised end": (lambda: [monthly("a", EARLY), monthly("b", slice(54, 60), OTHERS)], ""),
}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("case", OVERLAPS)
def test_fit_and_merge_doubt_the_same_overlaps(case, order):
    write, options = OVERLAPS[case]
    names = " ".join(write()[::order])
    doubt(f"fit {names} {options} -o m.h5", "repeats")
    doubt(f"{fitted_apart(names, options)} -o m.h5", "repeats")


DISTINCT = {
    "a shared stamp": (
        lambda: [monthly("a", EARLY, stamps=1), monthly("b", LATE, stamps=0)],
        "",
        ROWS,
    ),
    "seasons": (lambda: [monthly("a", IS_WINTER), monthly("b", ~IS_WINTER)], "", ROWS),
    "a member that lacks a month": (
        lambda: [monthly("a", np.r_[:5, 6:60]), monthly("b", EARLY, OTHERS)],
        "",
        np.vstack([ROWS[:5], ROWS[6:60], OTHERS[EARLY]]),
    ),
    "other members": (
        lambda: [members("a", EARLY), members("b", SHARED, (3, 4))],
        AXES,
        np.vstack([ROWS[EARLY] + 1, OTHERS[EARLY] + 1, ROWS[SHARED] + 3, OTHERS[SHARED] + 3]),
    ),
}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("case", DISTINCT)
def test_fit_and_merge_pass_the_same_distinct_rows(case, order):
    write, options, rows = DISTINCT[case]
    names = " ".join(write()[::order])
    gives(f"fit {names} {options}", rows)
    gives(fitted_apart(names, options), rows)


@pytest.mark.parametrize("is_uneven", [False, True])
def test_a_long_series_is_recorded_in_few_bytes(is_uneven):
    random = np.random.default_rng(0)
    hours = np.arange(200_000) * 3600 + is_uneven * random.integers(0, 3000, 200_000)
    data = xr.DataArray(sample(200_000, 2), {"time": hours.astype("M8[s]")}, ("time", "cell"))
    early, late = streampca.fit(data[:100_010]), streampca.fit(data[100_000:])
    assert len(json.dumps(early.options["periods"])) < (4200 if is_uneven else 200)
    with pytest.raises(streampca.InputError, match="overlap in time"):
        streampca.merge([early, late])
    assert_exact(streampca.merge([early, streampca.fit(data[100_010:])]), data.values)


def test_the_times_of_events_are_not_recorded():
    seconds = np.random.default_rng(0).choice(10**6, 120, replace=False)
    assert "periods" not in streampca.fit(FRAME.set_index(seconds.astype("M8[s]"))).options


@pytest.mark.parametrize("options", ["", AXES])
def test_times_that_recur_in_one_array(options):
    (members if options else monthly)("joined.nc", np.r_[:60, 40:120])
    rows = np.vstack([ROWS, OTHERS]) + 1 if options else ROWS
    message = doubt(f"fit joined.nc {options} -o m.h5", "repeats")
    assert re.search("time of 20 steps.*2003-05-01.*drop_duplicates", message)
    gives(f"fit joined.nc {options} --where time>=2005", rows[np.arange(len(rows)) % 120 >= 60])
    with pytest.raises(streampca.InputError, match="time of 20 steps"):
        streampca.fit(xr.load_dataarray("joined.nc"), sample_axes="time")
    xr.load_dataset("joined.nc").drop_duplicates("time").to_netcdf("once.nc")
    gives(f"fit once.nc {options}", rows)


def test_times_may_recur_in_a_table_or_along_another_axis():
    times = MONTHS[:60].repeat(2)
    assert_exact(streampca.fit(FRAME.set_index(times)), ROWS)
    assert_exact(streampca.fit(xr.DataArray(ROWS, {"time": ("obs", times)}, ("obs", "v"))), ROWS)


@pytest.mark.parametrize("winter", ["time.season=DJF", "time.month=12..2"])
def test_a_season_merges_with_other_months(winter):
    succeed(f"fit {monthly('a.nc', slice(None))} --where {winter} -o a.h5")
    succeed("fit a.nc --where time.month=2..11 -o b.h5")
    assert "meets the --where of both" in invoke("merge a.h5 b.h5 -o m.h5").stderr
    succeed("fit a.nc --where time.month=3..11 -o b.h5 --overwrite")
    gives("merge a.h5 b.h5", ROWS)


def test_models_of_the_same_rows_packed_otherwise():
    FRAME.to_parquet("a")
    FRAME.sample(frac=1, random_state=0).to_parquet("b", index=False)
    assert "leave one out" in doubt(f"{fitted_apart('a b')} -o m.h5", "repeats")
    gives("merge 0.h5", ROWS)
    gives("merge 0.h5 1.h5 --allow repeats", np.vstack([ROWS, ROWS]))


def test_models_of_rows_that_were_standardized_apart_are_no_copies():
    parts = [(each - each.mean(0)) / each.std(0) for each in (ROWS, OTHERS)]
    assert_exact(streampca.merge([streampca.fit(each) for each in parts]), np.vstack(parts))


def test_models_and_blocks_on_another_axis():
    def spectra(part, first):
        return xr.DataArray(ROWS[part], {"energy": first + np.arange(4) / 2}, ("row", "energy"))

    early, shifted, late = spectra(EARLY, 1.25), spectra(LATE, 7.25), spectra(LATE, 1.25)
    for pool in (
        lambda p: streampca.merge(list(map(streampca.fit, p))),
        lambda p: streampca.fit(iter(p)),
    ):
        with pytest.raises(streampca.InputError, match=r"energy = 7\.25.*on one axis"):
            pool([early, shifted])
        assert_exact(pool([early, late]), ROWS)


COPIES = {
    "data (1).parquet": lambda name: shutil.copy("in/data.parquet", name),
    "data.csv": lambda name: FRAME.to_csv(name, index=False, float_format="%.7g"),
    "data.jsonl": lambda name: FRAME[list("dcba")].to_json(name, orient="records", lines=True),
}


@pytest.mark.parametrize("name", COPIES)
def test_a_copy_without_ids(name):
    Path("in").mkdir()
    FRAME.to_parquet("in/data.parquet")
    COPIES[name](f"in/{name}")
    assert "leave it out" in doubt("fit in/* -o m.h5", "repeats")
    Path("in", name).unlink()
    gives("fit in/*", ROWS)


def test_a_copy_among_many_inputs_is_found_by_reading_few(monkeypatch):
    for at in range(100):
        np.save(f"part-{at}.npy", sample(12, 4, seed=at))
    shutil.copy("part-70.npy", "part-70 copy.npy")
    read, real = set(), copies.row_of
    monkeypatch.setattr(copies, "row_of", lambda b, row: read.add(b.name) or real(b, row))
    assert "part-70 copy.npy" in doubt("fit part-*.npy -o m.h5", "repeats")
    assert len(read) == 2


NO_COPIES = {
    "constant": (np.ones((20, 4)), np.ones((20, 4)), ROWS),
    "far from zero": (ROWS + 1e9, OTHERS + 1e9),
    "votes": tuple(np.random.default_rng(0).integers(0, 2, (32, 20, 3)).astype(float)),
    "tiny": (ROWS[:3], ROWS[:3], OTHERS),
    "padded": tuple(np.pad(each, [(1, 1), (0, 0)]) for each in (ROWS, OTHERS)),
    "one-hot": tuple(np.eye(4)[each.argmax(1)] for each in (ROWS, OTHERS)),
}


@pytest.mark.parametrize("case", NO_COPIES)
def test_inputs_that_are_no_copies(case):
    names = [write_npy(f"data ({at}).npy", each) for at, each in enumerate(NO_COPIES[case])]
    assert_exact(streampca.fit(names), np.vstack(NO_COPIES[case]))


RANDOM = np.random.default_rng(0)
IDS = {
    "created_at": RANDOM.integers(1_200_000_000, 1_800_000_000, 120),
    "lastSeenAt": RANDOM.uniform(1.2e9, 1.8e9, 120),
    "t": RANDOM.integers(1_700_000_000_000, 1_710_000_000_000, 120),
    "sku": RANDOM.choice(10**7, 120),
    "h": RANDOM.integers(0, 2**63, 120),
    "crc": RANDOM.integers(-(2**31), 2**31, 120),
    "day": MONTHS[RANDOM.integers(0, 120, 120)].strftime("%Y%m%d").astype(int),
    "CustomerID": RANDOM.choice(10**9, 120),
}
AMOUNTS = {
    "revenue": RANDOM.integers(10**9, 2 * 10**9, 120),
    "volume": RANDOM.lognormal(21, 0.15, 120).astype(int),
    "population": RANDOM.lognormal(15, 2, 120).astype(int),
    "bytes": RANDOM.integers(0, 10**9, 120),
    "mean": RANDOM.integers(100, 900, 120),
    "fat": RANDOM.integers(10**9, 2 * 10**9, 120),
}


@pytest.mark.parametrize("scaling", ["", "--standardize"])
@pytest.mark.parametrize("name", IDS)
def test_an_id_in_no_order(name, scaling):
    FRAME.assign(**{name: IDS[name]}).to_parquet("t.parquet")
    flag = re.search(r"to (--[\w-]+)", doubt(f"fit t.parquet {scaling} -o m.h5", "id-column"))[1]
    gives(f"fit t.parquet {scaling} {flag} {name}", ROWS / (ROWS.std(0, ddof=1) if scaling else 1))


@pytest.mark.parametrize("name", AMOUNTS)
def test_a_large_amount_is_a_measurement(name):
    (frame := FRAME.assign(**{name: AMOUNTS[name]})).to_parquet("t.parquet")
    gives("fit t.parquet --standardize", (frame / frame.std()).to_numpy())


def lake(is_delta=False):
    frame = FRAME.assign(dt=np.repeat(["a", "b", "c"], 40))
    if is_delta:
        pytest.importorskip("deltalake").write_deltalake("lake", frame, partition_by=["dt"])
    else:
        frame.to_parquet("lake", partition_cols=["dt"], index=False)
    succeed("reduce lake -k 2 -o out/{stem}.parquet")


@pytest.mark.parametrize("is_delta", [False, True])
@pytest.mark.parametrize("verb", ["reduce -k 2", "transform out.model.h5"])
def test_the_scores_of_a_dropped_partition(verb, is_delta):
    lake(is_delta)
    if is_delta:
        pytest.importorskip("deltalake").DeltaTable("lake").delete("dt = 'a'")
    else:
        shutil.rmtree("lake/dt=a")
    line = f"{verb} lake -o out/{{stem}}.parquet"
    Path(re.search(r"behind (\S+),", doubt(line, "old-outputs"))[1]).unlink()
    succeed(f"{line} --overwrite")
    assert len(pd.read_parquet("out")) == 80


@pytest.mark.parametrize(
    ("given", "folder", "is_delta"),
    [
        ("lake --where dt=b", "out", False),
        ("lake/dt=b", "out/dt=b", False),
        ("lake/dt=[b]", "out", False),
        ("lake --where dt=b", "out", True),
        ("lake/dt=b", "out", True),
        ("lake/dt=b/*.parquet", "out", True),
    ],
)
def test_one_partition_is_scored_beside_the_others(given, folder, is_delta):
    lake(is_delta)
    line = f"transform out.model.h5 {given} -o {folder}/{{stem}}.parquet --overwrite"
    assert succeed(line)["warnings"] == []
    assert len(pd.read_parquet("out")) == 120


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "csv"])
@pytest.mark.parametrize("at", [0, 2])
def test_a_part_whose_vectors_are_all_null_is_rows_of_gaps(suffix, at):
    with_a_part_of_nulls(suffix, at)
    model = streampca.reduce("f", "s.npy", n_components=2, dataset="e", missing="drop")
    assert_exact(model, DATA)
    gaps = np.flatnonzero(np.isnan(np.load("s.npy")[:, 0]))
    assert gaps.tolist() == list(range(60, 65) if at else range(5))
