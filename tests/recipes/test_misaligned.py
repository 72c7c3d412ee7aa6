"""Labels that disagree with their places are matched or refused, never taken as they come."""

import anndata
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import streampca
from tests import makers
from tests.helpers import assert_close, doubting, invoke, sample, succeed

FIELD = xr.DataArray(
    sample(90, 6).reshape(90, 3, 2),
    {"time": pd.date_range("2001", periods=90), "lat": [0, 20, 70], "lon": [0, 5]},
)
FRAME = pd.DataFrame(sample(48, 3), columns=list("abc"))


@pytest.mark.parametrize("suffix", ["parquet", "csv", "zarr"])
def test_annotate_matches_cells_by_name_in_every_format(suffix):
    makers.annotated(sample(30, 5)).write_h5ad("cells.h5ad")
    model = streampca.reduce("cells.h5ad", f"scores.{suffix}", n_components=2)
    cells = anndata.read_h5ad("cells.h5ad")[::-2].copy()
    streampca.annotate(cells, model, f"scores.{suffix}")
    assert_close(cells.obsm["X_pca"], model.transform(cells), atol=1e-12)


def test_weights_along_one_dimension_are_spread_over_the_grid():
    weights = np.sqrt(np.cos(np.radians(FIELD.lat)))
    model = streampca.fit(FIELD, column_weights=weights)
    assert_close(model.column_weights, np.repeat(weights.values, 2), rtol=1e-12)


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        (FIELD, {"column_weights": FIELD.lat[::-1] + 1}, "lat runs the other way"),
        (FIELD, {"center_by": FIELD.time.dt.month[::-1]}, "another order"),
        (FRAME, {"weights": FRAME.a.abs().sort_values()}, "another order"),
        (FRAME, {"column_weights": pd.Series([1, 2, 3], list("cab"))}, "another order"),
        (FRAME, {"center_by": [[1], [1, 2]]}, "ragged"),
        (FIELD.sel(lat=20), {"column_weights": "coslat"}, "no latitudes"),
        (FRAME.assign(t="2020-01-25 03:00 PM"), {"center_by": "t.hour"}, "is no date"),
        (
            FRAME.assign(t=pd.date_range("2020", periods=48, tz="Asia/Tokyo")),
            {"center_by": "t.month"},
            "zone Asia/Tokyo",
        ),
    ],
)
def test_refusals(data, options, cause):
    with pytest.raises(streampca.InputError, match=cause):
        streampca.fit(data, **options)


def test_days_are_not_taken_for_months():
    model = streampca.fit(FIELD, center_by="time.month")
    with pytest.raises(streampca.InputError, match=r"those of time\.month"):
        model.transform(FIELD[:3], center_by="time.day")


def test_an_empty_shard_and_a_rerun_with_another_type():
    FRAME.assign(id=FRAME.index.astype(str)).to_parquet("in-0.parquet")
    FRAME.assign(id=None)[:0].to_parquet("in-1.parquet")
    succeed("reduce in-*.parquet -k 2 -o out-{stem}.parquet --id-column id --dtype float16")
    assert pd.read_parquet("out-in-1.parquet").shape == (0, 3)
    result = invoke("transform out-scores.model.h5 in-*.parquet -o out-{stem}.parquet")
    assert (result.exit_code, "already exists" in result.stderr) == (2, True)


def test_groups_that_look_alike_are_warned_of():
    with doubting("'North ' and 'north'"):
        streampca.fit(FRAME, center_by=["North ", "north", "south"] * 16)
