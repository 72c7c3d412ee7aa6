/* These rearrange a sparse tile for its products. */

#include "kernels.h"

/* Add how many values each column stores to `counts`. */
void count_by_column(Sparse sparse, uint32_t *counts) {
    uint32_t stored = sparse.pointers[sparse.rows];
    for (size_t at = 0; at < stored; at++) counts[sparse.indices[at]]++;
}

/* Copy each value to its column's place in the zeroed dense part of `out`, or to the sparse part if
 * that place is negative. */
void deal_columns(Sparse sparse, const int32_t *places, Split out) {
    uint32_t kept = out.sparse.pointers[0] = 0;
    for (ptrdiff_t row = 0; row < sparse.rows; row++) {
        double *dense = out.dense + row * out.dense_count;
        for (size_t at = sparse.pointers[row], stop = sparse.pointers[row + 1]; at < stop; at++) {
            uint32_t column = sparse.indices[at];
            if (places[column] >= 0) {
                dense[places[column]] = sparse.values[at];
            } else {
                out.sparse.values[kept] = sparse.values[at];
                out.sparse.indices[kept++] = column;
            }
        }
        out.sparse.pointers[row + 1] = kept;
    }
}

/* Index the stored values by column, with a counting sort. The starts of `out` must be zeroed. */
void index_by_column(Sparse sparse, ByColumn out) {
    count_by_column(sparse, out.starts + 2);
    for (ptrdiff_t at = 2; at < sparse.columns + 2; at++) out.starts[at] += out.starts[at - 1];
    for (uint32_t row = 0; row < sparse.rows; row++) {
        for (uint32_t at = sparse.pointers[row], stop = sparse.pointers[row + 1]; at < stop; at++) {
            uint32_t place = out.starts[sparse.indices[at] + 1]++;
            out.entries[place] = (struct Entry){row, at, sparse.values[at]};
        }
    }
}

/* Add the upper triangle of `more` to the rows and columns `columns` of `gram`. */
void add_upper_at(Matrix gram, const uint32_t *columns, Matrix more) {
    for (ptrdiff_t row = 0; row < more.rows; row++) {
        double *out = (double *)address(gram, columns[row], 0);
        const double *added = (const double *)address(more, row, 0);
        for (ptrdiff_t at = row; at < more.columns; at++) out[columns[at]] += added[at];
    }
}
