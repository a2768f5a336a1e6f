// A 128-bit digest of many labelled parts, which may come in any order and from any thread.
//
//     lt_fingerprint whole = {0};
//     lt_fingerprint_add(&whole, "config.json", text, bytes);
//     lt_fingerprint_text(&whole, hex);
//
// It is the sum of the parts' XXH3-128 hashes. That tells models apart, and is no defence against
// someone who crafts a checkpoint. Results are stored with it, so its definition must not change.
#ifndef LT_FILES_FINGERPRINT_H
#define LT_FILES_FINGERPRINT_H

#include <stddef.h>
#include <stdint.h>

enum { LT_FINGERPRINT_TEXT_BYTES = 33 };

typedef struct {
    uint64_t low, high;
} lt_fingerprint;

void lt_fingerprint_add(lt_fingerprint *whole, const char *label, const void *data, size_t bytes);

// Each row is a part, labelled with its number too, so it does not matter how rows are grouped.
void lt_fingerprint_add_rows(lt_fingerprint *whole, const char *label, int64_t first, int64_t rows,
                             const void *data, size_t row_bytes);

// In lower-case hexadecimal, once every part has been added.
void lt_fingerprint_text(const lt_fingerprint *whole, char text[LT_FINGERPRINT_TEXT_BYTES]);

#endif
