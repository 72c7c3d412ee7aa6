/* This makes the kernels of one instruction set, whose file defines these first:
 *
 * KERNELS, NAME    the variable to define, and what to call it
 * BLOCK_ROWS       the height of a block that its registers hold, three vectors wide
 * fused, fused32   a * b + c in float64 and in float32, rounded once
 * dot              c plus the products of the DOT_ROWS integers in each word of a and of b
 * DOT_BIAS         what `dot` adds to each integer of b first, where it needs them unsigned
 */

#include "widening.h"

#include "block.h"
#include "packing.h"

#include "centring.h"
#include "gram.h"
#include "mapping.h"
#include "rows.h"
#include "shuffle.h"
#include "sparse.h"

const Kernels KERNELS = {
    NAME,     sum_columns,     subtract_means,     add_gram,  add_transposed_product,
    map_rows, add_sparse_gram, add_sparse_product, unshuffle, measure_rows,
    rescale_rows, widen_all,
};
