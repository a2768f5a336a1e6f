// The ledger: with LAYERTAP_EMULATOR_LEDGER=FILE, a line for each call that would reach a card's
// driver. A call costs the host microseconds on a card, and the counts are the same without one.
#include "card.h"

#include <cstdio>
#include <cstdlib>

namespace emulator {

// The file is opened each time, so a test may name another, or empty it, between two counts.
void write_ledger(const char *kind, const char *what) {
    const char *path = getenv("LAYERTAP_EMULATOR_LEDGER");
    if (!path || !*path)
        return;
    FILE *file = fopen(path, "ae");
    if (!file || fprintf(file, "%s %s\n", kind, what) < 0 || fclose(file) != 0) {
        perror("CUDA emulator: LAYERTAP_EMULATOR_LEDGER");
        abort();
    }
}

} // namespace emulator
