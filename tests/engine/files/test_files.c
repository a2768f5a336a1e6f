#include "base/util.h"
#include "files/file.h"
#include "files/json.h"
#include "files/safetensors.h"

#include <criterion/criterion.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

// A file of a length, a header with ' for ", and data.
static lt_code open_made(uint64_t length, const char *header, const char *data,
                         lt_tensor_file *file, lt_error *err) {
    const int fd = memfd_create("made", 0);
    cr_assert_eq(write(fd, &length, sizeof length), sizeof length);
    for (const char *c = header; *c; c++)
        cr_assert_eq(write(fd, *c == '\'' ? "\"" : c, 1), 1);
    cr_assert_eq(write(fd, data, strlen(data)), (ssize_t)strlen(data));
    return lt_safetensors_adopt(fd, "made", file, err);
}

#define TENSOR(name, type, shape, range) \
    "'" name "': {'dtype': '" type "', 'shape': [" shape "], 'data_offsets': [" range "]}"

Test(safetensors, reads_tensors_and_metadata) {
    const char *header = "{" TENSOR("b", "BF16", "1, 2", "4, 8") ", '__metadata__': {'k': 'v'}, " //
        TENSOR("a", "I32", "", "0, 4") ", " TENSOR("none", "BOOL", "0, 9", "4, 4") "}  ";
    lt_error err = {0};
    lt_tensor_file file;
    cr_assert_eq(open_made(strlen(header), header, "aaaabcde", &file, &err), LT_OK, "%s",
                 err.message);
    cr_assert_eq(file.count, 3);
    cr_expect(file.tensors[0].dtype == LT_I32 && file.tensors[0].rank == 0);
    cr_expect(file.tensors[1].dtype == LT_NO_DTYPE && strcmp(file.tensors[1].type, "BOOL") == 0);
    cr_expect_str_eq(lt_tensor_file_metadata(&file, "k"), "v");
    cr_expect_null(lt_tensor_file_find(&file, "c"));

    const lt_stored_tensor *b = lt_tensor_file_find(&file, "b");
    char bytes[5] = "";
    cr_assert(b && b->dtype == LT_BF16 && b->rank == 2 && b->shape[1] == 2);
    cr_expect(lt_tensor_file_read(&file, b, 1, 3, bytes, &err) == LT_OK && !strcmp(bytes, "cde"));
    cr_expect_eq(lt_tensor_file_read(&file, b, 1, 4, bytes, &err), LT_OUT_OF_RANGE);
    cr_assert_eq(ftruncate(file.fd, b->offset + 1), 0);
    cr_expect_eq(lt_tensor_file_read(&file, b, 0, 4, bytes, &err), LT_DATA_LOSS);
    lt_tensor_file_close(&file);
}

Test(safetensors, refuses_bad_headers) {
    static const char *const cases[][2] = {
        {"{" TENSOR("a", "F32", "3", "0, 12") "}", "truncated"},
        {"{" TENSOR("a", "F32", "1", "0, 8") "}", "does not fit its shape"},
        {"{" TENSOR("a", "U8", "4294967296, 4294967296", "0, 0") "}", "does not fit its shape"},
        {"{" TENSOR("a", "F32", "-1", "0, 4") "}", "no valid shape"},
        {"{" TENSOR("a", "U8", "1, 1, 1, 1, 1, 1, 1, 1, 1", "0, 1") "}", "no valid shape"},
        {"{" TENSOR("a", "F32", "1", "4, 0") "}", "no valid data_offsets"},
        {"{" TENSOR("a", "U8", "1", "9223372036854775806, 9223372036854775807") "}",
         "data_offsets"},
        {"{" TENSOR("a", "F33", "1", "0, 4") "}", "no known dtype"},
        {"{" TENSOR("a", "F32", "1", "0, 4") ", " TENSOR("b", "F32", "1", "2, 6") "}", "overlaps"},
        {"{" TENSOR("a", "F32", "1", "0, 4") ", " TENSOR("a", "F32", "1", "4, 8") "}", "duplicate"},
        {"{'a': 1}", "no known dtype"},
        {"{'a': ", "header is damaged"},
        {"[1, 2]", "not a safetensors file"},
    };
    lt_error err = {0};
    lt_tensor_file file;
    for (int i = 0; i < LT_COUNT(cases); i++) {
        cr_assert_neq(open_made(strlen(cases[i][0]), cases[i][0], "12345678", &file, &err), LT_OK);
        cr_expect(strstr(err.message, cases[i][1]), "case %d: %s", i, err.message);
    }
    cr_expect_eq(open_made(UINT64_MAX, "{}", "", &file, &err), LT_INVALID_ARGUMENT);
    cr_expect_eq(open_made(1000, "{}", "", &file, &err), LT_DATA_LOSS);
    cr_expect_eq(open_made(0, "", "", &file, &err), LT_DATA_LOSS);
    cr_expect_eq(lt_safetensors_open(LT_SOURCE_DIR, &file, &err), LT_INVALID_ARGUMENT);
    cr_expect_eq(lt_safetensors_open(LT_SOURCE_DIR "/none", &file, &err), LT_NOT_FOUND);
}

#define BYTES(literal) literal, sizeof(literal) - 1

static lt_code read_saved(const char *text, size_t bytes, json_t **json, lt_error *err) {
    int ends[2];
    cr_assert(pipe(ends) == 0 && write(ends[1], text, bytes) == (ssize_t)bytes);
    close(ends[1]);
    char path[32];
    snprintf(path, sizeof path, "/dev/fd/%d", ends[0]);
    const lt_code code = lt_json_read(path, json, err);
    close(ends[0]);
    return code;
}

Test(json, reads_each_encoding) {
    static const struct {
        const char *text;
        size_t bytes;
    } cases[] = {
        {BYTES("[\"\xc3\xa9\"]")},
        {BYTES("\xef\xbb\xbf[\"\xc3\xa9\"]\r\n")},
        {BYTES("\xff\xfe[\0\"\0\xe9\0\"\0]\0")},
        {BYTES("\xfe\xff\0[\0\"\0\xe9\0\"\0]")},
        {BYTES("[\"\\u00e9\", 1000000000000000019884624838656]")},
    };
    for (int i = 0; i < LT_COUNT(cases); i++) {
        lt_error err = {0};
        json_t *json;
        cr_assert_eq(read_saved(cases[i].text, cases[i].bytes, &json, &err), LT_OK, "case %d: %s",
                     i, err.message);
        cr_expect_str_eq(json_string_value(json_array_get(json, 0)), "\xc3\xa9");
        json_decref(json);
    }
}

Test(json, reads_what_python_writes_for_numbers_that_are_not_finite) {
    static const char text[] = "{\"a\\\"NaN\": [NaN, -Infinity,Infinity, \"NaN\\\\\", NaN, 2]}";
    lt_error err = {0};
    json_t *json, *want = json_pack("{s[sssssi]}", "a\"NaN", "NaN", "-Infinity", "Infinity",
                                    "NaN\\", "NaN", 2);
    cr_assert_eq(lt_json_parse("made", BYTES(text), &json, &err), LT_OK, "%s", err.message);
    cr_expect(json_equal(json, want));
    json_decref(json);
    json_decref(want);
    cr_expect_neq(lt_json_parse("made", BYTES("[NaNa]"), &json, &err), LT_OK);
}

Test(json, says_what_is_wrong) {
    static const char *const cases[][2] = {
        {"", "empty"},
        {"{\n  1}", "line 2"},
        {"\xff\xfe[", "UTF-16"},
        {"<!DOCTYPE html><html>", "web page"},
        {"version https://git-lfs.github.com/spec/v1", "git lfs pull"},
    };
    for (int i = 0; i < LT_COUNT(cases); i++) {
        lt_error err = {0};
        json_t *json;
        cr_assert_neq(read_saved(cases[i][0], strlen(cases[i][0]), &json, &err), LT_OK);
        cr_expect(!json && strstr(err.message, cases[i][1]), "%s", err.message);
    }
}

Test(file, reads_a_pipe_up_to_a_limit) {
    for (size_t limit = 9999; limit <= 10000; limit++) {
        static const char text[10000] = "start";
        int ends[2];
        cr_assert(pipe(ends) == 0 && write(ends[1], text, sizeof text) == sizeof text);
        close(ends[1]);
        char path[32], *data;
        snprintf(path, sizeof path, "/dev/fd/%d", ends[0]);
        size_t bytes;
        lt_error err = {0};
        const lt_code code = lt_file_read(path, limit, &data, &bytes, &err);
        if (limit < sizeof text)
            cr_expect(code == LT_RESOURCE_EXHAUSTED && !data);
        else
            cr_expect(code == LT_OK && bytes == limit && memcmp(data, text, bytes) == 0);
        free(data);
        close(ends[0]);
    }
}
