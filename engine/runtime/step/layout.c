// Turns a step's rows and taps into its table.
#include "runtime/step/step.h"

#include "base/util.h"

#include <stdlib.h>

typedef struct {
    lt_tap_turn turn;
    int number, row_index;
    lt_row_op op;
} pending_op;

// Room at the end of a list, whose offset is given in `at`. NULL if memory runs out.
static void *extend(lt_step *step, lt_bytes_list *list, int64_t bytes, int64_t *at) {
    int64_t start = lt_round_up(list->used, 8);
    if (start + bytes >= list->capacity) {
        int64_t capacity = 2 * (start + bytes) + 4096;
        char *moved = realloc(list->bytes, (size_t)capacity);
        step->out_of_memory |= !moved;
        if (!moved)
            return NULL;
        list->bytes = moved;
        list->capacity = capacity;
    }
    memset(list->bytes + list->used, 0, (size_t)(start + bytes - list->used));
    list->used = start + bytes;
    if (at)
        *at = start;
    return list->bytes + start;
}

#define ADD_FIXED(step, type, count, at) \
    ((type *)extend(step, &(step)->fixed, (int64_t)sizeof(type) * (count), at))

const void *lt_step_add_extra(lt_step *step, const void *data, size_t bytes) {
    int64_t at = 0;
    void *room = extend(step, &step->extras, (int64_t)bytes, &at);
    if (room && bytes)
        memcpy(room, data, bytes);
    return (const void *)(uintptr_t)at; // NOLINT(performance-no-int-to-ptr): see `relocate`.
}

void lt_step_add_op(lt_step *step, int row_index, lt_tap_turn turn, lt_row_op op) {
    int number = (int)(step->unsorted.used / (int64_t)sizeof(pending_op));
    pending_op *added = extend(step, &step->unsorted, sizeof *added, NULL);
    if (added)
        *added = (pending_op){turn, number, row_index, op};
}

static int compare_turns(const void *left, const void *right) {
    const pending_op *a = left, *b = right;
    return a->turn.round != b->turn.round   ? a->turn.round - b->turn.round
           : a->turn.order != b->turn.order ? a->turn.order - b->turn.order
                                            : a->number - b->number;
}

// Takes the ops that have been added, by their turns. They last until another is added.
static const pending_op *take_ops(lt_step *step, int *count) {
    pending_op *ops = (pending_op *)(void *)step->unsorted.bytes;
    *count = (int)(step->unsorted.used / (int64_t)sizeof *ops);
    step->unsorted.used = 0;
    for (int i = 1; i < *count; i++) {
        if (compare_turns(&ops[i - 1], &ops[i]) > 0) {
            qsort(ops, (size_t)*count, sizeof *ops, compare_turns);
            break;
        }
    }
    return ops;
}

// Files ops by row, keeping each row's in order. Gives their starts.
static int64_t file_ops(lt_step *step, const pending_op *unsorted, int count, int rows) {
    int64_t at = LT_NOWHERE, first = step->ops.used / (int64_t)sizeof(lt_row_op);
    if (count == 0 && !step->replayable)
        return LT_NOWHERE;
    int32_t *starts = ADD_FIXED(step, int32_t, rows + 1, &at);
    if (!starts || !extend(step, &step->ops, count * (int64_t)sizeof(lt_row_op), NULL))
        return LT_NOWHERE;
    for (int i = 0; i < count; i++)
        starts[unsorted[i].row_index]++;
    for (int row = 0; row <= rows; row++) // Each row's end, for now.
        starts[row] += row ? starts[row - 1] : (int32_t)first;
    lt_row_op *ops = (lt_row_op *)(void *)step->ops.bytes;
    for (int i = count - 1; i >= 0; i--)
        ops[--starts[unsorted[i].row_index]] = unsorted[i].op;
    return at;
}

static lt_row_op copy_op(lt_row_op_kind kind, int32_t first, int32_t width, float *memory) {
    return (lt_row_op){kind, first, {1, width}, {0, 1}, memory};
}

static lt_step_row *rows_of(const lt_step *step, const lt_segment *segment) {
    return step->rows.items + segment->first_row;
}

static const lt_run_plan *run_of(const lt_segment *segment) {
    return &segment->lane->job->plan.runs[segment->lane->plan->run];
}

static bool is_edited(const lt_segment *segment, const lt_edit *edit, const lt_step_row *row) {
    return lt_pick_has(&edit->formula->target.rows, row->position) &&
           lt_lane_applies(segment->lane->plan, edit, row->position);
}

static bool edits_any(const lt_step *step, const lt_segment *segment, const lt_edit *edit) {
    for (int i = 0; i < segment->row_count; i++)
        if (is_edited(segment, edit, &rows_of(step, segment)[i]))
            return true;
    return false;
}

static bool saves_any(const lt_step *step, const lt_segment *segment, const lt_store *store) {
    for (int i = 0; i < segment->row_count; i++)
        if (lt_store_wants(segment->lane->job, store, rows_of(step, segment)[i].position))
            return true;
    return false;
}

// The block that a site or a stage is counted from.
static int block_of(const lt_step *step, int number, int first_in_block, int per_block) {
    int block = number < first_in_block ? 0 : (number - first_in_block) / per_block;
    return (int)lt_min(block, step->engine->info.model->blocks - 1);
}

static lt_point point_of(const lt_step *step, int site) {
    return (lt_point)(site -
                      LT_BLOCK_POINTS * block_of(step, site, LT_AT_LAYER_INPUT, LT_BLOCK_POINTS));
}

static lt_stage_kind kind_of(const lt_step *step, int stage) {
    return (lt_stage_kind)(stage -
                           LT_BLOCK_STAGES * block_of(step, stage, LT_STAGE_KEYS, LT_BLOCK_STAGES));
}

static void survey_segment(lt_step *step, const lt_segment *segment) {
    const lt_store_list *stores = &segment->lane->plan->stores;
    const lt_run_plan *run = run_of(segment);
    const lt_step_row *row = rows_of(step, segment);
    step->replayable &= segment->row_count == 0 || (segment->row_count == 1 && row->join == 0 &&
                                                    row->leave == step->stage_count);
    for (int i = 0; i < stores->count; i++) {
        const lt_store_id *id = &stores->items[i]->id;
        if (!saves_any(step, segment, stores->items[i]))
            continue;
        if (id->site == LT_STAGE_ENTRY)
            step->entry_tapped[id->stage] = true;
        else
            step->tapped[id->site] |= LT_TAP_READS;
        step->replayable &= !id->keys;
    }
    for (int i = 0; i < run->edits.count; i++) {
        if (!edits_any(step, segment, &run->edits.items[i]))
            continue;
        step->tapped[run->edits.items[i].site] |= LT_TAP_EDITS;
        step->replayable &= run->edits.items[i].formula->recipe != NULL;
    }
}

void lt_step_survey(lt_step *step) {
    int rows = step->rows.count;
    step->replayable = step->engine->backend->graphs && rows <= LT_GRAPH_ROWS;
    for (int i = 0; i < step->segments.count; i++)
        survey_segment(step, &step->segments.items[i]);
    memset(&step->shape, 0, sizeof step->shape);
    step->shape.rows = rows;
    if (!step->replayable)
        return;
    // Few shapes mean few graphs: pad the rows, and tap in every block what is tapped in any.
    step->shape.rows = (int32_t)lt_round_up(rows, rows <= 2   ? 1
                                                  : rows <= 4 ? 4
                                                              : LT_GRAPH_ROW_MULTIPLE);
    for (int site = 0; site < step->site_count; site++)
        step->shape.points[point_of(step, site)] |= step->tapped[site];
    for (int site = 0; site < step->site_count; site++)
        step->tapped[site] = step->shape.points[point_of(step, site)];
    for (int stage = 0; stage < step->stage_count; stage++)
        step->shape.entries[kind_of(step, stage)] |= step->entry_tapped[stage];
    for (int stage = 0; stage < step->stage_count; stage++)
        step->entry_tapped[stage] = step->shape.entries[kind_of(step, stage)];
}

// One segment's taps at one site.
typedef struct {
    lt_step *step;
    lt_segment *segment;
    lt_tap_turn turn; // of its next
} tapping;

// A task for `count` of the segment's rows, given by their indices in `rows`, which it then owns.
static lt_task make_task(tapping *t, int32_t *rows, int count) {
    for (int i = 0; i < count; i++)
        rows[i] = rows_of(t->step, t->segment)[rows[i]].row_index;
    return (lt_task){(int)(t->segment - t->step->segments.items), t->turn, count, rows};
}

static void add_task(tapping *t, lt_task task) {
    lt_task *added = LT_PUSH(&t->step->arena, &t->step->tasks);
    t->step->out_of_memory |= !added;
    if (added)
        *added = task;
    t->turn.round++;
}

// All at once, so that what the edits work out beforehand is worked out together.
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
    const bool as_task = store->id.keys;
    const lt_step_row *rows = rows_of(t->step, t->segment) + first;
    lt_tensor chunk = lt_store_reserve(t->segment->lane->job, store, rows->position, count);
    if (!lt_present(&chunk))
        return;
    for (int i = 0; !as_task && i < count; i++)
        lt_step_add_op(t->step, rows[i].row_index, t->turn,
                       copy_op(LT_ROW_SAVE, store->id.first, store->id.width,
                               (float *)lt_data(&chunk) + (ptrdiff_t)i * store->id.width));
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
    const lt_step_row *rows = rows_of(t->step, t->segment);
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

// A task for each stretch of the edit's own rows that is here.
static void edit_rows(tapping *t, int index) {
    const lt_edit *edit = &run_of(t->segment)->edits.items[index];
    const lt_step_row *rows = rows_of(t->step, t->segment);
    const lt_pick *picked = &edit->formula->target.rows;
    if (!edits_any(t->step, t->segment, edit))
        return;
    struct lt_edit_state *state = lt_edit_state_of(t->segment->lane, index);
    int32_t *indices = new_indices(t->step, t->segment->row_count);
    int64_t begin = 0;
    for (int i = 0, count = 0; state && indices && i <= t->segment->row_count; i++) {
        bool past_the_end = i == t->segment->row_count;
        if (!past_the_end && !is_edited(t->segment, edit, &rows[i]))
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

static void tap_segment(lt_step *step, lt_segment *segment, int stage, int site) {
    const lt_store_list *stores = &segment->lane->plan->stores;
    const lt_run_plan *run = run_of(segment);
    const lt_store_id here = {stage, site}, beyond = {stage, site, INT32_MAX};
    if (segment->lane->job->failure.code != LT_OK)
        return;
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
    tapping t = {step, segment};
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
}

static int compare_rounds(const void *left, const void *right) {
    const lt_task *a = left, *b = right;
    return a->turn.round != b->turn.round ? a->turn.round - b->turn.round : a->segment - b->segment;
}

static lt_site_layout lay_out_site(lt_step *step, int stage, int site, int rows) {
    lt_site_layout layout = {.first_task = step->tasks.count};
    for (int i = 0; i < step->segments.count; i++)
        tap_segment(step, &step->segments.items[i], stage, site);
    follow_recipes(step);
    layout.task_count = step->tasks.count - layout.first_task;
    // Each run's pattern is a tensor of its own, so those tasks stay by segment.
    if (layout.task_count > 1 && !lt_point_is_pattern(point_of(step, site)))
        qsort(step->tasks.items + layout.first_task, (size_t)layout.task_count, sizeof(lt_task),
              compare_rounds);
    int left;
    const pending_op *ops = take_ops(step, &left);
    for (int i = layout.first_task; i < step->tasks.count; i++) {
        lt_task *task = &step->tasks.items[i];
        int count = 0;
        while (count < left && ops[count].turn.round <= task->turn.round)
            count++;
        task->ops = file_ops(step, ops, count, rows);
        ops = count > 0 ? ops + count : ops;
        left -= count;
    }
    layout.ops = file_ops(step, ops, left, rows);
    return layout;
}

static float *joining_row(const lt_lane_state *lane, const lt_step_row *row) {
    lt_store_id id = lt_entry_store_id(&lane->job->plan, row->join);
    const lt_lane *twin = lt_lane_owner(lane->plan, row->position, row->join - 1);
    return lane->job->failure.code == LT_OK
               ? lt_store_take_row(lane->job, lt_lane_store(twin, &id), row->position)
               : NULL;
}

// Moves the rows that stay into the other stream, between those that join.
static void regroup(lt_step *step, int stage, lt_stage_layout *layout) {
    int hidden = step->engine->info.model->hidden, count = 0;
    float *before = lt_data(&step->streams[layout->stream]);
    for (int i = 0; i < step->rows.count; i++)
        count += step->rows.items[i].join <= stage && stage < step->rows.items[i].leave;
    layout->rows = step->replayable ? step->shape.rows : count;
    layout->stream = !layout->stream;
    layout->overflows = LT_NOWHERE;
    if (step->engine->backend->cache_dtype == LT_F16)
        ADD_FIXED(step, int32_t, layout->rows, &layout->overflows);
    if (!ADD_FIXED(step, int32_t, layout->rows, &layout->tokens) ||
        !ADD_FIXED(step, int32_t, layout->rows, &layout->positions) ||
        !ADD_FIXED(step, int32_t, layout->rows, &layout->kept))
        return;
    int32_t *tokens = (int32_t *)(void *)(step->fixed.bytes + layout->tokens);
    int32_t *positions = (int32_t *)(void *)(step->fixed.bytes + layout->positions);
    int32_t *kept = (int32_t *)(void *)(step->fixed.bytes + layout->kept);
    for (int i = 0, row_index = 0; i < step->rows.count; i++) {
        lt_step_row *row = &step->rows.items[i];
        const lt_lane_state *lane = step->segments.items[row->segment].lane;
        int was = row->row_index;
        row->row_index = row->join <= stage && stage < row->leave ? row_index++ : -1;
        if (row->row_index < 0)
            continue;
        tokens[row->row_index] = lane->job->runs[lane->plan->run].tokens[row->position];
        positions[row->row_index] = row->position;
        kept[row->row_index] = was;
        float *from = stage == 0 ? NULL
                      : was >= 0 ? before + (ptrdiff_t)was * hidden
                                 : joining_row(lane, row);
        if (from)
            lt_step_add_op(step, row->row_index, (lt_tap_turn){0},
                           copy_op(LT_ROW_LOAD, 0, hidden, from));
    }
    const pending_op *loads = take_ops(step, &count);
    layout->loads = stage == 0 ? LT_NOWHERE : file_ops(step, loads, count, layout->rows);
}

static void list_key_rows(lt_step *step, int block, lt_stage_layout *layout) {
    lt_key_row *listed = ADD_FIXED(step, lt_key_row, layout->rows, &layout->key_rows);
    for (int row_index = 0; listed && row_index < layout->rows; row_index++)
        listed[row_index].position = -1;
    for (int i = 0; listed && i < step->rows.count; i++) {
        const lt_step_row *row = &step->rows.items[i];
        if (row->row_index >= 0)
            listed[row->row_index] = (lt_key_row){
                lt_lane_slots(step->segments.items[row->segment].lane, block), row->position};
    }
}

static void list_sampling(lt_step *step, int rows) {
    lt_sampling *listed = ADD_FIXED(step, lt_sampling, rows, &step->sampling);
    bool any = step->replayable;
    for (int row_index = 0; listed && row_index < rows; row_index++)
        listed[row_index].skip = 1;
    for (int i = 0; listed && i < step->rows.count; i++) {
        const lt_step_row *row = &step->rows.items[i];
        const lt_lane_state *lane = step->segments.items[row->segment].lane;
        if (row->row_index >= 0 && lane->plan->users == 1) {
            listed[row->row_index] =
                lt_run_sampling(&lane->job->runs[lane->plan->run], row->position);
            any |= !listed[row->row_index].skip;
        }
    }
    step->sampling = any ? step->sampling : LT_NOWHERE;
}

static void lay_out_stage(lt_step *step, int stage, bool rows_change, int *site) {
    lt_stage_layout *layout = &step->stages[stage];
    lt_stage_kind kind = kind_of(step, stage);
    *layout = stage ? layout[-1] : (lt_stage_layout){0};
    layout->saves = layout->loads = layout->kept = LT_NOWHERE;
    if (step->entry_tapped[stage])
        layout->saves = lay_out_site(step, stage, LT_STAGE_ENTRY, layout->rows).ops;
    if (rows_change)
        regroup(step, stage, layout);
    if (step->out_of_memory)
        return;
    int block = block_of(step, stage, LT_STAGE_KEYS, LT_BLOCK_STAGES);
    if (kind == LT_STAGE_KEYS || (kind == LT_STAGE_ATTEND && rows_change))
        list_key_rows(step, block, layout);
    for (; *site < step->site_count && lt_point_stage(point_of(step, *site)) == kind; ++*site)
        if (step->tapped[*site])
            step->sites[*site] = lay_out_site(step, stage, *site, layout->rows);
    if (kind == LT_STAGE_HEAD)
        list_sampling(step, layout->rows);
}

// Turns the offsets that edits' ops hold into the addresses that they have on the device.
static void relocate(lt_step *step, const char *extras) {
    lt_row_op *ops = (lt_row_op *)(void *)step->ops.bytes;
    for (int64_t i = 0; i < step->ops.used / (int64_t)sizeof *ops; i++) {
        if (ops[i].kind == LT_ROW_SAVE || ops[i].kind == LT_ROW_LOAD)
            continue;
        ops[i].program = (const lt_program *)(const void *)(extras + (uintptr_t)ops[i].program);
        ops[i].inputs = (const lt_row_input *)(const void *)(extras + (uintptr_t)ops[i].inputs);
    }
}

static void upload_table(lt_step *step) {
    lt_context *ctx = &step->engine->ctx;
    int64_t ops_bytes = step->ops.used, extras_at = 0;
    if (!extend(step, &step->fixed, ops_bytes, &step->ops_at) ||
        !extend(step, &step->fixed, step->extras.used, &extras_at))
        return;
    if (step->fixed.used + (int64_t)sizeof(lt_row_op) > step->table.shape[0]) {
        lt_step_drop_graphs(step); // They have its address.
        lt_release(&step->table);
        lt_scope scope = lt_scope_open(ctx);
        step->table = lt_retain(lt_empty(ctx, LT_BYTE, LT_SHAPE(2 * step->fixed.used + (1 << 20))));
        lt_scope_close(ctx, scope);
    }
    if (!lt_failed(ctx)) {
        relocate(step, (const char *)lt_data(&step->table) + extras_at);
        if (ops_bytes)
            memcpy(step->fixed.bytes + step->ops_at, step->ops.bytes, (size_t)ops_bytes);
        if (step->extras.used)
            memcpy(step->fixed.bytes + extras_at, step->extras.bytes, (size_t)step->extras.used);
        ctx->backend->upload(ctx->backend, lt_data(&step->table), step->fixed.bytes,
                             step->fixed.used, &ctx->error);
    }
    if (lt_failed(ctx))
        lt_context_fail(&step->ctx, ctx->error.code, "%s", ctx->error.message);
    ctx->error.code = LT_OK;
}

void lt_step_lay_out(lt_step *step) {
    bool *rows_change = LT_NEW(&step->arena, bool, step->stage_count + 1);
    step->out_of_memory |= !rows_change;
    for (int i = 0; rows_change && i < step->rows.count; i++)
        rows_change[step->rows.items[i].join] = rows_change[step->rows.items[i].leave] = true;
    step->fixed.used = step->ops.used = step->extras.used = step->unsorted.used = 0;
    for (int stage = 0, site = 0; rows_change && stage < step->stage_count && !step->out_of_memory;
         stage++)
        lay_out_stage(step, stage, stage == 0 || rows_change[stage], &site);
    if (!step->out_of_memory)
        upload_table(step);
}

lt_tensor lt_step_table(const lt_step *step, int64_t at, lt_dtype dtype, int64_t count) {
    lt_tensor view = lt_view(step->table.buffer, dtype, LT_SHAPE(count));
    view.offset = at / lt_dtype_bytes(dtype);
    return view;
}
