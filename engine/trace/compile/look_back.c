#include "trace/compile/look_back.h"

#include "base/util.h"

lt_look_back lt_plan_look_back(const lt_binder *b, int run, const lt_pick *positions,
                               lt_read *read) {
    const lt_run_plan *source = &b->compiler->plan->runs[run];
    const lt_node *edited = b->role == LT_AS_EDIT && run == b->run ? b->formula->target.node : NULL;
    const lt_look_back how = {
        *positions,
        // The tap's positions say nothing of how far another run has come.
        .always = run == b->frame->run ? source->prompt : source->rows,
        .strictly = edited && !lt_read_is_free(read) &&
                    lt_site(read->block, read->point) >= lt_site(edited->block, edited->point),
    };
    read->rows = (lt_pick){.step = 1, .count = how.always};
    for (int64_t i = 0; run == b->frame->run && i < positions->count; i++)
        read->rows.count = lt_max(read->rows.count, lt_pick_at(positions, i) + !how.strictly);
    return how;
}

lt_term *lt_build_look_back(lt_builder *c, const lt_look_back *how, int run, lt_term *source,
                            lt_term *positions, lt_term *indices) {
    lt_plan *plan = c->b->compiler->plan;
    const lt_pick *rows = &how->positions;
    if (!rows->dropped && (indices->shape.rank == 0 || indices->shape.shape[0] != rows->count))
        return lt_build_refusal(c, c->at,
                                "an index on a path's tokens axis must be known before the run, or "
                                "have a row for each selected position, as positions - 1 has");
    if (!rows->dropped)
        positions = lt_build_unsqueeze(c, positions, 1, indices->shape.rank - 1);
    indices = LT_APPLY(c, MULTIPLY_ADD, LT_WITH_NUMBER(c, LESS, indices, 0),
                       lt_build_number(c, plan->runs[run].prompt), indices);
    lt_term *end = LT_WITH_NUMBER(c, MAXIMUM, LT_WITH_NUMBER(c, ADD, positions, !how->strictly),
                                  (double)how->always);
    if (run != c->b->frame->run)
        end = lt_build_broadcast(c, lt_build_number(c, (double)how->always), positions);
    lt_term *allowed = LT_APPLY(c, MULTIPLY, LT_WITH_NUMBER(c, GREATER_EQUAL, indices, 0),
                                LT_APPLY(c, LESS, indices, end));
    // Whether a later row is there yet depends on the steps, and a fault must not.
    indices = lt_build_masked(c, allowed, indices, (double)source->shape.shape[0]);
    lt_term take = {LT_TERM_TAKE, .inputs = {source, lt_build_integers(c, indices)},
                    .can_fault = true};
    if (!rows->dropped && lt_pick_rises(rows) &&
        !(take.look_back = lt_arena_copy(&plan->arena, how, sizeof *how)) && c->code == LT_OK)
        c->code = lt_fail_memory(c->b->err);
    return lt_build(c, &take);
}
