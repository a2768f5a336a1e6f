#include "files/fingerprint.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <xxhash.h>
#ifdef LT_XXHASH_DISPATCHES
#include <xxh_x86dispatch.h> // the same hashes, in the processor's widest vectors
#endif

void lt_fingerprint_add(lt_fingerprint *whole, const char *label, const void *data, size_t bytes) {
    lt_fingerprint_add_rows(whole, label, 0, 1, data, bytes);
}

void lt_fingerprint_add_rows(lt_fingerprint *whole, const char *label, int64_t first, int64_t rows,
                             const void *data, size_t row_bytes) {
    const XXH128_hash_t name = XXH3_128bits(label, strlen(label));
    lt_fingerprint sum = {0};
    for (int64_t row = 0; row < rows; row++) {
        const XXH128_hash_t content =
            XXH3_128bits((const char *)data + (size_t)row * row_bytes, row_bytes);
        const uint64_t words[] = {name.low64, name.high64, (uint64_t)(first + row), content.low64,
                                  content.high64};
        const XXH128_hash_t part = XXH3_128bits(words, sizeof words);
        sum.low += part.low64;
        sum.high += part.high64;
    }
    __atomic_fetch_add(&whole->low, sum.low, __ATOMIC_RELAXED);
    __atomic_fetch_add(&whole->high, sum.high, __ATOMIC_RELAXED);
}

void lt_fingerprint_text(const lt_fingerprint *whole, char text[LT_FINGERPRINT_TEXT_BYTES]) {
    snprintf(text, LT_FINGERPRINT_TEXT_BYTES, "%016" PRIx64 "%016" PRIx64, whole->high, whole->low);
}
