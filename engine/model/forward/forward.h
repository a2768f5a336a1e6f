// The forward pass over flat rows. It knows the mathematics; whoever runs it supplies the rows, the
// taps and the attention layers, through an lt_forward_hooks.
//
// Failures are left in the pass's context. The pass uploads and downloads nothing, and the ops that
// it runs depend only on the row counts and `tapped`, so that a graph can record it.
#ifndef LT_MODEL_FORWARD_FORWARD_H
#define LT_MODEL_FORWARD_FORWARD_H

#include "model/model.h"
#include "ops/functions.h"

enum { LT_TAP_READS = 1, LT_TAP_EDITS = 2 };

// What a block hands to its attention layer.
typedef struct {
    int block;
    lt_attention_form form;
    // If present, the queries and keys have yet to be rotated by these.
    lt_tensor frequencies;
    float rotary_scale;
    lt_tensor out; // If present, where `attend` puts its result.
} lt_attention_layer;

typedef struct lt_forward_hooks lt_forward_hooks;
struct lt_forward_hooks {
    lt_context *ctx;
    const uint8_t *tapped; // LT_TAP_ flags, by site; may change only in `enter`

    // Of the rows now in the pass; `enter` keeps them. Both are int32 [rows].
    lt_tensor tokens, positions;
    // [rows, hidden], contiguous. The pass updates it in place, and at LT_STAGE_FINAL_NORM turns it
    // into the head's input.
    lt_tensor stream;

    // Called before every stage, in order. It may drop rows and add others, and so replace `stream`
    // and `*beside`, and returns whether the stage has any rows. `beside` is NULL, or a second
    // [rows, n] tensor that crosses into the stage, and then no row joins: the queries or their
    // input into LT_STAGE_ATTEND, and a parallel block's attention output into LT_STAGE_MLP. It has
    // any row stride, and is LT_NO_TENSOR if the stage before had no rows.
    //
    // The pass opens scopes in `ctx`. A tensor that `enter` makes there lasts as long as `*beside`
    // must, but not as long as `stream`, `tokens` and `positions` must.
    bool (*enter)(lt_forward_hooks *hooks, int stage, lt_tensor *beside);

    // Called at each tapped site, except those of tokens, positions and the pattern, with the value
    // as float32 [rows, width] with any row stride. It edits in place.
    void (*tap)(lt_forward_hooks *hooks, int site, lt_tensor value);

    // The mounted attention layer. Tensors are [rows, heads or kv_heads, head_dim]. `store` rotates
    // the queries in place where asked to. `attend` serves the taps on scores and probabilities.
    void (*store)(lt_forward_hooks *hooks, const lt_attention_layer *layer, lt_tensor queries,
                  lt_tensor keys, lt_tensor values);
    lt_tensor (*attend)(lt_forward_hooks *hooks, const lt_attention_layer *layer,
                        lt_tensor queries);

    // Whether some rows will leave the block once their keys are stored. It may be NULL.
    bool (*has_lenders)(lt_forward_hooks *hooks, int block);
    // Optional. Called just before a product whose result, with its bias, is a tapped site's value.
    void (*foresee)(lt_forward_hooks *hooks, int site);

    // A 16-bit type that the back end multiplies in, or LT_NO_DTYPE. An untapped value that only a
    // projection reads is then written in it, which spares the product a pass to round it.
    lt_dtype narrow;
};

// The projections of a block that are one product each, in order. Returns their count.
enum { LT_BLOCK_PROJECTIONS = 4 };
typedef struct {
    lt_point output;
    int32_t width;
} lt_projection;
int lt_block_projections(const lt_model *model, int block,
                         lt_projection found[LT_BLOCK_PROJECTIONS]);

// Gives the logits [rows, vocab] of the rows that entered LT_STAGE_HEAD, if any did.
lt_tensor lt_forward(const lt_model *model, lt_forward_hooks *hooks);

// The same, one part at a time. Part b is block b, the first with the embeddings before it; the
// part after the last block is the final norm and the head, and alone gives logits.
lt_tensor lt_forward_part(const lt_model *model, lt_forward_hooks *hooks, int part);

// The most workspace that a pass needs for each row: in the blocks with any taps except on the
// heads' inputs and contributions, and so without the logits.
int64_t lt_forward_row_bytes(const lt_model *model);

// The parts of the head, for expressions, with the bits that the pass gives. They take
// [rows, hidden], and work in a context without a back end too.
lt_tensor lt_final_norm(lt_context *ctx, const lt_model *model, lt_tensor stream);
// Whether these use a weight that is in that buffer.
bool lt_head_uses(const lt_model *model, const lt_buffer *weights);
// The linear part of the final norm, with the scale that it gives to `frozen`'s rows.
lt_tensor lt_final_norm_frozen(lt_context *ctx, const lt_model *model, lt_tensor parts,
                               lt_tensor frozen);

typedef struct {
    // The logits to compute: those of the int32 `tokens` if present, or else `count` from `first`.
    lt_tensor tokens;
    int64_t first, count;
    bool linear; // leaves out any bias and soft cap
} lt_head_columns;

lt_tensor lt_head(lt_context *ctx, const lt_model *model, lt_tensor normed,
                  const lt_head_columns *columns);
// For [members, rows, hidden], where each member has its own int32 `tokens`, [members, count].
lt_tensor lt_head_of_each(lt_context *ctx, const lt_model *model, lt_tensor normed,
                          lt_tensor tokens, bool linear);

#endif
