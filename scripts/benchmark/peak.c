/* This does nothing but float64 multiply-adds, in enough independent chains to keep a core full. */

#ifdef __AVX512F__
#define VECTOR_BYTES 64
#elif defined(__AVX__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif

typedef double Doubles __attribute__((vector_size(VECTOR_BYTES)));
enum { CHAINS = VECTOR_BYTES == 32 ? 12 : 24, LANES = VECTOR_BYTES / sizeof(double) };

double multiply_add(long count, double factor) {
    Doubles chains[CHAINS], total = {0};
    for (int chain = 0; chain < CHAINS; chain++) chains[chain] = total + (double)chain;
    for (long done = 0; done < count; done += CHAINS * LANES) {
#pragma GCC unroll 24
        for (int chain = 0; chain < CHAINS; chain++) {
            chains[chain] = chains[chain] * factor + factor;
        }
    }
    for (int chain = 0; chain < CHAINS; chain++) total += chains[chain];
    return total[0] + total[LANES - 1];
}
