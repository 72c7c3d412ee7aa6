"""Every file format and every kind of object, each holding the same labelled matrix."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import anndata
import dask
import dask.array as da
import dask.dataframe as dd
import duckdb
import h5py
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import scipy.sparse
import xarray as xr
import zarr

from tests import makers
from tests.helpers import write_hdf5, write_npy, write_zarr


@dataclass(frozen=True)
class Sample:
    """A matrix with its column names, and its other labels by name."""

    values: np.ndarray
    names: np.ndarray
    row_labels: dict
    column_labels: dict

    def rows(self, kept):
        labels = {name: each[kept] for name, each in self.row_labels.items()}
        return replace(self, values=self.values[kept], row_labels=labels)

    def columns(self, kept):
        labels = {name: each[kept] for name, each in self.column_labels.items()}
        return Sample(self.values[:, kept], self.names[kept], self.row_labels, labels)


@dataclass(frozen=True, eq=False)
class Door:
    """A way in: `make` writes a sample into the current folder, or wraps it in an object.

    `has` says which parts of the sample it holds, and `options` are needed to read it.
    """

    make: Callable
    has: frozenset
    options: dict = field(default_factory=dict)


GAPS, NAMES, ROW_LABELS, COLUMN_LABELS = "gaps", "names", "row labels", "column labels"
PATH, STREAM = "is a path", "is a stream of blocks"
FRAME = "is a kind that labelled results can have"
BARE = frozenset({GAPS})
VECTORS = BARE | {ROW_LABELS}
TABLE = VECTORS | {NAMES}
UNNAMED = VECTORS | {COLUMN_LABELS}
LABELLED = UNNAMED | {NAMES}


def file(make, has, **options):
    return Door(make, frozenset({PATH, *has}), options)


def held(make, has, **options):
    return Door(make, frozenset(has), options)


def frame(make, has, **options):
    return held(make, {FRAME, *has}, **options)


def bare(make):
    return lambda sample: make(sample.values)


def numbers(sample):
    return pa.table(dict(zip(sample.names, sample.values.T, strict=True)) | sample.row_labels)


def vectors(sample, fixed=False):
    kind = pa.list_(pa.float32(), len(sample.names) if fixed else -1)
    return pa.table({"vector": pa.array(list(sample.values), kind)} | sample.row_labels)


def parquet(table):
    pq.write_table(table, "data.parquet", row_group_size=11)
    return str(Path("data.parquet").absolute())


def parquet_folder(table):
    Path("data").mkdir()
    for number, part in enumerate([table[:7], table[7:]]):
        pq.write_table(part, f"data/part-{number}.parquet")
    return "data"


def arrow_file(table, writer=pa.ipc.new_file):
    with writer("data.arrow", table.schema) as sink:
        sink.write_table(table, max_chunksize=11)
    return "data.arrow"


def dask_frame(table):
    with dask.config.set({"dataframe.convert-string": False}):  # which turns vectors into text
        return dd.from_pandas(table.to_pandas(), npartitions=3)


# Each takes an Arrow table, of number columns or of vectors.
TABLE_FILES = {"Parquet": parquet, "Parquet folder": parquet_folder, "Arrow IPC file": arrow_file}
FRAMES = {
    "pandas": lambda table: table.to_pandas(),
    "Polars": pl.from_arrow,
    "Polars lazy": lambda table: pl.from_arrow(table).lazy(),
    "Arrow table": lambda table: pa.Table.from_batches(table.to_batches(11)),
    "Arrow reader": lambda table: table.to_reader(11),
    "Arrow dataset": lambda table: pyarrow.dataset.dataset(parquet(table)),
    "DuckDB": duckdb.from_arrow,
    "Dask frame": dask_frame,
}


def tables(kind, tabulate, has):
    def through(make):
        return lambda sample: make(tabulate(sample))

    files = {f"{name}{kind}": file(through(make), has) for name, make in TABLE_FILES.items()}
    return files | {f"{name}{kind}": frame(through(make), has) for name, make in FRAMES.items()}


def text(sample, name="data.csv", **options):
    numbers(sample).to_pandas().to_csv(name, index=False, **options)
    return name


def text_above_a_note(sample):
    with Path(name := text(sample)).open("a") as file:
        file.write("Source: a survey\n")
    return name


def lists_in_text(sample):
    vectors(sample).to_pandas().assign(vector=sample.values.tolist()).to_csv(
        "data.csv", index=False
    )
    return "data.csv"


def json_lines(table):
    lines = (json.dumps(row, default=str) + "\n" for row in table.to_pylist())
    Path("data.jsonl").write_text("".join(lines))
    return "data.jsonl"


def text_in_a_dialect(sample):
    table = numbers(sample).to_pandas().to_csv(index=False, sep=";", decimal=",")
    Path("data.txt").write_text(f"Zählung;1\n{table}", encoding="cp1252")
    return "data.txt"


def turned(sample):
    return pd.DataFrame(sample.values.T, pd.Index(sample.names, name="gene")).add_prefix("s")


def turned_text(sample):
    turned(sample).to_csv("data.csv")
    return "data.csv"


def pandas_store(sample):
    table = numbers(sample).to_pandas()
    table.to_hdf("data.h5", key="frame", format="table", data_columns=list(sample.row_labels))
    return "data.h5"


def as_bytes(labels):
    return {
        name: each.astype("S") if each.dtype.kind == "U" else each for name, each in labels.items()
    }


def compound(sample):
    columns = dict(zip(sample.names, sample.values.T, strict=True)) | as_bytes(sample.row_labels)
    return write_hdf5("data.h5", np.rec.fromarrays(columns.values(), names=list(map(str, columns))))


def hdf5(sample):
    for name, labels in as_bytes(sample.row_labels | sample.column_labels).items():
        write_hdf5("data.h5", labels, name)
    return write_hdf5("data.h5", sample.values, chunks=(7, 9), **makers.GZIP)


def zarr_group(sample):
    group = zarr.open_group("data.zarr", mode="w")
    group.create_array("X", data=sample.values, chunks=(8, 24), shards=(16, 48))
    for name, labels in (sample.row_labels | sample.column_labels).items():
        kind = str if labels.dtype.kind == "U" else labels.dtype
        group.create_array(name, shape=labels.shape, dtype=kind)[...] = labels
    return "data.zarr"


def loom(sample):
    with h5py.File("data.loom", "w") as stored:
        stored["matrix"] = sample.values.T
        for name, labels in as_bytes({"Gene": sample.names} | sample.column_labels).items():
            stored[f"row_attrs/{name}"] = labels
        cells = {"CellID": np.arange(len(sample.values)).astype("U")}
        for name, labels in as_bytes(cells | sample.row_labels).items():
            stored[f"col_attrs/{name}"] = labels
    return "data.loom"


def data_array(sample):
    coordinates = {name: ("case", each) for name, each in sample.row_labels.items()}
    coordinates |= {name: ("gene", each) for name, each in sample.column_labels.items()}
    coordinates["gene"] = sample.names
    return xr.DataArray(sample.values, coordinates, ("case", "gene"), name="X")


def cube(sample):
    """Spread the rows over two axes, on either side of the columns."""
    flat = data_array(sample).coarsen(case=3).construct(case=("y", "x"))
    return flat.transpose("y", "gene", "x")


def two_variables(sample):
    labels = {name: ("case", each) for name, each in sample.row_labels.items()}
    u, v = ((("case", "cell"), half) for half in np.hsplit(sample.values, 2))
    return xr.Dataset({"u": u, "v": v}, labels)


def netcdf(make, engine="h5netcdf"):
    def write(sample):
        make(sample).to_netcdf("data.nc", engine=engine)
        return "data.nc"

    return write


def xarray_zarr(sample):
    data_array(sample).to_zarr("data.zarr", consolidated=False, zarr_format=2)
    return "data.zarr"


def cells(sample, kind=scipy.sparse.csr_matrix):
    obs = pd.DataFrame(sample.row_labels, [f"c{row}" for row in range(len(sample.values))])
    return anndata.AnnData(
        kind(sample.values), obs, pd.DataFrame(sample.column_labels, sample.names)
    )


def h5ad(sample, kind=scipy.sparse.csr_matrix):
    cells(sample, kind).write_h5ad("data.h5ad")
    return str(Path("data.h5ad").absolute())


def h5ad_layer(sample):
    annotated = cells(sample, np.array)
    annotated.layers["counts"], annotated.X = annotated.X, np.ones_like(sample.values)
    annotated.write_h5ad("data.h5ad")
    return "data.h5ad"


def anndata_zarr(sample):
    cells(sample).write_zarr("data.zarr")
    return "data.zarr"


def tenx(sample):
    with h5py.File(makers.tenx(sample.values), "a") as stored:
        stored["matrix/features/name"][...] = sample.names.astype("S")
    return "data.h5"


def matrix_market(sample):
    return makers.tenx_folder(sample.values.astype(int), "data", names=list(sample.names))


def npz(values):
    np.savez_compressed("data.npz", values)
    return "data.npz"


def scipy_npz(values):
    scipy.sparse.save_npz("data.npz", scipy.sparse.csr_array(values))
    return "data.npz"


def safetensors(values):
    entry = {"dtype": "F32", "shape": values.shape, "data_offsets": [0, values.nbytes]}
    header = json.dumps({"X": entry}).encode()
    stored = len(header).to_bytes(8, "little") + header + values.tobytes()
    Path("data.safetensors").write_bytes(stored)
    return "data.safetensors"


def masked(values):
    return np.ma.array(np.nan_to_num(values, nan=7, posinf=np.inf), mask=np.isnan(values))


def stream_of_frames(sample):
    table = numbers(replace(sample, row_labels={})).to_pandas()
    return iter([table[:7], table[7:].iloc[:, ::-1]])


DIALECT = {"delimiter": ";", "decimal": ",", "encoding": "cp1252", "skip_rows": 1, "header": True}
TWO_AXES = {"sample_axes": ["y", "x"]}

DOORS = {
    **tables("", numbers, TABLE),
    **tables(" of vectors", vectors, VECTORS),
    "Parquet of fixed lists": file(lambda sample: parquet(vectors(sample, fixed=True)), VECTORS),
    "Arrow IPC stream": file(lambda sample: arrow_file(numbers(sample), pa.ipc.new_stream), TABLE),
    "Arrow array": held(lambda sample: vectors(sample, fixed=True)["vector"], BARE),
    "CSV": file(text, TABLE),
    "TSV, compressed": file(partial(text, name="data.tsv.gz", sep="\t"), TABLE),
    "CSV in a dialect": file(text_in_a_dialect, TABLE, **DIALECT),
    "CSV above a note": file(text_above_a_note, TABLE, skip_footer=1),
    "CSV of vectors": file(lists_in_text, VECTORS),
    "JSON Lines": file(lambda sample: json_lines(numbers(sample)), TABLE),
    "JSON Lines of vectors": file(lambda sample: json_lines(vectors(sample)), VECTORS),
    "CSV, turned": file(turned_text, {GAPS, NAMES}, sample_axes=[1]),
    "pandas, turned": held(turned, {GAPS, NAMES}, sample_axes=[1]),
    "HDFStore": file(pandas_store, TABLE),
    "compound HDF5": file(compound, TABLE),
    "HDF5": file(hdf5, UNNAMED, dataset="X"),
    "h5py dataset": held(lambda sample: h5py.File(Path(hdf5(sample)).absolute())["X"], UNNAMED),
    "Zarr": file(zarr_group, UNNAMED, dataset="X"),
    "zarr array": held(lambda sample: zarr.open(Path(zarr_group(sample)).absolute())["X"], UNNAMED),
    "NetCDF 4": file(netcdf(data_array), LABELLED),
    "NetCDF 3": file(netcdf(data_array, "scipy"), LABELLED),
    "NetCDF cube": file(netcdf(cube), LABELLED, **TWO_AXES),
    "NetCDF variables": file(netcdf(two_variables), VECTORS, variables=["u", "v"]),
    "xarray Zarr": file(xarray_zarr, LABELLED),
    "DataArray": frame(data_array, LABELLED),
    "DataArray, turned": frame(lambda sample: data_array(sample).T, LABELLED, sample_axes=["case"]),
    "DataArray of Dask": frame(lambda sample: data_array(sample).chunk(case=11), LABELLED),
    "cube": frame(cube, LABELLED, **TWO_AXES),
    "cube of Dask": frame(lambda sample: cube(sample).chunk(y=5), LABELLED, **TWO_AXES),
    "Dataset": frame(two_variables, VECTORS, variables=["u", "v"]),
    "h5ad CSR": file(h5ad, LABELLED),
    "h5ad CSC": file(partial(h5ad, kind=scipy.sparse.csc_matrix), LABELLED),
    "h5ad layer": file(h5ad_layer, LABELLED, dataset="layers/counts"),
    "AnnData Zarr": file(anndata_zarr, LABELLED),
    "AnnData": frame(cells, LABELLED),
    "AnnData, backed": frame(lambda sample: anndata.read_h5ad(h5ad(sample), backed="r"), LABELLED),
    "loom": file(loom, LABELLED),
    "10x": file(tenx, {NAMES}),
    "Matrix Market": file(matrix_market, {NAMES}),
    "MATLAB": file(bare(makers.matlab), BARE),
    "MATLAB sparse": file(bare(partial(makers.matlab, sparse=True)), BARE),
    "npy": file(bare(partial(write_npy, "data.npy")), BARE),
    "npz": file(bare(npz), BARE),
    "SciPy npz": file(bare(scipy_npz), BARE),
    "safetensors": file(bare(safetensors), BARE),
    "Zarr array": file(bare(partial(write_zarr, "data.zarr", chunks=(11, 20))), BARE),
    "ndarray": held(bare(np.array), BARE),
    "masked array": held(bare(masked), BARE),
    "SciPy CSR": held(bare(scipy.sparse.csr_array), BARE),
    "SciPy CSC": held(bare(scipy.sparse.csc_matrix), BARE),
    "Dask array": held(bare(partial(da.from_array, chunks=(11, 20))), BARE),
    "stream": held(bare(lambda values: iter(np.split(values, [7, 8]))), {STREAM, GAPS}),
    "stream of frames": held(stream_of_frames, {STREAM, GAPS, NAMES}),
}
