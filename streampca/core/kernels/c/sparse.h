/* These are the products of sparse tiles. */

enum { ENTRIES_AHEAD = 4, LINES_AHEAD = 3, DENSE_RUN = 4 * LANES };
enum { ROW_VECTORS = 4, WALKED_ROWS = 4096, CACHED_VALUES = 1 << 16 };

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

/* Go through a row's values from `at` on, up to the column `stop`, and return where that is. The
 * registers hold `vectors` vectors of `own`: to sum into, or else to spread over the `others`. */
INLINE uint32_t walk_row(Sparse sparse, size_t at, size_t end, ptrdiff_t stop, bool spreads,
                         int vectors, double *own, Matrix others) {
    Doubles held[ROW_VECTORS];
    for (int v = 0; v < vectors; v++) held[v] = load(own + v * LANES);
    for (; at < end && sparse.indices[at] < stop; at++) {
        double *other = (double *)address(others, sparse.indices[at], 0);
        Doubles value = broadcast(sparse.values[at]);
        PRAGMA(GCC unroll 4)
        for (int v = 0; v < vectors; v++) {
            if (spreads) store(other + v * LANES, fused(value, held[v], load(other + v * LANES)));
            else held[v] = fused(value, load(other + v * LANES), held[v]);
        }
    }
    for (int v = 0; !spreads && v < vectors; v++) store(own + v * LANES, held[v]);
    return (uint32_t)at;
}

/* Do that for all the rows, a range of columns at a time, so that its part of `across` stays in
 * the L2 cache. Rows with few values take fewer ranges. */
INLINE void walk_run(Sparse sparse, bool spreads, int vectors, Matrix along, Matrix across) {
    ptrdiff_t each_row = sparse.pointers[sparse.rows] / most(sparse.rows, 1);
    ptrdiff_t ranges = least(sparse.columns * along.columns / CACHED_VALUES, each_row / 32) + 1;
    uint32_t places[WALKED_ROWS];
    for (ptrdiff_t first = 0; first < sparse.rows; first += WALKED_ROWS) {
        const uint32_t *pointers = sparse.pointers + first;
        for (ptrdiff_t range = 1; range <= ranges; range++) {
            ptrdiff_t stop = sparse.columns * range / ranges;
            for (ptrdiff_t row = 0; row < least(WALKED_ROWS, sparse.rows - first); row++) {
                places[row] = walk_row(sparse, range > 1 ? places[row] : pointers[row],
                                       pointers[row + 1], stop, spreads, vectors,
                                       (double *)address(along, first + row, 0), across);
            }
        }
    }
}

/* `along` has a row for each sparse row, and `across` one for each column. */
INLINE void walk_rows(Sparse sparse, bool spreads, Matrix along, Matrix across) {
    ptrdiff_t first = 0;
#define RUNS(vectors)                                                                    \
    for (; first + vectors * LANES <= along.columns; first += vectors * LANES) {         \
        walk_run(sparse, spreads, vectors, part(along, 0, along.rows, first, vectors * LANES), \
                 part(across, 0, across.rows, first, vectors * LANES));                  \
    }
    RUNS(ROW_VECTORS) RUNS(3) RUNS(2) RUNS(1)
#undef RUNS
    for (ptrdiff_t row = 0; first < along.columns && row < sparse.rows; row++) {
        double *own = (double *)address(along, row, first);
        for (size_t at = sparse.pointers[row]; at < sparse.pointers[row + 1]; at++) {
            double *other = (double *)address(across, sparse.indices[at], first);
            add_scaled(spreads ? other : own, sparse.values[at], spreads ? own : other,
                       along.columns - first);
        }
    }
}

/* Add sparse @ matrix to `out`, or the same of the transpose. Both are float64, by rows. */
static void add_sparse_product(Sparse sparse, bool is_transposed, Matrix matrix, Matrix out) {
    if (is_transposed) walk_rows(sparse, true, matrix, out);
    else walk_rows(sparse, false, out, matrix);
}
