#include "model/load/narrowing.h"

#include "base/util.h"
#include "model/load/identity.h"
#include "ops/scaled.h"

#include <stdlib.h>

// The chunk's rows of its matrix, row-major. The caller frees them, also after a failure.
static lt_code read_values(const lt_stored_rows *chunk, float **values, lt_error *err) {
    const int64_t columns = chunk->matrix->shape[1], count = chunk->rows * columns;
    *values = malloc((size_t)(count + chunk->rows) * sizeof(float));
    if (!*values)
        return lt_fail_memory(err);
    if (!chunk->transposed)
        return lt_read_floats(chunk->source, chunk->first * columns, count, *values, err);
    float *line = *values + count;
    for (int64_t column = 0; column < columns; column++) {
        LT_TRY(lt_read_floats(chunk->source,
                              (chunk->origin + column) * chunk->source->stored->shape[1] +
                                  chunk->first,
                              chunk->rows, line, err));
        for (int64_t row = 0; row < chunk->rows; row++)
            (*values)[row * columns + column] = line[row];
    }
    return LT_OK;
}

lt_code lt_measure_chunk(const lt_stored_rows *chunk, lt_error *err) {
    if (lt_format_of(chunk->matrix) != LT_NVFP4 || chunk->source->format != LT_UNSCALED)
        return LT_OK;
    float *values;
    const lt_code code = read_values(chunk, &values, err);
    float largest =
        code == LT_OK ? lt_largest_of(values, chunk->rows * chunk->matrix->shape[1]) : 0;
    free(values);
    for (float known = 0; known < largest;)
        if (__atomic_compare_exchange(&chunk->source->largest, &known, &largest, false,
                                      __ATOMIC_RELAXED, __ATOMIC_RELAXED))
            break;
    return code;
}

static lt_code quantise(const lt_stored_rows *chunk, lt_scaled_matrix *host, lt_error *err) {
    host->outer = lt_float_scale(LT_NVFP4, chunk->source->largest);
    float *values;
    const lt_code code = read_values(chunk, &values, err);
    for (int64_t row = 0; row < chunk->rows && code == LT_OK; row++)
        lt_quantise_row(host, row, values + row * host->columns);
    free(values);
    return code;
}

// `host` starts `skipped` rows before the chunk, where a block of scales does.
static lt_code read_quantised(const lt_stored_rows *chunk, int64_t skipped, lt_scaled_matrix *host,
                              lt_error *err) {
    const lt_source *codes = chunk->source, *scales = codes->scales;
    const lt_format_traits traits = lt_traits_of(host->format);
    const int64_t row_bytes = lt_scaled_row_bytes(host), across = lt_scale_columns(host);
    const int64_t first = traits.block_rows ? chunk->first / traits.block_rows * across : 0;
    const int64_t count = lt_scale_rows(host) * across;
    host->outer = codes->outer;
    LT_TRY(lt_tensor_file_read(codes->file, codes->stored, chunk->first * row_bytes,
                               chunk->rows * row_bytes, host->codes + skipped * row_bytes, err));
    return traits.scale == LT_SCALE_F32
               ? lt_read_floats(scales, first, count, (float *)host->scales, err)
               : lt_tensor_file_read(scales->file, scales->stored, first, count, host->scales, err);
}

lt_code lt_pack_scaled_chunk(lt_backend *backend, const lt_stored_rows *chunk, lt_error *err) {
    const lt_format format = lt_format_of(chunk->matrix);
    const int64_t skipped = chunk->first % lt_max(lt_traits_of(format).block_rows, 1);
    lt_scaled_matrix host = {format, false, skipped + chunk->rows, chunk->matrix->shape[1]};
    host.codes = malloc((size_t)(host.rows * lt_scaled_row_bytes(&host)));
    host.scales = malloc((size_t)lt_scale_bytes(&host));
    lt_code code = !host.codes || !host.scales ? lt_fail_memory(err)
                   : chunk->source->format == LT_UNSCALED
                       ? quantise(chunk, &host, err)
                       : read_quantised(chunk, skipped, &host, err);
    if (code == LT_OK)
        lt_identify_scaled_rows(chunk, &host, skipped);
    if (code == LT_OK && lt_pack_scaled(backend, chunk->matrix, chunk->to_row, &host, skipped,
                                        chunk->rows, err) != LT_OK)
        code = lt_error_context(err, "%s: tensor '%s'", chunk->source->file->path,
                                chunk->source->stored->name);
    free(host.codes);
    free(host.scales);
    return code;
}
