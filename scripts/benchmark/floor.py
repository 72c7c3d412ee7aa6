"""The least that a float64 fit can take here: bare decoding, then its multiply-adds at the peak."""

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import deflate
import numcodecs
import numpy as np

from benchmark.workloads import open_array
from streampca.core.kernels.compiled import new_kernel
from streampca.engine.machine import usable_cores

_READ_BYTES = 1 << 20


@cache
def bare_multiply_adds() -> Callable[[int, float], float]:
    """Compile `peak.c` for this CPU, or for AVX2 if streampca is held to that."""
    target = "haswell" if os.environ.get("STREAMPCA_KERNEL") == "avx2" else "native"
    with tempfile.TemporaryDirectory() as folder:
        flags = "-O2", f"-march={target}", "-ffp-contract=fast", "-shared", "-fPIC"
        source, library = Path(__file__).with_name("peak.c"), f"{folder}/peak.so"
        subprocess.run(["cc", *flags, source, "-o", library], check=True)
        function = ctypes.CDLL(library).multiply_add
    function.argtypes, function.restype = (ctypes.c_long, ctypes.c_double), ctypes.c_double
    return function


def contestant() -> Callable[[Path], None]:
    bare_multiply_adds()
    return decode_and_multiply


def decode_and_multiply(path: Path) -> None:
    array = open_array(path)
    decode(path, array)
    multiply(*array.shape)


def multiply(rows: int, columns: int) -> None:
    """As many multiply-adds as one triangle of the Gram matrix has, with no memory to wait for."""
    work, each_row = bare_multiply_adds(), columns * (columns + 1) // 2
    _on_all_cores(lambda some: work(len(some) * each_row, 0.5), range(rows))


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
    out, kernel = np.empty(array.chunks, array.dtype), new_kernel()
    with path.open("rb") as file:
        for chunk in chunks:
            stored = os.pread(file.fileno(), chunk.size, chunk.byte_offset)
            planes = deflate.zlib_decompress(stored, out.nbytes)
            kernel.unshuffle(np.frombuffer(planes, np.uint8), out)


def _on_all_cores(work: Callable[[Sequence[Any]], None], items: Sequence[Any]) -> None:
    cores = usable_cores()
    shares = [items[len(items) * n // cores : len(items) * (n + 1) // cores] for n in range(cores)]
    with ThreadPoolExecutor(cores) as threads:
        list(threads.map(work, shares))
