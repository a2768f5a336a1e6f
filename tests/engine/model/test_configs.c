// What we make of a config, against the model that transformers builds from it.
#include "files/json.h"
#include "model/families/describe.h"

#include <criterion/criterion.h>
#include <math.h>
#include <string.h>

static double number(const json_t *item) {
    cr_assert_not_null(item);
    return json_is_boolean(item) ? json_is_true(item) : json_number_value(item);
}

static void expect_near(double got, const json_t *want, const char *what, size_t line) {
    cr_expect_leq(fabs(got - number(want)), 5e-7 * fabs(number(want)),
                  "line %zu of configs.json: %s is %.9g, not %.9g", line, what, got, number(want));
}

static double activation_of_1(lt_function activation) {
    return activation == LT_FN_SILU        ? 1 / (1 + exp(-1))
           : activation == LT_FN_GELU      ? (1 + erf(M_SQRT1_2)) / 2
           : activation == LT_FN_GELU_TANH ? (1 + tanh(sqrt(M_2_PI) * 1.044715)) / 2
                                           : NAN;
}

static void expect_block(const lt_architecture *a, int block, const json_t *want, size_t line) {
    const lt_block_spec spec = lt_describe_block(a, block);
    expect_near(spec.form.window, json_array_get(json_object_get(want, "windows"), (size_t)block),
                "a window", line);
    const int kind =
        (int)number(json_array_get(json_object_get(want, "rotary_of_block"), (size_t)block));
    const lt_rope *rope = spec.rope;
    cr_assert_eq(rope != NULL, kind >= 0, "line %zu: block %d", line, block);
    if (!rope)
        return;
    const json_t *rotary = json_array_get(json_object_get(want, "rotaries"), (size_t)kind);
    float frequencies[128];
    const size_t count = (size_t)lt_rope_pairs(rope, spec.key_dim);
    cr_assert(count + 1 == json_array_size(rotary) && count <= 128, "line %zu", line);
    lt_rope_frequencies(rope, spec.key_dim, frequencies);
    expect_near(rope->scale != 0 ? rope->scale : 1, json_array_get(rotary, 0), "the scale", line);
    for (size_t i = 0; i < count; i++)
        expect_near(frequencies[i], json_array_get(rotary, i + 1), "a frequency", line);
}

static void expect_mlp(const lt_architecture *a, int block, const json_t *want, size_t line) {
    const lt_mlp_spec mlp = lt_describe_block(a, block).mlp;
    const bool mixture = mlp.experts > 0;
    const int got[] = {mixture ? mlp.expert_width : mlp.width, mlp.experts, mlp.top_k,
                       a->renormalised};
    cr_assert_eq(json_array_size(want), mixture ? 4 : 1, "line %zu: block %d", line, block);
    for (size_t i = 0; i < json_array_size(want); i++)
        expect_near(got[i], json_array_get(want, i), "the MLP", line);
}

static void expect_architecture(const lt_architecture *a, const json_t *want, size_t line) {
#define EXPECT(name, value) expect_near(value, json_object_get(want, name), name, line)
#define EXPECT_FIELD(field) EXPECT(#field, a->field)
    EXPECT_FIELD(vocab);
    EXPECT_FIELD(hidden);
    EXPECT_FIELD(heads);
    EXPECT_FIELD(kv_heads);
    EXPECT_FIELD(head_dim);
    EXPECT_FIELD(tied);
    EXPECT_FIELD(qkv_bias);
    EXPECT_FIELD(o_bias);
    EXPECT_FIELD(mlp_bias);
    EXPECT_FIELD(parallel);
    EXPECT_FIELD(epsilon);
    EXPECT_FIELD(score_cap);
    EXPECT_FIELD(logit_cap);
    EXPECT_FIELD(qkv_clip);
    EXPECT("score_scale", a->score_scale != 0 ? a->score_scale : 1 / sqrt(a->head_dim));
    EXPECT("activation_of_1", activation_of_1(a->activation));
    if (a->rope.kind == LT_ROPE_YARN)
        cr_expect_eq(a->max_tokens, a->rope.factor * a->rope.original_tokens, "line %zu", line);
    else
        EXPECT_FIELD(max_tokens);

    const json_t *eos = json_object_get(want, "eos");
    cr_assert_eq((size_t)a->eos_count, json_array_size(eos), "line %zu", line);
    for (int i = 0; i < a->eos_count; i++)
        expect_near(a->eos_tokens[i], json_array_get(eos, (size_t)i), "an EOS id", line);
    cr_assert_eq((size_t)a->blocks, json_array_size(json_object_get(want, "windows")));
    for (int block = 0; block < a->blocks; block++) {
        expect_block(a, block, want, line);
        expect_mlp(a, block, json_array_get(json_object_get(want, "mlps"), (size_t)block), line);
    }
}

Test(configs, mean_what_they_mean_to_transformers) {
    lt_error err = {0};
    json_t *cases, *want;
    cr_assert_eq(lt_json_read(LT_SOURCE_DIR "/tests/fixtures/configs.json", &cases, &err), LT_OK);
    cr_assert_gt(json_array_size(cases), 40);
    size_t i;
    json_array_foreach(cases, i, want) {
        lt_description description;
        cr_assert_eq(lt_description_read(json_object_get(want, "config"), NULL, &description, &err),
                     LT_OK, "line %zu: %s", i + 2, err.message);
        expect_architecture(&description.architecture, want, i + 2);
    }
    json_decref(cases);
}

// The frequencies of a block that attends to everything, under YaRN with the older key `type`.
static void yarn_frequencies(const char *family, bool truncate, float frequencies[32]) {
    json_t *config = json_pack(
        "{ss si si si si si si s[s] s{ss sf si sb}}", "model_type", family, "hidden_size", 256,
        "num_attention_heads", 4, "num_key_value_heads", 4, "head_dim", 64, "num_hidden_layers", 1,
        "rope_theta", 50000, "layer_types", "full_attention", "rope_scaling", "type", "yarn",
        "factor", 4.0, "original_max_position_embeddings", 512, "truncate", truncate);
    lt_error err = {0};
    lt_description description;
    cr_assert_eq(lt_description_read(config, NULL, &description, &err), LT_OK, "%s", err.message);
    lt_rope_frequencies(lt_describe_block(&description.architecture, 0).rope, 64, frequencies);
    json_decref(config);
}

// transformers 5.17 drops both keys on these two families, and follows them on Llama.
Test(configs, an_older_rope_type_and_truncate_mean_what_they_do_on_llama) {
    float want[32], truncated[32], got[32];
    yarn_frequencies("llama", false, want);
    yarn_frequencies("llama", true, truncated);
    cr_assert_arr_neq(want, truncated, sizeof want);
    yarn_frequencies("gemma3_text", false, got);
    cr_expect_arr_eq(got, want, sizeof want);
    yarn_frequencies("olmo3", false, got);
    cr_expect_arr_eq(got, want, sizeof want);
}

static void expect_same_rope(const lt_block_spec *a, const lt_block_spec *b, const char *type) {
    cr_assert_eq(a->rope != NULL, b->rope != NULL, "%s", type);
    if (!a->rope)
        return;
    float frequencies[2][LT_MOST_ROPE_DIVISORS] = {0};
    lt_rope_frequencies(a->rope, a->key_dim, frequencies[0]);
    lt_rope_frequencies(b->rope, b->key_dim, frequencies[1]);
    cr_expect_arr_eq(frequencies[0], frequencies[1], sizeof frequencies[0], "%s's rotary", type);
    cr_expect_eq((float)a->rope->scale, (float)b->rope->scale, "%s's rotary scale", type);
}

// Published configs leave options out, and a wrong default need not show in any tensor's shape.
Test(configs, each_default_is_transformers) {
    lt_error err = {0};
    json_t *all, *written;
    cr_assert_eq(lt_json_read(LT_SOURCE_DIR "/tests/fixtures/defaults.json", &all, &err), LT_OK);
    size_t i;
    json_array_foreach(all, i, written) {
        const char *type = json_string_value(json_object_get(written, "model_type"));
        json_t *bare = json_pack("{ss}", "model_type", type);
        static lt_description ours, theirs;
        cr_assert_eq(lt_description_read(bare, NULL, &ours, &err), LT_OK, "%s: %s", type,
                     err.message);
        cr_assert_eq(lt_description_read(written, NULL, &theirs, &err), LT_OK, "%s: %s", type,
                     err.message);
        lt_architecture *a = &ours.architecture, *b = &theirs.architecture;
        for (int block = 0; block < a->blocks; block++) {
            const lt_block_spec own = lt_describe_block(a, block),
                                other = lt_describe_block(b, block);
            expect_same_rope(&own, &other, type);
            for (lt_axis axis = LT_NO_AXIS; axis != LT_AXIS_COUNT; axis++)
                cr_expect_eq(lt_axis_size(&own, axis), lt_axis_size(&other, axis), "%s: %s", type,
                             lt_axis_name(axis));
            cr_expect(own.mixer == other.mixer && own.form.window == other.form.window, "%s", type);
        }
        // Those have several spellings of one meaning, and have been compared.
        b->rope = a->rope, b->sliding_rope = a->sliding_rope;
        memcpy(b->kinds, a->kinds, sizeof a->kinds);
        size_t same = 0;
        while (same < sizeof *a && ((const char *)a)[same] == ((const char *)b)[same])
            same++;
        cr_expect_eq(same, sizeof *a, "%s differs at byte %zu of lt_architecture", type, same);
        json_decref(bare);
    }
    json_decref(all);
}
