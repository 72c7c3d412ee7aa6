/* These are the vectors of one instruction set, whose file has defined VECTOR_BYTES. */

typedef double Doubles __attribute__((vector_size(VECTOR_BYTES)));
typedef float Floats __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t Words __attribute__((vector_size(VECTOR_BYTES)));
typedef int64_t Longs __attribute__((vector_size(VECTOR_BYTES)));
typedef float HalfFloats __attribute__((vector_size(VECTOR_BYTES / 2)));

enum { LANES = VECTOR_BYTES / sizeof(double) };

INLINE Doubles load(const void *from) {
    Doubles vector;
    __builtin_memcpy(&vector, from, sizeof vector);
    return vector;
}

INLINE void store(void *to, Doubles vector) { __builtin_memcpy(to, &vector, sizeof vector); }

/* Subtracting zero changes no value, not even -0, so this compiles to a plain broadcast. */
INLINE Doubles broadcast(double value) { return value - (Doubles){0}; }

INLINE Words broadcast_word(const void *from) {
#if VECTOR_BYTES == 32
    /* As a float it takes just a load. As an integer, on Zen, it takes a turn from the products. */
    Floats vector;
    __asm__("vbroadcastss %1, %0" : "=x"(vector) : "m"(*(const char (*)[4])from));
    return (Words)vector;
#else
    int32_t word;
    __builtin_memcpy(&word, from, sizeof word);
    return word - (Words){0};
#endif
}

INLINE Doubles magnitude(Doubles vector) { return (Doubles)((Longs)vector & INT64_MAX); }

/* These pick the lanes that interleave the first halves of two vectors, and their second halves. */
#if VECTOR_BYTES == 64
#define FIRST_HALVES 0, 8, 1, 9, 2, 10, 3, 11
#define SECOND_HALVES 4, 12, 5, 13, 6, 14, 7, 15
#elif VECTOR_BYTES == 32
#define FIRST_HALVES 0, 4, 1, 5
#define SECOND_HALVES 2, 6, 3, 7
#else
#define FIRST_HALVES 0, 2
#define SECOND_HALVES 1, 3
#endif

#ifdef __clang__
#define SHUFFLE(one, other, lanes) __builtin_shufflevector(one, other, lanes)
#else
#define SHUFFLE(one, other, lanes) __builtin_shuffle(one, other, (Longs){lanes})
#endif
