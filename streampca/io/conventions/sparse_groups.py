"""This module finds groups that hold a sparse matrix, as AnnData, 10x or MATLAB lay it out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from streampca.errors import InputError
from streampca.io.conventions.store import Node, Store, joined
from streampca.io.labelled import Deferred, Listed, Opened
from streampca.io.sources.source import Axes, Source
from streampca.io.sources.sparse import by_rows, sparse_source

_USUAL = ("indptr", "indices", "data")
_MATLAB = ("jc", "ir", "data")


@dataclass(frozen=True)
class SparseGroup:
    """A sparse group holds the three vectors of a CSR or CSC matrix."""

    store: Store
    group: Node
    vectors: tuple[Node, ...]  # pointers, indices and values
    shape: tuple[int, int]
    compressed_axis: int | None  # the axis that the pointers run over, if the file tells

    @classmethod
    def at(cls, store: Store, group: Node) -> "SparseGroup | None":
        """Return the sparse matrix that a group holds, or None if it holds none."""
        names = _MATLAB if "MATLAB_sparse" in group.attributes else _USUAL
        found = (store.array(joined(group.path, name)) for name in names if group.shape is None)
        vectors = tuple(node for node in found if node and len(node.shape or ()) == 1)
        if len(vectors) < len(names):
            return None
        lines, attributes = (vectors[0].shape or (1,))[0] - 1, group.attributes
        if names == _MATLAB:
            return cls(store, group, vectors, (lines, int(attributes["MATLAB_sparse"])), 0)
        kind = group.text("encoding-type") or group.text("h5sparse_format") or ""
        axis = {"csr": 0, "csc": 1}.get(kind[:3])
        shape = attributes.get("shape", attributes.get("h5sparse_shape"))
        if shape is None and (stored := store.array(joined(group.path, "shape"))):
            shape = store.labels(stored).values()
            if store.array(joined(group.path, "barcodes")):  # 10x Genomics: features by cells
                axis = 1
        rows, columns = (lines, 0) if shape is None else map(int, shape)
        if axis is None and (rows == lines) != (columns == lines) and shape is not None:
            axis = int(columns == lines)
        return cls(store, group, vectors, (rows, columns), axis)

    def holds(self, path: str) -> bool:
        return any(vector.path == path for vector in self.vectors)

    def listed(self, arrays: Sequence[Listed]) -> Listed:
        """Return one entry to stand for the three vectors, which are among `arrays`."""
        values = next(array for array in arrays if array.name == self.vectors[2].path)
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
