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

// A task writes some heads of a stretch of rows that lie on one page. A key's elements are each on
// a cache line of their own, which the page's other keys share.
typedef struct {
    const lt_cpu *cpu;
    const lt_call *call;
    const int32_t *starts; // the first row of each stretch, and then the count of rows
    int64_t head_pieces;
} cache_job;

static void write_head(const lt_call *call, int64_t row, int64_t head, const rotation *turn,
                       float *rotated) {
    const lt_key_row *place = (const lt_key_row *)lt_data(&call->inputs[0]) + row;
    const lt_tensor *keys = &call->inputs[1], *queries = &call->outputs[1];
    const head_cache cache = head_cache_of(&call->outputs[0], call->attributes, head);
    const int32_t slot = place->slots[place->position];
    float *key = key_at(&cache, slot);
    rotate(rotated, head_of(keys, row, head), cache.key_dim, turn);
    for (int64_t i = 0; i < cache.key_dim; i++)
        key[i * LT_PAGE_SLOTS] = rotated[i];
    memcpy(value_at(&cache, slot), head_of(&call->inputs[2], row, head),
           (size_t)cache.value_dim * sizeof *key);
    const int64_t heads = lt_present(queries) ? queries->shape[1] : 0, kv_heads = keys->shape[1];
    for (int64_t i = head * heads / kv_heads; i < (head + 1) * heads / kv_heads; i++)
        rotate(head_of(queries, row, i), head_of(queries, row, i), cache.key_dim, turn);
}

static void cache_write_range(void *argument, int64_t begin, int64_t end, int worker) {
    const cache_job *job = argument;
    const lt_tensor *inputs = job->call->inputs;
    const lt_attention_attributes *how = job->call->attributes;
    const lt_key_row *places = lt_data(&inputs[0]);
    const int64_t heads = inputs[1].shape[1], head_dim = inputs[1].shape[2];
    float *scratch = lt_worker_scratch(job->cpu, worker);
    for (int64_t task = begin; task < end; task++) {
        const int64_t stretch = task / job->head_pieces, piece = task % job->head_pieces;
        const int64_t first = job->starts[stretch], count = job->starts[stretch + 1] - first;
        if (places[first].position < 0)
            continue;
        rotation turns[LT_PAGE_SLOTS];
        for (int64_t i = 0; i < count; i++)
            turns[i] = rotation_at(scratch + (1 + 2 * i) * head_dim, places[first + i].position,
                                   &inputs[3], &how->rotary);
        for (int64_t head = piece * heads / job->head_pieces;
             head < (piece + 1) * heads / job->head_pieces; head++)
            for (int64_t i = 0; i < count; i++)
                write_head(job->call, first + i, head, &turns[i], scratch);
    }
}

// -1 for a row of padding.
static int32_t page_of(const lt_key_row *place) {
    return place->position < 0 ? -1 : place->slots[place->position] / LT_PAGE_SLOTS;
}

lt_code KERNEL(CACHE_WRITE)(lt_backend *backend, const lt_call *call, lt_error *err) {
    enum { CYCLES_A_LINE = 20 }; // that comes from memory
    lt_cpu *cpu = lt_cpu_of(backend);
    const lt_key_row *places = lt_data(&call->inputs[0]);
    const int64_t *shape = call->inputs[1].shape, rows = shape[0];
    LT_TRY(lt_cpu_reserve(cpu, (rows + 1) * (int64_t)sizeof(int32_t),
                          (1 + 2 * LT_PAGE_SLOTS) * shape[2] * (int64_t)sizeof(float), err));
    int32_t *starts = lt_shared_scratch(cpu);
    int64_t count = 0;
    for (int32_t row = 0; row < rows; row++)
        if (row == 0 || row - starts[count - 1] == LT_PAGE_SLOTS ||
            page_of(&places[row]) != page_of(&places[row - 1]))
            starts[count++] = row;
    starts[count] = (int32_t)rows;
    if (count == 0)
        return LT_OK;
    cache_job job = {cpu, call, starts, lt_max(1, lt_min(cpu->threads / count, shape[1]))};
    const int64_t tasks = count * job.head_pieces;
    const int64_t cycles =
        shape[2] * (rows * (20 + 4 * shape[1]) + count * shape[1] * CYCLES_A_LINE);
    lt_cpu_split(cpu, tasks, (double)cycles / (double)tasks, cache_write_range, &job);
    return LT_OK;
}
