// Runs the op cases on the card with each type of cache, as it usually is and then batch-invariant,
// and prints them. --quick runs only the self-test's.
#include "base/util.h"
#include "check/self_test.h"
#include "cuda/loader.h"

#include <stdlib.h>

int main(int count, char **arguments) {
    bool quick = count == 2 && strcmp(arguments[1], "--quick") == 0;
    if (count > 1 && !quick) {
        fputs("Usage: layertap-op-cases [--quick]\n", stderr);
        return 2;
    }
    setenv("LAYERTAP_CUDA_UNCACHED", "1", 0); // so that compute-sanitizer sees each buffer
    const lt_dtype types[] = {LT_BF16, LT_F32, LT_F16};
    int status = 0;
    for (int i = 0; i < 2 * LT_COUNT(types); i++) {
        const lt_cuda_options options = {types[i % LT_COUNT(types)], i >= LT_COUNT(types)};
        lt_backend *card;
        lt_error err;
        if (lt_cuda_open(&options, &card, &err) != LT_OK) {
            fprintf(stderr, "layertap-op-cases: %s\n", err.message);
            return 1;
        }
        if ((quick ? lt_self_test : lt_full_test)(card, stdout, &err) != LT_OK)
            status = 1;
        if (card->slow_paths[LT_SLOW_BLAS_REFUSED] > 0) {
            puts("WRONG: cuBLAS refused some of those products");
            status = 1;
        }
        card->close(card);
    }
    return status;
}
