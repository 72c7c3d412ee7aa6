import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streampca
from streampca import InputError, Moments
from streampca.core.kernels.device import current_device
from tests.helpers import assert_close, assert_exact, centred, sample

pytestmark = pytest.mark.filterwarnings("ignore:The data has")

seeds = st.integers(0, 2**16)
offsets = st.sampled_from([0, 1, -1e3, 1e6, 1e8, 1e9, -1e9])


@given(seeds, st.integers(2, 3000), st.integers(1, 12), offsets, st.data())
def test_any_split_merged_in_any_order_is_exact(seed, rows, columns, offset, choices):
    data = sample(rows, columns, seed=seed, offset=offset)
    cuts = sorted(choices.draw(st.lists(st.integers(0, rows), max_size=12)))
    waiting = [Moments.of(block) for block in np.split(data, cuts)]
    while len(waiting) > 1:
        first, second = (waiting.pop(choices.draw(st.integers(0, len(waiting) - 1))) for _ in "ab")
        waiting.append(first + second)
    assert_exact(streampca.fit(waiting[0]), data)


@given(
    seeds,
    st.sampled_from(["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "g"]),
    st.sampled_from("<>"),
)
def test_every_type_is_exact_up_to_its_limits(seed, code, byte_order):
    dtype, random = np.dtype(code), np.random.default_rng(seed)
    if dtype.kind == "f":
        data = sample(500, 5, seed=seed, offset=100, dtype=dtype)
    elif dtype.kind == "b":
        data = random.random((500, 5)) < 0.3
    else:
        limits = np.iinfo(dtype)
        data = random.choice(np.array([limits.min, limits.max - 1, limits.max], dtype), (500, 5))
    data = data.astype(dtype.newbyteorder(byte_order))
    assert_exact(streampca.fit(Moments.of(data)), data)


DRIFTS = {
    "step after the first tile": lambda row: 1e9 * (row >= 4096),
    "first row far out": lambda row: 1e9 * (row == 0),
    "ramp": lambda row: 1e4 * row,
    "every tile elsewhere": lambda row: 1e9 / 3 * (row // 4096 % 2),
}


@pytest.mark.filterwarnings("ignore:Rounding leaves")  # the drift dwarfs all other variance
@pytest.mark.parametrize("drift", DRIFTS.values(), ids=DRIFTS)
def test_drift_does_not_cancel(drift):
    data = sample(40 * 4096, 3, offset=1e9) + drift(np.arange(40 * 4096))[:, None]
    assert_exact(streampca.fit(data), data)
    assert_exact(streampca.fit([data[:1], data[1:]]), data)


def test_nist_numacc4():
    values = np.array([10000000.2] + [10000000.1, 10000000.3] * 500)[:, None]
    deviation = np.sqrt(streampca.fit(values).explained_variance[0])
    assert_close(deviation, 0.10000000055879354, rtol=1e-14)


@pytest.mark.parametrize("order", "CF")
def test_panels_make_up_the_whole_gram_matrix(order):
    data = np.random.default_rng(0).standard_normal((40, 1537)).copy(order)
    expected = np.triu(centred(data).T @ centred(data))
    assert_close(Moments.of(data).gram, expected, atol=1e-12)


def test_adding_and_solving_change_nothing():
    first, second = Moments.of(sample(50, 4)), Moments.of(sample(60, 4, seed=1))
    empty = Moments.of(np.empty((0, 4)))
    before = pickle.dumps((first, second, empty))
    total = sum([empty, first, second, empty])
    streampca.fit(first, standardize=True, center=False)
    assert pickle.dumps((first, second, empty)) == before
    assert total.count == 110


def test_counts_beyond_int32_do_not_wrap():
    data = sample(50_000, 2)
    moments = Moments.of(data)
    for _ in range(20):
        moments += moments
    assert moments.count == 50_000 * 2**20
    variances = streampca.fit(moments, ddof=0).explained_variance
    assert_close(variances, streampca.fit(data, ddof=0).explained_variance, rtol=1e-13)


def test_widths_must_agree():
    with pytest.raises(InputError, match="3 and of 4 columns"):
        Moments.of(sample(5, 3)) + Moments.of(sample(5, 4))


@pytest.mark.parametrize("scale", [1e-23, 1, 1e18])
def test_mixed_precision_is_as_accurate_at_any_scale(scale):
    data = (sample(20_000, 20, offset=3) * scale).astype("f4")
    assert_exact(streampca.fit(data, precision="mixed"), data, tolerance=1e-7)


@pytest.mark.parametrize(("offset", "scale"), [(1e9, 1), (0, 1e-60), (0, 1e60)])
def test_mixed_precision_shifts_float64_before_rounding_it(offset, scale):
    data = sample(20_000, 20, offset=offset) * scale
    assert_exact(streampca.fit(data, precision="mixed"), data, tolerance=1e-7)


@pytest.mark.skipif(bool(current_device()), reason="a device computes only in float64")
def test_mixed_precision_does_use_float32_even_beside_a_constant_column():
    data = sample(5000, 8, dtype="f4")
    data[:, 2] = 0.1
    mixed, exact = streampca.fit(data, precision="mixed"), streampca.fit(data)
    assert 1e-12 < np.abs(mixed.explained_variance - exact.explained_variance).max() < 1e-6


@pytest.mark.parametrize("precision", ["float64", "mixed"])
@pytest.mark.parametrize("row", [0, 1, 4096, 9999])
@pytest.mark.parametrize(
    ("value", "cause"), [(np.nan, "missing"), (-np.inf, "-inf"), (1e200, "overflow")]
)
def test_a_bad_value_is_named(precision, row, value, cause):
    data = sample(10_000, 4)
    data[row, 2] = value
    with pytest.raises(InputError, match=rf"row {row}, column 2 .*{cause}"):
        streampca.fit(data, precision=precision)


@pytest.mark.parametrize(("gaps", "row"), [(slice(20), 0), (slice(20, None), 20)])
def test_a_column_missing_in_only_one_of_two_moments_is_refused(gaps, row):
    data = sample(30, 3)
    data[gaps, 1] = np.nan
    with pytest.raises(InputError, match=f"row {row}, column 1"):
        Moments.of(data[:20]) + Moments.of(data[20:])


def test_a_constant_column_that_float64_cannot_hold_is_still_constant(each_kernel):
    rows = sample(300, 5).astype(np.longdouble)
    rows[:, 3] = np.longdouble(1) / 3
    assert not streampca.Moments.of(rows).gram[3].any()
