"""The formats, each known by its content, since suffixes mislead."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

import numpy as np

from streampca.errors import EmptyPartError, InputError, blaming
from streampca.io.labelled import Deferred, LabelledArray, Listed, Request
from streampca.io.sources.source import Axes, reading
from streampca.storage.folders import MATRIX_FILES, is_named_as_store
from streampca.storage.places import LocalPlace, Place, read_range

START_BYTES = 512
ZIP_SIGNATURE = b"PK\3\4"

# How a binary file starts, and the module in `readers` that reads it.
_READERS = {
    rb"\x93NUMPY": "npy",
    rb"CDF[\x01\x02\x05]": "netcdf3",
    rb"PAR1": "parquet",
    rb"l\x1b\x01": "bed",
    rb"ARROW1|\xff{4}...\x00[\x04-\x20]\x00\x00\x00": "ipc",
    rb"....\x00{4}\{[\s\"}]": "safetensors",
}
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".dat", ".vec", ".jsonl", ".ndjson", ".json")
_BINARY_SUFFIX = re.compile(
    r".*\.(h5|hdf5|h5ad|loom|mat|nc|npy|npz|parquet|arrow|feather|safetensors)", re.IGNORECASE
)
_VECTORS_SUFFIX = re.compile(r".*\.([fbi]vecs|(f|f16|i|[ui]8)bin)(\.\w+)?", re.IGNORECASE)

# These are not read. Naming one beats any advice about delimiters.
_FOREIGN = {
    rb"%%MatrixMarket": "a Matrix Market file. Name it matrix.mtx, in its 10x folder",
    rb"##fileformat=VCF|BCF\x02": (
        "a VCF file. Convert it with plink2 --make-bed, or to VCF Zarr with bio2zarr"
    ),
    rb"ENVI *\r?\n": "an ENVI header. Convert its image to NetCDF with gdal_translate",
    rb"SIMPLE  = +T": "a FITS file. Load it with astropy, and give the array",
    rb"FCS[23]\.\d {4}": "an FCS file. Export its events as Parquet or CSV",
    # A label and then index:value, which unlike a time of day need not end in 00 to 59.
    rb"(#[^\n]*\n|[-+.,\d]+( +\d+:\S+)? *\r?\n)*[-+.,\d]+(?=([ \t]+(qid|\d+):[-+.\deE]+){2})"
    rb"[^\n]*?[ \t]\d+:(?![0-5]\d\b)[-+.\d]": (
        "a LIBSVM file. Load it with sklearn.datasets.load_svmlight_file, and give the matrix"
    ),
    rb"%PDF-": "a PDF document. Give the table itself, as CSV",
    rb"<stata_dta>": "a Stata file. Save it as Parquet or CSV",
    rb"(?i)\s*<(\?xml|!doctype html|html)": "XML or HTML. If it is a download, check its address",
}
# A table's header could start like one of these, so they count only in a file that is not text.
_FOREIGN_BINARY = {
    rb"MATLAB 5": "a MATLAB file older than v7.3. Save it again with save(..., '-v7.3')",
    rb"FEA1": "a Feather file of version 1. Save it again, or as Parquet",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    rb"GRIB": "a GRIB file. Convert it to NetCDF",
    rb"l\x1b[\x00\x02-\x21]": "in an unread layout of PLINK's. Run plink2 --make-bed on it",
    rb"II[*+]\x00|MM\x00[*+]": "a TIFF image. Convert it to NetCDF or Zarr",
    rb"\x80[\x02-\x05]": "a pickle, which is never read. Load it in Python, and give the array",
    rb"RD[AX][23]\n|X\n\x00\x00\x00[\x02\x03]": "an R data file. Save it as Parquet or CSV",
    rb".{344}n[+i]1\x00|.{4}n[+i]2\x00": "a NIfTI image. Load it with nibabel, and give the array",
    rb".{128}DICM": "a DICOM image. Load it with pydicom, and give the array",
    rb".{208}MAP ": "an MRC image. Load it with mrcfile, and give the array",
    rb"\x89PNG|\xff\xd8\xff": "a picture. Load it in Python, and give the array",
    rb"\x0e\x03\x13\x01": "an HDF4 file. Convert it with h4toh5",
    rb"SQLite format 3|.{8}DUCK": "a database. Query it with DuckDB, and give the result",
    rb"Obj\x01|ORC": "an Avro or ORC file. Save it as Parquet",
    rb"\$FL[23]|\x00{12}\xc2\xea\x81\x60": "an SPSS or SAS file. Save it as Parquet or CSV",
    rb".{257}ustar|7z\xbc\xaf|Rar!": "an archive. Unpack it",
}
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x19\x1b-\x1f]")


def read_place(place: Place, request: Request) -> LabelledArray:
    """Describe what `request` asks for in a file or a store. The caller closes it."""
    if place.listed and place.listed.size and str(place).endswith(".parquet"):
        with suppress(InputError):  # its start is asked for only if its end is not Parquet's
            return _read_as("parquet", place, request)
    return _read_as(None, place, request)


def _read_as(name: str | None, place: Place, request: Request) -> LabelledArray:
    with blaming(place.address), reading(place):
        array: LabelledArray = _reader_of(place, name).read(place, request)
        return replace(array, place=place)


def list_arrays(place: Place) -> list[Listed]:
    """List what a file holds. A reader needs a `list_arrays` only if it can say more than this."""
    with reading(place):
        if hasattr(reader := _reader_of(place), "list_arrays"):
            return list(reader.list_arrays(place))
        array = reader.read(place, Request())
        if array.table:
            return list(array.table.listing())
        opened = array.open(Axes(array.shape))
        dtype = np.dtype(np.float64) if isinstance(opened, Deferred) else opened[0].dtype
        return [Listed.of("/", array.shape, dtype, array.dimensions)]


def refers_elsewhere(place: Place) -> bool:
    """Tell whether a file may be described by way of others, as through HDF5's external links."""
    with reading(place):
        reader = _reader_of(place)
        return hasattr(reader, "refers_elsewhere") and bool(reader.refers_elsewhere(place))


def _reader_of(place: Place, name: str | None = None) -> Any:
    """Import the module that reads a place, so that libraries load only when they are needed."""
    return import_module(f"streampca.io.readers.{name or _reader_name(place)}")


def _reader_name(place: Place) -> str:
    if place.is_folder():
        is_tenx = not is_named_as_store(place) and place.holds_any(MATRIX_FILES)
        return "matrix_market" if is_tenx else "zarr"
    if not place.is_file():
        raise InputError(f"{place} does not exist, or is not a regular file. Check the path.")
    with place.open() as file:
        size = file.seek(0, os.SEEK_END)
        if not size:
            kind = EmptyPartError if place.own_keys else InputError
            raise kind(f"{place} is empty. Check that it was copied in full.")
        start = read_range(file, 0, min(size, START_BYTES)).tobytes()
        for signature, name in _READERS.items():
            if re.match(signature, start, re.DOTALL) and not is_text(start):
                return name
        if start.startswith(ZIP_SIGNATURE):
            return _zipped_format(place, file)
        offset = 0
        while offset + 8 <= size:  # a user block may come first, as in MATLAB's files
            if read_range(file, offset, 8).tobytes() == _HDF5_SIGNATURE:
                return "hdf5"
            offset = max(512, 2 * offset)
    if telling_suffix(place) and not is_text(start):
        return "vecs"  # which have no signature
    if str(place).endswith((".mtx", ".mtx.gz")):
        return "matrix_market"
    refuse_foreign(place, start)
    if is_text(start) or not _BINARY_SUFFIX.fullmatch(str(place)):
        return "lines"  # which has no signature, and may be compressed
    raise unknown(place, start)


def telling_suffix(place: Place) -> str | None:
    """Return the suffix of a file of vectors, whose bytes alone do not tell how to read them."""
    found = _VECTORS_SUFFIX.fullmatch(str(place))
    return found and found.string[found.start(1) :]


def unknown(place: Place, start: bytes) -> InputError:
    """Return the error for a file that is not text, given its first bytes once decompressed."""
    if any(re.match(each, start, re.DOTALL) for each in (*_READERS, _HDF5_SIGNATURE)):
        return InputError(f"{place} is compressed, which only text can be. Decompress it.")
    return InputError(
        f"{place} is in no format that streampca reads, or its start is damaged. Check that it "
        "is the right file, and that it was copied in full."
    )


def _zipped_format(place: Place, file: IO[bytes]) -> str:
    with ZipFile(file) as archive:
        names = [name for name in archive.namelist() if not name.startswith("__MACOSX")]
    if {"content.xml", "mimetype"} <= {*names}:
        raise InputError(f"{place} is an OpenDocument file. Save it as CSV.")
    if {"xl/workbook.xml", "xl/workbook.bin"} & {*names}:
        raise InputError(f"{place} is an Excel workbook. Save it as CSV.")
    if names and all(name.endswith(".npy") for name in names):
        return "npz"
    if any(name.endswith("/data.pkl") for name in names):
        raise InputError(
            f"{place} is a PyTorch pickle, which is never read. Load it in Python and give the "
            "tensor, or save it as safetensors."
        )
    is_text = len(names) == 1 and names[0].lower().endswith(_TEXT_SUFFIXES)
    return "lines" if is_text else "zarr"


def is_text(start: bytes) -> bool:
    """Tell whether a file's first bytes are text, in an encoding that has ASCII as it is."""
    return not _CONTROL.search(start)


def refuse_foreign(place: Place, start: bytes) -> None:
    """Refuse a file whose first bytes show that it is of one of these formats."""
    known = _FOREIGN if is_text(start) else _FOREIGN | _FOREIGN_BINARY
    for pattern, what in known.items():
        if re.match(pattern, start, re.DOTALL):
            raise InputError(f"{place} is {what}.")
    if isinstance(place, LocalPlace) and not is_text(start) and _has_envi_header(place.path):
        raise InputError(f"{place} is an ENVI image. Convert it to NetCDF with gdal_translate.")


def _has_envi_header(path: Path) -> bool:
    return any(each.is_file() for each in (path.with_suffix(".hdr"), Path(f"{path}.hdr")))
