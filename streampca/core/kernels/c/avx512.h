/* This is what AVX-512 does alike with and without its 8-bit dot product. */

#define VECTOR_BYTES 64
#include "vectors.h"

enum { BLOCK_ROWS = 8 };

INLINE Doubles fused(Doubles a, Doubles b, Doubles c) { return _mm512_fmadd_pd(a, b, c); }
INLINE Floats fused32(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
