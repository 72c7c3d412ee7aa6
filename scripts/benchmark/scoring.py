"""Pass 2 alone: float32 scores into uncompressed Zarr, by streampca and by `dask.array`."""

import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import zarr

import streampca
from benchmark.workloads import components_of, dask_array


def by_streampca() -> Callable[[Path], Any]:
    model, output = _model(), _fresh_output()

    def score(path: Path) -> Any:
        streampca.transform(model, path, output, quiet=True)
        return lambda: _variances(output)

    return score


def by_dask() -> Callable[[Path], Any]:
    """In float32, and with the mean taken off the scores, which is its fastest."""
    model, output = _model(), _fresh_output()
    matrix, bias = (part.astype("f4") for part in model.affine())
    dask_array(Path(sys.argv[2]))  # for the imports

    def score(path: Path) -> Any:
        rows = dask_array(path)
        chunks = rows.chunks[0], (components_of(path),)
        scores = rows.map_blocks(lambda block: block @ matrix + bias, chunks=chunks, dtype="f4")
        layout = {"shape": scores.shape, "chunks": scores.chunksize, "dtype": "f4"}
        stored = zarr.create_array(output, name="scores", compressors=None, **layout)
        scores.store(stored, lock=False)
        return lambda: _variances(output)

    return score


def _model() -> streampca.Model:
    path = Path(sys.argv[2])
    if not (saved := path.with_suffix(".model.h5")).exists():
        streampca.fit(path, saved, n_components=components_of(path), quiet=True)
    streampca.fit(path, n_components=1, dry_run=True, quiet=True)  # for the imports
    return streampca.load(saved)


def _fresh_output() -> Path:
    output = Path(sys.argv[2]).with_name("scores.zarr")
    shutil.rmtree(output, ignore_errors=True)
    return output


def _variances(output: Path) -> Any:
    return zarr.open_array(output / "scores")[...].var(axis=0, ddof=1, dtype="f8")
