#include "trace/gradient/pass.h"

#include "base/util.h"

#include <stdlib.h>

lt_gradient_pass *lt_gradient_pass_new(const lt_gradient_plan *plan) {
    const size_t tensors = 2 * (size_t)plan->inputs.count + (size_t)plan->gradients.count;
    lt_gradient_pass *pass = calloc(1, sizeof *pass + tensors * sizeof(lt_tensor));
    if (!pass)
        return NULL;
    pass->plan = plan;
    pass->stored = (lt_tensor *)(pass + 1);
    pass->shared_rows = pass->stored + plan->inputs.count;
    pass->totals = pass->shared_rows + plan->inputs.count;
    return pass;
}

void lt_gradient_pass_release(lt_gradient_pass *pass, int input) {
    lt_release(&pass->stored[input]);
    lt_release(&pass->shared_rows[input]);
}

void lt_gradient_pass_free(lt_gradient_pass *pass) {
    if (!pass)
        return;
    for (int i = 0; i < pass->plan->inputs.count; i++)
        lt_gradient_pass_release(pass, i);
    for (int i = 0; i < pass->plan->gradients.count; i++)
        lt_release(&pass->totals[i]);
    free(pass->failure);
    free(pass);
}

lt_rows_ready lt_gradient_ready(const lt_gradient_pass *pass, const lt_read *read, int64_t end) {
    int64_t rows = lt_pick_below(&read->rows, pass->rows);
    return (lt_rows_ready){lt_min(rows, end), rows < end};
}

lt_tensor lt_gradient_read(const lt_gradient_pass *pass, lt_context *ctx, const lt_read *read,
                           int64_t begin, int64_t end) {
    const lt_term *target = &read->gradient->target;
    const lt_tensor total = pass->totals[lt_find_gradient(pass->plan, read->gradient)];
    const int64_t seeds = read->gradient->scalar->seeds;
    if (seeds > 0 && lt_present(&total))
        return lt_transpose(lt_slice(total, 1, begin, end - begin, 1), 0, 1);
    if (seeds > 0)
        return lt_full(ctx, 0, LT_SHAPE(end - begin, seeds, lt_gradient_width(read->gradient)));
    if (target->kind != LT_TERM_READ)
        return lt_present(&total) ? total
                                  : lt_full(ctx, 0, target->shape.rank, target->shape.shape);
    return lt_present(&total) ? lt_slice(total, 0, begin, end - begin, 1)
                              : lt_full(ctx, 0, LT_SHAPE(end - begin, read->width));
}
