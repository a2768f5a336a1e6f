#include "check/trial.h"

#include "cpu/reference/backend.h"
#include "cpu/reference/reference.h"

#include <inttypes.h>
#include <setjmp.h>

enum { GUARD_ELEMENTS = 64 };

// What a buffer must hold when the case ends.
typedef struct {
    const lt_buffer *buffer;
    char *bytes;
} shadow;

typedef struct lt_trial_state {
    lt_arena arena;
    jmp_buf leave;
    uint64_t random;
    bool recording; // this is the reference's run
    bool exact;     // no tolerance applies
    LT_LIST(shadow) shadows;
    LT_LIST(lt_tensor) expected; // in host memory
    int next_expected;
    double worst;
} trial_state;

static void leave_if_failed(lt_trial *trial) {
    if (lt_failed(&trial->ctx))
        longjmp(trial->state->leave, 1);
}

#define FAIL(trial, code, ...) \
    (lt_context_fail(&(trial)->ctx, code, __VA_ARGS__), longjmp((trial)->state->leave, 1))

static void *checked(lt_trial *trial, void *memory) {
    if (!memory)
        FAIL(trial, LT_RESOURCE_EXHAUSTED, "out of memory");
    return memory;
}

void *lt_trial_allocate(lt_trial *trial, int64_t count, size_t item_bytes) {
    return checked(trial, lt_arena_alloc(&trial->state->arena, (size_t)count + 1, item_bytes));
}

int64_t lt_trial_pick(lt_trial *trial, int64_t count) {
    return (int64_t)(lt_mix(++trial->state->random) % (uint64_t)count);
}

double *lt_trial_noise(lt_trial *trial, int64_t count, double scale, lt_dtype dtype) {
    double *values = LT_TRIAL_NEW(trial, double, count);
    for (int64_t i = 0; i < count; i++)
        values[i] = lt_reference_round(
            dtype, scale * (((double)lt_trial_pick(trial, 1 << 30) + 0.5) * 0x1p-29 - 1));
    return values;
}

// The same view, of host memory that holds its buffer's bytes.
static lt_tensor on_host(lt_trial *trial, lt_tensor view, void *bytes) {
    view.buffer = LT_TRIAL_NEW(trial, lt_buffer, 1);
    view.buffer->data = bytes;
    return view;
}

// A view in the layout, and the row-major whole that it is a view of.
static lt_tensor lay_out(lt_tensor wanted, lt_layout layout, lt_tensor *whole) {
    int last = wanted.rank - 1;
    bool transposed = last > 0 && (layout == LT_TRANSPOSED || layout >= LT_PACKED_TRANSPOSED);
    lt_tensor stored = transposed ? lt_transpose(wanted, last - 1, last) : wanted;
    int64_t sizes[LT_MAX_RANK] = {0}, starts[LT_MAX_RANK] = {0}, steps[LT_MAX_RANK] = {0};
    for (int axis = 0; axis <= last; axis++) {
        if (layout == LT_PADDED || (layout == LT_PACKED_WINDOW && axis >= last - 1))
            starts[axis] = axis == last || layout == LT_PACKED_WINDOW ? 3 : 1;
        else if (layout == LT_SPACED && axis == last)
            starts[axis] = 16;
        else if (layout == LT_PACKED_ALIGNED && axis == last - 1)
            starts[axis] = LT_PACKED_ROW_ALIGNMENT;
        steps[axis] = layout == LT_STEPPED && axis == last ? 2 : 1;
        sizes[axis] = stored.shape[axis] * steps[axis] + 2 * starts[axis];
    }
    lt_tensor view = *whole = lt_view(NULL, wanted.dtype, wanted.rank, sizes);
    for (int axis = 0; axis <= last; axis++)
        view = lt_slice(view, axis, starts[axis], stored.shape[axis], steps[axis]);
    if (layout == LT_STEPPED && last >= 0)
        view = lt_slice(view, 0, view.shape[0] - 1, view.shape[0], -1);
    return transposed ? lt_transpose(view, last - 1, last) : view;
}

static lt_buffer *upload_guarded(lt_trial *trial, char *bytes, int64_t count) {
    lt_buffer *buffer = lt_upload(&trial->ctx, bytes, LT_BYTE, 1, &count).buffer;
    leave_if_failed(trial);
    shadow *entry = checked(trial, LT_PUSH(&trial->state->arena, &trial->state->shadows));
    *entry = (shadow){buffer, bytes};
    return buffer;
}

static lt_buffer *upload_packed(lt_trial *trial, const char *bytes, const lt_tensor *whole) {
    int64_t columns = whole->shape[whole->rank - 1], rows = lt_elements(whole) / columns;
    lt_tensor matrix = lt_empty_packed(&trial->ctx, whole->dtype, rows, columns);
    leave_if_failed(trial);
    lt_host_matrix part = {bytes, whole->dtype, rows, columns, columns, 1};
    trial->ctx.backend->pack(trial->ctx.backend, &matrix, &part, &trial->ctx.error);
    leave_if_failed(trial);
    return matrix.buffer;
}

static char *poison(lt_trial *trial, int64_t bytes) {
    return memset(lt_trial_allocate(trial, bytes, 1), 0xff, (size_t)bytes);
}

lt_tensor lt_trial_tensor(lt_trial *trial, const double *values, lt_dtype dtype, lt_layout layout,
                          int rank, const int64_t *shape) {
    lt_tensor whole, view = lay_out(lt_view(NULL, dtype, rank, shape), layout, &whole);
    bool packed = layout >= LT_PACKED && lt_elements(&view) > 0;
    int64_t guard = packed ? 0 : GUARD_ELEMENTS;
    int64_t size = (lt_elements(&whole) + 2 * guard) * lt_dtype_bytes(dtype);
    char *bytes = poison(trial, size);
    view.offset += guard;
    lt_tensor host = on_host(trial, view, bytes);
    for (int64_t i = 0, count = lt_elements(&view); values && i < count; i++)
        lt_reference_set(&host, i, values[i]);
    view.buffer = packed ? upload_packed(trial, bytes, &whole) : upload_guarded(trial, bytes, size);
    return view;
}

lt_tensor lt_trial_random(lt_trial *trial, lt_dtype dtype, lt_layout layout, int rank,
                          const int64_t *shape) {
    lt_tensor wanted = lt_view(NULL, dtype, rank, shape);
    double *values = lt_trial_noise(trial, lt_elements(&wanted), dtype == LT_I32 ? 100 : 1, dtype);
    return lt_trial_tensor(trial, values, dtype, layout, rank, shape);
}

lt_tensor lt_trial_table(lt_trial *trial, const void *data, size_t bytes) {
    int64_t size = (int64_t)bytes + 2 * GUARD_ELEMENTS;
    char *guarded = poison(trial, size);
    memcpy(guarded + GUARD_ELEMENTS, data, bytes);
    lt_tensor whole = lt_view(upload_guarded(trial, guarded, size), LT_BYTE, 1, &size);
    return lt_slice(whole, 0, GUARD_ELEMENTS, (int64_t)bytes, 1);
}

static char *download(lt_trial *trial, const lt_buffer *buffer) {
    char *bytes = lt_trial_allocate(trial, buffer->bytes, 1);
    lt_download(&trial->ctx, bytes, lt_view((lt_buffer *)buffer, LT_BYTE, 1, &buffer->bytes));
    leave_if_failed(trial);
    return bytes;
}

// Brings a result to the host, and accepts that its bytes have changed.
static lt_tensor fetch(lt_trial *trial, lt_tensor tensor) {
    leave_if_failed(trial);
    lt_tensor host = on_host(trial, tensor, download(trial, tensor.buffer));
    for (int i = 0; i < trial->state->shadows.count; i++) {
        const shadow *entry = &trial->state->shadows.items[i];
        for (int64_t j = 0, count = lt_elements(&host); entry->buffer == tensor.buffer && j < count;
             j++) {
            const char *element = lt_reference_address(&host, j);
            memcpy(entry->bytes + (element - (char *)host.buffer->data), element,
                   (size_t)lt_dtype_bytes(host.dtype));
        }
    }
    return host;
}

void lt_trial_ignore(lt_trial *trial, lt_tensor tensor) {
    fetch(trial, tensor);
}

static _Noreturn void fail_at(lt_trial *trial, const char *what, const lt_tensor *tensor,
                              int64_t index, double wanted) {
    double got = lt_reference_get(tensor, index);
    lt_tensor place = *tensor;
    for (int axis = tensor->rank - 1; axis >= 0; index /= tensor->shape[axis--])
        place.shape[axis] = index % tensor->shape[axis];
    FAIL(trial, LT_DATA_LOSS, "%s (%s %s) has %.9g at %s, not %.9g", what,
         lt_dtype_name(tensor->dtype), lt_shape_text(tensor).text, got, lt_shape_text(&place).text,
         wanted);
}

static void compare(lt_trial *trial, const char *what, const lt_tensor *result,
                    const lt_tensor *expected, lt_tolerance tolerance) {
    int64_t count = lt_elements(expected), exact = 0;
    for (int64_t i = 0; i < count; i++) {
        double got = lt_reference_get(result, i), wanted = lt_reference_get(expected, i);
        if (got == wanted || (trial->allows_nan && isnan(got) && isnan(wanted))) {
            exact++;
            continue;
        }
        double share =
            fabs(got - wanted) / (tolerance.absolute + tolerance.relative * fabs(wanted));
        if (!(share <= 1))
            fail_at(trial, what, result, i, wanted);
        trial->state->worst = fmax(trial->state->worst, share);
    }
    if ((double)exact < tolerance.exact_share * (double)count)
        FAIL(trial, LT_DATA_LOSS, "%s (%s) is rounded otherwise: %" PRId64 " of %" PRId64 " agree",
             what, lt_dtype_name(result->dtype), exact, count);
}

void lt_trial_expect(lt_trial *trial, const char *what, lt_tensor tensor, lt_tolerance tolerance) {
    trial_state *state = trial->state;
    lt_tensor host = fetch(trial, tensor);
    if (state->recording)
        *(lt_tensor *)checked(trial, LT_PUSH(&state->arena, &state->expected)) = host;
    else
        compare(trial, what, &host, &state->expected.items[state->next_expected++],
                state->exact ? LT_EXACT : tolerance);
}

void lt_trial_same(lt_trial *trial, const char *what, lt_tensor a, lt_tensor b) {
    a = fetch(trial, a);
    b = fetch(trial, b);
    if (!lt_same_shape(&a, &b))
        FAIL(trial, LT_INTERNAL, "%s compares two shapes", what);
    for (int64_t i = 0, count = lt_elements(&a); i < count; i++) {
        double one = lt_reference_get(&a, i), other = lt_reference_get(&b, i);
        if (!(one == other && !signbit(one) == !signbit(other)) &&
            !(trial->allows_nan && isnan(one) && isnan(other)))
            fail_at(trial, what, &a, i, other);
    }
}

static void check_shadows(lt_trial *trial) {
    for (int i = 0; i < trial->state->shadows.count; i++) {
        const shadow *entry = &trial->state->shadows.items[i];
        const char *bytes = download(trial, entry->buffer);
        if (memcmp(bytes, entry->bytes, (size_t)entry->buffer->bytes) == 0)
            continue;
        int64_t at = 0;
        while (bytes[at] == entry->bytes[at])
            at++;
        FAIL(trial, LT_DATA_LOSS,
             "byte %" PRId64 " of the %" PRId64 " of buffer %d has changed, and is in no output",
             at, entry->buffer->bytes, i);
    }
}

static void run_and_check(lt_trial *trial, const lt_op_case *op_case) {
    if (setjmp(trial->state->leave))
        return;
    lt_tensor faults = lt_trial_tensor(trial, &(double){0}, LT_I32, LT_DENSE, 0, NULL);
    trial->ctx.faults = lt_data(&faults);
    op_case->run(trial, op_case->setup);
    faults = fetch(trial, faults);
    if (lt_reference_get(&faults, 0) != trial->faults)
        FAIL(trial, LT_DATA_LOSS, "the faults are %g, not %d", lt_reference_get(&faults, 0),
             trial->faults);
    check_shadows(trial);
}

static lt_code run_on(const lt_op_case *op_case, lt_backend *backend, const lt_backend *subject,
                      trial_state *state, lt_error *err) {
    lt_trial trial = {{backend}, subject, strcmp(subject->device, "cpu") == 0, .state = state};
    trial.keeps_bits = trial.on_cpu || subject->invariant;
    state->shadows.count = 0;
    state->random = 0;
    for (const char *letter = op_case->name; *letter; letter++)
        state->random = lt_mix(state->random + (uint64_t)*letter);
    run_and_check(&trial, op_case);
    lt_context_free(&trial.ctx);
    if (!lt_failed(&trial.ctx))
        return LT_OK;
    *err = trial.ctx.error;
    return lt_error_context(err, "%s on %s (%s)", op_case->name, backend->device, backend->detail);
}

static lt_code run_on_both(const lt_op_case *op_case, lt_backend *backend, lt_backend *other,
                           trial_state *state, lt_error *err) {
    state->recording = true;
    lt_code code = run_on(op_case, other, backend, state, err);
    state->recording = false;
    if (code == LT_OK)
        code = run_on(op_case, backend, backend, state, err);
    lt_arena_free(&state->arena);
    return code;
}

lt_code lt_op_case_run(const lt_op_case *op_case, lt_backend *backend, double *worst,
                       lt_error *err) {
    lt_backend *reference;
    LT_TRY(lt_reference_open(&reference, err));
    trial_state state = {0};
    lt_code code = run_on_both(op_case, backend, reference, &state, err);
    if (worst)
        *worst = state.worst;
    reference->close(reference);
    return code;
}

lt_code lt_op_case_match(const lt_op_case *op_case, lt_backend *backend, lt_backend *other,
                         lt_error *err) {
    return run_on_both(op_case, backend, other, &(trial_state){.exact = true}, err);
}

lt_head_terms lt_trial_head_terms(lt_trial *trial, int64_t heads, bool slopes, bool sinks) {
    lt_head_terms terms = {0};
    double *values = LT_TRIAL_NEW(trial, double, heads);
    for (int64_t head = 0; head < heads; head++)
        values[head] = ldexp(0.84375, -3 - (int)(head % 4));
    if (slopes)
        terms.slopes = lt_trial_tensor(trial, values, LT_F32, LT_DENSE, 1, &heads);
    if (sinks)
        terms.sinks = lt_trial_tensor(trial, lt_trial_noise(trial, heads, 5, LT_F32), LT_F32,
                                      LT_DENSE, 1, &heads);
    return terms;
}
