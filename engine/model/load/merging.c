#include "model/load/merging.h"

#include "base/util.h"

#include <math.h>
#include <stdlib.h>

enum { STRIP = 16 }; // a constant, so that the compiler keeps a strip's sums in vectors

// The update is summed first, so that each weight is rounded once more and not `rank` times.
static inline void add_strip(const lt_weight_update *merge, int64_t row, int64_t column, int width,
                             float *values) {
    float sums[STRIP] = {0};
    for (int64_t k = 0; k < merge->rank; k++) {
        const float left = merge->left[row * merge->rank + k];
        const float *right = merge->right + k * merge->columns + column;
        for (int i = 0; i < width; i++)
            sums[i] += left * right[i];
    }
    for (int i = 0; i < width; i++)
        values[i] += sums[i];
}

void lt_add_update(const lt_weight_update *merge, int64_t first, int64_t count, float *values) {
    while (count > 0) {
        const int64_t row = first / merge->columns, column = first % merge->columns;
        const int64_t run = lt_min(count, merge->columns - column);
        int64_t done = 0;
        for (; done + STRIP <= run; done += STRIP)
            add_strip(merge, row, column + done, STRIP, values + done);
        add_strip(merge, row, column + done, (int)(run - done), values + done);
        for (int64_t i = 0; merge->gains && i < run; i++)
            values[i] *= merge->gains[merge->transposed ? column + i : row];
        first += run;
        count -= run;
        values += run;
    }
}

lt_code lt_magnitudes_to_gains(const lt_source *source, float *magnitudes, lt_error *err) {
    const lt_weight_update *merge = source->merge;
    const int64_t outputs = merge->transposed ? merge->columns : merge->rows;
    double *squares = calloc((size_t)outputs, sizeof *squares);
    float *values = calloc((size_t)merge->columns, sizeof *values);
    lt_code code = squares && values ? LT_OK : lt_fail_memory(err);
    for (int64_t row = 0; row < merge->rows && code == LT_OK; row++) {
        code = lt_read_floats(source, row * merge->columns, merge->columns, values, err);
        for (int64_t i = 0; i < merge->columns; i++)
            squares[merge->transposed ? i : row] += (double)values[i] * values[i];
    }
    for (int64_t i = 0; i < outputs && code == LT_OK; i++) {
        magnitudes[i] = (float)(magnitudes[i] / sqrt(squares[i]));
        if (!isfinite(magnitudes[i]))
            code = lt_fail(err, LT_INVALID_ARGUMENT,
                           "%s: an output of tensor '%s' has the norm 0 or is not finite, so DoRA "
                           "cannot scale it",
                           source->file->path, source->stored->name);
    }
    free(squares);
    free(values);
    return code;
}
