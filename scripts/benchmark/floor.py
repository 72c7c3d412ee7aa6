"""The least that a float64 fit can take here: bare decoding, then bare `syrk`, on all cores."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import deflate
import numcodecs
import numpy as np

from benchmark.workloads import open_array
from streampca.core.kernels import blas
from streampca.core.kernels.blas_threads import single_thread
from streampca.core.kernels.gram import tile_rows
from streampca.engine.machine import usable_cores
from streampca.formats.hdf5.hdf5_chunks import unshuffle

_READ_BYTES = 1 << 20


def decode_and_multiply(path: Path) -> None:
    array = open_array(path)
    decode(path, array)
    multiply(*array.shape)


def multiply(rows: int, columns: int) -> None:
    """One tile for each thread, again and again, so that it stays in cache."""
    length = tile_rows(columns)

    def work(tiles: Sequence[int]) -> None:
        tile, gram = np.full((length, columns), 0.1), np.zeros((columns, columns), order="F")
        for _ in tiles:
            blas.syrk(tile, gram, 1.0, 1.0)

    with single_thread():
        _on_all_cores(work, range(round(rows / length)))


def decode(path: Path, array: Any) -> None:
    if path.is_dir():
        _on_all_cores(lambda files: _unzstd(files, array), list(path.glob("c/*/*")))
    elif array.chunks:
        chunks: list[Any] = []
        array.id.chunk_iter(chunks.append)
        _on_all_cores(lambda some: _inflate(path, some, array), chunks)
    else:
        read_through(path)


def read_through(path: Path) -> None:
    def work(offsets: Sequence[int]) -> None:
        buffer = bytearray(_READ_BYTES)
        with path.open("rb") as file:
            for offset in offsets:
                os.preadv(file.fileno(), [buffer], offset)

    _on_all_cores(work, range(0, path.stat().st_size, _READ_BYTES))


def _unzstd(files: Sequence[Path], array: Any) -> None:
    out, codec = np.empty(array.chunks, array.dtype), numcodecs.Zstd()
    stored = memoryview(bytearray(2 * out.nbytes))
    for name in files:
        with name.open("rb", buffering=0) as file:
            codec.decode(stored[: file.readinto(stored)], out)


def _inflate(path: Path, chunks: Sequence[Any], array: Any) -> None:
    out = np.empty(array.chunks, array.dtype)
    with path.open("rb") as file:
        for chunk in chunks:
            stored = os.pread(file.fileno(), chunk.size, chunk.byte_offset)
            unshuffle(np.frombuffer(deflate.zlib_decompress(stored, out.nbytes), np.uint8), out)


def _on_all_cores(work: Callable[[Sequence[Any]], None], items: Sequence[Any]) -> None:
    cores = usable_cores()
    shares = [items[len(items) * n // cores : len(items) * (n + 1) // cores] for n in range(cores)]
    with ThreadPoolExecutor(cores) as threads:
        list(threads.map(work, shares))
