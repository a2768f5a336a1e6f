// Which passes a run needs, which parts of the model each replays, and what it works from.
#include "trace/gradient_pass.h"

#include "base/map.h"
#include "base/util.h"
#include "trace/lanes.h"

#include <inttypes.h>

typedef struct {
    lt_plan *plan;
    const lt_model_facts *facts;
    lt_arena *scratch;
    lt_map measured; // the passes that are known to fit the limits
    int64_t ops;     // of those
    int64_t recalled_bytes;
    int added; // counts what has been asked of the passes, to tell when nothing more is
    lt_error *err;
    lt_reach_checker reach;

    int run, replayed; // that has the pass at hand, and that it replays
    lt_gradient_plan *pass;
} planner;

static const lt_read *read_of(const lt_formula *formula, int index) {
    const lt_term *term = formula->terms.items[index];
    return term->kind == LT_TERM_READ ? &term->read : NULL;
}

static lt_code check_size(const planner *p) {
    int64_t limit = p->plan->setting.limits->max_run_taps;
    if (p->pass->gradients.count + p->pass->inputs.count < limit)
        return LT_OK;
    return lt_fail(p->err, LT_RESOURCE_EXHAUSTED,
                   "one scalar has more gradients and reads than max_run_taps, which is %" PRId64,
                   limit);
}

static lt_code add_gradient(planner *p, const lt_gradient *gradient);

static lt_code add_scalar(planner *p, const lt_scalar *scalar) {
    for (int i = 0; i < p->pass->scalars.count; i++)
        if (p->pass->scalars.items[i] == scalar)
            return LT_OK;
    for (int i = 0; i < scalar->formula.terms.count; i++) {
        const lt_read *read = read_of(&scalar->formula, i);
        if (read && read->gradient && read->run == scalar->run)
            LT_TRY(add_gradient(p, read->gradient));
    }
    const lt_scalar **listed = LT_PUSH(&p->plan->arena, &p->pass->scalars);
    if (!listed)
        return lt_fail_memory(p->err);
    *listed = scalar;
    return LT_OK;
}

static lt_code add_gradient(planner *p, const lt_gradient *gradient) {
    for (int i = 0; i < p->pass->gradients.count; i++)
        if (p->pass->gradients.items[i] == gradient)
            return LT_OK;
    LT_TRY(check_size(p));
    const lt_gradient **listed = LT_PUSH(&p->plan->arena, &p->pass->gradients);
    if (!listed)
        return lt_fail_memory(p->err);
    *listed = gradient;
    p->added++;
    return add_scalar(p, gradient->scalar);
}

static lt_code add_to_its_pass(planner *p, const lt_gradient *gradient, bool before_rows) {
    lt_run_plan *run = &p->plan->runs[p->run];
    int64_t limit = p->plan->setting.limits->max_run_taps;
    int index = 0;
    while (index < run->passes.count &&
           lt_pass_scalar(&run->passes.items[index]) != gradient->scalar)
        index++;
    if (index >= limit)
        return lt_fail(p->err, LT_RESOURCE_EXHAUSTED,
                       "it differentiates more scalars than max_run_taps, which is %" PRId64,
                       limit);
    p->pass = index < run->passes.count ? &run->passes.items[index]
                                        : LT_PUSH(&p->plan->arena, &run->passes);
    if (!p->pass)
        return lt_fail_memory(p->err);
    p->added += before_rows && !p->pass->before_rows;
    p->pass->before_rows |= before_rows;
    return add_gradient(p, gradient);
}

// Those that a formula reads, but for those that nest in `scalar`, which may be NULL.
static lt_code add_gradients_of(planner *p, const lt_formula *formula, const lt_scalar *scalar,
                                bool before_rows) {
    for (int i = 0; i < formula->terms.count; i++) {
        const lt_read *read = read_of(formula, i);
        if (read && read->gradient && !(scalar && read->run == scalar->run))
            LT_TRY(add_to_its_pass(p, read->gradient, before_rows));
    }
    return LT_OK;
}

// The parts

static int part_of_edit(const lt_edit *edit) {
    const lt_node *node = edit->formula->target.node;
    return node->block + (node->point > LT_AT_LAYER_OUTPUT);
}

// Whether a term uses an operand or a weight itself, and not through its inputs.
static bool uses_leaf(const planner *p, const lt_term *term, const lt_term *leaf) {
    if (leaf->kind == LT_TERM_OPERAND)
        return term->kind == LT_TERM_OPERAND && term->operand == leaf->operand;
    if (term->kind == LT_TERM_HEAD || term->kind == LT_TERM_FINAL_NORM)
        return lt_head_uses(p->plan->setting.model, leaf->shape.buffer);
    return term->kind == LT_TERM_WEIGHT && term->shape.buffer == leaf->shape.buffer;
}

// The first that depends on a target, or one past them all.
static int first_part(const planner *p, const lt_term *target) {
    if (target->kind == LT_TERM_READ)
        return lt_part_of(&target->read);
    int first = p->facts->blocks + 1;
    const lt_tree *tree = lt_model_tree(p->plan->setting.model);
    for (int i = 0; target->kind == LT_TERM_WEIGHT && i < tree->count; i++)
        if (tree->nodes[i].weight && tree->nodes[i].tensor.buffer == target->shape.buffer)
            first = (int)lt_min(first, tree->nodes[i].block);
    const lt_run_plan *run = p->pass->replayed;
    for (int i = 0; i < run->edits.count && part_of_edit(&run->edits.items[i]) < first; i++) {
        const lt_term_list *terms = &run->edits.items[i].formula->terms;
        for (int j = 0; j < terms->count; j++)
            if (uses_leaf(p, terms->items[j], target))
                first = part_of_edit(&run->edits.items[i]);
    }
    return first;
}

static void reach(lt_gradient_plan *pass, const lt_read *read) {
    pass->end_part = (int)lt_max(pass->end_part, lt_part_of(read) + 1);
    pass->last_stage =
        (int)lt_max(pass->last_stage, lt_stage(read->block, lt_point_stage(read->point)));
}

static bool is_late(const lt_gradient_plan *pass, const lt_edit *edit, const lt_read *read) {
    return edit && read->run == LT_OWN_RUN && !lt_read_is_free(read) &&
           lt_site(read->block, read->point) >= edit->site && lt_part_of(read) >= pass->first_part;
}

// Takes in the edits that have late inputs, and those inputs. Returns whether that added anything.
static bool reach_late_inputs(lt_gradient_plan *pass) {
    const lt_gradient_plan before = *pass;
    const lt_run_plan *run = pass->replayed;
    for (int i = 0; i < run->edits.count && run->edits.items[i].stage <= pass->last_stage; i++) {
        const lt_edit *edit = &run->edits.items[i];
        for (int j = 0; j < edit->formula->terms.count; j++) {
            const lt_read *read = read_of(edit->formula, j);
            if (!read || !is_late(pass, edit, read))
                continue;
            pass->has_late = true;
            pass->first_part = (int)lt_min(pass->first_part, part_of_edit(edit));
            reach(pass, read);
        }
    }
    return pass->first_part < before.first_part || pass->last_stage > before.last_stage;
}

static void find_parts(const planner *p) {
    lt_gradient_plan *pass = p->pass;
    pass->first_part = p->facts->blocks + 1;
    for (int i = 0; i < pass->gradients.count; i++)
        pass->first_part =
            (int)lt_min(pass->first_part, first_part(p, &pass->gradients.items[i]->target));
    pass->end_part = pass->last_stage = 0;
    for (int i = 0; i < pass->scalars.count; i++) {
        const lt_scalar *scalar = pass->scalars.items[i];
        for (int j = 0; j < scalar->formula.terms.count; j++) {
            const lt_read *read = read_of(&scalar->formula, j);
            if (read && !read->gradient && read->run == scalar->run && !lt_read_is_free(read))
                reach(pass, read);
        }
    }
    while (reach_late_inputs(pass))
        continue;
    pass->end_part = (int)lt_max(pass->end_part, pass->first_part);
}

static bool replays(const lt_gradient_plan *pass, const lt_edit *edit) {
    return edit->stage <= pass->last_stage && part_of_edit(edit) >= pass->first_part;
}

// The inputs

// `input.read.run` is a run's number.
static lt_code add_input(planner *p, lt_pass_input input) {
    LT_TRY(check_size(p));
    lt_pass_input *listed = LT_PUSH(&p->plan->arena, &p->pass->inputs);
    if (!listed)
        return lt_fail_memory(p->err);
    if (input.read.run == p->run)
        input.read.run = LT_OWN_RUN;
    *listed = input;
    return LT_OK;
}

static lt_code add_streams(planner *p) {
    const lt_gradient_plan *pass = p->pass;
    lt_read read = {"input_ids", p->replayed, .point = LT_AT_INPUT_IDS,
                    .rows = {.step = 1, .count = pass->replayed->rows}, .width = 1};
    LT_TRY(add_input(p, (lt_pass_input){.read = read, .stored = true}));
    read.path = "layer_output";
    read.point = LT_AT_LAYER_OUTPUT;
    read.width = p->facts->hidden;
    for (int part = pass->first_part; part < pass->end_part; part++) {
        read.block = part - 1;
        if (part > 0 && (part == pass->first_part || !lt_pass_is_nested(pass)))
            LT_TRY(add_input(p, (lt_pass_input){.read = read, .part = part, .stored = true}));
    }
    return LT_OK;
}

// A replay rounds otherwise than a step, so at a near-tie it might choose other experts.
static lt_code add_expert_choices(planner *p) {
    const lt_gradient_plan *pass = p->pass;
    lt_read read = {"expert_indices", p->replayed, .point = LT_AT_EXPERT_INDICES,
                    .rows = {.step = 1, .count = pass->replayed->rows}, .width = p->facts->top_k};
    for (int block = pass->first_part; block < lt_min(pass->end_part, p->facts->blocks); block++) {
        read.block = block;
        if (lt_model_has_experts(p->plan->setting.model, block) &&
            lt_stage(block, LT_STAGE_MLP) <= pass->last_stage)
            LT_TRY(add_input(p, (lt_pass_input){.read = read, .part = block, .stored = true}));
    }
    return LT_OK;
}

// Of one of the pass's scalars, or else of an edit of the replayed run.
static lt_code add_reads(planner *p, const lt_scalar *scalar, const lt_edit *edit) {
    const lt_gradient_plan *pass = p->pass;
    const lt_formula *formula = edit ? edit->formula : &scalar->formula;
    const int own = edit ? p->replayed : p->run;
    const int tape_start = lt_pass_is_nested(pass) ? pass->first_part
                           : edit                  ? part_of_edit(edit)
                                                   : pass->end_part;
    for (int i = 0; i < formula->terms.count; i++) {
        const lt_read *read = read_of(formula, i);
        if (!read || (read->gradient && !edit && read->run == scalar->run) ||
            lt_find_pass_input(pass, read) >= 0)
            continue;
        lt_pass_input input = {read, *read, lt_part_of(read), .late = is_late(pass, edit, read)};
        input.read.run = read->run == LT_OWN_RUN ? own : read->run;
        input.varies = input.read.run == p->replayed && !read->gradient && !lt_read_is_free(read) &&
                       input.part >= pass->first_part;
        input.stored = !input.varies || input.late || input.part < tape_start;
        LT_TRY(add_input(p, input));
    }
    return LT_OK;
}

static lt_code add_inputs(planner *p) {
    const lt_gradient_plan *pass = p->pass;
    LT_TRY(add_streams(p));
    LT_TRY(add_expert_choices(p));
    for (int i = 0; i < pass->scalars.count; i++)
        LT_TRY(add_reads(p, pass->scalars.items[i], NULL));
    for (int i = 0; i < pass->replayed->edits.count; i++)
        if (replays(pass, &pass->replayed->edits.items[i]))
            LT_TRY(add_reads(p, NULL, &pass->replayed->edits.items[i]));
    for (int i = 0; pass->before_rows && i < pass->inputs.count; i++)
        if (pass->inputs.items[i].read.run == LT_OWN_RUN)
            return lt_fail(p->err, LT_INVALID_ARGUMENT,
                           "its edits read a gradient that depends on this very run, in a cycle");
    return LT_OK;
}

// Recalling

// Whether the replay of a block has the very bits of the steps, so that recalling changes none.
static bool replays_exactly(const lt_gradient_plan *pass, int block) {
    bool exact = !lt_pass_is_nested(pass);
    for (int i = 0; i < pass->replayed->edits.count; i++) {
        const lt_edit *edit = &pass->replayed->edits.items[i];
        exact &= part_of_edit(edit) != block || edit->formula->elementwise;
    }
    for (int i = 0; i < pass->gradients.count; i++) {
        const lt_term *target = &pass->gradients.items[i]->target;
        exact &= target->kind != LT_TERM_READ || target->read.block != block || !target->read.keys;
    }
    for (int i = 0; i < pass->inputs.count; i++)
        exact &= pass->inputs.items[i].part != block || !pass->inputs.items[i].read.keys;
    return exact;
}

// The steps keep a value as edited, which is then not the projection's output.
static lt_code recall_block(planner *p, int block, int64_t *bytes) {
    lt_gradient_plan *pass = p->pass;
    lt_projection projections[LT_BLOCK_PROJECTIONS];
    const int count = lt_block_projections(p->plan->setting.model, block, projections);
    for (const lt_projection *it = projections; it < projections + count; it++) {
        if (lt_stage(block, lt_point_stage(it->output)) > pass->last_stage ||
            lt_run_edits_site(pass->replayed, lt_site(block, it->output)))
            continue;
        lt_pass_input *listed = LT_PUSH(&p->plan->arena, &pass->inputs);
        if (!listed)
            return lt_fail_memory(p->err);
        *listed = (lt_pass_input){.read = pass->inputs.items[0].read, // as the tokens are read
                                  .part = block,
                                  .stored = true,
                                  .recalled = true};
        listed->read.path = "a projection's output";
        listed->read.block = block;
        listed->read.point = it->output;
        listed->read.width = it->width;
        *bytes += 4 * (int64_t)it->width * pass->replayed->rows;
    }
    return LT_OK;
}

// The last blocks first, for as long as the request's share of memory for this lasts.
static lt_code recall(planner *p, int64_t *bytes) {
    enum { SHARE_OF_HELD_MEMORY = 32 };
    lt_gradient_plan *pass = p->pass;
    const int64_t room =
        p->plan->setting.limits->max_held_memory / SHARE_OF_HELD_MEMORY - p->recalled_bytes;
    for (int block = (int)lt_min(pass->end_part, p->facts->blocks) - 1; block >= pass->first_part;
         block--) {
        const int before = pass->inputs.count;
        int64_t with_it = *bytes;
        if (replays_exactly(pass, block))
            LT_TRY(recall_block(p, block, &with_it));
        if (with_it > room) {
            pass->inputs.count = before;
            break;
        }
        *bytes = with_it;
    }
    return LT_OK;
}

// The cost

// Runs of one length mostly have the same formulas, and then the same cost.
static lt_code measure_once(planner *p) {
    lt_gradient_plan *pass = p->pass;
    uintptr_t *key =
        LT_NEW(p->scratch, uintptr_t, 2 + pass->gradients.count + pass->replayed->edits.count);
    size_t count = 0;
    if (!key)
        return lt_fail_memory(p->err);
    key[count++] = (uintptr_t)pass->replayed->rows;
    key[count++] = (uintptr_t)pass->inputs.count;
    for (int i = 0; i < pass->gradients.count; i++)
        key[count++] = (uintptr_t)pass->gradients.items[i];
    for (int i = 0; i < pass->replayed->edits.count; i++)
        key[count++] = (uintptr_t)pass->replayed->edits.items[i].formula;
    void **slot = lt_map_slot(&p->measured, p->scratch, key, count * sizeof *key);
    if (slot && !*slot) {
        LT_TRY(lt_gradient_pass_measure(p->plan, pass, &p->ops, p->err));
        *slot = lt_arena_copy(p->scratch, &pass->bytes, sizeof pass->bytes);
    }
    if (!slot || !*slot)
        return lt_fail_memory(p->err);
    pass->bytes = *(const int64_t *)*slot;
    return LT_OK;
}

// A pass recalls what it can, unless it fits the limits only without that.
static lt_code fit_limits(planner *p) {
    const int needed = p->pass->inputs.count;
    const int64_t ops = p->ops;
    int64_t bytes = 0;
    LT_TRY(recall(p, &bytes));
    if (bytes > 0 && measure_once(p) == LT_OK) {
        p->recalled_bytes += bytes;
        return LT_OK;
    }
    p->err->code = LT_OK;
    p->pass->inputs.count = needed;
    p->ops = ops;
    return measure_once(p);
}

// A run's passes

static void take_up(planner *p, int index) {
    p->pass = &p->plan->runs[p->run].passes.items[index];
    const int through = lt_pass_scalar(p->pass)->run;
    p->replayed = through == LT_OWN_RUN ? p->run : through;
    p->pass->replayed = &p->plan->runs[p->replayed];
    find_parts(p);
}

// Asks for the gradients that the pass at hand takes as constants. That may move the passes.
static lt_code add_constant_gradients(planner *p) {
    const lt_gradient_plan pass = *p->pass;
    for (int i = 0; i < pass.scalars.count; i++)
        LT_TRY(add_gradients_of(p, &pass.scalars.items[i]->formula, pass.scalars.items[i],
                                pass.before_rows));
    for (int i = 0; i < pass.replayed->edits.count; i++)
        if (replays(&pass, &pass.replayed->edits.items[i]))
            LT_TRY(
                add_gradients_of(p, pass.replayed->edits.items[i].formula, NULL, pass.before_rows));
    return LT_OK;
}

static lt_code plan_run(planner *p) {
    const lt_run_plan *run = &p->plan->runs[p->run];
    int followed = p->added;
    for (int i = 0; i < run->edits.count; i++)
        LT_TRY(add_gradients_of(p, run->edits.items[i].formula, NULL, true));
    for (int i = 0; i < run->captures.count; i++)
        LT_TRY(add_gradients_of(p, run->captures.items[i].formula, NULL, false));
    while (followed != p->added) {
        followed = p->added;
        for (int i = 0; i < run->passes.count; i++) {
            take_up(p, i);
            LT_TRY(add_constant_gradients(p));
        }
    }
    for (int i = 0; i < run->passes.count; i++) {
        take_up(p, i);
        for (int j = 0; j < p->pass->gradients.count; j++) {
            const lt_term *target = &p->pass->gradients.items[j]->target;
            if (target->kind == LT_TERM_READ)
                LT_TRY(lt_check_head_inputs(p->pass->replayed, target->read.block,
                                            target->read.point, p->err));
        }
        LT_TRY(lt_check_operands_reach(&p->reach, p->pass, p->run, p->err));
        LT_TRY(add_inputs(p));
        LT_TRY(fit_limits(p));
        LT_TRY(lt_plan_may_go_on(p->plan, p->err));
    }
    return LT_OK;
}

lt_code lt_plan_gradients(lt_plan *plan, lt_arena *scratch, lt_error *err) {
    planner p = {plan, lt_model_facts_of(plan->setting.model), scratch, .err = err,
                 .reach = {plan, scratch}};
    for (; p.run < plan->run_count; p.run++)
        if (lt_plan_may_go_on(plan, err) != LT_OK || plan_run(&p) != LT_OK)
            return lt_error_context(err, "%s: grad", lt_label_run(plan, p.run).text);
    return LT_OK;
}
