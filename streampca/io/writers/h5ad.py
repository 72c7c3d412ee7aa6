"""The writer of scores as an AnnData with no `X`, laid out as anndata's specification has it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np

from streampca.core.arrays import Array
from streampca.core.labels.labels import LABELS_AT_ONCE, TEXT, Labels, as_numbers, in_step
from streampca.core.model.affine import VALUES
from streampca.io.conventions.single_cell import CELL_NAMES, PCA_SCORES
from streampca.io.writers.hdf5 import create_flat, laid_out, write_variable
from streampca.io.writers.writer import FlatWriter, Headings, Layout, unique_names
from streampca.storage.disk import sync
from streampca.storage.targets import Target


class H5adWriter(FlatWriter):
    """Writer that puts the scores in `obsm`, and their labels and measures in `obs`."""

    holds_axes, holds_only_scores = False, True

    @classmethod
    def create(cls, target: Target, work: Path, layout: Layout, headings: Headings) -> Self:
        assert headings.annotate is not None
        genes, found = headings.annotate()
        with laid_out(target.staged(work), layout) as file:
            _tag(file, "anndata", "0.1.0")
            cells = next((each for each in headings.labels if each.name in CELL_NAMES), None)
            index = cells and _made_unique(cells)
            others = [each for each in headings.labels if each is not index]
            _write_frame(file, "obs", index, layout.shape[0], others, list(layout.limits))
            ids = [Labels.of("gene_ids", np.array(genes.ids, TEXT))] if genes.ids else []
            names = Labels.of("_index", np.array(genes.names, TEXT)) if genes.names else None
            masks = [Labels.of(name, values) for name, values in found.var.items()]
            _write_frame(file, "var", names, len(genes), ids + masks, [])
            for name, entries in {"obsm": {}, "varm": found.varm, "uns": found.uns}.items():
                _write_entry(file, name, entries)
            _tag(create_flat(file, PCA_SCORES, layout.shape, layout.dtype), "array")
            for name in layout.limits:
                measure = _tag(create_flat(file, f"obs/{name}", layout.shape[:1], "<f8"), "array")
                measure.attrs.update(layout.measure_attributes(name))
        sync(target.staged(work))  # a checkpoint's checksum vouches only for the array
        return cls.reopen(target, work, layout)

    @classmethod
    def reopen(cls, target: Target, work: Path, layout: Layout) -> Self:
        paths = {VALUES: PCA_SCORES} | {name: f"obs/{name}" for name in layout.limits}
        with target.staged(work).open("rb") as raw, h5py.File(raw, "r") as file:
            layout.check_same(file[PCA_SCORES].shape, file[PCA_SCORES].dtype)
            offsets = {key: file[path].id.get_offset() or 0 for key, path in paths.items()}
            return cls(layout, target.staged(work), offsets)


def _made_unique(names: Labels) -> Labels:
    """Number the repeats of a name, since samples share barcodes, and scanpy minds."""
    texts = _storable(replace(names, are_categories=True))
    each = chain.from_iterable(block.tolist() for block in texts.blocks())
    hashes = np.fromiter(map(hash, each), np.int64, names.shape[0])
    order = hashes.argsort(kind="stable")
    hashes.sort()
    earlier = np.empty(len(order), int)
    earlier[order] = np.arange(len(order)) - hashes.searchsorted(hashes)
    if not earlier.any():
        return names

    def blocks() -> Iterator[Array]:
        for block, counts in in_step([texts, Labels.of("", earlier)], LABELS_AT_ONCE):
            yield np.where(counts > 0, block + "-" + counts.astype(str).astype(TEXT), block)

    return _made_unique(replace(texts, name="_index", blocks=blocks))  # as A-1 may be taken


def _tag(node: Any, kind: str, version: str = "0.2.0") -> Any:
    node.attrs.update({"encoding-type": kind, "encoding-version": version})
    return node


def _write_entry(group: h5py.Group, name: str, value: Any) -> None:
    if isinstance(value, Mapping):
        inner = _tag(group.create_group(name), "dict", "0.1.0")
        for key, each in value.items():
            _write_entry(inner, key, each)
    elif value is not None:
        kind = (
            "string" if isinstance(value, str) else "array" if np.ndim(value) else "numeric-scalar"
        )
        _tag(group.create_dataset(name, data=value), kind)


def _write_frame(
    file: h5py.File,
    name: str,
    index: Labels | None,
    length: int,
    columns: Sequence[Labels],
    later: Sequence[str],
) -> None:
    """Write a frame, whose columns named in `later` are left to the caller."""
    index = index or Labels.of_range("_index", range(length))
    names = unique_names((each.name.replace("/", "_") for each in columns), [index.name, *later])
    group = _tag(file.create_group(name, track_order=True), "dataframe")
    group.attrs["_index"] = index.name
    group.attrs["column-order"] = np.array([*names, *later], h5py.string_dtype())
    for key, labels in zip([index.name, *names], [index, *columns], strict=True):
        plain = _storable(replace(labels, are_categories=True) if labels is index else labels)
        write_variable(group, replace(plain, name=key, attributes={}))
        _tag(group[key], "string-array" if plain.dtype == TEXT else "array")


def _storable(labels: Labels) -> Labels:
    """Return labels with no mask: as text, with NaN in numbers, or else as they are."""
    if labels.dtype.kind in "OM" or labels.are_categories:
        return labels.converted(lambda block: np.ma.filled(labels.as_text(block), ""), TEXT)
    has_gaps = any(map(np.ma.is_masked, labels.blocks()))
    return labels.converted(as_numbers, np.float64) if has_gaps else labels
