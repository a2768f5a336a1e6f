// What a model computes, as its config says it. A family fills this in, and block.h works out from
// it what each block is. Plain data, which owns nothing.
#ifndef LT_MODEL_ARCHITECTURE_H
#define LT_MODEL_ARCHITECTURE_H

#include "model/rope.h"
#include "ops/program.h"
#include "ops/recurrence.h"

enum {
    LT_MAX_BLOCKS = 512,
    LT_MAX_WIDTH = 1 << 24,
    LT_MAX_EXPERTS = 1 << 12,
    LT_MAX_EOS_TOKENS = 64,
    LT_CLAMPED_GATE_LIMIT = 7,
};

typedef enum {
    LT_RMS_NORM,
    LT_GEMMA_NORM, // an RMSNorm whose gain is 1 + weight
    LT_LAYER_NORM,
    LT_BARE_LAYER_NORM, // without a gain or a bias
} lt_norm_kind;

// What mixes a block's tokens.
typedef enum { LT_MIXER_ATTENTION, LT_MIXER_RECURRENT } lt_mixer;

// How one block differs from the others.
typedef struct {
    uint8_t mixer; // an lt_mixer
    bool sliding;  // it attends within `window`, and turns by `sliding_rope`
    bool no_rotary;
    bool dense;             // in a mixture of experts, it has a plain MLP
    bool double_mlp;        // which is twice as wide
    bool values_from_keys;  // one projection gives both
    int head_dim, kv_heads; // 0: the model's
} lt_block_kind;

// Attention whose queries, keys and values are expanded from narrow latents. All heads share the
// part of a key that turns, which is its last.
typedef struct {
    int kv_rank;    // 0: the attention is not latent
    int query_rank; // 0: the queries are projected directly
    int rotary_dim;
    bool sorts_pairs; // the rotary takes neighbours as its pairs, and leaves them in two halves
} lt_latent_form;

// The defaults, which are all zero, make Llama's block.
typedef struct {
    int vocab, hidden, intermediate, blocks, heads, kv_heads, head_dim, max_tokens;

    // Embeddings and the head
    bool scaled_embeddings; // by the square root of `hidden`
    double embedding_scale; // after the module's output; 0: none
    int position_offset;    // the row of the learned positions that a run starts at
    bool learned_positions; // in place of the rotary
    bool embedding_norm;    // of the embeddings, before the first block
    bool tied;
    bool head_bias;
    double logit_scale; // 0: none
    double logit_cap;   // 0: none

    // Each block adds a third term, gated by this many numbers that come from the token alone.
    int per_layer_width; // 0: none
    int per_layer_vocab;

    // The block
    lt_norm_kind norm;
    bool unbiased_norms; // a LayerNorm has a gain alone
    double epsilon;
    enum { LT_NORMS_BEFORE, LT_NORMS_AFTER, LT_NORMS_AROUND } norms; // each sublayer
    double sublayer_scale; // of each one's output; 0: none
    bool parallel;
    bool one_norm;      // in a parallel block, the MLP too reads the attention norm's output
    bool scaled_blocks; // each multiplies its output by a learned number
    lt_block_kind kinds[LT_MAX_BLOCKS];

    // Attention
    bool qkv_bias, o_bias;
    bool interleaved_qkv; // the checkpoint has each key head's queries, key and value side by side
    enum { LT_QK_UNNORMED, LT_QK_EACH_HEAD, LT_QK_ALL_HEADS } qk_norm;
    bool value_norm; // of each head, without a gain
    int borrowers;   // so many last blocks attend to the keys and values of the last other of their
                     // kind
    bool output_gate;   // q_proj gives each head a gate too, whose sigmoid scales the head's output
    double qkv_clip;    // 0: none
    double score_scale; // 0: one over the square root of `head_dim`
    bool scale_by_depth; // block i's scores are divided by i + 1 too
    // The queries at position p grow by 1 + this * log(1 + p / rope.original_tokens, rounded down).
    double query_growth;
    double score_cap; // 0: none
    int window;       // of the sliding blocks
    bool sinks;       // each head has a learned logit that joins its softmax
    lt_rope rope, sliding_rope;
    // ALiBi takes the rotary's place. The slopes fall from head to head, to 2 to the minus this.
    double alibi;      // 0: none
    bool coarse_alibi; // see lt_attention_form

    lt_latent_form latent;
    int value_dim; // 0: `head_dim`

    // The recurrent mixer: a gated delta net if it has the delta rule, and otherwise Mamba 2
    lt_recurrent_form recurrent;
    bool recurrent_bias; // of its projections
    bool convolution_bias;
    bool stored_by_key_head;      // the checkpoint has each key head's projections side by side
    double least_step, most_step; // of Mamba's; 0: no limit

    // The MLP
    bool ungated, mlp_bias;
    lt_function activation;

    // The mixture of experts, which takes the MLP's place in each block that is not `dense`
    int experts; // 0: none
    int top_k, expert_intermediate;
    bool renormalised;    // the chosen experts' weights add up to 1
    double routed_scale;  // and are then multiplied by this; 0: none
    bool sigmoid_routing; // in place of a softmax; a learned bias then sways the choice alone
    int expert_groups;    // 0: none. A token's experts come from the best `chosen_groups`.
    int chosen_groups;
    bool expert_bias;        // of the router and of each expert's projections
    bool clamped_experts;    // gpt-oss's gate, whose columns alternate with up's
    int shared_intermediate; // of the experts that every token takes, as one MLP; 0: none
    bool shared_gate;        // a sigmoid of the MLP's input scales their output
    // Gemma 4's mixture. The block keeps its dense MLP, each of the two has norms of its own, and
    // the router has a norm and learned scales.
    bool experts_beside_mlp;

    int32_t eos_tokens[LT_MAX_EOS_TOKENS];
    int eos_count;
} lt_architecture;

#endif
