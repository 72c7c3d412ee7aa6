/* These are the kernels for AVX-512, with its 16-bit dot product. */

#include "kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,fma")
#include "avx512.h"

enum { DOT_ROWS = 2, DOT_BIAS = 0 };

INLINE Words dot(Words a, Words b, Words c) {
    return c + (Words)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}

#define KERNELS avx512_kernels
#define NAME "avx512"
#include "template.h"
END_TARGET
#endif
