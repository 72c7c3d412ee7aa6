"""Naming inputs: lists, globs, streams, and the array within a file."""

from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.sparse

import streampca
from streampca import InputError
from tests.helpers import (
    assert_close,
    assert_exact,
    bits,
    contents,
    doubting,
    read_output,
    sample,
    write_hdf5,
    write_npy,
    write_zarr,
)

DATA = sample(120, 5, offset=1e6)


def test_inputs_of_different_formats_and_types_stack_in_the_order_given():
    parts = [DATA[:50].astype("f4"), DATA[:0], DATA[50:51], DATA[51:].astype("i8")]
    inputs = [write_zarr("b.zarr", parts[0]), write_npy("e.npy", parts[1]), parts[2]]
    inputs.append(Path(write_hdf5("a.h5", parts[3])))
    model = streampca.reduce(inputs, "scores.zarr", n_components=3)
    assert_exact(model, np.vstack(parts))
    assert_close(read_output("scores.zarr"), model.transform(np.vstack(parts)), rtol=1e-9)


def test_a_glob_stacks_in_natural_order():
    for day, block in enumerate(np.split(DATA, 12), start=1):
        write_npy(f"day-{day}.npy", block)
    model = streampca.reduce("day-*.npy", "scores.h5", n_components=2)
    assert_close(read_output("scores.h5"), model.transform(DATA), atol=1e-12)


@pytest.mark.parametrize(
    "text",
    [
        b"a b.npy\nc[1].npy\n",
        b'\xef\xbb\xbf"a b.npy"\r\n\r\n  c[1].npy  ',
        b"# inputs\na*.npy\rc[1].npy\r",
    ],
)
def test_a_list_file_as_people_save_it(text):
    write_npy("a b.npy", DATA[:70])
    write_npy("c[1].npy", DATA[70:])
    Path("inputs.txt").write_bytes(text)
    assert_exact(streampca.fit("@inputs.txt"), DATA)


def test_paths_from_a_generator():
    write_npy("a.npy", DATA)
    assert_exact(streampca.fit(Path().glob("*.npy")), DATA)


def test_an_input_given_twice_is_pointed_out():
    write_npy("a.npy", DATA)
    with doubting(r"more than once"):
        assert streampca.fit(["a.npy", "./a.npy"]).rows == 240


def test_the_format_is_known_by_content():
    assert_exact(streampca.fit(write_hdf5("data.npy", DATA)), DATA)


@pytest.mark.parametrize("cuts", [[10], [2], range(1, 11), [0, 0, 11]])
def test_any_split_of_a_stream_gives_the_same_bits(cuts):
    data = sample(11, 4)
    model = streampca.fit(iter(np.split(data, cuts)), n_components=3)
    assert_exact(model, data)
    assert bits(model) == bits(streampca.fit(iter([data]), n_components=3))


def test_a_long_stream_that_reuses_its_buffer():
    data = sample(50_000, 70) + np.repeat(np.arange(5), 10_000)[:, None]

    def blocks():
        buffer = np.empty((10_000, 70))
        for block in np.split(data, 5):
            buffer[...] = block
            yield buffer

    model = streampca.fit(blocks(), n_components=6)
    assert_exact(model, data)
    total = data.var(axis=0, ddof=1).sum()
    assert_close(model.explained_variance_ratio, model.explained_variance / total, rtol=1e-12)


def test_a_stream_can_be_reduced_and_leaves_no_scratch_file():
    blocks = [DATA[:40].astype("f4"), DATA[40:80], DATA[80:]]
    model = streampca.reduce(iter(blocks), "scores.npy", n_components=2)
    assert_close(np.load("scores.npy"), model.transform(np.vstack(blocks)), rtol=1e-9)
    assert set(contents()) == {"scores.npy", "scores.model.h5"}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (iter([]), "is empty"),
        (iter([DATA[:0]]), "0 rows"),
        (iter([DATA, DATA[:, :3]]), "Block 1 of the stream has 3 columns"),
        (iter([DATA, DATA[0]]), "Block 1 of the stream has 1 dimension"),
        ([], "is empty"),
        ([[1, 2], [3]], "not rectangular"),
        (DATA.astype(complex), "complex128"),
        (iter([scipy.sparse.csr_array(DATA)]), "Block 0 of the stream is sparse"),
        ({"X": DATA}, "holds arrays"),
        (3.5, "type float"),
    ],
)
def test_objects_that_are_refused(data, message):
    with pytest.raises(InputError, match=message):
        streampca.fit(data)


def test_the_only_matrix_is_found_among_other_arrays():
    write_hdf5("data.h5", DATA, "deep/down/X")
    write_hdf5("data.h5", np.arange(120), "ids")
    write_hdf5("data.h5", np.full((120, 2), b"text"), "labels")
    with h5py.File("data.h5", "a") as file:
        file["alias"] = h5py.SoftLink("/deep/down/X")
        file["broken"] = h5py.SoftLink("/nowhere")
    assert_exact(streampca.fit("data.h5"), DATA)


def test_a_lone_matrix_beside_the_real_data_is_not_taken_for_it():
    write_hdf5("data.h5", DATA[:, :2], "bounds")
    write_hdf5("data.h5", np.ones((4, 3, 2)), "field")
    with pytest.raises(InputError, match="more than one array"):
        streampca.fit("data.h5")


def test_transform_reads_the_dataset_that_the_model_did():
    write_hdf5("data.h5", DATA, "X")
    write_hdf5("data.h5", DATA + 1, "Y")
    model = streampca.fit("data.h5", dataset="Y", n_components=2)
    streampca.transform(model, "data.h5", "scores.npy")
    assert_close(np.load("scores.npy"), model.transform(DATA + 1), atol=1e-12)
