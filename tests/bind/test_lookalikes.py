"""Files that differ only in their values are described once, and nothing else tells."""

from pathlib import Path

import h5py
import numpy as np
import pytest

import streampca
from streampca.bind import lookalikes, opening
from streampca.fitting.fit import Fit
from tests.helpers import assert_close, assert_exact, before_call, read_output, sample, write_hdf5

DATA = sample(600, 6, dtype="f4")
SHARDS = np.split(DATA, 6)


def write_fbin(path, values):
    Path(path).write_bytes(np.array(values.shape, "<u4").tobytes() + values.tobytes())


WRITERS = {"h5": write_hdf5, "npy": np.save, "fbin": write_fbin}


def shards(suffix="h5", name="shard-{}"):
    paths = [Path(f"{name.format(at)}.{suffix}") for at in range(len(SHARDS))]
    for path, values in zip(paths, SHARDS, strict=True):
        path.parent.mkdir(exist_ok=True)
        WRITERS[suffix](path, values)
    return paths


@pytest.fixture
def described(monkeypatch):
    """The names of the files that a reader has been asked about."""
    names, read_place = [], opening.read_place

    def noting(place, request):
        names.append(str(place))
        return read_place(place, request)

    monkeypatch.setattr(opening, "read_place", noting)
    return names


@pytest.mark.parametrize("suffix", WRITERS)
def test_shards_are_described_once_and_each_gives_its_own_rows(suffix, described):
    shards(suffix)
    model = streampca.reduce(f"shard-*.{suffix}", "out/{stem}.npy", n_components=3)
    assert {name for name in described if name.startswith("shard")} == {
        f"shard-0.{suffix}",  # which alone has the column mask and weights
        f"shard-1.{suffix}",
    }
    assert_exact(model, DATA)
    for at, values in enumerate(SHARDS):
        assert_close(read_output(f"out/shard-{at}.npy"), model.transform(values), atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"columns": [4, 1, 2], "normalize_l2": True},
        {"na_values": [float(SHARDS[4][3, 2])], "missing": "drop"},
        {"center_by": "file", "where": ["day!=3"]},
        {"center_by": "day", "where": ["row_total>0"]},
        {"sample_axes": [1], "allow": ["sample-axes"]},
    ],
)
def test_the_model_is_that_of_files_that_are_described_apart(options, described, monkeypatch):
    shards(name="day={}/part")
    model = streampca.fit("day=*/part.h5", n_components=2, **options)
    assert len(described) < 5
    monkeypatch.setattr(lookalikes, "_MOST_KINDS", 0)
    apart = streampca.fit("day=*/part.h5", n_components=2, **options)
    assert (model.id, model.inputs, model.notes) == (apart.id, apart.inputs, apart.notes)


def test_another_type_order_or_suffix_of_the_same_size_is_read_as_such():
    whole = [(100 * each).astype("<i4") for each in SHARDS]
    paths = [*shards("npy")[:3], "ints.npy", "turned.npy", "a.fbin.1", "b.fbin.1", "c.ibin.1"]
    np.save("ints.npy", whole[3])
    np.save("turned.npy", np.asfortranarray(SHARDS[4]))
    rest = [SHARDS[5], SHARDS[5] + 1, whole[5]]
    for path, values in zip(paths[5:], rest, strict=True):
        write_fbin(path, values)
    expected = np.concatenate([*SHARDS[:3], whole[3], SHARDS[4], *rest])
    assert_exact(streampca.fit(paths, n_components=3), expected)


def test_an_attribute_that_differs_counts():
    paths = shards()
    for at, path in enumerate(paths):
        with h5py.File(path, "r+") as file:
            file["X"].attrs["units"] = "m" if at == 4 else "K"  # which is stored after the values
    assert len({path.stat().st_size for path in paths}) == 1
    with pytest.raises(streampca.InputError, match=r"m for /X in shard-4\.h5"):
        streampca.fit(paths)


def test_a_link_is_followed_from_each_folder():
    for at, path in enumerate(paths := shards(name="{}/part")):
        write_hdf5(path.with_name("labels.h5"), np.arange(6) < 4 - (at == 4), "keep")
        with h5py.File(path, "r+") as file:
            file["keep"] = h5py.ExternalLink("labels.h5", "keep")
    with pytest.raises(streampca.InputError, match=r"leaves out 1 column of /X in 4/part\.h5"):
        streampca.fit(paths, where=["keep=true"])


def test_a_doubt_names_each_file():
    for path in (paths := shards()[:3]):
        with h5py.File(path, "r+") as file:
            file["X"].attrs["valid_range"] = "low"
    with pytest.raises(streampca.InputError, match=r"/X in shard-2\.h5"):
        streampca.fit(paths)


def test_a_bad_value_and_a_change_are_blamed_on_their_own_file():
    paths, bad = shards("npy"), SHARDS[4].copy()
    bad[7, 2] = np.inf
    with (
        before_call(Fit, "run", 1, lambda: np.save(paths[4], bad)),
        pytest.raises(streampca.StreamPCAError, match=r"shard-4\.npy"),
    ):
        streampca.fit(paths)
    with pytest.raises(streampca.InputError, match=r"shard-4\.npy.* row 7"):
        streampca.fit(paths)
