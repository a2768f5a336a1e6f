#include "cli/formats/npy.h"

#include "base/util.h"

#include <stdlib.h>
#include <string.h>

enum { MAGIC_BYTES = sizeof CLI_NPY_MAGIC - 1, HEADER_ALIGNMENT = 64 };

void cli_npy_write(FILE *file, const cli_array *array) {
    cli_buffer header = {0};
    cli_buffer_format(&header, "{'descr': '%s', 'fortran_order': False, 'shape': (",
                      array->dtype == LAYERTAP_INT32     ? "<i4"
                      : array->dtype == LAYERTAP_FLOAT16 ? "<f2"
                                                         : "<f4");
    for (size_t axis = 0; axis < array->rank; axis++)
        cli_buffer_format(&header, "%lld,", (long long)array->shape[axis]);
    cli_buffer_format(&header, ")}");
    int start = MAGIC_BYTES + 4;
    int length = (int)lt_round_up(start + (int64_t)header.bytes + 1, HEADER_ALIGNMENT) - start;
    fprintf(file, "%s%c%c%c%c%-*s\n", CLI_NPY_MAGIC, 1, 0, length & 0xff, length >> 8, length - 1,
            header.data);
    free(header.data);

    if (array->dtype != LAYERTAP_BFLOAT16 && !layertap_dtype_is_scaled(array->dtype)) {
        fwrite(array->data, 1, (size_t)cli_array_bytes(array), file);
        return;
    }
    float wide[1024];
    for (int64_t first = 0, all = cli_array_count(array); first < all; first += LT_COUNT(wide)) {
        const int64_t count = lt_min(LT_COUNT(wide), all - first);
        cli_array_floats(array, first, count, wide);
        fwrite(wide, sizeof *wide, (size_t)count, file);
    }
}
