// Opening and closing the engine.
#include "runtime/engine.h"

#include "base/machine.h"
#include "base/util.h"
#include "check/self_test.h"
#include "cpu/cpu.h"
#include "cuda/loader.h"
#include "ops/cards.h"
#include "runtime/core/budget.h"
#include "runtime/core/handoff.h"
#include "runtime/loop.h"
#include "runtime/operands/operands.h"
#include "runtime/operands/preload.h"
#include "runtime/operands/preload_adapters.h"
#include "runtime/residents.h"

#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>

enum {
    CPU_STEP_ROWS = 512,
    STEP_ROWS_A_THREAD = 32,
    CUDA_STEP_ROWS = 2048,
    UNSENT_BYTES = 32 << 20
};
enum { LEAST_HELD_BYTES = 64 << 20, LEAST_STEP_ROWS = 16 };

#define LEAST_BURST_WORK (1LL << 36)
// However much memory there is, one request gets no more than these by default.
#define MOST_EXPRESSION_BYTES (4LL << 30)
#define MOST_HELD_BYTES (8LL << 30)

// `dtype` is that of the matrices. `note` gets the reason, where "auto" passes over CUDA.
static lt_code open_device(const lt_engine_options *options, lt_dtype dtype, lt_backend **backend,
                           lt_error *note, lt_error *err) {
    const char *device = options->device ? options->device : "auto";
    lt_cuda_options cuda = {
        .dtype = dtype, .invariant = options->batch_invariant, .card_count = options->card_count};
    memcpy(cuda.cards, options->cards, sizeof cuda.cards);
    if (strcmp(device, "cuda") == 0 || (strcmp(device, "auto") == 0 && cuda.card_count > 0)) {
        lt_code code = lt_cuda_open(&cuda, backend, err);
        return code ? lt_fail(err, code, "%s; --device cpu needs no card", err->message) : LT_OK;
    }
    if (strcmp(device, "reference") == 0)
        return lt_reference_open(backend, err);
    if (strcmp(device, "cpu") != 0 && strcmp(device, "auto") != 0)
        return lt_fail(err, LT_INVALID_ARGUMENT, "the device is auto, cpu or cuda, not \"%s\"",
                       device);
    if (strcmp(device, "auto") == 0 && !lt_cuda_is_emulated()) {
        lt_code code = lt_cuda_open(&cuda, backend, err);
        if (code != LT_UNAVAILABLE)
            return code;
        *note = *err;
    }
    return lt_cpu_open(&(lt_cpu_options){options->threads, options->instructions}, backend, err);
}

static lt_code open_backend(lt_engine *engine, lt_error *err) {
    lt_dtype dtype;
    LT_TRY(lt_residents_dtype(&engine->options, &dtype, err));
    LT_TRY(open_device(&engine->options, dtype, &engine->backend, &engine->device_note, err));
    if (engine->device_note.code != LT_OK) {
        engine->info.device_note = engine->device_note.message;
        engine->info.driver_unused = lt_cuda_has_driver();
    }
    if (engine->backend->host_memory || !lt_cuda_needs_self_test() ||
        lt_self_test(engine->backend, NULL, err) == LT_OK)
        return LT_OK;
    return lt_fail(err, LT_UNAVAILABLE, "%s; see --self-test, or use --device cpu", err->message);
}

lt_code lt_engine_self_test(const lt_engine_options *options, FILE *table, lt_error *err) {
    static const lt_dtype types[] = {LT_BF16, LT_F16, LT_F32};
    lt_code verdict = LT_OK;
    for (int i = 0, count = options->dtype ? 1 : LT_COUNT(types); i < count; i++) {
        lt_backend *backend;
        lt_error note = {LT_OK};
        LT_TRY(
            open_device(options, options->dtype ? options->dtype : types[i], &backend, &note, err));
        if (note.code != LT_OK)
            fprintf(table, "Testing the CPU, because %s\n", note.message);
        if (backend->host_memory) // It has one type of cache.
            count = 1;
        lt_error failure;
        if (lt_self_test(backend, table, &failure) != LT_OK)
            verdict = (*err = failure).code;
        backend->close(backend);
    }
    return verdict;
}

static int64_t or_else(int64_t given, int64_t otherwise) {
    return given ? given : otherwise;
}

// Sets the limits on the host's memory, once the weights and the preloaded operands are loaded.
static void divide_host_memory(lt_engine *engine) {
    const lt_engine_options *options = &engine->options;
    lt_engine_info *info = &engine->info;
    lt_limits *limits = &info->limits;
    // A row's logits, and about what a block's widest values come to, in each model's workspace.
    int64_t row_bytes = 0;
    for (int i = 0; i < info->model_count; i++)
        row_bytes += 4 * (info->models[i].facts->vocab + 16LL * info->models[i].facts->hidden);
    lt_budget given = {options->max_admitted_memory,      options->cache_bytes,
                       options->operand_cache_bytes,      options->max_total_held_memory,
                       limits->max_held_memory,           limits->max_expression_memory,
                       options->max_step_rows * row_bytes};
    // Many threads need more rows between two of a step's barriers.
    const int64_t threads = or_else(options->threads, lt_usable_cpus());
    const int64_t rows =
        lt_min(lt_max(threads * STEP_ROWS_A_THREAD, CPU_STEP_ROWS), CUDA_STEP_ROWS);
    const lt_budget most = {.cache = lt_residents_most_cache_bytes(engine),
                            .held = MOST_HELD_BYTES,
                            .expression = MOST_EXPRESSION_BYTES,
                            .step = rows * row_bytes};
    if (!engine->backend->host_memory)
        given = (lt_budget){given.admitted, -1, -1, -1, -1, -1, -1};
    const lt_budget parts = lt_budget_divide(lt_usable_memory(), given, most);
    info->max_admitted_memory = parts.admitted;
    // A larger plan would be built only to be refused.
    limits->max_plan_memory =
        lt_min(limits->max_plan_memory,
               lt_div_up(parts.admitted * or_else(options->max_caller_percent, 100), 100));
    if (!engine->backend->host_memory) {
        info->max_step_rows = (int)or_else(
            options->max_step_rows, (int64_t)CUDA_STEP_ROWS * lt_card_count(engine->backend));
        return;
    }
    const int64_t rows_that_fit = parts.step / lt_max(row_bytes, 1);
    info->max_step_rows =
        (int)or_else(options->max_step_rows, lt_max(LEAST_STEP_ROWS, rows_that_fit));
    info->cache_bytes = parts.cache;
    info->operand_cache_bytes = parts.operands;
    info->max_total_held_memory = parts.total_held;
    limits->max_held_memory = parts.held;
    limits->max_expression_memory = parts.expression;
}

// What a card's caches may take, if so many bytes are free. The rest is for operands, captures and
// the kernels' own needs.
static int64_t room_for_caches(int64_t room) {
    return room - lt_max(room / 5, lt_min(room / 2, 2LL << 30));
}

// The bytes of all the caches, when they have filled the room of the first card to run out.
static int64_t cache_bytes_that_fit(const lt_engine *engine) {
    double bytes = (double)lt_residents_most_cache_bytes(engine);
    for (int i = 0; i < lt_card_count(engine->backend); i++) {
        lt_backend *card = lt_card(engine->backend, i);
        const double room = (double)room_for_caches(card->free_bytes(card));
        for (int model = 0; model < engine->info.model_count; model++) {
            const double share = lt_cache_share_of_card(engine->residents[model].model, card, i);
            bytes = share > 0 && share * bytes > room ? room / share : bytes;
        }
    }
    return (int64_t)bytes;
}

// Sets the limits on a card's memory, once the step's workspace is allocated too.
static void divide_card_memory(lt_engine *engine) {
    const lt_engine_options *options = &engine->options;
    lt_engine_info *info = &engine->info;
    const int64_t room = engine->backend->free_bytes(engine->backend);
    info->cache_bytes = or_else(options->cache_bytes, cache_bytes_that_fit(engine));
    // Any one card may come to hold all the operands and all the held values.
    const int64_t cache_on_card = lt_has_cards(engine->backend)
                                      ? lt_min(info->cache_bytes, room_for_caches(room))
                                      : info->cache_bytes;
    info->operand_cache_bytes = lt_max(0, or_else(options->operand_cache_bytes, room / 10));
    info->max_total_held_memory = or_else(options->max_total_held_memory,
                                          lt_max(LEAST_HELD_BYTES, (room - cache_on_card) / 4));
    info->limits.max_held_memory = or_else(info->limits.max_held_memory, MOST_HELD_BYTES);
    info->limits.max_expression_memory =
        or_else(info->limits.max_expression_memory, MOST_EXPRESSION_BYTES);
}

static lt_code start_thread(lt_engine *engine, lt_error *err) {
    // Signals are for the program's own threads.
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 8 << 20);
    int failure = pthread_create(&engine->thread, &attributes, lt_engine_loop, engine);
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    engine->has_thread = failure == 0;
    return failure ? lt_fail(err, LT_RESOURCE_EXHAUSTED, "cannot start the engine's thread: %s",
                             strerror(failure))
                   : LT_OK;
}

// About what the largest model does in a full step, for which others wait anyway.
static int64_t default_burst_work(const lt_engine_info *info) {
    int64_t weights = 0;
    for (int i = 0; i < info->model_count; i++) {
        const lt_model_facts *model = info->models[i].facts;
        weights =
            lt_max(weights, (12LL * model->blocks * model->hidden + model->vocab) * model->hidden);
    }
    return lt_max(LEAST_BURST_WORK, lt_times(2 * weights, info->max_step_rows));
}

static lt_code open_parts(lt_engine *engine, lt_error *err) {
    lt_engine_options *options = &engine->options;
    lt_engine_info *info = &engine->info;
    LT_TRY(open_backend(engine, err));
    engine->ctx.backend = engine->backend;
    LT_TRY(lt_residents_load(engine, err));
    info->device = engine->backend->device;
    info->device_detail = engine->backend->detail;
    info->limits = options->limits ? *options->limits : LT_DEFAULT_LIMITS;
    options->max_unsent_bytes =
        options->max_unsent_bytes ? options->max_unsent_bytes : UNSENT_BYTES;
    LT_TRY(lt_operand_store_open(engine, err));
    LT_TRY(lt_preload(engine, options, err));
    LT_TRY(lt_preload_adapters(engine, err));
    divide_host_memory(engine);
    LT_TRY(lt_residents_open_steps(engine, err));
    if (!engine->backend->host_memory)
        divide_card_memory(engine);
    LT_TRY(lt_residents_open_caches(engine, err));
    if (!info->limits.max_burst_work)
        info->limits.max_burst_work = default_burst_work(info);
    return start_thread(engine, err);
}

lt_code lt_engine_open(const lt_engine_options *options, lt_engine **engine, lt_error *err) {
    lt_engine *made = calloc(1, sizeof *made);
    if (!made)
        return lt_fail_memory(err);
    made->options = *options;
    TAILQ_INIT(&made->callers);
    lt_handoff_open(made);
    lt_code code = open_parts(made, err);
    if (code != LT_OK)
        lt_engine_close(made);
    *engine = code == LT_OK ? made : NULL;
    return code;
}

void lt_engine_close(lt_engine *engine) {
    if (!engine)
        return;
    if (engine->has_thread) {
        lt_handoff_ask_to_close(engine);
        pthread_join(engine->thread, NULL);
    }
    lt_residents_close_steps_and_caches(engine);
    lt_operand_store_close(engine);
    lt_preloaded_free(engine);
    lt_context_free(&engine->ctx);
    lt_residents_unload(engine);
    if (engine->backend)
        engine->backend->close(engine->backend);
    lt_handoff_close(engine);
    free(engine);
}

const lt_engine_info *lt_engine_describe(const lt_engine *engine) {
    return &engine->info;
}

lt_engine_stats lt_engine_read_stats(lt_engine *engine) {
    lt_engine_stats stats = lt_handoff_read_stats(engine);
    for (int i = 0; i < engine->info.model_count; i++) {
        stats.pages += engine->models[i].pages[LT_KEY_PAGES];
        stats.state_pages += engine->models[i].pages[LT_STATE_PAGES];
    }
    stats.operand_bytes = lt_operand_store_bytes(engine);
    return stats;
}
