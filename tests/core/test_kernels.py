"""Each kernel against NumPy in extended precision, and the compiled ones against each other."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from streampca.core.kernels import _native
from streampca.core.kernels.blas import BlasKernel
from streampca.core.kernels.compiled import CompiledKernel, new_kernel
from streampca.core.kernels.device import current_device
from streampca.core.kernels.kernel import Affine, Centring, Lengths

EPS, EPS32 = np.finfo("f8").eps, float(np.finfo("f4").eps)
TYPES = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "g"]
LAYOUTS = ["rows", "columns", "strided", "reversed", "unaligned", "swapped"]
# On each side of every vector, block, slab and panel.
EDGES = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 23, 24, 25, 31, 33, 47, 48, 49, 65]
SHAPES = st.one_of(
    st.tuples(st.sampled_from([*EDGES, 255, 256, 257, 513, 1025, 2049]), st.sampled_from(EDGES)),
    st.tuples(st.sampled_from(EDGES[:9]), st.sampled_from([191, 192, 193, 401])),
)
SEEDS = st.integers(0, 2**32)


def compiled_kernels():
    """By their places, since AVX-512 has one name with and without its 8-bit dot product."""
    kernels = [CompiledKernel(name) for name in _native.KERNELS]
    for place, kernel in enumerate(kernels):
        kernel._index = place
    return kernels


def by_each(work):
    """The results of a compiled kernel, BLAS and any device, once the compiled ones have agreed."""
    first, *others = (work(kernel) for kernel in compiled_kernels())
    for other in others:
        assert [each.tobytes() for each in other] == [each.tobytes() for each in first]
    return first, work(BlasKernel()), *([work(new_kernel())] if current_device() else [])


def drawn(random, shape, dtype):
    """Values from the whole of an integer type's range, with many at its two ends."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return random.random(shape) < 0.5
    if dtype.kind == "f":
        return (random.standard_normal(shape) * 10.0 ** random.integers(-7, 4, shape)).astype(dtype)
    limits = np.iinfo(dtype)
    ends = random.choice(np.array([limits.min, limits.max], dtype), shape)
    anywhere = random.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    return np.where(random.random(shape) < 0.5, ends, anywhere)


def laid_out(values, layout):
    """The same values, in an allocation that ends where they do, so that a sanitizer can tell."""
    rows, columns = values.shape
    if layout == "swapped":
        return values.astype(values.dtype.newbyteorder())
    view = {
        "rows": lambda: np.empty_like(values),
        "columns": lambda: np.empty_like(values, order="F"),
        "strided": lambda: np.empty((2 * rows, 3 * columns), values.dtype)[1::2, 2::3],
        "reversed": lambda: np.empty_like(values)[::-1, ::-1],
        "unaligned": lambda: np.empty(values.nbytes + 1, "u1")[1:].view(values.dtype),
    }[layout]().reshape(values.shape, copy=False)
    view[...] = values
    view.flags.writeable = False
    return view


def assert_within(found, expected, bounds):
    assert (np.abs(found - expected) <= bounds).all()


def check_gram(values, shift, weights=None, sign=1, mixed=False):
    columns = values.shape[1]

    def work(kernel):
        gram = kernel.resident(np.zeros((columns, columns)))
        sums = kernel.add_gram(gram, values, shift, weights, sign=sign, mixed=mixed)
        return kernel.collected(gram), sums, kernel.sum_columns(values, shift, weights)

    rows = (values.astype("f8") - shift).astype("g" if values.size * columns < 1e7 else "f8")
    weighted = rows if weights is None else rows * weights[:, None]
    expected = weighted.T @ rows
    is_whole = values.dtype.kind in "biu" and values.itemsize <= 2 and weights is None
    may_round = mixed and weights is None and not (is_whole and values.itemsize == 1)
    error = EPS32 if may_round else 0 if is_whole else EPS
    error *= 4 + np.sqrt(len(values))
    lengths = np.sqrt(expected.diagonal())
    for gram, *sums in by_each(work):
        assert_within(gram, sign * np.triu(expected), error * np.outer(lengths, lengths))
        assert not np.tril(gram, -1).any()
        for each in sums:
            assert_within(each, weighted.sum(axis=0), error * np.abs(weighted).sum(axis=0))


@settings(max_examples=300)
@given(
    SHAPES,
    st.sampled_from(TYPES),
    st.sampled_from(LAYOUTS),
    st.sampled_from(["plain", "weighted", "subtracted", "mixed"]),
    SEEDS,
)
def test_a_gram_matrix_of_any_shape_type_and_layout(shape, dtype, layout, how, seed):
    random = np.random.default_rng(seed)
    values = laid_out(drawn(random, shape, dtype), layout)
    weights = random.lognormal(0, 2, shape[0]) if how == "weighted" else None
    shift = values[-1].astype("f8")
    check_gram(values, shift, weights, -1 if how == "subtracted" else 1, how == "mixed")


@pytest.mark.parametrize(
    ("rows", "columns", "dtype", "mixed"),
    [(9, 1024, "f4", False), (5, 1025, "f8", False), (7, 1730, "u1", False), (6, 1601, "f4", True)],
)
def test_a_gram_matrix_of_several_panels(rows, columns, dtype, mixed):
    values = drawn(np.random.default_rng(0), (rows, columns), dtype)
    check_gram(values, values[0].astype("f8"), mixed=mixed)


@pytest.mark.parametrize(("dtype", "low", "high"), [("u1", 0, 255), ("i1", -128, 127)])
def test_bytes_at_their_extremes_overflow_nothing(dtype, low, high):
    values = np.tile(np.array([low, high, low, high], dtype), (70_000, 1))
    check_gram(values, np.array([high, low, low, high], "f8"))


def test_any_byte_but_zero_is_true():
    values = np.random.default_rng(0).integers(0, 4, (50, 20), "u1")
    for (gram,) in by_each(lambda kernel: [kernel.sum_columns(values.view(bool), np.zeros(20))]):
        assert np.array_equal(gram, (values != 0).sum(axis=0))
    gram = np.zeros((20, 20))
    compiled_kernels()[0].add_gram(gram, values.view(bool))
    assert np.array_equal(gram.diagonal(), (values != 0).sum(axis=0))


@np.errstate(invalid="ignore")
def test_every_float16_is_read_as_numpy_reads_it():
    values = np.arange(1 << 16, dtype="u2").view("f2")[None]
    for kernel in compiled_kernels():
        assert np.array_equal(kernel.sum_columns(values), values[0].astype("f8"), equal_nan=True)


@pytest.mark.parametrize("columns", [5, 1100])
@pytest.mark.parametrize("scale", [1e-25, 1e25])
@np.errstate(all="ignore")
def test_mixed_precision_leaves_what_float32_cannot_square_to_float64(columns, scale):
    values = np.random.default_rng(0).standard_normal((6, columns)).astype("f4")
    values[:, -1] *= scale
    check_gram(values, np.zeros(columns), mixed=True)


@settings(max_examples=200)
@given(
    st.one_of(SHAPES, st.tuples(st.sampled_from([1, 3, 9, 257]), st.sampled_from([1024, 2050]))),
    st.sampled_from([1, 2, 7, 8, 9, 24, 25, 33, 65, 193]),
    st.sampled_from(TYPES),
    st.sampled_from(LAYOUTS),
    st.sampled_from(LAYOUTS[:-1]),
    SEEDS,
)
def test_a_map_of_any_shape_type_and_layout(shape, count, dtype, layout, matrix_layout, seed):
    random, (rows, columns) = np.random.default_rng(seed), shape
    values = laid_out(drawn(random, shape, dtype), layout)
    matrix = laid_out(random.standard_normal((columns, count)), matrix_layout)
    shift, remainder, gains = random.standard_normal((3, columns))
    affine = Affine(matrix, shift, random.standard_normal(count), random.random(columns) < 0.1)
    shifted = np.where(affine.ignored, 0, values.astype("f8") - shift)
    offsets = (shifted - remainder) * gains

    def step_by_step(kernel):
        return kernel.times(shifted, matrix) + affine.bias, kernel.squared_lengths(offsets)

    results = by_each(step_by_step)
    if current_device():
        results += ((np.empty((rows, count)), np.zeros(rows)),)
        out, lengths = results[-1][0], Lengths(results[-1][1], remainder, gains)
        assert new_kernel().map_at_once(values, affine, out, lengths)
    error = EPS * (4 + np.sqrt(columns))
    for scores, squares in results:
        sizes = np.abs(shifted) @ np.abs(matrix) + np.abs(affine.bias)
        assert_within(scores, shifted @ matrix + affine.bias, error * sizes)
        assert_within(squares, (offsets.astype("g") ** 2).sum(axis=1), error * squares)
    scores, squares = results[0]
    for kernel in compiled_kernels():
        records = np.zeros(rows, [("before", "u1"), ("scores", "f4", (count,)), ("after", "u1")])
        lengths, last = Lengths(np.zeros(rows), remainder, gains), np.empty((1, count))
        assert kernel.map_at_once(values, affine, records["scores"], lengths)
        assert kernel.map_at_once(values[-1:], affine, last)
        assert np.array_equal(records["scores"], scores.astype("f4"))
        assert not (records["before"] | records["after"]).any()
        assert np.array_equal(lengths.squares, squares)
        assert np.array_equal(last, scores[-1:])


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1e300])
@pytest.mark.parametrize("rows", [1, 300])
def test_a_map_tells_of_a_result_that_is_not_finite(bad, rows):
    values, out = np.ones((rows, 11)), np.empty((rows, 3), "f4")
    values[-1, -1] = bad
    for kernel in compiled_kernels() + [new_kernel()] * bool(current_device()):
        assert not kernel.map_at_once(values, Affine(np.ones((11, 3))), out)
        assert kernel.map_at_once(values, Affine(np.ones((11, 3)), ignored=values[-1] != 1), out)
        assert (out == 10).all()


@given(
    st.sampled_from([1, 2, 9, 300]),
    st.sampled_from([1, 7, 65, 600, 1030]),
    st.sampled_from([0, 0.02, 0.3, 2]),
    SEEDS,
)
def test_sparse_products(rows, columns, density, seed):
    random = np.random.default_rng(seed)
    rows = min(rows, 9) if columns > 100 else rows
    stored = random.random((rows, columns)) < density * random.lognormal(0, 1, columns)
    values, matrix = stored * random.standard_normal(stored.shape), random.random((columns, 11))
    block = scipy.sparse.csr_array(values)

    def work(kernel):
        gram = kernel.resident(np.zeros((columns, columns)))
        sums = kernel.add_split_gram(gram, kernel.split(block, np.empty(values.size), 0.3))
        return kernel.collected(gram), sums, kernel.times(block, matrix)

    error, sizes = EPS * (4 + np.sqrt(max(rows, columns))), np.abs(values)
    for gram, sums, product in by_each(work):
        assert_within(gram, np.triu(values.T @ values), error * np.triu(sizes.T @ sizes))
        assert_within(sums, values.sum(axis=0), error * sizes.sum(axis=0))
        assert_within(product, values @ matrix, error * (sizes @ matrix))


@given(SHAPES, st.sampled_from(EDGES), st.sampled_from(TYPES), st.sampled_from(LAYOUTS), SEEDS)
def test_a_transposed_product_of_any_shape_type_and_layout(shape, count, dtype, layout, seed):
    random = np.random.default_rng(seed)
    values, matrix = drawn(random, shape, dtype), random.standard_normal((shape[0], count))
    shift = random.standard_normal(shape[1]) if seed % 2 else None
    before = random.standard_normal((shape[1], count))

    def work(kernel):
        kernel.add_transposed_product(laid_out(values, layout), matrix, out := before.copy(), shift)
        return [out]

    rows = (values.astype("f8") - (0 if shift is None else shift)).astype("g")
    bound = EPS * (4 + np.sqrt(shape[0])) * (np.abs(rows.T) @ np.abs(matrix) + np.abs(before))
    for (out,) in by_each(work):
        assert_within(out, before + rows.T @ matrix, bound)


@given(st.sampled_from([1, 9, 300]), st.sampled_from([1, 65]), st.sampled_from(EDGES), SEEDS)
def test_sparse_rows_times_any_number_of_vectors(rows, columns, count, seed):
    random = np.random.default_rng(seed)
    values = (random.random((rows, columns)) < 0.2) * random.standard_normal((rows, columns))
    right, left = random.random((columns, count)), random.random((rows, count))
    block = scipy.sparse.csr_array(values)

    def work(kernel):
        kernel.add_transposed_product(block, left, out := np.ones((columns, count)))
        return kernel.times(block, right), out

    error, sizes = EPS * (4 + np.sqrt(max(rows, columns))), np.abs(values)
    for product, transposed in by_each(work):
        assert_within(product, values @ right, error * (sizes @ right))
        assert_within(transposed, 1 + values.T @ left, error * (1 + sizes.T @ left))


@given(SHAPES, st.sampled_from([1, 5]), st.sampled_from(TYPES), st.sampled_from(LAYOUTS), SEEDS)
def test_the_means_of_groups_come_off_rows_of_any_type(shape, count, dtype, layout, seed):
    random = np.random.default_rng(seed)
    values, means = drawn(random, shape, dtype), random.standard_normal((count, shape[1]))
    groups, weights = random.integers(count, size=shape[0]), random.random(shape[0])
    gaps = random.random(shape) < 0.2 if seed % 2 else None
    by = Centring(means, groups if count > 1 else None, weights, gaps)

    def work(kernel):
        return (out := np.empty(shape)), *kernel.subtract_means(laid_out(values, layout), by, out)

    left = np.where(False if gaps is None else gaps, 0, values.astype("f8") - means[groups])
    members = (groups == np.arange(count)[:, None]) * weights.astype("g")
    error, squared = EPS * (4 + np.sqrt(shape[0])), weights @ left.astype("g") ** 2
    for out, sums, squares in by_each(work):
        assert np.array_equal(out, left)
        assert_within(sums, members @ left, error * (members @ np.abs(left)))
        assert_within(squares, squared, error * squared)


@given(SHAPES, st.sampled_from(TYPES), st.sampled_from(LAYOUTS), SEEDS)
def test_rows_of_any_type_are_widened_measured_and_rescaled(shape, dtype, layout, seed):
    random = np.random.default_rng(seed)
    values, divisors = drawn(random, shape, dtype), random.uniform(1, 2, shape[0])

    def work(kernel):
        rows = kernel.widen(laid_out(values, layout), np.empty(shape))
        measures, scaled = kernel.measure_rows(rows), rows.copy(order="CF"[seed % 2])
        kernel.rescale_rows(scaled, divisors, measures[:2])
        return rows, measures, scaled

    wide, error = values.astype("f8"), EPS * (4 + np.sqrt(shape[1]))
    offsets = wide.astype("g") - wide[:, :1]
    centred = offsets - offsets.mean(axis=1, keepdims=True)
    squared, spreads = (centred**2).sum(axis=1), np.abs(centred).max(axis=1)
    for rows, (shifts, remainders, squares), scaled in by_each(work):
        assert np.array_equal(rows, wide)
        found = shifts.astype("g") - wide[:, 0] + remainders
        assert_within(found, offsets.mean(axis=1), error * spreads)
        assert_within(squares, squared, error * squared)
        left = wide - shifts[:, None] - remainders[:, None]
        assert np.array_equal(scaled, left / divisors[:, None])


@given(st.sampled_from([1, 2, 3, 4, 8, 16]), st.integers(1, 300), SEEDS)
def test_shuffled_bytes_are_put_back(size, count, seed):
    values = np.random.default_rng(seed).integers(0, 256, (count, size), "u1")

    def work(kernel):
        kernel.unshuffle(values.T.flatten(), out := np.empty(count, f"V{size}"))
        return [out]

    for (out,) in by_each(work):
        assert out.tobytes() == values.tobytes()


@pytest.mark.parametrize(
    "wrong",
    [
        {"gram": np.zeros((4, 5))},
        {"gram": np.zeros((4, 4), "f4")},
        {"gram": np.zeros((4, 4), order="F")},
        {"values": np.zeros((3, 4), complex)},
        {"shift": np.zeros(3)},
        {"weights": np.zeros(4)},
        {"sign": 2},
    ],
)
def test_the_extension_refuses_arrays_that_it_would_overrun(wrong):
    given = {"gram": np.zeros((4, 4)), "values": np.zeros((3, 4))} | wrong
    with pytest.raises(ValueError, match="kernel"):
        compiled_kernels()[0].add_gram(**given)
