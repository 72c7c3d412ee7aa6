"""Other libraries' datasets. Lance and Hugging Face are large, so are tested only if installed."""

import dask.dataframe
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import streampca
from streampca import InputError
from tests.helpers import assert_exact, assert_same_up_to_signs, sample, scores_of

DATA = sample(300, 12, offset=3)
TABLE = pa.table({"name": [f"n{at}" for at in range(300)], "embedding": DATA.tolist()})


def check(given, rows):
    assert_exact(model := streampca.fit(given, id_column="name"), DATA[rows])
    scores = model.transform(given, labelled=True).read_all().to_pandas()
    assert list(scores["name"]) == [f"n{at}" for at in rows]
    assert_same_up_to_signs(scores[["PC1", "PC2"]], scores_of(DATA[rows], 2), 1e-12)
    assert streampca.reduce([given], "s.npy", n_components=2, overwrite=True).rows == len(rows)


def test_a_lance_dataset_without_its_deleted_rows():
    lance = pytest.importorskip("lance")
    dataset = lance.write_dataset(TABLE, "rows.lance", max_rows_per_file=100)
    dataset.delete("name in ('n0', 'n1')")
    check(dataset, np.arange(2, 300))
    with pytest.raises(InputError, match="is a Lance table"):
        streampca.fit("rows.lance")


@pytest.fixture
def datasets(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    return pytest.importorskip("datasets")


def test_a_hugging_face_dataset_has_the_rows_that_it_shows(datasets):
    dataset, rows = datasets.Dataset(TABLE), np.arange(299, 0, -2)
    check(dataset, np.arange(300))
    check(dataset.select(rows).with_format("numpy"), rows)
    check(dataset.to_iterable_dataset(3).skip(10), np.arange(10, 300))
    doubled = dataset.to_iterable_dataset().map(
        lambda row: {"twice": 2 * np.array(row["embedding"])}
    )
    assert_exact(streampca.fit(doubled, dataset="twice"), 2 * DATA)
    with pytest.raises(InputError, match="has a transform"):
        streampca.fit(dataset.with_transform(lambda batch: batch))


def test_its_classes_are_labels(datasets):
    columns = {f"x{at}": each for at, each in enumerate(DATA.T)} | {"kind": [0, 1, 2] * 100}
    dataset = datasets.Dataset.from_dict(columns).cast_column("kind", datasets.ClassLabel(3))
    assert_exact(streampca.fit(dataset), DATA)
    assert_exact(streampca.fit(dataset.with_format(columns=["x0", "x1"])), DATA[:, :2])


def test_the_folders_that_it_writes(datasets):
    whole = datasets.Dataset(TABLE)
    datasets.DatasetDict(test=whole.skip(200), train=whole.take(200)).save_to_disk("saved")
    datasets.load_from_disk("saved/train").map(lambda row: row).shuffle()
    assert_exact(streampca.fit("saved/train"), DATA[:200])
    whole.take(200).to_parquet("a.parquet")
    whole.skip(200).to_parquet("b.parquet")
    datasets.Dataset.from_parquet({"train": "a.parquet", "test": "b.parquet"}, cache_dir="cache")
    for folder in ("saved", "cache"):
        with pytest.raises(InputError, match="several splits") as refusal:
            streampca.fit(folder)
        assert_exact(streampca.fit(str(refusal.value).split("'")[1]), DATA[:200])


def test_numbers_held_as_text_are_doubted_in_a_dask_frame_too():
    frame = pd.DataFrame(DATA[:, :3], columns=list("abc")).astype({"c": str})
    lazy = dask.dataframe.from_pandas(frame, npartitions=3)
    with pytest.raises(InputError, match="numbers-as-text"):
        streampca.fit(lazy)
    assert_exact(streampca.fit(lazy, columns=":,c"), DATA[:, :3])
