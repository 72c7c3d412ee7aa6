"""The budget covers labels, names and metadata, and input past a limit is refused at once."""

import re
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
import xarray as xr

import streampca
from streampca import InputError
from streampca.io.readers import parquet_pages as pages
from streampca.sizes import SIZES
from tests.helpers import (
    assert_close,
    at_the_least_budget,
    invoke,
    measured,
    sample,
    spawn,
    write_hdf5,
)


def texts(count, length=4000):
    return [f"{number} " + "some words " * (length // 11) for number in range(count)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("given", "output"), [("parquet", "parquet"), ("parquet", "csv"), ("h5", "zarr"), ("h5", "h5")]
)
def test_long_labels_are_within_the_budget(given, output):
    rows, long = sample(60_000, 4), texts(60_000)
    if given == "parquet":
        pd.DataFrame(rows, columns=list("abcd")).assign(text=long).to_parquet(
            "data", row_group_size=5000
        )
    else:
        write_hdf5(
            write_hdf5("data", rows), np.array(long, object), "text", dtype=h5py.string_dtype()
        )
    peak, _ = measured(f"reduce data -k 2 --id-column text --memory 350MB -o s.{output}")
    assert peak < 350e6


@pytest.mark.parametrize("output", ["parquet", "csv", "zarr", "h5"])
def test_labels_that_go_in_short_batches_keep_their_rows(output, monkeypatch):
    monkeypatch.setattr(SIZES, "label_characters_at_once", 100)
    names = [f'{number}, "a"' + "x" * (number % 7) ** 3 for number in range(90)]
    frame = pd.DataFrame(sample(90, 3), pd.date_range("2000", periods=90)).assign(key=names)
    model = streampca.reduce(frame, f"s.{output}", n_components=2, id_column="key")
    if output in ("parquet", "csv"):
        found = getattr(pd, f"read_{output}")(f"s.{output}")
        scores = found[["PC1", "PC2"]]
    else:
        found = xr.load_dataset(f"s.{output}", engine="zarr" if output == "zarr" else "h5netcdf")
        scores = found["scores"]
    assert list(found["key"].values) == names
    assert_close(scores, model.transform(frame), atol=1e-14)


@pytest.mark.slow
def test_one_long_name_among_many_groups():
    groups = [*map(str, range(19_999)), "x" * 20_000] * 2
    pd.DataFrame(sample(40_000, 2), columns=["a", "b"]).assign(g=groups).to_parquet("data")
    measured("fit data --center-by g --memory 300MB -o model.h5")
    assert Path("model.h5").stat().st_size < 5e6
    assert max(map(len, next(iter(streampca.load("model.h5").steps)).groups)) == 20_000


@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_the_size_of_a_page_is_read_from_its_header(version):
    pytest.importorskip("pyarrow", "23", "to write with max_rows_per_page")
    table = pa.table({"a": np.random.default_rng(0).random(500_000)})
    options = {
        "data_page_size": 1 << 30,
        "max_rows_per_page": 300_000,
        "data_page_version": version,
    }
    pyarrow.parquet.write_table(table, "data", use_dictionary=False, compression="none", **options)
    chunk = pyarrow.parquet.read_metadata("data").row_group(0).column(0)
    with Path("data").open("rb") as file:
        assert_close(pages.decoding_bytes(file, chunk), 3 * 8 * 300_000, rtol=0.01)


@pytest.mark.slow
def test_large_parquet_pages_are_planned():
    table = pa.table({name: np.random.default_rng(0).random(4_000_000) for name in "abcd"})
    large = dict.fromkeys(("data_page_size", "max_rows_per_page", "row_group_size"), 1 << 25)
    pyarrow.parquet.write_table(table, "data", use_dictionary=False, **large)
    refusal = spawn("fit data -k 1 -o m.h5 --memory 300MB")
    assert refusal.returncode == 2
    at_the_least_budget("fit data -k 1 -o m.h5")


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((8, 10**8), "for its 100,000,000 columns, and the budget is 300 MB"),
        ((8, 10**12), "1,000,000,000,000 columns, and the limit is"),
        ((10**15, 4), "rows, and the limit is"),
    ],
)
def test_a_shape_is_refused_from_the_metadata(shape, message):
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("X", shape, "f4", chunks=(4, 4))
    result = invoke("reduce a.h5 -k 2 --memory 300MB -o s.h5")
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr


def test_groups_that_nest_too_deep():
    with h5py.File(write_hdf5("a.h5", sample(9, 2)), "a") as file:
        file.create_group("/".join(["g"] * 2000))
    with pytest.raises(InputError, match="over 100 deep"):
        streampca.fit("a.h5")
    assert streampca.fit("a.h5", dataset="X").rows == 9


def test_names_that_are_too_long():
    long = "x" * 70_000
    with pytest.raises(InputError, match="has a column whose name has 70,000 characters"):
        streampca.fit(pd.DataFrame(sample(9, 2), columns=["a", long]))
    with pytest.raises(InputError, match="has a group whose name has 70,000 characters"):
        streampca.fit(sample(4, 2), center_by=["a", "a", long, long])


@pytest.mark.slow
@pytest.mark.parametrize("columns", [2000, 20_000])
def test_one_refusal_names_enough_for_an_input_that_is_converted_first(columns):
    np.savetxt("wide.csv", np.random.default_rng(0).random((30, columns)), delimiter=",")
    line = "reduce wide.csv -k 5 -o s.csv --memory"
    least = re.search(r"Raise --memory to (\w+)", spawn(f"{line} 150MB").stderr)[1]
    measured(f"{line} {least}")


def test_a_wide_csv_takes_no_call_for_each_column(monkeypatch):
    rows = np.random.default_rng(0).random((3, 5000))
    model, calls, real = streampca.fit(rows, n_components=2), [], pa.array
    monkeypatch.setattr(pa, "array", lambda *given, **more: calls.append(1) or real(*given, **more))
    streampca.inverse(model, model.transform(rows), "rows.csv")
    assert len(calls) < 10
    assert_close(pd.read_csv("rows.csv"), rows, atol=1e-13)
