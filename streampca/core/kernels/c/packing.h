/* This is the one walk over a slab, which casts, shifts, weighs, sums and packs it.
 *
 * A panel's columns past the last are filled with whatever lies next. Their products are computed
 * along with the others, and never read.
 */

enum { STRIP_VALUES = SLAB_ROWS * LINE_DOUBLES };

INLINE Shifted shifted_part(Shifted rows, ptrdiff_t row, ptrdiff_t count, ptrdiff_t column,
                            ptrdiff_t columns) {
    return (Shifted){part(rows.values, row, count, column, columns),
                     rows.shift ? rows.shift + column : NULL,
                     rows.weights ? rows.weights + row : NULL};
}

/* Ready `packed` for a slab, and return the width of the panels that it will fill. */
INLINE ptrdiff_t begin_packing(Shifted slab, Arithmetic arithmetic, Packed *packed) {
    ptrdiff_t line = LINE_BYTES / item_bytes(arithmetic), columns = slab.values.columns;
    ptrdiff_t padded = (columns + line - 1) / line * line;
    for (ptrdiff_t column = 0; column < padded; column++) {
        packed->shift[column] = slab.shift && column < columns ? slab.shift[column] : 0;
        packed->sums[column] = packed->magnitudes[column] = 0;
    }
    return padded;
}

/* Walk down one vector of a strip's columns. `out` is NULL if they are only to be summed. */
INLINE void walk_down(const double *strip, Matrix shape, const double *weights, const double *roots,
                      Arithmetic arithmetic, Packed *packed, ptrdiff_t column, char *out) {
    Doubles shift = load(packed->shift + column);
    Doubles sum = load(packed->sums + column), magnitudes = load(packed->magnitudes + column);
    for (ptrdiff_t row = 0; row < shape.rows; row++) {
        Doubles values = load(strip + row * shape.columns + column) - shift;
        if (arithmetic == IN_FLOAT32) magnitudes += magnitude(values);
        if (weights) {
            sum = fused(values, broadcast(weights[row]), sum);
            values *= roots[row];
        } else {
            sum += values;
        }
        if (out && arithmetic == IN_FLOAT64) {
            store(out + row * LINE_BYTES, values);
        } else if (out) {
            HalfFloats rounded = __builtin_convertvector(values, HalfFloats);
            __builtin_memcpy(out + row * LINE_BYTES, &rounded, sizeof rounded);
        }
    }
    store(packed->sums + column, sum);
    if (arithmetic == IN_FLOAT32) store(packed->magnitudes + column, magnitudes);
}

/* Sum a slab of at most WIDEST columns into `packed`, and pack it as floats if `keep` says so. */
INLINE Panels pack_floats(Shifted slab, Arithmetic arithmetic, bool keep, Packed *packed,
                          Scratch *scratch) {
    Panels panels = {packed->panels, slab.values.rows};
    ptrdiff_t padded = begin_packing(slab, arithmetic, packed);
    ptrdiff_t fitting = STRIP_VALUES / most(padded, LINE_DOUBLES);
    ptrdiff_t strip_rows = most(fitting / MOST_BLOCK_ROWS, 1) * MOST_BLOCK_ROWS;
    double roots[SLAB_ROWS];
    for (ptrdiff_t first = 0; first < slab.values.rows; first += strip_rows) {
        Shifted strip = shifted_part(slab, first, strip_rows, 0, WIDEST);
        widen(strip.values, scratch->strip);
        for (ptrdiff_t row = 0; strip.weights && row < strip.values.rows; row++) {
            roots[row] = __builtin_sqrt(strip.weights[row]);
        }
        for (ptrdiff_t column = 0; column < padded; column += LANES) {
            char *out = keep ? packed_at(panels, arithmetic, column) + first * LINE_BYTES : NULL;
            walk_down(scratch->strip, strip.values, strip.weights, roots, arithmetic, packed,
                      column, out);
        }
    }
    return panels;
}

/* Bytes are multiplied as signed ones, so this much is taken from each, and from its shift. */
INLINE int byte_offset(Type type) { return type == UINT8 ? 128 : 0; }

/* Put a row of bytes into the bits of `words` from `place` on. */
INLINE void insert_row(Matrix row, ptrdiff_t step, int place, uint32_t *restrict words) {
    const uint8_t *bytes = (const uint8_t *)row.data;
    uint8_t largest = row.type == BOOL ? 1 : UINT8_MAX, flip = (uint8_t)byte_offset(row.type);
    for (ptrdiff_t column = 0; column < row.columns; column++) {
        uint8_t byte = bytes[column * step] < largest ? bytes[column * step] : largest;
        uint32_t value = (uint32_t)(int8_t)(byte ^ flip);
        words[column] |= (value & UINT32_MAX >> (32 - 32 / DOT_ROWS)) << place;
    }
}

/* Pack a slab of bytes, with DOT_ROWS rows in each word. Unlike floats, they are not shifted
 * first, since they would no longer fit. Their sums are, and so is their product afterwards. */
static Panels pack_bytes(Shifted slab, Packed *packed) {
    Matrix values = slab.values;
    Panels panels = {packed->panels, (values.rows + DOT_ROWS - 1) / DOT_ROWS};
    ptrdiff_t padded = begin_packing(slab, IN_INTEGERS, packed), lanes = lanes_in(IN_INTEGERS);
    const Words ones = (DOT_ROWS == 4 ? 0x01010101 : 0x00010001) - (Words){0};
    alignas(LINE_BYTES) uint32_t words[WIDEST];
    alignas(LINE_BYTES) int32_t sums[WIDEST] = {0};
    for (ptrdiff_t line = 0; line < panels.depth; line++) {
        __builtin_memset(words, 0, (size_t)padded * sizeof *words);
        for (int r = 0; r < least(DOT_ROWS, values.rows - line * DOT_ROWS); r++) {
            Matrix row = part(values, line * DOT_ROWS + r, 1, 0, WIDEST);
            if (row.column_step == 1) insert_row(row, 1, r * 32 / DOT_ROWS, words);
            else insert_row(row, row.column_step, r * 32 / DOT_ROWS, words);
        }
        for (ptrdiff_t column = 0; column < padded; column += lanes) {
            Doubles vector = load(words + column);
            store(packed_at(panels, IN_INTEGERS, column) + line * LINE_BYTES, vector);
            store(sums + column, (Doubles)dot(ones, (Words)vector, (Words)load(sums + column)));
        }
    }
    for (ptrdiff_t column = 0; column < values.columns; column++) {
        packed->shift[column] -= byte_offset(values.type);
        double unshifted = (double)(sums[column] - DOT_BIAS * DOT_ROWS * panels.depth);
        packed->sums[column] = unshifted - (double)values.rows * packed->shift[column];
    }
    return panels;
}

static Panels pack(Shifted slab, Arithmetic arithmetic, Packed *packed, Scratch *scratch) {
    switch (arithmetic) {
    case IN_FLOAT64: return pack_floats(slab, IN_FLOAT64, true, packed, scratch);
    case IN_FLOAT32: return pack_floats(slab, IN_FLOAT32, true, packed, scratch);
    default: return pack_bytes(slab, packed);
    }
}

static void add_sums(double *sums, ptrdiff_t count, const Packed *packed) {
    for (ptrdiff_t column = 0; column < count; column++) sums[column] += packed->sums[column];
}

/* Add the sum of each column of `rows` to `sums`. */
static void sum_columns(Shifted rows, double *sums, Scratch *scratch) {
    for (ptrdiff_t row = 0; row < rows.values.rows; row += SLAB_ROWS) {
        for (ptrdiff_t column = 0; column < rows.values.columns; column += WIDEST) {
            Shifted slab = shifted_part(rows, row, SLAB_ROWS, column, WIDEST);
            pack_floats(slab, IN_FLOAT64, false, &scratch->left, scratch);
            add_sums(sums + column, slab.values.columns, &scratch->left);
        }
    }
}
