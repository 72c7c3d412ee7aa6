"""The writer of NumPy's `.npy` files."""

from pathlib import Path
from typing import Self

from numpy.lib import format as npy_format

from streampca.core.model.affine import VALUES
from streampca.io.writers.writer import FlatWriter, Headings, Layout
from streampca.storage.targets import Target


class NpyWriter(FlatWriter):
    """Writer of the values alone, since the format has room for only one array."""

    holds_labels = False

    @classmethod
    def create(cls, target: Target, work: Path, layout: Layout, headings: Headings) -> Self:
        header = {"descr": layout.dtype.str, "fortran_order": False, "shape": layout.stored_shape}
        with target.staged(work).open("wb") as file:
            npy_format.write_array_header_1_0(file, header)
        return cls.reopen(target, work, layout)

    @classmethod
    def reopen(cls, target: Target, work: Path, layout: Layout) -> Self:
        with target.staged(work).open("rb") as file:
            npy_format.read_magic(file)
            shape, _, dtype = npy_format.read_array_header_1_0(file)
            layout.check_same(shape, dtype)
            return cls(layout, target.staged(work), {VALUES: file.tell()})
