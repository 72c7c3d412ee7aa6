"""PyTables stores booleans as bitfields of one bit, which h5py cannot convert to any type.

So whatever holds a bitfield is read in the file's own type, and its bytes are taken as they are.
"""

from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np
from h5py import h5s, h5t

from streampca.core.arrays import Array


def has_bitfields(dataset: h5py.Dataset) -> bool:
    return bool(dataset.id.get_type().detect_class(h5t.BITFIELD)) and not dataset.dtype.hasobject


def read_box(dataset: h5py.Dataset, corner: Sequence[int], lengths: Sequence[int]) -> Array:
    """Read part of a dataset that has bitfields."""
    out, stored = np.zeros(lengths, dataset.dtype), dataset.id.get_space()
    if out.size:
        stored.select_hyperslab(tuple(corner), tuple(lengths))
        dataset.id.read(h5s.create_simple(tuple(lengths)), stored, out, dataset.id.get_type())
    return out


def read_rows(dataset: h5py.Dataset, rows: slice, fields: str | list[str] | None = None) -> Array:
    """Read some rows of any dataset, or only some `fields` of those."""
    if not has_bitfields(dataset):
        return np.asarray((dataset.fields(fields) if fields else dataset)[rows])
    start, stop, _ = rows.indices(len(dataset))
    others = dataset.shape[1:]
    whole = read_box(dataset, (start, *(0 for _ in others)), (stop - start, *others))
    return whole[fields] if fields else whole


def is_set(attributes: Any, name: str) -> bool:
    """Tell whether an attribute is there and true, be it a number or a bitfield."""
    if name not in attributes:
        return False
    stored = attributes.get_id(name)
    if stored.get_type().get_class() != h5t.BITFIELD:
        return bool(attributes[name])
    value = np.zeros(stored.shape, stored.dtype)
    stored.read(value, stored.get_type())
    return bool(value.any())
