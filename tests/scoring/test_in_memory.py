"""A model's own methods: their budget, their workers, laziness and labels, against NumPy."""

import json
import subprocess
import sys

import dask
import dask.array as da
import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr

import streampca
from streampca import InputError
from tests.helpers import assert_close, sample, write_hdf5

DATA = sample(300, 12, offset=3)
FRAME = pd.DataFrame(DATA, index=pd.Index(np.arange(300) + 1000, name="key")).add_prefix("c")
TABLE = pa.Table.from_pandas(FRAME, preserve_index=False)
AXES = {"time": np.arange(300) * 2, "lat": [-10, 0, 10], "lon": [0, 5, 10, 15]}
FIELD = xr.DataArray(DATA.reshape(300, 3, 4), AXES, name="tas")


def scores_by_numpy(model, rows=DATA):
    return (rows - model.mean) @ model.components.T


def restored_by_numpy(model):
    return scores_by_numpy(model) @ model.components + model.mean


def collected(result):
    if isinstance(result, pa.RecordBatchReader):
        return result.read_pandas()
    return result.collect() if isinstance(result, pl.LazyFrame) else dask.compute(result)[0]


@pytest.mark.parametrize("method", ["transform", "diagnostics", "inverse_transform"])
def test_a_budget_that_is_too_small_is_refused(method):
    model = streampca.fit(DATA, n_components=12)
    model.transform(DATA)  # after which a small array would skip the plan
    with pytest.raises(InputError, match="Raise memory to"):
        getattr(model, method)(DATA, memory="10KB")


def test_the_result_counts_against_the_budget():
    rows = np.broadcast_to(DATA[0], (2_000_000, 12))  # 192 MB of scores
    with pytest.raises(InputError, match="Raise memory to"):
        streampca.fit(DATA).transform(rows, memory="150MB")


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_the_peak_stays_within_the_budget_that_a_refusal_names():
    rows = np.tile(sample(2000, 128), (75, 1))
    write_hdf5("data.h5", rows, chunks=(1000, 128))
    model = streampca.fit(rows[:2000], "model.h5", n_components=4)
    program = r"""
import re, numpy, streampca
def kilobytes(name):
    return int(re.search(name + r":\s*(\d+)", open("/proc/self/status").read())[1])
model = streampca.load("model.h5")
try:
    model.transform("data.h5", memory="1MB")
except streampca.InputError as error:
    budget = int(re.search(r"Raise memory to (\d+)MB", str(error))[1]) * 10**6
before = kilobytes("VmRSS")
scores = model.transform("data.h5", memory=budget)
print([1024 * (kilobytes("VmHWM") - before), budget])
numpy.save("scores.npy", scores)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    added, budget = json.loads(done.stdout)
    assert added <= budget < rows.nbytes / 2
    assert_close(np.load("scores.npy"), scores_by_numpy(model, rows), atol=1e-12)


@pytest.mark.usefixtures("small_tiles")
def test_any_workers_and_any_budget_give_the_same_bits():
    rows = sample(100_000, 12, offset=3)
    model = streampca.fit(rows[:300], n_components=5)
    scores = model.transform(rows, workers=1)
    restored = model.inverse_transform(scores, workers=1)
    assert_close(scores, scores_by_numpy(model, rows), atol=1e-12)
    assert_close(restored, scores @ model.components + model.mean, atol=1e-12)
    for options in ({}, {"workers": 3}, {"workers": 2, "memory": "200MB"}):
        assert model.transform(rows, **options).tobytes() == scores.tobytes()
        assert model.inverse_transform(scores, **options).tobytes() == restored.tobytes()


class Counter:
    """Passes parts on, and counts their rows."""

    rows = 0

    def __call__(self, part):
        self.rows += len(part)
        return part

    def __dask_tokenize__(self):
        return id(self)


def dask_array(counter, shape=(300, 12)):
    array = da.from_array(DATA.reshape(shape), chunks=(70, *shape[1:]))
    return array.map_blocks(counter, meta=array._meta)


def dask_frame(counter):
    return dd.from_pandas(FRAME, 3).map_partitions(counter, meta=FRAME.iloc[:0])


def dask_field(counter):
    return FIELD.copy(data=dask_array(counter, FIELD.shape))


def lazy_polars(counter):
    return pl.from_arrow(TABLE).lazy().map_batches(counter)


# What the model is fitted to, the lazy input, and the kinds of its plain and labelled results.
LAZY = {
    "array": (DATA, dask_array, da.Array, da.Array),
    "3-d": (FIELD.values, lambda counter: dask_array(counter, FIELD.shape), da.Array, da.Array),
    "frame": (FRAME, dask_frame, da.Array, dd.DataFrame),
    "xarray": (FIELD, dask_field, da.Array, xr.DataArray),
    "polars": (FRAME, lazy_polars, pl.LazyFrame, pl.LazyFrame),
}


@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize(("fitted", "make", "plain", "own"), LAZY.values(), ids=LAZY)
def test_nothing_is_computed_until_it_is_asked_for(fitted, make, plain, own, labelled):
    model, counter = streampca.fit(fitted, n_components=3), Counter()
    scores = model.transform(make(counter), labelled=labelled)
    restored = model.inverse_transform(scores, labelled=labelled)
    assert {type(scores), type(restored)} == {own if labelled else plain}
    assert counter.rows == 0
    assert_close(np.asarray(collected(scores)), scores_by_numpy(model), atol=1e-12)
    assert counter.rows == 300
    found = np.asarray(collected(restored)).reshape(300, 12)
    assert_close(found, restored_by_numpy(model), atol=1e-12)


@pytest.mark.parametrize("name", ["array", "3-d", "frame", "xarray"])
def test_diagnostics_on_dask_are_lazy(name):
    (fitted, make, *_), counter = LAZY[name], Counter()
    model = streampca.fit(fitted, n_components=3)
    found = model.diagnostics(make(counter))
    assert (type(found.outliers), counter.rows) == (da.Array, 0)
    t2 = (scores_by_numpy(model) ** 2 / model.explained_variance).sum(axis=1)
    spe = ((DATA - restored_by_numpy(model)) ** 2).sum(axis=1)
    assert_close(dask.compute(found.t2, found.spe), [t2, spe], atol=1e-11)


def test_two_sample_axes_of_a_dask_array_stay_lazy():
    model, counter = streampca.fit(DATA, n_components=3), Counter()
    cube = da.from_array(DATA.reshape(20, 15, 12), chunks=(7, 4, 5))
    scores = model.transform(cube.map_blocks(counter, meta=cube._meta), sample_axes=[0, 1])
    assert (scores.shape, counter.rows) == ((300, 3), 0)
    assert_close(scores.compute(), scores_by_numpy(model), atol=1e-12)


@pytest.mark.parametrize("labelled", [False, True])
def test_a_reader_is_read_a_batch_at_a_time(labelled):
    model, counter = streampca.fit(FRAME, n_components=3), Counter()
    reader = pa.RecordBatchReader.from_batches(TABLE.schema, map(counter, TABLE.to_batches(50)))
    scores = model.transform(reader, labelled=labelled)
    assert counter.rows == 50  # the first tells the result's schema
    assert_close(scores.read_pandas(), scores_by_numpy(model), atol=1e-12)


def test_a_duckdb_relation_gives_a_reader():
    model = streampca.fit(FRAME, n_components=3)
    connection = duckdb.connect()  # which DuckDB 1.4 closes once nothing refers to it
    scores = model.transform(connection.from_arrow(TABLE)).read_pandas()
    assert list(scores) == ["PC1", "PC2", "PC3"]
    assert_close(scores, scores_by_numpy(model), atol=1e-12)


def test_values_for_all_the_rows_make_a_dask_array_eager():
    model, mask = streampca.fit(DATA, n_components=3), np.arange(300) % 3 > 0
    scores = model.transform(da.from_array(DATA, chunks=70), row_mask=mask)
    assert isinstance(scores, np.ndarray)
    assert_close(scores, np.where(mask[:, None], scores_by_numpy(model), np.nan), atol=1e-12)


@pytest.mark.parametrize("make", [pd.DataFrame, lambda frame: dd.from_pandas(frame, 3)])
def test_labelled_rows_in_pandas_have_the_index_and_the_column_names(make):
    model = streampca.fit(FRAME, n_components=3)
    scores = model.transform(make(FRAME), labelled=True)
    restored = model.inverse_transform(scores, labelled=True)
    assert type(restored) is type(scores)
    expected = pd.DataFrame(restored_by_numpy(model), FRAME.index, FRAME.columns)
    pd.testing.assert_frame_equal(collected(restored), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    "make", [pl.from_arrow, lambda table: pl.from_arrow(table).lazy(), pa.Table.to_reader]
)
def test_labelled_rows_in_polars_and_arrow_have_the_ids_and_the_column_names(make):
    table = TABLE.add_column(0, "id", pa.array(FRAME.index))
    model = streampca.fit(table, n_components=3, id_column="id")
    restored = model.inverse_transform(model.transform(make(table), labelled=True), labelled=True)
    assert type(restored) is type(make(table))
    frame = collected(restored)
    assert (list(frame.columns), list(frame["id"])) == (table.column_names, list(FRAME.index))
    assert_close(frame.to_numpy()[:, 1:], restored_by_numpy(model), atol=1e-12)


@pytest.mark.parametrize("field", [FIELD, FIELD.chunk(time=70, lat=2)], ids=["numpy", "dask"])
def test_labelled_rows_in_xarray_are_on_the_grid(field):
    model = streampca.fit(FIELD, n_components=3)
    restored = model.inverse_transform(model.transform(field, labelled=True), labelled=True)
    assert bool(restored.chunks) == bool(field.chunks)
    expected = FIELD.copy(data=restored_by_numpy(model).reshape(FIELD.shape))
    xr.testing.assert_allclose(restored.compute(), expected, rtol=0, atol=1e-12)


def test_workers_are_checked_on_every_call():
    rows = np.random.default_rng(0).normal(size=(9, 3))
    model = streampca.fit(rows)
    model.transform(rows)
    with pytest.raises(streampca.InputError, match="workers cannot be -3"):
        model.transform(rows, workers=-3)


def test_a_lazy_results_error_spells_keywords():
    rows = np.random.default_rng(0).normal(size=(9, 3))
    model = streampca.fit(rows)
    rows[7, 1] = np.nan
    lazy = model.transform(da.from_array(rows, (3, 3)))
    with pytest.raises(streampca.InputError, match=r'Block 2 of the array: row 1.*missing="drop"'):
        lazy.compute()


@pytest.mark.parametrize("where", [None, "sample!=s1"])
def test_a_turned_frame_with_a_column_of_names_has_labelled_scores(where):
    rows = np.random.default_rng(0).normal(size=(5, 3))
    frame = pd.DataFrame(rows.T, columns=[f"s{at}" for at in range(5)]).assign(gene=list("abc"))
    model, kept = streampca.fit(frame, sample_axes=1), [0, 2, 3, 4] if where else range(5)
    scores = model.transform(frame, labelled=True, where=where)
    assert list(scores.index) == [f"s{at}" for at in kept]
    assert_close(
        scores.filter(like="PC"), (rows[kept] - model.mean) @ model.components.T, atol=1e-13
    )
