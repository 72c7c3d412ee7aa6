"""Cell Ranger's Matrix Market folders give what their matrices would."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import streampca
from streampca import InputError
from streampca.sizes import SIZES
from tests.helpers import assert_close, assert_exact, doubting, noting, succeed
from tests.makers import tenx, tenx_folder

COUNTS = np.random.default_rng(0).poisson(0.7, (200, 9))


def rewrite(name, change):
    path = Path("sample", name)
    path.write_bytes(change(path.read_text()).encode())


@pytest.mark.parametrize("suffix", [".gz", ""])
def test_a_folder(suffix, monkeypatch):
    monkeypatch.setattr(SIZES, "market_entries_at_once", 100)
    succeed(f"reduce {tenx_folder(COUNTS, suffix=suffix)} -k 3 -o s.parquet")
    model, scores = streampca.load("s.model.h5"), pd.read_parquet("s.parquet")
    assert_exact(model, COUNTS)
    assert model.column_names[:2] == ("g0", "g1")
    assert scores["barcodes"].tolist()[:2] == ["c0-1", "c1-1"]
    assert_close(model.transform(tenx(COUNTS)), scores[["PC1", "PC2", "PC3"]], atol=1e-12)
    assert succeed("inspect sample")["arrays"][0]["shape"] == [9, 200]


def test_files_with_a_prefix_as_archives_have_them():
    tenx_folder(COUNTS[:90], ".", prefix="GSM1_")
    tenx_folder(COUNTS[90:], ".", prefix="GSM2_")
    with noting("barcodes"):
        assert_exact(streampca.fit("GSM*.mtx.gz"), COUNTS)


def test_an_old_folder_as_an_editor_might_leave_it():
    tenx_folder(COUNTS, suffix="")
    rewrite("features.tsv", lambda text: text.replace("\tGene Expression", ""))
    rewrite("matrix.mtx", lambda t: "\n".join([*t.splitlines()[:3], *t.splitlines()[:2:-1]]))
    for name in ("features.tsv", "matrix.mtx", "barcodes.tsv"):
        rewrite(name, lambda text: "\ufeff" + text.replace("\n", " \r\n") + "\r\n")
    Path("sample/features.tsv").rename("sample/genes.tsv")
    assert_exact(streampca.fit("sample"), COUNTS)


def test_a_rows_total_counts_only_the_chosen_type_of_feature():
    tenx_folder(COUNTS + 1, kinds=["Gene Expression"] * 7 + ["Antibody Capture"] * 2)
    with doubting("features of several types"):
        streampca.fit("sample")
    options = {"where": "feature_type=Gene Expression", "normalize_total": 1, "n_components": 3}
    genes = (COUNTS + 1)[:, :7] / (COUNTS + 1)[:, :7].sum(axis=1, keepdims=True)
    assert_exact(model := streampca.fit("sample", **options), genes)
    assert_close(model.transform("sample"), (genes - model.mean) @ model.components.T, atol=1e-14)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("matrix.mtx", lambda text: text[: text.rindex("\n", 0, -1)], "entries that its header"),
        ("matrix.mtx", lambda text: text + "10 1 1\n", "a feature outside 1 to 9"),
        ("matrix.mtx", lambda text: text + "1 1\n", "truncated or corrupt"),
        ("matrix.mtx", lambda text: text.replace("general", "symmetric"), "only a general"),
        ("barcodes.tsv", lambda text: "barcode\n" + text, "more lines than the 200"),
        ("features.tsv", lambda text: text.partition("\n")[2], "fewer lines than the 9"),
    ],
)
def test_damage_is_refused(name, change, message):
    tenx_folder(COUNTS, suffix="")
    rewrite(name, change)
    with pytest.raises(InputError, match=message):
        streampca.fit("sample")


def test_a_matrix_by_itself_is_refused():
    Path("counts.mtx.gz").write_bytes(
        gzip.compress(b"%%MatrixMarket matrix coordinate real general")
    )
    with pytest.raises(InputError, match=r"no features\.tsv to go with it"):
        streampca.fit("counts.mtx.gz")
