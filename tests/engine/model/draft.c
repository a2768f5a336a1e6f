#include "draft.h"

#include "base/util.h"
#include "files/json.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>

const char *draft_path(draft *d, const char *name) {
    return lt_arena_printf(&d->arena, "%s/%s", d->folder, name);
}

draft *draft_open_folder(const char *folder) {
    draft *d = calloc(1, sizeof *d);
    cr_assert_not_null(d);
    snprintf(d->folder, sizeof d->folder, "/tmp/layertap modèle XXXXXX");
    cr_assert_not_null(mkdtemp(d->folder));

    lt_error err = {0};
    lt_tensor_file file;
    const char *config = lt_arena_printf(&d->arena, "%s/config.json", folder);
    const char *weights = lt_arena_printf(&d->arena, "%s/model.safetensors", folder);
    cr_assert_eq(lt_json_read(config, &d->config, &err), LT_OK);
    cr_assert_eq(lt_safetensors_open(weights, &file, &err), LT_OK);
    for (d->count = 0; d->count < file.count; d->count++) {
        const lt_stored_tensor *from = &file.tensors[d->count];
        draft_tensor *to = &d->tensors[d->count];
        *to = (draft_tensor){lt_arena_printf(&d->arena, "%s", from->name), from->type, from->rank,
                             .bytes = from->bytes, LT_NEW(&d->arena, char, from->bytes)};
        memcpy(to->shape, from->shape, sizeof to->shape);
        cr_assert_eq(lt_tensor_file_read(&file, from, 0, from->bytes, to->data, &err), LT_OK);
    }
    lt_tensor_file_close(&file);
    return d;
}

draft *draft_open(const char *fixture) {
    lt_fixture *opened = lt_fixture_open(fixture);
    draft *d = draft_open_folder(opened->folder);
    d->fixture = opened;
    return d;
}

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *walk) {
    (void)facts, (void)kind, (void)walk;
    return remove(path);
}

void draft_close(draft *d) {
    cr_assert_eq(nftw(d->folder, remove_entry, 4, FTW_DEPTH | FTW_PHYS), 0);
    if (d->fixture)
        lt_fixture_close(d->fixture);
    json_decref(d->config);
    lt_arena_free(&d->arena);
    free(d);
}

static const char *with_real_quotes(draft *d, const char *text) {
    char *copy = lt_arena_copy(&d->arena, text, strlen(text));
    for (char *quote = copy; (quote = strchr(quote, '\''));)
        *quote = '"';
    return copy;
}

void draft_patch(draft *d, const char *json) {
    json_t *patch = json_loads(with_real_quotes(d, json), 0, NULL), *value;
    cr_assert_not_null(patch, "%s", json);
    const char *key;
    json_object_foreach(patch, key, value) {
        if (json_is_string(value) && strcmp(json_string_value(value), "absent") == 0)
            cr_assert_eq(json_object_del(d->config, key), 0, "there was no %s", key);
        else
            json_object_set(d->config, key, value);
    }
    json_decref(patch);
}

draft_tensor *draft_find(draft *d, const char *name) {
    int i = 0;
    while (i < d->count && !(d->tensors[i].name && strcmp(d->tensors[i].name, name) == 0))
        i++;
    cr_assert_lt(i, d->count, "there is no %s", name);
    return &d->tensors[i];
}

draft_tensor *draft_add(draft *d, const char *name, const char *like) {
    cr_assert_lt(d->count, LT_COUNT(d->tensors));
    draft_tensor copy = *draft_find(d, like);
    copy.name = name;
    copy.data = lt_arena_copy(&d->arena, copy.data, (size_t)copy.bytes);
    d->tensors[d->count] = copy;
    return &d->tensors[d->count++];
}

void draft_replace_prefix(draft *d, const char *old, const char *replacement) {
    for (draft_tensor *tensor = d->tensors; tensor < d->tensors + d->count; tensor++)
        if (tensor->name && strncmp(tensor->name, old, strlen(old)) == 0)
            tensor->name =
                lt_arena_printf(&d->arena, "%s%s", replacement, tensor->name + strlen(old));
}

void draft_widen(draft *d, draft_tensor *tensor) {
    cr_assert_str_eq(tensor->type, "BF16");
    float *wide = LT_NEW(&d->arena, float, tensor->bytes / 2);
    for (int64_t i = 0; i < tensor->bytes / 2; i++)
        wide[i] = lt_bf16_to_float(((const uint16_t *)tensor->data)[i]);
    tensor->type = "F32";
    tensor->data = wide;
    tensor->bytes *= 2;
}

static void save_shard(draft *d, const char *name, int first, int step, json_t *weight_map) {
    json_t *header = json_object();
    json_int_t end = 0;
    for (int i = first; i < d->count; i += step) {
        const draft_tensor *tensor = &d->tensors[i];
        if (!tensor->name)
            continue;
        json_t *shape = json_array();
        for (int axis = 0; axis < tensor->rank; axis++)
            json_array_append_new(shape, json_integer(tensor->shape[axis]));
        json_object_set_new(header, tensor->name,
                            json_pack("{sssos[II]}", "dtype", tensor->type, "shape", shape,
                                      "data_offsets", end, end + tensor->bytes));
        json_object_set_new(weight_map, tensor->name, json_string(name));
        end += tensor->bytes;
    }
    char *text = json_dumps(header, JSON_COMPACT);
    const uint64_t length = strlen(text);
    FILE *file = fopen(draft_path(d, name), "wb");
    cr_assert_not_null(file);
    fwrite(&length, sizeof length, 1, file);
    fputs(text, file);
    for (int i = first; i < d->count; i += step)
        if (d->tensors[i].name)
            fwrite(d->tensors[i].data, 1, (size_t)d->tensors[i].bytes, file);
    cr_assert_eq(fclose(file), 0);
    free(text);
    json_decref(header);
}

void draft_save(draft *d, int shards) {
    cr_assert_eq(json_dump_file(d->config, draft_path(d, "config.json"), JSON_INDENT(2)), 0);
    json_t *weight_map = json_object(), *index = json_pack("{so}", "weight_map", weight_map);
    for (int i = 0; i < shards; i++) {
        const char *shard =
            lt_arena_printf(&d->arena, "model-%05d-of-%05d.safetensors", i + 1, shards);
        save_shard(d, shards > 1 ? shard : "model.safetensors", i, shards, weight_map);
    }
    if (shards > 1)
        cr_assert_eq(json_dump_file(index, draft_path(d, "model.safetensors.index.json"), 0), 0);
    json_decref(index);
}

void draft_write(draft *d, const char *name, const char *text) {
    FILE *file = fopen(draft_path(d, name), "wb");
    cr_assert_not_null(file);
    fputs(with_real_quotes(d, text), file);
    cr_assert_eq(fclose(file), 0);
}

void draft_expect_same(draft *d) {
    const lt_fixture *fixture = d->fixture;
    rig *clean = rig_open(fixture->folder), *other = rig_open(d->folder);
    const float *want = rig_run(clean, fixture->prompt, 0, fixture->prompt_length);
    const float *got = rig_run(other, fixture->prompt, 0, fixture->prompt_length);
    cr_expect_arr_eq(got, want,
                     sizeof *want * (size_t)(fixture->prompt_length * clean->facts->vocab), "%s",
                     fixture->folder);
    rig_close(clean);
    rig_close(other);
}

void draft_expect_refused(draft *d, lt_code code, const char *mentions) {
    lt_error err = {0};
    cr_assert_null(rig_try_open(d->folder, LT_NO_DTYPE, &err), "it loads, despite %s", mentions);
    cr_expect(err.code == code && strstr(err.message, mentions) && strstr(err.message, d->folder),
              "expected code %d and '%s', got %d: %s", code, mentions, err.code, err.message);
}

void expect_refused_and_close(draft *d, lt_code code, const char *mentions) {
    draft_save(d, 1);
    draft_expect_refused(d, code, mentions);
    draft_close(d);
}
