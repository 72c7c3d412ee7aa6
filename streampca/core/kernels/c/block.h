/* This is the innermost loop of both passes: a block of products that stays in the registers.
 *
 * Its right operand is packed in panels. A panel is as many columns as fill a cache line, with one
 * line for each row, so that the loop reads nothing but consecutive lines.
 */

enum { BLOCK_VECTORS = 3, BLOCK_WORDS = 2 * LANES * BLOCK_VECTORS };

typedef union {
    Doubles vectors[BLOCK_ROWS][BLOCK_VECTORS];
    double doubles[BLOCK_ROWS][BLOCK_WORDS / 2];
    float floats[BLOCK_ROWS][BLOCK_WORDS];
    int32_t integers[BLOCK_ROWS][BLOCK_WORDS];
} Block;

/* These panels hold `depth` lines each. In integers, a line has DOT_ROWS rows. */
typedef struct {
    char *data;
    ptrdiff_t depth;
} Panels;

/* The left operand's values are broadcast one by one, so they may lie in any order. */
typedef struct {
    const char *data;
    ptrdiff_t row_step, depth_step;
} Scalars;

INLINE ptrdiff_t item_bytes(Arithmetic arithmetic) { return arithmetic == IN_FLOAT64 ? 8 : 4; }
INLINE ptrdiff_t lanes_in(Arithmetic arithmetic) { return VECTOR_BYTES / item_bytes(arithmetic); }

/* Return where a column lies in the first line of its panel. */
INLINE char *packed_at(Panels panels, Arithmetic arithmetic, ptrdiff_t column) {
    size_t byte = (size_t)(column * item_bytes(arithmetic));
    return panels.data + byte / LINE_BYTES * (panels.depth + 1) * LINE_BYTES + byte % LINE_BYTES;
}

INLINE Doubles multiply_add(Arithmetic arithmetic, const char *left, Doubles right, Doubles sum) {
    switch (arithmetic) {
    case IN_FLOAT64: return fused(broadcast(LOAD(double, left)), right, sum);
    case IN_FLOAT32:
        return (Doubles)fused32(LOAD(float, left) - (Floats){0}, (Floats)right, (Floats)sum);
    default: return (Doubles)dot(broadcast_word(left), (Words)right, (Words)sum);
    }
}

INLINE void multiply_vectors(Arithmetic arithmetic, int vectors, Scalars left, Panels right,
                             ptrdiff_t column, Block *out) {
    const char *panels[BLOCK_VECTORS];
    Doubles sums[BLOCK_ROWS][BLOCK_VECTORS] = {0};
    for (int v = 0; v < vectors; v++) {
        panels[v] = packed_at(right, arithmetic, column + v * lanes_in(arithmetic));
    }
    PRAGMA(GCC unroll 4)
    for (ptrdiff_t line = 0; line < right.depth; line++) {
        PRAGMA(GCC unroll 8)
        for (int row = 0; row < BLOCK_ROWS; row++) {
            const char *scalar = left.data + row * left.row_step + line * left.depth_step;
            /* AVX2's integer products need a register, so the third vector is read each time. */
            if (arithmetic == IN_INTEGERS && VECTOR_BYTES == 32 && vectors == 3) {
                __asm__ volatile("" : "+r"(panels[2]));
            }
            PRAGMA(GCC unroll 3)
            for (int v = 0; v < vectors; v++) {
                Doubles vector = load(panels[v] + line * LINE_BYTES);
                sums[row][v] = multiply_add(arithmetic, scalar, vector, sums[row][v]);
            }
        }
    }
    PRAGMA(GCC unroll 8)
    for (int row = 0; row < BLOCK_ROWS; row++) {
        PRAGMA(GCC unroll 3)
        for (int v = 0; v < vectors; v++) out->vectors[row][v] = sums[row][v];
    }
}

/* Set `out` to the products of `left` with the next block of the columns from `column` up to
 * `stop`, and return how many columns that is. */
INLINE ptrdiff_t multiply(Arithmetic arithmetic, Scalars left, Panels right, ptrdiff_t column,
                          ptrdiff_t stop, Block *out) {
    ptrdiff_t lanes = lanes_in(arithmetic), vectors = (stop - column + lanes - 1) / lanes;
    /* Four vectors go as two and two, since a block of one waits on its loads. */
    vectors = vectors == 4 ? 2 : least(vectors, BLOCK_VECTORS);
    switch (vectors) { /* so that each loop is compiled for its width */
    case 1: multiply_vectors(arithmetic, 1, left, right, column, out); break;
    case 2: multiply_vectors(arithmetic, 2, left, right, column, out); break;
    default: multiply_vectors(arithmetic, 3, left, right, column, out);
    }
    return least(vectors * lanes, stop - column);
}

/* Add a multiple of a row to `sums`. A loop of these gives a block's bits, with nothing packed. */
INLINE void add_scaled(double *restrict sums, double factor, const double *restrict row,
                       ptrdiff_t count) {
    ptrdiff_t at = 0;
    PRAGMA(GCC unroll 4)
    for (; at + LANES <= count; at += LANES) {
        store(sums + at, fused(broadcast(factor), load(row + at), load(sums + at)));
    }
    for (; at < count; at++) sums[at] = __builtin_fma(factor, row[at], sums[at]);
}
