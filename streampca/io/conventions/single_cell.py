"""The conventions of AnnData, 10x Genomics and loom: cells, genes, frames and sparse matrices.

SciPy and MATLAB lay out a sparse matrix in the same way.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from streampca.core.arrays import Array
from streampca.core.labels.labels import LABEL_BYTES, LABELS_AT_ONCE, Labels
from streampca.errors import InputError
from streampca.io.conventions.store import Node, Store, join_path
from streampca.io.copying import copy_to_scratch
from streampca.io.labelled import (
    NUMBERS,
    ROW_LABELS,
    Declared,
    Deferred,
    Field,
    LabelledArray,
    Listed,
    Opened,
    Rows,
    Table,
    Taken,
)
from streampca.io.sources.source import Axes, Source, stamp_in
from streampca.io.sources.sparse import by_rows, sparse_source
from streampca.storage.disk import Scratch
from streampca.storage.places import Watched

PCA_SCORES = "/obsm/X_pca"
UNREAD = "sparse, in a layout that is not read"
CELL_NAMES = ("obs_names", "barcodes", "CellID", "cell_names", "cell_id")
GENE_IDS = ("gene_ids", "gene_id", "Accession", "id", "genes")  # in AnnData, loom and 10x
_TENX_PARTS = ("data", "indices", "indptr", "shape", "features")
_SPARSE_VECTORS = ("indptr", "indices", "data")
_MATLAB_SPARSE_VECTORS = ("jc", "ir", "data")
_LOOM_NAMES = {
    "gene": ("Gene", "var_names", "gene_names", "Accession"),
    "cell": ("CellID", "obs_names", "cell_names", "cell_id"),
}

_LARGEST_LOG = 20  # about that of a million, in base 2


def is_in_anndata(path: str | None) -> bool:
    """Tell whether a path names one of the matrices that AnnData keeps beside X."""
    return path is not None and path.startswith(("/layers/", "/obsm/", "/raw/", "/raw."))


def annotated_anndata(
    array: LabelledArray, store: Store, node: Node, root: str
) -> LabelledArray | None:
    """Name the axes of a matrix in the AnnData at `root`, or return None if it has no cells."""
    inside = node.path.removeprefix(f"{root}/")
    tables = {"obs": f"{root}/obs"}
    if inside == "X" or inside.startswith("layers/"):
        tables["var"] = f"{root}/var"
    elif inside in ("raw/X", "raw.X"):
        tables["var"] = f"{root}/{inside[:-1]}var"
    elif not inside.startswith(("obsm/", "obsp/")):
        return None
    names = []
    for dimension, path in tables.items():
        if (table := store.node(path)) and (index := _column_of(store, table, _index_name(table))):
            names.append(replace(index, name=f"{dimension}_names", dimensions=(dimension,)))
    if node.path == PCA_SCORES and stamp_in((store.node("/") or node).attributes):  # so it is ours
        cells = store.node(tables["obs"]) or node
        carried = ((name, _column_of(store, cells, name)) for name in store.names_in(cells.path))
        names = [
            replace(each, name=key, dimensions=("obs",))
            for key, each in carried
            if each and key[0] != "_"
        ]
    array = _with_tables(
        array, store, ("obs", "var" if "var" in tables else None), 0, names, tables
    )
    values = node.path if node.shape is not None else f"{node.path}/data"
    has_log1p = bool(store.node(f"{root}/uns/log1p"))
    is_logged = partial(
        seems_logged, inside, has_log1p, lambda: next(store.blocks(values, None), ())
    )
    has_own_pca = bool(store.node(f"{root}/uns/pca"))
    declared = replace(array.declared, is_logged=is_logged, has_own_pca=has_own_pca)
    return replace(array, declared=declared)


def seems_logged(path: str, has_log1p: bool, first_values: Callable[[], Any]) -> bool:
    """Tell whether the matrix at `path` in an AnnData is logged.

    `uns/log1p` says that X is. The raw matrix and the layers may have been put aside before that or
    after, so they count as logged if they start with fractions and with no large value.
    """
    if not (has_log1p and path.startswith(("raw", "layers/"))):
        return has_log1p and path == "X"
    values = np.nan_to_num(np.asarray(first_values(), np.float64))
    return bool((values % 1).any() and values.max() < _LARGEST_LOG)


def _index_name(table: Node) -> str:
    return table.dtype.names[0] if table.dtype.names else table.text("_index") or "_index"


def annotated_tenx(array: LabelledArray, store: Store, node: Node) -> LabelledArray | None:
    """Name the axes of a sparse group, or return None if it has no barcodes."""
    cells = store.array(f"{node.path}/barcodes")
    if cells is None:
        return None
    names = [store.labels(cells, dimensions=("cell",))]
    if genes := store.array(f"{node.path}/features/name") or store.array(f"{node.path}/gene_names"):
        names.append(store.labels(genes, dimensions=("feature",)))
    tables = {"feature": f"{node.path}/features", "cell": node.path}
    return _with_tables(array, store, ("feature", "cell"), 1, names, tables)


def annotated_loom(array: LabelledArray, store: Store) -> LabelledArray:
    """Name the genes and cells of a loom file's main matrix, or of one of its layers."""
    tables, names = {"gene": "/row_attrs", "cell": "/col_attrs"}, []
    for dimension, folder in tables.items():
        found = (store.array(f"{folder}/{name}") for name in _LOOM_NAMES[dimension])
        if first := next(filter(None, found), None):
            names.append(store.labels(first, dimensions=(dimension,)))
    return _with_tables(array, store, ("gene", "cell"), 1, names, tables)


def _with_tables(
    array: LabelledArray,
    store: Store,
    dimensions: tuple[str, str | None],
    sample_axis: int,
    names: list[Labels],
    tables: Mapping[str, str],
) -> LabelledArray:
    """Name a matrix's axes. `tables` has the path of the values along each dimension."""

    def find(name: str, along: tuple[str | None, ...]) -> Labels | None:
        folders = [tables[each] for each in along if each and each in tables]
        for start in (*folders, ""):
            folder, _, column = join_path(start, name).rpartition("/")
            if (table := store.node(folder or "/")) and (found := _column_of(store, table, column)):
                own = tuple(each for each, place in tables.items() if place == folder)
                return replace(found, name=column, dimensions=own)
        return next((each for each in names if each.name == name), None)

    genes = dimensions[1 - sample_axis]
    table = store.node(tables[genes]) if genes else None
    ids = (
        next(filter(None, (_column_of(store, table, name) for name in GENE_IDS)), None)
        if table
        else None
    )
    return replace(
        array,
        dimensions=dimensions,
        sample_axis=sample_axis,
        coordinates=names,
        find=find,
        findable=lambda: (name for path in tables.values() for name in _column_names(store, path)),
        declared=Declared(column_ids=ids and replace(ids, dimensions=(genes,))),
    )


def _column_names(store: Store, path: str) -> list[str]:
    if not (table := store.node(path)):
        return []
    names = store.names_in(path) if table.shape is None else table.dtype.names or ()
    return [name for name in names if name[0] != "_" and name not in _TENX_PARTS]


def _column_of(store: Store, table: Node, name: str) -> Labels | None:
    """Return a column of a data frame, in any of the layouts that AnnData has had."""
    if table.shape is not None:
        if name not in (table.dtype.names or ()):
            return None
        categories = store.array(f"{table.parent}/uns/{name}_categories")
        return _categorical(store, store.labels(table, name), categories)
    path = join_path(table.path, name)
    if values := store.array(path):
        categories = store.array(f"{table.path}/__categories/{name}")
        return _categorical(store, store.labels(values), categories)
    if codes := store.array(f"{path}/codes"):
        categories = store.array(f"{path}/categories") or store.array(f"{path}/categories/values")
        return _categorical(store, store.labels(codes), categories)
    values, mask = store.array(f"{path}/values"), store.array(f"{path}/mask")
    return _nullable(store.labels(values), store.labels(mask)) if values and mask else None


def _categorical(store: Store, codes: Labels, categories: Node | None) -> Labels:
    if categories is None:
        return codes
    meanings = store.labels(categories)

    def blocks() -> Iterator[Array]:
        table = np.append(meanings.values(), np.zeros(1, meanings.dtype))  # -1 stands for none
        return (np.ma.array(table[block], mask=block < 0) for block in codes.blocks())

    return replace(codes, dtype=meanings.dtype, blocks=blocks, are_categories=True)


def _nullable(values: Labels, mask: Labels) -> Labels:
    def blocks() -> Iterator[Array]:
        both = (each.in_blocks_of(LABELS_AT_ONCE) for each in (values, mask))
        return (
            np.ma.array(block, mask=np.ma.getdata(absent))
            for block, absent in zip(*both, strict=True)
        )

    return replace(values, blocks=blocks)


def frame_at(store: Store, group: Node) -> LabelledArray | None:
    """Describe the data frame that a group holds, or return None if it holds none."""
    is_frame = group.text("encoding-type") == "dataframe"
    return _StoredFrame(store, group).as_array() if is_frame else None


class _StoredFrame(Table):
    """A data frame as AnnData stores it, with one array for each column."""

    def __init__(self, store: Store, group: Node) -> None:
        order = np.ravel(group.attributes.get("column-order", []))
        names = [each.decode() if isinstance(each, bytes) else str(each) for each in order]
        found = {each: _column_of(store, group, each) for each in (*names, _index_name(group))}
        if not all(found.values()):
            raise ValueError("it lacks a column that it lists")
        *columns, index = (replace(each, name=key) for key, each in found.items() if each)
        index = replace(index, name="obs_names" if index.name == "_index" else index.name)

        def holds(column: Labels) -> str:
            if store.node(join_path(group.path, f"{column.name}/codes")):
                return "categories"
            return NUMBERS if column.dtype.kind in "biuf" else "text"

        self.name, self.rows = store.name_of(group), index.shape[0]
        self.fields = [*(Field(c.name, holds(c)) for c in columns), Field(index.name, ROW_LABELS)]
        self._columns, self._path, self._file = (
            [*columns, index],
            group.path,
            Watched.of(store.place),
        )

    def read(self, taken: Taken, label_places: Sequence[int], scratch: Scratch) -> Rows:
        def one_after_another() -> Iterator[Array]:
            for column in (self._columns[place] for place in taken.places):
                if column.shape != (self.rows,):
                    raise ValueError(f"its column {column.name} has another length than its index")
                for block in column.blocks():
                    yield np.ma.filled(block.astype(np.float64), np.nan)[:, None]

        scratch.reserve(self.name, LABEL_BYTES, 1)
        stored = {
            "address": self._file.place.address,
            "dataset": self._path,
            "watched": (self._file,),
        }
        (flat,) = copy_to_scratch(one_after_another(), 1, scratch, self.name, **stored)
        source = replace(flat, shape=(self.rows or 0, taken.width), order="F")
        return Rows([source], [self._columns[place] for place in label_places])


@dataclass(frozen=True)
class SparseGroup:
    """A group that holds the three vectors of a CSR or CSC matrix."""

    store: Store
    group: Node
    vectors: tuple[Node, ...]  # pointers, indices and values
    shape: tuple[int, int]
    compressed_axis: int | None  # the axis that the pointers run over, if the file tells
    is_readable: bool = True  # whether it has its shape where we look, as h5Seurat and BIOM do not

    @classmethod
    def at(cls, store: Store, group: Node) -> "SparseGroup | None":
        """Return the sparse matrix that a group holds, or None if it holds none."""
        names = _MATLAB_SPARSE_VECTORS if "MATLAB_sparse" in group.attributes else _SPARSE_VECTORS
        found = (store.array(join_path(group.path, name)) for name in names if group.shape is None)
        vectors = tuple(node for node in found if node and len(node.shape or ()) == 1)
        if len(vectors) < len(names):
            return None
        lines, attributes = (vectors[0].shape or (1,))[0] - 1, group.attributes
        if names == _MATLAB_SPARSE_VECTORS:
            return cls(store, group, vectors, (lines, int(attributes["MATLAB_sparse"])), 0)
        kind = group.text("encoding-type") or group.text("h5sparse_format") or ""
        axis = {"csr": 0, "csc": 1}.get(kind[:3])
        shape = attributes.get("shape", attributes.get("h5sparse_shape"))
        if shape is None and (stored := store.array(join_path(group.path, "shape"))):
            shape = store.labels(stored).values()
            if store.array(join_path(group.path, "barcodes")):  # 10x Genomics: features by cells
                axis = 1
        rows, columns = (lines, 0) if shape is None else map(int, shape)
        if axis is None and (rows == lines) != (columns == lines) and shape is not None:
            axis = int(columns == lines)
        return cls(store, group, vectors, (rows, columns), axis, shape is not None)

    def holds(self, path: str) -> bool:
        return any(vector.path == path for vector in self.vectors)

    def listed(self, arrays: Sequence[Listed]) -> Listed:
        """Return one entry to stand for the three vectors, which are among `arrays`."""
        values = next(array for array in arrays if array.name == self.vectors[2].path)
        if not self.is_readable:
            return replace(
                values, name=self.group.path, shape=(None, None), dtype=UNREAD, chunks=None
            )
        kind = {0: "CSR", 1: "CSC", None: "sparse"}[self.compressed_axis]
        encoding = ", ".join(filter(None, (kind, f"{values.shape[0]:,} values", values.encoding)))
        return replace(
            values, name=self.group.path, shape=self.shape, chunks=None, encoding=encoding
        )

    def open(self, axes: Axes) -> Opened:
        name = self.store.name_of(self.group)
        if self.compressed_axis is None:
            raise InputError(
                f"{name} is sparse, but does not say its shape and whether it is CSR or CSC. Give "
                "it the attributes `shape` and `encoding-type`, as AnnData does."
            )
        vectors = [self.store.sources(node, Axes(node.shape or ())) for node in self.vectors]
        if any(len(parts) > 1 for parts in vectors):
            raise InputError(f"{name} is sparse, and made of virtual datasets. Give their sources.")
        stored = [parts[0] for parts in vectors]
        return open_sparse(name, self.shape, stored, self.compressed_axis, axes)


def open_sparse(
    name: str, shape: tuple[int, int], vectors: Sequence[Source], compressed_axis: int, axes: Axes
) -> Opened:
    """Open a matrix from its pointers, indices and values.

    One that is compressed along its columns has to be converted to rows first, in scratch space.
    """
    stored = sparse_source(name, shape[::-1] if compressed_axis else shape, *vectors)
    return (
        [stored]
        if axes.sample == (compressed_axis,)
        else Deferred.converting(lambda scratch: [by_rows(stored, scratch)])
    )
