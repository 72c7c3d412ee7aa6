"""Dask's collections stay where they are computed, and their upstream work is not repeated."""

import itertools
import logging
from pathlib import Path

import dask
import dask.array as da
import dask.dataframe as dd
import distributed
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import streampca
from streampca import InputError
from streampca.io.sources import dask_blocks
from streampca.sizes import SIZES
from tests.helpers import ROOT, assert_close, assert_exact, bits, sample
from tests.servers import DaskProcesses

pytestmark = pytest.mark.xdist_group("collections")

DATA = sample(24 * 1024, 5, offset=2)
FRAME = pd.DataFrame(DATA, columns=list("abcde"))


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with DaskProcesses(tmp_path_factory.mktemp("dask")) as processes:
        for _ in range(2):
            processes.add_worker(PYTHONPATH=str(ROOT))
        yield processes.client


@pytest.fixture(params=["threads", "cluster"])
def where(request):
    return {"client": request.getfixturevalue("client")} if request.param == "cluster" else {}


def counted(make):
    """Return 24 delayed blocks, and a function that says how often they have been loaded."""
    log = Path("loads").resolve()
    log.write_text("")

    def load(block):
        with log.open("a") as file:
            file.write(".")
        return make(block)

    blocks = [dask.delayed(load)(block) for block in np.split(DATA, 24)]
    return blocks, lambda: len(log.read_text())


def counted_array():
    blocks, loads = counted(lambda block: block)
    return da.concatenate([da.from_delayed(each, (1024, 5), "f8") for each in blocks]), loads


def counted_frame():
    blocks, loads = counted(lambda block: pd.DataFrame(block, columns=list("abcde")))
    return dd.from_delayed(blocks, FRAME[:0]), loads


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "sweeps"),
    [
        (lambda rows: rows, 1),
        (lambda rows: rows - rows.mean(axis=0), 2),
        (lambda rows: (rows - rows.mean(axis=0)) / rows.max(axis=0), 2),
    ],
)
@pytest.mark.parametrize("make", [counted_array, counted_frame])
def test_shared_work_is_done_once(make, change, sweeps, where):
    lazy, loads = make()
    model = streampca.fit(change(lazy), **where)
    assert_exact(model, change(DATA))
    assert loads() <= 24 * sweeps
    assert model.summary["rows_read"] == len(DATA)


def test_what_is_too_large_to_keep_is_computed_again(monkeypatch, caplog):
    monkeypatch.setattr(SIZES, "kept_dask_bytes", 1)
    lazy, _ = counted_array()
    with caplog.at_level(logging.WARNING, "streampca"):
        assert_exact(streampca.fit(lazy - lazy.mean(axis=0)), DATA)
    assert "too large to keep" in caplog.text


def test_a_frame_gives_the_same_bits_and_bytes_on_a_cluster(client):
    frame = dd.from_pandas(FRAME.rename_axis("n"), npartitions=7)
    frame = frame.query("n < 3000 or n > 9000")  # which empties one
    assert bits(streampca.fit(frame)) == bits(streampca.fit(frame, client=client))
    streampca.reduce(frame, "one.parquet", n_components=2)
    model = streampca.reduce(frame, "two.parquet", n_components=2, client=client)
    assert Path("one.parquet").read_bytes() == Path("two.parquet").read_bytes()
    found = pd.read_parquet("two.parquet")
    assert_close(found[["PC1", "PC2"]], model.transform(DATA[found["n"]]), atol=1e-13)


@pytest.mark.parametrize("method", ["tasks", "p2p"])
def test_a_shuffled_frame_keeps_its_labels_with_its_rows(client, method):
    frame = dd.from_pandas(FRAME.assign(n=np.arange(len(DATA))), npartitions=6)
    shuffled = frame.shuffle("n", shuffle_method=method)
    model = streampca.reduce(shuffled, "s.parquet", n_components=2, id_column="n", client=client)
    assert_exact(model, DATA)
    found = pd.read_parquet("s.parquet")
    assert_close(found[["PC1", "PC2"]], model.transform(DATA[found["n"]]), atol=1e-13)


def test_a_frame_that_changes_is_refused():
    turns = itertools.count()
    frame = dd.from_map(
        lambda _: FRAME.sample(frac=1, random_state=next(turns)), [0], meta=FRAME[:0]
    )
    with pytest.raises(InputError, match="another order, each time"):
        streampca.reduce(frame, "s.npy", n_components=1)


def test_a_bad_value_is_placed_in_its_partition(where):
    frame = FRAME.copy()
    frame.loc[2 * 1024 + 7, "c"] = np.nan
    with pytest.raises(InputError, match=r"Partition 2 of the frame: row 7, column .*c"):
        streampca.fit(dd.from_pandas(frame, npartitions=24), **where)


def as_grid(values):
    coordinates = {"time": pd.date_range("2000", periods=len(DATA), freq="h"), "x": range(5)}
    return xr.DataArray(values, coordinates, ("time", "x"), "v")


@pytest.mark.slow
@pytest.mark.parametrize("persisted", [False, True])
@pytest.mark.parametrize("kind", ["array", "frame", "xarray"])
def test_results_are_made_on_the_cluster(kind, persisted, client, monkeypatch):
    array = da.from_array(DATA, (5000, 3))
    lazy = {"array": array, "frame": dd.from_pandas(FRAME, npartitions=5), "xarray": as_grid(array)}
    model = streampca.fit(DATA, n_components=2)
    scores, expected = model.transform(DATA), model.diagnostics(DATA)
    monkeypatch.setattr(
        dask_blocks.LazyBlocks, "value", None
    )  # which brings a block to this process
    with client.as_current(), dask.config.set(scheduler=client):
        lazy = client.persist(lazy[kind]) if persisted else lazy[kind]
        assert_exact(streampca.fit(lazy, client=None if persisted else client), DATA)
        assert_close(np.asarray(model.transform(lazy)), scores, atol=1e-13)
        assert_close(model.diagnostics(lazy).spe, expected.spe, atol=1e-12)
        labelled, found = (
            model.transform(lazy, labelled=True),
            model.diagnostics(lazy, labelled=True),
        )
        assert all(map(dask.is_dask_collection, (labelled, found.t2)))
        assert_close(labelled.compute(), scores, atol=1e-13)
        assert list(found.outliers.compute()) == list(expected.outliers)
    if persisted:  # with no client in sight
        t2 = model.diagnostics(lazy).t2
        assert_close(client.compute(t2).result(), expected.t2, atol=1e-12)


@pytest.mark.parametrize("chunks", [None, {"y": 30, "band": 2}])
def test_a_cube_gives_labelled_images(chunks):
    coordinates = {"y": np.arange(96) / 2, "x": np.arange(256), "band": np.arange(5)}
    cube = xr.DataArray(DATA.reshape(96, 256, 5), coordinates, ("y", "x", "band"))
    cube = cube.transpose("band", "y", "x").assign_coords(site="here")
    model = streampca.fit(cube, n_components=2, sample_axes="y,x")
    cube = cube.chunk(chunks) if chunks else cube
    scores = model.transform(cube, labelled=True)
    assert (scores.dims, bool(scores.chunks)) == (("y", "x", "component"), bool(chunks))
    assert scores.y.equals(cube.y)
    expected = (DATA - model.mean) @ model.components.T
    assert_close(scores.values.reshape(-1, 2), expected, atol=1e-13)
    assert_close(model.transform(cube), expected, atol=1e-13)
    some = model.transform(cube, labelled=True, where="y<1")
    assert_close(some.unstack().transpose("y", "x", ...), scores[:2], atol=1e-13)
    found = model.diagnostics(cube.to_dataset(name="v"), labelled=True)
    assert (found.t2.dims, float(found.t2_limit)) == (("y", "x"), model.diagnostics(cube).t2_limit)


def test_tasks_and_spans_are_named_for_the_pass(client, short_segments):
    with distributed.get_task_stream(client) as stream, distributed.span("mine"):
        streampca.reduce(da.from_array(DATA, (8192, 5)), "s.zarr", n_components=2, client=client)
    names = {dask.utils.key_split(each["key"]) for each in stream.data}
    assert {"streampca-moments", "streampca-moments-merge", "streampca-scores"} <= names
    spans = client.run_on_scheduler(
        lambda dask_scheduler: list(dask_scheduler.extensions["spans"].spans_search_by_name)
    )
    assert {("mine", "streampca", "moments"), ("mine", "streampca", "scores")} <= set(spans)
