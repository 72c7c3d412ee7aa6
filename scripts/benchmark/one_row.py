"""The time of `model.transform` on one row, against the bare product."""

import statistics
import timeit

import numpy as np

import streampca

_CALLS = 2000


def report_one_row() -> None:
    rows = np.random.default_rng(0).standard_normal((2000, 384))
    model, row = streampca.fit(rows, n_components=64, quiet=True), rows[:1].astype("f4")
    matrix, bias = model.affine()
    calls = lambda: model.transform(row), lambda: row @ matrix + bias
    np.testing.assert_allclose(*(call() for call in calls), rtol=0, atol=1e-12)
    rounds = [[timeit.timeit(call, number=_CALLS) for call in calls] for _ in range(9)]
    ours, bare = (1e6 * statistics.median(each) / _CALLS for each in zip(*rounds, strict=True))
    print(f"\nOne row of 384 columns to 64: {ours:.1f} µs, {ours / bare:.2f}× the bare {bare:.1f}")
