"""Partition keys and the names of files are labels, however they are stored or spelt."""

import os
import re
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pytest

import streampca
from streampca import InputError
from tests.helpers import (
    assert_close,
    assert_exact,
    assert_same_up_to_signs,
    invoke,
    noting,
    sample,
    scores_of,
    succeed,
    write_npy,
)

DATA = sample(200, 3, offset=3)
YEARS = np.repeat([2001, 2024], 100)
FRAME = pd.DataFrame(DATA, columns=list("abc")).assign(year=YEARS)


def as_of_revision_1():
    """Have models read their inputs as those of 0.1 do."""
    return mock.patch("streampca.bind.spec.predates_doubts", return_value=True)


def write_years(suffix):
    for year, part in FRAME.groupby("year"):
        Path(f"year={year}").mkdir()
        write = part.to_csv if suffix == "csv" else part.to_parquet
        write(f"year={year}/p{year}.{suffix}", index=False)
    return [f"year={year}/p{year}.{suffix}" for year in (2001, 2024)]


def test_a_column_that_repeats_its_folders_key_is_a_label():
    files = write_years("parquet")
    for given in (files, "year=*/*.parquet"):
        with noting("'year' is a partition key"):
            model = streampca.reduce(given, "s.parquet", n_components=3, overwrite=True)
        assert_exact(model, DATA)
        assert list(pd.read_parquet("s.parquet")["year"]) == list(YEARS)
    assert streampca.fit(files, where="year>2000").column_names == tuple("abc")
    assert_same_up_to_signs(model.transform(files), scores_of(DATA, 3), 1e-12)


def test_such_a_column_is_data_where_it_is_asked_for():
    files = write_years("parquet")
    assert_exact(streampca.fit(files, columns=["a", "year"]), FRAME[["a", "year"]])
    model = streampca.fit(FRAME, columns=list(FRAME))
    assert_close(model.transform(files), model.transform(FRAME), atol=1e-12)


def test_where_only_the_values_would_tell_it_is_a_doubt_whose_remedy_works():
    line = f"fit {' '.join(write_years('csv'))} -o m.h5"
    refused = invoke(line)
    assert refused.exit_code == 2
    assert "--allow partition-key" in refused.stderr
    succeed(f"{line} {re.search(r'If it is none, give (--exclude [a-z]+)', refused.stderr)[1]}")
    assert_exact(streampca.load("m.h5"), DATA)


@pytest.mark.parametrize(
    "partitioning", [["year"], ds.partitioning(pa.schema({"year": pa.int64()}), flavor="filename")]
)
def test_the_keys_of_any_pyarrow_dataset_are_labels(partitioning):
    ds.write_dataset(pa.table(FRAME), "lake", format="parquet", partitioning=partitioning)
    dataset = ds.dataset("lake", partitioning=partitioning)
    for given in (dataset, dataset.filter(ds.field("a") > -99), ds.dataset([dataset])):
        assert_exact(model := streampca.fit(given), DATA)
    assert model.transform(dataset, labelled=True).read_all()["year"].to_pylist() == list(YEARS)
    older = streampca.fit(FRAME, columns=list(FRAME))
    scores = older.transform(dataset).read_all()
    assert_close(scores.to_pandas(), older.transform(FRAME), atol=1e-12)


def test_a_dataset_without_keys_keeps_all_its_columns():
    FRAME[list("abc")].to_parquet("all.parquet")
    dataset = ds.dataset("all.parquet")
    for given in (dataset, dataset.filter(ds.field("a") > -99)):
        assert_exact(streampca.fit(given), DATA)


def write_keys(*folders):
    for folder, part in zip(folders, np.split(DATA, 2), strict=True):
        Path("lake", folder).mkdir(parents=True)
        write_npy(f"lake/{folder}/part-0.npy", part)


@pytest.mark.parametrize(
    "values", [("1.0", "2.5"), ("1", "2.5"), ("1.00", "2.50"), ("1.0", "1.0E-4")]
)
def test_keys_that_are_fractions_are_compared_as_numbers(values):
    write_keys(*(f"dose={each}" for each in values))
    for where in ("dose=1", "dose=1.0", f"dose!={float(values[1])}"):
        assert_exact(streampca.fit("lake", where=where), DATA[:100])
    assert_exact(streampca.fit("lake", where=f"dose=1,{values[1]}"), DATA)
    streampca.reduce("lake", "s.parquet", n_components=1)
    assert set(pd.read_parquet("s.parquet")["dose"]) == set(values)


def test_a_model_of_revision_1_compares_them_as_text():
    write_keys("dose=1.0", "dose=2.5")
    model = streampca.fit("lake")
    assert len(model.transform("lake", where="dose!=1")) == 100
    with as_of_revision_1(), pytest.warns(streampca.StreamPCAWarning, match="no input has"):
        assert len(model.transform("lake", where="dose!=1")) == 200


def test_versions_are_not_fractions():
    write_keys("v=1.9", "v=1.10")
    with pytest.raises(InputError, match="selects none"):
        streampca.fit("lake", where="v=1.1")


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems refuse such names.")
@pytest.mark.parametrize("output", ["s.csv", "s.parquet", "s.h5", "s.zarr"])
def test_names_that_are_not_utf_8_are_labels(output):
    for name, part in zip((b"caf\xe9", b"caf\xe8"), np.split(DATA, 2), strict=True):
        Path(os.fsdecode(b"lake/site=" + name)).mkdir(parents=True)
        write_npy(os.fsdecode(b"lake/site=%s/%s.npy" % (name, name)), part)
    options = {"n_components": 2, "carry": "file", "center_by": "file"}
    streampca.reduce("lake", output, report="r.html", **options)
    streampca.transform("s.model.h5", "lake", "again.csv", carry="file")
    found = pd.read_csv("again.csv")
    assert list(found["file"]) == list(found["site"]) == [r"caf\xe8"] * 100 + [r"caf\xe9"] * 100
    parts = [part - part.mean(axis=0) for part in np.split(DATA, 2)[::-1]]
    assert_same_up_to_signs(found[["PC1", "PC2"]], scores_of(np.vstack(parts), 2), 1e-12)
