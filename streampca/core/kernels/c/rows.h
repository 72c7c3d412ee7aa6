/* These measure and rescale each row by itself, while it is in the L1 cache. */

/* Sum (row - shift) - remainder, or its squares, in the chains of `squared_length`. */
INLINE double sum_along(Matrix rows, ptrdiff_t number, double shift, double remainder,
                        bool squared) {
    const double *row = (const double *)address(rows, number, 0);
    Doubles chains[CHAINS / LANES] = {0};
    ptrdiff_t at = 0, columns = rows.columns;
    for (; at + CHAINS <= columns; at += CHAINS) {
        for (int v = 0; v < CHAINS / LANES; v++) {
            Doubles values = load(row + at + v * LANES) - shift - remainder;
            chains[v] = squared ? fused(values, values, chains[v]) : chains[v] + values;
        }
    }
    double sum = 0;
    for (int chain = 0; chain < CHAINS; chain++) sum += chains[chain / LANES][chain % LANES];
    for (; at < columns; at++) {
        double value = row[at] - shift - remainder;
        sum = squared ? __builtin_fma(value, value, sum) : sum + value;
    }
    return sum;
}

/* Find each float64 row's mean, in two terms, and its sum of squares about that. The three are
 * found for several rows in turn, since each waits for the one before. */
static void measure_rows(Matrix rows, Measures out) {
    double *shifts = out.shifts, *remainders = out.remainders, *squares = out.sizes;
    double count = (double)rows.columns;
    for (ptrdiff_t first = 0; first < rows.rows; first += MOST_BLOCK_ROWS) {
        ptrdiff_t stop = least(first + MOST_BLOCK_ROWS, rows.rows);
        for (ptrdiff_t at = first; at < stop; at++) {
            shifts[at] = sum_along(rows, at, 0, 0, false) / count;
        }
        for (ptrdiff_t at = first; at < stop; at++) {
            remainders[at] = sum_along(rows, at, shifts[at], 0, false) / count;
        }
        for (ptrdiff_t at = first; at < stop; at++) {
            squares[at] = sum_along(rows, at, shifts[at], remainders[at], true);
        }
    }
}

/* Replace each float64 row by ((row - shift) - remainder) / divisor. */
static void rescale_rows(Matrix rows, Measures by) {
    for (ptrdiff_t at = 0; at < rows.rows; at++) {
        double *row = (double *)address(rows, at, 0);
        double shift = by.shifts[at], remainder = by.remainders[at], divisor = by.sizes[at];
        for (ptrdiff_t column = 0; column < rows.columns; column++) {
            row[column] = (row[column] - shift - remainder) / divisor;
        }
    }
}

/* Copy `values` to the contiguous, row-major `out`. */
static void widen_all(Matrix values, double *out) {
    ptrdiff_t step = values.column_step == size_of(values.type) ? SLAB_ROWS : 4 * LINE_DOUBLES;
    for (ptrdiff_t row = 0; row < values.rows; row += step) {
        widen(part(values, row, step, 0, values.columns), out + row * values.columns);
    }
}
