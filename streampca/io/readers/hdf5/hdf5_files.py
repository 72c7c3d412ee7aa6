"""This module opens an HDF5 file for reading, with caches that stay small."""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import h5py
import hdf5plugin  # noqa: F401 (importing it registers its filters with HDF5)

from streampca.errors import InputError
from streampca.io.sources.source import reading
from streampca.storage.places import LocalPlace, Place

# HDF5 lets this cache grow to 32 MiB as measured on disk, and several times that in memory.
_METADATA_CACHE_BYTES = 1 << 18


@contextmanager
def open_file(place: Place) -> Iterator[h5py.File]:
    with ExitStack() as exits:
        with reading(place):
            name = (
                place.path if isinstance(place, LocalPlace) else exits.enter_context(place.open())
            )
            try:
                # Reads are aligned to chunks, so a chunk cache would only cost memory.
                file = exits.enter_context(h5py.File(name, "r", rdcc_nbytes=0))
            except OSError as error:
                _explain_lock(error, place)
                raise
        cache = file.id.get_mdc_config()
        cache.set_initial_size = True
        cache.initial_size = cache.min_size = cache.max_size = _METADATA_CACHE_BYTES
        file.id.set_mdc_config(cache)
        yield file


def _explain_lock(error: OSError, place: Place) -> None:
    """Raise an error with a remedy if `error` comes from a file lock, and otherwise return."""
    if "already open for write" in str(error):
        raise InputError(
            f"{place} is marked as open for writing, as by a SWMR writer. Wait until that is done. "
            "If it has died, clear the mark with h5clear -s."
        ) from error
    if error.errno == errno.EAGAIN:
        raise InputError(
            f"{place} is open for writing in another program. Wait until it is closed."
        ) from error
    if "unable to lock" in str(error).lower() or "file locking" in str(error):
        raise InputError(
            f"{place} cannot be locked for reading, as on some network filesystems. If nothing "
            "is writing it, set HDF5_USE_FILE_LOCKING=FALSE."
        ) from error
