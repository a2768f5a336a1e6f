#include "harness.h"

#include "files/file.h"
#include "files/json.h"

#include <ftw.h>
#include <limits.h>
#include <sys/stat.h>
#include <unistd.h>

char scratch[] = "/tmp/layertap text XXXXXX";

// Good until the next call.
static const char *path_of(const char *folder, const char *name) {
    static char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return path;
}

json_t *fixture_json(const char *name) {
    json_t *json;
    ASSERT_OK(lt_json_read(path_of(FIXTURES, name), &json, &err));
    return json;
}

lt_text fixture_text(const char *name) {
    lt_text file;
    ASSERT_OK(lt_file_read(path_of(FIXTURES, name), 1 << 20, &file.text, &file.bytes, &err));
    return file;
}

static lt_tokenizer *open_folder(const char *folder) {
    lt_tokenizer *tokenizer;
    ASSERT_OK(lt_tokenizer_open(folder, &tokenizer, &err));
    cr_assert(tokenizer);
    return tokenizer;
}

lt_tokenizer *open_fixture(const char *name) {
    return open_folder(path_of(FIXTURES, name));
}

lt_tokenizer *open_scratch(void) {
    return open_folder(scratch);
}

void make_scratch(void) {
    cr_assert(mkdtemp(scratch));
}

void remove_scratch(void) {
    reset_scratch(NULL);
    rmdir(scratch);
}

static void copy_to_scratch(const char *fixture, const char *name) {
    char inside[100];
    snprintf(inside, sizeof inside, "%s/%s", fixture, name);
    if (access(path_of(FIXTURES, inside), F_OK) != 0)
        return;
    const lt_text file = fixture_text(inside);
    write_scratch(name, (lt_chars){file.text, file.bytes});
    free(file.text);
}

static int remove_inner(const char *path, const struct stat *facts, int kind, struct FTW *place) {
    (void)facts, (void)kind;
    return place->level > 0 ? remove(path) : 0;
}

void reset_scratch(const char *fixture) {
    cr_assert_eq(nftw(scratch, remove_inner, 4, FTW_DEPTH | FTW_PHYS), 0);
    static const char *const names[] = {"tokenizer.json", "vocab.json", "merges.txt",
                                        "tokenizer.model"};
    for (int i = 0; fixture && i < LT_COUNT(names); i++)
        copy_to_scratch(fixture, names[i]);
}

void write_scratch(const char *name, lt_chars content) {
    if (strchr(name, '/')) {
        char folder[PATH_MAX];
        snprintf(folder, sizeof folder, "%s/%.*s", scratch, (int)strcspn(name, "/"), name);
        mkdir(folder, 0700);
    }
    FILE *file = fopen(path_of(scratch, name), "wb");
    cr_assert(file && fwrite(content.at, 1, content.bytes, file) == content.bytes &&
              fclose(file) == 0);
}

void write_json(const char *name, const json_t *json, size_t flags) {
    char *text = json_dumps(json, flags);
    write_scratch(name, lt_chars_of(text));
    free(text);
}

void assert_refused(lt_code code, const char *words) {
    lt_tokenizer *tokenizer;
    ASSERT_FAILS(lt_tokenizer_open(scratch, &tokenizer, &err), code, words);
    cr_assert_null(tokenizer);
}

void assert_ids(const lt_tokenizer *tokenizer, lt_chars text, lt_text_role role,
                const json_t *expected, const char *label) {
    lt_token_ids ids;
    ASSERT_OK(lt_tokenizer_encode(tokenizer, text.at, text.bytes, role, &ids, &err));
    size_t same = 0;
    while (same < ids.count && same < json_array_size(expected) &&
           ids.ids[same] == json_integer_value(json_array_get(expected, same)))
        same++;
    cr_assert(json_is_array(expected) && same == ids.count && same == json_array_size(expected),
              "%s: the ids of `%s` differ from position %zu", label, text.at, same);
    free(ids.ids);
}

void assert_text(lt_text text, lt_chars expected, const char *label) {
    if (!lt_chars_equal((lt_chars){text.text, text.bytes}, expected) || text.text[text.bytes])
        cr_assert_fail("%s: `%.200s` should be `%.200s`", label, text.text, expected.at);
    free(text.text);
}

void assert_encodes_like(const lt_tokenizer *tokenizer, const char *fixture) {
    char name[100];
    snprintf(name, sizeof name, "%s/expected.json", fixture);
    json_t *texts = fixture_json("texts.json"), *expected = fixture_json(name);
    cr_assert_gt(json_array_size(texts), 0);
    for (size_t i = 0; i < json_array_size(texts); i++)
        assert_ids(tokenizer, lt_text_string(json_array_get(texts, i)), LT_TEXT_BARE,
                   json_array_get(json_object_get(expected, "ids"), i), fixture);
    json_decref(texts);
    json_decref(expected);
}
