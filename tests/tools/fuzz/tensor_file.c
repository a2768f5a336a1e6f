// A file of any format that opens has tensors whose first and last elements can be read.
#include "files/tensor_file.h"

#include "base/util.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    const int fd = memfd_create("fuzz", 0);
    if (fd < 0 || write(fd, data, bytes) < 0)
        abort();
    lt_error err;
    lt_tensor_file file;
    if (lt_tensor_file_adopt(fd, "fuzz", &file, &err) != LT_OK)
        return 0;
    for (int i = 0; i < lt_min(file.count, 64); i++) {
        const lt_stored_tensor *tensor = &file.tensors[i];
        char memory[4 * 1024];
        const int64_t part = lt_min(tensor->bytes, 1024);
        if (lt_tensor_file_find(&file, tensor->name) != tensor ||
            lt_tensor_file_read(&file, tensor, 0, part, memory, &err) != LT_OK ||
            lt_tensor_file_read(&file, tensor, tensor->bytes - part, part, memory, &err) != LT_OK)
            abort();
        if (part == tensor->bytes)
            (void)lt_tensor_file_read_operand(&file, tensor, memory, &err);
    }
    lt_tensor_file_close(&file);
    return 0;
}
