"""Libraries read absent and damaged data as fill or zeros. Each way must be reported or refused."""

import json
import os
from pathlib import Path

import h5py
import numcodecs
import numpy as np
import pytest
import xarray as xr
import zarr

import streampca
from streampca import InputError, StreamPCAWarning
from tests.helpers import (
    assert_close,
    assert_exact,
    doubting,
    noting,
    sample,
    write_hdf5,
    write_zarr,
)

DATA = sample(3000, 6)


def with_rows(rows, value):
    data = DATA.copy()
    data[rows] = value
    return data


@pytest.mark.parametrize("options", [{"compression": "gzip"}, {"compression": "lzf"}, {}])
@pytest.mark.parametrize(("chunk_rows", "told"), [(1000, "1 of 3"), (10, "100 of 300")])
def test_unwritten_hdf5_chunks_read_as_fill_and_are_counted(options, chunk_rows, told):
    with h5py.File("data.h5", "w") as file:
        array = file.create_dataset(
            "X", DATA.shape, "f8", chunks=(chunk_rows, 6), fillvalue=5, fill_time="never", **options
        )
        array[:1000], array[2000:] = DATA[:1000], DATA[2000:]
    with doubting(f"{told} chunks .* fill value 5"):
        model = streampca.fit("data.h5")
    assert_exact(model, with_rows(slice(1000, 2000), 5))
    assert told in model.notes[0]


def test_unwritten_contiguous_data_behind_a_user_block():
    with h5py.File("data.h5", "w", userblock_size=512) as file:
        file.create_dataset("X", (50, 3), "f8", fillvalue=2)
    with doubting("never written"), pytest.warns(StreamPCAWarning, match="no variance"):
        model = streampca.fit("data.h5")
    assert model.mean.tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    "layout", [{}, {"zarr_format": 2}, {"shards": (2000, 6)}, {"shards": (1000, 6)}]
)
def test_unwritten_zarr_chunks_read_as_fill_and_are_counted(layout):
    data = with_rows(slice(1000, 2000), 5)  # zarr does not store chunks that are all fill
    write_zarr("data.zarr", data, chunks=(500, 6), fill_value=5, **layout)
    with doubting("2 of 6 chunks .* fill value 5"):
        assert_exact(streampca.fit("data.zarr"), data)


def test_stale_consolidated_metadata_is_ignored():
    zarr.open_group("data.zarr", mode="w", zarr_format=2).create_array("X", data=DATA[:1000])
    zarr.consolidate_metadata("data.zarr")
    zarr.open_array("data.zarr/X", mode="a").append(DATA[1000:])
    assert_exact(streampca.fit("data.zarr"), DATA)


def write_virtual(rows=3000):
    layout = h5py.VirtualLayout((rows, 6), "f8")
    for name, part in (("a.h5", slice(0, 1000)), ("b.h5", slice(1000, 3000))):
        write_hdf5(name, DATA[part], maxshape=(None, 6))
        layout[part] = h5py.VirtualSource(name, "X", DATA[part].shape)
    with h5py.File("data.h5", "w") as file:
        file.create_virtual_dataset("X", layout, fillvalue=0)


@pytest.mark.parametrize("fault", ["file", "dataset", "rows"])
def test_a_virtual_dataset_with_an_absent_source_is_refused(fault):
    write_virtual()
    with h5py.File("b.h5", "a") as file:
        if fault == "dataset":
            del file["X"]
        if fault == "rows":
            file["X"].resize(1500, axis=0)
    if fault == "file":
        Path("b.h5").unlink()
    with pytest.raises(InputError, match=r"virtual dataset whose source /?X in b\.h5"):
        streampca.fit("data.h5")


def test_unmapped_parts_of_a_virtual_dataset_are_counted():
    write_virtual(rows=3010)
    with doubting("60 of 18,060 values are mapped to no source"):
        assert_exact(streampca.fit("data.h5"), np.vstack([DATA, np.zeros((10, 6))]))


def test_a_source_of_a_virtual_dataset_is_no_output():
    write_virtual()
    with pytest.raises(InputError, match="would change the input"):
        streampca.fit("data.h5", output="b.h5", overwrite=True)


def test_a_short_external_file_is_refused():
    write_hdf5("data.h5", DATA, external="values.bin")
    os.truncate("values.bin", 1000)
    with pytest.raises(InputError, match=r"values\.bin, which is missing or too short"):
        streampca.fit("data.h5")


@pytest.mark.parametrize("chunk_rows", [1000, 10])
@pytest.mark.parametrize("options", [{"compression": "gzip"}, {"fletcher32": True}])
def test_a_flipped_bit_in_an_hdf5_chunk_is_refused(options, chunk_rows):
    write_hdf5("data.h5", DATA, chunks=(chunk_rows, 6), **options)
    with h5py.File("data.h5") as file:
        offset = file["X"].id.get_chunk_info(1).byte_offset + 100
    stored = bytearray(Path("data.h5").read_bytes())
    stored[offset] ^= 1
    Path("data.h5").write_bytes(stored)
    with pytest.raises(InputError, match=r"data\.h5, in the chunk at .* corrupt"):
        streampca.fit("data.h5")


COMPRESSORS = [None, numcodecs.Zstd(), numcodecs.Blosc(), numcodecs.GZip(), numcodecs.LZ4()]


@pytest.mark.parametrize("compressor", COMPRESSORS, ids=str)
@pytest.mark.parametrize("fault", ["truncated", "empty", "too few values"])
def test_a_short_zarr_chunk_is_refused(compressor, fault):
    write_zarr("data.zarr", DATA, chunks=(1000, 6), zarr_format=2, compressors=compressor)
    chunk, few = Path("data.zarr/1.0"), DATA[:900]
    if fault == "too few values":
        chunk.write_bytes(compressor.encode(few) if compressor else few.tobytes())
    else:
        os.truncate(chunk, chunk.stat().st_size - 10 if fault == "truncated" else 0)
    with pytest.raises(InputError, match=r"chunk at \(1000, 0\), is truncated or corrupt"):
        streampca.fit("data.zarr")


def test_a_truncated_shard_is_refused():
    write_zarr("data.zarr", DATA, chunks=(500, 6), shards=(1500, 6))
    os.truncate("data.zarr/c/1/0", 5000)
    with pytest.raises(InputError, match="c/1/0 is truncated or corrupt"):
        streampca.fit("data.zarr")


def test_nothing_is_unpickled():
    write_zarr("data.zarr", DATA, zarr_format=2)
    metadata = json.loads(Path("data.zarr/.zarray").read_text())
    Path("data.zarr/.zarray").write_text(json.dumps(metadata | {"filters": [{"id": "pickle"}]}))
    with pytest.raises(InputError, match="pickle codec"):
        streampca.fit("data.zarr")
    np.save("data.npy", DATA.astype(object))
    with pytest.raises(InputError, match="object values"):
        streampca.fit("data.npy")


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("kind", ["netcdf", 2, 3])
@pytest.mark.parametrize(
    "encoding",
    [
        {"_FillValue": 1e20, "dtype": "f4"},
        {"_FillValue": -999, "dtype": "i2", "scale_factor": 0.001, "add_offset": 1.0},
    ],
)
def test_a_fill_value_never_enters_a_sum(kind, encoding):
    def write(path, values):
        dataset = xr.Dataset({"X": (("time", "cell"), values)})
        if kind == "netcdf":
            dataset.to_netcdf(path, engine="h5netcdf", encoding={"X": encoding})
            return xr.load_dataset(path, engine="h5netcdf")["X"].values
        dataset.to_zarr(path, zarr_format=kind, encoding={"X": encoding})
        return xr.load_dataset(path, engine="zarr")["X"].values

    data = DATA[:100].clip(0.1) + DATA[100:200] ** 2
    data[:, 4] = np.nan
    stored = write("masked", data)
    with noting(r"1 column missing in every row .*: 4"):
        assert_exact(streampca.fit("masked"), np.delete(stored, 4, axis=1))
    data[99, 2] = np.nan
    write("stray", data)
    with pytest.raises(InputError, match=r"row 99, column 2 .* missing"):
        streampca.fit("stray")


def test_zeros_in_a_plain_zarr_array_are_no_gaps():
    data = with_rows(slice(5), 0)
    assert_exact(streampca.fit(write_zarr("data.zarr", data, zarr_format=2)), data)


def test_masked_values_are_gaps():
    with pytest.raises(InputError, match="row 7, column 0"):
        streampca.fit(np.ma.masked_equal(with_rows(7, -1), -1))


@pytest.mark.parametrize(("dtype", "fill"), [("i2", -32767), ("f4", 9.969209968386869e36)])
def test_netcdfs_default_fill_is_a_gap_without_any_attribute(dtype, fill):
    with h5py.File("data.nc", "w") as file:
        file.create_dataset("X", (3000, 6), dtype, fillvalue=fill)[:900] = DATA[:900] * 10
    with pytest.raises(InputError, match=r"row 900, column 0 .* missing"):
        streampca.fit("data.nc")


def test_another_fill_value_is_pointed_out_where_it_cannot_be_counted():
    with h5py.File("data.h5", "w") as file:
        file.create_dataset("X", (3000, 6), "f8", fillvalue=-7)[:900] = DATA[:900]
    with doubting("fill value -7"):
        streampca.fit("data.h5")


def test_an_open_dataset_is_decoded_or_refused_by_every_route():
    with h5py.File("core.h5", "w", driver="core", backing_store=False) as file:
        array = file.create_dataset("X", data=DATA)
        array.attrs["scale_factor"] = 2
        model = streampca.fit(array)
        assert_exact(model, 2 * DATA)
        assert_close(model.transform(array), model.transform(2 * DATA), atol=1e-14)
        with pytest.raises(InputError, match="attribute scale_factor"):
            streampca.Moments.of(array)


@pytest.mark.parametrize("attribute", [{"missing_value": "none"}, {"scale_factor": [1, 2]}])
def test_attributes_that_are_not_numbers_are_refused(attribute):
    with h5py.File(write_hdf5("data.h5", DATA), "a") as file:
        file["X"].attrs.update(attribute)
    with pytest.raises(InputError, match="not a plain number"):
        streampca.fit("data.h5")
