// The kernels that rotate: rotary and cache_write.
#include "cpu/kernels/cache.h"
#include "cpu/kernels/kernels.h"

// The turn of one position, which all of a row's heads share. Interleaved pairs have a cosine and a
// sine for each element, and the sine of a pair's first is negated.
typedef struct {
    const lt_rotary_attributes *how;
    int64_t pairs;
    float *cosines, *sines;
} rotation;

// Takes 4 * pairs floats of scratch.
static rotation rotation_at(float *scratch, int32_t position, const lt_tensor *frequencies,
                            const lt_rotary_attributes *how) {
    const int64_t pairs = lt_present(frequencies) ? frequencies->shape[0] : 0;
    rotation turn = {how, pairs, scratch, scratch + 2 * pairs};
    for (int64_t i = 0; i < pairs; i++) {
        float sine, cosine;
        sincosf((float)position * *(const float *)row_of(frequencies, i), &sine, &cosine);
        const int64_t at = how->interleaved ? 2 * i + 1 : i;
        turn.cosines[at] = cosine * how->scale;
        turn.sines[at] = sine * how->scale;
        if (how->interleaved) {
            turn.cosines[at - 1] = turn.cosines[at];
            turn.sines[at - 1] = -turn.sines[at];
        }
    }
    return turn;
}

static void rotate_halves(float *to, const float *from, const rotation *turn) {
    const int64_t half = turn->pairs;
    for (int64_t at = 0; at < half; at += LANES) {
        int64_t left = half - at;
        vec cosine = load_part(turn->cosines + at, left), sine = load_part(turn->sines + at, left);
        vec low = load_part(from + at, left), high = load_part(from + half + at, left);
        store_part(to + at, low * cosine - high * sine, left);
        store_part(to + half + at, high * cosine + low * sine, left);
    }
}

static void rotate_neighbours(float *to, const float *from, const rotation *turn) {
    for (int64_t at = 0; at < 2 * turn->pairs; at += LANES) {
        int64_t left = 2 * turn->pairs - at;
        vec cosine = load_part(turn->cosines + at, left), sine = load_part(turn->sines + at, left);
        vec own = load_part(from + at, left), other = __builtin_shufflevector(own, own, SWAP_PAIRS);
        store_part(to + at, own * cosine + other * sine, left);
    }
}

static void rotate(float *to, const float *head, int64_t head_dim, const rotation *turn) {
    const int64_t first = turn->pairs ? turn->how->first : 0, end = first + 2 * turn->pairs;
    if (turn->how->interleaved)
        rotate_neighbours(to + first, head + first, turn);
    else
        rotate_halves(to + first, head + first, turn);
    if (to != head && first > 0)
        memcpy(to, head, (size_t)first * sizeof *to);
    if (to != head)
        memcpy(to + end, head + end, (size_t)(head_dim - end) * sizeof *to);
}

static void rotary_range(void *argument, int64_t begin, int64_t end, int worker) {
    const kernel_job *job = argument;
    const lt_tensor *inputs = job->call->inputs, *x = &inputs[0];
    const lt_rotary_attributes *how = job->call->attributes;
    for (int64_t row = begin; row < end; row++) {
        rotation turn = rotation_at(lt_worker_scratch(job->cpu, worker),
                                    *(int32_t *)row_of(&inputs[1], row), &inputs[2], how);
        for (int64_t head = 0; head < x->shape[1]; head++)
            rotate(head_of(&job->call->outputs[0], row, head), head_of(x, row, head), x->shape[2],
                   &turn);
    }
}

lt_code KERNEL(ROTARY)(lt_backend *backend, const lt_call *call, lt_error *err) {
    const int64_t *shape = call->inputs[0].shape;
    LT_TRY(lt_cpu_reserve(lt_cpu_of(backend), 0, 2 * shape[2] * (int64_t)sizeof(float), err));
    return split_call(backend, call, shape[0], (double)(shape[2] * (20 + shape[1])), rotary_range);
}

static void write_row(const lt_call *call, int64_t row, float *scratch) {
    const lt_key_row *place = (const lt_key_row *)lt_data(&call->inputs[0]) + row;
    const lt_tensor *keys = &call->inputs[1], *values = &call->inputs[2];
    const lt_tensor *queries = &call->outputs[1];
    const lt_attention_attributes *how = call->attributes;
    if (place->position < 0)
        return;
    int64_t head_dim = keys->shape[2];
    int32_t slot = place->slots[place->position];
    rotation turn =
        rotation_at(scratch + head_dim, place->position, &call->inputs[3], &how->rotary);
    for (int64_t head = 0; head < keys->shape[1]; head++) {
        head_cache cache = head_cache_of(&call->outputs[0], how, head);
        float *key = key_at(&cache, slot);
        rotate(scratch, head_of(keys, row, head), head_dim, &turn);
        for (int64_t i = 0; i < head_dim; i++)
            key[i * LT_PAGE_SLOTS] = scratch[i];
        memcpy(value_at(&cache, slot), head_of(values, row, head),
               (size_t)cache.value_dim * sizeof *key);
    }
    for (int64_t head = 0; lt_present(queries) && head < queries->shape[1]; head++)
        rotate(head_of(queries, row, head), head_of(queries, row, head), head_dim, &turn);
}

static void cache_write_range(void *argument, int64_t begin, int64_t end, int worker) {
    const kernel_job *job = argument;
    for (int64_t row = begin; row < end; row++)
        write_row(job->call, row, lt_worker_scratch(job->cpu, worker));
}

lt_code KERNEL(CACHE_WRITE)(lt_backend *backend, const lt_call *call, lt_error *err) {
    const int64_t *shape = call->inputs[1].shape;
    LT_TRY(lt_cpu_reserve(lt_cpu_of(backend), 0, 3 * shape[2] * (int64_t)sizeof(float), err));
    return split_call(backend, call, shape[0], (double)(shape[2] * (20 + 8 * shape[1])),
                      cache_write_range);
}
