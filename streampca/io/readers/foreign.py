"""These are formats that streampca does not read. Naming one beats any advice about delimiters."""

import re
from pathlib import Path

from streampca.errors import InputError
from streampca.storage.places import LocalPlace, Place

START_BYTES = 512
ZIP_SIGNATURE = b"PK\3\4"

_BY_START = {
    rb"%%MatrixMarket": "a Matrix Market file. Name it matrix.mtx, in its 10x folder",
    rb"##fileformat=VCF|BCF\x02": (
        "a VCF file. Convert it with bio2zarr or plink2, and give the matrix of dosages"
    ),
    rb"ENVI *\r?\n": "an ENVI header. Convert its image to NetCDF with gdal_translate",
}
# A table's header could start like one of these, so they count only in a file that is not text.
_BINARY_BY_START = {
    rb"MATLAB 5": "a MATLAB file older than v7.3. Save it again with save(..., '-v7.3')",
    rb"FEA1": "a Feather file of version 1. Save it again, or as Parquet",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    rb"GRIB": "a GRIB file. Convert it to NetCDF",
    rb"l\x1b[\x00\x01]": "a PLINK .bed file. Convert it with plink2 --export A, or with bio2zarr",
    rb"II[*+]\x00|MM\x00[*+]": "a TIFF image. Convert it to NetCDF or Zarr",
    rb"\x80[\x02-\x05]": "a pickle, which is never read. Load it in Python, and give the array",
    rb"RD[AX][23]\n|X\n\x00\x00\x00[\x02\x03]": "an R data file. Save it as Parquet or CSV",
}
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x19\x1b-\x1f]")


def is_text(start: bytes) -> bool:
    """Tell whether a file's first bytes are text, in an encoding that has ASCII as it is."""
    return not _CONTROL.search(start)


def refuse_foreign(place: Place, start: bytes) -> None:
    """Refuse a file whose first bytes show that it is of one of these formats."""
    known = _BY_START if is_text(start) else _BY_START | _BINARY_BY_START
    for pattern, what in known.items():
        if re.match(pattern, start, re.DOTALL):
            raise InputError(f"{place} is {what}.")
    if isinstance(place, LocalPlace) and not is_text(start) and _has_envi_header(place.path):
        raise InputError(f"{place} is an ENVI image. Convert it to NetCDF with gdal_translate.")


def _has_envi_header(path: Path) -> bool:
    return any(each.is_file() for each in (path.with_suffix(".hdr"), Path(f"{path}.hdr")))
