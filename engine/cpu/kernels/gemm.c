// Cuts a product into problems (its batches or groups) and those into blocks, and shares them out.
// Nothing here can change a bit of the result: see tile.h and epilogue.h.
#include "cpu/kernels/block.h"
#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/rows.h"

enum {
    LAID_OUT_FLOATS = 2 << 20, // the most of a that is laid out at once for all threads
    SMALL_PROBLEM_CYCLES = 200000,
    WAVE_GROUPS = 64,
    // Threads divide the rows before the columns, while each has enough to be worth reading b for.
    LEAST_OWN_ROWS = 96,
    // From this many rows on, a b that blocks would each have to copy is packed once for them all.
    ROWS_WORTH_PACKING = 3 * BLOCK_ROWS,
    PACKED_FLOATS = 4 << 20,
    OWN_FLOATS = 64 << 10, // the most of a that each worker lays out for itself
};

typedef struct {
    block_memory block;
    float own_rows[OWN_FLOATS];
} worker_memory;

typedef struct {
    const lt_cpu *cpu;
    const lt_call *call;
    lt_grouping along;
    storage a, b;
    epilogue finish;
    int64_t m, n, k, problems;
    // In the shared scratch.
    int64_t *ends;
    float *partials, *laid_out;
    int64_t laid_out_rows;
    storage packed; // b as a packed matrix; its `packed_columns` are 0 unless it is used
} product;

// Rows of a problem that are worked on together, and how they are cut into blocks.
typedef struct {
    const product *whole;
    slab a, b;
    region place;
    int64_t block_rows, block_columns, row_blocks;
    float *laid_out; // NULL: each block lays out its own rows
    // Or each worker lays them all out, once, and notes that here. For a few rows that is sooner
    // done than one more parallel loop.
    bool *has_own_rows;
} batch;

static batch problem_of(const product *whole, int64_t index) {
    const lt_tensor *a = &whole->call->inputs[0], *b = &whole->call->inputs[1];
    batch problem = {
        .whole = whole,
        .a = {&whole->a, a->offset + (a->rank > 2 ? index * a->strides[0] : 0),
              a->strides[a->rank - 2], a->strides[a->rank - 1], whole->m, whole->k},
        .b = {&whole->b, b->offset + (b->rank > 2 ? index * b->strides[0] : 0),
              b->strides[b->rank - 1], b->strides[b->rank - 2], whole->n, whole->k},
        .place = {.batch = index},
    };
    if (whole->packed.packed_columns)
        problem.b = (slab){&whole->packed, 0, whole->k, 1, whole->n, whole->k};
    if (whole->along != LT_UNGROUPED) {
        int64_t first = index ? whole->ends[index - 1] : 0, count = whole->ends[index] - first;
        if (whole->along == LT_ALONG_M) {
            problem.a = slab_rows(problem.a, problem.place.row = first, count);
        } else if (whole->along == LT_ALONG_N) {
            problem.b = slab_rows(problem.b, problem.place.column = first, count);
        } else {
            problem.a = slab_depth(problem.a, first, count);
            problem.b = slab_depth(problem.b, first, count);
        }
    }
    problem.place.rows = problem.a.rows;
    problem.place.columns = problem.b.rows;
    return problem;
}

// A product of few rows still takes as long as reading b does.
static double cycles_of(int64_t m, int64_t n, int64_t k) {
    return (double)lt_max(m, LANES) * (double)lt_round_up(n, PANEL) * (double)(k + 8) / PANEL;
}

// A length for equal pieces of `total`: at least `pieces` of them, each at most `most` long.
static int64_t piece_length(int64_t total, int64_t pieces, int64_t most, int64_t multiple) {
    pieces = lt_max(pieces, lt_div_up(total, most));
    return lt_min(lt_round_up(lt_div_up(total, pieces), multiple), most);
}

static void choose_blocks(batch *work, int threads) {
    const product *whole = work->whole;
    int64_t m = work->a.rows, n = work->b.rows;
    // Make enough blocks that no thread waits long for the last one, but fewer if each block must
    // start its own stream of reads.
    int64_t wanted = threads > 1 ? threads * (m <= STREAMING_ROWS ? 2 : 4) : 1;
    int64_t multiple = whole->finish.folding_outputs ? SUM_UNIT : PANEL;
    if (n >= wanted * wide_panels(m) * PANEL)
        multiple = lt_max(multiple, (int64_t)wide_panels(m) * PANEL);
    int64_t row_pieces = lt_max(wanted / lt_div_up(n, multiple), m / LEAST_OWN_ROWS);
    if (m >= threads * LEAST_OWN_ROWS)
        row_pieces = lt_round_up(lt_div_up(m, BLOCK_ROWS), threads);
    work->block_rows =
        piece_length(m, whole->finish.reduces ? 1 : row_pieces, BLOCK_ROWS, TILE_ROWS);
    work->row_blocks = lt_div_up(m, work->block_rows);
    int64_t blocks = lt_max(wanted, work->row_blocks * lt_div_up(n, BLOCK_COLUMNS));
    int64_t column_pieces = lt_div_up(lt_round_up(blocks, threads), work->row_blocks);
    work->block_columns = piece_length(n, column_pieces, BLOCK_COLUMNS, multiple);
}

// An item is one DEPTH of a tile.
static int64_t items_to_lay_out(const batch *work) {
    return work->row_blocks * lt_div_up(work->block_rows, TILE_ROWS) *
           lt_div_up(work->a.depth, DEPTH);
}

static void lay_out_range(void *argument, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const batch *work = argument;
    const int64_t tiles = lt_div_up(work->block_rows, TILE_ROWS), depth = work->a.depth;
    for (int64_t item = begin, depths = lt_div_up(depth, DEPTH); item < end; item++) {
        const int64_t index = item / depths, k = item % depths * DEPTH;
        const int64_t first = index / tiles * work->block_rows;
        const slab a = slab_depth(slab_rows(work->a, first, work->block_rows), k, DEPTH);
        const int64_t row = index % tiles * tile_height(a.rows);
        if (row < a.rows)
            lay_out_tile(work->laid_out + first * depth + k * a.rows, &a, row);
    }
}

static partials partials_of(const batch *work, int64_t column) {
    return (partials){work->whole->partials + column / SUM_UNIT, lt_div_up(work->b.rows, SUM_UNIT)};
}

static worker_memory *memory_of(const batch *work, int worker) {
    return lt_worker_scratch(work->whole->cpu, worker);
}

// The block of rows that starts at `row`, laid out, or NULL.
static const float *laid_out_rows(const batch *work, int64_t row, int worker) {
    batch own = *work;
    if (work->has_own_rows) {
        own.laid_out = memory_of(work, worker)->own_rows;
        if (!work->has_own_rows[worker]) {
            lay_out_range(&own, 0, items_to_lay_out(work), worker);
            work->has_own_rows[worker] = true;
        }
    }
    return own.laid_out ? own.laid_out + row * work->a.depth : NULL;
}

// A thread's blocks have the same rows where they can, so those stay in its cache from op to op.
static void run_block(void *argument, int64_t index, int worker) {
    const batch *work = argument;
    const int64_t column_blocks = lt_div_up(work->b.rows, work->block_columns);
    const int64_t row = index / column_blocks * work->block_rows;
    const int64_t column = index % column_blocks * work->block_columns;
    factors block = {slab_rows(work->a, row, work->block_rows),
                     slab_rows(work->b, column, work->block_columns),
                     laid_out_rows(work, row, worker)};
    region place = {work->place.batch, work->place.row + row, work->place.column + column,
                    block.a.rows, block.b.rows};
    ending end;
    if (find_ending(&work->whole->finish, &place, &end))
        block.ending = &end;
    float *sums = multiply_block(&block, &memory_of(work, worker)->block);
    if (sums)
        finish_block(&work->whole->finish, &place, sums, SUMS_STRIDE, partials_of(work, column));
}

static int64_t block_count(const batch *work) {
    return work->row_blocks * lt_div_up(work->b.rows, work->block_columns);
}

static void run_batch(batch given) {
    batch *work = &given;
    const product *whole = work->whole;
    int64_t m = work->a.rows, n = work->b.rows, k = work->a.depth;
    int threads = cycles_of(m, n, k) < LT_PARALLEL_CYCLES ? 1 : whole->cpu->threads;
    choose_blocks(work, threads);
    bool has_own_rows[LT_MAX_THREADS];
    if (m == 1 && k > 0 && whole->a.dtype == LT_F32 && !whole->a.packed_columns &&
        work->a.depth_stride == 1) {
        work->laid_out = (float *)(void *)whole->a.data + work->a.offset;
    } else if (m > 1 && m <= STREAMING_ROWS && m * k <= OWN_FLOATS && lies_in_panels(&work->b)) {
        work->has_own_rows = memset(has_own_rows, 0, (size_t)threads);
    } else if (m <= whole->laid_out_rows && (n > work->block_columns || m <= STREAMING_ROWS) &&
               k > 0) {
        work->laid_out = whole->laid_out;
        const double cycles = threads > 1 ? (double)(tile_height(m) * lt_min(k, DEPTH)) : 0;
        lt_cpu_split(whole->cpu, items_to_lay_out(work), cycles, lay_out_range, work);
    }
    lt_threads_run(whole->cpu->pool, block_count(work), threads, run_block, work);
    fold_partials(&whole->finish, &work->place, partials_of(work, 0));
}

// Every thread works on the one problem.
static void share_problem(const product *whole, int64_t index) {
    batch problem = problem_of(whole, index);
    int64_t m = problem.a.rows, most = whole->laid_out_rows ? whole->laid_out_rows : m;
    if (m == 0 || problem.b.rows == 0)
        return;
    if (whole->finish.reduces)
        most = lt_min(most, BLOCK_ROWS);
    for (int64_t row = 0, rows = piece_length(m, 1, most, TILE_ROWS); row < m; row += rows) {
        batch work = problem;
        work.a = slab_rows(problem.a, row, rows);
        work.place.row += row;
        work.place.rows = work.a.rows;
        run_batch(work);
    }
}

// Groups along m that have few rows each. The blocks of them all are one parallel loop, so a thread
// that is done with one group goes on to the next, however many threads a group could keep busy.
typedef struct {
    batch groups[WAVE_GROUPS];
    int64_t block_ends[WAVE_GROUPS];
    int count;
    int64_t rows;
} wave;

static void lay_out_groups(void *argument, int64_t begin, int64_t end, int worker) {
    for (batch *work = ((wave *)argument)->groups + begin; begin < end; begin++, work++)
        lay_out_range(work, 0, items_to_lay_out(work), worker);
}

static void run_wave_block(void *argument, int64_t index, int worker) {
    wave *all = argument;
    int group = 0;
    while (index >= all->block_ends[group])
        group++;
    run_block(&all->groups[group], index - (group ? all->block_ends[group - 1] : 0), worker);
}

static void run_wave(const product *whole, wave *all) {
    if (all->count == 0)
        return;
    int64_t blocks = 0;
    for (int i = 0; i < all->count; i++) {
        choose_blocks(&all->groups[i], (int)lt_div_up(whole->cpu->threads, all->count));
        all->block_ends[i] = blocks += block_count(&all->groups[i]);
    }
    double cycles = (double)(all->rows * whole->k) / all->count;
    lt_cpu_split(whole->cpu, all->count, cycles, lay_out_groups, all);
    lt_threads_run(whole->cpu->pool, blocks, whole->cpu->threads, run_wave_block, all);
    all->rows = all->count = 0;
}

static void share_groups(const product *whole) {
    wave all; // Too large to clear.
    all.rows = all.count = 0;
    for (int64_t index = 0; index < whole->problems; index++) {
        int64_t rows = whole->ends[index] - (index ? whole->ends[index - 1] : 0);
        bool alone = rows > lt_min(BLOCK_ROWS, whole->laid_out_rows);
        if (all.count == WAVE_GROUPS || all.rows + rows > whole->laid_out_rows)
            run_wave(whole, &all);
        if (alone) { // A wave lays out nothing until it runs.
            share_problem(whole, index);
        } else if (rows > 0) {
            all.groups[all.count] = problem_of(whole, index);
            all.groups[all.count++].laid_out = whole->laid_out + all.rows * whole->k;
            all.rows += rows;
        }
    }
    run_wave(whole, &all);
}

static void run_problem(void *argument, int64_t index, int worker) {
    batch work = problem_of(argument, index);
    if (work.a.rows == 0 || work.b.rows == 0)
        return;
    choose_blocks(&work, 1);
    for (int64_t block = 0; block < block_count(&work); block++)
        run_block(&work, block, worker);
}

static int64_t grouped_length(const product *whole) {
    if (whole->along == LT_ALONG_M)
        return whole->m;
    return whole->along == LT_ALONG_N ? whole->n : whole->k;
}

static void read_offsets(const product *whole) {
    const lt_tensor *offsets = &whole->call->inputs[2];
    int64_t length = grouped_length(whole), end = 0;
    for (int64_t group = 0; group < whole->problems; group++) {
        int64_t given = *(const int32_t *)row_of(offsets, group);
        end = group + 1 < whole->problems ? lt_min(lt_max(given, end), length) : length;
        if (end != given)
            lt_cpu_fault(whole->call, LT_FAULT_OFFSETS);
        whole->ends[group] = end;
    }
}

// 0 if b is best left as it is.
static int64_t floats_to_pack(const product *whole) {
    const int64_t floats = lt_round_up(whole->n, PANEL) * whole->k;
    if (whole->along != LT_UNGROUPED || whole->problems != 1 || whole->m < ROWS_WORTH_PACKING ||
        floats > PACKED_FLOATS)
        return 0;
    const batch problem = problem_of(whole, 0);
    return lies_in_panels(&problem.b) ? 0 : floats;
}

// An item is one DEPTH of a panel.
static void pack_range(void *argument, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const batch *work = argument;
    const int64_t panels = lt_div_up(work->b.rows, PANEL);
    float *packed = (float *)(void *)work->whole->packed.data;
    for (int64_t item = begin; item < end; item++) {
        const int64_t row = item % panels * PANEL, k = item / panels * DEPTH;
        const slab piece = slab_rows(slab_depth(work->b, k, DEPTH), row, PANEL);
        read_panel(packed + row * work->b.depth + k * PANEL, PANEL, &piece);
    }
}

static void pack_b(product *whole) {
    batch problem = problem_of(whole, 0);
    lt_cpu_split(whole->cpu, lt_div_up(whole->n, PANEL) * lt_div_up(whole->k, DEPTH),
                 PANEL * DEPTH / 2.0, pack_range, &problem);
    whole->packed.packed_columns = whole->k;
}

static lt_code reserve_scratch(product *whole, lt_cpu *cpu, lt_error *err) {
    whole->laid_out_rows = lt_min(whole->m, LAID_OUT_FLOATS / lt_max(whole->k, 1));
    if (whole->laid_out_rows < lt_min(whole->m, BLOCK_ROWS / 4))
        whole->laid_out_rows = 0; // b would be read too often
    int64_t groups = whole->along == LT_UNGROUPED ? 0 : whole->problems;
    int64_t end_bytes = lt_round_up(groups * (int64_t)sizeof(int64_t), CACHE_LINE);
    int64_t laid_out = whole->laid_out_rows * whole->k;
    int64_t folded = lt_min(whole->m, BLOCK_ROWS) * whole->finish.folding_outputs *
                     lt_div_up(whole->n, SUM_UNIT);
    const int64_t packed = floats_to_pack(whole);
    LT_TRY(lt_cpu_reserve(cpu, end_bytes + (packed + laid_out + folded) * (int64_t)sizeof(float),
                          sizeof(worker_memory), err));
    whole->ends = lt_shared_scratch(cpu);
    whole->packed = (storage){(char *)whole->ends + end_bytes, LT_F32};
    whole->laid_out = (float *)((char *)whole->ends + end_bytes) + packed;
    whole->partials = whole->laid_out + laid_out;
    return LT_OK;
}

// Also counts the problems that have rows.
static double total_cycles(const product *whole, int64_t *busy) {
    double cycles = 0;
    for (int64_t index = 0; index < whole->problems; index++) {
        batch problem = problem_of(whole, index);
        cycles += problem.a.rows ? cycles_of(problem.a.rows, problem.b.rows, problem.a.depth) : 0;
        *busy += problem.a.rows > 0;
    }
    return cycles;
}

lt_code KERNEL(GEMM)(lt_backend *backend, const lt_call *call, lt_error *err) {
    const lt_gemm_attributes *how = call->attributes;
    const lt_tensor *a = &call->inputs[0], *b = &call->inputs[1], *out = &call->outputs[0];
    lt_cpu *cpu = lt_cpu_of(backend);
    product whole = {
        .cpu = cpu,
        .call = call,
        .along = how->along,
        .a = storage_of(a),
        .b = storage_of(b),
        .m = a->shape[a->rank - 2],
        .n = b->shape[b->rank - 1],
        .k = a->shape[a->rank - 1],
        .problems = out->rank > 2 ? out->shape[0] : 1,
    };
    if (how->along != LT_UNGROUPED)
        whole.problems = call->inputs[2].shape[0];
    plan_epilogue(&whole.finish, call);
    LT_TRY(reserve_scratch(&whole, cpu, err));
    if (how->along != LT_UNGROUPED)
        read_offsets(&whole);
    if (floats_to_pack(&whole))
        pack_b(&whole);

    int64_t busy = 0;
    double cycles = total_cycles(&whole, &busy);
    if (busy >= 2 * cpu->threads && !whole.finish.reduces &&
        cycles < (double)busy * SMALL_PROBLEM_CYCLES) {
        lt_threads_run(cpu->pool, whole.problems, cycles < LT_PARALLEL_CYCLES ? 1 : cpu->threads,
                       run_problem, &whole);
        return LT_OK;
    }
    if (whole.along == LT_ALONG_M && !whole.finish.reduces && whole.k > 0 &&
        cycles >= LT_PARALLEL_CYCLES) {
        share_groups(&whole);
        return LT_OK;
    }
    for (int64_t index = 0; index < whole.problems; index++)
        share_problem(&whole, index);
    return LT_OK;
}
