// A .npy file either is refused, or gives an array that survives being written and read again.
#include "cli/formats/npy.h"
#include "cli/formats/operand.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static bool load(const void *data, size_t bytes, cli_array *array) {
    int file = memfd_create("input", 0);
    if (file < 0 || write(file, data, bytes) != (ssize_t)bytes)
        abort();
    lt_code code =
        cli_operand_load("v", CLI_FORMAT("/proc/self/fd/%d", file), array, &(lt_error){0});
    close(file);
    return code == LT_OK;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    cli_array array, again;
    bool is_npy =
        size > strlen(CLI_NPY_MAGIC) && !memcmp(data, CLI_NPY_MAGIC, strlen(CLI_NPY_MAGIC));
    if (is_npy && load(data, size, &array)) {
        char *written = NULL;
        size_t bytes = 0;
        FILE *file = cli_must(open_memstream(&written, &bytes));
        cli_npy_write(file, &array);
        fclose(file);
        if (!load(written, bytes, &again) || again.dtype != array.dtype ||
            memcmp(again.shape, array.shape, sizeof array.shape) != 0 ||
            memcmp(again.data, array.data, (size_t)cli_array_bytes(&array)) != 0)
            abort();
        free(written);
    }
    cli_end_command();
    return 0;
}
