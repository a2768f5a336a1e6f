// Runs the op cases on the card with each type of cache, and prints them. --quick runs only the
// self-test's.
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
    for (int i = 0; i < LT_COUNT(types); i++) {
        lt_backend *card;
        lt_error err;
        if (lt_cuda_open(&(lt_cuda_options){types[i]}, &card, &err) != LT_OK) {
            fprintf(stderr, "layertap-op-cases: %s\n", err.message);
            return 1;
        }
        if ((quick ? lt_self_test : lt_full_test)(card, stdout, &err) != LT_OK)
            status = 1;
        card->close(card);
    }
    return status;
}
