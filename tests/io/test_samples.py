"""Public files written by other tools. They are kept outside the project, and may be absent."""

import numpy as np
import pytest

import streampca
from tests.helpers import SAMPLES, assert_close

pytestmark = pytest.mark.skipif(not SAMPLES.is_dir(), reason="the sample files are absent")

PBMC = [40.351198627, 26.196982045, 18.604110898]


@pytest.mark.parametrize(
    ("name", "options", "variances"),
    [
        ("anndata_old_pbmc68k.h5ad", {}, PBMC),
        ("anndata_old_pbmc68k.h5ad", {"dataset": "raw.X"}, [62.278957507, 25.614674167]),
        ("anndata_csr_csc.h5ad", {}, [1.422764652, 1.304544186, 1.254662396]),
        ("anndata_v3_sharded_pbmc68k.zarr.zip", {}, PBMC),
        ("tenx_v3.h5", {}, [38.584030927, 8.327350824, 3.195893329]),
        ("matlab_v73.mat", {"dataset": "var1"}, [0.371872428, 0.330849837, 0.296090337]),
        (
            "pandas_table.h5",
            {"dataset": "building1/elec/meter1"},
            [84452.280588237, 82387.368609383, 82096.457534113],
        ),
        ("bigendian_int32.h5", {}, [3.643861466, 0.2561385338, 0]),
        ("filter_blosc.h5", {}, [7510272, 0, 0]),
        ("nc4_xeofs_fill.nc", {}, [954.96581323, 24.713624928, 8.977028419]),
        ("nc3_packed_era.nc", {"dataset": "u"}, [281.352981633, 13.983737427, 6.792530079]),
        ("zarrs_v3_sharded.zarr", {}, [3072, 0, 0]),
        ("zarr_v2_forder.zarr", {}, [9166.666666667, 0, 0]),
        ("mtcars.parquet", {}, [18641.27316, 1455.275823, 9.431142743]),
    ],
)
@pytest.mark.filterwarnings("ignore:The data has rank")  # where the last that are asked for are 0
def test_published_variances(name, options, variances):
    model = streampca.reduce(SAMPLES / name, "scores.nc", n_components=len(variances), **options)
    # They are published to nine decimals, or to ten digits.
    assert_close(model.explained_variance, variances, atol=1e-9 * max(variances[0], 1))


def test_a_packed_unsigned_swath():
    options = {"dataset": "soil_moisture", "missing": "drop", "n_components": 3}
    model = streampca.fit(SAMPLES / "nc4_packed_unsigned.nc", **options)
    assert (model.rows, model.rows_dropped) == (146, 3018)
    assert_close(model.explained_variance, [22366.02, 7589.575, 5708.336], rtol=3e-7)


def test_three_layers_that_store_the_same_counts():
    csr, csc, dense = (
        streampca.fit(SAMPLES / "anndata_csr_csc.h5ad", dataset=f"layers/{name}", n_components=5)
        for name in ("counts", "csc_counts", "dense_counts")
    )
    for model in (csr, csc):
        assert_close(model.components, dense.components, atol=1e-11)
        assert model.column_names == dense.column_names


def test_usarrests_as_prcomp_prints_it():
    plain = streampca.fit(SAMPLES / "usarrests.csv")
    assert_close(plain.explained_variance[:3], [7011.114851, 201.992366, 42.112651], atol=1e-6)
    scaled = streampca.fit(SAMPLES / "usarrests.csv", standardize=True)
    assert scaled.column_names == ("Murder", "Assault", "UrbanPop", "Rape")
    deviations = [1.5748783, 0.9948694, 0.5971291, 0.4164494]
    assert_close(np.sqrt(scaled.explained_variance), deviations, atol=5e-8)
    assert_close(scaled.components[0], [0.5358995, 0.5831836, 0.2781909, 0.5434321], atol=5e-8)
