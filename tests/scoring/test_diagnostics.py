"""T² and SPE against NumPy, in every format, and their limits against simulation."""

import signal
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.stats
import xarray as xr

import streampca
from streampca.engine.passes import mapping
from tests.helpers import (
    assert_close,
    before_call,
    centred,
    contents,
    invoke,
    sample,
    succeed,
    write_npy,
)

DATA = sample(900, 10)


def direct(data, count, scale=1):
    values = centred(data) / scale
    variances, vectors = np.linalg.eigh(values.T @ values / (len(data) - 1))
    scores = values @ vectors[:, -count:]
    residuals = values - scores @ vectors[:, -count:].T
    return (scores**2 / variances[-count:]).sum(axis=1), (residuals**2).sum(axis=1)


def stored(path):
    readers = {".csv": pd.read_csv, ".parquet": pd.read_parquet, ".zarr": xr.open_zarr}
    found = readers.get(Path(path).suffix, partial(xr.open_dataset, engine="h5netcdf"))(path)
    return np.array(found["t2"]), np.array(found["spe"])


@pytest.mark.parametrize("suffix", ["zarr", "h5", "nc", "parquet", "csv"])
def test_they_are_written_beside_the_scores_and_counted(suffix):
    write_npy("data.npy", DATA)
    line = f"-o {{stem}}.{suffix} --diagnostics --confidence 0.9"
    counts = succeed(f"reduce data.npy -k 3 --whiten {line}")["diagnostics"]
    t2, spe = direct(DATA, 3)
    assert_close(stored(f"data.{suffix}"), (t2, spe), rtol=1e-10)
    past = t2 > counts["t2_limit"], spe > counts["spe_limit"]
    expected = [900, past[0].sum(), past[1].sum(), (past[0] | past[1]).sum()]
    assert [counts[key] for key in ("rows", "t2_outliers", "spe_outliers", "outliers")] == expected
    assert succeed(f"transform scores.model.h5 data.npy {line}")["outputs_skipped"] == 1
    assert succeed(f"inverse scores.model.h5 data.{suffix} -o back.npy")["warnings"] == []


def test_scores_without_them_do_not_count_as_finished():
    write_npy("data.npy", DATA)
    for suffix in ("h5", "csv"):
        succeed(f"reduce data.npy -k 3 -o {{stem}}.{suffix} --overwrite")
        again = invoke(f"transform scores.model.h5 data.npy -o {{stem}}.{suffix} --diagnostics")
        assert (again.exit_code, "already exists" in again.stderr) == (2, True)


@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array])
def test_with_scaling_sparsity_and_a_large_offset(kind):
    data = DATA * (np.abs(DATA) > 0.5)
    data[:, 0] += 1e9
    weights = np.arange(1.0, 11)
    model = streampca.fit(kind(data), n_components=4, standardize=True, column_weights=weights)
    found, parts = model.diagnostics(kind(data)), model.contributions(kind(data))
    expected = direct(data, 4, centred(data).std(axis=0, ddof=1) / weights)
    assert_close((found.t2, found.spe), expected, rtol=1e-10)
    assert_close((parts.t2.sum(axis=1), parts.spe.sum(axis=1)), expected, rtol=1e-10)


def test_contributions_name_the_column_at_fault_in_one_row():
    random = np.random.default_rng(0)
    values = random.normal(size=(500, 1)) + random.normal(0, 0.1, (500, 6))
    frame = pd.DataFrame(values, columns=list("abcdef"))
    model, row = streampca.fit(frame, n_components=1), frame.iloc[7].copy()
    row["e"] += 3
    assert model.diagnostics(row.to_frame().T).outliers.tolist() == [True]
    assert model.column_names[model.contributions(row[::-1]).spe.argmax()] == "e"


@pytest.mark.filterwarnings("ignore::streampca.StreamPCAWarning")
def test_rounding_flags_nothing_but_a_step_off_the_data_is_flagged():
    flat = DATA[:, :3] @ sample(3, 10)
    for count in (3, 10):
        model = streampca.fit(flat, n_components=count)
        found = model.diagnostics(np.vstack([flat, flat[:1] + 1e-4 * DATA[:1]]))
        assert np.flatnonzero(found.spe > found.spe_limit).tolist() == [900]
        assert_close(found.t2[:900], direct(flat, 3)[0], rtol=1e-9)


@pytest.mark.parametrize("rest", [np.ones(30), np.linspace(1, 2, 10), np.r_[8, np.ones(200)]])
def test_the_limits_flag_one_percent_of_normal_rows(rest):
    """The last case is one where Jackson and Mudholkar's exponent is negative."""
    spreads, rows = np.sqrt(np.r_[90, 50, 30, rest]), 20_000
    fitted, new = np.random.default_rng(0).standard_normal((2, rows, len(spreads))) * spreads
    found = streampca.fit(fitted, n_components=3).diagnostics(new)
    expected = 3 * (rows**2 - 1) / (rows * (rows - 3)) * scipy.stats.f.ppf(0.99, 3, rows - 3)
    assert_close(found.t2_limit, expected, rtol=1e-12)
    for share in (np.mean(found.t2 > found.t2_limit), np.mean(found.spe > found.spe_limit)):
        assert_close(share, 0.01, atol=3 * np.sqrt(0.01 * 0.99 / rows))


def test_few_rows_are_warned_of_and_other_scores_refused():
    model = streampca.fit(DATA[:30], n_components=3)
    with pytest.warns(streampca.StreamPCAWarning, match="limits are rough"):
        model.diagnostics(DATA)
    streampca.reduce(DATA, "other.h5", n_components=3)
    with pytest.raises(streampca.InputError, match="the model that made them"):
        model.inverse_transform("other.h5")


def test_without_the_spectrum_the_limit_errs_high_and_says_so():
    data = sample(900, 60)
    exact = streampca.fit(data, n_components=3).diagnostics(data)
    with pytest.warns(streampca.StreamPCAWarning, match="upper bound"):
        bound = streampca.fit(data, n_components=3, solver="iterative").diagnostics(data)
    assert exact.spe_limit < bound.spe_limit < 2 * exact.spe_limit


@pytest.mark.usefixtures("small_tiles")
def test_gaps_and_an_interruption_leave_the_counts_right():
    data = sample(3000, 10)
    data[::10, 2] = np.nan
    line = f"reduce {write_npy('data.npy', data)} -k 3 --missing drop --diagnostics --dtype float16"
    for folder in ("out", "whole"):
        Path(folder).mkdir()
    whole = succeed(f"{line} -o whole/scores.zarr --workers 1")["diagnostics"]
    with before_call(
        mapping.OutputCollector, "take", 3, partial(signal.raise_signal, signal.SIGINT)
    ):
        assert invoke(f"{line} -o out/scores.zarr").exit_code == 130
    resumed = succeed(f"{line} -o out/scores.zarr")
    assert (resumed["diagnostics"], whole["rows"]) == (whole, 2700)
    assert 0 < resumed["rows_written"] < 3000
    assert contents("out") == contents("whole")
    assert np.isnan(stored("out/scores.zarr")).sum(axis=1).tolist() == [300, 300]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-o s.npy --diagnostics", "no room"),
        ("-o s.h5 --confidence 0.9", "is for --diagnostics"),
        ("-o s.h5 --diagnostics --confidence 99", "such as 0.99"),
    ],
)
def test_refusals(flags, cause):
    result = invoke(f"reduce {write_npy('data.npy', DATA)} -k 2 {flags}")
    assert (result.exit_code, cause in result.stderr) == (2, True)
