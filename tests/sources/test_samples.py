"""Public files written by other tools. They are kept outside the project, and may be absent."""

import pytest

import streampca
from tests.helpers import ROOT

SAMPLES = ROOT.parent / "shared" / "samples"

pytestmark = [
    pytest.mark.skipif(not SAMPLES.is_dir(), reason="the sample files are absent"),
    pytest.mark.filterwarnings("ignore:The data has rank"),
]

PBMC = [40.351198627, 26.196982045, 18.604110898]


@pytest.mark.parametrize(
    ("name", "dataset", "variances"),
    [
        ("anndata_old_pbmc68k.h5ad", "X", PBMC),
        ("anndata_v3_sharded_pbmc68k.zarr.zip", "X", PBMC),
        ("bigendian_int32.h5", None, [3.643861466, 0.2561385338, 0]),
        ("filter_blosc.h5", None, [7510272, 0, 0]),
        ("zarrs_v3_sharded.zarr", None, [3072, 0, 0]),
        ("zarr_v2_forder.zarr", None, [9166.666666667, 0, 0]),
    ],
)
def test_published_variances(name, dataset, variances):
    model = streampca.fit(SAMPLES / name, dataset=dataset, n_components=3)
    assert model.explained_variance == pytest.approx(variances, abs=1e-9 * variances[0])
