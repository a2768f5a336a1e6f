#include "harness.h"

#include "base/util.h"
#include "cpu/cpu.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>

enum { WORKSPACE_BYTES = 1 << 20 };

static void *allocate(rig *r, int64_t count, size_t item_bytes) {
    void *memory = lt_arena_alloc(&r->arena, (size_t)count, item_bytes);
    cr_assert_not_null(memory);
    return memory;
}

float *rig_floats(rig *r, lt_tensor tensor) {
    cr_assert(!lt_failed(&r->ctx), "%s", r->ctx.error.message);
    lt_context ctx = {.backend = r->backend}; // so as not to count towards the pass's workspace
    float *floats = allocate(r, lt_elements(&tensor), sizeof *floats);
    lt_download(&ctx, floats, lt_clone(&ctx, tensor, LT_F32));
    cr_assert(!lt_failed(&ctx), "%s", ctx.error.message);
    lt_context_free(&ctx);
    return floats;
}

static void write_floats(rig *r, lt_tensor tensor, const float *floats) {
    lt_context ctx = {.backend = r->backend};
    lt_copy(&ctx, tensor, lt_upload(&ctx, floats, LT_F32, tensor.rank, tensor.shape));
    cr_assert(!lt_failed(&ctx), "%s", ctx.error.message);
    lt_context_free(&ctx);
}

static void tap(lt_forward_hooks *pass, int site, lt_tensor value) {
    rig *r = (rig *)pass;
    cr_assert(value.rank == 2 && value.shape[0] == r->rows && value.strides[1] == 1);
    cr_assert_null(r->seen[site], "site %d was tapped twice", site);
    r->workspace_peak = lt_max(r->workspace_peak, r->ctx.workspace_used);
    float *floats = r->seen[site] = rig_floats(r, value);
    const lt_node *node = r->edit.node;
    if (!node || site != lt_site(node->block, node->point))
        return;
    const int64_t width = value.shape[1], end = lt_min(r->edit.end - r->first, r->rows);
    for (int64_t row = lt_max(r->edit.first - r->first, 0); row < end; row++) {
        for (int64_t i = 0; i < width; i++) {
            float *x = &floats[row * width + (node->order ? node->order[i] : i)];
            *x = node->dtype == LT_I32 ? fabsf(*x - 1) : *x * r->edit.scale + lt_fixture_operand(i);
        }
    }
    write_floats(r, value, floats);
}

static bool enter(lt_forward_hooks *pass, int stage, lt_tensor *beside) {
    rig *r = (rig *)pass;
    cr_assert_eq(stage, r->stages_entered++);
    cr_assert(!beside || stage > r->leave_stage || stage < r->join_stage ||
              (beside->rank == 2 && beside->shape[0] == r->rows));
    if (stage == r->leave_stage)
        r->kept_stream = rig_floats(r, pass->stream);
    if (stage == r->join_stage && stage > 0)
        write_floats(r, pass->stream, r->kept_stream);
    return stage >= r->join_stage && stage < r->leave_stage;
}

static lt_attending attending(const rig *r, const lt_attention_layer *layer) {
    return (lt_attending){r->row_table,
                          r->caches[lt_model_block(r->model, layer->block)->keys_from],
                          {.form = layer->form,
                           .heads = r->facts->heads,
                           .value_dim = layer->value_dim,
                           .host_rows = r->key_rows,
                           .rotary = layer->rotary},
                          layer->terms};
}

static void store(lt_forward_hooks *pass, const lt_attention_layer *layer, lt_tensor queries,
                  lt_tensor keys, lt_tensor values) {
    const lt_attending at = attending((rig *)pass, layer);
    if (lt_present(&keys))
        lt_cache_write(pass->ctx, &at, keys, values, layer->frequencies,
                       lt_present(&layer->frequencies) ? queries : LT_NO_TENSOR);
}

static void tap_pattern(rig *r, const lt_attending *at, int site, lt_tensor pattern, float fill) {
    if (!r->tapped[site])
        return;
    tap(&r->pass, site,
        lt_reshape(&r->ctx, pattern, LT_SHAPE(r->rows, pattern.shape[1] * pattern.shape[2])));
    lt_attention_mask(&r->ctx, at, pattern, fill);
}

static lt_tensor attend(lt_forward_hooks *pass, const lt_attention_layer *layer,
                        lt_tensor queries) {
    rig *r = (rig *)pass;
    const lt_attending at = attending(r, layer);
    const int scores = lt_site(layer->block, LT_AT_SCORES);
    const int probabilities = lt_site(layer->block, LT_AT_PROBABILITIES);
    if (!r->tapped[scores] && !r->tapped[probabilities])
        return lt_attention(&r->ctx, &at, queries, LT_NO_TENSOR);
    const lt_tensor pattern = lt_attention_scores(&r->ctx, &at, queries, r->first + r->rows);
    tap_pattern(r, &at, scores, pattern, -INFINITY);
    lt_attention_normalise(&r->ctx, &at, pattern);
    tap_pattern(r, &at, probabilities, pattern, 0);
    return lt_attention_mix(&r->ctx, &at, pattern, LT_NO_TENSOR);
}

// The one sequence's rows. Its state goes on from the last run, unless this one starts at 0.
static lt_recurring recurring(rig *r, const lt_recurrent_layer *layer, int first_row, int count) {
    lt_recurrent_row rows[RIG_POSITIONS];
    const int known = r->first + first_row;
    float *state = lt_data(&r->states[layer->block]);
    for (int i = 0; i < count; i++)
        rows[i] = (lt_recurrent_row){.position = known + i, .starts = i == 0};
    rows[0].from = state;
    rows[0].known = known;
    rows[count - 1].to = state;
    lt_context outside = {.backend = r->backend}; // of the pass's workspace
    lt_release(&r->recurrent_rows);
    r->recurrent_rows =
        lt_retain(lt_upload(&outside, rows, LT_BYTE, LT_SHAPE(count * sizeof *rows)));
    lt_context_free(&outside);
    return (lt_recurring){.rows = r->recurrent_rows, .form = layer->form};
}

static lt_tensor convolve(lt_forward_hooks *pass, const lt_recurrent_layer *layer, lt_tensor x,
                          lt_tensor weight, lt_tensor bias) {
    rig *r = (rig *)pass;
    const lt_tensor *state = &r->states[layer->block];
    if (r->first == 0)
        memset(lt_data(state), 0, (size_t)lt_bytes(state));
    const lt_recurring at = recurring(r, layer, 0, r->rows);
    return lt_convolve(pass->ctx, &at, x, weight, bias);
}

// Whether the row's matrices were edited.
static bool tap_state(rig *r, int site, int row, float *matrices, int64_t width) {
    if (!r->tapped[site])
        return false;
    if (row == 0)
        r->seen[site] = allocate(r, r->rows * width, sizeof(float));
    memcpy(r->seen[site] + row * width, matrices, (size_t)width * sizeof(float));
    const lt_node *node = r->edit.node;
    const bool edits = node && site == lt_site(node->block, node->point) &&
                       r->first + row >= r->edit.first && r->first + row < r->edit.end;
    for (int64_t i = 0; edits && i < width; i++)
        matrices[i] = matrices[i] * r->edit.scale + lt_fixture_operand(i);
    return edits;
}

// Where the state is tapped, it goes a row at a time.
static void scan(lt_forward_hooks *pass, const lt_recurrent_layer *layer,
                 const lt_scan_inputs *inputs, lt_tensor out) {
    rig *r = (rig *)pass;
    const lt_recurrent_form *form = &layer->form;
    const int before = lt_site(layer->block, LT_AT_STATE_INPUT);
    const int after = lt_site(layer->block, LT_AT_STATE_OUTPUT);
    const int count = r->tapped[before] || r->tapped[after] ? 1 : r->rows;
    const lt_tensor matrices = lt_view(r->states[layer->block].buffer, LT_F32,
                                       LT_SHAPE(form->heads, form->key_dim, form->value_dim));
    for (int row = 0; row < r->rows; row += count) {
        const lt_recurring at = recurring(r, layer, row, count);
        const lt_scan_inputs part = {.queries = lt_slice(inputs->queries, 0, row, count, 1),
                                     .keys = lt_slice(inputs->keys, 0, row, count, 1),
                                     .values = lt_slice(inputs->values, 0, row, count, 1),
                                     .decays = lt_slice(inputs->decays, 0, row, count, 1),
                                     .betas = lt_slice(inputs->betas, 0, row, count, 1)};
        tap_state(r, before, row, lt_data(&matrices), lt_elements(&matrices));
        lt_scan(pass->ctx, &at, &part, lt_slice(out, 0, row, count, 1));
        if (tap_state(r, after, row, lt_data(&matrices), lt_elements(&matrices)))
            lt_copy(pass->ctx, lt_select(out, 0, row),
                    lt_scan_read(pass->ctx, form, inputs, row, matrices));
    }
}

static bool has_lenders(lt_forward_hooks *pass, int block) {
    (void)block;
    return ((rig *)pass)->claims_lenders;
}

rig *rig_try_open(const char *folder, lt_dtype dtype, lt_error *err) {
    rig *r = calloc(1, sizeof *r);
    cr_assert_not_null(r);
    cr_assert_eq(lt_cpu_open(&(lt_cpu_options){.threads = 1}, &r->backend, err), LT_OK, "%s",
                 err->message);
    r->ctx.backend = r->backend;
    const lt_model_options options = {.dtype = dtype, .threads = 2};
    if (lt_model_open(folder, &options, r->backend, &r->model, err) != LT_OK) {
        rig_close(r);
        return NULL;
    }
    const lt_model_facts *facts = r->facts = lt_model_facts_of(r->model);
    r->sites = lt_site(facts->blocks - 1, LT_POINT_COUNT);
    r->tapped = allocate(r, r->sites, sizeof *r->tapped);
    r->seen = allocate(r, r->sites, sizeof *r->seen);
    r->leave_stage = INT_MAX;
    r->pass = (lt_forward_hooks){&r->ctx,
                                 r->tapped,
                                 .enter = enter,
                                 tap,
                                 store,
                                 attend,
                                 .has_lenders = has_lenders,
                                 .convolve = convolve,
                                 .scan = scan};

    int32_t slots[RIG_POSITIONS];
    for (int i = 0; i < RIG_POSITIONS; i++)
        slots[i] = i;
    r->slots = lt_upload(&r->ctx, slots, LT_I32, LT_SHAPE(RIG_POSITIONS));
    r->states = allocate(r, facts->blocks, sizeof *r->states);
    r->caches = allocate(r, facts->blocks, sizeof *r->caches);
    for (int block = 0; block < facts->blocks; block++) {
        const lt_block_spec *spec = lt_model_block(r->model, block);
        r->caches[block] = lt_empty(&r->ctx, r->backend->cache_dtype,
                                    LT_SHAPE(RIG_POSITIONS / LT_PAGE_SLOTS, spec->kv_heads,
                                             LT_PAGE_SLOTS, spec->key_dim + spec->value_dim));
        r->states[block] = lt_empty(&r->ctx, LT_F32, LT_SHAPE(lt_state_floats(&spec->recurrent)));
    }
    r->ctx.workspace = lt_empty(&r->ctx, LT_BYTE, LT_SHAPE(WORKSPACE_BYTES));
    return r;
}

rig *rig_open(const char *folder) {
    lt_error err = {0};
    rig *r = rig_try_open(folder, LT_NO_DTYPE, &err);
    cr_assert_not_null(r, "%s", err.message);
    return r;
}

void rig_close(rig *r) {
    lt_release(&r->recurrent_rows);
    lt_context_free(&r->ctx);
    lt_model_close(r->model);
    r->backend->close(r->backend);
    lt_arena_free(&r->arena);
    free(r);
}

const lt_node *rig_node(const rig *r, const char *path) {
    const lt_node *node = lt_tree_find(lt_model_tree(r->model), path, strlen(path));
    cr_assert_not_null(node, "%s has no %s", r->facts->family, path);
    return node;
}

void rig_tap_all(rig *r, uint8_t flags) {
    memset(r->tapped, flags, (size_t)r->sites);
    r->edit = (rig_edit){0};
}

void rig_set_edit(rig *r, rig_edit edit) {
    rig_tap_all(r, 0);
    r->edit = edit;
    r->tapped[lt_site(edit.node->block, edit.node->point)] = LT_TAP_EDITS;
}

float *rig_run(rig *r, const int32_t *tokens, int first, int count) {
    cr_assert_leq(first + count, RIG_POSITIONS);
    int32_t positions[RIG_POSITIONS];
    for (int i = 0; i < count; i++) {
        positions[i] = first + i;
        r->key_rows[i] = (lt_key_row){lt_data(&r->slots), first + i};
    }
    r->first = first;
    r->rows = count;
    r->stages_entered = 0;
    memset(r->seen, 0, (size_t)r->sites * sizeof *r->seen);

    lt_context *ctx = &r->ctx;
    const lt_scope scope = lt_scope_open(ctx);
    r->row_table = lt_upload(ctx, r->key_rows, LT_BYTE, LT_SHAPE(count * sizeof(lt_key_row)));
    r->pass.tokens = lt_upload(ctx, tokens, LT_I32, LT_SHAPE(count));
    r->pass.positions = lt_upload(ctx, positions, LT_I32, LT_SHAPE(count));
    r->pass.stream = lt_full(ctx, NAN, LT_SHAPE(count, r->facts->stream_width));
    r->pass.stream = lt_contiguous(ctx, r->pass.stream, LT_F32);
    r->seen[LT_AT_INPUT_IDS] = rig_floats(r, r->pass.tokens);
    r->seen[LT_AT_POSITION_IDS] = rig_floats(r, r->pass.positions);

    const int64_t before = r->workspace_peak = ctx->workspace_used;
    const lt_tensor logits = lt_forward(r->model, &r->pass);
    r->workspace_peak -= before;
    cr_assert(!lt_failed(ctx), "%s", ctx->error.message);
    cr_assert_eq(r->stages_entered, lt_stage(r->facts->blocks - 1, LT_STAGE_HEAD) + 1);
    float *floats = lt_present(&logits) ? rig_floats(r, logits) : NULL;
    lt_scope_close(ctx, scope);
    return floats;
}

float *rig_read(rig *r, const lt_node *node) {
    float *floats =
        node->weight ? rig_floats(r, node->tensor) : r->seen[lt_site(node->block, node->point)];
    cr_assert_not_null(floats, "%s was never tapped", node->path);
    if (!node->order)
        return floats;
    const int64_t rows = node->weight ? node->shape[0] : r->rows;
    const int64_t width = node->rank == 2 ? node->shape[1] : 1;
    float *ordered = allocate(r, rows * width, sizeof *ordered);
    for (int64_t row = 0; row < rows; row++)
        for (int64_t i = 0; i < width; i++)
            ordered[row * width + i] = node->order_axis == 0 ? floats[node->order[row] * width + i]
                                                             : floats[row * width + node->order[i]];
    return ordered;
}
