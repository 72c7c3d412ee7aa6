"""`relate`, against pandas, xarray and prince."""

import signal
from functools import partial

import numpy as np
import pandas as pd
import prince
import pytest
import scipy.sparse
import xarray as xr
from matplotlib.figure import Figure

import streampca
from streampca import InputError
from streampca.engine.passes import summing
from tests import makers
from tests.helpers import (
    assert_close,
    assert_same_up_to_signs,
    at_the_least_budget,
    before_call,
    contents,
    invoke,
    sample,
    succeed,
    write_hdf5,
    write_npy,
)

PCS = ["PC1", "PC2"]


@pytest.fixture
def people():
    table = pd.DataFrame(sample(60, 6), columns=list("abcdxy"))
    table = table.assign(
        id=[f"p{n}" for n in range(60)], site=np.resize(["north", "south", "07"], 60)
    )
    table.to_csv("people.csv", index=False)
    succeed("reduce people.csv --columns a,b,c,d --id-column id --standardize -k 2 -o scores.csv")
    return table.join(pd.read_csv("scores.csv")[PCS])


def correlations(table, names):
    return table[[*names, *PCS]].corr().loc[names, PCS]


def test_supplementary_variables_are_those_of_prince(people):
    theirs = prince.PCA(n_components=2, engine="scipy").fit(
        people[list("abcdxy")], supplementary_columns=["x", "y"]
    )
    summary = succeed("relate scores.csv people.csv --columns x,y,site -o related.csv")
    ours, means = pd.read_csv("related.csv", index_col=0), people.groupby("site")[PCS].mean()
    assert_same_up_to_signs(ours.loc[["x", "y"]], theirs.column_correlations.loc[["x", "y"]], 1e-12)
    assert_close(ours.loc["site=" + means.index], means, atol=1e-12)
    assert (summary["paired_by"], list(summary["groups"])) == (["id"], list("site=" + means.index))


def test_rows_are_paired_by_their_labels_and_each_column_goes_by_its_own(people):
    people.loc[::7, "x"] = np.nan
    others = pd.concat(
        [people[:45].sample(frac=1, random_state=0), people[:3].assign(id=list("uvw"))]
    )
    found = streampca.relate("scores.csv", others[["id", "x", "y", "site"]])
    assert (found.rows, found.column_names) == (45, ("x", "y"))
    assert_close(found.correlation, correlations(people[:45], ["x", "y"]), atol=1e-12)
    assert_close(found.groups["site=07"], people[:45].query("site == '07'")[PCS].mean(), atol=1e-12)


@pytest.mark.parametrize("name", ["sites.csv", "sites.parquet", "sites.jsonl", "sites.arrow"])
def test_a_table_of_categories_alone_gives_their_means(people, name):
    sites = people[["id", "site"]][::-1].reset_index(drop=True)
    sites.to_csv("sites.csv", index=False)
    sites.to_parquet("sites.parquet")
    sites.to_json("sites.jsonl", orient="records", lines=True)
    sites.to_feather("sites.arrow")
    succeed(f"relate scores.csv {name} -o means.csv")
    assert_close(pd.read_csv("means.csv")[PCS], people.groupby("site")[PCS].mean(), atol=1e-12)


def test_the_columns_of_the_fit_give_its_loadings(people):
    found, model = (
        streampca.relate("scores.csv", people[list("abcd")]),
        streampca.load("scores.model.h5"),
    )
    assert_close(found.correlation, model.loadings("correlation"), atol=1e-12)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("make", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("offset", [0, 1e6])
def test_many_tiles_with_gaps_weights_and_offsets(make, offset):
    random, scores = np.random.default_rng(0), sample(1500, 2, seed=1)
    values = random.poisson(np.exp(scores @ random.normal(size=(2, 5)) / 2)).astype(float)
    values[random.random(values.shape) < 0.05], values[:700, 0], scores[9] = np.nan, np.nan, np.nan
    weights = random.integers(0, 3, 1500)
    found = streampca.relate(scores + offset, make(values + offset), weights=weights)
    table = pd.DataFrame(np.hstack([values, scores]).repeat(weights, 0), columns=[*"abcde", *PCS])
    assert_close(found.correlation, correlations(table, list("abcde")), atol=1e-9)


@pytest.mark.filterwarnings("ignore:Degrees of freedom")  # by xarray, of the empty cell
def test_a_regression_map_of_another_field():
    times, grid = pd.date_range("1990", periods=72, freq="MS"), {"lat": [0, 9, 18], "lon": [0, 9]}
    warmth = xr.DataArray(sample(72, 6).reshape(72, 3, 2), {"time": times} | grid, name="sst")
    rain = (warmth**2 + warmth.time.dt.month).rename("pr").assign_attrs(units="mm")[12:]
    rain[:, 0, 0] = np.nan
    rain.to_netcdf("pr.nc")
    streampca.reduce(warmth, "pcs.nc", n_components=2)
    scores = xr.load_dataset("pcs.nc")["scores"][12:]
    anomalies = rain.groupby("time.month") - rain.groupby("time.month").mean()
    for scaling, expected in {
        "correlation": xr.corr(scores, anomalies, "time"),
        "covariance": xr.cov(scores, anomalies, "time") / scores.std("time", ddof=1),
    }.items():
        succeed(f"relate pcs.nc pr.nc --center-by time.month --scaling {scaling} -o {scaling}.nc")
        maps = xr.load_dataset(f"{scaling}.nc")["loadings"]
        assert_close(maps, expected.transpose(*maps.dims), atol=1e-12)
    assert maps.attrs["units"] == "mm"


def test_months_are_paired_however_they_are_stamped():
    starts, values = pd.date_range("1990", periods=37, freq="MS"), sample(36, 4)
    middles, ends = starts[:-1] + (starts[1:] - starts[:-1]) / 2, starts[1:]
    scores = pd.DataFrame({"time": middles, "PC1": values[:, 0]})[6:]
    expected = np.corrcoef(values[6:].T)[:, :1]

    def field(times, **bounds):
        return xr.Dataset({"pr": (("time", "x"), values)} | bounds, {"time": times})

    field(ends, time_bnds=(("time", "two"), np.stack([starts[:-1], ends], 1))).to_netcdf("cesm.nc")
    for data in (field(starts[:-1] + pd.Timedelta(days=15))["pr"], "cesm.nc"):
        assert_close(streampca.relate(scores, data).correlation, expected, atol=1e-12)
    same_run = streampca.relate(scores.assign(time=ends[6:]), "cesm.nc")
    assert_close(same_run.correlation, expected, atol=1e-12)
    with pytest.raises(InputError, match="one row a month"):
        streampca.relate(scores, field(starts[:-1])["pr"])
    allowed = streampca.relate(scores, field(starts[:-1])["pr"], allow="pairing")
    assert_close(allowed.correlation, expected, atol=1e-12)


def test_ids_of_another_name_are_those_that_match_most(people):
    families = people["id"].where(people.index < 9, "f")
    table = pd.DataFrame({"FID": families, "IID": people["id"], "site": people["site"]})
    table.assign(dad=["p7", "0", "0"] * 20)[::-1].to_csv("pedigree.csv", index=False)
    summary = succeed("relate scores.csv pedigree.csv --columns site -o means.csv")
    assert (summary["paired_by"], summary["rows"], summary["columns"]) == (["IID"], 60, 0)


@pytest.mark.parametrize("ids", [np.arange(40_000) * 7 + 3, np.arange(40_000).astype(str) + "x"])
def test_ids_are_found_anywhere_and_go_before_an_index(ids):
    values, index = sample(len(ids), 2), pd.Index(list(range(len(ids))))
    scores = pd.DataFrame({"id": ids, "PC1": values[:, 0]}, index)
    other = pd.DataFrame({"subject": ids[::-1], "y": values[::-1, 1]}, index)
    found = streampca.relate(scores, other, id_column="subject")
    assert_close(found.correlation[0, 0], np.corrcoef(values.T)[0, 1], atol=1e-12)


@pytest.mark.parametrize(
    ("name", "step", "spelling"), [("year", "YS", "%Y"), ("date", "MS", "%Y-%m")]
)
def test_a_table_of_years_or_months_is_paired_with_times(name, step, spelling):
    starts, values = pd.date_range("1990", periods=30, freq=step), sample(30, 2)
    scores = pd.DataFrame({"time": starts + pd.Timedelta(days=14), "PC1": values[:, 0]})[:20]
    table = pd.DataFrame({name: starts.strftime(spelling), "y": values[:, 1]})[10:]
    table[::-1].to_csv("index.csv", index=False)
    found = streampca.relate(scores, "index.csv", id_column=name)
    assert_close(found.correlation[0, 0], np.corrcoef(values[10:20].T)[0, 1], atol=1e-12)


def test_a_pairing_that_may_be_by_chance_is_a_doubt(people):
    days = pd.DataFrame({"time": pd.date_range("1990", periods=400), "y": sample(400, 1)[:, 0]})
    months = days[days["time"].dt.day == 15].rename(columns={"y": "PC1"}).reset_index(drop=True)
    ids = people["id"].str.upper()
    for scores, data, message in [
        ("scores.csv", people[["x"]].assign(who=ids).set_index("who"), "share no value"),
        (people[PCS], people[["x"]].sort_values("x"), "by their places"),
        ("scores.csv", people[["x"]].assign(id=ids.where(ids.index > 5, people["id"])), "Only 6"),
        (months, days, "a row a day"),
    ]:
        with pytest.raises(InputError, match=message):
            streampca.relate(scores, data)
        assert streampca.relate(scores, data, allow="pairing").rows > 5


def test_the_scores_and_the_measurements_of_an_anndata():
    cells = makers.annotated(sample(40, 9))
    cells.obs["depth"], cells.obsm["X_pca"] = sample(40, 1, seed=1)[:, 0], sample(40, 2, seed=2)
    cells.write_h5ad("cells.h5ad")
    assert streampca.relate(cells, cells).correlation.shape == (9, 2)
    with pytest.raises(InputError, match="-d obs"):
        streampca.relate(cells, "cells.h5ad", carry="depth")
    found = streampca.relate(cells, "cells.h5ad", dataset="obs", columns="depth")
    expected = np.corrcoef(cells.obs["depth"], cells.obsm["X_pca"].T)[0, 1:]
    assert_close(found.correlation[0], expected, atol=1e-12)


def test_rows_that_cannot_be_paired_are_refused(people):
    for data, message in [
        (people[["x"]][:50], "no label in common"),
        (people[["id", "x"]].assign(id="q" + people["id"]), "No row of"),
        (people[["id", "x"]].iloc[[0, 1, 1, 2]], "several have the same id"),
    ]:
        with pytest.raises(InputError, match=message):
            streampca.relate("scores.csv", data)


def test_the_biplot_and_the_circle_show_them(people):
    found = streampca.relate("scores.csv", people[["id", "x", "site"]])
    drawn = Figure().subplots(1, 2)
    streampca.plot_biplot("scores.model.h5", "scores.csv", supplementary=found, ax=drawn[0])
    streampca.plot_correlation_circle("scores.model.h5", supplementary=found, ax=drawn[1])
    biplot, circle = ({text.get_text(): text.xy for text in axes.texts} for axes in drawn)
    assert_close(biplot["site=north"], found.groups["site=north"], atol=1e-12)
    assert_close(circle["x"], found.correlation[0], atol=1e-12)
    succeed("report scores.model.h5 --scores scores.csv --supplementary people.csv -o page.html")
    page = contents()["page.html"].decode()
    assert "site=south" in page
    assert page.count(">a</text>") == 2 + page.count(">x</text>") == 4  # a has its bars too


@pytest.mark.usefixtures("small_tiles")
def test_an_interrupted_job_resumes_to_the_same_bytes():
    line = f"relate {write_npy('s.npy', sample(3000, 2))} {write_hdf5('x.h5', sample(3000, 7))}"
    succeed(f"{line} -o whole.csv --workers 1")
    with before_call(summing.MergeTree, "add", 3, partial(signal.raise_signal, signal.SIGINT)):
        assert invoke(f"{line} -o again.csv --workers 2").exit_code == 130
    assert "Resuming" in invoke(f"{line} -o again.csv --workers 2").stderr
    assert contents()["again.csv"] == contents()["whole.csv"]


@pytest.mark.slow
def test_it_stays_within_its_budget():
    values = np.random.default_rng(0).random((400_000, 150), "f4")
    at_the_least_budget(
        f"relate {write_npy('s.npy', values[:, :20])} {write_npy('x.npy', values)} -o r.csv"
    )
