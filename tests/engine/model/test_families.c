// Every fixture against transformers, and the fused forms against the tapped ones.
#include "harness.h"

#include "base/util.h"
#include "model/families/describe.h"

#include <criterion/parameterized.h>
#include <glob.h>
#include <libgen.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>

typedef struct {
    char text[32];
} fixture_name;

static struct criterion_test_params fixture_names(void) {
    static fixture_name names[128];
    glob_t found = {0};
    glob(LT_SOURCE_DIR "/tests/fixtures/*/expected.json", 0, NULL, &found);
    const size_t count = found.gl_pathc;
    for (size_t i = 0; i < count && i < LT_COUNT(names); i++)
        snprintf(names[i].text, sizeof names[i].text, "%s", basename(dirname(found.gl_pathv[i])));
    globfree(&found);
    return cr_make_param_array(fixture_name, names, count);
}

// A test that is run on each fixture, with its model open.
#define EACH_FIXTURE(test)                                  \
    static void test(lt_fixture *fixture, rig *r);          \
    ParameterizedTestParameters(families, test) {           \
        return fixture_names();                             \
    }                                                       \
    ParameterizedTest(fixture_name *name, families, test) { \
        lt_fixture *fixture = lt_fixture_open(name->text);  \
        rig *r = rig_open(fixture->folder);                 \
        test(fixture, r);                                   \
        rig_close(r);                                       \
        lt_fixture_close(fixture);                          \
    }                                                       \
    static void test(lt_fixture *fixture, rig *r)

static float *run_prompt(const lt_fixture *fixture, rig *r) {
    return rig_run(r, fixture->prompt, 0, fixture->prompt_length);
}

static void expect_close(const lt_fixture *fixture, const char *what, lt_expected want,
                         const float *got) {
    const double error = lt_expected_error(&want, got);
    cr_expect_lt(error, LT_FIXTURE_TOLERANCE, "%s: %s is off by %g", fixture->folder, what, error);
}

static bool same_logits(const rig *r, int rows, const float *a, const float *b) {
    return memcmp(a, b, (size_t)rows * (size_t)r->facts->vocab * sizeof *a) == 0;
}

static json_t *section(const lt_fixture *fixture, const char *name) {
    return json_object_get(fixture->index, name);
}

Test(families, each_has_a_fixture) {
#define LT_FAMILY(name) lt_fixture_close(lt_fixture_open(#name));
#include "family_list.h"
    cr_assert_leq(fixture_names().length, 128);
}

EACH_FIXTURE(every_value_is_transformers) {
    rig_tap_all(r, LT_TAP_READS);
    run_prompt(fixture, r);
    const char *path;
    json_t *key;
    json_object_foreach(section(fixture, "values"), path, key) {
        const lt_node *node = rig_node(r, path);
        const lt_expected want = lt_fixture_value(fixture, path);
        cr_assert(!node->weight && !node->unavailable && node->rank == want.rank, "%s", path);
        for (int axis = 0; axis < node->rank; axis++) {
            const int64_t size = node->shape[axis] < 0 ? r->rows : node->shape[axis];
            cr_assert_eq(size, want.shape[axis], "axis %d of %s", axis, path);
        }
        expect_close(fixture, path, want, rig_read(r, node));
    }
}

EACH_FIXTURE(every_weight_is_transformers) {
    const char *path;
    json_t *entry;
    json_object_foreach(section(fixture, "weights"), path, entry) {
        const lt_node *node = rig_node(r, path);
        cr_assert(node->weight && !node->editable && node->dtype == node->tensor.dtype);
        cr_assert_eq(node->rank, (int)json_array_size(entry) - 1, "%s", path);
        for (int axis = 0; axis < node->rank; axis++)
            cr_assert(node->shape[axis] == json_integer_value(json_array_get(entry, axis + 1U)) &&
                          node->shape[axis] == node->tensor.shape[axis],
                      "axis %d of %s", axis, path);
        const float *elements = rig_read(r, node);
        double fingerprint = 0;
        for (int64_t i = 0; i < lt_elements(&node->tensor); i++)
            fingerprint += elements[i] * (double)(i * 89 % 251 - 125);
        cr_expect_lt(fabs(fingerprint - json_number_value(json_array_get(entry, 0))), 1e-5,
                     "%s: %s", fixture->folder, path);
    }
}

// With the two tests above, this leaves no node unchecked.
EACH_FIXTURE(a_node_is_available_just_if_transformers_has_it) {
    const lt_tree *tree = lt_model_tree(r->model);
    int last_site = 0;
    for (int i = 0; i < tree->count; i++) {
        const lt_node *node = &tree->nodes[i];
        const json_t *known = section(fixture, node->weight ? "weights" : "values");
        cr_expect_eq(json_object_get(known, node->path) == NULL, node->unavailable != NULL,
                     "%s: %s", fixture->folder, node->path);
        cr_assert_eq(rig_node(r, node->path), node);
        for (int j = 0; j < node->alias_count; j++)
            cr_assert_eq(rig_node(r, node->aliases[j]), node);
        const int site = node->weight ? INT_MAX : lt_site(node->block, node->point);
        cr_assert_geq(site, last_site, "%s is out of order", node->path);
        last_site = site;
    }
}

EACH_FIXTURE(every_edit_is_transformers) {
    const int64_t vocab = r->facts->vocab,
                  rows[] = {LT_FIXTURE_EDIT_END - 1, fixture->prompt_length - 1};
    const float *plain = run_prompt(fixture, r), *got = plain;
    const char *path;
    json_t *key;
    json_object_foreach(section(fixture, "edits"), path, key) {
        const lt_node *node = rig_node(r, path);
        cr_assert(node->editable, "%s", path);
        if (node != r->edit.node) { // A node's names come one after another.
            rig_set_edit(r, (rig_edit){node, LT_FIXTURE_EDIT_FIRST, LT_FIXTURE_EDIT_END, 0.5F});
            got = run_prompt(fixture, r);
        }
        const lt_expected want = lt_fixture_edited(fixture, path);
        for (int i = 0; i < 2; i++)
            expect_close(fixture, path, lt_expected_rows(want, i, 1), got + rows[i] * vocab);
        const lt_expected edited_row = lt_expected_rows(want, 0, 1);
        cr_expect_gt(lt_expected_error(&edited_row, plain + rows[0] * vocab),
                     20 * LT_FIXTURE_TOLERANCE, "the edit of %s moves nothing", path);
    }

    const lt_tree *tree = lt_model_tree(r->model);
    for (const lt_node *node = tree->nodes; node < tree->nodes + tree->count; node++)
        if (node->editable && node->block == r->facts->blocks / 2 - 1)
            cr_expect(json_object_get(section(fixture, "edits"), node->path), "%s", node->path);
}

EACH_FIXTURE(taps_change_no_bit) {
    const int rows = fixture->prompt_length;
    const float *fused = run_prompt(fixture, r);
    expect_close(fixture, "logits", lt_fixture_value(fixture, "logits"), fused);
    for (int flags = LT_TAP_READS; flags <= LT_TAP_EDITS; flags++) {
        rig_tap_all(r, (uint8_t)flags);
        cr_expect(same_logits(r, rows, run_prompt(fixture, r), fused), "%s", fixture->folder);
    }
    for (int site = lt_site(r->facts->blocks - 1, LT_AT_LAYER_INPUT); site < r->sites; site++) {
        rig_tap_all(r, 0);
        r->tapped[site] = LT_TAP_EDITS;
        cr_expect(same_logits(r, rows, run_prompt(fixture, r), fused), "%s: site %d",
                  fixture->folder, site);
    }
}

static void expect_continuation(lt_fixture *fixture, rig *r, const int32_t *tokens,
                                const char *logits) {
    const lt_expected want = lt_fixture_generated(fixture, logits);
    const int length = fixture->prompt_length;
    const float *got = run_prompt(fixture, r) + (length - 1) * r->facts->vocab;
    for (int i = 0; i < LT_FIXTURE_NEW_TOKENS; i++) {
        expect_close(fixture, logits, lt_expected_rows(want, i, 1), got);
        got = rig_run(r, &tokens[i], length + i, 1);
    }
}

EACH_FIXTURE(generation_is_transformers) {
    expect_continuation(fixture, r, fixture->greedy, "greedy.logits");
    const lt_node *steered = rig_node(r, "layers.1.layer_output");
    rig_set_edit(r, (rig_edit){steered, fixture->prompt_length - 1, RIG_POSITIONS, 1});
    expect_continuation(fixture, r, fixture->steered, "steered.logits");
}

EACH_FIXTURE(rows_leave_and_join_with_only_the_stream) {
    const float *whole = run_prompt(fixture, r);
    const int last = r->facts->blocks - 1;
    const int stages[] = {
        lt_stage(0, LT_STAGE_KEYS),    lt_stage(0, LT_STAGE_EXIT),
        lt_stage(last, LT_STAGE_KEYS), lt_stage(last, LT_STAGE_FINAL_NORM),
        lt_stage(last, LT_STAGE_HEAD), lt_stage(last, LT_STAGE_MLP),
    };
    for (int i = 0; i < LT_COUNT(stages) - r->facts->parallel_blocks; i++) {
        r->join_stage = 0;
        r->leave_stage = stages[i];
        cr_assert_null(run_prompt(fixture, r));
        r->join_stage = stages[i];
        r->leave_stage = INT_MAX;
        cr_expect(same_logits(r, fixture->prompt_length, run_prompt(fixture, r), whole),
                  "%s: stage %d", fixture->folder, stages[i]);
    }
}

EACH_FIXTURE(rows_that_only_lend_keys_get_no_queries) {
    const float *fused = run_prompt(fixture, r);
    r->claims_lenders = true;
    cr_expect(same_logits(r, fixture->prompt_length, run_prompt(fixture, r), fused));

    double work[2];
    r->leave_stage = lt_stage(0, LT_STAGE_ATTEND);
    for (int lends = 0; lends < 2; lends++) {
        r->claims_lenders = lends;
        r->ctx.work = 0;
        run_prompt(fixture, r);
        work[lends] = r->ctx.work;
    }
    const bool latent = lt_has_module(lt_model_block(r->model, 0), LT_Q_B_PROJ);
    const char *path =
        latent ? "layers.0.self_attn.q_b_proj.weight" : "layers.0.self_attn.q_proj.weight";
    const int64_t query_weights = lt_model_block(r->model, 0)->mixer == LT_MIXER_RECURRENT
                                      ? 0
                                      : lt_elements(&rig_node(r, path)->tensor);
    cr_expect_geq(work[0] - work[1], (double)(fixture->prompt_length * query_weights));
}

EACH_FIXTURE(the_workspace_is_as_small_as_promised) {
    rig_tap_all(r, LT_TAP_EDITS);
    for (int block = 0; block < r->facts->blocks; block++) {
        memset(&r->tapped[lt_site(block, LT_AT_QUERY_INPUTS)], 0, 3);
        memset(&r->tapped[lt_site(block, LT_AT_SCORES)], 0, 2);
        r->tapped[lt_site(block, LT_AT_HEAD_CONTRIBUTIONS)] = 0;
    }
    r->leave_stage = lt_stage(r->facts->blocks - 1, LT_STAGE_HEAD);
    for (int rows = 1; rows <= fixture->prompt_length; rows += fixture->prompt_length - 1) {
        rig_run(r, fixture->prompt, 0, rows);
        const int64_t promised = rows * lt_forward_row_bytes(r->model);
        cr_expect(r->workspace_peak <= promised && r->workspace_peak > promised / 2,
                  "%s: %ld of %ld", fixture->folder, (long)r->workspace_peak, (long)promised);
    }
}

static lt_tensor upload_value(lt_fixture *fixture, rig *r, const char *path) {
    const lt_expected value = lt_fixture_value(fixture, path);
    return lt_upload(&r->ctx, value.data, LT_F32, value.rank, value.shape);
}

EACH_FIXTURE(the_head_alone_has_the_bits_of_the_pass) {
    lt_context *ctx = &r->ctx;
    const int64_t rows = fixture->prompt_length, vocab = r->facts->vocab;
    rig_tap_all(r, LT_TAP_READS);
    const float *logits = run_prompt(fixture, r);
    const lt_tensor stream = lt_upload(ctx, rig_read(r, rig_node(r, "norm.input")), LT_F32,
                                       LT_SHAPE(rows, r->facts->hidden));
    const lt_tensor normed = lt_final_norm(ctx, r->model, stream);

    const int32_t tokens[] = {40, 3, 4, 3};
    const lt_head_columns range = {.first = 3, .count = 38};
    const lt_head_columns list = {.tokens = lt_upload(ctx, tokens, LT_I32, LT_SHAPE(4))};
    const float *ranged = rig_floats(r, lt_head(ctx, r->model, normed, &range));
    const float *listed = rig_floats(r, lt_head(ctx, r->model, normed, &list));
    for (int64_t row = 0; row < rows; row++) {
        cr_assert_arr_eq(ranged + row * 38, logits + row * vocab + 3, 38 * sizeof(float));
        for (int i = 0; i < 4; i++)
            cr_assert_eq(listed[row * 4 + i], logits[row * vocab + tokens[i]]);
    }

    lt_context dry = {0};
    const lt_tensor shape = lt_view(NULL, LT_F32, 2, stream.shape);
    const lt_tensor checked =
        lt_head(&dry, r->model, lt_final_norm_frozen(&dry, r->model, shape, shape), &range);
    cr_assert(checked.rank == 2 && checked.shape[1] == 38, "%s", dry.error.message);
    lt_context_free(&dry);
}

EACH_FIXTURE(frozen_parts_add_up_to_the_final_norm) {
    lt_context *ctx = &r->ctx;
    const lt_tensor stream = upload_value(fixture, r, "norm.input");
    const lt_tensor part = upload_value(fixture, r, "layers.0.layer_output");
    const lt_tensor rest = lt_binary(ctx, LT_FN_SUBTRACT, stream, part);
    lt_tensor sum = lt_binary(ctx, LT_FN_ADD, lt_final_norm_frozen(ctx, r->model, part, stream),
                              lt_final_norm_frozen(ctx, r->model, rest, stream));
    if (json_object_get(section(fixture, "weights"), "norm.bias"))
        sum = lt_binary(ctx, LT_FN_ADD, sum, rig_node(r, "norm.bias")->tensor);
    expect_close(fixture, "the parts' sum", lt_fixture_value(fixture, "final_norm_output"),
                 rig_floats(r, sum));
    const lt_head_columns linear = {.count = r->facts->vocab, .linear = true};
    lt_tensor logits = lt_head(ctx, r->model, sum, &linear);
    if (json_object_get(section(fixture, "weights"), "lm_head.bias"))
        logits = lt_binary(ctx, LT_FN_ADD, logits, rig_node(r, "lm_head.bias")->tensor);
    const bool capped = lt_model_block(r->model, 0)->model->logit_cap != 0;
    expect_close(fixture, "the linear head",
                 lt_fixture_value(fixture, capped ? "lm_head.output" : "logits"),
                 rig_floats(r, logits));
}
