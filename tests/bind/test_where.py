"""`--where` gives what cutting the input beforehand would."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import streampca
from streampca import InputError, StreamPCAWarning
from tests import makers
from tests.helpers import (
    assert_close,
    assert_exact,
    assert_same_up_to_signs,
    bits,
    read_output,
    sample,
    scores_of,
    succeed,
    write_hdf5,
    write_zarr,
)
from tests.nightly.nights import configure, current, deliver, night, rows_of

VALUES = sample(120, 4)
TABLE = pd.DataFrame(VALUES, columns=list("abcd")).assign(
    site=np.tile(["north", "south", "far, far east"], 40),
    date=pd.date_range("2001-01-01", periods=120, freq="10D"),
    depth=np.arange(120) % 10,
)
TABLES = {
    "frame": lambda: TABLE,
    "csv": lambda: TABLE.to_csv("t.csv", index=False) or "t.csv",
    "parquet": lambda: TABLE.to_parquet("t.parquet", row_group_size=25) or "t.parquet",
}


@pytest.mark.parametrize("make", TABLES.values(), ids=TABLES)
@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ("site=north", TABLE.site == "north"),
        ("site != north, south", TABLE.site.str.startswith("far")),
        ("site=far, far east", TABLE.site.str.startswith("far")),
        ("site=*th", TABLE.site.str.endswith("th")),
        ("depth<3", TABLE.depth < 3),
        ("depth=2..4,9", TABLE.depth.isin([2, 3, 4, 9])),
        ("a>=0.1", TABLE.a >= 0.1),
        ("date=2002", TABLE.date.dt.year == 2002),
        ("date<=2001-06", TABLE.date < "2001-07-01"),
        ("date=2001-03..2002-02", TABLE.date.between("2001-03-01", "2002-02-28")),
        ("date.month=11..2", TABLE.date.dt.month.isin([11, 12, 1, 2])),
        (["date.season=JJA", "depth>1"], TABLE.date.dt.month.isin([6, 7, 8]) & (TABLE.depth > 1)),
    ],
)
def test_conditions_on_a_tables_rows(make, where, kept):
    assert_exact(streampca.fit(make(), where=where, columns="a,b,c,d"), VALUES[kept])


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("sit=north", r"no label 'sit'.*Did you mean.*site.*depth.*row_total"),
        ("site=North", r"selects none of the rows.*'north'"),
        (["site=north", "site=south"], "None of the rows .* meets all of"),
        ("depth=deep", "depth holds numbers"),
        ("depth=5..2", "runs backwards"),
        ("site<m", "has no order"),
        ("date>2001-02-30", "has no 2001-02-30"),
        ("depth", "where cannot be"),
        ("depth<__import__('os').mkdir('made')", "depth holds numbers"),
        ("column=z*", "selects none of the columns"),
    ],
)
def test_a_condition_is_refused(where, message):
    with pytest.raises(InputError, match=message):
        streampca.fit(TABLES["parquet"](), where=where, columns="a,b,c,d")
    assert not Path("made").exists()


def test_a_listed_value_that_no_row_has_gets_a_warning():
    with pytest.warns(StreamPCAWarning, match="no row has 'suoth'"):
        streampca.fit(TABLE, where="site=north,suoth", columns="a,b,c,d")


def test_the_scores_hold_just_the_kept_rows_with_their_labels():
    TABLE.to_csv("t.csv", index=False)
    line = "reduce t.csv -k 2 --columns a,b,c,d --where depth<3 --where column!=d"
    summary = succeed(f"{line} --carry site,file,date.year -o s.parquet")
    assert (summary["rows"], summary["rows_excluded"], summary["columns_excluded"]) == (36, 84, 1)
    scores, kept = pd.read_parquet("s.parquet"), TABLE[TABLE.depth < 3]
    assert_same_up_to_signs(scores[["PC1", "PC2"]], scores_of(kept[list("abc")], 2), 1e-12)
    assert scores["site"].tolist() == kept["site"].tolist()
    assert scores["date.year"].tolist() == kept["date"].dt.year.tolist()
    assert set(scores["file"]) == {"t"}

    model = streampca.load("s.model.h5")  # which repeats only the condition on columns
    everything = model.transform(TABLE[list("abcd")])
    assert_close(everything[TABLE.depth < 3], scores[["PC1", "PC2"]], atol=1e-12)
    assert_close(model.transform(TABLE[list("abcd")], where="a>0"), everything[TABLE.a > 0])


def test_a_bad_value_is_placed_among_the_inputs_own_rows():
    table = TABLE.copy()
    table.loc[[5, 62], "b"] = np.nan
    with pytest.raises(InputError, match="row 62, column"):
        streampca.fit(table, where="depth<3", columns="a,b,c,d")


def test_values_from_python_are_for_the_rows_before_the_cut():
    weights, kept = np.arange(120) % 3 + 1, TABLE.depth < 3
    model = streampca.fit(TABLE, where="depth<3", columns="a,b,c,d", weights=weights)
    expected = streampca.fit(VALUES[kept].repeat(weights[kept], axis=0))
    assert_close(model.explained_variance, expected.explained_variance, rtol=1e-12)


def field(calendar="360_day"):
    axes = {
        "time": xr.date_range("2000", periods=90, freq="10D", calendar=calendar, use_cftime=True),
        "lat": np.float32([60.1, 40.1, 20.1, 0.1]),
        "lon": np.arange(0, 360, 60),
    }
    return xr.DataArray(sample(90, 24).reshape(90, 4, 6), axes, name="z")


@pytest.mark.parametrize(
    ("where", "cut"),
    [
        ("lat=20.1..40.1", {"lat": [1, 2]}),
        ("lon=-70..70", {"lon": [0, 1, 5]}),
        ("lon=300..60", {"lon": [0, 1, 5]}),
        ("time<=2000-02-30", {"time": slice(6)}),
        ("time.season=DJF", {"time": (field().time.dt.season == "DJF").values}),
    ],
)
def test_conditions_on_coordinates(where, cut):
    field().to_netcdf("z.nc")
    expected = field().isel(cut).values
    for data in ("z.nc", field()):
        model = streampca.fit(data, where=where, n_components=3)
        assert_exact(model, expected.reshape(len(expected), -1))


def test_columns_that_are_named_by_numbers():
    spectra = pd.DataFrame(sample(30, 5), columns=["900", "1000", "1100.5", "1200", "10000"])
    assert streampca.fit(spectra, where="column=950..1200").column_names == (
        "1000",
        "1100.5",
        "1200",
    )


@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_matrix, scipy.sparse.csc_matrix])
def test_computed_labels_go_by_all_the_stored_columns(kind):
    counts = np.random.default_rng(0).poisson(2, (300, 12)).astype("f4")
    cells = makers.annotated(counts, kind)
    cells.var_names = [f"MT-{n}" if n < 2 else f"g{n}" for n in range(12)]
    cells.write_h5ad("cells.h5ad")
    where = ["row_total>=20", "row_nonzero>9", "row_share(MT-*)<0.2", "column!=MT-*"]
    totals = counts.sum(axis=1, dtype="f8")
    kept = (
        (totals >= 20) & ((counts > 0).sum(axis=1) > 9) & (counts[:, :2].sum(axis=1) / totals < 0.2)
    )
    model = streampca.reduce(
        "cells.h5ad",
        "s.parquet",
        n_components=3,
        where=where,
        normalize_total=10,
        carry="row_total",
    )
    genes = counts[kept, 2:].astype("f8")
    assert_exact(model, 10 * genes / genes.sum(axis=1, keepdims=True))
    scores = pd.read_parquet("s.parquet")
    assert scores["row_total"].tolist() == totals[kept].tolist()
    assert scores["obs_names"].tolist() == cells.obs_names[kept].tolist()
    assert_close(model.transform("cells.h5ad")[kept], scores[["PC1", "PC2", "PC3"]], atol=1e-6)


@pytest.mark.parametrize("name", ["h5", "zarr", "sparse"])
@pytest.mark.usefixtures("small_tiles")
def test_any_choice_of_rows_gives_the_same_bits_for_any_workers(name):
    data = makers.DATA[:900, :9]
    path = {
        "h5": lambda: write_hdf5("d.h5", data, chunks=(70, 4), compression="gzip"),
        "zarr": lambda: write_zarr("d.zarr", data, chunks=(450, 9)),
        "sparse": lambda: makers.h5ad(data),
    }[name]()
    totals = data.sum(axis=1, dtype="f8")

    @given(st.sampled_from(np.sort(totals)[20:].tolist()))
    def check(limit):
        one, two = (
            streampca.fit(path, where=f"row_total<={limit}", n_components=2, workers=n)
            for n in (1, 2)
        )
        assert_exact(one, data[totals <= limit])
        assert bits(one) == bits(two)

    settings(max_examples=8)(check)()


def bytes_read(call):
    def so_far():
        return int(Path("/proc/self/io").read_text().split()[1])

    call()  # so that what it imports is not counted
    before = so_far()
    call()
    return so_far() - before


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="only Linux counts the bytes read")
@pytest.mark.parametrize(
    ("suffix", "chunk_rows", "most"),
    [("nc", 200, 0.15), ("zarr", 200, 0.15), ("nc", 50, 0.2)],  # small chunks have a large index
)
@pytest.mark.parametrize("where", ["time<400", "time=0..199,600..799", "lat<4", "lon=20..23"])
def test_a_tenth_along_chunk_lines_reads_about_a_tenth(suffix, chunk_rows, most, where):
    values = np.random.default_rng(0).random((4000, 40, 40))
    data = xr.DataArray(values, {"time": range(4000), "lat": range(40), "lon": range(40)}, name="z")
    if suffix == "nc":
        data.to_netcdf("z.nc", encoding={"z": {"chunksizes": (chunk_rows, 4, 4)}})
    else:
        data.to_zarr("z.zarr", encoding={"z": {"chunks": (chunk_rows, 4, 4)}}, consolidated=False)
    read = bytes_read(lambda: streampca.fit(f"z.{suffix}", where=where, n_components=1))
    assert 0.09 < read / values.nbytes < most


def test_an_input_that_a_condition_on_its_name_rules_out_is_not_opened():
    write_hdf5("a.h5", VALUES)
    Path("b.h5").write_bytes(b"\0 damaged")
    assert succeed("fit a.h5 b.h5 --where file!=b -o model.h5")["inputs_excluded"] == 1


@pytest.mark.parametrize("route", ["wide", "iterative"])
def test_the_other_routes(route, by):
    data = sample(60, 90)
    write_hdf5("d.h5", data, chunks=(60, 10))
    write_hdf5("d.h5", np.arange(60) % 3, "third")
    where = ["third!=0", "column>=10"]
    model = streampca.fit("d.h5", n_components=3, where=where, **by(route))
    assert model.options["route"] == route
    assert_exact(model, data[np.arange(60) % 3 > 0, 10:], 1e-11)


def test_shards_of_the_kept_rows_merge():
    path = write_hdf5("d.h5", VALUES)
    shards = [streampca.fit(path, where="row_total>0", shard=f"{n}/3") for n in range(3)]
    assert_exact(streampca.merge(shards), VALUES[VALUES.sum(axis=1) > 0])


def test_a_nightly_job():
    days = [deliver(day) for day in (1, 2)]
    deliver(3, rows_of(3) - 100)  # which has no row to keep
    configure(where=["row_total>12000", "file!=day-2"], carry=["file"])
    night()
    days[1] = deliver(4)
    night()
    rows = np.concatenate(days)
    assert_exact(current(), rows[rows.sum(axis=1) > 12000])
    assert len(read_output("out/scores/day-4.zarr")) == (days[1].sum(axis=1) > 12000).sum()


@pytest.mark.parametrize("frozen", [False, True])
def test_nightly_scores_follow_a_change_of_the_conditions(frozen):
    totals = (data := deliver(0)).sum(axis=1)
    model = streampca.fit(data, "frozen.h5", n_components=3) and "frozen.h5"
    keys = {"model": model, "n_components": None} if frozen else {}
    for limit in (12000, 12005):
        configure(where=[f"row_total>{limit}"], **keys)
        assert night()["status"] == "published"
        assert len(read_output("out/scores/day-0.zarr")) == (totals > limit).sum()
    assert night()["status"] == "unchanged"


def test_annotate_gives_nan_to_the_cells_that_were_left_out():
    cells = makers.annotated(np.abs(sample(30, 4)))
    cells.obs["depth"] = np.arange(30)
    model = streampca.reduce(cells, "s.zarr", n_components=2, where="depth>=10")
    streampca.annotate(cells, model, "s.zarr")
    assert np.isnan(cells.obsm["X_pca"][:10]).all()
    assert_close(cells.obsm["X_pca"][10:], model.transform(cells.X[10:]), atol=1e-12)


@pytest.mark.parametrize(("first", "condition"), [(0, "lon>=-90"), (-180, "lon<270")])
def test_a_bound_on_longitudes_that_count_otherwise_is_refused(first, condition):
    data = xr.DataArray(sample(20, 4), {"lon": first + 90.0 * np.arange(4)}, ("time", "lon"))
    with pytest.raises(InputError, match="only a range wraps round"):
        streampca.fit(data, where=condition)
