#include "trace/compile/pairs.h"

#include "base/util.h"
#include "trace/compile/builder.h"

static bool are_adjacent(const lt_pairs *pairs) {
    return pairs->axes[pairs->count - 1] - pairs->axes[0] == pairs->count - 1;
}

// The shape that the indices broadcast to.
static lt_tensor joint_shape(lt_builder *c, const lt_pairs *pairs) {
    lt_term *joint = pairs->indices[0];
    for (int i = 1; i < pairs->count; i++)
        joint = lt_build_broadcast(c, joint, pairs->indices[i]); // Pruning will drop it.
    return joint->shape;
}

// It takes along the first paired axis, and then gathers along each of the others. One flat index
// would pass through float32, which is too short for it, and would hide an index that is out of
// range.
lt_code lt_pick_pairs(lt_binder *b, const lt_pairs *pairs, lt_term **term) {
    lt_builder builder = {b, pairs->at, "indexing"}, *c = &builder;
    const int rank = joint_shape(c, pairs).rank;
    lt_term *picked = *term;
    for (int i = 0; i < pairs->count; i++)
        picked = lt_build_move(c, picked, pairs->axes[i], 1, i);
    for (int i = 0; i < pairs->count && c->code == LT_OK; i++) {
        lt_term *indices = pairs->indices[i];
        indices = lt_build_unsqueeze(c, indices, 0, rank - indices->shape.rank);
        if (i == 0) {
            picked = lt_build(
                c, &(lt_term){LT_TERM_TAKE, .inputs = {picked, indices}, .can_fault = true});
            continue;
        }
        const int last = lt_last_axis(picked);
        picked = lt_build_move(c, picked, rank, 1, last);
        indices = lt_build_unsqueeze(c, indices, rank, last + 1 - rank);
        lt_term *is_negative = LT_WITH_NUMBER(c, LESS, indices, 0);
        indices =
            LT_APPLY(c, MULTIPLY_ADD, is_negative, lt_build_count(c, picked, 1U << last), indices);
        picked = lt_build_select(c, lt_build_gather(c, picked, indices), last, 0);
    }
    return lt_build_finish(
        c, lt_build_move(c, picked, 0, rank, are_adjacent(pairs) ? pairs->axes[0] : 0), term);
}

// For each place of the block's paired axes: the pair that names it, or -1.
static lt_term *find_writers(lt_builder *c, const lt_pairs *pairs, const lt_term *block) {
    lt_tensor shape = {.dtype = LT_I32, .rank = pairs->count};
    for (int i = 0; i < pairs->count; i++)
        shape.shape[i] = block->shape.shape[pairs->axes[i]];
    const int64_t count = joint_shape(c, pairs).shape[0], places = lt_elements(&shape);
    int32_t *writers = LT_NEW(&c->b->compiler->plan->arena, int32_t, places);
    if (!writers) {
        c->code = lt_fail_memory(c->b->err);
        return &c->placeholder;
    }
    memset(writers, -1, (size_t)places * sizeof *writers);
    for (int32_t pair = 0; pair < count; pair++) {
        int64_t place = 0;
        for (int i = 0; i < pairs->count; i++) {
            const lt_term *list = pairs->indices[i];
            place =
                place * shape.shape[i] + ((const int32_t *)list->data)[pair % list->shape.shape[0]];
        }
        if (writers[place] >= 0)
            return lt_build_refusal(c, c->at, "the index names one element twice");
        writers[place] = pair;
    }
    return lt_build(c, &(lt_term){LT_TERM_DATA,
                                  .shape = lt_view(NULL, LT_I32, shape.rank, shape.shape),
                                  .data = writers});
}

// An edit's axes are at most three, so paired ones that are not adjacent are the first and the
// last.
lt_code lt_write_pairs(lt_binder *b, const lt_pairs *pairs, lt_term *block, lt_term *picked,
                       lt_term **value) {
    lt_builder builder = {b, 0, "indexing"}, *c = &builder;
    if (lt_elements(&picked->shape) == 0)
        return lt_build_finish(c, block, value);
    const int axis = pairs->axes[0];
    lt_term *writers = find_writers(c, pairs, block),
            *values = lt_build_broadcast(c, *value, picked);
    lt_term *spread = lt_build(c, &(lt_term){LT_TERM_TAKE, .inputs = {values, writers},
                                             .along = {axis}, .can_fault = true});
    lt_term *is_written = LT_WITH_NUMBER(c, GREATER_EQUAL, writers, 0);
    is_written =
        lt_build_unsqueeze(c, is_written, pairs->count, block->shape.rank - axis - pairs->count);
    if (!are_adjacent(pairs)) {
        spread = lt_build_transpose(c, spread, 1, 2);
        is_written = lt_build_transpose(c, is_written, 1, 2);
    }
    return lt_build_finish(c, LT_APPLY(c, WHERE, is_written, spread, block), value);
}
