/* This is the interface of the kernels, which know nothing of Python.
 *
 * They are written once, in the headers that `template.h` gathers, and compiled once for each
 * instruction set. All give the same bits, by three rules:
 *
 * - Vectors run across the entries of a result, never along a sum. So each entry is the same chain
 *   of operations, whatever the vector's width.
 * - The lengths of those chains are the constants below, which no instruction set may change.
 * - Every fused multiply-add is spelt out, and -ffp-contract=off forbids any other.
 */
#pragma once

#include <stdalign.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    SLAB_ROWS = 256,     /* are summed at once in float64; twice as many in float32, and so on */
    WIDEST = 1024,       /* the most rows of a Gram matrix in a call, and a map's longest chain */
    BLOCK_COLUMNS = 192, /* of a slab take 400 kB, and so stay in the L2 cache */
    LINE_BYTES = 64,
    LINE_DOUBLES = LINE_BYTES / sizeof(double),
    MOST_BLOCK_ROWS = 8,
    IS_LITTLE_ENDIAN = __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
};

typedef enum {
    BOOL, INT8, UINT8, INT16, UINT16, INT32, UINT32, INT64, UINT64,
    FLOAT16, FLOAT32, FLOAT64,
} Type;

/* This describes values as they are stored. They need no alignment, and steps are in bytes. */
typedef struct {
    char *data;
    ptrdiff_t rows, columns, row_step, column_step;
    Type type;
    bool swapped; /* whether the byte order is the other one */
} Matrix;

/* This stands for the rows of `values` less `shift`, each counted `weights` times. */
typedef struct {
    Matrix values;
    const double *shift;   /* or NULL, for zeros */
    const double *weights; /* or NULL, for ones */
} Shifted;

/* This takes from each row the row of `means` for its group, and leaves zeros in the `gaps`. */
typedef struct {
    Matrix means;
    const uint32_t *groups; /* or NULL, if there is one */
    const double *weights;
    const bool *gaps; /* row-major, or NULL */
    Matrix sums;      /* of what is left, by group */
    double *squares;  /* and of its squares, in all */
} Centring;

/* This is the type in which values are multiplied. IN_INTEGERS takes bytes and a whole shift. */
typedef enum { IN_FLOAT64, IN_FLOAT32, IN_INTEGERS } Arithmetic;

/* This is the map (rows - shift) @ matrix + bias, in which `ignored` columns count as zero. */
typedef struct {
    Matrix matrix;
    const double *shift, *bias; /* either may be NULL */
    const bool *ignored;        /* or NULL */
} Affine;

/* This asks for the squared length of each (row - shift - remainder) * gains. */
typedef struct {
    const double *remainder, *gains;
    double *squares; /* or NULL, if they are not wanted */
} Lengths;

/* These are each row's mean, in two terms, and a size: its squares about that, or its divisor. */
typedef struct {
    double *shifts, *remainders, *sizes;
} Measures;

/* These are compressed sparse rows. Their indices are sorted, distinct and below `columns`. */
typedef struct {
    uint32_t *pointers, *indices;
    double *values;
    ptrdiff_t rows, columns;
} Sparse;

/* This is a sparse tile whose fuller columns have been taken out as a row-major array. */
typedef struct {
    Sparse sparse;
    double *dense;
    const uint32_t *dense_columns;
    ptrdiff_t dense_count;
} Split;

/* The stored values of column j are those of entries[starts[j]] up to entries[starts[j + 1]]. */
typedef struct {
    uint32_t *starts; /* with room for two more than there are columns */
    struct Entry {
        uint32_t row, position;
        double value;
    } *entries;
} ByColumn;

/* These get the sum of each sparse column, and the sum of its magnitudes. */
typedef struct {
    double *sums, *magnitudes;
} Totals;

/* These are a slab's columns, packed for multiplying, with what the walk found of them. */
typedef struct {
    /* Each panel has a line of slack, so that they do not all compete for one set of the cache. */
    alignas(LINE_BYTES) char panels[WIDEST / LINE_DOUBLES * (SLAB_ROWS + 1) * LINE_BYTES];
    alignas(LINE_BYTES) double shift[WIDEST], sums[WIDEST], magnitudes[WIDEST];
} Packed;

/* This is all the memory that a call works in. Each thread needs its own. */
typedef struct {
    Packed left, right;
    alignas(LINE_BYTES) double strip[MOST_BLOCK_ROWS * WIDEST + 2 * LINE_DOUBLES];
    alignas(LINE_BYTES) double results[SLAB_ROWS * BLOCK_COLUMNS];
} Scratch;

/* Each function is explained where it is defined. */
typedef struct {
    const char *name;
    void (*sum_columns)(Shifted, double *sums, Scratch *);
    void (*subtract_means)(Matrix, Centring, Matrix out, Scratch *);
    void (*add_gram)(Matrix, Shifted, Arithmetic, double sign, double *sums, Scratch *);
    void (*add_transposed_product)(Shifted, Matrix, Matrix out, Scratch *);
    bool (*map_rows)(Matrix, Affine, Matrix out, Lengths, Scratch *);
    void (*add_sparse_gram)(Matrix, Split, ByColumn, ptrdiff_t first, ptrdiff_t stop, Totals,
                            double *products);
    void (*add_sparse_product)(Sparse, bool is_transposed, Matrix, Matrix out);
    void (*unshuffle)(const uint8_t *, uint8_t *out, ptrdiff_t count, ptrdiff_t size);
    void (*measure_rows)(Matrix, Measures out);
    void (*rescale_rows)(Matrix, Measures);
    void (*widen)(Matrix, double *out);
} Kernels;

/* Fill `found` with the kernels that this CPU can run, the fastest first, and count them. */
enum { MOST_KERNELS = 4 };
int usable_kernels(const Kernels *found[MOST_KERNELS]);

/* These only move values about, so one build of them serves every CPU. */
void count_by_column(Sparse, uint32_t *counts);
void deal_columns(Sparse, const int32_t *places, Split out);
void index_by_column(Sparse, ByColumn out);
void add_upper_at(Matrix gram, const uint32_t *columns, Matrix more);

#define INLINE static inline __attribute__((always_inline))

INLINE ptrdiff_t least(ptrdiff_t one, ptrdiff_t other) { return one < other ? one : other; }
INLINE ptrdiff_t most(ptrdiff_t one, ptrdiff_t other) { return one > other ? one : other; }

INLINE ptrdiff_t size_of(Type type) {
    switch (type) {
    case BOOL: case INT8: case UINT8: return 1;
    case INT16: case UINT16: case FLOAT16: return 2;
    case INT32: case UINT32: case FLOAT32: return 4;
    default: return 8;
    }
}

INLINE char *address(Matrix matrix, ptrdiff_t row, ptrdiff_t column) {
    return matrix.data + row * matrix.row_step + column * matrix.column_step;
}

/* Return the part of `matrix` that starts at a row and a column, and is at most this large. */
INLINE Matrix part(Matrix matrix, ptrdiff_t row, ptrdiff_t rows, ptrdiff_t column,
                   ptrdiff_t columns) {
    matrix.data = address(matrix, row, column);
    matrix.rows = least(rows, matrix.rows - row);
    matrix.columns = least(columns, matrix.columns - column);
    return matrix;
}

INLINE Matrix transposed(Matrix m) {
    return (Matrix){m.data, m.columns, m.rows, m.column_step, m.row_step, m.type, m.swapped};
}

/* Between these two, the compiler may use the instructions that `features` names. */
#define PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define BEGIN_TARGET(features) \
    PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC push_options) PRAGMA(GCC target(features))
#define END_TARGET PRAGMA(GCC pop_options)
#endif
