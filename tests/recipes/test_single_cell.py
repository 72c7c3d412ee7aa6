"""From raw counts to components, against scanpy's rules."""

import os
import subprocess
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr

import streampca
from streampca import InputError
from tests import makers
from tests.helpers import (
    SAMPLES,
    assert_close,
    centred,
    doubting,
    invoke,
    read_output,
    sample,
    succeed,
)

JOB = "--log1p --standardize --clip 10 -k 10 -o scores.zarr"


def counts(cells=600, genes=400):
    random = np.random.default_rng(1)
    rates = np.exp(2 * sample(cells, genes) + random.normal(-3, 2, genes))
    return random.poisson(rates * random.uniform(0.5, 2, (cells, 1))).astype("f4")


def in_pandas(data, total, genes):
    """The genes chosen, and their values as they enter the PCA."""
    frame = pd.DataFrame(data, dtype="f8")
    totals = frame.sum(axis=1)
    frame = frame.div(totals, axis=0) * (totals.median() if total == "median" else total)
    dispersion = np.log(frame.var() / frame.mean())
    alike = dispersion.groupby(pd.cut(np.log1p(frame.mean()), 20), observed=True)
    score = (dispersion - alike.transform("mean")) / alike.transform("std")
    score[(alike.transform("count") == 1) & dispersion.notna()] = 1
    logs = np.log1p(frame.loc[:, score >= score.nlargest(genes).min()])
    return logs.columns, centred(((logs - logs.mean()) / logs.std()).clip(-10, 10))


def assert_same_scores(ours, theirs, tolerance):
    signs = np.sign((ours * theirs).sum(axis=0))
    assert_close(ours * signs, theirs, atol=tolerance * np.abs(theirs).max())


@pytest.mark.parametrize(
    ("make", "total"),
    [(makers.tenx, 1e4), (makers.h5ad, "median"), (makers.loom, "median")],
)
def test_counts_to_components_in_one_command(make, total):
    data = counts()
    path = make(data)
    summary = succeed(f"reduce {path} --normalize-total {total} --top-variable 100 {JOB}")
    genes, values = in_pandas(data, total, 100)
    np.testing.assert_array_equal(streampca.load("scores.model.h5").column_index, genes)
    left, singular, _ = np.linalg.svd(values, full_matrices=False)
    assert_close(summary["explained_variance"], singular[:10] ** 2 / 599, rtol=1e-12)
    assert_same_scores(read_output("scores.zarr"), (left * singular)[:, :10], 1e-6)
    assert "100 columns chosen by dispersion" in summary["steps"]

    assert succeed(f"transform scores.model.h5 {path} -o again.zarr")["warnings"] == []
    np.testing.assert_array_equal(read_output("again.zarr"), read_output("scores.zarr"))


def on_the_sample(total, genes):
    absent = pytest.mark.skipif(not SAMPLES.is_dir(), reason="the sample files are absent")
    return pytest.param("tenx_v3.h5", total, genes, marks=absent)


needs_scanpy = pytest.mark.skipif(
    not os.environ.keys() & {"SCANPY_PYTHON", "CI"}, reason="SCANPY_PYTHON names no Python"
)


def run_scanpy(script, *arguments):
    python = os.environ.get("SCANPY_PYTHON")
    assert python, "In CI, SCANPY_PYTHON must name a Python that has scanpy."
    subprocess.run([python, Path(__file__).with_name(script), *map(str, arguments)], check=True)


@pytest.mark.slow
@needs_scanpy
@pytest.mark.parametrize(
    ("name", "total", "genes"),
    [
        ("generated", 1e4, 100),
        on_the_sample(1e4, 100),
        on_the_sample("median", 50),
        on_the_sample(1e4, 150),
        on_the_sample(1e4, 2000),
    ],
)
def test_against_scanpy_itself(name, total, genes):
    path = makers.h5ad(counts()) if name == "generated" else SAMPLES / name
    run_scanpy("scanpy_pipeline.py", path, total, genes, "theirs.h5ad")
    succeed(f"reduce {path} --normalize-total {total} --top-variable {genes} {JOB}")
    theirs = anndata.read_h5ad("theirs.h5ad")
    ours = anndata.AnnData(obs=theirs.obs[[]], var=theirs.var[[]])
    streampca.annotate(ours, "scores.model.h5", "scores.zarr")
    np.testing.assert_array_equal(ours.var["highly_variable"], theirs.var["highly_variable"])
    assert ours.uns["pca"].keys() == theirs.uns["pca"].keys()
    for key in ("variance", "variance_ratio"):
        assert_close(ours.uns["pca"][key], theirs.uns["pca"][key], rtol=1e-5)
    assert_same_scores(ours.obsm["X_pca"], theirs.obsm["X_pca"], 1e-4)
    assert_same_scores(ours.varm["PCs"], theirs.varm["PCs"], 1e-4)


@pytest.mark.slow
@needs_scanpy
@pytest.mark.parametrize("batch", ["", "batch"])
def test_filtered_genes_seurat_v3_and_neighbours_against_scanpy(batch):
    cells = makers.annotated(counts())
    cells.obs["batch"] = pd.Categorical(np.resize(["a", "b", "b"], 600))
    cells.write_h5ad("cells.h5ad")
    ranking = (
        f"--top-variable 60 --top-variable-flavor seurat_v3 {batch and '--top-variable-by batch'}"
    )
    steps = f"--where column_nonzero>=10 {ranking} --normalize-total 1e4 --log1p"
    succeed(f"reduce cells.h5ad {steps} -k 5 --dtype float64 -o ours.h5ad")
    run_scanpy("scanpy_seurat_v3.py", "cells.h5ad", "ours.h5ad", "theirs.h5ad", *batch.split())
    ours, theirs = anndata.read_h5ad("ours.h5ad"), anndata.read_h5ad("theirs.h5ad")
    assert 60 < theirs.n_vars < 400
    assert list(ours.var.query("highly_variable").index) == list(
        theirs.var.query("highly_variable").index
    )
    assert_same_scores(ours.obsm["X_pca"], theirs.obsm["X_pca"], 1e-8)
    assert_close(theirs.obsp["ours"].toarray(), theirs.obsp["distances"].toarray(), atol=1e-5)


@pytest.fixture
def cells():
    cells = makers.annotated(counts(200, 60))
    cells.obs["passed"] = np.arange(200) % 5 > 0
    cells.obs["batch"] = pd.Categorical(np.where(np.arange(200) < 90, "a", "b"))
    cells.write_h5ad("cells.h5ad")
    return cells


def test_a_mask_and_batches_from_obs(cells):
    line = "reduce cells.h5ad --row-mask passed --center-by obs/batch --log1p -k 60 -o s.zarr"
    summary = succeed(line)
    assert (summary["rows"], summary["rows_masked"], summary["rows_dropped"]) == (160, 40, 0)
    logs = np.log1p(cells.to_df().astype("f8"))[cells.obs["passed"]]
    values = logs - logs.groupby(cells.obs["batch"], observed=True).transform("mean")
    assert_close(summary["total_variance"], values.var().sum(), rtol=1e-12)
    scores = xr.open_zarr("s.zarr")["scores"]
    assert set(scores.coords) == {"obs_names", "batch", "pc", "component"}
    np.testing.assert_array_equal(scores.notnull().all("component"), cells.obs["passed"])

    again = succeed("transform s.model.h5 cells.h5ad -o again.npy")
    assert (again["rows_masked"], again["rows_dropped"]) == (40, 0)
    assert_close(streampca.load("s.model.h5").transform(cells), scores, atol=1e-5)
    succeed("inverse s.model.h5 s.zarr -o restored.npy")
    restored = np.load("restored.npy")[cells.obs["passed"]]
    assert_close(restored, np.expm1(logs), rtol=1e-4, atol=1e-4)

    del cells.obs["passed"]
    cells.write_h5ad("new.h5ad")
    new = succeed("transform s.model.h5 new.h5ad -o new.npy")
    assert "no row is masked" in new["warnings"][0]
    assert np.isfinite(np.load("new.npy")).all()


def test_logging_twice_is_warned_of(cells):
    cells.layers["counts"], cells.uns["log1p"] = cells.X, {"base": None}
    cells.write_h5ad("cells.h5ad")
    assert "logged already" in invoke("fit cells.h5ad --log1p -k 2 -o a.h5").stderr
    assert succeed("fit cells.h5ad -d layers/counts --log1p -k 2 -o b.h5")["warnings"] == []
    with doubting("logged already"):
        streampca.fit(cells, log1p=True, n_components=2)


def test_the_plan_shows_the_passes(cells):
    plan = succeed(f"reduce cells.h5ad --normalize-total median --top-variable 20 {JOB} --dry-run")
    purposes = [each["purpose"] for each in plan["passes"]]
    assert ["median" in purposes[0], "--top-variable, --clip" in purposes[1]] == [True, True]
    assert len(purposes) == 4


def test_annotate_fills_scanpys_keys(cells):
    succeed(f"reduce cells.h5ad --normalize-total 100 --top-variable 20 {JOB}")
    model, scores = streampca.load("scores.model.h5"), read_output("scores.zarr")
    shuffled = cells[::-2, ::-1].copy()
    for each in (cells, shuffled):
        streampca.annotate(each, model, "scores.zarr")
    np.testing.assert_array_equal(cells.obsm["X_pca"], scores)
    np.testing.assert_array_equal(shuffled.obsm["X_pca"], scores[::-2])
    np.testing.assert_array_equal(shuffled.varm["PCs"], cells.varm["PCs"][::-1])
    chosen = cells.var["highly_variable"].to_numpy()
    np.testing.assert_array_equal(cells.varm["PCs"][chosen], model.components.T)
    assert not cells.varm["PCs"][~chosen].any()
    cells.write_h5ad("annotated.h5ad")
    stored = anndata.read_h5ad("annotated.h5ad").uns["pca"]
    assert stored["params"] == {
        "zero_center": True,
        "use_highly_variable": True,
        "mask_var": "highly_variable",
    }
    np.testing.assert_array_equal(stored["variance_ratio"], model.explained_variance_ratio)


def test_scores_as_h5ad_are_what_annotate_gives(cells):
    job = "cells.h5ad --row-mask passed --log1p --top-variable 20 --carry batch -k 4 --diagnostics"
    for name in ("a.h5ad", "b.zarr"):
        succeed(f"reduce {job} -o {name}")
    streampca.annotate(cells, "b.model.h5", "b.zarr")
    ours = anndata.read_h5ad("a.h5ad")
    assert (ours.X, list(ours.obs_names)) == (None, list(cells.obs_names))
    assert list(ours.obs["batch"]) == list(cells.obs["batch"])
    np.testing.assert_equal(ours.obsm["X_pca"], cells.obsm["X_pca"])
    np.testing.assert_equal(ours.obs["t2"].to_numpy(), read_output("b.zarr", "t2"))
    np.testing.assert_equal(ours.varm["PCs"], cells[:, ours.var_names].varm["PCs"])
    np.testing.assert_equal(ours.uns["pca"], cells.uns["pca"])
    assert ours.var["highly_variable"].sum() == cells.var["highly_variable"].sum() == 20
    for name in ("a.h5ad", "b.zarr"):
        succeed(f"inverse b.model.h5 {name} -o {name}.npy")
    np.testing.assert_equal(np.load("a.h5ad.npy"), np.load("b.zarr.npy"))


def test_samples_that_share_barcodes_are_told_apart():
    data = counts(80, 30).astype(int)
    for number in range(2):
        makers.tenx_folder(data[40 * number : 40 * number + 40], f"donor-{number}")
    for name in ("a.h5ad", "b.parquet"):
        succeed(f"reduce donor-* --log1p -k 2 -o {name} --carry file")
    ours = anndata.read_h5ad("a.h5ad")
    assert ours.obs_names.is_unique
    obs = pd.DataFrame({"file": ["donor-1", "donor-0"]}, ["c3-1", "c5-1"])
    streampca.annotate(
        some := anndata.AnnData(obs=obs, var=ours.var[[]]), "b.model.h5", "b.parquet"
    )
    np.testing.assert_equal(some.obsm["X_pca"], ours.obsm["X_pca"][[43, 5]])


def test_annotate_refuses_what_does_not_belong_together(cells):
    model = streampca.reduce("cells.h5ad", "s.h5", n_components=2)
    other, renamed = streampca.fit(cells, n_components=2, log1p=True), cells.copy()
    renamed.obs_names = "x" + renamed.obs_names
    for data, arguments, message in [
        (cells, (other, "s.h5"), "not of this one"),
        (cells, (model, np.zeros((5, 2))), "are 5 x 2, for 200 cells"),
        (cells[:, :10].copy(), (model, "s.h5"), "50 of the genes of the model"),
        (renamed, (model, "s.h5"), "200 of the cells"),
        (scipy.sparse.eye(2), (model, "s.h5"), "fills an AnnData"),
    ]:
        with pytest.raises(InputError, match=message):
            streampca.annotate(data, *arguments)
    assert [*cells.obsm, *cells.varm, *cells.uns] == []
