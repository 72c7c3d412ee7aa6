"""Row labels go out with the scores, and keep their type."""

import csv
import datetime
import decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr

import streampca
from streampca import StreamPCAWarning
from tests import makers
from tests.helpers import assert_close, sample, succeed

DATA = sample(4, 2)
IDS = {
    "large integers": pa.array([2**62 + 1, -3, 0, 7]),
    "unsigned": pa.array([2**64 - 2, 1, 0, 7], pa.uint64()),
    "floats": pa.array([0.5, 1, 2, 3], pa.float32()),
    "booleans": pa.array([True, False, True, True]),
    "text": pa.array(["007", "größe", "", 'a,"b"\nc']),
    "nanoseconds": pa.array([1, 2, 10**18 + 1, 4], pa.timestamp("ns")),
}
ONLY_IN_PARQUET = {
    "with nulls": pa.array([2**62 + 1, None, 0, 7]),
    "text with nulls": pa.array(["a", None, "", "b"]),
    "zoned": pa.array([1, None, 3, 4], pa.timestamp("ms", "Europe/Oslo")),
    "dates": pa.array([datetime.date(2020, 1, day) for day in (1, 2, 3, 4)]),
    "decimals": pa.array(map(decimal.Decimal, ["1.10", "2.25", "3.00", "4.50"])),
}


def reduced(ids, output):
    pq.write_table(pa.table({"x": DATA[:, 0], "key": ids, "y": DATA[:, 1]}), "data.parquet")
    return streampca.reduce("data.parquet", output, n_components=2, id_column="key")


@pytest.mark.parametrize("kind", IDS | ONLY_IN_PARQUET)
def test_parquet(kind):
    model = reduced(ids := (IDS | ONLY_IN_PARQUET)[kind], "scores.parquet")
    table = pq.read_table("scores.parquet")
    assert table.column_names == ["key", "PC1", "PC2"]
    assert table["key"].combine_chunks().equals(ids)
    assert_close(table["PC2"], model.transform(DATA)[:, 1], atol=1e-15)


@pytest.mark.parametrize(
    ("suffix", "engine"), [("nc", "netcdf4"), ("h5", "h5netcdf"), ("zarr", "zarr")]
)
@pytest.mark.parametrize("kind", IDS)
def test_what_xarray_reads(kind, suffix, engine):
    reduced(IDS[kind], f"scores.{suffix}")
    found = xr.load_dataset(f"scores.{suffix}", engine=engine)["scores"]["key"].values
    expected = IDS[kind].to_numpy(zero_copy_only=False)
    assert found.tolist() == expected.tolist()
    assert kind == "text" or found.dtype == expected.dtype


def test_an_absent_label_is_no_number():
    reduced(pa.array([5, None, -128, 7], pa.int8()), "scores.nc")
    np.testing.assert_array_equal(xr.load_dataset("scores.nc")["key"], [5, np.nan, -128, 7])


def test_in_csv_a_formula_stays_text_and_a_number_a_number():
    for ids, expected in [
        (["=1+1", "@SUM(A1)", " -2+3", "a=b"], ["'=1+1", "'@SUM(A1)", "' -2+3", "a=b"]),
        ([-1, 2, 3, 4], ["-1", "2", "3", "4"]),
    ]:
        for old in Path().glob("scores*"):
            old.unlink()
        model = reduced(ids, "scores.csv")
        header, *rows = csv.reader(Path("scores.csv").read_text().splitlines())
        assert (header, [row[0] for row in rows]) == (["key", "PC1", "PC2"], expected)
        assert_close(np.array(rows)[:, 1:].astype(float), model.transform(DATA), atol=1e-15)


def test_ids_in_csv_keep_their_spelling():
    for ids, expected in [
        (["007", "8", "9", "10"], pa.string()),
        (["7", "8", "9", "10"], pa.int64()),
    ]:
        pd.DataFrame(DATA, ids, ["x", "y"]).rename_axis("zip").to_csv("data.csv")
        streampca.reduce("data.csv", "s.parquet", n_components=1, id_column="zip", overwrite=True)
        assert (
            pq.read_table("s.parquet")["zip"].combine_chunks().equals(pa.array(ids).cast(expected))
        )


@pytest.mark.parametrize("suffix", ["zarr", "nc", "parquet", "csv"])
def test_more_cell_names_than_one_block_from_several_files(suffix):
    cells = makers.annotated(sample(70_000, 2))
    cells[:40_001].copy().write_h5ad("a.h5ad")
    cells[40_001:].copy().write_h5ad("b.h5ad")
    streampca.reduce("?.h5ad", f"scores.{suffix}", n_components=1)
    read = {"parquet": pd.read_parquet, "csv": pd.read_csv}.get(suffix, xr.load_dataset)
    assert read(f"scores.{suffix}")["obs_names"].values.tolist() == cells.obs_names.tolist()


@pytest.mark.filterwarnings("ignore:Left out")
@pytest.mark.parametrize("suffix", ["csv", "parquet", "nc"])
def test_inverse_gives_back_names_labels_and_dropped_rows(suffix):
    frame = pd.DataFrame(sample(9, 2), columns=["=x", "y"]).assign(key=range(10, 19))
    frame.iloc[3, :2] = np.nan
    frame.to_csv("data.csv", index=False)
    succeed(f"reduce data.csv -k 2 --id-column key --missing drop -o scores.{suffix}")
    assert succeed(f"inverse scores.model.h5 scores.{suffix} -o back.csv")["rows_dropped"] == 1
    expected = frame[["key", "=x", "y"]].rename(columns={"=x": "'=x"})
    pd.testing.assert_frame_equal(pd.read_csv("back.csv"), expected, rtol=0, atol=1e-14)


def test_labels_that_cannot_go_out_are_pointed_out():
    with pytest.warns(StreamPCAWarning, match="no room for row labels"):
        reduced(IDS["text"], "scores.npy")
    with pytest.warns(StreamPCAWarning, match="Only some inputs have the row labels obs_names"):
        streampca.reduce([makers.annotated(DATA), DATA + 1], "other.zarr", n_components=1)


def test_named_indexes_of_pandas():
    frame = pd.DataFrame(DATA, pd.RangeIndex(100, 104, name="key"), ["x", "y"])
    frame.to_parquet("data.parquet")
    frame.to_hdf("data.h5", key="frame")
    for name in ("data.parquet", "data.h5"):
        streampca.reduce(name, "scores.csv", n_components=1, overwrite=True)
        assert pd.read_csv("scores.csv")["key"].tolist() == [100, 101, 102, 103]


def test_a_column_of_lists_gives_a_column_of_lists():
    vectors = sample(30, 5, dtype="f2")
    for stem, rows in (("a", range(10)), ("b", range(10, 30))):
        pq.write_table(pa.table({"id": rows, "vector": list(vectors[rows])}), f"{stem}.parquet")
    succeed("fit ?.parquet -k 5 --id-column id -o model.h5")
    line = "transform model.h5 ?.parquet --dtype float16 -o {stem}-small.parquet"
    assert (succeed(line)["outputs_skipped"], succeed(line)["outputs_skipped"]) == (0, 2)
    table = pq.read_table("b-small.parquet")
    assert table.schema.types == [pa.int64(), pa.list_(pa.float16(), 5)]
    expected = streampca.load("model.h5").transform(vectors[10:]).astype("f2")
    np.testing.assert_array_equal(np.stack(table["scores"].to_numpy()), expected)

    succeed("inverse model.h5 b-small.parquet -o back.parquet")
    back = pq.read_table("back.parquet")
    assert back["id"].to_pylist() == list(range(10, 30))
    assert_close(np.stack(back["data"].to_numpy()), vectors[10:], atol=2e-3)
