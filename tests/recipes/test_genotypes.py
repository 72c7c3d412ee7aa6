"""From PLINK's files and VCF Zarr to components, against NumPy and plink2."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import streampca
from streampca import InputError
from tests.genotypes import calls, write_bed, write_vcf_zarr
from tests.helpers import (
    assert_close,
    assert_same_up_to_signs,
    at_the_least_budget,
    scores_of,
    succeed,
)
from tests.released.cases import FIXTURES

JOB = {"n_components": 2, "normalize": "binomial", "missing": "mean"}
FLAGS = "-k 2 --normalize binomial --missing mean"
FILTERS = "--where column_maf>=0.05 --where column_missing<=0.03"


def passing(counts):
    share = counts.mean() / 2
    return counts.loc[:, (np.minimum(share, 1 - share) >= 0.05) & (counts.isna().mean() <= 0.03)]


def scaled(counts, panel=None):
    share = (counts if panel is None else panel).mean() / 2
    return ((counts - 2 * share) / np.sqrt(2 * share * (1 - share))).fillna(0)


@pytest.mark.parametrize("route", ["covariance", "wide", "iterative"])
@pytest.mark.parametrize("write", [write_bed, write_vcf_zarr])
@pytest.mark.parametrize(("samples", "gaps"), [(90, 0.02), (61, 0)])
def test_filtered_calls_give_the_svd_of_their_binomial_scaling(by, route, write, samples, gaps):
    counts, where = calls(samples, gaps=gaps), FILTERS.split()[1::2]
    job = JOB | by(route) | {"where": where, "dtype": "float64"}
    model = streampca.reduce(write("panel", counts), "pcs.csv", **job)
    kept, scores = passing(counts), pd.read_csv("pcs.csv", index_col="sample_id")
    assert (model.summary["route"], model.column_names) == (route, tuple(kept))
    assert 100 < kept.shape[1] < 390
    assert list(scores.index) == list(counts.index)
    assert_same_up_to_signs(scores[["PC1", "PC2"]], scores_of(scaled(kept), 2), 1e-9)


@pytest.mark.skipif(not (shutil.which("plink2") or "CI" in os.environ), reason="needs plink2")
def test_against_plink2():
    write_bed("panel", calls(120, 900))
    line = "plink2 --bfile panel --maf 0.05 --geno 0.03 --pca 2 meanimpute --memory 700 --out its"
    subprocess.run(line.split(), check=True, capture_output=True)
    summary = succeed(f"reduce panel.bed {FLAGS} {FILTERS} -o pcs.csv")
    variances, scores = np.array(summary["explained_variance"]), pd.read_csv("pcs.csv")
    assert_close(variances * 119 / summary["columns"], np.loadtxt("its.eigenval"), rtol=1e-5)
    theirs = pd.read_csv("its.eigenvec", sep="\t")[["PC1", "PC2"]]
    assert_same_up_to_signs(scores[["PC1", "PC2"]] / np.sqrt(119 * variances), theirs, 2e-6)


def test_a_model_of_format_5_keeps_its_id_and_its_alleles():
    model, counts = streampca.load(FIXTURES / "model-format-5.h5"), calls(12, 20, gaps=0)
    kept = counts[list(model.column_names)]
    turned = write_bed("turned", 2 - counts, dict.fromkeys(counts, "G A"))
    assert model.id == "84831c3739c6f2d4"
    assert_same_up_to_signs(model.transform(turned), scores_of(scaled(kept), 2), 1e-10)


def test_a_variant_with_one_allele_adds_nothing():
    counts = calls(30, 20, gaps=0)
    counts["rs3"], counts["rs4"] = 0.0, 2.0
    model = streampca.fit(write_bed("panel", counts), **JOB)
    assert_same_up_to_signs(model.transform("panel.bed"), scores_of(scaled(counts), 2), 1e-10)


def test_variants_are_matched_by_id_and_allele():
    counts = passing(calls(120))
    panel, study = counts[:90], counts[90:]
    model = streampca.fit(write_bed("panel", panel), "model.h5", **JOB)
    expected, turned = scaled(study, panel) @ model.components.T, list(counts)[::3]
    other = study.assign(**(2 - study[turned])).iloc[:, ::-1]
    for path in (
        write_bed("study", other, dict.fromkeys(turned, "G A")),
        write_vcf_zarr("study", study.iloc[:, ::-1]),
    ):
        assert_close(streampca.load("model.h5").transform(path), expected, atol=1e-10)
    stacked = streampca.fit(["panel.bed", "study.bed"], **JOB)
    assert_close(stacked.data_mean, counts.mean(), atol=1e-12)

    write_bed("strand", study, {turned[0]: "T C"})
    with pytest.raises(InputError, match=rf"other alleles .* '{turned[0]}' \(T/C for A/G\)"):
        model.transform("strand.bed")
    without = scaled(study.assign(**{turned[0]: np.nan}), panel) @ model.components.T
    assert_close(model.transform("strand.bed", absent_columns="mean"), without, atol=1e-10)


@pytest.mark.parametrize("step", [1, 2])
def test_the_shrinkage_of_new_samples_is_estimated(step):
    counts = calls(660, 3000, gaps=0)
    noise = np.random.default_rng(0).permuted(calls(660, 9000, gaps=0, seed=1).to_numpy(), axis=0)
    counts = pd.concat(
        [counts.iloc[:, :800], pd.DataFrame(noise, counts.index).add_prefix("rs900")], axis=1
    )
    succeed(f"reduce {write_bed('panel', counts[:60])} {FLAGS} {FILTERS} -o panel.csv")
    study = write_bed("study", counts.iloc[60:, ::step])
    line = f"transform panel.model.h5 {study} --absent-columns mean -o study.csv"
    (note,) = (each for each in succeed(line)["notes"] if "shrunk" in each)
    sizes = [
        np.linalg.norm(pd.read_csv(name).groupby("family_id")[["PC1", "PC2"]].mean())
        for name in ("study.csv", "panel.csv")
    ]
    stated = float(note.split("about ")[1].split("%")[0]) / 100
    assert stated < 0.6
    assert_close(stated, sizes[0] / sizes[1], atol=0.1 / step)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: Path("panel.fam").unlink(), r"needs its \.fam"),
        (lambda: Path("panel.bim").write_text("1 rs1 0 1 A G\n"), "the 1 variants and 90 samples"),
        (lambda: Path("panel.bim").write_text("1 rs1 0 1 A\n"), "5 fields in line 1"),
        (lambda: os.truncate("panel.bed", 500), "497 bytes of calls"),
    ],
)
def test_files_that_do_not_belong_together_are_refused(damage, message):
    write_bed("panel", calls())
    damage()
    with pytest.raises(InputError, match=message):
        streampca.fit("panel.bed", **JOB)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"missing": "error"}, "missing"),
        ({"standardize": True}, "would scale it again"),
        ({"center": False}, "keeps the mean"),
        ({"log1p": True}, "log1p"),
    ],
)
def test_what_binomial_scaling_cannot_go_with(options, message):
    with pytest.raises(InputError, match=message):
        streampca.fit(write_bed("panel", calls()), **JOB | options)


def test_values_that_are_no_allele_counts_are_refused():
    with pytest.raises(InputError, match="allele counts"):
        streampca.fit(calls(gaps=0) + 1.5, **JOB)


@pytest.mark.slow
def test_a_bed_stays_within_its_budget():
    write_bed("panel", calls(1200, 20_000))
    at_the_least_budget(f"reduce panel.bed {FLAGS} {FILTERS} -o pcs.csv")
