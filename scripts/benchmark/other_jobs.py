"""The steps and verbs that the everyday jobs leave out, each beside a few lines of NumPy.

The input is an HDF5 file of about 300,000 × 100 float32, with labels beside it. A peer loads it
whole, in float64, which is faster than a loop over blocks where a step takes two passes.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import scipy.sparse

import streampca
from benchmark.everyday import Bench, K, Race, eigenpairs, fit, hdf5, hdf5_blocks, in_blocks, loop

# A step gets the rows, which it may overwrite, and their file, and returns the rows to fit.
_Step = Callable[[np.ndarray, h5py.File], np.ndarray]


def labelled(bench: Bench, holds: str = "numbers") -> Path:
    """Write a file of "numbers", "counts", "alleles" or numbers with "gaps"."""
    values, random = bench.matrix(300_000, 100), bench.random
    if holds == "counts":
        values = random.poisson(np.exp(values - 2) * random.uniform(0.5, 2, values.shape[1]))
    elif holds == "alleles":
        values = random.binomial(2, 1 / (1 + np.exp(3 - values)))
    values = values.astype("f4")
    if holds == "gaps":
        values[random.random(values.shape) < 0.001] = np.nan
    with h5py.File(path := hdf5(bench.folder / "data.h5", values), "a") as file:
        file["keep"], file["batch"] = random.random(len(values)) < 0.8, np.arange(len(values)) % 12
        file["dose"], file["weight"] = random.uniform(1, 2, (2, len(values)))
        file["gain"] = random.uniform(1, 2, values.shape[1])
    return path


def prepared(step: _Step, holds: str = "numbers", **options: Any) -> Callable[[Bench], Race]:
    def race(bench: Bench) -> Race:
        path = labelled(bench, holds)

        def peer() -> np.ndarray:
            with h5py.File(path) as file:
                return loop([step(file["X"][...].astype("f8"), file)])

        return Race(fit(path, **options), peer, tolerance=1e-9)

    return race


def standardised(rows: np.ndarray, file: h5py.File) -> np.ndarray:
    rows -= rows.mean(axis=0)
    rows /= np.sqrt(np.einsum("ij,ij->j", rows, rows) / (len(rows) - 1))
    return rows


def clipped(rows: np.ndarray, file: h5py.File) -> np.ndarray:
    return standardised(rows, file).clip(-3, 3, out=rows)


def weights(bench: Bench) -> Race:
    path = labelled(bench)

    def peer() -> np.ndarray:
        with h5py.File(path) as file:
            rows, counts = file["X"][...].astype("f8"), file["weight"][...]
        rows -= counts @ rows / counts.sum()
        rows *= np.sqrt(counts)[:, None]
        return np.linalg.eigh(rows.T @ rows / (counts.sum() - 1))[0][::-1][:K]

    return Race(fit(path, weights="weight"), peer)


def centred_by_group(rows: np.ndarray, file: h5py.File) -> np.ndarray:
    groups = file["batch"][...]
    members = scipy.sparse.csr_array((np.ones(len(rows)), (groups, np.arange(len(rows)))))
    rows -= (members @ rows / np.bincount(groups)[:, None])[groups]
    return rows


def regressed(rows: np.ndarray, file: h5py.File) -> np.ndarray:
    terms = np.column_stack([np.ones(len(rows)), file["dose"][...]])
    rows -= terms @ np.linalg.solve(terms.T @ terms, terms.T @ rows)
    return rows


def logged(rows: np.ndarray, file: h5py.File) -> np.ndarray:
    totals = rows.sum(axis=1, keepdims=True)
    rows *= np.median(totals) / totals
    return np.log1p(rows, out=rows)


def poisson(rows: np.ndarray, file: h5py.File) -> np.ndarray:
    by_row, by_column = rows.sum(axis=1, keepdims=True), rows.sum(axis=0)
    rows /= np.sqrt(by_row)
    rows /= np.sqrt(by_column)
    return rows


def pearson(rows: np.ndarray, file: h5py.File) -> np.ndarray:
    expected = rows.sum(axis=1, keepdims=True) * (rows.sum(axis=0) / rows.sum())
    rows -= expected
    rows /= np.sqrt(expected + expected**2 / 100)
    return rows.clip(-np.sqrt(len(rows)), np.sqrt(len(rows)), out=rows)


def binomial(rows: np.ndarray, file: h5py.File) -> np.ndarray:
    shares = rows.mean(axis=0) / 2
    rows /= np.sqrt(2 * shares * (1 - shares))
    return rows


def most_variable(rows: np.ndarray, file: h5py.File) -> np.ndarray:
    rows -= rows.mean(axis=0)
    return rows.take(np.einsum("ij,ij->j", rows, rows).argsort()[-40:], axis=1)


def filled(rows: np.ndarray, file: h5py.File) -> np.ndarray:
    rows[gaps := np.isnan(rows)] = 0
    np.copyto(rows, rows.sum(axis=0) / (len(rows) - gaps.sum(axis=0)), where=gaps)
    return rows


def scored(bench: Bench) -> tuple[Path, streampca.Model, Path, Path]:
    """Return an input, its model, its scores and a name for an output."""
    path, scores = labelled(bench), bench.folder / "scores.h5"
    model = streampca.reduce(path, scores, n_components=K, quiet=True)
    return path, model, scores, bench.folder / "out.h5"


def writing(output: Path, ours: Callable[..., Any], peer: Callable[[], dict[str, Any]]) -> Race:
    """Race a verb against a peer that returns what to write, once all of that agrees."""
    verb = partial(ours, output, overwrite=True, quiet=True)
    verb()
    with h5py.File(output) as file:
        for name, values in peer().items():
            np.testing.assert_allclose(file[name], values, 0, 1e-6 * np.abs(values).max())

    def after(write: Callable[[], Any]) -> np.ndarray:
        write()
        with h5py.File(output) as file:
            return file[name][:9]

    def write() -> None:
        with h5py.File(output, "w") as file:
            file.update(peer())

    return Race(partial(after, verb), partial(after, write), tolerance=1e-6)


def measured(path: Path, model: streampca.Model, with_scores: bool) -> dict[str, np.ndarray]:
    parts = []
    for block in hdf5_blocks(path):
        centred = block - model.mean
        squares = (scores := centred @ model.components.T) ** 2
        spe = np.einsum("ij,ij->i", centred, centred) - squares.sum(axis=1)
        kept = {"scores": scores.astype("f4")} if with_scores else {}
        parts.append(kept | {"t2": squares @ (1 / model.explained_variance), "spe": spe})
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def transform(bench: Bench, **options: Any) -> Race:
    path, model, _, output = scored(bench)

    def peer() -> dict[str, np.ndarray]:
        if "diagnostics" in options:
            return measured(path, model, with_scores=True)
        scores = np.concatenate([each @ model.components.T for each in hdf5_blocks(path)])
        scores -= scores.mean(axis=0) if options else model.components @ model.mean
        return {"scores": scores.astype("f4")}

    return writing(output, partial(streampca.transform, model, path, **options), peer)


def inverse(bench: Bench) -> Race:
    _, model, scores, output = scored(bench)

    def peer() -> dict[str, np.ndarray]:
        with h5py.File(scores) as file:
            blocks = in_blocks(file["scores"][...])
        restored = ((each @ model.components + model.mean).astype("f4") for each in blocks)
        return {"data": np.concatenate(list(restored))}

    return writing(output, partial(streampca.inverse, model, scores), peer)


def calibrate(bench: Bench) -> Race:
    path, model, _, _ = scored(bench)
    calibrated = partial(streampca.calibrate, allow="limits", quiet=True)  # on its own rows

    def ours() -> list[float]:
        found = calibrated(model, path).diagnostics(model.mean[None])
        return [found.t2_limit, found.spe_limit]

    def peer() -> list[float]:
        found = measured(path, model, with_scores=False)
        return [np.quantile(found[name], 0.99) for name in ("t2", "spe")]

    return Race(ours, peer, tolerance=1e-3)  # since it counts in bins


def relate(bench: Bench) -> Race:
    path, _, scores, _ = scored(bench)

    def peer() -> np.ndarray:
        with h5py.File(path) as file, h5py.File(scores) as other:
            rows = standardised(file["X"][...].astype("f8"), file)
            return rows.T @ standardised(other["scores"][...].astype("f8"), other) / (len(rows) - 1)

    return Race(lambda: streampca.relate(scores, path, quiet=True).correlation, peer)


def merge(bench: Bench) -> Race:
    parts = np.array_split(values := bench.matrix(300_000, 100, "f8"), len(values) // 3000 + 2)
    for at, part in enumerate(parts):
        path = hdf5(bench.folder / f"{at}.h5", part)
        streampca.fit(path, bench.folder / f"model-{at}.h5", n_components=K, quiet=True)

    def peer() -> np.ndarray:
        rows, sums, gram = 0, 0.0, 0.0
        for path in bench.folder.glob("model-*.h5"):
            with h5py.File(path) as file:
                count, mean = file.attrs["rows"], file["moments/shift"][...]
                gram = gram + file["moments/gram"][...] + count * np.outer(mean, mean)
            rows, sums = rows + count, sums + count * mean
        return np.linalg.eigh((gram - np.outer(sums, sums) / rows) / (rows - 1), "U")[0][::-1][:K]

    models = bench.folder / "model-*.h5"
    return Race(lambda: streampca.merge(models, quiet=True).explained_variance, peer)


def refine(bench: Bench) -> Race:
    path = labelled(bench)

    def peer() -> np.ndarray:
        _, vectors, mean = eigenpairs(hdf5_blocks(path))
        return loop((block - mean) @ vectors for block in hdf5_blocks(path))

    return Race(fit(path, refine=True), peer)


_JOBS: dict[str, tuple[str, Callable[[Bench], Race]]] = {
    "standardize": ("`--standardize`", prepared(standardised, standardize=True)),
    "clip": ("`--standardize --clip`", prepared(clipped, standardize=True, clip=3)),
    "row-mask": ("`--row-mask`", prepared(lambda x, file: x[file["keep"][...]], row_mask="keep")),
    "where": (
        "`--where`",
        prepared(lambda x, file: x[file["dose"][...] > 1.2], where=["dose>1.2"]),
    ),
    "weights": ("`--weights`", weights),
    "column-weights": (
        "`--column-weights`",
        prepared(lambda x, file: np.multiply(x, file["gain"], out=x), column_weights="gain"),
    ),
    "center-by": ("`--center-by`", prepared(centred_by_group, center_by="batch")),
    "regress-out": ("`--regress-out`", prepared(regressed, regress_out=["dose"])),
    "log1p": (
        "`--normalize-total median --log1p`",
        prepared(logged, "counts", normalize_total="median", log1p=True),
    ),
    "poisson": ("`--normalize poisson`", prepared(poisson, "counts", normalize="poisson")),
    "pearson": ("`--normalize pearson`", prepared(pearson, "counts", normalize="pearson")),
    "binomial": ("`--normalize binomial`", prepared(binomial, "alleles", normalize="binomial")),
    "top-variable": ("`--top-variable`", prepared(most_variable, top_variable=40)),
    "drop": (
        "`--missing drop`",
        prepared(lambda x, file: x[~np.isnan(x).any(axis=1)], "gaps", missing="drop"),
    ),
    "mean": ("`--missing mean`", prepared(filled, "gaps", missing="mean")),
    "refine": ("`--refine`", refine),
    "transform": ("`transform`", transform),
    "diagnostics": ("`transform --diagnostics`", partial(transform, diagnostics=True)),
    "recenter": ("`transform --recenter`", partial(transform, recenter=True)),
    "inverse": ("`inverse`", inverse),
    "calibrate": ("`calibrate`", calibrate),
    "relate": ("`relate`", relate),
    "merge": ("`merge`, of a model for each 3,000 rows", merge),
}
OTHER_JOBS = {name: (what, "NumPy", job) for name, (what, job) in _JOBS.items()}
