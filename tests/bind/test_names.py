"""Choosing columns, and finding them again by name."""

from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse

import streampca
from streampca import InputError, StreamPCAWarning
from tests import makers
from tests.helpers import assert_close, assert_exact, doubting, noting, sample, succeed, write_hdf5

DATA = sample(60, 5, offset=3)
FRAME = pd.DataFrame(DATA, columns=list("abcde"))


@pytest.mark.parametrize("kind", makers.FORMATS)
def test_ranges_select_in_every_format(kind):
    path = makers.FORMATS[kind](makers.DATA)
    first = 1 if kind == "CSV" else 0  # after its row names
    options = {"columns": f"{first + 2}:{first + 9},{first + 20}", "exclude": [first + 4]}
    model = streampca.reduce(path, "scores.npy", n_components=2, **options)
    assert_exact(model, makers.DATA[:, [2, 3, 5, 6, 7, 8, 20]])
    streampca.transform(model, path, "again.npy")
    np.testing.assert_array_equal(np.load("again.npy"), np.load("scores.npy"))


def test_names_from_a_file_and_masks_beside_the_data():
    Path("names.txt").write_bytes(b"\xef\xbb\xbfd\r\n\r\n b \r\n")
    assert streampca.fit(FRAME, columns="@names.txt").column_names == ("b", "d")
    with pytest.raises(InputError, match=r"no column 'cc' for exclude. Did you mean 'c'"):
        streampca.fit(FRAME, exclude="cc")

    write_hdf5("data.h5", DATA[:, :4].reshape(60, 2, 2))
    write_hdf5("data.h5", [[True, False], [True, True]], "keep")
    model = streampca.fit("data.h5", column_mask="keep")
    assert_exact(model, DATA[:, [0, 2, 3]])
    streampca.transform(model, "data.h5", "scores.npy")

    cells = makers.annotated(DATA)
    cells.var["variable"] = [False, True, True, False, True]
    cells.write_h5ad("cells.h5ad")
    for each in (cells, "cells.h5ad"):
        assert streampca.fit(each, column_mask="variable").column_names == ("g1", "g2", "g4")


def test_stacked_inputs_are_matched_by_name():
    FRAME[:20].to_csv("a.csv", index=False)
    FRAME[20:40][list("edcba")].to_parquet("b.parquet")
    with pytest.warns(StreamPCAWarning, match="1 extra column .* ignored: 'z'"):
        model = streampca.fit(["a.csv", "b.parquet", FRAME[40:].assign(z=1)[list("zbadec")]])
    assert_exact(model, DATA)


def test_transform_matches_by_name_and_counts_the_rest():
    model = streampca.fit(FRAME, n_components=2, output="model.h5")
    assert streampca.load("model.h5").column_names == tuple("abcde")
    np.testing.assert_array_equal(model.to_xarray().sel(column="c"), model.components[:, 2])
    assert_close(model.transform(FRAME[list("edcba")]), model.transform(DATA), atol=1e-14)

    FRAME.assign(z=1.0)[list("zedba")].to_parquet("new.parquet")
    with pytest.raises(InputError, match=r"lacks 1 column of the model: 'c'\. Give absent_columns"):
        streampca.transform(model, "new.parquet", "scores.npy")
    for how, value in (("zero", 0), ("mean", DATA[:, 2].mean())):
        summary = succeed(f"transform model.h5 new.parquet --absent-columns {how} -o {how}.npy")
        assert (summary["columns_ignored"], summary["columns_absent"]) == (1, 1)
        assert_close(np.load(f"{how}.npy"), model.transform(FRAME.assign(c=value)), atol=1e-14)


@pytest.mark.filterwarnings("ignore:.*absent, and filled")
@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_matrix])
@pytest.mark.parametrize("how", ["zero", "mean"])
def test_absent_columns_of_a_later_input(kind, how):
    cells = makers.annotated(DATA, kind)
    inputs = [cells[:40].copy(), cells[40:, [4, 0, 1, 3]].copy()]
    model = streampca.reduce(inputs, "scores.npy", n_components=3, absent_columns=how)
    filled = DATA.copy()
    filled[40:, 2] = 0 if how == "zero" else DATA[:40, 2].mean()
    assert_exact(model, filled)
    assert_close(np.load("scores.npy"), model.transform(filled), atol=1e-13)


def test_duplicate_names_are_refused_only_where_a_match_is_ambiguous():
    twice = FRAME.set_axis(list("abade"), axis=1)
    model = streampca.fit(twice)
    assert_close(model.transform(twice), model.transform(DATA), atol=1e-14)
    with pytest.raises(InputError, match="duplicate names: 'a'"):
        model.transform(twice.iloc[:, ::-1])


def test_columns_of_other_names_are_refused_in_a_stream_and_a_merge():
    parts = [FRAME[:30], FRAME[30:].rename(columns={"a": "z"})]
    with pytest.raises(InputError, match="Block 1 of the stream has other columns"):
        streampca.fit(iter([FRAME, FRAME.rename(columns={"a": "z"})]))
    with pytest.raises(InputError, match="has the column 'z' where an earlier model has 'a'"):
        streampca.merge([streampca.fit(part) for part in parts])
    merged = streampca.merge([streampca.fit(DATA[:30]), streampca.fit(iter([FRAME[30:]]))])
    assert merged.column_names == tuple("abcde")


def test_a_pandas_store_is_read_without_unpickling(monkeypatch):
    frame = FRAME.assign(kind=pd.Categorical(["x", "y"] * 30), when=pd.Timestamp("2020-01-01"))
    frame.set_axis(np.arange(60) * 10**15).to_hdf("data.h5", key="frame", format="table")
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.delattr(f"pickle.{name}")
    with noting("is left out: '(kind|when)'"):
        model = streampca.fit("data.h5")
    assert model.column_names == tuple("abcde")
    assert_exact(model, DATA)


def test_lists_in_parquet():
    def written(vectors, **others):
        pq.write_table(pa.table({"vector": vectors, **others}), "data.parquet", row_group_size=25)
        return "data.parquet"

    with pytest.raises(InputError, match=r"list in row 31 .* has 4 values"):
        streampca.fit(written([row[: 4 if n == 31 else 5] for n, row in enumerate(DATA)]))
    with pytest.raises(InputError, match=r"row 40, column 0 .* missing"):
        streampca.fit(written([None if n == 40 else row for n, row in enumerate(DATA)]))
    with pytest.raises(InputError, match="more than one thing that could be the data"):
        streampca.fit(written(list(DATA), x=DATA[:, 0], y=DATA[:, 1]))
    assert_exact(streampca.fit("data.parquet", dataset="/", exclude="vector"), DATA[:, :2])
    assert_exact(streampca.fit(written(list(DATA), id=range(60)), id_column="id"), DATA)


def test_frames_with_default_names_and_tables_of_other_libraries():
    plain = pd.DataFrame(DATA)
    assert_exact(streampca.fit([plain[:30], plain[30:].iloc[:, ::-1]]), DATA)
    unknown = type("Frame", (), {"columns": ["a", "b"], "shape": (9, 2), "__module__": "other"})
    with pytest.raises(InputError, match="a table of other, whose column names would be lost"):
        streampca.fit(unknown())


def test_a_model_of_a_layer_never_scores_x():
    cells = makers.annotated(DATA)
    cells.write_h5ad("without.h5ad")
    cells.layers["counts"] = DATA**2
    cells.write_h5ad("with.h5ad")
    model = streampca.fit("with.h5ad", dataset="layers/counts")
    assert_close(model.transform(cells), model.transform(DATA**2), atol=1e-13)
    for lacking in ("without.h5ad", makers.annotated(DATA)):
        with pytest.raises(InputError, match=r"has no /?layers/counts"):
            streampca.transform(model, lacking, "scores.npy")
    with doubting(r"different names .*: /layers/counts, /X"):
        streampca.merge([model, streampca.fit("without.h5ad")])


def test_a_backed_anndata_has_the_annotations_in_memory():
    cells = anndata.read_h5ad(makers.h5ad(DATA), backed="r")
    cells.var["keep"] = [True, True, False, False, True]
    assert streampca.fit(cells, column_mask="keep").column_names == ("g0", "g1", "g4")
    with pytest.raises(InputError, match="Give its file's path"):
        streampca.fit(cells.X)


def test_a_formats_usual_axes_are_not_carried_to_another():
    model = streampca.fit(makers.loom(makers.DATA), sample_axes=1)
    square = makers.DATA[:23]
    assert_close(model.transform(square), (square - model.mean) @ model.components.T, atol=1e-10)
