// The scan, and its gradient. The columns of a head's matrix never meet, so a task takes one
// sequence through a strip of them, which stays in the first-level cache. Each position is one
// pass over the strip.
#include "cpu/kernels/sequences.h"

// As wide on every instruction set, so that the gradient's sums along a strip have one order. With
// keys of 128, it takes 16 KiB.
enum { STRIP = 32, VECTORS = STRIP / LANES };
enum { ROWS_AHEAD = 4 };
#define EACH_VECTOR(v) UNROLLED for (int64_t v = 0; (v) < VECTORS; (v)++)

// One row of a strip. Its columns past the matrix's are zeros.
typedef struct {
    vec part[VECTORS];
} strip_row;

// Which strip a task has.
typedef struct {
    const recurrent_job *job;
    int64_t head, key_head;
    int64_t first, width; // among the head's columns
} strip;

static int64_t strips_of(const lt_recurrent_form *form) {
    return lt_div_up(form->value_dim, STRIP);
}

static strip strip_at(const recurrent_job *job, int64_t head, int64_t index) {
    const lt_recurrent_form *form = job->form;
    return (strip){job, head, head / (form->heads / form->key_heads), index * STRIP,
                   lt_min(STRIP, form->value_dim - index * STRIP)};
}

INLINE strip_row load_strip_row(const float *from, int64_t width) {
    strip_row row;
    EACH_VECTOR(v) {
        row.part[v] = v * LANES < width ? load_part(from + v * LANES, width - v * LANES) : splat(0);
    }
    return row;
}

INLINE void store_strip_row(float *to, const strip_row *row, int64_t width) {
    EACH_VECTOR(v) {
        if (v * LANES < width)
            store_part(to + v * LANES, row->part[v], width - v * LANES);
    }
}

// What one position puts into a strip.
typedef struct {
    const float *query, *key, *value;
    float kept, beta;
} token;

// A factor below exp(-60) counts as 0. It would make subnormal numbers, each of which costs some
// processors a hundred cycles.
static float kept_by(float decay) {
    return decay < -60 ? 0 : expf(decay);
}

static token token_of_row(const strip *s, int64_t row) {
    const lt_tensor *in = s->job->call->inputs;
    return (token){head_of(&in[LT_SCAN_QUERIES], row, s->key_head),
                   head_of(&in[LT_SCAN_KEYS], row, s->key_head),
                   head_of(&in[LT_SCAN_VALUES], row, s->head) + s->first,
                   kept_by(*head_of(&in[LT_SCAN_DECAYS], row, s->head)),
                   *head_of(&in[LT_SCAN_BETAS], row, s->head)};
}

// `row` is the first at the position or after it. A record has no query, so its key stands in.
static token token_at(const strip *s, int64_t row, int32_t position) {
    const lt_recurrent_form *form = s->job->form;
    const lt_recurrent_row nearest = lt_recurrent_row_at(s->job->call, row);
    if (nearest.position == position)
        return token_of_row(s, row);
    const lt_record_layout at = lt_record_layout_of(form);
    const float *record = record_of(s->job->call, &nearest, position);
    const float *key = record + at.keys + s->key_head * form->key_dim;
    return (token){key, key, record + at.values + s->head * form->value_dim + s->first,
                   kept_by(record[at.decays + s->head]), record[at.betas + s->head]};
}

// key @ matrix
static strip_row look_up(const strip *s, const float *key, const strip_row *matrix) {
    strip_row sum = {0};
    for (int64_t i = 0; i < s->job->form->key_dim; i++)
        EACH_VECTOR(v) {
            sum.part[v] = fused(splat(key[i]), matrix[i].part[v], sum.part[v]);
        }
    return sum;
}

// What the token writes, before its beta. `recalled` is what its key finds before the decay.
INLINE strip_row news_of(const strip *s, const token *t, const strip_row *recalled,
                         bool delta_rule) {
    strip_row news = load_strip_row(t->value, s->width);
    EACH_VECTOR(v) {
        if (delta_rule)
            news.part[v] = fused(splat(-t->kept), recalled->part[v], news.part[v]);
    }
    return news;
}

INLINE strip_row advance_by_rule(const strip *s, const token *t, const float *next_key,
                                 strip_row *recalled, const strip_row *before, strip_row *after,
                                 bool delta_rule) {
    strip_row written = news_of(s, t, recalled, delta_rule), read = {0}, found = {0};
    const float *key = t->key, *query = t->query;
    const vec kept = splat(t->kept);
    EACH_VECTOR(v) {
        written.part[v] *= t->beta;
    }
    for (int64_t i = 0, count = s->job->form->key_dim; i < count; i++) {
        const vec k = splat(key[i]), q = splat(query[i]), next = splat(next_key[i]);
        EACH_VECTOR(v) {
            const vec element = fused(k, written.part[v], before[i].part[v] * kept);
            after[i].part[v] = element;
            read.part[v] = fused(q, element, read.part[v]);
            if (delta_rule)
                found.part[v] = fused(next, element, found.part[v]);
        }
    }
    *recalled = found;
    return read;
}

// Takes the matrix over one position, and gives what its query reads. The same pass looks up the
// next position's key into `recalled`, with the bits of look_up. `after` may be `before`.
static strip_row advance(const strip *s, const token *t, const float *next_key, strip_row *recalled,
                         const strip_row *before, strip_row *after) {
    return s->job->form->delta_rule
               ? advance_by_rule(s, t, next_key, recalled, before, after, true)
               : advance_by_rule(s, t, next_key, recalled, before, after, false);
}

static strip_row recall(const strip *s, const token *t, const strip_row *matrix) {
    return s->job->form->delta_rule ? look_up(s, t->key, matrix) : (strip_row){0};
}

static size_t strip_bytes(const lt_recurrent_form *form) {
    return (size_t)form->key_dim * sizeof(strip_row);
}

// Forward

// Where row i of the strip is in a state.
static int64_t place_in_state(const strip *s, int64_t i) {
    return (s->head * s->job->form->key_dim + i) * s->job->form->value_dim + s->first;
}

static void save_strip(const strip *s, const strip_row *matrix, float *state) {
    for (int64_t i = 0; state && i < s->job->form->key_dim; i++)
        store_strip_row(state + place_in_state(s, i), &matrix[i], s->width);
}

static void prefetch_floats(const float *first, int64_t count) {
    for (int64_t i = 0; i < count; i += LINE_FLOATS)
        prefetch((uintptr_t)(first + i));
}

// Rows are pages apart, which no processor foresees.
static void prefetch_row(const strip *s, int64_t row) {
    const lt_tensor *in = s->job->call->inputs;
    prefetch_floats(head_of(&in[LT_SCAN_QUERIES], row, s->key_head), s->job->form->key_dim);
    prefetch_floats(head_of(&in[LT_SCAN_KEYS], row, s->key_head), s->job->form->key_dim);
    prefetch_floats(head_of(&in[LT_SCAN_VALUES], row, s->head) + s->first, s->width);
    prefetch_floats(head_of(&s->job->call->outputs[0], row, s->head) + s->first, s->width);
}

// A strip is scattered through its head's matrix. So the strips of one head fetch the next head's
// matrix between them, in the order of memory.
static void load_strip(const strip *s, const float *state, strip_row *matrix) {
    const lt_recurrent_form *form = s->job->form;
    if (!state) {
        memset(matrix, 0, strip_bytes(form));
        return;
    }
    const int64_t next_head = (s->head + 1) * form->value_dim;
    const float *ahead = state + (next_head + s->first) * form->key_dim;
    for (int64_t i = 0; i < form->key_dim; i++) {
        if (s->head + 1 < form->heads)
            prefetch_floats(ahead + i * s->width, s->width);
        matrix[i] = load_strip_row(state + place_in_state(s, i), s->width);
    }
}

static void scan_strip(const strip *s, int64_t index, int64_t end, strip_row *matrix) {
    const lt_call *call = s->job->call;
    const lt_recurrent_row start = lt_recurrent_row_at(call, index);
    if (start.position < 0) {
        store_strip_row(head_of(&call->outputs[0], index, s->head) + s->first, &(strip_row){0},
                        s->width);
        return;
    }
    load_strip(s, start.from, matrix);
    token now = token_at(s, index, start.known);
    strip_row recalled = recall(s, &now, matrix);
    for (int32_t position = start.known; index < end; position++) {
        const lt_recurrent_row row = lt_recurrent_row_at(call, index);
        const bool is_row = row.position == position;
        const token next = index + is_row < end ? token_at(s, index + is_row, position + 1) : now;
        if (is_row && index + ROWS_AHEAD < end)
            prefetch_row(s, index + ROWS_AHEAD);
        if (is_row)
            save_strip(s, matrix, row.before);
        const strip_row read = advance(s, &now, next.key, &recalled, matrix, matrix);
        now = next;
        if (!is_row)
            continue;
        store_strip_row(head_of(&call->outputs[0], index++, s->head) + s->first, &read, s->width);
        save_strip(s, matrix, row.after);
        save_strip(s, matrix, row.to);
    }
}

// In decoding, tasks follow the states' memory. Otherwise heads vary slowest, so that each range
// has its share of the long sequences.
static void scan_range(void *argument, int64_t begin, int64_t end, int worker) {
    const recurrent_job *job = argument;
    const int64_t strips = strips_of(job->form), heads = job->form->heads;
    const bool decodes = job->starts[job->sequences] == job->sequences;
    for (int64_t task = begin; task < end; task++) {
        const int64_t pair = task / strips;
        const int64_t *rows = job->starts + (decodes ? pair / heads : pair % job->sequences);
        const strip s =
            strip_at(job, decodes ? pair % heads : pair / job->sequences, task % strips);
        scan_strip(&s, rows[0], rows[1], lt_worker_scratch(job->cpu, worker));
    }
}

static void record_range(void *argument, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const recurrent_job *job = argument;
    const lt_recurrent_form *form = job->form;
    const lt_tensor *in = job->call->inputs;
    const lt_record_layout at = lt_record_layout_of(form);
    for (int64_t row = begin; row < end; row++) {
        float *record = own_record(job->call, row);
        if (!record)
            continue;
        for (int64_t head = 0; head < form->key_heads; head++)
            copy_floats(record + at.keys + head * form->key_dim,
                        head_of(&in[LT_SCAN_KEYS], row, head), form->key_dim);
        for (int64_t head = 0; head < form->heads; head++)
            copy_floats(record + at.values + head * form->value_dim,
                        head_of(&in[LT_SCAN_VALUES], row, head), form->value_dim);
        copy_floats(record + at.decays, row_of(&in[LT_SCAN_DECAYS], row), form->heads);
        copy_floats(record + at.betas, row_of(&in[LT_SCAN_BETAS], row), form->heads);
    }
}

// Of one strip of an average sequence.
static double cycles_of(const recurrent_job *job) {
    return 2.0 * VECTORS * job->form->key_dim *
           ((double)job->starts[job->sequences] / (double)job->sequences + 2);
}

lt_code KERNEL(SCAN)(lt_backend *backend, const lt_call *call, lt_error *err) {
    const lt_recurrent_form *form = call->attributes;
    recurrent_job job;
    LT_TRY(find_sequences(backend, call, (int64_t)strip_bytes(form), &job, err));
    if (lt_present(&call->outputs[1]))
        lt_cpu_split(job.cpu, job.starts[job.sequences], (double)lt_convolved_channels(form) / 2,
                     record_range, &job);
    lt_cpu_split(job.cpu, job.sequences * form->heads * strips_of(form), cycles_of(&job),
                 scan_range, &job);
    return LT_OK;
}

// Backward

// The positions between two checkpoints.
static int64_t interval_for(int64_t rows) {
    return (int64_t)ceil(sqrt((double)rows));
}

// A head's first strip sets the sums over its columns, and the others add to them.
INLINE void add_to(const strip *s, float *totals, vec parts, int64_t count) {
    store_part(totals, s->first == 0 ? parts : load_part(totals, count) + parts, count);
}

// A sum along a strip, in 16 parts whatever the vectors' width.
enum { SUM_VECTORS = LINE_FLOATS / LANES };
typedef struct {
    vec part[SUM_VECTORS];
} partial_sum;

INLINE partial_sum plus_dot(partial_sum sum, const strip_row *a, const strip_row *b) {
    EACH_VECTOR(v) {
        sum.part[v % SUM_VECTORS] = fused(a->part[v], b->part[v], sum.part[v % SUM_VECTORS]);
    }
    return sum;
}

INLINE partial_sum dot(const strip_row *a, const strip_row *b) {
    return plus_dot((partial_sum){0}, a, b);
}

INLINE vec lanes_of(partial_sum sum) {
    UNROLLED for (int half = SUM_VECTORS / 2; half > 0; half /= 2) {
        UNROLLED for (int v = 0; v < half; v++) sum.part[v] += sum.part[v + half];
    }
    return sum.part[0];
}

// Lane i of the result has the bits of add_lanes(sums[i]). It overwrites the sums.
INLINE vec add_lanes_of_each(vec sums[LANES]) {
    UNROLLED for (int round = 1; round <= __builtin_ctz(LANES); round++) {
        const int half = LANES >> round;
        UNROLLED for (int i = 0; i < half; i++) {
            sums[i] = __builtin_shufflevector(sums[i], sums[i + half], ZIP_LOW) +
                      __builtin_shufflevector(sums[i], sums[i + half], ZIP_HIGH);
        }
    }
    return sums[0];
}

// `slope` is the gradient at the matrix after the row, from later rows, and becomes the one at the
// matrix before it.
static void go_back_over_row(const strip *s, int64_t row, const strip_row *before,
                             strip_row *slope) {
    const lt_recurrent_form *form = s->job->form;
    const lt_tensor *out = s->job->call->outputs;
    const token t = token_of_row(s, row);
    const strip_row g = load_strip_row(
        head_of(&s->job->call->inputs[LT_SCAN_GRADIENT], row, s->head) + s->first, s->width);
    strip_row recalled = {0}, at_written = {0}, written, at_value, at_recalled;
    for (int64_t i = 0; i < form->key_dim; i++) {
        const vec k = splat(t.key[i]), q = splat(t.query[i]);
        EACH_VECTOR(v) {
            slope[i].part[v] = fused(q, g.part[v], slope[i].part[v]);
            at_written.part[v] = fused(k, slope[i].part[v], at_written.part[v]);
            recalled.part[v] = fused(k, before[i].part[v], recalled.part[v]);
        }
    }
    const strip_row news = news_of(s, &t, &recalled, form->delta_rule);
    EACH_VECTOR(v) {
        written.part[v] = news.part[v] * t.beta;
        at_value.part[v] = at_written.part[v] * t.beta;
        at_recalled.part[v] = form->delta_rule ? -at_value.part[v] : splat(0);
    }
    float *at_query = head_of(&out[LT_SCAN_AT_QUERIES], row, s->head);
    float *at_key = head_of(&out[LT_SCAN_AT_KEYS], row, s->head);
    partial_sum at_decay = {0};
    vec of_query[LANES] = {0}, of_key[LANES] = {0}; // for LANES elements of each at a time
    const vec kept = splat(t.kept);
    for (int64_t i = 0; i < form->key_dim; i++) {
        const vec k = splat(t.key[i]);
        const partial_sum through_write = dot(&slope[i], &written);
        strip_row decayed, after, at_decayed;
        EACH_VECTOR(v) {
            decayed.part[v] = before[i].part[v] * kept;
            after.part[v] = fused(k, written.part[v], decayed.part[v]);
            at_decayed.part[v] = fused(k, at_recalled.part[v], slope[i].part[v]);
            slope[i].part[v] = at_decayed.part[v] * kept;
        }
        at_decay = plus_dot(at_decay, &at_decayed, &decayed);
        const int64_t lane = i & (LANES - 1);
        of_query[lane] = lanes_of(dot(&after, &g));
        of_key[lane] = lanes_of(plus_dot(through_write, &decayed, &at_recalled));
        if (lane == LANES - 1 || i == form->key_dim - 1) {
            add_to(s, at_query + i - lane, add_lanes_of_each(of_query), lane + 1);
            add_to(s, at_key + i - lane, add_lanes_of_each(of_key), lane + 1);
        }
    }
    store_strip_row(head_of(&out[LT_SCAN_AT_VALUES], row, s->head) + s->first, &at_value, s->width);
    const partial_sum rates[] = {at_decay, dot(&at_written, &news)};
    for (int i = 0; i < LT_COUNT(rates); i++)
        add_to(s, head_of(&out[LT_SCAN_AT_RATES], row, i) + s->head,
               splat(add_lanes(lanes_of(rates[i]))), 1);
}

// Takes `matrix` over `count` rows. With a `stride`, each result follows the one before in memory.
static void replay(const strip *s, int64_t first, int64_t count, strip_row *matrix,
                   int64_t stride) {
    token now = token_of_row(s, first);
    strip_row recalled = recall(s, &now, matrix);
    for (int64_t i = 0; i < count; i++, matrix += stride) {
        const token next = i + 1 < count ? token_of_row(s, first + i + 1) : now;
        advance(s, &now, next.key, &recalled, matrix, matrix + stride);
        now = next;
    }
}

// The scratch holds the slope, the checkpoints, and the matrices of the last one's interval.
static void go_back_over_strip(const strip *s, int64_t first, int64_t rows, strip_row *scratch) {
    const int64_t size = s->job->form->key_dim, interval = interval_for(rows);
    const int64_t last = (rows - 1) / interval;
    const size_t bytes = strip_bytes(s->job->form);
    strip_row *slope = scratch, *checkpoints = scratch + size;
    memset(scratch, 0, 2 * bytes);
    for (int64_t i = 0; i < last; i++) {
        memcpy(checkpoints + (i + 1) * size, checkpoints + i * size, bytes);
        replay(s, first + i * interval, interval, checkpoints + (i + 1) * size, 0);
    }
    for (int64_t i = last; i >= 0; i--) { // Each overwrites the checkpoints that are done with.
        const int64_t start = first + i * interval, count = lt_min(interval, rows - i * interval);
        strip_row *matrices = checkpoints + i * size;
        replay(s, start, count - 1, matrices, size);
        for (int64_t j = count - 1; j >= 0; j--)
            go_back_over_row(s, start + j, matrices + j * size, slope);
    }
}

static void backward_range(void *argument, int64_t begin, int64_t end, int worker) {
    const recurrent_job *job = argument;
    for (int64_t task = begin; task < end; task++) {
        const int64_t *rows = job->starts + task % job->sequences;
        for (int64_t index = 0; index < strips_of(job->form); index++) {
            const strip s = strip_at(job, task / job->sequences, index);
            go_back_over_strip(&s, rows[0], rows[1] - rows[0], lt_worker_scratch(job->cpu, worker));
        }
    }
}

lt_code KERNEL(SCAN_BACKWARD)(lt_backend *backend, const lt_call *call, lt_error *err) {
    const lt_recurrent_form *form = call->attributes;
    const int64_t matrices = 1 + 2 * interval_for(call->inputs[LT_SCAN_ROWS].shape[0]);
    recurrent_job job;
    LT_TRY(find_sequences(backend, call, matrices * (int64_t)strip_bytes(form), &job, err));
    lt_cpu_split(job.cpu, job.sequences * form->heads,
                 6 * cycles_of(&job) * (double)strips_of(form), backward_range, &job);
    return LT_OK;
}
