"""HDF5 has a kind of chunk index for each way that an array can grow."""

import h5py
import pytest

import streampca
from tests.helpers import assert_exact, sample


@pytest.mark.filterwarnings("ignore:.*never written")
@pytest.mark.parametrize("written", [4, 8])
@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("most", [None, (None, 8), (10_000, None), (None, None), (30_000, 20)])
def test_chunks_are_read_into_their_own_places(most, libver, written):
    data = sample(10_000, 8)
    data[:, written:] = 0
    with h5py.File("data.h5", "w", libver=libver) as file:
        array = file.create_dataset("X", data.shape, "f8", chunks=(5000, 4), maxshape=most)
        array[:, :written] = data[:, :written]
    assert_exact(streampca.fit("data.h5", n_components=3, allow_missing_chunks=True), data)
