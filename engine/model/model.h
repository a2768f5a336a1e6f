// A checkpoint loaded onto a back end.
//
//     lt_model *model;
//     LT_TRY(lt_model_open(folder, &(lt_model_options){0}, backend, &model, err));
//
// An open model never changes, so any thread may read it. Open and close it on the thread that is
// using the back end, which must outlive it.
#ifndef LT_MODEL_MODEL_H
#define LT_MODEL_MODEL_H

#include "files/fingerprint.h"
#include "model/tree.h"
#include "ops/backend.h"

// What the rest of the engine needs to know of a model.
typedef struct {
    const char *family; // the checkpoint's model_type
    int blocks, hidden, heads, kv_heads, head_dim, vocab;
    int max_tokens;
    int experts, top_k;   // of a block that is a mixture; 0 without any
    bool parallel_blocks; // attention and the MLP both read the block's input
    const char *headless; // why nothing can have logits, as of a reward model; or NULL
    const int32_t *eos_tokens;
    int eos_count;
    lt_dtype dtype;   // of the packed matrices
    lt_format format; // the commonest of those that are scaled, if any are
    int64_t weight_bytes;
    lt_fingerprint weights; // of their values and types; see identity.h
} lt_model_facts;

typedef struct {
    lt_dtype dtype; // for the matrices; LT_NO_DTYPE keeps each as it is stored
    int threads;    // that read the files
    // MXFP8, MXFP4 or NVFP4, for every matrix but the routers and the position embeddings.
    lt_format quantise;
    bool dense_embeddings; // and but the token embeddings and the head
} lt_model_options;

typedef struct lt_model lt_model;

// The type that most of a checkpoint's matrices are stored in, without loading them.
lt_code lt_checkpoint_dtype(const char *folder, lt_dtype *dtype, lt_error *err);

// Of a checkpoint's configs, tokenizer and chat templates. A file that cannot be read counts as
// absent: if it is needed, its own reader says what is wrong.
lt_fingerprint lt_identify_small_files(const char *folder);

lt_code lt_model_open(const char *folder, const lt_model_options *options, lt_backend *backend,
                      lt_model **model, lt_error *err);
void lt_model_close(lt_model *model);

const lt_model_facts *lt_model_facts_of(const lt_model *model);
bool lt_model_has_experts(const lt_model *model, int block);
const lt_tree *lt_model_tree(const lt_model *model);

#endif
