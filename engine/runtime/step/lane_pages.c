#include "runtime/step/lane_pages.h"

#include "base/util.h"
#include "runtime/core/callers.h"
#include "runtime/core/failure.h"
#include "runtime/core/reservations.h"

#include <limits.h>
#include <stdlib.h>

static int first_page(const lt_lane *lane) {
    return lane->first / LT_PAGE_SLOTS;
}

static int page_count(const lt_lane *lane) {
    return (int)lt_div_up(lane->end, LT_PAGE_SLOTS) - first_page(lane);
}

static lt_cached_page *page_of(const lt_lane_state *lane, int position) {
    return &lane->pages[position / LT_PAGE_SLOTS - first_page(lane->plan)];
}

// What the prefix cache needs to know of one page of a lane's positions.
typedef struct {
    bool plain; // the lane has every row of it, from the embedding on, and no edit reaches any
    bool read;
    int lowest_leave, highest_leave;
} page_summary;

static int first_edited_position(const lt_run_plan *run) {
    int64_t first = INT_MAX;
    for (int i = 0; i < run->edits.count; i++) {
        const lt_pick *rows = &run->edits.items[i].formula->target.rows;
        first = rows->count ? lt_min(first, lt_pick_at(rows, 0)) : first;
    }
    return (int)first;
}

static page_summary summarise(const lt_lane *lane, int page, int end, int first_edited) {
    int first = page * LT_PAGE_SLOTS;
    page_summary summary = {first >= lane->first && first + LT_PAGE_SLOTS <= end, false, INT_MAX};
    for (int p = first; summary.plain && p < first + LT_PAGE_SLOTS; p++) {
        const lt_row *row = lt_lane_row(lane, p);
        summary.plain = row->join == 0 && (row->edited == 0 || p < first_edited);
        summary.read |= row->read;
        summary.lowest_leave = (int)lt_min(summary.lowest_leave, row->leave);
        summary.highest_leave = (int)lt_max(summary.highest_leave, row->leave);
    }
    return summary;
}

static void take_cached_pages(lt_lane_state *lane) {
    lt_pages *pages = &lane->job->engine->cache.pages;
    const lt_run_state *run = &lane->job->runs[lane->plan->run];
    int end = (int)lt_min(lane->plan->end, run->known),
        first_edited = first_edited_position(run->plan);
    lt_prefix *prefix = lt_prefix_of_caller(pages, lane->job->caller->name);
    for (int page = 0; prefix && page < end / LT_PAGE_SLOTS; page++) {
        if (!(prefix =
                  lt_prefix_find(pages, prefix, run->tokens + (ptrdiff_t)page * LT_PAGE_SLOTS)))
            return;
        page_summary summary = summarise(lane->plan, page, end, first_edited);
        if (!summary.plain || summary.read || summary.highest_leave <= LT_STAGE_KEYS)
            continue;
        int32_t cached = lt_prefix_take(pages, prefix, summary.highest_leave);
        if (cached >= 0)
            *page_of(lane, page * LT_PAGE_SLOTS) = (lt_cached_page){cached, summary.highest_leave};
    }
}

static void offer_pages(lt_lane_state *lane) {
    const lt_run_state *run = &lane->job->runs[lane->plan->run];
    int first = first_page(lane->plan), first_edited = first_edited_position(run->plan), count = 0;
    for (int i = 0; i < page_count(lane->plan); i++) {
        page_summary summary = summarise(lane->plan, first + i, lane->next, first_edited);
        lane->pages[i].stage = summary.plain && lane->pages[i].page >= 0 ? summary.lowest_leave : 0;
        count = lane->pages[i].stage ? i + 1 : count;
    }
    if (count > 0)
        lt_prefix_keep(&lane->job->engine->cache.pages, lane->job->caller->name, run->tokens, first,
                       count, lane->pages);
}

bool lt_lane_skips(const lt_lane_state *lane, int position) {
    const lt_row *row = lt_lane_row(lane->plan, position);
    return row->leave <= row->join || (lane->pages && page_of(lane, position)->stage > 0);
}

static bool take_pages(lt_lane_state *lane) {
    const lt_lane *plan = lane->plan;
    lt_engine *engine = lane->job->engine;
    if (!(lane->pages = calloc((size_t)page_count(plan), sizeof *lane->pages)))
        return false;
    for (int i = 0; i < page_count(plan); i++)
        lane->pages[i].page = -1;
    lt_job_hold_pages(lane->job, plan->pages);
    if (engine->cache.pages.kept > 0)
        take_cached_pages(lane);
    for (int p = plan->first; p < plan->end; p++)
        if (page_of(lane, p)->page < 0 &&
            lt_row_writes_keys(lt_lane_row(plan, p), engine->info.model->blocks))
            page_of(lane, p)->page = lt_page_take(&engine->cache.pages);
    return true;
}

static void fill_table(const lt_lane_state *lane, int block, int32_t *slots) {
    for (int p = 0; p < lane->plan->end; p++) {
        const lt_lane_state *owner =
            lt_state_of(lane->job, lt_lane_owner(lane->plan, p, lt_stage(block, LT_STAGE_KEYS)));
        int32_t page = owner->pages ? page_of(owner, p)->page : -1; // none if no row sees it
        slots[p] = (int32_t)lt_max(page, 0) * LT_PAGE_SLOTS + p % LT_PAGE_SLOTS;
    }
}

static bool make_tables(lt_lane_state *lane) {
    lt_context *ctx = &lane->job->engine->ctx;
    int blocks = lane->job->engine->info.model->blocks, tables = 0, length = lane->plan->end;
    if (!(lane->table_of_block = malloc((size_t)blocks * sizeof *lane->table_of_block)))
        return false;
    for (int block = 0; block < blocks; block++) {
        tables += block == 0 || (lane->plan->new_table >> block % 64 & 1);
        lane->table_of_block[block] = tables - 1;
    }
    int32_t *slots = malloc((size_t)lt_max(1, lt_times(tables, length)) * sizeof *slots);
    if (!slots)
        return false;
    for (int block = 0; block < blocks; block++)
        if (block == 0 || lane->table_of_block[block] != lane->table_of_block[block - 1])
            fill_table(lane, block, slots + (ptrdiff_t)lane->table_of_block[block] * length);
    lt_scope scope = lt_scope_open(ctx);
    lane->tables = lt_retain(lt_upload(ctx, slots, LT_I32, LT_SHAPE(tables, length)));
    lt_scope_close(ctx, scope);
    free(slots);
    return lt_job_check(lane->job);
}

const int32_t *lt_lane_slots(const lt_lane_state *lane, int block) {
    return (const int32_t *)lt_data(&lane->tables) +
           (ptrdiff_t)lane->table_of_block[block] * lane->plan->end;
}

bool lt_lane_take_pages(lt_lane_state *lane) {
    return lane->plan->pages == 0 || (take_pages(lane) && make_tables(lane));
}

void lt_lane_free_tables(lt_lane_state *lane) {
    lt_release(&lane->tables);
    free(lane->table_of_block);
    lane->table_of_block = NULL;
}

void lt_lane_give_back_pages(lt_lane_state *lane, bool offer) {
    if (!lane->pages)
        return;
    if (offer && lane->job->engine->cache.pages.most_kept)
        offer_pages(lane);
    for (int i = 0; i < page_count(lane->plan); i++)
        if (lane->pages[i].page >= 0)
            lt_page_give_back(&lane->job->engine->cache.pages, lane->pages[i].page);
    lt_job_hold_pages(lane->job, -lane->plan->pages);
    free(lane->pages);
    lane->pages = NULL;
}
