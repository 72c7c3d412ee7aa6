"""Every way to store or hold a matrix. Each maker takes 2,500 x 23 float32 values."""

import gzip
import io
import shutil
import warnings
import zipfile
from functools import partial
from pathlib import Path

import anndata
import dask.array as da
import h5py
import hdf5plugin
import netCDF4
import numcodecs
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.io
import scipy.sparse
import xarray as xr
import zarr
from zarr import codecs

from tests.genotypes import calls, write_bed
from tests.helpers import sample, write_hdf5, write_npy, write_zarr

DATA = (sample(2500, 23, offset=3) * 100).round().astype("f4")
DATA[:, 5:][np.random.default_rng(0).random((2500, 18)) < np.linspace(0.3, 0.99, 18)] = 0
DATA[::9, 9::9] = 1  # since Zarr does not store a chunk of zeros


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


def frame(data):
    return pd.DataFrame(data).add_prefix("c")


def annotated(data, kind=scipy.sparse.csr_matrix):
    cells, genes = (
        [f"{each}{n}" for n in range(size)] for each, size in zip("cg", data.shape, strict=True)
    )
    return anndata.AnnData(kind(data), pd.DataFrame(index=cells), pd.DataFrame(index=genes))


def h5ad(data, kind=scipy.sparse.csr_matrix, **options):
    annotated(data, kind).write_h5ad("data.h5ad", **options)
    return "data.h5ad"


EVERY_STEP = {
    "row_mask": "kept",
    "weights": "times",
    "normalize_total": "median",
    "log1p": True,
    "top_variable": 20,
    "center_by": "batch",
    "standardize": True,
    "clip": 3,
    "column_weights": "trust",
}


def cells_for_every_step(rows=1000, columns=40):
    random = np.random.default_rng(0)
    cells = annotated(random.poisson(random.gamma(0.3, 2, (rows, columns))).astype("f4"))
    cells.obs["kept"], cells.obs["times"] = random.random(rows) < 0.9, random.integers(0, 3, rows)
    cells.obs["batch"] = pd.Categorical(random.choice(["a", "b", "c"], rows))
    cells.var["trust"] = random.random(columns)
    cells.write_h5ad("cells.h5ad")
    return "cells.h5ad"


def winds(gaps=0.0):
    """Two variables on a small grid, with that share of their values missing."""
    random = np.random.default_rng(0)
    values = sample(2000, 2) @ random.normal(size=(2, 24)) + random.normal(0, 0.1, (2000, 24))
    values[random.random(values.shape) < gaps] = np.nan
    axes = {"time": pd.date_range("2000", periods=2000), "lat": [0, 30, 60], "lon": [0, 9, 18, 27]}
    u, v = (xr.DataArray(half.reshape(-1, 3, 4), axes) for half in np.hsplit(values, 2))
    xr.Dataset({"u": u, "v": v}).to_netcdf("winds.nc")
    return "winds.nc"


_REGION = "--variables u,v --where lat>0 --where time.season!=JJA"
_CELLS = partial(cells_for_every_step, 3000)
_GOOD_CELLS = "--where row_nonzero>8 --carry row_total"
# Each is a maker, and flags that make use of its labels.
LABELLED_JOBS = {
    "regression with the moments": (winds, f"{_REGION} --regress-out time,time.month"),
    "regression beforehand": (winds, f"{_REGION} --regress-out time --standardize --clip 2"),
    "em": (partial(winds, gaps=0.1), f"{_REGION} --missing em"),
    "sparse regression": (_CELLS, f"{_GOOD_CELLS} --regress-out batch,row_total"),
    "batches": (_CELLS, "--log1p --top-variable 20 --top-variable-by batch"),
    "pearson": (_CELLS, f"{_GOOD_CELLS} --normalize pearson"),
    "baseline": (winds, f"{_REGION} --center-by time.month --baseline time=2001..2003"),
    "seurat_v3": (
        _CELLS,
        "--where column_mean>0.55 --normalize-total 50 "
        "--top-variable 9 --top-variable-flavor seurat_v3",
    ),
    "genotypes": (
        lambda: write_bed("panel", calls(2000, 40)),
        "--where column_maf>0.1 --normalize binomial --missing mean",
    ),
}


def anndata_zarr(data, kind):
    with warnings.catch_warnings(action="ignore"):  # of the next default Zarr version
        annotated(data, kind).write_zarr("data.zarr")
    return "data.zarr"


def tenx(data):
    """Features by cells, compressed by cells, with each cell's indices falling."""
    matrix = scipy.sparse.csr_array(data[:, ::-1].astype("i4"))
    with h5py.File("data.h5", "w") as file:
        group = file.create_group("matrix")
        vectors = {"data": matrix.data, "indices": data.shape[1] - 1 - matrix.indices.astype("i8")}
        for name, values in (vectors | {"indptr": matrix.indptr}).items():
            group.create_dataset(name, data=values, chunks=(len(values) // 7,), **GZIP)
        group["shape"] = data.shape[::-1]
        group["barcodes"] = np.arange(len(data)).astype("S8")
        group["features/name"] = np.char.add(b"g", np.arange(data.shape[1]).astype("S4"))
    return "data.h5"


def loom(data):
    with h5py.File("data.loom", "w") as file:
        chunks = (16, min(64, len(data)))
        file.create_dataset("matrix", data=data.T, chunks=chunks, compression="gzip")
        file["row_attrs/Gene"] = np.char.add(b"g", np.arange(data.shape[1]).astype("S4"))
        file["col_attrs/CellID"] = np.arange(len(data)).astype("S8")
        file["col_attrs/umap"] = data[:, :2]
    return "data.loom"


def matlab(data, sparse=False):
    with h5py.File("data.mat", "w", userblock_size=512) as file:
        if sparse:
            matrix, node = scipy.sparse.csc_array(data), file.create_group("X")
            node["data"], node["ir"] = matrix.data, matrix.indices.astype("u8")
            node["jc"], node.attrs["MATLAB_sparse"] = matrix.indptr.astype("u8"), len(data)
        else:
            node = file.create_dataset("X", data=data.T)
        node.attrs["MATLAB_class"] = np.bytes_("double")
        file.create_dataset("rate", data=[[44_100.0]]).attrs["MATLAB_class"] = np.bytes_("double")
    return "data.mat"


def netcdf(data, kind="NETCDF4", records=True, **options):
    with netCDF4.Dataset("data.nc", "w", format=kind) as file:
        for name, length in {"time": None if records else len(data), "y": 1, "x": 23}.items():
            file.createDimension(name, length)
        file.createVariable("time", "f8", "time")[:] = np.arange(len(data))
        file["time"].units = "days since 1999-12-31"
        values = file.createVariable("X", "i2", ("time", "y", "x"), **options)
        values.scale_factor, values.add_offset = 0.5, 10.0
        values[:] = data[:, None]
    return "data.nc"


def gridded(data):
    times = pd.date_range("2000-01-01", periods=len(data))
    return xr.DataArray(data[:, :, None], {"time": times}, ("time", "y", "x"), name="X")


def xarray_zarr(data):
    gridded(data).chunk(time=600, y=10).to_zarr("data.zarr", consolidated=False)
    return "data.zarr"


def compound(data):
    records = np.zeros(len(data), [("first", ">f8"), ("rest", "i2", 22)])
    records["first"], records["rest"] = data[:, 0], data[:, 1:]
    return write_hdf5("data.h5", records, chunks=(700,), compression="gzip")


def pandas_store(data, **options):
    mixed = frame(data).astype({"c3": "i8", "c7": "f8"})
    mixed.set_axis(pd.date_range("2000-01-01", periods=len(data))).to_hdf(
        "data.h5", key="frame", **options
    )
    return "data.h5"


def parquet(data, lists=None):
    columns = frame(data) if lists is None else {"vector": pa.array(list(data), lists)}
    pq.write_table(pa.table(columns), "data.parquet", row_group_size=900)
    return "data.parquet"


def text(data, name="data.csv", **options):
    frame(data).to_csv(name, **options)
    return name


GZIP = {"compression": "gzip", "shuffle": True}
SHARDED = {"chunks": (300, 8), "shards": (900, 16)}

ARRAYS = {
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
FORMATS = {
    "h5ad CSR": h5ad,
    "h5ad CSC": partial(h5ad, kind=scipy.sparse.csc_matrix, compression="gzip"),
    "h5ad dense": partial(h5ad, kind=np.asarray),
    "AnnData Zarr CSR": partial(anndata_zarr, kind=scipy.sparse.csr_matrix),
    "AnnData Zarr CSC": partial(anndata_zarr, kind=scipy.sparse.csc_matrix),
    "10x": tenx,
    "loom": loom,
    "MATLAB": matlab,
    "MATLAB sparse": partial(matlab, sparse=True),
    "NetCDF 3 records": partial(netcdf, kind="NETCDF3_CLASSIC"),
    "NetCDF 3 fixed": partial(netcdf, kind="NETCDF3_64BIT_OFFSET", records=False),
    "NetCDF 3 64-bit data": partial(netcdf, kind="NETCDF3_64BIT_DATA"),
    "NetCDF 4": partial(netcdf, zlib=True, chunksizes=(500, 1, 12)),
    "xarray Zarr": xarray_zarr,
    "compound": compound,
    "pandas table": partial(pandas_store, format="table", data_columns=["c9"]),
    "pandas fixed": pandas_store,
    "Parquet": parquet,
    "Parquet lists": partial(parquet, lists=pa.list_(pa.float32())),
    "Parquet fixed lists": partial(parquet, lists=pa.list_(pa.float32(), 23)),
    "CSV": text,
    "TSV, compressed": partial(text, name="data.tsv.gz", sep="\t", index=False),
}
OBJECTS = {
    "SciPy CSR": scipy.sparse.csr_array,
    "SciPy CSC": scipy.sparse.csc_matrix,
    "SciPy COO": scipy.sparse.coo_array,
    "DataFrame": frame,
    "DataArray": gridded,
    "DataArray of Dask": lambda data: gridded(data).chunk(time=1100),
    "DataArray in its file": lambda data: xr.open_dataarray(netcdf(data), engine="h5netcdf"),
    "AnnData": annotated,
    "AnnData, backed": lambda data: anndata.read_h5ad(h5ad(data), backed="r"),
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
FILES = ARRAYS | FORMATS
MAKERS = FILES | OBJECTS


def tenx_folder(data, folder="sample", suffix=".gz", names=None, kinds=None, prefix=""):
    """Cell Ranger's Matrix Market folder."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    cells, genes = data.shape
    names, kinds = names or [f"g{n}" for n in range(genes)], kinds or ["Gene Expression"] * genes
    matrix = io.BytesIO()
    scipy.io.mmwrite(matrix, scipy.sparse.coo_matrix(data).T, comment="metadata_json: {}")
    features = (f"ENS{name}\t{name}\t{kind}\n" for name, kind in zip(names, kinds, strict=True))
    files = {
        "matrix.mtx": matrix.getvalue(),
        "features.tsv": "".join(features).encode(),
        "barcodes.tsv": "".join(f"c{n}-1\n" for n in range(cells)).encode(),
    }
    for name, held in files.items():
        Path(folder, prefix + name + suffix).write_bytes(gzip.compress(held) if suffix else held)
    return folder
