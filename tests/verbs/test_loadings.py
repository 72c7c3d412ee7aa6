"""Loadings match prince, FactoMineR and eofs, in memory and in every format."""

from pathlib import Path

import numpy as np
import pandas as pd
import prince
import pytest
import xarray as xr
from eofs.xarray import Eof

import streampca
from streampca import InputError, StreamPCAWarning
from tests.helpers import assert_close, assert_same_up_to_signs, invoke, sample, succeed
from tests.makers import annotated


def decathlon():
    return prince.datasets.load_decathlon().drop(columns=["rank", "points"])


def field():
    axes = {"time": range(60), "lat": [70.0, 40, 10, -20], "lon": [0.0, 90, 180]}
    values = 280 + sample(60, 12).reshape(60, 4, 3)
    values[:, 1, 1] = np.nan
    return xr.DataArray(values, axes, name="tas", attrs={"units": "K"})


def test_correlations_and_cos2_match_prince_and_factominer():
    table = decathlon()
    model = streampca.fit(table, n_components=4, standardize=True, ddof=0)
    theirs, correlations = (
        prince.PCA(n_components=4, engine="scipy").fit(table),
        model.loadings("correlation"),
    )
    assert_same_up_to_signs(correlations, theirs.column_correlations, 1e-12)
    assert_close(correlations**2, theirs.column_cosine_similarities_, atol=1e-12)
    # FactoMineR 2.13 prints these for the first three events, and for Sebrle.
    printed = [[-0.7747, 0.1871], [0.7419, -0.3454], [0.6225, 0.5983]]
    assert_same_up_to_signs(correlations[:3, :2], printed, 5e-5)
    squares = model.transform(table) ** 2
    with pytest.warns(StreamPCAWarning, match="limits are rough"):
        of_rows = squares / (squares.sum(axis=1) + model.diagnostics(table).spe)[:, None]
    assert_close(of_rows, theirs.row_cosine_similarities(table), atol=1e-12)
    assert_close(of_rows[0], [0.1117, 0.1061, 0.1218, 0.2459], atol=5e-5)


@pytest.mark.parametrize("suffix", ["nc", "zarr"])
def test_maps_match_eofs(suffix):
    (data := field()).to_netcdf("tas.nc")
    succeed("fit tas.nc -k 3 --column-weights coslat -o model.h5")
    solver = Eof(data, weights=np.sqrt(np.cos(np.radians(data.lat.values)))[:, None])
    expected = {
        "unit": solver.eofs(neofs=3),
        "covariance": solver.eofsAsCovariance(neofs=3),
        "correlation": solver.eofsAsCorrelation(neofs=3),
    }
    for scaling, theirs in expected.items():
        succeed(f"export model.h5 --scaling {scaling} -o {scaling}.{suffix}")
        ours = xr.load_dataset(f"{scaling}.{suffix}")["loadings"]
        assert ours.dims == ("component", "lat", "lon")
        assert ours.attrs.get("units") == ("K" if scaling == "covariance" else None)
        assert_same_up_to_signs(*(each.values.reshape(3, -1).T for each in (ours, theirs)), 1e-11)
        xr.testing.assert_equal(ours, streampca.load("model.h5").to_xarray(scaling))


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("more", [{}, {"whiten": True}, {"rotate": "varimax"}, {"ddof": 0}])
def test_they_are_the_weighted_covariances_with_the_scores(center, standardize, more):
    data, weights = sample(200, 6, offset=2) * np.arange(1, 7), np.arange(200) % 3 + 1
    options = {
        "center": center,
        "standardize": standardize,
        "column_weights": np.arange(6.0, 0, -1),
    }
    model = streampca.fit(data, n_components=3, weights=weights, **options, **more)
    both = np.hstack([data / model.scale, model.transform(data)])
    covariances = np.cov(both.T, fweights=weights, ddof=model.options["ddof"])
    spreads = np.sqrt(covariances.diagonal())
    assert_close(model.loadings("covariance"), covariances[:6, 6:] / spreads[6:], atol=1e-11)
    expected = (covariances / np.outer(spreads, spreads))[:6, 6:]
    assert_close(model.loadings("correlation"), expected, atol=1e-11)
    assert_close(np.linalg.norm(model.loadings(), axis=0), 1, atol=1e-14)


def test_what_the_model_cannot_tell_is_nan_with_a_note():
    streampca.fit(np.column_stack([sample(50, 3), np.full(50, 0.1)]), "a.h5", n_components=2)
    (warning,) = succeed("export a.h5 --scaling correlation -o a.npy")["notes"]
    assert "NaN for 1 column" in warning
    assert np.isnan(np.load("a.npy")).any(axis=1).tolist() == [False, False, False, True]
    far = streampca.fit(sample(50, 3, offset=1e7), n_components=1, center=False)
    assert np.isnan(far.loadings("correlation")).all()


def test_a_small_column_beside_huge_ones_has_its_correlations():
    data = sample(200, 5) * [1e12, 1e11, 1e7, 10, 1]
    model = streampca.fit(data, n_components=2)
    assert_close(
        model.loadings("correlation"),
        np.corrcoef(data.T, model.transform(data).T)[:5, 5:],
        atol=1e-3,
    )


def test_a_table_has_a_row_for_each_column_and_formulas_stay_text():
    names = ["=1+1", "-x", "@a", 'say "hi", then', "遺伝子"]
    model = streampca.fit(pd.DataFrame(sample(40, 5), columns=names), "m.h5", n_components=2)
    for name in ("l.csv", "l.parquet"):
        streampca.export("m.h5", name)
    as_csv, as_parquet = (
        pd.read_csv("l.csv", float_precision="round_trip"),
        pd.read_parquet("l.parquet"),
    )
    assert list(as_csv) == list(as_parquet) == ["column", "PC1", "PC2"]
    assert as_csv["column"].tolist() == ["'=1+1", "'-x", "'@a", *names[3:]]
    assert as_parquet["column"].tolist() == names
    for table in (as_csv, as_parquet):
        assert_close(table[["PC1", "PC2"]], model.components.T)


@pytest.mark.filterwarnings("ignore:The model leaves out")
def test_a_tables_labels_are_the_columns_own():
    def labels(data, **options):
        streampca.export(
            streampca.fit(data, n_components=1, **options), "l.parquet", overwrite=True
        )
        return pd.read_parquet("l.parquet").drop(columns="PC1").to_dict("list")

    assert labels(field(), where="lat=40") == {"lat": [40, 40], "lon": [0, 180]}
    assert labels(sample(9, 4).reshape(9, 2, 2)) == {"dim_0": [0, 0, 1, 1], "dim_1": [0, 1, 0, 1]}
    assert labels(sample(9, 4), columns="1,3") == {"column": [1, 3]}
    for names, expected in ((["-2", "900.50"], [-2, 900.5]), (["007", "8"], ["007", "8"])):
        assert labels(pd.DataFrame(sample(9, 2), columns=names)) == {"column": expected}
    cells = annotated(sample(9, 2))
    cells.var["gene_ids"] = ["E1", "E2"]
    assert labels(cells) == {"column": list(cells.var_names), "id": ["E1", "E2"]}


def test_refusals():
    model = streampca.fit(sample(20, 3), "model.h5")
    Path("taken.csv").write_text("mine")
    for line, cause in {
        "-o model.h5 --overwrite": "would change the input",
        "-o taken.csv": "already exists",
        "-o l.xlsx": "names no format",
        "-o l.csv --scaling cos2": "unit, covariance or correlation",
        "-o l.csv --memory 1MB": "Raise --memory",
    }.items():
        result = invoke(f"export model.h5 {line}")
        assert (result.exit_code, cause in result.stderr) == (2, True), result.stderr
    assert (Path("taken.csv").read_text(), streampca.load("model.h5").id) == ("mine", model.id)
    with pytest.raises(InputError, match="scaling cannot be 'cov'"):
        model.loadings("cov")
