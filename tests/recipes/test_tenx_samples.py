"""Several 10x samples, with QC and batches, match scanpy itself."""

import os
import subprocess
from pathlib import Path

import anndata
import numpy as np
import pytest

import streampca
from tests.helpers import assert_close, assert_same_up_to_signs, read_output, sample
from tests.makers import tenx_folder

LOGGED = {"normalize_total": 1e4, "log1p": True, "top_variable_by": "file", "standardize": True}
WAYS = {
    "counts": LOGGED | {"regress_out": ["row_total", "row_share(MT-*)"], "clip": 10},
    "batches": LOGGED | {"regress_out": "file"},
    "pearson": {"normalize": "pearson"},
}


@pytest.mark.slow
@pytest.mark.skipif(
    not os.environ.keys() & {"SCANPY_PYTHON", "CI"}, reason="SCANPY_PYTHON names no Python"
)
@pytest.mark.filterwarnings("ignore:.*barcodes")
@pytest.mark.parametrize("way", WAYS)
def test_against_scanpy(way):
    random, names = np.random.default_rng(0), [f"{'MT-' * (n < 6)}G{n}" for n in range(200)]
    levels = random.normal(-1.3, 1.2, 200)
    for at in range(3):
        rates = np.exp(levels + random.normal(0, 0.4, 200) + 4 * sample(900, 200)[at::3])
        counts = random.poisson(rates)
        counts[:, 10 + at] = 0
        tenx_folder(counts, f"s{at}", names=names)
    script = Path(__file__).with_name("scanpy_samples.py")
    subprocess.run(
        [os.environ["SCANPY_PYTHON"], script, way, "theirs.h5ad", "s0", "s1", "s2"], check=True
    )
    where = ["row_nonzero>=40", "row_share(MT-*)<0.05", "column!=MT-*"]
    model = streampca.reduce(
        "s?", "ours.zarr", n_components=5, where=where, top_variable=50, **WAYS[way]
    )
    theirs = anndata.read_h5ad("theirs.h5ad")
    assert 100 < model.rows == len(theirs) < 900
    assert model.column_names == tuple(theirs.var_names)
    assert_close(model.explained_variance, theirs.uns["pca"]["variance"], rtol=1e-9)
    assert_same_up_to_signs(read_output("ours.zarr"), theirs.obsm["X_pca"], 1e-7)
