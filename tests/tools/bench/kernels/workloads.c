#include "workloads.h"

#include "base/util.h"
#include "ops/scaled.h"

enum { HIDDEN = 768, HEADS = 12, HEAD_DIM = 64, VOCAB = 50257 };

static const struct {
    int64_t outputs, inputs;
} SHAPES[] = {{3 * HIDDEN, HIDDEN}, {HIDDEN, HIDDEN}, {4 * HIDDEN, HIDDEN}, {HIDDEN, 4 * HIDDEN}};

// Both back ends are on the host.
static lt_tensor noise(lt_context *ctx, int rank, const int64_t *shape) {
    lt_tensor tensor = lt_empty(ctx, LT_F32, rank, shape);
    float *data = lt_failed(ctx) ? NULL : lt_data(&tensor);
    for (int64_t i = 0, count = data ? lt_elements(&tensor) : 0; i < count; i++)
        data[i] = (float)(int32_t)lt_mix((uint64_t)i) * 0x1p-31F;
    return tensor;
}

static void pack(lt_context *ctx, const lt_tensor *to, lt_tensor from) {
    if (lt_failed(ctx))
        return;
    lt_host_matrix all = {lt_data(&from), from.dtype,      from.shape[0],
                          from.shape[1],  from.strides[0], from.strides[1]};
    ctx->backend->pack(ctx->backend, to, &all, &ctx->error);
}

static void pack_scaled(lt_context *ctx, const lt_tensor *to, lt_tensor from) {
    lt_scaled_matrix host = {lt_format_of(to), false, from.shape[0], from.shape[1]};
    lt_tensor codes = lt_empty(ctx, LT_BYTE, LT_SHAPE(host.rows, lt_scaled_row_bytes(&host)));
    lt_tensor scales = lt_empty(ctx, LT_BYTE, LT_SHAPE(lt_scale_bytes(&host)));
    if (lt_failed(ctx))
        return;
    host.codes = lt_data(&codes);
    host.scales = lt_data(&scales);
    lt_quantise_matrix(&host, lt_data(&from));
    lt_pack_scaled(ctx->backend, to, 0, &host, 0, host.rows, &ctx->error);
}

static void prepare_matrix(bench *state, int index, int64_t outputs, int64_t inputs) {
    lt_context *ctx = state->ctx;
    lt_format format = state->load->format;
    for (int block = 0; block < state->blocks; block++)
        state->weights[block][index] =
            format ? lt_empty_scaled(ctx, format, outputs, inputs)
                   : lt_empty_packed(ctx, state->load->dtype, outputs, inputs);
    lt_scope scope = lt_scope_open(ctx);
    lt_tensor source = noise(ctx, LT_SHAPE(outputs, inputs));
    for (int block = 0; block < state->blocks; block++)
        (format ? pack_scaled : pack)(ctx, &state->weights[block][index], source);
    lt_scope_close(ctx, scope);
    state->inputs[index] = noise(ctx, LT_SHAPE(state->load->rows, inputs));
    state->outputs[index] = noise(ctx, LT_SHAPE(state->load->rows, outputs));
    state->operations += 2.0 * (double)(state->load->rows * outputs * inputs);
    state->bytes += lt_failed(ctx) ? 0 : (double)state->weights[0][index].buffer->bytes;
}

static void prepare_block(bench *state) {
    for (int i = 0; i < BLOCK_MATRICES; i++)
        prepare_matrix(state, i, SHAPES[i].outputs, SHAPES[i].inputs);
    state->bias = noise(state->ctx, LT_SHAPE(4 * HIDDEN));
}

// With the biases and the activation, as the model has them.
static void run_block(bench *state, int block) {
    for (int i = 0; i < BLOCK_MATRICES; i++) {
        lt_epilogue epilogue = {.program = {.inputs = 2, .outputs = 1}};
        int result = lt_program_apply(&epilogue.program, LT_FN_ADD, 0, 1, 0);
        if (i == 2)
            result = lt_program_apply(&epilogue.program, LT_FN_GELU_TANH, result, 0, 0);
        epilogue.program.results[0] = (uint8_t)result;
        lt_gemm(state->ctx,
                &(lt_gemm_arguments){.a = state->inputs[i],
                                     .b = lt_transpose(state->weights[block][i], 0, 1),
                                     .epilogue = &epilogue,
                                     .inputs = {lt_slice(state->bias, 0, 0, SHAPES[i].outputs, 1)},
                                     .outputs = {state->outputs[i]}});
    }
}

static void multiply(bench *state, lt_tensor a, lt_tensor b, lt_tensor out) {
    lt_gemm(state->ctx, &(lt_gemm_arguments){.a = a, .b = b, .outputs = {out}});
}

static void prepare_backward(bench *state) {
    prepare_block(state);
    for (int i = 0; i < BLOCK_MATRICES; i++) {
        lt_tensor gradient = state->outputs[i];
        state->outputs[i] = state->inputs[i];
        state->inputs[i] = gradient;
    }
}

static void run_backward(bench *state, int block) {
    for (int i = 0; i < BLOCK_MATRICES; i++)
        multiply(state, state->inputs[i], state->weights[block][i], state->outputs[i]);
}

static void prepare_head(bench *state) {
    state->blocks = 1;
    prepare_matrix(state, 0, state->load->size, HIDDEN);
    state->weights[0][0] = lt_transpose(state->weights[0][0], 0, 1);
}

// A matrix that a user sent, which is not packed.
static void prepare_operand(bench *state) {
    prepare_head(state);
    state->weights[0][0] = noise(state->ctx, LT_SHAPE(HIDDEN, state->load->size));
}

static void run_product(bench *state, int block) {
    multiply(state, state->inputs[0], state->weights[block][0], state->outputs[0]);
}

// `rows` rows that end sequences of `size` positions.
static void prepare_attention(bench *state, int64_t sequences) {
    lt_context *ctx = state->ctx;
    int64_t rows = state->load->rows, length = state->load->size, slots = sequences * length;
    lt_tensor table = lt_empty(ctx, LT_I32, LT_SHAPE(slots));
    lt_tensor places = lt_empty(ctx, LT_BYTE, LT_SHAPE(slots * (int64_t)sizeof(lt_key_row)));
    lt_tensor keys = noise(ctx, LT_SHAPE(slots, HEADS, HEAD_DIM));
    if (lt_failed(ctx))
        return;
    int32_t *slot_of = lt_data(&table);
    lt_key_row *place_of = lt_data(&places);
    for (int32_t slot = 0; slot < slots; slot++) {
        slot_of[slot] = slot;
        place_of[slot] = (lt_key_row){slot_of + slot / length * length, (int32_t)(slot % length)};
    }
    lt_attending *at = &state->attending;
    *at = (lt_attending){places,
                         .how = {.form = {.scale = 0.125F}, .heads = HEADS, .host_rows = place_of}};
    for (int block = 0; block < state->blocks; block++) {
        at->cache = state->weights[block][0] = lt_empty(
            ctx, LT_F32, LT_SHAPE(slots / LT_PAGE_SLOTS, HEADS, LT_PAGE_SLOTS, 2LL * HEAD_DIM));
        lt_cache_write(ctx, at, keys, keys, LT_NO_TENSOR, LT_NO_TENSOR);
    }
    for (int64_t row = 0, each = rows / sequences; row < rows; row++) {
        place_of[row] = place_of[(row / each + 1) * length - each + row % each];
        state->operations += 4.0 * HIDDEN * (place_of[row].position + 1);
    }
    at->rows = lt_slice(places, 0, 0, rows * (int64_t)sizeof(lt_key_row), 1);
    state->bytes = (double)lt_bytes(&at->cache);
    state->inputs[0] = noise(ctx, LT_SHAPE(rows, HEADS, HEAD_DIM));
    state->outputs[0] = noise(ctx, LT_SHAPE(rows, HEADS, HEAD_DIM));
}

static void prepare_prompt(bench *state) {
    if (state->load->size > 1024)
        state->blocks = 1;
    prepare_attention(state, 1);
}

static void prepare_decoding(bench *state) {
    prepare_attention(state, state->load->rows);
}

static void run_attention(bench *state, int block) {
    state->attending.cache = state->weights[block][0];
    lt_attention(state->ctx, &state->attending, state->inputs[0], state->outputs[0]);
}

// One sequence through the recurrent mixer of a small Qwen3.5.
static const lt_recurrent_form DELTA_NET = {16, 16, 128, 128, 4, true};

static void prepare_recurrence(bench *state) {
    lt_context *ctx = state->ctx;
    const int64_t rows = state->load->rows, channels = lt_convolved_channels(&DELTA_NET);
    const lt_tensor mixed = noise(ctx, LT_SHAPE(rows, channels));
    const lt_tensor numbers = noise(ctx, LT_SHAPE(rows, DELTA_NET.heads));
    state->blocks = 1;
    state->inputs[0] = lt_clone(ctx, lt_count_up(ctx, rows), LT_I32);
    state->inputs[1] = lt_with_number(ctx, LT_FN_MULTIPLY, mixed, 0.1F, mixed);
    state->inputs[2] = lt_unary(ctx, LT_FN_ABS, numbers);
    state->inputs[3] = lt_unary(ctx, LT_FN_NEGATE, state->inputs[2]);
    state->weights[0][0] = noise(ctx, LT_SHAPE(DELTA_NET.convolution_width, channels));
}

static void prepare_scan(bench *state) {
    prepare_recurrence(state);
    state->operations = 7 * (double)(state->load->rows * lt_matrix_floats(&DELTA_NET));
}

static void run_convolve(bench *state, int block) {
    const lt_recurring at = {.rows = state->inputs[0], .form = DELTA_NET};
    state->outputs[0] =
        lt_convolve(state->ctx, &at, state->inputs[1], state->weights[block][0], LT_NO_TENSOR);
}

static void run_scan(bench *state, int block) {
    (void)block;
    const lt_recurring at = {.rows = state->inputs[0], .form = DELTA_NET};
    const lt_tensor heads = lt_split_axis(state->inputs[1], 1, DELTA_NET.key_dim);
    const int64_t count = DELTA_NET.heads;
    const lt_scan_inputs inputs = {.queries = lt_slice(heads, 1, 0, count, 1),
                                   .keys = lt_slice(heads, 1, count, count, 1),
                                   .values = lt_slice(heads, 1, 2 * count, count, 1),
                                   .decays = state->inputs[3],
                                   .betas = state->inputs[2]};
    state->outputs[0] = lt_scan(state->ctx, &at, &inputs, LT_NO_TENSOR);
}

static void prepare_rows(bench *state) {
    state->inputs[0] = noise(state->ctx, LT_SHAPE(state->load->rows, state->load->size));
    state->outputs[0] = noise(state->ctx, LT_SHAPE(state->load->rows, state->load->size));
    state->bias = noise(state->ctx, LT_SHAPE(state->load->size));
}

static void run_norm(bench *state, int block) {
    (void)block;
    lt_layer_norm(state->ctx, &(lt_norm_arguments){.how = {.epsilon = 1e-5F, .axes = 1},
                                                   .x = state->inputs[0],
                                                   .gain = state->bias,
                                                   .bias = state->bias,
                                                   .out = state->outputs[0]});
}

static void run_gate(bench *state, int block) {
    (void)block;
    lt_gate(state->ctx, LT_FN_SILU, state->inputs[0], state->inputs[0], state->outputs[0]);
}

static void run_softmax(bench *state, int block) {
    (void)block;
    lt_softmax(state->ctx, state->inputs[0], (lt_softmax_attributes){0}, state->outputs[0]);
}

static void run_topk(bench *state, int block) {
    (void)block;
    lt_tensor indices;
    lt_topk(state->ctx, state->inputs[0], 32, &state->outputs[0], &indices);
}

static void run_sample(bench *state, int block) {
    (void)block;
    lt_context *ctx = state->ctx;
    lt_sampling how = {.temperature = 0.8F, .top_p = 0.9F, .draw = 0.4F, .top_k = 50, .forced = -1};
    state->outputs[0] = lt_empty(ctx, LT_F32, LT_SHAPE(1));
    lt_sample(ctx, state->inputs[0], lt_upload(ctx, &how, LT_BYTE, LT_SHAPE(sizeof how)),
              lt_empty(ctx, LT_I32, LT_SHAPE(1)), state->outputs[0]);
}

static void prepare_packing(bench *state) {
    lt_tensor source = noise(state->ctx, LT_SHAPE(state->load->rows, state->load->size));
    state->inputs[0] = lt_clone(state->ctx, source, state->load->dtype);
    state->bytes = (double)lt_bytes(&state->inputs[0]);
}

// On one thread, into fresh memory.
static void run_packing(bench *state, int block) {
    (void)block;
    lt_tensor source = state->inputs[0];
    if (source.shape[0] < source.shape[1])
        source = lt_transpose(source, 0, 1);
    state->outputs[0] = lt_empty_packed(state->ctx, source.dtype, source.shape[0], source.shape[1]);
    pack(state->ctx, &state->outputs[0], source);
}

const workload WORKLOADS[] = {
    {"block float32 1", prepare_block, run_block, 1, LT_F32},
    {"block float32 4", prepare_block, run_block, 4, LT_F32},
    {"block float32 8", prepare_block, run_block, 8, LT_F32},
    {"block float32 16", prepare_block, run_block, 16, LT_F32},
    {"block float32 32", prepare_block, run_block, 32, LT_F32},
    {"block float32 128", prepare_block, run_block, 128, LT_F32},
    {"block float32 512", prepare_block, run_block, 512, LT_F32},
    {"block bfloat16 1", prepare_block, run_block, 1, LT_BF16},
    {"block bfloat16 16", prepare_block, run_block, 16, LT_BF16},
    {"block bfloat16 512", prepare_block, run_block, 512, LT_BF16},
    {"block float16 1", prepare_block, run_block, 1, LT_F16},
    {"block mxfp8 1", prepare_block, run_block, 1, .format = LT_MXFP8},
    {"block mxfp8 16", prepare_block, run_block, 16, .format = LT_MXFP8},
    {"block mxfp8 512", prepare_block, run_block, 512, .format = LT_MXFP8},
    {"block mxfp4 1", prepare_block, run_block, 1, .format = LT_MXFP4},
    {"block mxfp4 4", prepare_block, run_block, 4, .format = LT_MXFP4},
    {"block mxfp4 16", prepare_block, run_block, 16, .format = LT_MXFP4},
    {"block nvfp4 1", prepare_block, run_block, 1, .format = LT_NVFP4},
    {"backward mxfp4 16", prepare_backward, run_backward, 16, .format = LT_MXFP4},
    {"backward 16", prepare_backward, run_backward, 16, LT_F32},
    {"backward 128", prepare_backward, run_backward, 128, LT_F32},
    {"head 1", prepare_head, run_product, 1, LT_F32, VOCAB},
    {"head 180", prepare_head, run_product, 180, LT_F32, VOCAB},
    {"operand 1", prepare_operand, run_product, 1, LT_F32, 16384},
    {"operand 128", prepare_operand, run_product, 128, LT_F32, 16384},
    {"attention 512 of 512", prepare_prompt, run_attention, 512, LT_F32, 512},
    {"attention 512 of 8192", prepare_prompt, run_attention, 512, LT_F32, 8192},
    {"attention 1 at 1024", prepare_decoding, run_attention, 1, LT_F32, 1024},
    {"attention 16 at 128", prepare_decoding, run_attention, 16, LT_F32, 128},
    {"convolve 512", prepare_recurrence, run_convolve, 512, LT_F32},
    {"scan 512", prepare_scan, run_scan, 512, LT_F32},
    {"layer_norm 1", prepare_rows, run_norm, 1, LT_F32, HIDDEN},
    {"layer_norm 512", prepare_rows, run_norm, 512, LT_F32, HIDDEN},
    {"gate 512", prepare_rows, run_gate, 512, LT_F32, 2 * HIDDEN},
    {"softmax 16", prepare_rows, run_softmax, 16, LT_F32, VOCAB},
    {"topk 16", prepare_rows, run_topk, 16, LT_F32, VOCAB},
    {"sample 1", prepare_rows, run_sample, 1, LT_F32, VOCAB},
    {"pack float32", prepare_packing, run_packing, 8192, LT_F32, 2048},
    {"pack float32 transposed", prepare_packing, run_packing, 2048, LT_F32, 8192},
    {"pack bfloat16", prepare_packing, run_packing, 8192, LT_BF16, 2048},
};
const int WORKLOAD_COUNT = LT_COUNT(WORKLOADS);
