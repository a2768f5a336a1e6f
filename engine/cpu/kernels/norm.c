// rms_norm and layer_norm. Each row is widened into scratch, padded with zeros to whole units, so
// every type, stride and placement shares the arithmetic.
#include "cpu/kernels/elementary.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/rows.h"
#include "cpu/kernels/storage.h"
#include "cpu/kernels/walk.h"

// The tensors that have a part for each row. x stands in for those that are absent.
enum { X, RESIDUAL, Y, SUM, RSTD, PARTS };

typedef struct {
    const lt_cpu *cpu;
    const lt_call *call;
    const lt_norm_attributes *how;
    bool centres; // layer_norm
    lt_dtype dtype;
    int64_t width, padded;
    const float *gain, *bias; // NULL where absent
    storage parts[PARTS];
    walk rows, row;
} norm;

// Moves one row of a part, which starts at `starts[part]`, into or out of `floats`.
static void transfer(const norm *all, int part, const int64_t *starts, float *floats) {
    int64_t shift = starts[part] - all->row.starts[part];
    for (cursor at = walk_from(&all->row, 0, all->width); walk_on(&at); floats += at.length) {
        run elements = {&all->parts[part], at.offsets[part] + shift, all->row.steps[part]};
        if (part == X || part == RESIDUAL)
            read_run(floats, elements, at.length);
        else
            write_run(elements, floats, at.length);
    }
}

static void add_row(const norm *all, float *row, const float *other, lt_dtype dtype) {
    for (int64_t at = 0; at < all->width; at += LANES)
        store(row + at, vec_round(load(row + at) + load(other + at), dtype));
}

static void clear_padding(const norm *all, float *row) {
    row_fill(row + all->width, all->padded - all->width, 0);
}

static void centre(const norm *all, float *row) {
    float mean = (float)(row_sum(row, all->padded) / (double)all->width);
    for (int64_t at = 0; at < all->width; at += LANES)
        store(row + at, load(row + at) - mean);
    clear_padding(all, row);
}

static float inverse_rms(const norm *all, const float *row) {
    double total = 0;
    for (int64_t first = 0; first < all->padded; first += SUM_UNIT) {
        vec unit[UNIT_VECTORS];
        UNROLLED for (int64_t i = 0; i < UNIT_VECTORS; i++) {
            vec x = load(row + first + i * LANES);
            unit[i] = x * x;
        }
        total += add_unit(unit);
    }
    float rstd = (float)(1 / sqrt(total / (double)all->width + all->how->epsilon));
    return all->how->half_precision ? vec_round(splat(rstd), LT_F16)[0] : rstd;
}

INLINE void scale_row(const norm *all, float *row, float rstd, lt_dtype dtype) {
    const float *gain = all->gain, *bias = all->centres ? all->bias : NULL;
    bool gemma = !all->centres && all->how->gemma;
    bool rounds_first = !all->centres && (!gemma || all->how->half_precision);
    for (int64_t at = 0, width = all->width; at < width; at += LANES) {
        vec y = load(row + at) * rstd;
        if (rounds_first)
            y = vec_round(y, dtype);
        if (gain && gemma)
            y *= vec_round(1.0F + load(gain + at), rounds_first ? dtype : LT_F32);
        else if (gain)
            y *= load(gain + at);
        if (bias)
            y += load(bias + at);
        store(row + at, vec_round(y, dtype));
    }
}

static void norm_row(const norm *all, const int64_t *starts, float *row, float *residual) {
    lt_norm_placement placement = all->how->placement;
    transfer(all, X, starts, row);
    if (placement != LT_NORM_PLAIN)
        transfer(all, RESIDUAL, starts, residual);
    if (placement == LT_NORM_PRE || placement == LT_NORM_POST) {
        if (all->bias && !all->centres)
            add_row(all, row, all->bias, LT_F32);
        add_row(all, row, residual, all->dtype);
        if (placement == LT_NORM_PRE)
            transfer(all, SUM, starts, row);
    }
    clear_padding(all, row);
    if (all->centres)
        centre(all, row);
    float rstd = inverse_rms(all, row);
    if (all->dtype == LT_F32)
        scale_row(all, row, rstd, LT_F32);
    else
        scale_row(all, row, rstd, all->dtype);
    if (placement == LT_NORM_THEN_ADD)
        add_row(all, row, residual, LT_F32);
    transfer(all, Y, starts, row);
    if (lt_present(&all->call->outputs[1]))
        ((float *)all->parts[RSTD].data)[starts[RSTD]] = rstd;
}

static void norm_range(void *argument, int64_t begin, int64_t end, int worker) {
    const norm *all = argument;
    float *row = lt_worker_scratch(all->cpu, worker), *residual = row + all->padded;
    clear_padding(all, row);
    clear_padding(all, residual);
    for (cursor at = walk_from(&all->rows, begin, end); walk_on(&at);) {
        for (int64_t i = 0; i < at.length; i++) {
            int64_t starts[PARTS];
            for (int part = 0; part < PARTS; part++)
                starts[part] = at.offsets[part] + i * all->rows.steps[part];
            norm_row(all, starts, row, residual);
        }
    }
}

// A gain or a bias as a padded row, which is made in `to` unless it is one already.
static const float *as_row(const norm *all, const lt_tensor *tensor, float *to) {
    if (!lt_present(tensor))
        return NULL;
    if (tensor->dtype == LT_F32 && all->width % LANES == 0)
        return lt_data(tensor);
    storage elements = storage_of(tensor);
    read_run(to, (run){&elements, tensor->offset, 1}, all->width);
    clear_padding(all, to);
    return to;
}

static lt_code run_norm(lt_backend *backend, const lt_call *call, lt_error *err) {
    lt_cpu *cpu = lt_cpu_of(backend);
    const lt_tensor *x = &call->inputs[0];
    const lt_tensor *parts[PARTS] = {x, &call->inputs[3], &call->outputs[0], &call->outputs[2],
                                     &call->outputs[1]};
    norm all = {cpu, call, call->attributes, call->op == LT_OP_LAYER_NORM, x->dtype};
    for (int part = 0; part < PARTS; part++) {
        if (!lt_present(parts[part]))
            parts[part] = x;
        all.parts[part] = storage_of(parts[part]);
    }
    unsigned normed = ~0U << (x->rank - all.how->axes);
    walk_axes(&all.rows, parts, PARTS, ~normed);
    walk_axes(&all.row, parts, RSTD, normed);
    all.width = all.row.elements;
    all.padded = lt_round_up(all.width, SUM_UNIT);
    int64_t two_rows = 2 * all.padded * (int64_t)sizeof(float);
    LT_TRY(lt_cpu_reserve(cpu, two_rows, two_rows, err));
    float *shared = lt_shared_scratch(cpu);
    all.gain = as_row(&all, &call->inputs[1], shared);
    all.bias = as_row(&all, &call->inputs[2], shared + all.padded);
    lt_cpu_split(cpu, all.rows.elements, 200 + 2 * (double)all.width, norm_range, &all);
    return LT_OK;
}

lt_code KERNEL(RMS_NORM)(lt_backend *backend, const lt_call *call, lt_error *err) {
    return run_norm(backend, call, err);
}

lt_code KERNEL(LAYER_NORM)(lt_backend *backend, const lt_call *call, lt_error *err) {
    return run_norm(backend, call, err);
}
