// A harvest's folder. Its shards are its only state: each appears whole or not at all, ends with a
// whole prompt, and says which prompts it holds. Where a shard ends depends on the rows alone, so
// neither batching, replicas nor interruptions change a byte.
#ifndef LT_CLI_HARVEST_STORE_H
#define LT_CLI_HARVEST_STORE_H

#include "cli/formats/array.h"
#include "cli/harvest/digest.h"

typedef struct {
    const char *name;
    layertap_dtype dtype;
    size_t rank;
    int64_t shape[LT_ARRAY_RANK]; // of one row
    lt_buffer rows;               // of the shard being filled
} lt_column;

typedef struct {
    int64_t shards, prompts, rows, bytes;
} lt_tally;

// A shard that was in the folder already.
typedef struct {
    const char *path;
    int64_t end;      // the number of the prompt after its last
    lt_digest digest; // of the prompts before that one
    // Where the shard has no fingerprint, a prompt whose rows can show that the model is the same.
    // Otherwise -1.
    int64_t witness;
} lt_found_shard;

enum {
    LT_INDEX_PROMPT,
    LT_INDEX_POSITION,
    LT_INDEX_TOKEN,
    LT_PROMPT_IDS,
    LT_PROMPT_LENGTHS,
    LT_INDICES
};

typedef struct {
    // Set by the caller:
    const char *folder; // NULL to count without writing
    const char *model, *revision, *fingerprint, *request;
    const char *quantisation; // of the weights; empty if there is none
    int64_t shard_bytes;

    LT_LIST(lt_column) columns; // those of the first prompt, which all must match
    LT_LIST(lt_found_shard) found;
    lt_tally written, pending;
    lt_digest digest;   // of every prompt added
    const char *layout; // of the shards that were there already, or NULL
    lt_buffer indices[LT_INDICES];
    bool writing;
    int lock; // the folder, open
} lt_store;

// Makes and locks the folder, and takes up the shards in it if they are of the same model and
// request. Their prompts are for the caller to check. The store is closed when the command ends.
lt_code lt_store_open(lt_store *store, lt_error *err);
// Frees the rows early. Closing twice does no harm.
void lt_store_close(lt_store *store);

// One prompt's rows. The caller has put each column's rows in its buffer, unless only counting.
typedef struct {
    const layertap_tokens *tokens;
    int64_t rows;
    const int32_t *positions; // of each row; -1 for a row that stands for the whole prompt
    lt_digest digest;         // of the prompts up to this one
} lt_harvested;

lt_code lt_store_add(lt_store *store, const lt_harvested *prompt, lt_error *err);

// Writes the last shard, and then the manifest that marks the harvest as complete.
lt_code lt_store_finish(lt_store *store, lt_error *err);

extern const char *const lt_index_names[LT_INDICES];

// The names, types and shapes of the columns.
const char *lt_store_layout(const lt_store *store);

int64_t lt_column_row_bytes(const lt_column *column);

#endif
