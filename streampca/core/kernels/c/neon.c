/* These are the kernels for 64-bit Arm. They use its 8-bit dot product if the compiler's target
 * has it, as that of macOS does. */

#include "kernels.h"

#ifdef __aarch64__
#include <arm_neon.h>

#define VECTOR_BYTES 16
#include "vectors.h"

enum { BLOCK_ROWS = 8, DOT_BIAS = 0 };

INLINE Doubles fused(Doubles a, Doubles b, Doubles c) {
    return (Doubles)vfmaq_f64((float64x2_t)c, (float64x2_t)a, (float64x2_t)b);
}

INLINE Floats fused32(Floats a, Floats b, Floats c) {
    return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

#ifdef __ARM_FEATURE_DOTPROD
enum { DOT_ROWS = 4 };

INLINE Words dot(Words a, Words b, Words c) {
    return (Words)vdotq_s32((int32x4_t)c, (int8x16_t)a, (int8x16_t)b);
}
#else
enum { DOT_ROWS = 2 };

/* A product of two signed bytes fits in 16 bits. */
INLINE Words dot(Words a, Words b, Words c) {
    return (Words)vpadalq_s16((int32x4_t)c, vmulq_s16((int16x8_t)a, (int16x8_t)b));
}
#endif

#define KERNELS neon_kernels
#define NAME "neon"
#include "template.h"
#endif
