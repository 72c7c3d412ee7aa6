"""Plain values go to the kernel in long tiles, which are cut up again wherever they need care."""

import tracemalloc

import numpy as np
import pytest

import streampca
from streampca.core.arrays import worst_value
from streampca.core.kernels.compiled import is_compiled
from streampca.engine.passes import summing
from streampca.sizes import SIZES
from tests.helpers import assert_close, assert_exact, bits, sample

PART_ROWS = 1024


@pytest.fixture(autouse=True)
def short_parts(monkeypatch):
    monkeypatch.setattr(SIZES, "most_tile_rows", PART_ROWS)
    monkeypatch.setattr(SIZES, "segment_values", 1)
    monkeypatch.setattr(SIZES, "longest_wide_segment", 1)


def test_only_plain_values_are_read_in_long_tiles():
    np.save("data.npy", sample(10_000, 6))

    def block_rows(**options):
        plan = streampca.reduce("data.npy", "scores.npy", n_components=2, dry_run=True, **options)
        return [each["block_rows"] for each in plan["passes"]]

    assert block_rows() == [4 * PART_ROWS] * 2
    assert block_rows(normalize_l2=True) == [PART_ROWS] * 2


@pytest.mark.parametrize("kernel", ["portable", "blas"])
def test_a_first_part_that_is_unlike_the_rest_costs_no_accuracy(monkeypatch, kernel):
    monkeypatch.setenv("STREAMPCA_KERNEL", kernel)
    rows = sample(10_000, 6) + 1e9
    rows[:PART_ROWS] += 1000
    assert_exact(streampca.fit(rows), rows)


@pytest.mark.filterwarnings("ignore::streampca.StreamPCAWarning")
def test_gaps_are_found_in_any_part():
    rows, gappy = sample(10_000, 6), [3, 1500, 3000, 9999]
    rows[gappy, 2] = np.nan
    np.save("data.npy", rows)
    model = streampca.reduce(
        "data.npy", "scores.npy", n_components=3, missing="drop", dtype="float64"
    )
    assert_exact(model, np.delete(rows, gappy, axis=0))
    expected = (rows - model.mean) @ model.components.T
    assert_close(np.load("scores.npy"), expected, atol=1e-12)
    if is_compiled():
        np.testing.assert_array_equal(np.load("scores.npy"), model.transform(rows))


@pytest.mark.filterwarnings("ignore:The model leaves out")
@pytest.mark.parametrize("blank_column", [False, True])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_bad_value_in_a_later_part_is_named_by_its_row(value, blank_column):
    rows = sample(10_000, 6)
    if blank_column:
        rows[:, 0] = np.nan
    model = streampca.fit(rows)
    rows[7777, 3] = value
    np.save("data.npy", rows)
    with pytest.raises(streampca.InputError, match="row 7777, column 3"):
        streampca.fit("data.npy")
    with pytest.raises(streampca.InputError, match="row 7777, column 3"):
        streampca.transform(model, "data.npy", "scores.npy")


def test_finding_the_bad_value_of_a_long_tile_takes_no_copy_of_it():
    rows = np.ones((8192, 512), "f2", order="F")
    rows[5000, 3] = rows[6000, 1] = np.nan
    tracemalloc.start()
    error, (_, peak) = worst_value(rows), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (error.row, error.column) == (5000, 3)
    assert peak < rows.nbytes / 4


def test_many_rows_make_longer_segments_with_the_same_bits_for_any_workers(monkeypatch):
    lengths, real = [], summing.Subtree
    monkeypatch.setattr(summing, "Subtree", lambda *its: lengths.append(its[0].rows) or real(*its))
    rows = sample(64 * 4 * PART_ROWS, 6)
    one, two = (streampca.fit(rows, workers=workers) for workers in (1, 2))
    assert lengths == [2 * 4 * PART_ROWS] * 64
    assert bits(one) == bits(two)
    assert_exact(one, rows)
