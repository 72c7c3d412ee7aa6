import pickle
import re
from dataclasses import fields
from pathlib import Path

import h5py
import numpy as np
import pytest

import streampca
from streampca import InputError
from tests.helpers import assert_close, assert_exact, bits, sample, spawn, write_hdf5

DATA = sample(200, 5, offset=1e9)
FIXTURES = Path(__file__).parents[1] / "released/fixtures"


@pytest.fixture
def model():
    return streampca.fit(
        write_hdf5("data.h5", DATA),
        n_components=3,
        standardize=True,
        whiten=True,
        output="model.h5",
    )


def test_everything_survives_saving_and_pickling(model):
    for copy in (streampca.load("model.h5"), pickle.loads(pickle.dumps(model))):
        assert bits(copy) == bits(model)
        for field in fields(model):
            if field.name not in ("moments", "selection", "steps"):
                np.testing.assert_equal(getattr(copy, field.name), getattr(model, field.name))
        assert vars(copy.selection) == vars(model.selection)
        np.testing.assert_array_equal(copy.transform(DATA), model.transform(DATA))


def test_the_documented_layout_is_enough_to_score_rows(model):
    with h5py.File("model.h5") as file:
        assert file.attrs["format_version"] == 1
        assert file["components"].shape == (3, 5)
        prepared = (DATA[:, file["column_index"]] - file["mean"]) / file["scale"]
        scores = prepared @ file["components"][...].T / np.sqrt(file["explained_variance"])
    assert_close(scores, model.transform(DATA), atol=1e-6)


def test_a_model_needs_no_moments(model):
    with h5py.File("model.h5", "a") as file:
        del file["moments"]
    streampca.load("model.h5").save("bare.h5")
    bare = streampca.load("bare.h5")
    assert (bare.moments, bare.id) == (None, model.id)


def test_save_replaces_a_file_only_when_told_and_never_the_data(model):
    with pytest.raises(InputError, match="already exists"):
        model.save("model.h5")
    with pytest.raises(InputError, match="would change the input"):
        model.save("data.h5", overwrite=True)
    before = Path("model.h5").read_bytes()
    model.save("model.h5", overwrite=True)
    assert Path("model.h5").read_bytes() == before


def test_a_flipped_bit_in_the_components_is_refused(model):
    stored = bytearray(Path("model.h5").read_bytes())
    stored[stored.index(model.components.tobytes())] ^= 1
    Path("model.h5").write_bytes(stored)
    with pytest.raises(InputError, match=r"model\.h5 is damaged"):
        streampca.load("model.h5")


def test_format_1_still_opens():
    rows = np.array([[1, 2, 0], [3, 1, 1], [4, 7, 0], [0, 5, 2], [2, 2, 9]])
    model = streampca.load(FIXTURES / "model-format-1.h5")
    assert_exact(model, rows)
    assert (model.n_components, model.inputs[0].path) == (2, "/data/example.h5")
    more = np.array([[5, 5, 5], [1, 0, 3], [8, 0, 0]])
    merged = streampca.merge([model, streampca.fit(more, n_components=2)])
    assert_exact(merged, np.vstack([rows, more]))


def test_format_2_still_opens():
    rows = np.array([[1, 2, 0, 4], [3, 1, 1, 1], [4, 7, 0, 2], [0, 5, 2, 2], [2, 2, 9, 1], [1] * 4])
    values = np.log1p(rows / rows.sum(axis=1, keepdims=True) * 10)
    for group in (slice(0, None, 2), slice(1, None, 2)):
        values[group] -= values[group].mean(axis=0)
    values = (values / values.std(axis=0, ddof=1)).clip(-1, 1)
    values = (values - values.mean(axis=0)) * np.cos(np.radians([0, 0, 60, 60])) ** 0.5

    model = streampca.load(FIXTURES / "model-format-2.h5")
    assert_exact(model, values)
    scores = model.transform(rows.reshape(6, 2, 2), center_by=["a", "b"] * 3)
    assert_close(scores, values @ model.components.T, atol=1e-14)
    assert model.to_xarray()["lat"].values.tolist() == [0, 60]
    assert_exact(streampca.merge(model, n_components=4), values)


@pytest.mark.parametrize("size", [0, 24, 2**63])
def test_a_damaged_heap_of_text_is_refused_where_hdf5_would_loop_for_ever(size):
    streampca.fit(sample(20, 3), "model.h5")
    data = bytearray(Path("model.h5").read_bytes())
    free = re.compile(rb"\0{8}[^\0][^\0]\0{70}").search(data, data.index(b"GCOL")).start()
    data[free + 8 : free + 16] = size.to_bytes(8, "little")
    Path("model.h5").write_bytes(data)
    done = spawn("inspect model.h5")
    assert (done.returncode, "is damaged" in done.stderr) == (2, True)
