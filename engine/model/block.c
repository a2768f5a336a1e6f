#include "model/block.h"

#include "base/dtype.h"

#include <math.h>
#include <stddef.h>

static int or_else(int own, int otherwise) {
    return own != 0 ? own : otherwise;
}

// -1 if it is a borrower with nobody to borrow from.
static int keys_from(const lt_architecture *model, int index) {
    int lender = model->blocks - model->borrowers - 1;
    if (index <= lender)
        return index;
    while (lender >= 0 && model->kinds[lender].sliding != model->kinds[index].sliding)
        lender--;
    return lender;
}

static lt_attention_form attention_form(const lt_architecture *model, int index) {
    double scale = model->score_scale != 0 ? model->score_scale : 1 / sqrt(model->head_dim);
    if (model->scale_by_depth)
        scale /= index + 1;
    return (lt_attention_form){.scale = (float)scale,
                               .soft_cap = (float)model->score_cap,
                               .coarse_alibi = model->coarse_alibi,
                               .window = model->kinds[index].sliding ? model->window : 0};
}

static const lt_rope *rope_of(const lt_architecture *model, lt_block_kind kind) {
    if (model->learned_positions || model->alibi != 0 || kind.no_rotary)
        return NULL;
    return kind.sliding ? &model->sliding_rope : &model->rope;
}

static lt_mlp_spec mlp_of(const lt_architecture *model, lt_block_kind kind) {
    const int width = kind.double_mlp ? 2 * model->intermediate : model->intermediate;
    if (model->experts == 0 || kind.dense)
        return (lt_mlp_spec){.width = width};
    return (lt_mlp_spec){.width = model->experts_beside_mlp ? width : 0,
                         .experts = model->experts,
                         .top_k = model->top_k,
                         .expert_width = model->expert_intermediate,
                         .shared_width = model->shared_intermediate};
}

static void make_recurrent(lt_block_spec *block, lt_recurrent_form form) {
    block->recurrent = form;
    block->heads = form.heads;
    block->kv_heads = form.key_heads;
    block->key_dim = form.key_dim;
    block->value_dim = form.value_dim;
    block->form = (lt_attention_form){0};
    block->rope = NULL;
}

lt_block_spec lt_describe_block(const lt_architecture *model, int index) {
    const lt_block_kind kind = model->kinds[index];
    lt_block_spec block = {
        .model = model,
        .index = index,
        .mixer = kind.mixer,
        .heads = model->heads,
        .kv_heads = or_else(kind.kv_heads, model->kv_heads),
        .key_dim = or_else(kind.head_dim, model->head_dim),
        .value_dim = or_else(model->value_dim, or_else(kind.head_dim, model->head_dim)),
        .form = attention_form(model, index),
        .rope = rope_of(model, kind),
        .keys_from = keys_from(model, index),
        .values_from_keys = kind.values_from_keys,
        .mlp = mlp_of(model, kind),
    };
    block.rotary_dim = or_else(model->latent.rotary_dim, block.key_dim);
    if (kind.mixer == LT_MIXER_RECURRENT)
        make_recurrent(&block, model->recurrent);
    return block;
}

// Heads past the last power of two take slopes halfway between the others', as in the paper.
float lt_alibi_slope(const lt_block_spec *block, int head) {
    const lt_architecture *model = block->model;
    const int power = 1 << ilogb(block->heads);
    const double steps = head < power ? head + 1 : head - power + 0.5;
    const float slope = (float)exp2(-model->alibi * steps / power);
    return model->coarse_alibi ? lt_bf16_to_float(lt_float_to_bf16(slope)) : slope;
}

const char *lt_axis_name(lt_axis axis) {
#define AXIS_NAME(constant, name, size) name,
    static const char *const names[] = {NULL, LT_AXES(AXIS_NAME)};
    return names[axis];
}

static int64_t qkv_width(const lt_block_spec *b) {
    const int64_t kv_heads = b->keys_from == b->index ? b->kv_heads : 0;
    const int64_t queries = (b->model->output_gate ? 2LL : 1LL) * b->heads;
    return (queries + kv_heads) * b->key_dim + (b->values_from_keys ? 0 : kv_heads * b->value_dim);
}

static int64_t qkvz_width(const lt_block_spec *b) {
    return lt_convolved_channels(&b->recurrent) + (int64_t)b->heads * b->value_dim;
}

static int64_t expanded_width(const lt_block_spec *b) {
    return (int64_t)b->heads * (b->key_dim - b->rotary_dim + b->value_dim);
}

int64_t lt_axis_size(const lt_block_spec *b, lt_axis axis) {
#define AXIS_SIZE(constant, name, size) size,
    const int64_t sizes[] = {0, LT_AXES(AXIS_SIZE)};
    return sizes[axis];
}

int64_t lt_deinterleave(const lt_block_spec *block, int64_t row) {
    const int64_t head_dim = block->key_dim, group = block->heads / block->kv_heads;
    const int64_t kv_head = row / head_dim / (group + 2), within = row / head_dim % (group + 2);
    const int64_t head = within < group
                             ? kv_head * group + within
                             : block->heads + (within - group) * block->kv_heads + kv_head;
    return head * head_dim + row % head_dim;
}
