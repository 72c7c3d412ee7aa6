/* This is pass 1: the upper triangle of the product of shifted rows with themselves.
 *
 * One packed copy of a slab serves as both operands, where BLAS packs it twice.
 */

/* This is some columns of a slab, from column `first` of the Gram matrix on. */
typedef struct {
    const Packed *packed;
    Panels panels;
    ptrdiff_t first, columns, rows;
} Operand;

/* Return entry (row, at) of a block, which belongs to column i of `left` and j of `right`. */
INLINE double block_entry(Arithmetic arithmetic, const Block *block, int row, ptrdiff_t at,
                          Operand left, ptrdiff_t i, Operand right, ptrdiff_t j) {
    if (arithmetic == IN_FLOAT64) return block->doubles[row][at];
    if (arithmetic == IN_FLOAT32) return block->floats[row][at];
    /* Bytes are shifted only now. Every term is a small whole number, so nothing is rounded. */
    double shift = left.packed->shift[i], sum = left.packed->sums[i] + (double)left.rows * shift;
    return block->integers[row][at] - shift * right.packed->sums[j] -
           sum * (right.packed->shift[j] + DOT_BIAS);
}

/* Add the part of a block of `width` columns that lies inside the upper triangle of `gram`. */
INLINE void add_block(Matrix gram, Arithmetic arithmetic, double sign, const Block *block,
                      Operand left, ptrdiff_t i, Operand right, ptrdiff_t j, ptrdiff_t width) {
    ptrdiff_t column = right.first + j, widest = BLOCK_VECTORS * lanes_in(arithmetic);
    for (int row = 0; row < least(BLOCK_ROWS, left.columns - i); row++) {
        double *restrict out = (double *)address(gram, i + row, column);
        ptrdiff_t first = most(i + row - column, 0);
#define ADD(at) \
    out[at] += sign * block_entry(arithmetic, block, row, at, left, i + row, right, j + at)
        if (first == 0 && width == widest) { /* known bounds make a loop without ends */
            for (ptrdiff_t at = 0; at < widest; at++) ADD(at);
        } else {
            for (ptrdiff_t at = first; at < width; at++) ADD(at);
        }
#undef ADD
    }
}

/* Start loading the block that is about to be worked out, since `gram` is larger than the cache. */
INLINE void prefetch_block(Matrix gram, Arithmetic arithmetic, ptrdiff_t row, ptrdiff_t column) {
    ptrdiff_t width = BLOCK_VECTORS * lanes_in(arithmetic);
    Matrix block = part(gram, row, BLOCK_ROWS, column, width);
    for (row = 0; row < block.rows; row++) {
        for (column = 0; column < block.columns; column += LINE_DOUBLES) {
            __builtin_prefetch(address(block, row, column), 1, 2);
        }
    }
}

/* This is a call of its own, so that nothing else needs a register. AVX2 has none to spare, and one
 * sum that goes to the stack halves the speed. */
__attribute__((noinline)) static ptrdiff_t multiply_packed(Arithmetic arithmetic, const char *left,
                                                           Panels right, ptrdiff_t column,
                                                           ptrdiff_t stop, Block *out) {
    Scalars scalars = {left, item_bytes(arithmetic), LINE_BYTES};
    switch (arithmetic) {
    case IN_FLOAT64: return multiply(IN_FLOAT64, scalars, right, column, stop, out);
    case IN_FLOAT32: return multiply(IN_FLOAT32, scalars, right, column, stop, out);
    default: return multiply(IN_INTEGERS, scalars, right, column, stop, out);
    }
}

INLINE void add_products_in(Matrix gram, Arithmetic arithmetic, double sign, Operand left,
                            Operand right) {
    ptrdiff_t lanes = lanes_in(arithmetic);
    Block block;
    for (ptrdiff_t start = 0; start < right.columns; start += BLOCK_COLUMNS) {
        ptrdiff_t stop = least(start + BLOCK_COLUMNS, right.columns);
        for (ptrdiff_t i = 0; i < least(left.columns, right.first + stop); i += BLOCK_ROWS) {
            const char *scalars = packed_at(left.panels, arithmetic, i);
            for (ptrdiff_t j = most(start, (i - right.first) / lanes * lanes); j < stop;) {
                prefetch_block(gram, arithmetic, i, right.first + j);
                ptrdiff_t width =
                    multiply_packed(arithmetic, scalars, right.panels, j, stop, &block);
                add_block(gram, arithmetic, sign, &block, left, i, right, j, width);
                j += width;
            }
        }
    }
}

static void add_products(Matrix gram, Arithmetic arithmetic, double sign, Operand left,
                         Operand right) {
    switch (arithmetic) {
    case IN_FLOAT64: add_products_in(gram, IN_FLOAT64, sign, left, right); break;
    case IN_FLOAT32: add_products_in(gram, IN_FLOAT32, sign, left, right); break;
    case IN_INTEGERS: add_products_in(gram, IN_INTEGERS, sign, left, right); break;
    }
}

INLINE Operand packed_operand(Shifted slab, Arithmetic arithmetic, ptrdiff_t first,
                              ptrdiff_t columns, Packed *packed, Scratch *scratch) {
    slab = shifted_part(slab, 0, slab.values.rows, first, columns);
    Panels panels = pack(slab, arithmetic, packed, scratch);
    return (Operand){packed, panels, first, slab.values.columns, slab.values.rows};
}

/* Add the product of the transposed `rows` and `matrix` to `out`, of at most WIDEST columns. */
static void add_transposed_product(Shifted rows, Matrix matrix, Matrix out, Scratch *scratch) {
    Block block;
    for (ptrdiff_t row = 0; row < matrix.rows; row += SLAB_ROWS) {
        Shifted factors = {.values = part(matrix, row, SLAB_ROWS, 0, WIDEST)};
        Panels right = pack(factors, IN_FLOAT64, &scratch->right, scratch);
        for (ptrdiff_t first = 0; first < out.rows; first += BLOCK_COLUMNS) {
            Shifted slab = shifted_part(rows, row, SLAB_ROWS, first, BLOCK_COLUMNS);
            Panels left = pack(slab, IN_FLOAT64, &scratch->left, scratch);
            for (ptrdiff_t i = 0; i < slab.values.columns; i += BLOCK_ROWS) {
                Scalars scalars = {packed_at(left, IN_FLOAT64, i), sizeof(double), LINE_BYTES};
                for (ptrdiff_t j = 0, width; j < out.columns; j += width) {
                    width = multiply(IN_FLOAT64, scalars, right, j, out.columns, &block);
                    for (int own = 0; own < least(BLOCK_ROWS, slab.values.columns - i); own++) {
                        double *restrict sums = (double *)address(out, first + i + own, j);
                        for (ptrdiff_t at = 0; at < width; at++) sums[at] += block.doubles[own][at];
                    }
                }
            }
        }
    }
}

/* Tell whether the squares of an operand keep to float32's normal range. NaN does not. */
static bool suits_float32(Operand operand) {
    double least_sum = 1e-15 * (double)operand.rows;
    bool suits = true;
    for (ptrdiff_t column = 0; column < operand.columns; column++) {
        double sum = operand.packed->magnitudes[column];
        suits &= (sum <= 1e18) & ((sum == 0) | (sum >= least_sum));
    }
    return suits;
}

static bool all_suit_float32(Shifted slab, Operand left, Scratch *scratch) {
    bool suits = suits_float32(left);
    for (ptrdiff_t first = left.columns; suits && first < slab.values.columns; first += WIDEST) {
        suits = suits_float32(
            packed_operand(slab, IN_FLOAT32, first, WIDEST, &scratch->right, scratch));
    }
    return suits;
}

/* Add `sign` times the first rows of the upper triangle of rows' @ rows to `gram`, which may be at
 * most WIDEST tall, and add the sums of as many columns to `sums`. A slab that float32 cannot
 * square is multiplied in float64. */
static void add_gram(Matrix gram, Shifted rows, Arithmetic arithmetic, double sign, double *sums,
                     Scratch *scratch) {
    ptrdiff_t count = SLAB_ROWS * (arithmetic == IN_FLOAT64 ? 1 : arithmetic == IN_FLOAT32 ? 2 : 4);
    for (ptrdiff_t row = 0; row < rows.values.rows; row += count) {
        Shifted slab = shifted_part(rows, row, count, 0, gram.columns);
        Operand left = packed_operand(slab, arithmetic, 0, gram.rows, &scratch->left, scratch);
        if (arithmetic == IN_FLOAT32 && !all_suit_float32(slab, left, scratch)) {
            add_gram(gram, slab, IN_FLOAT64, sign, sums, scratch);
            continue;
        }
        add_sums(sums, gram.rows, left.packed);
        add_products(gram, arithmetic, sign, left, left);
        for (ptrdiff_t first = gram.rows; first < gram.columns; first += BLOCK_COLUMNS) {
            Operand right =
                packed_operand(slab, arithmetic, first, BLOCK_COLUMNS, &scratch->right, scratch);
            add_products(gram, arithmetic, sign, left, right);
        }
    }
}
