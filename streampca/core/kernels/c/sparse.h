/* These are the products of sparse tiles. */

enum { ENTRIES_AHEAD = 4, LINES_AHEAD = 3, DENSE_RUN = 4 * LANES };

INLINE bool stores_any(ByColumn index, ptrdiff_t column) {
    return index.starts[column] < index.starts[column + 1];
}

/* Start loading a row from `position` on, until the CPU's own prefetcher takes over. Those lines
 * may lie past the end, which is harmless for a prefetch but not for a pointer. */
INLINE void prefetch_row(Sparse sparse, uint32_t position) {
    for (uintptr_t ahead = 0; ahead < LINES_AHEAD * LINE_BYTES; ahead += LINE_BYTES) {
        __builtin_prefetch((void *)((uintptr_t)(sparse.values + position) + ahead));
        __builtin_prefetch((void *)((uintptr_t)(sparse.indices + position) + ahead));
    }
}

/* Add the products of one sparse column with the later ones to its row of `gram`, and set its
 * `totals`. They are summed in the zeroed `products`, which stays in the L1 cache, and join `gram`
 * only when complete, so that no chain of additions is longer than a tile. */
INLINE void add_with_sparse(Matrix gram, Sparse sparse, ByColumn index, ptrdiff_t column,
                            Totals totals, double *restrict products) {
    ptrdiff_t last_entry = (ptrdiff_t)sparse.pointers[sparse.rows] - 1;
    double sum = 0, magnitudes = 0;
    for (ptrdiff_t at = index.starts[column]; at < index.starts[column + 1]; at++) {
        struct Entry entry = index.entries[at];
        prefetch_row(sparse, index.entries[least(at + ENTRIES_AHEAD, last_entry)].position);
        sum += entry.value;
        magnitudes += __builtin_fabs(entry.value);
        size_t row_end = sparse.pointers[entry.row + 1];
        PRAGMA(GCC unroll 4)
        for (size_t later = entry.position; later < row_end; later++) {
            double *product = products + sparse.indices[later];
            *product = __builtin_fma(entry.value, sparse.values[later], *product);
        }
    }
    totals.sums[column] = sum;
    totals.magnitudes[column] = magnitudes;
    double *out = (double *)address(gram, column, 0);
    for (ptrdiff_t other = column; other < sparse.columns; other++) {
        out[other] += products[other];
        products[other] = 0;
    }
}

/* Add the products of one sparse column with a run of the dense ones, from `first` on, to `gram`.
 * A last run that would be short starts earlier instead, if there is room. */
INLINE void add_with_dense(Matrix gram, Split tile, ByColumn index, ptrdiff_t column,
                           ptrdiff_t first) {
    ptrdiff_t count = least(DENSE_RUN, tile.dense_count);
    ptrdiff_t start = least(first, tile.dense_count - count);
    const struct Entry *entry = index.entries + index.starts[column];
    const struct Entry *end = index.entries + index.starts[column + 1];
    alignas(LINE_BYTES) double sums[DENSE_RUN] = {0};
    if (count == DENSE_RUN) {
        Doubles held[DENSE_RUN / LANES] = {0};
        for (; entry < end; entry++) {
            const double *row = tile.dense + entry->row * tile.dense_count + start;
            PRAGMA(GCC unroll 4)
            for (int v = 0; v < DENSE_RUN / LANES; v++) {
                held[v] = fused(broadcast(entry->value), load(row + v * LANES), held[v]);
            }
        }
        for (int v = 0; v < DENSE_RUN / LANES; v++) store(sums + v * LANES, held[v]);
    } else {
        for (; entry < end; entry++) {
            add_scaled(sums, entry->value, tile.dense + entry->row * count, count);
        }
    }
    for (ptrdiff_t at = first; at < start + count; at++) {
        ptrdiff_t other = tile.dense_columns[at];
        *(double *)address(gram, least(column, other), most(column, other)) += sums[at - start];
    }
}

/* Add the products of the sparse columns from `first` up to `stop` to the upper triangle of `gram`,
 * and set their `totals`. `products` has a zero for each column. */
static void add_sparse_gram(Matrix gram, Split tile, ByColumn index, ptrdiff_t first,
                            ptrdiff_t stop, Totals totals, double *products) {
    for (ptrdiff_t column = first; column < stop; column++) {
        if (!stores_any(index, column)) continue;
        add_with_sparse(gram, tile.sparse, index, column, totals, products);
    }
    for (ptrdiff_t run = 0; run < tile.dense_count; run += DENSE_RUN) { /* each stays in L2 */
        for (ptrdiff_t column = first; column < stop; column++) {
            if (stores_any(index, column)) add_with_dense(gram, tile, index, column, run);
        }
    }
}

/* Add sparse @ matrix to `out`. Both are float64, with contiguous rows. */
static void add_sparse_product(Sparse sparse, Matrix matrix, Matrix out) {
    for (ptrdiff_t row = 0; row < sparse.rows; row++) {
        double *sums = (double *)address(out, row, 0);
        for (size_t at = sparse.pointers[row]; at < sparse.pointers[row + 1]; at++) {
            const double *factors = (const double *)address(matrix, sparse.indices[at], 0);
            add_scaled(sums, sparse.values[at], factors, matrix.columns);
        }
    }
}
