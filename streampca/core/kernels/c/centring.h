/* This takes each group's means off its rows, and sums what is left, in one walk. */

INLINE void centre_row(const double *restrict row, const double *restrict means, double weight,
                       const uint8_t *restrict gaps, double *restrict out, double *restrict sums,
                       double *restrict squares, ptrdiff_t columns) {
    for (ptrdiff_t at = 0; at < columns; at++) {
        double value = row[at] - means[at];
        out[at] = value = gaps && gaps[at] ? 0 : value;
        sums[at] = __builtin_fma(value, weight, sums[at]);
        squares[at] = __builtin_fma(value * value, weight, squares[at]);
    }
}

/* Set `out`, which may be `values` itself, as `Centring` says, and add to its totals. They have the
 * bits of `sum_columns`, but for the sums of groups, which have those of a sparse product. */
static void subtract_means(Matrix values, Centring by, Matrix out, Scratch *scratch) {
    double *sums = scratch->left.sums, *squares = scratch->left.magnitudes;
    for (ptrdiff_t slab = 0; slab < values.rows; slab += SLAB_ROWS) {
        for (ptrdiff_t first = 0; first < values.columns; first += WIDEST) {
            ptrdiff_t columns = least(WIDEST, values.columns - first);
            for (ptrdiff_t at = 0; at < columns; at++) sums[at] = squares[at] = 0;
            for (ptrdiff_t row = slab; row < least(slab + SLAB_ROWS, values.rows); row++) {
                if (row % MOST_BLOCK_ROWS == 0) {
                    widen(part(values, row, MOST_BLOCK_ROWS, first, columns), scratch->strip);
                }
                ptrdiff_t group = by.groups ? by.groups[row] : 0;
                const double *own = scratch->strip + row % MOST_BLOCK_ROWS * columns;
                const double *means = (const double *)address(by.means, group, first);
                double *result = (double *)address(out, row, first), weight = by.weights[row];
                double *into = by.groups ? (double *)address(by.sums, group, first) : sums;
                if (by.gaps) {
                    const uint8_t *gaps = (const uint8_t *)by.gaps + row * values.columns + first;
                    centre_row(own, means, weight, gaps, result, into, squares, columns);
                } else {
                    centre_row(own, means, weight, NULL, result, into, squares, columns);
                }
            }
            for (ptrdiff_t at = 0; at < columns; at++) {
                if (!by.groups) *(double *)address(by.sums, 0, first + at) += sums[at];
                by.squares[first + at] += squares[at];
            }
        }
    }
}
