"""This module finds the names of cells and genes in AnnData, 10x Genomics and loom files."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from streampca.core.arrays import Array
from streampca.core.labels.labels import LABELS_AT_ONCE, Labels
from streampca.io.conventions.annotated import Annotations
from streampca.io.readers.store import Node, Store, joined

GENE_IDS = ("gene_ids", "gene_id", "Accession", "id", "genes")  # in AnnData, loom and 10x
_TENX_PARTS = ("data", "indices", "indptr", "shape", "features")
_LOOM_NAMES = {
    "gene": ("Gene", "var_names", "gene_names", "Accession"),
    "cell": ("CellID", "obs_names", "cell_names", "cell_id"),
}


def default_dataset(store: Store) -> str | None:
    """Return the path of the main matrix in an AnnData or loom file, or None in any other."""
    return "/X" if _is_anndata(store, "") else "/matrix" if _is_loom(store) else None


def is_in_anndata(path: str | None) -> bool:
    """Tell whether a path names one of the matrices that AnnData keeps beside X."""
    return path is not None and path.startswith(("/layers/", "/obsm/", "/raw/", "/raw."))


def annotations(store: Store, node: Node, shape: tuple[int, ...]) -> Annotations | None:
    """Describe a matrix by its file's convention, or return None if it follows none of these."""
    if len(shape) != 2:
        return None
    return _anndata(store, node) or _tenx(store, node) or _loom(store, node)


def _is_anndata(store: Store, home: str) -> bool:
    return bool(store.node(f"{home}/obs") and store.node(f"{home}/var"))


def _is_loom(store: Store) -> bool:
    return all(store.node(path) for path in ("/matrix", "/row_attrs", "/col_attrs"))


def _anndata(store: Store, node: Node) -> Annotations | None:
    home = node.parent
    while not _is_anndata(store, home):  # not always the root: MuData holds several
        if not home:
            return None
        home = home.rpartition("/")[0]
    inside = node.path.removeprefix(f"{home}/")
    tables = {"obs": f"{home}/obs"}
    if inside == "X" or inside.startswith("layers/"):
        tables["var"] = f"{home}/var"
    elif inside in ("raw/X", "raw.X"):
        tables["var"] = f"{home}/{inside[:-1]}var"
    elif not inside.startswith(("obsm/", "obsp/")):
        return None
    names = []
    for dimension, path in tables.items():
        if (table := store.node(path)) and (index := column_of(store, table, index_name(table))):
            names.append(replace(index, name=f"{dimension}_names", dimensions=(dimension,)))
    about = _annotations(store, ("obs", "var" if "var" in tables else None), 0, names, tables)
    return replace(about, is_logged=inside == "X" and bool(store.node(f"{home}/uns/log1p")))


def index_name(table: Node) -> str:
    return table.dtype.names[0] if table.dtype.names else table.text("_index") or "_index"


def _tenx(store: Store, node: Node) -> Annotations | None:
    cells = store.array(f"{node.path}/barcodes") if node.shape is None else None
    if cells is None:
        return None
    names = [store.labels(cells, dimensions=("cell",))]
    if genes := store.array(f"{node.path}/features/name") or store.array(f"{node.path}/gene_names"):
        names.append(store.labels(genes, dimensions=("feature",)))
    tables = {"feature": f"{node.path}/features", "cell": node.path}
    return _annotations(store, ("feature", "cell"), 1, names, tables)


def _loom(store: Store, node: Node) -> Annotations | None:
    if not (_is_loom(store) and (node.path == "/matrix" or node.parent == "/layers")):
        return None
    tables, names = {"gene": "/row_attrs", "cell": "/col_attrs"}, []
    for dimension, folder in tables.items():
        found = (store.array(f"{folder}/{name}") for name in _LOOM_NAMES[dimension])
        if first := next(filter(None, found), None):
            names.append(store.labels(first, dimensions=(dimension,)))
    return _annotations(store, ("gene", "cell"), 1, names, tables)


def _annotations(
    store: Store,
    dimensions: tuple[str, str | None],
    sample_axis: int,
    names: list[Labels],
    tables: Mapping[str, str],
) -> Annotations:
    """Describe a matrix. `tables` has the path of the values that lie along each dimension."""

    def find(name: str, along: tuple[str | None, ...]) -> Labels | None:
        homes = [tables[each] for each in along if each and each in tables]
        for home in (*homes, ""):
            folder, _, column = joined(home, name).rpartition("/")
            if (table := store.node(folder or "/")) and (found := column_of(store, table, column)):
                own = tuple(each for each, place in tables.items() if place == folder)
                return replace(found, name=column, dimensions=own)
        return next((each for each in names if each.name == name), None)

    genes = dimensions[1 - sample_axis]
    table = store.node(tables[genes]) if genes else None
    ids = (
        next(filter(None, (column_of(store, table, name) for name in GENE_IDS)), None)
        if table
        else None
    )
    return Annotations(
        dimensions=dimensions,
        sample_axis=sample_axis,
        coordinates=names,
        find=find,
        findable=lambda: (name for path in tables.values() for name in _column_names(store, path)),
        ids=ids and replace(ids, dimensions=(genes,)),
    )


def _column_names(store: Store, path: str) -> list[str]:
    if not (table := store.node(path)):
        return []
    names = store.names_in(path) if table.shape is None else table.dtype.names or ()
    return [name for name in names if name[0] != "_" and name not in _TENX_PARTS]


def column_of(store: Store, table: Node, name: str) -> Labels | None:
    """Return a column of a data frame, in any of the layouts that AnnData has had."""
    if table.shape is not None:
        if name not in (table.dtype.names or ()):
            return None
        categories = store.array(f"{table.parent}/uns/{name}_categories")
        return _categorical(store, store.labels(table, name), categories)
    path = joined(table.path, name)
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
