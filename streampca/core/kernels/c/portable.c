/* These are the kernels for any CPU, one lane at a time. Without a fused multiply-add they are
 * still right, since the C library stands in for it, but they are very slow. */

#include "kernels.h"

#define VECTOR_BYTES 16
#include "vectors.h"

enum { BLOCK_ROWS = 4, DOT_ROWS = 2, DOT_BIAS = 0 };

INLINE Doubles fused(Doubles a, Doubles b, Doubles c) {
    for (int lane = 0; lane < LANES; lane++) c[lane] = __builtin_fma(a[lane], b[lane], c[lane]);
    return c;
}

INLINE Floats fused32(Floats a, Floats b, Floats c) {
    for (int lane = 0; lane < 2 * LANES; lane++) {
        c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
    }
    return c;
}

INLINE Words dot(Words a, Words b, Words c) {
    for (int lane = 0; lane < 2 * LANES; lane++) {
        c[lane] += (int16_t)a[lane] * (int16_t)b[lane] + (a[lane] >> 16) * (b[lane] >> 16);
    }
    return c;
}

#define KERNELS portable_kernels
#define NAME "portable"
#include "template.h"
