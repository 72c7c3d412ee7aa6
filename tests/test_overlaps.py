"""Rows that would count twice or were read otherwise, ids among the data, and stale scores."""

import json
from dataclasses import replace

import h5py
import numpy as np
import pandas as pd
import xarray as xr

import streampca
from tests.helpers import assert_close, assert_exact, invoke, sample, succeed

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
