// A back end that fails while a model loads, or in the middle of a pass.
#include "cpu/cpu.h"
#include "model/forward/footprint.h"
#include "model/forward/forward.h"
#include "model/forward/head.h"
#include "model/load/open.h"

#include "base/util.h"

#include <criterion/criterion.h>

#define FIXTURE(name) LT_SOURCE_DIR "/tests/fixtures/" name

static lt_backend real;
static int allocations_left;

static void *allocate_a_few(lt_backend *backend, int64_t bytes) {
    return allocations_left-- > 0 ? real.allocate(backend, bytes) : NULL;
}

static lt_code fail_to_pack(lt_backend *backend, const lt_tensor *matrix,
                            const lt_host_matrix *part, lt_error *err) {
    (void)backend, (void)matrix, (void)part;
    return lt_fail(err, LT_INTERNAL, "the device is lost");
}

static int64_t little_room(lt_backend *backend) {
    (void)backend;
    return 1000;
}

Test(failures, while_loading) {
    const char *folder = FIXTURE("gpt_neox");
    const lt_model_options options = {0};
    lt_error err = {0};
    lt_backend *backend;
    lt_model *model;
    cr_assert_eq(lt_reference_open(&backend, &err), LT_OK);
    real = *backend;
    backend->allocate = allocate_a_few;
    int allowed = 0;
    for (; allocations_left = allowed, lt_model_open(folder, &options, backend, &model, &err);
         allowed++)
        cr_assert(err.code == LT_RESOURCE_EXHAUSTED && !model, "%s", err.message);
    cr_expect_gt(allowed, 20);
    lt_model_close(model);

    *backend = real;
    backend->pack = fail_to_pack;
    cr_expect_eq(lt_model_open(folder, &options, backend, &model, &err), LT_INTERNAL);
    cr_expect_str_eq(err.message, "the device is lost");
    backend->free_bytes = little_room;
    cr_expect_eq(lt_model_open(folder, &options, backend, &model, &err), LT_RESOURCE_EXHAUSTED);
    cr_expect(strstr(err.message, "need 1 MiB"), "%s", err.message);
    backend->close(backend);
}

// A pass whose attention layer only hands the queries back.

static bool enter(lt_forward_hooks *pass, int stage, lt_tensor *beside) {
    (void)pass, (void)stage, (void)beside;
    return true;
}

static void tap(lt_forward_hooks *pass, int site, lt_tensor value) {
    cr_assert(!lt_failed(pass->ctx) && value.buffer && value.rank == 2, "site %d", site);
}

static void store(lt_forward_hooks *pass, const lt_attention_layer *layer, lt_tensor queries,
                  lt_tensor keys, lt_tensor values) {
    cr_assert(!lt_failed(pass->ctx) && queries.buffer && keys.buffer && values.buffer, "block %d",
              layer->block);
}

static lt_tensor attend(lt_forward_hooks *pass, const lt_attention_layer *layer,
                        lt_tensor queries) {
    cr_assert(!lt_failed(pass->ctx) && queries.buffer, "block %d", layer->block);
    return lt_clone(pass->ctx, queries, LT_F32);
}

static lt_code run_with_allocations(const lt_model *model, lt_backend *backend, int allowed) {
    uint8_t tapped[2 * LT_POINT_COUNT];
    memset(tapped, LT_TAP_EDITS, sizeof tapped);
    lt_context ctx = {.backend = backend};
    const lt_tensor ids = lt_upload(&ctx, (int32_t[]){0, 1}, LT_I32, LT_SHAPE(2));
    const lt_tensor stream = lt_empty(&ctx, LT_F32, LT_SHAPE(2, lt_model_facts_of(model)->hidden));
    lt_forward_hooks pass = {&ctx, tapped, ids, ids, stream, enter, tap, store, attend};
    backend->allocate = allocate_a_few;
    allocations_left = allowed;
    const lt_tensor logits = lt_forward(model, &pass);
    backend->allocate = real.allocate;
    const lt_code code = ctx.error.code;
    cr_assert_eq(lt_present(&logits), code == LT_OK);
    lt_context_free(&ctx);
    return code;
}

Test(failures, at_each_allocation_of_a_pass) {
    static const char *const folders[] = {FIXTURE("gemma2"), FIXTURE("gpt_bigcode"),
                                          FIXTURE("gpt_neox"), FIXTURE("qwen3")};
    lt_error err = {0};
    lt_backend *backend;
    cr_assert_eq(lt_reference_open(&backend, &err), LT_OK);
    real = *backend;
    for (int i = 0; i < LT_COUNT(folders); i++) {
        lt_model *model;
        cr_assert_eq(lt_model_open(folders[i], &(lt_model_options){0}, backend, &model, &err),
                     LT_OK);
        int allowed = 0;
        for (lt_code code; (code = run_with_allocations(model, backend, allowed)) != LT_OK;
             allowed++)
            cr_assert_eq(code, LT_RESOURCE_EXHAUSTED);
        cr_expect_gt(allowed, 20);
        lt_model_close(model);
    }
    backend->close(backend);
}
