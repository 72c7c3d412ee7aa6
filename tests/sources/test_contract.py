"""One suite for every kind of source. To add a format, add a maker."""

import pickle
import shutil
import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import dask.array as da
import h5py
import hdf5plugin
import numcodecs
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from zarr import codecs

import streampca
from streampca.sources.opening import find_inputs, open_input
from tests.helpers import assert_exact, read_output, sample, write_hdf5, write_npy, write_zarr

DATA = (sample(2500, 23, offset=3) * 100).round().astype("f4")


def hdf5(dtype="f4", **options):
    return lambda data: write_hdf5("data.h5", data.astype(dtype), **options)


def zarr_array(dtype="f4", chunks=(700, 9), **options):
    def make(data):
        with warnings.catch_warnings(action="ignore"):  # of codecs outside the v3 specification
            return write_zarr("data.zarr", data.astype(dtype), chunks=chunks, **options)

    return make


def behind_user_block(data, **options):
    with h5py.File("data.h5", "w", userblock_size=1024) as file:
        file.create_dataset("X", data=data, **options)
    return "data.h5"


def twelve_bit(data, chunks=None):
    stored = h5py.h5t.STD_I16LE.copy()
    stored.set_precision(12)
    stored.set_offset(2)
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    if chunks:
        properties.set_chunk(chunks)
    with h5py.File("data.h5", "w") as file:
        h5py.h5d.create(file.id, b"X", stored, h5py.h5s.create_simple(data.shape), properties)
        file["X"][...] = data
    return "data.h5"


def skipped_filter(data):
    write_hdf5("data.h5", data, chunks=(500, 23), compression="gzip", shuffle=True)
    with h5py.File("data.h5", "a") as file:
        file["X"].id.write_direct_chunk((500, 0), data[500:1000].tobytes(), filter_mask=0b11)
    return "data.h5"


def virtual(data, parts):
    Path("sub").mkdir()
    layout = h5py.VirtualLayout(data.shape, data.dtype)
    for index, part in enumerate(parts):
        write_hdf5(f"sub/{index}.h5", data[part], chunks=True, compression="gzip")
        layout[part] = h5py.VirtualSource(f"{index}.h5", "X", data[part].shape)
    with h5py.File("sub/data.h5", "w") as file:
        file.create_virtual_dataset("X", layout)
    return "sub/data.h5"


def external_link(data):
    write_hdf5("other.h5", data)
    with h5py.File("data.h5", "w") as file:
        file["padding"] = np.arange(1000)
        file["linked"] = h5py.ExternalLink("other.h5", "X")
    return "data.h5"


def zipped(data, compression=zipfile.ZIP_STORED, top="", **options):
    folder = Path(zarr_array(**options)(data))
    with zipfile.ZipFile("data.zip", "w", compression) as archive:
        for path in folder.rglob("*"):
            archive.write(path, f"{top}{path.relative_to(folder)}")
    shutil.rmtree(folder)
    return "data.zip"


def in_a_group(data):
    zarr.open_group("data.zarr", mode="w").create_group("inner").create_array("X", data=data)
    return "data.zarr"


def packed(data):
    write_hdf5("data.h5", ((data - 7) * 4).astype("i2"), chunks=(600, 23))
    with h5py.File("data.h5", "a") as file:
        file["X"].attrs.update(scale_factor=np.float32([0.25]), add_offset=7, _FillValue=-32767)
    return "data.h5"


def in_memory_hdf5(data):
    file = h5py.File(str(Path("core.h5").absolute()), "w", driver="core", backing_store=False)
    return file.create_dataset("X", data=data, chunks=(100, 5))


GZIP = {"compression": "gzip", "shuffle": True}
SHARDED = {"chunks": (300, 8), "shards": (900, 16)}

FILES = {
    "npy": partial(write_npy, "data.npy"),
    "npy column-major": lambda data: write_npy("data.npy", np.asfortranarray(data)),
    "npy big-endian": lambda data: write_npy("data.npy", data.astype(">i4")),
    "hdf5 contiguous": hdf5(),
    "hdf5 big-endian": hdf5(">f8"),
    "hdf5 chunked": hdf5(chunks=(700, 9)),
    "hdf5 tiny chunks": hdf5(chunks=(4, 3), **GZIP),
    "hdf5 row chunks": hdf5(chunks=(1, 23)),
    "hdf5 column chunks": hdf5("f8", chunks=(1100, 1), **GZIP),
    "hdf5 chunk beyond the data": hdf5(chunks=(3000, 30), maxshape=(None, None), **GZIP),
    "hdf5 gzip": hdf5(chunks=(600, 23), compression="gzip"),
    "hdf5 shuffle": hdf5(">i2", chunks=(700, 9), shuffle=True),
    "hdf5 fletcher32": hdf5(chunks=(700, 9), fletcher32=True, **GZIP),
    "hdf5 lzf": hdf5(chunks=(700, 9), compression="lzf"),
    "hdf5 scale-offset": hdf5("i4", chunks=(700, 9), scaleoffset=0),
    "hdf5 blosc": hdf5(chunks=(700, 9), **hdf5plugin.Blosc()),
    "hdf5 zstd": hdf5(chunks=(700, 9), **hdf5plugin.Zstd()),
    "hdf5 external": hdf5(external="values.bin"),
    "hdf5 user block": behind_user_block,
    "hdf5 user block, chunked": partial(behind_user_block, chunks=(700, 9), **GZIP),
    "hdf5 12-bit": twelve_bit,
    "hdf5 12-bit, chunked": partial(twelve_bit, chunks=(700, 9)),
    "hdf5 skipped filter": skipped_filter,
    "hdf5 virtual rows": partial(virtual, parts=[np.s_[900:], np.s_[:900]]),
    "hdf5 virtual columns": partial(virtual, parts=[np.s_[:, :10], np.s_[:, 10:]]),
    "hdf5 virtual interleaved": partial(virtual, parts=[np.s_[::2], np.s_[1::2]]),
    "hdf5 external link": external_link,
    "hdf5 packed": packed,
    "zarr v3": zarr_array(),
    "zarr v3 whole rows": zarr_array(chunks=(1100, 23)),
    "zarr v3 raw": zarr_array(compressors=None, chunk_key_encoding={"name": "v2"}),
    "zarr v3 big-endian": zarr_array(serializer=codecs.BytesCodec(endian="big")),
    "zarr v3 transposed": zarr_array(chunks=(9, 9), filters=codecs.TransposeCodec(order=(1, 0))),
    "zarr v3 checksummed": zarr_array(compressors=[codecs.GzipCodec(), codecs.Crc32cCodec()]),
    "zarr v3 blosc": zarr_array(compressors=codecs.BloscCodec()),
    "zarr v3 other codec": zarr_array(compressors={"name": "numcodecs.bz2", "configuration": {}}),
    "zarr v3 sharded": zarr_array(**SHARDED),
    "zarr v3 index first": zarr_array(
        chunks=(300, 8), shards={"shape": (900, 16), "index_location": "start"}
    ),
    "zarr v2": zarr_array(">i4", zarr_format=2),
    "zarr v2 column-major": zarr_array(chunks=(9, 9), zarr_format=2, order="F"),
    "zarr v2 filtered": zarr_array(
        "i4",
        zarr_format=2,
        filters=numcodecs.Delta("i4"),
        compressors=numcodecs.Zlib(),
        chunk_key_encoding={"name": "v2", "separator": "/"},
    ),
    "zarr in a group": in_a_group,
    "zarr zipped": zipped,
    "zarr zipped shards": partial(zipped, **SHARDED),
    "zarr zipped folder": partial(zipped, compression=zipfile.ZIP_DEFLATED, top="a/", **SHARDED),
}
OBJECTS = {
    "ndarray": lambda data: data,
    "strided ndarray": lambda data: np.repeat(data, 2, axis=1)[:, ::2],
    "nested lists": lambda data: data.tolist(),
    "masked array": np.ma.masked_invalid,
    "memory map": lambda data: np.load(write_npy("data.npy", data), mmap_mode="r"),
    "h5py dataset": lambda data: h5py.File(hdf5(**GZIP)(data), "r+")["X"],
    "h5py dataset in memory": in_memory_hdf5,
    "zarr array": lambda data: zarr.open_array(zarr_array()(data)),
    "zarr array in memory": lambda data: zarr.array(data, chunks=(700, 9)),
    "dask array": lambda data: da.from_array(data, chunks=((100, 1500, 900), (3, 20))),
}
MAKERS = FILES | OBJECTS


def sources_of(given_input):
    (item,) = find_inputs(given_input)
    return open_input(item)


def read_all(sources, columns=slice(0, 23), most_rows=1024):
    """Read band by band, in a buffer of just the promised size that starts out dirty."""
    blocks = []
    for source in sources:
        band = source.band_rows(256)
        buffer = np.full(source.buffer_bytes(min(band, most_rows)), 0xAB, "u1")
        with source.open() as read:
            for first in range(0, source.shape[0], band):
                stop = min(first + band, source.shape[0])
                for start in range(first, stop, most_rows):
                    rows = slice(start, min(start + most_rows, stop))
                    blocks.append(read(rows, columns, buffer).copy())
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
    np.testing.assert_allclose(read_output("scores.npy"), model.transform(DATA), atol=1e-10)


@pytest.mark.parametrize("kind", [kind for kind in FILES if kind != "hdf5 external"])
def test_a_description_can_be_read_elsewhere(kind, monkeypatch):
    sources = pickle.loads(pickle.dumps(sources_of(FILES[kind](DATA))))
    monkeypatch.chdir("..")
    np.testing.assert_array_equal(read_all(sources), DATA)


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
