"""Shards of embeddings, and tables whose own columns give weights, masks and groups."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import streampca
from tests.helpers import assert_close, assert_exact, centred, invoke, sample, succeed


@pytest.mark.parametrize("suffix", ["parquet", "npy"])
def test_shards_of_embeddings_each_give_a_reduced_shard(suffix):
    vectors = sample(300, 32, dtype="f2")
    vectors[7] = 0
    for shard, rows in enumerate(np.split(np.arange(300), 12)):
        np.save(f"part-{shard}.npy", vectors[rows])
        table = pd.DataFrame({"id": rows + 2**60, "embedding": list(vectors[rows])})
        table.to_parquet(f"part-{shard}.parquet")
    Path("out").mkdir()
    ids = "--id-column id" * (suffix == "parquet")
    flags = f"{ids} --normalize-l2 --dtype float16"
    summary = succeed(f"reduce part-*.{suffix} -k 4 {flags} -o out/{{stem}}.{suffix}")
    assert (len(summary["outputs"]), summary["warnings"]) == (12, [])

    model = streampca.load("out/scores.model.h5")
    unit = vectors / np.maximum(np.linalg.norm(vectors.astype("f8"), axis=1, keepdims=True), 1e-9)
    assert_exact(model, unit)
    if suffix == "parquet":
        last = pd.read_parquet("out/part-11.parquet")
        assert last["id"].tolist() == list(range(2**60 + 275, 2**60 + 300))
    scores = np.stack(last["scores"]) if suffix == "parquet" else np.load("out/part-11.npy")
    assert scores.dtype == "f2"
    assert_close(scores, (centred(unit) @ model.components.T)[275:], atol=5e-4)
    line = f"transform out/scores.model.h5 part-*.{suffix} --dtype float16 -o out/{{stem}}.{suffix}"
    assert succeed(line)["outputs_skipped"] == 12


@pytest.fixture
def table():
    return pd.DataFrame(sample(60, 3), columns=["a", "b", "c"]).assign(
        times=np.arange(60) % 4,
        keep=np.arange(60) < 50,
        date=pd.date_range("2001-01-01", periods=60, freq="2D"),
    )


@pytest.mark.parametrize(
    ("name", "flags"),
    [("t.csv", ""), ("t.parquet", ""), ("t.h5", ""), ("german.csv", "--decimal ,")],
)
def test_a_table_names_its_own_weights_mask_and_dates(table, name, flags):
    table.to_csv("t.csv", index=False)
    table.astype({"times": float}).to_csv("german.csv", index=False, sep=";", decimal=",")
    table.to_parquet("t.parquet")
    table.to_hdf("t.h5", key="frame", format="table", data_columns=True)
    flags += " --weights times --row-mask keep --center-by date.month"
    assert succeed(f"reduce {name} {flags} -k 3 -o s.csv")["warnings"] == []

    repeated = table.loc[table.index.repeat(table["times"] * table["keep"])]
    values = repeated[["a", "b", "c"]]
    values = values - values.groupby(repeated["date"].dt.month).transform("mean")
    model = streampca.load("s.model.h5")
    assert_exact(replace(model, rows=len(values)), values.to_numpy())
    scores = pd.read_csv("s.csv")
    assert set(scores) - {"index"} == {"date", "PC1", "PC2", "PC3"}
    assert_close(model.transform(table), scores.iloc[:, -3:], atol=1e-12)
    assert scores["PC1"].notna().tolist() == table["keep"].tolist()


def test_a_bad_weight_names_its_file_and_row(table):
    table.assign(times=table["times"].mask(table.index == 41, -1)).to_csv("t.csv", index=False)
    result = invoke("fit t.csv --weights times -o m.h5")
    assert result.exit_code == 2
    assert "t.csv: in row 41 (counting from 0), times is -1" in result.stderr
    assert "Did you mean 'times'?" in invoke("fit t.csv --weights time -o m.h5").stderr
