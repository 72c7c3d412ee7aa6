/* These are the kernels for AVX2 with FMA, which has only 16 registers. */

#include "kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

BEGIN_TARGET("avx2,fma")
#define VECTOR_BYTES 32
#include "vectors.h"

enum { BLOCK_ROWS = 4, DOT_ROWS = 2, DOT_BIAS = 0 };

INLINE Doubles fused(Doubles a, Doubles b, Doubles c) { return _mm256_fmadd_pd(a, b, c); }
INLINE Floats fused32(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

INLINE Words dot(Words a, Words b, Words c) {
    Doubles sum = (Doubles)c;
    /* Given a plain sum, the compiler regroups several and runs out of registers. */
    __asm__("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16((__m256i)a, (__m256i)b)));
    return (Words)sum;
}

#define KERNELS avx2_kernels
#define NAME "avx2"
#include "template.h"
END_TARGET
#endif
