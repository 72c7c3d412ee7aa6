"""Every library's frame is read by column name, as the same table in a file would be."""

import dask
import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.feather as feather
import pyarrow.parquet as pq
import pytest

import streampca
from streampca import InputError
from streampca.sizes import SIZES
from tests.helpers import assert_close, assert_exact, doubting, noting, sample

DATA = sample(700, 9, offset=5)
NAMES = [f"x{n}" for n in range(9)]
LABELS = {
    "id": [f"r{n}" for n in range(700)],
    "group": pa.array(["u", "v"] * 350).dictionary_encode(),
}
COLUMNS = pa.table(LABELS | dict(zip(NAMES, DATA.T, strict=True)))
VECTORS = pa.table(LABELS | {"vector": pa.array(list(DATA))})


class OnlyTheInterface:
    def __init__(self, table):
        self.__table = table

    def __arrow_c_stream__(self, requested_schema=None):
        return self.__table.__arrow_c_stream__(requested_schema)


def on_disk(table, write, name):
    write(table, name)
    return name


def stored_stream(table, name):
    with pa.ipc.new_stream(name, table.schema) as writer:
        writer.write_table(table, 64)


def of_dask(table):
    with dask.config.set({"dataframe.convert-string": False}):
        return dd.from_pandas(table.to_pandas(), npartitions=4)


def of_connection(table):
    connection = duckdb.connect()
    connection.register("rows", table)
    return connection.execute("select * from rows")


FRAMES = {
    "pandas": lambda table: table.to_pandas(),
    "pandas on arrow": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "dask": of_dask,
    "polars": pl.from_arrow,
    "lazy polars": lambda table: pl.from_arrow(table).lazy(),
    "table": lambda table: pa.Table.from_batches(table.to_batches(99)),
    "batch": lambda table: table.to_batches()[0],
    "reader": lambda table: table.to_reader(99),
    "dataset": lambda table: ds.dataset(on_disk(table, pq.write_table, "t.parquet")),
    "scanner": lambda table: ds.dataset(table).scanner(),
    "relation": duckdb.from_arrow,
    "connection": of_connection,
    "interface": OnlyTheInterface,
    "feather": lambda table: on_disk(table, feather.write_feather, "t.feather"),
    "polars ipc": lambda table: on_disk(pl.from_arrow(table), pl.DataFrame.write_ipc, "t.arrow"),
    "stored stream": lambda table: on_disk(table, stored_stream, "t.arrow"),
}
FILES = ("feather", "polars ipc", "stored stream")


@pytest.fixture(autouse=True)
def _short_batches(monkeypatch):
    monkeypatch.setattr(SIZES, "arrow_batch_values", 900)


@pytest.mark.parametrize("table", [COLUMNS, VECTORS], ids=["columns", "vectors"])
@pytest.mark.parametrize("kind", FRAMES)
def test_a_frame_fits_and_reduces(kind, table):
    with noting("left out"):
        model = streampca.fit(FRAMES[kind](table))
    assert_exact(model, DATA)
    assert model.column_names == (tuple(NAMES) if table is COLUMNS else None)
    options = {"n_components": 2, "id_column": "id", "carry": "group", "where": "group=v"}
    model = streampca.reduce(FRAMES[kind](table), "s.parquet", **options)
    assert_exact(model, DATA[1::2])
    found = pq.read_table("s.parquet")
    assert found["id"].to_pylist() == LABELS["id"][1::2]
    assert set(found["group"].to_pylist()) == {"v"}


@pytest.mark.parametrize("kind", FRAMES)
def test_columns_are_matched_by_name(kind):
    model = streampca.fit(pd.DataFrame(DATA, columns=NAMES), n_components=2)
    shuffled = COLUMNS.select(NAMES[::-1])
    scores = collected(model.transform(FRAMES[kind](shuffled)))
    assert_close(scores, model.transform(DATA), atol=1e-13)
    assert_exact(streampca.fit(FRAMES[kind](shuffled), columns=["x1", "x0"]), DATA[:, :2][:, ::-1])
    with pytest.raises(InputError, match="x0"):
        model.transform(FRAMES[kind](COLUMNS.select(NAMES[1:])))


def collected(result):
    for method in ("compute", "collect", "read_all", "to_pandas"):
        if hasattr(type(result), method):
            result = getattr(result, method)()
    return result


@pytest.mark.parametrize("table", [COLUMNS, VECTORS], ids=["columns", "vectors"])
@pytest.mark.parametrize("kind", [kind for kind in FRAMES if kind not in FILES])
def test_labelled_results_are_of_the_frames_own_kind(kind, table):
    model = streampca.fit(table.drop_columns("group"), n_components=2, id_column="id")
    frame = FRAMES[kind](table)
    scores = model.transform(frame, labelled=True, carry="group", where="group=u")
    is_own = kind in ("pandas", "pandas on arrow", "dask", "polars", "lazy polars", "table")
    others = pa.Table if kind == "batch" else pa.RecordBatchReader
    assert isinstance(scores, type(frame) if is_own else others)
    scores = collected(scores)
    assert sorted(scores.columns) == ["PC1", "PC2", "group", "id"]
    assert list(scores["id"]) == LABELS["id"][::2]
    assert_close(scores[["PC1", "PC2"]], model.transform(DATA[::2]), atol=1e-13)

    found = collected(model.diagnostics(FRAMES[kind](table.drop_columns("group")), labelled=True))
    expected = model.diagnostics(DATA)
    assert list(found["id"]) == LABELS["id"]
    for name in ("t2", "spe", "t2_limit", "outliers"):
        assert_close(found[name].astype(float), getattr(expected, name), atol=1e-12)


def test_a_pandas_index_stays_as_it_is():
    times = pd.date_range("2026-01-01", periods=350, tz="Europe/Paris")
    index = pd.MultiIndex.from_product([times, ["a", "b"]], names=["time", "site"])
    frame = pd.DataFrame(DATA, index, NAMES)
    scores = streampca.fit(frame, n_components=1).transform(frame, labelled=True)
    assert list(scores.columns) == ["PC1"]
    assert scores.index.equals(index)


def spark_vectors(data):
    """As Spark ML stores them, with every other one sparse."""
    rows = [
        {"type": 1, "size": None, "indices": None, "values": row}
        if n % 2
        else {"type": 0, "size": len(row), "indices": row.nonzero()[0], "values": row[row != 0]}
        for n, row in enumerate(data)
    ]
    fields = {
        "type": "i1",
        "size": "i4",
        "indices": pa.list_(pa.int32()),
        "values": pa.list_(pa.float64()),
    }
    return pa.table({"features": pa.array(rows, pa.struct(fields))})


@pytest.mark.parametrize("kind", ["pandas", "dask", "polars", "reader", "file"])
def test_sparks_vectors(kind):
    data = np.where(DATA > 5.2, DATA, 0)
    make = FRAMES.get(kind) or (lambda table: on_disk(table, pq.write_table, "t.parquet"))
    assert_exact(streampca.fit(make(spark_vectors(data))), data)
    longer = pa.concat_tables([spark_vectors(data[:4]), spark_vectors(np.ones((1, 10)))])
    with pytest.raises(InputError, match="has 10 values, and the first has 9"):
        streampca.fit(make(pa.concat_tables([longer, spark_vectors(data)])))


def test_a_lone_column_of_vectors_is_a_matrix():
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(DATA.reshape(-1, 3, 3))
    for column in (VECTORS["vector"], VECTORS.to_pandas()["vector"], pa.table({"t": tensors})):
        assert_exact(streampca.fit(column), DATA)


def test_vectors_beside_numbers_are_refused_whichever_library_holds_them():
    frame = pd.DataFrame(DATA, columns=NAMES).assign(pair=list(DATA[:, :2]))
    for each in (frame, pl.from_pandas(frame)):
        with pytest.raises(InputError, match="more than one thing"):
            streampca.fit(each)
    with noting("pair"):
        assert_exact(streampca.fit(frame, dataset="/"), DATA)
    with noting("x0"):
        assert_exact(streampca.fit(frame, dataset="pair"), DATA[:, :2])


def test_a_stream_is_fitted_as_it_comes_and_only_once(monkeypatch):
    monkeypatch.setattr("streampca.storage.disk.Scratch.new_folder", None)
    reader = COLUMNS.select(NAMES).to_reader(50)
    assert_exact(streampca.fit(reader), DATA)
    with pytest.raises(InputError, match=r"0 rows|no rows"):
        streampca.fit(reader)


def test_two_relations_of_one_connection_and_a_stream_of_frames():
    table = COLUMNS.select(NAMES)
    assert_exact(streampca.fit([duckdb.from_arrow(table[:9]), duckdb.from_arrow(table[9:])]), DATA)
    blocks = pl.from_arrow(table[:9]), table[9:].select(NAMES[::-1])
    assert_exact(streampca.fit(iter(blocks)), DATA)


def test_a_polars_that_would_hide_a_failure_is_refused(monkeypatch):
    monkeypatch.setattr(pl, "__version__", "1.36.1")
    with pytest.raises(InputError, match=r"Upgrade polars to 1\.37"):
        streampca.fit(pl.LazyFrame(DATA))
    assert_exact(streampca.fit(pl.DataFrame(DATA)), DATA)


def test_a_failing_frame_is_named():
    broken = pl.LazyFrame({"a": ["1", "x"], "b": [1, 2]}).cast(pl.Float64)
    with pytest.raises(InputError, match=r"The frame could not give its rows: .*conversion"):
        streampca.fit(broken)


@pytest.mark.parametrize("kind", ["lazy polars", "dask"])
def test_a_counter_is_noticed_without_counting(kind):
    table = COLUMNS.select(NAMES).append_column("number", pa.array(range(700)))
    with doubting("only counts up"):
        streampca.fit(FRAMES[kind](table))


def test_a_dask_frames_files_may_order_their_columns_differently():
    frame = pd.DataFrame(DATA, columns=NAMES)
    frame[:300].to_csv("0.csv", index=False)
    frame[300:].iloc[:, ::-1].to_csv("1.csv", index=False)
    lazy = dd.read_csv("*.csv", float_precision="round_trip")
    assert_exact(streampca.fit(lazy), DATA)
    assert_exact(streampca.reduce(lazy, "s.npy", n_components=2), DATA)


def test_no_batch_takes_the_row_numbers_of_another():
    frame = pd.DataFrame(DATA, pd.RangeIndex(100, 800, name="row"), NAMES)
    frame[:350].to_parquet("0.parquet")
    frame[350:].to_parquet("1.parquet")
    scores = streampca.fit(frame, n_components=1).transform(
        ds.dataset(["0.parquet", "1.parquet"]), labelled=True
    )
    assert scores.schema.names == ["PC1"]


@pytest.mark.parametrize("labelled", [False, True])
def test_a_spent_reader_is_refused(labelled):
    reader = COLUMNS.select(NAMES).to_reader()
    with pytest.raises(InputError, match="can be read only once"):
        streampca.fit(reader).transform(reader, labelled=labelled)


def test_times_that_spark_and_arrow_backed_pandas_hold():
    ends = np.where(np.arange(len(DATA)) % 2, "9999-12-31", "2020-01-01").astype("M8[us]")
    table = COLUMNS.select(NAMES).append_column("valid_to", pa.array(ends))
    pq.write_table(table, "t.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    frame = table.to_pandas(types_mapper=pd.ArrowDtype).set_index("valid_to")
    for data in ("t.parquet", frame):
        assert_exact(streampca.fit(data, where="valid_to>=2026"), DATA[1::2])


def test_tensors_with_permuted_axes_are_refused():
    turned = DATA.reshape(-1, 3, 3).transpose(0, 2, 1)
    with pytest.raises(InputError, match="another order"):
        streampca.fit(pa.table({"v": pa.FixedShapeTensorArray.from_numpy_ndarray(turned)}))


def test_a_negative_number_is_no_formula():
    ids = ["-5", "-5+A1", "-0.25"]
    streampca.reduce(
        pd.DataFrame(DATA[:3]).assign(key=ids), "s.csv", n_components=1, id_column="key"
    )
    assert pd.read_csv("s.csv", dtype=str)["key"].tolist() == ["-5", "'-5+A1", "-0.25"]
