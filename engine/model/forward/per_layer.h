// Gemma 4's per-layer embeddings: a third term of each block, gated by what the token alone says.
#ifndef LT_MODEL_FORWARD_PER_LAYER_H
#define LT_MODEL_FORWARD_PER_LAYER_H

#include "model/forward/cursor.h"

// [rows, hidden]: the tokens' embeddings, with their edits. Every block needs them, and a row may
// join at any block, so each row carries them beside its residual stream.
lt_tensor lt_carried_embeddings(const lt_cursor *at);

// stream += norm(projection(activation(gate(stream)) * per_layer_input))
void lt_add_per_layer_term(const lt_cursor *at);

#endif
