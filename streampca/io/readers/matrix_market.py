"""The reader of Cell Ranger's Matrix Market folders, plain or gzipped.

The entries may come in any order, so they are parsed once, and sorted into rows in scratch space.
"""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import IO

import numpy as np

from streampca import wording
from streampca.core.arrays import Array
from streampca.core.labels.labels import LABELS_AT_ONCE, TEXT, Labels
from streampca.errors import InputError
from streampca.io.labelled import (
    Declared,
    Deferred,
    LabelledArray,
    Listed,
    Opened,
    Request,
    check_shape,
)
from streampca.io.readers.text import decompressed
from streampca.io.sources.source import Axes, Source, reading
from streampca.io.sources.sparse import Entries, sorted_into_rows
from streampca.sizes import SIZES
from streampca.storage import paths
from streampca.storage.disk import Scratch
from streampca.storage.places import Place, Watched

_BANNER = re.compile(
    r"%%MatrixMarket\s+matrix\s+coordinate\s+((?:unsigned-)?integer|real)\s+general\s*", re.I
)
_ENTRY = np.dtype([("feature", "i8"), ("cell", "i8"), ("value", "f8")])
# The columns of the file of features, by the names of Cell Ranger's HDF5 files and then scanpy's.
_FEATURE_LABELS = (("id", "gene_ids"), ("name", "gene_symbols"), ("feature_type", "feature_types"))


def list_arrays(place: Place) -> list[Listed]:
    folder = _MarketFiles.at(place)
    encoding = f"Matrix Market, {folder.count:,} values"
    return [Listed.of("/", folder.shape, np.dtype(np.float64), ("feature", "cell"), None, encoding)]


def read(place: Place, request: Request) -> LabelledArray:
    folder = _MarketFiles.at(place)
    check_shape(str(place), *folder.shape[::-1])
    columns, found = folder.feature_columns(), dict[str, Labels]()
    for names, values in zip(_FEATURE_LABELS, columns, strict=False):
        found |= {name: Labels.of(name, values, dimensions=("feature",)) for name in names}
    return LabelledArray(
        name=str(place),
        shape=folder.shape,
        open=folder.open,
        dimensions=("feature", "cell"),
        sample_axis=1,
        coordinates=[folder.barcode_labels(), found.get("name", found["id"])],
        find=lambda name, _: found.get(name.rpartition("/")[2]),
        findable=lambda: [names[0] for names in _FEATURE_LABELS[: len(columns)]],
        declared=Declared(column_ids=found["id"]),
    )


@dataclass(frozen=True)
class _MarketFiles:
    """The three files of one matrix of features by cells."""

    place: Place
    matrix: Place
    features: Place
    barcodes: Place
    shape: tuple[int, int]
    count: int  # of its entries
    watched: tuple[Watched, ...]

    @classmethod
    def at(cls, place: Place) -> "_MarketFiles":
        """Find the files in a folder, or beside a matrix, as in GEO's `GSM1_matrix.mtx.gz`."""
        kinds = ("matrix.mtx",), ("features.tsv", "genes.tsv"), ("barcodes.tsv",)
        files = [_file_of(place, names) for names in kinds]
        watched = tuple(map(Watched.of, files))
        with _open(files[0]) as text:
            features, cells, count = _header(text, files[0])
        return cls(place, files[0], files[1], files[2], (features, cells), count, watched)

    def feature_columns(self) -> list[Array]:
        with _open(self.features) as text:
            rows = [line.split("\t") for line in islice(_lines(text), self.shape[0] + 1)]
        self._check_count(self.features, len(rows), self.shape[0])
        return [np.array(column, TEXT) for column in zip(*rows, strict=False)]

    def barcode_labels(self) -> Labels:
        def blocks() -> Iterator[Array]:
            with reading(self.barcodes), _open(self.barcodes) as text:
                while lines := list(islice(_lines(text), LABELS_AT_ONCE)):
                    yield np.array([line.partition("\t")[0] for line in lines], TEXT)

        shape = self.shape[1:]
        return Labels(name="barcodes", shape=shape, dtype=TEXT, blocks=blocks, dimensions=("cell",))

    def open(self, axes: Axes) -> Opened:
        def convert(scratch: Scratch) -> list[Source]:
            self._check_count(
                self.barcodes, sum(map(len, self.barcode_labels().blocks())), self.shape[1]
            )
            scratch.reserve(name, 4 * _ENTRY.itemsize * at_once, 1)
            parsed = scratch.new_file()
            with parsed.open("wb") as file:
                for block in self._parsed():
                    file.write(block.data)

            def entries() -> Iterator[Entries]:
                for start in range(0, self.count, at_once):
                    block = np.fromfile(parsed, _ENTRY, at_once, offset=start * _ENTRY.itemsize)
                    yield block[by_row] - 1, block[by_column] - 1, block["value"]

            held = _ENTRY.itemsize * at_once
            source = sorted_into_rows(name, axes.matrix_shape, entries, at_once, held, scratch)
            parsed.unlink()
            return [replace(source, address=self.place.address, watched=self.watched)]

        name, at_once = str(self.place), max(min(self.count, SIZES.market_entries_at_once), 1)
        by_row, by_column = (("feature", "cell")[axis] for axis in axes.order)
        return Deferred.converting(convert)

    def _parsed(self) -> Iterator[Array]:
        """Yield the entries, and refuse them unless they are all there and within the shape."""
        count = 0
        with _open(self.matrix) as text, warnings.catch_warnings():
            warnings.filterwarnings("ignore", r".*(no data|max_rows)", UserWarning)
            _header(text, self.matrix)
            while len(
                block := np.loadtxt(
                    text, _ENTRY, "%", max_rows=SIZES.market_entries_at_once, ndmin=1
                )
            ):
                for field, length in zip(("feature", "cell"), self.shape, strict=True):
                    if not 1 <= block[field].min() <= block[field].max() <= length:
                        raise ValueError(f"it has a {field} outside 1 to {length:,}")
                count += len(block)
                yield block
        if count != self.count:
            raise ValueError(
                f"it has {count:,} of the {self.count:,} entries that its header gives"
            )

    def _check_count(self, file: Place, lines: int, wanted: int) -> None:
        if lines != wanted:
            raise InputError(
                f"{file} has {'more' if lines > wanted else 'fewer'} lines than the {wanted:,} "
                f"that {self.matrix} needs. Give the three files of one run, with no header lines, "
                "and with the features as the matrix's rows."
            )


def _file_of(place: Place, names: tuple[str, ...]) -> Place:
    spellings = [name + suffix for name in names for suffix in (".gz", "")]
    is_folder, prefix = place.is_folder(), re.sub(r"(matrix)?\.mtx(\.gz)?$", "", str(place))
    if "matrix.mtx" in names and not is_folder:
        return place
    for spelling in spellings:
        with suppress(InputError):
            found = place / spelling if is_folder else paths.single(prefix + spelling)
            if found.is_file():
                return found
    raise InputError(
        f"{place} is a Matrix Market matrix, and there is no {names[0]} to go with it, plain "
        "or gzipped. Give Cell Ranger's whole folder, or scipy.io.mmread's matrix in Python."
    )


@contextmanager
def _open(place: Place) -> Iterator[IO[str]]:
    with decompressed(place) as raw:
        yield io.TextIOWrapper(raw, "utf-8-sig")


def _lines(text: IO[str]) -> Iterator[str]:
    return filter(None, map(str.strip, text))


def _header(text: IO[str], place: Place) -> tuple[int, int, int]:
    """Read up to the first entry, and return the numbers of features, cells and entries."""
    if not _BANNER.fullmatch(banner := text.readline(200)):
        raise InputError(
            f"{place} starts with {wording.shortened(banner.strip())!r}, and only a general "
            "coordinate matrix of numbers is read. Give scipy.io.mmread's matrix in Python."
        )
    sizes = next((line for line in _lines(text) if not line.startswith("%")), "").split()
    if len(sizes) != 3 or not all(each.isdecimal() for each in sizes):
        raise ValueError("its header does not give its size")
    return int(sizes[0]), int(sizes[1]), int(sizes[2])
