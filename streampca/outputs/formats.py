"""Each suffix has a writer, whose libraries are imported only when it is asked for."""

from pkgutil import resolve_name

from streampca.errors import InputError
from streampca.outputs.writer import Writer
from streampca.storage.targets.target import Target

_WRITERS = {
    ".zarr": "zarr:ZarrWriter",
    ".h5": "hdf5:Hdf5Writer",
    ".hdf5": "hdf5:Hdf5Writer",
    ".nc": "hdf5:Hdf5Writer",
    ".npy": "npy:NpyWriter",
    ".parquet": "tables:ParquetWriter",
    ".csv": "tables:CsvWriter",
}


def writer_for(target: Target) -> type[Writer]:
    if target.suffix not in _WRITERS:
        raise InputError(
            f"The suffix of {target} names no format that can be written. End it in "
            f"{', '.join(_WRITERS)}."
        )
    writer: type[Writer] = resolve_name(f"streampca.outputs.{_WRITERS[target.suffix]}")
    return writer
