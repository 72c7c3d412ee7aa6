"""Raw counts of millions of cells to 50 components, and an in-memory answer to check it by."""

from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import scipy.sparse

GENES, DISTINCT_CELLS, N_COMPONENTS = 20_000, 100_000, 50
FLAGS = "--normalize-total 10000 --log1p --top-variable 2000 --standardize --clip 10"
_TYPES, _DENSITY = 60, 0.03


def distinct_cells() -> scipy.sparse.csr_array:
    """Each type has its own levels of a fifth of the genes, and each cell its own depth."""
    random, blocks = np.random.default_rng(0), []
    levels = random.lognormal(0, 1.8, GENES)
    for _ in range(_TYPES):
        shares = levels * random.lognormal(0, random.random(GENES) < 0.2)
        shares /= shares.sum()
        depths = np.geomspace(100, 10_000, 400)
        depth = depths[np.searchsorted(-np.expm1(-np.outer(depths, shares)).mean(1), _DENSITY)]
        reads = random.poisson(depth * random.lognormal(0, 0.3, -(-DISTINCT_CELLS // _TYPES)))
        places = (
            np.repeat(np.arange(len(reads)), reads),
            random.choice(GENES, reads.sum(), p=shares),
        )
        ones = np.ones(reads.sum(), "f4")
        blocks.append(scipy.sparse.csr_array((ones, places), shape=(len(reads), GENES)))
    return scipy.sparse.vstack(blocks, format="csr")[random.permutation(DISTINCT_CELLS)]


def write_repeated(path: Path, cells: scipy.sparse.csr_array, times: int) -> None:
    rows = times * cells.shape[0]
    names = pd.DataFrame(index=[f"cell{number}" for number in range(rows)])
    genes = pd.DataFrame(index=[f"gene{number}" for number in range(GENES)])
    anndata.AnnData(obs=names, var=genes).write_h5ad(path)
    with h5py.File(path, "a") as file:
        matrix = file.create_group("X")
        kind = {"encoding-type": "csr_matrix", "encoding-version": "0.1.0"}
        matrix.attrs.update(kind, shape=(rows, GENES))
        matrix["indptr"] = np.append(0, np.tile(np.diff(cells.indptr), times).cumsum(dtype="i8"))
        for name, values in {"data": cells.data, "indices": cells.indices.astype("i4")}.items():
            stored = matrix.create_dataset(name, (times * cells.nnz,), values.dtype, chunks=1 << 18)
            for start in range(0, len(stored), cells.nnz):
                stored[start : start + cells.nnz] = values


def variances_in_memory(cells: scipy.sparse.csr_array, times: int, genes: np.ndarray) -> np.ndarray:
    counts, degrees = cells.astype("f8"), cells.shape[0] - 1 / times
    # By columns, since NumPy sums pairwise only along the axis that is contiguous.
    values = np.log1p(counts[:, genes].toarray("F") * (10_000 / counts.sum(axis=1))[:, None])
    values -= values.mean(axis=0)
    values /= np.sqrt((values**2).sum(axis=0) / degrees)
    values = values.clip(-10, 10)
    values -= values.mean(axis=0)
    return np.linalg.eigvalsh(values.T @ values / degrees)[::-1][:N_COMPONENTS]
