"""With `--sample-axes 1`, a table's columns are its samples."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import streampca
from tests.helpers import (
    assert_close,
    assert_exact,
    assert_same_up_to_signs,
    doubting,
    sample,
    scores_of,
    succeed,
)

DATA = sample(12, 30)
GENES = pd.DataFrame(DATA.T, [f"g{n}" for n in range(30)], [f"s{n}" for n in range(12)])
WRITERS = {
    "pandas' csv": lambda: GENES.to_csv("t.csv") or "t.csv",
    "R's tsv": lambda: GENES.to_csv("t.tsv", sep="\t", index_label=False) or "t.tsv",
    "named": lambda: GENES.to_csv("t.csv.gz", index_label="gene") or "t.csv.gz",
    "parquet": lambda: GENES.to_parquet("t.parquet", row_group_size=7) or "t.parquet",
    "frame": lambda: GENES,
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_expression_counts(write):
    model = streampca.reduce(write(), "s.parquet", n_components=3, sample_axes=1)
    assert_exact(model, DATA)
    assert model.column_names == tuple(GENES.index)
    scores = pd.read_parquet("s.parquet").set_index("sample")
    assert scores.index.tolist() == GENES.columns.tolist()
    assert_same_up_to_signs(scores, scores_of(DATA, 3), 1e-12)
    assert_close(model.transform(GENES[::-1][["s4"]]), scores[4:5], atol=1e-12)
    assert_close(model.transform(GENES.T, sample_axes=0), scores, atol=1e-12)


def test_spectra_beside_their_wavelengths():
    table = GENES.assign(nm=np.linspace(400, 690, 30))[["nm", *GENES.columns]]
    table.to_csv("t.csv", index=False)
    guessed = succeed("fit t.csv --sample-axes 1 -k 2 --where nm=500..600 -o a.h5")
    assert "taken to name the features" in guessed["notes"][0]
    line = "fit t.csv --sample-axes 1 -k 2 --id-column nm --where column=500..600 -o b.h5"
    assert succeed(line)["warnings"] == []
    for path in ("a.h5", "b.h5"):
        assert_exact(streampca.load(path), DATA[:, 10:21])


def test_other_columns_are_labels_of_the_features():
    table = GENES.assign(kind=["coding", "other"] * 15, Length=np.arange(30) % 7 + 900)
    table.to_csv("t.csv", index_label="Geneid")
    with doubting("sample!=Length"):
        streampca.fit("t.csv", sample_axes=1, n_components=2)
    where = ["sample!=Length,s0", "kind=coding"]
    assert_exact(streampca.fit("t.csv", sample_axes=1, n_components=2, where=where), DATA[1:, ::2])


def test_the_wide_route(by):
    model = streampca.fit(WRITERS["named"](), sample_axes=1, n_components=3, **by("wide"))
    assert model.options["route"] == "wide"
    assert_exact(model, DATA)


def test_ids_that_are_numbers_in_no_order():
    table = GENES.set_axis(pd.Index(np.random.default_rng(0).permutation(30), name="entrez"))
    table.to_csv("t.csv")
    with doubting("'entrez' counts as a sample.*--id-column"):
        streampca.fit("t.csv", sample_axes=1, n_components=2)
    assert_exact(streampca.fit("t.csv", sample_axes=1, n_components=2, id_column="entrez"), DATA)


def test_lines_that_end_in_a_comma():
    Path("t.csv").write_text(GENES.to_csv(lineterminator=",\n"))
    assert_exact(streampca.fit("t.csv", sample_axes=1, n_components=2), DATA)
