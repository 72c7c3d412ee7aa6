"""One suite for every kind of source. To add a format, add a maker to `tests/makers.py`."""

import pickle
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import streampca
from streampca.bind.inputs import bind
from streampca.bind.opening import find_inputs
from streampca.bind.spec import Spec
from streampca.engine.passes import mapping, summing
from streampca.storage.disk import Scratch
from tests.helpers import (
    assert_close,
    assert_exact,
    before_call,
    contents,
    invoke,
    read_output,
    succeed,
    write_hdf5,
    write_zarr,
)
from tests.makers import DATA, FILES, FORMATS, GZIP, MAKERS


def sources_of(given_input):
    (item,) = find_inputs(given_input)
    inputs = bind([item], Spec())
    opened, _ = inputs.opened(Scratch(Path("scratch").absolute(), lambda *_: 2))
    return opened.bound[0].sources


def read_all(sources, columns=slice(0, 23), most_rows=1024):
    """Read band by band, in a buffer of just the promised size that starts out dirty."""
    blocks = []
    for source in sources:
        band = source.band_rows(256)
        buffer = np.full(
            source.buffer_bytes(min(band, most_rows), columns.stop - columns.start), 0xAB, "u1"
        )
        with source.open() as read:
            for first in range(0, source.shape[0], band):
                stop = min(first + band, source.shape[0])
                for start in range(first, stop, most_rows):
                    rows = slice(start, min(start + most_rows, stop))
                    block = read(rows, columns, buffer)
                    blocks.append(block.toarray() if scipy.sparse.issparse(block) else block.copy())
    return np.concatenate(blocks)


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_every_source(make):
    made = make(DATA)
    sources = sources_of(made)
    assert not any(source.notes for source in sources)
    with ThreadPoolExecutor(2) as threads:
        whole = threads.submit(read_all, sources)
        part = threads.submit(read_all, sources, slice(7, 19), 250)
    np.testing.assert_array_equal(whole.result(), DATA)
    np.testing.assert_array_equal(part.result(), DATA[:, 7:19])

    model = streampca.reduce(made, "scores.npy", n_components=4, dtype="float64")
    assert_exact(model, DATA)
    assert_close(read_output("scores.npy"), model.transform(DATA), atol=1e-10)


@pytest.mark.parametrize("kind", [kind for kind in FILES if kind != "hdf5 external"])
def test_a_description_can_be_read_elsewhere(kind, monkeypatch):
    sources = pickle.loads(pickle.dumps(sources_of(FILES[kind](DATA))))
    monkeypatch.chdir("..")
    np.testing.assert_array_equal(read_all(sources), DATA)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("make", FORMATS.values(), ids=FORMATS)
def test_a_job_stopped_in_each_pass_resumes_to_the_same_bytes(make):
    path = make(DATA)
    for folder in ("whole", "resumed"):
        Path(folder).mkdir()
    succeed(f"reduce {path} -k 3 -o whole/scores.zarr --workers 1")
    line, stop = (
        f"reduce {path} -k 3 -o resumed/scores.zarr",
        partial(signal.raise_signal, signal.SIGINT),
    )
    for point in ((summing.MergeTree, "add"), (mapping.OutputCollector, "take")):
        with before_call(*point, 1, stop):
            assert invoke(line).exit_code == 130
    assert succeed(line)["rows_read"] == 0
    assert contents("resumed") == contents("whole")


@pytest.mark.filterwarnings("ignore:The data has")
@given(
    st.data(),
    st.lists(st.integers(2, 5), min_size=3, max_size=4),
    st.sampled_from(["C", "F", "h5", "zarr", "array"]),
)
def test_any_rank_and_sample_axes(tmp_path_factory, choices, shape, kind):
    rank, path = len(shape), tmp_path_factory.mktemp("rank") / "data.npy"
    axes = choices.draw(st.permutations(range(rank)))[: choices.draw(st.integers(1, rank - 1))]
    chunks = tuple(choices.draw(st.integers(1, side)) for side in shape)
    data = np.random.default_rng(rank).random(shape)
    if kind in "CF":
        np.save(path, data.copy(kind))
    elif kind != "array":
        {"h5": write_hdf5, "zarr": write_zarr}[kind](path, data, chunks=chunks)
    model = streampca.fit(data if kind == "array" else path, sample_axes=axes)
    matrix = np.moveaxis(data, axes, range(len(axes))).reshape(np.prod(np.take(shape, axes)), -1)
    assert_exact(model, matrix)
    expected = (matrix - matrix.mean(axis=0)) @ model.components.T
    assert_close(model.transform(data), expected, atol=1e-14)


@pytest.mark.filterwarnings("ignore:The data has")
@given(
    st.sampled_from([partial(write_hdf5, **GZIP), write_zarr]),
    st.sampled_from(["?", "i1", ">u2", "i8", "f2", ">f4", "f8"]),
    st.integers(1, 12),
    st.integers(1, 10),
    st.sampled_from([1, 400]),
)
def test_any_chunk_shape_and_type(tmp_path_factory, write, dtype, down, across, stretch):
    data = np.random.default_rng(down).random((12 * stretch, 10)) * ([2] * 9 + [100])
    data = (data > 1 if dtype == "?" else data).astype(dtype)
    path = tmp_path_factory.mktemp("chunks") / "data"
    with warnings.catch_warnings(action="ignore", category=streampca.StreamPCAWarning):
        model = streampca.fit(write(path, data, chunks=(down * stretch, across)))
    assert_exact(model, data)
