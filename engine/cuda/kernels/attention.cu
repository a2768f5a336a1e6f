// The attention op: cuts its rows into tiles, and plans at most two launches of the fused kernel,
// one for the prompts' rows and one for the rows that have their keys to themselves.
#include "cuda/kernels/attention_fused.cuh"
#include "cuda/kernels/warp_products.cuh"

#include <stdlib.h>

namespace {

// One launch's tiles, as the host knows them.
struct tile_list {
    const lt_key_row *rows; // NULL if the launch may not depend on them
    const row_tile *tiles;  // NULL if each row is a tile
    int count;
};

head_bundles bundle_heads(const attention_task &task) {
    const int first = task.first_head / task.group;
    const int last = (task.first_head + task.heads - 1) / task.group;
    const int each = (int)lt_div_up(task.group, WARP_ROWS);
    return {(int)lt_div_up(task.group, each), each, (last - first + 1) * each, first};
}

int tile_rows_for(const attention_task &task, int warps) {
    return warps * WARP_ROWS / bundle_heads(task).heads;
}

int64_t count_chunks(const tile_list &list, int window, int chunk_keys) {
    int64_t chunks = 0;
    for (int i = 0; i < list.count; i++)
        chunks += chunks_among(
            seen_by_any(list.rows, list.tiles ? list.tiles[i] : row_tile{i, 1}, window),
            chunk_keys);
    return chunks;
}

// `warps` is 0 for single rows. Gives the bytes of `partials`, and leaves the pointers unset.
int64_t plan_launch(const lt_cuda_device *device, const attention_task &task, const tile_list &list,
                    int warps, fused_plan *plan) {
    const lt_cuda_tuning &tuning = device->tuning;
    *plan = {};
    plan->tile_count = list.count;
    plan->tile_rows = warps ? tile_rows_for(task, warps) : 1;
    plan->warps = warps ? warps : 1;
    plan->bundles = bundle_heads(task);
    plan->chunk_keys = (int)lt_round_up(tuning.attention_chunk_keys, LONGEST_STEP);
    const int64_t bundles = plan->bundles.count;
    const int64_t wanted = lt_div_up(device->multiprocessors * tuning.attention_blocks, bundles);
    int64_t chunks = list.rows ? count_chunks(list, task.form.window, plan->chunk_keys) : INT32_MAX;
    plan->blocks = list.count * bundles;
    if (chunks == list.count)
        return 0;

    const int64_t chunk_bytes = bundles * plan->tile_rows * plan->bundles.heads *
                                partial_floats(smaller(task.cache.value_dim, MOST_COLUMNS)) *
                                (int64_t)sizeof(float);
    const int64_t whole_tiles = device->backend.invariant ? list.count : 0;
    const int64_t room =
        lt_min(((int64_t)tuning.attention_partial_mib << 20) / chunk_bytes - whole_tiles,
               LT_CUDA_ARRIVALS / bundles);
    plan->always_by_chunks = device->backend.invariant;
    // A prompt's partial results are large, so its tiles are split only if they cannot fill the
    // card.
    if (room <= 1 || (warps && plan->blocks >= device->multiprocessors))
        return whole_tiles * chunk_bytes;
    while (warps && !device->backend.invariant &&
           chunks > lt_max(lt_min(room, wanted), 2 * list.count)) {
        plan->chunk_keys *= 2;
        chunks = count_chunks(list, task.form.window, plan->chunk_keys);
    }
    plan->split_chunks = (int)lt_min(chunks, room);
    plan->blocks = (list.rows ? chunks : wanted) * bundles;
    return (plan->split_chunks + whole_tiles) * chunk_bytes;
}

lt_code attend_singly(lt_cuda_device *device, const lt_call *call, const lt_key_row *rows,
                      lt_error *err) {
    fused_plan plan;
    const tile_list list = {rows, NULL, (int)call->outputs[0].shape[0]};
    const int64_t bytes = plan_launch(device, as_attention(call), list, 0, &plan);
    LT_TRY(lt_cuda_scratch(device, bytes, (void **)&plan.partials, err));
    return lt_cuda_attend(device, call, plan, err);
}

// How many of these rows, from the first on, could share a tile.
int run_length(const lt_key_row *rows, int left, int window) {
    int count = 1;
    while (count < left && rows[0].position >= 0 && rows[count].slots == rows[0].slots &&
           rows[count].position > rows[count - 1].position &&
           first_seen(rows[count].position, window) <= rows[count - 1].position + 1)
        count++;
    return count;
}

// `tiles` has room for one for each row. Single rows fill it from the start, and prompts from the
// end, so that their later tiles, which have more keys, start first.
lt_code attend_listed(lt_cuda_device *device, const lt_call *call, const lt_key_row *rows,
                      row_tile *tiles, lt_error *err) {
    const attention_task task = as_attention(call);
    const int count = (int)call->outputs[0].shape[0];
    int warps, singles = 0, first_tile = count;
    LT_TRY(lt_cuda_attention_warps(task.cache, &warps, err));
    const int tile_rows = tile_rows_for(task, warps);
    for (int row = 0, end; row < count; row = end) {
        end = row + run_length(rows + row, count - row, task.form.window);
        if (end == row + 1)
            tiles[singles++] = {row, 1};
        for (int first = row; end > row + 1 && first < end; first += tile_rows)
            tiles[--first_tile] = {first, smaller(tile_rows, end - first)};
    }
    if (first_tile == count)
        return attend_singly(device, call, rows, err);

    fused_plan plans[2];
    const int64_t partial_bytes = lt_max(
        plan_launch(device, task, {rows, tiles + first_tile, count - first_tile}, warps, &plans[0]),
        plan_launch(device, task, {rows, tiles, singles}, 0, &plans[1]));
    const int64_t list_bytes = count * (int64_t)sizeof *tiles;
    const int64_t partials_at = lt_round_up(list_bytes, LT_CUDA_ALIGNMENT);
    char *scratch;
    LT_TRY(lt_cuda_scratch(device, partials_at + partial_bytes, (void **)&scratch, err));
    LT_TRY(device->backend.upload(&device->backend, scratch, tiles, list_bytes, err));
    plans[0].tiles = (const row_tile *)scratch + first_tile;
    plans[1].tiles = (const row_tile *)scratch;
    for (fused_plan &plan : plans) {
        plan.partials = (float *)(scratch + partials_at);
        LT_TRY(lt_cuda_attend(device, call, plan, err));
    }
    return LT_OK;
}

} // namespace

lt_code lt_cuda_run_ATTENTION(lt_cuda_device *device, const lt_call *call, lt_error *err) {
    const lt_key_row *rows = ((const lt_attention_attributes *)call->attributes)->host_rows;
    if (!rows || device->recording)
        return attend_singly(device, call, NULL, err);
    row_tile *tiles = (row_tile *)calloc((size_t)call->outputs[0].shape[0], sizeof *tiles);
    if (!tiles)
        return lt_fail_memory(err);
    const lt_code code = attend_listed(device, call, rows, tiles, err);
    free(tiles);
    return code;
}
