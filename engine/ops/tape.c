#include "ops/tape.h"

#include "base/map.h"
#include "ops/schemas.h"
#include "ops/shadow.h"

#include <stdlib.h>

enum { UNTRACKED = -1 };

// Where a buffer's earlier contents are now: still in that buffer, or in a copy of it.
typedef struct {
    lt_buffer *buffer;
} contents;

typedef struct buffer_state {
    lt_tensor whole;  // flat
    int first_entry;  // that made it depend on something watched, or UNTRACKED
    contents *saved;  // set while some entry needs what it holds now
    lt_shadow shadow; // its gradient, in the pass at hand
    struct buffer_state *next;
} buffer_state;

struct lt_tape_entry {
    bool is_mark; // then the call has only an output, which is the view watched
    unsigned wanted;
    lt_call call;
    contents *inputs[LT_MAX_INPUTS], *outputs[LT_MAX_OUTPUTS];
    lt_tensor gradient; // a mark's
};
typedef struct lt_tape_entry entry;

struct lt_tape {
    lt_arena arena;
    lt_map by_buffer;
    buffer_state *buffers;
    LT_LIST(entry *) entries;
    int cursor;    // the backward pass has been over the entries from here on
    bool recorded; // and is itself recorded
    int64_t seeds; // that it carries, or 0; see shadow.h
    bool first_order;
    unsigned rules;
    lt_recaller *foretold;
    lt_tensor taken[LT_MAX_OUTPUTS]; // shadows that the step at hand has taken whole
};

static void *checked(lt_context *ctx, void *memory) {
    if (!memory)
        lt_context_fail(ctx, LT_RESOURCE_EXHAUSTED, "out of memory for a gradient's record");
    return memory;
}

lt_tape *lt_tape_new(lt_context *ctx) {
    return checked(ctx, calloc(1, sizeof(lt_tape)));
}

lt_tape *lt_tape_new_first_order(lt_context *ctx, unsigned rules) {
    lt_tape *tape = lt_tape_new(ctx);
    if (tape)
        *tape = (lt_tape){.first_order = true, .rules = rules};
    return tape;
}

unsigned lt_backward_rules(const lt_context *ctx) {
    return ctx->tape ? ctx->tape->rules : 0;
}

bool lt_tape_is_first_order(const lt_tape *tape) {
    return tape->first_order;
}

static void forget_gradients(lt_tape *tape) {
    for (buffer_state *state = tape->buffers; state; state = state->next)
        lt_release(&state->shadow.memory);
    for (int i = 0; i < tape->entries.count; i++)
        lt_release(&tape->entries.items[i]->gradient);
}

void lt_tape_free(lt_tape *tape) {
    if (!tape)
        return;
    forget_gradients(tape);
    for (buffer_state *state = tape->buffers; state; state = state->next)
        lt_release(&state->whole);
    lt_arena_free(&tape->arena);
    free(tape);
}

// Buffers

static buffer_state *find(const lt_tape *tape, const lt_tensor *view) {
    const uintptr_t key = (uintptr_t)view->buffer;
    return key ? lt_map_get(&tape->by_buffer, &key, sizeof key) : NULL;
}

static buffer_state *find_tracked(const lt_tape *tape, const lt_tensor *view) {
    buffer_state *state = lt_is_float(view->dtype) ? find(tape, view) : NULL;
    return state && state->first_entry != UNTRACKED ? state : NULL;
}

bool lt_tape_tracks(const lt_tape *tape, const lt_tensor *view) {
    return find_tracked(tape, view) != NULL;
}

static buffer_state *remember(lt_context *ctx, const lt_tensor *view) {
    lt_tape *tape = ctx->tape;
    buffer_state *state = find(tape, view);
    if (state || !view->buffer)
        return state;
    const uintptr_t key = (uintptr_t)view->buffer;
    void **slot = lt_map_slot(&tape->by_buffer, &tape->arena, &key, sizeof key);
    state = checked(ctx, slot ? LT_NEW(&tape->arena, buffer_state, 1) : NULL);
    if (!slot || !state)
        return NULL;
    lt_buffer *buffer = view->buffer;
    int64_t elements = lt_is_packed(view) ? buffer->packed_rows * buffer->packed_columns
                                          : buffer->bytes / lt_dtype_bytes(view->dtype);
    *state = (buffer_state){lt_retain(lt_view(buffer, view->dtype, LT_SHAPE(elements))), UNTRACKED,
                            .shadow = {.elements = elements}, .next = tape->buffers};
    return *slot = tape->buffers = state;
}

// The view now depends on the last entry.
static void track(lt_context *ctx, const lt_tensor *view) {
    buffer_state *state = lt_is_float(view->dtype) ? remember(ctx, view) : NULL;
    if (state && state->first_entry == UNTRACKED)
        state->first_entry = ctx->tape->entries.count - 1;
}

static contents *save(lt_context *ctx, const lt_tensor *view) {
    buffer_state *state = remember(ctx, view);
    if (state && !state->saved) {
        state->saved = checked(ctx, LT_NEW(&ctx->tape->arena, contents, 1));
        if (state->saved)
            state->saved->buffer = view->buffer;
    }
    return state ? state->saved : NULL;
}

// The copy is recorded, so that a second pass finds its way back through it.
static void preserve(lt_context *ctx, const lt_tensor *overwritten) {
    buffer_state *state = find(ctx->tape, overwritten);
    contents *saved = state ? state->saved : NULL;
    if (!saved)
        return;
    lt_tensor copy = lt_clone(ctx, state->whole, state->whole.dtype);
    if (remember(ctx, &copy))
        saved->buffer = copy.buffer;
    state->saved = NULL;
}

// Recording

static entry *append(lt_context *ctx, const entry *draft) {
    lt_tape *tape = ctx->tape;
    if (tape->entries.count == LT_TAPE_OPS)
        lt_context_fail(ctx, LT_RESOURCE_EXHAUSTED,
                        "a gradient can go back over %d operations at once, and this has more",
                        LT_TAPE_OPS);
    if (lt_failed(ctx))
        return NULL;
    entry *made = lt_arena_copy(&tape->arena, draft, sizeof *draft);
    entry **listed = checked(ctx, (void *)(made ? LT_PUSH(&tape->arena, &tape->entries) : NULL));
    return listed ? *listed = made : NULL;
}

lt_mark *lt_tape_watch(lt_context *ctx, lt_tensor view) {
    // A change here cannot reach earlier ops. So their gradient formulas, such as that of the
    // softmax which made the view, must not lead a second pass to the mark.
    if (!lt_failed(ctx) && !ctx->tape->first_order)
        preserve(ctx, &view);
    entry *mark = append(ctx, &(entry){.is_mark = true, .call.outputs = {view}});
    if (mark)
        track(ctx, &view);
    return mark;
}

lt_tensor lt_mark_gradient(const lt_mark *mark) {
    return mark ? mark->gradient : LT_NO_TENSOR;
}

lt_tensor lt_detach(lt_context *ctx, lt_tensor tensor) {
    lt_tape *tape = ctx->tape;
    if (!tape || !lt_is_float(tensor.dtype))
        return tensor;
    ctx->tape = NULL;
    tensor = lt_clone(ctx, tensor, LT_F32);
    ctx->tape = tape;
    return tensor;
}

lt_tensor lt_halve_gradient(lt_context *ctx, lt_tensor tensor) {
    const lt_tensor twice = lt_binary(ctx, LT_FN_ADD, tensor, lt_detach(ctx, tensor));
    return lt_with_number(ctx, LT_FN_MULTIPLY, twice, 0.5F, LT_NO_TENSOR);
}

void lt_tape_foretell(lt_tape *tape, lt_recaller *known) {
    tape->foretold = known;
}

static void run_unrecorded(lt_context *ctx, lt_call *call, lt_recaller *known) {
    lt_tape *tape = ctx->tape;
    ctx->tape = NULL;
    if (known)
        call->outputs[0] = known->recall(known, ctx, call->outputs[0]);
    else
        lt_run(ctx, call);
    ctx->tape = tape;
}

static unsigned find_wanted(const lt_tape *tape, const lt_schema *schema, const lt_call *call) {
    unsigned wanted = 0;
    for (int i = 0; i < LT_MAX_INPUTS; i++)
        wanted |= find_tracked(tape, &call->inputs[i]) ? 1U << i : 0;
    for (int i = 0; i < LT_MAX_OUTPUTS; i++)
        if (lt_output_policy(schema, call, i) & LT_UPDATED && find_tracked(tape, &call->outputs[i]))
            wanted |= 1U << LT_PREVIOUS;
    return wanted;
}

static void record(lt_context *ctx, const lt_schema *schema, entry *draft) {
    for (int i = 0; draft->wanted && schema->saves & LT_SAVES_OUTPUTS && i < LT_MAX_OUTPUTS; i++)
        draft->outputs[i] = save(ctx, &draft->call.outputs[i]);
    draft->call.faults = NULL;
    if (draft->wanted && schema->attribute_bytes)
        draft->call.attributes = checked(
            ctx, lt_arena_copy(&ctx->tape->arena, draft->call.attributes, schema->attribute_bytes));
    // An output that is not tracked may be freed, and its address come back as another's.
    for (int i = 0; i < LT_MAX_OUTPUTS; i++)
        remember(ctx, &draft->call.outputs[i]);
    if (append(ctx, draft))
        for (int i = 0; draft->wanted && i < LT_MAX_OUTPUTS; i++)
            track(ctx, &draft->call.outputs[i]);
}

void lt_tape_run(lt_context *ctx, lt_call *call) {
    const lt_schema *schema = lt_op_schema(call->op);
    entry draft = {.wanted = find_wanted(ctx->tape, schema, call)};
    lt_recaller *known = call->op == LT_OP_GEMM ? ctx->tape->foretold : NULL;
    ctx->tape->foretold = NULL;
    if (draft.wanted && schema->expand && schema->expand(ctx, call))
        return;
    if (draft.wanted && !schema->gradient) {
        lt_context_refuse(ctx, "%s has no gradient; put detach() around what goes into it",
                          schema->name);
        return;
    }
    const unsigned needed = schema->needed_inputs              ? schema->needed_inputs(draft.wanted)
                            : schema->saves & LT_NOT_THE_FIRST ? ~1U
                                                               : ~0U;
    for (int i = 0; draft.wanted && schema->saves & LT_SAVES_INPUTS && i < LT_MAX_INPUTS; i++)
        if (needed >> i & 1)
            draft.inputs[i] = save(ctx, &call->inputs[i]);
    bool matters = draft.wanted; // or else only in that it overwrites what does
    for (int i = 0; i < LT_MAX_OUTPUTS; i++) {
        matters |= find_tracked(ctx->tape, &call->outputs[i]) != NULL;
        preserve(ctx, &call->outputs[i]);
    }
    run_unrecorded(ctx, call, known);
    draft.call = *call;
    if (matters && !lt_failed(ctx))
        record(ctx, schema, &draft);
}

// Going back

// Takes the gradient at what an entry wrote. Whatever the entry overwrote gets none of that
// gradient.
static lt_tensor take_gradient(lt_context *ctx, lt_tape *tape, const entry *at, int output) {
    const lt_tensor *view = &at->call.outputs[output];
    buffer_state *state = find_tracked(tape, view);
    if (!state)
        return LT_NO_TENSOR;
    if (at->is_mark)
        return lt_shadow_snapshot(ctx, &state->shadow, *view);
    const lt_tensor gradient = lt_shadow_view(ctx, &state->shadow, *view);
    if (!lt_present(&gradient) || state->first_entry >= tape->cursor)
        return gradient;
    if (!tape->recorded && lt_shadow_is_within(&state->shadow, view)) {
        // Earlier entries get nothing, and so cost nothing.
        tape->taken[output] = state->shadow.memory;
        state->shadow.memory = LT_NO_TENSOR;
        return gradient;
    }
    const lt_tensor taken = at->wanted ? lt_clone(ctx, gradient, LT_F32) : LT_NO_TENSOR;
    lt_shadow_clear(ctx, &state->shadow, *view);
    return taken;
}

static void differentiate(lt_context *ctx, lt_tape *tape, const entry *at) {
    lt_gradients gradients = {.wanted = at->wanted, .rules = tape->rules};
    bool any = false;
    lt_call call = at->call; // A tensor that was not saved keeps only its shape.
    for (int i = 0; i < LT_MAX_OUTPUTS; i++) {
        gradients.outputs[i] = take_gradient(ctx, tape, at, i);
        any |= lt_present(&gradients.outputs[i]);
        call.outputs[i].buffer = at->outputs[i] ? at->outputs[i]->buffer : NULL;
    }
    if (!any || !at->wanted)
        return;
    for (int i = 0; i < LT_MAX_INPUTS; i++)
        call.inputs[i].buffer = at->inputs[i] ? at->inputs[i]->buffer : NULL;
    if (tape->seeds > 0)
        lt_seeded_gradient(ctx, tape->seeds, &call, &gradients);
    else
        lt_op_schema(call.op)->gradient(ctx, &call, &gradients);
    for (int i = 0; i <= LT_PREVIOUS; i++) {
        const lt_tensor *view = i == LT_PREVIOUS ? &at->call.outputs[0] : &at->call.inputs[i];
        buffer_state *state = at->wanted >> i & 1 ? find_tracked(tape, view) : NULL;
        if (state)
            lt_shadow_add(ctx, &state->shadow, *view, gradients.inputs[i]);
    }
}

static void begin_pass(lt_tape *tape, bool recorded, int64_t seeds) {
    forget_gradients(tape);
    for (buffer_state *state = tape->buffers; state; state = state->next)
        state->shadow = (lt_shadow){.elements = state->shadow.elements,
                                    .seeds = seeds,
                                    .shares = seeds > 0 || tape->first_order};
    tape->cursor = tape->entries.count;
    tape->recorded = recorded;
    tape->seeds = seeds;
}

void lt_backward_begin(lt_context *ctx, bool recorded) {
    begin_pass(ctx->tape, recorded, 0);
}

void lt_backward_begin_seeds(lt_context *ctx, int64_t seeds) {
    begin_pass(ctx->tape, false, seeds);
}

static void seed(lt_context *ctx, lt_tensor view, int64_t first, int64_t count,
                 lt_tensor gradient) {
    lt_tape *tape = ctx->tape;
    buffer_state *state = find_tracked(tape, &view);
    ctx->tape = tape->recorded ? tape : NULL;
    if (state)
        lt_shadow_add_some(ctx, &state->shadow, view, first, count, gradient);
    ctx->tape = tape;
}

void lt_backward_seed(lt_context *ctx, lt_tensor view, lt_tensor gradient) {
    seed(ctx, view, 0, ctx->tape->seeds, gradient);
}

void lt_backward_seed_some(lt_context *ctx, lt_tensor view, int64_t first, lt_tensor gradients) {
    seed(ctx, view, first, gradients.shape[0], gradients);
}

bool lt_backward_step(lt_context *ctx) {
    lt_tape *tape = ctx->tape;
    if (lt_failed(ctx) || tape->cursor == 0)
        return false;
    entry *at = tape->entries.items[--tape->cursor];
    lt_scope scope = lt_scope_open(ctx);
    ctx->tape = tape->recorded ? tape : NULL;
    if (at->is_mark)
        at->gradient = lt_retain(take_gradient(ctx, tape, at, 0));
    else
        differentiate(ctx, tape, at);
    ctx->tape = tape;
    lt_scope_close(ctx, scope);
    for (int i = 0; i < LT_MAX_OUTPUTS; i++) {
        lt_release(&tape->taken[i]);
        buffer_state *state = find(tape, &at->call.outputs[i]);
        if (state && state->first_entry == tape->cursor)
            lt_release(&state->shadow.memory);
    }
    return !lt_failed(ctx);
}
