"""Small integers are summed exactly, and must come out as Python's own integers say."""

import numpy as np
import pytest

import streampca
from streampca.core.kernels.blas import BlasKernel
from streampca.sizes import SIZES

RANDOM, ROWS = np.random.default_rng(0), 5000
COIN = RANDOM.random((ROWS, 6)) < 0.5
CASES = {
    "all extremes": (COIN * 255).astype("u1"),
    "signed extremes": np.where(COIN, 127, -128).astype("i1"),
    "almost always 255": (255 - (RANDOM.random((ROWS, 6)) < 1e-3)).astype("u1"),
    "rarely far from 255": (255 * (RANDOM.random((ROWS, 6)) > 1e-3)).astype("u1"),
    "jumping between tiles": np.sort(COIN * 255, axis=0).astype("u1"),
    "booleans": COIN,
    "narrow 16 bits": RANDOM.integers(65_500, 65_536, (ROWS, 6), "u2"),
    "wide 16 bits": RANDOM.integers(-32_768, 32_768, (ROWS, 6), "i2"),
}


@pytest.mark.parametrize("precision", ["float64", "mixed"])
@pytest.mark.parametrize("name", CASES)
def test_each_sum_of_products_is_right_to_its_own_scale(name, precision, each_kernel, monkeypatch):
    monkeypatch.setattr(SIZES, "narrowest_blas_integers", 1)
    monkeypatch.setattr(SIZES, "most_tile_rows", 1024)
    exact = CASES[name].astype(int).astype(object)
    sums = exact.sum(axis=0)
    expected = ((ROWS * (exact.T @ exact) - np.outer(sums, sums)) / ROWS).astype(float)
    bound = 2e-15  # from pooling the tiles alone
    if name in ("jumping between tiles", "wide 16 bits"):  # some of whose tiles do not fit
        precision, bound = "float64", 1024 * np.finfo(float).eps
    else:
        real = BlasKernel._add_in_float64

        def only_for_pooling(self, gram, values, *rest):
            assert values.dtype == float
            return real(self, gram, values, *rest)

        monkeypatch.setattr(BlasKernel, "_add_in_float64", only_for_pooling)
    gram = streampca.fit(CASES[name], n_components=1, precision=precision).moments.gram
    scale = np.sqrt(np.outer(expected.diagonal(), expected.diagonal()))
    assert (np.abs(gram - np.triu(expected)) <= bound * scale).all()
