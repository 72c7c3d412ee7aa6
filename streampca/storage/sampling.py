"""A file can be rewritten between two runs with its size and time kept. A sample may show it."""

import hashlib
import heapq
import zlib
from collections.abc import Sequence

from streampca.storage.places import LocalPlace, Place

_MOST_FILES, _WINDOWS, _WINDOW_BYTES = 64, 128, 1 << 13


def sample_digest(places: Sequence[Place]) -> str:
    """Digest a megabyte from all over the local places. An object store's tags need no help."""
    digest, local = hashlib.sha256(), [each for each in places if isinstance(each, LocalPlace)]
    entries = (
        (zlib.crc32(ascii((at, entry.key)).encode()), at, entry.key, entry.size)
        for at, place in enumerate(local)
        for entry in place.walk()
    )
    chosen = heapq.nsmallest(_MOST_FILES, entries)
    for _, at, key, size in chosen:
        windows, last = _WINDOWS // len(chosen), max(size - _WINDOW_BYTES, 0)
        with (local[at] / key).open() as file:
            for window in range(windows):
                file.seek(last * window // (windows - 1))
                digest.update(file.read(_WINDOW_BYTES))
    return digest.hexdigest()[:16]
