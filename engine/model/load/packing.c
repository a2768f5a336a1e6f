#include "model/load/packing.h"

#include "base/machine.h"
#include "base/util.h"
#include "model/load/identity.h"
#include "model/load/narrowing.h"

#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

enum {
    CHUNK_BYTES = 128 << 10,      // at least; still in the processor's cache when it is packed
    TRANSPOSED_SCALED_ROWS = 512, // each stored row costs such a chunk one read
    MOST_THREADS = 16,
};

static int64_t row_bytes(const lt_stored_rows *rows) {
    if (rows->source->merge)
        return rows->source->stored->shape[1] * lt_dtype_bytes(LT_F32);
    return rows->source->stored->bytes / rows->source->stored->shape[0];
}

static bool is_scaled(const lt_stored_rows *rows) {
    return lt_format_of(rows->matrix) != LT_UNSCALED;
}

bool lt_add_chunks(lt_chunks *chunks, lt_arena *arena, lt_stored_rows rows) {
    int64_t step = lt_round_up(lt_div_up(CHUNK_BYTES, row_bytes(&rows)), LT_PACKED_ROW_ALIGNMENT);
    if (rows.transposed && is_scaled(&rows)) {
        rows.first = 0;
        rows.rows = rows.source->stored->shape[1];
        step = TRANSPOSED_SCALED_ROWS;
    }
    for (int64_t done = 0; done < rows.rows; done += step) {
        lt_stored_rows *chunk = LT_PUSH(arena, chunks);
        if (!chunk)
            return false;
        *chunk = rows;
        chunk->first += done;
        chunk->rows = lt_min(step, rows.rows - done);
        chunk->to_row += rows.transposed && !is_scaled(&rows) ? 0 : done;
    }
    return true;
}

// A weight that rounds to infinity would turn every result into NaN.
static lt_code check_range(const lt_stored_rows *chunk, const void *values, lt_dtype dtype,
                           lt_error *err) {
    const lt_dtype held = chunk->matrix->dtype;
    if (held == LT_F32 || held == dtype || dtype == LT_F16)
        return LT_OK;
    const float limit = held == LT_F16 ? 65520 : 0x1.ffp127F;
    const int64_t count = chunk->rows * chunk->source->stored->shape[1];
    for (int64_t i = 0; i < count; i++) {
        const float value = dtype == LT_F32 ? ((const float *)values)[i]
                                            : lt_bf16_to_float(((const uint16_t *)values)[i]);
        if (fabsf(value) >= limit && isfinite(value))
            return lt_fail(err, LT_OUT_OF_RANGE,
                           "%s: tensor '%s' holds %g, which is too large for %s; use --dtype %s",
                           chunk->source->file->path, chunk->source->stored->name, value,
                           lt_dtype_name(held), held == LT_F16 ? "bfloat16 or float32" : "float32");
    }
    return LT_OK;
}

static lt_code pack_chunk(lt_backend *backend, const lt_stored_rows *chunk, void *buffer,
                          lt_error *err) {
    if (is_scaled(chunk))
        return lt_pack_scaled_chunk(backend, chunk, err);
    const lt_source *source = chunk->source;
    const int64_t width = source->stored->shape[1];
    const lt_dtype dtype = lt_source_dtype(source);
    LT_TRY(source->merge
               ? lt_read_floats(source, chunk->first * width, chunk->rows * width, buffer, err)
               : lt_tensor_file_read(source->file, source->stored, chunk->first * row_bytes(chunk),
                                     chunk->rows * row_bytes(chunk), buffer, err));
    const lt_host_matrix part =
        chunk->transposed
            ? (lt_host_matrix){buffer, dtype, width,         chunk->rows,
                               1,      width, chunk->to_row, chunk->first - chunk->origin}
            : (lt_host_matrix){buffer, dtype, chunk->rows, width, width, 1, chunk->to_row};
    LT_TRY(check_range(chunk, buffer, part.dtype, err));
    lt_identify_rows(chunk, buffer, part.dtype);
    return backend->pack(backend, chunk->matrix, &part, err);
}

// Each thread has one run of the chunks, so that two rarely fault on the same page.
typedef struct {
    lt_backend *backend;
    const lt_stored_rows *chunks;
    int count;
    atomic_bool *failed; // any thread
    bool measures;       // and packs nothing
    pthread_t thread;
    bool started;
    lt_error error;
} packer;

static void *pack_run(void *argument) {
    packer *self = argument;
    int64_t largest = 1;
    for (int i = 0; i < self->count; i++)
        if (!self->measures && !is_scaled(&self->chunks[i]))
            largest = lt_max(largest, self->chunks[i].rows * row_bytes(&self->chunks[i]));
    void *buffer = malloc((size_t)largest);
    lt_code code = buffer ? LT_OK : lt_fail_memory(&self->error);
    for (int i = 0; i < self->count && code == LT_OK && !atomic_load(self->failed); i++)
        code = self->measures ? lt_measure_chunk(&self->chunks[i], &self->error)
                              : pack_chunk(self->backend, &self->chunks[i], buffer, &self->error);
    if (code != LT_OK)
        atomic_store(self->failed, true);
    free(buffer);
    return NULL;
}

static lt_code run_packers(const lt_chunks *chunks, lt_backend *backend, int threads, bool measures,
                           lt_error *err) {
    threads = (int)lt_min(threads > 0 ? threads : lt_usable_cpus(), MOST_THREADS);
    packer packers[MOST_THREADS];
    atomic_bool failed = false;
    for (int i = 0; i < threads; i++) {
        const int64_t first = (int64_t)chunks->count * i / threads;
        const int64_t end = (int64_t)chunks->count * (i + 1) / threads;
        packers[i] =
            (packer){backend, chunks->items + first, (int)(end - first), &failed, measures};
        packers[i].started =
            i > 0 && pthread_create(&packers[i].thread, NULL, pack_run, &packers[i]) == 0;
    }
    lt_code code = LT_OK;
    for (int i = 0; i < threads; i++) {
        if (packers[i].started)
            pthread_join(packers[i].thread, NULL);
        else
            pack_run(&packers[i]);
        if (code == LT_OK && packers[i].error.code != LT_OK) {
            *err = packers[i].error;
            code = err->code;
        }
    }
    return code;
}

lt_code lt_pack_chunks(const lt_chunks *chunks, lt_backend *backend, int threads, lt_error *err) {
    LT_TRY(run_packers(chunks, backend, threads, true, err));
    return run_packers(chunks, backend, threads, false, err);
}
