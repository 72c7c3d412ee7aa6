/* This file asks the CPU which of the kernels it can run. */

#include "kernels.h"

extern const Kernels avx512_vnni_kernels, avx512_kernels, avx2_kernels, neon_kernels,
    portable_kernels;

int usable_kernels(const Kernels *found[MOST_KERNELS]) {
    int count = 0;
#if defined(__x86_64__)
    bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
    if (has_avx512 && __builtin_cpu_supports("avx512vnni")) found[count++] = &avx512_vnni_kernels;
    if (has_avx512) found[count++] = &avx512_kernels;
    if (has_avx2) found[count++] = &avx2_kernels;
#elif defined(__aarch64__)
    found[count++] = &neon_kernels;
#endif
    found[count++] = &portable_kernels;
    return count;
}
