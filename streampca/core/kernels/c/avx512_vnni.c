/* These are the kernels for AVX-512 with its 8-bit dot product, of signed and unsigned bytes. */

#include "kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma")
#include "avx512.h"

enum { DOT_ROWS = 4, DOT_BIAS = 128 };

INLINE Words dot(Words a, Words b, Words c) {
    __m512i unsigned_b = (__m512i)b ^ _mm512_set1_epi8(INT8_MIN);
    return (Words)_mm512_dpbusd_epi32((__m512i)c, unsigned_b, (__m512i)a);
}

#define KERNELS avx512_vnni_kernels
#define NAME "avx512"
#include "template.h"
END_TARGET
#endif
