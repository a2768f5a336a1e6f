// Moves values between a batch's flat rows and the rows of its passes.
#ifndef LT_TRACE_GRADIENT_ROWS_H
#define LT_TRACE_GRADIENT_ROWS_H

#include "trace/gradient/batch_state.h"

// How many rows a pass has in a zone, and which of the flat rows a position is there.
int64_t lt_pass_rows(const lt_gradient_pass *pass, lt_zone zone);
int64_t lt_flat_row(const lt_gradient_pass *pass, lt_zone zone, int64_t position);
// The positions and the tokens of a zone's flat rows, as int32.
lt_tensor lt_batch_positions(const lt_gradient_batch *batch, lt_context *ctx, lt_zone zone);
lt_tensor lt_batch_tokens(const lt_gradient_batch *batch, lt_context *ctx, lt_zone zone);

// Some flat rows, rising.
typedef struct {
    int64_t first, count, step;
    lt_tensor indices; // counted from `first`; absent if the rows are evenly spaced
    int64_t span;      // from the first to the last
} lt_flat_rows;

// Finds the replayed rows among those that `pick_of(pass, index)` gives for each pass.
lt_flat_rows lt_find_flat_rows(lt_context *ctx, lt_gradient_pass *const *passes, int count,
                               lt_zone zone, lt_pick (*pick_of)(const lt_gradient_pass *, int),
                               int index);
// Copies those rows out of `flat`, or back into it.
lt_tensor lt_take_flat_rows(lt_context *ctx, lt_tensor flat, const lt_flat_rows *rows);
void lt_put_flat_rows(lt_context *ctx, lt_tensor flat, const lt_flat_rows *rows, lt_tensor values);

typedef struct {
    lt_recaller recaller;
    const lt_gradient_batch *batch;
    int site;
} lt_stored_site;

// What the steps have stored of a site for the replay itself, or NULL. It lasts as `room` does.
lt_recaller *lt_batch_stored(const lt_gradient_batch *batch, int site, lt_stored_site *room);
// Copies that into flat rows.
void lt_batch_load(const lt_gradient_batch *batch, lt_context *ctx, int site, lt_tensor flat);

// Marks the gradients that are asked for at a site, whose flat rows `value` has.
void lt_batch_watch(lt_gradient_batch *batch, lt_context *ctx, int site, lt_tensor value);
// Adds what the tape's marks have found to the totals of the scalar that it has gone back from.
void lt_batch_collect(lt_gradient_batch *batch, lt_context *ctx);

#endif
