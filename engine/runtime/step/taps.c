#include "runtime/step/taps.h"

#include "runtime/results/stores.h"
#include "runtime/step/edits.h"
#include "runtime/step/survey.h"

#include <stdlib.h>

// One segment's taps at one site.
typedef struct {
    lt_step *step;
    lt_segment *segment;
    lt_tap_turn turn; // of its next tap
} tapping;

// A task for `count` of the segment's rows, given by their indices in `rows`, which it then owns.
static lt_task make_task(tapping *t, int32_t *rows, int count) {
    for (int i = 0; i < count; i++)
        rows[i] = lt_segment_rows(t->step, t->segment)[rows[i]].row_index;
    return (lt_task){(int)(t->segment - t->step->segments.items), t->turn, count, rows};
}

static void add_task(tapping *t, lt_task task) {
    lt_task *added = LT_PUSH(&t->step->arena, &t->step->tasks);
    t->step->out_of_memory |= !added;
    if (added)
        *added = task;
    t->turn.round++;
}

// Turns the waiting recipes into row ops all at once, so that their equal terms run together.
static void follow_recipes(lt_step *step) {
    lt_edits_add_ops(step, step->recipes.items, step->recipes.count);
    step->recipes.count = 0;
}

static void add_recipe(tapping *t, lt_task task) {
    lt_step *step = t->step;
    if (step->recipes.count > 0 && step->recipes.items[step->recipes.count - 1].edit == task.edit)
        follow_recipes(step);
    lt_task *added = LT_PUSH(&step->arena, &step->recipes);
    step->out_of_memory |= !added;
    if (added)
        *added = task;
    t->turn.order++;
}

static int32_t *new_indices(lt_step *step, int count) {
    int32_t *indices = LT_NEW(&step->arena, int32_t, count);
    step->out_of_memory |= !indices;
    return indices;
}

static void save_stretch(tapping *t, const lt_store *store, int first, int count) {
    const bool as_task = lt_site_is_inside_mixer(t->step, store->id.site);
    const lt_step_row *rows = lt_segment_rows(t->step, t->segment) + first;
    lt_tensor chunk = lt_store_reserve(t->segment->lane->job, store, rows->position, count);
    if (!lt_present(&chunk))
        return;
    for (int i = 0; !as_task && i < count; i++)
        lt_table_add_copy(&t->step->table, rows[i].row_index, t->turn, LT_ROW_SAVE, store->id.first,
                          store->id.width,
                          (float *)lt_data(&chunk) + (ptrdiff_t)i * store->id.width);
    t->turn.order++;
    int32_t *indices = as_task ? new_indices(t->step, count) : NULL;
    if (!indices)
        return;
    for (int i = 0; i < count; i++)
        indices[i] = first + i;
    lt_task task = make_task(t, indices, count);
    task.store = store;
    task.chunk = chunk;
    add_task(t, task);
}

static void save_rows(tapping *t, const lt_store *store) {
    const lt_step_row *rows = lt_segment_rows(t->step, t->segment);
    const lt_job *job = t->segment->lane->job;
    for (int i = 0, count; i < t->segment->row_count; i += count ? count : 1) {
        for (count = 0; i + count < t->segment->row_count &&
                        rows[i + count].position == rows[i].position + count &&
                        lt_store_wants(job, store, rows[i + count].position);)
            count++;
        if (count > 0)
            save_stretch(t, store, i, count);
    }
}

// Adds a task for each stretch of the edit's rows that is in the segment.
static void edit_rows(tapping *t, int index) {
    const lt_edit *edit = &lt_segment_run(t->segment)->edits.items[index];
    const lt_step_row *rows = lt_segment_rows(t->step, t->segment);
    const lt_pick *picked = &edit->formula->target.rows;
    if (!lt_segment_edits_any(t->step, t->segment, edit))
        return;
    struct lt_edit_state *state = lt_edit_state_of(t->segment->lane, index);
    int32_t *indices = new_indices(t->step, t->segment->row_count);
    int64_t begin = 0;
    for (int i = 0, count = 0; state && indices && i <= t->segment->row_count; i++) {
        bool past_the_end = i == t->segment->row_count;
        if (!past_the_end && !lt_segment_edits_row(t->segment, edit, &rows[i]))
            continue;
        int64_t number = past_the_end ? -1 : lt_pick_below(picked, rows[i].position);
        if (count > 0 && number != begin + count) {
            lt_task task = make_task(t, indices, count);
            task.edit = state;
            task.begin = begin;
            (edit->formula->recipe ? add_recipe : add_task)(t, task);
            indices += count;
            count = 0;
        }
        begin = count ? begin : number;
        if (!past_the_end)
            indices[count++] = i;
    }
}

// Gives the last round that the segment's taps are in.
static int tap_segment(lt_step *step, lt_segment *segment, int stage, int site, int first_round) {
    const lt_store_list *stores = &segment->lane->plan->stores;
    const lt_run_plan *run = lt_segment_run(segment);
    const lt_store_id here = {stage, site}, beyond = {stage, site, INT32_MAX};
    if (segment->lane->job->failure.code != LT_OK)
        return 0;
    while (segment->next_store < stores->count &&
           lt_compare_store_ids(&stores->items[segment->next_store]->id, &here) < 0)
        segment->next_store++;
    int stores_end = segment->next_store;
    while (stores_end < stores->count &&
           lt_compare_store_ids(&stores->items[stores_end]->id, &beyond) < 0)
        stores_end++;
    while (segment->next_edit < run->edits.count &&
           run->edits.items[segment->next_edit].site < site)
        segment->next_edit++;
    tapping t = {step, segment, {first_round}};
    for (int edit = segment->next_edit;
         edit < run->edits.count && run->edits.items[edit].site == site; edit++) {
        for (int i = segment->next_store; i < stores_end; i++)
            if (stores->items[i]->id.before == 1 + edit)
                save_rows(&t, stores->items[i]);
        edit_rows(&t, edit);
    }
    for (int i = segment->next_store; i < stores_end; i++)
        if (stores->items[i]->id.before == 0)
            save_rows(&t, stores->items[i]);
    return t.turn.round;
}

// A leader's edit may read what its followers save at this very site, so it waits for their rounds.
static void tap_segments(lt_step *step, int stage, int site) {
    int followers_round = 0;
    for (int i = 0; i < step->segments.count; i++) {
        lt_segment *segment = &step->segments.items[i];
        const bool leads = segment->lane->plan->followers.count > 0;
        const int round = tap_segment(step, segment, stage, site, leads ? followers_round : 0);
        if (lt_segment_run(segment)->leader && round > followers_round &&
            !lt_site_is_inside_mixer(step, site))
            followers_round = round;
    }
}

static int compare_rounds(const void *left, const void *right) {
    const lt_task *a = left, *b = right;
    return a->turn.round != b->turn.round ? a->turn.round - b->turn.round : a->segment - b->segment;
}

lt_site_layout lt_taps_lay_out(lt_step *step, int stage, int site, int rows) {
    lt_site_layout layout = {.first_task = step->tasks.count};
    tap_segments(step, stage, site);
    follow_recipes(step);
    layout.task_count = step->tasks.count - layout.first_task;
    // Inside a mixer each segment has a tensor of its own, so there the tasks stay by segment.
    if (layout.task_count > 1 && !lt_site_is_inside_mixer(step, site))
        qsort(step->tasks.items + layout.first_task, (size_t)layout.task_count, sizeof(lt_task),
              compare_rounds);
    int left;
    const lt_pending_op *ops = lt_table_take_ops(&step->table, &left);
    for (int i = layout.first_task; i < step->tasks.count; i++) {
        lt_task *task = &step->tasks.items[i];
        int count = 0;
        while (count < left && ops[count].turn.round <= task->turn.round)
            count++;
        task->ops = lt_table_file_ops(&step->table, ops, count, rows, step->replayable);
        ops = count > 0 ? ops + count : ops;
        left -= count;
    }
    layout.ops = lt_table_file_ops(&step->table, ops, left, rows, step->replayable);
    return layout;
}
