"""This module finds the `Matrix` that the user means in a store, by the store's conventions."""

from dataclasses import replace
from functools import partial

from streampca.core.arrays import check_numbers
from streampca.errors import InputError
from streampca.io.conventions import cf, single_cell
from streampca.io.conventions.annotated import Annotations, array_matrix
from streampca.io.conventions.data_frames import frame_at
from streampca.io.conventions.sparse_groups import SparseGroup
from streampca.io.readers import catalog
from streampca.io.readers.catalog import Listed
from streampca.io.readers.hdf5 import hdf5_tables
from streampca.io.readers.limits import check_depth
from streampca.io.readers.matrix import Matrix, Reading
from streampca.io.readers.store import Node, Store


def list_arrays(store: Store) -> list[Listed]:
    """List a store's arrays by name, with one entry for each sparse matrix and each table."""
    arrays = store.listing()
    groups = dict.fromkeys(array.name.rpartition("/")[0] for array in arrays)
    for node in filter(None, (store.node(path or "/") for path in groups)):
        whole = SparseGroup.at(store, node) or hdf5_tables.pandas_frame(store, node)
        if whole:
            entry = whole.listed(arrays)
            arrays = [array for array in arrays if not whole.holds(array.name)] + [entry]
    return sorted(arrays, key=lambda array: array.name)


def open_matrix(store: Store, reading: Reading) -> Matrix:
    """Describe the table, sparse matrix or dense array that `reading` chooses in a store."""
    node = _chosen(store, reading)
    return replace(matrix_at(store, node, reading), takes_dataset=node.path != "/")


def matrix_at(store: Store, node: Node, reading: Reading) -> Matrix:
    """Describe one node of a store, by the conventions that the store follows."""
    name = store.name_of(node)
    if table := hdf5_tables.table_at(store, node, reading) or frame_at(store, node, reading):
        return table
    if sparse := SparseGroup.at(store, node):
        shape: tuple[int, ...] = sparse.shape
    elif node.shape is None:
        raise catalog.not_found(node.path, list_arrays(store), store.place)
    else:
        shape = node.shape
        check_numbers(shape, node.dtype, name)
    opener = sparse.open if sparse else partial(store.sources, node)
    about = (
        reading.about
        or single_cell.annotations(store, node, shape)
        or _matlab_annotations(store, node, shape)
        or cf.annotations(store, node, len(shape))
    )
    return array_matrix(name, shape, about, opener, reading)


def _chosen(store: Store, reading: Reading) -> Node:
    """Return the node that holds the data.

    That is the first of: the root if it is an array, the dataset that the user named, the one that
    the model was fitted on, a single-cell format's default, and the only likely matrix.
    """
    options = reading.options
    if root := store.array("/"):
        return root  # there is nothing to choose from, so it can be stacked with other files
    if options.dataset:
        check_depth(options.dataset, store.place)
        if node := store.node("/" + options.dataset.strip("/")):
            return node
        raise catalog.not_found(options.dataset, list_arrays(store), store.place)
    for path in filter(None, (reading.preferred, single_cell.default_dataset(store))):
        if node := store.node(path):
            return node
        if single_cell.is_in_anndata(path) and single_cell.default_dataset(store):
            raise InputError(
                f"{store.place} has no {path}, which the model was fitted on. Name the matrix that "
                "stands for it with --dataset."
            )

    arrays = list_arrays(store)
    nodes = [node for array in arrays if (node := store.node(array.name))]
    aside = cf.supporting(store, nodes) | {node.path for node in nodes if _is_matlab_clutter(node)}
    aside |= {"/" + name.strip("/") for name in (*reading.named, *reading.aside) if name}
    path = catalog.choose(arrays, aside, store.place)
    return next(node for node in nodes if node.path == path)


def _is_matlab_clutter(node: Node) -> bool:
    """Tell whether a node is one of MATLAB's matrices that cannot be the data.

    MATLAB makes a matrix of everything: text, scalars, and the insides of its cell arrays.
    """
    kind = node.text("MATLAB_class")
    thin = node.shape is not None and sum(length > 1 for length in node.shape) < 2
    return node.path.startswith("/#") or kind == "char" or bool(kind and thin)


def _matlab_annotations(store: Store, node: Node, shape: tuple[int, ...]) -> Annotations | None:
    """Describe the axes of a MATLAB matrix, or return None if MATLAB did not write the node."""
    kind = node.text("MATLAB_class")
    if kind is None:
        return None
    if kind == "char" or "MATLAB_object_decode" in node.attributes:
        raise InputError(
            f"{store.name_of(node)} is a MATLAB {kind}, not a matrix of numbers. Name one with "
            "--dataset."
        )
    # MATLAB is column-major, so HDF5 shows its axes in reverse.
    rank = len(shape)
    meanings = {axis: f"MATLAB's dimension {rank - axis}" for axis in range(rank)}
    beside = cf.annotations(store, node, rank)
    return Annotations(
        dimensions=(None,) * rank,
        sample_axis=rank - 1,
        meanings=meanings,
        find=beside.find,
        findable=beside.findable,
    )
