#include "support/fixture.h"

#include "base/util.h"
#include "files/json.h"

#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

_Noreturn static void give_up(const char *what, const char *detail) {
    fprintf(stderr, "fixture: %s %s\n", what, detail);
    abort();
}

static int read_ids(const json_t *list, int32_t *ids, int room) {
    const int count = (int)lt_min((int64_t)json_array_size(list), room);
    for (int i = 0; i < count; i++)
        ids[i] = (int32_t)json_integer_value(json_array_get(list, (size_t)i));
    return count;
}

lt_fixture *lt_fixture_open(const char *name) {
    char index[PATH_MAX], tensors[PATH_MAX];
    snprintf(index, sizeof index, "%s/%s/expected.json", LT_FIXTURES_DIR, name);
    snprintf(tensors, sizeof tensors, "%s/%s/expected.safetensors", LT_FIXTURES_DIR, name);
    lt_error err = {0};
    lt_fixture *fixture = calloc(1, sizeof *fixture);
    if (!fixture || lt_json_read(index, &fixture->index, &err) != LT_OK ||
        lt_safetensors_open(tensors, &fixture->file, &err) != LT_OK)
        give_up("cannot open", err.message);
    fixture->folder = lt_arena_printf(&fixture->file.arena, "%s/%s", LT_FIXTURES_DIR, name);
    fixture->text = json_string_value(json_object_get(fixture->index, "text"));
    fixture->prompt_length = read_ids(json_object_get(fixture->index, "prompt"), fixture->prompt,
                                      LT_COUNT(fixture->prompt));
    read_ids(json_object_get(fixture->index, "greedy"), fixture->greedy, LT_FIXTURE_NEW_TOKENS);
    read_ids(json_object_get(fixture->index, "steered"), fixture->steered, LT_FIXTURE_NEW_TOKENS);
    return fixture;
}

void lt_fixture_close(lt_fixture *fixture) {
    json_decref(fixture->index);
    lt_tensor_file_close(&fixture->file);
    free(fixture);
}

static lt_expected look_up(lt_fixture *fixture, const char *section, const char *name) {
    const char *key =
        json_string_value(json_object_get(json_object_get(fixture->index, section), name));
    const lt_stored_tensor *stored = key ? lt_tensor_file_find(&fixture->file, key) : NULL;
    if (!stored)
        give_up("has no entry for", name);
    lt_expected expected = {.rank = stored->rank, .count = stored->bytes / 4};
    memcpy(expected.shape, stored->shape, sizeof expected.shape);
    lt_error err = {0};
    float *data = LT_NEW(&fixture->file.arena, float, expected.count);
    if (!data || lt_tensor_file_read(&fixture->file, stored, 0, stored->bytes, data, &err) != LT_OK)
        give_up("cannot read", err.message);
    for (int64_t i = 0; stored->dtype == LT_I32 && i < expected.count; i++)
        data[i] = (float)lt_float_bits(data[i]);
    expected.data = data;
    return expected;
}

lt_expected lt_fixture_value(lt_fixture *fixture, const char *path) {
    return look_up(fixture, "values", path);
}

lt_expected lt_fixture_edited(lt_fixture *fixture, const char *path) {
    return look_up(fixture, "edits", path);
}

lt_expected lt_fixture_generated(lt_fixture *fixture, const char *name) {
    return look_up(fixture, "generated", name);
}

float lt_fixture_operand(int64_t index) {
    return (float)(index * 37 % 17 - 8) / 8;
}

lt_expected lt_expected_rows(lt_expected expected, int64_t first, int64_t count) {
    const int64_t width = expected.count / expected.shape[0];
    expected.data += first * width;
    expected.shape[0] = count;
    expected.count = count * width;
    return expected;
}

double lt_expected_error(const lt_expected *expected, const float *got) {
    double largest = 0, error = 0;
    for (int64_t i = 0; i < expected->count; i++) {
        const double want = expected->data[i];
        if (isfinite(want))
            largest = fmax(largest, fabs(want));
        if (got[i] != want)
            error = isnan(got[i]) ? INFINITY : fmax(error, fabs(got[i] - want));
    }
    return error > 0 ? error / largest : 0;
}
