/* This is pass 2: rows through an affine map, a strip of BLOCK_ROWS at a time.
 *
 * No row's result depends on the rows beside it, so one row alone gets the bits that it would in a
 * tile.
 */

enum {
    PACKED_MATRIX_VALUES = 1 << 16, /* stay in the L2 cache */
    MOST_UNPACKED_ROWS = 3,
    CHAINS = 16, /* into which a sum along a row is cut */
};

/* Cast and shift the part of some rows that starts at column `first`, into `strip`. */
static void shift_strip(Matrix rows, Affine map, ptrdiff_t first, double *restrict strip) {
    widen(rows, strip);
    for (ptrdiff_t row = 0; row < rows.rows; row++, strip += rows.columns) {
        for (ptrdiff_t at = 0; map.shift && at < rows.columns; at++) {
            strip[at] -= map.shift[first + at];
        }
        for (ptrdiff_t at = 0; map.ignored && at < rows.columns; at++) {
            strip[at] = ((const uint8_t *)map.ignored)[first + at] ? 0 : strip[at];
        }
    }
}

/* Sum the squares of (row - remainder) * gains. Here vectors must run along the sum, so it is cut
 * into a fixed number of chains, which is a multiple of every vector's width. */
static double squared_length(const double *row, const double *remainder, const double *gains,
                             ptrdiff_t columns) {
    Doubles chains[CHAINS / LANES] = {0};
    ptrdiff_t at = 0;
    for (; at + CHAINS <= columns; at += CHAINS) {
        for (int v = 0; v < CHAINS / LANES; v++) {
            ptrdiff_t first = at + v * LANES;
            Doubles values = (load(row + first) - load(remainder + first)) * load(gains + first);
            chains[v] = fused(values, values, chains[v]);
        }
    }
    double sum = 0;
    for (int chain = 0; chain < CHAINS; chain++) sum += chains[chain / LANES][chain % LANES];
    for (; at < columns; at++) {
        double value = (row[at] - remainder[at]) * gains[at];
        sum = __builtin_fma(value, value, sum);
    }
    return sum;
}

/* Put the product of a strip with the packed `matrix` into `results`, or add it to them. */
INLINE void multiply_strip(const double *strip, Panels matrix, ptrdiff_t columns, bool add,
                           double *results) {
    Scalars left = {(const char *)strip, matrix.depth * (ptrdiff_t)sizeof(double), sizeof(double)};
    Block block;
    for (ptrdiff_t column = 0, width; column < columns; column += width) {
        width = multiply(IN_FLOAT64, left, matrix, column, columns, &block);
        for (int row = 0; row < BLOCK_ROWS; row++) {
            for (int v = 0; v * LANES < width; v++) {
                double *out = results + row * BLOCK_COLUMNS + column + v * LANES;
                store(out, add ? load(out) + block.vectors[row][v] : block.vectors[row][v]);
            }
        }
    }
}

/* Do the same for `rows` rows of a strip, with a row-major `matrix` where it lies. */
static void multiply_unpacked(const double *strip, ptrdiff_t rows, Matrix matrix, bool add,
                              double *results) {
    for (ptrdiff_t row = 0; row < rows; row++, strip += matrix.rows, results += BLOCK_COLUMNS) {
        alignas(LINE_BYTES) double sums[BLOCK_COLUMNS] = {0};
        for (ptrdiff_t at = 0; at < matrix.rows; at++) {
            add_scaled(sums, strip[at], (const double *)address(matrix, at, 0), matrix.columns);
        }
        for (ptrdiff_t at = 0; at < matrix.columns; at++) {
            results[at] = add ? results[at] + sums[at] : sums[at];
        }
    }
}

/* Add the bias to `results`, round them into `out`, and tell whether all of those are finite. */
#define STORE_ROWS(name, c_type, Rounded)                                                        \
    static bool name(const double *results, const double *bias, Matrix out) {                    \
        Rounded faults = {0}; /* x - x is NaN unless x is finite */                              \
        for (ptrdiff_t row = 0; row < out.rows; row++, results += BLOCK_COLUMNS) {               \
            ptrdiff_t at = 0;                                                                    \
            for (; at + LANES <= out.columns; at += LANES) {                                     \
                Doubles sums = bias ? load(results + at) + load(bias + at) : load(results + at); \
                Rounded values = __builtin_convertvector(sums, Rounded);                         \
                faults += values - values;                                                       \
                __builtin_memcpy(address(out, row, at), &values, sizeof values);                 \
            }                                                                                    \
            for (; at < out.columns; at++) {                                                     \
                c_type value = (c_type)(bias ? results[at] + bias[at] : results[at]);            \
                faults += value - value;                                                         \
                __builtin_memcpy(address(out, row, at), &value, sizeof value);                   \
            }                                                                                    \
        }                                                                                        \
        bool are_finite = true;                                                                  \
        for (int lane = 0; lane < LANES; lane++) are_finite &= faults[lane] == 0;                \
        return are_finite;                                                                       \
    }
STORE_ROWS(store_float32, float, HalfFloats)
STORE_ROWS(store_float64, double, Doubles)
#undef STORE_ROWS

/* Map a slab's columns from `first` on, of which `map` holds the matrix's rows, and `packed` too if
 * it has any data. The results are stored if those columns are the last. */
static bool map_slab(Matrix slab, ptrdiff_t first, Affine map, Panels packed, Matrix out,
                     Lengths lengths, Scratch *scratch) {
    bool are_finite = true;
    for (ptrdiff_t row = 0; row < slab.rows; row += BLOCK_ROWS) {
        Matrix rows = part(slab, row, BLOCK_ROWS, first, WIDEST);
        double *strip = scratch->strip, *results = scratch->results + row * BLOCK_COLUMNS;
        shift_strip(rows, map, first, strip);
        for (ptrdiff_t each = 0; lengths.squares && each < rows.rows; each++) {
            lengths.squares[row + each] +=
                squared_length(strip + each * rows.columns, lengths.remainder + first,
                               lengths.gains + first, rows.columns);
        }
        if (packed.data) multiply_strip(strip, packed, out.columns, first > 0, results);
        else multiply_unpacked(strip, rows.rows, map.matrix, first > 0, results);
        if (first + rows.columns == slab.columns) {
            are_finite &= (out.type == FLOAT32 ? store_float32 : store_float64)(
                results, map.bias, part(out, row, BLOCK_ROWS, 0, out.columns));
        }
    }
    return are_finite;
}

/* Do as `map_rows`, for as few columns of results as `scratch` has room for. */
static bool map_to_few_columns(Matrix rows, Affine map, Matrix out, Lengths lengths,
                               Scratch *scratch) {
    bool packing_pays = rows.rows > MOST_UNPACKED_ROWS || map.matrix.column_step != sizeof(double);
    bool are_finite = true;
    Panels packed = {0};
    for (ptrdiff_t row = 0; row < rows.rows; row += SLAB_ROWS) {
        Matrix slab = part(rows, row, SLAB_ROWS, 0, rows.columns);
        Matrix results = part(out, row, SLAB_ROWS, 0, out.columns);
        for (ptrdiff_t first = 0; first == 0 || first < rows.columns; first += WIDEST) {
            Affine piece = map;
            piece.matrix = part(map.matrix, first, WIDEST, 0, out.columns);
            if (packing_pays && (row == 0 || rows.columns > WIDEST)) {
                Shifted unshifted = {.values = piece.matrix};
                packed = pack(unshifted, IN_FLOAT64, &scratch->right, scratch);
            }
            are_finite &= map_slab(slab, first, piece, packed, results, lengths, scratch);
        }
        if (lengths.squares) lengths.squares += slab.rows;
    }
    return are_finite;
}

/* Map `rows` into the float32 or float64 `out`, and tell whether every result is finite. Their
 * squared lengths are added to `lengths`, if it asks for them. */
static bool map_rows(Matrix rows, Affine map, Matrix out, Lengths lengths, Scratch *scratch) {
    ptrdiff_t fitting = PACKED_MATRIX_VALUES / most(least(rows.columns, WIDEST), 1);
    ptrdiff_t width = least(fitting / LINE_DOUBLES * LINE_DOUBLES, BLOCK_COLUMNS);
    bool are_finite = true;
    for (ptrdiff_t column = 0; column == 0 || column < out.columns; column += width) {
        Affine few = map;
        few.matrix = part(map.matrix, 0, rows.columns, column, width);
        few.bias = map.bias ? map.bias + column : NULL;
        Matrix results = part(out, 0, out.rows, column, width);
        are_finite &= map_to_few_columns(rows, few, results, lengths, scratch);
        lengths.squares = NULL; /* once is enough */
    }
    return are_finite;
}
