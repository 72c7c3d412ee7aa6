"""The writer of HDF5, which follows NetCDF 4's conventions and so serves for both formats."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np

from streampca.core.labels.labels import LABELS_AT_ONCE, TEXT, Labels, in_step
from streampca.io.writers.writer import Coordinates, FlatWriter, Headings, Layout, is_dimension
from streampca.storage.disk import sync
from streampca.storage.targets import Target

_METADATA_CACHE_BYTES = 1 << 20  # text passes through it


class Hdf5Writer(FlatWriter):
    """Writer that lays the file out with h5py, and then fills its arrays as plain bytes."""

    @classmethod
    def create(cls, target: Target, work: Path, layout: Layout, headings: Headings) -> Self:
        coordinates = Coordinates.of(layout, headings)
        with laid_out(target.staged(work), layout) as file:
            array = create_flat(file, layout.name, layout.stored_shape, layout.dtype)
            array.attrs.update({**layout.descriptions, **coordinates.attributes})
            for variable in coordinates.variables:
                write_variable(file, variable)
            if projection := coordinates.projection:
                file.create_dataset(projection.name, data=np.int32(0)).attrs.update(
                    projection.attributes
                )
            for axis, name, length in zip(
                array.dims, coordinates.dimensions, layout.stored_shape, strict=True
            ):
                axis.attach_scale(_scale(file, name, length))
            for name in layout.limits:
                measure = create_flat(file, name, layout.samples, "<f8")
                measure.attrs.update(layout.measure_attributes(name))
                for axis, along in zip(measure.dims, coordinates.dimensions, strict=False):
                    axis.attach_scale(file[along])
            for variable in coordinates.variables:
                if not is_dimension(variable):
                    for index, dimension in enumerate(variable.dimensions):
                        file[variable.name].dims[index].attach_scale(file[dimension])
        if coordinates.variables:
            sync(target.staged(work))  # a checkpoint's checksum vouches only for the array
        return cls.reopen(target, work, layout)

    @classmethod
    def reopen(cls, target: Target, work: Path, layout: Layout) -> Self:
        with target.staged(work).open("rb") as raw, h5py.File(raw, "r") as file:
            array = file[layout.name]
            layout.check_same(array.shape, array.dtype)
            offsets = {key: file[name].id.get_offset() or 0 for key, name in layout.arrays.items()}
            return cls(layout, target.staged(work), offsets)


@contextmanager
def laid_out(path: Path, layout: Layout) -> Iterator[h5py.File]:
    """Create a file with the layout's attributes, which holds little of its metadata in memory."""
    # Through a Python file, a full disk is an OSError and HDF5 takes no lock of its own.
    with path.open("w+b") as raw, h5py.File(raw, "w", track_order=True) as file:
        cache = file.id.get_mdc_config()
        cache.set_initial_size = True
        cache.initial_size = cache.min_size = cache.max_size = _METADATA_CACHE_BYTES
        file.id.set_mdc_config(cache)
        file.attrs.update(layout.attributes)
        yield file


def create_flat(file: h5py.File, name: str, shape: tuple[int, ...], dtype: Any) -> h5py.Dataset:
    """Create a contiguous dataset and allocate it at once, so that it has an offset to write at."""
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    return file.create_dataset(name, shape, dtype, dcpl=properties, fill_time="never")


def write_variable(file: h5py.Group, variable: Labels) -> None:
    """Write labels that have no mask, a block at a time."""
    is_text, start = variable.dtype == TEXT, 0
    dtype = h5py.string_dtype() if is_text else variable.dtype
    dataset = file.create_dataset(variable.name, variable.shape, dtype)
    dataset.attrs.update(variable.attributes)
    blocks = (each for (each,) in in_step([variable], LABELS_AT_ONCE))
    for block in blocks if variable.shape[1:] == () else variable.blocks():
        if is_text:  # HDF5 ends its strings with a null, and so cannot hold one
            block = np.frompyfunc(lambda text: text.replace("\0", "\\0"), 1, 1)(block)
        dataset[start : start + len(block)] = np.ma.getdata(block)
        start += len(block)


def _scale(file: h5py.File, name: str, length: int) -> h5py.Dataset:
    """Make the dimension scale `name`, from the coordinate of that name if there is one."""
    if name in file:
        file[name].make_scale(name)
    else:  # This is how NetCDF names a dimension that has no coordinate. It stores no values.
        bare = f"This is a netCDF dimension but not a netCDF variable.{length:10}"
        file.create_dataset(name, (length,), "f4").make_scale(bare)
    return file[name]
