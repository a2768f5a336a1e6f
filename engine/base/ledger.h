// Counts the bytes that one holder has, against its limit. It allocates nothing itself, and one
// thread at a time may use it.
#ifndef LT_BASE_LEDGER_H
#define LT_BASE_LEDGER_H

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    int64_t held; // changed by lt_ledger_add alone
    int64_t limit;
} lt_ledger;

// Counts `bytes` more, whatever the limit. A negative number gives bytes back.
static inline void lt_ledger_add(lt_ledger *ledger, int64_t bytes) {
    ledger->held += bytes;
}

static inline bool lt_ledger_has_room(const lt_ledger *ledger, int64_t bytes) {
    return ledger->held + bytes <= ledger->limit;
}

#endif
