/* This casts a few rows of any stored type and order to float64, in the L1 cache. Nothing after it
 * has to know how they were stored. The loops are plain ones, for the compiler to vectorise. */

/* Convert a float16 by its bits. It has masks rather than branches, so that it vectorises. */
INLINE float from_float16(uint32_t half) {
    int32_t unsigned_half = half & 0x7fff;
    uint32_t is_subnormal = -(uint32_t)(unsigned_half < 0x400);
    uint32_t is_not_finite = -(uint32_t)(unsigned_half >= 0x7c00);
    union { float value; uint32_t bits; } single = {(float)unsigned_half * 0x1p-24f};
    uint32_t normal = ((uint32_t)unsigned_half << 13) + (112u << 23);
    normal |= is_not_finite & 0x7f800000;
    single.bits = (single.bits & is_subnormal) | (normal & ~is_subnormal) | (half & 0x8000) << 16;
    return single.value;
}

#define LOAD(c_type, at) ({ c_type value; __builtin_memcpy(&value, at, sizeof value); value; })
#define BITS(width) \
    (swapped ? __builtin_bswap##width(LOAD(uint##width##_t, at)) : LOAD(uint##width##_t, at))

INLINE double value_at(const char *at, Type type, bool swapped) {
    switch (type) {
    case BOOL: return LOAD(uint8_t, at) != 0;
    case INT8: return LOAD(int8_t, at);
    case UINT8: return LOAD(uint8_t, at);
    case INT16: return (int16_t)BITS(16);
    case UINT16: return (uint16_t)BITS(16);
    case INT32: return (int32_t)BITS(32);
    case UINT32: return BITS(32);
    case INT64: return (double)(int64_t)BITS(64);
    case UINT64: return (double)BITS(64);
    case FLOAT16: return from_float16(BITS(16));
    case FLOAT32:
        if (!swapped) return LOAD(float, at);
        return (union { uint32_t bits; float value; }){BITS(32)}.value;
    default:
        if (!swapped) return LOAD(double, at);
        return (union { uint64_t bits; double value; }){BITS(64)}.value;
    }
}

/* Cast `count` runs of `length` consecutive values, which start `step` bytes apart. */
INLINE void widen_runs_as(const char *run, ptrdiff_t step, ptrdiff_t count, ptrdiff_t length,
                          double *restrict out, Type type, bool swapped) {
    ptrdiff_t size = size_of(type);
    for (; count > 0; count--, run += step, out += length) {
        for (ptrdiff_t at = 0; at < length; at++) {
            out[at] = value_at(run + at * size, type, swapped);
        }
    }
}

/* Cast the contiguous rows of `from`, by a loop that was compiled for their type. */
static void widen_runs(Matrix from, double *out) {
#define AS(type, swapped) \
    widen_runs_as(from.data, from.row_step, from.rows, from.columns, out, type, swapped)
#define CASE(type)                                             \
    case type:                                                 \
        if (from.swapped && size_of(type) > 1) AS(type, true); \
        else AS(type, false);                                  \
        break;
    switch (from.type) {
        CASE(BOOL) CASE(INT8) CASE(UINT8) CASE(INT16) CASE(UINT16) CASE(INT32) CASE(UINT32)
        CASE(INT64) CASE(UINT64) CASE(FLOAT16) CASE(FLOAT32) CASE(FLOAT64)
    }
#undef CASE
#undef AS
}

/* Transpose a square of LANES vectors, by shuffling its two halves together until it is done. */
INLINE void transpose_square(const double *from, ptrdiff_t from_step, double *to,
                             ptrdiff_t to_step) {
    Doubles rows[LANES], next[LANES];
    for (int row = 0; row < LANES; row++) rows[row] = load(from + row * from_step);
    for (int round = 1; round < LANES; round *= 2) {
        for (int row = 0; row < LANES / 2; row++) {
            next[2 * row] = SHUFFLE(rows[row], rows[row + LANES / 2], FIRST_HALVES);
            next[2 * row + 1] = SHUFFLE(rows[row], rows[row + LANES / 2], SECOND_HALVES);
        }
        for (int row = 0; row < LANES; row++) rows[row] = next[row];
    }
    for (int row = 0; row < LANES; row++) store(to + row * to_step, rows[row]);
}

/* Cast contiguous columns, LANES of them at a time, and turn them into rows. */
static void widen_columns(Matrix from, double *out) {
    alignas(LINE_BYTES) double runs[LANES * SLAB_ROWS];
    for (ptrdiff_t first = 0; first < from.columns; first += LANES, out += LANES) {
        Matrix some = transposed(part(from, 0, SLAB_ROWS, first, LANES));
        widen_runs(some, runs);
        for (ptrdiff_t at = 0; at < some.rows; at++) { /* too many streams for the CPU to follow */
            uintptr_t next = (uintptr_t)address(some, at, some.columns);
            for (ptrdiff_t byte = 0; byte <= some.columns * some.column_step; byte += LINE_BYTES) {
                __builtin_prefetch((void *)(next + (uintptr_t)byte + LINE_BYTES), 0, 2);
            }
        }
        ptrdiff_t row = 0;
        for (; some.rows == LANES && row + LANES <= from.rows; row += LANES) {
            transpose_square(runs + row, from.rows, out + row * from.columns, from.columns);
        }
        for (; row < from.rows; row++) {
            for (ptrdiff_t at = 0; at < some.rows; at++) {
                out[row * from.columns + at] = runs[at * from.rows + row];
            }
        }
    }
}

/* Copy at most SLAB_ROWS rows to the row-major `out`. */
static void widen(Matrix from, double *out) {
    ptrdiff_t size = size_of(from.type);
    if (from.column_step == size) {
        if (from.row_step == from.columns * size) { /* one long run beats many narrow rows */
            from.columns *= from.rows;
            from.rows = 1;
        }
        widen_runs(from, out);
    } else if (from.row_step == size) {
        widen_columns(from, out);
    } else { /* each value is a run of its own */
        for (ptrdiff_t row = 0; row < from.rows; row++) {
            widen_runs(transposed(part(from, row, 1, 0, from.columns)), out + row * from.columns);
        }
    }
}
