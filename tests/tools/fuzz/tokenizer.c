// An input is a text, tokenizer.json, tokenizer_config.json and chat_template.jinja, with a form
// feed between each. If the text starts with @, the first file is vocab.json and the last
// merges.txt. If it starts with %, the files are tokenizer_config.json, special_tokens_map.json
// and, to the end, tokenizer.model.
#include "text/tokenizer.h"
#include "base/utf8.h"
#include "text/buffer.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static char folder[] = "/tmp/layertap-fuzz-XXXXXX";

static void require(bool condition) {
    if (!condition)
        abort();
}

// Removes the file if there is nothing to write.
static void put_file(const char *name, lt_chars content) {
    char path[100];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    unlink(path);
    if (content.bytes == 0)
        return;
    FILE *file = fopen(path, "wb");
    require(file && fwrite(content.at, 1, content.bytes, file) == content.bytes && !fclose(file));
}

static void remove_folder(void) {
    rmdir(folder);
}

int LLVMFuzzerInitialize(int *count, char ***arguments) {
    (void)count, (void)arguments;
    require(mkdtemp(folder) && atexit(remove_folder) == 0);
    return 0;
}

static lt_chars take_part(lt_chars *rest) {
    const char *feed = memchr(rest->at, '\f', rest->bytes);
    const lt_chars part = {rest->at, feed ? (size_t)(feed - rest->at) : rest->bytes};
    *rest = lt_chars_slice(*rest, part.bytes + (feed != NULL), rest->bytes);
    return part;
}

static void check_text(lt_text text, bool may_hold_nul) {
    require(lt_utf8_valid(text.text, text.bytes) && text.text[text.bytes] == '\0');
    require(may_hold_nul || strlen(text.text) == text.bytes);
    free(text.text);
}

static void check_ids(const lt_tokenizer *tokenizer, const int32_t *ids, size_t count) {
    lt_error err;
    lt_text text;
    if (lt_tokenizer_decode(tokenizer, ids, count, &text, &err) == LT_OK)
        check_text(text, true);
    lt_text_stream stream = {0};
    for (size_t i = 0; i < count && i < 32; i++)
        if (lt_text_stream_push(&stream, tokenizer, ids[i], i + 1 == count, &text, &err) == LT_OK)
            check_text(text, false);
}

static void use(const lt_tokenizer *tokenizer, lt_chars text) {
    lt_error err;
    lt_token_ids ids;
    lt_text_range *offsets;
    if (lt_tokenizer_encode_offsets(tokenizer, text.at, text.bytes, text.bytes % 4, &ids, &offsets,
                                    &err) == LT_OK)
        check_ids(tokenizer, ids.ids, ids.count);
    const uint32_t characters = lt_count_characters(text.at, text.bytes);
    for (size_t i = 0; i < ids.count; i++)
        if (offsets[i].start > offsets[i].end || offsets[i].end > characters)
            abort();
    free(ids.ids);
    free(offsets);
    int32_t any[32];
    size_t count = 0;
    for (; count < text.bytes && count < 32; count++)
        any[count] = text.at[count] % 16;
    check_ids(tokenizer, any, count);
    lt_tokenizer_single(tokenizer, text.at, text.bytes, any, &err);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    lt_chars rest = {size ? (const char *)data : "", size};
    const lt_chars text = take_part(&rest);
    static const char *const layouts[][3] = {
        {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"},
        {"vocab.json", "tokenizer_config.json", "merges.txt"},
        {"tokenizer_config.json", "special_tokens_map.json", "tokenizer.model"}};
    const char *const *names = layouts[lt_chars_start_with(text, lt_chars_of("@"))   ? 1
                                       : lt_chars_start_with(text, lt_chars_of("%")) ? 2
                                                                                     : 0];
    for (int i = 0; i < 3; i++)
        put_file(names[i], i < 2 ? take_part(&rest) : rest);
    lt_tokenizer *tokenizer;
    lt_error err;
    if (lt_tokenizer_open(folder, &tokenizer, &err) == LT_OK && tokenizer)
        use(tokenizer, text);
    lt_tokenizer_close(tokenizer);
    for (int i = 0; i < 3; i++)
        put_file(names[i], lt_chars_of(""));
    return 0;
}
