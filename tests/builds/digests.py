"""Prints a digest of the moments and the scores of each case, for other CPUs to match.

The scores are from the models in the current folder, which the first run leaves there. Arguments
name the cases to run, if not all.
"""

import hashlib
import json
import sys
from pathlib import Path

import numpy as np
import scipy.sparse

import streampca
from streampca.core.kernels.compiled import kernel_name

RANDOM, ROWS = np.random.default_rng(0), 2300


def drawn(*shape):
    """Fractions with full mantissas, made with no function whose last bit depends on the CPU."""
    return RANDOM.integers(1, 1 << 40, shape) / 999_999_999_989


DENSE, WEIGHTS, GROUPS = drawn(ROWS, 37), 3 * drawn(ROWS), RANDOM.integers(0, 5, ROWS)
GAPPY = np.where(drawn(ROWS, 37) < 0.01, np.nan, DENSE + 1e6)
SPARSE = scipy.sparse.csr_array(drawn(ROWS, 60) * (drawn(ROWS, 60) < np.arange(60) ** 2 / 3600))
COVARIATES = {"time": 1e9 + np.arange(ROWS), "kind": GROUPS.astype(str)}
CASES = {
    "float64": (DENSE + 1e6, {}),
    "float32 by columns": (np.asfortranarray(DENSE, "f4"), {"standardize": True, "whiten": True}),
    "float16": (DENSE.astype("f2"), {}),
    "several segments": (drawn(70_000, 3), {}),
    "several panels": (drawn(40, 1100).astype("f4"), {}),
    "mixed": (DENSE.astype("f4"), {"precision": "mixed"}),
    "bytes": ((200 * DENSE).astype("u1"), {}),
    "signed bytes": ((200 * DENSE - 110).astype("i1"), {}),
    "booleans": (DENSE < 0.3, {}),
    "16 bits": ((50_000 * DENSE).astype(">u2"), {}),
    "weighted": (DENSE, {"weights": WEIGHTS}),
    "gaps filled": (GAPPY, {"missing": "mean", "weights": WEIGHTS}),
    "gaps dropped": (GAPPY, {"missing": "drop"}),
    "row steps": (DENSE, {"normalize_total": "median", "normalize_l2": True}),
    "column steps": (DENSE, {"standardize": True, "clip": 1.5, "top_variable": 20}),
    "groups": (DENSE, {"center_by": GROUPS, "weights": WEIGHTS}),
    "regression": (DENSE, {"regress_out": COVARIATES, "weights": WEIGHTS}),
    "regression first": (GAPPY, {"regress_out": COVARIATES, "missing": "mean"}),
    "sparse regression": (SPARSE, {"regress_out": COVARIATES}),
    "snv": (DENSE, {"normalize": "snv"}),
    "poisson": (SPARSE, {"normalize": "poisson"}),
    "pearson": (DENSE, {"normalize": "pearson", "top_variable": 20}),
    "sparse": (SPARSE, {}),
    "sparse with steps": (SPARSE, {"normalize_l2": True, "top_variable": 50, "weights": WEIGHTS}),
}


def digest(*arrays):
    return hashlib.sha256(b"".join(each.tobytes() for each in arrays)).hexdigest()[:16]


def digests(name, data, options):
    fitted = streampca.fit(data, n_components=3, quiet=True, workers=1, allow="limits", **options)
    if not Path(saved := f"{name}.h5").exists():
        fitted.save(saved)
    model, moments = streampca.load(saved), fitted.moments + fitted.moments
    given = {key: options[key] for key in options.keys() & {"center_by", "regress_out", "missing"}}
    scores, measures = model.transform(data, **given), model.diagnostics(data, **given)
    return {
        f"moments of {name}": digest(moments.shift, moments.remainder, moments.gram),
        f"scores of {name}": digest(np.nan_to_num(scores)),
        f"T2 and SPE of {name}": digest(np.nan_to_num([measures.t2, measures.spe])),
    }


if __name__ == "__main__":
    names = sys.argv[1:] or CASES
    found = {key: each for name in names for key, each in digests(name, *CASES[name]).items()}
    print(json.dumps([kernel_name(), found]))
