// A file that opens has tensors that can be read whole. Each input is tried as a file, and as a
// header before some data, since a right length is hard to come upon. What the command takes
// for a scaled tensor must have all its bytes.
#include "cli/formats/safetensors.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { DATA_BYTES = 256 };

static void check(const uint8_t *data, uint64_t bytes, bool as_header) {
    const int fd = memfd_create("fuzz", 0);
    if (fd < 0 || (as_header && write(fd, &bytes, sizeof bytes) < 0) ||
        write(fd, data, bytes) < 0 ||
        (as_header && ftruncate(fd, (off_t)(sizeof bytes + bytes + DATA_BYTES)) != 0))
        abort();
    lt_error err;
    lt_tensor_file file;
    if (lt_safetensors_adopt(fd, "fuzz", &file, &err) != LT_OK)
        return;
    for (const lt_stored_tensor *tensor = file.tensors; tensor < file.tensors + file.count;
         tensor++) {
        void *memory = malloc((size_t)tensor->bytes + 1);
        if (!memory || lt_tensor_file_find(&file, tensor->name) != tensor ||
            lt_tensor_file_read(&file, tensor, 0, tensor->bytes, memory, &err) != LT_OK)
            abort();
        free(memory);
        cli_array array;
        if (cli_stored_array(&file, tensor, &array, &err) == LT_OK &&
            layertap_dtype_is_scaled(array.dtype) && cli_array_bytes(&array) != tensor->bytes)
            abort();
    }
    cli_end_command();
    lt_tensor_file_close(&file);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    check(data, bytes, false);
    check(data, bytes, true);
    return 0;
}
