/* This undoes HDF5's shuffle, which stores the first byte of every value, then the second, and so
 * on. */

/* Whole words vectorise far better than single bytes do. */
#define INTERLEAVE(word_type)                                                             \
    for (ptrdiff_t value = 0; value < count; value++) {                                   \
        word_type word = 0;                                                               \
        for (size_t byte = 0; byte < sizeof word; byte++) {                               \
            size_t place = IS_LITTLE_ENDIAN ? byte : sizeof word - 1 - byte;              \
            word |= (word_type)((word_type)planes[byte * count + value] << (8 * place));  \
        }                                                                                 \
        __builtin_memcpy(out + value * sizeof word, &word, sizeof word);                  \
    }

/* Restore `count` values of `size` bytes. */
static void unshuffle(const uint8_t *restrict planes, uint8_t *restrict out, ptrdiff_t count,
                      ptrdiff_t size) {
    switch (size) {
    case 2: INTERLEAVE(uint16_t) break;
    case 4: INTERLEAVE(uint32_t) break;
    case 8: INTERLEAVE(uint64_t) break;
    default:
        for (ptrdiff_t byte = 0; byte < size; byte++) {
            const uint8_t *plane = planes + byte * count;
            for (ptrdiff_t at = 0; at < count; at++) out[at * size + byte] = plane[at];
        }
    }
}
