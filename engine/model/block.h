// One block of a model, described by data: its own sizes, and which sublayers it has. Whatever
// depends on a block's shape asks this, never the architecture's sizes.
#ifndef LT_MODEL_BLOCK_H
#define LT_MODEL_BLOCK_H

#include "model/architecture.h"
#include "ops/attention_form.h"

// A block has a dense MLP, routed experts with any shared ones, both or, as in Mamba 2, neither.
typedef struct {
    int width;   // of the dense MLP; 0: none
    int experts; // 0: none
    int top_k, expert_width;
    int shared_width; // 0: none
} lt_mlp_spec;

// It borrows the architecture.
typedef struct {
    const lt_architecture *model; // for the options that all blocks share
    int index;

    lt_mixer mixer;
    int heads, kv_heads;
    int key_dim, value_dim; // of a head; its queries are as wide as its keys
    lt_attention_form form;
    const lt_rope *rope;   // NULL: none
    int rotary_dim;        // the last so many of a key are all that `rope` is about
    int keys_from;         // the block whose keys and values it attends to, as a rule itself
    bool values_from_keys; // it has no projection for values
    // Of a recurrent mixer; otherwise zeros. The four sizes above are then its own, with its key
    // heads as `kv_heads`. It has no attention layer and no keys in the cache.
    lt_recurrent_form recurrent;

    lt_mlp_spec mlp;
} lt_block_spec;

lt_block_spec lt_describe_block(const lt_architecture *model, int index);
float lt_alibi_slope(const lt_block_spec *block, int head);

// The axes of values and weights: X(constant, name, size in block `b`). The run decides a size of
// -1.
#define LT_AXES(X)                                                                              \
    X(TOKENS, "tokens", -1)                                                                     \
    X(KEYS, "keys", -1)                                                                         \
    X(VOCAB, "vocab", b->model->vocab)                                                          \
    X(POSITIONS, "positions", (int64_t)b->model->max_tokens + b->model->position_offset)        \
    X(HIDDEN, "hidden", b->model->hidden)                                                       \
    X(HEADS, "heads", b->heads)                                                                 \
    X(KV_HEADS, "kv_heads", b->kv_heads)                                                        \
    X(KEY_DIM, "head_dim", b->key_dim)                                                          \
    X(VALUE_DIM, "head_dim", b->value_dim)                                                      \
    X(FLAT_QUERIES, "heads*head_dim", (int64_t)b->heads * b->key_dim)                           \
    X(FLAT_KEYS, "kv_heads*head_dim", (int64_t)b->kv_heads * b->key_dim)                        \
    X(FLAT_VALUES, "kv_heads*head_dim", (int64_t)b->kv_heads * b->value_dim)                    \
    X(FLAT_OUTPUTS, "heads*head_dim", (int64_t)b->heads * b->value_dim)                         \
    X(QKV, "qkv", qkv_width(b))                                                                 \
    X(GATED_QUERIES, "heads*2*head_dim", 2LL * b->heads * b->key_dim)                           \
    X(CHANNELS, "channels", lt_convolved_channels(&b->recurrent))                               \
    X(KERNEL, "kernel", b->recurrent.convolution_width)                                         \
    X(QKVZ, "qkvz", qkvz_width(b))                                                              \
    X(BA, "2*heads", 2LL * b->heads)                                                            \
    X(MAMBA_PROJECTION, "z_x_b_c_dt", qkvz_width(b) + b->heads)                                 \
    X(STATE, "key_dim*value_dim", (int64_t)b->key_dim * b->value_dim)                           \
    X(QUERY_LATENT, "q_lora_rank", b->model->latent.query_rank)                                 \
    X(KV_LATENT, "kv_lora_rank", b->model->latent.kv_rank)                                      \
    X(COMPRESSED_KV, "kv_lora_rank+rope", (int64_t)b->model->latent.kv_rank + b->rotary_dim)    \
    X(EXPANDED_KV, "heads*(nope+v)", expanded_width(b))                                         \
    X(INTERMEDIATE, "intermediate", b->mlp.width)                                               \
    X(GATE_UP, "gate_up", 2LL * b->mlp.width)                                                   \
    X(EXPERTS, "experts", b->mlp.experts)                                                       \
    X(TOP_K, "top_k", b->mlp.top_k)                                                             \
    X(EXPERT_INTERMEDIATE, "expert_intermediate", b->mlp.expert_width)                          \
    X(EXPERT_GATE_UP, "expert_gate_up", 2LL * b->mlp.expert_width)                              \
    X(SHARED_INTERMEDIATE, "shared_intermediate", b->mlp.shared_width)                          \
    X(SHARED_GATE_UP, "shared_gate_up", 2LL * b->mlp.shared_width)                              \
    X(PER_LAYER, "per_layer", b->model->per_layer_width)                                        \
    X(ALL_PER_LAYER, "layers*per_layer", (int64_t)b->model->blocks * b->model->per_layer_width) \
    X(PER_LAYER_VOCAB, "vocab", b->model->per_layer_vocab)                                      \
    X(ONE, "one", 1)

#define LT_AXIS_CONSTANT(constant, name, size) LT_AXIS_##constant,
typedef enum { LT_NO_AXIS, LT_AXES(LT_AXIS_CONSTANT) LT_AXIS_COUNT } lt_axis;

const char *lt_axis_name(lt_axis axis);
int64_t lt_axis_size(const lt_block_spec *b, lt_axis axis);

// The engine's row of the fused qkv projection for a row of an interleaved checkpoint's.
int64_t lt_deinterleave(const lt_block_spec *block, int64_t row);

#endif
