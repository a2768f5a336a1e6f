// Fused attention, in the manner of FlashAttention-2. Prompts and decoding run this one kernel,
// with blocks of several warps or of one, so a row meets the same arithmetic in both. With a 16-bit
// cache, queries and weights are rounded to its type, and sums are float32.
//
// The blocks work out their own list of work from the rows, so a graph can replay the launch. When
// a tile's chunks go to different blocks, the last to finish merges them, in the order of the keys.
#include "cuda/kernels/attention_fused.cuh"
#include "cuda/kernels/key_stream.cuh"
#include "cuda/kernels/online_softmax.cuh"

namespace {

struct fused_task {
    attention_task of;
    fused_plan plan;
    bool narrow_out, paired_out; // It has the cache's type; two columns can be stored at once.
    unsigned *arrivals;
    overflow_report overflows;
    int first_column, columns; // of the result, that this launch works out
};

template <typename F> struct __align__(16) warp_memory {
    typename F::vector queries[WARP_ROWS];
    weight_exchange<F> exchange;
    float slopes[WARP_ROWS]; // with ALiBi
};

template <typename F> using fused_memory = block_memory<key_stages<F>, warp_memory<F>>;

// What a block works on at one time.
struct assignment {
    row_tile tile;
    int bundle;
    int chunk, chunks; // of the tile; 0 and 1 unless it is split
    int first_partial;
};

// The queries

struct query_place {
    int row, head; // The row is -1 if there is no such query.
};

DEVICE int query_index(int warp_row) {
    return (int)(threadIdx.x / WARP) * WARP_ROWS + warp_row;
}

DEVICE int kv_head_of(const head_bundles &bundles, int bundle) {
    return bundles.first_kv_head + bundle / bundles.per_kv_head;
}

DEVICE query_place place_of(const fused_task &task, const assignment &own, int query) {
    const head_bundles &bundles = task.plan.bundles;
    const int row = query / bundles.heads;
    const int in_group = own.bundle % bundles.per_kv_head * bundles.heads + query % bundles.heads;
    const int head =
        kv_head_of(bundles, own.bundle) * task.of.group + in_group - task.of.first_head;
    const bool real =
        row < own.tile.count && in_group < task.of.group && head >= 0 && head < task.of.heads;
    return {real ? own.tile.first + row : -1, head};
}

// Puts the lane's columns of one of its rows in shared memory, and gives the keys that it sees.
template <typename F>
DEVICE seen_range stage_query(const fused_task &task, const assignment &own, int half,
                              warp_memory<F> &mine) {
    const query_place place = place_of(task, own, query_index(lane_row(half)));
    const int position = place.row < 0 ? -1 : task.of.rows[place.row].position;
    const int columns = position < 0 ? 0 : task.of.cache.key_dim;
    const float *from = row_at(task.of.in, larger(place.row, 0), larger(place.head, 0));
    bool overflowed = false;
#pragma unroll 16
    for (int i = lane_index() % 4; i < F::WIDTH; i += 4) {
        const float value = i < columns ? from[i] : 0.0F;
        put(&mine.queries[lane_row(half)][i], value);
        overflowed |= overflows<typename F::element>(value);
    }
    if (overflowed)
        raise_overflow(task.overflows, place.row);
    if (task.of.terms.slopes && lane_index() % 4 == 0)
        mine.slopes[lane_row(half)] =
            place.row < 0 ? 0.0F : task.of.terms.slopes[task.of.first_head + place.head];
    return {first_seen(position, task.of.form.window), position};
}

// The results

template <typename T> struct __align__(2 * sizeof(T)) pair_of {
    T first, second;
};

template <typename T>
DEVICE void write_pair(const fused_task &task, T *to, int column, float first, float second) {
    pair_of<T> pair;
    put(&pair.first, first);
    put(&pair.second, second);
    const int left = task.columns - column;
    if (left > 0 && task.paired_out)
        *(pair_of<T> *)(to + column) = pair;
    if (left > 0 && !task.paired_out)
        to[column] = pair.first;
    if (left > 1 && !task.paired_out)
        to[column + 1] = pair.second;
}

// Normalises and writes some of a query's columns. `pair_at(i, &column)` gives two sums.
template <typename T, int PAIRS, typename PairAt>
DEVICE void write_as(const fused_task &task, query_place place, softmax_state state,
                     PairAt pair_at) {
    const rows_of<float> &out = task.of.out;
    T *to = (T *)out.data + place.row * out.row_stride + place.head * out.head_stride +
            task.first_column;
    float inverse = inverse_total(state);
    if (task.of.terms.sinks) {
        const softmax_merge merge =
            merge_sink(state, task.of.terms.sinks[task.of.first_head + place.head]);
        inverse = merge.earlier * inverse_total(merge.state);
    }
    bool overflowed = false;
#pragma unroll
    for (int i = 0; i < PAIRS; i++) {
        int column;
        const float *sums = pair_at(i, &column);
        // The sign of a zero could tell which unseen keys were beside the row.
        const float first = sums[0] * inverse + 0.0F, second = sums[1] * inverse + 0.0F;
        write_pair(task, to, column, first, second);
        overflowed = overflowed || overflows<T>(first) || overflows<T>(second);
    }
    if (overflowed)
        raise_overflow(task.overflows, place.row);
}

template <typename F, int PAIRS, typename PairAt>
DEVICE void write_query(const fused_task &task, query_place place, softmax_state state,
                        PairAt pair_at) {
    if (!F::FLOAT32 && task.narrow_out)
        write_as<typename F::element, PAIRS>(task, place, state, pair_at);
    else
        write_as<float, PAIRS>(task, place, state, pair_at);
}

// A lane's part of its warp's results so far.
template <typename F> struct running_result {
    typename F::head_matrix sums;
    softmax_state rows[2];
};

template <typename F>
DEVICE void write_result(const fused_task &task, const assignment &own,
                         const running_result<F> &result) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const query_place place = place_of(task, own, query_index(lane_row(half)));
        if (place.row < 0)
            continue;
        write_query<F, F::COLUMNS / 8>(task, place, result.rows[half], [&](int tile, int *column) {
            *column = head_column<F>(tile);
            return &result.sums[tile][half * 2];
        });
    }
}

// The partial results

DEVICE float *partial_at(const fused_task &task, const assignment &own, int chunk, int query) {
    const fused_plan &plan = task.plan;
    const int64_t of_block = (int64_t)(own.first_partial + chunk) * plan.bundles.count + own.bundle;
    return plan.partials +
           (of_block * plan.tile_rows * plan.bundles.heads + query) * partial_floats(task.columns);
}

// Calls `use` with each of the lane's rows that is a query, and its partial result.
template <typename Use>
DEVICE void for_own_partials(const fused_task &task, const assignment &own, Use use) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int query = query_index(lane_row(half));
        if (query < own.tile.count * task.plan.bundles.heads)
            use(half, partial_at(task, own, own.chunk, query));
    }
}

template <typename F>
DEVICE void save_partial(const fused_task &task, const assignment &own,
                         const running_result<F> &result) {
    const int columns = partial_sums(task.columns);
    for_own_partials(task, own, [&](int half, float *partial) {
#pragma unroll
        for (int tile = 0; tile < F::COLUMNS / 8; tile++)
            if (tile * 8 < columns)
                (float2 &)partial[head_column<F>(tile)] = {result.sums[tile][half * 2],
                                                           result.sums[tile][half * 2 + 1]};
        if (lane_index() % 4 == 0)
            (softmax_state &)partial[columns] = result.rows[half];
    });
}

// Merges in what this block has saved of the chunks before.
template <typename F>
DEVICE void add_saved(const fused_task &task, const assignment &own, running_result<F> &result) {
    const int columns = partial_sums(task.columns);
    for_own_partials(task, own, [&](int half, const float *partial) {
        const softmax_merge merge =
            merge_of((const softmax_state &)partial[columns], result.rows[half]);
        result.rows[half] = merge.state;
#pragma unroll
        for (int tile = 0; tile < F::COLUMNS / 8; tile++) {
            float *sums = &result.sums[tile][half * 2];
            const float2 saved =
                tile * 8 < columns ? (const float2 &)partial[head_column<F>(tile)] : float2{};
            sums[0] = merged(merge, saved.x, sums[0]);
            sums[1] = merged(merge, saved.y, sums[1]);
        }
    });
    __syncwarp();
}

// Whether this block is the last of a split tile's to have saved its chunk. It leaves the count at
// 0.
DEVICE bool arrives_last(const fused_task &task, const assignment &own) {
    unsigned *count = &task.arrivals[own.first_partial * task.plan.bundles.count + own.bundle];
    const unsigned others = own.chunks - 1;
    __threadfence();
    __syncthreads();
    const bool last = threadIdx.x != 0 || atomicInc(count, others) == others;
    __threadfence();
    return __syncthreads_and(last);
}

// A thread takes 16 columns of a query. It reads past the L1 cache, which may be stale.
template <typename F> DEVICE void merge_chunks(const fused_task &task, const assignment &own) {
    constexpr int COLUMNS = 16, AT_ONCE = 4;
    const int columns = partial_sums(task.columns), parts = columns / COLUMNS;
    const int items = own.tile.count * task.plan.bundles.heads * parts;
    for (int item = threadIdx.x; item < items; item += blockDim.x) {
        const int query = item / parts, first_column = item % parts * COLUMNS;
        softmax_state state = {-INFINITY, 0};
        float sums[COLUMNS] = {};
#pragma unroll 1
        for (int first = 0; first < own.chunks; first += AT_ONCE) {
            float2 states[AT_ONCE];
            float4 loaded[AT_ONCE][COLUMNS / 4];
#pragma unroll
            for (int j = 0; j < AT_ONCE; j++) {
                const float *from =
                    partial_at(task, own, smaller(first + j, own.chunks - 1), query);
                states[j] = __ldcg((const float2 *)(from + columns));
#pragma unroll
                for (int i = 0; i < COLUMNS / 4; i++)
                    loaded[j][i] = __ldcg((const float4 *)(from + first_column) + i);
            }
#pragma unroll
            for (int j = 0; j < AT_ONCE; j++) {
                const bool real = first + j < own.chunks;
                const softmax_merge merge = merge_of(state, {states[j].x, states[j].y});
                state = real ? merge.state : state;
#pragma unroll
                for (int i = 0; i < COLUMNS; i++)
                    sums[i] = real ? merged(merge, sums[i], (&loaded[j][i / 4].x)[i % 4]) : sums[i];
            }
        }
        const query_place place = place_of(task, own, query);
        if (place.row < 0)
            continue;
        write_query<F, COLUMNS / 2>(task, place, state, [&](int pair, int *column) {
            *column = first_column + pair * 2;
            return &sums[pair * 2];
        });
    }
}

// The keys

// Calls `use` with each of this thread's share of a step's values.
template <typename F, typename Use> DEVICE void for_values(typename F::vector *values, Use use) {
    constexpr int PIECES = F::COLUMNS / F::PIECE;
#pragma unroll 1
    for (unsigned piece = threadIdx.x; piece < F::STEP * PIECES; piece += blockDim.x)
#pragma unroll
        for (int i = 0; i < F::PIECE; i++)
            use(values[piece / PIECES][piece % PIECES * F::PIECE + i]);
}

// A product would multiply an infinite value by the zero weight of a row that does not see it, and
// so let a later token spoil an earlier one. This adds such values to the rows that do see them,
// and leaves zeros in their place. It overwrites the keys. Every thread calls it.
template <typename F>
DEVICE void take_out_non_finite(typename F::head_matrix &sums,
                                const typename F::step_matrix &weights, const seen_range (&seen)[2],
                                int step, typename F::vector *keys, typename F::vector *values) {
    typedef typename F::element T;
    bool finite = true;
    for_values<F>(values, [&](T &value) { finite &= is_finite(widen(value)); });
    if (__syncthreads_and(finite))
        return;
    static_assert(MOST_WARPS * WARP_ROWS <= F::WIDTH);
    FOR_EACH_SUM(tile, i, weights) {
        put(&keys[step_column(tile) + i % 2][query_index(lane_row(i / 2))], weights[tile][i]);
    }
    __syncwarp();
#pragma unroll 1
    for (int key = 0; key < F::STEP; key++) {
        FOR_EACH_SUM(tile, i, sums) {
            const float weight = widen(keys[key][query_index(lane_row(i / 2))]);
            const float value = widen(values[key][head_column<F>(tile) + i % 2]);
            const bool counts = within(seen[i / 2], step + key) && !is_finite(value);
            sums[tile][i] += counts ? weight * value : 0.0F;
        }
    }
    __syncthreads();
    for_values<F>(values, [&](T &value) { value = is_finite(widen(value)) ? value : T(); });
    __syncthreads();
}

template <typename F>
DEVICE void add_alibi(typename F::step_matrix &scores, const lt_attention_form &form,
                      const float *slopes, const seen_range (&seen)[2], int step) {
    FOR_EACH_SUM(tile, i, scores) {
        scores[tile][i] = with_alibi(scores[tile][i], form, slopes[lane_row(i / 2)],
                                     step + step_column(tile) + i % 2, seen[i / 2].last);
    }
}

DEVICE seen_range seen_by_all(const fused_task &task, row_tile tile) {
    const lt_key_row *rows = task.of.rows + tile.first;
    return {first_seen(rows[tile.count - 1].position, task.of.form.window), rows[0].position};
}

DEVICE key_stream stream_of(const fused_task &task, const assignment &own) {
    const seen_range seen = seen_by_any(task.of.rows, own.tile, task.of.form.window);
    key_stream stream = {task.of.rows[own.tile.first].slots,
                         kv_head_of(task.plan.bundles, own.bundle),
                         seen.first,
                         seen.last + 1,
                         task.first_column,
                         task.columns};
    if (own.chunks > 1) {
        const int start = (seen.first / task.plan.chunk_keys + own.chunk) * task.plan.chunk_keys;
        stream.first = larger(stream.first, start);
        stream.end = smaller(stream.end, start + task.plan.chunk_keys);
    }
    return stream;
}

template <typename F>
DEVICE void attend(const fused_task &task, const assignment &own, fused_memory<F> &shared) {
    const attention_task &of = task.of;
    const key_stream stream = stream_of(task, own);
    const seen_range by_all = seen_by_all(task, own.tile);
    const int first_step = open_stream(shared.common, of.cache, stream);
    warp_memory<F> &mine = shared.own();
    const seen_range seen[2] = {stage_query<F>(task, own, 0, mine),
                                stage_query<F>(task, own, 1, mine)};
    __syncwarp();
    held_vectors<F> queries;
    hold_vectors(queries, mine.queries, seen[0].last < 0 && seen[1].last < 0);
    const bool warp_works = query_index(0) < own.tile.count * task.plan.bundles.heads;

    for (int step = first_step;;) {
        const int chunk_keys = task.plan.chunk_keys,
                  chunk_end = (step / chunk_keys + 1) * chunk_keys;
        const int end = task.plan.always_by_chunks ? smaller(chunk_end, stream.end) : stream.end;
        const bool follows_chunks = step > first_step;
        running_result<F> result = {{}, {{-INFINITY, 0}, {-INFINITY, 0}}};
        for (; step < end; step += F::STEP) {
            take_step(shared.common, of.cache, stream, step, [&](auto *keys, auto *values) {
                const bool masked = step < by_all.first || step + F::STEP - 1 > by_all.last;
                typename F::step_matrix weights = {};
                if (warp_works) {
                    dot_vectors(weights, queries, keys);
                    to_scores(weights, of.form.scale, of.form.soft_cap);
                    if (of.terms.slopes)
                        add_alibi<F>(weights, of.form, mine.slopes, seen, step);
                    if (masked)
                        fill_unseen(weights, seen, step, -INFINITY);
                    float kept[2];
                    to_weights(weights, result.rows, kept);
                    scale_rows(result.sums, kept);
                }
                if (masked && own.tile.count > 1)
                    take_out_non_finite<F>(result.sums, weights, seen, step, keys, values);
                if (warp_works)
                    add_weighted<F>(result.sums, weights, values, mine.exchange, queries.idle);
            });
        }
        result.rows[0].total = row_sum(result.rows[0].total);
        result.rows[1].total = row_sum(result.rows[1].total);
        if (follows_chunks)
            add_saved(task, own, result);
        if (step >= stream.end && own.chunks == 1)
            return write_result(task, own, result);
        save_partial(task, own, result);
        if (step >= stream.end)
            break;
    }
    if (arrives_last(task, own))
        merge_chunks<F>(task, own);
}

// The list of work

DEVICE row_tile tile_at(const fused_plan &plan, int index) {
    return plan.tiles ? plan.tiles[index] : row_tile{index, 1};
}

// How many numbers a tile takes.
DEVICE int chunks_of(const fused_task &task, int index) {
    if (index >= task.plan.tile_count || task.plan.split_chunks == 0)
        return index < task.plan.tile_count;
    return chunks_among(seen_by_any(task.of.rows, tile_at(task.plan, index), task.of.form.window),
                        task.plan.chunk_keys);
}

DEVICE int sum_through_lane(int value) {
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        const int earlier = __shfl_sync(ALL_LANES, value, (lane_index() - distance) & (WARP - 1));
        value += lane_index() >= distance ? earlier : 0;
    }
    return value;
}

// An item is a bundle of a numbered chunk, and blocks take the items in turn. Each warp numbers the
// chunks for itself, a tile to a lane.
template <typename F>
__global__ void __launch_bounds__(MOST_WARPS *WARP, 2)
    attend_kernel(const __grid_constant__ fused_task task) {
    LT_DYNAMIC_SHARED(fused_memory<F>, shared);
    const fused_plan &plan = task.plan;
    int number = blockIdx.x / plan.bundles.count, numbered = 0;
    for (int first_tile = 0; first_tile < plan.tile_count; first_tile += WARP) {
        const int lane_chunks = chunks_of(task, first_tile + lane_index());
        const int lane_end = numbered + sum_through_lane(lane_chunks);
        numbered = __shfl_sync(ALL_LANES, lane_end, WARP - 1);
        for (; number < numbered; number += gridDim.x / plan.bundles.count) {
            const int lane = __popc(__ballot_sync(ALL_LANES, lane_end <= number));
            const int chunks = __shfl_sync(ALL_LANES, lane_chunks, lane);
            const int first = __shfl_sync(ALL_LANES, lane_end, lane) - chunks;
            const bool split = first + chunks <= plan.split_chunks;
            const assignment own = {tile_at(plan, first_tile + lane),
                                    (int)(blockIdx.x % plan.bundles.count), number - first,
                                    split ? chunks : 1,
                                    split ? first : plan.split_chunks + first_tile + lane};
            if (own.chunk < own.chunks)
                attend<F>(task, own, shared);
        }
    }
}

template <typename Use> lt_code with_form_of(const paged_cache &cache, lt_error *err, Use use) {
    return with_head_form(cache.dtype, larger(cache.key_dim, cache.value_dim), err, use);
}

} // namespace

lt_code lt_cuda_attention_warps(const paged_cache &cache, int *warps, lt_error *err) {
    return with_form_of(cache, err, [&](auto form) {
        *warps = fused_memory<decltype(form)>::most_warps();
        return LT_OK;
    });
}

lt_code lt_cuda_attend(lt_cuda_device *device, const lt_call *call, const fused_plan &plan,
                       lt_error *err) {
    const lt_tensor *out = &call->outputs[0];
    const bool paired = (out->strides[0] | out->strides[1] | out->shape[2]) % 2 == 0 &&
                        (uintptr_t)address(out) % (2 * lt_dtype_bytes(out->dtype)) == 0;
    fused_task task = {as_attention(call),   plan,
                       out->dtype != LT_F32, paired,
                       device->arrivals,     overflow_report_of(call)};
    return with_form_of(task.of.cache, err, [&](auto form) {
        typedef decltype(form) F;
        const launch_shape shape = {plan.blocks, plan.warps * WARP,
                                    fused_memory<F>::bytes(plan.warps)};
        for (; task.first_column < task.of.cache.value_dim; task.first_column += F::COLUMNS) {
            task.columns = (int)lt_min(F::COLUMNS, task.of.cache.value_dim - task.first_column);
            LT_TRY(launch(device, err, shape, attend_kernel<F>, task));
        }
        return LT_OK;
    });
}
