"""Workers share a large row group, each starting at one of its pages."""

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streampca
from streampca import InputError
from streampca.engine.passes import summing
from streampca.sizes import SIZES
from tests.helpers import assert_close, assert_exact, bits, noting, read_output, sample

DATA = sample(30_000, 6)
DATA[:, 4], DATA[:, 5] = DATA[:, 4].round(1), DATA[:, 5].astype("f4")  # so that pages differ
COLUMNS = pa.table([*DATA.T[:5], DATA[:, 5].astype("f4")], list("abcdef"))
VECTORS = pa.table({"v": pa.array(list(DATA))})
WRITERS = {
    "plain": lambda table: pq.write_table(
        table, "t.parquet", data_page_size=4000, use_dictionary=False
    ),
    "dictionary": lambda table: pq.write_table(
        table, "t.parquet", data_page_size=3000, write_batch_size=100, write_page_checksum=True
    ),
    "version 2": lambda table: pq.write_table(
        table, "t.parquet", data_page_size=3000, data_page_version="2.0", compression="zstd"
    ),
    "polars": lambda table: pl.from_arrow(table).write_parquet("t.parquet", data_page_size=8000),
}


@pytest.fixture
def tasks(monkeypatch, small_tiles):
    monkeypatch.setattr(SIZES, "least_parquet_band_values", 10_000)
    monkeypatch.setattr(SIZES, "small_parquet_bytes", 0)
    made, real = [], summing.Subtree
    monkeypatch.setattr(summing, "Subtree", lambda *its: made.append(its) or real(*its))
    return made


@pytest.mark.parametrize("table", [COLUMNS, VECTORS], ids=["columns", "vectors"])
@pytest.mark.parametrize("writer", WRITERS)
def test_bands_give_every_row_once(writer, table, tasks):
    WRITERS[writer](table)
    assert pq.read_metadata("t.parquet").num_row_groups == 1
    model = streampca.reduce("t.parquet", "s.npy", n_components=3, workers=2)
    assert len(tasks) > 2
    assert_exact(model, DATA)
    assert_close(read_output("s.npy"), model.transform(DATA), atol=1e-13)
    assert bits(model) == bits(streampca.fit("t.parquet", n_components=3, workers=1))
    shards = [streampca.fit("t.parquet", shard=(index, 7)) for index in range(7)]
    assert_exact(streampca.merge(shards), DATA)


def test_long_pages_and_null_vectors_leave_it_whole(tasks):
    duckdb.from_arrow(COLUMNS).write_parquet("t.parquet")
    assert_exact(streampca.fit("t.parquet"), DATA)
    WRITERS["plain"](pa.table({"v": pa.array([None, *DATA[1:]])}))
    with noting("1 of 30,000 rows|1 row"):
        assert_exact(streampca.fit("t.parquet", missing="drop"), DATA[1:])
    assert len(tasks) == 2


def test_errors_name_the_row_in_the_file(tasks):
    data = DATA.copy()
    data[25_000, 2] = np.inf
    WRITERS["plain"](pa.table(list(data.T), list("abcdef")))
    with pytest.raises(InputError, match="row 25000, column"):
        streampca.fit("t.parquet")
    uneven = [*DATA[:9000], DATA[0, :5], *DATA[9001:-1], np.zeros(7)]
    WRITERS["plain"](pa.table({"v": pa.array(uneven)}))
    with pytest.raises(InputError, match="the list in row 9000"):
        streampca.fit("t.parquet")
