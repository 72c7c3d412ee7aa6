"""The array that a request means in a store, described by the store's conventions."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from streampca import wording
from streampca.core.arrays import check_numbers
from streampca.errors import InputError
from streampca.io.conventions import attributes, cf, genotypes, images, single_cell
from streampca.io.conventions.single_cell import PCA_SCORES, SparseGroup
from streampca.io.conventions.store import Node, Store, join_path
from streampca.io.labelled import (
    Declared,
    LabelledArray,
    Listed,
    Request,
    check_depth,
    contents_clause,
    not_found,
)
from streampca.io.readers import hdf5_tables


def list_store(store: Store) -> list[Listed]:
    """List a store's arrays by name, with one entry for each sparse matrix and each table."""
    arrays = store.listing()
    groups = dict.fromkeys(array.name.rpartition("/")[0] for array in arrays)
    for node in filter(None, (store.node(path or "/") for path in groups)):
        whole: SparseGroup | hdf5_tables.Hdf5Table | None = None
        if "pandas_type" in node.attributes:
            whole = hdf5_tables.pandas_frame(store, node)
        elif store.array(join_path(node.path, "data")):
            whole = SparseGroup.at(store, node)
        if whole:
            entry = whole.listed(arrays)
            arrays = [array for array in arrays if not whole.holds(array.name)] + [entry]
    return sorted(arrays, key=lambda array: array.name)


def requested_array(store: Store, request: Request) -> LabelledArray:
    """Describe the table, sparse matrix or dense array that `request` means."""
    node = _chosen(store, request)
    return replace(array_at(store, node, request), is_one_of_several=node.path != "/")


def array_at(store: Store, node: Node, request: Request) -> LabelledArray:
    """Describe one node of a store."""
    if node.dtype.kind not in "biuf" and (
        table := hdf5_tables.table_at(store, node) or single_cell.frame_at(store, node)
    ):
        return table
    if request.revision > 1 and (counts := genotypes.as_vcf_zarr(store, node)):
        return counts
    name = store.name_of(node)
    if node.shape is not None:
        check_numbers(node.shape, node.dtype, name)
        array = LabelledArray(name=name, shape=node.shape, open=partial(store.sources, node))
    elif sparse := SparseGroup.at(store, node):
        if not sparse.is_readable:
            raise _unread_layout(name)
        array = LabelledArray(name=name, shape=sparse.shape, open=sparse.open)
    else:
        raise not_found(node.path, list_store(store), store.place)
    array = (
        _as_single_cell(array, store, node)
        or _as_matlab(array, store, node, request.revision)
        or cf.annotated(array, store, node, request.revision)
    )
    if node.shape is None or request.revision < 2:
        return array
    array = attributes.with_fill(images.with_axes(array, store, node), store, node)
    return attributes.with_gains(array, store, node, request)


def _chosen(store: Store, request: Request) -> Node:
    """Return the node that holds the data.

    That is the first of: the root if it is an array, the dataset that the user named, the one that
    the model was fitted on, a single-cell format's default, an image's finest level, and the only
    likely matrix.
    """
    if root := store.array("/"):
        return root  # there is nothing to choose from, so it can be stacked with other files
    if request.name:
        check_depth(request.name, store.place)
        if node := store.node("/" + request.name.strip("/")):
            return node
        raise not_found(request.name, list_store(store), store.place)
    if (
        request.fallback == "/scores"
        and _is_anndata(store, "")
        and (own := store.array(PCA_SCORES))
    ):
        return own
    for path in filter(None, (request.fallback, _default_dataset(store))):
        if node := store.node(path):
            return node
        if single_cell.is_in_anndata(path) and _default_dataset(store):
            raise InputError(
                f"{store.place} has no {path}, which the model was fitted on. Name the matrix that "
                "stands for it with --dataset."
            )

    if finest := store.array(images.full_resolution(store) or "/"):
        return finest
    arrays = list_store(store)
    nodes = [node for array in arrays if (node := store.node(array.name))]
    aside = cf.supporting(store, nodes) | {node.path for node in nodes if _is_matlab_clutter(node)}
    aside |= {"/" + name.strip("/") for name in request.aside}
    path = _only_candidate(arrays, aside, store.place)
    return next(node for node in nodes if node.path == path)


def _default_dataset(store: Store) -> str | None:
    """Return the path of the main matrix in AnnData, loom or VCF Zarr, or None in any other."""
    if store.array(f"/{genotypes.CALLS}"):
        return f"/{genotypes.CALLS}"
    return "/X" if _is_anndata(store, "") else "/matrix" if _is_loom(store) else None


def _is_anndata(store: Store, root: str) -> bool:
    return bool(store.node(f"{root}/obs") and store.node(f"{root}/var"))


def _is_loom(store: Store) -> bool:
    return all(store.node(path) for path in ("/matrix", "/row_attrs", "/col_attrs"))


def _is_matlab_clutter(node: Node) -> bool:
    """Tell whether a node is one of MATLAB's matrices that cannot be the data.

    MATLAB makes a matrix of everything: text, scalars, and the insides of its cell arrays.
    """
    kind = node.text("MATLAB_class")
    thin = node.shape is not None and sum(length > 1 for length in node.shape) < 2
    return node.path.startswith("/#") or kind == "char" or bool(kind and thin)


def _only_candidate(arrays: Sequence[Listed], aside: Collection[str], place: object) -> str:
    """Return the name of the only array that could be the data, or refuse to guess.

    The arrays named in `aside` only describe the data, and so are not candidates.
    """
    candidates = [
        array
        for array in arrays
        if array.numeric and len(array.shape) >= 2 and array.name not in aside
    ]
    if candidates and all(each.dtype == single_cell.UNREAD for each in candidates):
        raise _unread_layout(f"{candidates[0].name} in {place}")
    if len(candidates) > 1:
        raise InputError(
            f"{place} holds more than one array that could be the data: "
            f"{wording.some(candidates)}. Name one with --dataset."
        )
    if not candidates:
        raise InputError(
            f"{place} holds no matrix of numbers that could be the data"
            f"{contents_clause(arrays)}. Give a file that does, or name one with --dataset."
        )
    return candidates[0].name


def _unread_layout(name: str) -> InputError:
    return InputError(
        f"{name} is a sparse matrix in a layout that streampca does not read, such as h5Seurat's "
        "or BIOM's. Convert it to AnnData (.h5ad) or Matrix Market."
    )


def _as_single_cell(array: LabelledArray, store: Store, node: Node) -> LabelledArray | None:
    """Name a matrix's cells and genes, or return None unless it is AnnData's, 10x's or loom's."""
    if len(array.shape) != 2:
        return None
    root = node.parent
    while root and not _is_anndata(store, root):  # not always the file's: MuData holds several
        root = root.rpartition("/")[0]
    if _is_anndata(store, root) and (
        named := single_cell.annotated_anndata(array, store, node, root)
    ):
        return named
    if node.shape is None and (named := single_cell.annotated_tenx(array, store, node)):
        return named
    if (node.path == "/matrix" or node.parent == "/layers") and _is_loom(store):
        return single_cell.annotated_loom(array, store)
    return None


def _as_matlab(
    array: LabelledArray, store: Store, node: Node, revision: int
) -> LabelledArray | None:
    """Name the axes of a MATLAB matrix, or return None if MATLAB did not write the node."""
    kind = node.text("MATLAB_class")
    if kind is None:
        return None
    if kind == "char" or "MATLAB_object_decode" in node.attributes:
        raise InputError(
            f"{store.name_of(node)} is a MATLAB {kind}, not a matrix of numbers. Name one with "
            "--dataset."
        )
    # MATLAB is column-major, so HDF5 shows its axes in reverse.
    rank, beside = len(array.shape), cf.annotated(array, store, node, revision)
    meanings = {axis: f"MATLAB's dimension {rank - axis}" for axis in range(rank)}
    return replace(
        array,
        sample_axis=rank - 1,
        find=beside.find,
        findable=beside.findable,
        declared=Declared(axis_meanings=meanings),
    )
